"""What a way of spelling tool calls has to provide."""

from typing import Any, Protocol

from whyrl.envs import Call, Message


class CallFormat(Protocol):
    @property
    def name(self) -> str:
        """For the terminal."""

    @property
    def template_options(self) -> dict[str, Any]:
        """What the chat template gets besides the messages."""

    def present(self, messages: list[Message]) -> list[Message]:
        """A transcript as the chat template must get it. A turn that was sampled has its exact text in `written`."""

    def parse(self, written: str) -> tuple[str, list[Call]]:
        """A finished turn's other text, and its calls. One that cannot be read is invalid, and stays in the text."""
