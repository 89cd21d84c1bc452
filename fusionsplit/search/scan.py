"""The windows in which faults are looked for first. A block that the model repeats is built once."""

import bisect
import itertools
from collections import Counter, defaultdict, deque
from collections.abc import Callable, Hashable, Iterable, Sequence

#: Per node, builds are cheapest at about this size.
LARGEST_SCAN = 128
SMALLEST_SCAN = 32


class Scan:
    """A run is so short a stretch of positions that some window holds all of it."""

    def __init__(self, likeness: Sequence[Hashable]) -> None:
        self._likeness = likeness
        self._size = min(LARGEST_SCAN, max(SMALLEST_SCAN, len(likeness) // 6))
        self._run_length = max(8, self._size // 8) + 1
        # A small model is a window itself.
        starts = range(len(likeness) - self._run_length + 1 if len(likeness) > 2 * self._size else 0)
        self._runs = [tuple(likeness[start : start + self._run_length]) for start in starts]
        #: Where each kind of run starts, until one of its kind has passed.
        self._doubtful: dict[Hashable, deque[int]] = defaultdict(deque)
        for start, run in enumerate(self._runs):
            self._doubtful[run].append(start)
        self._handed_out: set[int] = set()
        #: Overlapping windows that cover the whole model.
        self.everywhere = self._cover(starts)

    def next_windows(self) -> list[range]:
        """Windows that hold one more run of each doubtful kind; none once the scan is over."""
        for starts in self._doubtful.values():
            while starts and starts[0] in self._handed_out:
                starts.popleft()
        windows = self._cover(sorted(starts[0] for starts in self._doubtful.values() if starts))
        if not self._handed_out and 2 * sum(map(len, windows)) > sum(map(len, self.everywhere)):
            windows = self.everywhere  # little would be spared, and these may be needed later anyway
        self._handed_out.update(start for window in windows for start in self._starts(window))
        return unusual_first(windows, self._likeness)

    def clear(self, window: range) -> None:
        """The window has passed, and so would the runs that are like its own."""
        for start in self._starts(window):
            self._doubtful.pop(self._runs[start], None)

    def end(self) -> None:
        self._doubtful.clear()

    def _starts(self, window: range) -> range:
        return range(window.start, window.stop - self._run_length + 1)

    def _cover(self, starts: Iterable[int]) -> list[range]:
        windows: list[range] = []
        for start in starts:
            stop = start + self._run_length
            if windows and start <= windows[-1].stop and stop - windows[-1].start <= self._size:
                start = windows.pop().start
            windows.append(range(start, stop))
        return windows


def unusual_first(windows: Iterable[range], likeness: Sequence[Hashable]) -> list[range]:
    """What the model does only once is likelier to be at fault than what it does all over."""
    return sorted(windows, key=_unusualness(likeness), reverse=True)


def likely_count(windows: Sequence[range], likeness: Sequence[Hashable]) -> int:
    """How many of the first windows hold half of what is unusual in all of them."""
    sums = list(itertools.accumulate(map(_unusualness(likeness), windows), initial=0.0))
    return bisect.bisect_left(sums, sums[-1] / 2)


def likeliest_first(likeness: Sequence[Hashable]) -> list[range]:
    """Windows that hold every kind of run, and then windows that cover the model."""
    scan = Scan(likeness)
    return list(dict.fromkeys(scan.next_windows() + scan.everywhere))


def _unusualness(likeness: Sequence[Hashable]) -> Callable[[range], float]:
    copies = Counter(likeness)
    return lambda window: sum(1 / copies[likeness[position]] for position in window)
