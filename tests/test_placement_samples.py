"""The commands in the placement samples and in docs/placement.md, run as they are written."""

import re
import shlex
import shutil
import subprocess
import sys

import onnx
from helpers import ROOT

from fusionsplit import inspect

PROGRAMS = {"python": [sys.executable], "fusionsplit": [sys.executable, "-m", "fusionsplit"]}


def run_page(page, folder):
    blocks = re.findall(r"```sh\n(.*?)```", page.read_text(encoding="utf-8"), re.DOTALL)
    printed = ""
    for line in "".join(blocks).splitlines():
        program, *arguments = shlex.split(line, comments=True)
        command = PROGRAMS[program] + arguments
        result = subprocess.run(command, cwd=folder, capture_output=True, encoding="utf-8")
        assert result.returncode == 0, (line, result.stderr)
        printed += result.stdout
    return printed


def run_sample(name, folder):
    shutil.copytree(ROOT / "samples" / name, folder, dirs_exist_ok=True)
    return run_page(folder / "README.md", folder)


def test_manual_placement(tmp_path):
    printed = run_sample("03_manual_placement", tmp_path)
    assert "dims: it feeds a shape" in printed
    assert {each.tensor for each in inspect(tmp_path / "plugins.onnx").barriers} == {"weights", "merged", "x"}
    outputs = onnx.load(tmp_path / "outputs.onnx").graph.output
    assert [value.name for value in outputs] == ["y", "scores", "weights"]
    assert (tmp_path / "plain.onnx").read_bytes() == (tmp_path / "block.onnx").read_bytes()
    assert (tmp_path / "stages/stage-2.onnx").exists()

    assert "unverified" in run_page(ROOT / "docs/placement.md", tmp_path)


def test_python_api(tmp_path):
    printed = run_sample("04_python_api", tmp_path)
    assert "val_0 is float32['batch', 16], at most 4096 bytes" in printed
    assert "strip gives back the original: True" in printed
    assert "ops: MatMul Relu FusionBarrier MatMul Softmax" in printed
    assert "the split is now after node_2 and is unverified" in printed
