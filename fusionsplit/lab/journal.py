"""What a search has learnt, on disk, so that the same command can go on from there."""

import hashlib
import json
import shutil
import threading
from pathlib import Path
from typing import Any

from fusionsplit.errors import BadInput
from fusionsplit.probe.pool import Cancelled

FORMAT = 1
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

    def discard(self) -> None:
        self.close()
        self._clear()

    def _clear(self) -> None:
        if self._file.exists():
            # The journal goes last, so that what a kill leaves is still known to be ours.
            self._file.write_bytes(b"")
            for path in self.folder.iterdir():
                if path.is_dir():
                    shutil.rmtree(path)
            shutil.rmtree(self.folder)

    def _start(self) -> None:
        if self._closed:
            raise Cancelled
        if not self._started:
            self._clear()
            self.folder.mkdir(exist_ok=True)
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
