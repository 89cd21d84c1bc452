"""`insert` and `strip`."""

import random

import numpy as np
import onnx
import onnx_graphsurgeon as gs
import pytest
from helpers import CASES, case_path
from onnx import TensorProto, helper, numpy_helper
from placement_helpers import CHAIN, CONTROL_FLOW, assert_same_outputs, barrier_nodes, parse, run

from fusionsplit import insert, strip
from fusionsplit.barrier import Barrier
from fusionsplit.errors import BadInput
from fusionsplit.graph.edit import find_barriers, insert_barriers
from fusionsplit.graph.model import copy_proto
from fusionsplit.graph.sites import find_sites
from fusionsplit.graph.walk import reads

KINDS = ["plugin", "output"]
FORK = """fork (float[2] x) => (float[2] y, float[2] z) {
    [source] a = Relu(x)
    [left] y = Add(a, a)
    [right] z = Mul(a, y)
}"""
SHAPES = """shapes (float[n, 4] x) => (float[n, 4] y) <float scale = {0.1}, int8 zero = {0}> {
    [relu] a = Relu(x)
    [shape] dims = Shape(a)
    [reshape] b = Reshape(a, dims)
    [quantize] q = QuantizeLinear(b, scale, zero)
    [dequantize] c = DequantizeLinear(q, scale, zero)
    [half] limit = Constant<value = float {0.5}>()
    [compare] mask = Greater(c, limit)
    [drop] d, unused = Dropout(c)
    [where] y = Where(mask, d, x)
}"""


def guarded(model):
    return sorted(barrier.tensor for barrier in find_barriers(model))


def node_named(model, name):
    return next(node for node in model.graph.node if node.name == name)


def decorated():
    """A model with everything that a careless round trip loses."""
    model = onnx.parser.parse_model("""
        <ir_version: 8, opset_import: ["" : 17, "local" : 1], producer_name: "me", model_version: 7,
         doc_string: "the model", metadata_props: ["labels" : "cat,dog"]>
        g (float[n, 4] x, float[4] w) => (float[n, 4] y) <float[4] w = {1, 2, 3, 4}, float[n, 4] a> {
            a = Mul(x, w)
            b = local.Twice(a)
            y = Relu(b)
        }
        <domain: "local", opset_import: ["" : 17]> Twice (p) => (q) { q = Add(p, p) }""")
    graph = model.graph
    graph.doc_string = graph.node[0].doc_string = graph.value_info[0].doc_string = "kept"
    graph.output[0].doc_string = "kept"
    values, indices = numpy_helper.from_array(np.float32([3]), "s"), numpy_helper.from_array(np.int64([1]))
    graph.sparse_initializer.append(helper.make_sparse_tensor(values, indices, [4]))
    graph.quantization_annotation.add(tensor_name="a")
    return model


@pytest.mark.parametrize("kind", KINDS)
def test_strip_restores_every_byte(kind):
    original = decorated()
    before = original.SerializeToString()
    patched = insert(original, op="*", kind=kind)
    assert original.SerializeToString() == before
    assert guarded(patched) == (["a", "b", "y"] if kind == "plugin" else ["a", "b"])
    onnx.checker.check_model(patched, full_check=True)
    assert (patched.metadata_props, patched.graph.doc_string) == (original.metadata_props, "kept")
    assert strip(patched).SerializeToString() == before


@pytest.mark.parametrize("name", CASES)
def test_barriers_on_every_site_of_a_case(name):
    original = onnx.load(case_path(name))
    barriers = {Barrier(kind, s.tensor, scope=s.scope) for s in find_sites(original) for kind in s.kinds}
    patched = insert_barriers(original, barriers)
    onnx.checker.check_model(patched, full_check=True)
    assert set(find_barriers(patched)) == barriers
    assert strip(patched) == original


