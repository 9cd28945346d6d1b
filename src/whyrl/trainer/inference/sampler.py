"""What the loop asks of a sampler: tokens in, tokens out.

Randomness by name. Every draw is a function of the run's seed and its place, so resuming needs no saved state.
"""

import hashlib
from collections.abc import Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, field, replace
from typing import Any, Protocol

import numpy as np

from whyrl.trainer.rollout.episode import Segment


@dataclass(frozen=True)
class Request:
    prompt: list[int]
    seed: int  # its own, so that a completion does not depend on what shares its batch
    room: int | None = None  # the most tokens, if that is under the batch's limit
    cache: Any = None  # of an earlier turn, from its completion
    keep_cache: bool = False  # another turn may follow


@dataclass
class Completion:
    ids: list[int] = field(default_factory=list)  # as sampled, the stop token included
    logprobs: list[float] = field(default_factory=list)  # after temperature
    entropy: float = 0.0  # summed over the tokens
    stopped: bool = False  # by a stop token, and not by the limit
    cache: Any = field(default=None, compare=False)  # the sampler's own business; good until its next sync
    routes: np.ndarray | None = field(default=None, compare=False, repr=False)  # as a segment's, the prompt included

    def after(self, prompt: list[int], version: int) -> Segment:
        return replace(Segment.of(prompt, self.ids, self.logprobs, version), routes=self.routes)


class Sampler(Protocol):
    version: int  # the training steps behind its weights

    def sample(self, requests: Sequence[Request], max_tokens: int, temperature: float) -> list[Completion]:
        """A completion for each request, in order. Temperature 0 is greedy."""
        ...

    def sync(self, version: int) -> None:
        """Take up the learner's weights."""
        ...


def keep_awake(sampler: Sampler) -> AbstractContextManager[None]:
    """Around several calls of `sample`. A sampler that takes turns with the trainer on a card then wakes only once."""
    return getattr(sampler, "awake", nullcontext)()


def derive_seed(*place: object) -> int:
    return int.from_bytes(hashlib.sha256(repr(place).encode()).digest()[:8]) >> 1
