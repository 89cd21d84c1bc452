"""Warm TensorRT workers, shared between threads."""

import os
import threading
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from concurrent.futures import Future
from contextlib import contextmanager
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any, Literal

from fusionsplit.errors import Unavailable
from fusionsplit.probe.process import CallFailed, Worker
from fusionsplit.search.parallel import in_background
from fusionsplit.settings import Settings

#: Builders and runners are kept apart: a run can lose its process, and a builder takes long to start.
Role = Literal["builder", "runner", "command"]
START_TIMEOUT = 600


class Cancelled(Exception):
    """The work was called off; this is never a verdict."""


@dataclass(eq=False)
class _Member:
    worker: Worker
    role: Role
    device: int
    environment: Future[dict[str, Any]]
    used: bool = False


class Pool:
    def __init__(
        self,
        scratch: Path,
        settings: Settings,
        *,
        build_only: bool,
        python: str | None = None,
        devices: Sequence[int] = (),
        verbose: bool = False,
    ) -> None:
        #: How many leases may be out at once.
        self.jobs = 1
        #: Set by the first lease.
        self.leased = threading.Event()
        self._scratch, self._python, self._devices = scratch, python, devices
        self._start_arguments = (asdict(settings), build_only, verbose)
        self._changed = threading.Condition()
        self._idle: dict[Role, list[_Member]] = defaultdict(list)
        self._members: list[_Member] = []
        self._queue: list[object] = []
        self._busy = 0
        self._reason: Exception | None = None
        self._first: list[_Member] = []

    def start(self) -> None:
        """Start a builder on each device, without waiting for it."""
        with self._changed:
            self._first = [self._spawn("builder") for _ in self._devices or [0]]
            self._idle["builder"] += self._first

    def environment(self) -> dict[str, Any]:
        first, *others = (member.environment.result() for member in self._first)
        if any(other["gpu"] != first["gpu"] for other in others):
            raise Unavailable("--devices names GPUs of different models, and a verdict holds for only one.")
        return first

    def prepare_fresh(self) -> None:
        """Start a builder now, so that the next fresh one is ready when asked for."""
        with self._changed:
            if self._reason is None and all(member.used for member in self._idle["builder"]):
                self._idle["builder"].append(self._spawn("builder"))

    @contextmanager
    def lease(self, role: Role, fresh: bool = False, alone: bool = False) -> Iterator[Worker]:
        """A started worker, first come first served. `fresh` has done no work; `alone` has the machine."""
        member, slots = self._acquire(role, fresh, alone)
        try:
            member.environment.result()
            yield member.worker
        finally:
            with self._changed:
                self._busy -= slots
                keep = member.worker.alive and len(self._idle[role]) <= self.jobs
                if keep:
                    self._idle[role].append(member)
                else:
                    self._members.remove(member)
                self._changed.notify_all()
            if not keep:
                member.worker.close()
            self.check()

    def check(self) -> None:
        if self._reason is not None:
            raise self._reason

    def cancel(self, reason: Exception) -> None:
        """Stop all work: every lease, under way or to come, raises `reason`."""
        with self._changed:
            self._reason = self._reason or reason
            for member in self._members:
                member.worker.kill()
            self._changed.notify_all()

    def close(self) -> None:
        self.cancel(Cancelled())
        for member in list(self._members):
            member.worker.close()

    def _acquire(self, role: Role, fresh: bool, alone: bool) -> tuple[_Member, int]:
        ticket = object()
        with self._changed:
            slots = self.jobs if alone else 1
            self._queue.append(ticket)
            try:
                self._changed.wait_for(
                    lambda: self._reason or (self._queue[0] is ticket and self._busy + slots <= self.jobs)
                )
            finally:
                self._queue.remove(ticket)
                self._changed.notify_all()
            self.check()
            if alone:
                self._dismiss_idle()
            member = self._take_idle(role, fresh) or self._spawn(role)
            member.used = True
            self._busy += slots
            self.leased.set()
            return member, slots

    def _take_idle(self, role: Role, fresh: bool) -> _Member | None:
        suitable = [member for member in self._idle[role] if not (fresh and member.used)]
        member = max(suitable, key=lambda member: member.used, default=None)
        if member is not None:
            self._idle[role].remove(member)
        return member

    def _dismiss_idle(self) -> None:
        for idle in self._idle.values():
            while idle:
                self._members.remove(member := idle.pop())
                member.worker.close()

    def _spawn(self, role: Role) -> _Member:
        load = Counter(member.device for member in self._members if member.role == role)
        device = min(self._devices or [0], key=load.__getitem__)
        variables = {"CUDA_VISIBLE_DEVICES": _visible_name(device)} if self._devices else {}
        if role == "command":
            worker = Worker("fusionsplit.probe.command", self._scratch, variables=variables)
        else:
            worker = Worker("fusionsplit.engine.worker", self._scratch, self._python, variables)
        member = _Member(worker, role, device, in_background(self._start, worker, role))
        self._members.append(member)
        return member

    def _start(self, worker: Worker, role: Role) -> dict[str, Any]:
        if role == "command":
            return {}
        try:
            environment = worker.call("start", *self._start_arguments, timeout=START_TIMEOUT)
            if role == "builder":
                worker.call("prepare", timeout=START_TIMEOUT)
        except CallFailed as failure:
            self.check()
            raise Unavailable(f"TensorRT does not start ({failure}):\n{worker.take_log()[-2000:]}") from None
        return environment


def _visible_name(device: int) -> str:
    """Device numbers count within the GPUs that the user has made visible."""
    visible = os.environ.get("CUDA_VISIBLE_DEVICES")
    if visible is None:
        return str(device)
    if device >= len(visible.split(",")):
        raise Unavailable(f"There is no GPU {device} in CUDA_VISIBLE_DEVICES={visible}.")
    return visible.split(",")[device]
