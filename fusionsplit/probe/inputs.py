"""Input values that a model accepts, found from how it uses each input, and else from the input's name."""

import functools
import re
import zlib
from collections import defaultdict
from collections.abc import Mapping
from typing import NamedTuple

import numpy as np
import onnx

from fusionsplit.graph.facts import Facts, infer_facts
from fusionsplit.graph.walk import subgraphs
from fusionsplit.profiles import Shape
from fusionsplit.shapes.declared import Input, declared_inputs

#: Ops whose output holds values of their first input, or of any input.
_MOVE_FIRST = {
    *("Cast", "Expand", "Flatten", "FusionBarrier", "Gather", "Identity", "Reshape"),
    *("Slice", "Split", "Squeeze", "Tile", "Transpose", "Unsqueeze"),
}
_MOVE_ANY = {"Concat"}
#: Integers are followed through these too, but may come out changed.
_ARITHMETIC = {"Abs", "Add", "Clip", "Max", "Min", "Mod", "Mul", "Sub", "Where"}

#: Uses are (op, the position of the input). For an index: the position of the table that it looks into.
_INDEXES = {
    **{(op, 1): 0 for op in ("Gather", "GatherElements", "GatherND", "GatherBlockQuantized")},
    **{(op, 1): 0 for op in ("Scatter", "ScatterElements", "ScatterND")},
    ("EmbedLayerNormalization", 0): 2,
    ("EmbedLayerNormalization", 1): 4,
}
_LENGTHS = {("LSTM", 4), ("GRU", 4), ("RNN", 4)}
_POSITIVE = {("Div", 1), ("Mod", 1), ("Log", 0), ("Sqrt", 0), ("Reciprocal", 0)}
#: What an additive mask adds to a masked score. It fits FP16.
_MASKED = -10000.0


class Use(NamedTuple):
    node: onnx.NodeProto
    position: int
    #: The values were computed with on the way here (negated, for bools).
    changed: bool

    @property
    def key(self) -> tuple[str, int]:
        return self.node.op_type, self.position


