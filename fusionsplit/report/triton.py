"""Triton's config.pbtxt for each stage, and the ensemble that joins several."""

from google.protobuf.text_encoding import CEscape
from onnx import TensorProto

from fusionsplit.report.schema import Report
from fusionsplit.report.stage_io import Port, StageIO, release_of

MODEL = "model"

# The types of the engine, which are not always the model's.
_TYPES: dict[int, str] = {
    TensorProto.FLOAT: "TYPE_FP32",
    TensorProto.DOUBLE: "TYPE_FP32",
    TensorProto.FLOAT16: "TYPE_FP16",
    TensorProto.BFLOAT16: "TYPE_BF16",
    TensorProto.INT8: "TYPE_INT8",
    TensorProto.INT32: "TYPE_INT32",
    TensorProto.INT64: "TYPE_INT64",
    TensorProto.UINT8: "TYPE_UINT8",
    TensorProto.BOOL: "TYPE_BOOL",
}
# With batching, Triton would take dimension 0 of every extra output and crossing tensor for the batch.
_NO_BATCHING = "max_batch_size: 0"


def c_string(text: str) -> str:
    """A string literal, for C++ and for protobuf's text format."""
    return f'"{CEscape(text.encode(), as_utf8=False)}"'


def model_names(stages: list[StageIO]) -> list[str]:
    return [MODEL] if len(stages) == 1 else [f"{MODEL}_stage{index + 1}" for index in range(len(stages))]


def inexpressible(stages: list[StageIO]) -> list[str]:
    """The tensors that a config cannot describe: scalars, and those of unknown rank or another type."""
    ports = (port for stage in stages for port in stage.inputs + stage.outputs)
    return list(dict.fromkeys(port.name for port in ports if not port.dims or port.elem_type not in _TYPES))


def configs(report: Report, stages: list[StageIO]) -> dict[str, str]:
    """The text of config.pbtxt, by the name of its model."""
    release = release_of(report)
    types = _TYPES | ({TensorProto.INT64: "TYPE_INT32"} if release and release[0] < 10 else {})
    texts = {name: _plan(name, each, types) for name, each in zip(model_names(stages), stages, strict=True)}
    if len(stages) > 1:
        texts[MODEL] = _ensemble(report, stages, types)
    return texts


def _plan(name: str, stage: StageIO, types: dict[int, str]) -> str:
    lines = [f'name: "{name}"', 'platform: "tensorrt_plan"', _NO_BATCHING]
    lines += [_port("input", port, types) for port in stage.inputs]
    lines += [_port("output", port, types) for port in stage.outputs]
    profiles = ", ".join(f'"{index}"' for index in range(len(stage.profiles) or 1))
    lines.append(f"instance_group {{ kind: KIND_GPU count: 1 profile: [{profiles}] }}")
    return "\n".join(lines) + "\n"


def _ensemble(report: Report, stages: list[StageIO], types: dict[int, str]) -> str:
    read = {port.name: port for stage in stages for port in stage.inputs}
    made = {port.name: port for stage in stages for port in stage.outputs}
    lines = [f'name: "{MODEL}"', 'platform: "ensemble"', _NO_BATCHING]
    lines += [_port("input", read[name], types) for name in report.inputs if name in read]
    lines += [_port("output", made[name], types) for name in report.outputs if name in made]
    lines.append("ensemble_scheduling {")
    for name, stage in zip(model_names(stages), stages, strict=True):
        used = [port for port in stage.outputs if port.name in read or port.name in report.outputs]
        lines += ["  step {", f'    model_name: "{name}"', "    model_version: -1"]
        for field, ports in (("input_map", stage.inputs), ("output_map", used)):
            for port in ports:
                lines.append(f"    {field} {{ key: {c_string(port.name)} value: {c_string(port.name)} }}")
        lines.append("  }")
    return "\n".join([*lines, "}", ""])


def _port(field: str, port: Port, types: dict[int, str]) -> str:
    data_type = types.get(port.elem_type, "TYPE_INVALID")
    shape = " is_shape_tensor: true" if port.holds_shape else ""
    dims = list(port.dims or ())
    return f"{field} {{ name: {c_string(port.name)} data_type: {data_type} dims: {dims}{shape} }}"
