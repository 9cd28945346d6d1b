"""Read the scalars and the Trainer's arguments from a TensorBoard file, a series of length-prefixed `Event`
messages."""

import json
import re
import struct
from collections.abc import Iterator
from contextlib import suppress

from whyrl.doctor.logs.formats.protobuf import decode_fields
from whyrl.doctor.logs.raw_log import RawLog, flatten_config
from whyrl.doctor.logs.source import Source

# Field numbers, from TensorFlow's event.proto, summary.proto and tensor.proto.
EVENT_STEP, EVENT_SUMMARY = 2, 5
VALUE_TAG, VALUE_SIMPLE, VALUE_TENSOR = 1, 2, 8
TENSOR_TYPE, TENSOR_CONTENT, TENSOR_FLOAT, TENSOR_DOUBLE, TENSOR_STRING = 1, 4, 5, 6, 8
STRUCT_FORMATS = {1: "<f", 2: "<d", 3: "<i", 9: "<q"}  # by the tensor's type

FLOAT = struct.Struct("<f")
LENGTH = struct.Struct("<Q")
HEADER_BYTES, FOOTER_BYTES = 12, 4  # the length and its checksum; the data's checksum
WALL_TIME_BYTES = 9  # an event starts with its wall time: a byte of tag and a double
FIRST_TAGS = b"\x09\x10\x1a\x2a"  # of the wall time, or else of the step, the version or the summary
NEXT_EVENT = re.compile(rb"(?s)(?:[^\0].|\0[^\0])\0{6}.{4}\x09")  # a length below 64 KiB, its checksum, a wall time

Scalar = tuple[int, str, float]


def is_tensorboard(source: Source) -> bool:
    return b"brain.Event:" in source.data[:64]


def parse_tensorboard(source: Source) -> list[RawLog]:
    log = RawLog(source.path)
    row: dict[str, float] = {}
    damaged_spans: list[tuple[int, int]] = []
    for step, tag, value in _read_scalars(source.data, log, damaged_spans):
        # An event holds one scalar; those logged together become a row again.
        if step != row.get("step") or tag in row or tag.endswith("train_runtime"):
            log.add(row)
            row = {"step": step}
        if tag != "step":
            row[tag] = value
    log.add(row)
    log.mark_damaged_bytes(damaged_spans, len(source.data))
    return [log]


def _read_scalars(data: bytes, log: RawLog, damaged_spans: list[tuple[int, int]]) -> Iterator[Scalar]:
    """Yield the step, tag and value of each scalar. After damage, record its span and resume at the next event."""
    # Nearly every event is a wall time, a step, a tag and a float. What lies between the first and the last is
    # looked up in two parts, so that each distinct tag and each step is decoded only once.
    tags: dict[bytes, str] = {}
    step, step_bytes = 0, b"\xff"
    position = 0
    while position + HEADER_BYTES <= len(data):
        start = position + HEADER_BYTES
        end = start + LENGTH.unpack_from(data, position)[0]
        position = end + FOOTER_BYTES
        is_event = end > start and data[start : start + 1] in FIRST_TAGS
        if position > len(data) or not is_event:
            resumed = NEXT_EVENT.search(data, start - HEADER_BYTES + 1)
            if is_event and not resumed:
                log.notes.append(f"{log.path.name} ends in the middle of an event, which was skipped.")
                break
            position = resumed.start() if resumed else len(data)
            damaged_spans.append((log.size + 1, position - start + HEADER_BYTES))
            continue
        step_start = start + WALL_TIME_BYTES
        if data.startswith(step_bytes, step_start) and (tag := tags.get(data[step_start + len(step_bytes) : end - 4])):
            yield step, tag, FLOAT.unpack_from(data, end - 4)[0]
            continue
        try:
            scalars = list(_decode_event(data[start:end], log))
        except (ValueError, IndexError, TypeError, AttributeError, struct.error):
            # The damage may be in the length, and then whole events lie within this one.
            position = resumed.start() if (resumed := NEXT_EVENT.search(data, start, position)) else position
            damaged_spans.append((log.size + 1, position - start + HEADER_BYTES))
            continue
        yield from scalars
        middle = data[step_start : end - 4]
        if len(scalars) == 1 and middle.endswith(scalars[0][1].encode() + b"\x15") and middle.startswith(b"\x10"):
            step, tag, _ = scalars[0]
            step_bytes = middle[: 1 + max((step.bit_length() + 6) // 7, 1)]
            tags[middle[len(step_bytes) :]] = tag


def _decode_event(message: bytes, log: RawLog) -> Iterator[Scalar]:
    event = dict(decode_fields(message))
    step = event.get(EVENT_STEP, 0) + 0  # raises TypeError if damage has made it bytes
    for _, entry in decode_fields(event.get(EVENT_SUMMARY, b"")):
        value = dict(decode_fields(entry))
        tag = value.get(VALUE_TAG, b"").decode(errors="replace")
        tensor = dict(decode_fields(value.get(VALUE_TENSOR, b"")))
        packed = tensor.get(TENSOR_CONTENT) or tensor.get(TENSOR_FLOAT) or tensor.get(TENSOR_DOUBLE)
        form = STRUCT_FORMATS.get(tensor.get(TENSOR_TYPE, 0))
        if VALUE_SIMPLE in value:
            yield step, tag, FLOAT.unpack(value[VALUE_SIMPLE])[0]
        elif packed and form and len(packed) == struct.calcsize(form):
            yield step, tag, struct.unpack(form, packed)[0]
        elif tag.startswith(("args/", "config/")) and TENSOR_STRING in tensor:
            with suppress(ValueError, RecursionError):
                log.config.update(flatten_config(json.loads(tensor[TENSOR_STRING])))
