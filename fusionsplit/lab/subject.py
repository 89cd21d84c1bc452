"""What is under test: a model with its profiles, builder settings and data."""

import os
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from fusionsplit.errors import BadInput
from fusionsplit.graph.cut import Cutter
from fusionsplit.graph.model import Model, digest, source_files
from fusionsplit.graph.roles import shape_inputs
from fusionsplit.lab.journal import key_of
from fusionsplit.lab.options import Data, Options
from fusionsplit.placement.arguments import Profiles
from fusionsplit.probe.inputs import InputMaker
from fusionsplit.probe.reference import Given, shapes_of
from fusionsplit.probe.samples import Shapes
from fusionsplit.probe.traced import exposing
from fusionsplit.probe.userdata import check_inputs, load_arrays
from fusionsplit.profiles import Profile, ShapeRange
from fusionsplit.report.schema import Stage
from fusionsplit.settings import Settings
from fusionsplit.shapes.guess import guess_profiles
from fusionsplit.shapes.resolve import needs_profiles, resolve_profiles, resolve_shapes
from fusionsplit.trace import Arrays, CannotLoad, GaveUp, Rejected, Tracer, onnxruntime_installed


@dataclass(frozen=True)
class Subject:
    model: Model
    cutter: Cutter
    settings: Settings
    given: Given

    def as_stage(self) -> Stage:
        """The model as it is, with no barriers."""
        return Stage("model.onnx", self.cutter.profiles, list(self.cutter.facts.shape_inputs))

    def fingerprint(self) -> str:
        """Changes with anything here that could change a verdict."""
        settings = self.settings
        # Hashing gigabytes of weights would cost more than many a search.
        large = [*source_files(self.model)[1:], *map(Path, settings.static_plugins)]
        small = [Path(path).read_bytes() for path in (settings.calib, settings.config_script) if path]
        arrays = [array for run in (*self.given.inputs, *self.given.outputs) for array in run.values()]
        return key_of(
            digest(self.model),
            [(path.name, path.stat().st_size, path.stat().st_mtime_ns) for path in large],
            self.cutter.profiles,
            settings,
            self.given.shapes,
            self.given.tolerance,
            *small,
            *[part for array in arrays for part in (array.shape, array.tobytes())],
        )


def read_request(model: Model, profiles: Profiles, options: Options) -> tuple[list[Profile], Given]:
    """The user's profiles and data, checked against the model. Without profiles, they must be guessed."""
    graph = model.proto.graph
    inputs = check_inputs(graph, _arrays(options.get("inputs")))
    outputs = _arrays(options.get("reference"))
    _check_reference(outputs, len(inputs), [value.name for value in graph.output])
    shapes = list(options.get("shapes", ()))
    every = [*shapes, *(shapes_of(feeds, shape_inputs(graph, model.proto.functions)) for feeds in inputs)]
    if not profiles and needs_profiles(graph):
        # As in trtexec, shapes without a range make static profiles.
        static = [{name: ShapeRange(*[tuple(shape)] * 3) for name, shape in each.items()} for each in every]
        profiles = [each for index, each in enumerate(static) if each not in static[:index]]
        if not profiles:
            return [], Given(tolerance=options.get("tolerance"))
    resolved = resolve_profiles(graph, profiles)
    resolve_shapes(graph, resolved, every)
    complete = {tuple(each.items()): each for _, each in resolve_shapes(graph, resolved, shapes)}
    return resolved, Given(list(complete.values()), inputs, outputs, options.get("tolerance"))


def guess(model: Model, tracer: Tracer) -> list[Profile]:
    """Profiles at which onnxruntime runs the model, as far as it can tell."""
    proto, maker = model.proto, InputMaker(model.proto)
    outputs = [value.name for value in proto.graph.output]

    def accepts(shapes: Shapes) -> bool:
        try:
            if onnxruntime_installed():
                tracer.run(
                    (id(model), 0, *outputs),
                    lambda: exposing(proto, outputs).SerializeToString(),
                    model.folder,
                    maker.make(shapes, 0),
                )
        except CannotLoad:
            pass
        except (Rejected, GaveUp):
            return False
        return True

    return resolve_profiles(proto.graph, guess_profiles(proto.graph, accepts))


def _arrays(data: Data | None) -> list[Arrays]:
    if isinstance(data, str | os.PathLike):
        return load_arrays(data)
    return [{name: np.asarray(value) for name, value in run.items()} for run in data or ()]


def _check_reference(outputs: Sequence[Arrays], runs: int, names: list[str]) -> None:
    if outputs and len(outputs) != runs:
        raise BadInput(f"--reference holds {len(outputs)} runs and --inputs {runs}; give one for each.")
    for name in {name for arrays in outputs for name in arrays}.difference(names):
        raise BadInput(f"--reference holds {name!r}, but the model's outputs are {names}.")
