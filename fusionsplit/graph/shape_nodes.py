"""Nodes that recompute the shape of a tensor that a piece does not have, from the inputs that it has."""

from collections.abc import Callable, Container, Iterator
from functools import reduce
from itertools import count
from typing import Any

import numpy as np
import onnx
from onnx import TensorProto, helper, numpy_helper

from fusionsplit.graph.bounds import fold
from fusionsplit.graph.dims import Expr, Scalar, low
from fusionsplit.graph.facts import Facts

#: The ONNX op for each operation on integers, and the first opset in which it takes int64.
_OPS = {
    **dict.fromkeys(("sum", "plus"), ("Add", 7)),
    **dict.fromkeys(("product", "times"), ("Mul", 7)),
    **dict.fromkeys(("truncdiv", "exactdiv"), ("Div", 7)),
    "equal": ("Equal", 7),
    "less": ("Less", 9),
    "where": ("Where", 9),
    "floordiv": ("Div", 10),
    "mod": ("Mod", 10),
    "min": ("Min", 12),
    "max": ("Max", 12),
}
#: A longer formula costs more than passing the tensor.
_MAX_DEPTH = 40


class Formulas:
    """Tells which Shape and Size outputs follow from the dimensions of the model's own inputs."""

    def __init__(self, facts: Facts, opset: int) -> None:
        self._facts, self._opset = facts, opset
        self._known: dict[Expr, bool] = {}
        #: For each symbol, the first input that has it, and where.
        self.origins: dict[str, tuple[str, int]] = {}
        for name, fact in facts.inputs.items():
            for place, part in enumerate((fact.dims or ()) if fact.value is None else fact.value.flat):
                if isinstance(part, Expr):
                    self.origins.setdefault(part.text, (name, place))

    def elements(self, name: str) -> list[Scalar]:
        value = self._facts[name].value
        return [None] if value is None else list(value.flat)

    def cover(self, name: str) -> bool:
        return all(map(self.can_write, self.elements(name)))

    def can_write(self, value: Scalar) -> bool:
        if not isinstance(value, Expr):
            return value is not None
        return value.depth <= _MAX_DEPTH and fold(value, self._known, self._has_op)

    def _has_op(self, expr: Expr) -> bool:
        if expr.op == "symbol":
            return True
        # Floats are left out: runtimes round them differently.
        return (
            expr.op in _OPS
            and _OPS[expr.op][1] <= self._opset
            and all(self._known[arg] if isinstance(arg, Expr) else _is_int64(arg) for arg in expr.args)
        )


class ShapeWriter:
    """`locate` gives the input and axis that have a dimension. `inputs` gains the model's own as needed."""

    def __init__(
        self, formulas: Formulas, facts: Facts, locate: Callable[[Expr], tuple[str, int] | None]
    ) -> None:
        self.nodes: list[onnx.NodeProto] = []
        self.inputs: set[str] = set()
        self._formulas, self._locate = formulas, locate
        self._facts = facts
        self._written: dict[Any, str] = {}
        self._names = _fresh_names(facts)

    def write(self, name: str) -> None:
        """Add the nodes that give the Shape or Size output `name`."""
        parts = [self._vector(element) for element in self._formulas.elements(name)]
        joined = self._node("Concat", *parts, axis=0) if parts else self._constant([])
        tail = [joined] if self._facts[name].dims else [joined, self._constant(0)]
        self.nodes.append(helper.make_node("Identity" if len(tail) == 1 else "Gather", tail, [name]))

    def _vector(self, value: Scalar) -> str:
        """A tensor of one element. `_MAX_DEPTH` bounds the recursion."""
        if not isinstance(value, Expr):
            return self._constant([value])
        if value not in self._written:
            self._written[value] = self._compute(value)
        return self._written[value]

    def _compute(self, expr: Expr) -> str:
        if found := self._locate(expr):
            return self._node("Gather", self._node("Shape", found[0]), self._constant([found[1]]))
        if expr.op == "symbol":
            name, place = self._formulas.origins[expr.text]
            self.inputs.add(name)
            if name in self._facts.shape_inputs:
                source = self._node("Reshape", self._as_int64(name), self._constant([-1]))
            else:
                source = self._node("Shape", name)
            return self._node("Gather", source, self._constant([place]))
        op, operands = _OPS[expr.op][0], [self._vector(arg) for arg in expr.args]
        if op == "Where":
            return self._node(op, self._node("Cast", operands[0], to=TensorProto.BOOL), *operands[1:])
        if expr.op == "floordiv" and min(map(low, expr.args)) < 0:
            # Div rounds towards zero.
            operands[0] = self._node("Sub", operands[0], self._node("Mod", *operands))
        result = reduce(lambda a, b: self._node(op, a, b), operands)
        return self._as_int64(result) if op in ("Equal", "Less") else result

    def _as_int64(self, name: str) -> str:
        return self._node("Cast", name, to=TensorProto.INT64)

    def _constant(self, value: Any) -> str:
        return self._node("Constant", value=numpy_helper.from_array(np.array(value, np.int64)))

    def _node(self, op: str, *inputs: str, **attributes: Any) -> str:
        node = helper.make_node(op, inputs, [], **attributes)
        key = node.SerializeToString()
        if key not in self._written:
            node.name = self._written[key] = next(self._names)
            node.output.append(node.name)
            self.nodes.append(node)
        return self._written[key]


def _is_int64(value: Scalar) -> bool:
    return isinstance(value, int) and -(2**63) <= value < 2**63


def _fresh_names(taken: Container[str]) -> Iterator[str]:
    return (name for number in count() if (name := f"fusionsplit_shape_{number}") not in taken)
