"""Moving tensors between a GPU and host memory that is allocated once, and pinned so that copies need no staging."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field

import torch
from torch import Tensor

MAX_BLOCK = 2**32  # Blocks double in size up to this many bytes.
ALIGNMENT = 512


@dataclass
class HostMemory:
    """This allocates host tensors for one device.

    PyTorch rounds each pinned allocation up to a power of two, which could double the optimizer's size. So tensors are
    cut from a few large blocks.
    """

    device: torch.device
    unused: list[Tensor] = field(default_factory=list)  # Each is the end of a block.
    allocated: int = 0

    def empty_like(self, tensor: Tensor, dtype: torch.dtype | None = None) -> Tensor:
        dtype = dtype or tensor.dtype
        if self.device.type != "cuda" or not tensor.numel():
            return torch.empty(tensor.shape, dtype=dtype)
        size = -(-tensor.numel() * dtype.itemsize // ALIGNMENT) * ALIGNMENT
        if not any(len(rest) >= size for rest in self.unused):
            block = 1 << (max(size, min(self.allocated, MAX_BLOCK)) - 1).bit_length()
            self.unused.append(torch.empty(block, dtype=torch.uint8, pin_memory=True))
            self.allocated += block
        index = next(index for index, rest in enumerate(self.unused) if len(rest) >= size)
        piece, self.unused[index] = self.unused[index][:size], self.unused[index][size:]
        # It gets a storage of its own, or transformers would take the weights of one block for tied ones.
        return torch.frombuffer(piece.numpy(), dtype=dtype, count=tensor.numel()).view(tensor.shape)

    def copy(self, tensor: Tensor, dtype: torch.dtype | None = None) -> Tensor:
        return self.empty_like(tensor, dtype).copy_(tensor)


def upload(tensor: Tensor, device: torch.device) -> Tensor:
    return tensor.to(device, copy=True, non_blocking=device.type == "cuda")


@contextmanager
def on_device(tensors: Iterable[Tensor], device: torch.device) -> Iterator[None]:
    """Put host tensors on the device for the block, and then copy them back. Synchronize before reading them."""
    pairs = [(tensor, tensor.data) for tensor in tensors]
    try:
        for tensor, host in pairs:
            tensor.data = upload(host, device)
        yield
        for tensor, host in pairs:
            host.copy_(tensor.data, non_blocking=device.type == "cuda")
    finally:
        for tensor, host in pairs:
            tensor.data = host


@dataclass
class OffloadedShards:
    """This frees the device memory behind FSDP's shards. The tensors stay the same objects, since FSDP holds them."""

    memory: HostMemory
    trained: list[Tensor]
    frozen: list[Tensor]
    copies: dict[Tensor, Tensor] = field(default_factory=dict)
    is_offloaded: bool = False

    def offload(self) -> None:
        for shard in self.trained:
            if shard in self.copies:
                self.copies[shard].copy_(storage_bytes(shard))
        for shard in [*self.trained, *self.frozen]:
            if shard not in self.copies:
                self.copies[shard] = self.memory.copy(storage_bytes(shard))
            shard.untyped_storage().resize_(0)
        self.is_offloaded = True

    def load(self) -> None:
        if self.is_offloaded:
            for shard, copy in self.copies.items():
                shard.untyped_storage().resize_(len(copy))
                storage_bytes(shard).copy_(copy, non_blocking=shard.is_cuda)
        self.is_offloaded = False


def storage_bytes(tensor: Tensor) -> Tensor:
    return tensor.new_empty(0, dtype=torch.uint8).set_(tensor.untyped_storage())
