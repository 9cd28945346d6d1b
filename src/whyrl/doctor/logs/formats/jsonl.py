"""JSON Lines: an object a line."""

import json
import re
from typing import Any

from whyrl.doctor.logs.raw_log import RawLog
from whyrl.doctor.logs.source import Source, plain
from whyrl.errors import InputError
from whyrl.files.header import MAX_CELLS

DECODER = json.JSONDecoder(strict=False)
BETWEEN_ROWS = re.compile(r"[\s,\[\]\0]*")
ROW = re.compile(r"""^\{|["']: ?-?\d|(?:reward|step)\W{1,3}\d|^[-\d.]+,""", re.IGNORECASE)  # unlike a message
STEP_IN_PATH = re.compile(r"(?:step|iter(?:ation)?|completions|rollouts?)[_-]?(\d{1,9})(?!\d)", re.IGNORECASE)


def is_jsonl(source: Source) -> bool:
    """Whether nearly every line opens an object. The first may be torn, and any may be too long to see whole."""
    lines = [line.strip() for line in plain(source.head()).split("\n")[:200] if line.strip()]
    objects = [line for line in lines if re.match(r'\{\s*"', line)]
    return len(lines) > 1 and len(objects) >= max(0.9 * len(lines) - 1, 1) and "stream_name" not in objects[0][:20]


def read(source: Source) -> list[RawLog]:
    log = RawLog(source.path)
    skipped = []
    for number, line in enumerate(source.lines(), 1):
        if not (text := (plain(line) if "\x1b" in line else line).strip(" \t\n\0\ufeff")):
            continue
        if len(text) > MAX_CELLS and text.count(",") > MAX_CELLS:
            raise InputError(f"{source.path}, line {number}: more than the limit of {MAX_CELLS:,} values. Remove it.")
        if rest := _add_objects(log, text):
            skipped.append(number)
            log.lose(bool(ROW.search(rest)))
            # A restarted writer appends its first row to the torn one.
            if record := _after_tear(rest):
                add_row(log, record)
    if skipped:
        more = f" and {len(skipped) - 1:,} more" if skipped[1:] else ""
        log.notes.append(f"Skipped what is not a whole JSON object in {source.path.name}: line {skipped[0]}{more}.")
    return [log]


def _add_objects(log: RawLog, text: str) -> str:
    """Add each object that the line starts with, and return the rest of it."""
    position = 0
    while (gap := BETWEEN_ROWS.match(text, position)) and (position := gap.end()) < len(text):
        try:
            record, end = DECODER.raw_decode(text, position)
        except (ValueError, RecursionError):
            break
        if not isinstance(record, dict):
            break
        add_row(log, record)
        position = end
    return text[position:]


def add_row(log: RawLog, record: dict[str, Any]) -> None:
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
