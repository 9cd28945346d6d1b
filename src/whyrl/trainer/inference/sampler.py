"""The protocol that every sampler implements: prompt tokens in, completion tokens out."""

import hashlib
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, field
from typing import Any, Protocol, TypeVar

import numpy as np

from whyrl.errors import InputError
from whyrl.trainer.models.truncation import NO_TRUNCATION, Truncation

Result = TypeVar("Result")


class SamplerLostError(InputError):
    """None of the sampler's servers is left."""


@dataclass(frozen=True)
class Request:
    prompt: list[int]
    seed: int  # per request, so that a completion does not depend on the rest of its batch
    max_tokens: int | None = None  # It applies if it is under the batch's limit.
    cache: Any = None  # the KV cache of an earlier turn, from its completion
    keep_cache: bool = False  # another turn may follow
    truncation: Truncation = NO_TRUNCATION  # Greedy decoding ignores it.
    stop: tuple[str, ...] = ()  # The token that completes one of these strings is the last.


@dataclass
class Completion:
    ids: list[int] = field(default_factory=list)  # as sampled, the stop token included
    logprobs: list[float] = field(default_factory=list)  # after temperature and truncation
    entropy: float = 0.0  # summed over the tokens
    stopped: bool = False  # by a stop token or a stop string, and not by the limit
    cache: Any = field(default=None, compare=False)  # opaque to callers; valid until the sampler's next sync
    routes: np.ndarray | None = field(default=None, compare=False, repr=False)  # see `Segment.routes`
    truncations: list[Truncation] = field(default_factory=list)  # see `Segment.truncations`


class Sampler(Protocol):
    version: int  # the training steps behind its weights

    def sample(self, requests: Sequence[Request], max_tokens: int, temperature: float) -> list[Completion]:
        """Return a completion for each request, in order. Temperature 0 is greedy."""

    def sync(self, version: int) -> None:
        """Load the learner's current weights."""


def keep_awake(sampler: Sampler) -> AbstractContextManager[None]:
    """Wrap several calls of `sample`, so that a sampler which shares a GPU with the trainer wakes only once."""
    return getattr(sampler, "awake", nullcontext)()


def with_restarts(sampler: Sampler, version: int, work: Callable[[], Result]) -> Result:
    """Do repeatable `work`. If the sampler loses its servers, restart them on the learner's weights and repeat it."""
    while True:
        try:
            return work()
        except SamplerLostError:
            if not getattr(sampler, "restart", lambda _: False)(version):
                raise


def is_concurrent(sampler: Sampler) -> bool:
    """Return whether many threads may call `sample` at once, each with one request, because a server batches them."""
    return getattr(sampler, "is_concurrent", False)


def derive_seed(*key: object) -> int:
    """Hash a key, such as (run seed, purpose, step), into a seed. Resuming then needs no saved random state."""
    return int.from_bytes(hashlib.sha256(repr(key).encode()).digest()[:8]) >> 1
