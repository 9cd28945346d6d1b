"""What the loop asks of a sampler: tokens in, tokens out."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Protocol


@dataclass(frozen=True)
class Request:
    prompt: list[int]
    seed: int  # its own, so that a completion does not depend on what shares its batch


@dataclass
class Completion:
    ids: list[int] = field(default_factory=list)  # as sampled, the stop token included
    logprobs: list[float] = field(default_factory=list)  # after temperature
    entropy: float = 0.0  # summed over the tokens
    stopped: bool = False  # by a stop token, and not by the limit


class Sampler(Protocol):
    version: int  # the training steps behind its weights

    def sample(self, requests: Sequence[Request], max_tokens: int, temperature: float) -> list[Completion]:
        """A completion for each request, in order. Temperature 0 is greedy."""
        ...

    def sync(self, version: int) -> None:
        """Take up the learner's weights."""
        ...
