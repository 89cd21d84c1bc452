import json

import numpy as np
import onnx
import onnxruntime
import pytest
from helpers import ROOT

from fusionsplit.errors import BadInput
from fusionsplit.probe.inputs import InputMaker
from fusionsplit.probe.userdata import check_inputs, load_arrays

#: Written by Polygraphy 0.53.6, with `save_json` and `RunResults.save`.
POLYGRAPHY = ROOT / "tests/polygraphy"


def model_of(inputs, body="y = Identity(x)", **tables):
    model = onnx.parser.parse_model(
        f'<ir_version: 8, opset_import: ["": 17]> g ({inputs}) => (y) {{ {body} }}'
    )
    for name, shape in tables.items():
        model.graph.initializer.append(onnx.numpy_helper.from_array(np.ones(shape, np.float32), name))
    return model


def make(model, **shapes):
    return InputMaker(model).make(shapes, seed=0)


def test_floats_are_standard_normal_and_follow_the_seed():
    maker = InputMaker(model_of("float16[N] x, float[N] z"))
    first, again, other = (maker.make({"x": (9000,), "z": (9000,)}, seed) for seed in (1, 1, 2))
    assert first["x"].dtype == np.float16
    assert abs(first["z"].mean()) < 0.05 and abs(first["z"].std() - 1) < 0.05
    assert np.array_equal(first["x"], again["x"])
    assert not np.array_equal(first["x"], other["x"])
    assert not np.allclose(first["x"], first["z"], atol=0.1)


def test_indices_cover_their_table_and_no_more():
    model = model_of(
        "int32[B, S] a, int64[B, S] position_ids, int64[B, S] b, float[B, S] x",
        """wide = Cast<to = 7>(a)  t = Transpose(words)  p = Gather<axis = 1>(t, wide)
           q = Gather(places, position_ids)  y = GatherElements<axis = 1>(x, b)""",
        words=(7, 30),
        places=(16, 4),
    )
    feeds = make(model, **dict.fromkeys(["a", "position_ids", "b", "x"], (20, 20)))
    assert set(feeds["a"].flat) == set(range(7))
    assert set(feeds["b"].flat) == set(range(20))
    assert feeds["position_ids"][3].tolist() == [*range(16), *range(4)]
    assert np.isfinite(onnxruntime.InferenceSession(model.SerializeToString()).run(None, feeds)[0]).all()


def test_a_table_inside_a_subgraph_is_found():
    branch = "b () => (float[N, 2] r) { r = Gather(table, x) }"
    model = model_of(
        "int64[N] x, bool c", f"y = If(c) <then_branch = {branch}, else_branch = {branch}>", table=(5, 2)
    )
    assert make(model, x=(200,))["x"].max() == 4


def test_scatter_indices_do_not_collide():
    model = model_of("float[2, 9] x, int64[2, 6] i, float[2, 6] u", "y = ScatterElements<axis = 1>(x, i, u)")
    assert all(len(set(row)) == 6 for row in make(model)["i"])


@pytest.mark.parametrize("length", [1, 2, 9])
@pytest.mark.parametrize(
    "declared, body, kept",
    [
        ("int64[B, S] attention_mask", "y = Identity(x)", 1),
        ("bool[B, S] key_padding_mask", "y = Identity(x)", False),
        ("float[B, S] mask", "y = Add(x, mask)", 0),
        ("bool[B, S] m", "low = Constant<value = float {-1e9}>() y = Where(m, low, x)", False),
        ("bool[B, S] m", "low = Constant<value = float {-1e9}>() n = Not(m) y = Where(n, low, x)", True),
    ],
)
def test_no_row_of_a_mask_is_all_masked(declared, body, kept, length):
    name = declared.split()[-1]
    mask = make(model_of(f"float[1] x, {declared}", body), **{name: (8, length)})[name]
    assert (mask[:, 0] == kept).all()
    assert length == 1 or (mask[:, -1] != kept).all()


