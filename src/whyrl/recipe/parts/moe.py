"""`[moe]`: what training does to the routers of a mixture of experts."""

from collections.abc import Iterator
from typing import TYPE_CHECKING

from pydantic import Field

from whyrl.recipe.table import Part

if TYPE_CHECKING:
    from whyrl.recipe.schema import Recipe


class Moe(Part):
    freeze_router: bool = False
    """Keep the routers' weights as they are. Routes can still change, since the routers' inputs do."""
    jitter: float = Field(0.0, ge=0, le=1)
    """In the trainer, multiply each router's input by noise between `1 - jitter` and `1 + jitter`."""
    balance_coef: float = Field(0.0, ge=0)
    """The weight of a load-balancing loss, which is 1 when the experts are used evenly."""
    replay: bool = False
    """Make the trainer use the experts that the sampler chose. The gate still gets its gradient."""

    def without_effect(self, recipe: "Recipe") -> Iterator[tuple[list[str], str]]:
        if recipe.model.lora_rank:
            yield ["freeze_router"], "under LoRA a router is frozen unless `model.lora_targets` names it"
        if recipe.algorithm.name == "sft":
            yield ["replay"], "SFT samples nothing, so there are no routes to replay"
