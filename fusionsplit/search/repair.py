"""The search: locate each fault, cure it, confirm the whole, and drop what is not needed."""

import functools
from collections.abc import Iterator

from fusionsplit.barrier import NONE, Barrier, Placement
from fusionsplit.search.cure import cures
from fusionsplit.search.guess import Guess
from fusionsplit.search.locate import PADDING, WIDE, Locator, lookahead, narrow, trim, widen
from fusionsplit.search.parallel import in_background, matching, ordered, ordered_until
from fusionsplit.search.problem import Problem, same_failure
from fusionsplit.search.scan import Scan
from fusionsplit.verdict import Verdict

#: How many cures of one fault may fail in the larger window before the fault is given up.
ATTEMPTS = 8
MOST_FAULTS = 256
#: Up to this size, even trying every barrier on the whole model is cheap.
SMALL_MODEL = 64


class Search:
    """Its attributes hold the best result so far, should the oracle raise because a budget ran out."""

    def __init__(self, problem: Problem) -> None:
        self._problem = problem
        self._locator = Locator(problem)
        self._guess = Guess(problem, self._locator)
        #: Only ever a placement that `Problem.confirm` passed.
        self.confirmed: Placement | None = None
        self.minimal = False
        #: The smallest window of the fault that nothing cured.
        self.uncured: range | None = None

    def survey(self) -> Placement:
        """Cure every fault that a window shows. This needs no baseline, and may run beside it."""
        problem, placed = self._problem, NONE
        if problem.has_windows:
            scan = Scan(problem.likeness())
            while windows := scan.next_windows():
                placed = self._mend_windows(scan, windows, placed)
        if placed:
            problem.anticipate(placed)
        return placed

    def finish(self, surveyed: Placement) -> None:
        """Given that the baseline fails, find a confirmed placement, starting from the survey's."""
        problem, whole = self._problem, self._problem.whole
        if len(surveyed) > 1 and problem.jobs > 1:
            in_background(self._foresee_drops, surveyed)
        if self._guess.holds():
            surveyed = self._guess.placement
        if problem.has_windows and self.uncured is None and problem.confirm(surveyed).failed:
            # Repeated blocks can differ in what their weights make of the data.
            scan = Scan(problem.likeness())
            surveyed = self._mend_windows(scan, scan.everywhere, surveyed)
        self.uncured = None
        placed, passed = self._mend(whole, surveyed)
        if not passed and surveyed and len(self.uncured or whole) > 1:
            # One of the survey's barriers may itself be what fails.
            placed, passed = self._mend(whole, NONE)
        if passed:
            self.confirmed, self.uncured = placed, None
            self._drop_spare(placed)
            # Free, unless what was seen meanwhile has raised the bar.
            placed, self.confirmed = self.confirmed, None
            self.confirmed = placed if self._problem.confirm(placed).passed else None

    def culprits(self) -> range:
        """The positions that fail by themselves, once `finish` has left a fault uncured."""
        fault = self.uncured or self._problem.whole
        verdict = self._problem.probe(fault, NONE)
        return trim(self._problem, fault, NONE, verdict) if verdict.failed else fault

    def _mend_windows(self, scan: Scan, windows: list[range], placed: Placement) -> Placement:
        problem, guess = self._problem, self._guess
        failed: dict[range, bool] = {}

        def fails(window: range) -> bool:
            return failed.setdefault(window, problem.probe(window, NONE).failed)

        problem.announce("scan", len(windows))
        needed = guess.windows_needed(windows)
        # Enough to keep every worker busy. With only one, no window gets in the way of locating a fault.
        answers = ordered_until(guess.passed, fails, windows, lambda: 2 * problem.free_jobs() - 1)
        for done, (window, faulty) in enumerate(answers, 1):
            if faulty:
                placed, _ = self._mend(window, placed)
            else:
                scan.clear(window)
            later = [failed.get(each) for each in windows[done:]]
            if guess.is_due(placed, later, just_cured=faulty, enough_scanned=done >= needed):
                guess.make(placed)
                return self._mend_windows(scan, windows[done:], placed)  # asks again for what was given up
            problem.announce("scan", len(windows) - done)
        if guess.passed.done():
            scan.end()
            return guess.placement
        return placed

    def _verify(self, window: range, placement: Placement) -> Verdict:
        problem = self._problem
        return problem.confirm(placement) if window == problem.whole else problem.probe(window, placement)

    def _mend(self, window: range, placed: Placement) -> tuple[Placement, bool]:
        """Add barriers, fault by fault, until the window passes; and say whether it came to that."""
        for _ in range(MOST_FAULTS):
            verdict = self._verify(window, placed)
            if not verdict.failed:
                return placed, verdict.passed
            fault = self._locator.find(window, placed, verdict)
            self._locator.remember(fault)
            found = (
                self._cure(window, each, placed) for each in self._with_rivals(fault, window, placed, verdict)
            )
            cure = next(filter(None, found), None) or self._cure_as_a_whole(window, fault, placed, verdict)
            if cure is None:
                self.uncured = fault
                break
            placed |= cure
        return placed, False

    def _with_rivals(
        self, fault: range, window: range, placed: Placement, failure: Verdict
    ) -> Iterator[range]:
        """A window can have a fault of its own that the model does not, so both sides get a look too."""
        yield fault
        if len(window) <= WIDE:
            for side in (range(window.start, fault.start), range(fault.stop, window.stop)):
                if side and same_failure(verdict := self._problem.probe(side, placed), failure):
                    yield narrow(self._problem, side, placed, verdict)

    def _cure(self, window: range, fault: range, placed: Placement) -> Placement | None:
        """Barriers after which `window` passes, or fails somewhere else."""
        problem = self._problem
        context = widen(fault, PADDING, window)
        if not problem.probe(context, placed).failed:
            context = window
        tried: set[Placement] = set()
        while len(tried) < ATTEMPTS:
            cure = self._next_cure(fault, context, placed, tried, thorough=False)
            if cure is None:
                break
            left = self._left(window, placed | cure)
            if left is None or left.stop <= fault.start or left.start >= fault.stop:
                return cure
            # The cure does not hold among these neighbours, so the next is tried with them.
            context = widen(
                range(min(left.start, context.start), max(left.stop, context.stop)), PADDING, window
            )

        # A second fault may share the padded window, so that no one cure passes there.
        cure = self._next_cure(fault, fault, placed, tried, thorough=False) if fault != window else None
        if cure is not None:
            left = self._left(window, placed | cure)
            if left is None or left.start > fault.start or left.stop < fault.stop:
                return cure
        return None

    def _cure_as_a_whole(
        self, window: range, fault: range, placed: Placement, failure: Verdict
    ) -> Placement | None:
        """The fallback, for when windows show nothing or mislead."""
        small = len(window) <= SMALL_MODEL
        # No barrier reaches inside a node. Only wrong runs all look alike, so that it may not be to blame.
        settled = len(fault) == 1 and failure.step not in ("run", "compare")
        if window != self._problem.whole or (settled and not small):
            return None
        tried: set[Placement] = set()
        thorough = small or 2 * len(fault) > len(window)
        # The barriers of a small fault have been tried one by one, and a large model is too dear for a retry.
        fault = fault if thorough else range(0)
        while len(tried) < ATTEMPTS and (cure := self._next_cure(fault, window, placed, tried, thorough)):
            if self._verify(window, placed | cure).passed:
                return cure
        return None

    def _next_cure(
        self, fault: range, context: range, placed: Placement, tried: set[Placement], thorough: bool
    ) -> Placement | None:
        for cure in cures(self._problem, fault, context, placed, thorough):
            if cure not in tried:
                tried.add(cure)
                return cure
        return None

    def _left(self, window: range, placement: Placement) -> range | None:
        """The part of the window that still fails; None when it passes."""
        verdict = self._verify(window, placement)
        if verdict.passed:
            return None
        return self._locator.find(window, placement, verdict) if verdict.failed else window

    def _foresee_drops(self, placement: Placement) -> None:
        """What `_drop_spare` will ask if the confirmation passes, on the workers that it leaves idle."""
        without = functools.partial(self._problem.probe_without, placement)
        for _ in ordered(without, sorted(placement), lookahead(self._problem)):
            pass

    def _drop_spare(self, placement: Placement) -> None:
        problem = self._problem

        def without(barrier: Barrier) -> Verdict:
            return problem.probe_without(placement, barrier)

        # The baseline has shown that a last barrier is needed.
        while len(placement) > 1:
            problem.announce("minimise", len(placement))
            dearest_first = sorted(placement, key=lambda each: (problem.cost(each), each), reverse=True)
            spares = matching(lambda barrier: without(barrier).passed, dearest_first, problem.jobs)
            spare = next((each for each in spares if problem.confirm(placement - {each}).passed), None)
            if spare is None:
                self.minimal = all(without(barrier).status != "skip" for barrier in placement)
                return
            self.confirmed = placement = placement - {spare}
        self.minimal = True
