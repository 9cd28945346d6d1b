"""Colocated servers read the trainer's weights in GPU memory, through vLLM's CUDA IPC backend.

The weights go a layer at a time. Each rank gathers the layer, and lends it to the server on its own GPU.
"""

import base64
import pickle
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.multiprocessing.reductions import reduce_tensor
from transformers.core_model_loading import revert_weight_conversion

from whyrl.trainer.learner.learner import Learner, by_layer
from whyrl.trainer.vllm.server import VllmServer, for_each_live
from whyrl.trainer.vllm.weight_sync import OVERWRITTEN, stored_buffers

Handle = dict[str, tuple[Any, ...]]  # A GPU's UUID maps to the arguments that open a tensor there.


@dataclass
class IpcTransfer:
    learner: Learner
    tensor_parallel: int
    prefix: str = OVERWRITTEN

    def stage(self, label: str) -> None:
        """Do nothing, since the weights are read where they are."""

    def send(self, servers: Sequence[VllmServer], label: str) -> None:
        width = self.tensor_parallel
        ranks = {server: range(number * width, (number + 1) * width) for number, server in enumerate(servers)}

        def update(layer: dict[str, Tensor], handles: list[list[Handle]]) -> None:
            bodies = {server: update_info(layer, [handles[rank] for rank in ranks[server]]) for server in servers}
            for_each_live(servers, lambda server: server.post("/update_weights", {"update_info": bodies[server]}))

        # The packed form has fields that differ between versions of vLLM.
        for_each_live(servers, lambda s: s.post("/init_weight_transfer_engine", {"init_info": {"packed": False}}))
        for_each_live(servers, lambda server: server.post("/start_weight_update"))
        for names in by_layer([*self.learner.weights, *stored_buffers(self.learner.policy.model)]):
            # PyTorch keeps a shared tensor until its handle has been opened and closed, so only receivers get one.
            receivers = [rank for server in servers if not server.dead_reason for rank in ranks[server]]
            export_layer(self.learner, names, receivers, update)
        for_each_live(servers, lambda server: server.post("/finish_weight_update"))

    def close(self, servers: Sequence[VllmServer]) -> None:
        """Do nothing, since the servers end with the run."""


def export_layer(
    learner: Learner,
    names: list[str],
    receivers: Collection[int],
    update: Callable[[dict[str, Tensor], list[list[Handle]]], None] | None = None,
) -> None:
    """Share a layer from the ranks `receivers`. Rank 0 gives the `update`, and every rank holds the layer meanwhile."""
    with learner.together("export_layer", names, receivers):
        buffers = stored_buffers(learner.policy.model)
        layer = learner.gather_weights([name for name in names if name not in buffers], learner.dtype)
        layer |= {name: buffers[name] for name in names if name in buffers}
        layer = {name: each.contiguous() for name, each in revert_weight_conversion(learner.hf_model, layer).items()}
        is_receiver = learner.policy.rank_and_world_size()[0] in receivers
        handles = learner.gather_object([share_tensor(each) for each in layer.values()] if is_receiver else [])
        if update:
            update(layer, handles)


def share_tensor(tensor: Tensor) -> Handle:
    return {str(torch.cuda.get_device_properties(tensor.device).uuid): reduce_tensor(tensor.detach())[1]}


def update_info(layer: dict[str, Tensor], by_gpu: list[list[Handle]]) -> dict[str, Any]:
    """Return the request for one server, which has a worker on each of these GPUs."""
    merged = [{gpu: args for each in handles for gpu, args in each.items()} for handles in zip(*by_gpu, strict=False)]
    return {
        "names": list(layer),
        "dtype_names": [str(tensor.dtype).removeprefix("torch.") for tensor in layer.values()],
        "shapes": [list(tensor.shape) for tensor in layer.values()],
        "ipc_handles_pickled": base64.b64encode(pickle.dumps(merged)).decode(),
    }
