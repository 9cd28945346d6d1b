"""`[learner]`: how the trained model is held and computed, to fit a card or to run faster on it."""

from collections.abc import Iterator
from typing import TYPE_CHECKING, Literal

from whyrl.recipe.table import Part

if TYPE_CHECKING:
    from whyrl.recipe.schema import Recipe


class Learner(Part):
    quantization: Literal["none", "nf4"] = "none"
    """`nf4` is QLoRA: the frozen linear layers are kept in 4 bits, by bitsandbytes."""
    optimizer: Literal["adamw", "adamw-8bit"] = "adamw"
    """`adamw-8bit` keeps Adam's moments in 2 bytes a weight and not 8, by bitsandbytes."""
    offload: bool = False
    """Keep master weights, gradients, Adam's moments and the reference in the host's memory, and step there."""
    fp8: bool = False
    """Multiply in FP8 in the decoder's linear layers, by torchao. A CPU emulates it."""

    def impossible(self, recipe: "Recipe") -> Iterator[str]:
        if self.quantization == "none":
            return
        if not recipe.model.lora_rank:
            yield "`learner.quantization` needs an adapter: 4-bit weights cannot be trained. Set `model.lora_rank`."
        if self.fp8:
            yield "`learner.fp8` and `learner.quantization` both replace the linear layers. Choose one."
        if recipe.sampler.quantization != "none":
            yield "`sampler.quantization` would round weights that `learner.quantization` has rounded. Choose one."

    def without_effect(self, recipe: "Recipe") -> Iterator[tuple[list[str], str]]:
        if recipe.model.device == "cpu":
            yield ["offload"], "`model.device` is cpu, so everything is in the host's memory already"
