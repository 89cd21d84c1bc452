"""Dropping positions from a failing set until none can go."""

from collections.abc import Callable, Sequence

from fusionsplit.search.parallel import matching


def shrink(fails: Callable[[Sequence[int]], bool], positions: Sequence[int], jobs: int) -> Sequence[int]:
    """Remove ever shorter runs, which separates culprits that lie far apart in the node list."""
    size = len(positions) // 2
    while size:
        start = 0
        while start < len(positions):
            smaller = {
                at: [*positions[:at], *positions[at + size :]]
                for at in range(start, min(len(positions), start + jobs * size), size)
            }
            found = next(matching(lambda item: bool(item[1]) and fails(item[1]), smaller.items(), jobs), None)
            start, positions = found or (start + jobs * size, positions)
        size //= 2
    return positions
