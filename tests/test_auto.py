"""`auto`, `check` and `reduce` on models that really fail to build in TensorRT-RTX."""

import json
import os
import subprocess
import sys

import numpy as np
import onnx
import onnxruntime
import pytest
from helpers import CASES, ROOT, auto, case_path, case_profiles, cli, script

import fusionsplit

pytestmark = pytest.mark.rtx

CURABLE = [
    name
    for name, case in CASES.items()
    if not case["needs_gpu"] and case["barriers_needed"] and not name.startswith("deep")
]
SAMPLE = ROOT / "samples/02_profiles"
SAMPLE_FLAGS = [SAMPLE / "model.onnx", "--profiles", SAMPLE / "profiles.json", "--build-only"]


def run(path, tensors):
    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    session = onnxruntime.InferenceSession(path, options)
    values = session.run(None, {value.name: tensors[value.name] for value in session.get_inputs()})
    return dict(zip([value.name for value in session.get_outputs()], values, strict=True))


def assert_stages_give_the_originals_outputs(name, folder, report):
    elem_type = onnx.load(case_path(name)).graph.input[0].type.tensor_type.elem_type
    for index, profile in enumerate(case_profiles(name)):
        for shape in profile["x"]:
            x = np.random.default_rng(0).standard_normal(shape)
            tensors = {"x": x.astype(onnx.helper.tensor_dtype_to_np_dtype(elem_type))}
            expected = run(case_path(name), tensors)["y"]
            for stage in report["stages"]:
                for tensor, (low, _, high) in stage["profiles"][index].items():
                    assert all(a <= n <= b for a, n, b in zip(low, tensors[tensor].shape, high, strict=True))
                tensors.update(run(folder / stage["model"], tensors))
            # onnxruntime keeps FP16 in FP32 between nodes, but not across an output.
            tolerance = 1e-2 if expected.dtype == np.float16 else 1e-6
            np.testing.assert_allclose(tensors["y"], expected, rtol=tolerance, atol=tolerance)


@pytest.mark.parametrize("name", CURABLE)
def test_each_curable_case_is_fixed(name, tmp_path):
    result, report = auto(name, tmp_path, "--build-only")
    assert result.returncode == 0, result.stderr
    release = "rtx " + ".".join(report["environment"]["tensorrt"].split()[1].split(".")[:2])
    if report["status"] == "healthy" and release not in CASES[name]["fails_on"]:
        pytest.skip(f"it builds in {release}")
    assert (report["status"], report["verified"], report["minimal"]) == ("fixed", "build", True)
    assert len(report["barriers"]) == CASES[name]["barriers_needed"]
    assert report["baseline"]["step"] == CASES[name]["step"]
    assert "Only the build was verified" in result.stdout
    assert_stages_give_the_originals_outputs(name, tmp_path / "out", report)
    assert sorted(path.name for path in tmp_path.iterdir()) == ["auto.log", "out", "profiles.json"]


def test_two_faults_in_a_deep_model_take_few_whole_builds(tmp_path):
    _, report = auto("deep_two_faults", tmp_path, "--build-only")
    assert (report["status"], len(report["barriers"]), report["minimal"]) == ("fixed", 2, True)
    assert report["whole_builds"] <= 5
    assert report["work"] <= 7


def test_an_incurable_case_is_not_fixed_and_its_next_command_works(tmp_path):
    result, report = auto("incurable_attention_fp32", tmp_path, "--build-only")
    assert (result.returncode, report["status"], report["stages"], report["verified"]) == (
        1,
        "not-fixed",
        [],
        None,
    )
    assert report["culprits"] == ["/layers.0/attn/Attention_27"]
    assert not list((tmp_path / "out").glob("*.onnx"))
    assert all((tmp_path / "out" / probe["log"]).exists() for probe in report["probes"] if probe["log"])

    command = result.stdout.splitlines()[-1].partition("fusionsplit ")[2]
    assert (
        subprocess.run(f'"{sys.executable}" -m fusionsplit {command}', shell=True, cwd=tmp_path).returncode
        == 0
    )
    assert [node.op_type for node in onnx.load(tmp_path / "reduced/model.onnx").graph.node] == ["Attention"]


