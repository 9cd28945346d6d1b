import json

import pytest
import tiny
import torch
from typer.testing import CliRunner

from whyrl import InputError
from whyrl.cli import app
from whyrl.evaluation import vet
from whyrl.recipe.load import load_recipe
from whyrl.runs.measurement import Measurement, ScoredSample
from whyrl.trainer.learner.learner import Learner
from whyrl.trainer.learner.replica import Replica
from whyrl.trainer.preflight import logprob_parity
from whyrl.trainer.result import compute_gain
from whyrl.trainer.setup import build_setup


def run_vet(recipe, *arguments):
    command = ["vet", str(recipe), "--out", str(recipe.parent / "out"), "--steps", "4", *arguments]
    return CliRunner().invoke(app, command, catch_exceptions=False)


def test_the_first_gate_estimates_the_exact_kl_in_both_directions(tmp_path, tiny_model, monkeypatch):
    monkeypatch.setattr(logprob_parity, "PROMPTS", 3000)
    changes = {"sampler__quantization": "int4", "rollout__max_tokens": 1, "rollout__concurrency": 3000}
    setup = build_setup(load_recipe(tiny.write_recipe(tmp_path, tiny_model(), **changes)))
    learner = Learner(setup.source, setup.recipe)
    sampler = Replica.of(learner, setup.recipe, setup.chat.stop_ids)
    measured = logprob_parity.measure_fidelity(setup, learner.policy, sampler)

    prompts = [setup.chat.prompt_ids(problem.prompt) for problem in setup.problems]
    with torch.no_grad():
        p, q = (
            torch.stack([each.policy.logits([ids])[-1] for ids in prompts]).log_softmax(-1)
            for each in (learner, sampler)
        )
    assert measured.kl.mean == pytest.approx((p.exp() * (p - q)).sum(-1).mean().item(), rel=0.1)
    assert measured.reverse_kl.mean == pytest.approx((q.exp() * (q - p)).sum(-1).mean().item(), rel=0.1)
    assert measured.outside_clip == pytest.approx(
        (q.exp() * ((p - q).exp().sub(1).abs() > 0.2)).sum(-1).mean().item(), abs=0.03
    )


def test_a_failed_first_gate_skips_the_training_runs(tmp_path, tiny_model):
    result = run_vet(
        tiny.write_recipe(tmp_path, tiny_model()), "--try", "sampler.quantization=int4", "--try", "sampler.max_kl=0.001"
    )
    assert result.exit_code == 1 and result.stdout.startswith("REJECT") and result.stdout.count("skipped") == 2
    assert not list((tmp_path / "out").iterdir())


def test_fp8_passes_the_first_gate(tmp_path, tiny_model):
    recipe = load_recipe(tiny.write_recipe(tmp_path, tiny_model(), sampler__quantization="fp8"))
    assert 0 < vet.measure_sampler_fidelity(recipe, tmp_path / "out").kl.mean < 0.05


def test_a_faithful_change_goes_through_all_three_gates(tmp_path, tiny_model):
    recipe = tiny.write_recipe(tmp_path, tiny_model())
    result = json.loads(run_vet(recipe, "--try", "sampler.quantization=int8", "--json").stdout)
    assert result["gates"]["fidelity"]["status"] == "passed" and 0 < result["fidelity"]["kl"]["mean"] < 0.05
    assert result["heldout"]["n"] == 6 and result["speed"]["ci"][0] < result["speed"]["ci"][1]
    assert (tmp_path / "out/plain/model").is_dir() and (tmp_path / "out/fast/sampler.json").is_file()


@pytest.mark.parametrize(
    ("fast", "expected"), [([5, 6, 5, 6], "passed"), ([12, 13, 12, 14], "failed"), ([7, 13, 8, 11], "unresolved")]
)
def test_speed_must_be_gained_beyond_the_steps_noise(fast, expected):
    assert vet.judge_speed(vet.compare_step_times([10, 11, 10, 10], fast)).status == expected


@pytest.mark.parametrize(
    ("items", "lost", "expected"), [(500, 0, "passed"), (20, 0, "unresolved"), (500, 60, "failed")]
)
def test_no_difference_on_a_small_set_does_not_pass(items, lost, expected):
    plain, fast = (
        Measurement("", {str(i): [ScoredSample(float(i >= gone))] for i in range(items)}) for gone in (0, lost)
    )
    assert vet.judge_heldout(compute_gain(plain, fast), 0.05).status == expected


@pytest.mark.parametrize(
    ("change", "message"), [("train.lr=0.5", "not a sampler setting"), ("seed=0", "changes nothing")]
)
def test_only_a_change_to_the_sampler_is_vetted(tmp_path, tiny_model, change, message):
    with pytest.raises(InputError, match=message):
        run_vet(tiny.write_recipe(tmp_path, tiny_model()), "--try", change)
