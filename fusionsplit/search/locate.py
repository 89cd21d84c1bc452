"""Finding the smallest window that shows a failure."""

from collections.abc import Iterator

from fusionsplit.barrier import Placement
from fusionsplit.search.parallel import least, matching
from fusionsplit.search.problem import Problem, same_failure
from fusionsplit.search.scan import likeliest_first, unusual_first
from fusionsplit.verdict import Verdict

#: Below this, halving no longer beats bisecting the two ends.
SMALL = 12
#: Bisecting the ends of a wider window costs more than bisecting its barriers.
TRIMMED = 32
#: Beyond this, a window is too dear to be probed on the off chance.
WIDE = 256
#: How far around a suspect a fault is looked for first.
AROUND_SUSPECT = 8


def narrow(problem: Problem, window: range, placement: Placement, failure: Verdict) -> range:
    """A small window inside `window` that fails in the same way; `window` itself when no part of it does."""
    if not problem.has_windows:
        return window

    def fails(part: range) -> bool:
        return same_failure(problem.probe(part, placement), failure)

    while len(window) > SMALL:
        problem.announce("locate", len(window))
        part = next(matching(fails, _parts(problem, window, failure), lookahead(problem)), None)
        if part is None:
            break
        window, failure = part, problem.probe(part, placement)
    return window if len(window) > TRIMMED else trim(problem, window, placement, failure)


def trim(problem: Problem, window: range, placement: Placement, failure: Verdict) -> range:
    """Bisect each end of a failing window."""

    def fails(part: range) -> bool:
        return same_failure(problem.probe(part, placement), failure)

    problem.announce("locate", len(window))
    head = window[: least(lambda size: fails(window[:size]), 0, len(window), lookahead(problem))]
    return head[-least(lambda size: fails(head[-size:]), 0, len(head), lookahead(problem)) :]


def lookahead(problem: Problem) -> int:
    """Guessing ahead pays only with workers to spare, and one is busy with the baseline or the scan."""
    return max(1, problem.jobs - 1)


def widen(part: range, margin: int, limit: range) -> range:
    return range(max(limit.start, part.start - margin), min(limit.stop, part.stop + margin))


def _parts(problem: Problem, window: range, failure: Verdict) -> Iterator[range]:
    half = (len(window) + 1) // 2
    suspects = [position for position in problem.suspects(failure) if position in window]
    if suspects:
        around = widen(range(min(suspects), max(suspects) + 1), AROUND_SUSPECT, window)
        if len(around) < half:
            yield around
    likeness = problem.likeness()
    if window == problem.whole:
        yield from likeliest_first(likeness)
    # A fault of up to a quarter of the window lies wholly in one of these.
    halves = (window[:half], window[-half:], window[half // 2 : half // 2 + half])
    yield from unusual_first(halves, likeness)
