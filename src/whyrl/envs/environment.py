"""The environment protocol: messages in, messages out."""

from collections.abc import Callable, Sequence
from typing import Any

from whyrl.envs.cells import Message
from whyrl.envs.problems import Problem
from whyrl.envs.transcript import calls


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
