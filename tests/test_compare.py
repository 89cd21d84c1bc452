"""Which shapes are run, and what counts as a wrong result."""

import math

import numpy as np
import onnx
import pytest

from fusionsplit import Settings
from fusionsplit.barrier import Barrier
from fusionsplit.engine.run import OTHER_POISON
from fusionsplit.engine.tensors import BFLOAT16, convert
from fusionsplit.errors import BadInput, Unavailable
from fusionsplit.graph.cut import Cutter
from fusionsplit.graph.edit import insert_barriers
from fusionsplit.graph.model import Model
from fusionsplit.lab.rigour import Rigour
from fusionsplit.probe.calibration import calibration_for
from fusionsplit.probe.compare import TF32, relative_error
from fusionsplit.probe.reference import Given, Reference
from fusionsplit.shapes.resolve import resolve_profiles
from fusionsplit.trace import Tracer
from fusionsplit.verdict import Verdict


def parse(graph):
    return onnx.parser.parse_model(f'<ir_version: 8, opset_import: ["": 17, "my": 1]> g {graph}')


@pytest.fixture
def reference_for(tmp_path):
    tracer = Tracer(tmp_path)

    def make(graph, profiles=(), inputs=(), **settings):
        proto = parse(graph)
        cutter = Cutter(proto, resolve_profiles(proto.graph, profiles))
        return Reference(Model(proto), cutter, Settings(**settings), Given(inputs=inputs), tracer)

    yield make
    tracer.close()


def first_run(reference):
    sample = reference.samples(0)[0]
    return sample, reference.inputs(sample, ["y"])["y"].copy()


@pytest.mark.parametrize(
    ("actual", "expected", "error"),
    [
        ([3.0, 4.5], [3.0, 4.0], 0.1),
        ([0.0, 0.0], [0.0, 0.0], 0),
        ([2e-9], [1e-9], 1),
        ([np.nan, 1], [0.0, 1], math.inf),
        ([5, 1.0], [np.nan, 1], 0),
        ([-65504, 2.0], [-3e38, 1], 1),
        ([0, 1.0], [-np.inf, 1], math.inf),
        ([np.inf], [1e5], math.inf),
        ([[1.0]], [1.0], math.inf),
        ([1000, 1001, 7, 7], [1000, 1000, 7, 7], 0.5),
    ],
)
def test_relative_error(actual, expected, error):
    assert relative_error(np.array(actual), np.array(expected)) == pytest.approx(error)


def test_a_bool_that_was_never_written_is_wrong():
    assert relative_error(np.uint8([OTHER_POISON]).view(bool), np.array([True])) == 1


@pytest.mark.parametrize(("settings", "passes", "fails"), [({}, 1.002, 1.02), ({"fp16": True}, 1.02, 1.1)])
def test_the_tolerance_follows_the_precision(settings, passes, fails, reference_for):
    reference = reference_for("(float[64] x) => (float[64] y) { y = Exp(x) }", **settings)
    sample, y = first_run(reference)
    assert reference.compare(sample, {"y": y * passes}).passed
    assert not reference.compare(sample, {"y": y * fails}).passed


def test_a_cure_must_cut_the_error_several_fold(reference_for):
    reference = reference_for("(float[64] x) => (float[64] y) { y = Exp(x) }", tf32=False)
    sample, y = first_run(reference)
    baseline = Verdict("fail", "compare", history=[vars(sample)], error=0.006)
    limit = Rigour().after(baseline, reference, is_baseline=True).output_limit
    assert reference.compare(sample, {"y": y * 1.004}).passed
    assert not reference.compare(sample, {"y": y * 1.004}, limit).passed


def test_a_near_tie_may_flip_an_argmax_and_nothing_else_may(reference_for):
    x = np.float32([[0.1, 2.5, 2.5001], [0.3, 1.5, 0.2]])
    graph = "(float[2, 3] x) => (int64[2] y) { y = ArgMax<axis = 1, keepdims = 0>(x) }"
    reference = reference_for(graph, inputs=[{"x": x}], fp16=True)
    sample, _ = first_run(reference)
    assert reference.compare(sample, {"y": np.int32([1, 1])}).passed
    assert not reference.compare(sample, {"y": np.int32([0, 1])}).passed
    assert not reference.compare(sample, {"y": np.int32([2, 0])}).passed


