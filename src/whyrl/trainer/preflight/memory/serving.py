"""A vLLM server that whyrl starts takes a fixed fraction of each GPU. What the model leaves of that is KV cache."""

from dataclasses import dataclass
from functools import cached_property
from math import ceil

from whyrl.recipe.schema import Recipe
from whyrl.recipe.sections import COLOCATED_SHARE
from whyrl.trainer.preflight.memory.gpus import Gpu
from whyrl.trainer.preflight.memory.model_dims import ModelDims
from whyrl.trainer.preflight.memory.trainer import NCCL_BUFFERS, Usage, dtype_size, inference_bytes

MEMORY_FLAG = "--gpu-memory-utilization"
DEFAULT_FRACTION = 0.92  # vLLM's default
SERVER_RUNTIME = 1.5e9  # bytes for a server's CUDA context and graphs, which it keeps while asleep


def starts_servers(recipe: Recipe) -> bool:
    return recipe.sampler.engine == "vllm" and not recipe.vllm.urls


def flag_value(args: list[str], *names: str) -> str | None:
    """Return the last value given under any of these flags: "" for a switch, and None if it is absent."""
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
    return flag_value(recipe.vllm.args, "--quantization", "-q") or ""


def memory_fraction(recipe: Recipe) -> float:
    """Return the fraction of a GPU that a server takes. An invalid value is left for vLLM to report."""
    usual = COLOCATED_SHARE if recipe.vllm.colocate else DEFAULT_FRACTION
    try:
        asked = float(flag_value(recipe.vllm.args, MEMORY_FLAG) or usual)
    except ValueError:
        return usual
    return asked if 0 < asked <= 1 else usual


@dataclass
class ServerMemory:
    recipe: Recipe
    shape: ModelDims
    gpu: Gpu
    episode: int  # tokens

    def __post_init__(self) -> None:
        self.size, self.tp_size = dtype_size(self.recipe.model.precision, self.gpu), self.recipe.vllm.tensor_parallel
        self.is_quantised = "8" in quantization(self.recipe)  # any other format is counted as unquantised

    @cached_property
    def weights(self) -> float:
        dims, model = self.shape, self.recipe.model
        small = (dims.linear_weights + dims.experts) * self.is_quantised
        adapter = dims.trained(model) if model.lora_rank else 0
        return (self.size * (dims.weights + adapter - small) + small) / self.tp_size

    @cached_property
    def awake(self) -> Usage:
        """Return the usage while serving. vLLM sizes its working memory by a trial pass, larger on a large GPU."""
        is_large = self.gpu.memory >= 70 * 2**30 and "a100" not in self.gpu.name.lower()
        tokens, rows = (8192, 1024) if is_large else (2048, 256)
        working = inference_bytes(self.shape, tokens, self.size) / self.tp_size + 4 * rows * self.shape.vocabulary
        cache = memory_fraction(self.recipe) * self.gpu.memory - self.weights - working - SERVER_RUNTIME
        return {"sampler": self.weights, "cache": max(0, cache), "server": working + SERVER_RUNTIME}

    @property
    def asleep(self) -> Usage:
        return {"server": SERVER_RUNTIME}

    @property
    def cache_tokens(self) -> int:
        """Return the tokens that one server's KV cache holds. A sliding-window layer keeps only its window."""
        dims, length = self.shape, self.episode
        size = 1 if "8" in (flag_value(self.recipe.vllm.args, "--kv-cache-dtype") or "") else self.size
        kept = sum(min(window or length, length) for window in dims.windows) or length
        heads = ceil(dims.key_heads / self.tp_size)  # with fewer of them than GPUs, each GPU has a copy of one
        return int(self.awake["cache"] * length / (2 * kept * heads * dims.head_dim * size))

    def sync(self) -> Usage:
        """Return the buffers for new weights, which arrive a layer at a time, on top of the server's fraction."""
        if self.recipe.model.lora_rank:
            return {}
        arriving = self.size * max(self.shape.layer, self.shape.largest) / self.tp_size
        return {"buffers": arriving + NCCL_BUFFERS * (self.recipe.vllm.transfer == "nccl")}
