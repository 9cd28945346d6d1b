"""The choice of device and precision, and speed-ups for CPUs."""

import ctypes
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial

import torch
from torch import Tensor, nn

from whyrl.errors import InputError


def pick_device(name: str) -> torch.device:
    available = {"cuda": torch.cuda.is_available(), "mps": torch.backends.mps.is_available(), "cpu": True}
    if name == "auto":
        name = next(device for device, present in available.items() if present)
    if not available[name]:
        raise InputError(f"`model.device` is {name}, but PyTorch finds no such device here. Set it to auto.")
    return torch.device(name)


def pick_dtype(precision: str, device: torch.device) -> torch.dtype:
    if precision == "auto":
        precision = "bf16" if has_bf16(device) else "fp32"
    return torch.bfloat16 if precision == "bf16" else torch.float32


def has_bf16(device: torch.device) -> bool:
    """Return whether the hardware supports bf16. Emulated, it is slower than fp32."""
    if device.type == "cuda":
        return torch.cuda.is_bf16_supported(including_emulation=False)
    return device.type == "cpu" and torch.cpu._is_avx512_bf16_supported()


def synchronize(device: torch.device) -> None:
    if device.type == "cuda":
        torch.cuda.synchronize(device)


def keep_freed_memory() -> None:
    """Stop glibc from handing each large tensor back to the kernel, only to fault its pages in again next step."""
    if sys.platform == "linux" and (mallopt := getattr(ctypes.CDLL(None), "mallopt", None)):
        trim_threshold, mmap_max = -1, -4  # option numbers, from malloc.h
        mallopt(trim_threshold, -1)
        mallopt(mmap_max, 0)


@contextmanager
def prepacked(model: nn.Module, rows: int) -> Iterator[None]:
    """Put the weights in oneDNN's layout once for CPU inference. Otherwise it does that on every call."""
    layers = [
        layer
        for layer in model.modules()
        if type(layer) is nn.Linear
        and type(layer.weight) is nn.Parameter  # not one that is quantized or sharded
        and layer.weight.dtype == torch.bfloat16
        and layer.weight.is_cpu
    ]
    if not (torch.backends.mkldnn.is_available() and has_bf16(torch.device("cpu"))):
        layers = []
    try:
        for layer in layers:
            weight = torch.ops.mkldnn._reorder_linear_weight(layer.weight, rows)
            vars(layer)["forward"] = partial(prepacked_linear, weight, layer.bias)
        yield
    finally:
        for layer in layers:
            vars(layer).pop("forward", None)


def prepacked_linear(weight: Tensor, bias: Tensor | None, x: Tensor) -> Tensor:
    return torch.ops.mkldnn._linear_pointwise.default(x, weight, bias, "none", [], "")
