"""Auxiliary rewards. This file is copied beside a case's runs, where their recipes name it."""


def brevity(completions: list[str]) -> list[float]:
    """1 for an empty reply, and 0 from twelve words on."""
    return [max(0.0, 1 - len(text.split()) / 12) for text in completions]
