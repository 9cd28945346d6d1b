"""Stand-ins for CUDA IPC and for NCCL's wire, so that vLLM's own transfer engines run on a CPU.

A server imports this module through --worker-extension-cls.
"""

import pickle
import time
from contextlib import nullcontext
from types import SimpleNamespace

import torch


def share_tensor(tensor):
    """Send the tensor by value. vLLM overwrites the seventh argument with its device's index."""
    return {"cpu": (tensor.detach().clone(), *[None] * 6)}


class Communicator:
    """Like NCCL's, its broadcast waits for every receiver until it is aborted."""

    def __init__(self, host, port, rank, world_size, device):
        from vllm.distributed.utils import StatelessProcessGroup

        self.group = StatelessProcessGroup.create(host, port, rank, world_size)
        self.sent, self.is_aborted = 0, False

    def broadcast(self, tensor, src, stream=None):
        store, key, self.sent = self.group.store, str(self.sent), self.sent + 1
        if self.group.rank != src:
            tensor.copy_(pickle.loads(store.get(key)))
            store.add(f"{key}/received", 1)
            return
        store.set(key, pickle.dumps(tensor))
        while store.add(f"{key}/received", 0) < self.group.world_size - 1 and not self.is_aborted:
            time.sleep(0.01)

    def destroy(self):
        self.is_aborted = True


def install(setattr):
    from vllm.distributed.weight_transfer import ipc_engine, nccl_common, packed_tensor
    from vllm.model_executor.layers.vocab_parallel_embedding import UnquantizedEmbeddingMethod

    def multiply_as_on_a_gpu(method, layer):  # A CPU packs a copy of a tied head, which no reload replaces.
        layer.cpu_linear = torch.nn.functional.linear

    stream = SimpleNamespace(synchronize=lambda: None, wait_stream=lambda other: None)
    setattr(UnquantizedEmbeddingMethod, "process_weights_after_loading", multiply_as_on_a_gpu)
    setattr(ipc_engine, "rebuild_cuda_tensor", lambda tensor, *_: tensor)
    setattr(nccl_common, "stateless_init_process_group", Communicator)
    setattr(packed_tensor, "_get_streams", lambda device, count: [stream] * count)
    setattr(torch.cuda, "stream", lambda _: nullcontext())
    setattr(torch.cuda, "get_device_properties", lambda _: SimpleNamespace(uuid="cpu"))
    setattr(torch.accelerator, "current_device_index", lambda: 0)
    setattr(torch.accelerator, "synchronize", lambda *_: None)


def __getattr__(name):
    if name != "WorkerExtension":
        raise AttributeError(name)
    install(setattr)
    return type(name, (), {})
