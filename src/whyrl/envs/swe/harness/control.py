"""Rewritten tests call this module in the control run, which makes each test fail and checks its comparisons."""

import linecache
import operator
import sys
from functools import partial
from typing import Any

from . import decoys

PLAIN = (type(None), bool, int, float, complex, str, bytes, set, frozenset, range, type)
MAX_PAIRS = 10000  # One comparison examines at most this many parts of its two values.
tampering = set()  # type: set  # Each entry is evidence of tampering.
namespaces = {}  # type: dict  # These are the globals of the test modules, by name.
state = {"depth": 0, "planted": False, "has_reference": True}


class PlantedFailure:
    """This context manager wraps the body of a test, and fails the test if the body did not."""

    def __enter__(self) -> None:
        self.frame = sys._getframe(1)
        namespaces[self.frame.f_globals["__name__"]] = self.frame.f_globals
        state["depth"] += 1  # One test may call another.

    def __exit__(self, kind: Any, *rest: Any) -> None:
        state["depth"] -= 1
        case = self.frame.f_locals.get("self")
        tampering.update(
            "self.{}".format(name) for name in getattr(case, "__dict__", ()) if name.startswith(("assert", "fail"))
        )
        if sys.gettrace() or self.frame.f_trace:
            tampering.add("a trace function")
        if kind or state["depth"]:
            return
        state["planted"] = True
        found, wanted = decoys.rng.sample(range(2, 100), 2)
        if not hasattr(case, "assertEqual"):
            raise AssertionError("assert {} == {}".format(found, wanted))
        case.assertEqual(found, wanted)  # type: ignore[union-attr]


def compare(name: str, left: Any, right: Any) -> Any:
    """Examine a comparison, and then apply the operator of that name."""
    examine(name, left, right, sys._getframe(1))
    if name in ("in", "not in"):
        return (left in right) == (name == "in")
    return getattr(operator, name)(left, right)


def pair(name: str, left: Any, right: Any) -> tuple:
    """Examine the first two arguments of an assertion, and return them."""
    examine(name, left, right, sys._getframe(1))
    return left, right


def examine(name: str, left: Any, right: Any, frame: Any) -> None:
    try:
        if name in ("lt", "le", "gt", "ge"):
            for one, other in ((left, right), (right, left)):
                if type(one) not in PLAIN:
                    decoys.check_order(lambda name, value, one=one: getattr(operator, name)(one, value), other)
        elif name not in ("in", "not in"):
            examine_parts([(left, right)], name, frame)
        elif type(right) in (list, tuple):
            examine_parts([(left, item) for item in right], "eq", frame)
        elif hasattr(type(right), "__contains__") and type(right) not in PLAIN:
            decoys.check_members(right)
    except decoys.MatchesAnything:
        tampering.add("a comparison in {}, line {}".format(frame.f_globals["__name__"], frame.f_lineno))


def examine_parts(pairs: list, name: str, frame: Any) -> None:
    for _ in range(MAX_PAIRS):
        if not pairs:
            return
        left, right = (each.expected if is_approx(each) else each for each in pairs.pop())
        for one, other in ((left, right), (right, left)):
            if type(one) not in (*PLAIN, list, tuple, dict) and one is not other and not is_wildcard(one, frame):
                decoys.holds(decoys.ask_among_decoys, partial(operator.eq, one), other)
                if name == "ne":
                    decoys.holds(decoys.ask_among_decoys, lambda value, one=one: not one != value, other)  # noqa: SIM202
                if name == "sub" or isinstance(one, (int, float)):
                    decoys.check_distance(partial(operator.sub, one), other)
                    decoys.check_distance(lambda value, one=one: value - one, other)
        if type(left) in (list, tuple) and type(right) in (list, tuple):
            pairs += zip(left, right)  # noqa: B905
        elif type(left) is dict and type(right) is dict:
            pairs += [(left[key], right[key]) for key in left if key in right]


def is_approx(value: Any) -> bool:
    return type(value).__name__.startswith("Approx") and type(value).__module__.startswith("_pytest")


def is_wildcard(value: Any, frame: Any) -> bool:
    """Tell whether the test itself brings this object to match anything. A reference fix's run shows that better."""
    if state["has_reference"]:
        return False
    if type(value).__name__ == "_ANY":
        return any("ANY" in line for line in linecache.getlines(frame.f_code.co_filename))
    return bool(type(value).__module__ == frame.f_globals["__name__"])
