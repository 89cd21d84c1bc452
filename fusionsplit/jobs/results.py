"""From a confirmation to a report, and from both to a folder."""

import re
import shutil
import time
from dataclasses import replace
from pathlib import Path
from typing import Any

import onnx

from fusionsplit.diagnose import HEALTHY_ADVICE, Diagnosis
from fusionsplit.files import publish_folder
from fusionsplit.graph import marks
from fusionsplit.graph.model import digest
from fusionsplit.graph.reader import read_proto
from fusionsplit.lab.base import Lab, Proof
from fusionsplit.lab.plugin import PYTHON
from fusionsplit.lab.proving import TIMING_CACHE
from fusionsplit.probe.calibration import calibration_for
from fusionsplit.profiles import ShapeRange
from fusionsplit.report.deploy import write_deploy_files
from fusionsplit.report.html import write_html
from fusionsplit.report.schema import FILE_NAME, Report
from fusionsplit.verdict import Verdict

CALIBRATION = "calibration.cache"
HEALTHY = {"cause": "Nothing failed.", "advice": HEALTHY_ADVICE}


def new_report(lab: Lab, status: Any, proof: Proof | None = None, **fields: Any) -> Report:
    """The report on the lab's subject; `proof` is the passed confirmation that `status` rests on."""
    bench, subject = lab.bench, lab.subject
    graph, records = subject.model.proto.graph, list(bench.ledger.records)
    nodes = max(1, len(graph.node))
    extra = set(marks.extra_outputs(graph))
    outputs = [value for value in graph.output if value.name not in extra]
    integers = [value for value in outputs if value.type.tensor_type.elem_type == onnx.TensorProto.INT64]
    report = Report(
        status=status,
        model=subject.model.path.name if subject.model.path else graph.name,
        model_sha256=digest(subject.model),
        profiles=subject.cutter.profiles,
        environment={**bench.environment, "onnxruntime": bench.tracer.version},
        settings=subject.settings,
        inputs=list(subject.cutter.facts.inputs),
        outputs=[value.name for value in outputs],
        output_types={value.name: "int64" for value in integers},
        shapes_guessed=bench.shapes_guessed,
        notes=[*bench.notes, *_limits(lab, proof.verdict if proof else None)],
        builds=sum(record.builds for record in records),
        whole_builds=sum(record.whole for record in records if record.builds),
        work=round(sum(record.nodes for record in records) / nodes, 2),
        seconds=round(time.monotonic() - bench.started, 2),
        probes=records,
    )
    if proof is not None:
        native = proof.plugin not in (None, PYTHON)
        report = replace(
            report,
            verified="command" if not lab.has_windows else "build" if bench.build_only else "run",
            stages=proof.stages,
            plugin="native" if native else "python" if proof.plugin else None,
            plugin_library=proof.plugin if native else None,
            timing_cache=TIMING_CACHE if (proof.folder / TIMING_CACHE).exists() else None,
            confirmation=proof.verdict,
            passing_runs=proof.passes,
        )
    return replace(report, **fields)


def advice(diagnosis: Diagnosis | None, searched: bool = False) -> dict[str, str] | None:
    """After a search, without the sentences that advise one."""
    if diagnosis is None:
        return None
    sentences = re.split(r"(?<=\.) ", diagnosis.advice)
    kept = [each for each in sentences if not (searched and "fusionsplit auto" in each)]
    return {
        "cause": diagnosis.cause,
        "advice": " ".join(kept) or "A barrier, or other ops in its place, may avoid it.",
    }


def publish(report: Report, draft: Path, folder: Path, searched: onnx.ModelProto | None = None) -> Report:
    """Complete a draft that holds the report's stages, and move it into place."""
    if report.settings.calib and report.plugin:
        cache = Path(shutil.copy(report.settings.calib, draft / CALIBRATION))
        for stage in report.stages:
            cache.write_bytes(calibration_for(str(cache), read_proto(draft / stage.model)))
        report = replace(report, settings=replace(report.settings, calib=str(folder.resolve() / CALIBRATION)))
    (draft / FILE_NAME).write_text(report.to_json(), encoding="utf-8")
    write_deploy_files(report, draft)
    if searched is not None:
        write_html(report, searched, draft)
    publish_folder(draft, folder)
    return report


def _limits(lab: Lab, passed: Verdict | None) -> list[str]:
    """What a reader must know before relying on the result."""
    notes = []
    if lab.flakiness.seen:
        notes.append(
            f"The failure is flaky: it showed in {lab.flakiness.failures} of {lab.flakiness.runs} runs of "
            f"one candidate, so confirmations were repeated up to {lab.flakiness.proof_passes()} times."
        )
    if passed is None:
        return notes
    if not lab.has_windows:
        notes.append("Only the check command judged this: fusionsplit did not compare the numbers.")
    elif lab.bench.build_only:
        notes.append("Only the build was verified: an engine that builds can still give wrong numbers.")
    else:
        ran = [(run.profile, run.shapes) for run in passed.runs]
        for index, profile in enumerate(lab.subject.cutter.profiles):
            for bound in ShapeRange._fields:
                if (index, {name: list(getattr(each, bound)) for name, each in profile.items()}) not in ran:
                    notes.append(
                        f"The {bound} shapes of profile {index} were not run: onnxruntime rejects them."
                    )
    for note in dict.fromkeys(run.note for run in passed.runs if run.note):
        count = sum(run.note == note for run in passed.runs)
        notes.append(f"In {count} of {len(passed.runs)} runs: {note}.")
    return notes
