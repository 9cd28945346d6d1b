"""This fake GPU keeps its tensors in main memory, but they report that they are on MPS, and obey its rules.

So what a CPU allows fails here: tensors of two devices in one operation, `.numpy()`, float64, and a CPU's generator.
"""

from collections import Counter

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_leaves
from torch.utils.weak import WeakIdKeyDictionary

GPU, CPU = torch.device("mps", 0), torch.device("cpu")
CROSS_DEVICE_OPS = {"copy_", "_has_compatible_shallow_copy_type", "_parse_to", "view_as", "expand_as"}


def tensors(*values):
    return [leaf for leaf in tree_leaves(values) if isinstance(leaf, Tensor)]


class PretendGpu(TorchFunctionMode):
    backing = CPU

    def __init__(self):
        super().__init__()
        self.storages, self.operations = WeakIdKeyDictionary(), 0
        self.counts, self.in_backward = Counter(), False

    def reset_counts(self):
        self.counts.clear()

    def count_copy(self, tensor, to_gpu):
        direction = "upload" if to_gpu else "download"
        self.counts.update(
            {f"{direction}s": 1, f"{direction}ed": tensor.nbytes, "copies in backward": self.in_backward}
        )

    def is_on_gpu(self, tensor):
        return tensor.untyped_storage() in self.storages

    def mark_on_gpu(self, result):
        for tensor in tensors(result):
            assert tensor.dtype != torch.float64, "MPS has no float64"
            self.storages[tensor.untyped_storage()] = True
        self.operations += 1
        return result

    def __torch_function__(self, func, types, args=(), kwargs=None):
        name, kwargs = func.__name__, kwargs or {}
        if name in ("__get__", "__set__"):
            return self.access_attribute(func, *args)
        if name in ("to", "cpu"):
            return self.move(args[0], ("cpu",) if name == "cpu" else args[1:], kwargs)
        if name == "backward":  # with this mode on, for the hooks and for what is recomputed
            seed = torch.ones_like(args[0])
            self.in_backward = True
            with self:
                torch.autograd.graph._engine_run_backward(args[:1], (seed,), False, False, (), True, True)
            self.in_backward = False
            return None
        if name == "copy_" and self.is_on_gpu(args[0]) != self.is_on_gpu(args[1]):
            self.count_copy(args[1], to_gpu=self.is_on_gpu(args[0]))
        if name in CROSS_DEVICE_OPS:
            return func(*args, **kwargs)
        given = tensors(args, kwargs)
        if name in ("__getitem__", "__setitem__"):  # the index may be on the CPU, and a slice is filled by a copy
            index = args[1] if isinstance(args[1], tuple) else args[1:2]
            is_slice = not any(isinstance(each, Tensor | list) for each in index)
            given = [args[0], *filter(self.is_on_gpu, tensors(args[1])), *([] if is_slice else tensors(args[2:]))]
        on_gpu = any(map(self.is_on_gpu, given))
        assert not (on_gpu and any(each.ndim and not self.is_on_gpu(each) for each in given)), f"{name}: two devices"
        assert not (on_gpu and name in ("numpy", "__array__")), f"{name}: not on the CPU"
        if kwargs.get("device") is not None and (on_gpu := torch.device(kwargs["device"]).type == GPU.type):
            kwargs["device"] = self.backing
        assert not (on_gpu and kwargs.get("generator")), f"{name}: the generator is the CPU's"
        result = func(*args, **kwargs)
        if on_gpu and name == "tensor":
            self.count_copy(result, to_gpu=True)
        return self.mark_on_gpu(result) if on_gpu else result

    def access_attribute(self, func, tensor, *value):
        name = func.__self__.__name__
        if name in ("device", "is_cpu") and self.is_on_gpu(tensor):
            return GPU if name == "device" else False
        if name == "grad" and tensors(value):
            assert self.is_on_gpu(tensor) == self.is_on_gpu(*value), "a gradient on another device"
        result = func(tensor, *value)
        return self.mark_on_gpu(result) if name == "grad" and self.is_on_gpu(tensor) else result

    def move(self, tensor, args, kwargs):
        copy = kwargs.pop("copy", False)
        device, dtype, *_ = torch._C._nn._parse_to(*args, **kwargs)
        to_gpu = self.is_on_gpu(tensor) if device is None else device.type == GPU.type
        if args and isinstance(args[0], Tensor):
            to_gpu = self.is_on_gpu(args[0])
        if is_crossing := to_gpu != self.is_on_gpu(tensor):
            self.count_copy(tensor, to_gpu)
        moved = self.convert(tensor, GPU if to_gpu else device, dtype, copy or is_crossing)
        return self.mark_on_gpu(moved) if to_gpu else moved

    def convert(self, tensor, device, dtype, copy):
        return tensor.to(device=None if device == GPU else device, dtype=dtype, copy=copy)
