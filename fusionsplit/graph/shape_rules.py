"""The output dimensions of the ops that create dimensions. onnx's own inference serves the rest."""

import math
from collections.abc import Callable, Sequence
from functools import reduce
from itertools import zip_longest

from fusionsplit.graph import dims as d
from fusionsplit.graph.dims import Scalar
from fusionsplit.graph.operands import REALS, Call

Dims = list[Scalar]

#: Exporters write "to the end" as the largest int32 or int64.
_END = 2**31 - 1


def _broadcast(*shapes: Sequence[Scalar]) -> Dims:
    columns = zip_longest(*map(reversed, shapes), fillvalue=1)
    return [reduce(d.broadcast, column) for column in columns][::-1]


def _agreed(options: Sequence[Scalar]) -> Scalar:
    """The simplest of several dimensions that must be equal."""
    return min(options, key=lambda dim: math.inf if dim is None else getattr(dim, "depth", -1))


def _elementwise(call: Call) -> list[Dims]:
    return [_broadcast(*(call.dims(index) for index in range(len(call.inputs))))]


def _matmul(call: Call) -> list[Dims]:
    a, b = call.dims(0), call.dims(1)
    return [_broadcast(a[:-2], b[:-2]) + a[-2:-1] + (b[-1:] if len(b) > 1 else [])]


def _einsum(call: Call) -> list[Dims]:
    left, arrow, right = call.attribute("equation").replace(" ", "").replace("...", ".").partition("->")
    if not arrow:
        right = "".join(
            sorted(letter for letter in set(left) - {","} if letter == "." or left.count(letter) == 1)
        )
    sizes: dict[str, Dims] = {}
    for index, term in enumerate(left.split(",")):
        dims = call.dims(index)
        spare = len(dims) - len(term) + 1
        for letter in term:
            count = spare if letter == "." else 1
            sizes[letter] = _broadcast(sizes.get(letter, []), dims[:count])
            dims = dims[count:]
    return [[dim for letter in right for dim in sizes.get(letter, [])]]


def _reshape(call: Call) -> list[Dims]:
    source, target = call.fact(0).dims, call.required(1, "shape")
    if not call.attribute("allowzero"):
        for axis, size in enumerate(target):
            if source is None or axis < len(source):
                target[axis] = d.where(d.equal(size, 0), source[axis] if source else None, size)
    inferred = [d.less(size, 0) for size in target]
    if all(flag == 0 for flag in inferred):
        return [target]
    # Only one may be -1: when one surely is, the others are sizes.
    if 1 in inferred:
        inferred = [int(flag == 1) for flag in inferred]
    given = [d.where(flag, 1, size) for flag, size in zip(inferred, target, strict=True)]
    rest = None if source is None else d.exactdiv(source, given)
    return [[d.where(flag, rest, size) for flag, size in zip(inferred, target, strict=True)]]


def _flatten(call: Call) -> list[Dims]:
    dims, axis = call.dims(), call.attribute("axis", 1)
    return [[d.product(dims[:axis]), d.product(dims[axis:])]]


def _squeeze(call: Call) -> list[Dims | None]:
    dims, axes = call.dims(), call.integers(1, "axes")
    if axes:
        dropped = {axis % len(dims) for axis in axes}
        return [[dim for axis, dim in enumerate(dims) if axis not in dropped]]
    certain = axes is None and all(isinstance(dim, int) or d.low(dim) > 1 for dim in dims)
    return [[dim for dim in dims if dim != 1] if certain else None]


def _range(call: Call) -> list[Dims]:
    start, limit, delta = (call.required(index)[0] for index in range(3))
    if call.fact(0).elem_type in REALS:
        width = d.apply(REALS[call.fact(0).elem_type], d.apply("plus", limit, d.apply("times", start, -1)))
        count = d.apply("ceil", d.apply("ratio", width, delta))
    elif isinstance(delta, int) and delta:
        count = d.ceildiv(d.sub(limit, start) if delta > 0 else d.sub(start, limit), abs(delta))
    else:
        count = d.sub(0, d.floordiv(d.sub(start, limit), delta))
    return [[d.maximum(count, 0)]]


def slice_arguments(call: Call) -> list[tuple[int, Scalar, Scalar, int]]:
    """Axis, start, end and step."""
    starts, ends = call.required(1, "starts"), call.required(2, "ends")
    axes = call.integers(3, "axes") or range(len(starts))
    return list(zip(axes, starts, ends, call.integers(4) or [1] * len(starts), strict=True))


def _slice(call: Call) -> list[Dims]:
    dims = call.dims()
    for axis, start, end, step in slice_arguments(call):
        size = dims[axis]
        if step > 0:
            first, last = _clamp(start, size), _clamp(end, size)
            span = d.at_least(d.sub(last, first), 0) if first == 0 or last == size else d.sub(last, first)
        elif d.low(end) >= _END:
            span = None  # Runtimes disagree.
        else:
            first, last = (d.where(d.less(index, 0), d.add(index, size), index) for index in (start, end))
            last = -1 if isinstance(end, int) and end <= -_END else d.maximum(last, -1)
            span = d.sub(d.minimum(d.maximum(first, 0), d.sub(size, 1)), last)
        dims[axis] = d.ceildiv(d.maximum(span, 0), abs(step))
    return [dims]


