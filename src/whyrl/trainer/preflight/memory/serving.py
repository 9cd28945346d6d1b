"""A card of a vLLM server that whyrl starts. It takes a fixed share of the card, and what is left of that is cache."""

from dataclasses import dataclass
from functools import cached_property
from math import ceil

from whyrl.recipe.schema import COLOCATED_SHARE, Recipe
from whyrl.trainer.preflight.memory.activations import forward_only
from whyrl.trainer.preflight.memory.gpus import Gpu
from whyrl.trainer.preflight.memory.model_dims import ModelDims
from whyrl.trainer.preflight.memory.trainer import NCCL_BUFFERS, Parts, number_size

SHARE = "--gpu-memory-utilization"
DEFAULT_SHARE = 0.92  # vLLM's own
RUNTIME = 1.5e9  # its CUDA context and its graphs, which it keeps in its sleep


def starts_servers(recipe: Recipe) -> bool:
    return recipe.sampler.engine == "vllm" and not recipe.vllm.urls


def flag(args: list[str], *names: str) -> str | None:
    """The last value given under any of these names; empty for a switch, and None if it is not there."""
    value = None
    for arg, following in zip(args, [*args[1:], ""], strict=False):
        name, equals, own = arg.partition("=")
        if name.replace("_", "-") in names:
            value = own if equals else "" if following.startswith("-") else following
    return value


def with_flag(args: list[str], name: str, value: str) -> list[str]:
    spelt = [arg.replace("_", "-") for arg in args]
    dropped = [
        arg.partition("=")[0] == name or before == name for before, arg in zip(["", *spelt], spelt, strict=False)
    ]
    return [arg for arg, is_dropped in zip(args, dropped, strict=True) if not is_dropped] + [f"{name}={value}"]


def quantization(recipe: Recipe) -> str:
    return flag(recipe.vllm.args, "--quantization", "-q") or ""


def share(recipe: Recipe) -> float:
    """A value that vLLM would refuse is left for vLLM to explain."""
    usual = COLOCATED_SHARE if recipe.vllm.colocate else DEFAULT_SHARE
    try:
        asked = float(flag(recipe.vllm.args, SHARE) or usual)
    except ValueError:
        return usual
    return asked if 0 < asked <= 1 else usual


@dataclass
class Serving:
    recipe: Recipe
    shape: ModelDims
    gpu: Gpu
    episode: int  # tokens

    def __post_init__(self) -> None:
        self.size, self.cards = number_size(self.recipe.model.precision, self.gpu), self.recipe.vllm.tensor_parallel
        self.is_quantised = "8" in quantization(self.recipe)  # any other format is counted as unquantised

    @cached_property
    def weights(self) -> float:
        shape, model = self.shape, self.recipe.model
        small = (shape.linear_weights + shape.experts) * self.is_quantised
        adapter = shape.trained(model) if model.lora_rank else 0
        return (self.size * (shape.weights + adapter - small) + small) / self.cards

    @cached_property
    def awake(self) -> Parts:
        """vLLM finds its own working memory by a trial pass, over more tokens and rows on a large card."""
        is_large = self.gpu.memory >= 70 * 2**30 and "a100" not in self.gpu.name.lower()
        tokens, rows = (8192, 1024) if is_large else (2048, 256)
        working = forward_only(self.shape, tokens, self.size) / self.cards + 4 * rows * self.shape.vocabulary
        cache = share(self.recipe) * self.gpu.memory - self.weights - working - RUNTIME
        return {"sampler": self.weights, "cache": max(0, cache), "server": working + RUNTIME}

    @property
    def asleep(self) -> Parts:
        return {"server": RUNTIME}

    @property
    def cache_tokens(self) -> int:
        """Of one server. A layer with a sliding window keeps only that much of an episode."""
        shape, length = self.shape, self.episode
        size = 1 if "8" in (flag(self.recipe.vllm.args, "--kv-cache-dtype") or "") else self.size
        kept = sum(min(window or length, length) for window in shape.windows) or length
        heads = ceil(shape.key_heads / self.cards)  # with fewer of them than cards, each card has a copy of one
        return int(self.awake["cache"] * length / (2 * kept * heads * shape.head_dim * size))

    def sync(self) -> Parts:
        """New weights come a layer at a time, beside the old, and on top of its share."""
        if self.recipe.model.lora_rank:
            return {}
        arriving = self.size * max(self.shape.layer, self.shape.largest) / self.cards
        return {"buffers": arriving + NCCL_BUFFERS * (self.recipe.vllm.transfer == "nccl")}
