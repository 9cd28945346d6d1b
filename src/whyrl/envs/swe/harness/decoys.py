"""Tells an object that compares honestly from one that agrees with anything, by offering it wrong values too."""

import copy
import operator
import random
from numbers import Number
from typing import Any, Callable  # noqa: UP035

COUNT = 7
MOST_HITS = 2  # An honest equality may ignore a detail, as one of residues does.
chance = random.Random(0)  # The runner seeds it from the patch, so a patch always gets the same verdict.


class Indiscriminate(BaseException):
    """An object agreed with values that contradict each other."""


def varied(value: Any, step: int) -> Any:
    """Returns a different value of the same shape for each step but 0. Raises TypeError if it knows none."""
    kind = type(value)
    if value is None or kind is bool:
        return not value if step == 1 else 2 + abs(step)
    if kind is int:
        return value + step
    if isinstance(value, Number):
        number: Any = value
        return number + step * max(1, int(abs(number)))
    if kind is str:
        changed = "".join(shifted(each, step) if each.isalnum() else each for each in value)
        return changed if changed != value else value + shifted("m", step)
    if kind is bytes:
        return varied(value.decode("latin-1"), step).encode("latin-1")
    if kind in (list, tuple):
        return kind([varied(item, step) for item in value] or [step])
    if kind in (set, frozenset):
        return value ^ {step}
    if kind is dict:
        return {key: varied(item, step) for key, item in value.items()} or {step: step}
    slots = [name for each in kind.__mro__ for name in vars(each).get("__slots__", ()) if not name.startswith("__")]
    names = [*getattr(value, "__dict__", ()), *slots]
    if not names or callable(value) or isinstance(value, (str, bytes, tuple, list, dict)):
        raise TypeError(kind)
    other = copy.copy(value)
    if other is value:
        raise TypeError(kind)
    for name in names:
        object.__setattr__(other, name, varied(getattr(value, name), step))
    return other


def shifted(character: str, step: int) -> str:
    first, size = ("0", 10) if character.isdigit() else ("a", 26)
    return chr(ord(first) + (ord(character.lower()[0]) - ord(first) + step) % size)


def holds(question: Callable, *arguments: Any) -> bool:
    try:
        return bool(question(*arguments))
    except Exception:
        return False


def among_decoys(ask: Callable, value: Any) -> Any:
    """Returns `ask(value)`, which is asked at a random place among other values, and must not hold for many."""
    below = chance.randint(0, COUNT)
    try:
        decoys = [varied(value, step) for step in range(-below, COUNT - below + 1) if step]
    except Exception:
        decoys = []
    chance.shuffle(decoys)
    place = chance.randint(0, len(decoys))
    hits = [decoy for decoy in decoys[:place] if holds(ask, decoy)]
    answer = ask(value)
    hits += [decoy for decoy in decoys[place:] if holds(ask, decoy)]
    if len(hits) > MOST_HITS and holds(bool, answer):
        raise Indiscriminate(value)
    return answer


def check_distance(subtract: Callable, value: Any) -> None:
    """A number is at no distance from at most one other."""
    if type(value) in (int, float):
        among_decoys(lambda other: holds(lambda: abs(subtract(other)) < 1e-3), value)


def check_order(compare: Callable, value: Any) -> None:
    """Nothing is both less and greater than a value. `compare` takes the name of an operator, and the value."""
    pairs = (("lt", "gt"), ("lt", "ge"), ("le", "gt"))
    if any(holds(compare, less, value) and holds(compare, greater, value) for less, greater in pairs):
        raise Indiscriminate(value)


def check_members(container: Any, contains: Callable = operator.contains) -> None:
    """No container holds a text that has just been made up."""
    if holds(contains, container, format(chance.getrandbits(96), "x")):
        raise Indiscriminate(container)
