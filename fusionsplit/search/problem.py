"""What the search knows of a model: a row of positions, and an oracle."""

from collections.abc import Sequence
from typing import Protocol

from fusionsplit.barrier import Barrier, Kind, Placement
from fusionsplit.verdict import Verdict


class Problem(Protocol):
    """Both oracles remember their verdicts, so asking again is free, and may be called from any thread."""

    #: Every position of the model, in order.
    whole: range
    #: Whether a part of the model can be probed alone.
    has_windows: bool
    jobs: int

    def kinds(self) -> Sequence[Kind]:
        """The kinds to try, best first."""

    def barriers(self, window: range, kind: Kind) -> list[Barrier]:
        """The barriers of this kind that would change the window, in graph order."""

    def cost(self, barrier: Barrier) -> tuple[int, ...]:
        """Lower is better."""

    def suspects(self, failure: Verdict) -> list[int]:
        """The positions that a failure points at."""

    def probe(self, window: range, placement: Placement) -> Verdict:
        """A quick verdict."""

    def confirm(self, placement: Placement) -> Verdict:
        """The verdict on the whole model that `fixed` rests on."""

    def announce(self, phase: str, candidates: int) -> None:
        """For the progress display."""


def same_failure(verdict: Verdict, failure: Verdict) -> bool:
    return verdict.failed and verdict.signature == failure.signature
