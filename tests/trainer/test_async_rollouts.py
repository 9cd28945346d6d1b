"""These tests cover asynchronous rollouts, and samplers that hold their own copy of the weights."""

import json
import threading

import pytest
import tiny
from safetensors.torch import load_file
from torch.testing import assert_close

import whyrl
from whyrl.recipe.load import load_recipe
from whyrl.runs.folder import read_lines
from whyrl.trainer import launch, loop


def logged(run, key):
    return [row[key] for row in read_lines(run / "metrics.jsonl")[1:]]


def weights(run):
    return load_file(run / "model/model.safetensors")


@pytest.mark.parametrize(
    ("bound", "expected"),
    [(1, [0, 1, 1, 1, 1, 1, 1, 0, 1]), (2, [0, 1, 1, 1, 1, 1, 1, 0, 1]), (3, [0, 1, 2, 2, 3, 2, 3, 0, 1])],
)
def test_staleness_is_bounded_and_no_prompt_is_lost_or_repeated(tmp_path, tiny_model, bound, expected):
    recipe = tiny.write_recipe(
        tmp_path, tiny_model(), sampler__max_staleness=bound, train__steps=9, train__checkpoint_every=7
    )
    whyrl.train(recipe, tmp_path / "run")
    assert logged(tmp_path / "run", "staleness") == expected
    rollouts = [read_lines(path) for path in sorted((tmp_path / "run/rollouts").iterdir())]
    assert [row["group"] for rows in rollouts for row in rows[::4]] == list(range(36))
    assert [step - rows[0]["segments"][0]["version"] for step, rows in enumerate(rollouts)] == expected
    # The recorded version is correct: only fresh weights agree with the trainer, and stale ones are corrected.
    assert [mismatch > 1e-4 for mismatch in logged(tmp_path / "run", "mismatch")] == [
        staleness > 0 for staleness in expected
    ]
    assert [abs(ratio - 1) > 1e-3 for ratio in logged(tmp_path / "run", "correction/raw_max")] == [
        staleness > 0 for staleness in expected
    ]


def test_the_next_rollout_is_sampled_during_the_update(tmp_path, tiny_model, monkeypatch):
    """Each side waits at a barrier for the other, so the run ends only if sampling and the update overlap."""
    barrier, update = threading.Barrier(2), loop.train_step

    def wait_in_update(learner, episodes, recipe, step):
        if step < 3:
            barrier.wait(60)
        return update(learner, episodes, recipe, step)

    def wait_in_sampler(trainer):
        sample = trainer.rollouts.sampler.sample

        def waiting_sample(*request):
            if threading.current_thread() is not threading.main_thread():
                barrier.wait(60)
            return sample(*request)

        trainer.rollouts.sampler.sample = waiting_sample

    monkeypatch.setattr(loop, "train_step", wait_in_update)
    recipe = load_recipe(tiny.write_recipe(tmp_path, tiny_model(), sampler__max_staleness=1))
    assert launch.train(recipe, tmp_path / "run", quiet=True, fault=wait_in_sampler).step == 3 and not barrier.broken


@pytest.mark.parametrize("lora_rank", [0, 2])
def test_sampling_from_a_copy_of_the_weights_gives_the_same_trained_model(tmp_path, tiny_model, lora_rank):
    recipe = tiny.write_recipe(tmp_path, tiny_model(), model__lora_rank=lora_rank, train__lr=1e-2)
    whyrl.train(recipe, tmp_path / "own")
    whyrl.train(recipe, tmp_path / "copy", overrides=["sampler.device=cpu"])
    assert_close(weights(tmp_path / "copy"), weights(tmp_path / "own"), atol=0, rtol=0)


def test_a_background_crash_is_raised_and_the_run_resumes_exactly(tmp_path, tiny_model):
    changes = {"sampler__max_staleness": 3, "train__steps": 8, "train__checkpoint_every": 4, "algorithm__name": "dapo"}
    recipe = load_recipe(tiny.write_recipe(tmp_path, tiny_model(), **changes))

    def crash_sampler(trainer):
        sample, save = trainer.rollouts.sampler.sample, trainer.checkpoints.save

        def failing(*request):
            if trainer.state.step >= 4 and threading.current_thread() is not threading.main_thread():
                raise ConnectionError("the sampler is gone")
            return sample(*request)

        trainer.rollouts.sampler.sample = failing
        # As after kill -9, only the scheduled checkpoint is left.
        trainer.checkpoints.save = lambda recipe, state: state.step == 4 and save(recipe, state)

    launch.train(recipe, tmp_path / "whole", quiet=True)
    with pytest.raises(ConnectionError):
        launch.train(recipe, tmp_path / "parts", quiet=True, fault=crash_sampler)
    assert "the sampler is gone" in (tmp_path / "parts/crash.txt").read_text()
    launch.train(recipe, tmp_path / "parts", resume=True, quiet=True)
    assert_close(weights(tmp_path / "parts"), weights(tmp_path / "whole"), atol=0, rtol=0)


def test_a_quantised_sampler_is_always_measured_and_is_refused_above_max_kl(tmp_path, tiny_model):
    recipe = tiny.write_recipe(tmp_path, tiny_model("qwen3_moe"), sampler__quantization="int4")
    with pytest.raises(whyrl.InputError, match="too far from the trainer"):
        whyrl.train(recipe, tmp_path / "run", overrides=["sampler.max_kl=0.001"])
    measured = json.loads((tmp_path / "run/sampler.json").read_text())
    assert measured["kl"]["mean"] > 0.001 and measured["router_flips"] > 0 and not (tmp_path / "run/crash.txt").exists()

    whyrl.train(recipe, tmp_path / "run", overrides=["sampler.max_kl=10"], resume=True)
    whyrl.train(recipe, tmp_path / "plain", overrides=["sampler.quantization=none", "train.steps=1"])
    assert min(logged(tmp_path / "run", "mismatch")) > 0.01  # It is quantised again after every sync.
    before = [read_lines(tmp_path / name / "evals/before/heldout.jsonl") for name in ("run", "plain")]
    assert before[0] == before[1]
