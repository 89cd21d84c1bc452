"""Finding the smallest window that shows a failure."""

import itertools
from collections.abc import Hashable, Iterator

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
#: A window's edges act as barriers, so a fault is judged with this many neighbours on each side.
PADDING = 4
#: How many places that look like a known fault are probed before a window is halved.
LOOKALIKES = 2


class Locator:
    """A model that repeats its blocks repeats their faults, so the copies of a known one come first."""

    def __init__(self, problem: Problem) -> None:
        self._problem = problem
        self._known: set[range] = set()
        #: One known fault for each way that a fault and its neighbours look.
        self._examples: dict[tuple[Hashable, ...], range] = {}

    def remember(self, fault: range) -> None:
        if self._problem.has_windows and len(fault) <= TRIMMED:
            self._known.add(fault)
            self._examples.setdefault(self._look(fault), fault)

    def find(self, window: range, placement: Placement, failure: Verdict) -> range:
        """As `narrow`."""
        for copy in itertools.islice(self._copies(window), LOOKALIKES):
            self._problem.announce("locate", len(window))
            if same_failure(self._problem.probe(copy, placement), failure):
                return copy
        return narrow(self._problem, window, placement, failure)

    def expects_more(self) -> bool:
        """Whether some place in the model looks like a known fault, and is not one yet."""
        return any(self._copies(self._problem.whole))

    def _copies(self, window: range) -> Iterator[range]:
        likeness = self._problem.likeness() if self._examples else []
        for look, example in self._examples.items():
            for start in range(window.start, window.stop - len(example) + 1):
                if likeness[start] == likeness[example.start]:
                    copy = range(start, start + len(example))
                    if copy not in self._known and self._look(copy) == look:
                        yield copy

    def _look(self, part: range) -> tuple[Hashable, ...]:
        around = widen(part, PADDING, self._problem.whole)
        return tuple(self._problem.likeness()[around.start : around.stop])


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