def test_the_node_is_what_tensorrt_looks_up():
    patched = insert(parse(CHAIN), after="relu")
    (node,) = barrier_nodes(patched)
    assert (node.op_type, node.domain, list(node.input)) == ("FusionBarrier", "trt.plugins", ["b"])
    assert {each.name: each.s for each in node.attribute} == {"plugin_version": b"1", "plugin_namespace": b""}
    assert node_named(patched, "shift").input[0] == node.output[0]
    assert patched.opset_import[-1] == helper.make_opsetid("trt.plugins", 1)
    assert patched.graph.value_info[-1] == helper.make_tensor_value_info(node.output[0], 1, ["batch", 4])


def test_graph_inputs_and_outputs_stay():
    original = parse(FORK)
    patched = insert(original, tensor=["x", "y", "z"])
    assert (patched.graph.input, patched.graph.output) == (original.graph.input, original.graph.output)
    assert {"y", "z"} < {node.output[0] for node in barrier_nodes(patched)}
    assert "x" not in node_named(patched, "source").input
    assert strip(patched) == original


def test_an_extra_output_comes_last_and_is_typed():
    patched = insert(parse(CHAIN), tensor=["c", "a"], kind="output")
    assert [value.name for value in patched.graph.output] == ["y", "a", "c"]
    assert patched.graph.output[1].type == patched.graph.output[0].type


def test_before_guards_only_that_nodes_inputs():
    patched = insert(parse(FORK), before="left")
    (node,) = barrier_nodes(patched)
    assert list(node_named(patched, "left").input) == [node.output[0]] * 2
    assert list(node_named(patched, "right").input) == ["a", "y"]
    assert find_barriers(patched) == [Barrier("plugin", "a", before="left")]


def test_before_skips_weights():
    assert guarded(insert(parse(CHAIN), before="shift")) == ["b"]


def test_a_barrier_on_the_tensor_covers_its_edges():
    whole = insert(parse(FORK), tensor="a")
    assert insert(whole, before="left") == whole
    assert insert(insert(parse(FORK), before="left"), tensor="a") == whole


@pytest.mark.parametrize(
    "places",
    [
        {"op": "*"},
        {"op": "*", "kind": "output"},
        {"after": ["Relu#0", "If#1"]},
        {"before": ["Sub#3", "If#1", "inner"]},
        {"tensor": ["x", "y", "If#1/then_branch/t"]},
    ],
)
def test_inserting_twice_changes_nothing(places):
    once = insert(parse(CONTROL_FLOW), **places)
    assert find_barriers(once)
    assert insert(once, **places) == once


def test_an_exact_name_wins_over_a_glob():
    model = parse(CHAIN)
    for node, name in zip(model.graph.node, ["layer[0]", "layer0", "block[1]/add", "layer1"], strict=True):
        node.name = name
    assert guarded(insert(model, after="layer[0]")) == ["a"]
    assert guarded(insert(model, after="block[1]/*")) == ["c"]
    assert guarded(insert(model, after="layer[01]")) == ["b", "y"]
    assert guarded(insert(model, after="layer?")) == ["b", "y"]


def test_unnamed_and_same_named_nodes():
    model = parse(CHAIN)
    for node, name in zip(model.graph.node, ["twin", "", "twin", "last"], strict=True):
        node.name = name
    assert guarded(insert(model, after="Relu#1")) == ["b"]
    assert guarded(insert(model, after="twin#2")) == ["c"]
    assert guarded(insert(model, after="twin")) == ["a", "c"]


def test_places_inside_bodies():
    model = parse(CONTROL_FLOW)
    then, otherwise, body = ("If#1/then_branch",), ("If#1/else_branch",), ("loop/body",)
    assert find_barriers(insert(model, tensor="If#1/else_branch/t")) == [
        Barrier("plugin", "t", scope=otherwise)
    ]
    assert {barrier.scope for barrier in find_barriers(insert(model, tensor="t"))} == {then, otherwise}
    assert set(find_barriers(insert(model, before="inner"))) == {
        Barrier("plugin", name, scope=body, before="inner") for name in ("s", "a")
    }


