"""Weights cross to another process through real CUDA IPC handles. This needs a GPU, but not vLLM."""

import pytest
import tiny
import torch
from devices import NEEDS_CUDA
from ipc_reader import read_updates
from learner_trials import perturb_policy
from runs_on_disk import PROCESSES
from safetensors.torch import load_file

from whyrl.trainer.learner.saving import save_learner
from whyrl.trainer.vllm.ipc import IpcTransfer

pytestmark = NEEDS_CUDA


class Reader:
    """This takes the place of a `VllmServer`."""

    dead_reason = ""

    def __init__(self, pipe):
        self.pipe = pipe

    def post(self, path, body=None):
        if path == "/update_weights":
            self.pipe.send(body["update_info"])
            self.pipe.recv()


@pytest.mark.parametrize("architecture", ["qwen3", "qwen3_moe"])
def test_the_reader_gets_the_latest_weights_and_the_trainer_gets_its_memory_back(tiny_model, tmp_path, architecture):
    settings = {"model__device": "cuda", "model__precision": "bf16", "learner__offload": True}
    learner, _ = tiny.learner_for(tiny_model(architecture), **settings)
    ours, theirs = PROCESSES.Pipe()
    PROCESSES.Process(target=read_updates, args=(theirs,), daemon=True).start()
    theirs.close()
    held = []
    for _ in range(3):
        perturb_policy(learner)
        IpcTransfer(learner, 1).send([Reader(ours)], "label")
        with learner.offloaded():
            held.append(torch.cuda.memory_allocated())
    assert held[2] == held[0]

    ours.send(None)
    received = ours.recv()
    save_learner(learner, tmp_path, frozenset({tiny.EOS}))
    saved = load_file(tmp_path / "model.safetensors")
    assert received.keys() == saved.keys()
    assert all(torch.from_numpy(received[name]).equal(weight.bfloat16().float()) for name, weight in saved.items())
