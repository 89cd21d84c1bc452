"""Cutting a model into stages to deploy, and into windows that the search builds alone.

- A piece is its outputs and all that they need. Whatever sees no data is copied, chain and all, instead of
  being passed. Only the outputs of the very node split after are always passed: that cures some faults.
- The shape of a tensor that a piece lacks is recomputed from its inputs, or from the model's own.
- What crosses a split depends on that split alone, so a stage is the same whichever other splits exist.
- A split that cannot be made is refused. A window grows, node by node, until it can start and end.
"""

import math
from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from itertools import accumulate
from typing import Any

import numpy as np
import onnx
from onnx import TensorProto

from fusionsplit.errors import BadInput
from fusionsplit.graph.assemble import Assembler
from fusionsplit.graph.dims import Expr
from fusionsplit.graph.extents import Axes, Extents
from fusionsplit.graph.facts import Facts, byte_count, infer_facts
from fusionsplit.graph.lifetimes import Lifetimes
from fusionsplit.graph.roles import MAX_SHAPE_VALUES, Roles, find_roles, shape_inputs, shape_operands
from fusionsplit.graph.shape_nodes import Formulas, ShapeWriter
from fusionsplit.graph.walk import node_labels, subgraphs
from fusionsplit.profiles import Profile

#: What TensorRT takes as the input or output of an engine, whatever reads or writes it.
_IO_TYPES = frozenset(
    getattr(TensorProto, name) for name in ("FLOAT", "FLOAT16", "BFLOAT16", "INT32", "INT64", "BOOL")
)
_MAX_RANK = 8


@dataclass(frozen=True)
class Piece:
    proto: onnx.ModelProto
    #: One for each of the user's. For a shape-tensor input they hold its values.
    profiles: list[Profile]
    shape_inputs: list[str]
    inputs: list[str]
    outputs: list[str]
    #: The indices, in the whole model, of the nodes that it holds.
    nodes: list[int]
    #: For each node of `proto`, its label in the whole model; its name, if it recomputes a shape.
    labels: list[str] = field(default_factory=list)


@dataclass
class _Contents:
    nodes: set[int] = field(default_factory=set)
    weights: set[str] = field(default_factory=set)
    inputs: set[str] = field(default_factory=set)
    #: The outputs of the Shape and Size nodes whose input the piece lacks.
    shapes: list[str] = field(default_factory=list)


