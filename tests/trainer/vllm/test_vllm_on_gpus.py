"""`make test-gpu` runs these, with vLLM beside whyrl or, but for NCCL, in WHYRL_VLLM_PYTHON."""

import os
from importlib.metadata import packages_distributions

import pytest
import tiny
import torch
from vllm_trials import logged, recipe_on

import whyrl

pytestmark = pytest.mark.gpu
SHAPE = {"hidden_size": 256, "intermediate_size": 512, "head_dim": 64, "initializer_range": 0.05}
EXPERTS = {"moe_intermediate_size": 128, "num_experts": 8}


@pytest.mark.parametrize(
    ("gpus", "architecture", "changes"),
    [
        (1, "llama", {"vllm__colocate": True}),
        (1, "llama", {"vllm__colocate": True, "model__lora_rank": 8}),
        (1, "qwen3_moe", {"vllm__colocate": True, "moe__replay": True}),
        (2, "llama", {"vllm__colocate": True, "parallel__devices": 2}),
        (2, "llama", {"vllm__colocate": True, "parallel__devices": 2, "model__lora_rank": 8}),
        (2, "llama", {"vllm__transfer": "nccl"}),
        (3, "llama", {"vllm__transfer": "nccl", "parallel__devices": 2}),
        (3, "llama", {"vllm__transfer": "nccl", "vllm__tensor_parallel": 2}),
        (3, "llama", {"vllm__prefill_replicas": 1, "vllm__replicas": 1}),
    ],
)
def test_training_keeps_the_servers_in_step(tmp_path, gpus, architecture, changes):
    python = "" if "vllm__transfer" in changes else os.environ.get("WHYRL_VLLM_PYTHON", "")
    if torch.cuda.device_count() < gpus or not (python or "vllm" in packages_distributions()):
        pytest.skip(f"needs vLLM and {gpus} CUDA devices")
    model = tiny.save_model(tmp_path / "model", architecture, **SHAPE | (EXPERTS if "moe" in architecture else {}))
    on_gpu = {"model__device": "cuda", "model__precision": "bf16", "vllm__args": ["--enforce-eager"]}
    whyrl.train(recipe_on(tmp_path, model, train__lr=1e-2, vllm__python=python, **on_gpu | changes), tmp_path / "run")
    assert max(logged(tmp_path / "run", "mismatch")) < 0.05
