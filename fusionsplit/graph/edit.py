"""Putting plugin and output barriers into a model, and taking them out.

- Only the barriers change, so `strip_barriers` gives back the original exactly.
- The inputs and outputs of every graph keep their names, order and types. Extra outputs come last.
- A barrier that is already there, or that one on the whole tensor covers, is left out.
- Whether a place is a site is for `graph.sites` to say.
"""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from itertools import chain, count
from typing import Any

import onnx

from fusionsplit.barrier import Barrier
from fusionsplit.errors import BadInput
from fusionsplit.graph import marks
from fusionsplit.graph.facts import Facts, infer_facts
from fusionsplit.graph.model import copy_proto
from fusionsplit.graph.scopes import Scope, ScopedGraph, qualified, rename_reads, scoped_graphs
from fusionsplit.graph.walk import constant_names, reads


def insert_barriers(
    proto: onnx.ModelProto,
    barriers: Iterable[Barrier],
    facts: Facts | None = None,
    labels: Sequence[str] | None = None,
) -> onnx.ModelProto:
    """A copy with the plugin and output barriers; splits are ignored.

    For a piece of a model, pass that model's `facts`, and the `labels` that the piece's nodes have there.
    """
    patched = copy_proto(proto)
    insert_in_place(patched, barriers, infer_facts(proto) if facts is None else facts, labels)
    return patched


def insert_in_place(
    proto: onnx.ModelProto, barriers: Iterable[Barrier], facts: Facts, labels: Sequence[str] | None = None
) -> None:
    plugins: dict[Scope, list[Barrier]] = defaultdict(list)
    outputs = set()
    for barrier in sorted(set(barriers)):
        if barrier.kind == "plugin":
            plugins[barrier.scope].append(barrier)
        elif barrier.kind == "output":
            outputs.add(barrier.tensor)
    if plugins:
        _insert_plugins(proto, plugins, facts, labels)
    if outputs:
        _insert_outputs(proto.graph, outputs, facts)


def strip_barriers(proto: onnx.ModelProto) -> onnx.ModelProto:
    """A copy without barriers."""
    stripped = copy_proto(proto)
    _remove_barriers(stripped)
    return stripped


def find_barriers(proto: onnx.ModelProto) -> list[Barrier]:
    """The barriers in a model. Nodes have the labels that they have without them."""
    graph = proto.graph
    nodes = (node for scoped in scoped_graphs(graph) for node in scoped.graph.node)
    if not marks.extra_outputs(graph) and not any(map(marks.is_barrier, nodes)):
        return []
    weightless = onnx.ModelProto()
    weightless.graph.node.extend(graph.node)
    weightless.graph.output.extend(graph.output)
    weightless.graph.doc_string = marks.doc_with_marks(graph)
    return _remove_barriers(weightless)


def _insert_outputs(graph: onnx.GraphProto, tensors: set[str], facts: Facts) -> None:
    produced = [name for node in graph.node for name in node.output if name in tensors]
    present = {value.name for value in graph.output}
    if missing := tensors - present - set(produced):
        raise BadInput(f"No node of the main graph produces the tensor {min(missing)!r}.")
    for name in produced:
        if name not in present:
            graph.output.append(facts.value_info(name))
            graph.output[-1].doc_string = marks.EXTRA_OUTPUT


def _insert_plugins(
    proto: onnx.ModelProto, plugins: dict[Scope, list[Barrier]], facts: Facts, labels: Sequence[str] | None
) -> None:
    graphs = list(scoped_graphs(proto.graph, labels))
    if missing := plugins.keys() - {scoped.scope for scoped in graphs}:
        raise BadInput(f"The model has no subgraph {'/'.join(min(missing))!r}.")
    taken = set().union(*(_names(scoped.graph) for scoped in graphs))
    earlier = [node for scoped in graphs for node in scoped.graph.node if marks.is_barrier(node)]
    imported = any(opset.domain == marks.DOMAIN for opset in proto.opset_import)
    keep_opset = imported and all(node.doc_string == marks.KEEP_OPSET for node in earlier)
    if not imported:
        proto.opset_import.add(domain=marks.DOMAIN, version=1)
    # Bodies go first, so that a barrier in one is rewired with the other readers of a captured tensor.
    for scoped in reversed(graphs):
        if scoped.scope in plugins:
            local_facts = facts.within(scoped.scope) if scoped.scope else facts
            for node in _guard(scoped, plugins[scoped.scope], local_facts, taken):
                if keep_opset:
                    node.doc_string = marks.KEEP_OPSET


