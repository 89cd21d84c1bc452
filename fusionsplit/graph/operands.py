"""What is known of one tensor, and a node seen together with what is known of its inputs."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
import onnx
from onnx import TensorProto

from fusionsplit.graph.dims import Dim, Expr, Scalar
from fusionsplit.graph.roles import MAX_SHAPE_VALUES

INTEGERS = frozenset({TensorProto.INT32, TensorProto.INT64, TensorProto.BOOL})
REALS: dict[int, str] = {TensorProto.FLOAT: "float32", TensorProto.DOUBLE: "float64"}
#: Floats reach a shape as scalars or as Resize's scales, one per axis.
_MAX_REALS = 8


@dataclass(frozen=True, eq=False)
class Fact:
    #: 0 when it is unknown, or the value is not a tensor.
    elem_type: int = 0
    #: None when the rank is unknown. A dimension is None when it is unknown or depends on data.
    dims: tuple[Dim | None, ...] | None = None
    #: The elements of a small tensor, as an object array of numbers, expressions and None.
    value: np.ndarray | None = None
    #: The type of a sequence, map or optional.
    container: onnx.TypeProto | None = None

    @cached_property
    def key(self) -> tuple[Any, ...]:
        value = () if self.value is None else tuple(self.value.flat)
        lows = tuple(part.low for part in (*(self.dims or ()), *value) if isinstance(part, Expr))
        return self.elem_type, self.dims, value, lows, self.container and self.container.SerializeToString()

    @cached_property
    def can_hold_value(self) -> bool:
        if self.dims is None or not all(isinstance(dim, int) for dim in self.dims):
            return False
        size = math.prod(self.dims)  # type: ignore[arg-type]
        if self.elem_type in REALS:
            return size <= _MAX_REALS
        return self.elem_type in INTEGERS and size <= MAX_SHAPE_VALUES

    def type_proto(self, name: Callable[[Expr], str] = str) -> onnx.TypeProto:
        if self.container:
            return self.container
        if self.dims is None:
            return onnx.helper.make_tensor_type_proto(self.elem_type, None)
        shape = [dim if dim is None or isinstance(dim, int) else name(dim) for dim in self.dims]
        fitting = [None if isinstance(dim, int) and abs(dim) >> 63 else dim for dim in shape]
        return onnx.helper.make_tensor_type_proto(self.elem_type, fitting)


class Unknown(Exception):
    """A rule needs something that is not known."""


@dataclass(frozen=True)
class Call:
    node: onnx.NodeProto
    #: None for an input that is left out.
    inputs: list[Fact | None]
    opset: int

    def attribute(self, name: str, default: Any = None) -> Any:
        for attribute in self.node.attribute:
            if attribute.name == name:
                value = onnx.helper.get_attribute_value(attribute)
                return value.decode() if isinstance(value, bytes) else value
        return default

    def has(self, index: int) -> bool:
        return index < len(self.inputs) and self.inputs[index] is not None

    def fact(self, index: int) -> Fact:
        if index >= len(self.inputs) or (fact := self.inputs[index]) is None:
            raise Unknown
        return fact

    def dims(self, index: int = 0) -> list[Scalar]:
        if (dims := self.fact(index).dims) is None:
            raise Unknown
        return list(dims)

    def value(self, index: int = 0) -> np.ndarray:
        """An input's elements, with None for each that is unknown."""
        fact = self.fact(index)
        if fact.value is not None:
            return fact.value
        if not fact.can_hold_value:
            raise Unknown
        return np.full(fact.dims, None, object)  # type: ignore[arg-type]

    def elements(self, index: int, attribute: str = "") -> list[Scalar] | None:
        """An input's elements, or the attribute that held them in older opsets; None if both are absent."""
        return list(self.value(index).flat) if self.has(index) else self.attribute(attribute)

    def required(self, index: int, attribute: str = "") -> list[Scalar]:
        if (elements := self.elements(index, attribute)) is None:
            raise Unknown
        return elements

    def integers(self, index: int, attribute: str = "") -> list[int] | None:
        elements = self.elements(index, attribute)
        if elements is not None and not all(isinstance(element, int) for element in elements):
            raise Unknown
        return elements  # type: ignore[return-value]
