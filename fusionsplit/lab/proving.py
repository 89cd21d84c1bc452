"""Baselines and confirmations on TensorRT: fresh builds, run in many fresh processes."""

import functools
import shutil
import time
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from fusionsplit.barrier import NONE, Kind, Placement
from fusionsplit.graph.reader import read_proto
from fusionsplit.lab.base import Lab, Proof
from fusionsplit.lab.bench import Bench
from fusionsplit.lab.plugin import PYTHON, choose_plugin
from fusionsplit.lab.rigour import Rigour, shuffled
from fusionsplit.lab.subject import Subject
from fusionsplit.probe.reference import Reference
from fusionsplit.probe.requests import BuildJob, RunJob, build_job
from fusionsplit.probe.samples import Sample, sample_from_json
from fusionsplit.report.schema import Stage
from fusionsplit.search.flaky import Flakiness
from fusionsplit.search.parallel import in_background, ordered
from fusionsplit.stages import write_stages
from fusionsplit.verdict import Verdict

#: Each in a process of its own, since some faults show in some processes only.
PROOF_PASSES = 20
#: What a confirmation and the two latencies use up.
RUNNERS = PROOF_PASSES + 2
#: How often a failing engine is run again, to see whether it always fails.
FAILURE_CHECKS = 3
#: Of the passes, one in this many also runs with device memory that we manage.
USER_MEMORY_EVERY = 4
#: How many fresh builds a confirmation takes once two builds of one model have disagreed.
VARYING_BUILDS = 3
TIMING_CACHE = "timing.cache"


