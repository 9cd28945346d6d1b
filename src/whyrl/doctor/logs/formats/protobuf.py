"""Decode just enough of the protocol buffer wire format to read TensorBoard and W&B files.

With the shortcuts in those two parsers, this is faster than the `protobuf` library.
"""

from collections.abc import Iterator
from typing import Any

VARINT, FIXED_64, LENGTH_DELIMITED, FIXED_32 = 0, 1, 2, 5


def decode_fields(message: bytes) -> Iterator[tuple[int, Any]]:
    """Yield each field's number and value: an int for a varint, else bytes. Damage raises ValueError or IndexError."""
    position, end = 0, len(message)
    while position < end:
        tag = message[position]
        if tag & 0x87 == LENGTH_DELIMITED and (size := message[position + 1]) < 0x80:  # by far the commonest case
            position += 2 + size
            yield tag >> 3, message[position - size : position]
            continue
        tag, position = _decode_varint(message, position)
        wire_type = tag & 7
        if wire_type == VARINT:
            value, position = _decode_varint(message, position)
            yield tag >> 3, value
            continue
        if wire_type == LENGTH_DELIMITED:
            size, position = _decode_varint(message, position)
        elif wire_type in (FIXED_32, FIXED_64):
            size = 4 if wire_type == FIXED_32 else 8
        else:
            raise ValueError(f"unknown wire type {wire_type}")
        yield tag >> 3, message[position : position + size]
        position += size


def _decode_varint(data: bytes, position: int) -> tuple[int, int]:
    """Return the number at `position`, and the position after it."""
    value = data[position]
    if value < 0x80:
        return value, position + 1
    value &= 0x7F
    for shift in range(7, 70, 7):
        position += 1
        byte = data[position]
        value |= (byte & 0x7F) << shift
        if byte < 0x80:
            return value, position + 1
    raise ValueError("a varint of more than ten bytes")
