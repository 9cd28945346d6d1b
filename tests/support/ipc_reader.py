"""A process that opens CUDA IPC handles as vLLM's worker does, and keeps a copy of each tensor."""

import base64
import pickle

import torch
from torch.multiprocessing.reductions import rebuild_cuda_tensor


def read_updates(pipe):
    """Answer each `update_info` once its tensors are copied and closed. Answer None with all the copies, and end."""
    gpu, copies = str(torch.cuda.get_device_properties(0).uuid), {}
    while info := pipe.recv():
        for name, handle in zip(
            info["names"], pickle.loads(base64.b64decode(info["ipc_handles_pickled"])), strict=True
        ):
            copies[name] = rebuild_cuda_tensor(*handle[gpu]).float().cpu().numpy()
        pipe.send(None)
    pipe.send(copies)
