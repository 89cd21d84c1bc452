"""The types that an op's definition settles even when an input's is unknown, as after a custom op."""

from collections.abc import Sequence

from onnx import TensorProto
from onnx.defs import OpSchema

from fusionsplit.graph.operands import Call

_TENSOR_TYPES = {f"tensor({name.lower()})": number for name, number in TensorProto.DataType.items()}


def implied_type(call: Call, schema: OpSchema, output: int) -> int:
    """The element type of one of the outputs; 0 if nothing settles it."""
    formal = _formal(schema.outputs, output)
    if formal is None:
        return 0
    if schema.name == "Cast" and isinstance(to := call.attribute("to"), int):
        return to
    if len(formal.types) == 1:
        return _TENSOR_TYPES.get(next(iter(formal.types)), 0)
    shared = {
        fact.elem_type
        for index, fact in enumerate(call.inputs)
        if fact and fact.elem_type
        if (other := _formal(schema.inputs, index)) and other.type_str == formal.type_str
    }
    return shared.pop() if len(shared) == 1 else 0


def _formal(formals: Sequence[OpSchema.FormalParameter], index: int) -> OpSchema.FormalParameter | None:
    """The last one may stand for many, which need not be of one type."""
    formal = formals[min(index, len(formals) - 1)] if formals else None
    return formal if formal and formal.is_homogeneous else None
