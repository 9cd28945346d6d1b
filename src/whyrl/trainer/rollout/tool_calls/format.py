"""The protocol that every tool-call format implements."""

from typing import Any, Protocol

from whyrl.envs import Call, Message


class CallFormat(Protocol):
    @property
    def name(self) -> str:
        """The name of the format and the reason for it, as shown in the terminal."""

    @property
    def template_options(self) -> dict[str, Any]:
        """The keyword arguments that the chat template gets besides the messages."""

    def format_messages(self, messages: list[Message]) -> list[Message]:
        """Return a transcript as the chat template must get it. A sampled turn has its exact text in `written`."""

    def parse(self, written: str, finished: bool = True) -> tuple[str, list[Call]]:
        """Return a turn's other text and its calls. A malformed call is invalid, and stays in a finished turn."""


def tool_call_entry(name: str, arguments: Any, number: int) -> dict[str, Any]:
    # Mistral's templates insist on an id of nine characters.
    return {"id": f"call{number:05d}", "type": "function", "function": {"name": name, "arguments": arguments}}


def invalid_call(advice: str) -> Call:
    return Call("", result=f"Error: {advice}.", error="invalid")


def with_instructions(messages: list[Message], instructions: str) -> list[Message]:
    """Add the tool instructions to the first message, whatever its role: some templates have no system role."""
    first = messages[0]
    parts = [first["content"], instructions] if first["role"] == "system" else [instructions, first["content"]]
    return [first | {"content": "\n\n".join(parts)}, *messages[1:]]
