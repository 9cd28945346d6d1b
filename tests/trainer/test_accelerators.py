"""These tests compare the trainer on CUDA and MPS with the CPU. They are skipped where there is no such device."""

import pytest
import tiny
import torch
from runs_on_disk import log, run

from whyrl.trainer.models.logprobs import score_tokens

AVAILABLE = {"cuda": torch.cuda.is_available(), "mps": torch.backends.mps.is_available()}
pytestmark = pytest.mark.parametrize(
    "device",
    [
        pytest.param(name, marks=[pytest.mark.gpu, pytest.mark.skipif(not is_available, reason=f"no {name}")])
        for name, is_available in AVAILABLE.items()
    ],
)


@pytest.mark.parametrize("architecture", ["llama", "qwen3", "gemma3_text"])
def test_the_gradient_matches_the_cpu_gradient(tiny_model, device, architecture):
    sequences = [[0, *range(4, 24), *[member + 4] * (1 + 9 * member)] for member in range(6)]
    masks = [[position > 20 for position in range(len(sequence))] for sequence in sequences]
    gradients = []
    for where in ("cpu", device):
        learner, _ = tiny.learner_for(tiny_model(architecture), model__device=where)
        score_tokens(learner.policy, sequences, masks, 0.7)["logprobs"].mean().backward()
        gradients.append(torch.cat([learner.gradients[name].flatten().cpu() for name in learner.masters]))
    assert learner.policy.packs
    assert (gradients[1] - gradients[0]).norm() < 1e-3 * gradients[0].norm()


@pytest.mark.parametrize("lora_rank", [0, 4])
def test_a_run_learns_and_resumes(tiny_model, tmp_path, device, lora_rank):
    settings = {"model__device": device, "model__precision": "auto", "model__lora_rank": lora_rank}
    recipe = tiny.write_recipe(tmp_path, tiny_model(), rollout__group_size=8, train__lr=5e-3, **settings)
    run(recipe, tmp_path / "run", "algorithm.kl_coef=0.01", "train.steps=6")
    run(recipe, tmp_path / "run", "algorithm.kl_coef=0.01", "train.steps=15", resume=True)
    rows = log(tmp_path / "run")[1:]
    assert rows[-1]["reward"] > rows[0]["reward"] + 0.1
    assert max(row["mismatch"] for row in rows) < 0.05
