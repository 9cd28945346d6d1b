"""`[sampler]`: what writes the rollouts, and how far ahead of training."""

from collections.abc import Iterator
from typing import TYPE_CHECKING, Literal

from pydantic import Field

from whyrl.recipe.table import Part

if TYPE_CHECKING:
    from whyrl.recipe.schema import Recipe


class Sampler(Part):
    engine: Literal["local", "vllm"] = "local"
    """`local` samples in the trainer's own process. `vllm` takes its settings from `[vllm]`."""
    max_staleness: int = Field(0, ge=0, le=16)
    """Above 0, rollouts are sampled while earlier ones are trained on, by weights that are at most this many steps old.
    `algorithm.correction` then defaults to `token-truncate`."""
    device: str = Field("", pattern=r"^(|cpu|mps|cuda(:\d+)?)$")
    """Where the local engine keeps a copy of the weights, such as `cuda:1`. Empty: with the trainer."""
    quantization: Literal["none", "fp8", "int8", "int4"] = "none"
    """Of the local engine's weights, by torchao. Evaluation stays unquantised."""
    max_kl: float = Field(0.05, gt=0)
    """A sampler that may be lossy must start within this many nats a token of the trainer, or the run is refused."""

    @property
    def may_be_lossy(self) -> bool:
        """Nothing tells what a server has been started with."""
        return self.engine != "local" or self.quantization != "none"

    @property
    def has_own_weights(self) -> bool:
        return self.may_be_lossy or bool(self.max_staleness or self.device)

    def without_effect(self, recipe: "Recipe") -> Iterator[tuple[list[str], str]]:
        if recipe.algorithm.name == "sft":
            yield ["max_staleness", "device", "quantization", "max_kl"], "SFT trains on no samples"
        elif self.engine != "local":
            yield ["device", "quantization"], "it is the local engine's. Use the keys of `[vllm]`"
        elif not self.may_be_lossy:
            yield ["max_kl"], "this sampler has the trainer's own arithmetic"
