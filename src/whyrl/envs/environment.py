"""This module defines the environment protocol, and validates what an environment's methods return."""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from whyrl.envs.agent import Agent
from whyrl.envs.fields import Message, as_messages, as_text
from whyrl.envs.problems import Problem
from whyrl.envs.transcript import calls
from whyrl.errors import InputError


class Unscored(Exception):
    """Raise this, even from a tool, for a fault that is not the model's. The episode ends and is not trained on."""


class Environment:
    """An environment runs one episode of a task. Override what you need. Episodes run concurrently, on threads."""

    def __init__(self, problem: Problem) -> None:
        self.problem = problem
        self.notes: dict[str, Any] = {}  # These are stored with the episode. `failure` names a class of failure.

    def tools(self) -> Sequence[Callable[..., Any]]:
        """Return plain functions or methods. The model sees their names, signatures and docstrings."""
        return []

    def start(self) -> str | list[Message]:
        """Return the prompt that opens the episode."""
        return self.problem.prompt

    def respond(self, messages: list[Message]) -> str | list[Message] | None:
        """Return the response to a turn that called no tool, or None to end the episode."""
        return None

    def is_done(self, messages: list[Message]) -> bool:
        """Return True to end the episode. This is called after the responses to each turn."""
        return False

    def turn_reward(self, messages: list[Message]) -> float:
        """Return the reward for the latest turn and its responses. It is credited to that turn and the ones before."""
        return 0.0

    def reward(self, messages: list[Message]) -> float | None:
        """Return the finished episode's correctness, or None if unknown. Without this, the recipe's grader is used."""
        raise NotImplementedError

    def partial_credit(self, messages: list[Message]) -> float:
        """Return credit for verified progress, after `reward`. It joins the last turn's reward, so evals omit it."""
        return 0.0

    def behaviours(self, messages: list[Message]) -> dict[str, float | None]:
        """Return what the agent did, for the audit, and as gated rewards if `reward.weights` names them.

        Always return every key, with None if it does not apply to this episode.
        """
        every = calls(messages)
        valid = [call.key for call in every if call.error != "invalid"]
        return {"calls": len(every), "repeated": len(set(valid)) < len(valid), "invalid": len(valid) < len(every)}

    def close(self) -> None:
        """Release resources. This is called once, however the episode ends."""


def as_score(method: str, value: Any) -> float | None:
    if value is not None and (not hasattr(value, "__float__") or math.isinf(value)):
        raise InputError(f"Its `{method}` returned {value!r:.60}. Return a number, or None.")
    return None if value is None or math.isnan(value) else float(value)


def as_behaviours(value: Any) -> dict[str, float | None]:
    if not isinstance(value, Mapping):
        raise InputError(f"Its `behaviours` returned {value!r:.60}. Return a dict of names and numbers.")
    return {str(name): as_score(f"behaviours[{name!r}]", each) for name, each in value.items()}


def as_opening(value: Any) -> list[Message]:
    return as_user_messages("start", value)


def as_response(value: Any) -> list[Message]:
    """Return `respond`'s result as messages. Text may quote the model, so it is never parsed as a list of them."""
    if value and isinstance(value, str):
        return [{"role": "user", "content": as_text(value)}]
    return as_user_messages("respond", value) if value else []


def as_user_messages(method: str, value: Any) -> list[Message]:
    if isinstance(value, bool) or not isinstance(value, str | int | float | list | dict):
        raise InputError(f"Its `{method}` returned {value!r:.60}. Return text, or messages.")
    try:
        return as_messages([value] if isinstance(value, dict) else value, "user")
    except InputError as error:
        raise InputError(f"What its `{method}` returned {error}.") from None


def as_notes(notes: Any) -> dict[str, Any]:
    if not isinstance(notes, Mapping):
        raise InputError("Its `self.notes` is not a dict. That name is taken: call your attribute something else.")
    return to_json_types(notes)


def to_json_types(value: Any) -> Any:
    """Convert a value to JSON's own types, since notes are written out and sent to other ranks."""
    if isinstance(value, Mapping):
        return {str(key): to_json_types(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return list(map(to_json_types, value))
    return value if isinstance(value, str | int | float | None) else str(value)


@dataclass(frozen=True)
class TaskFault:
    """A fault says why a task can grade no episode."""

    reason: str  # This is one of a few names, such as `timeout`.
    detail: str


@dataclass(frozen=True)
class TaskSet:
    """These tasks are to be prepared before training."""

    source: str
    problems: list[Problem]
    known: dict[str, TaskFault | None]  # It is already decided whether the tasks with these ids are used.


# It takes the tasks and a function that shows progress, and returns the faults of those to drop, by id.
Prepare = Callable[[TaskSet, Callable[[str], None]], dict[str, TaskFault]]


@dataclass(frozen=True)
class EnvFactory:
    """A factory makes the environments of one kind of task, and may read its problems."""

    # A function is called per episode, with shared state such as an index bound in. An agent runs episodes itself.
    new: Callable[[Problem], Environment] | Agent
    identity: str = ""  # This changes whenever the same replies could get another reward.
    # It takes (source, split), for a custom row layout, and returns None for a source in a usual one.
    read: Callable[[str, str], list[Problem] | None] | None = None
    prepare: Prepare | None = None
