"""A tool environment: products too large to do in one's head, and a calculator."""

from whyrl.envs import Environment, Message, calls, final_reply
from whyrl.rewards import check_math


def multiply(a: int, b: int) -> int:
    """Multiplies two whole numbers."""
    return a * b


class Calculator(Environment):
    def tools(self) -> list:
        return [multiply]

    def respond(self, messages: list[Message]) -> str | None:
        """One reminder for an answer that was guessed; otherwise the episode is over."""
        is_first_turn = sum(message["role"] == "assistant" for message in messages) == 1
        return "Check that with the calculator." if is_first_turn else None

    def reward(self, messages: list[Message]) -> float | None:
        return check_math(final_reply(messages), self.problem.answer)

    def behaviours(self, messages: list[Message]) -> dict[str, float | None]:
        used = any(call.result == self.problem.answer for call in calls(messages))
        return super().behaviours(messages) | {"computed": used}
