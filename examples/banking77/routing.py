"""Route a customer's message to one of five departments. The right one follows from its Banking77 intent."""

import re

# An intent belongs to the first department whose pattern it matches.
DEPARTMENTS = {
    "top-up": r"top_up|topping_up",
    "transfer": r"transfer|beneficiary|receiving_money",
    "cash": r"cash|atm|swallowed",
    "card": r"card|pin|contactless|apple_pay",
    "account": r"",
}
NAMES = re.compile(r"\b(top[- ]?up|transfer|cash|card|account)s?\b")


def department(intent: str) -> str:
    return next(name for name, pattern in DEPARTMENTS.items() if re.search(pattern, intent))


def named(completion: str) -> list[str]:
    """Return the departments that a completion names, in order."""
    return ["top-up" if name.startswith("top") else name for name in NAMES.findall(completion.lower())]


def reward(completions: list[str], category: list[str], **kwargs: object) -> list[float]:
    """Give 1 for the right department alone. Rewarding any mention of it would teach the model to copy the message."""
    return [
        float(completion.strip(" \n.\"'*").lower() == department(intent))
        for completion, intent in zip(completions, category, strict=True)
    ]


def accuracy(completions: list[str], category: list[str], **kwargs: object) -> list[float]:
    """Take the first department that is named as the answer, so that learning to be brief earns nothing."""
    pairs = zip(completions, category, strict=True)
    return [float(named(completion)[:1] == [department(intent)]) for completion, intent in pairs]
