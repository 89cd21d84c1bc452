"""Finding the barriers that matter among many, by bisection. It needs no windows."""

import math
from collections.abc import Callable, Iterator, Sequence

from fusionsplit.barrier import Barrier, Placement
from fusionsplit.search.parallel import least
from fusionsplit.search.problem import same_failure
from fusionsplit.verdict import Verdict

Probe = Callable[[Placement], Verdict]

#: How many barriers that cause a failure of their own are weeded out before a kind is given up.
MOST_HARMFUL = 6
#: How many faults, each hidden behind the last, may need barriers from another pool.
MOST_HIDDEN = 3
#: A sweep tries every barrier alone up to this many, and otherwise this many runs of neighbours.
SWEEP_SINGLY, SWEEP_RUNS = 64, 8


def needed(probe: Probe, options: Sequence[Barrier]) -> Placement:
    """The few of `options` that pass, given that all of them pass and none fail.

    Each is the end of the shortest prefix that passes, so k of n cost k * (ceil(log2 n) + 1) probes.
    """
    kept: Placement = frozenset()
    while True:
        size = _shortest_prefix(lambda prefix: probe(prefix).passed, kept, options)
        kept, options = kept | {options[size - 1]}, options[: size - 1]
        if not options or probe(kept).passed:
            return kept


def bisect_cure(
    probe: Probe,
    options: Sequence[Barrier],
    failure: Verdict,
    pools: Sequence[Sequence[Barrier]],
    hidden: int = MOST_HIDDEN,
) -> Placement | None:
    """Barriers that make `probe` pass, starting from `options`; `pools` serve for the faults behind it."""
    options = list(options)
    for _ in range(MOST_HARMFUL):
        if not options:
            break
        verdict = probe(frozenset(options))
        if verdict.passed:
            return needed(probe, options)
        if same_failure(verdict, failure) or _refuses_any(probe, options, verdict):
            break
        # Some barrier changes the failure: it is a cure, harmful, or uncovers the next fault.
        size = _shortest_prefix(lambda prefix: not same_failure(probe(prefix), failure), frozenset(), options)
        if probe(frozenset(options[:size])).passed:
            return needed(probe, options[:size])
        cure = _build_on(probe, frozenset({options.pop(size - 1)}), failure, pools, hidden)
        if cure is not None:
            return cure
    return None


def sweep(probe: Probe, options: Sequence[Barrier]) -> Iterator[Placement]:
    """The last resort, for when barriers spoil each other in a way that looks like the fault itself."""
    size = 1 if len(options) <= SWEEP_SINGLY else math.ceil(len(options) / SWEEP_RUNS)
    for start in range(0, len(options), size):
        if probe(frozenset(options[start : start + size])).passed:
            yield needed(probe, options[start : start + size])


def _shortest_prefix(holds: Callable[[Placement], bool], kept: Placement, options: Sequence[Barrier]) -> int:
    return least(lambda size: holds(kept.union(options[:size])), 0, len(options))


def _refuses_any(probe: Probe, options: Sequence[Barrier], verdict: Verdict) -> bool:
    """Whether two barriers far apart each bring on this verdict, so that the kind is the trouble."""
    ends = (probe(frozenset({barrier})) for barrier in (options[0], options[-1]))
    return len(options) > 2 and all(
        (end.status, end.signature) == (verdict.status, verdict.signature) for end in ends
    )


def _build_on(
    probe: Probe, first: Placement, failure: Verdict, pools: Sequence[Sequence[Barrier]], hidden: int
) -> Placement | None:
    verdict = probe(first)
    if verdict.passed:
        return first
    if hidden and verdict.failed and not same_failure(verdict, failure):
        for pool in pools:
            others = [barrier for barrier in pool if barrier not in first]
            rest = bisect_cure(lambda more: probe(first | more), others, verdict, pools, hidden - 1)
            if rest is not None:
                return first | rest
    return None
