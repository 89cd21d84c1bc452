"""Profiles for a model that came with none.

Each dynamic dimension is given a meaning from its name, its place and the layer that reads it. Dimensions
of one meaning get one size, which keeps them equal even where the export does not say that they are.
"""

import itertools
import math
import re
from collections.abc import Callable
from typing import NamedTuple

import onnx

from fusionsplit.errors import BadInput
from fusionsplit.profiles import Profile, Shape, ShapeRange
from fusionsplit.shapes.declared import MAX_INPUT_BYTES, Input, declared_inputs
from fusionsplit.shapes.resolve import resolve_profiles


class Sizes(NamedTuple):
    """An opt size, and the min and max sizes to try with it, widest first."""

    opt: int
    lows: tuple[int, ...] = ()
    highs: tuple[int, ...] = ()


#: What to try for each meaning, in order. The lone sizes are those that well-known models insist on.
SIZES = {
    "batch": [Sizes(1), Sizes(2)],
    "sequence": [
        Sizes(32, (1, 8, 16), (128, 64)),
        # Squares, for tokens that are folded back into an image.
        Sizes(64, (16,), (256,)),
        Sizes(1),
        Sizes(128, (64,), (256,)),
        Sizes(77),
        Sizes(3000),
    ],
    "past": [Sizes(16, (1,), (64,)), Sizes(0)],
    "image": [
        Sizes(224, (64, 128), (320,)),
        Sizes(256, (128,), (384, 512)),
        Sizes(512, (256,), (768,)),
        *map(Sizes, (384, 640, 32, 28, 299, 518)),
    ],
    "volume": [Sizes(32, (16,), (64,)), Sizes(64, (32,), (96,)), Sizes(16)],
    "audio": [Sizes(16000, (4000, 8000), (32000,)), Sizes(16384, (8192,), (32768,)), Sizes(512)],
    "channels": [Sizes(3), Sizes(1), Sizes(4)],
}
BATCH_RANGES = [(1, 2, 4), (4, 6, 8)]
MAX_ATTEMPTS = 16

#: Tried in order on the dimension's name.
_NAMED = {
    "batch": r"batch|^(b|n|bs|bsz)$",
    "sequence": r"encoder",
    "total": r"total|past.*\+|\+.*past",
    "past": r"past|cache",
    "channels": r"channel|^c$",
    "image": r"height|width|^[hw]$",
    "audio": r"sample",
}
_SCALED = re.compile(r"(?:(?P<times>\d{1,4})\*)?(?P<base>\w+)(?://?(?P<over>[1-9]\d{0,3}))?")


class Dimension(NamedTuple):
    """`times * size of the meaning // over`; just `times` when there is no meaning."""

    meaning: str | None
    times: int = 1
    over: int = 1


def guess_profiles(graph: onnx.GraphProto, accepts: Callable[[dict[str, Shape]], bool]) -> list[Profile]:
    """Choose profiles at whose ends `accepts` says that the model runs."""
    inputs = declared_inputs(graph)
    if not any(each.dynamic for each in inputs.values()):
        return resolve_profiles(graph, [])
    layout = _lay_out(graph, inputs)
    used = {dim.meaning for dims in layout.values() for dim in dims}
    meanings = [meaning for meaning in SIZES if meaning in used]

    def runs(sizes: dict[str, int]) -> bool:
        shapes = _shapes(layout, sizes)
        volumes = [math.prod(shapes[name]) * each.dtype.itemsize for name, each in inputs.items()]
        return max(volumes) * BATCH_RANGES[-1][-1] <= MAX_INPUT_BYTES and accepts(shapes)

    chosen = next((each for each in _attempts(meanings) if runs(_opt(each))), None)
    if chosen is None:
        dynamic = ", ".join(each.describe() for each in inputs.values() if each.dynamic)
        raise BadInput(
            f"onnxruntime ran the model at none of the shapes guessed for {dynamic}. "
            "Give them with --minShapes, --optShapes and --maxShapes."
        )
    opt = _opt(chosen)
    low = _widen(opt, {meaning: sizes.lows for meaning, sizes in chosen.items()}, runs)
    high = _widen(opt, {meaning: sizes.highs for meaning, sizes in chosen.items()}, runs)
    if opt.get("batch") == 1 and runs(low | {"batch": BATCH_RANGES[-1][-1]}):
        batches = BATCH_RANGES
    else:
        batches = [(opt.get("batch", 1),) * 3]
    profiles = []
    for batch in batches:
        ends = [
            _shapes(layout, end | {"batch": size}) for end, size in zip((low, opt, high), batch, strict=True)
        ]
        profiles.append({name: ShapeRange(*(shapes[name] for shapes in ends)) for name in inputs})
    return resolve_profiles(graph, profiles)


def _opt(chosen: dict[str, Sizes]) -> dict[str, int]:
    return {meaning: sizes.opt for meaning, sizes in chosen.items()}


def _attempts(meanings: list[str]) -> list[dict[str, Sizes]]:
    """The likeliest combinations first: those that depart from the first choice in the fewest meanings."""
    ranks = itertools.product(*(range(len(SIZES[meaning])) for meaning in meanings))
    likeliest = sorted(ranks, key=lambda each: (sum(map(bool, each)), sum(each)))[:MAX_ATTEMPTS]
    return [{each: SIZES[each][rank] for each, rank in zip(meanings, row, strict=True)} for row in likeliest]


