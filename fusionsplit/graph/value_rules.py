"""The elements of the small tensors from which shapes are computed."""

from collections.abc import Callable
from functools import reduce
from typing import Any

import numpy as np
from onnx import TensorProto, numpy_helper

from fusionsplit.graph import dims as d
from fusionsplit.graph.dims import Scalar
from fusionsplit.graph.operands import INTEGERS, REALS, Call, Fact, Unknown
from fusionsplit.graph.shape_rules import slice_arguments, split_sizes

_Operation = Callable[..., Scalar]


def _negate(flag: Scalar) -> Scalar:
    return d.sub(1, flag)


def _logic(less: _Operation, equal: _Operation) -> dict[str, _Operation]:
    return {
        "Equal": equal,
        "Less": less,
        "Greater": lambda a, b: less(b, a),
        "LessOrEqual": lambda a, b: d.at_least(_negate(less(b, a)), 0),
        "GreaterOrEqual": lambda a, b: d.at_least(_negate(less(a, b)), 0),
    }


def _plain(op: str) -> _Operation:
    return lambda *args: d.apply(op, *args)


_ON_INTEGERS: dict[str, _Operation] = {
    **_logic(d.less, d.equal),
    "Abs": lambda a: d.maximum(a, d.sub(0, a)),
    "Add": d.add,
    "And": d.minimum,
    "Div": d.truncdiv,
    "Max": lambda *options: reduce(d.maximum, options),
    "Min": lambda *options: reduce(d.minimum, options),
    "Mod": d.mod,
    "Mul": d.mul,
    "Neg": lambda a: d.sub(0, a),
    "Not": _negate,
    "Or": d.maximum,
    "Pow": lambda a, b: d.product([a] * b) if isinstance(b, int) and 0 <= b <= 4 else None,
    "Relu": lambda a: d.maximum(a, 0),
    "Sub": d.sub,
    "Where": d.where,
    "Xor": lambda a, b: _negate(d.equal(a, b)),
}

# Floats round at every step, so nothing about them is simplified.
_ON_REALS: dict[str, _Operation] = {
    **_logic(_plain("less"), _plain("equal")),
    **{op: _plain(op.lower()) for op in ("Ceil", "Floor", "Max", "Min", "Round", "Sqrt")},
    "Add": _plain("plus"),
    "Div": _plain("ratio"),
    "Mul": _plain("times"),
    "Neg": lambda a: d.apply("times", a, -1),
    "Pow": lambda a, b: d.apply("sqrt", a) if b == 0.5 else d.apply("times", a, a) if b == 2 else None,
    "Reciprocal": lambda a: d.apply("ratio", 1, a),
    "Sub": lambda a, b: d.apply("plus", a, d.apply("times", b, -1)),
}


def _map(operation: _Operation, *arrays: Any) -> Any:
    # Python's `sum` of an infinite bound is right, but leaves the CPU's "invalid" flag for numpy to report.
    with np.errstate(invalid="ignore"):
        return np.frompyfunc(operation, len(arrays), 1)(*arrays)


def _elementwise(call: Call, result: Fact) -> Any:
    op = call.node.op_type
    operation = (_ON_REALS if call.fact(0).elem_type in REALS else _ON_INTEGERS).get(op)
    if operation is None:
        raise Unknown
    if call.attribute("fmod"):
        operation = lambda a, b: d.sub(a, d.mul(d.truncdiv(a, b), b))  # noqa: E731
    values = _map(operation, *(call.value(index) for index in range(len(call.inputs))))
    return _map(_plain(REALS[result.elem_type]), values) if result.elem_type in REALS else values


def _cast(call: Call, result: Fact) -> Any:
    values, from_real = call.value(), call.fact(0).elem_type in REALS
    if result.elem_type in REALS:
        return _map(_plain(REALS[result.elem_type]), values)
    if result.elem_type == TensorProto.BOOL:
        return _map(lambda a: _negate(d.apply("equal", a, 0) if from_real else d.equal(a, 0)), values)
    return _map(_plain("trunc"), values) if from_real else values


