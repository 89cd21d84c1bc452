"""The main job: model -> baseline verdict -> locate -> cure -> confirm -> write."""

import contextlib
import os
import re
import shutil
import time
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

import onnx

from fusionsplit.barrier import KINDS, NONE, Kind
from fusionsplit.diagnose import OVERFLOW, Diagnosis, diagnose
from fusionsplit.errors import BadInput, Unavailable
from fusionsplit.files import check_output_folder
from fusionsplit.graph.fingerprint import describe
from fusionsplit.graph.model import load, source_files, write_models
from fusionsplit.jobs.expect import expectation, require_expected
from fusionsplit.jobs.results import HEALTHY, advice, new_report, publish
from fusionsplit.lab.base import Lab, Proof
from fusionsplit.lab.bench import Bench, Budget, open_bench
from fusionsplit.lab.commands import CommandLab
from fusionsplit.lab.engines import EngineLab
from fusionsplit.lab.ledger import LOGS, OutOfBudget
from fusionsplit.lab.options import Options, check_options, check_positive
from fusionsplit.lab.workarounds import FP32, in_fp32, passing_workarounds
from fusionsplit.placement.arguments import Profiles, StrPath
from fusionsplit.placement.folders import default_folder
from fusionsplit.probe.command import command_words
from fusionsplit.probe.pool import Cancelled
from fusionsplit.report.schema import Report
from fusionsplit.search.locate import WIDE
from fusionsplit.search.repair import Search
from fusionsplit.verdict import Verdict

if TYPE_CHECKING:
    from typing_extensions import Unpack


def auto(
    model: StrPath | onnx.ModelProto,
    profiles: Profiles = (),
    *,
    output: StrPath | None = None,
    kinds: Sequence[Kind] = (),
    expect: str | None = None,
    check: str | Sequence[str] | None = None,
    max_builds: int | None = None,
    time_limit: float | None = None,
    **options: "Unpack[Options]",
) -> Report:
    """Find the barriers that make a model work, prove them, and write what to deploy to `output`."""
    check_options(options)
    check_positive("max-builds", max_builds)
    check_positive("time-limit", time_limit)
    pattern, kinds = expectation(expect), _kinds(kinds, with_command=check is not None)
    folder = default_folder(model) if output is None else Path(output)
    source = load(model)
    check_output_folder(folder, source_files(source))
    words = None if check is None else command_words(check)
    budget = Budget(max_builds, time_limit)
    command = words and (words, expect, _program_versions(words))
    with open_bench(
        source, profiles, options, output=folder, resumable=True, budget=budget, command=command
    ) as bench:
        lab = CommandLab(bench, kinds, words, pattern) if words else EngineLab(bench, kinds=kinds)
        found: dict[str, Any] = {"status": "unverified"}
        search, finished = Search(lab), True
        try:
            _investigate(lab, search, pattern, found)
        except OutOfBudget as reason:
            bench.note(f"{reason} before the search was over. The same command goes on from here.")
            finished = False
        # Probes that ran ahead are of no more use.
        bench.pool.cancel(Cancelled())
        bench.journal.close()
        report = _write(lab, search, found, folder)
        if finished:
            bench.journal.discard()
        return report


def _investigate(lab: Lab, search: Search, pattern: re.Pattern[str] | None, found: dict[str, Any]) -> None:
    """Fills `found` with the report's fields as they become known, since the budget may end it anywhere."""
    lab.announce("baseline", 1)
    survey = lab.beside_baseline(search.survey)
    baseline = lab.confirm(NONE)
    require_expected(baseline, pattern)
    if baseline.passed:
        found.update(status="healthy", baseline=baseline, diagnosis=HEALTHY)
        return

    diagnosis = diagnose(baseline.message, baseline.step)
    found.update(status="not-fixed", baseline=baseline, diagnosis=advice(diagnosis))
    if isinstance(lab, EngineLab) and (tensor := _overflowing(lab, baseline)):
        lab.bench.note(f"The true values of {tensor} do not fit FP16.")
        diagnosis = OVERFLOW
        found.update(
            diagnosis=advice(diagnosis), workarounds=[{"name": FP32, "how": "Build without --fp16."}]
        )
    if _hopeless(diagnosis):
        return

    if isinstance(lab, EngineLab):
        lab.expect_search()
    found.update(diagnosis=advice(diagnosis, searched=True))
    search.finish(survey())

    if not lab.kinds():
        raise Unavailable(f"No kind of barrier is left to try. {' '.join(lab.bench.notes[-1:])}")
    if isinstance(lab, CommandLab):
        _blame_the_command(lab, search)
    elif isinstance(lab, EngineLab) and search.confirmed is not None:
        measured = {"before": lab.latency(lab.proof(NONE)), "after": lab.latency(lab.proof(search.confirmed))}
        found["latency_ms"] = {name: round(value, 4) for name, value in measured.items() if value is not None}
    elif isinstance(lab, EngineLab):
        if tensor := lab.subject.cutter.first_unshaped():
            lab.bench.note(
                f"The shape of {tensor} is unknown, which rules out splits after it. If a custom op makes "
                "it, give it a value_info, with the inputs' names for its dynamic dimensions."
            )
        if search.uncured is not None and len(search.uncured) <= WIDE:
            found["culprits"] = lab.menu.labels(search.culprits())
        found["workarounds"] = []
        found["workarounds"] += passing_workarounds(lab, search.uncured)


