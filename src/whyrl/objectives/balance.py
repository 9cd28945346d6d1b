"""The load-balancing loss of the Switch Transformer, over a whole update."""

import torch
from torch import Tensor


def expert_counts(routes: Tensor, experts: int) -> Tensor:  # [tokens, layers, k] -> [layers, experts]
    layers = routes.shape[1]
    slots = routes.long() + experts * torch.arange(layers, device=routes.device)[:, None]
    return slots.flatten().bincount(minlength=layers * experts).view(layers, experts)


def balance_loss(
    shares: Tensor,  # [tokens, layers, experts], the routers' probabilities at some of the update's tokens
    counts: Tensor,  # [layers, experts], over all of them
    top_k: int,
) -> Tensor:  # [tokens]
    """Summed over the update: experts × Σ load × mean probability, averaged over layers. Even use gives 1."""
    choices = counts[0].sum()
    load, tokens = counts / choices, choices / top_k
    return counts.shape[1] * (shares * load).sum(-1).mean(-1) / tokens
