"""The commands in the README, the docs and the samples that need no GPU, run as they are written."""

import os
import re
import shlex
import shutil
import subprocess
import sys
from pathlib import Path

import onnx
import pytest
from helpers import ROOT, cli, script

from fusionsplit import inspect

PROGRAMS = {"python": [sys.executable], "fusionsplit": [sys.executable, "-m", "fusionsplit"]}


def run_page(page, folder):
    blocks = re.findall(r"```sh\n(.*?)```", page.read_text(encoding="utf-8"), re.DOTALL)
    printed = ""
    for line in "".join(blocks).splitlines():
        program, *arguments = shlex.split(line, comments=True)
        command = PROGRAMS[program] + arguments
        path = os.pathsep.join([str(Path(sys.executable).parent), os.environ["PATH"]])
        result = subprocess.run(
            command, cwd=folder, env={**os.environ, "PATH": path}, capture_output=True, encoding="utf-8"
        )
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


@pytest.mark.rtx
@pytest.mark.parametrize(
    ("name", "words"),
    [
        ("01_repair", ["Inserted:  output", "healthy", "to 2, with random weights"]),
        ("02_profiles", ["Inserted:  split", "with 2 profiles", "Wrote:     engines"]),
        ("06_check", ["Inserted:  output", "the check command passed 3 times"]),
    ],
)
def test_repair_samples(name, words, tmp_path):
    shutil.copytree(
        ROOT / "samples", tmp_path, dirs_exist_ok=True, ignore=shutil.ignore_patterns("*.patched")
    )
    printed = run_page(tmp_path / name / "README.md", tmp_path / name)
    assert [each for each in words if each not in printed] == []


@pytest.mark.rtx
def test_the_readmes_first_command_and_the_api_page(tmp_path):
    shutil.copytree(ROOT / "samples", tmp_path / "samples")
    arguments = re.search(r"\.venv/bin/fusionsplit (.*)", (ROOT / "README.md").read_text(encoding="utf-8"))[1]
    assert cli(*arguments.split(), cwd=tmp_path).stdout.startswith("fixed")
    code = re.search(r"```python\n(.*?)```", (ROOT / "docs/api.md").read_text(encoding="utf-8"), re.DOTALL)[1]
    (tmp_path / "page.py").write_text(code)
    assert script("page.py", cwd=tmp_path).stdout == "fixed ['output']\nhealthy\n"


def test_the_troubleshooting_command(tmp_path):
    (tmp_path / "trtexec.log").write_text(
        "[E] Assertion (hostMem - hostMemBase) <= totalSharedPerRunnerHost failed."
    )
    assert "profile" in run_page(ROOT / "docs/troubleshooting.md", tmp_path)


def test_every_link_leads_somewhere():
    for page in [ROOT / "README.md", *ROOT.glob("docs/*.md"), *ROOT.glob("samples/*/README.md")]:
        for target, anchor in re.findall(
            r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text(encoding="utf-8")
        ):
            linked = page.parent / target if target else page
            assert linked.exists(), (page, target)
            if anchor:
                headings = re.findall(r"^#+ (.*)", linked.read_text(encoding="utf-8"), re.MULTILINE)
                assert anchor in [
                    re.sub(r"[^\w -]", "", each).replace(" ", "-").lower() for each in headings
                ], page