@pytest.mark.parametrize(
    ("op", "settings", "words"),
    [("my.Op", {}, "cannot load the model"), ("Neg", {"int8": True}, "INT8 without scales")],
)
def test_what_cannot_be_compared_still_runs_and_must_not_be_nan(op, settings, words, reference_for):
    reference = reference_for(
        f"(float[n] x) => (float[n] y) {{ y = {op}(x) }}", [{"x": [[1], [2], [9]]}], **settings
    )
    assert {"opt", "min", "max", "interior"} <= {sample.label for sample in reference.samples(0)}
    sample = reference.samples(0)[0]
    assert words in reference.compare(sample, {"y": np.float32([1, 2])}).note
    assert not reference.compare(sample, {"y": np.float32([1, np.nan])}).passed


def test_a_model_that_takes_only_multiples_gets_them(reference_for):
    graph = "(float[n] x) => (float[m, 8] y) <int64[2] s = {-1, 8}> { y = Reshape(x, s) }"
    samples = reference_for(graph, [{"x": [[8], [64], [128]]}]).samples(0)
    assert [sample.label for sample in samples].count("interior") == 2
    assert all(dict(sample.shapes)["x"][0] % 8 == 0 for sample in samples)


def test_dimensions_that_must_be_equal_stay_so_even_under_other_names(reference_for):
    graph = "(float[a, b] x, float[c, d] z) => (float[a, b] y) { y = Add(x, z) }"
    samples = reference_for(graph, [{name: [[2, 3], [5, 9], [8, 20]] for name in "xz"}]).samples(0)
    assert len(samples) == 7
    assert all(shapes["x"] == shapes["z"] for shapes in (dict(sample.shapes) for sample in samples))


def test_a_dynamic_profile_always_runs_off_its_opt_shape(reference_for):
    graph = "(float[n] x) => (float[2, 2] y) <int64[2] s = {2, 2}> { y = Reshape(x, s) }"
    assert [sample.label for sample in reference_for(graph, [{"x": [[2], [4], [8]]}]).samples(0)] == [
        "opt",
        "min",
        "max",
    ]


def test_a_barrier_keeps_its_tensors_scale(tmp_path):
    (tmp_path / "cache").write_bytes(b"TRT-8600-EntropyCalibration2\r\nt: 3c010a14\r\ny: 3d000000\r\n")
    proto = parse("(float[2] x) => (float[2] y) { t = Neg(x)  y = Neg(t) }")
    patched = insert_barriers(proto, [Barrier("plugin", "t"), Barrier("plugin", "y")])
    lines = calibration_for(tmp_path / "cache", patched).decode().splitlines()
    assert lines[1:] == ["t: 3c010a14", "y: 3d000000", "t__barrier: 3c010a14", "y__unguarded: 3d000000"]


def test_inputs_are_converted_only_without_loss():
    assert convert("x", np.int64([5]), np.dtype("int32")).dtype == np.int32
    assert convert("x", np.float32([1, -2.5]), BFLOAT16).tolist() == [0x3F80, 0xC020]
    with pytest.raises(BadInput, match="do not fit"):
        convert("x", np.int64([1 << 40]), np.dtype("int32"))


@pytest.mark.parametrize("large", [-1e4, -65504, 640])
def test_large_right_values_do_not_hide_small_wrong_ones(large):
    small = np.random.default_rng(0).random(300)
    expected, actual = (np.concatenate([np.full(100, large), each]) for each in (small, small[::-1]))
    assert relative_error(actual, expected) > TF32.tolerance


def test_underflow_of_tiny_probabilities_is_no_error():
    logits = 8 * np.random.default_rng(0).standard_normal(50_000)
    expected = np.exp(logits) / np.exp(logits).sum()
    assert relative_error(expected.astype(np.float16), expected) < TF32.tolerance


def test_weights_stored_in_fp16_do_not_loosen_an_fp32_tolerance(reference_for):
    graph = "(float[4] x) => (float[4] y) <float16 w = {15360}> { c = Cast<to = 1>(w)  y = Mul(x, c) }"
    assert reference_for(graph).tolerance == TF32.tolerance


def test_a_bfloat16_tensor_inside_leaves_the_others_traceable(reference_for):
    graph = "(float[4] x) => (float[4] y) { b = Cast<to = 16>(x)  t = Cast<to = 1>(b)  y = Neg(t) }"
    reference = reference_for(graph)
    sample, y = first_run(reference)
    assert reference.inputs(sample, ["b"]) is None
    assert (reference.inputs(sample, ["t"])["t"] == -y).all()


def test_a_sample_that_once_showed_a_mismatch_is_never_left_uncompared(reference_for):
    reference = reference_for("(float[2] x) => (float[2] y) { y = my.Op(x) }")
    sample = reference.samples(0)[0]
    Rigour().after(Verdict("fail", "compare", "y is off", history=[vars(sample)], error=0.5), reference, True)
    with pytest.raises(Unavailable, match="ran before"):
        reference.compare(sample, {"y": np.float32([1, 2])})
