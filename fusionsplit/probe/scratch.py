"""A scratch folder that does not outlive this process, even when the process is killed."""

import shutil
import subprocess
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from fusionsplit.files import make_temporary_folder
from fusionsplit.probe.process import DETACHED

# Its standard input ends when we do. It retries because a dying worker may still be writing.
_JANITOR = """
import os, sys, time
sys.stdin.read()
import shutil
for _ in range(20):
    shutil.rmtree(sys.argv[1], ignore_errors=True)
    if not os.path.exists(sys.argv[1]): break
    time.sleep(0.25)
"""


@contextmanager
def scratch_folder(beside: Path | None = None) -> Iterator[Path]:
    folder = make_temporary_folder(beside)
    janitor = subprocess.Popen(
        [sys.executable, "-I", "-S", "-c", _JANITOR, str(folder)],
        stdin=subprocess.PIPE,
        stdout=subprocess.DEVNULL,
        stderr=subprocess.DEVNULL,
        **DETACHED,
    )
    try:
        yield folder
    finally:
        shutil.rmtree(folder, ignore_errors=True)
        janitor.communicate()
