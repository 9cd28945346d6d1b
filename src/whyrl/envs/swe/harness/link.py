"""This is the tests' side of an isolated run. The repository's modules are imported only in another sandbox."""

import builtins
import inspect
import sys
import threading
from contextlib import suppress
from importlib.machinery import ModuleSpec
from pathlib import Path
from types import FunctionType, MethodType
from typing import Any

from . import proxies
from .proxies import IsolationError
from .values import Exchange, JsonChannel

# An exception of the framework's own could end a test early without failing it.
FRAMEWORKS = ("unittest", "pytest", "_pytest", "pluggy", "_whyrl")


class WorkerLink:
    """This connection also finds and loads the repository's modules. It trusts nothing that the other side sends."""

    def __init__(self, channel: JsonChannel, config: dict) -> None:
        self.channel, self.lock, self.root = channel, threading.RLock(), Path.cwd()
        self.local = {str(self.root / path) for path in config["test_code"]}
        self.requests_left = config["max_requests"]
        self.exports = config["exports"]  # `import *` binds these with the reference fix. A patch cannot add any.
        self.objects = {}  # type: dict
        self.handles = {}  # type: dict
        self.callbacks = []  # type: list
        proxies.link = self

    def find_spec(self, name: str, path: Any = None, target: Any = None) -> Any:
        finders = [finder for finder in sys.meta_path if finder is not self and hasattr(finder, "find_spec")]
        found = next(filter(None, (finder.find_spec(name, path, target) for finder in finders)), None)
        if not found or not found.origin or found.origin in self.local or self.root not in Path(found.origin).parents:
            return found
        spec = ModuleSpec(name, self, origin=found.origin)  # type: ignore[arg-type]
        spec.submodule_search_locations, spec.has_location = found.submodule_search_locations, True
        return spec

    def create_module(self, spec: ModuleSpec) -> Any:
        return proxies.RemoteModule(spec.name)

    def exec_module(self, module: Any) -> None:
        loaded = self.ask("load", module.__name__, list(map(str, sys.path)))
        self.keep(self.handles[id(loaded)][0], module)

    def exported(self, module: Any) -> list:
        names = self.ask("exports", module)
        return [name for name in self.exports.setdefault(module.__name__, names) if name in names]

    def keep(self, handle: int, value: Any) -> Any:
        self.objects[handle], self.handles[id(value)] = value, (handle, value)
        return value

    def holds(self, value: Any) -> bool:
        return id(value) in self.handles

    def can_send(self, value: Any) -> bool:
        with suppress(IsolationError):
            Exchange(self).encode(value)
            return True
        return False

    def export(self, value: Any, exchange: Exchange) -> list:
        if self.holds(value):
            return ["object", self.handles[id(value)][0]]
        name = getattr(value, "__name__", "")
        if vars(builtins).get(name) is value:
            return ["builtin", name]
        if isinstance(value, BaseException):
            return ["error", exchange.encode(type(value)), exchange.encode(value.args)]
        if type(value) not in (FunctionType, MethodType):
            raise IsolationError(type(value))
        if value not in self.callbacks:
            self.callbacks.append(value)
        parameters = inspect.signature(value).parameters.values()
        described = [[each.name, each.kind, each.default is not each.empty] for each in parameters]
        return ["callback", self.callbacks.index(value), value.__name__, described]

    def adopt(self, exchange: Exchange, tag: str, key: Any, *rest: Any) -> Any:
        if tag == "callback":
            return self.callbacks[key]
        if tag == "builtin":
            if not isinstance(vars(builtins)[key], type):
                raise IsolationError(key)
            return vars(builtins)[key]
        if tag == "error class":
            created = error_class(rest[0], rest[1], tuple(map(exchange.decode, rest[2])))  # type: Any
        elif tag == "error":
            created = error(exchange.decode(rest[0]), exchange.decode(rest[1]), rest[2])
        elif tag == "derived":
            plain = exchange.decode(rest[0])
            created = proxies.DERIVED[type(plain)](plain)
        elif tag == "container":
            content = Exchange(self).decode(rest[0])
            base = type(content)
            created = self.objects[key] if key in self.objects else proxies.CONTAINERS[base]()
            base.clear(created)
            base.__init__(created, content)
        else:
            created = proxies.Proxy()
        return self.objects[key] if key in self.objects else self.keep(key, created)

    def ask(self, operation: str, *arguments: Any) -> Any:
        with self.lock:
            exchange = Exchange(self)
            kind, data = self.request([operation, exchange.encode(arguments)])
            while kind == "callback":
                kind, data = self.request(self.call_back(data))
            try:  # Only a call may change its arguments. A comparison must not rewrite the expected value.
                result = (exchange if operation == "call" else Exchange(self)).decode(data)[0]
            except Exception as cause:
                raise IsolationError("a garbled reply") from cause
        if kind == "raise":
            raise result
        return result

    def request(self, message: list) -> tuple:
        self.requests_left -= 1
        if self.requests_left < 0:
            raise IsolationError("too many requests")
        self.channel.send(message)
        try:
            kind, data, (output, errors) = self.channel.receive()
            sys.stdout.write(output)
            sys.stderr.write(errors)
        except Exception as cause:
            raise IsolationError("no reply") from cause
        return kind, data

    def call_back(self, data: Any) -> list:
        """Call a function that a test gave to the patched code, which can do nothing else with it."""
        exchange = Exchange(self)
        try:
            number, arguments, named = exchange.decode(data)
            return ["return", exchange.encode(self.callbacks[number](*arguments, **named))]
        except AssertionError:
            raise
        except Exception as raised:
            return ["raise", exchange.encode(raised)]


def error_class(module: str, name: str, bases: tuple) -> type:
    """Return a library's exception class if the tests have it too, or else one with the same name and bases."""
    loaded = sys.modules.get(module)
    known = vars(loaded).get(name) if loaded and module.partition(".")[0] not in FRAMEWORKS else None
    if isinstance(known, type) and issubclass(known, Exception) and known.__module__ == module:
        return known
    if not all(issubclass(base, BaseException) for base in bases):
        raise IsolationError(name)
    return type(name, (*bases, proxies.RemoteError), {"__module__": module, "__str__": proxies.RemoteError.__str__})


def error(kind: Any, arguments: tuple, text: str) -> BaseException:
    if not issubclass(kind, BaseException):
        raise IsolationError(kind)
    created = kind.__new__(kind, *arguments)  # type: BaseException
    with suppress(Exception):
        created.__init__(*arguments)  # type: ignore[misc]
    created.args, vars(created)["_text"] = arguments, text
    return created
