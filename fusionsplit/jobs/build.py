"""Engines from a model or a patched folder. Only engines that passed every step are written."""

from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING

import onnx

from fusionsplit.errors import BadInput
from fusionsplit.files import check_output_file, check_output_folder
from fusionsplit.graph.edit import find_barriers, strip_barriers
from fusionsplit.graph.fingerprint import describe
from fusionsplit.graph.model import write_models
from fusionsplit.jobs.check import checked
from fusionsplit.jobs.results import new_report, publish
from fusionsplit.jobs.target import Target, open_target, proved, same_environment
from fusionsplit.lab.base import Proof
from fusionsplit.lab.engines import EngineLab
from fusionsplit.lab.options import Options, check_options
from fusionsplit.placement.arguments import Profiles, StrPath
from fusionsplit.report.schema import Check, Report

if TYPE_CHECKING:
    from typing_extensions import Unpack

ENGINE_SUFFIXES = (".engine", ".plan", ".trt")


def build(
    model: StrPath | onnx.ModelProto,
    profiles: Profiles = (),
    *,
    output: StrPath,
    **options: "Unpack[Options]",
) -> Check:
    """Write a folder that `Runtime` loads, or the bare engine if `output` ends in .engine, .plan or .trt."""
    check_options(options)
    target, path = open_target(model), Path(output)
    bare = path.suffix.lower() in ENGINE_SUFFIXES
    if bare and len(target.stages) > 1:
        raise BadInput(f"A split has {len(target.stages)} engines: give a folder as the output, not {path}.")
    (check_output_file if bare else check_output_folder)(path, target.files())
    with proved(target, profiles, options, output=path, reuse_timings=True) as (lab, proof):
        if proof.verdict.passed and bare:
            if proof.plugin:
                lab.bench.note(
                    "The engine needs the barrier plugin: `fusionsplit plugin build` makes its library."
                )
            (proof.folder / str(proof.stages[0].engine)).replace(path)
        elif proof.verdict.passed:
            for stage, source in zip(proof.stages, target.stages, strict=True):
                write_models({stage.model: source.proto}, source.folder, proof.folder)
            publish(_report(target, lab, proof), proof.folder, path)
        return checked(lab, proof)


def _report(target: Target, lab: EngineLab, proof: Proof) -> Report:
    report, earlier = new_report(lab, "healthy", proof), target.report
    if earlier is None:
        proto = target.model.proto
        barriers = find_barriers(proto)
        return replace(report, barriers=describe(strip_barriers(proto), barriers) if barriers else [])
    report = replace(
        report, model=earlier.model, model_sha256=earlier.model_sha256, barriers=earlier.barriers
    )
    # Only where the original is known to fail can the barriers be said to fix it.
    unchanged = (earlier.profiles, earlier.settings) == (report.profiles, report.settings)
    if earlier.status == "fixed" and unchanged and same_environment(report.environment, earlier):
        return replace(report, status="fixed", baseline=earlier.baseline, minimal=earlier.minimal)
    return report
