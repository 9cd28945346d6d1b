"""A tool environment: products too large to do in one's head, and a calculator."""

from whyrl.envs import Environment, Message, calls, final_reply
from whyrl.rewards import check_math


def multiply(a: int, b: int) -> int:
    """Multiplies two whole numbers."""
    return a * b


class Calculator(Environment):
    def tools(self) -> list:
        return [multiply]

    def reward(self, messages: list[Message]) -> float | None:
        return check_math(final_reply(messages), self.problem.answer)

    def behaviours(self, messages: list[Message]) -> dict[str, float | None]:
        computed = any(call.result == self.problem.answer for call in calls(messages))
        return super().behaviours(messages) | {"computed": computed}
