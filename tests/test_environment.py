"""A command that needs what is missing exits 3, says what to install or pass, and leaves nothing."""

import subprocess
import sys
import venv

import pytest
from conftest import has_gpu
from helpers import auto, case_path, cli, stand_in

import fusionsplit


def refused(tmp_path, *flags, code=3, **options):
    result, _ = auto("conv1d_bias_sub", tmp_path, *flags, **options)
    assert result.returncode == code, result.stderr
    assert "Traceback" not in result.stderr
    assert not [path for path in tmp_path.iterdir() if path.name.startswith(("out", ".fusionsplit"))]
    return result.stderr


def test_without_tensorrt(tmp_path):
    variables = {"FUSIONSPLIT_TENSORRT": "not_installed"}
    assert "`rtx` extra" in refused(tmp_path, "--build-only", variables=variables)


@pytest.mark.rtx
@pytest.mark.skipif(has_gpu(), reason="needs a machine with no GPU")
def test_without_a_gpu(tmp_path):
    assert "pass --build-only" in refused(tmp_path)


def test_without_onnxruntime(tmp_path, monkeypatch):
    for name, value in stand_in().items():
        monkeypatch.setenv(name, value)
    monkeypatch.setitem(sys.modules, "onnxruntime", None)
    with pytest.raises(fusionsplit.Unavailable, match="pip install onnxruntime"):
        fusionsplit.check(case_path("int_transpose"))


def test_with_an_interpreter_that_is_missing_or_bare(tmp_path):
    assert "Cannot run" in refused(tmp_path, "--python", tmp_path / "nothing")
    venv.create(tmp_path / "bare")
    python = tmp_path / "bare" / ("Scripts/python.exe" if sys.platform == "win32" else "bin/python")
    assert "No module named 'numpy'" in refused(tmp_path, "--python", python)


@pytest.mark.parametrize(
    "flag",
    [
        "--jobs=0",
        "--timeout=-1",
        "--tolerance=nan",
        "--max-builds=0",
        "--devices=a",
        "--expect=(",
        "--check=",
    ],
)
def test_bad_options_are_refused(flag, tmp_path):
    assert flag.partition("=")[0] in refused(tmp_path, flag, code=2)


def test_a_folder_with_other_files_is_left_alone(tmp_path):
    for name in ("out", "other.resume"):
        (tmp_path / name).mkdir()
        (tmp_path / name / "mine.txt").write_text("mine")
    for output in ("out", "other"):
        result = cli("auto", case_path("int_transpose"), "--build-only", "-o", tmp_path / output)
        assert (result.returncode, "holds other files" in result.stderr) == (2, True)
    assert len(list(tmp_path.rglob("mine.txt"))) == 2


def test_the_public_api_is_pinned():
    assert sorted(fusionsplit.__all__) == [
        *("BadInput", "Check", "FusionsplitError", "Progress", "Reduction", "Report", "Runtime", "Settings"),
        *("Unavailable", "apply", "auto", "build", "check", "explain", "insert", "inspect", "read_report"),
        *("reduce", "register_plugin", "split", "strip"),
    ]
    assert all(callable(getattr(fusionsplit, name)) for name in fusionsplit.__all__)


@pytest.mark.parametrize(
    ("module", "foreign"),
    [
        ("search.repair", {"onnx", "numpy"}),
        ("engine.worker", {"onnx", "click", "numpy"}),
        ("engine.run_worker", {"onnx", "click"}),
        ("engine.runtime", {"onnx", "click"}),
    ],
)
def test_layers_import_only_what_they_may(module, foreign):
    code = f"import sys, fusionsplit.{module}; print(*sys.modules)"
    assert not foreign & set(subprocess.check_output([sys.executable, "-c", code], text=True).split())
