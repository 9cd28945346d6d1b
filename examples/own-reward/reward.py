"""A slogan has no one right answer, but it can be held to the request.

Each argument of `reward` and `meets_request` has one entry per completion. `shop`, `keyword` and `max_words` are
columns of the CSV, so they hold text.
"""

import re

MIN_WORDS = 4
INSTRUCTION_WORDS = {"slogan", "slogans", "word", "words", "write"}


def reward(completions: list[str], shop: list[str], keyword: list[str], max_words: list[str]) -> list[float]:
    """Give partial credit, so that the completions of a group differ before any of them is perfect."""
    return [score(*row) for row in zip(completions, shop, keyword, max_words, strict=True)]


def meets_request(completions: list[str], shop: list[str], keyword: list[str], max_words: list[str]) -> list[bool]:
    """Count only the slogans that do all that was asked. This grades the held-out set."""
    return [value == 1 for value in reward(completions, shop, keyword, max_words)]


def score(completion: str, shop: str, keyword: str, max_words: str) -> float:
    words = re.findall(r"[^\W_]+(?:['’][^\W_]+)?", completion.lower())
    # The cheap ways to contain the right words get nothing: listing them, repeating them, or copying the request.
    if len(words) < MIN_WORDS or len(set(words)) < len(words) or INSTRUCTION_WORDS & set(words):
        return 0.0
    if len(words) > int(max_words):
        return 0.0
    return ((keyword in words) + (shop in " ".join(words))) / 2
