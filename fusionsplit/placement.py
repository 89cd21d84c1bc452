"""Placing barriers by hand. Nothing here needs TensorRT or a GPU, and nothing changes its argument.

Every verb first takes out the barriers that a model has, and puts them back with its own. So labels such as
"Relu#3", which count nodes, mean the same before and after.
"""

import os
import shutil
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Literal, Union, overload

import onnx

from fusionsplit import __version__
from fusionsplit.barrier import Barrier
from fusionsplit.errors import BadInput
from fusionsplit.files import check_output_folder, new_folder
from fusionsplit.graph import surgeon
from fusionsplit.graph.cut import Cutter
from fusionsplit.graph.edit import find_barriers, insert_barriers, strip_barriers
from fusionsplit.graph.facts import infer_facts
from fusionsplit.graph.fingerprint import describe, locate
from fusionsplit.graph.model import Model, check_model_output, digest, load, save, source_files
from fusionsplit.graph.select import Selector
from fusionsplit.graph.splits import check_split, choose_splits
from fusionsplit.graph.walk import runtime_inputs
from fusionsplit.inspection import Inspection, describe_tensors, narrowest_splits
from fusionsplit.profiles import Profile
from fusionsplit.report.schema import FILE_NAME, Report, read_report
from fusionsplit.shapes.resolve import needs_profiles, resolve_profiles
from fusionsplit.stages import write_stages

if TYPE_CHECKING:
    from onnx_graphsurgeon import Graph

StrPath = str | os.PathLike[str]
Source = Union[StrPath, onnx.ModelProto, "Graph"]
#: One name or glob, or several.
Patterns = str | Iterable[str]
#: Per profile, each input's min, opt and max shape.
Profiles = Sequence[Mapping[str, Sequence[Sequence[int]]]]
InGraphKind = Literal["plugin", "output"]


def inspect(
    model: Source,
    *,
    node: Patterns = (),
    tensor: Patterns = (),
    op: Patterns = (),
    kind: InGraphKind | None = None,
    profiles: Profiles = (),
    splits: int = 5,
) -> Inspection:
    """List a model's sites, its barriers, and its `splits` narrowest places to split.

    With `node`, `tensor` or `op`, only the tensors that they name are listed, sites or not.
    """
    if kind is not None:
        _check_kind(kind)
    proto, barriers = _unpatch(_open(model, to_write=False).proto)
    resolved = _resolve(proto, profiles)
    cutter = Cutter(proto, resolved)
    selector = Selector(proto, cutter.facts)
    named = {
        site
        for find, patterns in (
            (selector.outputs_of_node, node),
            (selector.named, tensor),
            (selector.outputs_of_op, op),
        )
        for pattern in _listed(patterns)
        for site in find(pattern)
    }
    sites, not_sites = [], []
    for site in selector.tensors:
        if (kind in site.kinds) if kind else site.kinds:
            sites += [site] if site in named or not named else []
        elif site in named:
            not_sites.append(site)
    return Inspection(
        sites=describe_tensors(sites, cutter.facts, resolved),
        not_sites=describe_tensors(not_sites, cutter.facts, resolved),
        barriers=barriers,
        splits=narrowest_splits(cutter, splits),
    )


@overload
def insert(
    model: StrPath | onnx.ModelProto,
    *,
    after: Patterns = ...,
    before: Patterns = ...,
    tensor: Patterns = ...,
    op: Patterns = ...,
    kind: InGraphKind = ...,
    output: StrPath | None = ...,
) -> onnx.ModelProto: ...


@overload
def insert(
    model: "Graph",
    *,
    after: Patterns = ...,
    before: Patterns = ...,
    tensor: Patterns = ...,
    op: Patterns = ...,
    kind: InGraphKind = ...,
    output: StrPath | None = ...,
) -> "Graph": ...


