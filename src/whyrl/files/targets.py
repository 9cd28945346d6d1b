"""Find out before long work that its result can be written."""

import os
import tempfile
from collections.abc import Callable, Iterable
from pathlib import Path

from whyrl.errors import InputError
from whyrl.files.atomic import write_atomically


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


def require_replaceable(flag: str, target: Path, suffixes: tuple[str, ...], inputs: Iterable[Path]) -> None:
    """Only a file of the output's own kind is replaced: `--html a.log b.log` is a slip that would cost a log."""
    real, objection = Path(os.path.realpath(target)), ""
    try:
        if any(os.path.realpath(path) == str(real) for path in inputs):
            objection = "that is the log being read"
        elif real.is_dir():
            objection = "that is a folder"
        elif real.is_file() and real.stat().st_size and real.suffix.lower() not in suffixes:
            objection = f"that file exists, and is not {suffixes[0]}"
    except OSError as error:
        objection = str(error.strerror)
    if objection:
        raise InputError(f"{flag} {target}: {objection}. Name another file.")


def write_output(path: Path, text: str, write: Callable[[Path, str], None] = write_atomically) -> None:
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        write(path, text)
    except OSError as error:
        raise InputError(f"{path}: {error.strerror}. Name a file that can be written.") from None
