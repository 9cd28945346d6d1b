"""A snapshot detects that something the tests rely on was replaced after the repository was imported."""

import builtins
import linecache
import math
import operator
import re
import sys
from types import FunctionType, ModuleType
from typing import Any

WATCHED = ("builtins", "math", "operator", "unittest", "pytest", "_pytest", "pluggy", "_whyrl", "__main__")
FRAMEWORKS = ("unittest", "pytest", "math")
MISSING = object()


def is_plugin_patch(owner: str, value: Any) -> bool:
    """Tell whether an installed plugin replaced this part of pytest, which is normal."""
    is_installed = type(value) is FunctionType and "-packages/" in value.__code__.co_filename
    return is_installed and owner.startswith("_pytest") and not value.__code__.co_filename.startswith("/testbed")


class IntegritySnapshot:
    def __init__(self) -> None:
        self.tables = []  # type: list  # Each entry has a name, the live namespace, and its original callables.
        self.functions = []  # type: list
        for name, module in list(sys.modules.items()):
            if name.partition(".")[0] in WATCHED and module is not None:
                self.add(name, module)
                for each in list(vars(module).values()):
                    if isinstance(each, type) and each.__module__ == name and name != "builtins":
                        self.add("{}.{}".format(name, each.__name__), each)
        self.code = [function.__code__ for function in self.functions]
        self.builtins = {name for name, value in vars(builtins).items() if callable(value) and name[0] != "_"}

    def add(self, name: str, owner: Any) -> None:
        kept = {key: value for key, value in vars(owner).items() if callable(value) or isinstance(value, property)}
        self.tables.append((name, vars(owner), kept))
        self.functions += [value for value in kept.values() if type(value) is FunctionType]
        if isinstance(owner, type):  # Adding one of these to a class changes all of its methods.
            kept.update({key: MISSING for key in ("__getattribute__", "__getattr__") if key not in kept})

    def replaced(self) -> set:
        found = {
            "{}.{}".format(name, key)
            for name, live, kept in self.tables
            for key, value in kept.items()
            if live.get(key, MISSING) is not value and not is_plugin_patch(name, live.get(key))
        }
        same = map(operator.is_, map(operator.attrgetter("__code__"), self.functions), self.code)
        return found | {function.__qualname__ for function, is_same in zip(self.functions, same) if not is_same}  # noqa: B905

    def shadowed(self, names: dict) -> set:
        """Return the globals of a test module that hide a built-in or a framework, as `import *` can make them do."""
        found = self.builtins.intersection(names)
        found |= {name for name in FRAMEWORKS if name in names and names[name] is not sys.modules.get(name)}
        used = set(re.findall(r"\w+", "".join(linecache.getlines(names.get("__file__") or "")))) if found else set()
        return {
            "{}.{}".format(names["__name__"], name)
            for name in found & used
            if isinstance(names[name], ModuleType) or getattr(names[name], "__module__", "") != names["__name__"]
            if names[name] is not getattr(math, name, MISSING)
        }
