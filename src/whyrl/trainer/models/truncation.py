"""Top-p and top-k sampling draw from a position's likeliest tokens, renormalised. The trainer scores that distribution.

What passes from the sampler to the trainer is the number of tokens that were kept. The mass of the n likeliest tokens
is continuous in the logits, so neither rounding nor an update makes a log-prob jump, as it would if top-p were applied
again and took one token more or fewer.
"""

from typing import NamedTuple

import torch
from torch import Tensor

from whyrl.trainer.models.logprobs import Chunk, LogitStatistic
from whyrl.trainer.models.packing import take_rows

FIRST_WIDTH, WIDTH_GROWTH = 64, 16  # Most rows keep few tokens, and sorting a whole vocabulary is slow.


class Truncation(NamedTuple):
    """Sampling keeps the `top_k` likeliest tokens, and of those the fewest that hold `top_p` of their mass."""

    top_p: float = 1.0
    top_k: int = 0  # 0 is no limit

    @property
    def is_active(self) -> bool:
        return self.top_p < 1 or self.top_k > 0


NO_TRUNCATION = Truncation()


@torch.no_grad()
def count_kept(logprobs: Tensor, truncation: Truncation) -> Tensor:  # [rows, vocabulary] -> [rows]
    """Return how many tokens each row keeps. Top-k comes first, as in transformers and vLLM."""
    limit = min(truncation.top_k or logprobs.shape[1], logprobs.shape[1])
    counts = torch.full((len(logprobs),), limit, device=logprobs.device)
    if truncation.top_p == 1:
        return counts
    rows, width = torch.arange(len(logprobs), device=logprobs.device), limit if truncation.top_k else FIRST_WIDTH
    while len(rows):
        width = min(width, limit)
        mass = logprobs[rows].topk(width).values.exp().cumsum(-1)
        needed = truncation.top_p * (mass[:, -1:] if width == limit else 1.0)
        found = (mass < needed).sum(-1) + 1
        counts[rows] = found.clamp(max=limit)
        rows, width = rows[(found > width) & (width < limit)], width * WIDTH_GROWTH
    return counts


def truncate(logprobs: Tensor, counts: Tensor) -> Tensor:  # [rows, vocabulary], [rows] -> [rows, vocabulary]
    """Return the distribution over each row's `counts` likeliest tokens."""
    values, ids = logprobs.topk(int(counts.max()))
    values = values.masked_fill(torch.arange(ids.shape[1], device=ids.device) >= counts[:, None], -torch.inf)
    return torch.full_like(logprobs, -torch.inf).scatter_(1, ids, values.log_softmax(-1))


def kept_mass(top_p: Tensor, top_k: Tensor) -> LogitStatistic:  # [scored tokens] each, on the CPU
    """Return a statistic with the number of tokens that each position keeps, and the log of their mass.

    The sampled token is always kept. If it is no longer among the likeliest, it replaces the last of them.
    """

    def statistic(chunk: Chunk) -> dict[str, Tensor]:
        counts = _count_by_token(chunk, top_p[chunk.tokens], top_k[chunk.tokens])
        values, ids = chunk.logprobs.topk(width := int(counts.max()))
        places = torch.arange(width, dtype=torch.int32, device=ids.device).expand_as(ids)
        rank = torch.full_like(chunk.logprobs, width, dtype=torch.int32).scatter_(1, ids, places)
        is_outside = rank[chunk.rows, chunk.targets] >= counts
        # Column n of a row holds the mass of its n likeliest tokens.
        masses = torch.nn.functional.pad(values.exp().cumsum(-1), (1, 0))
        mass = take_rows(masses.flatten(), chunk.rows * (width + 1) + counts - is_outside.long())
        own = chunk.at(chunk.targets[:, None])[:, 0]
        # A token that was the only choice has a log-prob of exactly 0, and no gradient.
        mass = torch.where(counts == 1, 1.0, mass + own.exp() * is_outside)
        return {"kept": counts, "log_mass": torch.where(counts == 1, own, mass.log())}

    return statistic


def _count_by_token(chunk: Chunk, top_p: Tensor, top_k: Tensor) -> Tensor:  # -> [the chunk's tokens]
    vocabulary = chunk.logprobs.shape[1]
    counts = top_k.where(top_k > 0, vocabulary).clamp(max=vocabulary).to(chunk.rows.device)
    for p, k in set(zip(top_p[top_p < 1].tolist(), top_k[top_p < 1].tolist(), strict=True)):
        chosen = ((top_p == p) & (top_k == k)).to(counts.device)
        rows, row_of = chunk.rows[chosen].unique(return_inverse=True)
        counts[chosen] = count_kept(chunk.logprobs.detach()[rows], Truncation(p, k))[row_of]
    return counts