class ProvingLab(Lab):
    def __init__(self, bench: Bench, subject: Subject | None = None, kinds: Sequence[Kind] = ()) -> None:
        flakiness = Flakiness(1 if bench.build_only else PROOF_PASSES, FAILURE_CHECKS, bench.pool.jobs)
        super().__init__(bench, subject or bench.subject, kinds, flakiness)
        self.rigour = Rigour()
        self.builds_vary = False

    @property
    def reference(self) -> Reference:
        subject = self.subject
        make = functools.partial(Reference, subject.model, subject.cutter, subject.settings, subject.given)
        return self._memo.get("reference", lambda: make(self.bench.tracer))

    def plugin(self, library: Path | None = None) -> str:
        """The plugin of this lab: the first call decides, and may name a library."""
        return self._memo.get(
            "library", lambda: str(library.resolve()) if library else choose_plugin(self.bench)
        )

    def prove_stages(
        self,
        stages: list[Stage],
        source: Path | None,
        draft: Path,
        placement: Placement = NONE,
        caches: Sequence[bytes] = (),
    ) -> Proof:
        """Build the stage files in `source` (None: the model as it is) into `draft`, and run them."""
        if source is None:
            jobs = [self._job(self.subject.model.proto, self._source_path(), stages[0].profiles)]
        else:
            paths = [source / stage.model for stage in stages]
            jobs = [
                self._job(read_proto(path), path, stage.profiles)
                for path, stage in zip(paths, stages, strict=True)
            ]
        stages = [replace(stage, engine=Path(stage.model).with_suffix(".engine").name) for stage in stages]
        engines = [draft / str(stage.engine) for stage in stages]
        if not self.bench.build_only:
            in_background(self.rigour.samples, self.reference, bool(placement))  # while the engines build
        for _ in range(VARYING_BUILDS if self.builds_vary else 1):
            verdict, passes = self._prove_once(jobs, engines, placement, caches)
            if not verdict.passed:
                break
        plugin = next((job.plugin for job in jobs if job.plugin), None)
        if plugin not in (None, PYTHON):
            shutil.copy(str(plugin), draft)
        return Proof(verdict, draft, stages, passes, plugin and Path(plugin).name)

    def latency(self, proof: Proof) -> float | None:
        """At the opt shapes of profile 0."""
        engines = [proof.folder / str(stage.engine) for stage in proof.stages]
        opt = {name: each.opt for name, each in self.subject.cutter.profiles[0].items()}
        if self.bench.build_only or not all(engine.exists() for engine in engines):
            return None
        plugin = self.plugin() if proof.plugin else None
        job = self._run_job(engines, plugin, list(opt), [], [], self.rigour)
        return self.bench.prober.latency(
            job, Sample(0, "opt", tuple(opt.items()), 0), list(self.subject.cutter.facts.shape_inputs)
        )

    def _prove(self, placement: Placement, draft: Path) -> Proof:
        subject = self.subject
        if placement:
            return self.prove_stages(
                write_stages(subject.model, subject.cutter, placement, draft), draft, draft, placement
            )
        # The model is copied only if it turns out to be healthy.
        return self.prove_stages([subject.as_stage()], None, draft)

    def _prove_once(
        self, jobs: list[BuildJob], engines: list[Path], placement: Placement, caches: Sequence[bytes]
    ) -> tuple[Verdict, int]:
        bench = self.bench
        bench.ledger.spend(len(jobs))

        def build(index: int) -> tuple[Verdict, str, bytes | None]:
            return bench.prober.build(jobs[index], engines[index], fresh=True, caches=caches)

        with bench.pool.starting_runners(0 if bench.build_only else RUNNERS + self.jobs):
            largest_first = sorted(range(len(jobs)), key=lambda index: -jobs[index].nodes)
            built = dict(ordered(build, largest_first, self.jobs))
        verdicts, logs, timed = zip(*(built[index] for index in range(len(jobs))), strict=True)
        if placement:
            self.proof(NONE)  # the baseline sets the bar, and may still be under way
        verdict = next((each for each in verdicts if not each.passed), verdicts[0])
        seconds, log, passes = max(each.seconds for each in verdicts), "".join(logs), 0
        if verdict.passed:
            engines[0].with_name(TIMING_CACHE).write_bytes(bench.prober.merge_caches(list(timed)))
        if verdict.passed and not bench.build_only:
            plugin = next((job.plugin for job in jobs if job.plugin), None)
            started = time.monotonic()
            verdict, run_log, passes = self._run_repeatedly(engines, plugin, placement)
            seconds, log = seconds + time.monotonic() - started, log + run_log
        elif verdict.failed and placement in self._passed:
            self.builds_vary = True
        if verdict.failed and placement:
            bench.pool.prepare_fresh()
        verdict = replace(verdict, seconds=seconds)
        words, nodes = self.menu.in_words(self.whole, placement), sum(job.nodes for job in jobs)
        phase = (
            "confirm" if placement else "baseline" if self.subject is bench.subject else bench.ledger.phase
        )
        bench.ledger.record(phase, words, nodes, len(jobs), verdict, log)
        return verdict, passes

    def _run_repeatedly(
        self, engines: list[Path], plugin: str | None, placement: Placement
    ) -> tuple[Verdict, str, int]:
        prober, rigour, graph = self.bench.prober, self.rigour, self.subject.model.proto.graph
        inputs, outputs = list(self.subject.cutter.facts.inputs), [value.name for value in graph.output]
        job = self._run_job(
            engines, plugin, inputs, outputs, rigour.samples(self.reference, bool(placement)), rigour
        )
        first, log = prober.run(replace(job, user_memory=True, every_sample=True), fresh=True)

        failures = [first] if first.failed else []

        def rerun(number: int) -> Verdict:
            """Repeat what has failed, if anything has; take turns with new orders while nothing does."""
            again = replace(job, user_memory=job.user_memory or number % USER_MEMORY_EVERY == 0)
            if failures and failures[0].history:
                samples = list(map(sample_from_json, failures[0].history))
                again = replace(job, samples=samples, user_memory=failures[0].user_memory)
            elif number % 2 or not rigour.histories:
                again = replace(again, samples=shuffled(job.samples, number))
            verdict = prober.run(again, fresh=True)[0]
            if verdict.failed:
                failures.append(verdict)
            return verdict

        passes = self.flakiness.proof_passes()
        verdict = self.flakiness.prove(first, rerun, passes)
        if verdict.failed:
            self.rigour = rigour.after(verdict, self.reference, is_baseline=not placement)
            contradicted = placement in self._passed and self.rigour.key() == rigour.key()
            if first.failed and (contradicted or not placement):
                self.flakiness.measure_failure(rerun)
                self.builds_vary |= contradicted and not self.flakiness.seen
        return verdict, log, passes if verdict.passed else 0

    def _run_job(
        self,
        engines: list[Path],
        plugin: str | None,
        inputs: list[str],
        outputs: list[str],
        samples: list[Sample],
        rigour: Rigour,
        nodes: int = 0,
    ) -> RunJob:
        return RunJob(
            engines,
            plugin,
            nodes or len(self.subject.model.proto.graph.node),
            outputs,
            samples,
            inputs=lambda sample: self.reference.inputs(sample, inputs),
            compare=lambda sample, results: self.reference.compare(sample, results, rigour.output_limit),
            user_memory=rigour.user_memory,
        )

    def _job(self, proto: Any, path: Path, profiles: Any) -> BuildJob:
        return build_job(proto, path, profiles, self.subject.settings, self.plugin)

    def _source_path(self) -> Path:
        """Candidates are parsed as if they lay beside the model's external data, which is never copied."""
        return (self.subject.model.folder or self.bench.scratch) / "candidate.onnx"

    def _learnt(self) -> dict[str, Any]:
        return {**super()._learnt(), "builds_vary": self.builds_vary}

    def _relearn(self, learnt: dict[str, Any], verdict: Verdict, placement: Placement) -> None:
        super()._relearn(learnt, verdict, placement)
        self.builds_vary |= learnt["builds_vary"]
        if verdict.history:
            self.rigour = self.rigour.after(verdict, self.reference, is_baseline=not placement)
