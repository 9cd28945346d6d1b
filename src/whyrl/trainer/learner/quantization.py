"""Linear layers in fewer bits: stored in NF4 by bitsandbytes, or multiplied in FP8 by torchao."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from whyrl.errors import InputError, require


def quantize_to_nf4(model: nn.Module, layers: Sequence[nn.Module], device: torch.device) -> None:
    """Replace the layers one at a time, so that the device never holds the unquantized model."""
    chosen = set(require_linear_layers(layers, "learner.quantization"))
    for name in [name for name, layer in model.named_modules() if layer in chosen]:
        layer: Any = model.get_submodule(name)
        model.set_submodule(name, make_nf4_layer(layer, device))
        layer.weight = None


def make_nf4_layer(layer: nn.Linear, device: torch.device) -> Any:
    require("quant", "bitsandbytes")
    from bitsandbytes.nn import Linear4bit, Params4bit

    quantized = Linear4bit(layer.in_features, layer.out_features, False, layer.weight.dtype, True, "nf4", device="meta")
    weight: Any = Params4bit(layer.weight.data, requires_grad=False, quant_type="nf4", module=quantized)
    quantized.weight = weight.to(device)  # moving it is what quantizes it
    quantized.bias = layer.bias
    quantized.support_avx512bf16_for_cpu = (
        False  # in eval mode it would repack the weight for a kernel with no backward
    )
    return quantized


@torch.no_grad()
def copy_dequantized_weights(model: nn.Module, quantized: nn.Module) -> None:
    """Give `model` the weights that `quantized`, the same model under an adapter, computes with."""
    from bitsandbytes.functional import dequantize_4bit

    for name, weight in quantized.named_parameters():
        if state := getattr(weight, "quant_state", None):
            model.get_parameter(name.replace(".base_layer.", ".")).copy_(dequantize_4bit(weight.data, state))


def convert_to_fp8(layers: Sequence[nn.Module], device: torch.device, dtype: torch.dtype) -> int:
    """Convert, in place, the layers whose dimensions are multiples of 16, and return how many there are.

    Each token has its own scale, and the weight gradient is not in FP8. So a token's log-prob and gradient do not
    depend on the rest of its batch, and no FP8 matmul needs its number of tokens padded.
    """
    require("quant", "torchao")
    from torchao.float8 import Float8LinearConfig
    from torchao.float8.float8_linear import Float8Linear

    is_native = device.type == "cuda"
    if device.type == "mps" or (is_native and (torch.cuda.get_device_capability(device) < (8, 9))):
        raise InputError("`learner.fp8` needs a GPU of compute capability 8.9 or more (Ada, Hopper). Turn it off.")
    if is_native and dtype != torch.bfloat16:
        raise InputError("`learner.fp8` gives its products in bf16. Set `model.precision` to bf16 or auto.")
    linears = require_linear_layers(layers, "learner.fp8")
    eligible = [layer for layer in linears if not any(size % 16 for size in layer.weight.shape)]
    if not eligible:
        raise InputError("`learner.fp8` would have no effect: no linear layer has dimensions that are multiples of 16.")
    config = replace(Float8LinearConfig.from_recipe_name("rowwise_with_gw_hp"), emulate=not is_native)
    settings = vars(Float8Linear(16, 16, device="meta", config=config))
    forward = compile_fp8_forward(Float8Linear.forward) if is_native else Float8Linear.forward
    for layer in eligible:  # not swapped for new ones: FSDP and the adapter hold on to these
        layer.__class__ = Float8Linear
        vars(layer).update({key: value for key, value in settings.items() if key not in vars(layer)})
        vars(layer)["forward"] = partial(outside_inference_mode, forward, layer)
    return len(eligible)


def compile_fp8_forward(forward: Callable[..., Tensor]) -> Callable[..., Tensor]:
    """Compile the forward pass, because unfused casts cost more than FP8 saves.

    Each weight shape is compiled for prefill, for decoding and for training. Sampling comes first, and alone would use
    up the default limit of 8 compilations.
    """
    torch._dynamo.config.recompile_limit = max(64, torch._dynamo.config.recompile_limit)
    return torch.compile(forward, dynamic=True)


def outside_inference_mode(forward: Callable[[nn.Module, Tensor], Tensor], layer: nn.Module, x: Tensor) -> Tensor:
    """Call `forward` outside the sampler's inference mode, where torchao cannot reshape a row-scaled tensor."""
    if not torch.is_inference_mode_enabled():
        return forward(layer, x)
    with torch.inference_mode(False), torch.no_grad():
        return forward(layer, x.clone())


def require_linear_layers(layers: Sequence[nn.Module], key: str) -> list[nn.Linear]:
    if not (linears := [layer for layer in layers if isinstance(layer, nn.Linear)]):
        raise InputError(f"`{key}` would have no effect: this model's layers are not `nn.Linear`.")
    return linears
