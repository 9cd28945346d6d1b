"""What an environment's methods return, checked alike in the rehearsal and in every episode."""

import math
from collections.abc import Mapping
from typing import Any

from whyrl.envs.cells import Message, as_messages, as_text
from whyrl.errors import InputError


def as_score(method: str, value: Any) -> float | None:
    if value is not None and (not hasattr(value, "__float__") or math.isinf(value)):
        raise InputError(f"Its `{method}` returned {value!r:.60}. Return a number, or None.")
    return None if value is None or math.isnan(value) else float(value)


def as_behaviours(value: Any) -> dict[str, float | None]:
    if not isinstance(value, Mapping):
        raise InputError(f"Its `behaviours` returned {value!r:.60}. Return a dict of names and numbers.")
    return {str(name): as_score(f"behaviours[{name!r}]", each) for name, each in value.items()}


def as_opening(value: Any) -> list[Message]:
    return as_said("start", value)


def as_response(value: Any) -> list[Message]:
    """Text may quote the model, so it stays one message even if it reads like a list of them."""
    if not value:
        return []
    return [{"role": "user", "content": as_text(value)}] if isinstance(value, str) else as_said("respond", value)


def as_said(method: str, value: Any) -> list[Message]:
    if isinstance(value, bool) or not isinstance(value, str | int | float | list | dict):
        raise InputError(f"Its `{method}` returned {value!r:.60}. Return text, or messages.")
    try:
        return as_messages([value] if isinstance(value, dict) else value, "user")
    except InputError as error:
        raise InputError(f"What its `{method}` returned {error}.") from None


def as_notes(notes: Any) -> dict[str, Any]:
    if not isinstance(notes, Mapping):
        raise InputError("Its `self.notes` is not a dict. That name is taken: call your attribute something else.")
    return storable(notes)


def storable(value: Any) -> Any:
    """In JSON's own types, since notes are written out and sent to other ranks."""
    if isinstance(value, Mapping):
        return {str(key): storable(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return list(map(storable, value))
    return value if isinstance(value, str | int | float | None) else str(value)
