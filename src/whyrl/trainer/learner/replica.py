"""A local sampler with weights of its own: to run while the learner trains, on another device, or quantized."""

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
from whyrl.trainer.learner.quantization import convert_to_fp8, quantize_to_nf4
from whyrl.trainer.models.loading import load_weights, short_error
from whyrl.trainer.models.policy import Policy


@dataclass(kw_only=True)
class Replica(LocalSampler):
    learner: Learner
    quantized_layers: dict[str, nn.Linear]  # by the name of the layer's weight
    quantization: str

    @classmethod
    def of(cls, learner: Learner, recipe: Recipe, stop_ids: frozenset[int]) -> "Replica":
        """Load a second copy of the model. An adapter is not merged, since bf16 would round a small one away."""
        source, settings = learner.source, recipe.sampler
        model = load_weights(source, learner.dtype)
        _, linears = apply_lora(model, source, recipe)
        for weight in map(model.get_parameter, learner.weights):  # peft makes an adapter in fp32
            weight.data = weight.data.to(learner.dtype)
        device = torch.device(settings.device or learner.policy.device)
        try:
            if recipe.learner.quantization == "nf4":
                quantize_to_nf4(model, linears, device)
            model = model.requires_grad_(False).eval().to(device)
        except (RuntimeError, AssertionError) as error:
            raise InputError(f"`sampler.device` is {settings.device}: {short_error(error)}") from None
        policy = Policy.of(model, source.tokenizer)
        attach_routers(policy, source, recipe.moe)
        if recipe.learner.fp8 and settings.quantization == "none":
            convert_to_fp8(linears, device, learner.dtype)
        chosen = set() if settings.quantization == "none" else set(linears)
        quantized = {f"{name}.weight": layer for name, layer in model.named_modules() if layer in chosen}
        for layer in quantized.values():
            quantize_layer(layer, settings.quantization)
        limit, kind = recipe.rollout.concurrency, settings.quantization
        return cls(policy, stop_ids, limit, learner=learner, quantized_layers=quantized, quantization=kind)

    @torch.no_grad()
    def sync(self, version: int) -> None:
        for name, weight in self.learner.trained_weights():
            if layer := self.quantized_layers.get(name):
                layer.weight = nn.Parameter(weight.to(self.policy.device, copy=True), requires_grad=False)
                quantize_layer(layer, self.quantization)
            else:
                self.policy.model.get_parameter(name).copy_(weight)
        self.version = version


def quantize_layer(layer: nn.Module, kind: str) -> None:
    """Quantize the layer's weight in place, with a scale for each output. Activations keep their precision."""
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
