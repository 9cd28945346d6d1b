"""What a recipe does to a stock model's layers: LoRA, and gradient checkpointing."""

from collections.abc import Callable
from contextvars import copy_context
from functools import partial
from typing import Any

import torch
from torch import nn
from torch.utils.checkpoint import checkpoint
from transformers.modeling_layers import GradientCheckpointingLayer

from whyrl.errors import InputError
from whyrl.recipe.schema import ModelConfig, Recipe
from whyrl.trainer.models.bitsandbytes import import_offline
from whyrl.trainer.models.loading import ModelSource, linear_layers, short_error


def apply_lora(model: nn.Module, source: ModelSource, recipe: Recipe) -> tuple[Any, list[nn.Module]]:
    """Adds the recipe's adapter, if it has one. Returns that, and the linear layers that were there before it."""
    linears = list(map(model.get_submodule, linear_layers(model)))
    return add_adapter(model, source, recipe.model, recipe.seed) if recipe.model.lora_rank else None, linears


def add_adapter(model: nn.Module, source: ModelSource, settings: ModelConfig, seed: int) -> Any:
    """Adds LoRA layers to `model` in place. They are never merged while training: in bf16 that would wear the base."""
    import_offline()
    from peft import LoraConfig, get_peft_model

    targets = settings.lora_targets or linear_layers(model)
    config = LoraConfig(r=settings.lora_rank, lora_alpha=settings.lora_alpha, target_modules=targets)
    torch.manual_seed(seed)
    try:
        adapter = get_peft_model(model, config)
    except ValueError as error:
        raise InputError(f"`model.lora_targets`: {short_error(error)}") from None
    config.task_type = "CAUSAL_LM"
    config.base_model_name_or_path = source.adapters[-1] if source.adapters else source.name
    config.revision = None if source.adapters else source.commit
    return adapter


def enable_gradient_checkpointing(model: nn.Module) -> None:
    """Gradient checkpointing. transformers' own switch works only in training mode, which would turn dropout on."""
    layers = [layer for layer in model.modules() if isinstance(layer, GradientCheckpointingLayer)]
    if not layers:
        raise InputError("`model.gradient_checkpointing` would have no effect: this architecture does not support it.")
    for layer in layers:
        layer.forward = partial(recomputed, layer.forward)


def recomputed(forward: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    if not torch.is_grad_enabled():
        return forward(*args, **kwargs)
    # In this context, so that routers are steered the second time as they were the first.
    return checkpoint(partial(copy_context().run, forward, **kwargs), *args, use_reentrant=False)
