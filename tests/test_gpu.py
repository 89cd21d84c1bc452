"""Real run-time failures of TensorRT-RTX 1.4 and TensorRT 8.6.0. Each test skips on other releases."""

import functools
import json
import os
import subprocess
import sys

import numpy as np
import pytest
from helpers import CASES, ROOT, auto, case_path, case_profiles, cli, on_path

import fusionsplit

pytestmark = pytest.mark.gpu

#: These builds of TensorRT need neither cuBLAS nor cuDNN.
AS_RECORDED = ["--tacticSources=-CUBLAS,-CUBLAS_LT,-CUDNN", "--memPoolSize=workspace:2G"]


@functools.cache
def release():
    code = "from fusionsplit.engine import compat; print(compat.release())"
    return subprocess.run([sys.executable, "-c", code], capture_output=True, text=True).stdout


def needs(name):
    if not release().startswith(name):
        pytest.skip(f"needs {name}")


def repair(name, folder, *flags):
    fp16 = ["--fp16"] if CASES[name].get("fp16_flag") else []
    result, report = auto(name, folder, *fp16, *flags, *([] if "RTX" in release() else AS_RECORDED))
    assert report, result.stderr
    assert result.returncode == (report["status"] == "not-fixed")
    return report


def assert_runtime_matches_onnxruntime(name, folder, tolerance=1e-3):
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    session = onnxruntime.InferenceSession(case_path(name), options)
    half = session.get_inputs()[0].type == "tensor(float16)"
    low, opt, high = case_profiles(name)[0]["x"]
    # sqrt_reshape takes only square numbers of tokens.
    odd = (
        (1, 169, 64)
        if name == "sqrt_reshape"
        else [min(b, (a + b) // 2 | 1) for a, b in zip(low, high, strict=True)]
    )
    with fusionsplit.Runtime(folder) as model:
        for shape in (low, opt, high, odd):
            x = np.random.default_rng(7).standard_normal(shape).astype(np.float16 if half else np.float32)
            outputs, (expected,) = model({"x": x}), session.run(None, {"x": x})
            assert list(outputs) == ["y"]
            assert outputs["y"].dtype == expected.dtype
            error = np.linalg.norm(outputs["y"].astype(float) - expected) / np.linalg.norm(
                expected.astype(float)
            )
            assert error <= (1e-2 if half else tolerance)


@pytest.mark.parametrize("name", ["nan_off_opt", "second_profile_wrong", "depth_to_space_wrong"])
def test_rtx_run_failures_are_fixed(name, tmp_path):
    needs("TensorRT-RTX 1.4")
    report = repair(name, tmp_path)
    assert (report["status"], report["verified"], len(report["barriers"])) == ("fixed", "run", 1)
    assert_runtime_matches_onnxruntime(name, tmp_path / "out")


def test_a_mark_that_only_mends_the_build_is_no_fix(tmp_path):
    needs("TensorRT-RTX 1.4")
    report = repair("const_bool_and", tmp_path)
    if report["status"] == "fixed":
        assert_runtime_matches_onnxruntime("const_bool_and", tmp_path / "out")


@pytest.mark.parametrize("name", ["flaky_off_opt", "illegal_address_off_opt"])
def test_flaky_faults_are_not_fixed_by_luck(name, tmp_path):
    needs("TensorRT-RTX 1.4")
    report = repair(name, tmp_path)
    assert report["status"] in ("fixed", "not-fixed")
    if report["status"] == "fixed":
        again = json.loads(cli("check", tmp_path / "out", "--json").stdout)
        assert (again["status"], again["passing_runs"]) == ("healthy", 20)


@pytest.mark.parametrize(("abort", "nodes"), [(False, 0), (True, 0), (False, 82), (True, 82)])
def test_an_injected_context_failure_is_fixed(abort, nodes, tmp_path):
    needs("TensorRT-RTX 1.4")
    tensor = "/block0/Concat_42_output_0"
    variables = {
        "PYTHONPATH": on_path(ROOT / "tests/injected"),
        "FUSIONSPLIT_TENSORRT": "no_context",
        "INJECTED_FAULT": json.dumps({"tensor": tensor, "nodes": nodes, "abort": abort}),
    }
    result, report = auto("healthy_four_profiles", tmp_path, variables=variables)
    assert result.returncode == 0, result.stderr
    assert report["baseline"]["step"] == "context"
    assert "totalSharedPerRunnerHost" in report["baseline"]["message"]
    assert [(each["kind"], each["tensor"]) for each in report["barriers"]] == [("output", tensor)]


@pytest.mark.parametrize("name", ["head_dot", "int_transpose"])
def test_wrong_numbers_in_8_6_are_fixed_by_one_plugin(name, tmp_path):
    needs("TensorRT 8.6.0")
    if "TENSORRT_INCLUDE" not in os.environ:
        pytest.skip("needs TENSORRT_INCLUDE")
    report = repair(name, tmp_path)
    assert (report["status"], report["plugin"]) == ("fixed", "native")
    assert [barrier["kind"] for barrier in report["barriers"]] == ["plugin"]
    assert_runtime_matches_onnxruntime(name, tmp_path / "out")


def test_a_build_failure_in_8_6_is_fixed(tmp_path):
    needs("TensorRT 8.6.0")
    assert repair("sqrt_reshape", tmp_path)["status"] == "fixed"
    assert_runtime_matches_onnxruntime("sqrt_reshape", tmp_path / "out", tolerance=1e-2)


def test_a_healthy_model_gets_no_barrier(tmp_path):
    needs("TensorRT 8.6.0")
    report = repair("healthy_four_profiles", tmp_path)
    assert (report["status"], report["barriers"]) == ("healthy", [])


def test_a_parser_fault_is_not_fixed_and_is_named(tmp_path):
    needs("TensorRT 8.6.0")
    report = repair("incurable_trilu", tmp_path)
    assert (report["status"], report["culprits"]) == ("not-fixed", ["/model/Trilu_7"])
