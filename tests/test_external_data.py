"""Models whose weights are in files of their own."""

import shutil
import sys
import tracemalloc

import numpy as np
import onnx
import pytest
from onnx import TensorProto, helper, numpy_helper
from placement_helpers import CHAIN, assert_same_outputs, parse, run, run_stages, save_external

from fusionsplit import apply, insert, inspect, split, strip
from fusionsplit.errors import BadInput
from fusionsplit.graph.model import load, source_files, write_models

FEEDS = {"x": np.float32([[1, -2, 3, -4]])}
needs_symlinks = pytest.mark.skipif(sys.platform == "win32", reason="needs symlinks")


@pytest.fixture
def model(tmp_path):
    return save_external(parse(CHAIN), tmp_path / "in" / "model.onnx")


@pytest.mark.parametrize("kind", ["plugin", "output"])
def test_the_output_works_after_being_moved(tmp_path, model, kind):
    original = onnx.load(model)
    insert(model, after="relu", kind=kind, output=tmp_path / "out" / "patched.onnx")
    shutil.rmtree(model.parent)
    moved = (tmp_path / "out").rename(tmp_path / "moved")
    assert sorted(file.name for file in moved.iterdir()) == ["patched.onnx", "patched.onnx.data"]
    onnx.checker.check_model(moved / "patched.onnx")
    strip(moved / "patched.onnx", output=tmp_path / "plain.onnx")
    assert onnx.load(tmp_path / "plain.onnx") == original
    assert_same_outputs(run(tmp_path / "plain.onnx", FEEDS), run(original, FEEDS))


def test_an_earlier_output_is_replaced(tmp_path, model):
    for after in ("relu", "shift"):
        insert(model, after=after, output=tmp_path / "patched.onnx")
    assert [barrier.tensor for barrier in inspect(tmp_path / "patched.onnx").barriers] == ["c"]


def test_each_stage_gets_only_its_own_bytes(tmp_path, model):
    expected = run(model, FEEDS)
    split(model, after="relu", output=tmp_path / "first")
    report = apply(tmp_path / "first", model, output=tmp_path / "out")
    shutil.rmtree(model.parent)
    moved = (tmp_path / "out").rename(tmp_path / "moved")
    weights = [np.fromfile(moved / f"{stage.model}.data", np.float32).tolist() for stage in report.stages]
    assert weights == [[1, 2, 3, 4], [5, 6, 7, 8]]
    assert_same_outputs(run_stages(moved, report, FEEDS), expected)


def test_weights_in_constants_bodies_and_several_files(tmp_path):
    original = parse("""g (float[2] x, bool c) => (float[2] y) {
        k = Constant<value = float[2] {0, 0}>()
        a = Add(x, k)
        y = If(c) <then_branch = yes () => (float[2] p) <float[2] w = {0, 0}> { p = Mul(a, w) },
                   else_branch = no () => (float[2] q) { q = Neg(a) }>
    }""")
    nodes = original.graph.node
    nodes[0].attribute[0].t.CopyFrom(numpy_helper.from_array(np.float32([1, 2]), "k"))
    nodes[2].attribute[0].g.initializer[0].CopyFrom(numpy_helper.from_array(np.float32([3, 4]), "w"))
    (folder := tmp_path / "in").mkdir()
    options = {"all_tensors_to_one_file": False, "size_threshold": 0, "convert_attribute": True}
    onnx.save(original, folder / "model.onnx", save_as_external_data=True, **options)
    assert len(source_files(load(folder / "model.onnx"))) == 3
    insert(folder / "model.onnx", tensor="a", kind="output", output=tmp_path / "out.onnx")
    shutil.rmtree(folder)
    assert run(tmp_path / "out.onnx", {"x": np.float32([1, 1]), "c": np.array(True)})["y"].tolist() == [6, 12]


def large_model(folder, side, layers):
    """A chain of MatMuls whose weights are a file of zeros that takes no disk space."""
    size = 4 * side * side
    nodes = [helper.make_node("MatMul", [f"t{n}", f"w{n}"], [f"t{n + 1}"], f"m{n}") for n in range(layers)]
    ends = [[helper.make_tensor_value_info(f"t{n}", TensorProto.FLOAT, [1, side])] for n in (0, layers)]
    graph = helper.make_graph(nodes, "large", *ends)
    for n in range(layers):
        weight = graph.initializer.add(name=f"w{n}", data_type=TensorProto.FLOAT, dims=[side, side])
        weight.data_location = TensorProto.EXTERNAL
        weight.external_data.add(key="location", value="weights.bin")
        weight.external_data.add(key="offset", value=str(n * size))
    with (folder / "weights.bin").open("wb") as file:
        file.truncate(layers * size)
    (folder / "large.onnx").write_bytes(helper.make_model(graph).SerializeToString())
    return folder / "large.onnx"


def test_weights_are_streamed(tmp_path):
    model = large_model(tmp_path, side=4096, layers=2)
    tracemalloc.start()
    try:
        insert(model, after="m0", output=tmp_path / "out.onnx")
        split(model, after="m0", output=tmp_path / "stages")
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert (tmp_path / "out.onnx.data").stat().st_size == 128 << 20
    assert peak < 32 << 20


def test_a_model_over_2_gib_is_edited_without_its_weights(tmp_path):
    model = large_model(tmp_path, side=8192, layers=12)
    assert len(inspect(model).sites) == 13
    assert strip(insert(model, op="MatMul")) == onnx.load(model, load_external_data=False)


def test_writing_leaves_the_proto_as_it_was(tmp_path, model):
    loaded = load(model)
    write_models({"copy.onnx": loaded.proto}, loaded.folder, tmp_path)
    assert loaded.proto == onnx.load(model, load_external_data=False)


def test_a_proto_without_its_weights_can_be_edited_but_not_written(tmp_path, model):
    proto = onnx.load(model, load_external_data=False)
    assert insert(proto, after="relu").graph.initializer == proto.graph.initializer
    with pytest.raises(BadInput, match="give the file's path"):
        insert(proto, after="relu", output=tmp_path / "out.onnx")


@needs_symlinks
def test_a_hugging_face_cache(tmp_path, model):
    expected = run(model, FEEDS)
    (blobs := tmp_path / "blobs").mkdir()
    (snapshot := tmp_path / "snapshots" / "main" / "onnx").mkdir(parents=True)
    for number, file in enumerate(source_files(load(model))):
        file.rename(blobs / f"{number:040}")
        (snapshot / file.name).symlink_to(f"../../../blobs/{number:040}")
    insert(snapshot / "model.onnx", after="relu", kind="output", output=tmp_path / "out.onnx")
    assert_same_outputs(run(tmp_path / "out.onnx", FEEDS), expected)


@needs_symlinks
def test_a_link_to_the_model_alone(tmp_path, model):
    (link := tmp_path / "latest.onnx").symlink_to(model)
    insert(link, after="relu", kind="output", output=tmp_path / "out.onnx")
    assert_same_outputs(run(tmp_path / "out.onnx", FEEDS), run(model, FEEDS))
