"""onnxruntime, in a worker process since it crashes on some valid models: the values of named tensors."""

import importlib.util
import threading
from collections import OrderedDict
from collections.abc import Callable, Hashable
from pathlib import Path
from typing import Any

import numpy as np

from fusionsplit.engine import wire
from fusionsplit.errors import Unavailable
from fusionsplit.probe.pool import Cancelled
from fusionsplit.probe.process import CallFailed, Worker

Arrays = dict[str, np.ndarray]
TIMEOUT = 600
#: Each holds a copy of the weights.
KEPT_SESSIONS = 3


class CannotLoad(Exception):
    """onnxruntime does not take this model."""


class Rejected(Exception):
    """The model does not take these inputs."""


class GaveUp(Exception):
    """onnxruntime crashed, hung or ran out of memory, which says nothing about the inputs."""


def onnxruntime_installed() -> bool:
    return importlib.util.find_spec("onnxruntime") is not None


def require_onnxruntime(purpose: str) -> None:
    if not onnxruntime_installed():
        raise Unavailable(f"onnxruntime is not installed: `pip install onnxruntime` {purpose}.")


class Tracer:
    def __init__(self, scratch: Path) -> None:
        self.version: str | None = None
        self._scratch = scratch
        self._lock = threading.Lock()
        self._worker: Worker | None = None
        self._loaded: OrderedDict[Hashable, int] = OrderedDict()
        self._unloadable: dict[Hashable, str] = {}
        self._reason: Exception | None = None

    def run(self, key: Hashable, model: Callable[[], bytes], folder: Path | None, feeds: Arrays) -> Arrays:
        """Every output of the model known as `key`, whose external data is in `folder`."""
        with self._lock:
            worker = self._load(key, model, folder)
            try:
                return worker.call("run", self._loaded[key], feeds, timeout=TIMEOUT)
            except CallFailed as failure:
                self._check()
                lost = not worker.alive or "alloc" in str(failure) or "out of memory" in str(failure)
                raise (GaveUp if lost else Rejected)(str(failure)) from None

    def close(self, reason: Exception | None = None) -> None:
        """Every run, under way or to come, raises `reason`."""
        self._reason = self._reason or reason or Cancelled()
        if self._worker is not None:
            self._worker.close()

    def _check(self) -> None:
        if self._reason is not None:
            raise self._reason

    def _load(self, key: Hashable, model: Callable[[], bytes], folder: Path | None) -> Worker:
        self._check()
        if key in self._unloadable:
            raise CannotLoad(self._unloadable[key])
        if self._worker is None or not self._worker.alive:
            self._worker, self._loaded = Worker("fusionsplit.trace", self._scratch), OrderedDict()
        if key not in self._loaded:
            free = set(range(KEPT_SESSIONS)).difference(self._loaded.values())
            slot = min(free) if free else self._loaded.popitem(last=False)[1]
            try:
                self.version = self._worker.call("load", slot, model(), str(folder or ""), timeout=TIMEOUT)
            except CallFailed as failure:
                self._check()
                self._unloadable[key] = str(failure)
                raise CannotLoad(str(failure)) from None
            self._loaded[key] = slot
        self._loaded.move_to_end(key)
        return self._worker


class _Sessions:
    """The worker's side."""

    def __init__(self) -> None:
        self._sessions: dict[int, Any] = {}

    def load(self, slot: int, model: bytes, folder: str) -> str:
        import onnxruntime

        self._sessions.pop(slot, None)
        options = onnxruntime.SessionOptions()
        options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
        options.enable_cpu_mem_arena = False
        options.add_session_config_entry("session.intra_op.allow_spinning", "0")
        if folder:
            options.add_session_config_entry("session.model_external_initializers_file_folder_path", folder)
        try:
            self._sessions[slot] = onnxruntime.InferenceSession(model, options, ["CPUExecutionProvider"])
        except Exception as error:  # its exceptions share no base class
            raise RuntimeError(str(error)) from None
        return onnxruntime.__version__

    def run(self, slot: int, feeds: Arrays) -> Arrays:
        session = self._sessions[slot]
        try:
            values = session.run(None, feeds)
        except Exception as error:
            raise RuntimeError(str(error)) from None
        named = zip(session.get_outputs(), values, strict=True)
        return {output.name: value for output, value in named if isinstance(value, np.ndarray)}


def main() -> None:
    wire.serve(_Sessions())
