"""Every difference between TensorRT releases (8.5 to 11, and TensorRT-RTX), found by feature."""

from __future__ import annotations

import ctypes
import functools
import importlib
import importlib.util
import os
from typing import Any, Container

from fusionsplit.errors import BadInput, FusionsplitError, Unavailable

#: Names the module to import, for an interpreter that has more than one TensorRT.
MODULE_VARIABLE = "FUSIONSPLIT_TENSORRT"


class TensorRTError(FusionsplitError):
    """TensorRT refused a step. Its log has the reason."""


@functools.lru_cache(maxsize=None)
def tensorrt() -> Any:
    chosen = os.environ.get(MODULE_VARIABLE)
    names = [chosen] if chosen else ["tensorrt", "tensorrt_rtx", "tensorrt_lean"]
    name = next((name for name in names if importlib.util.find_spec(name)), None)
    if name is None:
        raise Unavailable(
            f"TensorRT is not installed (no module {' or '.join(names)}). Install fusionsplit's `tensorrt` "
            "or `rtx` extra, or pass --python with the interpreter that has your TensorRT."
        )
    try:
        trt = importlib.import_module(name)
    except (ImportError, OSError) as error:
        raise Unavailable(f"{name} is installed but does not load: {error}") from None
    if not hasattr(trt, "TensorIOMode"):
        raise Unavailable(f"TensorRT {trt.__version__} is older than 8.5; reach it through `auto --check`.")
    return trt


def is_rtx() -> bool:
    return hasattr(tensorrt(), "ComputeCapability")


def release() -> str:
    return f"{'TensorRT-RTX' if is_rtx() else 'TensorRT'} {tensorrt().__version__}"


@functools.lru_cache(maxsize=None)
def logger() -> Any:
    """The one logger of the process: TensorRT keeps using the first that it is given."""
    trt = tensorrt()
    log = trt.Logger(trt.Logger.WARNING)
    if hasattr(trt, "init_libnvinfer_plugins"):
        trt.init_libnvinfer_plugins(log, "")
    return log


@functools.lru_cache(maxsize=None)
def load_plugin(library: str) -> None:
    """Register the plugins of a shared library, or our Python plugin for "python"."""
    trt = tensorrt()
    if library == "python":
        from fusionsplit.engine.python_plugin import register

        register(trt)
        return
    try:
        ctypes.CDLL(library)
    except OSError as error:
        raise Unavailable(f"The plugin library {library} does not load: {error}") from None


def plugin_types() -> list[str]:
    """The ONNX types that a plugin layer can carry. Before TensorRT 10, INT64 is computed as INT32."""
    return ["FLOAT", "FLOAT16", "INT32", "INT64"] + ["BFLOAT16"] * hasattr(tensorrt().DataType, "BF16")


def onnx_name(name: str, known: Container[str]) -> str:
    """The parser renames an input that is also an output from x to __x."""
    return name[2:] if name not in known and name.startswith("__") else name


def member(enum: str, name: str, flag: str) -> Any:
    """A member of one of TensorRT's enums, or the refusal of the flag that asks for it."""
    found = getattr(getattr(tensorrt(), enum), name, None)
    if found is None:
        raise BadInput(f"{release()} does not have {flag}.")
    return found


def precision_flag(name: str) -> Any:
    if is_rtx() or not hasattr(tensorrt().BuilderFlag, "FP16"):
        raise BadInput(f"{release()} does not have --{name}: the model's own types decide the precision.")
    return member("BuilderFlag", name.upper(), f"--{name}")


def create_network(builder: Any, strongly_typed: bool) -> Any:
    flags = tensorrt().NetworkDefinitionCreationFlag
    chosen = [flags.EXPLICIT_BATCH] if hasattr(flags, "EXPLICIT_BATCH") and not is_rtx() else []
    if strongly_typed:
        chosen.append(member("NetworkDefinitionCreationFlag", "STRONGLY_TYPED", "--stronglyTyped"))
    return builder.create_network(sum(1 << int(flag) for flag in chosen))


def create_context(engine: Any, user_memory: bool) -> Any:
    if not user_memory:
        return engine.create_execution_context()
    if hasattr(tensorrt(), "ExecutionContextAllocationStrategy"):
        return engine.create_execution_context(tensorrt().ExecutionContextAllocationStrategy.USER_MANAGED)
    return engine.create_execution_context_without_device_memory()


def device_memory_size(engine: Any) -> int:
    if hasattr(engine, "device_memory_size_v2"):
        return engine.device_memory_size_v2
    return engine.device_memory_size


def set_device_memory(context: Any, address: int, size: int) -> None:
    if hasattr(context, "set_device_memory"):
        context.set_device_memory(address, size)
    else:
        context.device_memory = address
