"""However a run ends, resuming it gives the uninterrupted run, bit for bit."""

import errno
import itertools
import os
import resource
import shutil
import signal

import pytest
import tiny
from runs_on_disk import PROCESSES, assert_same_run, fork_worker_and_die, killed_at, lines, log, run

import whyrl
from whyrl.errors import InputError
from whyrl.recipe.schema import DEFAULTS
from whyrl.runs.folder import RunFolder, write_document
from whyrl.trainer.learner.learner import Learner
from whyrl.trainer.models.loading import find_model
from whyrl.trainer.output_dir import MAY_CHANGE

FOUR_STEPS = {"train__steps": 4, "train__checkpoint_every": 2}
RECIPES = {
    "dapo-kl-bf16": {"algorithm__name": "dapo", "algorithm__kl_coef": 0.1, "model__precision": "bf16"},
    "lora-clip-cov": {"algorithm__name": "clip-cov", "algorithm__cov_low": 0.1, "model__lora_rank": 2},
    "warm-start": {"warm_start__data": "train.jsonl", "warm_start__steps": 2, "algorithm__kl_coef": 0.1},
    "sft": {"algorithm__name": "sft", "train__schedule": "cosine"},
}


@pytest.fixture
def recipe(tiny_model, tmp_path):
    return tiny.write_recipe(tmp_path, tiny_model(), **FOUR_STEPS)


@pytest.fixture(scope="module")
def uninterrupted(tiny_model, tmp_path_factory):
    """Return the folder of an uninterrupted run of `recipe`. Tests must not change it."""
    folder = tmp_path_factory.mktemp("whole")
    run(tiny.write_recipe(folder, tiny_model(), **FOUR_STEPS), folder / "run")
    return folder / "run"


def at_step(step, action):
    """Return a fault that calls `action` after the update of `step` and before that step is logged."""

    def fault(trainer):
        sync = trainer.rollouts.sampler.sync
        trainer.rollouts.sampler.sync = lambda version: (sync(version), version == step and action())

    return fault


@pytest.mark.parametrize("first", [1, *(pytest.param(first, marks=pytest.mark.thorough) for first in (2, 3))])
def test_a_run_killed_between_any_two_writes_resumes_exactly(recipe, tmp_path, first):
    recipe.write_text(recipe.read_text().replace("steps = 4", "steps = 3\nkeep_checkpoints = 1"))
    run(recipe, tmp_path / "whole")
    for flushes in itertools.count(first, 3):
        if not killed_at(recipe, tmp_path / str(flushes), flushes):
            break
        run(recipe, tmp_path / str(flushes), resume=True)
        assert_same_run(tmp_path / str(flushes), tmp_path / "whole")
        assert RunFolder(tmp_path / str(flushes)).steps("checkpoints") == [3]
    assert flushes > 15


@pytest.mark.parametrize("name", RECIPES)
def test_a_run_killed_repeatedly_resumes_exactly(tiny_model, tmp_path, name):
    settings = {"train__steps": 6, "train__checkpoint_every": 2, "eval__every": 3} | RECIPES[name]
    recipe = tiny.write_recipe(tmp_path, tiny_model(), **settings)
    run(recipe, tmp_path / "whole")
    kills = next(count for count in range(20) if not killed_at(recipe, tmp_path / "killed", 15 + count))
    assert kills >= 2
    assert_same_run(tmp_path / "killed", tmp_path / "whole")


# 5 steps of 4 prompts end exactly with the second epoch.
@pytest.mark.parametrize(("architecture", "first"), [("qwen3", 5), ("qwen3_moe", 2), ("gpt2", 5), ("lfm2", 2)])
def test_an_extended_run_matches_a_run_of_the_full_length(tiny_model, tmp_path, architecture, first):
    recipe = tiny.write_recipe(tmp_path, tiny_model(architecture), train__steps=first + 2)
    run(recipe, tmp_path / "whole")
    run(recipe, tmp_path / "parts", f"train.steps={first}")
    run(recipe, tmp_path / "parts", resume=True)
    assert_same_run(tmp_path / "parts", tmp_path / "whole")
    assert RunFolder(tmp_path / "parts").steps("evals") == [first + 2]


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
def test_a_signal_saves_the_step_and_stops(recipe, uninterrupted, tmp_path, number):
    handler = signal.getsignal(number)
    result = run(recipe, tmp_path / "run", fault=at_step(3, lambda: signal.raise_signal(number)))
    assert (result.step, result.interrupted_by) == (3, number)
    assert RunFolder(tmp_path / "run").steps("checkpoints") == [2, 3]
    assert signal.getsignal(number) is handler
    run(recipe, tmp_path / "run", resume=True)
    assert_same_run(tmp_path / "run", uninterrupted)


