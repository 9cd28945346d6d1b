"""Under default settings, a run's good weights survive whatever happens later."""

import json
import shutil
from functools import partial
from types import SimpleNamespace

import collapse
import numpy as np
import pytest
import tiny
from runs_on_disk import assert_same_run, lines, log, run
from safetensors.torch import load_file
from typer.testing import CliRunner

import whyrl
from whyrl.cli import app
from whyrl.doctor.diagnose import diagnose_run
from whyrl.recipe.load import build_recipe
from whyrl.runs import Run
from whyrl.runs.folder import RunFolder
from whyrl.runs.records import read_result
from whyrl.trainer.checkpoint import is_guard_checkpoint
from whyrl.trainer.guard import retention


def same_weights(folder, other):
    weights, expected = (load_file(each / "model.safetensors") for each in (folder, other))
    return all(weights[name].equal(expected[name]) for name in expected)


def mean_score(folder, stage):
    return np.mean([row["score"] for row in lines(folder / "evals" / stage / "heldout.jsonl")])


@pytest.fixture(scope="module")
def finished(tiny_model, tmp_path_factory):
    """Return the recipe and folder of a run that has learned for 18 steps. Tests extend copies of it."""
    folder = tmp_path_factory.mktemp("finished")
    recipe = collapse.write_recipe(folder, tiny_model(), train__steps=18)
    assert run(recipe, folder / "run").evals["heldout"].verdict == "better"
    return recipe, folder / "run"


@pytest.mark.parametrize(("wrecked_at", "good"), [(17, 15), (20, 15)], ids=["between checkpoints", "at a checkpoint"])
def test_a_collapsed_run_exports_and_evaluates_its_last_good_weights(tiny_model, tmp_path, wrecked_at, good):
    recipe, folder = collapse.write_recipe(tmp_path, tiny_model(), train__steps=40), RunFolder(tmp_path / "run")
    result = run(recipe, folder.path, fault=partial(collapse.wreck, at=wrecked_at))
    assert (result.verdict, result.step, read_result(folder).model_step) == ("broken", 40, good)
    assert same_weights(folder.model, folder.checkpoint(good))
    assert result.evals["heldout"].after == pytest.approx(mean_score(folder.path, f"step-{good:06}"))
    assert result.evals["heldout"].after > log(folder.path)[-1]["eval/heldout"] + 0.3
    assert len(folder.steps("checkpoints")) <= 4

    again = CliRunner().invoke(app, ["train", str(recipe), "--out", str(folder.path), "--resume", "--json"])
    assert (again.exit_code, json.loads(again.stdout)["step"]) == (1, 40)
    assert not folder.previous_models.exists()


def test_a_run_without_an_eval_set_picks_its_export_by_training_reward(tiny_model, tmp_path):
    recipe, folder = collapse.write_recipe(tmp_path, tiny_model()), RunFolder(tmp_path / "run")
    recipe.write_text(recipe.read_text().replace('eval = "heldout.jsonl"', ""))
    run(recipe, folder.path, fault=partial(collapse.wreck, at=20))
    assert same_weights(folder.model, folder.checkpoint(15))


def test_a_run_that_was_never_good_exports_the_model_that_it_started_from(finished, tmp_path):
    recipe, start = finished[0], finished[1] / "model"
    run(recipe, tmp_path / "run", f"model.name={start}", fault=partial(collapse.wreck, at=2))
    assert read_result(RunFolder(tmp_path / "run")).model_step == 0
    assert same_weights(tmp_path / "run/model", start)
    assert mean_score(tmp_path / "run", "after") == mean_score(tmp_path / "run", "before")


def test_a_collapse_in_the_last_update_is_not_exported(tiny_model, tmp_path):
    recipe, folder = collapse.write_recipe(tmp_path, tiny_model(), train__steps=18), RunFolder(tmp_path / "run")
    run(recipe, folder.path, fault=partial(collapse.wreck, at=18))
    assert same_weights(folder.model, folder.checkpoint(15))


@pytest.mark.parametrize("mode", ["warn", "off"])
def test_a_finished_model_survives_a_later_collapse(finished, tmp_path, mode):
    folder = RunFolder(shutil.copytree(finished[1], tmp_path / "run"))
    changes = "train.steps=30", f"guard.mode={mode}", "train.checkpoint_every=4", "train.keep_checkpoints=1"
    run(finished[0], folder.path, *changes, resume=True, fault=partial(collapse.wreck, at=20))
    assert same_weights(folder.checkpoint(18), finished[1] / "model")
    if read_result(folder).model_step == 18:
        assert same_weights(folder.model, finished[1] / "model")
        assert mean_score(folder.path, "after") == mean_score(finished[1], "after")
    else:  # Only a better checkpoint may replace it.
        assert same_weights(folder.previous_models / "step-000018", finished[1] / "model")
        assert mean_score(folder.path, "after") > mean_score(finished[1], "after")


