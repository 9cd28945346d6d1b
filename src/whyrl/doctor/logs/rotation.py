"""Join the parts of a rotated log, such as metrics.jsonl.2.gz and metrics.jsonl.1, with the file that goes on."""

import os
import re
from collections import defaultdict
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import dataclass
from functools import lru_cache
from itertools import pairwise
from pathlib import Path

from whyrl.doctor.logs import formats
from whyrl.doctor.logs.normalize import normalize
from whyrl.doctor.logs.source import STDIN, TOO_LARGE_FIX, Source, load_source, to_utf8_source
from whyrl.errors import InputError
from whyrl.files.text import check_size
from whyrl.formatting import counted

EXTENSION = r"\.(?:jsonl|ndjson|json|csv|tsv|log|out|err|txt)"
DATE = r"[-._](?P<date>(?:20\d\d[-_.]?[01]\d[-_.]?[0-3]\d|1\d{9})(?:[-_.:T ]?\d){0,16}Z?)"
MARK = rf"(?:\.(?P<number>\d{{1,3}})|{DATE})"  # A longer number is a job's or a process's.
MARK_LAST = re.compile(rf"(?P<stem>.+)(?P<extension>{EXTENSION}){MARK}(?:\.gz)?")
MARK_INSIDE = re.compile(rf"(?P<stem>.+?){MARK}(?P<extension>{EXTENSION})(?:\.gz)?")
HEAD_BYTES = 2**16
ATTEMPTS = 3


@dataclass(frozen=True)
class _Part:
    path: Path
    live: Path
    age: tuple[int, str]  # The oldest part sorts first.
    is_certain: bool  # Names such as train.1.log and train-20260301.log are also given to whole runs.


def is_rotated(path: Path) -> bool:
    return bool(MARK_LAST.fullmatch(path.name))


def find_candidates(live: Path) -> list[Path]:
    """Return the files beside a log whose names say that they may be parts of it."""
    stem = live.name.rpartition(".")[0]
    with suppress(OSError):
        names = os.listdir(live.parent) if stem else []  # noqa: PTH208 (a folder of rollouts has many names)
        parts = (_to_part(live.parent / name) for name in names if name.startswith(stem))
        return [part.path for part in parts if part and part.live == live and part.path.is_file()]
    return []


def find_parts(live: Path) -> list[Path]:
    """Return a log's files, oldest first. Just after a rotation, `live` itself may be missing."""
    candidates = find_candidates(live)
    return group_parts([*candidates, *[live] * live.is_file()]).get(live, [live]) if candidates else [live]


def group_parts(paths: Iterable[Path]) -> dict[Path, list[Path]]:
    """Return the files of each log, oldest first, under the name of its live file."""
    logs, families = {path: [path] for path in paths}, defaultdict(list)
    for path in logs:
        if part := _to_part(path):
            families[part.live].append(part)
    for live, parts in families.items():
        for chain in _split_launches(parts, live, has_live=live in logs):
            for path in chain:
                logs.pop(path, None)
                logs.pop(path.with_name(f"{path.name}.gz"), None)  # It is being compressed.
            is_latest = chain[-1] == live or (not live.is_file() and chain[-1] == _latest(parts, chain))
            logs[live if is_latest else chain[-1]] = chain
    return logs


def load_parts(live: Path, parts: list[Path] | None = None) -> tuple[Source, list[str]]:
    """Return the parts of a log as one text, since a later part may lack the header or the steps, and notes."""
    if live == STDIN:
        return load_source(live), []
    for _ in range(ATTEMPTS):
        parts = parts or find_parts(live)
        inodes = list(map(_inode, parts))
        if parts == [live]:
            return load_source(live), []
        joined = _join(live, parts)
        if None not in inodes and inodes == list(map(_inode, parts)):
            break
        parts = None  # The log was rotated while it was read.
    return joined


def _join(live: Path, parts: list[Path]) -> tuple[Source, list[str]]:
    texts, notes, size = list[bytes](), [], 0
    for part in reversed(parts):
        try:
            text = to_utf8_source(load_source(part)).data
            check_size(size + len(text), f"{part} with the later parts", TOO_LARGE_FIX)
        except InputError as error:
            if part == parts[-1] and part.exists():
                raise
            notes.append(f"Skipped the log up to and including {error}")
            break
        size += len(text)
        texts.append(text + b"\n" if texts and text and not text.endswith(b"\n") else text)
    if rotated := len(texts) - (parts[-1] == live):
        notes.append(f"Joined {counted(rotated, 'rotated part')} of {live.name}.")
    return Source(live, b"".join(reversed(texts))), notes


def _to_part(path: Path) -> _Part | None:
    if not (match := MARK_LAST.fullmatch(path.name) or MARK_INSIDE.fullmatch(path.name)):
        return None
    age = -int(match["number"] or 0), re.sub(r"\D", "", match["date"] or "")
    return _Part(path, path.with_name(match["stem"] + match["extension"]), age, match.re is MARK_LAST)


def _latest(parts: list[_Part], chain: list[Path]) -> Path:
    """Return the part that was the live file last. A chain that holds every part knows its own order."""
    newest = max(parts, key=lambda part: (part.age, part.path.suffix != ".gz")).path
    return chain[-1] if newest in chain else newest


def _split_launches(parts: list[_Part], live: Path, *, has_live: bool) -> list[list[Path]]:
    """Return the chains of files that go on from each other. A part whose steps start over is another run's."""
    if not has_live and any(part.age == (0, "") for part in parts):  # The numbers are those of ranks.
        return []
    names = {part.path.name for part in parts}
    kept = [
        part
        for part in sorted(parts, key=lambda part: part.age)
        if not (part.path.suffix == ".gz" and part.path.stem in names)
        and (part.is_certain or (has_live and _first_steps(part.path)))
    ]
    paths, ending = [part.path for part in kept], [live] * has_live
    starts = [steps[0] for path in [*reversed(paths), *ending] if (steps := _first_steps(path))]
    if len(starts) == len(paths + ending) and all(a < b for a, b in pairwise(starts)):
        paths.reverse()  # Some loggers give the newest part the highest number.
    chains: list[list[Path]] = []
    before: tuple[int, ...] = ()
    for path in paths + ending:
        steps = _first_steps(path)
        if not chains or (steps and len(before) > 1 and steps[0] <= before[0]):
            chains.append([])
        chains[-1].append(path)
        before = steps or before
    return chains


def _inode(path: Path) -> int | None:
    with suppress(OSError):
        return path.stat().st_ino
    return None


def _first_steps(path: Path) -> tuple[int, ...]:
    """Return the first two training steps in a file, or none if it does not number them."""
    with suppress(OSError, InputError):
        status = path.stat()
        return _read_first_steps(path, status.st_ino, status.st_size, status.st_mtime_ns)
    return ()


@lru_cache(maxsize=2**10)
def _read_first_steps(path: Path, *_version: int) -> tuple[int, ...]:
    data = load_source(path).data
    for text in dict.fromkeys([data[: data.find(b"\n", HEAD_BYTES) + 1] or data, data]):
        for log in formats.parse(Source(path, text)):
            for run in normalize(log, {}):
                if curves := [each for name, each in run.signals.items() if not name.startswith("eval/")]:
                    steps = run.signals.get("reward", curves[0]).steps[:2]
                    return tuple(steps.tolist()) if run.step_key and log.has_own_steps else ()
    return ()
