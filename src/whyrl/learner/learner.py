"""The model that is trained, with its master weights and its optimizer."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from contextvars import copy_context
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint
from transformers.modeling_layers import GradientCheckpointingLayer
from transformers.pytorch_utils import Conv1D

from whyrl.errors import InputError
from whyrl.learner.experts import attach_routers, require_routers
from whyrl.learner.teacher import Teacher
from whyrl.models.hardware import pick_device, pick_dtype
from whyrl.models.loading import ModelSource, gist, load_weights
from whyrl.models.policy import Policy
from whyrl.recipe.schema import Model, Recipe
from whyrl.rollout.local import LocalSampler
from whyrl.rollout.sampler import Sampler


class Learner:
    """The model computes in bf16 where it can, and each trained weight has an fp32 master.

    An update of 1e-6 is below what bf16 can resolve, so gradients are summed and applied in fp32, and the model's
    weights are the masters, rounded. In fp32 the two are the same memory.
    """

    def __init__(self, source: ModelSource, recipe: Recipe, teacher: ModelSource | None = None) -> None:
        self.source, self.settings = source, recipe.train
        require_routers(source, recipe.moe)
        device = pick_device(recipe.model.device)
        dtype = pick_dtype(recipe.model.precision, device)
        model = load_weights(source, dtype if recipe.model.lora_rank else torch.float32)
        self.adapter = add_adapter(model, source, recipe.model, recipe.seed) if recipe.model.lora_rank else None

        self.weights = {name: weight for name, weight in model.named_parameters() if weight.requires_grad}
        self.masters = {name: weight.data.to(device, torch.float32, copy=True) for name, weight in self.weights.items()}
        for name, weight in self.weights.items():
            weight.data = self.masters[name].to(dtype)
        self.policy = Policy.of(model.to(device).eval(), source.tokenizer)
        attach_routers(self.policy, source, recipe.moe)
        for name, weight in self.weights.items():
            weight.register_post_accumulate_grad_hook(partial(pass_gradient, self.masters[name]))
        if recipe.model.gradient_checkpointing:
            recompute_layers(model)

        self.optimizer = self.new_optimizer()
        self.teacher = Teacher.of(teacher, recipe) if teacher else None
        self.reference: dict[str, Tensor] = {}  # the trained weights as RL started; empty if there is no KL term

    def new_optimizer(self) -> torch.optim.AdamW:
        matrices = [master for master in self.masters.values() if master.ndim > 1]
        vectors = [master for master in self.masters.values() if master.ndim <= 1]
        groups: list[dict[str, Any]] = [
            {"params": matrices, "weight_decay": self.settings.weight_decay},
            {"params": vectors},
        ]
        optimizer = torch.optim.AdamW(groups, weight_decay=0.0, fused=True)
        # Now, not in the first step: there it would land between the gradients, and leave memory full of holes.
        for master in self.masters.values():
            moments = {"exp_avg": torch.zeros_like(master), "exp_avg_sq": torch.zeros_like(master)}
            optimizer.state[master] = {"step": master.new_zeros(()), **moments}
        return optimizer

    def reset_optimizer(self) -> None:
        for state in self.optimizer.state.values():
            for tensor in state.values():
                tensor.zero_()

    def step(self, lr: float) -> float:
        """Apply the gradient that has accumulated, unless it is not finite. Returns its norm before clipping."""
        gradients = [master.grad for master in self.masters.values() if master.grad is not None]
        norm = nn.utils.get_total_norm(gradients)
        if gradients and norm.isfinite():
            if norm > self.settings.max_grad_norm:
                nn.utils.clip_grads_with_norm_(self.masters.values(), self.settings.max_grad_norm, norm)
            for group in self.optimizer.param_groups:
                group["lr"] = lr
            self.optimizer.step()
            self.round_masters()
        self.optimizer.zero_grad()
        return norm.item()

    def sampler(self, stop_ids: frozenset[int], concurrency: int) -> Sampler:
        """One that runs on these very weights."""
        return LocalSampler(self.policy, stop_ids, concurrency)

    def trained_weights(self) -> Iterator[tuple[str, Tensor]]:
        """Each whole, as the model computes with it: what a sampler with weights of its own needs."""
        return ((name, weight.data) for name, weight in self.weights.items())

    def round_masters(self) -> None:
        for name, weight in self.weights.items():
            weight.data.copy_(self.masters[name])

    def set_reference(self) -> None:
        self.reference = {name: weight.data.clone() for name, weight in self.weights.items()}

    @contextmanager
    def using(self, weights: Mapping[str, Tensor]) -> Iterator[None]:
        """Run the model with other values of its trained weights, such as the reference's. Nothing is copied."""
        own = {name: weight.data for name, weight in self.weights.items()}
        try:
            for name, weight in self.weights.items():
                weight.data = weights[name]
            yield
        finally:
            for name, weight in self.weights.items():
                weight.data = own[name]


def pass_gradient(master: Tensor, weight: Tensor) -> None:
    assert weight.grad is not None
    master.grad = weight.grad.float() if master.grad is None else master.grad.add_(weight.grad)
    weight.grad = None


def add_adapter(model: nn.Module, source: ModelSource, settings: Model, seed: int) -> Any:
    """Adds LoRA layers to `model` in place. They are never merged while training: in bf16 that would wear the base."""
    from peft import LoraConfig, get_peft_model

    targets = settings.lora_targets or linear_layers(model)
    config = LoraConfig(r=settings.lora_rank, lora_alpha=settings.lora_alpha, target_modules=targets)
    torch.manual_seed(seed)
    try:
        adapter = get_peft_model(model, config)
    except ValueError as error:
        raise InputError(f"`model.lora_targets`: {gist(error)}") from None
    config.task_type = "CAUSAL_LM"
    config.base_model_name_or_path = source.adapters[-1] if source.adapters else source.name
    return adapter


def linear_layers(model: Any) -> list[str]:
    """Those of the language model itself: no vision tower, no output head, and no router that subclasses Linear."""
    plain = {layer for layer in model.get_decoder().modules() if type(layer) in (nn.Linear, Conv1D)}
    return [name for name, layer in model.named_modules() if layer in plain - {model.get_output_embeddings()}]


def recompute_layers(model: nn.Module) -> None:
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