def test_a_captured_tensor_is_guarded_in_the_bodies_too():
    patched = insert(parse(CONTROL_FLOW), tensor="a")
    assert onnx.printer.to_text(patched.graph).count("a__barrier") > 5
    for node in patched.graph.node[2:]:
        assert "a" not in reads(node)


def test_a_body_that_has_its_own_tensor_of_that_name():
    model = parse("""g (float[3, 2] x) => (float[3, 2] y) {
        a = Relu(x)
        y = Scan(a) <num_scan_inputs = 1, body = row (float[2] a) => (float[2] r) { r = Neg(a) }>
    }""")
    patched = insert(model, tensor="a")
    assert [barrier.scope for barrier in find_barriers(patched)] == [()]
    assert patched.graph.node[2].attribute == model.graph.node[1].attribute
    both = insert(patched, tensor="Scan#1/body/*")
    feeds = {"x": np.float32([[1, -2], [3, 4], [5, 6]])}
    assert_same_outputs(run(both, feeds), run(model, feeds))
    assert strip(both) == model


@pytest.mark.parametrize("seed", range(20))
def test_any_mix_of_places_in_control_flow(seed):
    rng, original = random.Random(seed), parse(CONTROL_FLOW)
    places = [{"tensor": name} for name in "xabdytrsvu"]
    places += [{"before": name} for name in ("If#1", "loop", "inner", "Sub#3", "Add#1", "Exp#0")]
    places += [{"tensor": name, "kind": "output"} for name in "abd"]
    patched = original
    for place in rng.sample(places, 7):
        patched = insert(patched, **place)
    onnx.checker.check_model(patched, full_check=True)
    feeds = {"x": np.float32([0.5, -1]), "c": np.array(seed % 2 == 0)}
    assert_same_outputs(run(patched, feeds), run(original, feeds))
    assert strip(patched) == original


def test_new_names_never_collide():
    model = parse("g (float[2] x) => (float[2] y) { a = Relu(x) a__barrier = Neg(a) y = Add(a, a__barrier) }")
    patched = insert(model, op="*")
    onnx.checker.check_model(patched)
    assert strip(patched) == model


def test_unsorted_nodes_keep_their_order():
    model = parse("g (float[2] x) => (float[2] y) { y = Neg(b) b = Tanh(a) a = Relu(x) }")
    assert strip(insert(model, op="*")) == model


@pytest.mark.parametrize(
    ("places", "reason", "nearest"),
    [
        ({"tensor": "scale"}, "stored constant", "'b'"),
        ({"after": "half"}, "stored constant", "'c'"),
        ({"after": "shape"}, "feeds a shape", "'a'"),
        ({"op": "QuantizeLinear", "kind": "output"}, "inside a Q/DQ pair", "'b'"),
        ({"before": "dequantize"}, "inside a Q/DQ pair", "'b'"),
        ({"tensor": "mask"}, "cannot carry bool. It can take --kind output", "'c'"),
        ({"tensor": "unused"}, "nothing reads it", "'d'"),
        ({"tensor": "y", "kind": "output"}, "already an output", "'mask'"),
        ({"tensor": "x", "kind": "output"}, "it is an input", "'a'"),
    ],
)
def test_a_refusal_gives_the_reason_and_the_nearest_site(places, reason, nearest):
    with pytest.raises(BadInput, match=f"{reason}.*nearest .* --tensor {nearest}"):
        insert(parse(SHAPES), **places)


def test_edges_and_bodies_take_only_a_plugin():
    with pytest.raises(BadInput, match="single edge takes only a plugin"):
        insert(parse(FORK), before="left", kind="output")
    with pytest.raises(BadInput, match=r"inside a subgraph. It can take --kind plugin.*--tensor 'a'"):
        insert(parse(CONTROL_FLOW), after="inner", kind="output")


