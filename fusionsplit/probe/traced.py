"""The forms of a model that onnxruntime is given."""

from collections.abc import Collection, Iterable, Iterator
from typing import Any

import onnx
from onnx import TensorProto, helper

from fusionsplit.graph import marks
from fusionsplit.graph.facts import Facts
from fusionsplit.graph.walk import reads, subgraphs

#: Later IR versions only add types, and onnxruntime refuses one that is newer than itself.
_IR_VERSION = 10
_FLOATS = (TensorProto.FLOAT, TensorProto.FLOAT16, TensorProto.DOUBLE)
#: Ops where the last bit of an input can change the output altogether.
_DISCONTINUOUS = {
    *("ArgMax", "ArgMin", "TopK", "Hardmax", "NonMaxSuppression", "Round", "Floor", "Ceil", "Sign", "Mod"),
    *("Greater", "GreaterOrEqual", "Less", "LessOrEqual", "QuantizeLinear"),
}
_RANDOM = {
    "RandomNormal",
    "RandomNormalLike",
    "RandomUniform",
    "RandomUniformLike",
    "Multinomial",
    "Bernoulli",
}


def all_nodes(nodes: Iterable[onnx.NodeProto]) -> Iterator[onnx.NodeProto]:
    for node in nodes:
        yield node
        for _, body in subgraphs(node):
            yield from all_nodes(body.node)


def exposing(proto: onnx.ModelProto, names: Iterable[str]) -> onnx.ModelProto:
    """A copy whose outputs are these tensors, and whose barriers are plain identities."""
    copy = onnx.ModelProto()
    copy.CopyFrom(proto)
    copy.ir_version = min(copy.ir_version, _IR_VERSION)
    del copy.graph.output[:]
    copy.graph.output.extend(onnx.ValueInfoProto(name=name) for name in names)
    for node in all_nodes(copy.graph.node):
        if node.op_type == marks.OP_TYPE:
            node.op_type, node.domain = "Identity", ""
            del node.attribute[:]
    return copy


def add_rounding(proto: onnx.ModelProto, facts: Facts, exact: Collection[str], rounding: float) -> None:
    """Jitter what each discontinuous op reads, as another implementation's rounding would."""
    added: list[onnx.NodeProto] = []
    for node in proto.graph.node:
        to_integer = node.op_type == "Cast" and helper.get_node_attr_value(node, "to") not in _FLOATS
        if node.op_type in _DISCONTINUOUS or to_integer:
            for slot, name in enumerate(node.input):
                if name in facts and name not in exact and facts[name].elem_type in _FLOATS:
                    node.input[slot] = f"fusionsplit/rounded/{len(added)}"
                    added += _jitter(name, node.input[slot], rounding, seed=len(added))
    proto.graph.node.extend(added)  # onnxruntime sorts the nodes


def _jitter(x: str, result: str, rounding: float, seed: int) -> list[onnx.NodeProto]:
    """x + noise * (|x| + the tensor's typical size). Whole numbers and infinities are exact, and stay."""
    nodes: list[onnx.NodeProto] = []

    def op(op_type: str, *inputs: str, **attributes: Any) -> str:
        nodes.append(helper.make_node(op_type, inputs, [f"{result}/{len(nodes)}"], **attributes))
        return nodes[-1].output[0]

    size = op("Abs", x)
    scale = op("Add", size, op("ReduceMean", op("Tanh", size), keepdims=0))
    jittered = op("Add", x, op("Mul", scale, op("RandomNormalLike", x, scale=rounding, seed=float(seed))))
    fractional = op("Less", op("Floor", x), x)
    return [*nodes, helper.make_node("Where", [fractional, jittered, x], [result])]


def random_tensors(proto: onnx.ModelProto, order: Iterable[int]) -> set[str]:
    """The tensors whose values depend on a random op, and so cannot be compared."""
    random_ops = set(_RANDOM)
    for _ in proto.functions:  # once per level of calls, at most
        found = {each.name for each in proto.functions if _holds(each.node, random_ops)}
        if found <= random_ops:
            break
        random_ops |= found
    tainted: set[str] = set()
    for index in order:
        node = proto.graph.node[index]
        if node.op_type not in ("Shape", "Size") and (
            _holds([node], random_ops) or tainted.intersection(reads(node))
        ):
            tainted.update(node.output)
    return tainted - {""}


def _holds(nodes: Iterable[onnx.NodeProto], ops: Collection[str]) -> bool:
    return any(node.op_type in ops for node in all_nodes(nodes))