def test_extending_a_run_keeps_its_earlier_export_during_and_after_training(finished, tmp_path):
    folder = RunFolder(shutil.copytree(finished[1], tmp_path / "run"))
    folder.result.unlink()  # Runs from older versions have no such file.

    def crash(trainer):
        trainer.rollouts.sampler.sample = lambda *_: 1 / 0

    with pytest.raises(ZeroDivisionError):
        run(finished[0], folder.path, "train.steps=19", resume=True, fault=crash)
    assert same_weights(folder.model, finished[1] / "model")
    run(finished[0], folder.path, "train.steps=19", resume=True)
    assert same_weights(folder.model, folder.checkpoint(19))
    assert same_weights(folder.previous_models / "step-000018", finished[1] / "model")


def zero_some_bytes(file):
    content = file.read_bytes()
    file.write_bytes(content[:-2000] + bytes(1000) + content[-1000:])


DAMAGE = {
    "model.safetensors": zero_some_bytes,
    "training.state": lambda file: file.write_bytes(file.read_bytes()[:-10]),
    "progress.json": lambda file: file.write_bytes(bytes(100)),
    "config.json": lambda file: file.unlink(),
}


@pytest.mark.parametrize("name", DAMAGE)
def test_a_damaged_checkpoint_is_set_aside_and_the_previous_one_is_resumed(finished, tmp_path, name):
    folder = RunFolder(shutil.copytree(finished[1], tmp_path / "run"))
    DAMAGE[name](folder.checkpoint(18) / name)
    run(finished[0], folder.path, resume=True)
    assert_same_run(folder.path, finished[1])
    assert (folder.path / "checkpoints/damaged-step-000018").is_dir()


def test_a_run_with_no_intact_checkpoint_is_left_as_it_is(finished, tmp_path):
    folder = RunFolder(shutil.copytree(finished[1], tmp_path / "run"))
    for step in (saved := folder.steps("checkpoints")):
        zero_some_bytes(folder.checkpoint(step) / "model.safetensors")
    with pytest.raises(whyrl.InputError, match=r"step-000018 is damaged: model.safetensors does not match"):
        run(finished[0], folder.path, "train.steps=20", resume=True)
    assert (folder.steps("checkpoints"), log(folder.path)) == (saved, log(finished[1]))
    assert same_weights(folder.model, finished[1] / "model")


def test_the_guard_skips_its_checkpoints_when_disk_space_is_low(finished, tmp_path, monkeypatch):
    monkeypatch.setattr(shutil, "disk_usage", lambda _: SimpleNamespace(free=400_000))
    run(finished[0], tmp_path / "run", "train.steps=6")
    assert RunFolder(tmp_path / "run").steps("checkpoints") == [6]


def test_the_guard_saves_less_often_as_the_run_grows():
    recipe = build_recipe(tiny.tables("model"), "test")
    saved = [step for step in range(1000) if is_guard_checkpoint(recipe, step)]
    assert saved == [*range(5, 51, 5), *range(60, 101, 10), *range(120, 201, 20)]


@pytest.mark.parametrize(("onset", "length"), [(34, 1), (35, 1), (48, 30), (90, 1), (130, 60)])
def test_a_checkpoint_near_the_peak_survives_a_sudden_or_a_slow_decline(onset, length):
    recipe, steps = build_recipe(tiny.tables("model"), "test"), np.arange(1, 2 * onset + length)
    true_reward = (0.2 + 0.5 * (1 - np.exp(-steps / 15))) * np.clip(1 - (steps - onset) / length, 0, 1)
    rewards = np.random.default_rng(onset).binomial(64, true_reward) / 64
    rows, kept = [{"step": int(step), "reward": reward} for step, reward in zip(steps, rewards, strict=True)], []
    for step in steps:
        if step % 50 == 0 or is_guard_checkpoint(recipe, step):
            so_far = Run.of_rows("run", "whyrl", rows[:step])
            kept.append(step)
            protected = retention.checkpoints_to_keep(so_far, diagnose_run(so_far), kept)
            kept = [each for each in kept if each in protected or each in kept[-2:]]
    assert max(true_reward[step] for step in kept if step < len(true_reward)) >= 0.9 * true_reward.max()
    assert len(kept) <= 5


@pytest.mark.parametrize(("lengths", "good"), [((19, 34), 15), ((16, 19, 34), 16)])
def test_stopping_and_resuming_in_a_collapse_keeps_the_good_weights(tiny_model, tmp_path, lengths, good):
    recipe = collapse.write_recipe(tmp_path, tiny_model())
    for steps in lengths:
        result = run(recipe, tmp_path / "run", f"train.steps={steps}", resume=True, fault=collapse.wreck)
    assert RunFolder(result.folder).checkpoint(good).exists()
    assert 15 <= result.model_step <= good


def test_the_checkpoint_before_a_drop_is_kept_although_the_reward_recovers():
    rewards = np.r_[np.linspace(0.4, 0.8, 22), np.linspace(0.25, 0.8, 14)] + np.random.default_rng(0).normal(
        0, 0.04, 36
    )
    logged = Run.of_rows("run", "whyrl", [{"step": n, "reward": value} for n, value in enumerate(rewards, 1)])
    assert 20 in retention.checkpoints_to_keep(logged, diagnose_run(logged), range(5, 36, 5))
