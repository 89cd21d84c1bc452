"""The kernel, the native library and the Python plugin."""

import ctypes.util
import importlib.util
import os
import re
import shutil
import subprocess
import sys
from types import SimpleNamespace

import pytest
from helpers import ROOT, cli
from tensorrt_headers import HEADERS, NO_HEADERS

from fusionsplit import native
from fusionsplit.engine import kernel, python_plugin
from fusionsplit.errors import BadInput, Unavailable

PROGRAMS = ROOT / "tests/plugin"

needs_lean = pytest.mark.skipif(
    not importlib.util.find_spec("tensorrt_lean"), reason="needs tensorrt-lean-cu13"
)
needs_compiler = pytest.mark.skipif(
    sys.platform != "linux" or not shutil.which("c++"), reason="needs Linux and c++"
)
each_build = pytest.mark.parametrize(
    ("headers", "interface"),
    [
        pytest.param(each, interface, id=f"{each.major}.{each.minor}-{interface}")
        for each in HEADERS
        for interface in (["v2"] if each.major < 10 else ["v2", "v3"])
    ]
    or [pytest.param(None, None, marks=pytest.mark.skip(NO_HEADERS))],
)


def run(*command, **options):
    result = subprocess.run(list(map(str, command)), capture_output=True, encoding="utf-8", **options)
    assert result.returncode == 0, result.stdout + result.stderr
    return result


def run_program(name, *arguments, under=()):
    paths = os.pathsep.join(filter(None, [str(ROOT), os.environ.get("PYTHONPATH")]))
    return run(*under, sys.executable, PROGRAMS / name, *arguments, env={**os.environ, "PYTHONPATH": paths})


def headers_of(major):
    return next((each.folder for each in HEADERS if each.major == major), None) or pytest.skip(
        f"{NO_HEADERS}, {major}.x"
    )


def version_header(folder, major, minor):
    folder.mkdir(parents=True, exist_ok=True)
    text = f"#define MAJOR {major}\n#define NV_TENSORRT_MAJOR MAJOR\n#define NV_TENSORRT_MINOR {minor}\n"
    (folder / "NvInferVersion.h").write_text(text, encoding="utf-8")
    return folder


@needs_compiler
def test_the_kernel_indexes_rightly_for_every_alignment_and_grid(tmp_path):
    flags = ["-std=c++17", "-O1", "-fsanitize=address,undefined", "-fno-sanitize-recover=all"]
    run("c++", *flags, "-I", ROOT / "plugins", PROGRAMS / "kernel_on_host.cpp", "-o", tmp_path / "kernel")
    run(tmp_path / "kernel", env={"ASAN_OPTIONS": "detect_leaks=0"})


def test_the_kernel_moves_whole_vectors_with_the_geometry_that_python_reads():
    ptx = kernel.compile_kernel("compute_80").decode()
    assert re.search(rf"\.maxntid {kernel.geometry()['kThreads']}\b", ptx)
    assert re.search(r"ld\.global[\w.:]*\.v4\.[bu]32", ptx) and re.search(
        r"st\.global[\w.:]*\.v4\.[bu]32", ptx
    )
    assert ".local" not in ptx
    assert kernel.geometry().keys() == {"kThreads", "kUnroll", "kWordBytes", "kMaxBlocks"}


def test_a_gpu_gets_a_cubin_of_its_family_or_else_ptx(monkeypatch):
    monkeypatch.setattr(kernel, "architectures", lambda: [75, 80, 86, 90])
    assert [kernel.target_for(each) for each in (86, 89, 120)] == ["sm_86", "sm_86", "compute_90"]
    with pytest.raises(Unavailable, match="cu12"):
        kernel.target_for(70)


@pytest.mark.parametrize(("name", "advice"), [("tensorrt", "plugin build"), ("tensorrt_rtx", "`split`")])
def test_a_release_without_python_plugins_is_told_what_to_use(name, advice):
    with pytest.raises(Unavailable, match=advice):
        python_plugin.register(SimpleNamespace(__name__=name, __version__="8.6.0"))


@needs_lean
def test_the_python_plugin_registers_and_answers_tensorrt():
    run_program("host_checks.py", "python_methods")
    run_program("host_checks.py", "formats", "python")


def test_headers_are_found_in_order_and_must_match_the_release(tmp_path, monkeypatch):
    ten = version_header(tmp_path / "TensorRT-10/include", 10, 3)
    eight = version_header(tmp_path / "eight", 8, 6)
    monkeypatch.delenv("TENSORRT_INCLUDE", raising=False)
    monkeypatch.setattr(native, "_system_folders", lambda: [tmp_path, ten, eight])
    assert native.find_headers(release="8.6.1") == native.Headers(eight.resolve(), 8, 6)
    monkeypatch.setenv("TENSORRT_INCLUDE", str(ten.parent))
    assert native.find_headers().major == 10
    assert native.find_headers(eight).major == 8
    with pytest.raises(Unavailable, match=r"10\.3, but 8\.6\.1 is in use.*TENSORRT_INCLUDE"):
        native.find_headers(release="8.6.1")
    with pytest.raises(Unavailable, match=r"8\.5 or newer"):
        native.find_headers(version_header(tmp_path / "old", 8, 4))
    with pytest.raises(BadInput, match="does not hold"):
        native.find_headers(tmp_path)


