"""A model that cannot be used ends in exit 2, with the cause, and leaves no output."""

import gzip
import io
import os
import random
import sys
import zipfile

import numpy as np
import onnx
import pytest
from helpers import case_path, cli
from onnx import TensorProto, helper
from placement_helpers import CHAIN, parse, save_external

from fusionsplit import insert, strip
from fusionsplit.errors import BadInput
from fusionsplit.graph import limits
from fusionsplit.graph.model import load

MEMORY_CAP = 1 << 30
needs_posix = pytest.mark.skipif(sys.platform == "win32", reason="needs rlimits and symlinks")


def zipped():
    with zipfile.ZipFile(buffer := io.BytesIO(), "w") as archive:
        archive.writestr("archive/data.pkl", b"weights")
    return buffer.getvalue()


def graph_bytes(body):
    return parse(f"g (float[2] x) => (float[2] y) {{ {body} }}").SerializeToString()


def without_opsets():
    model = parse(CHAIN)
    del model.opset_import[:]
    return model.SerializeToString()


WHOLE = case_path("head_dot").read_bytes()
BAD_FILES = {
    "is empty": b"",
    "is truncated": WHOLE[: len(WHOLE) // 2],
    "probably truncated": without_opsets(),
    "not an ONNX model": b"import torch\nprint('hello')\n",
    "or it is corrupt": bytes(4096),
    "Git LFS pointer": b"version https://git-lfs.github.com/spec/v1\noid sha256:00\nsize 90387606\n",
    "zip archive": zipped(),
    "gzip archive": gzip.compress(WHOLE),
    "TensorRT engine": b"ftrt" + bytes(100),
    "web page": b"<!DOCTYPE html><html></html>",
    "cycle through node": graph_bytes("a = Add(x, b) b = Relu(a) y = Relu(b)"),
    "undefined tensor 'ghost'": graph_bytes("y = Add(x, ghost)"),
    "output 'y' is an undefined": graph_bytes("a = Relu(x)"),
    "defined twice": graph_bytes("y = Relu(x) y = Neg(x)"),
    "is not text": graph_bytes("word = Relu(x) y = Neg(word)").replace(b"word", b"\xffor\xfe"),
}


def assert_refused(model, cause, **options):
    before = sorted(model.parent.iterdir())
    result = cli("insert", model, "--op", "*", "-o", model.parent / "new" / "out.onnx", **options)
    assert (result.returncode, result.stdout) == (2, "")
    assert cause in result.stderr
    assert "Traceback" not in result.stderr
    assert sorted(model.parent.iterdir()) == before


@pytest.mark.parametrize("cause", BAD_FILES)
def test_a_bad_file_is_named_for_what_it_is(tmp_path, cause):
    (path := tmp_path / "model.onnx").write_bytes(BAD_FILES[cause])
    assert_refused(path, cause)


def test_a_missing_file_and_a_folder(tmp_path):
    assert_refused(tmp_path / "model.onnx", "does not exist")
    (tmp_path / "model.onnx").mkdir()
    assert_refused(tmp_path / "model.onnx", "not a file")


@pytest.mark.rtx
def test_a_real_engine(tmp_path):
    import tensorrt_rtx as trt

    builder = trt.Builder(logger := trt.Logger())
    network = builder.create_network(0)
    parser = trt.OnnxParser(network, logger)
    assert parser.parse(graph_bytes("y = Relu(x)"))
    engine = builder.build_serialized_network(network, builder.create_builder_config())
    (path := tmp_path / "model.onnx").write_bytes(bytes(engine))
    assert_refused(path, "TensorRT engine")


def test_a_cycle_through_a_captured_tensor():
    model = parse("""g (bool c) => (float[2] y) {
        a = If(c) <then_branch = t () => (float[2] p) { p = Relu(y) },
                   else_branch = e () => (float[2] q) { q = Neg(y) }>
        y = Relu(a)
    }""")
    with pytest.raises(BadInput, match="cycle"):
        load(model)


def test_every_truncation_is_refused(tmp_path):
    whole = parse(CHAIN).SerializeToString()
    for length in range(len(whole)):
        (path := tmp_path / "model.onnx").write_bytes(whole[:length])
        with pytest.raises(BadInput):
            load(path)


def test_damaged_files_raise_nothing_but_bad_input(tmp_path):
    whole, rng, refused = parse(CHAIN).SerializeToString(), random.Random(0), 0
    for _ in range(400):
        data = bytearray(whole)
        data[rng.randrange(len(data))] = rng.randrange(256)
        (path := tmp_path / "model.onnx").write_bytes(data)
        try:
            insert(path, op="*")
        except BadInput:
            refused += 1
    assert 100 < refused < 400


def test_a_weight_with_too_few_bytes():
    model = parse(CHAIN)
    model.graph.initializer.add(name="short", data_type=TensorProto.FLOAT, dims=[1000], raw_data=bytes(8))
    with pytest.raises(BadInput, match="holds 8 bytes; its shape needs 4,000"):
        load(model)


def test_missing_and_short_external_data(tmp_path):
    path = save_external(parse(CHAIN), tmp_path / "model.onnx")
    os.truncate(tmp_path / "weights.bin", 20)
    assert_refused(path, "'weights.bin' is truncated")
    (tmp_path / "weights.bin").unlink()
    assert_refused(path, "'weights.bin' is missing")


def set_entry(path, key, value):
    model = onnx.load(path, load_external_data=False)
    entries = model.graph.initializer[0].external_data
    next(entry for entry in entries if entry.key == key).value = value
    path.write_bytes(model.SerializeToString())


@pytest.mark.parametrize("location", ["../other.bin", "sub/../../other.bin", "..\\other.bin", "{absolute}"])
def test_external_data_outside_the_folder(tmp_path, location):
    (tmp_path / "other.bin").write_bytes(bytes(1000))
    path = save_external(parse(CHAIN), tmp_path / "in" / "model.onnx")
    set_entry(path, "location", location.format(absolute=tmp_path / "other.bin"))
    assert_refused(path, "outside the model's folder")


@pytest.mark.parametrize(("key", "value"), [("offset", "-4"), ("length", "many"), ("location", "")])
def test_external_data_with_no_valid_place(tmp_path, key, value):
    set_entry(path := save_external(parse(CHAIN), tmp_path / "model.onnx"), key, value)
    with pytest.raises(BadInput, match="no valid place"):
        load(path)


@needs_posix
def test_external_data_that_links_outside_the_folder(tmp_path):
    path = save_external(parse(CHAIN), tmp_path / "in" / "model.onnx")
    (tmp_path / "in/weights.bin").rename(tmp_path / "other.bin")
    (tmp_path / "in/weights.bin").symlink_to(tmp_path / "other.bin")
    assert_refused(path, "links outside the model's folder")


@pytest.mark.parametrize("name", ["model.onnx", "weights.bin", "sub/../model.onnx"])
@pytest.mark.parametrize("command", [["insert", "--op", "Relu"], ["strip"], ["split", "--after", "relu"]])
def test_an_output_that_is_an_input(tmp_path, command, name):
    path = save_external(parse(CHAIN), tmp_path / "model.onnx")
    before = {file: file.read_bytes() for file in tmp_path.iterdir()}
    result = cli(*command, path, "-o", tmp_path / name)
    assert result.returncode == 2
    assert "input" in result.stderr
    assert {file: file.read_bytes() for file in tmp_path.iterdir()} == before


def test_an_output_whose_data_file_is_taken(tmp_path):
    path = save_external(parse(CHAIN), tmp_path / "model.onnx", location="out.onnx.data")
    with pytest.raises(BadInput, match="is an input"):
        insert(path, op="Relu", output=tmp_path / "out.onnx")
    (tmp_path / "other.onnx.data").write_bytes(b"weights of a renamed model")
    with pytest.raises(BadInput, match="may belong to another model"):
        insert(path, op="Relu", output=tmp_path / "other.onnx")


def test_an_output_folder_that_holds_other_files(tmp_path):
    onnx.save(parse(CHAIN), path := tmp_path / "model.onnx")
    (folder := tmp_path / "out").mkdir()
    (folder / "thesis.tex").write_text("mine")
    result = cli("split", path, "--after", "relu", "-o", folder)
    assert result.returncode == 2
    assert "thesis.tex" in result.stderr
    assert [file.name for file in folder.iterdir()] == ["thesis.tex"]


def sized_field(number, payload):
    length, size = b"", len(payload)
    while size > 0x7F:
        length, size = length + bytes([size & 0x7F | 0x80]), size >> 7
    return bytes([number << 3 | 2]) + length + bytes([size]) + payload


def many_nodes(path):
    """40 MB that protobuf would parse into several GB."""
    path.write_bytes(b"\x08\x08" + sized_field(7, sized_field(1, b"") * 20 * limits.MAX_NODES))


def deep_nesting(path):
    graph = b""
    for _ in range(2000):
        graph = sized_field(1, sized_field(5, sized_field(6, graph)))
    path.write_bytes(b"\x08\x08" + sized_field(7, graph))


def huge_weight(path):
    model = parse(CHAIN)
    model.graph.initializer.add(name="huge", data_type=TensorProto.FLOAT, dims=[1 << 20, 1 << 20])
    onnx.save(model, path)


def huge_sparse_weight(path):
    model = parse(CHAIN)
    values = onnx.numpy_helper.from_array(np.ones(1, np.float32), "huge")
    indices = onnx.numpy_helper.from_array(np.zeros(1, np.int64))
    model.graph.sparse_initializer.append(helper.make_sparse_tensor(values, indices, [1 << 20, 1 << 20]))
    onnx.save(model, path)


def huge_input(path):
    onnx.save(parse("g (float[1000000, 1000000] x) => (float y) { y = ReduceSum<keepdims = 0>(x) }"), path)


def huge_file(path):
    path.write_bytes(WHOLE)
    os.truncate(path, limits.MAX_PROTO_BYTES + 1)


def cap_memory():
    import resource

    resource.setrlimit(resource.RLIMIT_AS, (MEMORY_CAP, MEMORY_CAP))


@needs_posix
@pytest.mark.parametrize(
    ("write", "cause"),
    [
        (many_nodes, "more nodes than the limit of 1,000,000"),
        (deep_nesting, "nested deeper than the limit of 24"),
        (huge_weight, "'huge' is larger than the limit of 64 GiB"),
        (huge_sparse_weight, "'huge' is larger than the limit of 64 GiB"),
        (huge_input, "'x' is larger than the limit of 64 GiB"),
        (huge_file, "over the limit of 2 GiB"),
    ],
)
def test_a_model_past_a_limit_is_refused_before_allocating(tmp_path, write, cause):
    write(path := tmp_path / "model.onnx")
    # Each BLAS thread reserves address space, which the cap counts.
    environment = {**os.environ, "OPENBLAS_NUM_THREADS": "1"}
    assert_refused(path, cause, preexec_fn=cap_memory, env=environment)


@needs_posix
def test_shapes_past_the_limit_are_refused_before_allocating(tmp_path):
    environment = {**os.environ, "OPENBLAS_NUM_THREADS": "1"}
    arguments = ["auto", case_path("head_dot"), "--optShapes=x:1000000000x64"]
    result = cli(*arguments, cwd=tmp_path, preexec_fn=cap_memory, env=environment)
    assert (result.returncode, "limit of 16 GiB" in result.stderr, list(tmp_path.iterdir())) == (2, True, [])


def test_a_constant_of_the_wrong_type():
    model = parse("g (float[2] x) => (float[2] y) { c = Constant<value_float = 1.0>() y = Add(x, c) }")
    model.graph.node[0].attribute[0].name = "value"
    with pytest.raises(BadInput, match="does not hold one value"):
        load(model)


def nested(levels):
    model = parse("g (bool c, float[2] x) => (float[2] y0) { y0 = Relu(x) }")
    graph = model.graph
    for level in range(1, levels + 1):
        branches = {
            name: helper.make_graph(
                [helper.make_node("Relu", ["x"], [f"y{level}"])],
                name,
                [],
                [helper.make_tensor_value_info(f"y{level}", TensorProto.FLOAT, [2])],
            )
            for name in ("then_branch", "else_branch")
        }
        graph.node[0].CopyFrom(helper.make_node("If", ["c"], [f"y{level - 1}"], **branches))
        graph = graph.node[0].attribute[0].g
    return model


def test_the_nesting_limit_is_the_same_in_memory_and_on_disk(tmp_path):
    onnx.save(deepest := nested(limits.MAX_NESTING), path := tmp_path / "model.onnx")
    assert strip(insert(path, op="Relu")) == deepest
    onnx.save(too_deep := nested(limits.MAX_NESTING + 1), path)
    for source in (too_deep, path):
        with pytest.raises(BadInput, match="nested deeper"):
            load(source)
