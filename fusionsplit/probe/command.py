"""The user's own program as the oracle. It is run from a worker, so that it ends when we do."""

import os
import re
import shlex
import shutil
import subprocess
import time
from collections.abc import Mapping, Sequence
from pathlib import Path

from fusionsplit.diagnose import diagnose
from fusionsplit.engine import wire
from fusionsplit.errors import BadInput, Unavailable
from fusionsplit.probe.process import CallFailed, Worker
from fusionsplit.verdict import Verdict

SKIP = 125
#: What shells and wrappers such as ssh and env answer for a program that they cannot start.
CANNOT_RUN = (126, 127)
EXPECTED = "the expected failure"


def command_words(command: str | Sequence[str]) -> list[str]:
    try:
        # Windows paths hold backslashes, which POSIX rules would eat.
        words = (
            shlex.split(command.replace("\\", "\\\\") if os.name == "nt" else command)
            if isinstance(command, str)
            else list(command)
        )
    except ValueError as error:
        raise BadInput(f"--check cannot be split into words: {error}.") from None
    if not words:
        raise BadInput("--check is empty.")
    if shutil.which(words[0]) is None:
        raise Unavailable(f"The check command cannot run: {words[0]} is not an executable program.")
    return words


def run_command(
    worker: Worker,
    words: list[str],
    candidate: Path,
    variables: Mapping[str, str],
    expect: re.Pattern[str] | None,
    timeout: float,
) -> tuple[Verdict, str]:
    """The verdict and all that the command printed."""
    started = time.monotonic()
    try:
        code = worker.call("run", [*words, str(candidate)], dict(variables), timeout=timeout)
        ending = f"exit code {code}" if code >= 0 else f"crashed: signal {-code}"
    except CallFailed as failure:
        code, ending = None, str(failure)
    seconds, output = time.monotonic() - started, worker.take_log()
    message = f"{output[-2000:].strip()}\n{ending}".strip()
    if code == 0:
        return Verdict("pass", seconds=seconds), output
    if code in CANNOT_RUN:
        raise Unavailable(f"The check command cannot run:\n{message}")
    if code == SKIP or "No space left on device" in output:
        return Verdict("skip", "command", message, "skipped", seconds=seconds), output
    if expect is None:
        # A program's words may hold anything, so only what is recognised tells its failures apart.
        known = diagnose(output, "command")
        sign = re.sub(r"in \d+ s", "", ending) + (f", {known.name}" if known else "")
    else:
        sign = EXPECTED if expect.search(f"{output}\n{ending}") else f"another failure, {ending}"
    return Verdict("fail", "command", message, sign, seconds=seconds), output


class _Commands:
    """The worker's side."""

    def run(self, words: list[str], variables: dict[str, str]) -> int:
        try:
            return subprocess.run(words, env={**os.environ, **variables}).returncode
        except OSError as error:
            raise Unavailable(f"The check command cannot run: {words[0]}: {error.strerror}.") from None


def main() -> None:
    wire.serve(_Commands())
