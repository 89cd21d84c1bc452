"""The main graph and its bodies, each under the scope that names it."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import onnx

from fusionsplit.barrier import Barrier
from fusionsplit.graph.walk import constant_names, node_labels, subgraphs

#: Outermost first, each as "node label/attribute". Empty for the main graph.
Scope = tuple[str, ...]


@dataclass(frozen=True)
class ScopedGraph:
    scope: Scope
    graph: onnx.GraphProto
    labels: Sequence[str]
    #: The index of the enclosing node in each graph around this one, outermost first.
    path: tuple[int, ...] = ()


def scoped_graphs(main: onnx.GraphProto, labels: Sequence[str] | None = None) -> Iterator[ScopedGraph]:
    """Every graph, before its bodies. `labels` replaces the labels of the main graph's nodes."""
    pending = [ScopedGraph((), main, labels or node_labels(main))]
    while pending:
        yield (outer := pending.pop())
        bodies = [
            ScopedGraph(
                (*outer.scope, f"{outer.labels[index]}/{name}"), body, node_labels(body), (*outer.path, index)
            )
            for index, node in enumerate(outer.graph.node)
            for name, body in subgraphs(node)
        ]
        pending += reversed(bodies)


def qualified(scope: Scope, name: str) -> str:
    """A node's or a tensor's name with its scope, unique in the model."""
    return "/".join((*scope, name))


def in_words(barrier: Barrier) -> str:
    if barrier.kind == "split":
        return f"split after {barrier.after!r}"
    if barrier.before:
        return f"plugin on {barrier.tensor!r} before {qualified(barrier.scope, barrier.before)!r}"
    return f"{barrier.kind} on {qualified(barrier.scope, barrier.tensor)!r}"


def rename_reads(node: onnx.NodeProto, names: dict[str, str]) -> None:
    """Make a node and its bodies read other tensors, except where a body has its own of that name."""
    for slot, name in enumerate(node.input):
        if name in names:
            node.input[slot] = names[name]
    for _, body in subgraphs(node):
        local = constant_names(body) | {value.name for value in body.input}
        local.update(name for inner in body.node for name in inner.output)
        shadowed = [name for name in local if name in names]
        visible = {old: new for old, new in names.items() if old not in local} if shadowed else names
        for inner in body.node:
            rename_reads(inner, visible)
        for value in body.output:
            if value.name in visible:
                value.name = visible[value.name]
