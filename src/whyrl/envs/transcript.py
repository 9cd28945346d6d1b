"""These functions read a transcript, whose messages are in OpenAI's layout whatever the model's call format."""

import json
from dataclasses import dataclass, field
from typing import Any, Literal

from whyrl.envs.fields import Message

CallError = Literal["invalid", "failed", "timeout"]
NEW_CONVERSATION = "conversation"  # A message with this key heads an agent's next conversation. No model saw it.


@dataclass(frozen=True)
class Call:
    name: str  # It is empty if the call could not be parsed.
    arguments: dict[str, Any] = field(default_factory=dict)
    result: str = ""  # The model was shown this.
    error: CallError | None = None  # An invalid call is malformed, names an unknown tool or has bad arguments.

    @property
    def key(self) -> str:
        """Return a key that is equal for calls that differ only in spacing or case."""
        return "".join(json.dumps([self.name, self.arguments], sort_keys=True, default=str).casefold().split())


def calls(messages: list[Message]) -> list[Call]:
    """Return every tool call that got a result, in order."""
    asked: dict[Any, Any] = {}
    answers = []
    for message in messages:  # A data set may use an id again in a later turn, so order matters.
        asked |= {call["id"]: call["function"] for call in message.get("tool_calls", ())}
        if message["role"] == "tool":
            answers.append((asked.get(message.get("tool_call_id"), {}), message))
    return [Call(call.get("name", ""), call.get("arguments", {}), m["content"], m.get("error")) for call, m in answers]


def final_reply(messages: list[Message]) -> str:
    """Return the model's last reply. It is empty if the last turn called a tool, and so gave no answer."""
    for message in reversed(messages):
        if message["role"] in ("assistant", "tool"):
            return message["content"] if message["role"] == "assistant" else ""
    return ""


def opening_length(messages: list[Message], turns: int) -> int:
    """Count the messages before the model's own `turns`. They may include few-shot examples."""
    replies = [index for index, message in enumerate(messages) if message["role"] == "assistant"]
    return next(iter(replies[-turns:]), len(messages))