def test_a_glob_passes_over_what_is_not_a_site():
    assert guarded(insert(parse(SHAPES), after="*")) == ["a", "b", "c", "d", "y"]


@pytest.mark.parametrize(
    ("places", "closest"),
    [({"after": "reshpe"}, "reshape"), ({"tensor": "masks"}, "mask"), ({"op": "relu"}, "Relu")],
)
def test_a_miss_lists_the_closest_names(places, closest):
    with pytest.raises(BadInput, match=f"The closest: '{closest}'"):
        insert(parse(SHAPES), **places)


@pytest.mark.parametrize("arguments", [{}, {"op": "Relu", "kind": "split"}])
def test_wrong_arguments(arguments):
    with pytest.raises(BadInput):
        insert(parse(CHAIN), **arguments)


@pytest.mark.parametrize("body", ["a = Relu(x)", "a = trt.plugins.Theirs(x)"])
def test_an_import_of_the_plugin_domain_that_was_there_stays(body):
    model = parse(f"g (float[2] x) => (float[2] y) {{ {body} y = Neg(a) }}", '"trt.plugins" : 1, "" : 18')
    patched = insert(insert(model, tensor="a"), tensor="y")
    assert guarded(patched) == ["a", "y"]
    assert strip(patched) == model


def test_strip_leaves_a_model_without_barriers_alone():
    model = decorated()
    assert strip(model) == model
    assert strip(model) is not model


def test_strip_removes_barriers_written_by_hand():
    text = """g (float[2] x) => (float[2] y) {
        a = trt.plugins.FusionBarrier(x)  b = Neg(a)  y = trt.plugins.FusionBarrier(b)
    }"""
    stripped = strip(parse(text, '"" : 18, "trt.plugins" : 1'))
    onnx.checker.check_model(stripped, full_check=True)
    assert run(stripped.SerializeToString(), {"x": np.float32([1, 2])})["y"].tolist() == [-1, -2]


def test_data_far_upstream_of_a_shape_is_a_site():
    model = parse("""g (float[n, 4] x) => (float[?] y) <int64[1] axes = {0}> {
        durations = Exp(x)
        total = ReduceSum<keepdims = 0>(durations)
        length = Cast<to = 7>(total)
        dims = Unsqueeze(length, axes)
        y = ConstantOfShape(dims)
    }""")
    assert guarded(insert(model, op="*")) == ["durations", "y"]


def test_a_sequence_is_not_a_site():
    model = parse("""g (float[2] x) => (float[2] y) {
        s = SequenceConstruct(x, x)
        y = ConcatFromSequence<axis = 0>(s)
    }""")
    with pytest.raises(BadInput, match="not a tensor"):
        insert(model, tensor="s")


@pytest.mark.parametrize("kind", KINDS)
def test_a_graphsurgeon_graph_gives_a_graph(kind):
    graph = gs.import_onnx(parse(CHAIN))
    before = copy_proto(gs.export_onnx(graph))
    patched = insert(graph, after="relu", kind=kind)
    assert isinstance(patched, gs.Graph)
    assert gs.export_onnx(graph) == before
    exported = gs.export_onnx(patched.cleanup().toposort())
    assert find_barriers(exported) == [Barrier(kind, "b")]
    assert gs.export_onnx(strip(patched)) == before
    assert strip(exported) == before


def test_a_graph_that_was_built_in_graphsurgeon_is_not_changed():
    x, y = (gs.Variable(name, TensorProto.FLOAT, [2]) for name in "xy")
    graph = gs.Graph([gs.Node("Relu", inputs=[x], outputs=[y])], inputs=[x], outputs=[y])
    assert [node.op for node in insert(graph, op="Relu").nodes] == ["Relu", "FusionBarrier"]
    assert (len(graph.nodes), graph.import_domains) == (1, None)
