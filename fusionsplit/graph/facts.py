"""The type and symbolic shape of every tensor in a model."""

import copy
from collections import ChainMap
from collections.abc import Iterator, Mapping

import onnx
from onnx import TensorProto

from fusionsplit.graph import weights
from fusionsplit.graph.bounds import Point
from fusionsplit.graph.dims import Expr
from fusionsplit.graph.inference import Inference, Scope
from fusionsplit.graph.operands import Fact
from fusionsplit.profiles import Shape

__all__ = ["Fact", "Facts", "byte_count", "infer_facts"]


class Facts(Mapping[str, Fact]):
    """By tensor name, subgraphs included. In `input_shapes` a shape-tensor input has its values."""

    def __init__(self, proto: onnx.ModelProto, may_be_empty: frozenset[str] = frozenset()) -> None:
        inference = Inference(proto, may_be_empty)
        self.inputs = inference.inputs
        self.shape_inputs = inference.shape_inputs
        self._proto = proto
        self._may_be_empty = may_be_empty
        self._tables = inference.tables
        self._scope: Scope = ()
        self._facts: Mapping[str, Fact] = {
            name: fact for table in reversed(self._tables.values()) for name, fact in table.items()
        }
        self._variants = {may_be_empty: self}
        self._last: tuple[dict[str, Shape], Facts, Point] | None = None

    def __getitem__(self, name: str) -> Fact:
        return self._facts[name]

    def __iter__(self) -> Iterator[str]:
        return iter(self._facts)

    def __len__(self) -> int:
        return len(self._facts)

    def within(self, scope: Scope) -> "Facts":
        """The facts as one body sees them, for when sibling bodies use the same name."""
        if scope == self._scope:
            return self
        view = copy.copy(self)
        tables = [self._tables.get(scope[:depth], {}) for depth in range(len(scope), -1, -1)]
        view._facts, view._scope, view._last = ChainMap(*tables, self._facts), scope, None  # type: ignore[arg-type]
        return view

    def symbols(self, input_shapes: Mapping[str, Shape]) -> Iterator[tuple[str, int]]:
        """The value of each symbol, once for every place where it appears."""
        for name, fact in self.inputs.items():
            parts = fact.dims if fact.value is None else fact.value.flat
            for part, size in zip(() if parts is None else parts, input_shapes.get(name, ()), strict=False):
                if isinstance(part, Expr):
                    yield part.text, size

    def valid_for(self, *input_shapes: Mapping[str, Shape]) -> "Facts":
        """Facts that hold for these inputs too. Dimensions are at least 1 until a 0 is seen here."""
        empty = self._may_be_empty.union(
            name for shapes in input_shapes for name, size in self.symbols(shapes) if size == 0
        )
        if empty not in self._variants:
            self._variants[empty] = Facts(self._proto, empty)
        return self._variants[empty].within(self._scope)

    def value_info(self, name: str) -> onnx.ValueInfoProto:
        return onnx.helper.make_value_info(name, self[name].type_proto())

    def shape(self, name: str, input_shapes: Mapping[str, Shape]) -> Shape | None:
        last = self._last
        if last is None or last[0] != input_shapes:
            point = Point(dict(self.symbols(input_shapes)))
            last = self._last = dict(input_shapes), self.valid_for(input_shapes), point
        _, facts, point = last
        if name not in facts or (dims := facts[name].dims) is None:
            return None
        sizes = [size for dim in dims if (size := point.at(dim)) is not None and size >= 0]
        return tuple(sizes) if len(sizes) == len(dims) else None

    def nbytes(self, name: str, input_shapes: Mapping[str, Shape]) -> int | None:
        shape = self.shape(name, input_shapes)
        return None if shape is None else byte_count(self[name].elem_type, shape)


def infer_facts(proto: onnx.ModelProto) -> Facts:
    return Facts(proto)


def byte_count(elem_type: int, shape: Shape) -> int | None:
    """None for a type that has no size."""
    if elem_type == TensorProto.STRING or elem_type not in onnx.helper.get_all_tensor_dtypes():
        return None
    return weights.byte_count(elem_type, list(shape))
