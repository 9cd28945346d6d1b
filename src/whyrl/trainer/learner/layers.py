"""Changes that a recipe makes to a model's layers: LoRA and gradient checkpointing."""

from collections.abc import Callable
from contextvars import copy_context
from functools import partial
from typing import Any

import torch
from torch import nn
from torch.utils.checkpoint import checkpoint
from transformers.modeling_layers import GradientCheckpointingLayer

from whyrl.errors import InputError
from whyrl.recipe.schema import Recipe
from whyrl.trainer.models.bitsandbytes import import_offline
from whyrl.trainer.models.loading import ModelSource, linear_layers, short_error


def apply_lora(model: nn.Module, source: ModelSource, recipe: Recipe) -> tuple[Any, list[nn.Module]]:
    """Add the recipe's LoRA adapter in place. Return it (or None), and the model's original linear layers.

    The adapter is never merged during training: in bf16, merging and unmerging would erode the base weights.
    """
    settings, linears = recipe.model, list(map(model.get_submodule, linear_layers(model)))
    if not settings.lora_rank:
        return None, linears
    import_offline()
    from peft import LoraConfig, get_peft_model

    targets = settings.lora_targets or linear_layers(model)
    config = LoraConfig(r=settings.lora_rank, lora_alpha=settings.lora_alpha, target_modules=targets)
    torch.manual_seed(recipe.seed)
    try:
        adapter = get_peft_model(model, config)
    except ValueError as error:
        raise InputError(f"`model.lora_targets`: {short_error(error)}") from None
    config.task_type = "CAUSAL_LM"
    config.base_model_name_or_path = source.adapters[-1] if source.adapters else source.name
    config.revision = None if source.adapters else source.commit
    return adapter, linears


def enable_gradient_checkpointing(model: nn.Module) -> None:
    """Wrap each decoder layer. transformers' own switch needs training mode, which would turn dropout on."""
    layers = [layer for layer in model.modules() if isinstance(layer, GradientCheckpointingLayer)]
    if not layers:
        raise InputError("`model.gradient_checkpointing` would have no effect: this architecture does not support it.")
    for layer in layers:
        layer.forward = partial(checkpointed_forward, layer.forward)


def checkpointed_forward(forward: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    if not torch.is_grad_enabled():
        return forward(*args, **kwargs)
    # The recomputation runs in a copy of this context, so that it sees the same routing override.
    return checkpoint(partial(copy_context().run, forward, **kwargs), *args, use_reentrant=False)
