"""`split` and `apply`: from a model to a folder of stages with a report."""

import os
import shutil
from dataclasses import replace
from pathlib import Path

import onnx

from fusionsplit import __version__
from fusionsplit.barrier import Barrier
from fusionsplit.errors import BadInput
from fusionsplit.files import check_output_folder, new_folder
from fusionsplit.graph.cut import Cutter
from fusionsplit.graph.fingerprint import describe, locate
from fusionsplit.graph.model import Model, digest, source_files
from fusionsplit.graph.select import Selector
from fusionsplit.graph.splits import check_split, choose_splits
from fusionsplit.graph.walk import runtime_inputs
from fusionsplit.placement.arguments import (
    Patterns,
    Profiles,
    Source,
    StrPath,
    listed,
    open_model,
    optional_profiles,
    unpatch,
)
from fusionsplit.profiles import Profile
from fusionsplit.report.deploy import write_deploy_files
from fusionsplit.report.schema import FILE_NAME, Report, read_report
from fusionsplit.stages import write_stages


def split(
    model: Source, *, after: Patterns, profiles: Profiles = (), output: StrPath | None = None
) -> Report:
    """Cut a model after these nodes, and write the stages and an `unverified` report to a folder."""
    if not (patterns := listed(after)):
        raise BadInput("Say where to split, with --after.")
    folder = default_folder(model) if output is None else Path(output)
    source = open_model(model)
    check_output_folder(folder, source_files(source))
    proto, barriers = unpatch(source.proto)
    resolved = optional_profiles(proto, profiles)
    cutter = Cutter(proto, resolved)
    barriers += choose_splits(cutter, patterns)
    return _write_folder(source, cutter, barriers, _new_report(source, proto, resolved), folder)


def apply(
    report: StrPath | Report, model: Source, *, profiles: Profiles = (), output: StrPath | None = None
) -> Report:
    """Put a report's barriers into another export of its model, and write that to the folder `output`.

    The report's profiles, settings and plugin library carry over. The new report is `unverified`.
    """
    folder = default_folder(model) if output is None else Path(output)
    earlier, report_file = _open_report(report)
    source = open_model(model)
    check_output_folder(folder, source_files(source) + ([report_file] if report_file else []))
    proto, barriers = unpatch(source.proto)
    found = locate(proto, earlier.barriers)
    resolved = optional_profiles(proto, profiles or _carry_profiles(earlier, proto))
    cutter = Cutter(proto, resolved)
    selector = Selector(proto, cutter.facts)
    for barrier in found:
        if barrier.kind == "split":
            check_split(cutter, barrier.after)
        else:
            selector.check(barrier)
    draft = replace(_new_report(source, proto, resolved), settings=earlier.settings)
    library = _find_library(earlier, report_file)
    return _write_folder(source, cutter, barriers + found, draft, folder, library)


def default_folder(model: Source) -> Path:
    if not isinstance(model, str | os.PathLike):
        raise BadInput("Give an output folder: a model in memory has no name to make one from.")
    return Path(f"{Path(model).stem}.patched")


def _open_report(report: StrPath | Report) -> tuple[Report, Path | None]:
    file = None
    if not isinstance(report, Report):
        file = Path(report) / FILE_NAME if Path(report).is_dir() else Path(report)
        report = read_report(file)
    if not report.barriers:
        raise BadInput(
            f"The report is {report.status!r} and holds no barriers, so there is nothing to apply."
        )
    return report, file


def _carry_profiles(earlier: Report, proto: onnx.ModelProto) -> list[Profile]:
    """The report's profiles. Inputs that are gone hand theirs, in order, to those that are new."""
    names = [value.name for value in runtime_inputs(proto.graph)]
    gone = [name for name in earlier.inputs if name not in names]
    new = [name for name in names if name not in earlier.inputs]
    renames = dict(zip(gone, new, strict=True)) if len(gone) == len(new) else {}
    return [{renames.get(name, name): each for name, each in old.items()} for old in earlier.profiles]


def _find_library(earlier: Report, report_file: Path | None) -> Path | None:
    if report_file is None or not earlier.plugin_library:
        return None
    library = report_file.parent / Path(earlier.plugin_library).name
    return library if library.is_file() else None


def _new_report(source: Model, proto: onnx.ModelProto, profiles: list[Profile]) -> Report:
    dynamic_note = "No shapes were given, so the stages have no profiles. Give shapes to derive them."
    return Report(
        status="unverified",
        model=source.path.name if source.path else proto.graph.name,
        model_sha256=digest(source),
        profiles=profiles,
        environment={"fusionsplit": __version__},
        inputs=[value.name for value in runtime_inputs(proto.graph)],
        outputs=[value.name for value in proto.graph.output],
        notes=[] if profiles else [dynamic_note],
    )


def _write_folder(
    source: Model,
    cutter: Cutter,
    barriers: list[Barrier],
    report: Report,
    folder: Path,
    library: Path | None = None,
) -> Report:
    with new_folder(folder) as draft:
        stages = write_stages(source, cutter, barriers, draft)
        report = replace(report, barriers=describe(cutter.proto, barriers), stages=stages)
        if library is not None:
            shutil.copy(library, draft)
            report = replace(report, plugin="native", plugin_library=library.name)
        (draft / FILE_NAME).write_text(report.to_json(), encoding="utf-8")
        write_deploy_files(report, draft)
    return report
