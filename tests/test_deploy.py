"""The recipes in DEPLOY.md, taken out of the page and given to a shell, a compiler or onnxruntime."""

import json
import os
import re
import subprocess
import sys
from dataclasses import replace

import numpy as np
import onnx
import pytest
from helpers import ROOT
from tensorrt_headers import HEADERS, NO_HEADERS

from fusionsplit.barrier import Barrier
from fusionsplit.graph.edit import insert_barriers
from fusionsplit.profiles import ShapeRange
from fusionsplit.report.deploy import deploy_markdown, write_deploy_files
from fusionsplit.report.schema import Report, Stage
from fusionsplit.settings import Settings

RANGES = [ShapeRange((1, 4), (2, 4), (4, 4)), ShapeRange((5, 4), (6, 4), (8, 4))]
FIRST = "(float[n, 4] x, int64[1] k) => (float[n, 4] t) { h = Neg(x) c = Cast<to = 1>(k) t = Add(h, c) }"
SECOND = "(float[n, 4] t, float[n, 4] x) => (float[n, 4] y) { y = Mul(t, x) }"
AWKWARD = '$(touch hacked) "é\\\n```\n<b>'

needs_shell = pytest.mark.skipif(sys.platform != "linux", reason="needs a POSIX shell and GNU install")


def repair(folder, kind, *, x="x", split=True, ranges=RANGES, release="TensorRT 10.16.0", **fields):
    stages = []
    for index, text in enumerate([FIRST, SECOND][: 1 + split]):
        model = onnx.parser.parse_model(f'<ir_version: 8, opset_import: ["" : 17]> stage {text}')
        for node in model.graph.node:
            node.input[:] = [x if name == "x" else name for name in node.input]
        for value in model.graph.input:
            value.name = x if value.name == "x" else value.name
        onnx.save(
            model if index else insert_barriers(model, [Barrier(kind, "h")]), folder / f"stage{index}.onnx"
        )
        static = ShapeRange((1,), (1,), (1,))
        profiles = [{"t": each, x: each} if index else {x: each, "k": static} for each in ranges]
        stages.append(Stage(f"stage{index}.onnx", profiles))
    report = Report("fixed", "m.onnx", "", stages[0].profiles, "run", {"tensorrt": release}, stages=stages)
    report = replace(report, inputs=[x, "k"], outputs=["y" if split else "t"], **fields)
    write_deploy_files(report, folder)
    return report


@pytest.fixture
def folder(tmp_path):
    (tmp_path / "m.patched").mkdir()
    return tmp_path / "m.patched"


def blocks(folder, language):
    page = (folder / "DEPLOY.md").read_text(encoding="utf-8")
    return [text for _, text in re.findall(rf"^(```+){language}\n(.*?)\n\1$", page, re.MULTILINE | re.DOTALL)]


def commands_run(folder):
    """Runs the shell blocks with each program replaced by one that records its arguments."""
    recorder = "import json, sys; print(json.dumps(sys.argv[1:]))"
    script = [
        f'{name}() {{ "$PYTHON" -c \'{recorder}\' {name} "$@"; }}'
        for name in ("fusionsplit", "trtexec", "tritonserver")
    ]
    (folder.parent / "engines").mkdir()
    for index in range(2):
        (folder.parent / f"engines/stage{index}.engine").write_text(str(index))
    before = set(folder.rglob("*"))
    command = ["sh", "-ec", "\n".join(script + blocks(folder, "sh"))]
    result = subprocess.run(
        command, cwd=folder, env={**os.environ, "PYTHON": sys.executable}, capture_output=True, check=True
    )
    assert set(folder.rglob("*")) == before
    return [json.loads(line) for line in result.stdout.splitlines()]


@needs_shell
@pytest.mark.parametrize("x", ["x", AWKWARD])
def test_the_shell_lines_pass_each_stage_its_profiles_settings_and_plugin(folder, x):
    (folder / "timing.cache").touch()
    settings = Settings(fp16=True, config_script="mine.py")
    repair(folder, "plugin", x=x, plugin_library="lib b.so", timing_cache="timing.cache", settings=settings)
    build, first, second, server = commands_run(folder)
    name = x if x == "x" else f"'{x}'"
    assert build == ["fusionsplit", "build", ".", "-o", "../engines"]
    assert first == [
        *("trtexec", "--onnx=stage0.onnx", "--saveEngine=../trtexec/stage0.engine"),
        *("--staticPlugins=./lib b.so", "--fp16", "--timingCacheFile=../trtexec/timing.cache"),
        *("--profile=0", f"--minShapes={name}:1x4", f"--optShapes={name}:2x4", f"--maxShapes={name}:4x4"),
        *("--profile=1", f"--minShapes={name}:5x4", f"--optShapes={name}:6x4", f"--maxShapes={name}:8x4"),
    ]
    assert second[-1] == f"--maxShapes=t:8x4,{name}:8x4"
    assert server[-1] == "--backend-config=tensorrt,plugins=./lib b.so"
    assert (folder.parent / "model_repository/model_stage2/1/model.plan").read_text() == "1"
    assert (folder.parent / "model_repository/model/1").is_dir()