def test_only_the_kinds_asked_for_are_used(tmp_path):
    assert auto("lstm_resize", tmp_path, "--build-only", "--kind=output")[1]["status"] == "not-fixed"
    assert (
        auto("conv1d_bias_sub", tmp_path, "--build-only", "--kind=split")[1]["barriers"][0]["kind"] == "split"
    )
    result, _ = auto("conv1d_bias_sub", tmp_path, "--build-only", "--kind=plugin")
    assert (result.returncode, "No kind of barrier is left" in result.stderr) == (3, True)


def test_expect_stops_when_the_failure_is_another(tmp_path):
    result, report = auto("conv1d_bias_sub", tmp_path, "--build-only", "--expect", "totalSharedPerRunnerHost")
    assert (result.returncode, report, "not reproduced" in result.stderr) == (3, None, True)
    assert auto("conv1d_bias_sub", tmp_path, "--build-only", "--expect", "nbdims_bias")[0].returncode == 0


def test_check_fails_the_model_and_passes_its_repair(tmp_path):
    before = cli("check", *SAMPLE_FLAGS, "--json")
    assert (before.returncode, json.loads(before.stdout)["verdict"]["step"]) == (1, "build")
    cli("auto", *SAMPLE_FLAGS, cwd=tmp_path)
    after = json.loads(cli("check", tmp_path / "model.patched", "--build-only", "--json").stdout)
    assert (after["format"], after["status"], after["verified"]) == (1, "healthy", "build")
    assert after["profiles"] == json.loads((SAMPLE / "profiles.json").read_text())
    # Other shapes give the stages other profiles.
    wider = [{"x": [[1, 1, 4], [3, 30, 4], [8, 64, 4]]}]
    fusionsplit.build(tmp_path / "model.patched", wider, output=tmp_path / "engines", build_only=True)
    second = fusionsplit.read_report(tmp_path / "engines").stages[1]
    assert any((each.opt[1], each.max[1]) == (3, 8) for each in second.profiles[0].values())


def test_a_bare_model_is_never_healthy_without_a_word_on_its_shapes(tmp_path):
    result = cli("auto", case_path("healthy_four_profiles"), "--build-only", cwd=tmp_path)
    assert result.stdout.startswith("healthy at guessed shapes")
    assert "--profile=1 --minShapes=x:" in result.stdout


def test_a_model_with_external_data_is_repaired_and_can_be_moved(tmp_path):
    (tmp_path / "in").mkdir()
    model = onnx.load(case_path("matmul_concat_matmul"))
    onnx.save(model, tmp_path / "in/m.onnx", save_as_external_data=True, location="w.bin", size_threshold=128)
    profiles = case_profiles("matmul_concat_matmul")
    assert (
        fusionsplit.auto(tmp_path / "in/m.onnx", profiles, output=tmp_path / "out", build_only=True).status
        == "fixed"
    )
    (tmp_path / "in/w.bin").unlink()
    assert (
        fusionsplit.check((tmp_path / "out").rename(tmp_path / "moved"), build_only=True).status == "healthy"
    )


def test_the_api_leaves_its_argument_alone(tmp_path):
    model = onnx.load(case_path("conv1d_bias_sub"))
    report = fusionsplit.auto(
        model, case_profiles("conv1d_bias_sub"), output=tmp_path / "out", build_only=True
    )
    assert model == onnx.load(case_path("conv1d_bias_sub"))
    assert fusionsplit.read_report(tmp_path / "out").to_json() == report.to_json()
    assert fusionsplit.strip(tmp_path / "out/model.onnx") == model


@pytest.mark.parametrize(
    "graph",
    [
        "(float[2] x) => (float[2] y) { y = Identity(x) }",
        "(float x, float[3] unused) => (float y) { y = Neg(x) }",
        "(float[2, 3] x) => (int64[2] y) { y = Shape(x) }",
        "(float[n] x) => (float[n] y, float[n] x) { y = Neg(x) }",
    ],
)
def test_the_smallest_models_are_healthy(graph, tmp_path):
    model = onnx.parser.parse_model(f'<ir_version: 8, opset_import: ["": 17]> g {graph}')
    assert fusionsplit.auto(model, output=tmp_path / "out", build_only=True).status == "healthy"


def test_an_unknown_op_costs_no_search(tmp_path):
    text = """<ir_version: 8, opset_import: ["": 17, "my": 1]>
        g (float[2] x) => (float[2] y) { t = Neg(x) y = my.Op(t) }"""
    report = fusionsplit.auto(onnx.parser.parse_model(text), output=tmp_path / "out", build_only=True)
    assert (report.status, report.baseline.step, report.builds) == ("not-fixed", "parse", 1)


