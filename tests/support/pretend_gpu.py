"""A second device with no hardware. Its tensors lie in main memory, but say that they are on MPS, and obey its rules.

So what a CPU forgives fails here: tensors of two devices in one operation, `.numpy()`, float64, a CPU's generator.
"""

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_leaves
from torch.utils.weak import WeakIdKeyDictionary

GPU, CPU = torch.device("mps", 0), torch.device("cpu")
MAY_CROSS = {"copy_", "_has_compatible_shallow_copy_type", "_parse_to", "view_as", "expand_as"}


def tensors(*values):
    return [leaf for leaf in tree_leaves(values) if isinstance(leaf, Tensor)]


class PretendGpu(TorchFunctionMode):
    def __init__(self):
        super().__init__()
        self.storages, self.operations = WeakIdKeyDictionary(), 0

    def holds(self, tensor):
        return tensor.untyped_storage() in self.storages

    def take(self, result):
        for tensor in tensors(result):
            assert tensor.dtype != torch.float64, "MPS has no float64"
            self.storages[tensor.untyped_storage()] = True
        self.operations += 1
        return result

    def __torch_function__(self, func, types, args=(), kwargs=None):
        name, kwargs = func.__name__, kwargs or {}
        if name in ("__get__", "__set__"):
            return self.attribute(func, *args)
        if name in ("to", "cpu"):
            return self.move(args[0], ("cpu",) if name == "cpu" else args[1:], kwargs)
        if name == "backward":  # with this mode on, for the hooks and for what is recomputed
            seed = torch.ones_like(args[0])
            with self:
                return torch.autograd.graph._engine_run_backward(args[:1], (seed,), False, False, (), True, True)
        if name in MAY_CROSS:
            return func(*args, **kwargs)
        given = tensors(args, kwargs)
        if name in ("__getitem__", "__setitem__"):  # the index may be on the CPU, and a slice is filled by a copy
            index = args[1] if isinstance(args[1], tuple) else args[1:2]
            is_slice = not any(isinstance(each, Tensor | list) for each in index)
            given = [args[0], *filter(self.holds, tensors(args[1])), *([] if is_slice else tensors(args[2:]))]
        here = any(map(self.holds, given))
        assert not (here and any(each.ndim and not self.holds(each) for each in given)), f"{name}: two devices"
        assert not (here and name in ("numpy", "__array__")), f"{name}: not on the CPU"
        if kwargs.get("device") is not None and (here := torch.device(kwargs["device"]).type == GPU.type):
            kwargs["device"] = CPU
        assert not (here and kwargs.get("generator")), f"{name}: the generator is the CPU's"
        result = func(*args, **kwargs)
        return self.take(result) if here else result

    def attribute(self, func, tensor, *value):
        name = func.__self__.__name__
        if name in ("device", "is_cpu") and self.holds(tensor):
            return GPU if name == "device" else False
        if name == "grad" and tensors(value):
            assert self.holds(tensor) == self.holds(*value), "a gradient on another device"
        result = func(tensor, *value)
        return self.take(result) if name == "grad" and self.holds(tensor) else result

    def move(self, tensor, args, kwargs):
        copy = kwargs.pop("copy", False)
        device, dtype, *_ = torch._C._nn._parse_to(*args, **kwargs)
        there = self.holds(tensor) if device is None else device.type == GPU.type
        if args and isinstance(args[0], Tensor):
            there = self.holds(args[0])
        device = None if there else device
        moved = tensor.to(device=device, dtype=dtype, copy=copy or there != self.holds(tensor))
        return self.take(moved) if there else moved
