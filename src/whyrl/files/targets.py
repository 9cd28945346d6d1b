"""Find out before long work that its result can be written."""

import tempfile
from collections.abc import Iterable
from pathlib import Path

from whyrl.errors import InputError


def require_writable(path: Path, inputs: Iterable[str], suffix: str = ".jsonl") -> None:
    """For a file that is none of `inputs`. Folders that are missing are left for the writer to make."""
    try:
        if path.is_dir():
            raise InputError(f"{path} is a folder. Name a file, such as {path / f'out{suffix}'}.")
        if path.exists() and any(Path(each).is_file() and path.samefile(each) for each in inputs):
            raise InputError(f"{path} is the data itself, and would be overwritten. Name another file.")
        if path.suffix.lower() != suffix:
            content = "JSON lines" if suffix == ".jsonl" else "a web page"
            raise InputError(f"{path} would hold {content}. End its name with {suffix}.")
        tempfile.TemporaryFile(dir=next(folder for folder in path.resolve().parents if folder.exists())).close()
    except OSError as error:
        raise InputError(
            f"Cannot write {path}: {error.strerror}. Name a file in a folder that you can write to."
        ) from None
