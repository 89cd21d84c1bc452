"""The barriers that make one window pass, cheapest first."""

from collections.abc import Iterator

from fusionsplit.barrier import Barrier, Placement
from fusionsplit.search.bisect import bisect_cure, sweep
from fusionsplit.search.locate import TRIMMED, lookahead, trim
from fusionsplit.search.parallel import matching
from fusionsplit.search.problem import Problem
from fusionsplit.verdict import Verdict

#: Up to this many barriers are tried one by one, which finds the cheapest; more are bisected.
SINGLY = 16
BEFORE = 4


def cures(
    problem: Problem, fault: range, context: range, placed: Placement, thorough: bool
) -> Iterator[Placement]:
    """Barriers to add to `placed` so that `context`, which holds the failing window `fault`, passes."""

    def probe(extra: Placement) -> Verdict:
        return problem.probe(context, placed | extra)

    def passing_alone(barriers: list[Barrier]) -> Iterator[Placement]:
        problem.announce("cure", len(barriers))
        alone = [frozenset({barrier}) for barrier in barriers if barrier not in placed]
        return matching(lambda extra: probe(extra).passed, alone, lookahead(problem))

    failure = probe(frozenset())
    # With windows, each stage of a split is probed alone, so splits have their own search.
    pools = {
        kind: [barrier for barrier in problem.barriers(context, kind) if barrier not in placed]
        for kind in problem.kinds()
        if kind != "split" or not problem.has_windows
    }
    for kind in problem.kinds():
        if kind not in pools:
            yield from passing_alone(_splits(problem, fault, context, placed) if fault else [])
            continue
        inside = problem.barriers(fault, kind) if fault else []
        if problem.has_windows and len(inside) <= SINGLY:
            yield from passing_alone(sorted(inside, key=problem.cost))
        problem.announce("bisect", len(pools[kind]))
        cure = bisect_cure(probe, pools[kind], failure, list(pools.values()))
        if cure is not None:
            yield cure
    if thorough:
        # Two faults with one signature may each need their own kind.
        mixed = pools.get("plugin", []) + pools.get("output", [])
        if pools.get("plugin") and pools.get("output") and (cure := bisect_cure(probe, mixed, failure, [])):
            yield cure
        for pool in pools.values():
            problem.announce("sweep", len(pool))
            yield from sweep(probe, pool)


def _splits(problem: Problem, fault: range, context: range, placed: Placement) -> list[Barrier]:
    """A cure cuts the smallest failing window, or else the masks and constants that come just before it."""
    if len(fault) > TRIMMED:
        fault = trim(problem, fault, placed, problem.probe(fault, placed))
    cuts = problem.barriers(fault, "split")
    before = problem.barriers(range(context.start, fault.start + 1), "split")[::-1][:BEFORE]
    return list(dict.fromkeys(sorted(cuts, key=problem.cost)[:SINGLY] + cuts[-1:] + before))