def _guard(
    scoped: ScopedGraph, barriers: list[Barrier], facts: Facts, taken: set[str]
) -> list[onnx.NodeProto]:
    """Add the plugin barriers of one graph, and return their nodes."""
    graph = scoped.graph
    nodes = list(graph.node)
    producers = {name: index for index, node in enumerate(nodes) for name in node.output}
    indices = {label: index for index, label in enumerate(scoped.labels)}
    results = {value.name for value in graph.output} - set(marks.extra_outputs(graph))
    known = {*producers, *(name for node in nodes for name in reads(node))}
    whole = guarded_tensors(graph)
    renames: dict[str, str] = {}
    added: list[tuple[float, onnx.NodeProto]] = []

    def add(tensor: str, suffix: str, position: float) -> str:
        fresh = _fresh_name(tensor + suffix, taken)
        ends = ([fresh], [tensor]) if suffix == marks.UNGUARDED else ([tensor], [fresh])
        graph.node.append(
            onnx.helper.make_node(
                marks.OP_TYPE, *ends, fresh, domain=marks.DOMAIN, plugin_version="1", plugin_namespace=""
            )
        )
        added.append((position, graph.node[-1]))
        # onnx's shape inference stops at an unknown op.
        if tensor in facts and facts[tensor].elem_type:
            graph.value_info.append(facts.value_info(tensor))
            graph.value_info[-1].name = fresh
        return fresh

    # Sorted, so a barrier on the whole tensor comes before those on its edges.
    for barrier in barriers:
        tensor, producer = barrier.tensor, producers.get(barrier.tensor, -1)
        if tensor not in known:
            raise BadInput(f"The model has no tensor {qualified(scoped.scope, tensor)!r}.")
        if tensor in whole:
            continue
        if barrier.before:
            if (reader := indices.get(barrier.before)) is None:
                raise BadInput(f"The model has no node {qualified(scoped.scope, barrier.before)!r}.")
            if tensor in reads(nodes[reader]):
                rename_reads(nodes[reader], {tensor: add(tensor, marks.ONE_READER, reader - 0.25)})
            continue
        whole.add(tensor)
        if tensor in results and producer >= 0:
            _rename_output(nodes[producer], tensor, add(tensor, marks.UNGUARDED, producer + 0.5))
        else:
            renames[tensor] = add(tensor, marks.ALL_READERS, producer + 0.5)
    if renames:
        for node in nodes:
            rename_reads(node, renames)
    _reorder(graph.node, [*enumerate(nodes), *added])
    return [node for _, node in added]


def guarded_tensors(graph: onnx.GraphProto) -> set[str]:
    """The tensors on both sides of the barriers that guard every reader."""
    return {
        name
        for node in graph.node
        if marks.is_barrier(node) and not marks.has_suffix(node, marks.ONE_READER)
        for name in (node.input[0], node.output[0])
    }


def _remove_barriers(proto: onnx.ModelProto) -> list[Barrier]:
    outputs = marks.extra_outputs(proto.graph)
    extra = set(outputs)
    _delete(proto.graph.output, [value for value in proto.graph.output if value.name in extra])
    if (doc := marks.doc_without_marks(proto.graph)) != str(proto.graph.doc_string):
        proto.graph.doc_string = doc
        if not doc:
            proto.graph.ClearField("doc_string")

    graphs = [scoped.graph for scoped in scoped_graphs(proto.graph)]
    nodes = [node for graph in graphs for node in graph.node if node.domain == marks.DOMAIN]
    if nodes and all(marks.is_barrier(node) and node.doc_string != marks.KEEP_OPSET for node in nodes):
        _delete(proto.opset_import, [opset for opset in proto.opset_import if opset.domain == marks.DOMAIN])

    # Labels hold indices, so they are taken again once the barriers are gone. Both walks have one order.
    removed = [_unguard(graph) for graph in graphs]
    plugins = [
        Barrier("plugin", tensor, scope=scoped.scope, before="" if reader is None else scoped.labels[reader])
        for scoped, places in zip(scoped_graphs(proto.graph), removed, strict=True)
        for tensor, reader in places
    ]
    return plugins + [Barrier("output", name) for name in outputs]


def _unguard(graph: onnx.GraphProto) -> list[tuple[str, int | None]]:
    """Remove one graph's barrier nodes. Returns each guarded tensor, with its one reader if it has one."""
    barriers = [node for node in graph.node if marks.is_barrier(node)]
    if not barriers:
        return []
    results = {value.name for value in graph.output}
    producers = {name: node for node in graph.node for name in node.output}
    renames: dict[str, str] = {}
    guarded, removed, added_names = [], [], set()
    for node in barriers:
        source, target = node.input[0], node.output[0]
        if marks.has_suffix(node, marks.UNGUARDED) and source in producers and source not in results:
            _rename_output(producers[source], source, target)
            renames[source] = tensor = target
            added_names.add(source)
        elif target in results:
            # Not of our making, or cut off by a split: both names must stay.
            node.CopyFrom(onnx.helper.make_node("Identity", [source], [target], node.name))
            guarded.append((target, ""))
            continue
        else:
            renames[target] = tensor = renames.get(source, source)
            added_names.add(target)
        guarded.append((tensor, target if marks.has_suffix(node, marks.ONE_READER) else ""))
        removed.append(node)
    _delete(graph.node, removed)
    _delete(graph.value_info, [value for value in graph.value_info if value.name in added_names])
    readers = {name: index for index, node in enumerate(graph.node) for name in reads(node)}
    for node in graph.node:
        rename_reads(node, renames)
    return [(tensor, readers.get(edge)) for tensor, edge in guarded]


def _names(graph: onnx.GraphProto) -> set[str]:
    names = constant_names(graph) | {value.name for value in (*graph.input, *graph.value_info)}
    names.update(name for node in graph.node for name in (node.name, *node.output))
    return names


def _fresh_name(wish: str, taken: set[str]) -> str:
    name = next(name for name in chain([wish], (f"{wish}{n}" for n in count(2))) if name not in taken)
    taken.add(name)
    return name


def _rename_output(node: onnx.NodeProto, old: str, new: str) -> None:
    node.output[list(node.output).index(old)] = new


def _reorder(field: Any, positions: list[tuple[float, Any]]) -> None:
    """Sort a repeated field. Unlike rebuilding it, this copies no element, and bodies stay editable."""
    by_identity = {id(element): position for position, element in positions}
    field.sort(key=lambda element: by_identity.get(id(element), 0))


def _delete(field: Any, elements: list[Any]) -> None:
    if elements:
        _reorder(field, [(1, element) for element in elements])
        del field[-len(elements) :]