def test_a_signal_during_sampling_does_not_wait_for_the_step(recipe, tmp_path):
    def fault(trainer):
        sample = trainer.rollouts.sampler.sample
        trainer.rollouts.sampler.sample = lambda *args: (
            (trainer.state.step == 1 and signal.raise_signal(signal.SIGTERM)) or sample(*args)
        )

    assert run(recipe, tmp_path / "run", fault=fault).step == 1
    assert RunFolder(tmp_path / "run").steps("checkpoints") == [1]


@pytest.mark.parametrize(("signalled_step", "saved"), [(1, []), (2, [0])])
def test_a_signal_stops_a_warm_start_and_keeps_a_finished_one(tiny_model, tmp_path, signalled_step, saved):
    def fault(trainer):
        trainer.console.warm_start = lambda step, *_: step == signalled_step and signal.raise_signal(signal.SIGTERM)

    recipe = tiny.write_recipe(tmp_path, tiny_model(), **FOUR_STEPS, **RECIPES["warm-start"])
    assert run(recipe, tmp_path / "run", fault=fault).interrupted_by == signal.SIGTERM
    assert RunFolder(tmp_path / "run").steps("checkpoints") == saved


@pytest.mark.parametrize("failure", ["in the weights", "in the last file"])
def test_a_full_disk_leaves_the_last_checkpoint_intact(recipe, uninterrupted, tmp_path, monkeypatch, failure):
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)

    def no_space(*_):
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    def fill_disk():
        if failure == "in the weights":
            resource.setrlimit(resource.RLIMIT_FSIZE, (40_000, limits[1]))
        else:
            monkeypatch.setattr(Learner, "save_state", no_space)

    try:
        with pytest.raises(InputError, match="checkpoint of step 2 is intact"):
            run(recipe, tmp_path / "run", "train.keep_checkpoints=1", fault=at_step(4, fill_disk))
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
        monkeypatch.undo()
    assert [entry.name for entry in (tmp_path / "run/checkpoints").iterdir()] == ["step-000002"]
    with (tmp_path / "run/metrics.jsonl").open("a") as file:
        file.write('{"step": 5, "rew')
    run(recipe, tmp_path / "run", resume=True)
    assert_same_run(tmp_path / "run", uninterrupted)


def test_no_prompt_is_lost_or_repeated_within_an_epoch(recipe, uninterrupted, tmp_path):
    shutil.copytree(uninterrupted, tmp_path / "run")
    run(recipe, tmp_path / "run", "train.steps=5", resume=True)
    episodes = [episode for file in sorted((tmp_path / "run/rollouts").iterdir()) for episode in lines(file)]
    prompts = list({episode["group"]: episode["prompt"] for episode in episodes}.values())
    assert len(set(prompts[:10])) == len(set(prompts[10:])) == 10
    assert prompts[:10] != prompts[10:]


def test_another_run_is_never_overwritten(recipe, uninterrupted, tmp_path):
    out = shutil.copytree(uninterrupted, tmp_path / "run")
    before = log(out)
    for folder, overrides, resume, message in [
        (out, [], False, "already holds a run"),
        (tmp_path, [], True, "not a whyrl run"),
        (recipe, [], False, "is a file"),
        (out, ["train.lr=0.5"], True, "cannot change `train.lr` from 0.001 to 0.5"),
        (out, ["reward.correctness=math"], True, "cannot change `reward.correctness`"),
        (out, ["train.steps=3"], True, "has reached step 4"),
    ]:
        with pytest.raises(InputError, match=message):
            whyrl.train(recipe, folder, overrides=overrides, resume=resume)
    with RunFolder(out).locked(), pytest.raises(InputError, match="Another process"):
        run(recipe, out, resume=True)
    (tmp_path / "train.jsonl").write_text('{"prompt": "1+1=?", "answer": 2}\n')
    with pytest.raises(InputError, match="content of train has changed"):
        run(recipe, out, "train.steps=9", resume=True)
    assert log(out) == before
    assert (out / "model/model.safetensors").exists()


