"""Linear layers in fewer bits: stored in NF4 by bitsandbytes, or multiplied in FP8 by torchao."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from whyrl.errors import InputError, require


def store_in_nf4(model: nn.Module, layers: Sequence[nn.Module], device: torch.device) -> None:
    """One layer at a time, so the device never holds the unquantised model."""
    chosen = set(linear_only(layers, "learner.quantization"))
    for name in [name for name, layer in model.named_modules() if layer in chosen]:
        layer: Any = model.get_submodule(name)
        model.set_submodule(name, nf4_layer(layer, device))
        layer.weight = None


def nf4_layer(layer: nn.Linear, device: torch.device) -> Any:
    require("quant", "bitsandbytes")
    from bitsandbytes.nn import Linear4bit, Params4bit

    small = Linear4bit(layer.in_features, layer.out_features, False, layer.weight.dtype, True, "nf4", device="meta")
    weight: Any = Params4bit(layer.weight.data, requires_grad=False, quant_type="nf4", module=small)
    small.weight = weight.to(device)  # which is what quantises it
    small.bias = layer.bias
    small.support_avx512bf16_for_cpu = False  # in eval mode it would repack the weight for a kernel with no backward
    return small


@torch.no_grad()
def take_nf4_values(model: nn.Module, quantised: nn.Module) -> None:
    """Give `model` the weights that `quantised`, the same model under an adapter, computes with."""
    from bitsandbytes.functional import dequantize_4bit

    for name, weight in quantised.named_parameters():
        if state := getattr(weight, "quant_state", None):
            model.get_parameter(name.replace(".base_layer.", ".")).copy_(dequantize_4bit(weight.data, state))


def multiply_in_fp8(layers: Sequence[nn.Module], device: torch.device, dtype: torch.dtype) -> int:
    """Converts, in place, the layers whose sides are multiples of 16. Returns how many those are.

    Each token has its own scale, and the weights' gradient is not in FP8. So a token's log-prob and gradient do not
    depend on what shares its batch, and no FP8 product has the number of tokens as a side that must be padded.
    """
    require("quant", "torchao")
    from torchao.float8 import Float8LinearConfig
    from torchao.float8.float8_linear import Float8Linear

    is_real = device.type == "cuda"
    if device.type == "mps" or (is_real and (torch.cuda.get_device_capability(device) < (8, 9))):
        raise InputError("`learner.fp8` needs a GPU of compute capability 8.9 or more (Ada, Hopper). Turn it off.")
    if is_real and dtype != torch.bfloat16:
        raise InputError("`learner.fp8` gives its products in bf16. Set `model.precision` to bf16 or auto.")
    fitting = [each for each in linear_only(layers, "learner.fp8") if not any(side % 16 for side in each.weight.shape)]
    if not fitting:
        raise InputError("`learner.fp8` would have no effect: no linear layer has sides that are multiples of 16.")
    config = replace(Float8LinearConfig.from_recipe_name("rowwise_with_gw_hp"), emulate=not is_real)
    settings = vars(Float8Linear(16, 16, device="meta", config=config))
    forward = compiled(Float8Linear.forward) if is_real else Float8Linear.forward
    for layer in fitting:  # not swapped for new ones: FSDP and the adapter hold on to these
        layer.__class__ = Float8Linear
        vars(layer).update({key: value for key, value in settings.items() if key not in vars(layer)})
        vars(layer)["forward"] = partial(outside_inference_mode, forward, layer)
    return len(fitting)


def compiled(forward: Callable[..., Tensor]) -> Callable[..., Tensor]:
    """The casts cost more than FP8 saves, unless they are fused.

    Each shape of weight is compiled for prompts, for decoding and for training. Sampling comes first, and alone would
    use up the default limit of 8, past which nothing is compiled.
    """
    torch._dynamo.config.recompile_limit = max(64, torch._dynamo.config.recompile_limit)
    return torch.compile(forward, dynamic=True)


def outside_inference_mode(forward: Callable[[nn.Module, Tensor], Tensor], layer: nn.Module, x: Tensor) -> Tensor:
    """The sampler's mode, in which torchao cannot reshape a tensor that has a scale for each row."""
    if not torch.is_inference_mode_enabled():
        return forward(layer, x)
    with torch.inference_mode(False), torch.no_grad():
        return forward(layer, x.clone())


def linear_only(layers: Sequence[nn.Module], key: str) -> list[nn.Linear]:
    if not (linears := [layer for layer in layers if isinstance(layer, nn.Linear)]):
        raise InputError(f"`{key}` would have no effect: this model's layers are not `nn.Linear`.")
    return linears
