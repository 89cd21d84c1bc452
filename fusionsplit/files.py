"""Outputs that appear whole or not at all, and never replace anything that is not ours."""

import hashlib
import json
import os
import shutil
import tempfile
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path

from fusionsplit.errors import BadInput

MANIFEST = ".fusionsplit"
HASHED_BYTES = 4 << 20


def check_output_file(path: Path, inputs: Iterable[Path] = ()) -> None:
    if path.is_dir():
        raise BadInput(f"The output {path} is a folder; give a file name.")
    if path.exists() and any(path.samefile(source) for source in inputs):
        raise BadInput(f"The output {path} is an input, and inputs are never overwritten; choose another.")


def check_output_folder(folder: Path, inputs: Iterable[Path] = ()) -> None:
    """Accept a new or empty folder, or one that holds only an earlier result of ours, as it was written."""
    for source in inputs:
        if source.resolve().is_relative_to(folder.resolve()):
            raise BadInput(f"The output {folder} is or holds the input {source}; choose another.")
    if not folder.exists():
        return
    if os.path.ismount(folder) or Path.cwd().is_relative_to(folder.resolve()):
        raise BadInput(
            f"The output {folder} is a mount point or holds the current folder, and cannot be replaced as a "
            "whole; name a new folder inside it."
        )
    if not folder.is_dir():
        raise BadInput(f"The output {folder} is a file; give a folder.")
    try:
        ours = json.loads((folder / MANIFEST).read_bytes())
    except (FileNotFoundError, ValueError):
        ours = {}
    for name, stamp in _stamps(folder):
        if ours.get(name) != stamp:
            raise BadInput(f"The output folder {folder} holds other files, such as {name}; choose another.")


def make_temporary_folder(beside: Path | None) -> Path:
    """Beside an output, so that a rename reaches it; else among the system's temporary files."""
    parent = beside.resolve().parent if beside else None
    try:
        if parent:
            parent.mkdir(parents=True, exist_ok=True)
        return Path(tempfile.mkdtemp(prefix=".fusionsplit-", dir=parent))
    except (FileExistsError, NotADirectoryError, PermissionError) as error:
        raise BadInput(f"Cannot write {beside}: {error}") from None


@contextmanager
def staging_beside(path: Path) -> Iterator[Path]:
    """A temporary folder from which a rename reaches `path`."""
    staging = make_temporary_folder(path)
    try:
        yield staging
    finally:
        shutil.rmtree(staging)


@contextmanager
def new_file(path: Path) -> Iterator[Path]:
    """Yield a temporary path that becomes `path` if the block succeeds."""
    with staging_beside(path) as staging:
        yield staging / path.name
        (staging / path.name).replace(path)


@contextmanager
def new_folder(folder: Path) -> Iterator[Path]:
    """Yield an empty folder that becomes `folder` if the block succeeds."""
    with staging_beside(folder) as staging:
        draft = staging / "new"
        draft.mkdir()
        yield draft
        publish_folder(draft, folder)


def publish_folder(draft: Path, folder: Path) -> None:
    """Move a finished draft, on the same file system, into place."""
    folder = folder.resolve()
    (draft / MANIFEST).write_text(json.dumps(dict(_stamps(draft))), encoding="utf-8")
    check_output_folder(folder)
    earlier = draft.with_name(draft.name + "-replaced")
    if folder.exists():
        folder.rename(earlier)
    draft.rename(folder)
    shutil.rmtree(earlier, ignore_errors=True)


def _stamps(folder: Path) -> Iterator[tuple[str, int | str]]:
    """What shows an edit and survives a copy: a hash, or for a large file its size."""
    for path in folder.rglob("*"):
        if not path.is_dir() and path != folder / MANIFEST:
            size = path.lstat().st_size
            small = size < HASHED_BYTES and path.is_file()
            yield (
                path.relative_to(folder).as_posix(),
                hashlib.sha256(path.read_bytes()).hexdigest() if small else size,
            )
