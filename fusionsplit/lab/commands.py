"""The user's own program as the oracle."""

import json
import re
import shutil
import uuid
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import asdict, replace
from pathlib import Path

from fusionsplit.barrier import NONE, Kind, Placement
from fusionsplit.errors import Unavailable
from fusionsplit.graph.cut import Cutter
from fusionsplit.graph.model import load, source_files, write_models
from fusionsplit.lab.base import Lab, Proof
from fusionsplit.lab.bench import Bench
from fusionsplit.lab.journal import key_of
from fusionsplit.native import LIBRARY_NAME, build_library
from fusionsplit.probe.command import run_command
from fusionsplit.report.schema import Stage
from fusionsplit.search.flaky import Flakiness, Rerun
from fusionsplit.search.problem import same_failure
from fusionsplit.stages import placed_pieces, write_stages
from fusionsplit.verdict import Verdict

BASELINE_CHECKS, CURE_CHECKS = 2, 3
LIBRARY_VARIABLE, CANDIDATE_VARIABLE = "FUSIONSPLIT_PLUGIN_LIBRARY", "FUSIONSPLIT_CANDIDATE"


class CommandLab(Lab):
    has_windows = False

    def __init__(
        self, bench: Bench, kinds: Sequence[Kind], words: list[str], expect: re.Pattern[str] | None
    ) -> None:
        super().__init__(
            bench, bench.subject, kinds, Flakiness(CURE_CHECKS, BASELINE_CHECKS - 1, bench.pool.jobs)
        )
        self._words, self._expect = words, expect
        self._verdicts: dict[Kind, list[Verdict]] = defaultdict(list)
        (folder := bench.scratch / "candidates").mkdir()
        self._folder, self._cutter = folder, self.subject.cutter
        model = self.subject.model
        if len(source_files(model)) > 1:
            # All candidates share this one copy of the external data.
            write_models({"weights.onnx": model.proto}, model.folder, folder)
            self._cutter = Cutter(load(folder / "weights.onnx").proto, self._cutter.profiles)

    def rejected_kinds(self) -> list[Kind]:
        """Kinds whose every candidate the program skipped, or failed in some new way."""
        baseline = self.confirm(NONE)
        return [
            kind
            for kind, verdicts in self._verdicts.items()
            if not any(verdict.passed or same_failure(verdict, baseline) for verdict in verdicts)
        ]

    def _library(self) -> Path | Unavailable:
        def build() -> Path | Unavailable:
            try:
                return build_library(self.bench.scratch / LIBRARY_NAME)
            except Unavailable as error:
                return error

        return self._memo.get("library", build)

    def _plugin_works(self) -> bool:
        library = self._library()
        if isinstance(library, Path):
            return True
        if list(self._wanted_kinds) == ["plugin"]:
            self.bench.note(f"The check command must bring its own barrier plugin. {library}")
            return True
        self.bench.note(
            f"Plugin barriers were not tried: {library} If the check command has the plugin built in, pass "
            "--kind plugin alone."
        )
        return False

    def _probe(self, window: range, placement: Placement) -> Verdict:
        key = f"command {key_of(sorted(placement), self.flakiness.probe_passes())}"

        def probe() -> Verdict:
            if key in self.bench.journal.entries:
                return Verdict.from_json(self.bench.journal.entries[key])
            check = self._checker(placement, self.bench.ledger.phase, None)
            verdict = self.flakiness.probe(check(0), check)
            if verdict.status != "skip":
                self.bench.journal.put(key, asdict(verdict))
            return verdict

        verdict = self._memo.get(key, probe)
        if len(kinds := {barrier.kind for barrier in placement}) == 1:
            self._verdicts[kinds.pop()].append(verdict)
        return verdict

    def _prove(self, placement: Placement, draft: Path) -> Proof:
        subject, flakiness = self.subject, self.flakiness
        if placement:
            stages = write_stages(subject.model, subject.cutter, placement, draft)
            check = self._checker(placement, "confirm", (stages, draft))
        else:
            stages = [subject.as_stage()]
            check = self._checker(placement, "baseline", None)
        first, passes = check(0), flakiness.proof_passes() if placement else BASELINE_CHECKS
        verdict = flakiness.prove(first, check, passes)
        if first.failed and placement in self._passed:
            flakiness.record(1, 2)
        elif first.failed and not placement:
            flakiness.measure_failure(check)
        library = self._library() if any(barrier.kind == "plugin" for barrier in placement) else None
        plugin = Path(shutil.copy(library, draft)).name if isinstance(library, Path) else None
        return Proof(verdict, draft, stages, passes if verdict.passed else 0, plugin)

    def _checker(self, placement: Placement, phase: str, written: tuple[list[Stage], Path] | None) -> Rerun:
        """Each check gets files under new names: copies of those `written`, or else made for it."""

        def check(attempt: int) -> Verdict:
            self.bench.ledger.spend(1)
            # A program may cache by file name, even from one search to the next.
            name = f"candidate-{uuid.uuid4().hex[:12]}"
            if written:
                folder = written[1]
                files = [((folder / stage.model).read_bytes(), stage) for stage in written[0]]
            else:
                folder, pieces = self._folder, placed_pieces(self._cutter, self.whole, placement)
                files = [
                    (each.proto.SerializeToString(), Stage("", each.profiles, each.shape_inputs))
                    for each in pieces
                ]
            stages = [
                replace(stage, model=str(folder / f"{name}-{number}.onnx"))
                for number, (_, stage) in enumerate(files, 1)
            ]
            description = folder / f"{name}.json"
            try:
                for (data, _), stage in zip(files, stages, strict=True):
                    Path(stage.model).write_bytes(data)
                described = {"profiles": self._cutter.profiles, "stages": [asdict(stage) for stage in stages]}
                description.write_text(json.dumps(described), encoding="utf-8")
                # A program that knows nothing of splits must fail on one, not pass its first stage.
                verdict, log = self._run(
                    Path(stages[0].model) if len(stages) == 1 else description, description, placement
                )
            finally:
                for path in folder.glob(f"{name}[-.]*"):
                    if path.is_file():
                        path.unlink()
            nodes = len(self.subject.model.proto.graph.node)
            self.bench.ledger.record(phase, self.menu.in_words(self.whole, placement), nodes, 1, verdict, log)
            return verdict

        return check

    def _run(self, candidate: Path, description: Path, placement: Placement) -> tuple[Verdict, str]:
        library = self._library() if any(barrier.kind == "plugin" for barrier in placement) else None
        variables = {
            LIBRARY_VARIABLE: str(library) if isinstance(library, Path) else "",
            CANDIDATE_VARIABLE: str(description),
        }
        limits, nodes = self.bench.limits, len(self.subject.model.proto.graph.node)
        with self.bench.pool.lease("command") as worker:
            verdict, log = run_command(
                worker, self._words, candidate, variables, self._expect, limits.limit("command", nodes)
            )
        if verdict.passed:
            limits.observe("command", nodes, verdict.seconds)
        return verdict, log
