"""Calls between the main process and a worker, over the worker's standard input and output."""

from __future__ import annotations

import contextlib
import errno
import os
import pickle
import queue
import signal
import sys
import threading
import traceback
from typing import IO, Any

from fusionsplit.errors import BadInput, FusionsplitError, Unavailable


class _Pickler(pickle.Pickler):
    def reducer_override(self, value: Any) -> Any:
        np = sys.modules.get("numpy")  # without it there are no arrays, and a worker starts sooner
        # numpy 1 cannot read numpy 2's own pickles, and the two ends may have either.
        if np and isinstance(value, np.ndarray) and value.dtype.kind in "biuf":
            return np.ndarray, (value.shape, value.dtype.str, value.tobytes())
        return NotImplemented


def send(stream: IO[bytes], message: Any) -> None:
    _Pickler(stream, protocol=5).dump(message)
    stream.flush()


def receive(stream: IO[bytes]) -> Any:
    return pickle.load(stream)


def serve(handler: object) -> None:
    """Answer each (method, arguments) with (outcome, value), until the main process goes away."""
    replies = os.fdopen(os.dup(1), "wb")
    os.dup2(2, 1)  # whatever the libraries print belongs in the log
    requests: queue.SimpleQueue = queue.SimpleQueue()
    threading.Thread(target=_listen, args=(os.fdopen(os.dup(0), "rb"), requests), daemon=True).start()
    # On Windows, a pending read of standard input blocks every library that looks at it.
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
    while True:
        send(replies, _answer(handler, *requests.get()))


def _listen(stream: IO[bytes], requests: queue.SimpleQueue) -> None:
    """On a thread of its own, so that the end of the pipe ends a worker even in the middle of a build."""
    try:
        while True:
            requests.put(receive(stream))
    finally:
        with contextlib.suppress(AttributeError, OSError):  # Windows has no process groups to signal
            os.killpg(os.getpid(), signal.SIGKILL)
        os._exit(0)


def _answer(handler: object, method: str, arguments: tuple[Any, ...]) -> tuple[str, Any]:
    try:
        return "done", getattr(handler, method)(*arguments)
    except (BadInput, Unavailable) as error:
        return "refused", error
    except (FusionsplitError, RuntimeError) as error:
        return "failed", str(error)
    except MemoryError:
        return "failed", "out of memory"
    except Exception as error:
        if getattr(error, "errno", None) == errno.ENOSPC:
            return "refused", Unavailable("The disk is full.")
        # Our own faults must never pass for a verdict on the model.
        return "refused", Unavailable(f"The worker could not {method}:\n{traceback.format_exc()}")
