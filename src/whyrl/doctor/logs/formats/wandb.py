"""A W&B run on disk, run-<id>.wandb: `Record` messages in LevelDB's log format."""

import json
import struct
from collections.abc import Iterator
from dataclasses import replace
from functools import lru_cache
from typing import Any

from whyrl.doctor.logs.formats import console
from whyrl.doctor.logs.formats.protobuf import fields
from whyrl.doctor.logs.key_heuristics import step_rank
from whyrl.doctor.logs.raw_log import RawLog, dotted
from whyrl.doctor.logs.source import Source

MAGIC = b":W&B"
FILE_HEADER = 7
BLOCK = 32768
CHUNK = struct.Struct("<IHB")  # checksum, length, kind
WHOLE, FIRST, MIDDLE, LAST = 1, 2, 3, 4

# Field numbers, from wandb_internal.proto.
HISTORY, OUTPUT, CONFIG, OUTPUT_RAW, RUN = 2, 4, 5, 13, 17
RUN_CONFIG, OUTPUT_LINE = 4, 3
ITEM, KEY, NESTED_KEY, VALUE_JSON = 1, 1, 2, 16
VALUE_TAG = b"\x82\x01"  # how VALUE_JSON starts on the wire


def is_wandb(source: Source) -> bool:
    return source.data.startswith(MAGIC)


def read(source: Source) -> list[RawLog]:
    log = RawLog(source.path)
    printed: list[bytes] = []
    gaps: list[tuple[int, int]] = []
    for record in _records(source.data, log, gaps):
        try:
            _take(record, log, printed)
        except (ValueError, IndexError, TypeError, AttributeError, RecursionError):
            gaps.append((log.size, len(record)))
    log.lose_bytes(gaps, len(source.data))
    # The file also holds what the run printed, and so its crash.
    (screen,) = console.read(Source(source.path, b"".join(printed)))
    if not log.size:
        return [replace(screen, config=screen.config | log.config, notes=log.notes + screen.notes)]
    return [replace(log, crash=screen.crash, samples=screen.samples, framework=screen.framework)]


def _records(data: bytes, log: RawLog, gaps: list[tuple[int, int]]) -> Iterator[bytes]:
    """A record is cut into chunks where it crosses from one block to the next."""
    pieces: list[bytes] = []
    is_torn = False
    for block in range(0, len(data), BLOCK):
        position, end = block or FILE_HEADER, min(block + BLOCK, len(data))
        while position + CHUNK.size <= end:
            _, size, kind = CHUNK.unpack_from(data, position)
            start, position = position, position + CHUNK.size + size
            if position > end or not WHOLE <= kind <= LAST:
                is_torn = WHOLE <= kind <= LAST and position <= block + BLOCK
                # A writer may fill the rest of its last block with zeros.
                if not is_torn and (end < len(data) or start == block or any(data[start:end])):
                    gaps.append((log.size, end - start + sum(map(len, pieces))))
                pieces = []
                break
            if bool(pieces) == (kind in (WHOLE, FIRST)):  # a record has lost its end, or its start
                gaps.append((log.size, sum(map(len, pieces)) or size))
                pieces = []
                if kind in (MIDDLE, LAST):
                    continue
            pieces.append(data[start + CHUNK.size : position])
            if kind in (WHOLE, LAST):
                yield b"".join(pieces)
                pieces = []
    if is_torn or pieces:
        log.notes.append(f"{log.path.name} ends in the middle of a record, which was skipped.")


def _take(record: bytes, log: RawLog, printed: list[bytes]) -> None:
    for number, message in fields(record):
        if number == HISTORY:
            row = _items(message)
            # Logging a table or a timing moves W&B's own counter on, and makes a row of nothing else.
            if any(not key.startswith("_") and not step_rank(key) for key in row):
                log.add(row)
        elif number == CONFIG:
            log.config.update(dotted(_items(message)))
        elif number == RUN:
            log.config.update(dotted(_items(dict(fields(message)).get(RUN_CONFIG, b""))))
        elif number in (OUTPUT, OUTPUT_RAW):
            printed.append(b"" + dict(fields(message)).get(OUTPUT_LINE, b""))


def _items(message: bytes) -> dict[str, Any]:
    items = {}
    for number, item in fields(message):
        if number != ITEM:
            continue
        head, _, tail = item.rpartition(VALUE_TAG)
        if head and tail and tail[0] == len(tail) - 1 < 0x80:  # a short value, last in the item
            key, text = _key(head), tail[1:]
        else:
            key, text = _key.__wrapped__(item), dict(fields(item)).get(VALUE_JSON, b"null")
        try:
            items[key] = float(text)
        except ValueError:
            items[key] = json.loads(text)
    return items


@lru_cache(maxsize=2**12)
def _key(item: bytes) -> str:
    return "/".join(part.decode(errors="replace") for number, part in fields(item) if number in (KEY, NESTED_KEY))
