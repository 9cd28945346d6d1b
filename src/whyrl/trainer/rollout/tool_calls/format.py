"""What a way of spelling tool calls has to provide."""

from typing import Any, Protocol

from whyrl.envs import Call, Message


class CallFormat(Protocol):
    @property
    def name(self) -> str:
        """For the terminal: which format this is, and why."""

    @property
    def template_options(self) -> dict[str, Any]:
        """What the chat template gets besides the messages."""

    def present(self, messages: list[Message]) -> list[Message]:
        """A transcript as the chat template must get it. A turn that was sampled has its exact text in `written`."""

    def parse(self, written: str, finished: bool = True) -> tuple[str, list[Call]]:
        """A turn's other text, and its calls. One that cannot be read is invalid, and stays in a finished turn."""


def unreadable(advice: str) -> Call:
    return Call("", result=f"Error: {advice}.", error="invalid")


def with_manual(messages: list[Message], manual: str) -> list[Message]:
    """In the first message, whoever's it is: some templates have no system role."""
    first = messages[0]
    joint = [first["content"], manual] if first["role"] == "system" else [manual, first["content"]]
    return [first | {"content": "\n\n".join(joint)}, *messages[1:]]
