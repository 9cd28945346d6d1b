"""The shapes of Qwen3's models, from which a model can be built with no download."""

import tiny
import torch

# Layers, width, the MLP's width, heads and key heads, as the launch scripts of THUDM/slime give them.
SHAPES = {
    "0.6B": (28, 1024, 3072, 16, 8),
    "4B": (36, 2560, 9728, 32, 8),
    "14B": (40, 5120, 17408, 40, 8),
    "32B": (64, 5120, 25600, 64, 8),
    "30B-A3B": (48, 2048, 6144, 32, 4),
}
KEYS = ("num_hidden_layers", "hidden_size", "intermediate_size", "num_attention_heads", "num_key_value_heads")
EXPERTS = {"model_type": "qwen3_moe", "num_experts": 128, "num_experts_per_tok": 8, "moe_intermediate_size": 768}


def qwen3_config(size):
    """Return the contents of that model's config.json."""
    config = {"model_type": "qwen3", "head_dim": 128, "vocab_size": 151936, "max_position_embeddings": 40960}
    config |= dict(zip(KEYS, SHAPES[size], strict=True)) | {"tie_word_embeddings": size in ("0.6B", "4B")}
    return config | (EXPERTS if "A" in size else {})


def save_random_qwen3(folder, size):
    """Save a model of that shape with random weights, and a tokenizer that has a word for each of its ids."""
    config = qwen3_config(size)
    with torch.device("cuda" if torch.cuda.is_available() else "cpu"):
        tiny.save_model(folder, config.pop("model_type"), **config, initializer_range=0.02)
    tiny.tokenizer(config["vocab_size"]).save_pretrained(folder)
    torch.cuda.empty_cache()
    return folder
