import numpy as np
import onnx
import onnxruntime
from onnx import numpy_helper

from fusionsplit.graph.marks import is_barrier
from fusionsplit.graph.model import copy_proto
from fusionsplit.graph.scopes import scoped_graphs

CHAIN = """chain (float[batch, 4] x) => (float[batch, 4] y)
<float[4] first = {1, 2, 3, 4}, float[4] second = {5, 6, 7, 8}> {
    [scale] a = Mul(x, first)
    [relu] b = Relu(a)
    [shift] c = Add(b, second)
    [tanh] y = Tanh(c)
}"""

CONTROL_FLOW = """flow (float[2] x, bool c) => (float[2] y) <int64 trips = {3}, bool go = {1}> {
    a = Relu(x)
    b = If(c) <then_branch = yes () => (float[2] r) { t = Neg(a) r = Add(t, a) },
               else_branch = no () => (float[2] r) { t = Exp(a) r = Mul(t, a) }>
    [loop] d = Loop(trips, go, b) <body = step (int64 i, bool on, float[2] s) => (bool next, float[2] u) {
        next = Identity(on)
        [inner] v = Add(s, a)
        u = Tanh(v)
    }>
    y = Sub(d, a)
}"""


def parse(text, opsets='"" : 18'):
    return onnx.parser.parse_model(f"<ir_version: 9, opset_import: [{opsets}]> {text}")


def save_external(model, path, location="weights.bin"):
    model = copy_proto(model)
    for tensor in model.graph.initializer:
        tensor.CopyFrom(numpy_helper.from_array(numpy_helper.to_array(tensor), tensor.name))
    path.parent.mkdir(parents=True, exist_ok=True)
    onnx.save(model, path, save_as_external_data=True, location=location, size_threshold=0)
    return path


def barrier_nodes(model):
    return [node for scoped in scoped_graphs(model.graph) for node in scoped.graph.node if is_barrier(node)]


def run(model, feeds):
    """Outputs by name from onnxruntime. A proto's plugin barriers run as the identities that they are."""
    if isinstance(model, onnx.ModelProto):
        model = copy_proto(model)
        for node in barrier_nodes(model):
            node.CopyFrom(onnx.helper.make_node("Identity", node.input, node.output))
        # Once told the rank of a Resize's input, onnx's inference wrongly rejects sizes of unknown length.
        for scoped in scoped_graphs(model.graph):
            del scoped.graph.value_info[:]
        model = model.SerializeToString()
    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    options.log_severity_level = 3
    options.intra_op_num_threads = 1
    session = onnxruntime.InferenceSession(model, options)
    values = session.run(None, {each.name: feeds[each.name] for each in session.get_inputs()})
    return {each.name: value for each, value in zip(session.get_outputs(), values, strict=True)}


def run_stages(folder, report, feeds):
    values = dict(feeds)
    for stage in report.stages:
        values |= run(onnx.load(folder / stage.model), values)
    return values


def assert_same_outputs(actual, expected):
    for name, value in expected.items():
        np.testing.assert_array_equal(actual[name], value, err_msg=name)
