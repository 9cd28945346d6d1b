"""A model whose decoder layers are sharded by FSDP2.

Each layer is gathered for its forward and backward pass, so all ranks must make the same passes. What lies outside
the layers (embeddings, last norm, head) stays gathered after a pass, and so the head can run on any rank at any time.
"""

from collections.abc import Callable
from concurrent.futures import CancelledError
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import torch.distributed as dist
from torch import Tensor
from torch.distributed.fsdp import FSDPModule

from whyrl.trainer.fsdp.ranks import Ranks
from whyrl.trainer.models.policy import Policy


@dataclass
class ShardedPolicy(Policy):
    ranks: Ranks | None = None  # None during the parity checks
    # Runs a pass that only rank 0 wants, such as a drift measurement, while the other ranks make a dummy one.
    forward_for_rank_0: Callable[[Callable[[], Any]], Any] | None = None
    layers: list[FSDPModule] = field(default_factory=list)
    is_gathered: bool = False  # every rank holds all the layers, and can make passes of its own

    def rank_and_world_size(self) -> tuple[int, int]:
        return (self.ranks.rank, self.ranks.size) if self.ranks and self.ranks.is_together else (0, 1)

    def all_gather_object(self, value: Any) -> list[Any]:
        values = [value] * self.rank_and_world_size()[1]
        if len(values) > 1:
            dist.all_gather_object(values, value)
        return values

    def trunk(self, ids: Tensor, **kwargs: Any) -> Tensor:
        if self.separate_head:
            return self.guarded_forward(self.model.trunk, ids, **kwargs)
        return super().trunk(ids, **kwargs)

    def guarded_forward(self, forward: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        """Begin a pass through the layers, before any of FSDP's hooks run."""
        if self.ranks and not self.ranks.is_together:
            assert self.forward_for_rank_0
            return self.forward_for_rank_0(partial(forward, *args, **kwargs))
        if self.ranks and self.is_gathered and self.ranks.is_cancelled:
            raise CancelledError  # with the layers gathered, no other rank waits for this one's passes
        return forward(*args, **kwargs)

    def keep_gathered(self, wanted: bool) -> None:
        if wanted != self.is_gathered:
            self.is_gathered = wanted
            for layer in self.layers:
                layer.set_reshard_after_forward(not wanted)
                layer.unshard() if wanted else layer.reshard()
