"""A rollout's episodes, as the objective's flat tokens and the model's micro-batches."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import accumulate

import torch
from torch import Tensor

from whyrl.models.logprobs import token_logprobs
from whyrl.models.policy import Policy
from whyrl.objectives.tokens import Tokens
from whyrl.rollout.episode import Episode


@dataclass
class Batch:
    """A subset of it is a list of episode indices. `tokens` stays on the CPU."""

    episodes: list[Episode]
    tokens: Tokens
    spans: list[range]  # each episode's place in `tokens`
    temperature: float
    micro_batch_tokens: int

    @classmethod
    def of(cls, episodes: list[Episode], temperature: float, micro_batch_tokens: int) -> "Batch":
        lengths = [episode.length for episode in episodes]
        spans = [range(end - length, end) for end, length in zip(accumulate(lengths), lengths, strict=True)]
        sampled = [logprob for episode in episodes for segment in episode.segments for logprob in segment.logprobs]
        unknown = torch.full((sum(lengths),), torch.nan)
        tokens = Tokens(
            episode=torch.repeat_interleave(torch.tensor(lengths, dtype=torch.long)),
            advantage=torch.zeros_like(unknown),
            weight=torch.zeros_like(unknown),
            sampler=torch.tensor(sampled) if sampled else unknown.clone(),
            old=unknown.clone(),
            reference=unknown.clone(),
            chosen=torch.zeros_like(unknown, dtype=torch.bool),
        )
        return cls(episodes, tokens, spans, temperature, micro_batch_tokens)

    def places(self, subset: Sequence[int]) -> Tensor:  # -> [the subset's tokens]
        return torch.tensor([place for index in subset for place in self.spans[index]], dtype=torch.long)

    def micro_batches(self, subset: Sequence[int]) -> Iterator[list[int]]:
        """Whole episodes, up to the token budget. What an episode shares with the one before it is free."""
        micro: list[int] = []
        used, previous = 0, list[int]()
        for index in subset:
            sequences = [segment.ids for segment in self.episodes[index].segments]
            length, shared = sum(map(len, sequences)), shared_prefix(previous, sequences[0])
            if micro and used + length - shared > self.micro_batch_tokens:
                yield micro
                micro, used, shared = [], 0, 0
            micro.append(index)
            used, previous = used + length - shared, sequences[0]
        if micro:
            yield micro

    def forward(self, policy: Policy, micro: Sequence[int], with_entropy: bool = False) -> tuple[Tensor, Tensor | None]:
        segments = [segment for index in micro for segment in self.episodes[index].segments]
        ids, masks = [segment.ids for segment in segments], [segment.mask for segment in segments]
        return token_logprobs(policy, ids, masks, self.temperature, with_entropy)

    @torch.no_grad()
    def logprobs(self, policy: Policy, subset: Sequence[int]) -> Tensor:  # -> [the subset's tokens]
        written = [index for index in subset if self.spans[index]]
        pieces = [self.forward(policy, micro)[0].cpu() for micro in self.micro_batches(written)]
        return torch.cat(pieces) if pieces else torch.zeros(0)


def shared_prefix(a: list[int], b: list[int]) -> int:
    return next((index for index, (x, y) in enumerate(zip(a, b, strict=False)) if x != y), min(len(a), len(b)))
