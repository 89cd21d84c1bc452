"""One pass over a model that works out a Fact for every tensor, bodies and functions included."""

import contextlib
import math
from collections import ChainMap
from collections.abc import Collection, Iterable, Mapping, MutableMapping
from dataclasses import replace
from itertools import zip_longest
from typing import Any

import numpy as np
import onnx
from onnx import TensorProto, numpy_helper

from fusionsplit.graph import dims as d
from fusionsplit.graph.control_rules import CONTROL_RULES
from fusionsplit.graph.dims import Expr, Scalar
from fusionsplit.graph.operands import Call, Fact, Unknown
from fusionsplit.graph.roles import shape_inputs
from fusionsplit.graph.shape_rules import SHAPE_RULES
from fusionsplit.graph.type_rules import implied_type
from fusionsplit.graph.value_rules import as_elements, output_value
from fusionsplit.graph.walk import node_labels, runtime_inputs, subgraphs, topological_order

Scope = tuple[str, ...]
_Table = MutableMapping[str, Fact]

_NOTHING = Fact()
#: A branch that is never taken may hold nonsense, such as an axis out of range. Its facts stay unknown.
_NONSENSE = (Unknown, ArithmeticError, LookupError, TypeError, ValueError)
_REJECTED = (onnx.shape_inference.InferenceError, onnx.checker.ValidationError, RuntimeError, *_NONSENSE)


