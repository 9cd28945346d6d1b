"""Clip-Cov and KL-Cov: find the few tokens that drive entropy down.

Entropy falls with the covariance of advantage and log-prob. The choice is made once an update, over all its tokens,
so it does not depend on micro-batches.
"""

import torch
from torch import Tensor

from whyrl.objectives.losses import clipped
from whyrl.objectives.tokens import Tokens
from whyrl.recipe.schema import Algorithm


def choose_tokens(
    logprobs: Tensor,  # [tokens], under the current policy
    tokens: Tokens,
    algorithm: Algorithm,
    generator: torch.Generator,
) -> Tensor:  # [tokens], boolean
    covariance = (tokens.advantage - tokens.advantage.mean()) * (logprobs - logprobs.mean())
    count = max(1, int(algorithm.cov_fraction * len(covariance)))
    if algorithm.clip == "kl-cov":
        picks = covariance.topk(count).indices
    else:
        in_band = (covariance > algorithm.cov_low) & (covariance < algorithm.cov_high)
        eligible = (in_band & ~clipped(logprobs, tokens, algorithm)).nonzero().flatten()
        picks = eligible[torch.randperm(len(eligible), generator=generator)[:count]]
    return torch.zeros_like(tokens.chosen).index_fill(0, picks, True)