def _clamp(index: Scalar, size: Scalar) -> Scalar:
    if isinstance(index, int) and abs(index) >= _END:
        return size if index > 0 else 0
    from_end = d.sub(size, d.minimum(d.sub(0, index), size))
    return d.at_least(d.where(d.less(index, 0), from_end, d.minimum(index, size)), 0)


def _pad(call: Call) -> list[Dims]:
    dims, pads = call.dims(), call.required(1, "pads")
    axes = call.integers(3) or range(len(dims))
    for axis, before, after in zip(axes, pads[: len(axes)], pads[len(axes) :], strict=True):
        dims[axis] = d.add(dims[axis], d.add(before, after))
    return [dims]


def _resize(call: Call) -> list[Dims]:
    dims = call.dims()
    axes = call.attribute("axes") or range(len(dims))
    if sizes := call.elements(3):
        exact = call.attribute("keep_aspect_ratio_policy", "stretch") == "stretch"
    else:
        scales = call.required(1 if call.opset < 11 else 2, "scales")
        sizes = [_scale(dims[axis], scale) for axis, scale in zip(axes, scales, strict=True)]
        exact = call.attribute("coordinate_transformation_mode") != "tf_crop_and_resize"
    for axis, size in zip(axes, sizes, strict=True):
        dims[axis] = size if exact else None
    return [dims]


def _scale(size: Scalar, scale: Scalar) -> Scalar:
    if isinstance(scale, int | float):
        above, below = float(scale).as_integer_ratio()
        if below <= 16:
            return d.floordiv(d.mul(size, above), below)
    return d.apply("floor", d.apply("float32", d.apply("times", size, scale)))


def _concat(call: Call) -> list[Dims]:
    shapes = [call.dims(index) for index in range(len(call.inputs))]
    dims = [_agreed(column) for column in zip(*shapes, strict=True)]
    axis = call.attribute("axis", 1)
    dims[axis] = d.total(shape[axis] for shape in shapes)
    return [dims]


def split_sizes(call: Call) -> Dims:
    if sizes := call.elements(1, "split"):
        return sizes
    size, count = call.dims()[call.attribute("axis", 0)], len(call.node.output)
    if call.attribute("num_outputs") is None:
        return [d.exactdiv([size], [count])] * count
    chunk = d.ceildiv(size, count)
    return [chunk] * (count - 1) + [d.sub(size, d.mul(chunk, count - 1))]


def _with(dims: Dims, axis: int, size: Scalar) -> Dims:
    changed = list(dims)
    changed[axis] = size
    return changed


def _windows(call: Call, kernel: Sequence[Scalar]) -> list[tuple[Scalar, Scalar, int, int, int]]:
    """Per spatial axis: size, dilated kernel, stride, and the padding before and after."""
    sizes = call.dims()[2:]
    rank = len(sizes)
    strides, dilations = (call.attribute(name) or [1] * rank for name in ("strides", "dilations"))
    pads = (call.attribute("auto_pad") != "VALID" and call.attribute("pads")) or [0] * 2 * rank
    reaches = [d.add(d.mul(d.sub(width, 1), gap), 1) for width, gap in zip(kernel, dilations, strict=True)]
    return list(zip(sizes, reaches, strides, pads[:rank], pads[rank:], strict=True))


def _slide(call: Call, kernel: Sequence[Scalar]) -> Dims:
    result = []
    for size, reach, stride, before, after in _windows(call, kernel):
        room = d.sub(d.add(size, before + after), reach)
        if call.attribute("auto_pad", "").startswith("SAME"):
            count = d.ceildiv(size, stride)
        elif call.attribute("ceil_mode"):
            count = d.add(d.ceildiv(room, stride), 1)
            if d.low(reach) - after < stride:  # No window may start in the padding.
                count = d.minimum(count, d.ceildiv(d.add(size, before), stride))
        else:
            count = d.add(d.floordiv(room, stride), 1)
        # TensorRT takes no input that is smaller than the kernel.
        result.append(d.at_least(count, 1 if d.low(size) >= 1 else 0))
    return result


def _conv(call: Call) -> list[Dims]:
    weights = call.dims(3 if call.node.op_type == "QLinearConv" else 1)
    return [[call.dims()[0], weights[0], *_slide(call, weights[2:])]]


def _pool(call: Call) -> list[Dims]:
    return [call.dims()[:2] + _slide(call, call.attribute("kernel_shape"))] * 2


