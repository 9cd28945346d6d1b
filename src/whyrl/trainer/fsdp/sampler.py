"""Sampling on the sharded learner's own weights: every rank gathers them, and generates some of the completions."""

from collections.abc import Sequence
from concurrent.futures import CancelledError
from dataclasses import dataclass, field, replace
from itertools import count
from typing import Any
from weakref import WeakSet

from whyrl.trainer.inference.local import LocalSampler
from whyrl.trainer.inference.sampler import Completion, Request

HANDLE_IDS = count()


@dataclass(frozen=True)
class KVCacheHandle:
    """Stands for a turn's KV cache, which stays on the rank that made it."""

    rank: int
    number: int


@dataclass
class ShardedSampler:
    learner: Any  # a ShardedLearner
    stop_ids: frozenset[int]
    concurrency: int
    version: int = 0
    handles: WeakSet[KVCacheHandle] = field(default_factory=WeakSet)  # those that some episode still holds

    def sync(self, version: int) -> None:
        self.version = version

    def sample(self, requests: Sequence[Request], max_tokens: int, temperature: float) -> list[Completion]:
        assigned = assign_requests(requests, self.learner.ranks.size)
        work = [{index: requests[index] for index in indices} for indices in assigned]
        held = {handle.number for handle in self.handles}
        settings = self.stop_ids, self.concurrency, max_tokens, temperature
        # A signal cuts the call short. If its handler then lets the run go on, the work is done again.
        while None in (replies := sample_on_all_ranks(self.learner, work, held, *settings)):
            pass
        by_index = {index: completion for reply in replies if reply for index, completion in reply.items()}
        self.handles.update(completion.cache for completion in by_index.values() if completion.cache)
        return [by_index[index] for index in range(len(requests))]


def assign_requests(requests: Sequence[Request], size: int) -> list[list[int]]:
    """Send a later turn to the rank with its cache. The rest fill the ranks evenly, in order, to keep groups."""
    assigned: list[list[int]] = [[] for _ in range(size)]
    for index, request in enumerate(requests):
        if request.cache:
            assigned[request.cache.rank].append(index)
    quotas = [len(range(rank, len(requests), size)) for rank in range(size)]
    free = (rank for rank, quota in enumerate(quotas) for _ in range(quota - len(assigned[rank])))
    for index, request in enumerate(requests):
        if not request.cache:
            assigned[next(free)].append(index)
    return assigned


def sample_on_all_ranks(
    learner: Any, work: list[dict[int, Request]], held: set[int], *settings: Any
) -> list[dict[int, Completion] | None]:
    """Sample each rank's requests. The weights stay gathered until another kind of work, for later turns."""
    with learner.ranks.together("sample", work, held, *settings):
        learner.shards.load()
        learner.policy.keep_gathered(True)
        learner.kv_caches = {number: prefix for number, prefix in learner.kv_caches.items() if number in held}
        return list(learner.ranks.gather(sample_on_rank(learner, work[learner.ranks.rank], *settings)))


def sample_on_rank(
    learner: Any,
    work: dict[int, Request],
    stop_ids: frozenset[int],
    concurrency: int,
    max_tokens: int,
    temperature: float,
) -> dict[int, Completion] | None:
    kv_caches = learner.kv_caches
    requests = [replace(each, cache=each.cache and kv_caches.get(each.cache.number)) for each in work.values()]
    try:
        completions = LocalSampler(learner.policy, stop_ids, concurrency).sample(requests, max_tokens, temperature)
    except CancelledError:
        return None
    for completion in completions:
        if completion.cache:
            handle = KVCacheHandle(learner.ranks.rank, next(HANDLE_IDS))
            kv_caches[handle.number], completion.cache = completion.cache, handle
    return dict(zip(work, completions, strict=True))
