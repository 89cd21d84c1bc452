"""What each tensor is for: a constant, something derived from shapes, a part of a shape, or data."""

import math
from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass

import onnx

from fusionsplit.graph.walk import constant_names, runtime_inputs, subgraphs

#: The ops that read the shape of their input and none of its values.
SHAPE_READERS = frozenset({"Shape", "Size"})

#: TensorRT's limit on the elements of a shape tensor.
MAX_SHAPE_VALUES = 64

_REDUCTIONS = ("L1", "L2", "LogSum", "LogSumExp", "Max", "Mean", "Min", "Prod", "Sum", "SumSquare")

#: The inputs whose values TensorRT needs on the host, to work out a shape or an axis.
_SHAPE_POSITIONS: dict[str, tuple[int, ...]] = {
    "AffineGrid": (1,),
    "BlackmanWindow": (0,),
    "CenterCropPad": (1,),
    "Col2Im": (1, 2),
    "ConstantOfShape": (0,),
    "CumSum": (1,),
    "DFT": (1, 2),
    "Expand": (1,),
    "HammingWindow": (0,),
    "HannWindow": (0,),
    "Loop": (0,),
    "MaxUnpool": (2,),
    "MelWeightMatrix": (0, 1),
    "NonMaxSuppression": (2,),
    "OneHot": (1,),
    "Pad": (1, 3),
    "Range": (0, 1, 2),
    "Reshape": (1,),
    "Resize": (1, 2, 3),
    "STFT": (1, 3),
    "Slice": (1, 2, 3, 4),
    "Split": (1,),
    "SplitToSequence": (1,),
    "Squeeze": (1,),
    "Tile": (1,),
    "TopK": (1,),
    "Unsqueeze": (1,),
    "Upsample": (1,),
    **{f"Reduce{name}": (1,) for name in _REDUCTIONS},
}

_RANDOM = frozenset(
    {"Bernoulli", "Multinomial", "RandomNormal", "RandomNormalLike", "RandomUniform", "RandomUniformLike"}
)

#: TensorRT never computes a shape tensor with these.
_DEVICE_ONLY = frozenset({"Conv", "ConvTranspose", "Einsum", "GRU", "Gemm", "LSTM", "MatMul", "RNN"})

#: Quantisers leave these between a QuantizeLinear and its DequantizeLinear.
_KEEPS_QUANTISED = frozenset(
    {"Concat", "Flatten", "Gather", "Identity", "MaxPool", "Reshape", "Slice", "Split", "Squeeze"}
    | {"Transpose", "Unsqueeze"}
)


@dataclass(frozen=True)
class Roles:
    """Sets of tensor names, subgraphs included. A name that two bodies share gets the stricter role."""

    #: Initializers, and all that is computed from them alone.
    constant: frozenset[str]
    #: Computed from constants and shapes alone; holds `constant` and the shape-tensor inputs.
    derived: frozenset[str]
    #: Tensors whose values reach a shape.
    feeds_shape: frozenset[str]
    inside_qdq: frozenset[str]


def find_roles(graph: onnx.GraphProto, functions: Iterable[onnx.FunctionProto] = ()) -> Roles:
    """With the model's `functions`, a call of one counts as what its body does."""
    flow = _Flow(functions)
    flow.add_graph(graph)
    sources = {value.name for value in runtime_inputs(graph)}.union(flow.random)
    data = _reach(sources.difference(_shape_inputs(graph, flow)), flow.values)
    varying = _reach(sources, flow.values, flow.shapes)
    conditions = [name for name in flow.conditions if name not in data]
    quantised = _reach(flow.quantised, flow.moves) | flow.dequantised
    return Roles(
        constant=frozenset(flow.tensors - varying),
        derived=frozenset(flow.tensors - data),
        feeds_shape=frozenset(_reach(flow.positions + conditions, flow.origins)),
        inside_qdq=frozenset(quantised),
    )


def shape_inputs(graph: onnx.GraphProto, functions: Iterable[onnx.FunctionProto] = ()) -> list[str]:
    """The graph inputs that TensorRT takes as shape tensors: a profile gives their values."""
    if not _small_inputs(graph):
        return []
    flow = _Flow(functions)
    flow.add_graph(graph)
    return _shape_inputs(graph, flow)


def shape_operands(node: onnx.NodeProto) -> list[str]:
    places = _SHAPE_POSITIONS.get(node.op_type, ())
    return [node.input[place] for place in places if place < len(node.input) and node.input[place]]


def _shape_inputs(graph: onnx.GraphProto, flow: "_Flow") -> list[str]:
    """A speaker id is no shape, though a duration predicted from it is: on the way it mixes with data."""
    if not (small := _small_inputs(graph)):
        return []
    others = [value.name for value in runtime_inputs(graph) if value.name not in small]
    mixed = _reach(others + flow.random + flow.device_results, flow.values)
    feeding = _reach((name for name in flow.positions if name not in mixed), flow.origins)
    return [name for name in small if name in feeding]


