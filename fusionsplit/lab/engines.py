"""TensorRT as the oracle: quick probes of windows, beside the confirmations."""

import uuid
from collections.abc import Callable, Hashable, Sequence
from dataclasses import asdict, replace
from pathlib import Path

from fusionsplit.barrier import Barrier, Kind, Placement
from fusionsplit.errors import BadInput, Unavailable
from fusionsplit.graph.cut import Piece
from fusionsplit.lab.bench import Bench
from fusionsplit.lab.journal import key_of
from fusionsplit.lab.plugin import try_plugin
from fusionsplit.lab.proving import ProvingLab
from fusionsplit.lab.rigour import Rigour
from fusionsplit.lab.subject import Subject
from fusionsplit.probe.prober import recall
from fusionsplit.probe.requests import BuildJob
from fusionsplit.search.parallel import in_background
from fusionsplit.stages import placed_pieces
from fusionsplit.verdict import Verdict

#: A probe's engine up to this size is kept, in case it must be run again more strictly.
KEPT_ENGINE_BYTES = 16 << 20


class EngineLab(ProvingLab):
    has_windows = True

    def __init__(self, bench: Bench, subject: Subject | None = None, kinds: Sequence[Kind] = ()) -> None:
        super().__init__(bench, subject, kinds)
        self._engines: dict[str, Path] = {}

    def variant(self, subject: Subject) -> "EngineLab":
        """A lab for other profiles or settings that is as hard to fool as this one."""
        lab = EngineLab(self.bench, subject)
        lab.flakiness = self.flakiness
        if subject.model is self.subject.model and subject.cutter.profiles == self.subject.cutter.profiles:
            lab.rigour = self.rigour
        lab.plugin = self.plugin  # type: ignore[method-assign]
        return lab

    def expect_search(self) -> None:
        """Once something has failed, get ready what its cure and confirmation will wait for."""

        def prepare() -> None:
            self.bench.pool.prepare_fresh()
            in_background(self.kinds)

        self._memo.get("prepared", prepare)

    def probe_without(self, placement: Placement, barrier: Barrier) -> Verdict:
        """The stage that changes comes first: if it fails, the others need not be built again."""
        rest = placement - {barrier}

        def probe() -> Verdict:
            stages = self._stages(self.whole, rest)
            stages.insert(0, stages.pop(self.menu.stage_of(barrier, rest)))
            return self._probe_stages(stages, whole=True, phase="minimise")

        if ("proof", rest) not in self._memo:
            verdict = self._at_this_rigour((rest, barrier), probe)
            if verdict.failed:
                return verdict
        return super().probe_without(placement, barrier)

    def probe_piece(self, piece: Piece, words: str, whole: bool = False, phase: str = "") -> Verdict:
        job = self._job(piece.proto, self._source_path(), piece.profiles)
        key = key_of(job.model, job.profiles, job.settings)
        # A failure stands however it was found. A pass holds only for the rigour that gave it.
        rigour, passes = self.rigour, self.flakiness.probe_passes()
        strict_key = key_of(key, rigour.key(), passes)
        for known in (f"fail {key}", f"pass {strict_key}"):
            if known in self.bench.journal.entries:
                return recall(self.bench.journal.entries[known])

        def probe() -> Verdict:
            try:
                verdict = self._build_and_run(
                    piece, job, key, rigour, words, whole, phase or self.bench.ledger.phase
                )
            except BadInput as error:
                # Such as a config script that looks for a layer which this window lacks.
                self.bench.note(f"Some probes were skipped: {error}")
                return Verdict("skip", message=str(error))
            if verdict.failed and self._wanted_kinds:
                self.expect_search()
            if verdict.status != "skip":
                self.bench.journal.put(
                    f"pass {strict_key}" if verdict.passed else f"fail {key}", asdict(verdict)
                )
            return verdict

        return self._memo.get(strict_key, probe)

    def _plugin_works(self) -> bool:
        try:
            try_plugin(self.bench, self.plugin())
        except Unavailable as error:
            self.bench.note(f"Plugin barriers were not tried: {error}")
            return False
        return True

    def _probe(self, window: range, placement: Placement) -> Verdict:
        return self._at_this_rigour(
            (window, placement),
            lambda: self._probe_stages(self._stages(window, placement), window == self.whole),
        )

    def _probe_stages(self, stages: list[tuple[Piece, str]], whole: bool, phase: str = "") -> Verdict:
        verdicts = (self.probe_piece(piece, words, whole, phase) for piece, words in stages)
        return next((verdict for verdict in verdicts if not verdict.passed), Verdict("pass"))

    def _at_this_rigour(self, key: Hashable, probe: Callable[[], Verdict]) -> Verdict:
        return self._memo.get((key, key_of(self.rigour.key(), self.flakiness.probe_passes())), probe)

    def _stages(self, window: range, placement: Placement) -> list[tuple[Piece, str]]:
        """Each with its name in the report."""
        pieces = placed_pieces(self.subject.cutter, window, placement)
        words = self.menu.in_words(window, placement)
        return [
            (piece, f"{words}, stage {number}" if len(pieces) > 1 else words)
            for number, piece in enumerate(pieces, 1)
        ]

    def _build_and_run(
        self, piece: Piece, job: BuildJob, key: str, rigour: Rigour, words: str, whole: bool, phase: str
    ) -> Verdict:
        bench = self.bench
        engine, builds = self._engines.get(key), 0
        verdict, log = Verdict("pass"), ""
        if engine is None:
            bench.ledger.spend(builds := 1)
            engine = bench.scratch / f"{uuid.uuid4().hex}.engine"
            verdict, log, _ = bench.prober.build(job, None if bench.build_only else engine)
        if verdict.passed and not bench.build_only:
            samples = rigour.samples(self.reference, confirming=False)
            run = self._run_job([engine], job.plugin, piece.inputs, piece.outputs, samples, rigour, job.nodes)
            first, run_log = bench.prober.run(run, fresh=False)
            last = self.flakiness.probe(first, lambda _: bench.prober.run(run, fresh=True)[0])
            verdict, log = replace(last, seconds=verdict.seconds + first.seconds, runs=[]), log + run_log
            if verdict.passed and engine.stat().st_size <= KEPT_ENGINE_BYTES:
                self._engines[key] = engine
            elif builds:
                engine.unlink()
        bench.ledger.record(phase, words, job.nodes * builds, builds, verdict, log, whole)
        return verdict
