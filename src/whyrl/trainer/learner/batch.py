"""A rollout's episodes, as the objective's flat tokens and the model's micro-batches.

Episodes into micro-batches, and micro-batches to ranks.
"""

from bisect import bisect_left
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from itertools import accumulate
from typing import NamedTuple

import torch
from torch import Tensor

from whyrl.trainer.models.logprobs import Measure, score_tokens
from whyrl.trainer.models.packing import shared_prefix
from whyrl.trainer.models.policy import FILLER, Policy
from whyrl.trainer.models.routers import RoutingOverride
from whyrl.trainer.objectives.losses import LossInputs
from whyrl.trainer.rollout.episode import Episode, Segment


class TokenCount(NamedTuple):
    tokens: int
    shared: int  # with the episode before it. These are free if both are in one micro-batch


def balance_across_ranks(sizes: Sequence[TokenCount], budget: int, ranks: int) -> list[list[range]]:
    """Runs of episodes for each rank. In order, so that a group's episodes mostly share their prompt's pass.

    Ranks meet at every layer, so a round of passes takes as long as its largest. There are as few rounds as the
    budget allows, the largest run is as small as it can be, and runs of like size go in the same round.
    """
    runs = pack_by_token_budget(sizes, budget)
    if ranks == 1:
        return [runs]
    places = -(-len(runs) // ranks) * ranks
    least = bisect_left(range(budget), True, key=lambda smaller: len(pack_by_token_budget(sizes, smaller)) <= places)
    runs = sorted(pack_by_token_budget(sizes, least), key=lambda run: -cost(sizes, run))
    runs += [range(0)] * (-len(runs) % ranks)
    return [runs[rank::ranks] for rank in range(ranks)]


def pack_by_token_budget(sizes: Sequence[TokenCount], budget: int) -> list[range]:
    """Whole episodes, up to the budget. One that is larger goes alone."""
    runs, start, used = [], 0, 0
    for index, (tokens, shared) in enumerate(sizes):
        if index > start and used + tokens - shared > budget:
            runs.append(range(start, index))
            start, used = index, 0
        used += tokens - shared if index > start else tokens
    return [*runs, range(start, len(sizes))] if sizes else []


def cost(sizes: Sequence[TokenCount], run: range) -> int:
    return sum(sizes[index].tokens for index in run) - sum(sizes[index].shared for index in run[1:])


@dataclass
class Batch:
    """A subset of it is a list of episode indices. `tokens` stays on the CPU."""

    episodes: list[Episode]
    tokens: LossInputs
    spans: list[range]  # each episode's place in `tokens`
    temperature: float
    micro_batch_tokens: int
    lesson: dict[str, Tensor] = field(default_factory=dict)  # what the teacher made of each token, if there is one
    rollout: list[Episode] = field(default_factory=list)  # `episodes` and those that dynamic sampling passed over
    steer: Callable[[list[Segment]], RoutingOverride] | None = None  # what the routers are to do in a pass over them

    @classmethod
    def of(cls, episodes: list[Episode], temperature: float, micro_batch_tokens: int) -> "Batch":
        lengths = [episode.length for episode in episodes]
        spans = [range(end - length, end) for end, length in zip(accumulate(lengths), lengths, strict=True)]
        sampled = [logprob for episode in episodes for segment in episode.segments for logprob in segment.logprobs]
        unknown = torch.full((sum(lengths),), torch.nan)
        tokens = LossInputs(
            episode=torch.repeat_interleave(torch.tensor(lengths, dtype=torch.long)),
            advantage=torch.zeros_like(unknown),
            weight=torch.zeros_like(unknown),
            sampler=torch.tensor(sampled) if sampled else unknown.clone(),
            old=unknown.clone(),
            reference=unknown.clone(),
            chosen=torch.zeros_like(unknown, dtype=torch.bool),
        )
        return cls(episodes, tokens, spans, temperature, micro_batch_tokens, rollout=episodes)

    def places(self, subset: Sequence[int]) -> Tensor:  # -> [the subset's tokens]
        return torch.tensor([place for index in subset for place in self.spans[index]], dtype=torch.long)

    def micro_batches(self, subset: Sequence[int], rank: int = 0, ranks: int = 1) -> list[list[int]]:
        """A rank has as many as any other. Those that are empty only keep it in step."""
        sizes, previous = [], list[int]()
        for index in subset:
            sequences = [segment.ids for segment in self.episodes[index].segments]
            sizes.append(TokenCount(sum(map(len, sequences)), shared_prefix(previous, sequences[0])))
            previous = sequences[0]
        return [[subset[n] for n in run] for run in balance_across_ranks(sizes, self.micro_batch_tokens, ranks)[rank]]

    def passes(self, policy: Policy, subset: Sequence[int]) -> Iterator[list[int]]:
        """This rank's micro-batches. Where another rank has one more, this makes a pass that counts for nothing."""
        for micro in self.micro_batches(subset, *policy.place()):
            if micro:
                yield micro
                continue
            logprobs = score_tokens(policy, [FILLER], [[False, True, True]], 1.0)["logprobs"]
            if logprobs.requires_grad:
                (0 * logprobs.sum()).backward()

    def forward(self, policy: Policy, micro: Sequence[int], measures: Sequence[Measure] = ()) -> dict[str, Tensor]:
        segments = [segment for index in micro for segment in self.episodes[index].segments]
        ids, masks = [segment.ids for segment in segments], [segment.mask for segment in segments]
        return score_tokens(
            policy, ids, masks, self.temperature, measures, self.steer(segments) if self.steer else None
        )

    @torch.no_grad()
    def measure(self, policy: Policy, subset: Sequence[int], measures: Sequence[Measure] = ()) -> dict[str, Tensor]:
        """As `forward`, for a subset of any size, with no gradient, and on the CPU."""
        order = {index: place for place, index in enumerate(subset) if self.spans[index]}
        own = {
            order[micro[0]]: {name: value.cpu() for name, value in self.forward(policy, micro, measures).items()}
            for micro in self.passes(policy, list(order))
        }
        by_place = {place: piece for each in policy.all_gather_object(own) for place, piece in each.items()}
        pieces = [by_place[place] for place in sorted(by_place)] or [{"logprobs": torch.zeros(0)}]
        return {name: torch.cat([piece[name] for piece in pieces]) for name in pieces[0]}

    def logprobs(self, policy: Policy, subset: Sequence[int]) -> Tensor:  # -> [the subset's tokens]
        return self.measure(policy, subset)["logprobs"]
