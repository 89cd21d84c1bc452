"""What a search has learnt, on disk, so that the same command can go on from there."""

import hashlib
import json
import shutil
import sqlite3
import threading
from pathlib import Path
from typing import Any

from fusionsplit.errors import BadInput, Unavailable
from fusionsplit.probe.pool import Cancelled

FORMAT = 1
#: The first release that judged as this one does. Searches saved by it, or by any later one, are resumed.
VERDICTS_SINCE = "0.1.0"
FILE_NAME = "journal.jsonl"


def key_of(*parts: object) -> str:
    digest = hashlib.sha256()
    for part in parts:
        data = part if isinstance(part, bytes) else repr(part).encode()
        digest.update(b"%d:" % len(data))
        digest.update(data)
    return digest.hexdigest()[:32]


def resume_folder(output: Path) -> Path:
    """Where the search for this output keeps its journal, unless something else is there."""
    output = output.resolve()
    folder = output.with_name(output.name + ".resume")
    if folder.exists() and not (folder / FILE_NAME).exists() and (folder.is_file() or any(folder.iterdir())):
        raise BadInput(
            f"The search keeps its journal in {folder}, which holds other files; choose another output."
        )
    return folder


class Journal:
    """Entries by key, one line of JSON each, after a line that says which search they belong to.

    The folder, which also holds logs and confirmed files, is made with the first entry.
    """

    def __init__(self, folder: Path, search: str) -> None:
        self.folder = folder
        self._file = folder / FILE_NAME
        self._header = {"format": FORMAT, "search": search}
        self._lock = threading.Lock()
        self._closed = False
        self._claim: sqlite3.Connection | None = None
        if self._file.exists():
            self._claim_folder()
        header, *entries = _read(self._file) or [None]
        self._started = header == self._header
        self.entries: dict[str, Any] = {entry["key"]: entry["value"] for entry in entries if self._started}

    def put(self, key: str, value: Any) -> None:
        with self._lock:
            self._start()
            with self._file.open("a", encoding="utf-8") as file:
                # The newline comes first, to end a line that a kill or a full disk cut short.
                file.write("\n" + json.dumps({"key": key, "value": value}))
            self.entries[key] = value

    def keep(self, source: Path, name: str) -> Path:
        """Move a file or folder in beside the journal."""
        with self._lock:
            self._start()
            target = self.folder / name
            shutil.rmtree(target, ignore_errors=True)
            target.parent.mkdir(exist_ok=True)
            return source.replace(target)

    def close(self) -> None:
        """Probes that are still under way may no longer write."""
        with self._lock:
            self._closed = True

    def release(self) -> None:
        self.close()
        if self._claim is not None:
            self._claim.close()

    def discard(self) -> None:
        self.close()
        if self._claim is not None:
            self._clear()
            self.release()
            shutil.rmtree(self.folder)

    def _claim_folder(self) -> None:
        """Keep other commands out. SQLite's is the one file lock that is portable and ends with a kill."""
        self.folder.mkdir(exist_ok=True)
        self._file.touch()
        claim = sqlite3.connect(self.folder / "lock", timeout=0, check_same_thread=False)
        try:
            claim.executescript("PRAGMA journal_mode = OFF; BEGIN EXCLUSIVE")
        except sqlite3.OperationalError as error:
            claim.close()
            raise Unavailable(
                f"Cannot lock {self.folder} ({error}): is another search writing the same output?"
            ) from None
        self._claim = claim

    def _clear(self) -> None:
        # The journal itself stays, so that what a kill leaves is still known to be ours.
        self._file.write_bytes(b"")
        for path in self.folder.iterdir():
            if path.is_dir():
                shutil.rmtree(path)

    def _start(self) -> None:
        if self._closed:
            raise Cancelled
        if not self._started:
            if self._claim is None:
                self._claim_folder()
            self._clear()
            self._file.write_text(json.dumps(self._header), encoding="utf-8")
            self._started = True


def _read(file: Path) -> list[Any]:
    entries = []
    for line in file.read_bytes().splitlines() if file.exists() else []:
        try:
            entries.append(json.loads(line))
        except ValueError:
            continue
    return entries
