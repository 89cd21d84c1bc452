"""What is known of the outputs of If, Loop and Scan."""

from collections.abc import Callable
from typing import Any

import numpy as np
from onnx import TensorProto

from fusionsplit.graph import dims as d
from fusionsplit.graph.dims import Scalar
from fusionsplit.graph.operands import Call, Fact, Unknown

#: Takes the name of a body's attribute and the facts of its inputs; gives those of its outputs.
_Run = Callable[..., list[Fact]]


def _either(condition: Scalar, a: Fact, b: Fact) -> Fact:
    if isinstance(condition, int):
        return a if condition else b
    elem_type = a.elem_type or b.elem_type
    if a.dims is None or b.dims is None or len(a.dims) != len(b.dims):
        return Fact(elem_type, container=a.container)
    dims: Any = tuple(d.where(condition, *pair) for pair in zip(a.dims, b.dims, strict=True))
    if a.value is None or b.value is None or a.dims != b.dims:
        return Fact(elem_type, dims)
    values = [d.where(condition, *pair) for pair in zip(a.value.flat, b.value.flat, strict=True)]
    return Fact(elem_type, dims, np.array(values, object).reshape(dims))


def _scalar(fact: Fact) -> Scalar:
    return None if fact.value is None else fact.value.item()


def _if(call: Call, run: _Run) -> list[Fact]:
    pairs = zip(run("then_branch", []), run("else_branch", []), strict=True)
    return [_either(_scalar(call.fact(0)), *pair) for pair in pairs]


def _settle(states: list[Fact], step: Callable[[list[Fact]], list[Fact]]) -> tuple[list[Fact], list[Fact]]:
    """Forget what an iteration changes until the rest holds for all. Gives the states and other outputs."""
    while True:
        results = step(states)
        merged = [_either(None, *pair) for pair in zip(states, results[: len(states)], strict=True)]
        if all(old.key == new.key for old, new in zip(states, merged, strict=True)):
            return states, results[len(states) :]
        states = merged


def _without_value(fact: Fact) -> Fact:
    return Fact(fact.elem_type, fact.dims, container=fact.container)


def _stacked(fact: Fact, count: Scalar, axis: int) -> Fact:
    if fact.dims is None:
        return Fact(fact.elem_type)
    # With no iteration, runtimes make up the other dimensions.
    dims: list[Any] = [dim if isinstance(dim, int) or d.low(count) >= 1 else None for dim in fact.dims]
    dims.insert(axis % (len(dims) + 1), count)
    return Fact(fact.elem_type, tuple(dims))


def _loop(call: Call, run: _Run) -> list[Fact]:
    condition = call.fact(1) if call.has(1) else Fact(TensorProto.BOOL, (), np.array(1, object))
    carried = [_without_value(call.fact(index)) for index in range(2, len(call.inputs))]
    counter = Fact(TensorProto.INT64, ())
    (condition, *carried), scanned = _settle([condition, *carried], lambda now: run("body", [counter, *now]))
    count = d.maximum(_scalar(call.fact(0)), 0) if call.has(0) and _scalar(condition) == 1 else None
    return carried + [_stacked(fact, count, 0) for fact in scanned]


def _scan(call: Call, run: _Run) -> list[Fact]:
    if call.opset < 9:
        raise Unknown
    first = len(call.inputs) - call.attribute("num_scan_inputs")
    slices, count = [], None
    for index, axis in enumerate(call.attribute("scan_input_axes", [0] * (len(call.inputs) - first)), first):
        dims: Any = call.dims(index)
        count = dims.pop(axis)
        slices.append(Fact(call.fact(index).elem_type, tuple(dims)))
    carried = [_without_value(call.fact(index)) for index in range(first)]
    scanned = run("body", carried + slices)[first:]  # Unlike a Loop's, the states must keep their shapes.
    axes = call.attribute("scan_output_axes", [0] * len(scanned))
    return carried + [_stacked(fact, count, axis) for fact, axis in zip(scanned, axes, strict=True)]


CONTROL_RULES: dict[str, Callable[[Call, _Run], list[Fact]]] = {"If": _if, "Loop": _loop, "Scan": _scan}
