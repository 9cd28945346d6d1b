"""Values pass as JSON between the tests and the patched code. Decoding builds only the types that are listed here."""

import collections
import datetime
import json
import os
from decimal import Decimal
from fractions import Fraction
from pathlib import PosixPath
from typing import Any

DAY, CLOCK = ("year", "month", "day"), ("hour", "minute", "second", "microsecond", "tzinfo")


def fields(*names: str) -> Any:
    return lambda value: [getattr(value, name) for name in names]


# Each gives the arguments from which its type builds the value again.
IMMUTABLE = {
    complex: fields("real", "imag"),
    range: fields("start", "stop", "step"),
    slice: fields("start", "stop", "step"),
    Fraction: fields("numerator", "denominator"),
    Decimal: lambda value: [str(value)],
    PosixPath: lambda value: [str(value)],
    datetime.date: fields(*DAY),
    datetime.time: fields(*CLOCK),
    datetime.datetime: fields(*DAY, *CLOCK),
    datetime.timedelta: fields("days", "seconds", "microseconds"),
    datetime.timezone: lambda value: list(value.__getinitargs__()),
}  # type: dict
# Each gives the arguments that build an empty one.
MUTABLE = {
    **dict.fromkeys((list, set, dict, bytearray, collections.OrderedDict, collections.Counter), fields()),
    collections.defaultdict: fields("default_factory"),
    collections.deque: lambda value: [(), value.maxlen],
}  # type: dict
NAMED = {kind.__name__: kind for kind in (*IMMUTABLE, *MUTABLE, tuple, frozenset)}


class Exchange:
    """An exchange is a request and its reply. Both sides number its containers alike, to carry changes back.

    `side` has `export` and `adopt`, which handle everything that is not a plain value.
    """

    def __init__(self, side: Any) -> None:
        self.side = side
        self.containers = []  # type: list
        self.numbers = {}  # type: dict
        self.sent = set()  # type: set

    def number(self, container: Any) -> int:
        if id(container) not in self.numbers:
            self.numbers[id(container)] = len(self.containers)
            self.containers.append(container)
        return int(self.numbers[id(container)])

    def encode(self, value: Any) -> Any:
        kind = type(value)
        if value is None or kind in (bool, float, str):
            return value
        if kind is int:
            return value if value.bit_length() < 64 else ["int", hex(value)]
        if kind is bytes:
            return ["bytes", value.hex()]
        if kind in (tuple, frozenset):
            return [kind.__name__, *map(self.encode, value)]
        if kind in IMMUTABLE and type(getattr(value, "tzinfo", None)) in (type(None), datetime.timezone):
            return [kind.__name__, *map(self.encode, IMMUTABLE[kind](value))]
        if kind not in MUTABLE:
            return self.side.export(value, self)
        number = self.number(value)
        if number in self.sent:
            return ["again", number]
        self.sent.add(number)
        made = self.encode(tuple(MUTABLE[kind](value)))
        return [kind.__name__, number, made, *map(self.encode, value.items() if isinstance(value, dict) else value)]

    def decode(self, data: Any) -> Any:
        if type(data) is not list:
            return data
        tag, *rest = data
        if tag == "int":
            return int(rest[0], 16)
        if tag == "bytes":
            return bytes.fromhex(rest[0])
        if tag == "again":
            return self.containers[rest[0]]
        if tag not in NAMED:
            return self.side.adopt(self, tag, *rest)
        kind = NAMED[tag]
        if kind not in MUTABLE:
            parts = list(map(self.decode, rest))
            return kind(*parts) if kind in IMMUTABLE else kind(parts)
        if rest[0] == len(self.containers):
            self.number(kind(*self.decode(rest[1])))
        container, items = self.containers[rest[0]], list(map(self.decode, rest[2:]))
        container.clear()
        if isinstance(container, dict):
            for key, item in items:
                container[key] = item
        else:
            (container.update if isinstance(container, set) else container.extend)(items)
        return container


class JsonChannel:
    """A channel takes over standard input and output for lines of JSON. Anything printed later is discarded."""

    def __init__(self) -> None:
        self.reader, self.writer = os.fdopen(os.dup(0), "rb"), os.fdopen(os.dup(1), "wb")
        nowhere = os.open(os.devnull, os.O_RDWR)
        os.dup2(nowhere, 0)
        os.dup2(nowhere, 1)

    def send(self, message: Any) -> None:
        self.writer.write(json.dumps(message).encode() + b"\n")
        self.writer.flush()

    def receive(self) -> Any:
        return json.loads(self.reader.readline().decode())
