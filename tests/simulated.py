"""A made-up oracle for unit tests of the search. It says nothing about TensorRT."""

import random
from dataclasses import dataclass, field

from fusionsplit.barrier import NONE, Barrier
from fusionsplit.lab.proving import FAILURE_CHECKS, PROOF_PASSES
from fusionsplit.search.flaky import Flakiness
from fusionsplit.search.repair import Search
from fusionsplit.verdict import Verdict


def barrier(kind, position):
    return Barrier(kind, after=str(position)) if kind == "split" else Barrier(kind, str(position))


def position(each):
    return int(each.after or each.tensor)


@dataclass
class Fault:
    """Shows in any piece that holds all of `span`, unless the piece has one of `cures`."""

    span: range
    cures: set = field(default_factory=set)
    signature: str = "fault"
    step: str = "build"
    #: A window's own fault, which the whole model does not have.
    only_in_windows: bool = False
    #: Nothing in the graph tells its place from the same place in other blocks.
    in_weights: bool = False


class Simulated:
    def __init__(
        self, size, faults, *, harmful=(), kinds=("plugin", "output", "split"), windows=True, jobs=1, period=0
    ):
        self.whole, self.has_windows, self.jobs = range(size), windows, jobs
        self.faults, self.harmful, self._kinds = faults, set(harmful), kinds
        self.period, self.may_overlap = period, jobs > 1
        self.verdicts, self.confirmed = {}, {}
        self._barriers = {kind: [barrier(kind, at) for at in self.whole] for kind in kinds}

    def truth(self, window, placement):
        if any(position(each) in window for each in placement & self.harmful):
            return Verdict("fail", "build", signature="harm")
        cuts = (
            [position(each) for each in placement if each.kind == "split"] if "split" in self._kinds else []
        )
        for fault in self.faults:
            inside = window.start <= fault.span.start and fault.span.stop <= window.stop
            hidden = (
                fault.only_in_windows
                and window.start != fault.span.start
                and len(window) > len(self.whole) / 2
            )
            if (
                inside
                and not hidden
                and not placement & fault.cures
                and not any(cut in fault.span[:-1] for cut in cuts)
            ):
                return Verdict("fail", fault.step, signature=fault.signature)
        return Verdict("pass")

    def free_jobs(self):
        return self.jobs

    def kinds(self):
        return self._kinds

    def barriers(self, window, kind):
        return self._barriers[kind][window.start : window.stop - 1]

    def cost(self, each):
        return (position(each) % 7,)

    def likeness(self):
        """Blocks of `period` positions repeat, but for the faults that are not in their weights."""
        planted = {
            at: (fault.signature, at - fault.span.start)
            for fault in self.faults
            for at in fault.span
            if not fault.in_weights
        }
        return [planted.get(at, at % self.period) if self.period else at for at in self.whole]

    def anticipate(self, placement):
        if self.jobs > 1:
            self.confirm(placement)

    def suspects(self, failure):
        return []

    def announce(self, phase, candidates):
        pass

    def probe(self, window, placement):
        if window == self.whole and placement in self.confirmed:
            return self.confirmed[placement]
        if window != self.whole:
            placement = frozenset(each for each in placement if position(each) in window)
        if (window, placement) not in self.verdicts:
            self.verdicts[window, placement] = self.judge(window, placement)
        return self.verdicts[window, placement]

    def probe_without(self, placement, left_out):
        return self.probe(self.whole, placement - {left_out})

    def confirm(self, placement):
        if placement not in self.confirmed:
            self.confirmed[placement] = self.prove(placement)
        return self.confirmed[placement]

    def judge(self, window, placement):
        return self.truth(window, placement)

    def prove(self, placement):
        return self.truth(self.whole, placement)

    @property
    def whole_builds(self):
        return len(self.confirmed) + sum(window == self.whole for window, _ in self.verdicts)

    @property
    def work(self):
        return len(self.confirmed) + sum(len(window) for window, _ in self.verdicts) / len(self.whole)


class Flaky(Simulated):
    """Each run of a faulty candidate fails with probability `rate`. Runs are repeated as the real labs do."""

    def __init__(self, *arguments, rate, seed, **options):
        super().__init__(*arguments, **options)
        self.rate, self.rng = rate, random.Random(seed)
        self.flakiness = Flakiness(PROOF_PASSES, FAILURE_CHECKS, jobs=1)

    def runner(self, window, placement):
        truth = self.truth(window, placement)
        return lambda _: truth if self.rng.random() < self.rate else Verdict("pass")

    def judge(self, window, placement):
        run = self.runner(window, placement)
        return self.flakiness.probe(run(0), run)

    def prove(self, placement):
        run = self.runner(self.whole, placement)
        first = run(0)
        if first.failed and not placement:
            self.flakiness.measure_failure(run)
        return self.flakiness.prove(first, run, self.flakiness.proof_passes())


def solve(problem):
    """The search as `auto` drives it; None for a baseline that passes."""
    if problem.confirm(NONE).passed:
        return None
    search = Search(problem)
    search.finish(search.survey())
    return search


def fault_at(start, kind="output", length=4, **fields):
    cures = set() if kind == "split" else {barrier(kind, start + 1)}
    return Fault(range(start, start + length), cures, **fields)


def spread(rng, size, count):
    return [start * 40 + rng.randrange(20) for start in rng.sample(range(size // 40), count)]


def assert_minimal_cure(problem, search):
    assert search.minimal
    assert problem.truth(problem.whole, search.confirmed).passed
    assert all(problem.truth(problem.whole, search.confirmed - {each}).failed for each in search.confirmed)
