"""These helpers build tiny models from a config, and recipes that train them in a fraction of a second per step."""

import json
import string
from dataclasses import replace

import tomli_w
import torch
from tokenizers import Tokenizer, decoders, models
from transformers import AutoConfig, AutoModelForCausalLM, PreTrainedTokenizerFast

from whyrl.envs.problems import Problem
from whyrl.recipe.load import build_recipe, merge, nest
from whyrl.trainer.learner.learner import Learner
from whyrl.trainer.models.loading import find_model
from whyrl.trainer.models.truncation import Truncation
from whyrl.trainer.rollout.episode import Episode, Segment

WORDS = ["<s>", "<end>", "<eos>", "<unk>", *string.digits, *string.ascii_lowercase, *" +=?:.\n", "12"]
START, END, EOS = 0, 1, 2
TEMPLATE = (
    "<s>{% for message in messages %}{{ message.role[0] }}:{{ message.content }}<end>{% endfor %}"
    "{% if add_generation_prompt %}a:{% endif %}"
)
SLIDING = {"sliding_window": 5, "layer_types": ["sliding_attention", "full_attention"]}
ARCHITECTURES = {
    "llama": {},
    "qwen3": {"tie_word_embeddings": True},
    "gemma3_text": SLIDING | {"final_logit_softcapping": 3.0, "query_pre_attn_scalar": 5},
    "gemma2": SLIDING | {"attn_logit_softcapping": 1.0},
    "mistral": {"sliding_window": 5},
    "granite": {"logits_scaling": 4.0},
    "qwen3_moe": {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 16},
    "phimoe": {"sliding_window": 12, "num_local_experts": 4},  # Its window is longer than the start-up probe.
    "gpt2": {},  # It has learned positions, and dropout in its config.
    "lfm2": {"layer_types": ["conv", "full_attention"]},
}
FOUR_EXPERTS = {"num_experts_per_tok": 2, "num_experts": 4, "moe_intermediate_size": 16}
FOUR_LOCAL_EXPERTS = {"num_experts_per_tok": 2, "num_local_experts": 4}
GROUPED = {"num_experts_per_tok": 2, "n_routed_experts": 8, "n_group": 2, "topk_group": 1, "moe_intermediate_size": 16}
MIXTURES = {  # whyrl supports the routers of these architectures.
    "qwen3_moe": ARCHITECTURES["qwen3_moe"],
    "mixtral": FOUR_LOCAL_EXPERTS,
    "olmoe": FOUR_EXPERTS,
    "granitemoe": FOUR_LOCAL_EXPERTS,
    "granitemoeshared": FOUR_LOCAL_EXPERTS | {"shared_intermediate_size": 16},
    "qwen2_moe": FOUR_EXPERTS | {"shared_expert_intermediate_size": 16, "norm_topk_prob": True},
    "qwen3_next": FOUR_EXPERTS
    | {"layer_types": ["linear_attention", "full_attention"], "shared_expert_intermediate_size": 16}
    | {"linear_key_head_dim": 8, "linear_value_head_dim": 8, "linear_num_key_heads": 2, "linear_num_value_heads": 2},
    "gpt_oss": FOUR_LOCAL_EXPERTS,  # Its attention sinks keep it on the stock path.
    "glm4_moe": GROUPED | {"first_k_dense_replace": 1},
    "deepseek_v3": GROUPED
    | {"first_k_dense_replace": 1, "num_key_value_heads": 4, "kv_lora_rank": 8, "q_lora_rank": 8}
    | {"qk_rope_head_dim": 8, "qk_nope_head_dim": 8, "v_head_dim": 8},
}

# A random model never solves a sum, so this rewards digits. Rewards then vary in a group, and the model can learn.
REWARD = """
def digits(completions, **kwargs):
    texts = [c if isinstance(c, str) else c[0]["content"] for c in completions]
    return [sum(letter.isdigit() for letter in text) / 8 for text in texts]
"""


