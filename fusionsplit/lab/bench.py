"""All that one job holds open: its scratch folder, workers, journal and budget."""

import os
import platform
import threading
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from fusionsplit import __version__
from fusionsplit.graph.cut import Cutter
from fusionsplit.graph.model import Model, source_files
from fusionsplit.lab.journal import VERDICTS_SINCE, Journal, key_of, resume_folder
from fusionsplit.lab.ledger import Ledger, OutOfBudget
from fusionsplit.lab.options import Options
from fusionsplit.lab.subject import Subject, guess, read_request
from fusionsplit.placement.arguments import Profiles
from fusionsplit.probe.limits import HangLimits
from fusionsplit.probe.pool import Pool
from fusionsplit.probe.prober import Prober
from fusionsplit.probe.scratch import scratch_folder
from fusionsplit.progress import Progress
from fusionsplit.settings import Settings
from fusionsplit.shapes.syntax import format_flags
from fusionsplit.trace import Tracer, require_onnxruntime

#: More builders than this on one GPU, or on a CPU, only slow each other down.
MOST_JOBS_PER_GPU, MOST_JOBS_WITHOUT_GPU = 4, 8
#: What one probe takes of a GPU or of the host: so much, and so many times the weights.
PROBE_BYTES, PROBE_COPIES = 2 << 30, 4
#: A builder that times kernels also holds them all in the host's memory: 4 GB for TensorRT 8.6.0.
KERNEL_LIBRARY_BYTES = 2 << 30


@dataclass(frozen=True)
class Budget:
    max_builds: int | None = None
    time_limit: float | None = None


@dataclass(frozen=True)
class Bench:
    subject: Subject
    shapes_guessed: bool
    build_only: bool
    #: Then a build beside the baseline slows it and spoils its timings, and one after it gains its cache.
    builders_share_a_gpu: bool
    environment: dict[str, Any]
    #: The ONNX types that this release's plugins carry; None when TensorRT is out of our sight.
    plugin_types: list[str] | None
    scratch: Path
    pool: Pool
    prober: Prober
    limits: HangLimits
    tracer: Tracer
    journal: Journal
    ledger: Ledger
    progress: Progress
    started: float
    notes: list[str] = field(default_factory=list)

    def note(self, text: str) -> None:
        """Tell the user now, and again in the report."""
        if text not in self.notes:
            self.notes.append(text)
            self.progress.say(text)


@contextmanager
def open_bench(
    model: Model,
    profiles: Profiles,
    options: Options,
    *,
    output: Path | None = None,
    resumable: bool = False,
    budget: Budget = Budget(),
    command: object = None,
) -> Iterator[Bench]:
    """With `command`, which only tells one journal from another here, TensorRT is left alone."""
    started = time.monotonic()
    resolved, given = read_request(model, profiles, options)
    settings, progress = options.get("settings", Settings()), options.get("progress", Progress())
    build_only, python = options.get("build_only", False), options.get("python")
    folder = resume_folder(output) if output and resumable else None
    with ExitStack() as stack:
        scratch = stack.enter_context(scratch_folder(output))
        pool = Pool(
            scratch,
            settings,
            build_only=build_only,
            python=os.fspath(python) if python else None,
            devices=options.get("devices", ()),
            verbose=options.get("verbose", False),
        )
        stack.callback(pool.close)
        tracer = Tracer(scratch)
        stack.callback(tracer.close)
        if command is None:
            pool.start()
        # While TensorRT starts.
        cutter = Cutter(model.proto, resolved or guess(model, tracer))
        environment: dict[str, Any] = (
            dict(pool.environment()) if command is None else {"tensorrt": None, "gpu": None}
        )
        if command is None and not build_only:
            require_onnxruntime("to compare the results, or pass --build-only")
        plugin_types, gpu_memory = environment.pop("plugin_types", None), environment.pop("gpu_memory", None)
        builds_on_gpu = environment.pop("builds_on_gpu", False)
        environment.update(system=f"{platform.system()} {platform.machine()}", fusionsplit=__version__)
        gpus = max(1, len(options.get("devices", ()))) if gpu_memory else 0
        pool.room = _room(model, gpu_memory, gpus, builds_on_gpu)
        # The user's program may drive a board that takes one job at a time.
        pool.jobs = options.get("jobs") or (_default_jobs(pool.room, gpus) if command is None else 1)

        subject = Subject(model, cutter, settings, given)
        judge = {**environment, "fusionsplit": VERDICTS_SINCE}
        search = (
            key_of(subject.fingerprint(), judge, build_only, command, options.get("timeout"))
            if folder
            else ""
        )
        journal = Journal(folder or scratch / "journal", search)
        stack.callback(journal.release)
        limits = HangLimits(options.get("timeout"))
        bench = Bench(
            subject=subject,
            shapes_guessed=not resolved,
            build_only=build_only,
            builders_share_a_gpu=builds_on_gpu and gpus < 2,
            environment=environment,
            plugin_types=plugin_types,
            scratch=scratch,
            pool=pool,
            prober=Prober(pool, limits),
            limits=limits,
            tracer=tracer,
            journal=journal,
            ledger=Ledger(journal, scratch, progress, budget.max_builds),
            progress=progress,
            started=started,
        )
        if bench.shapes_guessed:
            bench.note(
                "No shapes were given, so these were guessed. Faults depend on the shapes: edit them to "
                f"match your own.\n{format_flags(cutter.profiles)}"
            )
        if journal.entries:
            progress.say(f"Resuming from {len(bench.ledger.records)} probes in {journal.folder}.")
        if budget.time_limit:
            left = budget.time_limit - (time.monotonic() - started)
            timer = threading.Timer(left, _time_is_up, [pool, tracer])
            timer.daemon = True
            timer.start()
            stack.callback(timer.cancel)
        yield bench


def _time_is_up(pool: Pool, tracer: Tracer) -> None:
    reason = OutOfBudget("--time-limit was reached")
    pool.cancel(reason)
    tracer.close(reason)


def _room(model: Model, gpu_memory: int | None, gpus: int, builds_on_gpu: bool) -> int:
    """How many probes fit in memory at once."""
    weights = sum(path.stat().st_size for path in source_files(model)) or model.proto.ByteSize()
    each = PROBE_BYTES + PROBE_COPIES * weights
    limits = [gpus * (gpu_memory // each)] if gpu_memory else []
    if hasattr(os, "sysconf"):
        host_memory = os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES")
        limits.append(host_memory // (each + KERNEL_LIBRARY_BYTES * builds_on_gpu))
    return min(limits, default=MOST_JOBS_WITHOUT_GPU)


def _default_jobs(room: int, gpus: int) -> int:
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    return max(1, min(cores, room, gpus * MOST_JOBS_PER_GPU or MOST_JOBS_WITHOUT_GPU))
