"""`[parallel]`: training sharded over several devices."""

from collections.abc import Iterator
from typing import TYPE_CHECKING

from pydantic import Field

from whyrl.recipe.table import Part

if TYPE_CHECKING:
    from whyrl.recipe.schema import Recipe


class Parallel(Part):
    devices: int = Field(1, ge=1, le=64)
    """Shard over this many of this machine's devices, with a process for each. Under torchrun, leave it at 1."""
    timeout: float = Field(1800.0, gt=0, le=1e6)
    """Seconds that one rank waits for another before the job ends. Waiting for graders and tools has no limit."""

    def impossible(self, recipe: "Recipe") -> Iterator[str]:
        if self.devices > 1:
            yield from unshardable(recipe)


def unshardable(recipe: "Recipe") -> Iterator[str]:
    if recipe.learner.quantization != "none":
        yield "`learner.quantization` is for one device: NF4 blocks cannot be sharded. Remove it, and keep the LoRA."
    if recipe.learner.optimizer != "adamw":
        yield "`learner.optimizer` must be adamw on several devices: 8-bit state could not resume on another number."
    if recipe.model.device == "mps":
        yield "`model.device` is mps, which cannot be sharded over. Use one device."
