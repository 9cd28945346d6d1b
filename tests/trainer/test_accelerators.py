"""These tests compare the trainer on CUDA and MPS with the CPU. They are skipped where there is no such device."""

import json

import pytest
import tiny
from devices import CUDA, MPS
from learner_trials import edge_case_rollout, perturb_policy, train
from runs_on_disk import log, run
from transformers import AutoModelForCausalLM
from typer.testing import CliRunner

from whyrl.cli import app
from whyrl.trainer.inference.local import LocalSampler
from whyrl.trainer.inference.sampler import Request
from whyrl.trainer.learner.batch import Batch
from whyrl.trainer.models.truncation import Truncation
from whyrl.trainer.rollout.episode import Segment

pytestmark = pytest.mark.parametrize("device", [CUDA, MPS])
ARCHITECTURES = list(tiny.ARCHITECTURES | tiny.MIXTURES)
STOPS = frozenset({tiny.END, tiny.EOS})
PROMPTS = [[0, 5, 6, 7, 8, 9, 10, 11, 12], [0, 5, tiny.EOS, 20], [0]]
REQUESTS = [Request(prompt, 10 * group + member) for group, prompt in enumerate(PROMPTS) for member in range(5)]


def sampled_episodes(learner, requests):
    completions = LocalSampler(learner.policy, STOPS).sample(requests, 14, 0.7)
    episodes = [tiny.episode([], [], number // 5, number % 2) for number in range(len(requests))]
    for episode, request, completion in zip(episodes, requests, completions, strict=True):
        episode.segments = [Segment.from_completion(request.prompt, completion, 0)]
    return episodes


@pytest.mark.parametrize("architecture", ARCHITECTURES)
def test_the_gradient_and_the_fast_paths_are_those_of_the_cpu(tiny_model, device, architecture):
    found = []
    for where in ("cpu", device):
        terms = {"algorithm__kl_coef": 0.5, "algorithm__entropy_coef": 0.1, "train__micro_batch_tokens": 40}
        learner, recipe = tiny.learner_for(tiny_model(architecture), model__device=where, **terms)
        learner.set_reference()
        perturb_policy(learner)
        (step,), _ = train(learner, recipe, edge_case_rollout())
        found.append((step.gradient.cpu(), learner.policy.notes))
    (expected, expected_notes), (gradient, notes) = found
    assert notes == expected_notes
    assert (gradient - expected).norm() < 1e-3 * expected.norm()


@pytest.mark.parametrize("architecture", ARCHITECTURES)
def test_sampled_logprobs_are_those_of_transformers_on_the_cpu(tiny_model, device, architecture):
    plain = AutoModelForCausalLM.from_pretrained(tiny_model(architecture), attn_implementation="eager").eval()
    learner, _ = tiny.learner_for(tiny_model(architecture), model__device=device)
    for (segment,) in (episode.segments for episode in sampled_episodes(learner, REQUESTS)):
        assert segment.logprobs == pytest.approx(tiny.plain_logprobs(plain, segment, 0.7)[0].tolist(), abs=2e-3)


@pytest.mark.parametrize("architecture", ARCHITECTURES)
def test_in_bf16_the_sampler_agrees_with_the_trainer_and_the_gradient_is_finite(tiny_model, device, architecture):
    settings = {"model__device": device, "model__precision": "bf16", "rollout__temperature": 0.7}
    learner, recipe = tiny.learner_for(tiny_model(architecture), **settings)
    _, metrics = train(learner, recipe, sampled_episodes(learner, REQUESTS))
    assert metrics["mismatch"] < 0.05 and 0 < metrics["grad_norm"] < 1e3


def test_top_p_keeps_the_same_tokens_in_the_sampler_and_the_trainer(tiny_model, device):
    learner, _ = tiny.learner_for(tiny_model(), model__device=device)
    requests = [Request(each.prompt, each.seed, truncation=Truncation(0.7, 20)) for each in REQUESTS]
    gap = Batch.of(sampled_episodes(learner, requests), 0.7, 64).sampler_gap(learner.policy)
    assert gap.metrics()["mismatch"] < 1e-4


@pytest.mark.parametrize("lora_rank", [0, 4])
def test_a_run_learns_and_resumes(tiny_model, tmp_path, device, lora_rank):
    settings = {"model__device": device, "model__precision": "auto", "model__lora_rank": lora_rank}
    recipe = tiny.write_recipe(tmp_path, tiny_model(), rollout__group_size=8, train__lr=5e-3, **settings)
    run(recipe, tmp_path / "run", "algorithm.kl_coef=0.01", "train.steps=6")
    run(recipe, tmp_path / "run", "algorithm.kl_coef=0.01", "train.steps=15", resume=True)
    rows = log(tmp_path / "run")[1:]
    assert rows[-1]["reward"] > rows[0]["reward"] + 0.1
    assert max(row["mismatch"] for row in rows) < 0.05


def test_the_commands_that_load_a_model_work(tiny_model, tmp_path, monkeypatch, device):
    def whyrl(*arguments):
        result = CliRunner().invoke(app, [*map(str, arguments), "--json"], catch_exceptions=False)
        assert result.exit_code in (0, 1), result.output
        return json.loads(result.stdout)

    monkeypatch.chdir(tmp_path)
    settings = {"model__device": device, "model__precision": "auto", "train__steps": 4, "drift__every": 2}
    recipe = tiny.write_recipe(tmp_path, tiny_model(), drift__tokens=16, **settings)
    checked = whyrl("check", recipe)
    assert len(checked["seams"]) >= 5 and all(checked["seams"].values())
    assert device != "cuda" or checked["memory"]["verdict"] == "fits"
    whyrl("train", recipe, "--out", "run")
    assert log(tmp_path / "run")[-1]["drift/kl"] > 0
    assert whyrl("eval", "run", "--out", "scores.jsonl")["items"] == 6
    probed = whyrl("probe", "run", "--limit", 2)
    assert all(probed[part] for part in ("forks", "weights", "drift"))
    vetted = whyrl("vet", recipe, "--out", "vet", "--steps", 4, "--try", "sampler.quantization=int8")
    assert vetted["gates"]["fidelity"]["status"] == "passed"
    assert len(whyrl("ablate", recipe, "--out", "sweep", "--try", "train.lr=1e-4")["arms"]) == 2