def _small_inputs(graph: onnx.GraphProto) -> list[str]:
    return [value.name for value in runtime_inputs(graph) if _fits_a_shape(value.type.tensor_type)]


def _fits_a_shape(tensor: onnx.TypeProto.Tensor) -> bool:
    return (
        tensor.elem_type in (onnx.TensorProto.INT32, onnx.TensorProto.INT64)
        and tensor.HasField("shape")
        and all(dim.dim_value > 0 for dim in tensor.shape.dim)
        and math.prod(dim.dim_value for dim in tensor.shape.dim) <= MAX_SHAPE_VALUES
    )


_Edges = dict[str, list[str]]


class _Flow:
    """How values travel between tensors, through every body."""

    def __init__(self, functions: Iterable[onnx.FunctionProto]) -> None:
        self.functions = {(function.domain, function.name): function for function in functions}
        self.tensors: set[str] = set()
        # From a tensor to those computed from its values, from its shape, and by moving its elements.
        self.values: _Edges = defaultdict(list)
        self.shapes: _Edges = defaultdict(list)
        self.moves: _Edges = defaultdict(list)
        # From a tensor to those that its values come from.
        self.origins: _Edges = defaultdict(list)
        self.positions: list[str] = []
        self.conditions: list[str] = []
        self.random: list[str] = []
        self.device_results: list[str] = []
        self.quantised: list[str] = []
        self.dequantised: set[str] = set()

    def add_graph(self, graph: onnx.GraphProto) -> None:
        self.tensors.update(constant_names(graph), (value.name for value in graph.input))
        for node in graph.node:
            self._add_node(node)

    def _add_node(self, node: onnx.NodeProto) -> None:
        op, inputs, outputs = node.op_type, list(node.input), [name for name in node.output if name]
        self.tensors.update(outputs)
        if op in SHAPE_READERS:
            self.shapes[inputs[0]] += outputs
            return
        self.positions += shape_operands(node)
        if op in _RANDOM:
            self.random += outputs
        elif op in _DEVICE_ONLY:
            self.device_results += outputs
        elif op in _KEEPS_QUANTISED:
            self.moves[inputs[0]] += outputs
        elif op.endswith("DequantizeLinear"):
            self.dequantised.update(inputs[:1])
        elif op.endswith("QuantizeLinear"):
            self.quantised += outputs[:1]
        if bodies := [body for _, body in subgraphs(node)]:
            self._add_control_flow(node, bodies)
        elif function := self.functions.get((node.domain, op)):
            self._add_call(node, function)
        else:
            self._link(inputs, outputs)

    def _link(self, sources: Iterable[str], targets: list[str]) -> None:
        sources = [name for name in sources if name]
        for source in sources:
            self.values[source] += targets
        for target in targets:
            self.origins[target] += sources

    def _add_control_flow(self, node: onnx.NodeProto, bodies: list[onnx.GraphProto]) -> None:
        outputs = [name for name in node.output if name]
        if node.op_type == "If":
            self.conditions.append(node.input[0])
        for body in bodies:
            self.add_graph(body)
            results, arguments = [value.name for value in body.output], [value.name for value in body.input]
            # The node runs as a whole, so data anywhere in it makes data of all that it takes and gives.
            for name in filter(None, [*node.input, *results]):
                self.values[name] += outputs + arguments
            for outer, inner in zip(reversed(node.input), reversed(arguments), strict=False):
                self._link([outer], [inner])
            skipped = int(node.op_type == "Loop")  # Its body gives the condition first.
            for inner, outer in zip(results[skipped:], node.output, strict=False):
                self._link([inner], [outer] if outer else [])
            scanned = sum(attribute.i for attribute in node.attribute if attribute.name == "num_scan_inputs")
            for result, argument in zip(results, arguments[skipped : len(arguments) - scanned], strict=False):
                self._link([result], [argument])

    def _add_call(self, node: onnx.NodeProto, function: onnx.FunctionProto) -> None:
        self._link(node.input, [name for name in node.output if name])
        body = _Flow(other for other in self.functions.values() if other is not function)
        for inner in function.node:
            body._add_node(inner)
        feeding = _reach(body.positions, body.origins)
        pairs = zip(node.input, function.input, strict=False)
        self.positions += [actual for actual, formal in pairs if actual and formal in feeding]
        if body.random:
            self.random += node.output


def _reach(starts: Iterable[str], *edges: _Edges) -> set[str]:
    seen = set(starts)
    pending = list(seen)
    while pending:
        name = pending.pop()
        for targets in edges:
            for target in targets.get(name, ()):
                if target not in seen:
                    seen.add(target)
                    pending.append(target)
    return seen
