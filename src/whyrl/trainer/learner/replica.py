"""A local sampler with weights of its own: to run while the learner trains, on another device, or quantised."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import nn

from whyrl.errors import InputError, require
from whyrl.recipe.schema import Recipe
from whyrl.trainer.inference.local import LocalSampler
from whyrl.trainer.learner.layers import apply_lora
from whyrl.trainer.learner.learner import Learner
from whyrl.trainer.learner.moe_checks import attach_routers
from whyrl.trainer.learner.quantization import multiply_in_fp8, store_in_nf4
from whyrl.trainer.models.loading import load_weights, short_error
from whyrl.trainer.models.policy import Policy


@dataclass(kw_only=True)
class Replica(LocalSampler):
    learner: Learner
    quantization: str
    quantised: dict[str, nn.Linear]  # by the name of the layer's weight

    @classmethod
    def of(cls, learner: Learner, recipe: Recipe, stop_ids: frozenset[int]) -> "Replica":
        """An adapter stays an adapter: merged into bf16 weights, a small one would be rounded away."""
        source, settings = learner.source, recipe.sampler
        model = load_weights(source, learner.dtype)
        _, linears = apply_lora(model, source, recipe)
        for weight in map(model.get_parameter, learner.weights):  # peft makes an adapter in fp32
            weight.data = weight.data.to(learner.dtype)
        device = torch.device(settings.device or learner.policy.device)
        try:
            if recipe.learner.quantization == "nf4":
                store_in_nf4(model, linears, device)
            model = model.requires_grad_(False).eval().to(device)
        except (RuntimeError, AssertionError) as error:
            raise InputError(f"`sampler.device` is {settings.device}: {short_error(error)}") from None
        policy = Policy.of(model, source.tokenizer)
        attach_routers(policy, source, recipe.moe)
        if recipe.learner.fp8 and settings.quantization == "none":
            multiply_in_fp8(linears, device, learner.dtype)
        chosen = set() if settings.quantization == "none" else set(linears)
        quantised = {f"{name}.weight": layer for name, layer in model.named_modules() if layer in chosen}
        for layer in quantised.values():
            quantise(layer, settings.quantization)
        concurrency = recipe.rollout.concurrency
        return cls(
            policy, stop_ids, concurrency, learner=learner, quantization=settings.quantization, quantised=quantised
        )

    @torch.no_grad()
    def sync(self, version: int) -> None:
        for name, weight in self.learner.trained_weights():
            if layer := self.quantised.get(name):
                layer.weight = nn.Parameter(weight.to(self.policy.device, copy=True), requires_grad=False)
                quantise(layer, self.quantization)
            else:
                self.policy.model.get_parameter(name).copy_(weight)
        self.version = version


def quantise(layer: nn.Module, kind: str) -> None:
    """Weights only, with a scale for each output."""
    require("quant", "torchao")
    from torchao import quantization as ao

    if not isinstance(layer, nn.Linear):
        raise InputError("`sampler.quantization` would have no effect: this model's layers are not `nn.Linear`.")
    configs: dict[str, Any] = {
        "fp8": lambda: ao.Float8WeightOnlyConfig(set_inductor_config=False),
        "int8": lambda: ao.Int8WeightOnlyConfig(set_inductor_config=False),
        "int4": lambda: ao.IntxWeightOnlyConfig(weight_dtype=torch.int4),  # type: ignore[attr-defined]
    }
    ao.quantize_(layer, configs[kind]())
