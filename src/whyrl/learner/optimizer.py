"""AdamW on the master weights, with its moments in fp32 or in 8 bits."""

from collections.abc import Collection
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer

from whyrl.errors import require
from whyrl.models.bitsandbytes import import_offline
from whyrl.recipe.schema import Recipe


def new_optimizer(masters: Collection[Tensor], embeddings: Collection[Tensor], recipe: Recipe) -> Optimizer:
    """Its state is made now, not in the first step: there it would land between the gradients, and leave holes."""
    groups: list[dict[str, Any]] = [
        {"params": [master for master in masters if master.ndim > 1], "weight_decay": recipe.train.weight_decay},
        {"params": [master for master in masters if master.ndim <= 1]},
    ]
    if recipe.learner.optimizer == "adamw-8bit":
        return eight_bit_adamw(groups, set(embeddings))
    optimizer = torch.optim.AdamW(groups, weight_decay=0.0, fused=True)
    for master in masters:
        zeros = {"exp_avg": torch.zeros_like(master), "exp_avg_sq": torch.zeros_like(master)}
        optimizer.state[master] = {"step": master.new_zeros(()), **zeros}
    return optimizer


def eight_bit_adamw(groups: list[dict[str, Any]], embeddings: set[Tensor]) -> Optimizer:
    """Embeddings keep fp32 moments: most of their rows see no gradient for long, and would round to nothing."""
    import_offline()
    require("quant", "bitsandbytes")
    from bitsandbytes.optim import AdamW8bit

    optimizer: Any = AdamW8bit(groups, weight_decay=0.0)
    for number, group in enumerate(optimizer.param_groups):
        for place, master in enumerate(group["params"]):
            optimizer.args.optim_bits = 32 if master in embeddings else 8  # read only here
            optimizer.init_state(group, master, number, place)

    def count_in(kind: Any) -> None:
        for state in optimizer.state.values():
            state["step"] = kind(state["step"])

    # bitsandbytes counts its steps in an int. Between steps it is a tensor, saved and restored like the rest.
    count_in(torch.tensor)
    optimizer.register_step_pre_hook(lambda *_: count_in(int))
    optimizer.register_step_post_hook(lambda *_: count_in(torch.tensor))
    return optimizer


def moments(optimizer: Optimizer, master: Tensor) -> dict[str, Tensor]:
    """What the optimizer has learnt about a weight: its state, less the constant tables of the 8-bit format."""
    return {key: value for key, value in optimizer.state[master].items() if not key.startswith("qmap")}
