"""A weight, between whole on rank 0 and cut into the ranks' rows. Every rank must make the same call."""

import torch
import torch.distributed as dist
from torch import Tensor

from whyrl.learner.state import own_rows, rows_per_rank
from whyrl.parallel.ranks import Ranks


def gather_rows(ranks: Ranks, rows: Tensor, shape: torch.Size, dtype: torch.dtype) -> Tensor | None:
    """The whole weight, on rank 0's device."""
    padded = torch.zeros(rows_per_rank(shape[0], ranks.size), *shape[1:], dtype=dtype, device=ranks.device)
    padded[: len(rows)] = rows
    if ranks.rank:
        dist.gather(padded)
        return None
    parts = padded.new_empty(ranks.size, *padded.shape)
    dist.gather(padded, list(parts))
    return parts.flatten(0, 1)[: shape[0]]


def deal_rows(ranks: Ranks, weight: Tensor | None, shape: torch.Size) -> Tensor:
    """This rank's rows of the `weight` that rank 0 gives, in fp32."""
    whole = torch.empty(shape, device=ranks.device)
    if weight is not None:
        whole.copy_(weight)
    dist.broadcast(whole, 0)
    return own_rows([whole], ranks.rank, ranks.size)