class Inference:
    """`tables` holds the facts of each scope. Input dimensions are at least 1, but for `may_be_empty`."""

    def __init__(self, proto: onnx.ModelProto, may_be_empty: Collection[str]) -> None:
        self.tables: dict[Scope, dict[str, Fact]] = {}
        self._opsets = {_domain(entry.domain): entry.version for entry in proto.opset_import}
        for function in proto.functions:
            for entry in function.opset_import:
                self._opsets.setdefault(_domain(entry.domain), entry.version)
        self._imports = [onnx.helper.make_opsetid(*entry) for entry in self._opsets.items()]
        self._functions = {(f.domain, f.name, f.overload): f for f in proto.functions}
        self._results: dict[tuple[Any, ...], list[Fact]] = {}
        self._named: dict[str, Expr] = {}
        self.shape_inputs = shape_inputs(proto.graph, functions=proto.functions)
        self.inputs = {value.name: self._input(value, may_be_empty) for value in runtime_inputs(proto.graph)}
        self._graph(proto.graph, self.inputs, None, ())

    def _input(self, value: onnx.ValueInfoProto, may_be_empty: Collection[str]) -> Fact:
        fact = _from_type(value.type, {})
        if fact.dims is None:
            return fact
        dims = list(fact.dims)
        for axis, declared in enumerate(value.type.tensor_type.shape.dim):
            if dims[axis] is None:
                name = declared.dim_param if declared.dim_param not in ("", "?") else f"{value.name}:{axis}"
                dims[axis] = self._named[name] = d.symbol(name, 0 if name in may_be_empty else 1)
        if value.name not in self.shape_inputs:
            return Fact(fact.elem_type, tuple(dims))
        shape: Any = fact.dims
        symbols = [d.symbol(f"{value.name}[{index}]", -math.inf) for index in range(math.prod(shape))]
        return replace(fact, value=np.array(symbols, object).reshape(shape))

    def _graph(
        self, graph: onnx.GraphProto, given: Mapping[str, Fact], outer: _Table | None, scope: Scope
    ) -> list[Fact]:
        """The facts of the graph's outputs."""
        table = self.tables[scope] = {tensor.name: _from_tensor(tensor) for tensor in graph.initializer}
        for sparse in graph.sparse_initializer:
            table[sparse.values.name] = Fact(sparse.values.data_type, tuple(sparse.dims))
        table.update(given)
        visible: _Table = table if outer is None else ChainMap(table, outer)
        declared = {value.name: value.type for value in (*graph.value_info, *graph.output)}
        nodes = list(graph.node)
        labels: list[str] = []
        for index in topological_order(graph):
            node = nodes[index]
            inputs = [visible.get(name, _NOTHING) if name else None for name in node.input]
            call = Call(node, inputs, self._opsets.get("", 1))
            if any(subgraphs(node)):
                labels = labels or node_labels(graph)
                results = self._control_flow(call, visible, scope, labels[index])
            else:
                results = self._node(call)
            for name, fact in zip_longest(node.output, results):
                if name:
                    table[name] = self._completed(fact, declared.get(name))
        return [visible.get(value.name, _NOTHING) for value in graph.output]

    def _completed(self, fact: Fact | None, declared: onnx.TypeProto | None) -> Fact:
        """Declared dimensions go stale when a model is made dynamic, so they count only for unknown ops."""
        if declared is None or (fact and (fact.container or (fact.elem_type and fact.dims is not None))):
            return fact or _NOTHING
        stated = _from_type(declared, self._named)
        if fact is None:
            return stated
        return replace(fact, elem_type=fact.elem_type or stated.elem_type)

    def _node(self, call: Call) -> list[Fact]:
        """Empty for an op that is not known."""
        node = call.node
        op, domain = node.op_type, _domain(node.domain)
        if op == "Constant" and not domain:
            return [_from_constant(attribute) for attribute in node.attribute]
        if op == "FusionBarrier":
            return [fact or _NOTHING for fact in call.inputs]
        key = (
            op,
            domain,
            node.overload,
            tuple(map(bool, node.output)),
            tuple(attribute.SerializeToString() for attribute in node.attribute),
            tuple(fact and fact.key for fact in call.inputs),
        )
        if key not in self._results:
            function = self._functions.get((node.domain, op, node.overload))
            self._results[key] = self._function(call, function) if function else self._operator(call, domain)
        return self._results[key]

    def _operator(self, call: Call, domain: str) -> list[Fact]:
        try:
            schema = onnx.defs.get_schema(call.node.op_type, self._opsets.get(domain, 1), domain)
        except onnx.defs.SchemaError:
            return []
        facts = [
            fact if fact.elem_type or fact.container else Fact(implied_type(call, schema, index), fact.dims)
            for index, fact in enumerate(self._by_onnx(call, schema))
        ]
        if domain:
            return facts
        # Before opset 7, `broadcast` chose another way to line the operands up.
        if (rule := SHAPE_RULES.get(call.node.op_type)) and not call.attribute("broadcast"):
            with contextlib.suppress(*_NONSENSE):
                for index, dims in enumerate(rule(call)[: len(facts)]):
                    facts[index] = Fact(facts[index].elem_type, _as_dims(dims))
        for index, fact in enumerate(facts):
            if fact.can_hold_value:
                with contextlib.suppress(*_NONSENSE):
                    facts[index] = replace(fact, value=output_value(call, index, fact))
        return facts

    def _by_onnx(self, call: Call, schema: onnx.defs.OpSchema) -> list[Fact]:
        node = call.node
        given = {name: fact for name, fact in zip(node.input, call.inputs, strict=True) if fact}
        named = {
            _unique_name(dim): dim
            for fact in given.values()
            for dim in fact.dims or ()
            if isinstance(dim, Expr)
        }
        constants = {name: tensor for name, fact in given.items() if (tensor := _as_tensor(fact))}
        # When onnx objects to the dimensions, it can still tell the types.
        for facts, data in ((given, constants), ({n: replace(f, dims=None) for n, f in given.items()}, {})):
            types = {
                "": onnx.TypeProto(),
                **{name: fact.type_proto(_unique_name) for name, fact in facts.items()},
            }
            with contextlib.suppress(*_REJECTED):
                found = onnx.shape_inference.infer_node_outputs(
                    schema, node, types, data, None, self._imports
                )
                return [_from_type(found[name], named) if name in found else _NOTHING for name in node.output]
        return [_NOTHING] * len(node.output)

    def _function(self, call: Call, function: onnx.FunctionProto) -> list[Fact]:
        body = onnx.GraphProto(node=function.node, value_info=function.value_info)
        body.output.extend(onnx.ValueInfoProto(name=name) for name in function.output)
        given = {name: fact for name, fact in zip(function.input, call.inputs, strict=False) if fact}
        attributes = {entry.name: entry for entry in (*function.attribute_proto, *call.node.attribute)}
        _bind(body, attributes, set(function.input) - set(given))
        # A function's tensors are not the model's, and it may not call itself.
        key = (function.domain, function.name, function.overload)
        tables, self.tables = self.tables, {}
        del self._functions[key]
        results = self._graph(body, given, None, ())
        self.tables, self._functions[key] = tables, function
        return results

    def _control_flow(self, call: Call, visible: _Table, scope: Scope, label: str) -> list[Fact]:
        bodies = dict(subgraphs(call.node))

        def run(attribute: str, arguments: Iterable[Fact] = ()) -> list[Fact]:
            given = {}
            for value, fact in zip_longest(bodies[attribute].input, arguments):
                if value:
                    given[value.name] = self._completed(fact, value.type)
            return self._graph(bodies[attribute], given, visible, (*scope, f"{label}/{attribute}"))

        if not _domain(call.node.domain) and (rule := CONTROL_RULES.get(call.node.op_type)):
            with contextlib.suppress(*_NONSENSE):
                return rule(call, run)
        for attribute in bodies:
            run(attribute)
        return [_NOTHING] * len(call.node.output)