def _clip(call: Call, result: Fact) -> Any:
    if result.elem_type not in INTEGERS:
        raise Unknown
    values = _map(d.maximum, call.value(), call.value(1)) if call.has(1) else call.value()
    return _map(d.minimum, values, call.value(2)) if call.has(2) else values


def _reduce(operation: _Operation) -> Callable[[Call, Fact], Any]:
    def rule(call: Call, result: Fact) -> Any:
        if result.elem_type not in INTEGERS or any(dim != 1 for dim in result.dims or ()):
            raise Unknown
        return reduce(operation, call.value().flat)

    return rule


def _indices(call: Call, index: int) -> np.ndarray:
    return np.array(call.integers(index), np.int64).reshape(call.value(index).shape)


def _slice(call: Call, result: Fact) -> Any:
    values = call.value()
    for axis, start, end, step in slice_arguments(call):
        if not isinstance(start, int) or not isinstance(end, int):
            raise Unknown
        values = values.take(np.arange(values.shape[axis])[start:end:step], axis)
    return values


def _constant_of_shape(call: Call, result: Fact) -> Any:
    tensor = call.attribute("value")
    if tensor and tensor.data_location == TensorProto.EXTERNAL:
        raise Unknown
    return np.full(_shape(result), as_elements(numpy_helper.to_array(tensor)).item() if tensor else 0, object)


def _range(call: Call, result: Fact) -> Any:
    if result.elem_type not in INTEGERS:
        raise Unknown
    start, delta = call.required(0)[0], call.required(2)[0]
    return [d.add(start, d.mul(delta, index)) for index in range(_shape(result)[0])]


def _shape(result: Fact) -> Any:
    return result.dims


def _same(call: Call, result: Fact) -> Any:
    return call.value()


#: Each gives the elements of the one output, in order, or raises Unknown.
_RULES: dict[str, Callable[[Call, Fact], Any]] = {
    **dict.fromkeys([*_ON_INTEGERS, *_ON_REALS], _elementwise),
    **dict.fromkeys(("Flatten", "Identity", "Reshape", "Squeeze", "Unsqueeze"), _same),
    **dict.fromkeys(("Cast", "CastLike"), _cast),
    "Clip": _clip,
    "Concat": lambda call, _: np.concatenate(
        [call.value(index) for index in range(len(call.inputs))], call.attribute("axis", 1)
    ),
    "ConstantOfShape": _constant_of_shape,
    "Expand": lambda call, result: np.broadcast_to(call.value(), _shape(result)),
    "Gather": lambda call, _: call.value().take(_indices(call, 1), call.attribute("axis", 0)),
    "Range": _range,
    "ReduceMax": _reduce(d.maximum),
    "ReduceMin": _reduce(d.minimum),
    "ReduceProd": _reduce(d.mul),
    "ReduceSum": _reduce(d.add),
    "Shape": lambda call, _: call.dims()[call.attribute("start") : call.attribute("end")],
    "Size": lambda call, _: d.product(call.dims()),
    "Slice": _slice,
    "Tile": lambda call, _: np.tile(call.value(), _indices(call, 1)),
    "Transpose": lambda call, _: call.value().transpose(call.attribute("perm")),
}


def as_elements(array: np.ndarray) -> np.ndarray:
    return (array.astype(np.int64) if array.dtype == bool else array).astype(object)


def output_value(call: Call, index: int, result: Fact) -> np.ndarray | None:
    """The elements of the output at `index`, whose type and dimensions `result` gives."""
    if call.node.op_type == "Split":
        ends = np.cumsum(np.array(split_sizes(call), np.int64))
        values = np.split(call.value(), ends, call.attribute("axis", 0))[index]
    elif rule := _RULES.get(call.node.op_type):
        values = rule(call, result)
    else:
        return None
    values = np.array(values, object).reshape(_shape(result))
    if result.elem_type in INTEGERS:
        limit = 2**31 if result.elem_type == TensorProto.INT32 else 2**63
        for position, value in enumerate(values.flat):
            if isinstance(value, float) or (isinstance(value, int) and not -limit <= value < limit):
                values.flat[position] = None  # It overflowed.
    return None if values.size and all(value is None for value in values.flat) else values
