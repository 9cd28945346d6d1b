"""A model's dimensions are read from a copy on the meta device, which is built from its config and has no weights."""

from collections.abc import Sequence
from copy import deepcopy
from dataclasses import dataclass
from typing import Any

import torch
from torch import nn
from transformers import AutoConfig, AutoModelForCausalLM, AutoModelForSequenceClassification
from transformers.modeling_layers import GradientCheckpointingLayer

from whyrl.errors import InputError
from whyrl.recipe.schema import Recipe
from whyrl.recipe.sections import REWARD_MODEL, ModelConfig
from whyrl.trainer.models.loading import find_config, linear_layers, open_error, short_error

MAX_LAYERS = 1024
ATTENTION_KINDS = ("full_attention", "sliding_attention", "chunked_attention", "attention")


@dataclass(frozen=True)
class ModelDims:
    # These count weights. A tied tensor counts once.
    weights: int
    layer: int  # the largest decoder layer's
    outside: int  # outside the layers: embeddings, the last norm, the head
    embeddings: int
    experts: int  # stacked, and so not linear layers
    largest: int  # the largest tensor
    linears: dict[str, tuple[int, int]]  # the shape of each of the decoder's linear layers

    layers: int
    windows: list[int | None]  # for each attention layer; None if it sees everything
    width: int
    heads: int
    key_heads: int
    head_dim: int
    vocabulary: int
    context: int | None

    # A token goes through these in each layer.
    normed: int  # the widths of all its norms
    mlp: int  # the width of a dense MLP, or of the shared experts
    expert: int  # one routed expert's width
    top_k: int
    mlps: list[int]  # every width that a dense MLP has in any layer

    supports_packing: bool  # it takes the prefix trees and the cache that the estimate was made for
    eager: bool  # its attention keeps a score for every pair of tokens

    @property
    def queries(self) -> int:
        return self.heads * self.head_dim

    @property
    def keys(self) -> int:
        return self.key_heads * self.head_dim

    @property
    def linear_weights(self) -> int:
        return sum(rows * columns for rows, columns in self.linears.values())

    def trained(self, settings: ModelConfig) -> int:
        if not settings.lora_rank:
            return self.weights
        endings = tuple(f".{target}" for target in settings.lora_targets) or ""
        sides = (sum(sides) for name, sides in self.linears.items() if f".{name}".endswith(endings))
        return settings.lora_rank * sum(sides)


@dataclass(frozen=True)
class ClassifierDims:
    """These are the dimensions of a reward model, which may be an encoder."""

    weights: int
    width: int
    widest: int  # This is the longest side of any linear layer.


@dataclass(frozen=True)
class RecipeDims:
    """These are the dimensions of the models that a recipe loads."""

    policy: ModelDims
    teacher: ModelDims | None = None
    verifier: ModelDims | None = None
    reward_model: ClassifierDims | None = None


def read_recipe_dims(recipe: Recipe) -> RecipeDims:
    def read(table: Any) -> ModelDims:
        name, *_, config = find_config(table.name, table.revision)
        return dims_of(config, name)

    teacher, verifier = recipe.teacher, recipe.verifier
    return RecipeDims(
        read(recipe.model),
        read(teacher) if teacher.name and not teacher.url else None,
        read(verifier) if verifier.name and not verifier.url else None,
        classifier_dims(recipe.reward_model.name, recipe.reward_model.revision)
        if REWARD_MODEL in recipe.graders
        else None,
    )


def classifier_dims(name: str, revision: str) -> ClassifierDims:
    try:
        config = AutoConfig.from_pretrained(name, revision=revision, trust_remote_code=False)
    except Exception as error:  # The hub raises many kinds.
        raise InputError(f"reward_model.name: {open_error(name, error)}") from None
    model = _meta_model(config, name, AutoModelForSequenceClassification)
    sides = [sorted(each.weight.shape) for each in model.modules() if type(each).__name__ in ("Linear", "Conv1D")]
    return ClassifierDims(_count_weights(model), max(short for short, _ in sides), max(long for _, long in sides))


