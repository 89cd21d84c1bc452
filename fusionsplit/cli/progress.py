"""Progress on standard error: a live line in a terminal, plain lines in a pipe."""

import math
import sys
import threading
import time
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import Any

import click

from fusionsplit.progress import Progress
from fusionsplit.report.schema import ProbeRecord

#: Phases that halve their candidates with each probe.
_HALVING = ("locate", "bisect")


def echo_lines(lines: Iterable[str], err: bool = False) -> None:
    """Names from a model must not steer the terminal."""
    for line in lines:
        click.echo("".join(each if each.isprintable() else ascii(each)[1:-1] for each in line), err=err)


class Lines(Progress):
    def __init__(self, verbose: bool) -> None:
        self._verbose = verbose
        self._lock = threading.Lock()

    def say(self, text: str) -> None:
        with self._lock:
            echo_lines(text.splitlines(), err=True)

    def probed(self, record: ProbeRecord, log: str) -> None:
        outcome = (
            f"fails at {record.step}"
            if record.status == "fail"
            else {"pass": "passes", "skip": "skipped"}[record.status]
        )
        self.say(
            f"{log * self._verbose}[{record.phase}] {record.subject}: {outcome} ({record.seconds:.1f} s)"
        )


class Live(Lines):
    """Prints only what the search turns on, and keeps the rest in one line that it rewrites."""

    def __init__(self, verbose: bool) -> None:
        super().__init__(verbose)
        self._phase, self._candidates, self._since = "starting", 0, time.monotonic()
        self._builds, self._last_probe, self._whole_build = 0, 0.0, 0.0

    def phase(self, name: str, candidates: int) -> None:
        self._phase, self._candidates, self._since = name, candidates, time.monotonic()

    def probed(self, record: ProbeRecord, log: str) -> None:
        self._builds += record.builds
        decisive = record.phase in ("baseline", "confirm")
        if decisive:
            self._whole_build = max(self._whole_build, record.seconds)
        else:
            self._last_probe = record.seconds
        if decisive or self._verbose or (record.phase == "scan" and record.status == "fail"):
            super().probed(record, log)

    def status(self) -> str:
        text = f"{self._phase}: {self._candidates} candidates left, {self._builds} builds so far"
        if not self._whole_build:
            return text
        probes = math.log2(self._candidates + 1) if self._phase in _HALVING else self._candidates
        each = (
            self._whole_build if self._phase in ("confirm", "minimise", "workarounds") else self._last_probe
        )
        confirmation = self._whole_build if self._phase not in ("confirm", "minimise", "workarounds") else 0
        left = probes * each + confirmation - (time.monotonic() - self._since)
        return f"{text}, about {max(1, left):.0f} s to go"


@contextmanager
def show_progress(verbose: bool) -> Iterator[Progress]:
    if not sys.stderr.isatty():
        yield Lines(verbose)
        return
    import rich.console
    import rich.live
    import rich.spinner
    import rich.text

    progress, spinner = Live(verbose), rich.spinner.Spinner("line")

    def render() -> Any:
        spinner.update(text=rich.text.Text(progress.status()))
        return spinner

    console = rich.console.Console(stderr=True, soft_wrap=True)
    with rich.live.Live(get_renderable=render, console=console, transient=True, redirect_stdout=False):
        yield progress
