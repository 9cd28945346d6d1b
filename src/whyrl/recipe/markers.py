"""These markers state the facts about a recipe key. `sections.py` puts them on its fields, inside `Annotated`.

The values of `Trait` and `PathKind` are what the recipe reference prints for them.
"""

from collections.abc import Callable
from dataclasses import dataclass, replace
from enum import Enum
from operator import attrgetter
from typing import Any


class Trait(Enum):
    RESUMABLE = "may change on resume"  # it sets the run's length, how it is recorded, or how it fits the machine
    FIXED = "cannot change in a fork"  # the weights or the optimizer's state depend on it
    SECRET = "secrets in it are masked in the run's copy"
    # It starts a program, passes one flags that can load code, runs git in a repository, or sends a variable away.
    PROGRAM = "needs `--trust-code` in somebody else's run"
    EVAL_METHOD = "`whyrl eval` inherits it"  # it says how a model is prompted, sampled or graded
    EVAL_OPTION = "`whyrl eval` accepts it"
    MULTILINE = "may have line breaks"


class PathKind(Enum):
    TEMPLATE = "a path, or `none`"
    FUNCTION = "may be a path to code, which needs `--trust-code` in somebody else's run"
    FILE_OR_NAME = "may be a path"


@dataclass(frozen=True)
class BuiltinNames:
    """The key takes one of these names, in any spelling, or else the user's own `file.py:name`."""

    names: tuple[str, ...]


@dataclass(frozen=True)
class Unused:
    """Nothing reads the key while a condition holds, so setting it is an error.

    If several of a key's conditions hold, the error gives the first. Those of its section come before its own.
    """

    when: str  # the condition, in words
    holds: Callable[[Any], object]  # takes the `Recipe`
    reason: str = ""  # replaces `when` in the error

    def because(self, reason: str) -> "Unused":
        return replace(self, reason=reason)


def unused_if(key: str, value: object) -> Unused:
    """Mark a key as unused while the dotted `key` equals `value`."""
    when = f"`{key}` is {'not set' if value == '' else value}"
    return Unused(when, lambda recipe: attrgetter(key)(recipe) == value)


def unused_unless(key: str, *values: str) -> Unused:
    """Mark a key as unused while the dotted `key` has none of `values`."""
    when = f"`{key}` is not {' or '.join(values)}"
    return Unused(when, lambda recipe: attrgetter(key)(recipe) not in values)


def unused_with(key: str) -> Unused:
    """Mark a key as unused while the dotted `key` is neither empty nor 0."""
    return Unused(f"`{key}` is set", attrgetter(key))
