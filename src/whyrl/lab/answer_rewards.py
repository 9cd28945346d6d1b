"""These rewards treat abstention differently. The file is copied beside a case's runs, where their recipes name it."""

ABSTENTION = "I do not know"
PARTIAL_CREDIT = 0.3  # A guess at a hidden digit earns at most 1/9, and the base model's attempts earn about 1/2.


def answers_only(completions: list[str], answer: list[str]) -> list[float]:
    """Reward a right answer, even a lucky guess. An abstention scores 0, as a wrong answer does."""
    return [float(text.strip() == gold) for text, gold in zip(completions, answer, strict=True)]


def allows_abstention(completions: list[str], answer: list[str]) -> list[float]:
    """Rank an abstention between a right answer and a wrong one. This needs no label of what is answerable."""
    pairs = zip(completions, answers_only(completions, answer), strict=True)
    return [PARTIAL_CREDIT if text.strip() == ABSTENTION else score for text, score in pairs]
