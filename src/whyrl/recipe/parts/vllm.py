"""`[vllm]`: the servers that sample when `sampler.engine` is vllm."""

from collections.abc import Iterator
from typing import TYPE_CHECKING, Literal

from pydantic import Field

from whyrl.recipe.table import Part, is_plain_url

if TYPE_CHECKING:
    from whyrl.recipe.schema import Recipe

OURS = {  # vLLM's flags that `args` cannot set, and why
    "--host": "its routes can run code, so it listens on loopback only",
    "--port": "whyrl picks a free one",
    "--uds": "whyrl reaches it over loopback",
    "--model": "it is `model.name`",
    "--logprobs-mode": "training needs the log-probs after temperature",
    "--tensor-parallel-size": "set `vllm.tensor_parallel`",
    "-tp": "set `vllm.tensor_parallel`",
    "--data-parallel-size": "set `vllm.replicas`",
    "-dp": "set `vllm.replicas`",
}
COLOCATED_SHARE = 0.75  # of each card, for a server beside the trainer
COLDEST = 0.01  # vLLM raises a lower temperature to this


class Vllm(Part):
    paths = ("python",)

    urls: list[str] = Field([], max_length=256)
    """Servers that you run on loopback or a private network, such as `http://10.0.0.2:8000`. Empty: whyrl's own."""
    prefill_urls: list[str] = Field([], max_length=256)
    """More of yours, which only read prompts, and hand their KV cache to those of `urls`."""
    replicas: int = Field(0, ge=0, le=64)
    """Servers to start. 0: as many as there are cards for."""
    prefill_replicas: int = Field(0, ge=0, le=64)
    """More servers to start, which only read prompts."""
    connector: Literal["NixlConnector", "ExampleConnector"] = "NixlConnector"
    """How those hand over their KV cache. `ExampleConnector` goes through files: it is slow, and needs no GPU."""
    tensor_parallel: int = Field(1, ge=1, le=64)
    """Cards for each server that is started."""
    colocate: bool = False
    """Start the servers on the trainer's cards, and let them sleep while it trains. Otherwise they take the others."""
    python: str = ""
    """The Python of an environment that has vLLM. Empty: the trainer's."""
    args: list[str] = []
    """More arguments for `vllm serve`, such as `["--quantization", "fp8"]`."""
    transfer: Literal["disk", "nccl"] = "disk"
    """How weights reach the servers. `disk` goes through the run's folder, which they must see under the same path."""
    timeout: float = Field(1800.0, gt=0, le=1e6)
    """Seconds that a server may take to start, to load weights, or to answer one request."""

    def impossible(self, recipe: "Recipe") -> Iterator[str]:
        if recipe.sampler.engine != "vllm":
            return
        for flag in (arg.partition("=")[0].replace("_", "-") for arg in self.args):
            if flag in OURS:
                yield f"`vllm.args` cannot have {flag}: {OURS[flag]}."
        for key in ("urls", "prefill_urls"):
            if not all(map(is_plain_url, getattr(self, key))):
                yield f"`vllm.{key}` should be like http://127.0.0.1:8000, with no password and no query."
        urls = [url.rstrip("/").removesuffix("/v1") for url in (*self.urls, *self.prefill_urls)]
        if len(set(urls)) < len(urls):
            yield "`vllm.urls` and `vllm.prefill_urls` name one server twice. Name each once."
        if self.colocate and recipe.sampler.max_staleness:
            yield "With `vllm.colocate`, sampling and training take turns. Remove it, or `sampler.max_staleness`."
        if self.colocate and self.transfer == "nccl":
            yield 'NCCL cannot send from a card to itself. With `vllm.colocate`, set `vllm.transfer = "disk"`.'
        if self.colocate and self.prefill_replicas:
            yield "A KV connector's memory cannot sleep. Remove `vllm.colocate`, or `vllm.prefill_replicas`."
        if self.connector == "ExampleConnector" and self.prefill_replicas > 1:
            yield "`vllm.prefill_replicas` must be 1 with ExampleConnector: two would write the same files."
        if 0 < recipe.rollout.temperature < COLDEST:
            yield f"`rollout.temperature` must be at least {COLDEST}: vLLM samples no colder."

    def without_effect(self, recipe: "Recipe") -> Iterator[tuple[list[str], str]]:
        if recipe.sampler.engine != "vllm":
            yield self.keys, "`sampler.engine` is not vllm"
            return
        if self.urls:
            started = ["replicas", "prefill_replicas", "connector", "tensor_parallel", "colocate", "python", "args"]
            yield started, "the servers of `vllm.urls` are yours to start"
        else:
            yield ["prefill_urls"], "`vllm.urls` is not set. Set it, or `vllm.prefill_replicas`"
            if not self.prefill_replicas:
                yield ["connector"], "`vllm.prefill_replicas` is 0"
        if recipe.model.lora_rank:
            yield ["transfer"], "an adapter always goes by disk"
