"""A model, or a folder of stages, opened to be built as it is."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, fields, replace
from pathlib import Path
from typing import Any

import onnx

from fusionsplit.errors import BadInput, Unavailable
from fusionsplit.graph.join import join_stages
from fusionsplit.graph.model import Model, load, source_files
from fusionsplit.graph.walk import runtime_inputs
from fusionsplit.lab.base import Proof
from fusionsplit.lab.bench import Bench, open_bench
from fusionsplit.lab.engines import EngineLab
from fusionsplit.lab.options import Options
from fusionsplit.placement.arguments import Profiles, StrPath
from fusionsplit.report.schema import FILE_NAME, Report, read_report
from fusionsplit.report.summary import where
from fusionsplit.settings import Settings


@dataclass(frozen=True)
class Target:
    #: For a split, all the stages joined.
    model: Model
    stages: list[Model]
    #: A folder's own.
    report: Report | None = None
    folder: Path | None = None

    def files(self) -> list[Path]:
        return [path for stage in self.stages for path in source_files(stage)]


def open_target(source: StrPath | onnx.ModelProto) -> Target:
    if isinstance(source, onnx.ModelProto) or not Path(source).is_dir():
        model = load(source)
        return Target(model, [model])
    folder = Path(source)
    report = read_report(folder)
    if not report.stages:
        raise BadInput(f"{folder / FILE_NAME} says {report.status!r}, and lists no model.")
    for name in [*(stage.model for stage in report.stages), report.plugin_library, report.timing_cache]:
        if name and Path(name).name != name:
            raise BadInput(f"{folder / FILE_NAME} names {name!r}, which is not a file in its folder.")
    stages = [load(folder / stage.model) for stage in report.stages]
    if len(stages) == 1:
        return Target(stages[0], stages, report, folder)
    joined = join_stages([stage.proto for stage in stages], report.inputs, report.outputs)
    return Target(Model(joined, None, folder), stages, report, folder)


@contextmanager
def proved(
    target: Target,
    profiles: Profiles,
    options: Options,
    *,
    output: Path | None = None,
    reuse_timings: bool = False,
) -> Iterator[tuple[EngineLab, Proof]]:
    """Build the target in fresh processes and put it through every step.

    A folder's profiles, settings and plugin library apply unless others are given.
    """
    report, folder = target.report, target.folder
    if report is not None:
        options = {**options, "settings": _overridden(report.settings, options.get("settings", Settings()))}
        inputs = {value.name for value in target.model.proto.graph.input}
        profiles = profiles or [
            {name: each[name] for name in each if name in inputs} for each in report.profiles
        ]
    with open_bench(target.model, profiles, options, output=output) as bench:
        lab, caches = EngineLab(bench), []
        cutter, draft = bench.subject.cutter, bench.scratch / "draft"
        draft.mkdir()
        stages = [bench.subject.as_stage()]
        if report is not None and folder is not None:
            same = _compare_environments(bench, report)
            if same and reuse_timings and report.timing_cache:
                caches.append((folder / report.timing_cache).read_bytes())
            if report.plugin_library and _major(bench.environment) == _major(report.environment):
                lab.plugin(folder / report.plugin_library)
            stages = report.stages
            if cutter.profiles != report.profiles:
                stages = [
                    replace(
                        stage,
                        profiles=cutter.profiles_for(
                            [value.name for value in runtime_inputs(model.proto.graph)], stage.shape_inputs
                        ),
                    )
                    for stage, model in zip(stages, target.stages, strict=True)
                ]
        lab.announce("build", 1)
        proof = lab.prove_stages(stages, folder, draft, caches=caches)
        if proof.verdict.status == "skip":
            raise Unavailable(f"The model could not be tried:\n{proof.verdict.message}")
        yield lab, proof


def same_environment(environment: dict[str, Any], report: Report) -> bool:
    return all(environment[key] == report.environment.get(key) for key in ("tensorrt", "gpu"))


def _compare_environments(bench: Bench, report: Report) -> bool:
    same = same_environment(bench.environment, report)
    if report.environment.get("tensorrt") and not same:
        bench.note(
            f"The repair was proved on {where(report.environment)}, and this is {where(bench.environment)}."
        )
    return same


def _major(environment: dict[str, Any]) -> str:
    return str(environment.get("tensorrt")).partition(".")[0]


def _overridden(saved: Settings, given: Settings) -> Settings:
    changes = {each.name: getattr(given, each.name) for each in fields(Settings)}
    return replace(
        saved, **{name: value for name, value in changes.items() if value != getattr(Settings(), name)}
    )
