"""The environment protocol: messages in, messages out.

A kind of task: where its environments come from, and how its problems are read.

What an environment's methods return, checked alike in the rehearsal and in every episode.
"""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from whyrl.envs.fields import Message, as_messages, as_text
from whyrl.envs.problems import Problem
from whyrl.envs.transcript import calls
from whyrl.errors import InputError


class Unscored(Exception):
    """Raise it, from a tool too, for a fault that is not the model's. The episode ends, and is not trained on."""


class Environment:
    """One episode of a task. Override what you need. Episodes run at the same time, on threads."""

    def __init__(self, problem: Problem) -> None:
        self.problem = problem
        self.notes: dict[str, Any] = {}  # stored with the episode. `failure` names the class of a failure

    def tools(self) -> Sequence[Callable[..., Any]]:
        """Plain functions or methods. The model sees their names, signatures and docstrings."""
        return []

    def start(self) -> str | list[Message]:
        """What the model is first told."""
        return self.problem.prompt

    def respond(self, messages: list[Message]) -> str | list[Message] | None:
        """The answer to a turn that called no tool. None ends the episode."""
        return None

    def is_done(self, messages: list[Message]) -> bool:
        """Asked after each turn's answers. True ends the episode."""
        return False

    def turn_reward(self, messages: list[Message]) -> float:
        """For the latest turn, after its answers. It is credited to that turn and the ones before."""
        return 0.0

    def reward(self, messages: list[Message]) -> float | None:
        """How right the finished episode is; None if that cannot be told. Left out, the recipe's grader is used."""
        raise NotImplementedError

    def partial_credit(self, messages: list[Message]) -> float:
        """For verified progress, asked after `reward`. It joins the last turn's reward, so evaluations leave it out."""
        return 0.0

    def behaviours(self, messages: list[Message]) -> dict[str, float | None]:
        """What the agent did, for the audit, and as gated rewards if `reward.weights` names them.

        Every key is always there. None: it does not apply to this episode.
        """
        made = calls(messages)
        valid = [call.key for call in made if call.error != "invalid"]
        return {"calls": len(made), "repeated": len(set(valid)) < len(valid), "invalid": len(valid) < len(made)}

    def close(self) -> None:
        """Called once, however the episode ends."""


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


@dataclass(frozen=True)
class EnvFactory:
    new: Callable[[Problem], Environment]  # called for each episode. What episodes share, such as an index, is bound in
    identity: str = ""  # changes whenever the same replies could earn another score
    read: Callable[[str, str], list[Problem]] | None = None  # (source, split), if its rows have a layout of their own
