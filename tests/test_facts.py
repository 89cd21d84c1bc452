import itertools

import numpy as np
import onnx
import pytest
from cut_helpers import corners, every_tensor, feed_for, parse
from helpers import CASES, case_path, case_profiles
from onnx import TensorProto
from random_graphs import random_model

from fusionsplit.graph.facts import infer_facts


def unknown_tensors(proto, trials):
    """Checks all that is claimed against onnxruntime, and gives the tensors whose shape is not known."""
    facts, run, unknown = infer_facts(proto), every_tensor(proto), set()
    for shapes in trials:
        for name, array in run(feed_for(proto, shapes, facts.shape_inputs)).items():
            assert facts[name].elem_type == onnx.helper.np_dtype_to_tensor_dtype(array.dtype), name
            if facts.shape(name, shapes) is None:
                unknown.add(name)
            else:
                assert facts.shape(name, shapes) == array.shape, (name, shapes)
                assert facts.nbytes(name, shapes) == array.nbytes
    return unknown


@pytest.mark.parametrize("name", CASES)
def test_every_tensor_of_the_cases_is_known(name):
    odd = name != "sqrt_reshape"  # It takes only squares.
    trials = [shapes for one in case_profiles(name) for shapes in corners(one, odd)]
    assert not unknown_tensors(onnx.load(case_path(name)), trials)


@pytest.mark.parametrize("seed", range(20))
def test_random_graphs(seed):
    proto, profiles = random_model(seed)
    unknown = unknown_tensors(proto, [shapes for one in profiles for shapes in corners(one)])
    assert not unknown or {"If", "Loop"} & {node.op_type for node in proto.graph.node}


def constants(**values):
    return " ".join(f"{name} = Constant<value_ints = {value}>()" for name, value in values.items())


def check_nodes(text, sizes, opset=19):
    """`x` is [1, 2, H]; `h` holds H."""
    proto = parse(f"g (float[1, 2, H] x) => (int64[1] h) {{ h = Shape<start = 2>(x) {text} }}", opset)
    assert not unknown_tensors(proto, [{"x": (1, 2, size)} for size in sizes])


@pytest.mark.parametrize("step", [1, 3, -1, -2])
def test_slices(step):
    indices = [0, 1, 4, -1, -4, -(2**63)] + [2**63 - 1] * (step > 0)
    text = constants(axis=[-1], step=[step], three=[3], **{f"i{n}": [i] for n, i in enumerate(indices)})
    text += " less = Sub(h, three) more = Sub(three, h)"
    names = [*(f"i{n}" for n in range(len(indices))), "h", "less", "more"]
    for start, end in itertools.product(names, repeat=2):
        text += f" {start}_{end} = Slice(x, {start}, {end}, axis, step)"
    check_nodes(text, range(8))


def test_sliding_windows():
    text = "w = Constant<value = float[2, 2, 3] {1, 1, 1, 1, 1, 1, 1, 1, 1, 1, 1, 1}>()"
    paddings = ["pads = [0, 0]", "pads = [2, 1]", "pads = [0, 2]", 'auto_pad = "SAME_UPPER"']
    for n, (stride, padding) in enumerate(itertools.product((1, 2, 3), paddings)):
        shared = f"strides = [{stride}], {padding}"
        dilated = shared + ", dilations = [2]" * padding.startswith("pads")
        text += f""" conv{n} = Conv<{dilated}>(x, w) up{n} = ConvTranspose<{dilated}>(x, w)
            most{n} = MaxPool<kernel_shape = [3], {dilated}>(x)
            mean{n} = AveragePool<kernel_shape = [3], ceil_mode = 1, {shared}>(x)"""
    check_nodes(text, range(5, 12))


@pytest.mark.parametrize("scale", [0.5, 0.7, 1.5, 2.0, 1 / 3])
def test_resize(scale):
    check_nodes(f"s = Constant<value_floats = [1.0, 1.0, {scale}]>() y = Resize(x, , s)", range(3, 40))


def test_a_zero_computed_at_run_time_copies_the_dimension():
    text = constants(four=[4], rest=[-1]) + "r = Mod(h, four) s = Concat<axis = 0>(r, rest) y = Reshape(x, s)"
    check_nodes(text, [1, 2, 4, 6, 8])


def test_arithmetic_on_shapes():
    check_nodes(
        constants(three=[3], five=[5], minus=[-1], first=[0])
        + """below = Sub(h, five) toward = Div(below, three) left = Mod<fmod = 1>(below, three)
        a = Abs(toward) b = Add(left, three) real = Cast<to = 1>(h) part = Constant<value_float = 0.3>()
        scaled = Mul(real, part) up = Ceil(scaled) c = Cast<to = 7>(up)
        all = Concat<axis = 0>(a, b, c, minus) unset = Equal(all, minus) s = Where(unset, five, all)
        y = ConstantOfShape(s) count = Size(y) down = Constant<value_int = -2>() r = Range(count, down, down)
        p, q = Split<num_outputs = 2>(s) t = ConstantOfShape(q) u = Flatten<axis = -1>(y)
        product = ReduceProd(s) v = Tile(h, product) e = Einsum<equation = "...ij,...ik">(x, x)""",
        range(1, 14),
    )


