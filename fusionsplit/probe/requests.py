"""What a probe is asked to build and to run."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path

import onnx

from fusionsplit.graph import marks
from fusionsplit.probe.calibration import calibration_for
from fusionsplit.probe.reference import Comparison
from fusionsplit.probe.samples import Sample
from fusionsplit.probe.traced import all_nodes
from fusionsplit.profiles import Profile
from fusionsplit.settings import Settings
from fusionsplit.trace import Arrays


@dataclass(frozen=True)
class BuildJob:
    model: bytes
    #: External data is looked up beside this path.
    path: Path
    profiles: list[Profile]
    settings: Settings
    nodes: int
    barrier_nodes: list[str]
    #: A library's path, or "python".
    plugin: str | None
    calibration: bytes | None


@dataclass(frozen=True)
class RunJob:
    engines: Sequence[Path]
    plugin: str | None
    nodes: int
    outputs: list[str]
    samples: Sequence[Sample]
    #: None for a sample whose inputs are not known.
    inputs: Callable[[Sample], Arrays | None]
    compare: Callable[[Sample, Arrays], Comparison]
    #: Run everything once more with device memory that we manage, and poison.
    user_memory: bool = False
    #: Go on after wrong numbers, to fill the report's table.
    every_sample: bool = False


def build_job(
    proto: onnx.ModelProto, path: Path, profiles: list[Profile], settings: Settings, plugin: Callable[[], str]
) -> BuildJob:
    """`plugin` is asked only if the model has barrier nodes."""
    barrier_nodes = [node.name for node in all_nodes(proto.graph.node) if marks.is_barrier(node)]
    return BuildJob(
        model=proto.SerializeToString(),
        path=path.absolute(),
        profiles=profiles,
        settings=settings,
        nodes=len(proto.graph.node),
        barrier_nodes=barrier_nodes,
        plugin=plugin() if barrier_nodes else None,
        calibration=calibration_for(settings.calib, proto) if settings.calib else None,
    )
