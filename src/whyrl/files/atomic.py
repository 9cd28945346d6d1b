"""Write files and folders so that a crash or a full disk cannot leave them half written."""

import os
import shutil
import uuid
from collections.abc import Iterator
from contextlib import contextmanager
from itertools import chain, count
from pathlib import Path


def write_atomically(path: Path, text: str) -> None:
    """Write all of `text` to `path`. After a failure, `path` holds whatever it held before."""
    if path.exists() and not (path.is_file() or path.is_dir()):
        path.write_text(text, encoding="utf-8", errors="replace")  # a pipe or /dev/stdout must not be replaced
        return
    path = path.resolve()  # a link keeps pointing at the file
    temporary = path.with_name(f".{uuid.uuid4().hex}.tmp")
    try:
        with temporary.open("x", encoding="utf-8", errors="replace", newline="") as file:
            file.write(text)
            file.flush()
            os.fsync(file.fileno())
        temporary.replace(path)
    finally:
        temporary.unlink(missing_ok=True)


@contextmanager
def atomic_folder(path: Path) -> Iterator[Path]:
    """Yield a hidden folder to fill, and rename it to `path`, which must be free, once all of it is on disk."""
    temporary = path.with_name(f".{path.name}.tmp")
    shutil.rmtree(temporary, ignore_errors=True)
    temporary.mkdir(parents=True)
    try:
        yield temporary
        for written in (*temporary.rglob("*"), temporary):
            if written.is_file():
                written.chmod(temporary.stat().st_mode & 0o666)  # safetensors hides its files from the user's group
            flush(written)
        temporary.rename(path)
        flush(path.parent)
    finally:
        shutil.rmtree(temporary, ignore_errors=True)


def remove_folder(path: Path) -> None:
    """Remove a folder. It is renamed first, so that a kill never leaves half a folder under the real name."""
    if path.exists():
        temporary = path.with_name(f".{uuid.uuid4().hex}.tmp")
        path.rename(temporary)
        shutil.rmtree(temporary)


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
