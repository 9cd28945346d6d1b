"""The tests hold these proxies in place of the patched code's objects. `link` connects to the process that has them."""

from functools import partial
from types import ModuleType
from typing import Any

from . import decoys

FORWARDED = (
    *("getitem", "setitem", "delitem", "setattr", "delattr", "len", "iter", "next", "reversed", "hash", "bool", "dir"),
    *("int", "float", "complex", "bytes", "index", "round", "floor", "ceil", "trunc", "neg", "pos", "abs", "invert"),
    *("enter", "copy", "iadd", "isub", "imul", "ior", "iand"),
)
BINARY = ("add", "sub", "mul", "matmul", "truediv", "floordiv", "mod", "divmod", "pow", "lshift", "rshift", "xor")
link = None  # type: Any


class IsolationError(BaseException):
    """The test needs something that cannot pass between two processes. No `except Exception` may hide that."""


def operate(name: str, *operands: Any) -> Any:
    """Apply an operator remotely, or leave it to an operand that exists only here, such as `pytest.approx`."""
    if not all(map(link.can_send, operands)):
        return NotImplemented
    return link.ask(name, *operands)


class RemoteObject:
    """The patched code answers this object's comparisons, so they are made among decoys."""

    def __getattr__(self, name: str) -> Any:
        return link.ask("getattr", self, name)

    def __eq__(self, other: Any) -> Any:
        if isinstance(other, RemoteObject) or not link.can_send(other):
            return operate("eq", self, other)
        return decoys.ask_among_decoys(partial(link.ask, "eq", self), other)

    def __ne__(self, other: Any) -> Any:
        if isinstance(other, RemoteObject) or not link.can_send(other):
            return operate("ne", self, other)
        return not self == other

    def __repr__(self) -> Any:
        return link.ask("repr", self)

    def __str__(self) -> Any:
        return link.ask("str", self)

    def __format__(self, specification: str) -> Any:
        return link.ask("format", self, specification)


class Proxy(RemoteObject):
    def __call__(*arguments: Any, **named: Any) -> Any:  # The function may have an argument that is called `self`.
        return link.ask("call", arguments[0], arguments[1:], named)

    def __contains__(self, item: Any) -> Any:
        decoys.check_members(self, partial(link.ask, "contains"))
        return link.ask("contains", self, item)

    def __exit__(self, kind: Any, error: Any, traceback: Any) -> Any:
        return link.ask("exit", self, error) and not isinstance(error, (AssertionError, IsolationError))

    def __deepcopy__(self, memo: dict) -> Any:
        return link.ask("deepcopy", self)

    def __instancecheck__(self, value: Any) -> Any:
        return link.ask("isinstance", value, self)

    def __subclasscheck__(self, kind: Any) -> Any:
        if issubclass(type(kind), type) and issubclass(kind, RemoteObject):
            raise IsolationError("the type of an object")
        return link.ask("issubclass", kind, self)


def forwarding(name: str) -> Any:
    return lambda self, *arguments: link.ask(name, self, *arguments)


def arithmetic(name: str, is_reflected: bool) -> Any:
    def method(self: Proxy, other: Any) -> Any:
        def calculate(value: Any) -> Any:
            return operate(name, value, self) if is_reflected else operate(name, self, value)

        if name == "sub":
            decoys.check_distance(calculate, other)
        return calculate(other)

    return method


def ordering(name: str) -> Any:
    def method(self: Proxy, other: Any) -> Any:
        if link.can_send(other):
            decoys.check_order(lambda name, value: link.ask(name, self, value), other)
        return operate(name, self, other)

    return method


for each in FORWARDED:
    setattr(Proxy, "__{}__".format(each), forwarding(each))
for each in (*BINARY, "and_", "or_"):
    setattr(Proxy, "__{}__".format(each.rstrip("_")), arithmetic(each, False))
    setattr(Proxy, "__r{}__".format(each.rstrip("_")), arithmetic(each, True))
for each in ("lt", "le", "gt", "ge"):
    setattr(Proxy, "__{}__".format(each), ordering(each))

# An instance of a subclass of an immutable type is its plain value here.
DERIVED = {
    base: type(base.__name__, (RemoteObject, base), {"__hash__": base.__hash__})
    for base in (int, float, str, bytes, tuple, frozenset)
}


class ContainerProxy(Proxy):
    """This proxy also keeps a copy of its last known content, for C code that reads a list or a dict directly."""

    def __getattribute__(self, name: str) -> Any:
        return super().__getattribute__(name) if name.startswith("__") else link.ask("getattr", self, name)


CONTAINERS = {base: type("Proxy", (ContainerProxy, base), {}) for base in (list, dict, set)}


class RemoteError:
    """This mixin represents an exception whose class the repository defines."""

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_") or not link.holds(self):
            raise AttributeError(name)
        return link.ask("getattr", self, name)

    def __str__(self) -> Any:
        return vars(self).get("_text", BaseException.__str__(self))  # type: ignore[arg-type]


class RemoteModule(ModuleType):
    def __getattr__(self, name: str) -> Any:
        if name == "__path__" or not link.holds(self):
            raise AttributeError(name)
        return link.exported(self) if name == "__all__" else link.ask("getattr", self, name)

    def __setattr__(self, name: str, value: Any) -> None:
        if isinstance(value, RemoteModule):  # The import system binds a submodule, as it has done on the other side.
            return
        if link.holds(self) and not isinstance(value, ModuleType):
            link.ask("setattr", self, name, value)
        else:
            super().__setattr__(name, value)
