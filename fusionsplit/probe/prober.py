"""The steps of a probe, each a call to a worker, and the verdict that follows from them."""

import math
import re
import threading
import time
from collections.abc import Callable, Sequence
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

from fusionsplit.diagnose import signature
from fusionsplit.errors import Unavailable
from fusionsplit.probe.limits import HangLimits
from fusionsplit.probe.pool import Company, Pool, Role
from fusionsplit.probe.process import CallFailed, Worker
from fusionsplit.probe.requests import BuildJob, RunJob
from fusionsplit.probe.samples import Sample
from fusionsplit.verdict import Run, Step, Verdict

#: One fault shows as a CUDA error, a crash or wrong numbers from one run to the next.
RUN_SIGNATURE = "a wrong or failed run"
LONGEST_MESSAGE = 4000

_OUT_OF_MEMORY = re.compile(
    r"out.?of.?memory|CUDA error 2\b|bad_alloc|cudaErrorMemoryAllocation", re.IGNORECASE
)
_SHORT_OF_MEMORY = re.compile(_OUT_OF_MEMORY.pattern + "|Device memory is insufficient", re.IGNORECASE)
_CUDA_LOST = re.compile(r"illegal|misaligned|launch fail|\b7[01]\d\b", re.IGNORECASE)
_DISK_FULL = "No space left on device"
_LOG_LINE = re.compile(r"\[[^\]]*\] \[TRT\] \[(?P<severity>\w)\] ")
#: Logged by builds that succeed, too.
_HARMLESS = re.compile(r"timing cache|timingCache|CUDA driver version is insufficient|^\s*$", re.IGNORECASE)


class _Steps:
    """One worker's way through a probe."""

    def __init__(self, worker: Worker, limits: HangLimits, nodes: int) -> None:
        self.worker, self._limits, self._nodes = worker, limits, nodes
        self.step: Step = "parse"
        self.log = self.last_log = ""
        worker.take_log()

    def call(self, step: Step, method: str, *arguments: Any) -> Any:
        self.step, started = step, time.monotonic()
        try:
            result = self.worker.call(method, *arguments, timeout=self._limits.limit(step, self._nodes))
        finally:
            self.last_log = self.worker.take_log()
            self.log += self.last_log
        self._limits.observe(step, self._nodes, time.monotonic() - started)
        return result

    def failure(self, cause: CallFailed) -> Verdict:
        message = "\n".join(dict.fromkeys([*_errors(self.last_log), str(cause)]))
        if len(message) > LONGEST_MESSAGE:
            message = f"{message[: LONGEST_MESSAGE - 300]}\n...\n{message[-295:]}"
        if _OUT_OF_MEMORY.search(message) or _DISK_FULL in message:
            return Verdict("skip", self.step, message, "out of memory or disk space")
        return _failure(self.step, message)


Attempt = Callable[[_Steps], Verdict]


class Prober:
    def __init__(self, pool: Pool, limits: HangLimits) -> None:
        self._pool, self._limits = pool, limits
        self._caches: set[bytes] = set()
        self._lock = threading.Lock()

    def build(
        self, job: BuildJob, engine: Path | None, fresh: bool = False, caches: Sequence[bytes] = ()
    ) -> tuple[Verdict, str, bytes | None]:
        """The verdict, the log and the timing cache.

        A fresh build has a new process and only `caches`; the others share what all builds have timed.
        """
        cache = None

        def attempt(steps: _Steps) -> Verdict:
            nonlocal cache
            if job.plugin:
                steps.call("parse", "load_plugin", job.plugin)
            steps.call(
                "parse",
                "parse",
                job.model,
                str(job.path),
                asdict(job.settings),
                job.barrier_nodes,
            )
            with self._lock:
                known = list(caches if fresh else self._caches)
            profiles = [{name: tuple(each) for name, each in profile.items()} for profile in job.profiles]
            cache = steps.call("build", "build", profiles, engine and str(engine), known, job.calibration)
            with self._lock:
                self._caches = self._caches.difference(known) | {cache}
            return Verdict("pass")

        return *self._in_worker("builder", job.nodes, fresh, attempt), cache

    def merge_caches(self, caches: list[bytes]) -> bytes:
        if len(caches) == 1:
            return caches[0]
        with self._pool.lease("builder") as worker:
            return worker.call("merge_caches", caches)

    def run(self, job: RunJob, fresh: bool) -> tuple[Verdict, str]:
        return self._in_worker("runner", job.nodes, fresh, lambda steps: _run(job, steps))

    def latency(self, job: RunJob, sample: Sample, shape_inputs: list[str]) -> float | None:
        """Milliseconds for one call, with the machine to itself; None when it does not run."""
        self._pool.abandon_builds()
        with self._pool.lease("runner", fresh=True, company="idle") as worker:
            steps = _Steps(worker, self._limits, job.nodes)
            try:
                _load(job, steps)
                steps.call("context", "context", False)
                return steps.call("run", "latency", job.inputs(sample), shape_inputs)
            except CallFailed:
                return None
            finally:
                worker.close()

    def _in_worker(self, role: Role, nodes: int, fresh: bool, attempt: Attempt) -> tuple[Verdict, str]:
        """Memory may run out only because of the probes beside this one, so that is tried again alone."""
        try:
            verdict, log = self._attempt(role, nodes, fresh, attempt, "any")
            if verdict.passed or not _SHORT_OF_MEMORY.search(verdict.message + log):
                return verdict, log
        except Unavailable as error:
            if not _OUT_OF_MEMORY.search(str(error)):
                raise
        return self._attempt(role, nodes, fresh, attempt, "none")

    def _attempt(
        self, role: Role, nodes: int, fresh: bool, attempt: Attempt, company: Company
    ) -> tuple[Verdict, str]:
        with self._pool.lease(role, fresh, company) as worker:
            steps, started = _Steps(worker, self._limits, nodes), time.monotonic()
            try:
                verdict = attempt(steps)
            except CallFailed as cause:
                verdict = steps.failure(cause)
            # Most CUDA errors are for good. Wrong numbers alone are not worth a new process.
            if role == "runner":
                spent = fresh or verdict.step not in (None, "compare")
            else:
                spent = verdict.status == "skip" or bool(_CUDA_LOST.search(verdict.message))
            if spent:
                worker.close()
        return replace(verdict, seconds=time.monotonic() - started), steps.log