def test_names_stay_text_in_the_terminal(tmp_path):
    model = onnx.load(case_path("incurable_attention_fp32"))
    model.graph.node[1].name = "[red]<script>\x1b[2J"
    onnx.save(model, tmp_path / "m.onnx")
    output = cli("auto", "m.onnx", "--optShapes=x:4x8x2x8", "--build-only", cwd=tmp_path)
    assert "Culprits:  [red]<script>\\x1b[2J" in output.stdout
    assert "\x1b" not in output.stdout + output.stderr


@pytest.mark.skipif(sys.platform == "win32", reason="needs a pseudo-terminal")
def test_a_terminal_gets_a_live_line(tmp_path):
    ours, theirs = os.openpty()
    command = [sys.executable, "-m", "fusionsplit", "auto", *map(str, SAMPLE_FLAGS), "-o", tmp_path / "[red]"]
    process = subprocess.Popen(command, stdout=theirs, stderr=theirs, env={**os.environ, "TERM": "xterm"})
    shown = b""
    while b"Next:" not in shown:
        shown += os.read(ours, 4096)
    assert process.wait() == 0
    assert b"candidates left" in shown
    assert b"s to go" in shown
    assert b"[red]/report.html" in shown


def test_a_config_script_reaches_every_build(tmp_path):
    (tmp_path / "config.py").write_text(
        "def configure(builder, network, config):\n    print('layers', network.num_layers, flush=True)\n"
    )
    assert "layers " in cli("check", *SAMPLE_FLAGS, "--config-script", tmp_path / "config.py", "-v").stderr
    (tmp_path / "config.py").write_text("def configure(builder, network, config):\n    1 / 0\n")
    result = cli("check", *SAMPLE_FLAGS, "--config-script", tmp_path / "config.py")
    assert (result.returncode, "ZeroDivisionError" in result.stderr) == (2, True)


def test_a_setting_that_the_release_lacks_is_refused(tmp_path):
    result = cli("auto", *SAMPLE_FLAGS, "--fp16", cwd=tmp_path)
    assert (result.returncode, "does not have --fp16" in result.stderr) == (2, True)
    assert not list(tmp_path.iterdir())


@pytest.mark.skipif("FUSIONSPLIT_TEST_PYTHON" not in os.environ, reason="needs FUSIONSPLIT_TEST_PYTHON")
def test_tensorrt_runs_in_another_interpreter(tmp_path):
    """The variable names a Python 3.8 that holds only TensorRT-RTX and numpy."""
    _, report = auto(
        "conv1d_bias_sub", tmp_path, "--build-only", "--python", os.environ["FUSIONSPLIT_TEST_PYTHON"]
    )
    assert (report["status"], report["environment"]["python"][:4]) == ("fixed", "3.8.")


@pytest.mark.parametrize("name", ["matmul_concat_matmul", "where_rank_segfault", "reshape_deconv_parse"])
def test_reduce_keeps_the_failure_and_the_dynamic_shapes(name, tmp_path):
    folder, original = tmp_path / "small", onnx.load(case_path(name))
    result = fusionsplit.reduce(
        original, case_profiles(name), output=folder, build_only=True, random_weights=True
    )
    small = onnx.load(folder / "model.onnx")
    assert len(small.graph.node) < len(original.graph.node)
    profiles = json.loads((folder / "profiles.json").read_text())
    assert len(profiles) == len(case_profiles(name))
    assert any(low != high for low, _, high in profiles[0].values())
    assert (
        fusionsplit.check(folder / "model.onnx", profiles, build_only=True).verdict.signature
        == result.verdict.signature
    )
    weights = {each.raw_data for each in original.graph.initializer if len(each.raw_data) > 64}
    assert result.random_weights
    assert not weights & {each.raw_data for each in small.graph.initializer}
    assert script(folder / "reproduce.py").returncode != 0


def test_the_reproduction_script_passes_once_the_failure_is_gone(tmp_path):
    fusionsplit.reduce(
        case_path("conv1d_bias_sub"), case_profiles("conv1d_bias_sub"), output=tmp_path, build_only=True
    )
    assert "FAILED at: build" in script(tmp_path / "reproduce.py").stderr
    fusionsplit.insert(
        onnx.load(tmp_path / "model.onnx"), op="Conv", kind="output", output=tmp_path / "model.onnx"
    )
    assert "Passed." in script(tmp_path / "reproduce.py").stdout
