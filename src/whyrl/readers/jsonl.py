"""JSON Lines: an object a line."""

import json
import re
from typing import Any

from whyrl.errors import InputError
from whyrl.files.header import MAX_CELLS
from whyrl.readers.log import Log
from whyrl.readers.source import Source, plain

DECODER = json.JSONDecoder(strict=False)
STEP_IN_PATH = re.compile(r"(?:step|iter(?:ation)?|completions|rollouts?)[_-]?(\d{1,9})(?!\d)", re.IGNORECASE)


def is_jsonl(source: Source) -> bool:
    """Whether nearly every line opens an object. The first may be torn, and any may be too long to see whole."""
    lines = [line.strip() for line in plain(source.head()).split("\n")[:200] if line.strip()]
    objects = [line for line in lines if re.match(r'\{\s*"', line)]
    return len(lines) > 1 and len(objects) >= max(0.9 * len(lines) - 1, 1) and "stream_name" not in objects[0][:20]


def read(source: Source) -> list[Log]:
    log = Log(source.path)
    damaged = []
    for number, line in enumerate(source.lines(), 1):
        if not (text := (plain(line) if "\x1b" in line else line).strip(" \t\n\0\ufeff")):
            continue
        if len(text) > MAX_CELLS and text.count(",") > MAX_CELLS:
            raise InputError(f"{source.path}, line {number}: more than the limit of {MAX_CELLS:,} values. Remove it.")
        try:
            record, end = DECODER.raw_decode(text)
        except (ValueError, RecursionError):
            damaged.append(number)
            # A restarted writer appends its first row to the torn one.
            record, end = _after_tear(text), len(text)
        if isinstance(record, dict):
            add_row(log, record)
        if text[end:].strip(" ,") and (record := _after_tear(text[end - 1 :])):
            add_row(log, record)
    if damaged:
        more = f" and {len(damaged) - 1} more" if damaged[1:] else ""
        log.notes.append(f"Skipped what is not whole JSON in {source.path.name}: line {damaged[0]}{more}.")
    return [log]


def add_row(log: Log, record: dict[str, Any]) -> None:
    """A dump of completions often has its step only in its path. verl names the file by the bare number."""
    if log.size == 0 and log.samples.step is None:
        if match := STEP_IN_PATH.search("/".join(log.path.parts[-2:])):
            log.samples.step = int(match[1])
        elif re.fullmatch(r"[0-9]{1,9}", log.path.stem) and "output" in record:
            log.samples.step = int(log.path.stem)
    log.add(record)


def _after_tear(text: str) -> dict[str, Any] | None:
    start = text.rfind('{"', 1)
    try:
        # An object that follows a colon, or lies in a list, is part of the torn row.
        return json.loads(text[start:]) if start > 0 and text[:start].rstrip()[-1:] not in ":[," else None
    except (ValueError, RecursionError):
        return None
