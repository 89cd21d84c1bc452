"""Which tensors can take a barrier, and why the others cannot."""

import math
from collections.abc import Iterator
from dataclasses import dataclass

import onnx
from onnx import TensorProto

from fusionsplit.barrier import Kind
from fusionsplit.graph import marks
from fusionsplit.graph.edit import guarded_tensors
from fusionsplit.graph.facts import Fact, Facts, infer_facts
from fusionsplit.graph.roles import MAX_SHAPE_VALUES, SHAPE_READERS, Roles, find_roles
from fusionsplit.graph.scopes import Scope, ScopedGraph, scoped_graphs
from fusionsplit.graph.walk import constant_names, reads, runtime_inputs

#: What a plugin can carry in some release; 8.x has no INT64 or BFLOAT16.
PLUGIN_TYPES = frozenset(
    {TensorProto.FLOAT, TensorProto.FLOAT16, TensorProto.BFLOAT16, TensorProto.INT32, TensorProto.INT64}
)
OUTPUT_TYPES = PLUGIN_TYPES | {TensorProto.BOOL, TensorProto.INT8, TensorProto.UINT8}

#: Stand in for the op of a tensor that no node produces.
INPUT, INITIALIZER = "(input)", "(initializer)"


@dataclass(frozen=True)
class Site:
    tensor: str
    #: The producer's label and op.
    node: str
    op: str
    #: In the main graph's node list: the producer, or the node around its subgraph. -1 before all nodes.
    index: int
    scope: Scope
    #: Empty only in what `survey_tensors` gives.
    kinds: tuple[Kind, ...]
    #: Computed from constants alone.
    constant: bool
    #: Why each of the other kinds is refused.
    refusals: tuple[tuple[Kind, str], ...] = ()


def find_sites(proto: onnx.ModelProto, roles: Roles | None = None, facts: Facts | None = None) -> list[Site]:
    """The sites that follow a node, in graph order. Nothing is fused before a graph's input."""
    return [site for site in survey_tensors(proto, roles, facts) if site.kinds and site.op != INPUT]


def survey_tensors(
    proto: onnx.ModelProto, roles: Roles | None = None, facts: Facts | None = None
) -> list[Site]:
    """Every tensor, site or not, in graph order: a body's tensors come before its node's outputs."""
    if roles is None:
        roles = find_roles(proto.graph, proto.functions)
    if facts is None:
        facts = infer_facts(proto)
    placed = [each for scoped in scoped_graphs(proto.graph) for each in _survey(scoped, roles, facts)]
    return [site for _, site in sorted(placed, key=lambda each: each[0])]


def type_name(elem_type: int) -> str:
    return "float32" if elem_type == TensorProto.FLOAT else TensorProto.DataType.Name(elem_type).lower()


def _survey(scoped: ScopedGraph, roles: Roles, facts: Facts) -> Iterator[tuple[tuple[float, ...], Site]]:
    graph, scope = scoped.graph, scoped.scope
    if scope:
        facts = facts.within(scope)
    results = {value.name for value in graph.output}
    used = results.union(*map(reads, graph.node))
    guarded = guarded_tensors(graph)
    tensors = [(value.name, -1, "", INPUT) for value in runtime_inputs(graph)]
    tensors += [(name, -1, "", INITIALIZER) for name in sorted(constant_names(graph))]
    for index, (label, node) in enumerate(zip(scoped.labels, graph.node, strict=True)):
        tensors += [(name, index, label, node.op_type) for name in node.output if name]

    for name, index, label, op in tensors:
        fact = facts.get(name)
        elem_type = fact.elem_type if fact else 0
        never = _why_never(name, op, fact, roles) or ("" if name in used else "nothing reads it")
        reasons: dict[Kind, str] = {
            "plugin": never or _why_no_plugin(elem_type, name in guarded or op == marks.OP_TYPE),
            "output": never or _why_no_output(elem_type, op, scope, name in results),
        }
        kinds = tuple(kind for kind, reason in reasons.items() if not reason)
        refusals = tuple((kind, reason) for kind, reason in reasons.items() if reason)
        top = scoped.path[0] if scope else index
        site = Site(name, label, op, top, scope, kinds, name in roles.constant, refusals)
        yield (*scoped.path, index + 0.5), site


def _why_never(name: str, op: str, fact: Fact | None, roles: Roles) -> str:
    if op in (INITIALIZER, "Constant"):
        return "it is a stored constant"
    if name in roles.feeds_shape and (name in roles.derived or not _too_large_for_a_shape(fact)):
        return "it feeds a shape, which TensorRT computes on the host"
    if op in SHAPE_READERS:
        return "it is a shape, which TensorRT computes on the host"
    if name in roles.inside_qdq:
        return "it is inside a Q/DQ pair"
    if fact and fact.container:
        return "it is not a tensor"
    return ""


def _too_large_for_a_shape(fact: Fact | None) -> bool:
    """Such data stays on the GPU even if a shape comes of it later, as from a speech model's encoder."""
    if fact is None or fact.dims is None:
        return False
    fixed = [dim for dim in fact.dims if isinstance(dim, int)]
    return math.prod(fixed) > MAX_SHAPE_VALUES or (len(fixed) < len(fact.dims) > 1)


def _why_no_plugin(elem_type: int, guarded: bool) -> str:
    if guarded:
        return "it already has a plugin barrier"
    # Types are unknown after a custom op, and a plugin needs none declared.
    if elem_type and elem_type not in PLUGIN_TYPES:
        return f"a TensorRT plugin cannot carry {type_name(elem_type)}"
    return ""


def _why_no_output(elem_type: int, op: str, scope: Scope, is_result: bool) -> str:
    if scope:
        return "it is inside a subgraph"
    if is_result:
        return "it is already an output"
    if op == INPUT:
        return "it is an input"
    if not elem_type:
        return "its type is unknown; add a value_info for it"
    if elem_type not in OUTPUT_TYPES:
        return f"a TensorRT output cannot be {type_name(elem_type)}"
    return ""