@pytest.mark.parametrize("mode", ["off", "warn"])
def test_the_retention_limit_holds_across_a_resume(recipe, uninterrupted, tmp_path, mode):
    shutil.copytree(uninterrupted, tmp_path / "run")
    run(recipe, tmp_path / "run", f"guard.mode={mode}", "train.steps=6", resume=True)
    assert RunFolder(tmp_path / "run").steps("checkpoints") == [4, 6]


def test_a_moved_run_resumes_from_its_own_recipe(recipe, uninterrupted, tmp_path):
    run(recipe, tmp_path / "first", "train.steps=2")
    moved = (tmp_path / "first").rename(tmp_path / "moved")
    run(moved / "recipe.toml", moved, "train.steps=4", resume=True)
    assert_same_run(moved, uninterrupted)


def test_a_resume_uses_the_hub_commit_that_the_run_started_from(tmp_path, monkeypatch):
    """In a temporary hub cache, `main` moves to other weights. One repository is the model, teacher and verifier."""
    repository, first, second = tmp_path / "hub/models--tiny--base", "1" * 40, "2" * 40
    for commit, spread in ((first, 0.15), (second, 0.3)):
        tiny.save_model(repository / "snapshots" / commit, initializer_range=spread, max_position_embeddings=2048)
    (repository / "refs").mkdir()
    (repository / "refs/main").write_text(first)
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(tmp_path / "hub"))
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    others = {"teacher__name": "tiny/base", "verifier__name": "tiny/base", "rollout__prompts": 1}
    recipe = tiny.write_recipe(tmp_path, "tiny/base", model__lora_rank=2, train__steps=2, **others)
    run(recipe, tmp_path / "whole")
    run(recipe, tmp_path / "parts", "train.steps=1")
    (repository / "refs/main").write_text(second)
    run(recipe, tmp_path / "parts", resume=True)
    assert_same_run(tmp_path / "parts", tmp_path / "whole")
    manifest = RunFolder(tmp_path / "parts").read_manifest()
    assert manifest["model"] == manifest["teacher"] == manifest["verifier"] == {"name": "tiny/base", "revision": first}
    adapter = find_model(str(tmp_path / "parts/checkpoints/step-000002"))  # `eval` and new runs open it this way.
    assert (adapter.revision, adapter.config.initializer_range) == (first, 0.15)


def test_a_prompt_that_looks_like_a_path_is_not_taken_for_a_file_that_moved(recipe, tmp_path):
    run(recipe, tmp_path / "run", "train.steps=1", "task.system_prompt=/no_think Write 0.5 as 1/2")
    with pytest.raises(InputError, match=r"cannot change `task\.system_prompt`"):
        run(recipe, tmp_path / "run", "task.system_prompt=/think Never write 1/2", resume=True)


def test_a_verifier_with_the_same_name_and_other_weights_is_refused(recipe, tmp_path):
    for folder, spread in (("one", 0.15), ("other", 0.3)):
        tiny.save_model(tmp_path / folder / "model", initializer_range=spread, max_position_embeddings=2048)
    small = "train.steps=1", "rollout.prompts=1"
    run(recipe, tmp_path / "run", *small, f"verifier.name={tmp_path / 'one/model'}")
    with pytest.raises(InputError, match="content of verifier has changed"):
        run(recipe, tmp_path / "run", *small, f"verifier.name={tmp_path / 'other/model'}", resume=True)


def test_every_key_that_a_resume_may_change_exists():
    assert DEFAULTS.keys() >= MAY_CHANGE


