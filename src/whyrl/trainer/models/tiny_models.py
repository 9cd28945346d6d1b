"""The lab's models and the built-in ones are trained by SFT on synthetic data, and cached."""

import hashlib
import random
from pathlib import Path
from typing import Any

import torch
import transformers
from tokenizers import Regex, Tokenizer, decoders, models, pre_tokenizers
from transformers import (
    LlamaConfig,
    LlamaForCausalLM,
    MixtralConfig,
    MixtralForCausalLM,
    PreTrainedModel,
    PreTrainedTokenizerFast,
)

from whyrl.files.user_dirs import cached
from whyrl.trainer.models.tiny_spec import TinyModelSpec

BATCH = 32
IGNORED = -100  # transformers' label for "no loss here"


def cache_name(spec: TinyModelSpec) -> str:
    """Return a name that hashes this file, the spec and its data, so that no change meets a stale model."""
    inputs = vars(spec) | {"examples": spec.examples(random.Random(0), 8 * BATCH)}
    digest = hashlib.sha256(Path(__file__).read_bytes() + repr(inputs).encode()).hexdigest()[:12]
    return f"tiny-{spec.name}-{digest}"


def base_model(spec: TinyModelSpec) -> Path:
    return cached(cache_name(spec), lambda folder: build_model(spec, folder))


def build_model(spec: TinyModelSpec, folder: Path) -> None:
    transformers.logging.disable_progress_bar()
    tokenizer = new_tokenizer(spec)
    threads = torch.get_num_threads()
    torch.set_num_threads(1)  # the order of a sum, and so its last bits, depends on the number of threads
    try:
        with torch.random.fork_rng(devices=[]):
            torch.manual_seed(0)
            model = new_model(spec, tokenizer)
        train_sft(model, tokenizer, spec)
    finally:
        torch.set_num_threads(threads)
    model.save_pretrained(folder)
    tokenizer.save_pretrained(folder)


def new_model(spec: TinyModelSpec, tokenizer: PreTrainedTokenizerFast) -> PreTrainedModel:
    shape: dict[str, Any] = {
        "vocab_size": len(tokenizer),
        "hidden_size": 64,
        "num_hidden_layers": spec.layers,
        "num_attention_heads": spec.heads,
        "num_key_value_heads": spec.heads,
        "max_position_embeddings": 256,
        "bos_token_id": None,
        "eos_token_id": tokenizer.eos_token_id,
    }
    if not spec.experts:
        return LlamaForCausalLM(LlamaConfig(intermediate_size=192, **shape))
    routing: dict[str, Any] = {"num_local_experts": spec.experts, "router_aux_loss_coef": 0.02}
    return MixtralForCausalLM(MixtralConfig(intermediate_size=48, num_experts_per_tok=2, **routing, **shape))


def new_tokenizer(spec: TinyModelSpec) -> PreTrainedTokenizerFast:
    """Return a tokenizer with a token for each word, and for each number under 100."""
    special = ["<end>", *spec.roles, "<unknown>"]
    tokens = [*special, *spec.words, *spec.tags, *(f" {number}" for number in range(100))]
    core = Tokenizer(models.WordLevel({token: id for id, token in enumerate(tokens)}, unk_token="<unknown>"))
    core.pre_tokenizer = pre_tokenizers.Split(Regex(r" ?(\\boxed\{|\w+|\S)"), "isolated")
    core.decoder = decoders.Fuse()
    core.add_special_tokens(special)
    core.add_tokens(list(spec.tags))
    named = {"eos_token": "<end>", "pad_token": "<end>", "unk_token": "<unknown>"}
    return PreTrainedTokenizerFast(tokenizer_object=core, chat_template=spec.template, **named)


def train_sft(model: PreTrainedModel, tokenizer: PreTrainedTokenizerFast, spec: TinyModelSpec) -> None:
    """Train on fresh synthetic conversations, mistakes included."""
    rng = random.Random(0)
    optimizer = torch.optim.AdamW(model.parameters(), betas=(0.9, 0.98), fused=True)
    schedule = torch.optim.lr_scheduler.OneCycleLR(optimizer, spec.peak_lr, total_steps=spec.steps, pct_start=0.1)
    opening = tokenizer.convert_tokens_to_ids("<assistant>")
    balanced = {"output_router_logits": True} if spec.experts else {}  # which adds the balance loss
    for _ in range(spec.steps):
        ids = tokenizer(spec.examples(rng, BATCH), padding=True, return_tensors="pt").input_ids  # [batch, length]
        unclosed = (ids == opening).cumsum(1) - (ids == tokenizer.eos_token_id).cumsum(1)
        in_reply = (unclosed > 0).roll(1, dims=1)  # from after `<assistant>` to the `<end>` that closes it
        model(input_ids=ids, labels=ids.where(in_reply, IGNORED), use_cache=False, **balanced).loss.backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()
        schedule.step()
