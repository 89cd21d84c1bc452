"""A model as a row of steps: where each tensor is made, and until when it is needed."""

from collections import defaultdict
from collections.abc import Callable

import onnx

from fusionsplit.graph.roles import SHAPE_READERS, Roles
from fusionsplit.graph.walk import reads, topological_order


class Lifetimes:
    """`self_sufficient` tells whether a Shape or Size node's output can be had without its input."""

    def __init__(self, graph: onnx.GraphProto, roles: Roles, self_sufficient: Callable[[str], bool]) -> None:
        self.nodes = list(graph.node)
        self.reads = [reads(node) for node in self.nodes]
        self.writes = [[name for name in node.output if name] for node in self.nodes]
        self.producer = {name: index for index, names in enumerate(self.writes) for name in names}
        self.results = {value.name: place for place, value in enumerate(graph.output)}
        order = topological_order(graph)
        self.rank = {index: rank for rank, index in enumerate(order)}
        self.shape_readers = {index for index, node in enumerate(self.nodes) if node.op_type in SHAPE_READERS}
        #: The nodes that any piece may copy, since they see no data.
        self.copyable = self.shape_readers | {
            index
            for index, names in enumerate(self.writes)
            if roles.derived.issuperset(names) or self.nodes[index].op_type == "Constant"
        }
        self.steps = self._find_steps(order, roles)
        self.step_position = {index: position for position, index in enumerate(self.steps)}
        #: Per node, its position or that of the last step before it.
        self.position = [-1] * len(order)
        position = -1
        for index in order:
            position = self.position[index] = self.step_position.get(index, position)
        #: The steps that read a tensor, last first.
        self.readers: dict[str, list[int]] = defaultdict(list)
        #: The graph outputs that no step makes. The last stage gives them.
        self.leftovers = [name for name in self.results if self.producer.get(name) not in self.step_position]
        #: The last position that needs a tensor, itself or through the nodes that it copies.
        self.needed_until = dict.fromkeys(self.leftovers, len(self.steps) - 1)
        for index in reversed(order):
            self._extend_lives(index, self_sufficient)
        self.readers = dict(self.readers)

    def _find_steps(self, order: list[int], roles: Roles) -> list[int]:
        live, steps = set(self.results), []
        for index in reversed(order):
            if used := live.intersection(self.writes[index]):
                live.update(self.reads[index])
                builds_shapes = index in self.copyable and used <= roles.feeds_shape
                if not (
                    builds_shapes or index in self.shape_readers or self.nodes[index].op_type == "Constant"
                ):
                    steps.append(index)
        return steps[::-1]

    def _extend_lives(self, index: int, self_sufficient: Callable[[str], bool]) -> None:
        until = self.step_position.get(index, -1)
        if until >= 0:
            for name in self.reads[index]:
                self.readers[name].append(index)
        if index in self.copyable:
            until = max([until, *(self.needed_until.get(name, -1) for name in self.writes[index])])
        if until < 0 or (index in self.shape_readers and self_sufficient(self.writes[index][0])):
            return
        for name in self.reads[index]:
            self.needed_until[name] = max(until, self.needed_until.get(name, -1))