class Cutter:
    """A position is an index into `steps`, the nodes that work on data or make a site, in order."""

    def __init__(
        self,
        proto: onnx.ModelProto,
        profiles: Sequence[Profile],
        facts: Facts | None = None,
        roles: Roles | None = None,
    ) -> None:
        self.proto = proto
        self.profiles = list(profiles)
        self._extents = Extents(infer_facts(proto) if facts is None else facts, profiles)
        self.facts = self._extents.facts
        self.roles = roles or find_roles(proto.graph, proto.functions)
        self.labels = node_labels(proto.graph)
        opset = max(
            (entry.version for entry in proto.opset_import if entry.domain in ("", "ai.onnx")), default=1
        )
        self._formulas = Formulas(self.facts, opset)
        self._lives = Lifetimes(proto.graph, self.roles, self._formulas.cover)
        self._assembler = Assembler(proto)
        self._input_order = {name: place for place, name in enumerate(self.facts.inputs)}
        self.steps = self._lives.steps

    def position_of(self, node_index: int) -> int:
        """The node's position, or that of the last step before it; -1 if there is none."""
        return self._lives.position[node_index]

    def why_not_split(self, position: int) -> str | None:
        if position < 0:
            return "nothing but shapes is computed before it"
        if position >= len(self.steps) - 1:
            return "nothing is left to compute after it"
        if reason := self._obstacles[position]:
            return reason
        made = self._lives.writes[self.steps[position]]
        if not any(name in self._lives.results or self._crosses_until(name) > position for name in made):
            return "only the shape of its output is used"
        return None

    def first_unshaped(self) -> str | None:
        """The first tensor that later steps read and whose rank is unknown."""
        lives = self._lives
        read = (name for index in self.steps for name in lives.writes[index] if name in lives.readers)
        return next(
            (name for name in read if self.facts[name].dims is None and not self.facts[name].container), None
        )

    def can_split(self, position: int) -> bool:
        return self.why_not_split(position) is None

    def crossing(self, position: int) -> list[str]:
        """The tensors that the stage before a split passes to those after it."""
        names, starts, stops = self._spans
        return [names[index] for index in np.flatnonzero((starts <= position) & (position < stops))]

    def crossing_bytes(self, position: int) -> int:
        """At the max shapes. A dimension that nothing bounds counts as 1."""
        return self._bytes[position]

    def pieces(self, window: range, splits: Iterable[int] = ()) -> list[Piece]:
        """The window's steps, cut after each split inside it. Empty if they compute nothing to build."""
        ends = sorted(set(splits))
        whole = len(window) == len(self.steps)
        if whole and not ends:
            return [self._original()]
        ends = [end for end in ends if whole or end in window[:-1]]
        for end in ends:
            if reason := self.why_not_split(end):
                where = f"after {self.labels[self.steps[end]]!r}" if 0 <= end < len(self.steps) else "there"
                raise BadInput(f"Cannot split {where}: {reason}.")
        pieces: list[Piece] = []
        start, handed = window.start, set[str]()
        for end in ends:
            members = self.steps[start : end + 1]
            made = [name for index in members for name in self._lives.writes[index]]
            passed = [name for name in made if self._crosses_until(name) > end]
            outputs = {*passed, *(name for name in made if name in self._lives.results)}
            pieces.append(self._piece(set(members), outputs, handed))
            handed = {name for name in handed if self._crosses_until(name) > end}.union(passed)
            start = end + 1
        last = self._window(range(start, window.stop), handed)
        return [*pieces, last] if last else pieces

    def extract(self, positions: Collection[int]) -> Piece | None:
        """Any set of steps as one model; None if they compute nothing to build."""
        return self._window(positions, set())

    # What crosses a split

    def _crosses_until(self, name: str) -> int:
        """The first position at which a split no longer passes this output of a step."""
        index = self._lives.producer[name]
        if index not in self._lives.copyable:
            return self._lives.needed_until.get(name, -1)
        passed = name in self._lives.readers and name not in self.roles.feeds_shape
        return self._lives.position[index] + 1 if passed else -1

    @cached_property
    def _spans(self) -> tuple[list[str], np.ndarray, np.ndarray]:
        """Each tensor that can cross, with the range of positions at which it does."""
        spans = [
            (name, position, stop)
            for position, index in enumerate(self.steps)
            for name in self._lives.writes[index]
            if (stop := self._crosses_until(name)) > position
        ]
        starts, stops = np.array([span[1:] for span in spans], int).reshape(-1, 2).T
        return [span[0] for span in spans], starts, stops

    @cached_property
    def _obstacles(self) -> list[str | None]:
        reasons: list[str | None] = [None] * len(self.steps)
        covered = 0
        for name, start, stop in zip(*self._spans, strict=True):
            if stop > covered and (problem := self._why_not_input(name)):
                start, covered = max(start, covered), stop
                reasons[start:stop] = [f"{name!r} would cross, and {problem}"] * (stop - start)
        return reasons

    @cached_property
    def _bytes(self) -> list[int]:
        changes = [0] * (len(self.steps) + 1)
        sizes: dict[Any, int] = {}
        for name, start, stop in zip(*self._spans, strict=True):
            fact = self.facts[name]
            if (key := (fact.elem_type, fact.dims)) not in sizes:
                shapes = self._extents.largest(fact.dims or ())
                sizes[key] = max(byte_count(fact.elem_type, shape) or 0 for shape in shapes)
            changes[start] += sizes[key]
            changes[stop] -= sizes[key]
        return list(accumulate(changes))

    def _why_not_output(self, name: str) -> str | None:
        fact = self.facts[name]
        if fact.container:
            return "it is a sequence or an optional, not a tensor"
        if name in self.roles.inside_qdq:
            return "it lies inside a QuantizeLinear/DequantizeLinear pair"
        if not fact.elem_type:
            return "its type is unknown"
        if fact.elem_type not in _IO_TYPES:
            return f"TensorRT cannot pass {TensorProto.DataType.Name(fact.elem_type).lower()} between engines"
        if len(fact.dims or ()) > _MAX_RANK:
            return f"it has more than {_MAX_RANK} dimensions"
        return "a shape is computed from its values" if name in self._shape_values else None

    @cached_property
    def _shape_values(self) -> set[str]:
        """What TensorRT takes for shape tensors: they reach a shape through small, static tensors alone."""
        lives, found = self._lives, set[str]()
        for index in reversed(self.steps):
            node, sources = lives.nodes[index], lives.reads[index]
            if found.isdisjoint(lives.writes[index]) and not node.domain and not any(subgraphs(node)):
                sources = shape_operands(node)
            for name in self.roles.feeds_shape.intersection(sources):
                dims: Any = self.facts[name].dims or ()
                if all(isinstance(dim, int) for dim in dims) and math.prod(dims) <= MAX_SHAPE_VALUES:
                    found.add(name)
        return found

    def _why_not_input(self, name: str) -> str | None:
        if reason := self._why_not_output(name):
            return reason
        dims = self.facts[name].dims
        if dims is None:
            return "its rank is unknown"
        for axis, dim in enumerate(dims):
            if dim is None:
                return f"its dimension {axis} depends on data or on an unknown op, so no profile can bound it"
            if self._extents.of(dim) is None:
                return f"the profiles do not bound its dimension {axis}, {dim}"
        return None

    def _can_start_window(self, name: str) -> bool:
        if self._lives.producer[name] in self._lives.copyable or self._why_not_input(name):
            return False
        # TensorRT tries all the min shapes together. Those of `H` and `H % 8` would contradict each other.
        return all(map(self._extents.follows_inputs, self.facts[name].dims or ()))

    # Making pieces

    def _original(self) -> Piece:
        graph = self.proto.graph
        names = list(self.facts.shape_inputs), list(self.facts.inputs), [value.name for value in graph.output]
        return Piece(self.proto, self.profiles, *names, list(range(len(graph.node))), self.labels)

    def _window(self, positions: Collection[int], handed: set[str]) -> Piece | None:
        lives = self._lives
        members = {self.steps[position] for position in positions}
        pending = list(members)
        while pending:
            index = pending.pop()
            for name in () if index in lives.copyable else lives.writes[index]:
                if self._why_not_output(name):
                    readers = set(lives.readers.get(name, ())) - members
                    members |= readers
                    pending += readers
        outputs = set(lives.leftovers if len(self.steps) - 1 in positions else ())
        for name in (name for index in members for name in lives.writes[index]):
            recomputed = lives.producer[name] in lives.copyable and name in self.roles.feeds_shape
            weight = name in self.roles.constant
            read_later = not (weight or recomputed) and not members.issuperset(lives.readers.get(name, ()))
            if name in lives.results or (read_later and not self._why_not_output(name)):
                outputs.add(name)
        return self._piece(members, outputs, handed) if outputs else None

    def _gather(self, members: set[int], outputs: set[str], handed: set[str]) -> _Contents:
        """All that the outputs need. `handed` is what the earlier pieces pass on."""
        lives, found = self._lives, _Contents()
        pending, seen, undecided = list(outputs), set[str](), set[int]()
        while True:
            while pending:
                if (name := pending.pop()) in seen:
                    continue
                seen.add(name)
                if (index := lives.producer.get(name)) is None:
                    (found.weights if self._assembler.is_weight(name) else found.inputs).add(name)
                elif index in lives.shape_readers and self._may_recompute(index, members):
                    undecided.add(index)
                elif name in handed or (index not in members and self._can_start_window(name)):
                    found.inputs.add(name)
                elif index not in found.nodes:
                    found.nodes.add(index)
                    pending += lives.reads[index]
            # A node that came in for one of its outputs gives the others too.
            found.inputs -= {name for name in found.inputs if lives.producer.get(name) in found.nodes}
            locate = Axes(self._extents, self._ordered(found.inputs)).find
            for index in sorted(undecided):
                source, elements = lives.reads[index][0], self._formulas.elements(lives.writes[index][0])
                if source in seen or not all(self._formulas.can_write(e) or locate(e) for e in elements):
                    undecided.remove(index)
                    found.nodes.add(index)
                    pending.append(source)
            if not pending:
                found.shapes = [lives.writes[index][0] for index in sorted(undecided)]
                return found

    def _may_recompute(self, index: int, members: set[int]) -> bool:
        source, result = self._lives.reads[index][0], self._lives.writes[index][0]
        at_hand = source in self.facts.inputs or self._lives.producer.get(source) in members
        return not at_hand and None not in self._formulas.elements(result)

    def _ordered(self, names: Iterable[str]) -> list[str]:
        """The model's inputs first, then in the order of making."""

        def place(name: str) -> tuple[int, int, str]:
            rank = self._lives.rank.get(self._lives.producer.get(name, -1), -1)
            return rank, self._input_order.get(name, -1), name

        return sorted(names, key=place)

    def _piece(self, members: set[int], wanted: set[str], handed: set[str]) -> Piece:
        found = self._gather(members, wanted, handed)
        writer = ShapeWriter(
            self._formulas, self.facts, Axes(self._extents, self._ordered(found.inputs)).find
        )
        for name in found.shapes:
            writer.write(name)
        inputs = self._ordered(found.inputs | writer.inputs)
        results = self._lives.results
        outputs = sorted(self._ordered(wanted), key=lambda name: results.get(name, len(results)))
        indices = sorted(found.nodes, key=self._lives.rank.__getitem__)
        axes = Axes(self._extents, inputs)

        def dim_name(dim: Expr) -> str:
            first = axes.simplest(dim)
            # The same name tells TensorRT that two dimensions are equal, so a formula may not look like one.
            clashes = first.op != "symbol" and first.text in self._formulas.origins
            return f"dim_{first.key.hex()}" if clashes else first.text

        def describe(name: str, declared: dict[str, onnx.ValueInfoProto]) -> onnx.ValueInfoProto:
            return declared.get(name) or onnx.helper.make_value_info(
                name, self.facts[name].type_proto(dim_name)
            )

        proto = self._assembler.assemble(
            writer.nodes + [self._lives.nodes[index] for index in indices],
            sorted(found.weights),
            [describe(name, self._assembler.inputs) for name in inputs],
            [describe(name, self._assembler.outputs) for name in outputs],
        )
        # In a piece that takes no shape from it, a shape-tensor input is an ordinary one.
        shapes = [name for name in self.facts.shape_inputs if name in inputs]
        shapes = shapes and [name for name in shape_inputs(proto.graph, proto.functions) if name in shapes]
        labels = [node.name or node.output[0] for node in writer.nodes] + [self.labels[i] for i in indices]
        return Piece(proto, self.profiles_for(inputs, shapes), shapes, inputs, outputs, indices, labels)

    def profiles_for(self, inputs: list[str], shapes: list[str]) -> list[Profile]:
        """The profiles of a piece with these inputs, of which `shapes` are shape tensors."""
        derived: list[Profile] = [{} for _ in self.profiles]
        for name in inputs:
            as_given = name in self.facts.inputs and (name in shapes or name not in self.facts.shape_inputs)
            if as_given and all(name in profile for profile in self.profiles):
                ranges = [profile[name] for profile in self.profiles]
            elif (dims := self.facts[name].dims) is not None and None not in map(self._extents.of, dims):
                ranges = self._extents.ranges(dims)
            else:
                raise BadInput(f"The input {name!r} is dynamic, and the profiles give it no shapes.")
            for profile, entry in zip(derived, ranges, strict=True):
                profile[name] = entry
        return derived
