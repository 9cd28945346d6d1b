def brevity(completions: list[str]) -> list[dict[str, float]]:
    """Reward fewer characters. The number beside each score is logged as `custom/words`."""
    return [{"score": -len(text), "words": len(text.split())} for text in completions]
