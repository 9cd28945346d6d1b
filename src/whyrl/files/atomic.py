"""Writes that a crash or a full disk cannot leave half done."""

import os
import shutil
import uuid
from collections.abc import Iterator
from contextlib import contextmanager
from itertools import chain, count
from pathlib import Path


def write_atomically(path: Path, text: str) -> None:
    """Afterwards `path` holds all of `text`; after a failure, whatever it held before."""
    if path.exists() and not (path.is_file() or path.is_dir()):
        path.write_text(text, encoding="utf-8", errors="replace")  # a pipe or /dev/stdout must not be replaced
        return
    path = path.resolve()  # a link keeps pointing at the file
    draft = path.with_name(f".{uuid.uuid4().hex}.tmp")
    try:
        with draft.open("x", encoding="utf-8", errors="replace", newline="") as file:
            file.write(text)
            file.flush()
            os.fsync(file.fileno())
        draft.replace(path)
    finally:
        draft.unlink(missing_ok=True)


@contextmanager
def atomic_folder(path: Path) -> Iterator[Path]:
    """Yields a hidden folder to fill. It takes the name `path`, which must be free, once all of it is on disk."""
    draft = path.with_name(f".{path.name}.tmp")
    shutil.rmtree(draft, ignore_errors=True)
    draft.mkdir(parents=True)
    try:
        yield draft
        for written in (*draft.rglob("*"), draft):
            if written.is_file():
                written.chmod(draft.stat().st_mode & 0o666)  # safetensors would hide its files from the user's group
            flush(written)
        draft.rename(path)
        flush(path.parent)
    finally:
        shutil.rmtree(draft, ignore_errors=True)


def remove_folder(path: Path) -> None:
    """Renamed first, so that a kill never leaves half a folder under the real name."""
    if path.exists():
        doomed = path.with_name(f".{uuid.uuid4().hex}.tmp")
        path.rename(doomed)
        shutil.rmtree(doomed)


def unused_path(path: Path) -> Path:
    """Return `path`, or if that is taken the first of `path-2`, `path-3` and so on that is not."""
    numbered = (path.with_name(f"{path.name}-{number}") for number in count(2))
    return next(each for each in chain([path], numbered) if not each.exists())


def flush(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)