@pytest.mark.parametrize(
    ("failing_call", "saved"), [(1, 0), (5, 3), (6, 4)], ids=["first eval", "sampling", "last eval"]
)
def test_a_crash_outside_the_update_loses_no_step(recipe, uninterrupted, tmp_path, failing_call, saved):
    def fault(trainer):
        calls, sample = itertools.count(1), trainer.rollouts.sampler.sample
        trainer.rollouts.sampler.sample = lambda *args: 1 / 0 if next(calls) == failing_call else sample(*args)

    with pytest.raises(ZeroDivisionError):
        run(recipe, tmp_path / "run", fault=fault)
    assert RunFolder(tmp_path / "run").steps("checkpoints")[-1] == saved
    assert "ZeroDivisionError" in (tmp_path / "run/crash.txt").read_text()
    run(recipe, tmp_path / "run", resume=True)
    assert_same_run(tmp_path / "run", uninterrupted)


def test_a_crash_inside_the_update_saves_no_partial_step(recipe, tmp_path):
    with pytest.raises(ZeroDivisionError):
        run(recipe, tmp_path / "run", fault=at_step(4, lambda: 1 / 0))
    assert RunFolder(tmp_path / "run").steps("checkpoints") == [2]


def test_a_run_whose_checkpoints_were_deleted_is_not_started_over(recipe, uninterrupted, tmp_path):
    shutil.copytree(uninterrupted, tmp_path / "run")
    shutil.rmtree(tmp_path / "run/checkpoints")
    with pytest.raises(InputError, match="lost its checkpoints"):
        run(recipe, tmp_path / "run", resume=True)
    assert (tmp_path / "run/model/model.safetensors").exists()


def test_no_gain_is_reported_after_the_grader_is_edited(recipe, tmp_path):
    assert run(recipe, tmp_path / "run", "train.steps=2").evals
    (tmp_path / "reward.py").write_text(tiny.REWARD.replace("/ 8", "/ 8 + 5"))
    assert run(recipe, tmp_path / "run", resume=True).evals == {}


def test_resuming_an_incomplete_adapter_or_on_other_base_weights_is_refused(tmp_path):
    recipe = tiny.write_recipe(tmp_path, tiny.save_model(tmp_path / "base"), model__lora_rank=2)
    run(recipe, tmp_path / "run", "train.steps=1")
    adapter = tmp_path / "run/checkpoints/step-000001/adapter_model.safetensors"
    adapter.write_bytes(adapter.read_bytes().replace(b"lora_B", b"lora_C", 1))
    # This progress file has no checksums.
    write_document(adapter.with_name("progress.json"), {"step": 1, "drawn": 4, "scheduled": False})
    with pytest.raises(InputError, match=r"step-000001 is damaged: its adapter lacks .*lora_B"):
        run(recipe, tmp_path / "run", resume=True)
    tiny.save_model(tmp_path / "base", initializer_range=0.3)
    with pytest.raises(InputError, match="content of model has changed"):
        run(recipe, tmp_path / "run", resume=True)


def test_a_change_anywhere_in_the_base_weights_is_refused(tmp_path):
    base = tiny.save_model(tmp_path / "base", intermediate_size=2048)
    recipe = tiny.write_recipe(tmp_path, base, model__lora_rank=2, train__steps=1)
    run(recipe, tmp_path / "run")
    content = bytearray((base / "model.safetensors").read_bytes())
    content[-(2**20) - 1000] ^= 1
    (base / "model.safetensors").write_bytes(content)
    with pytest.raises(InputError, match="content of model has changed"):
        run(recipe, tmp_path / "run", resume=True)


@pytest.mark.parametrize(("file", "named"), [("train.jsonl", "train"), ("heldout.jsonl", "eval/heldout")])
def test_a_change_to_any_column_is_refused(recipe, tmp_path, file, named):
    data = tmp_path / file
    data.write_text(data.read_text().replace("}", ', "tolerance": 0}'))
    run(recipe, tmp_path / "run", "train.steps=1")
    data.write_text(data.read_text().replace('"tolerance": 0', '"tolerance": 99'))
    with pytest.raises(InputError, match=f"content of {named} has changed"):
        run(recipe, tmp_path / "run", resume=True)


def test_a_worker_that_outlives_the_trainer_does_not_hold_the_folder_lock(tmp_path):
    release, signal_end = PROCESSES.Pipe()
    trainer = PROCESSES.Process(target=fork_worker_and_die, args=(tmp_path, release))
    trainer.start()
    trainer.join()
    try:
        with RunFolder(tmp_path).locked():
            assert trainer.exitcode == 0
    finally:
        signal_end.send(True)
