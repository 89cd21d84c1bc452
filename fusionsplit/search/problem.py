"""What the search knows of a model: a row of positions, and an oracle."""

from collections.abc import Hashable, Sequence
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
    #: Whether windows may be probed beside a baseline or a confirmation.
    may_overlap: bool

    def free_jobs(self) -> int:
        """The jobs that no baseline or confirmation has taken just now; at least one."""

    def kinds(self) -> Sequence[Kind]:
        """The kinds to try, best first."""

    def barriers(self, window: range, kind: Kind) -> list[Barrier]:
        """The barriers of this kind that would change the window, in graph order."""

    def cost(self, barrier: Barrier) -> tuple[int, ...]:
        """Lower is better."""

    def likeness(self) -> Sequence[Hashable]:
        """A value for each position, equal for positions that differ only in names and weights."""

    def suspects(self, failure: Verdict) -> list[int]:
        """The positions that a failure points at."""

    def probe(self, window: range, placement: Placement) -> Verdict:
        """A quick verdict."""

    def probe_without(self, placement: Placement, barrier: Barrier) -> Verdict:
        """A quick verdict on the whole model with one of the placement's barriers left out."""

    def confirm(self, placement: Placement) -> Verdict:
        """The verdict on the whole model that `fixed` rests on."""

    def anticipate(self, placement: Placement) -> None:
        """This confirmation comes next, and may be started. Probes that are under way may be given up."""

    def announce(self, phase: str, candidates: int) -> None:
        """For the progress display."""


def same_failure(verdict: Verdict, failure: Verdict) -> bool:
    return verdict.failed and verdict.signature == failure.signature
