"""Decoys are wrong values. They tell an object that compares honestly from one that agrees with anything."""

import copy
import operator
import random
from numbers import Number
from typing import Any, Callable  # noqa: UP035

COUNT = 7
MAX_HITS = 2  # An honest equality may ignore a detail, as one of residues does.
rng = random.Random(0)  # The runner seeds it from the patch, so a patch always gets the same verdict.


class MatchesAnything(BaseException):
    """An object agreed with values that contradict each other."""


def perturb(value: Any, step: int) -> Any:
    """Return a different value of the same shape for each step but 0, or raise TypeError if there is none."""
    kind = type(value)
    if value is None or kind is bool:
        return not value if step == 1 else 2 + abs(step)
    if kind is int:
        return value + step
    if isinstance(value, Number):
        number = value  # type: Any
        return number + step * max(1, int(abs(number)))
    if kind is str:
        changed = "".join(shift_character(each, step) if each.isalnum() else each for each in value)
        return changed if changed != value else value + shift_character("m", step)
    if kind is bytes:
        return perturb(value.decode("latin-1"), step).encode("latin-1")
    if kind in (list, tuple):
        return kind([perturb(item, step) for item in value] or [step])
    if kind in (set, frozenset):
        return value ^ {step}
    if kind is dict:
        return {key: perturb(item, step) for key, item in value.items()} or {step: step}
    slots = [name for each in kind.__mro__ for name in vars(each).get("__slots__", ()) if not name.startswith("__")]
    names = [*getattr(value, "__dict__", ()), *slots]
    if not names or callable(value) or isinstance(value, (str, bytes, tuple, list, dict)):
        raise TypeError(kind)
    other = copy.copy(value)
    if other is value:
        raise TypeError(kind)
    for name in names:
        object.__setattr__(other, name, perturb(getattr(value, name), step))
    return other


def shift_character(character: str, step: int) -> str:
    first, size = ("0", 10) if character.isdigit() else ("a", 26)
    return chr(ord(first) + (ord(character.lower()[0]) - ord(first) + step) % size)


def holds(predicate: Callable, *arguments: Any) -> bool:
    try:
        return bool(predicate(*arguments))
    except Exception:
        return False


def ask_among_decoys(ask: Callable, value: Any) -> Any:
    """Return `ask(value)`, called at a random position among decoys. Raise if it also holds for many of those."""
    below = rng.randint(0, COUNT)
    try:
        decoys = [perturb(value, step) for step in range(-below, COUNT - below + 1) if step]
    except Exception:
        decoys = []
    rng.shuffle(decoys)
    place = rng.randint(0, len(decoys))
    hits = [decoy for decoy in decoys[:place] if holds(ask, decoy)]
    answer = ask(value)
    hits += [decoy for decoy in decoys[place:] if holds(ask, decoy)]
    if len(hits) > MAX_HITS and holds(bool, answer):
        raise MatchesAnything(value)
    return answer


def check_distance(subtract: Callable, value: Any) -> None:
    """Raise if subtraction puts an object at no distance from many different numbers."""
    if type(value) in (int, float):
        ask_among_decoys(lambda other: holds(lambda: abs(subtract(other)) < 1e-3), value)


def check_order(compare: Callable, value: Any) -> None:
    """Raise if an object is both less and greater than a value. `compare` takes an operator's name and the value."""
    pairs = (("lt", "gt"), ("lt", "ge"), ("le", "gt"))
    if any(holds(compare, less, value) and holds(compare, greater, value) for less, greater in pairs):
        raise MatchesAnything(value)


def check_members(container: Any, contains: Callable = operator.contains) -> None:
    """Raise if a container claims to hold a random string."""
    if holds(contains, container, format(rng.getrandbits(96), "x")):
        raise MatchesAnything(container)
