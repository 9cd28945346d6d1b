"""A slogan has no one right answer, but it can be held to the request."""

import re


def meets_request(completions: list[str], keyword: list[str], max_words: list[str]) -> list[bool]:
    """Each argument has one entry a completion. `keyword` and `max_words` are columns of the CSV, so they hold text."""
    return [
        is_slogan(text, word, int(limit)) for text, word, limit in zip(completions, keyword, max_words, strict=True)
    ]


def is_slogan(text: str, keyword: str, max_words: int) -> bool:
    words = re.findall(r"[a-z]+(?:'[a-z]+)?", text.lower())
    # Without the lower limit, the keyword alone would be a perfect answer.
    return keyword in words and len(set(words)) >= 4 and len(words) <= max_words
