"""plugins/barrier.cu: compiled with NVRTC, loaded once per CUDA context, and launched."""

from __future__ import annotations

import ctypes
import functools
import re
import threading
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from fusionsplit.engine.cuda import checked, driver
from fusionsplit.errors import Unavailable

_ARGUMENT_TYPES = (ctypes.c_void_p, ctypes.c_void_p, ctypes.c_ulonglong)
_loading = threading.Lock()
_loaded: dict[int, Kernel] = {}


def find_plugin_sources() -> Path:
    """The folder of barrier.cu: inside an installed package, beside it in a checkout."""
    package = Path(__file__).resolve().parent.parent
    for folder in (package / "plugins", package.parent / "plugins"):
        if (folder / "barrier.cu").is_file():
            return folder
    raise Unavailable(f"The plugin's sources are missing from {package}; reinstall fusionsplit.")


@functools.lru_cache(maxsize=None)
def geometry() -> dict[str, int]:
    """The constants of geometry.h, by name."""
    text = (find_plugin_sources() / "geometry.h").read_text(encoding="utf-8")
    return {name: int(value) for name, value in re.findall(r"constexpr unsigned (\w+) = (\d+);", text)}


@functools.lru_cache(maxsize=None)
def nvrtc() -> Any:
    try:
        try:
            from cuda.bindings import nvrtc
        except ImportError:
            from cuda import nvrtc  # the only layout that cuda-python has for Python 3.8
        nvrtc.nvrtcVersion()
    except (ImportError, RuntimeError, OSError):
        raise Unavailable(
            "The barrier's kernel is compiled with NVRTC, which was not found: install fusionsplit's `cu13` "
            "or `cu12` extra, whichever matches your driver."
        ) from None
    return nvrtc


def architectures() -> list[int]:
    """Those that this NVRTC compiles for, in rising order: 90 is sm_90."""
    return sorted(checked(nvrtc().nvrtcGetSupportedArchs()))


@functools.lru_cache(maxsize=None)
def compile_kernel(target: str) -> bytes:
    """A cubin for a target such as "sm_90", or PTX that ends in a null byte for one such as "compute_75"."""
    compiler = nvrtc()
    source, header = ((find_plugin_sources() / name).read_bytes() for name in ("barrier.cu", "geometry.h"))
    program = checked(compiler.nvrtcCreateProgram(source, b"barrier.cu", 1, [header], [b"geometry.h"]))

    def fetch(what: str) -> bytes:
        buffer = bytes(checked(getattr(compiler, f"nvrtcGet{what}Size")(program)))
        checked(getattr(compiler, f"nvrtcGet{what}")(program, buffer))
        return buffer

    options = [f"--gpu-architecture={target}".encode()]
    if checked(compiler.nvrtcVersion()) >= (12, 9):
        options.append(b"--no-cache")  # its cache starts the driver, which takes longer than compiling
    try:
        (status,) = compiler.nvrtcCompileProgram(program, len(options), options)
        if int(status):
            log = fetch("ProgramLog").decode(errors="replace").strip("\0\n")
            raise Unavailable(f"NVRTC cannot compile the barrier's kernel for {target}: {log}")
        return fetch("CUBIN" if target.startswith("sm_") else "PTX")
    finally:
        compiler.nvrtcDestroyProgram(program)


def target_for(capability: int) -> str:
    """A cubin where possible, since a driver refuses PTX from a newer NVRTC."""
    usable = [each for each in architectures() if each <= capability]
    if not usable:
        raise Unavailable(f"This NVRTC no longer compiles for sm_{capability}: install the `cu12` extra.")
    return f"sm_{usable[-1]}" if usable[-1] // 10 == capability // 10 else f"compute_{usable[-1]}"


@dataclass(frozen=True)
class Kernel:
    """The kernel, as loaded into one context."""

    context: Any
    function: Any
    threads: int
    block_bytes: int
    max_blocks: int

    def launch(self, destination: int, source: int, size: int, stream: int) -> None:
        """Only launches, so a stream that is being captured can take it."""
        if size == 0 or destination == source:
            return
        cuda = driver()
        blocks = min(-(-size // self.block_bytes), self.max_blocks)
        arguments = ((destination, source, size), _ARGUMENT_TYPES)
        # A thread that has made no CUDA call yet has no context.
        checked(cuda.cuCtxPushCurrent(self.context))
        result = cuda.cuLaunchKernel(self.function, blocks, 1, 1, self.threads, 1, 1, 0, stream, arguments, 0)
        cuda.cuCtxPopCurrent()
        checked(result)


def load_kernel() -> Kernel | None:
    """The current context's kernel, loaded on that context's first call; None on a thread without one."""
    cuda = driver()
    context = checked(cuda.cuCtxGetCurrent())
    if not int(context):
        return None
    # After a reset a context has its old address and none of its old code, but a new id.
    key = checked(cuda.cuCtxGetId(context))
    with _loading:
        if key not in _loaded:
            module = checked(cuda.cuModuleLoadData(compile_kernel(target_for(_capability()))))
            function = checked(cuda.cuModuleGetFunction(module, b"fusion_barrier"))
            sizes = geometry()
            block_bytes = sizes["kThreads"] * sizes["kUnroll"] * sizes["kWordBytes"]
            _loaded[key] = Kernel(context, function, sizes["kThreads"], block_bytes, sizes["kMaxBlocks"])
        return _loaded[key]


def _capability() -> int:
    cuda = driver()
    device = checked(cuda.cuCtxGetDevice())
    attributes = cuda.CUdevice_attribute
    major = checked(
        cuda.cuDeviceGetAttribute(attributes.CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR, device)
    )
    minor = checked(
        cuda.cuDeviceGetAttribute(attributes.CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR, device)
    )
    return major * 10 + minor
