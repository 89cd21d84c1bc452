"""The little of the CUDA driver API that running an engine takes."""

from __future__ import annotations

import functools
from contextlib import contextmanager
from typing import Any, Iterator

from fusionsplit.errors import FusionsplitError, Unavailable


class CudaError(FusionsplitError):
    def __init__(self, status: Any) -> None:
        super().__init__(f"CUDA error {int(status)}: {getattr(status, 'name', status)}")
        self.code = int(status)


@functools.lru_cache(maxsize=None)
def driver() -> Any:
    try:
        from cuda.bindings import driver
    except ImportError:
        try:
            from cuda import cuda as driver  # the only layout that cuda-python has for Python 3.8
        except ImportError:
            raise Unavailable(
                "cuda-python is not installed: install fusionsplit's `cu13` or `cu12` extra, "
                "or `pip install cuda-python`."
            ) from None
    return driver


def checked(result: tuple[Any, ...]) -> Any:
    """Unwrap cuda-python's (status, values...)."""
    status, *values = result
    if int(status):
        raise CudaError(status)
    return values[0] if len(values) == 1 else tuple(values) or None


def device_count() -> int:
    cuda = driver()
    try:
        checked(cuda.cuInit(0))
        return checked(cuda.cuDeviceGetCount())
    except (RuntimeError, OSError, CudaError) as error:
        raise Unavailable(f"No usable GPU was found ({str(error).splitlines()[0]}).") from None


class Device:
    """A GPU's primary context, which TensorRT uses too."""

    def __init__(self, index: int = 0) -> None:
        if not 0 <= index < device_count():
            raise Unavailable(f"There is no GPU {index}.")
        self._handle = checked(driver().cuDeviceGet(index))
        self._context = checked(driver().cuDevicePrimaryCtxRetain(self._handle))

    def make_current(self) -> None:
        checked(driver().cuCtxSetCurrent(self._context))

    @contextmanager
    def current(self) -> Iterator[None]:
        checked(driver().cuCtxPushCurrent(self._context))
        try:
            yield
        finally:
            driver().cuCtxPopCurrent()

    def describe(self) -> dict[str, Any]:
        cuda = driver()
        version = checked(cuda.cuDriverGetVersion())
        return {
            "gpu": checked(cuda.cuDeviceGetName(256, self._handle)).split(b"\0")[0].decode().strip(),
            "gpu_memory": checked(cuda.cuMemGetInfo())[0],
            "driver": f"CUDA {version // 1000}.{version % 1000 // 10}",
        }


class Buffer:
    """Device memory that grows when asked for more and is otherwise reused."""

    def __init__(self) -> None:
        self.address = 0
        self.size = 0

    def reserve(self, size: int) -> int:
        # TensorRT refuses a null address, even for an empty tensor.
        if size > self.size or not self.address:
            self.free()
            self.address = int(checked(driver().cuMemAlloc(max(size, 1))))
            self.size = size
        return self.address

    def fill(self, byte: int, stream: int) -> None:
        if self.size:
            checked(driver().cuMemsetD8Async(self.address, byte, self.size, stream))

    def free(self) -> None:
        if self.address:
            # Unchecked: after a fatal CUDA error every call fails, and the memory is gone anyway.
            driver().cuMemFree(self.address)
        self.address = self.size = 0