def _widen(
    sizes: dict[str, int], options: dict[str, tuple[int, ...]], runs: Callable[[dict[str, int]], bool]
) -> dict[str, int]:
    for meaning, candidates in options.items():
        wider = [sizes | {meaning: size} for size in candidates]
        sizes = next(filter(runs, wider), sizes)
    return sizes


def _shapes(layout: dict[str, list[Dimension]], sizes: dict[str, int]) -> dict[str, Shape]:
    # An attention mask covers the cache and the new tokens: one, if their number is not dynamic.
    sizes = sizes | {"total": sizes.get("past", 0) + sizes.get("sequence", 1)}
    return {
        name: tuple(dim.times * (sizes[dim.meaning] if dim.meaning else 1) // dim.over for dim in dims)
        for name, dims in layout.items()
    }


def _lay_out(graph: onnx.GraphProto, inputs: dict[str, Input]) -> dict[str, list[Dimension]]:
    forced = _sizes_forced_by_weights(graph, inputs)
    has_cache = any(_is_cache(name) for name in inputs)
    # Masks come last, so that a name which they share takes its meaning from the data.
    ordered = sorted(inputs.values(), key=lambda each: "mask" in each.name.lower())
    found: dict[str | tuple[str, int], Dimension] = {}
    for each in ordered:
        if each.dims is None:
            raise BadInput(f"Input {each.name!r} has no declared rank. Give its shapes with --optShapes.")
        for axis, dim in enumerate(each.dims):
            if (each.name, axis) in forced and isinstance(dim, str):
                found[dim or (each.name, axis)] = Dimension(None, forced[each.name, axis])
            elif isinstance(dim, str):
                found.setdefault(dim or (each.name, axis), Dimension(_meaning(each, axis, has_cache)))
    for name in [name for name in found if isinstance(name, str)]:
        scaled = _SCALED.fullmatch(name.replace(" ", ""))
        if scaled and scaled["base"] != name and (base := found.get(scaled["base"])):
            found[name] = Dimension(
                base.meaning, base.times * int(scaled["times"] or 1), int(scaled["over"] or 1)
            )
    return {
        name: _shape_values(each)
        if each.holds_shape
        else [
            Dimension(None, dim) if isinstance(dim, int) else found[dim or (name, axis)]
            for axis, dim in enumerate(each.dims or ())
        ]
        for name, each in inputs.items()
    }


def _is_cache(name: str) -> bool:
    return bool(re.search(r"past|cache|^kv", name.lower())) and not re.search("position|branch", name.lower())


def _meaning(declared: Input, axis: int, has_cache: bool) -> str:
    dims = declared.dims or ()
    name, dim = declared.name.lower(), str(dims[axis]).lower()
    for meaning, pattern in _NAMED.items():
        if re.search(pattern, dim):
            return "volume" if meaning == "image" and len(dims) > 4 else meaning
    audio = len(dims) <= 3 and re.search(r"audio|wav|pcm|input_values", name)
    if axis == 0 and not re.search(r"seq|len|time|frame|token|^t$", dim) and not (audio and len(dims) == 1):
        return "batch"
    if _is_cache(name) and "encoder" not in name:
        return "past"
    if has_cache and "mask" in name and "encoder" not in name and axis == len(dims) - 1:
        return "total"
    if audio and all(size in (1, 2) for size in dims[1:] if isinstance(size, int)):
        return "audio"
    if len(dims) < 4 or re.search(r"seq|len|token", dim) or re.search(r"att.*mask", name):
        return "sequence"
    if sum(isinstance(size, str) for size in dims[1:]) == 1 and axis > 1 and dims[1] not in (1, 3):
        return "sequence"
    if axis == 1 and dims[-1] not in (1, 3, 4):
        return "channels"
    return "image" if len(dims) == 4 else "volume"


def _shape_values(declared: Input) -> list[Dimension]:
    count = math.prod(declared.fixed_shape or ())
    usual = {2: ["image", "image"], 4: ["batch", "channels", "image", "image"]}
    if count > 8 or (declared.fixed_shape is None and declared.dims):
        raise BadInput(
            f"Cannot guess the values of the shape tensor {declared.describe()}. Give --optShapes."
        )
    return [Dimension(meaning) for meaning in usual.get(count, ["sequence"] * count)]


def _sizes_forced_by_weights(graph: onnx.GraphProto, inputs: dict[str, Input]) -> dict[tuple[str, int], int]:
    """Exports often declare channels and features as dynamic, though the first layer takes only one size."""
    weights = {tensor.name: tensor.dims for tensor in graph.initializer if len(tensor.dims) > 1}
    forced = {}
    for node in graph.node:
        if len(node.input) > 1 and node.input[0] in inputs and node.input[1] in weights:
            name, dims = node.input[0], weights[node.input[1]]
            options = {attribute.name: attribute.i for attribute in node.attribute}
            if node.op_type == "Conv":
                forced[name, 1] = dims[1] * options.get("group", 1)
            elif node.op_type == "MatMul":
                forced[name, len(inputs[name].dims or ()) - 1] = dims[-2]
            elif node.op_type == "Gemm":
                forced[name, 0 if options.get("transA") else 1] = dims[1 if options.get("transB") else 0]
    return forced
