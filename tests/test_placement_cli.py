"""`inspect`, and the placement commands as a user types them."""

import cProfile
import json
import pstats
import subprocess
import sys

import onnx
import pytest
from helpers import cli
from placement_helpers import CHAIN, CONTROL_FLOW, parse

from fusionsplit import insert, inspect, split

SHAPES = ["--minShapes=x:1x4", "--optShapes=x:2x4", "--maxShapes=x:8x4"]
WAIST = """waist (float[n, 4] x) => (float[n, 4] y) {
    [widen] wide = Concat<axis = 1>(x, x, x)
    [mean] narrow = ReduceMean(wide, axes)
    [relu] a = Relu(x)
    [add] y = Add(a, narrow)
}""".replace(") {", ") <int64[1] axes = {1}> {")


@pytest.fixture
def model(tmp_path):
    onnx.save(parse(CHAIN), tmp_path / "chain.onnx")
    return tmp_path / "chain.onnx"


def test_inspect_json(model):
    found = json.loads(cli("inspect", model, "--json", "--node", "relu", "--tensor", "first", *SHAPES).stdout)
    assert found["sites"] == [
        {
            **{"tensor": "b", "node": "relu", "op": "Relu", "scope": [], "type": "float32"},
            **{"shape": ["batch", 4], "bytes": 128, "kinds": ["plugin", "output"], "refused": {}},
        }
    ]
    assert found["not_sites"][0]["refused"]["plugin"] == "it is a stored constant"
    assert {"after": "relu", "crossing": ["b"], "bytes": 128} in found["splits"]


def test_inspect_without_shapes_does_not_invent_bytes(model):
    found = inspect(model)
    assert {each.bytes for each in (*found.sites, *found.splits)} == {None}
    assert len(found.splits) == 3


def test_the_narrowest_split_comes_first():
    found = inspect(parse(WAIST), profiles=[{"x": [[1, 4], [1, 4], [2, 4]]}], splits=1)
    assert [(each.after, each.crossing, each.bytes) for each in found.splits] == [("mean", ("narrow",), 8)]


def test_inspect_filters_by_kind_and_shows_barriers():
    patched = insert(parse(CONTROL_FLOW), before="inner")
    found = inspect(patched, kind="output")
    assert [site.tensor for site in found.sites] == ["a", "b", "d"]
    assert {(barrier.tensor, barrier.before) for barrier in found.barriers} == {
        ("s", "inner"),
        ("a", "inner"),
    }


def test_every_name_that_inspect_prints_can_be_typed(tmp_path):
    onnx.save(model := parse(CONTROL_FLOW), path := tmp_path / "flow.onnx")
    rows = cli("inspect", path, "--op", "*", "--kind", "plugin").stdout.split("\n\n")[0].splitlines()[2:]
    assert len(rows) == 10
    for tensor, node, *_ in map(str.split, rows):
        assert insert(model, tensor=tensor) == insert(model, after=node)


def test_names_stay_text(tmp_path):
    model = parse(CHAIN)
    model.graph.node[0].name, model.graph.node[1].name = "[red]<script>", "a\x1b[2Jb\nc"
    onnx.save(model, path := tmp_path / "model.onnx")
    printed = cli("inspect", path).stdout
    assert "[red]<script>" in printed
    assert r"a\x1b[2Jb\nc" in printed


def test_insert_and_strip(tmp_path, model):
    result = cli("insert", model, "--after", "relu", "--before", "tanh", "-o", tmp_path / "patched.onnx")
    assert result.stdout.splitlines()[1:] == ["  plugin on 'b'", "  plugin on 'c' before 'tanh'"]
    assert cli("strip", tmp_path / "patched.onnx", "-o", tmp_path / "plain.onnx").returncode == 0
    assert (tmp_path / "plain.onnx").read_bytes() == model.read_bytes()


def test_split_and_apply_default_to_a_folder_named_after_the_model(tmp_path, model):
    assert "unverified" in cli("split", model, "--after", "relu", *SHAPES, cwd=tmp_path).stdout
    model.rename(tmp_path / "next.onnx")
    assert "split after 'relu'" in cli("apply", "chain.patched/report.json", "next.onnx", cwd=tmp_path).stdout
    report = json.loads((tmp_path / "next.patched/report.json").read_text())
    assert (report["format"], report["status"], report["verified"]) == (1, "unverified", None)
    assert report["stages"][1]["profiles"] == [{"b": [[1, 4], [2, 4], [8, 4]]}]


def imported_by(*arguments):
    command = [sys.executable, "-X", "importtime", "-m", "fusionsplit", *map(str, arguments)]
    log = subprocess.run(command, capture_output=True, encoding="utf-8", check=True).stderr
    return {line.rpartition("|")[2].strip().partition(".")[0] for line in log.splitlines()}


def test_commands_import_only_what_they_need(tmp_path, model):
    extras = {"tensorrt", "tensorrt_rtx", "cuda", "onnxruntime", "onnx_graphsurgeon"}
    assert not imported_by("--help") & {"onnx", "numpy", *extras}
    for command in (["insert", "--op", "Relu"], ["strip"], ["split", "--after", "relu"]):
        imported = imported_by(*command, model, "-o", tmp_path / command[0])
        assert "onnx" in imported
        assert not imported & extras


def calls_to_place(length, folder):
    nodes = " ".join(f"[n{n}] t{n + 1} = Relu(t{n})" for n in range(length))
    model = parse(f"chain (float[2] t0) => (float[2] t{length}) {{ {nodes} }}")
    with cProfile.Profile() as profile:
        patched = insert(model, op="Relu", before="*")
        inspect(patched)
        split(patched, after="n9", output=folder)
    return pstats.Stats(profile).total_calls


def test_work_grows_linearly_along_a_chain(tmp_path):
    calls_to_place(20, tmp_path / "out")  # Imports.
    assert calls_to_place(1200, tmp_path / "out") < 4.2 * calls_to_place(300, tmp_path / "out")