def tokenizer(size=0):
    """Return the tokenizer, with a numbered word for each further id up to `size`."""
    words = [*WORDS, *(f" w{id}" for id in range(len(WORDS), size))]
    backend = Tokenizer(models.BPE({word: id for id, word in enumerate(words)}, [("1", "2")], unk_token="<unk>"))
    backend.decoder = decoders.Fuse()
    special = {"bos_token": "<s>", "eos_token": "<eos>", "pad_token": "<eos>", "extra_special_tokens": ["<end>"]}
    return PreTrainedTokenizerFast(tokenizer_object=backend, chat_template=TEMPLATE, add_bos_token=True, **special)


def save_model(folder, architecture="llama", **settings):
    shape = {"hidden_size": 32, "intermediate_size": 48, "num_hidden_layers": 2, "max_position_embeddings": 256}
    heads = {"num_attention_heads": 4, "num_key_value_heads": 2, "head_dim": 8}
    words = {"vocab_size": len(WORDS), "bos_token_id": START, "eos_token_id": EOS, "pad_token_id": EOS}
    # The weights are large enough that attention, and so any mistake in it, shows in the logits.
    settings = (
        shape
        | heads
        | words
        | {"initializer_range": 0.15}
        | (ARCHITECTURES | MIXTURES).get(architecture, {})
        | settings
    )
    torch.manual_seed(0)
    AutoModelForCausalLM.from_config(AutoConfig.for_model(architecture, **settings)).save_pretrained(folder)
    tokenizer().save_pretrained(folder)
    return folder


def write_recipe(folder, model, **changes):
    """Write a recipe file with its data beside it, and return its path. `train__lr=1e-3` sets `train.lr`."""
    folder.mkdir(parents=True, exist_ok=True)
    for name, pairs in (("train", [(a, 3) for a in range(10)]), ("heldout", [(a, 5) for a in range(8, 14)])):
        rows = [{"prompt": f"{a}+{b}=?", "answer": str(a + b)} for a, b in pairs]
        (folder / f"{name}.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    (folder / "reward.py").write_text(REWARD)
    task = {"task__eval": "heldout.jsonl", "reward__correctness": "reward.py:digits"}
    (folder / "recipe.toml").write_text(tomli_w.dumps(tables(model, **task | changes)))
    return folder / "recipe.toml"


def tables(model, **changes):
    base = {
        "model": {"name": str(model), "device": "cpu", "precision": "fp32"},
        "task": {"train": "train.jsonl"},
        "rollout": {"prompts": 4, "group_size": 4, "max_tokens": 8},
        "train": {"steps": 3, "lr": 1e-3},
    }
    merged = merge(base, nest({key.replace("__", "."): value for key, value in changes.items()}))
    if merged.get("algorithm", {}).get("name") == "sft":  # SFT refuses the sampling settings.
        merged["rollout"] = {k: v for k, v in merged["rollout"].items() if k not in ("group_size", "temperature")}
    return merged


def learner_for(model, **changes):
    recipe = build_recipe(tables(model, **changes), "test")
    return Learner(find_model(str(model)), recipe), recipe


def episode(prompt, reply, group=0, reward=0.0, logprobs=None, stop="stop"):
    segment = Segment.of(list(prompt), list(reply), logprobs or [-3.0] * len(reply))
    return Episode(Problem(str(group), "", None), group, [segment], stop=stop, reward=reward)


def truncated(episodes, top_p, top_k=0):
    """Mark the episodes as sampled under top-p and top-k, by a sampler that does not say how many tokens it kept."""
    for each in episodes:
        each.segments = [replace(s, truncations=[Truncation(top_p, top_k)] * sum(s.mask)) for s in each.segments]
    return episodes


def plain_logprobs(model, segment, temperature=1.0):
    """Return the log-probs and entropies of the segment's generated tokens, from a plain transformers forward pass."""
    ids, mask = torch.tensor(segment.ids), torch.tensor(segment.mask[1:])
    logprobs = (model(ids[None]).logits[0, :-1].float() / temperature).log_softmax(-1)
    return logprobs.gather(1, ids[1:, None])[mask, 0], -(logprobs.exp() * logprobs).sum(-1)[mask]
