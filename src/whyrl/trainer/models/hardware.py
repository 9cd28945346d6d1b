"""The choice of device and precision, and of how the C library keeps memory."""

import ctypes
import sys

import torch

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


def gpu_memory(device: torch.device) -> int:
    """Return the bytes of a CUDA device, and 0 for any other."""
    return torch.cuda.get_device_properties(device).total_memory if device.type == "cuda" else 0


def release_cached_memory(device: torch.device) -> None:
    """Return freed memory to the GPU, including what a server has borrowed by IPC. Only then can others use it."""
    if device.type == "cuda":
        torch.cuda.ipc_collect()
        torch.cuda.empty_cache()


def synchronize(device: torch.device) -> None:
    if device.type == "cuda":
        torch.cuda.synchronize(device)


def keep_freed_memory() -> None:
    """Stop glibc from handing each large tensor back to the kernel, only to fault its pages in again next step."""
    if sys.platform == "linux" and (mallopt := getattr(ctypes.CDLL(None), "mallopt", None)):
        trim_threshold, mmap_max = -1, -4  # option numbers, from malloc.h
        mallopt(trim_threshold, -1)
        mallopt(mmap_max, 0)
