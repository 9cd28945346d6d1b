"""Writes that a crash or a full disk cannot leave half done."""

import os
import uuid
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