def _hopeless(diagnosis: Diagnosis | None) -> bool:
    return diagnosis is not None and diagnosis.barrier_helps == "no"


def _overflowing(lab: EngineLab, baseline: Verdict) -> str | None:
    """The tensor that FP16 cannot hold, if the mismatch is gone in FP32."""
    settings = lab.subject.settings
    if baseline.step != "compare" or not settings.fp16:
        return None
    # Masks are far beyond FP16 in most healthy transformers, and can explain only NaN.
    tensor = lab.reference.overflowing(lab.rigour.histories[0][-1], masks_too=baseline.error is None)
    lab.announce("FP32", 1)
    in_full = lab.variant(replace(lab.subject, settings=in_fp32(settings)))
    return tensor if tensor and in_full.probe(lab.whole, NONE).passed else None


def _blame_the_command(lab: CommandLab, search: Search) -> None:
    rejected = lab.rejected_kinds()
    for kind in rejected:
        lab.bench.note(f"The check command rejects every {kind} barrier, so that kind could not be tried.")
    if search.confirmed is None:
        if set(rejected) == set(lab.kinds()):
            raise Unavailable(
                f"The check command rejects every barrier ({', '.join(rejected)}), so the model was not "
                "searched. It must load the plugin library, or bind every output, or take stages."
            )
        lab.bench.note("The check command never passed. Make sure that it passes on a model that works.")


def _write(lab: Lab, search: Search, found: dict[str, Any], folder: Path) -> Report:
    model, bench = lab.subject.model, lab.bench
    proof: Proof | None = lab.proof(NONE) if found["status"] == "healthy" else None
    if search.confirmed is not None:
        proof = lab.proof(search.confirmed)
        found.update(status="fixed", barriers=describe(model.proto, search.confirmed), minimal=search.minimal)
    if proof is None:
        _keep_earlier_repair(bench, folder)
    report = new_report(lab, proof=proof, **found)
    (draft := bench.scratch / "result").mkdir()
    # Copied, not moved: until the result is in place, the journal must stay whole.
    if proof is not None:
        shutil.copytree(proof.folder, draft, dirs_exist_ok=True)
    with contextlib.suppress(FileNotFoundError):
        shutil.copytree(bench.journal.folder / LOGS, draft / LOGS)
    if report.status == "healthy":
        write_models({report.stages[0].model: model.proto}, model.folder, draft)
    return publish(report, draft, folder, model.proto)


def _keep_earlier_repair(bench: Bench, folder: Path) -> None:
    """A result with nothing to deploy must not cost the user one that was proved."""
    if any(folder.glob("*.onnx")):
        kept = folder.resolve().with_name(f"{folder.resolve().name}.{time.strftime('%Y%m%d-%H%M%S')}")
        folder.resolve().rename(kept)
        bench.note(f"The earlier result in {folder} has been moved to {kept}.")


def _kinds(kinds: Sequence[Kind], with_command: bool) -> list[Kind]:
    for kind in set(kinds).difference(KINDS):
        raise BadInput(f"There is no barrier kind {kind!r}; the kinds are {', '.join(KINDS)}.")
    # A program gets stages only when its user has asked for them.
    return list(dict.fromkeys(kinds)) or [kind for kind in KINDS if kind != "split" or not with_command]


def _program_versions(words: list[str]) -> list[tuple[int, int]]:
    """A rebuilt program or an edited script gives other verdicts, so its journal must not serve."""
    files = filter(os.path.isfile, [str(shutil.which(words[0])), *words[1:]])
    return [(status.st_size, status.st_mtime_ns) for status in map(os.stat, files)]
