"""Sampling on the sharded learner's own weights: every rank gathers them, and writes its share of the completions."""

from collections.abc import Sequence
from concurrent.futures import CancelledError
from dataclasses import dataclass, field, replace
from itertools import count
from weakref import WeakSet

from whyrl.trainer.fsdp.ranks import WorkerGroup
from whyrl.trainer.inference.local import LocalSampler
from whyrl.trainer.inference.sampler import Completion, Request

NUMBERS = count()


@dataclass(frozen=True)
class KVCacheHandle:
    """Stands for a turn's cache, which stays on the rank that made it."""

    rank: int
    number: int


@dataclass
class ShardedSampler:
    ranks: WorkerGroup
    stop_ids: frozenset[int]
    concurrency: int
    version: int = 0
    tickets: WeakSet[KVCacheHandle] = field(default_factory=WeakSet)  # those that some episode still holds

    def sync(self, version: int) -> None:
        self.version = version

    def sample(self, requests: Sequence[Request], max_tokens: int, temperature: float) -> list[Completion]:
        shares = share_requests(requests, self.ranks.size)
        work = [{index: requests[index] for index in share} for share in shares]
        held = {ticket.number for ticket in self.tickets}
        settings = self.stop_ids, self.concurrency, max_tokens, temperature
        # A signal cuts the order short. If its handler then lets the run go on, the work is done again.
        while None in (replies := self.ranks.order(sample_share, work, held, *settings)):
            pass
        by_index = {index: completion for reply in replies for index, completion in reply.items()}
        self.tickets.update(completion.cache for completion in by_index.values() if completion.cache)
        return [by_index[index] for index in range(len(requests))]


def share_requests(requests: Sequence[Request], size: int) -> list[list[int]]:
    """A later turn goes where its cache is. The rest fill the ranks evenly and in order, so groups stay together."""
    shares: list[list[int]] = [[] for _ in range(size)]
    for index, request in enumerate(requests):
        if request.cache:
            shares[request.cache.rank].append(index)
    quotas = [len(range(rank, len(requests), size)) for rank in range(size)]
    free = (rank for rank, quota in enumerate(quotas) for _ in range(quota - len(shares[rank])))
    for index, request in enumerate(requests):
        if not request.cache:
            shares[next(free)].append(index)
    return shares


def sample_share(
    ranks: WorkerGroup,
    work: list[dict[int, Request]],
    held: set[int],
    stop_ids: frozenset[int],
    concurrency: int,
    max_tokens: int,
    temperature: float,
) -> dict[int, Completion] | None:
    """The weights stay gathered until an order of another kind, so an episode's later turns cost no traffic."""
    learner, rank = ranks.learner, ranks.rank
    learner.policy.keep_gathered(True)
    pasts = learner.pasts = {number: past for number, past in learner.pasts.items() if number in held}
    requests = [replace(each, cache=each.cache and pasts.get(each.cache.number)) for each in work[rank].values()]
    try:
        completions = LocalSampler(learner.policy, stop_ids, concurrency).sample(requests, max_tokens, temperature)
    except CancelledError:
        return None
    for completion in completions:
        if completion.cache:
            ticket = KVCacheHandle(rank, next(NUMBERS))
            pasts[ticket.number], completion.cache = completion.cache, ticket
    return dict(zip(work[rank], completions, strict=True))
