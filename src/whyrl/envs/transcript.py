"""Reading a transcript. Its messages are in OpenAI's layout, whichever way the model spells its calls."""

import json
from dataclasses import dataclass, field
from typing import Any, Literal

from whyrl.envs.fields import Message

CallError = Literal["invalid", "failed", "timeout"]


@dataclass(frozen=True)
class Call:
    name: str  # empty if the call could not be read
    arguments: dict[str, Any] = field(default_factory=dict)
    result: str = ""  # what the model was shown
    error: CallError | None = None  # invalid: malformed, of an unknown tool, or with wrong arguments

    @property
    def key(self) -> str:
        """The same for calls that differ only in spacing or case."""
        return "".join(json.dumps([self.name, self.arguments], sort_keys=True, default=str).casefold().split())


def calls(messages: list[Message]) -> list[Call]:
    """Every call that got an answer, in order."""
    asked: dict[Any, Any] = {}
    answers = []
    for message in messages:  # in order, since a data set may use an id again in a later turn
        asked |= {call["id"]: call["function"] for call in message.get("tool_calls", ())}
        if message["role"] == "tool":
            answers.append((asked.get(message.get("tool_call_id"), {}), message))
    return [Call(call.get("name", ""), call.get("arguments", {}), m["content"], m.get("error")) for call, m in answers]


def final_reply(messages: list[Message]) -> str:
    """The model's last words; empty if its last turn called a tool, and so gave no answer."""
    for message in reversed(messages):
        if message["role"] in ("assistant", "tool"):
            return message["content"] if message["role"] == "assistant" else ""
    return ""


def opening_length(messages: list[Message], turns: int) -> int:
    """How many messages came before the model's `turns`. They may hold worked examples, which are not its own."""
    spoken = [index for index, message in enumerate(messages) if message["role"] == "assistant"]
    return next(iter(spoken[-turns:]), len(messages))
