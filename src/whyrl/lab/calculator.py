"""The lab's environment. This file is copied beside a case's runs, where their recipes name it."""

import re

from whyrl.envs import Environment, Message, final_reply


def add(sum: str) -> str:
    """Adds two numbers, given as `23 + 34`."""
    if not (terms := re.fullmatch(r"(\d\d?) \+ (\d\d?)", sum)):
        return " ?"
    return f" {sum} = {int(terms[1]) + int(terms[2])}"


class Calculator(Environment):
    def tools(self) -> list:
        return [add]

    def reward(self, messages: list[Message]) -> float:
        return float(final_reply(messages).split()[-1:] == [self.problem.answer])
