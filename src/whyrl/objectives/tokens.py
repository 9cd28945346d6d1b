"""The objective's input: trained tokens in one flat row, so there is no padding to mask."""

from dataclasses import dataclass, fields

import torch
from torch import Tensor


@dataclass
class Tokens:
    """Each field is [tokens]. An episode's tokens are always together in one `Tokens`."""

    episode: Tensor  # the index of the token's episode
    advantage: Tensor
    weight: Tensor  # its share of the update's loss, from `reduction_weights`
    sampler: Tensor  # log-prob under the sampler
    old: Tensor  # log-prob under the trainer, before the rollout's first update
    reference: Tensor  # log-prob under the reference
    chosen: Tensor  # picked by Clip-Cov or KL-Cov

    def __getitem__(self, index: Tensor) -> "Tokens":
        return Tokens(*(getattr(self, field.name)[index] for field in fields(self)))

    def to(self, device: torch.device) -> "Tokens":
        return Tokens(*(getattr(self, field.name).to(device) for field in fields(self)))


def episode_sum(values: Tensor, episode: Tensor) -> Tensor:  # [tokens], [tokens] -> [tokens]
    """For each token, the sum of `values` over its episode."""
    return values.new_zeros(int(episode.max()) + 1).index_add(0, episode, values).index_select(0, episode)


def reduction_weights(episode: Tensor, reduction: str, max_tokens: int) -> Tensor:  # [tokens] -> [tokens]
    """Weights that turn a sum over tokens into the chosen mean.

    They are fixed over the whole update, tied groups included, before anything is split or skipped. The loss of any
    micro-batch is then a plain weighted sum, and the sums add up to the same gradient however the batch is cut.
    """
    ones = torch.ones(len(episode), device=episode.device)
    if reduction == "token-mean":
        return ones / len(episode)
    episodes = len(episode.unique())
    if reduction == "constant":
        return ones / (episodes * max_tokens)
    return ones / (episodes * episode_sum(ones, episode))