@needs_shell
def test_trtexec_8_gets_only_what_it_can_do(folder):
    report = repair(folder, "plugin", split=False, release="TensorRT 8.6.1")
    assert "cannot build several profiles" in deploy_markdown(report, folder)
    repair(folder, "plugin", split=False, ranges=RANGES[:1], release="TensorRT 8.5.3.1")
    library, _, trtexec, _ = commands_run(folder)
    assert f"--plugins={library[-1]}" in trtexec and "--profile=0" not in trtexec


@pytest.mark.parametrize("x", ["x", AWKWARD, "x:0"])
def test_the_onnxruntime_lines_join_the_stages_and_hide_the_extra_output(folder, monkeypatch, x):
    onnxruntime = pytest.importorskip("onnxruntime")
    repair(folder, "output", x=x)
    session = onnxruntime.InferenceSession
    monkeypatch.setattr(
        onnxruntime,
        "InferenceSession",
        lambda model, providers: session(folder / model, providers=["CPUExecutionProvider"]),
    )
    runtime, provider = blocks(folder, "python")
    compile(runtime, "DEPLOY.md", "exec")
    exec(provider, names := {})
    data = np.arange(12, dtype=np.float32).reshape(3, 4)
    outputs = names["run"]({x: data, "k": np.array([5])})
    assert list(outputs) == ["y"] and np.array_equal(outputs["y"], (5 - data) * data)
    assert names["stages"]["stage1.onnx"].get("trt_profile_max_shapes") == (
        None if ":" in x else f"t:4x4,{x}:4x4"
    )


@pytest.mark.skipif(not HEADERS, reason=NO_HEADERS)
def test_the_cpp_lines_compile(folder):
    repair(folder, "plugin", x=AWKWARD)
    (lines,) = blocks(folder, "cpp")
    assert 'context2->setInputShape("t", context1->getTensorShape("t"));' in lines
    source = f"""#include <NvInferRuntime.h>
        #include <dlfcn.h>
        nvinfer1::ICudaEngine* deserialize(char const*);
        void* device(char const*);
        void run(cudaStream_t stream) {{\n{lines}\n}}"""
    for include in (each.folder for each in HEADERS):
        command = [
            "c++",
            "-fsyntax-only",
            "-Werror",
            "-I",
            ROOT / "plugins/shim",
            "-isystem",
            include,
            "-xc++",
            "-",
        ]
        subprocess.run(command, input=source.encode(), check=True)


@pytest.mark.parametrize(
    ("release", "integers"), [("TensorRT 8.6.0", "TYPE_INT32"), ("TensorRT 11.1", "TYPE_INT64")]
)
def test_triton_lists_the_extra_output_and_the_ensemble_hides_it(folder, release, integers):
    repair(folder, "output", release=release)
    assert (folder / "triton/model_stage1/config.pbtxt").read_text().splitlines()[2:] == [
        "max_batch_size: 0",
        'input { name: "x" data_type: TYPE_FP32 dims: [-1, 4] }',
        f'input {{ name: "k" data_type: {integers} dims: [1] }}',
        'output { name: "t" data_type: TYPE_FP32 dims: [-1, 4] }',
        'output { name: "h" data_type: TYPE_FP32 dims: [-1, 4] }',
        'instance_group { kind: KIND_GPU count: 1 profile: ["0", "1"] }',
    ]
    ensemble = (folder / "triton/model/config.pbtxt").read_text()
    assert re.findall(r'(\w+) { (?:name|key): "(\w)"', ensemble) == [
        *(("input", "x"), ("input", "k"), ("output", "y")),
        *(("input_map", "x"), ("input_map", "k"), ("output_map", "t")),
        *(("input_map", "t"), ("input_map", "x"), ("output_map", "y")),
    ]
    assert 'device("h"));  // a barrier' in blocks(folder, "cpp")[0]


def test_names_from_the_model_stay_inside_code_blocks(folder):
    report = repair(folder, "plugin", x=AWKWARD)
    prose = re.sub(
        r"^(```+)\w+\n.*?\n\1$", "", deploy_markdown(report, folder), flags=re.MULTILINE | re.DOTALL
    )
    assert "## Triton" in prose and "hacked" not in prose and "<b>" not in prose


def test_the_page_says_what_was_not_proved(folder):
    report = repair(folder, "plugin", ranges=[], verified="build", plugin="python")
    page = deploy_markdown(report, folder)
    for words in ("only built", "No shapes were given", "has not been tried", "register_plugin()"):
        assert words in page


def test_without_stages_there_is_nothing_to_deploy(folder):
    write_deploy_files(Report("not-fixed", "m.onnx", "", []), folder)
    assert not os.listdir(folder)