def test_lengths_fit_their_sequences():
    by_name = make(model_of("float[B, 80, T] x, int32[B] x_lens"), x=(6, 80, 11), x_lens=(6,))["x_lens"]
    model = model_of(
        "float[T, B, 3] x, int32[B] n", "y = RNN<hidden_size = 2>(x, w, r, , n)", w=(1, 2, 3), r=(1, 2, 2)
    )
    by_use = make(model, x=(11, 6, 3), n=(6,))["n"]
    for lengths in (by_name, by_use):
        assert lengths.max() == 11 and lengths.min() > 0


def test_other_kinds_of_input():
    model = model_of(
        "uint8[64, 64] x, int64[2] size, float[3] scales, float t, int64[50] token_type_ids, float[50] d",
        "y = Reshape(x, size) s = Sqrt(d)",
    )
    feeds = make(model, size=(32, 128))
    assert (feeds["x"].min(), feeds["x"].max()) == (0, 255)
    assert feeds["size"].tolist() == [32, 128]
    assert feeds["t"].shape == ()
    assert all((feeds[name] > 0).all() for name in ("scales", "t", "d"))
    assert set(feeds["token_type_ids"]) == {0, 1}


def test_npz_and_polygraphy_files_agree(tmp_path):
    np.savez(tmp_path / "in.npz", **{"in:0": np.float32([[1, 2]])})
    (saved,) = load_arrays(tmp_path / "in.npz")
    first, second = load_arrays(POLYGRAPHY / "inputs.json")
    assert first["in:0"].dtype == np.float32
    assert first["in:0"].tolist() == saved["in:0"].tolist() == [[1, 2]]
    assert second["in:0"].tolist() == [[3, 4]]


def test_run_results_give_the_outputs_that_are_not_tensorrts():
    assert [run["y"].tolist() for run in load_arrays(POLYGRAPHY / "outputs.json")] == [[5], [6]]


def test_pickles_are_refused(tmp_path):
    np.savez(tmp_path / "objects.npz", x=np.array([{}]))
    (tmp_path / "torch.json").write_text(json.dumps([{"x": {"tensor": "", "polygraphy_class": "Tensor"}}]))
    for name in ("objects.npz", "torch.json"):
        with pytest.raises(BadInput, match="pickle"):
            load_arrays(tmp_path / name)


@pytest.mark.parametrize("name", ["a.npz", "a.json", "a.npy"])
@pytest.mark.parametrize("content", [None, b"", b"PK\3\4", b"[]", b"[1]", b"3", b'[{"x": {"array": "AA"}}]'])
def test_other_files_are_refused(tmp_path, name, content):
    if content is not None:
        (tmp_path / name).write_bytes(content)
    with pytest.raises(BadInput, match=name):
        load_arrays(tmp_path / name)


GRAPH = model_of("float16[N, 2] x, int32[N] ids").graph


def test_inputs_are_cast_and_ordered():
    (feed,) = check_inputs(GRAPH, [{"ids": np.int64([7]), "x": np.float64([[0.1, 2]])}])
    assert [(name, array.dtype) for name, array in feed.items()] == [("x", np.float16), ("ids", np.int32)]


@pytest.mark.parametrize(
    "feed, cause",
    [
        ({"x": [[1, 2]]}, "no values for 'ids'"),
        ({"x": [[1, 2]], "id": [1]}, "Did you mean 'ids'"),
        ({"x": [1, 2], "ids": [1]}, "rank 1"),
        ({"x": [[1, 2, 3]], "ids": [1]}, "fixed at 2"),
        ({"x": [[1, 2]], "ids": [2**40]}, "do not fit"),
        ({"x": [[1, 2]], "ids": [0.5]}, "do not fit"),
        ({"x": [[1, 1e6]], "ids": [1]}, "do not fit"),
        ({"x": [["a", "b"]], "ids": [1]}, "do not fit"),
    ],
)
def test_inputs_that_do_not_fit(feed, cause):
    with pytest.raises(BadInput, match=cause):
        check_inputs(GRAPH, [feed])
