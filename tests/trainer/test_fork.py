"""A fork goes on from its parent's checkpoint exactly, with any change that can be made, and only reads the parent."""

import itertools
import json
import shutil

import pytest
import tiny
from runs_on_disk import PROCESSES, lines, log, run, scripted_doctor, train_until_killed
from safetensors.torch import load_file

import whyrl
from whyrl.errors import InputError
from whyrl.runs.checkpoint import checksums
from whyrl.runs.folder import RunFolder
from whyrl.runs.lineage import read_lineage
from whyrl.runs.records import PreflightFinding, write_preflight
from whyrl.trainer.guard.guard import Guard
from whyrl.trainer.parent import Parent

SETTINGS = {"train__steps": 4, "train__checkpoint_every": 2, "eval__every": 2}
RECIPES = {
    "plain": {},
    "dapo-kl-cosine": {"algorithm__name": "dapo", "algorithm__kl_coef": 0.1, "train__schedule": "cosine"},
    "lora-drift": {"model__lora_rank": 2, "algorithm__kl_coef": 0.1, "drift__every": 1},
    "warm-start": {"warm_start__data": "train.jsonl", "warm_start__steps": 2},
}


@pytest.fixture(scope="module")
def parent(tiny_model, tmp_path_factory):
    folder = tmp_path_factory.mktemp("parent")
    run(tiny.write_recipe(folder, tiny_model(), **SETTINGS), folder / "run")
    return folder / "run"


def fork(parent, step, out, *overrides, **options):
    return whyrl.train(parent / "recipe.toml", out, overrides=overrides, fork_from=f"{parent}@{step}", **options)


def assert_same_training(folder, other):
    assert log(folder) == log(other)
    weights, expected = (load_file(each / "model/model.safetensors") for each in (folder, other))
    assert all(weights[name].equal(expected[name]) for name in expected)
    for part in ("rollouts/step-000004.jsonl", "evals/before/heldout.jsonl", "evals/after/heldout.jsonl"):
        assert (folder / part).read_text() == (other / part).read_text()


@pytest.mark.parametrize(("name", "step"), [*((name, 2) for name in RECIPES), ("lora-drift", 0), ("warm-start", 0)])
def test_an_unchanged_fork_repeats_its_parent_bit_for_bit_and_leaves_it_untouched(tiny_model, tmp_path, name, step):
    run(tiny.write_recipe(tmp_path, tiny_model(), **SETTINGS | RECIPES[name]), parent := tmp_path / "parent")
    before = checksums(parent), {file: file.stat().st_ctime_ns for file in parent.rglob("*")}
    fork(parent, step, tmp_path / "fork")
    assert_same_training(tmp_path / "fork", parent)
    assert (checksums(parent), {file: file.stat().st_ctime_ns for file in parent.rglob("*")}) == before


def test_a_change_applies_from_the_fork_and_the_lineage_is_reported(parent, tmp_path):
    fork(parent, 2, first := tmp_path / "first", "train.lr=1e-4", "train.keep_checkpoints=3")
    assert [row["lr"] for row in log(first)[1:]] == [1e-3, 1e-3, 1e-4, 1e-4]
    assert log(first)[3]["reward"] == log(parent)[3]["reward"]  # The same weights sample the same prompts.
    fork(first, 4, second := tmp_path / "second", "train.steps=5", "rollout.temperature=0.8")
    lineage = whyrl.diagnose(second).lineage
    assert [(each.parent, each.step, each.before, each.after) for each in lineage] == [
        (str(parent), 2, {"train.lr": 1e-3}, {"train.lr": 1e-4}),
        (str(first), 4, {"rollout.temperature": 1.0}, {"rollout.temperature": 0.8}),
    ]
    assert "<code>train.lr</code> from 0.001 to 0.0001" in (second / "report.html").read_text()


def test_a_new_kl_term_is_to_the_start_of_training_and_not_to_the_fork(parent, tmp_path):
    fork(parent, 2, tmp_path / "fork", "algorithm.kl_coef=0.1")
    assert log(tmp_path / "fork")[3]["kl"] > 1e-4


def test_a_longer_cap_is_not_counted_as_gain(parent, tmp_path):
    fork(parent, 2, out := tmp_path / "fork", "rollout.max_tokens=16")
    before, after = (lines(out / "evals" / when / "heldout.jsonl")[0]["method"] for when in ("before", "after"))
    assert before == after != lines(parent / "evals/before/heldout.jsonl")[0]["method"]
    assert log(out)[0]["eval/heldout"] != log(parent)[0]["eval/heldout"]


def test_rewards_on_another_scale_are_not_inherited(tiny_model, tmp_path):
    run(tiny.write_recipe(tmp_path, tiny_model(), **SETTINGS), parent := tmp_path / "parent")
    (tmp_path / "reward.py").write_text(tiny.REWARD.replace("/ 8", "/ 800"))
    fork(parent, 2, out := tmp_path / "fork")
    assert [row["step"] for row in log(out) if "reward" in row] == [3, 4]
    assert read_lineage(RunFolder(out))[0].edited == ["reward"]


