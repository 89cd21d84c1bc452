"""What both oracles share: the barriers on offer, remembered confirmations, and watching for luck."""

import tempfile
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from concurrent.futures import FIRST_COMPLETED, Future, wait
from dataclasses import asdict, dataclass, field, replace
from pathlib import Path
from typing import Any, TypeVar

from fusionsplit.barrier import NONE, Barrier, Kind, Placement
from fusionsplit.errors import Unavailable
from fusionsplit.graph.likeness import step_likeness
from fusionsplit.lab.bench import Bench
from fusionsplit.lab.journal import key_of
from fusionsplit.lab.memo import Memo
from fusionsplit.lab.menu import Menu
from fusionsplit.lab.subject import Subject
from fusionsplit.probe.prober import recall
from fusionsplit.report.schema import Stage, stage_from_json
from fusionsplit.search.flaky import Flakiness
from fusionsplit.search.parallel import in_background
from fusionsplit.verdict import Verdict

Result = TypeVar("Result")


@dataclass(frozen=True)
class Proof:
    """A confirmation, and the files that it was made on."""

    verdict: Verdict
    folder: Path
    stages: list[Stage] = field(default_factory=list)
    passes: int = 0
    #: The file name of the native library that was used, or "python".
    plugin: str | None = None


class Lab(ABC):
    """A `search.problem.Problem`."""

    has_windows: bool

    def __init__(self, bench: Bench, subject: Subject, kinds: Sequence[Kind], flakiness: Flakiness) -> None:
        self.bench, self.subject, self.flakiness = bench, subject, flakiness
        self.menu = Menu(subject.cutter, bench.plugin_types)
        self.whole, self.jobs = self.menu.whole, bench.pool.jobs
        #: Whether to start builds that may turn out not to be needed.
        self._may_guess = self.jobs > 1 and not bench.ledger.limited
        self.may_overlap = self._may_guess and not bench.builders_share_a_gpu
        self._wanted_kinds = kinds
        self._memo = Memo()
        #: Placements that a probe of the whole model passed, to notice when a confirmation disagrees.
        self._passed: set[Placement] = set()
        # A journal belongs to the job's own subject, and holds the confirmations of its variants too.
        self._name = "" if subject is bench.subject else subject.fingerprint()

    def free_jobs(self) -> int:
        return max(1, self.jobs - self.bench.pool.fresh_builds())

    def kinds(self) -> Sequence[Kind]:
        return [
            kind
            for kind in self._wanted_kinds
            if kind != "plugin" or self._memo.get("plugin", self._plugin_works)
        ]

    def barriers(self, window: range, kind: Kind) -> list[Barrier]:
        return self._memo.get((window, kind), lambda: self.menu.barriers(window, kind))

    def cost(self, barrier: Barrier) -> tuple[int, ...]:
        return self.menu.cost(barrier)

    def likeness(self) -> list[int]:
        return self._memo.get("likeness", lambda: step_likeness(self.subject.cutter))

    def suspects(self, failure: Verdict) -> list[int]:
        return self.menu.suspects(failure)

    def announce(self, phase: str, candidates: int) -> None:
        self.bench.ledger.announce(phase, candidates)

    def probe(self, window: range, placement: Placement) -> Verdict:
        if window != self.whole:
            return self._probe(window, placement)
        if ("proof", placement) in self._memo:
            return self.proof(placement).verdict
        verdict = self._probe(window, placement)
        if verdict.passed:
            self._passed.add(placement)
        return verdict

    def probe_without(self, placement: Placement, barrier: Barrier) -> Verdict:
        return self.probe(self.whole, placement - {barrier})

    def confirm(self, placement: Placement) -> Verdict:
        if placement and 0 < self.proof(placement).passes < self.flakiness.proof_passes():
            # Flakiness has shown since this passed.
            self._memo.forget(("proof", placement))
            self.bench.journal.entries.pop(self._proof_key(placement))
        return self.proof(placement).verdict

    def anticipate(self, placement: Placement) -> None:
        if self.bench.builders_share_a_gpu:
            self.bench.pool.abandon_builds()  # they would spoil the timings of the engine to be deployed
        if self._may_guess and ("proof", placement) not in self._memo:
            queued = self.bench.pool.next_request  # or the next probe would take its worker
            either: list[Future[Any]] = [queued, in_background(self.proof, placement)]
            wait(either, return_when=FIRST_COMPLETED)

    def proof(self, placement: Placement) -> Proof:
        return self._memo.get(("proof", placement), lambda: self._recall_or_prove(placement))

    def beside_baseline(self, work: Callable[[], Result]) -> Callable[[], Result]:
        """Start `work` on the workers that the baseline leaves idle, if any. The answer waits for it."""
        pool, known = self.bench.pool, self._proof_key(NONE) in self.bench.journal.entries
        if self._may_guess and self.bench.builders_share_a_gpu:
            in_background(pool.start_builders)
        if known or not self.may_overlap:
            return work
        queued = pool.next_request

        def after_the_baseline_has_its_worker() -> Result:
            queued.result()
            return work()

        return in_background(after_the_baseline_has_its_worker).result

    @abstractmethod
    def _plugin_works(self) -> bool: ...

    @abstractmethod
    def _probe(self, window: range, placement: Placement) -> Verdict: ...

    @abstractmethod
    def _prove(self, placement: Placement, draft: Path) -> Proof:
        """Write the placement's files into `draft`, and put those through every step."""

    def _learnt(self) -> dict[str, Any]:
        """What confirmations have taught about how to probe; a resumed search starts from it."""
        return {"failures": self.flakiness.failures, "runs": self.flakiness.runs}

    def _relearn(self, learnt: dict[str, Any], verdict: Verdict, placement: Placement) -> None:
        self.flakiness.record(learnt["failures"], learnt["runs"])

    def _proof_key(self, placement: Placement) -> str:
        return f"proof-{key_of(self._name, sorted(placement))}"

    def _recall_or_prove(self, placement: Placement) -> Proof:
        journal, key = self.bench.journal, self._proof_key(placement)
        entry = journal.entries.get(key)
        if entry is not None and (journal.folder / key).is_dir():
            stages = [stage_from_json(stage) for stage in entry["stages"]]
            proof = Proof(
                recall(entry["verdict"]),
                journal.folder / key,
                stages,
                entry["passes"],
                entry["plugin"],
            )
            self._relearn(entry["learnt"], proof.verdict, placement)
        else:
            proof = self._prove_and_keep(placement, key)
        if proof.verdict.failed and placement in self._passed:
            self.bench.note(
                f"Verdicts disagree: {self.menu.in_words(self.whole, placement)} passed a probe and "
                "then failed its confirmation."
            )
        return proof

    def _prove_and_keep(self, placement: Placement, key: str) -> Proof:
        if placement:
            self.bench.progress.phase("confirm", 1)  # the probes beside it keep their own phase
        with tempfile.TemporaryDirectory(dir=self.bench.scratch) as parent:
            (draft := Path(parent, "draft")).mkdir()
            proof = self._prove(placement, draft)
            if proof.verdict.status == "skip":
                if not placement:
                    raise Unavailable(f"The model could not be tried:\n{proof.verdict.message}")
                return proof
            if placement and not proof.verdict.passed:
                (draft := Path(parent, "empty")).mkdir()
            folder = self.bench.journal.keep(draft, key)
        entry = {**asdict(proof), "folder": None, "learnt": self._learnt()}
        self.bench.journal.put(key, entry)
        return replace(proof, folder=folder)
