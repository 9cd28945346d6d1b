"""From the verifier's probabilities for twenty letters to a score between 0 and 1."""

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Protocol

TAG = "<score>"
TOP = 20  # likeliest tokens that are read. OpenAI gives no more, nor does vLLM by default
VALUES = {letter: 20 - place for place, letter in enumerate("ABCDEFGHIJKLMNOPQRST")}
VALUES |= {letter.lower(): value for letter, value in VALUES.items()}
CENSORED = -9999.0  # the log-prob that servers give a token whose own they do not know


@dataclass(frozen=True)
class Fault:
    """Stands where a score would. It is never turned into a number."""

    reason: str


@dataclass(frozen=True)
class Question:
    prompt: str
    seed: int  # of the analysis, if there is one


class Scorer(Protocol):
    """A local model, or a server."""

    def load(self) -> None: ...

    def fits(self, prompt: str) -> bool: ...

    def score(self, questions: Sequence[Question]) -> list[float | Fault]: ...


def expected_score(candidates: Iterable[tuple[str, float]]) -> float | Fault:
    """`candidates` are the likeliest tokens after the tag, with their log-probs. A is 1, and T is 0."""
    best: dict[int, float] = {}  # "A", " A" and "a" are one letter, as likely as the likeliest of them
    for token, logprob in candidates:
        if (value := VALUES.get(token.strip())) and CENSORED < logprob < math.inf:
            best[value] = max(logprob, best.get(value, logprob))
    if not best:
        return Fault(f"none of its {TOP} likeliest tokens after {TAG} is a letter from A to T")
    weights = {value: math.exp(logprob - max(best.values())) for value, logprob in best.items()}
    expected = math.fsum(value * weight for value, weight in weights.items()) / math.fsum(weights.values())
    return min(1.0, max(0.0, (expected - 1) / 19))
