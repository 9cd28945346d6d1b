"""This is the patched code's side of an isolated run. It serves the tests' requests from a sandbox without them."""

import builtins
import copy
import importlib
import inspect
import io
import math
import operator
import sys
import threading
from types import ModuleType
from typing import Any

from .values import Exchange, JsonChannel

# Each reads the plain value of a subclass's instance without asking the subclass.
BASES = {
    int: lambda value: int.__add__(value, 0),
    float: lambda value: float.__mul__(value, 1.0),
    str: lambda value: "".join(str.__iter__(value)),
    bytes: lambda value: bytes(bytes.__iter__(value)),
    tuple: lambda value: tuple(tuple.__iter__(value)),
    frozenset: lambda value: frozenset(frozenset.__iter__(value)),
}  # type: dict
CONTAINERS = {
    list: list.copy,
    dict: lambda value: dict(dict.items(value)),
    set: lambda value: set(set.__iter__(value)),
}  # type: dict


def load(name: str, path: list) -> ModuleType:
    sys.path[:] = path
    return importlib.import_module(name)


def exports(module: ModuleType) -> list:
    """Return the names that `import *` binds, except those of modules."""
    public = [name for name, value in vars(module).items() if name[0] != "_" and not isinstance(value, ModuleType)]
    return list(getattr(module, "__all__", public))


OPERATIONS = {
    **vars(math),
    **vars(builtins),
    **vars(operator),
    "load": load,
    "exports": exports,
    "call": lambda function, arguments, named: function(*arguments, **named),
    "copy": copy.copy,
    "deepcopy": copy.deepcopy,
    "enter": lambda manager: manager.__enter__(),
    "exit": lambda manager, error: manager.__exit__(error and type(error), error, None),
}  # type: dict


class PatchWorker:
    def __init__(self) -> None:
        self.channel = JsonChannel()
        self.objects = {}  # type: dict
        self.callbacks = {}  # type: dict
        self.exporting = []  # type: list
        self.lock = threading.RLock()  # The patched code may call back from several threads.
        self.printed = [io.TextIOWrapper(io.BytesIO(), "utf-8", "replace", write_through=True) for _ in range(2)]
        sys.stdout, sys.stderr = self.printed

    def export(self, value: Any, exchange: Exchange) -> list:
        kind, handle = type(value), id(value)
        self.objects[handle] = value
        for number, callback in self.callbacks.items():
            if callback is value:
                return ["callback", number]
        if issubclass(kind, type) and vars(builtins).get(value.__name__, self) is value:
            return ["builtin", value.__name__]
        if issubclass(kind, type) and issubclass(value, BaseException):
            bases = [exchange.encode(base) for base in value.__bases__ if issubclass(base, BaseException)]
            return ["error class", handle, value.__module__, value.__name__, bases]
        if issubclass(kind, BaseException):
            return ["error", handle, exchange.encode(kind), exchange.encode(value.args), str(value)]
        for base, plain in BASES.items():
            if issubclass(kind, base):
                return ["derived", handle, exchange.encode(plain(value))]
        for base, plain in CONTAINERS.items():
            if issubclass(kind, base):
                is_inside_itself = handle in self.exporting
                self.exporting.append(handle)
                content = Exchange(self).encode(base() if is_inside_itself else plain(value))
                self.exporting.pop()
                return ["container", handle, content]
        return ["object", handle]

    def adopt(self, exchange: Exchange, tag: str, key: Any, *rest: Any) -> Any:
        if tag == "builtin":
            return vars(builtins)[key]
        if tag == "error":
            return exchange.decode(key)(*exchange.decode(rest[0]))
        if tag == "callback":
            return self.callbacks.setdefault(key, self.callback_stub(key, *rest))
        return self.objects[key]

    def callback_stub(self, number: int, name: str, parameters: list) -> Any:
        """Return a function that has the name and the parameters of a test's callback, and calls it."""

        def function(*arguments: Any, **named: Any) -> Any:
            return self.call_back(number, arguments, named)

        function.__name__ = name
        vars(function)["__signature__"] = inspect.Signature(
            [
                inspect.Parameter(label, kind, default=None if is_optional else inspect.Parameter.empty)
                for label, kind, is_optional in parameters
            ]
        )
        return function

    def call_back(self, number: int, arguments: tuple, named: dict) -> Any:
        exchange = Exchange(self)
        with self.lock:
            self.send("callback", exchange.encode((number, arguments, named)))
            kind, data = self.serve()
        if kind == "raise":
            raise exchange.decode(data)
        return exchange.decode(data)

    def send(self, kind: str, data: Any) -> None:
        self.channel.send([kind, data, [stream.buffer.getvalue().decode(errors="replace") for stream in self.printed]])
        for stream in self.printed:
            stream.seek(0)
            stream.truncate()

    def serve(self) -> list:
        """Answer requests until the result of a callback arrives."""
        while True:
            message = self.channel.receive()
            if message[0] in ("return", "raise"):
                return list(message)
            exchange = Exchange(self)
            arguments = exchange.decode(message[1])
            given = tuple(exchange.containers) if message[0] == "call" else ()
            try:
                kind, result = "return", OPERATIONS[message[0]](*arguments)
            except BaseException as error:
                kind, result = "raise", error
            self.send(kind, (exchange if message[0] == "call" else Exchange(self)).encode((result, given)))


if __name__ == "__main__":
    PatchWorker().serve()
