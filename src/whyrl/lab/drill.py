"""The user gives one number a turn, to be doubled. This file is copied beside a case's runs, whose recipes name it."""

from whyrl.envs import Environment, Message


def replies(messages: list[Message]) -> list[str]:
    return [message["content"].strip() for message in messages if message["role"] == "assistant"]


class Drill(Environment):
    def start(self) -> str:
        return str(self.problem.prompt).split()[0]

    def respond(self, messages: list[Message]) -> str | None:
        return next(iter(str(self.problem.prompt).split()[len(replies(messages)) :]), None)

    def reward(self, messages: list[Message]) -> float:
        """Return 1 only if every reply is right."""
        return float(replies(messages) == str(self.problem.answer).split())
