"""Check and write the output files of commands, without overwriting anything that whyrl did not write."""

import hashlib
import os
import re
import tempfile
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from whyrl.errors import InputError
from whyrl.files.atomic import write_atomically
from whyrl.files.user_dirs import read_state, write_state

LINE_BYTES, HEAD_BYTES = 2**24, 4096  # a signature is in the first line, or soon after it

OutputKind = Literal["scores", "predictions", "teachable", "sft", "doctor", "audit", "probe", "postmortem"]


@dataclass(frozen=True)
class OutputFormat:
    """One kind of output file, and how to recognise an earlier output of that kind."""

    description: str
    suffixes: tuple[str, ...]
    signature: bytes | None = None  # a pattern for its start. Without one, it is recognised by its hash
    is_costly: bool = True  # sampling comes first, so the name and the folder are checked beforehand


def _html_output(command: str) -> OutputFormat:
    signature = f'· whyrl {command}</title>|<meta name="generator" content="whyrl {command}">'
    return OutputFormat(f"a page of `whyrl {command}`", (".html", ".htm"), signature.encode(), command == "probe")


OUTPUTS: dict[OutputKind, OutputFormat] = {
    "scores": OutputFormat("a score file of `whyrl eval`", (".jsonl",), rb'\A\{"id": .*"method": \{"data_hash"'),
    "predictions": OutputFormat("predictions as `whyrl eval` wrote them", (".jsonl",)),
    "teachable": OutputFormat("prompts as `whyrl check` wrote them", (".jsonl",)),
    "sft": OutputFormat("transcripts as `whyrl audit` wrote them", (".jsonl",)),
    "doctor": _html_output("doctor"),
    "audit": _html_output("audit"),
    "probe": _html_output("probe"),
    "postmortem": OutputFormat("a postmortem of `whyrl doctor`", (".md",), rb"\A# Postmortem: ", is_costly=False),
}


def require_writable(path: Path, inputs: Iterable[str | Path], kind: OutputKind, flag: str = "") -> None:
    """Refuse a path that cannot be written, or that holds anything but an earlier output of this kind."""
    output, name = OUTPUTS[kind], f"{flag} {path}".lstrip()
    try:
        if path.is_dir():
            raise InputError(f"{name} is a folder. Name a file, such as {path / f'out{output.suffixes[0]}'}.")
        if path.exists() and not path.is_file():  # a pipe, or /dev/stdout
            return
        if path.exists() and any(os.path.isfile(each) and path.samefile(each) for each in inputs):  # noqa: PTH113
            raise InputError(f"{name} is being read, and would be overwritten. Name another file.")
        if not is_replaceable(path, kind):
            raise InputError(f"{name} exists, and is not {output.description}. Name another file, or delete it.")
        if output.is_costly and path.suffix.lower() not in output.suffixes:
            content = "JSON lines" if output.suffixes[0] == ".jsonl" else "a web page"
            raise InputError(f"{name} would hold {content}. End its name with {output.suffixes[0]}.")
        if output.is_costly:
            tempfile.TemporaryFile(dir=next(folder for folder in path.resolve().parents if folder.exists())).close()
    except (OSError, RuntimeError) as error:  # the latter for a loop of links
        reason = getattr(error, "strerror", None) or error
        raise InputError(f"Cannot write {path}: {reason}. Name a file in a folder that you can write to.") from None


def is_replaceable(path: Path, kind: OutputKind) -> bool:
    """Return whether the path is free, empty, or an earlier output of this kind."""
    if not path.is_file() or not path.stat().st_size:
        return True
    if (signature := OUTPUTS[kind].signature) is None:
        return read_state("outputs", str(path.resolve())) == _fingerprint_output(path, kind)
    with path.open("rb") as file:
        return bool(re.search(signature, file.readline(LINE_BYTES) + file.read(HEAD_BYTES)))


def note_output(path: Path, kind: OutputKind) -> None:
    """Remember a file without a signature, so that the same command may replace it while it is unchanged."""
    if path.is_file():
        write_state("outputs", str(path.resolve()), _fingerprint_output(path, kind))


def _fingerprint_output(path: Path, kind: OutputKind) -> dict[str, str]:
    with path.open("rb") as file:
        return {"kind": kind, "sha256": hashlib.file_digest(file, "sha256").hexdigest()}


def write_output(path: Path, text: str, write: Callable[[Path, str], None] = write_atomically) -> None:
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        write(path, text)
    except OSError as error:
        raise InputError(f"{path}: {error.strerror}. Name a file that can be written.") from None
