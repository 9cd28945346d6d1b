"""Parse a W&B run on disk, run-<id>.wandb, which holds `Record` messages in LevelDB's log format."""

import json
import struct
from collections.abc import Iterator
from dataclasses import replace
from functools import lru_cache
from typing import Any

from whyrl.doctor.logs.formats.console import parse_console
from whyrl.doctor.logs.formats.protobuf import decode_fields
from whyrl.doctor.logs.keys import step_rank
from whyrl.doctor.logs.raw_log import RawLog, flatten_config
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


def parse_wandb(source: Source) -> list[RawLog]:
    log = RawLog(source.path)
    printed: list[bytes] = []
    damaged_spans: list[tuple[int, int]] = []
    for record in _read_records(source.data, log, damaged_spans):
        try:
            _add_record(record, log, printed)
        except (ValueError, IndexError, TypeError, AttributeError, RecursionError):
            damaged_spans.append((log.size, len(record)))
    log.mark_damaged_bytes(damaged_spans, len(source.data))
    # The file also holds what the run printed, and so its crash.
    (console,) = parse_console(Source(source.path, b"".join(printed)))
    if not log.size:
        return [replace(console, config=console.config | log.config, notes=log.notes + console.notes)]
    return [replace(log, crash=console.crash, samples=console.samples, framework=console.framework)]


def add_history_row(log: RawLog, row: dict[str, Any]) -> None:
    # Logging a table or a timing moves W&B's own counter on, and makes a row of nothing else.
    if any(not key.startswith("_") and not step_rank(key) for key in row):
        log.add(row)


def _read_records(data: bytes, log: RawLog, damaged_spans: list[tuple[int, int]]) -> Iterator[bytes]:
    """Yield each record, joining the chunks into which it was cut where it crosses from one block to the next."""
    pieces: list[bytes] = []
    is_truncated = False
    for block in range(0, len(data), BLOCK):
        position, end = block or FILE_HEADER, min(block + BLOCK, len(data))
        while position + CHUNK.size <= end:
            _, size, kind = CHUNK.unpack_from(data, position)
            start, position = position, position + CHUNK.size + size
            if position > end or not WHOLE <= kind <= LAST:
                is_truncated = WHOLE <= kind <= LAST and position <= block + BLOCK
                # A writer may fill the rest of its last block with zeros.
                if not is_truncated and (end < len(data) or start == block or any(data[start:end])):
                    damaged_spans.append((log.size, end - start + sum(map(len, pieces))))
                pieces = []
                break
            if bool(pieces) == (kind in (WHOLE, FIRST)):  # a record has lost its end, or its start
                damaged_spans.append((log.size, sum(map(len, pieces)) or size))
                pieces = []
                if kind in (MIDDLE, LAST):
                    continue
            pieces.append(data[start + CHUNK.size : position])
            if kind in (WHOLE, LAST):
                yield b"".join(pieces)
                pieces = []
    if is_truncated or pieces:
        log.notes.append(f"{log.path.name} ends in the middle of a record, which was skipped.")


def _add_record(record: bytes, log: RawLog, printed: list[bytes]) -> None:
    for number, message in decode_fields(record):
        if number == HISTORY:
            add_history_row(log, _decode_items(message))
        elif number == CONFIG:
            log.config.update(flatten_config(_decode_items(message)))
        elif number == RUN:
            log.config.update(flatten_config(_decode_items(dict(decode_fields(message)).get(RUN_CONFIG, b""))))
        elif number in (OUTPUT, OUTPUT_RAW):
            printed.append(b"" + dict(decode_fields(message)).get(OUTPUT_LINE, b""))  # TypeError unless it is bytes


def _decode_items(message: bytes) -> dict[str, Any]:
    """Decode a list of keys with JSON values. Keys repeat in every row, so their decoding is cached."""
    items = {}
    for number, item in decode_fields(message):
        if number != ITEM:
            continue
        head, _, tail = item.rpartition(VALUE_TAG)
        if head and tail and tail[0] == len(tail) - 1 < 0x80:  # a short value, last in the item
            key, text = _decode_key(head), tail[1:]
        else:
            key, text = _decode_key.__wrapped__(item), dict(decode_fields(item)).get(VALUE_JSON, b"null")
        try:
            items[key] = float(text)
        except ValueError:
            items[key] = json.loads(text)
    return items


@lru_cache(maxsize=2**12)
def _decode_key(item: bytes) -> str:
    parts = (part for number, part in decode_fields(item) if number in (KEY, NESTED_KEY))
    return "/".join(part.decode(errors="replace") for part in parts)
