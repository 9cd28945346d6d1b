"""Linear layers on x86 CPUs run through oneDNN. PyTorch's own fp32 products use MKL, which is slower on AMD's."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from whyrl.trainer.models.hardware import has_bf16

MIN_WEIGHTS = 2**17  # In a smaller fp32 layer, the cost of the call outweighs the gain.

# oneDNN keeps a kernel for each of the last 1,024 shapes. Few shapes recur here, and the old kernels fragment the heap.
KERNEL_CACHES = ("ONEDNN_PRIMITIVE_CACHE_CAPACITY", "LRU_CACHE_CAPACITY")
for cache in KERNEL_CACHES:
    os.environ.setdefault(cache, "64")


def is_faster(weight: Tensor) -> bool:
    """Return whether oneDNN should multiply by this weight, which must not be quantized or on another device."""
    if type(weight) not in (Tensor, nn.Parameter) or not weight.is_cpu or not torch.backends.mkldnn.is_available():
        return False
    if weight.dtype == torch.bfloat16:
        return has_bf16(weight.device)
    is_x86 = torch.backends.cpu.get_cpu_capability().startswith("AVX")
    return is_x86 and weight.dtype == torch.float32 and weight.numel() >= MIN_WEIGHTS


def product(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:  # -> x @ weight.T + bias
    return torch.ops.mkldnn._linear_pointwise.default(x, weight, bias, "none", [], "")


class OneDnnLinear(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        ctx.save_for_backward(x if weight.requires_grad else None, weight)
        return product(x, weight, bias)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        (x, weight), rows = ctx.saved_tensors, grad.flatten(0, -2)
        needs_x, needs_weight, needs_bias = ctx.needs_input_grad
        return (
            product(grad, weight.T) if needs_x else None,
            product(rows.T, x.flatten(0, -2).T) if needs_weight else None,
            rows.sum(0) if needs_bias else None,
        )


def linear(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    """Do as `F.linear` does. In bf16 that uses oneDNN already."""
    if x.dtype == weight.dtype == torch.float32 and x.ndim > 1 and x.numel() and is_faster(weight):
        return OneDnnLinear.apply(x, weight, bias)
    return F.linear(x, weight, bias)


def use_onednn(model: nn.Module) -> None:
    for layer in plain_linear_layers(model):
        vars(layer)["forward"] = partial(linear_forward, layer)


def linear_forward(layer: nn.Linear, x: Tensor) -> Tensor:
    return linear(x, layer.weight, layer.bias)


def plain_linear_layers(model: nn.Module) -> list[nn.Linear]:
    return [layer for layer in model.modules() if type(layer) is nn.Linear and is_faster(layer.weight)]


@contextmanager
def prepacked(model: nn.Module, rows: int) -> Iterator[None]:
    """Put the weights in oneDNN's layout once for CPU inference. Otherwise it does that on every call."""
    forwards = {layer: layer.forward for layer in plain_linear_layers(model)}
    try:
        for layer in forwards:
            weight = torch.ops.mkldnn._reorder_linear_weight(layer.weight, rows)
            vars(layer)["forward"] = partial(product, weight=weight, bias=layer.bias)
        yield
    finally:
        for layer, forward in forwards.items():
            vars(layer)["forward"] = forward