def recall(stored: dict[str, Any]) -> Verdict:
    """A saved search's verdict. The release that saved it may have worded its signature differently."""
    verdict = Verdict.from_json(stored)
    if verdict.failed and verdict.step != "command":
        return replace(verdict, signature=_signature(verdict.step, verdict.message))
    return verdict


def _failure(step: Step, message: str) -> Verdict:
    return Verdict("fail", step, message, _signature(step, message))


def _signature(step: Step | None, message: str) -> str:
    return RUN_SIGNATURE if step in ("run", "compare") else f"{step}: {signature(message)}"


def _load(job: RunJob, steps: _Steps) -> None:
    if job.plugin:
        steps.call("deserialize", "load_plugin", job.plugin)
    steps.call("deserialize", "deserialize", [str(engine) for engine in job.engines])


def _run(job: RunJob, steps: _Steps) -> Verdict:
    runs: dict[tuple[Sample, bool], Run] = {}
    first_failure: Verdict | None = None
    # A server returns to profile 0 after the others.
    samples = [*job.samples, *[sample for sample in job.samples if sample.profile == 0][:1]]
    try:
        _load(job, steps)
        for user_memory in (False, True)[: 1 + job.user_memory]:
            steps.call("context", "context", user_memory)
            for count, sample in enumerate(samples, 1):
                outcome = _run_sample(job, steps, sample, user_memory)
                if outcome is None:
                    continue
                run, failure = outcome
                if failure or not user_memory:
                    runs[sample, user_memory] = run if failure else runs.get((sample, user_memory), run)
                if failure and not first_failure:
                    first_failure = replace(failure, history=list(map(asdict, samples[:count])))
                if failure and (failure.step == "run" or not job.every_sample):
                    break
            if first_failure:
                return replace(first_failure, runs=list(runs.values()))
        steps.call("teardown", "teardown")
    except CallFailed as cause:
        return replace(steps.failure(cause), runs=list(runs.values()))
    return Verdict("pass", runs=list(runs.values()))


def _run_sample(
    job: RunJob, steps: _Steps, sample: Sample, user_memory: bool
) -> tuple[Run, Verdict | None] | None:
    inputs = job.inputs(sample)
    if inputs is None:
        return None
    shapes = {name: list(shape) for name, shape in sample.shapes}
    try:
        results = steps.call("run", "run", sample.profile, inputs, job.outputs)
    except CallFailed as cause:
        failure: Verdict | None = steps.failure(cause)
        error, note = None, str(cause)
    else:
        comparison = job.compare(sample, results)
        error = comparison.error if comparison.error is not None and math.isfinite(comparison.error) else None
        note = comparison.note
        failure = None
        if not comparison.passed:
            failure = replace(_failure("compare", note), tensor=comparison.tensor, error=error)
    if failure:
        failure = replace(failure, profile=sample.profile, shapes=shapes, user_memory=user_memory)
    return Run(sample.profile, sample.label, shapes, failure is None, error, note), failure


def _errors(log: str) -> list[str]:
    """TensorRT's errors, and whatever was printed without its logger, such as a failed assertion."""
    lines, severity = [], "E"
    for line in log.splitlines():
        if prefix := _LOG_LINE.match(line):
            severity, line = prefix["severity"], line[prefix.end() :]
        if (severity in "EF" or "ssert" in line) and not _HARMLESS.search(line):
            lines.append(line)
    return lines