def _domain(name: str) -> str:
    return "" if name == "ai.onnx" else name


def _unique_name(dim: Expr) -> str:
    return dim.key.hex()


def _as_dims(dims: Iterable[Scalar] | None) -> Any:
    if dims is None:
        return None
    return tuple(
        d.at_least(dim, 0) if isinstance(dim, Expr) else dim if isinstance(dim, int) and dim >= 0 else None
        for dim in dims
    )


def _from_type(declared: onnx.TypeProto, named: Mapping[str, Expr]) -> Fact:
    if not declared.HasField("tensor_type"):
        return Fact(container=_without_shapes(declared)) if declared.WhichOneof("value") else _NOTHING
    tensor = declared.tensor_type
    if not tensor.HasField("shape"):
        return Fact(tensor.elem_type)
    dims = (
        dim.dim_value if dim.HasField("dim_value") else named.get(dim.dim_param) for dim in tensor.shape.dim
    )
    return Fact(tensor.elem_type, _as_dims(dims))


def _without_shapes(declared: onnx.TypeProto) -> onnx.TypeProto:
    """The elements of a sequence may differ in shape."""
    inner = copy = onnx.TypeProto.FromString(declared.SerializeToString())
    while (kind := inner.WhichOneof("value")) in ("sequence_type", "optional_type"):
        inner = getattr(inner, kind).elem_type
    if kind == "tensor_type":
        inner.tensor_type.ClearField("shape")
    return copy


def _from_tensor(tensor: TensorProto) -> Fact:
    fact = Fact(tensor.data_type, tuple(tensor.dims))
    if fact.can_hold_value and tensor.data_location != TensorProto.EXTERNAL:
        with contextlib.suppress(ValueError):
            return Fact(fact.elem_type, fact.dims, as_elements(numpy_helper.to_array(tensor)))
    return fact


def _from_constant(attribute: onnx.AttributeProto) -> Fact:
    value = onnx.helper.get_attribute_value(attribute)
    if attribute.name == "value":
        return _from_tensor(value)
    if attribute.name == "sparse_value":
        return Fact(value.values.data_type, tuple(value.dims))
    if attribute.name.startswith("value_string"):
        return Fact(TensorProto.STRING, np.shape(value))
    dtype = np.int64 if attribute.name.startswith("value_int") else np.float32
    return _from_tensor(numpy_helper.from_array(np.array(value, dtype)))


def _as_tensor(fact: Fact) -> TensorProto | None:
    if fact.value is None or not all(isinstance(value, int | float) for value in fact.value.flat):
        return None
    return numpy_helper.from_array(fact.value.astype(onnx.helper.tensor_dtype_to_np_dtype(fact.elem_type)))


def _bind(body: onnx.GraphProto, attributes: Mapping[str, onnx.AttributeProto], absent: set[str]) -> None:
    """Put a call's attributes, and the gaps in its inputs, into a copy of the function's body."""
    for node in body.node:
        node.input[:] = ["" if name in absent else name for name in node.input]
        for attribute in [attribute for attribute in node.attribute if attribute.ref_attr_name]:
            name, source = attribute.name, attributes.get(attribute.ref_attr_name)
            if source is None:
                node.attribute.remove(attribute)
            else:
                attribute.CopyFrom(source)
                attribute.name = name
        for _, inner in subgraphs(node):
            _bind(inner, attributes, absent)
