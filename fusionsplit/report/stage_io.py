"""What a deployment must know of a written stage: its inputs, outputs and the profiles that they need."""

import re
from dataclasses import dataclass
from pathlib import Path

import onnx

from fusionsplit.graph import marks
from fusionsplit.graph.scopes import scoped_graphs
from fusionsplit.graph.walk import runtime_inputs
from fusionsplit.profiles import Profile
from fusionsplit.report.schema import Report, Stage


@dataclass(frozen=True)
class Port:
    name: str
    elem_type: int
    #: -1 for a dynamic dimension; None when the rank is unknown.
    dims: tuple[int, ...] | None
    holds_shape: bool

    @property
    def dynamic(self) -> bool:
        return self.holds_shape or self.dims is None or -1 in self.dims


@dataclass(frozen=True)
class StageIO:
    model: str
    engine: str
    inputs: list[Port]
    outputs: list[Port]
    #: Of the dynamic inputs only, since trtexec refuses shapes for a static model.
    profiles: list[Profile]
    has_plugin: bool


def read_stages(report: Report, folder: Path) -> list[StageIO]:
    return [_read(stage, folder) for stage in report.stages]


def release_of(report: Report) -> tuple[int, int] | None:
    """The TensorRT that the report was made with; None for none, and for TensorRT-RTX."""
    found = re.match(r"TensorRT (\d+)\.(\d+)", str(report.environment.get("tensorrt")))
    return (int(found[1]), int(found[2])) if found else None


def _read(stage: Stage, folder: Path) -> StageIO:
    graph = onnx.load(folder / stage.model, format="protobuf", load_external_data=False).graph
    inputs = [_port(value, value.name in stage.shape_inputs) for value in runtime_inputs(graph)]
    dynamic = [port.name for port in inputs if port.dynamic]
    profiles = [{name: each[name] for name in dynamic if name in each} for each in stage.profiles]
    return StageIO(
        model=stage.model,
        engine=Path(stage.engine).name if stage.engine else Path(stage.model).stem + ".engine",
        inputs=inputs,
        outputs=[_port(value, False) for value in graph.output],
        profiles=list(filter(None, profiles)),
        has_plugin=any(marks.is_barrier(node) for each in scoped_graphs(graph) for node in each.graph.node),
    )


def _port(value: onnx.ValueInfoProto, holds_shape: bool) -> Port:
    tensor = value.type.tensor_type
    dims = tuple(max(dim.dim_value, -1) if dim.HasField("dim_value") else -1 for dim in tensor.shape.dim)
    return Port(value.name, tensor.elem_type, dims if tensor.HasField("shape") else None, holds_shape)