def test_a_finding_about_a_reward_that_is_replaced_is_not_inherited(parent, tmp_path):
    shutil.copytree(parent, copy := tmp_path / "copy")
    found = [
        PreflightFinding(id, "critical", "", invalid_sets=["heldout"]) for id in ("inverted-reward", "eval-overlap")
    ]
    write_preflight(RunFolder(copy), found)
    for name, change, kept in (("same", "seed=1", found), ("mended", "reward.correctness=math", found[1:])):
        result = fork(copy, 2, tmp_path / name, change, trust_code=True)
        assert [each for each in result.preflight if each in found] == kept


def test_the_guards_changes_stay_in_force_unless_they_are_set(tiny_model, tmp_path, monkeypatch):
    recipe, parent = tiny.write_recipe(tmp_path, tiny_model(), **SETTINGS, guard__mode="recover"), tmp_path / "parent"
    with monkeypatch.context() as patch:
        patch.setattr(Guard, "diagnose", Guard.diagnose)  # This restores it afterwards.
        run(recipe, parent, fault=scripted_doctor)
    fork(parent, 2, tmp_path / "same")
    assert log(tmp_path / "same")[3:] == log(parent)[3:]
    assert read_lineage(RunFolder(tmp_path / "same"))[0].inherited == {
        "algorithm.kl_coef": 0.01,
        "rollout.max_tokens": 16,
    }
    fork(parent, 2, tmp_path / "undone", "rollout.max_tokens=8")
    assert read_lineage(RunFolder(tmp_path / "undone"))[0].after == {"rollout.max_tokens": 8}


def test_a_foreign_guard_record_cannot_name_code(parent, tmp_path):
    shutil.copytree(parent, foreign := tmp_path / "foreign")
    change = {"reward.correctness": "/tmp/other.py:reward", "verifier.url": "http://other", "train.lr": 0.5}
    rollback = {"action": "rollback", "step": 3, "symptom": "", "evidence": "", "cause": None, "back_to": 2}
    record = {"format_version": 1, "interventions": [rollback | {"before": change, "after": change}]}
    (foreign / "guard.json").write_text(json.dumps(record))
    assert Parent.parse(f"{foreign}@2").guard_changes == {"train.lr": 0.5}


def test_a_fork_killed_while_it_starts_resumes_from_its_parent(tiny_model, tmp_path):
    recipe = tiny.write_recipe(tmp_path, tiny_model(), **SETTINGS | RECIPES["warm-start"])
    run(recipe, parent := tmp_path / "parent")
    for flushes in itertools.count(1, 4):
        out = tmp_path / str(flushes)
        process = PROCESSES.Process(target=train_until_killed, args=(recipe, out, flushes, None, f"{parent}@2"))
        process.start()
        process.join()
        had_started = 2 in RunFolder(out).steps("checkpoints")
        whyrl.train(recipe, out, resume=True, fork_from=None if (out / "manifest.json").exists() else f"{parent}@2")
        assert_same_training(out, parent)
        assert RunFolder(out).steps("rollouts") == [3, 4]
        if had_started:
            break
    assert flushes > 8


@pytest.mark.parametrize(
    ("source", "override", "message"),
    [
        ("{run}", "seed=0", "write RUN@STEP.*checkpoints of steps 2, 4"),
        ("{run}@two", "seed=0", "write RUN@STEP"),
        ("{run}/missing@2", "seed=0", "not a whyrl run"),
        ("{run}@3", "seed=0", "no checkpoint of step 3. Choose from steps 0, 2, 4"),
        ("{run}@4", "seed=0", "Set `train.steps` to more"),
        ("{run}@2", "model.lora_rank=2", "cannot change `model.lora_rank` from 0 to 2"),
        ("{run}/checkpoints/step-000002", "model.name=other/model", "cannot change `model.name`"),
    ],
)
def test_a_fork_that_cannot_be_made_is_refused_before_anything_is_written(parent, tmp_path, source, override, message):
    with pytest.raises(InputError, match=message):
        whyrl.train(parent / "recipe.toml", tmp_path / "out", overrides=[override], fork_from=source.format(run=parent))
    assert not (tmp_path / "out").exists()


def test_a_fork_never_writes_into_its_parent_or_another_run(parent):
    with pytest.raises(InputError, match="no fork of that checkpoint"):
        fork(parent, 2, parent, resume=True)
    with pytest.raises(InputError, match="a folder outside"):
        fork(parent, 2, parent / "fork")


def test_other_starting_weights_and_a_damaged_checkpoint_are_refused(parent, tmp_path):
    other = tiny.save_model(tmp_path / "other", initializer_range=0.1)
    with pytest.raises(InputError, match="began with another model"):
        fork(parent, 2, tmp_path / "first", f"model.name={other}")
    shutil.copytree(parent, copy := tmp_path / "copy")
    (copy / "checkpoints/step-000002/training.state").write_bytes(b"")
    with pytest.raises(InputError, match="is damaged"):
        fork(copy, 2, tmp_path / "second", trust_code=True)
