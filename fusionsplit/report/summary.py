"""The closing words of a job, as plain lines."""

import os
import shlex
import subprocess
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from fusionsplit.graph.fingerprint import in_words, named_barrier
from fusionsplit.report.schema import Check, Reduction, Report
from fusionsplit.shapes.syntax import format_shapes
from fusionsplit.verdict import Verdict

MESSAGE_LINES, LINE_LENGTH, LISTED_NODES = 3, 400, 8


def where(environment: dict[str, Any]) -> str:
    if not environment.get("tensorrt"):
        return "the check command"
    return f"{environment['tensorrt']}, {environment.get('gpu') or 'no GPU'}"


def command_line(*words: object) -> str:
    texts = [str(word) for word in words]
    return subprocess.list2cmdline(texts) if os.name == "nt" else shlex.join(texts)


def failure_lines(verdict: Verdict) -> Iterator[str]:
    place = f" of profile {verdict.profile} at {format_shapes(verdict.shapes)}" if verdict.shapes else ""
    yield f"Failed:    step {verdict.step}{place}{', with user-managed device memory' * verdict.user_memory}"
    lines = verdict.message.splitlines()
    for line in lines[-MESSAGE_LINES:] if verdict.step == "command" else lines[:MESSAGE_LINES]:
        yield f"           {line[:LINE_LENGTH]}"


def check_lines(result: Check) -> Iterator[str]:
    yield f"{result.status}{' at guessed shapes' * result.shapes_guessed} ({where(result.environment)})"
    if result.verdict.passed:
        yield _verified(result.verified, result.verdict, result.passing_runs, len(result.profiles))
    else:
        yield from failure_lines(result.verdict)
    yield from _diagnosis(result.diagnosis)
    yield from _notes(result.notes)


def report_lines(report: Report, folder: Path, given: list[str], settings: str) -> Iterator[str]:
    """`given` and `settings` are what a next command on the same model must repeat."""
    status = report.status + " at guessed shapes" * report.shapes_guessed
    yield f"{status}: {report.model} ({where(report.environment)})"
    if report.baseline and report.baseline.failed:
        yield from failure_lines(report.baseline)
    for record in report.barriers:
        yield f"Inserted:  {in_words(named_barrier(record))}"
    if report.confirmation:
        yield _verified(report.verified, report.confirmation, report.passing_runs, len(report.profiles))
    if report.minimal is False:
        yield "Note:      Not every barrier was shown to be needed."
    if report.latency_ms:
        yield "Latency:   " + ", ".join(f"{value:.3g} ms {name}" for name, value in report.latency_ms.items())
    if report.culprits:
        yield f"Culprits:  {_some(report.culprits)} (failing alone)"
    if report.status != "fixed":
        yield from _diagnosis(report.diagnosis)
    for workaround in report.workarounds:
        yield f"Passes:    {workaround['name']}. {workaround['how']}"
    yield from _notes(report.notes)
    yield f"Cost:      {report.seconds:.1f} s, {report.builds} builds, worth {report.work:.1f} whole ones"
    yield f"Report:    {folder / 'report.html'}"
    if report.status == "fixed" and report.verified == "build":
        yield f"Next:      on a GPU, {command_line('fusionsplit', 'check', folder)}"
    elif report.status == "fixed":
        engines = folder.resolve().with_suffix(".engines").name
        yield f"Next:      {command_line('fusionsplit', 'build', folder, '-o', engines)}"
        yield f"           or see {folder / 'DEPLOY.md'} for trtexec, C++, Python, onnxruntime and Triton"
    elif report.culprits:
        reduce = command_line("fusionsplit", "reduce", *given, "-o", "reduced")
        yield f"Next:      for a bug report, {reduce} {settings}".rstrip()


def reduction_lines(result: Reduction) -> Iterator[str]:
    weights = "random weights" if result.random_weights else "the model's own weights"
    sizes = f"from {result.original_nodes} nodes to {len(result.nodes)}"
    yield f"reduced {sizes}, with {weights} ({where(result.environment)})"
    yield from failure_lines(result.verdict)
    yield f"Nodes:     {_some(result.nodes)}"
    yield from _notes(result.notes)
    yield f"Next:      {command_line('python', result.folder / 'reproduce.py')}"
    yield "           and attach the folder to an issue at https://github.com/NVIDIA/TensorRT"


def _some(labels: list[str]) -> str:
    more = len(labels) - LISTED_NODES
    return ", ".join(labels[:LISTED_NODES]) + (f" and {more} more" if more > 0 else "")


def _verified(verified: str | None, verdict: Verdict, passes: int, profiles: int) -> str:
    counted = f"{profiles} profile{'s' * (profiles != 1)}"
    if verified == "command":
        return f"Verified:  the check command passed {passes} times"
    if verified == "build":
        return f"Verified:  parse and build in a fresh process, with {counted}; nothing was run"
    errors = [run.error for run in verdict.runs if run.error is not None]
    compared = f"{len(errors)} compared, worst error {max(errors):.1e}" if errors else "none compared"
    return (
        f"Verified:  build, deserialize, contexts for {counted} alive together, {len(verdict.runs)} runs "
        f"({compared}) and teardown in each of {passes} fresh processes; user-managed memory too"
    )


def _diagnosis(diagnosis: dict[str, str] | None) -> Iterator[str]:
    if diagnosis:
        yield f"Cause:     {diagnosis['cause']}"
        yield f"Advice:    {diagnosis['advice']}"


def _notes(notes: list[str]) -> Iterator[str]:
    for note in notes:
        for number, line in enumerate(note.splitlines()):
            yield f"{'' if number else 'Note:':11}{line}"
