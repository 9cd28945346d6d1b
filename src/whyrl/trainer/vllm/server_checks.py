"""These checks tell whether a vLLM server that answers is usable for this run."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from whyrl.recipe.schema import Recipe
from whyrl.trainer.vllm.replica_pool import NEUTRAL_SAMPLING
from whyrl.trainer.vllm.server import ServerError, VllmServer, warn

COMPARED_TOKENS = 256  # This many ordinary tokens are compared, and all special ones.
LOSSY_FLAGS = ("-q", "--quantization", "--kv-cache-dtype", "--config")
EXACT_CACHES = ("auto", "bfloat16", "float16")
LORA_RANKS = (1, 8, 16, 32, 64, 128, 256, 320, 512)  # `--max-lora-rank` accepts only these.


def handshake(server: VllmServer, tokenizer: Any, longest: int, name: str = "") -> None:
    """Record the server's model and context, and check that it takes `longest` tokens of this vocabulary."""
    with expect_vllm_response():
        models = [model for model in server.get("/v1/models")["data"] if not model.get("parent")]
        served, context = models[0]["id"], int(models[0]["max_model_len"])
        server.model_name, server.context = served, context
        if name and base_name(name) not in {base_name(model[key]) for model in models for key in ("id", "root")}:
            raise ServerError(f"serves `{served}`. If that is `{name}`, start it with --served-model-name {name}")
        if context < longest:
            raise ServerError(
                f"reads at most {context:,} tokens, and needs {longest:,}. Raise its --max-model-len, "
                "or lower `rollout.max_tokens` or `rollout.max_context`"
            )
        ids = sorted({*range(0, len(tokenizer), -(-len(tokenizer) // COMPARED_TOKENS)), *tokenizer.all_special_ids})
        try:
            decoded = server.post("/detokenize", {"model": server.model_name, "tokens": ids})["prompt"]
        except ServerError as error:
            if error.status != 400:  # vLLM answers 400 to an id that it does not have.
                raise
            decoded = ""
        if decoded.replace(" ", "") != tokenizer.decode(ids).replace(" ", ""):  # Versions differ on spacing.
            raise ServerError(f"serves `{served}`, which has another vocabulary. Start it with the recipe's model")


def base_name(name: str) -> str:
    return name.rstrip("/").rpartition("/")[2].lower()


def check_settings(server: VllmServer, recipe: Recipe, prompt: list[int]) -> bool:
    """Check that the server was started with the flags that the run needs, and return whether it may be quantised."""
    with expect_vllm_response():
        try:
            server.post("/resume")  # A run that was killed during a sync leaves it paused.
        except ServerError as error:
            if error.status != 404:
                raise
            raise ServerError("has no routes for new weights. Start it with VLLM_SERVER_DEV_MODE=1") from None
        if top_logprob_gap(server, prompt, 0.5) < 1.5 * top_logprob_gap(server, prompt, 1.0):
            raise ServerError("ignores temperature in its log-probs. Start it with --logprobs-mode processed_logprobs")
        try:
            info = server.request("GET", "/server_info?config_format=json", None, server.timeout)
        except ServerError as error:
            if error.status != 500:  # vLLM answers 500 in an environment without pip.
                raise
            if server.process:
                return any(arg.replace("_", "-").startswith(LOSSY_FLAGS) for arg in recipe.vllm.args)
            warn(f"{server.url} {error}. So its settings are not checked.")
            return True
        config = info["vllm_config"]
        if missing := list(missing_flags(config, info["vllm_env"], recipe, is_ours=bool(server.process))):
            raise ServerError(f"must be started with {', and with '.join(missing)}")
        return bool(config["model_config"]["quantization"]) or config["cache_config"]["cache_dtype"] not in EXACT_CACHES


def top_logprob_gap(server: VllmServer, prompt: list[int], temperature: float) -> float:
    """Return the gap in nats between the likeliest next token and the fifth. Halving the temperature doubles it."""
    body = {"model": server.model_name, "prompt": prompt, "max_tokens": 1, "temperature": temperature, "seed": 0}
    (choice,) = server.complete(NEUTRAL_SAMPLING | body | {"logprobs": 5, "return_tokens_as_token_ids": True})[
        "choices"
    ]
    likeliest = sorted(choice["logprobs"]["top_logprobs"][0].values(), reverse=True)[:5]
    return float(likeliest[0] - likeliest[-1])


def missing_flags(config: dict[str, Any], environment: dict[str, Any], recipe: Recipe, is_ours: bool) -> Iterator[str]:
    settings = recipe.vllm
    if rank := recipe.model.lora_rank:
        if (config["lora_config"] or {}).get("max_lora_rank", 0) < rank:
            yield f"--enable-lora --max-lora-rank {max_lora_rank(rank)}"
        if not environment["VLLM_ALLOW_RUNTIME_LORA_UPDATING"]:
            yield "VLLM_ALLOW_RUNTIME_LORA_UPDATING=1"
    if settings.transfer == "nccl" and (config["weight_transfer_config"] or {}).get("backend") != "nccl":
        yield """--weight-transfer-config '{"backend": "nccl"}'"""
    if recipe.moe.replay and not config["aux_output_config"]["enable_return_routed_experts"]:
        yield "--enable-return-routed-experts, for `moe.replay`"
    connector = (config["kv_transfer_config"] or {}).get("kv_connector")
    if settings.prefill_urls and not connector:
        yield "a --kv-transfer-config, to hand a KV cache from one server to another"
    if connector == "ExampleConnector" and not (is_ours and settings.prefill_replicas):
        yield "another KV connector: ExampleConnector's files outlive a sync, unless `vllm.connector` names it"


def max_lora_rank(rank: int) -> int:
    return next((accepted for accepted in LORA_RANKS if accepted >= rank), rank)


@contextmanager
def expect_vllm_response() -> Iterator[None]:
    try:
        yield
    except (LookupError, TypeError, ValueError, AttributeError):
        raise ServerError("does not answer as vLLM 0.32 does. Check the port, and the server's version") from None
