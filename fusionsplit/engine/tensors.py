"""Moving tensors between numpy and the GPU."""

from __future__ import annotations

import math
from typing import Any, NamedTuple

import numpy as np

from fusionsplit.engine.cuda import Buffer, checked, driver
from fusionsplit.errors import BadInput

#: numpy has no bfloat16, and TensorRT has no uint16, so this type means bfloat16 bits.
BFLOAT16 = np.dtype("uint16")

# `trt.nptype` raises on 8.5 with current numpy. Types that numpy lacks travel as their bits.
_NUMPY_TYPES = {
    "FLOAT": "float32",
    "HALF": "float16",
    "BF16": "uint16",
    "FP8": "uint8",
    "INT8": "int8",
    "INT32": "int32",
    "INT64": "int64",
    "UINT8": "uint8",
    "BOOL": "bool",
}


class DeviceTensor(NamedTuple):
    address: int
    shape: tuple[int, ...]
    dtype: np.dtype

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize


def upload(name: str, array: np.ndarray, dtype: np.dtype, buffer: Buffer, stream: int) -> DeviceTensor:
    host = convert(name, array, dtype)
    address = buffer.reserve(host.nbytes)
    if host.nbytes:
        checked(driver().cuMemcpyHtoDAsync(address, host.ctypes.data, host.nbytes, stream))
    return DeviceTensor(address, host.shape, dtype)


def download(tensor: DeviceTensor, stream: int) -> np.ndarray:
    host = np.empty(tensor.shape, tensor.dtype)
    if host.nbytes:
        checked(driver().cuMemcpyDtoHAsync(host.ctypes.data, tensor.address, host.nbytes, stream))
    checked(driver().cuStreamSynchronize(stream))
    return (host.astype(np.uint32) << np.uint32(16)).view(np.float32) if host.dtype == BFLOAT16 else host


def convert(name: str, array: np.ndarray, dtype: np.dtype) -> np.ndarray:
    """The array in the engine's type and in C order. Only a float's precision may be lost."""
    if dtype == BFLOAT16 and array.dtype != BFLOAT16:
        bits = array.astype(np.float32, order="C").view(np.uint32)
        rounded = (bits + 0x7FFF + (bits >> 16 & 1)) >> 16
        return np.where(np.isnan(array), 0x7FC0, rounded).astype(BFLOAT16, order="C")
    converted = array.astype(dtype, order="C", copy=False)
    if dtype.kind != "f" and array.dtype != dtype and not np.array_equal(converted, array):
        raise BadInput(f"Input {name!r} has {array.dtype} values that do not fit the engine's {dtype}.")
    return converted


def borrow(name: str, interface: dict[str, Any]) -> DeviceTensor:
    """View a `__cuda_array_interface__` in place, once its producer has finished with it."""
    shape, dtype = tuple(interface["shape"]), np.dtype(interface["typestr"])
    strides = interface.get("strides") or ()
    for axis, stride in enumerate(strides):
        if shape[axis] > 1 and stride != math.prod(shape[axis + 1 :]) * dtype.itemsize:
            raise BadInput(f"Input {name!r} is not contiguous on the GPU.")
    if interface.get("stream"):
        checked(driver().cuStreamSynchronize(interface["stream"]))
    elif interface["version"] < 3:
        # These versions, PyTorch's among them, do not say which stream is writing the array.
        checked(driver().cuCtxSynchronize())
    return DeviceTensor(interface["data"][0], shape, dtype)


def numpy_type(dtype: Any) -> np.dtype:
    if dtype.name not in _NUMPY_TYPES:
        raise BadInput(f"Engine inputs and outputs of type {dtype.name} are not supported.")
    return np.dtype(_NUMPY_TYPES[dtype.name])
