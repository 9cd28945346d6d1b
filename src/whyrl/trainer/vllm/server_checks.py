"""Whether a server that answers is one that this run can use."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from whyrl.recipe.schema import Recipe
from whyrl.trainer.vllm.replica_pool import PLAIN
from whyrl.trainer.vllm.server import Server, ServerError, warn

WORDS = 256  # of the vocabulary are compared, and the special tokens
EXACT_CACHES = ("auto", "bfloat16", "float16")
LORA_RANKS = (1, 8, 16, 32, 64, 128, 256, 320, 512)  # that `--max-lora-rank` takes


def handshake(server: Server, tokenizer: Any, longest: int, name: str = "") -> None:
    """Learn what it serves. It must read `longest` tokens, and mean by them what `tokenizer` does."""
    with expect_vllm_response():
        cards = [card for card in server.get("/v1/models")["data"] if not card.get("parent")]
        server.base, server.context = cards[0]["id"], int(cards[0]["max_model_len"])
        if name and last_part(name) not in {last_part(card[key]) for card in cards for key in ("id", "root")}:
            raise ServerError(f"serves `{server.base}`. If that is `{name}`, start it with --served-model-name {name}")
        if server.context < longest:
            raise ServerError(
                f"reads at most {server.context:,} tokens, and needs {longest:,}. Raise its --max-model-len, "
                "or lower `rollout.max_tokens` or `rollout.max_context`"
            )
        ids = sorted({*range(0, len(tokenizer), -(-len(tokenizer) // WORDS)), *tokenizer.all_special_ids})
        try:
            theirs = server.post("/detokenize", {"model": server.base, "tokens": ids})["prompt"]
        except ServerError as fault:
            if fault.status != 400:  # which is its answer to an id that it does not have
                raise
            theirs = ""
        if theirs.replace(" ", "") != tokenizer.decode(ids).replace(" ", ""):  # versions differ on spacing
            raise ServerError(f"serves `{server.base}`, which has another vocabulary. Start it with the recipe's model")


def last_part(name: str) -> str:
    return name.rstrip("/").rpartition("/")[2].lower()


def check_settings(server: Server, recipe: Recipe, prompt: list[int]) -> bool:
    """Returns whether it may be quantised."""
    with expect_vllm_response():
        try:
            server.post("/resume")  # a run that was killed in mid-sync has left it paused
        except ServerError as fault:
            if fault.status != 404:
                raise
            raise ServerError("has no routes for new weights. Start it with VLLM_SERVER_DEV_MODE=1") from None
        if spread(server, prompt, 0.5) < 1.5 * spread(server, prompt, 1.0):
            raise ServerError(
                "gives log-probs from before the temperature. Start it with --logprobs-mode processed_logprobs"
            )
        try:
            info = server.call("GET", "/server_info?config_format=json", None, server.timeout)
        except ServerError as fault:
            if fault.status != 500:  # which is its answer in an environment without pip
                raise
            if not server.process:
                warn(f"{server.url} {fault}. So its settings are not checked.")
            return True
        config = info["vllm_config"]
        if lacking := list(missing_flags(config, info["vllm_env"], recipe, is_ours=bool(server.process))):
            raise ServerError(f"must be started with {', and with '.join(lacking)}")
        return bool(config["model_config"]["quantization"]) or config["cache_config"]["cache_dtype"] not in EXACT_CACHES


def spread(server: Server, prompt: list[int], temperature: float) -> float:
    """Between the likeliest next token and the fifth, in nats. Half the temperature doubles it."""
    body = PLAIN | {"model": server.base, "prompt": prompt, "max_tokens": 1, "temperature": temperature, "seed": 0}
    (choice,) = server.complete(body | {"logprobs": 5, "return_tokens_as_token_ids": True})["choices"]
    likeliest = sorted(choice["logprobs"]["top_logprobs"][0].values(), reverse=True)[:5]
    return float(likeliest[0] - likeliest[-1])


def missing_flags(config: dict[str, Any], environment: dict[str, Any], recipe: Recipe, is_ours: bool) -> Iterator[str]:
    settings = recipe.vllm
    if rank := recipe.model.lora_rank:
        if (config["lora_config"] or {}).get("max_lora_rank", 0) < rank:
            yield f"--enable-lora --max-lora-rank {lora_room(rank)}"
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


def lora_room(rank: int) -> int:
    return next((room for room in LORA_RANKS if room >= rank), rank)


@contextmanager
def expect_vllm_response() -> Iterator[None]:
    try:
        yield
    except (LookupError, TypeError, ValueError, AttributeError):
        raise ServerError("does not answer as vLLM 0.32 does. Check the port, and the server's version") from None
