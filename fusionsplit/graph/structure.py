"""Hashes of what surrounds each node, which survive new names and new weights.

They cover op types and wiring. Constants and shape arithmetic are left out, since exporters fold them
differently from run to run, and barriers are seen through.
"""

import hashlib
from dataclasses import dataclass

import onnx

from fusionsplit.graph import marks
from fusionsplit.graph.roles import SHAPE_READERS, Roles, find_roles
from fusionsplit.graph.scopes import Scope, ScopedGraph, scoped_graphs
from fusionsplit.graph.walk import reads, runtime_inputs, topological_order

#: How many nodes away each hash sees, narrowest first. One more hash sees the whole graph.
RADII = (1, 2, 4, 8)


@dataclass(frozen=True)
class Surroundings:
    scope: Scope
    label: str
    index: int
    node: onnx.NodeProto
    #: Widest first.
    hashes: tuple[str, ...]
    #: The longest path that leads to the node, after those of the nodes around its subgraph.
    depth: tuple[int, ...]
    #: A hash of the names of the node and its data, which tells whether names have shifted.
    names: str


#: A node's neighbours on one side, each with the slots that join them.
_Links = list[list[tuple[str, int]]]


def survey_structure(proto: onnx.ModelProto) -> list[Surroundings]:
    roles = find_roles(proto.graph, proto.functions)
    found: list[Surroundings] = []
    by_scope: dict[Scope, tuple[str, list[Surroundings]]] = {}
    for scoped in scoped_graphs(proto.graph):
        context = ""
        depth: tuple[int, ...] = ()
        if scoped.scope:
            outer_context, outer_nodes = by_scope[scoped.scope[:-1]]
            owner = outer_nodes[scoped.path[-1]]
            context = outer_context + owner.node.op_type + scoped.scope[-1].removeprefix(owner.label)
            depth = owner.depth
        by_scope[scoped.scope] = context, _survey(scoped, roles, context, depth)
        found += by_scope[scoped.scope][1]
    return found


def _survey(scoped: ScopedGraph, roles: Roles, context: str, outer: tuple[int, ...]) -> list[Surroundings]:
    nodes = list(scoped.graph.node)
    order = topological_order(scoped.graph)
    seeds, above, below = _wiring(scoped.graph, nodes, order, roles)
    seeds = [context + seed for seed in seeds]

    def extend(index: int, links: _Links, seen: list[str]) -> str:
        neighbours = sorted(slots + seen[other] for slots, other in links[index])
        return short_hash(seeds[index] + ",".join(neighbours))

    levels = []
    up = down = [node.op_type for node in nodes]
    for radius in range(1, RADII[-1] + 1):
        up = [extend(index, above, up) for index in range(len(nodes))]
        down = [extend(index, below, down) for index in range(len(nodes))]
        if radius in RADII:
            levels.append((up, down))

    up, down, depths = list(seeds), list(seeds), [0] * len(nodes)
    for index in order:
        up[index] = extend(index, above, up)
        depths[index] = max((depths[other] + 1 for _, other in above[index]), default=0)
    for index in reversed(order):
        down[index] = extend(index, below, down)
    levels.append((up, down))

    return [
        Surroundings(
            scoped.scope,
            scoped.labels[index],
            index,
            node,
            hashes=tuple(short_hash(up[index] + down[index]) for up, down in reversed(levels)),
            depth=(*outer, depths[index]),
            names=short_hash(repr([node.name, *(n for n in node.input if n not in roles.constant)])),
        )
        for index, node in enumerate(nodes)
    ]


def _wiring(
    graph: onnx.GraphProto, nodes: list[onnx.NodeProto], order: list[int], roles: Roles
) -> tuple[list[str], _Links, _Links]:
    """Per node: its op with the graph's inputs and outputs that it touches, its producers, its readers."""
    seeds = [node.op_type for node in nodes]
    above: _Links = [[] for _ in nodes]
    below: _Links = [[] for _ in nodes]
    inputs = {value.name: position for position, value in enumerate(runtime_inputs(graph))}
    sources: dict[str, tuple[int, int]] = {}
    for index in order:
        node = nodes[index]
        if marks.is_barrier(node) and node.input[0] in sources:
            sources[node.output[0]] = sources[node.input[0]]
            continue
        sources.update((name, (index, slot)) for slot, name in enumerate(node.output))
        if node.op_type in SHAPE_READERS:
            continue
        folded = all(name in roles.constant for name in node.output)
        for slot, name in enumerate(reads(node)):
            if name in inputs:
                seeds[index] += f"<{slot}:{inputs[name]}"
            elif name in sources:
                producer, output_slot = sources[name]
                below[producer].append((f"{output_slot}>{slot}:", index))
                # A weight or a shape is known by what reads it, but a reader is not known by them.
                is_shape = name in roles.feeds_shape and name in roles.derived
                if not is_shape and (folded or name not in roles.constant):
                    above[index].append((f"{output_slot}>{slot}:", producer))
    extra = set(marks.extra_outputs(graph))
    for position, value in enumerate(graph.output):
        if value.name in sources and value.name not in extra:
            seeds[sources[value.name][0]] += f">{position}"
    return seeds, above, below


def short_hash(text: str) -> str:
    return hashlib.blake2b(text.encode(), digest_size=6).hexdigest()
