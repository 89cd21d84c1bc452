"""One worker process. Its crash or hang is an answer, not the end of the search."""

import contextlib
import os
import pickle
import signal
import subprocess
import sys
import tempfile
import threading
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import fusionsplit
from fusionsplit.engine import wire
from fusionsplit.errors import Unavailable

# Imports this one package by its path: the rest of our site-packages must stay out of another interpreter.
_BOOTSTRAP = """
import importlib, importlib.util, sys
if not sys.path[0]: del sys.path[0]
spec = importlib.util.spec_from_file_location("fusionsplit", sys.argv[1])
sys.modules["fusionsplit"] = importlib.util.module_from_spec(spec)
spec.loader.exec_module(sys.modules["fusionsplit"])
importlib.import_module(sys.argv[2]).main()
"""

#: Out of reach of Ctrl-C, which would otherwise look like a crash of TensorRT.
DETACHED: dict[str, Any] = {
    "start_new_session": True,
    "creationflags": getattr(subprocess, "CREATE_NEW_PROCESS_GROUP", 0),
}
_SIGKILL, _SIGTERM = 9, 15
KILLED_FROM_OUTSIDE = "killed from outside, most likely for being out of memory"


class CallFailed(Exception):
    """The call reported a failure, or its process crashed or hung."""


class Worker:
    def __init__(
        self,
        module: str,
        scratch: Path,
        python: str | None = None,
        variables: Mapping[str, str] | None = None,
    ) -> None:
        handle, log = tempfile.mkstemp(".log", dir=scratch)
        self._log, self._log_read = Path(log), 0
        self._timed_out = False
        # Idle BLAS threads take long to start and nothing here uses them.
        environment = {"OPENBLAS_NUM_THREADS": "1", **os.environ, **(variables or {})}
        try:
            self._process = subprocess.Popen(
                [python or sys.executable, "-c", _BOOTSTRAP, fusionsplit.__file__, module],
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=handle,
                env=environment,
                **DETACHED,
            )
        except OSError as error:
            raise Unavailable(f"Cannot run {python or sys.executable}: {error.strerror}.") from None
        finally:
            os.close(handle)

    @property
    def alive(self) -> bool:
        return self._process.poll() is None

    def call(self, method: str, *arguments: Any, timeout: float | None = None) -> Any:
        process: Any = self._process
        timer = threading.Timer(timeout or threading.TIMEOUT_MAX, self._time_out)
        timer.daemon = True
        timer.start()
        try:
            wire.send(process.stdin, (method, arguments))
            outcome, value = wire.receive(process.stdout)
        except (OSError, EOFError, ValueError, pickle.UnpicklingError):
            raise CallFailed(self._cause_of_death(timeout)) from None
        finally:
            timer.cancel()
        if outcome == "refused":
            raise value
        if outcome == "failed":
            raise CallFailed(value)
        return value

    def take_log(self) -> str:
        """What the process printed since this was last asked."""
        with self._log.open("rb") as log:
            log.seek(self._log_read)
            text = log.read()
        self._log_read += len(text)
        return text.decode(errors="replace")

    def kill(self) -> None:
        """End the process and whatever it started."""
        if self.alive:
            if sys.platform == "win32":
                subprocess.run(["taskkill", "/F", "/T", "/PID", str(self._process.pid)], capture_output=True)
            else:
                with contextlib.suppress(ProcessLookupError):
                    os.killpg(self._process.pid, signal.SIGKILL)

    def close(self) -> None:
        self.kill()
        self._process.wait()
        for pipe in filter(None, (self._process.stdin, self._process.stdout)):
            with contextlib.suppress(OSError):
                pipe.close()

    def _time_out(self) -> None:
        self._timed_out = True
        self.kill()

    def _cause_of_death(self, timeout: float | None) -> str:
        try:
            code = self._process.wait(30)
        except subprocess.TimeoutExpired:
            self.kill()
            raise Unavailable(
                "A worker gave an unreadable answer: does its interpreter print at start?"
            ) from None
        if self._timed_out:
            return f"hung: no answer in {timeout:.0f} s"
        if -code in (_SIGKILL, _SIGTERM):
            return KILLED_FROM_OUTSIDE
        return (
            f"crashed: signal {-code} ({signal.strsignal(-code)})"
            if code < 0
            else f"crashed: exit code {code:#x}"
        )
