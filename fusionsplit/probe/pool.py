"""Warm worker processes, shared between threads."""

import bisect
import os
import threading
import time
from collections import Counter
from collections.abc import Iterator, Sequence
from concurrent.futures import Future, wait
from contextlib import contextmanager
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any, Literal

from fusionsplit.errors import Unavailable
from fusionsplit.probe.process import CallFailed, Worker
from fusionsplit.search.parallel import in_background
from fusionsplit.settings import Settings

#: Builders and runners are kept apart: a run can lose its process, and a builder takes long to start.
Role = Literal["builder", "runner", "command"]
#: Who else may be on the machine: anyone, workers that are idle, or nobody.
Company = Literal["any", "idle", "none"]
START_TIMEOUT = 600


class Cancelled(Exception):
    """The work was called off; this is never a verdict."""


class Abandoned(Exception):
    """Whoever had asked for this build by then no longer needed it. It may be asked for again."""

    def __init__(self) -> None:
        self.when = time.perf_counter()


@dataclass(eq=False)
class _Request:
    role: Role
    fresh: bool
    slots: int


@dataclass(eq=False)
class _Member:
    worker: Worker
    role: Role
    device: int
    #: Known well before a builder is `ready`.
    environment: Future[dict[str, Any]] = field(default_factory=Future)
    ready: Future[None] = field(default_factory=Future)
    used: bool = False
    lease: _Request | None = None
    abandoned: Abandoned | None = None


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
        #: How many leases of one role may be out at once.
        self.jobs = 1
        #: How many workers the memory holds. Beyond that, none is started before it is needed.
        self.room = 0
        #: Done, and replaced, once another lease is asked for.
        self.next_request: Future[None] = Future()
        self._scratch, self._python, self._devices = scratch, python, devices
        self._module = "fusionsplit.engine.worker" if build_only else "fusionsplit.engine.run_worker"
        self._start_arguments = (asdict(settings), build_only, verbose)
        self._changed = threading.Condition()
        self._members: list[_Member] = []
        #: Requests wait first for a slot, in turn, and then for whichever worker is ready first.
        self._queued: list[_Request] = []
        self._admitted: list[_Request] = []
        self._keep_spare = False
        self._reason: Exception | None = None

    def start(self) -> None:
        """Start a builder on each device, without waiting for it."""
        with self._changed:
            for _ in self._devices or [0]:
                self._spawn("builder")

    def environment(self) -> dict[str, Any]:
        """Between `start` and the first lease."""
        first, *others = (member.environment.result() for member in self._members)
        if any(other["gpu"] != first["gpu"] for other in others):
            raise Unavailable("--devices names GPUs of different models, and a verdict holds for only one.")
        return first

    def start_builders(self) -> None:
        """Start all that a search will use, and a fresh one."""
        self._wait_for_the_oldest()
        with self._changed:
            while self._has_room("builder", self.jobs + 1):
                self._spawn("builder")

    @contextmanager
    def starting_runners(self, count: int) -> Iterator[None]:
        """Meanwhile, start up to so many. One at a time, since the driver makes them queue anyway."""
        over = threading.Event()

        def start() -> None:
            self._wait_for_the_oldest()
            while not over.is_set():
                with self._changed:
                    if not self._has_room("runner", min(count, self.room - self.jobs - 1)):
                        return
                    member = self._spawn("runner")
                member.ready.result()

        if self.jobs > 1:
            in_background(start)
        try:
            yield
        finally:
            over.set()

    def prepare_fresh(self) -> None:
        """Keep a builder in reserve, so that the next fresh one is ready when asked for."""
        with self._changed:
            self._keep_spare = True
            self._supply("builder")

    @contextmanager
    def lease(self, role: Role, fresh: bool = False, company: Company = "any") -> Iterator[Worker]:
        """A started worker. `fresh` has done no work yet."""
        request = _Request(role, fresh, 1 if company == "any" else self.jobs)
        member = self._acquire(request, alone=company == "none")
        try:
            with self._changed:
                self._supply(role)  # this may have been the spare
            member.ready.result()
            yield member.worker
        finally:
            with self._changed:
                member.lease = None
                kept = sum(each.role == role and each.used for each in self._members)
                dismissed = (
                    member.abandoned
                    or not member.worker.alive
                    or member.ready.exception()
                    or kept > self.jobs
                )
                if dismissed:
                    self._members.remove(member)
                self._changed.notify_all()
            if dismissed:
                member.worker.close()
            self.check()
            if member.abandoned:
                raise member.abandoned

    def fresh_builds(self) -> int:
        """How many are under way, or waiting."""
        with self._changed:
            return sum(each.fresh and each.role == "builder" for each in [*self._queued, *self._holding()])

    def abandon_builds(self) -> None:
        """Stop the builds that are under way, other than fresh ones."""
        with self._changed:
            for member in self._members:
                if member.role == "builder" and member.lease and not member.lease.fresh:
                    member.abandoned = Abandoned()
                    member.worker.kill()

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

    def _acquire(self, request: _Request, alone: bool) -> _Member:
        with self._changed:
            # Baselines and confirmations go first: everything else can be done while they run.
            bisect.insort(self._queued, request, key=lambda each: not each.fresh)
            self.next_request.set_result(None)
            self.next_request = Future()
            while not self._has_turn(request):
                self._wait()
            self._queued.remove(request)
            self._admitted.append(request)
            self._keep_spare &= not (request.fresh and request.role == "builder")
            self._changed.notify_all()
            try:
                if alone:
                    self._free_memory()
                while True:
                    # First, since a worker can be ready before we would wait for it.
                    self._supply(request.role)
                    if found := self._free_member(request):
                        break
                    self._wait()
                self.check()
            finally:
                self._admitted.remove(request)
                self._changed.notify_all()
            found.used, found.lease = True, request
            return found

    def _holding(self) -> list[_Request]:
        """The requests that have a slot."""
        return [*self._admitted, *(member.lease for member in self._members if member.lease)]

    def _has_turn(self, request: _Request) -> bool:
        """Roles queue apart, or the short run that ends one probe would wait for the builds of others."""

        def competes(other: _Request) -> bool:
            return other.role == request.role or self.jobs in (other.slots, request.slots)

        taken = sum(each.slots for each in self._holding() if competes(each))
        return next(filter(competes, self._queued)) is request and taken + request.slots <= self.jobs

    def _free_memory(self) -> None:
        """Memory has proved short, so idle workers go, and no more are started ahead."""
        self.room = 0
        for member in [each for each in self._members if not each.lease]:
            self._members.remove(member)
            member.worker.close()

    def _wait_for_the_oldest(self) -> None:
        """The baseline needs that worker, whose start any other would slow."""
        wait([member.ready for member in self._members[:1]])

    def _wait(self) -> None:
        self.check()
        self._changed.wait()

    def _free_member(self, request: _Request) -> _Member | None:
        """A used worker where one will do. Unused ones go first to those who need them."""
        first_in_need = next(
            (each for each in self._admitted if each.role == request.role and each.fresh), request
        )
        free = [
            member
            for member in self._members
            if member.role == request.role and member.ready.done() and not member.lease
            if (not request.fresh if member.used else first_in_need is request)
        ]
        return max(free, key=lambda member: member.used, default=None)

    def _supply(self, role: Role) -> None:
        """Start a worker for each request that no free or starting one can serve."""
        fresh = Counter(request.fresh for request in self._admitted if request.role == role)
        used = Counter(member.used for member in self._members if member.role == role and not member.lease)
        wanted = fresh[True] + max(0, fresh[False] - used[True]) + (self._keep_spare and role == "builder")
        for _ in range(0 if self._reason else wanted - used[False]):
            self._spawn(role)

    def _has_room(self, role: Role, count: int) -> bool:
        started = sum(member.role == role for member in self._members)
        return not self._reason and started < count and len(self._members) < self.room

    def _spawn(self, role: Role) -> _Member:
        load = Counter(member.device for member in self._members if member.role == role)
        device = min(self._devices or [0], key=load.__getitem__)
        variables = {"CUDA_VISIBLE_DEVICES": _visible_name(device)} if self._devices else {}
        if role == "command":
            worker = Worker("fusionsplit.probe.command", self._scratch, variables=variables)
        else:
            worker = Worker(self._module, self._scratch, self._python, variables)
        member = _Member(worker, role, device)
        self._members.append(member)
        member.environment = in_background(self._start_step, member, "start", *self._start_arguments)
        member.ready = in_background(self._prepare, member)
        member.ready.add_done_callback(self._announce)
        return member

    def _prepare(self, member: _Member) -> None:
        member.environment.result()
        if member.role == "builder":
            self._start_step(member, "prepare")

    def _start_step(self, member: _Member, method: str, *arguments: Any) -> Any:
        if member.role == "command":
            return {}
        try:
            return member.worker.call(method, *arguments, timeout=START_TIMEOUT)
        except CallFailed as failure:
            self.check()
            # Of a traceback, only the last line says anything to the user.
            lines = [
                line
                for line in member.worker.take_log().splitlines()
                if not line.startswith((" ", "Traceback"))
            ]
            where = self._python or "this interpreter"
            raise Unavailable(
                "\n".join([f"TensorRT does not start in {where} ({failure}).", *lines[-5:]])
            ) from None

    def _announce(self, _: object) -> None:
        with self._changed:
            self._changed.notify_all()


def _visible_name(device: int) -> str:
    """Device numbers count within the GPUs that the user has made visible."""
    visible = os.environ.get("CUDA_VISIBLE_DEVICES")
    if visible is None:
        return str(device)
    if device >= len(visible.split(",")):
        raise Unavailable(f"There is no GPU {device} in CUDA_VISIBLE_DEVICES={visible}.")
    return visible.split(",")[device]
