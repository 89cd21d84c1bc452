"""What the pictures in report.html show: the few nodes around a barrier, or around nodes that fail."""

from collections import defaultdict
from collections.abc import Callable, Iterable

import onnx

from fusionsplit.barrier import Barrier
from fusionsplit.graph.roles import find_roles
from fusionsplit.graph.scopes import Scope, ScopedGraph, scoped_graphs
from fusionsplit.graph.walk import reads, runtime_inputs, topological_order
from fusionsplit.report.html_svg import Box, Edge, draw

#: The most nodes in one picture, and how far they may lie from its subject.
MAX_NODES = 14
MAX_HOPS = 3


class Pictures:
    """SVG pictures of one model. A picture is empty if the model lacks its subject."""

    def __init__(self, proto: onnx.ModelProto) -> None:
        self._graphs = {each.scope: each for each in scoped_graphs(proto.graph)}
        self._derived = find_roles(proto.graph).derived
        self._indexes: dict[Scope, _Index] = {}

    def _index(self, scope: Scope) -> "_Index":
        if scope not in self._indexes:
            self._indexes[scope] = _Index(self._graphs[scope], self._derived)
        return self._indexes[scope]

    def of_nodes(self, labels: Iterable[str]) -> str:
        index = self._index(())
        culprits = [index.positions[label] for label in labels if label in index.positions]
        boxes, edges = index.around(culprits, lambda position: "culprit" if position in culprits else "")
        return draw(boxes, edges)

    def of_barrier(self, barrier: Barrier) -> str:
        if barrier.scope not in self._graphs:
            return ""
        index = self._index(barrier.scope)
        return _draw_split(index, barrier) if barrier.kind == "split" else _draw_in_graph(index, barrier)


class _Index:
    """One graph's nodes, by their position in topological order."""

    def __init__(self, scoped: ScopedGraph, derived: Iterable[str]) -> None:
        order = topological_order(scoped.graph)
        self.nodes = [scoped.graph.node[index] for index in order]
        self.labels = [scoped.labels[index] for index in order]
        self.positions = {label: position for position, label in enumerate(self.labels)}
        self.inputs = {value.name for value in runtime_inputs(scoped.graph)}
        self.outputs = {value.name for value in scoped.graph.output}
        self.derived = set(derived)
        self.producers = {name: at for at, node in enumerate(self.nodes) for name in node.output if name}
        self.readers: dict[str, list[int]] = defaultdict(list)
        for position, node in enumerate(self.nodes):
            for name in dict.fromkeys(reads(node)):
                self.readers[name].append(position)

    def carries_data(self, position: int) -> bool:
        return not self.derived.issuperset(self.nodes[position].output)

    def neighbours(self, position: int) -> list[int]:
        node = self.nodes[position]
        before = [self.producers[name] for name in reads(node) if name in self.producers]
        after = [reader for name in node.output for reader in self.readers.get(name, [])]
        # Shape arithmetic and constants would crowd out the data, unless they are the subject.
        if self.carries_data(position):
            return list(filter(self.carries_data, before + after))
        return [each for each in before + after if self.nodes[each].op_type != "Constant"]

    def around(self, centre: list[int], style: Callable[[int], str]) -> tuple[dict[object, Box], list[Edge]]:
        hops = dict.fromkeys(centre[:MAX_NODES], 0)
        queue = list(hops)
        for position in queue:
            for neighbour in self.neighbours(position) if hops[position] < MAX_HOPS else []:
                if neighbour not in hops and len(hops) < MAX_NODES:
                    hops[neighbour] = hops[position] + 1
                    queue.append(neighbour)
        boxes: dict[object, Box] = {}
        edges = []
        for position in sorted(hops):
            node = self.nodes[position]
            for name in dict.fromkeys(reads(node)):
                if self.producers.get(name) in hops:
                    edges.append(Edge(self.producers[name], position, name))
                elif name in self.inputs and len(boxes) < 2 * MAX_NODES:
                    boxes.setdefault(name, Box("input", name, "port"))
                    edges.append(Edge(name, position, name))
            boxes[position] = Box(node.op_type, self.labels[position], style(position))
            for name in self.outputs.intersection(node.output):
                boxes[name] = Box("output", name, "port")
                edges.append(Edge(position, name, name))
        return boxes, edges


def _draw_in_graph(index: _Index, barrier: Barrier) -> str:
    tensor = barrier.tensor
    producer = [index.producers[tensor]] if tensor in index.producers else []
    readers = [each for each in index.readers.get(tensor, []) if barrier.before in ("", index.labels[each])]
    boxes, edges = index.around(producer + readers, lambda position: "focus" if position in producer else "")
    if not boxes:
        return ""
    source = producer[0] if producer else tensor
    boxes.setdefault(source, Box("input", tensor, "port"))
    boxes[barrier] = Box("FusionBarrier" if barrier.kind == "plugin" else "extra output", tensor, "barrier")
    if barrier.kind == "plugin":
        guarded = [*readers, *([] if barrier.before or not producer else [tensor])]
        edges = [edge for edge in edges if not (edge.tensor == tensor and edge.target in guarded)]
        edges += [Edge(barrier, target, tensor, "guarded") for target in guarded if target in boxes]
    return draw(boxes, [*edges, Edge(source, barrier, tensor, "guarded")])


def _draw_split(index: _Index, barrier: Barrier) -> str:
    if (last := index.positions.get(barrier.after)) is None:
        return ""
    crossing = []
    for name, producer in index.producers.items():
        if producer <= last and name not in index.derived:
            readers = [
                each for each in index.readers.get(name, []) if each > last and index.carries_data(each)
            ]
            crossing += [(producer, reader) for reader in readers[:1]]
    centre = [last, *(end for ends in crossing[-3:] for end in ends)]
    boxes, edges = index.around(centre, lambda position: "focus" if position == last else "")
    later: set[object] = {key for key in boxes if isinstance(key, int) and key > last}
    marked = [
        edge._replace(style="guarded") if edge.target in later and edge.source not in later else edge
        for edge in edges
    ]
    return draw(boxes, marked, below_cut=later)
