"""Confirming a placement before the scan is over. A wrong guess costs a build, so one is made."""

from collections.abc import Sequence
from concurrent.futures import Future

from fusionsplit.barrier import NONE, Placement
from fusionsplit.search.locate import Locator
from fusionsplit.search.parallel import in_background
from fusionsplit.search.problem import Problem
from fusionsplit.search.scan import likely_count

#: Locating and curing a fault builds about this many times its window.
FAULT_COST = 5
#: It takes this many faults to waste a guess. With one fewer, leaving out a barrier asks for that very build.
FAULTS_TO_WASTE = 3
#: In whole models: what windows may cost beside a wasted guess, if k barriers are to take at most 5 + k.
WINDOW_BUDGET = 2


class Guess:
    def __init__(self, problem: Problem, locator: Locator) -> None:
        self._problem, self._locator = problem, locator
        self.placement = NONE
        #: Done only if the guess has passed, after which no more need be scanned.
        self.passed: Future[None] = Future()

    def windows_needed(self, windows: Sequence[range]) -> int:
        """How many of these to scan before guessing: the likeliest, or all if a wrong guess is too dear."""
        problem, sizes = self._problem, [len(window) for window in windows]
        at_worst = sum(sizes) + FAULTS_TO_WASTE * FAULT_COST * max(sizes, default=0)
        if problem.may_overlap and at_worst <= WINDOW_BUDGET * len(problem.whole):
            return likely_count(windows, problem.likeness())
        return len(windows)

    def is_due(
        self, placed: Placement, later: Sequence[bool | None], *, just_cured: bool, enough_scanned: bool
    ) -> bool:
        """`later` says whether each window to come has failed; None while that is not known."""
        if self.placement or not placed or any(later) or None not in later:
            return False
        if just_cured and later.count(None) < self._problem.jobs - 1:
            return True  # one window can take longer than the whole model
        return enough_scanned and len(placed) == 1 and not self._locator.expects_more()

    def make(self, placement: Placement) -> None:
        """The scan goes on beside the confirmation where it may. Elsewhere its probes are given up."""
        self.placement = placement
        self._problem.anticipate(placement)
        confirming = in_background(self._confirm)
        if not self._problem.may_overlap:
            confirming.result()

    def holds(self) -> bool:
        """Waits for the answer."""
        return bool(self.placement) and self._problem.confirm(self.placement).passed

    def _confirm(self) -> None:
        if self.holds():
            self.passed.set_result(None)
