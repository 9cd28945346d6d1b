"""Whole runs on a pretended GPU, which refuses a tensor that is on the wrong device."""

import pytest
import tiny
import torch
from pretend_gpu import PretendGpu
from runs_on_disk import log, run
from torch.utils import checkpoint

EVERY_TERM = {
    "algorithm__name": "clip-cov",
    "algorithm__updates": 2,
    "algorithm__kl_coef": 0.1,
    "algorithm__entropy_coef": 0.1,
    "algorithm__correction": "sequence-mask",
    "model__gradient_checkpointing": True,
    "model__precision": "bf16",
    "learner__offload": True,
    "drift__every": 1,
}
ROUTED = {"moe__replay": True, "moe__jitter": 0.1, "moe__balance_coef": 0.1, "model__lora_rank": 2}


@pytest.fixture
def gpu(monkeypatch):
    monkeypatch.setattr(torch.backends.mps, "is_available", lambda: True)
    # Checkpointing compares devices, and asks for the first from inside an operation, where nothing is pretended.
    monkeypatch.setitem(checkpoint._allowed_determinism_checks_to_fns, "default", lambda tensor: tensor.shape)
    with PretendGpu() as gpu:
        yield gpu


@pytest.mark.parametrize(
    ("architecture", "teacher_kl", "settings"),
    [
        ("mistral", "full", EVERY_TERM),
        ("qwen3_moe", "top-k", ROUTED),
        ("gemma2", "sampled", {"sampler__device": "cpu"}),
    ],
)
def test_a_run_trains_saves_and_resumes(tiny_model, tmp_path, request, architecture, teacher_kl, settings):
    small = {"rollout__prompts": 2, "rollout__max_tokens": 4, "train__steps": 2, "eval__limit": 2}
    teacher = {"teacher__name": str(tiny_model("qwen3")), "teacher__kl": teacher_kl}
    recipe = tiny.write_recipe(tmp_path, tiny_model(architecture), model__device="mps", **small | teacher | settings)
    gpu = request.getfixturevalue("gpu")
    run(recipe, tmp_path / "run", "train.steps=1")
    run(recipe, tmp_path / "run", resume=True)
    assert gpu.operations and log(tmp_path / "run")[-1]["grad_norm"] > 0


@pytest.mark.parametrize(
    "mistake",
    [
        lambda there: there + torch.ones(2),
        lambda there: torch.ones(2)[there.long()],
        lambda there: torch.ones(2).__setitem__([0, 1], there),
        lambda there: there.exp().numpy(),
        lambda there: there.double(),
        lambda there: there.uniform_(generator=torch.Generator()),
    ],
)
def test_the_pretended_gpu_refuses_what_a_real_one_would(gpu, mistake):
    with pytest.raises(AssertionError):
        mistake(torch.zeros(2).to("mps"))