def test_data_dependent_dimensions_are_unknown_whatever_the_model_declares():
    facts = infer_facts(
        parse(
            """g (float[N] x) => (int64[1, N] y) <int64[1, 3] found> { found = NonZero(x) y = Abs(found) }"""
        )
    )
    assert facts["found"].dims == facts["y"].dims == (1, None)
    assert facts.nbytes("y", {"x": (3,)}) is None


def test_unknown_ops_fall_back_to_value_info_and_barriers_are_identities():
    facts = infer_facts(
        parse("""g (float[N, 3] x) => (float[A, B] y) <float16[N, other] told> {
            same = local.FusionBarrier(x) told = local.Custom(same) untold = local.Custom(x) y = Relu(untold)
        }""")
    )
    assert facts.value_info("same").type == facts.value_info("x").type
    assert (facts["told"].elem_type, facts["told"].dims) == (TensorProto.FLOAT16, (facts["x"].dims[0], None))
    assert (facts["untold"].elem_type, facts["untold"].dims) == (0, None)


def test_sibling_bodies_may_share_a_name():
    facts = infer_facts(
        parse("""g (float[2, 3] x, bool c) => (float[A, B] y) {
            [choice] y = If(c) <then_branch = a () => (float[2, 3] t) { t = Relu(x) },
                                else_branch = b () => (float[3, 2] t) { t = Transpose(x) }>
        }""")
    )
    assert facts.within(("choice/then_branch",))["t"].dims == (2, 3)
    assert facts.within(("choice/else_branch",))["t"].dims == (3, 2)
    assert facts["y"].dims == (None, None)


@pytest.mark.parametrize(
    ("nodes", "elem_type"),
    [
        ("y = Relu(a)", TensorProto.UNDEFINED),
        ("y = Pow(a, x)", TensorProto.UNDEFINED),
        ("b = Cast<to = 10>(x) y = Sum(a, b, x)", TensorProto.UNDEFINED),
        ("b = Add(a, x) y = Tanh(b)", TensorProto.FLOAT),
        ("y = Concat<axis = 0>(a, a, x)", TensorProto.FLOAT),
        ("y = Where(a, a, x)", TensorProto.FLOAT),
        ("y = Cast<to = 10>(a)", TensorProto.FLOAT16),
        ("y = Shape(a)", TensorProto.INT64),
        ("y = Greater(a, x)", TensorProto.BOOL),
        ("y = ReduceMean<axes = [0]>(x)", TensorProto.FLOAT),  # as a raised opset leaves it
    ],
)
def test_types_go_on_after_a_node_that_onnx_cannot_infer(nodes, elem_type):
    proto = onnx.parser.parse_model(f"""<ir_version: 9, opset_import: ["": 19, "local": 1]>
        g (float[n, 4] x) => (float[n, 4] z) {{ a = local.Custom(x) {nodes} z = Neg(x) }}""")
    assert infer_facts(proto)["y"].elem_type == elem_type


def test_a_state_that_grows_in_a_loop_is_unknown():
    proto = parse("""g (float[N, 2] x) => (float[A, 2] grown, float[3, N, 2] each) <int64 trips = {3}> {
        grown, each = Loop(trips, , x) <body = b (int64 i, bool on, float[A, 2] s)
            => (bool go, float[B, 2] t, float[N, 2] u) {
            go = Identity(on) t = Concat<axis = 0>(s, x) u = Relu(x)
        }>
    }""")
    assert unknown_tensors(proto, [{"x": (4, 2)}]) == {"grown"}


def test_shape_inputs_give_their_values():
    proto = parse("g (float[N, 6] x, int64[2] s) => (float[A, B] y) { y = Reshape(x, s) }")
    trials = [{"x": (2, 6), "s": values} for values in [(3, 4), (-1, 3), (0, -1), (12, 1)]]
    assert not unknown_tensors(proto, trials)


def test_external_weights_are_not_read():
    proto = parse("g (float[N, 2] x) => (float[A, B] y) <int64[2] s = {2, -1}> { y = Reshape(x, s) }")
    proto.graph.initializer[0].CopyFrom(onnx.numpy_helper.from_array(np.array([2, -1]), "s"))
    onnx.external_data_helper.set_external_data(proto.graph.initializer[0], "missing.bin")
    proto.graph.initializer[0].ClearField("raw_data")
    assert infer_facts(proto)["y"].dims == (None, None)
