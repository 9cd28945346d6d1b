"""A pretended GPU whose tensors have shapes and no values, so that a model of any size fits. Every value reads as 1."""

import torch
from pretend_gpu import GPU, PretendGpu, tensors
from torch.utils._python_dispatch import TorchDispatchMode

META = torch.device("meta")
READS = {"item": 1.0, "__bool__": True, "__int__": 1, "__float__": 1.0}


class MetaGpu(PretendGpu):
    backing = META

    def __torch_function__(self, func, types, args=(), kwargs=None):
        if isinstance(func, torch._ops.OpOverload):  # This is a step inside autograd or another operation.
            return func(*args, **kwargs or {})
        if func.__name__ in READS and args[0].is_meta:
            self.count_copy(args[0], to_gpu=False)
            return READS[func.__name__]
        return super().__torch_function__(func, types, args, kwargs)

    def convert(self, tensor, device, dtype, copy):
        if device is not None and device.type == "cpu" and tensor.is_meta:
            return torch.ones(tensor.shape, dtype=dtype or tensor.dtype)
        return tensor.to(device=META if device == GPU else device, dtype=dtype, copy=copy)


class Operations(TorchDispatchMode):
    """This counts the operations that would launch a kernel, and the bytes that they read and write."""

    def __init__(self):
        super().__init__()
        self.count = self.bytes = 0

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        with torch._C.DisableTorchFunction():  # Meta kernels are written in Python.
            result = func(*args, **kwargs or {})
        if not func.is_view and (touched := [each for each in tensors(args, result) if each.is_meta]):
            self.count += 1
            self.bytes += sum(each.nbytes for each in touched)
        return result