class InputMaker:
    def __init__(self, proto: onnx.ModelProto) -> None:
        self._proto = proto
        self._inputs = declared_inputs(proto.graph)
        self._readers: dict[str, list[tuple[onnx.NodeProto, int]]] = defaultdict(list)
        self._constants: dict[str, onnx.TensorProto] = {}
        graphs = [proto.graph]
        for graph in graphs:
            self._constants.update((tensor.name, tensor) for tensor in graph.initializer)
            for node in graph.node:
                graphs += [body for _, body in subgraphs(node)]
                for position, name in enumerate(node.input):
                    self._readers[name].append((node, position))
                if node.op_type == "Constant" and node.attribute and node.attribute[0].name == "value":
                    self._constants[node.output[0]] = node.attribute[0].t
        self._uses = {name: self._find_uses(each) for name, each in self._inputs.items()}

    def make(self, shapes: Mapping[str, Shape], seed: int) -> dict[str, np.ndarray]:
        """The same arguments give the same values. A shape tensor's "shape" is its values."""
        static = {name: each.fixed_shape for name, each in self._inputs.items() if not each.dynamic}
        complete = {name: tuple(shape or ()) for name, shape in {**static, **shapes}.items()}
        feeds = {}
        for name, each in self._inputs.items():
            if each.holds_shape:
                values = np.reshape(complete[name], -1 if each.fixed_shape is None else each.fixed_shape)
            else:
                values = self._values(
                    each, complete, np.random.default_rng([seed, zlib.crc32(name.encode())])
                )
            feeds[name] = np.asarray(values, dtype=each.dtype, order="C")
        return feeds

    def _find_uses(self, declared: Input) -> list[Use]:
        uses, seen = [], {declared.name}
        reached = [(declared.name, False)]
        for name, changed in reached:
            for node, position in self._readers[name]:
                uses.append(Use(node, position, changed))
                op = node.op_type
                if op in _MOVE_ANY or (op in _MOVE_FIRST and position == 0):
                    after = changed
                elif op == "Not":
                    after = not changed
                elif op in _ARITHMETIC and declared.dtype.kind in "iu":
                    after = changed or op in ("Add", "Mul", "Sub")
                else:
                    continue
                reached += [(output, after) for output in node.output if output and output not in seen]
                seen.update(node.output)
        return uses

    def _values(self, declared: Input, shapes: dict[str, Shape], rng: np.random.Generator) -> np.ndarray:
        name, shape, uses = declared.name.lower(), shapes[declared.name], self._uses[declared.name]
        keys = {use.key for use in uses}
        if declared.dtype.kind == "b":
            return _kept(shape, rng) ^ self._true_means_masked(name, uses)
        if "mask" in name and not any(use.key in _INDEXES and not use.changed for use in uses):
            kept = _kept(shape, rng)
            if declared.dtype.kind not in "iu" and any(op == "Add" for op, _ in keys):
                return np.where(kept, 0, _MASKED)
            return kept ^ self._true_means_masked(name, [])
        if declared.dtype.kind in "iu":
            return self._integers(declared, shapes, rng)
        if ("Resize", 2) in keys:
            return np.ones(shape)
        small = declared.fixed_shape is not None and len(shape) <= 1 and sum(shape) <= 4
        if small and (sum(shape) <= 1 or re.search(r"scale|temperature|speed|ratio", name)):
            return rng.uniform(0.5, 1.0, shape)
        normal = rng.standard_normal(shape, dtype=np.float32)
        return np.abs(normal) + 0.5 if keys & _POSITIVE else normal

    def _integers(self, declared: Input, shapes: dict[str, Shape], rng: np.random.Generator) -> np.ndarray:
        name, shape, uses = declared.name.lower(), shapes[declared.name], self._uses[declared.name]
        limits = [self._index_limit(use, shapes) for use in uses if use.key in _INDEXES]
        limit = max(1, min([*limits, np.iinfo(declared.dtype).max]))
        if re.search(r"position|pos_ids", name) and shape:
            return np.broadcast_to(np.arange(shape[-1]) % limit, shape)
        if length := self._length_limit(declared, shapes):
            lengths = rng.integers((length + 1) // 2, length, shape, endpoint=True)
            # Models size their masks by the longest.
            lengths.flat[:1] = length
            return lengths
        if re.search(r"token_type|segment", name):
            return rng.integers(0, min(limit, 2), shape)
        if scatters := [use for use in uses if use.node.op_type.startswith("Scatter") and use.position == 1]:
            return _distinct_indices(scatters[0].node, shape, limit)
        if limits:
            return rng.integers(0, limit, shape)
        if re.fullmatch(r"sr|sampl\w+_rate", name):
            return np.full(shape, 16000)
        if any(use.key in _POSITIVE for use in uses):
            return rng.integers(1, 10, shape)
        if declared.dtype.itemsize == 1:
            return rng.integers(np.iinfo(declared.dtype).min, limit, shape, declared.dtype, endpoint=True)
        # An index into a table that was not found is safest when small.
        return rng.integers(0, 2 if re.search(r"ids?$|idx|ind(ex|ices)|token|label", name) else 10, shape)

    @functools.cached_property
    def _facts(self) -> Facts:
        return infer_facts(self._proto)

    def _shape(self, name: str, shapes: dict[str, Shape]) -> Shape | None:
        if name in self._constants:
            return tuple(self._constants[name].dims)
        return shapes[name] if name in shapes else self._facts.shape(name, shapes)

    def _index_limit(self, use: Use, shapes: dict[str, Shape]) -> int:
        table = self._shape(use.node.input[_INDEXES[use.key]], shapes)
        if not table:
            return 1
        if use.node.op_type.endswith("ND"):
            indices = self._shape(use.node.input[1], shapes)
            first = _option(use.node, "batch_dims")
            return min(table[first : first + indices[-1]] if indices else table, default=1)
        size = table[_option(use.node, "axis")]
        return min(size, 2) if use.changed else size

    def _length_limit(self, declared: Input, shapes: dict[str, Shape]) -> int | None:
        """The length of the sequences whose lengths this input holds, if it does."""
        for use in self._uses[declared.name]:
            if use.key in _LENGTHS:
                sequences = self._shape(use.node.input[0], shapes)
                return sequences[_option(use.node, "layout")] if sequences else 1
        suffix = re.search(r"(?:^|_)(?:seq_?)?len(?:gth)?s?$", declared.name.lower())
        data = [each for each in self._inputs.values() if len(shapes[each.name]) > 1 and not each.holds_shape]
        if not suffix or not data:
            return None
        stem = declared.name[: suffix.start()]
        owner = next((each for each in data if each.name.startswith(stem)), data[0])
        dynamic = [axis for axis, dim in enumerate(owner.dims or ()) if axis and isinstance(dim, str)]
        return shapes[owner.name][dynamic[-1] if dynamic else 1]

    def _true_means_masked(self, name: str, uses: list[Use]) -> bool:
        for use in uses:
            if use.key == ("Where", 0):
                for position, true_is_masked in ((1, True), (2, False)):
                    if self._is_masked_score(use.node.input[position]):
                        return true_is_masked != use.changed
        return bool(re.search(r"pad(ding)?_mask", name))

    def _is_masked_score(self, name: str) -> bool:
        tensor = self._constants.get(name)
        if tensor is None or set(tensor.dims) - {1} or tensor.data_location == onnx.TensorProto.EXTERNAL:
            return False
        return tensor.data_type != tensor.STRING and onnx.numpy_helper.to_array(tensor).item() <= _MASKED


def _option(node: onnx.NodeProto, name: str) -> int:
    return next((attribute.i for attribute in node.attribute if attribute.name == name), 0)


def _kept(shape: Shape, rng: np.random.Generator) -> np.ndarray:
    """Rows padded on the right. Each holds both values if it can, so neither reading masks it all."""
    if not shape or shape[-1] < 2:
        return np.ones(shape, bool)
    return np.arange(shape[-1]) < rng.integers((shape[-1] + 1) // 2, shape[-1], (*shape[:-1], 1))


def _distinct_indices(scatter: onnx.NodeProto, shape: Shape, limit: int) -> np.ndarray:
    """Two updates of one element land in an undefined order, which would look like a mismatch."""
    if scatter.op_type == "ScatterND" and shape:
        rows = np.arange(np.prod(shape[:-1], dtype=int)).reshape(*shape[:-1], 1)
        return rows // limit ** np.arange(shape[-1]) % limit
    axis = _option(scatter, "axis")
    return (
        np.indices(shape)[axis if -len(shape) <= axis < len(shape) else -1] % limit if shape else np.zeros(())
    )
