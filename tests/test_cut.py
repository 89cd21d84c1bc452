import random

import numpy as np
import onnx
import pytest
from cut_helpers import Judge, corners, parse, profile
from helpers import CASES, case_path, case_profiles
from onnx import helper, numpy_helper
from random_graphs import random_model
from rtx_build import build_errors

from fusionsplit.errors import BadInput
from fusionsplit.graph.cut import Cutter
from fusionsplit.profiles import ShapeRange


def case_cutter(name):
    return Cutter(onnx.load(case_path(name)), case_profiles(name))


def whole(cutter):
    return range(len(cutter.steps))


def legal(cutter):
    return [position for position in whole(cutter) if cutter.can_split(position)]


def after(cutter, tensor):
    nodes = cutter.proto.graph.node
    return cutter.position_of(next(index for index, node in enumerate(nodes) if tensor in node.output))


def ops(piece):
    return [node.op_type for node in piece.proto.graph.node]


@pytest.mark.parametrize("name", CASES)
def test_stages_of_the_cases_compose(name):
    cutter = case_cutter(name)
    odd = name != "sqrt_reshape"  # It takes only squares.
    judge = Judge(cutter, [(n, s) for n, one in enumerate(cutter.profiles) for s in corners(one, odd)])
    cuts = legal(cutter)
    assert len(cuts) > len(cutter.steps) // 2
    for cut in cuts[:: 1 + len(cuts) // 100 * 25]:
        judge.stages([cut])
    judge.stages(cuts[:: 1 + len(cuts) // 100])


@pytest.mark.parametrize("seed", range(16))
def test_pieces_of_random_graphs_compute_what_the_original_does(seed):
    cutter, chance = Cutter(*random_model(seed)), random.Random(seed)
    judge, cuts = Judge(cutter), legal(cutter)
    for cut in cuts:
        judge.stages([cut])
    judge.stages(cuts)
    for _ in range(4):
        start, stop = sorted(chance.sample(range(len(cutter.steps) + 1), 2))
        for piece in cutter.pieces(range(start, stop), chance.sample(cuts, min(2, len(cuts)))):
            judge.window(piece)
    judge.window(cutter.extract({*chance.sample(whole(cutter), len(cutter.steps) // 2), whole(cutter)[-1]}))


@pytest.mark.parametrize("seed", range(10))
def test_a_stage_is_the_same_whichever_other_splits_exist(seed):
    cutter = Cutter(*random_model(seed))
    cuts = legal(cutter)[::2]
    for place, stage in enumerate(cutter.pieces(whole(cutter), cuts)):
        ends = cuts[max(place - 1, 0) : place + 1]
        alone = Cutter(*random_model(seed)).pieces(whole(cutter), ends)[min(place, 1)]
        assert alone.proto.SerializeToString() == stage.proto.SerializeToString()
        assert alone.profiles == stage.profiles


def test_without_splits_the_whole_is_the_original():
    cutter = case_cutter("head_dot")
    [piece] = cutter.pieces(whole(cutter))
    assert piece.proto is cutter.proto and piece.profiles == cutter.profiles


PADDED = """g (float[L] x) => (float[L] y) <int64[1] zero = {0}, int64[1] eight = {8},
    int64[2] rows = {-1, 8}, int64[1] flat = {-1}> {
    length = Shape(x) negative = Neg(length) missing = Mod(negative, eight)
    pads = Concat<axis = 0>(zero, missing)
    padded = Pad(x, pads) grid = Reshape(padded, rows) soft = Softmax(grid) line = Reshape(soft, flat)
    y = Slice(line, zero, length)
}"""


def test_a_model_that_pads_to_a_multiple_of_8_accepts_every_length():
    cutter = Cutter(parse(PADDED), [profile(x=[(3,), (16,), (41,)])])
    judge = Judge(cutter, [(0, {"x": (length,)}) for length in range(3, 42)])
    assert legal(cutter) == [0, 1, 2, 3]
    for cut in legal(cutter):
        judge.stages([cut])
    stages = judge.stages(legal(cutter))
    assert stages[2].profiles == [{"grid": ((1, 8), (2, 8), (6, 8))}]
    assert cutter.crossing(1) == ["grid"] and cutter.crossing_bytes(1) == 6 * 8 * 4


REMAINDER = """g (float[H] x) => (float[M] y) <int64[1] zero = {0}, int64[1] eight = {8}> {
    height = Shape(x) spare = Mod(height, eight)
    head = Slice(x, zero, spare) soft = Tanh(head) y = Concat<axis = 0>(soft, x)
}"""


def test_a_remainder_gets_its_true_bounds():
    cutter = Cutter(parse(REMAINDER), [profile(x=[(9,), (20,), (33,)]), profile(x=[(10,), (11,), (12,)])])
    stages = Judge(cutter, [(0, {"x": (height,)}) for height in range(9, 34)]).stages([0])
    assert [one["head"] for one in stages[1].profiles] == [((0,), (4,), (7,)), ((2,), (3,), (4,))]


def test_a_window_does_not_start_at_a_remainder():
    [window] = Cutter(parse(REMAINDER), [profile(x=[(9,), (20,), (33,)])]).pieces(range(1, 3))
    assert window.inputs == ["x"]


def test_an_input_that_may_be_empty():
    proto = parse("""g (float[P] past, float[N] x) => (float[M] y) <int64[1] zero = {0}, int64[1] one = {1}> {
        first = Slice(past, zero, one) all = Concat<axis = 0>(first, x) y = Relu(all)
    }""")
    cutter = Cutter(proto, [profile(past=[(0,), (2,), (4,)], x=[(1,), (1,), (3,)])])
    assert Judge(cutter).stages([1])[1].profiles == [{"all": ((1,), (2,), (4,))}]


@pytest.mark.parametrize(
    ("nodes", "reason"),
    [
        ("t = NonZero(a) u = Cast<to = 1>(t) b = ReduceSum(u)", "depends on data"),
        ("t = QuantizeLinear(a, s) b = DequantizeLinear(t, s)", "QuantizeLinear/DequantizeLinear"),
        ("t = SequenceConstruct(a) b = ConcatFromSequence<axis = 0>(t)", "sequence"),
        ("t = Cast<to = 11>(a) b = Cast<to = 1>(t)", "double"),
        ("t = ArgMax(a) u = Tile(a, t) b = ReduceSum(u)", "a shape is computed from its values"),
        ("t = local.Custom(a) b = Cast<to = 1>(t)", "type is unknown"),
    ],
)
def test_what_cannot_cross_is_refused_by_a_split_and_enclosed_by_a_window(nodes, reason):
    proto = parse(f"g (float[N] x) => (float[M] y) <float s = {{0.1}}> {{ a = Abs(x) {nodes} y = Neg(b) }}")
    cutter = Cutter(proto, [profile(x=[(1,), (2,), (4,)])])
    assert cutter.can_split(0) and not cutter.can_split(1)
    with pytest.raises(BadInput, match=f"'t' would cross.*{reason}"):
        cutter.pieces(whole(cutter), [1])
    assert cutter.pieces(range(2, 3))[0].inputs == ["a"]
    assert cutter.pieces(range(1, 2))[0].outputs != ["t"] or reason == "depends on data"


def test_data_that_only_sways_a_shape_may_cross():
    proto = parse("""g (float[N] x, float speed) => (float[M] y) {
        rate = Abs(speed) durations = Mul(x, rate) sum = ReduceSum(durations) length = Cast<to = 7>(sum)
        y = ConstantOfShape(length)
    }""")
    assert legal(Cutter(proto, [profile(x=[(1,), (2,), (4,)], speed=[(), (), ()])])) == [0, 1]


def test_both_stages_must_hold_something():
    cutter = case_cutter("incurable_trilu")
    assert cutter.position_of(0) == -1
    for position in (-1, len(cutter.steps) - 1):
        with pytest.raises(BadInput, match="nothing"):
            cutter.pieces(whole(cutter), [position])


SHAPE_INPUT = """g (float[N] x, int64[1] n) => (float[M] y) {
    tiled = Tile(x, n) soft = Tanh(tiled) real = Cast<to = 1>(n) scaled = Mul(soft, real) y = Tile(scaled, n)
}"""
SHAPE_PROFILE = profile(x=[(1,), (2,), (4,)], n=[(2,), (3,), (5,)])


def test_shape_tensor_inputs():
    cutter = Cutter(parse(SHAPE_INPUT), [SHAPE_PROFILE])
    first, middle, last = Judge(cutter).stages([0, after(cutter, "scaled")])
    assert first.shape_inputs == last.shape_inputs == ["n"]
    assert last.profiles == [{"n": SHAPE_PROFILE["n"], "scaled": ((2,), (6,), (20,))}]
    assert middle.shape_inputs == [] and middle.profiles[0]["n"] == ((1,), (1,), (1,))


def test_a_mask_crosses_only_right_after_its_node_and_ends_a_window():
    cutter = case_cutter("incurable_trilu")
    mask = "/model/Trilu_7_output_0"
    position = after(cutter, mask)
    assert mask in cutter.pieces(whole(cutter), [position])[1].inputs
    first, second = cutter.pieces(whole(cutter), [position + 1])
    assert "Trilu" in ops(second) and "Trilu" not in ops(first)
    assert cutter.pieces(range(position, position + 1))[0].outputs == [mask]


def test_a_window_of_weights_alone_is_nothing():
    cutter = case_cutter("int_transpose")
    position = after(cutter, "/model/Transpose_4_output_0")
    assert cutter.pieces(range(position, position + 1)) == []
    assert cutter.extract([position]) is None


def test_shapes_are_recomputed_instead_of_passing_their_tensor():
    proto = parse("""g (float[B, L, 4] x) => (float[B, L, 4] y, float[B, L, 4] z) <int64[2] rows = {-1, 4}> {
        a = Relu(x) flat = Reshape(a, rows) shape = Shape(a) b = Reshape(flat, shape)
        y = Neg(b) again = Shape(a) z = Expand(y, again)
    }""")
    cutter = Cutter(proto, [profile(x=[(1, 1, 4), (2, 3, 4), (4, 9, 4)])])
    stages = Judge(cutter).stages([1, 2])
    assert [stage.inputs for stage in stages] == [["x"], ["x", "flat"], ["b"]]
    assert stages[2].proto.graph.input[0].type == proto.graph.input[0].type
    assert [len(stage.labels) for stage in stages] == [len(stage.proto.graph.node) for stage in stages]


def test_recomputed_shapes_cover_formulas_and_sizes():
    proto = parse("""g (float[H] x) => (float y)
        <int64[1] four = {4}, int64[1] zero = {0}, int64[1] two = {2}> {
        h = Shape(x) spare = Mod(h, four) end = Sub(spare, two)
        part = Slice(x, zero, end, zero, two) sum = ReduceSum<keepdims = 0>(part)
        size = Size(part) real = Cast<to = 1>(size) y = Add(sum, real)
    }""")
    cutter = Cutter(proto, [profile(x=[(1,), (5,), (12,)])])
    assert Judge(cutter, [(0, {"x": (h,)}) for h in range(1, 13)]).stages([1])[1].inputs == ["x", "sum"]


def test_outputs_that_are_early_constant_derived_or_inputs():
    proto = parse("""g (float[N] x) => (float[N] y, float[N] early, float[1] w, int64[1] size, float[N] x)
        <float[1] w = {2}> { early = Relu(x) size = Shape(early) middle = Neg(early) y = Abs(middle) }""")
    first, last = Judge(Cutter(proto, [profile(x=[(1,), (2,), (4,)])])).stages([1])
    assert (first.outputs, last.outputs) == (["early", "middle"], ["y", "w", "size", "x"])


def test_stages_hold_only_what_they_use():
    proto = parse("""g (float[2] x, float[2] listed) => (float[2] y) <float[2] listed = {1, 2}> {
        a = Add(x, listed) b = local.Twice(a) y = Mul(b, b)
    }
    <domain: "local", opset_import: ["": 17]> Twice (p) => (q) { q = Add(p, p) }""")
    proto.graph.node[2].input[1] = "sparse"
    values, indices = (
        numpy_helper.from_array(np.ones(1, "f"), "sparse"),
        numpy_helper.from_array(np.array([1])),
    )
    proto.graph.sparse_initializer.append(helper.make_sparse_tensor(values, indices, [2]))
    helper.set_model_props(proto, {"author": "someone"})
    stages = Judge(Cutter(proto, [profile(x=[(2,), (2,), (2,)])])).stages([0, 1])
    models = [stage.proto for stage in stages]
    assert [len(model.graph.initializer) for model in models] == [1, 0, 0]
    assert [len(model.graph.sparse_initializer) for model in models] == [0, 0, 1]
    assert [(len(model.functions), len(model.opset_import)) for model in models] == [(0, 1), (1, 2), (0, 1)]
    assert stages[0].inputs == ["x"] and all(model.metadata_props == proto.metadata_props for model in models)


def test_without_profiles_dynamic_dimensions_count_as_one():
    cutter = Cutter(parse(PADDED), [])
    assert legal(cutter) == [0, 1, 2, 3] and cutter.crossing_bytes(1) == 8 * 4


def test_a_long_unsorted_chain():
    nodes = [helper.make_node("Relu", [f"t{index}"], [f"t{index + 1}"]) for index in reversed(range(5000))]
    ends = ([helper.make_tensor_value_info(name, 1, ["N"])] for name in ("t0", "t5000"))
    cutter = Cutter(
        helper.make_model(helper.make_graph(nodes, "chain", *ends)), [profile(t0=[(1,), (2,), (4,)])]
    )
    assert len(legal(cutter)) == 4999
    last = cutter.pieces(whole(cutter), [2499])[1]
    assert last.profiles == [{"t2500": ShapeRange((1,), (2,), (4,))}] and len(last.nodes) == 2500


@pytest.mark.rtx
@pytest.mark.parametrize(
    ("name", "node"),
    [
        ("lstm_resize", "/layers.2/resize/Concat_9"),
        ("loop_loop", "/layers.9/loop/Loop_50"),
        ("reshape_if_ssa", "/layers.0/merge/Reshape_5"),
        ("reshape_deconv_parse", "/layers.4/merge/Reshape_18"),
    ],
)
def test_tensorrt_builds_the_stages_of_a_cure(name, node):
    cutter = case_cutter(name)
    stages = cutter.pieces(whole(cutter), [cutter.position_of(cutter.labels.index(node))])
    assert build_errors(stages) == [None, None]


@pytest.mark.rtx
def test_tensorrt_builds_unusual_pieces():
    padded = Cutter(parse(PADDED), [profile(x=[(3,), (16,), (41,)])])
    shaped = Cutter(parse(SHAPE_INPUT), [SHAPE_PROFILE])
    masked = case_cutter("const_bool_and")
    mask = after(masked, "/layers.5/masked/And_12_output_0")
    pieces = padded.pieces(whole(padded), legal(padded)) + shaped.pieces(whole(shaped), legal(shaped))
    pieces += masked.pieces(range(mask, mask + 3), [mask])
    assert not all(piece.inputs for piece in pieces)
    assert build_errors(pieces) == [None] * len(pieces)


@pytest.mark.rtx
def test_only_the_window_that_holds_the_fault_fails():
    cutter = case_cutter("deep_one_fault")
    windows = [range(500, 564), range(600, 664), range(700, 702)]
    before, holding, tiny = build_errors([cutter.pieces(window)[0] for window in windows])
    assert (before, tiny) == (None, None) and "FC inner dimension mismatch" in holding
