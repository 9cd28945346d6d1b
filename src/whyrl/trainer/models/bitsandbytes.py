"""Helpers for bitsandbytes, which peft also imports wherever it is installed."""

import logging
import sys
from collections.abc import Iterable
from importlib import import_module
from importlib.util import find_spec

import torch

from whyrl.errors import require


def import_offline() -> None:
    """Import it without the hub request that it makes on a bf16 CPU, for a kernel that whyrl never uses."""
    if "bitsandbytes" in sys.modules or not find_spec("bitsandbytes"):
        return
    logging.getLogger("bitsandbytes.backends.cpu.ops").setLevel(logging.ERROR)  # it would say to install `kernels`
    kernels = sys.modules.get("kernels")
    sys.modules["kernels"] = None  # type: ignore[assignment]  # Python's way to make an import fail
    try:
        import_module("bitsandbytes")
    finally:
        del sys.modules["kernels"]
        if kernels:
            sys.modules["kernels"] = kernels


@torch.no_grad()
def round_to_nf4(layers: Iterable[torch.nn.Module], dtype: torch.dtype) -> None:
    """Give the linear layers the weights that QLoRA computes with when it has loaded them in `dtype`."""
    require("quant", "bitsandbytes")
    import_offline()
    from bitsandbytes.functional import dequantize_4bit, quantize_4bit

    for weight in (layer.weight for layer in layers if isinstance(layer, torch.nn.Linear)):
        weight.copy_(dequantize_4bit(*quantize_4bit(weight.to(dtype), compress_statistics=True, quant_type="nf4")))