def _conv_transpose(call: Call) -> list[Dims]:
    weights = call.dims(1)
    windows = _windows(call, weights[2:])
    extras = call.attribute("output_padding") or [0] * len(windows)
    sizes: Dims = []
    for (size, reach, stride, before, after), extra in zip(windows, extras, strict=True):
        full = d.add(d.mul(d.sub(size, 1), stride), d.add(reach, extra))
        if call.attribute("auto_pad", "").startswith("SAME"):
            # With a kernel narrower than the stride, runtimes disagree.
            sizes.append(d.mul(size, stride) if d.low(reach) + extra >= stride else None)
        else:
            sizes.append(d.at_least(d.sub(full, before + after), 1 if d.low(size) >= 1 else 0))
    sizes = call.attribute("output_shape", sizes)[-len(windows) :]
    return [[call.dims()[0], d.mul(weights[1], call.attribute("group", 1)), *sizes]]


def _depth_to_space(call: Call) -> list[Dims]:
    (batch, channels, *sizes), block = call.dims(), call.attribute("blocksize")
    return [[batch, d.exactdiv([channels], [block**2]), *(d.mul(size, block) for size in sizes)]]


def _space_to_depth(call: Call) -> list[Dims]:
    (batch, channels, *sizes), block = call.dims(), call.attribute("blocksize")
    return [[batch, d.mul(channels, block**2), *(d.exactdiv([size], [block]) for size in sizes)]]


def _top_k(call: Call) -> list[Dims]:
    count = call.required(1)[0] if call.has(1) else call.attribute("k")
    return [_with(call.dims(), call.attribute("axis", -1), count)] * 2


def _one_hot(call: Call) -> list[Dims]:
    dims, depth = call.dims(), call.required(1)[0]
    size = d.apply("trunc", depth) if call.fact(1).elem_type in REALS else depth
    dims.insert(call.attribute("axis", -1) % (len(dims) + 1), size)
    return [dims]


def _affine_grid(call: Call) -> list[Dims]:
    batch, _, *sizes = call.required(1)
    return [[batch, *sizes, len(sizes)]]


def _stft(call: Call) -> list[Dims]:
    batch, length = call.dims()[:2]
    frame = call.required(3)[0] if call.has(3) else call.dims(2)[0]
    bins = d.add(d.floordiv(frame, 2), 1) if call.attribute("onesided", 1) else frame
    return [[batch, d.add(d.floordiv(d.sub(length, frame), call.required(1)[0]), 1), bins, 2]]


def _attention(call: Call) -> list[Dims]:
    query, key, value = (call.dims(index) for index in range(3))
    if len(query) == 3:
        heads, shared = call.attribute("q_num_heads"), call.attribute("kv_num_heads")
        result = [*query[:2], d.exactdiv([value[2], heads], [shared])]
        key, value = ([dims[0], shared, dims[1], d.exactdiv([dims[2]], [shared])] for dims in (key, value))
    else:
        heads, result = query[1], [*query[:3], value[3]]
    length = d.add(key[2], call.dims(4)[2] if call.has(4) else 0)
    return [result, _with(key, 2, length), _with(value, 2, length), [query[0], heads, query[-2], length]]


_BROADCASTING = (
    "Add And BitShift BitwiseAnd BitwiseOr BitwiseXor Div Equal Greater GreaterOrEqual Less LessOrEqual Max "
    "Mean Min Mod Mul Or Pow Sub Sum Where Xor"
)

#: Each gives the dimensions of every output, or None for an unknown rank, or raises Unknown.
SHAPE_RULES: dict[str, Callable[[Call], Sequence[Dims | None]]] = {
    **dict.fromkeys(_BROADCASTING.split(), _elementwise),
    **dict.fromkeys(("AveragePool", "LpPool", "MaxPool"), _pool),
    **dict.fromkeys(("Conv", "ConvInteger", "QLinearConv"), _conv),
    **dict.fromkeys(("MatMul", "MatMulInteger"), _matmul),
    **dict.fromkeys(("Resize", "Upsample"), _resize),
    "AffineGrid": _affine_grid,
    "Attention": _attention,
    "Concat": _concat,
    "ConstantOfShape": lambda call: [call.required(0)],
    "ConvTranspose": _conv_transpose,
    "DepthToSpace": _depth_to_space,
    "Einsum": _einsum,
    "Expand": lambda call: [_broadcast(call.dims(), [d.at_least(size, 0) for size in call.required(1)])],
    "Flatten": _flatten,
    "OneHot": _one_hot,
    "Pad": _pad,
    "Range": _range,
    "Reshape": _reshape,
    "STFT": _stft,
    "Slice": _slice,
    "SpaceToDepth": _space_to_depth,
    "Split": lambda call: [_with(call.dims(), call.attribute("axis", 0), size) for size in split_sizes(call)],
    "Squeeze": _squeeze,
    "Tile": lambda call: [[d.mul(*pair) for pair in zip(call.dims(), call.required(1), strict=True)]],
    "TopK": _top_k,
}