def insert(
    model: Source,
    *,
    after: Patterns = (),
    before: Patterns = (),
    tensor: Patterns = (),
    op: Patterns = (),
    kind: InGraphKind = "plugin",
    output: StrPath | None = None,
) -> Union[onnx.ModelProto, "Graph"]:
    """Return a copy with barriers after nodes, before nodes, on tensors, and after all nodes of an op type.

    A Graph gives a Graph. The copy refers to external data where the original does; `output` is written with
    its own.
    """
    _check_kind(kind)
    places = [_listed(patterns) for patterns in (after, before, tensor, op)]
    if not any(places):
        raise BadInput("Say where the barriers go, with --after, --before, --tensor or --op.")
    source = _open_for_edit(model, output)
    proto, barriers = _unpatch(source.proto)
    facts = infer_facts(proto)
    barriers += Selector(proto, facts).barriers(kind, *places)
    return _deliver(replace(source, proto=insert_barriers(proto, barriers, facts)), model, output)


@overload
def strip(model: StrPath | onnx.ModelProto, *, output: StrPath | None = ...) -> onnx.ModelProto: ...


@overload
def strip(model: "Graph", *, output: StrPath | None = ...) -> "Graph": ...


def strip(model: Source, *, output: StrPath | None = None) -> Union[onnx.ModelProto, "Graph"]:
    """Return a copy without our barriers and extra outputs, and write it to `output` if that is given."""
    source = _open_for_edit(model, output)
    return _deliver(replace(source, proto=strip_barriers(source.proto)), model, output)


def split(
    model: Source, *, after: Patterns, profiles: Profiles = (), output: StrPath | None = None
) -> Report:
    """Cut a model after these nodes, and write the stages and an `unverified` report to a folder."""
    if not (patterns := _listed(after)):
        raise BadInput("Say where to split, with --after.")
    folder = default_folder(model) if output is None else Path(output)
    source = _open(model)
    check_output_folder(folder, source_files(source))
    proto, barriers = _unpatch(source.proto)
    resolved = _resolve(proto, profiles)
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
    source = _open(model)
    check_output_folder(folder, source_files(source) + ([report_file] if report_file else []))
    proto, barriers = _unpatch(source.proto)
    found = locate(proto, earlier.barriers)
    resolved = _resolve(proto, profiles or _carry_profiles(earlier, proto))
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


def _listed(patterns: Patterns) -> list[str]:
    return [patterns] if isinstance(patterns, str) else list(patterns)


def _check_kind(kind: str) -> None:
    if kind not in ("plugin", "output"):
        raise BadInput(f"The kind is 'plugin' or 'output', not {kind!r}. To cut a model, use `split`.")


def _open(model: Source, to_write: bool = True) -> Model:
    if isinstance(model, str | os.PathLike | onnx.ModelProto):
        return load(model, to_write=to_write)
    if surgeon.is_graph(model):
        return load(surgeon.to_proto(model), to_write=to_write)
    raise BadInput(f"A model is a path, a ModelProto or a graphsurgeon Graph, not {type(model).__name__}.")


def _open_for_edit(model: Source, output: StrPath | None) -> Model:
    source = _open(model, to_write=output is not None)
    if output is not None:
        check_model_output(source, Path(output))
    return source


def _unpatch(proto: onnx.ModelProto) -> tuple[onnx.ModelProto, list[Barrier]]:
    barriers = find_barriers(proto)
    return strip_barriers(proto) if barriers else proto, barriers


def _deliver(edited: Model, given: Source, output: StrPath | None) -> Union[onnx.ModelProto, "Graph"]:
    if output is not None:
        save(edited, Path(output))
    return surgeon.to_graph(edited.proto) if surgeon.is_graph(given) else edited.proto


def _resolve(proto: onnx.ModelProto, profiles: Profiles) -> list[Profile]:
    """Placement works without shapes: a dynamic model then has no profiles."""
    if not profiles and needs_profiles(proto.graph):
        return []
    return resolve_profiles(proto.graph, profiles)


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
    return report
