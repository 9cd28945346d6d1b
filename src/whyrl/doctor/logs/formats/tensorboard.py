"""TensorBoard event files: length-prefixed `Event` messages, of which the scalars and the Trainer's arguments count."""

import json
import re
import struct
from collections.abc import Iterator
from contextlib import suppress

from whyrl.doctor.logs.formats.protobuf import fields
from whyrl.doctor.logs.raw_log import RawLog, dotted
from whyrl.doctor.logs.source import Source

# Field numbers, from TensorFlow's event.proto, summary.proto and tensor.proto.
EVENT_STEP, EVENT_SUMMARY = 2, 5
VALUE_TAG, VALUE_SIMPLE, VALUE_TENSOR = 1, 2, 8
TENSOR_TYPE, TENSOR_CONTENT, TENSOR_FLOAT, TENSOR_DOUBLE, TENSOR_STRING = 1, 4, 5, 6, 8
FORMATS = {1: "<f", 2: "<d", 3: "<i", 9: "<q"}  # by the tensor's type

FLOAT = struct.Struct("<f")
LENGTH = struct.Struct("<Q")
HEADER, FOOTER = 12, 4  # the length and its checksum; the data's checksum
CLOCK = 9  # an event starts with its wall time: a byte of tag and a double
FIRST_TAGS = b"\x09\x10\x1a\x2a"  # of the wall time, or else of the step, the version or the summary
NEXT_EVENT = re.compile(rb"(?s)(?:[^\0].|\0[^\0])\0{6}.{4}\x09")  # a length below 64 KiB, its checksum, a wall time

Scalar = tuple[int, str, float]


def is_events(source: Source) -> bool:
    return b"brain.Event:" in source.data[:64]


def read(source: Source) -> list[RawLog]:
    log = RawLog(source.path)
    row: dict[str, float] = {}
    gaps: list[tuple[int, int]] = []
    for step, tag, value in _scalars(source.data, log, gaps):
        # An event holds one scalar; those logged together become a row again.
        if step != row.get("step") or tag in row or tag.endswith("train_runtime"):
            log.add(row)
            row = {"step": step}
        if tag != "step":
            row[tag] = value
    log.add(row)
    log.lose_bytes(gaps, len(source.data))
    return [log]


def _scalars(data: bytes, log: RawLog, gaps: list[tuple[int, int]]) -> Iterator[Scalar]:
    # Nearly every event is a wall time, a step, a tag and a float. What lies between the first and the last is
    # looked up in two parts, so that each distinct tag and each step is decoded only once.
    tags: dict[bytes, str] = {}
    step, step_bytes = 0, b"\xff"
    position = 0
    while position + HEADER <= len(data):
        start = position + HEADER
        end = start + LENGTH.unpack_from(data, position)[0]
        position = end + FOOTER
        is_event = end > start and data[start : start + 1] in FIRST_TAGS
        if position > len(data) or not is_event:
            resumed = NEXT_EVENT.search(data, start - HEADER + 1)
            if is_event and not resumed:
                log.notes.append(f"{log.path.name} ends in the middle of an event, which was skipped.")
                break
            position = resumed.start() if resumed else len(data)
            gaps.append((log.size + 1, position - start + HEADER))
            continue
        if data.startswith(step_bytes, start + CLOCK) and (
            tag := tags.get(data[start + CLOCK + len(step_bytes) : end - 4])
        ):
            yield step, tag, FLOAT.unpack_from(data, end - 4)[0]
            continue
        try:
            scalars = list(_event(data[start:end], log))
        except (ValueError, IndexError, TypeError, AttributeError, struct.error):
            # The damage may be in the length, and then whole events lie within this one.
            position = resumed.start() if (resumed := NEXT_EVENT.search(data, start, position)) else position
            gaps.append((log.size + 1, position - start + HEADER))
            continue
        yield from scalars
        middle = data[start + CLOCK : end - 4]
        if len(scalars) == 1 and middle.endswith(scalars[0][1].encode() + b"\x15") and middle.startswith(b"\x10"):
            step, tag, _ = scalars[0]
            step_bytes = middle[: 1 + max((step.bit_length() + 6) // 7, 1)]
            tags[middle[len(step_bytes) :]] = tag


def _event(message: bytes, log: RawLog) -> Iterator[Scalar]:
    event = dict(fields(message))
    step = event.get(EVENT_STEP, 0) + 0
    for _, entry in fields(event.get(EVENT_SUMMARY, b"")):
        value = dict(fields(entry))
        tag = value.get(VALUE_TAG, b"").decode(errors="replace")
        tensor = dict(fields(value.get(VALUE_TENSOR, b"")))
        packed = tensor.get(TENSOR_CONTENT) or tensor.get(TENSOR_FLOAT) or tensor.get(TENSOR_DOUBLE)
        if VALUE_SIMPLE in value:
            yield step, tag, FLOAT.unpack(value[VALUE_SIMPLE])[0]
        elif packed and (form := FORMATS.get(tensor.get(TENSOR_TYPE, 0))) and len(packed) == struct.calcsize(form):
            yield step, tag, struct.unpack(form, packed)[0]
        elif tag.startswith(("args/", "config/")) and TENSOR_STRING in tensor:
            with suppress(ValueError, RecursionError):
                log.config.update(dotted(json.loads(tensor[TENSOR_STRING])))