@needs_compiler
@pytest.mark.parametrize(
    ("arguments", "environment", "code", "words"),
    [
        ("", {}, 2, "either -o"),
        ("-o out.so --emit-source project", {}, 2, "either -o"),
        ("-o eight", {}, 2, "is a folder"),
        ("-o out.so --include eight --interface v3", {}, 2, "only the v2"),
        ("-o out.so", {"TENSORRT_INCLUDE": "nowhere"}, 3, "none were found in nowhere"),
        ("-o out.so --include eight", {"CXX": "no-such-compiler"}, 3, "CXX names"),
        ("-o out.so --include eight", {}, 3, "could not build"),
        ("--emit-source eight", {}, 2, "holds other files"),
    ],
)
def test_a_build_that_cannot_be_done_says_why_and_writes_nothing(
    tmp_path, arguments, environment, code, words
):
    version_header(tmp_path / "eight", 8, 6)
    (tmp_path / "eight/NvInferRuntime.h").write_text("#error incomplete\n", encoding="utf-8")
    result = cli("plugin", "build", *arguments.split(), cwd=tmp_path, env={**os.environ, **environment})
    assert (result.returncode, words in result.stderr) == (code, True), result.stderr
    assert os.listdir(tmp_path) == ["eight"]


@needs_compiler
@each_build
def test_the_library_builds_without_warnings_and_links_nothing_of_nvidia(
    tmp_path, monkeypatch, headers, interface
):
    monkeypatch.setenv("CXX", "c++ -Wall -Wextra -Wpedantic -Werror")
    library = native.build_library(tmp_path / "barrier.so", include=headers.folder, interface=interface)
    assert not re.search("cuda|nvinfer|nvrtc", run("ldd", library).stdout)
    run_program("host_checks.py", "formats", interface, headers.folder)


@needs_compiler
@needs_lean
@pytest.mark.parametrize(("interface", "creator"), [("v3", "IPluginCreatorV3One"), ("v2", "IPluginCreator")])
def test_the_library_registers_both_ways_and_survives_exit(tmp_path, interface, creator):
    library = native.build_library(tmp_path / "barrier.so", include=headers_of(11), interface=interface)
    for way in ("static_registration", "dynamic_registration"):
        assert run_program("host_checks.py", way, library, creator).stderr == ""


@needs_compiler
@needs_lean
def test_a_library_for_another_release_says_so_and_stays_out(tmp_path):
    library = native.build_library(tmp_path / "barrier.so", include=headers_of(10))
    if ctypes.util.find_library("nvinfer"):
        pytest.skip("the library might find the system's TensorRT")
    assert "built for libnvinfer.so.10" in run_program("host_checks.py", "other_release", library).stderr


@needs_compiler
@pytest.mark.skipif(not shutil.which("cmake"), reason="needs cmake")
def test_the_emitted_project_builds_with_cmake_alone(tmp_path):
    assert (
        cli("plugin", "build", "--emit-source", tmp_path / "a project", "--interface", "v2").returncode == 0
    )
    include = headers_of(11)
    run("cmake", "-S", tmp_path / "a project", "-B", tmp_path / "build", f"-DTENSORRT_INCLUDE={include}")
    assert "warning" not in run("cmake", "--build", tmp_path / "build").stderr
    library = tmp_path / "build" / native.LIBRARY_NAME
    assert library.is_file()
    if importlib.util.find_spec("tensorrt_lean"):
        run_program("host_checks.py", "dynamic_registration", library, "IPluginCreator")


def check_copies(*arguments):
    run_program("copy_checks.py", *arguments)
    if not shutil.which("compute-sanitizer"):
        pytest.skip("the copies are exact, but compute-sanitizer is not installed")
    # cuda-python's look-ups of optional driver functions would count as API errors.
    sanitizer = ["compute-sanitizer", "--error-exitcode=9", "--report-api-errors=no"]
    assert (
        "ERROR SUMMARY: 0 errors"
        in run_program("copy_checks.py", *arguments, "--small", under=sanitizer).stdout
    )


@pytest.mark.gpu
@needs_lean
def test_the_python_plugin_copies_bit_for_bit():
    check_copies("python")


@pytest.mark.gpu
@needs_compiler
@each_build
def test_the_native_plugin_copies_bit_for_bit(headers, interface):
    check_copies(interface, "--include", headers.folder)