def dims_of(config: Any, name: str) -> ModelDims:
    model, text = _meta_model(config, name), config.get_text_config()
    width = model.get_input_embeddings().weight.shape[1]
    layers = [each for each in model.get_decoder().modules() if isinstance(each, GradientCheckpointingLayer)] or [model]
    heads = getattr(text, "num_attention_heads", None) or 1
    key_heads = getattr(text, "num_key_value_heads", None) or heads
    head_dim = getattr(text, "qk_head_dim", None) or getattr(text, "head_dim", None) or width // heads
    top_k = getattr(text, "num_experts_per_tok", None) or 0
    widths = [(_mlp_width(layer, width), _expert_width(layer, width)) for layer in layers]
    mlp, expert = max(widths, key=lambda pair: pair[::-1])  # a mixture's few dense layers are ignored

    window = getattr(text, "sliding_window", None)
    usual = "sliding_attention" if window else "full_attention"
    kinds = getattr(text, "layer_types", None) or [usual] * len(layers)
    eager = bool(getattr(text, "attn_logit_softcapping", None)) or not model._supports_sdpa
    norms = {"q_norm": heads * head_dim, "k_norm": key_heads * head_dim}
    return ModelDims(
        weights=_count_weights(model),
        layer=max(map(_count_weights, layers)),
        outside=_count_weights(model) - sum(map(_count_weights, layers)),
        embeddings=sum(_count_weights(each) for each in model.modules() if isinstance(each, nn.Embedding)),
        experts=sum(weight.numel() for layer in layers for weight in _expert_weights(layer).values()),
        largest=max(weight.numel() for weight in model.parameters()),
        linears={each: tuple(model.get_submodule(each).weight.shape) for each in linear_layers(model)},
        layers=len(layers),
        windows=[window if kind == "sliding_attention" else None for kind in kinds if kind in ATTENTION_KINDS],
        width=width,
        heads=heads,
        key_heads=key_heads,
        head_dim=head_dim,
        vocabulary=text.vocab_size,
        context=getattr(text, "max_position_embeddings", None),
        normed=sum(
            norms.get(each.rpartition(".")[2], width)
            for each, module in layers[-1].named_modules()
            if type(module).__name__.endswith("Norm")
        ),
        mlp=mlp,
        expert=expert,
        top_k=top_k if expert else 0,
        mlps=sorted({each for each, _ in widths}),
        supports_packing=not eager and set(kinds) <= {"full_attention", "sliding_attention"},
        eager=eager,
    )


def _meta_model(config: Any, name: str, kind: Any = AutoModelForCausalLM) -> Any:
    if not 0 < (layers := getattr(config.get_text_config(), "num_hidden_layers", 1)) <= MAX_LAYERS:
        raise InputError(f"`{name}` has {layers:,} layers in its config.json. It must have from 1 to {MAX_LAYERS:,}.")
    try:
        with torch.random.fork_rng(devices=[]), torch.device("meta"):
            return kind.from_config(deepcopy(config))
    except Exception as error:  # whatever an architecture makes of sizes that do not go together
        raise InputError(f"No model can be built from the config.json of `{name}`: {short_error(error)}") from None


def _count_weights(module: nn.Module) -> int:
    return sum(weight.numel() for weight in module.parameters())


def _expert_weights(layer: nn.Module) -> dict[str, nn.Parameter]:
    return {name: weight for name, weight in layer.named_parameters() if weight.ndim == 3 and "conv" not in name}


def _expert_width(layer: nn.Module, width: int) -> int:
    """Return an expert's width. Gate and up may be one tensor, so it is read from the smallest: the down projection."""
    return min((weight[0].numel() // width for weight in _expert_weights(layer).values()), default=0)


def _mlp_width(layer: nn.Module, width: int) -> int:
    """Return the total width of a layer's dense MLPs, read from the last linear layer of each."""

    def down_projection_width(children: Sequence[Any]) -> int:
        weights = [child.weight for child in children if type(child).__name__ in ("Linear", "Conv1D")]
        return weights[-1].numel() // width if len(weights) > 1 else 0

    parents = (module for name, module in layer.named_modules() if "att" not in name)
    return sum(down_projection_width(list(parent.children())) for parent in parents)
