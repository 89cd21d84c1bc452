"""onnxruntime as the judge of facts and pieces."""

import numpy as np
import onnx
import onnxruntime

from fusionsplit.graph.walk import runtime_inputs
from fusionsplit.profiles import ShapeRange


def parse(text, opset=17):
    proto = onnx.parser.parse_model(f'<ir_version: 9, opset_import: ["": {opset}, "local": 1]> {text}')
    onnx.checker.check_model(proto)
    return proto


def profile(**ranges):
    return {name: ShapeRange(*shapes) for name, shapes in ranges.items()}


def session(proto):
    """A function from a feed, which may hold more than the inputs, to the outputs by name."""
    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    options.enable_mem_reuse = (
        False  # It goes by declared dimensions, which two runs of a body may not share.
    )
    options.log_severity_level = 4
    options.intra_op_num_threads = 1
    loaded = onnxruntime.InferenceSession(proto.SerializeToString(), options)
    inputs = [value.name for value in runtime_inputs(proto.graph)]
    outputs = [value.name for value in proto.graph.output]
    return lambda feed: dict(
        zip(outputs, loaded.run(outputs, {name: feed[name] for name in inputs}), strict=True)
    )


def every_tensor(proto):
    exposed = onnx.ModelProto.FromString(proto.SerializeToString())
    made = {name for node in proto.graph.node for name in node.output if name}
    made -= {value.name for value in proto.graph.output}
    exposed.graph.output.extend(onnx.ValueInfoProto(name=name) for name in sorted(made))
    return session(exposed)


def feed_for(proto, shapes, shape_inputs=()):
    numbers = np.random.default_rng(0)
    feed = {}
    for value in runtime_inputs(proto.graph):
        tensor, shape = value.type.tensor_type, shapes[value.name]
        if value.name in shape_inputs:
            array = np.reshape(shape, [dim.dim_value for dim in tensor.shape.dim])
        else:
            array = numbers.normal(size=shape)
        feed[value.name] = np.asarray(array, onnx.helper.tensor_dtype_to_np_dtype(tensor.elem_type))
    return feed


def corners(one, odd=True):
    """Min, opt and max of a profile, and a shape just below max."""
    found = [{name: entry[end] for name, entry in one.items()} for end in range(3)]
    below = {name: tuple(max(a, b - 1) for a, b in zip(e.min, e.max, strict=True)) for name, e in one.items()}
    return [*found, below] if odd else found


def run_piece(piece, run, number, tensors):
    """Run a piece, after checking that its inputs are inside profile `number` and fit their declarations."""
    assert list(piece.profiles[number]) == piece.inputs
    sizes = {}
    for value in runtime_inputs(piece.proto.graph):
        array, entry = tensors[value.name], piece.profiles[number][value.name]
        actual = array.ravel() if value.name in piece.shape_inputs else array.shape
        assert all(a <= b <= c for a, b, c in zip(entry.min, actual, entry.max, strict=True)), value.name
        for dim, size in zip(value.type.tensor_type.shape.dim, array.shape, strict=True):
            assert not dim.dim_param or sizes.setdefault(dim.dim_param, size) == size
    return run(tensors)


class Judge:
    """Holds the original's tensors at some shapes, given as (profile number, shapes)."""

    def __init__(self, cutter, trials=None):
        trials = trials or [(n, shapes) for n, one in enumerate(cutter.profiles) for shapes in corners(one)]
        run = every_tensor(cutter.proto)
        self.cutter, self.trials = cutter, []
        for number, shapes in trials:
            feed = feed_for(cutter.proto, shapes, cutter.facts.shape_inputs)
            self.trials.append((number, feed, {**feed, **run(feed)}))

    def stages(self, splits):
        pieces = self.cutter.pieces(range(len(self.cutter.steps)), splits)
        assert len(pieces) == len(splits) + 1
        for piece in pieces:
            onnx.checker.check_model(piece.proto)
        runs = [session(piece.proto) for piece in pieces]
        for number, feed, expected in self.trials:
            tensors = dict(feed)
            for piece, run in zip(pieces, runs, strict=True):
                tensors.update(run_piece(piece, run, number, tensors))
            for value in self.cutter.proto.graph.output:
                assert_same(tensors[value.name], expected[value.name])
        return pieces

    def window(self, piece):
        run = session(piece.proto)
        for number, _, expected in self.trials:
            for name, array in run_piece(piece, run, number, expected).items():
                assert_same(array, expected[name])


def assert_same(actual, expected):
    assert (actual.shape, actual.dtype) == (expected.shape, expected.dtype)
    tolerance = 2e-2 if actual.dtype == np.float16 else 1e-4
    np.testing.assert_allclose(actual.astype(float), expected.astype(float), rtol=tolerance, atol=tolerance)
