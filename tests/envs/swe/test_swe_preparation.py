"""Before training, images are pulled, reference fixes are run, and the list of usable tasks is frozen."""

import json
import os
import shutil

import pytest
import tiny
from runs_on_disk import lines
from scripted import setup_for
from swe_forgeries import toy_task

import whyrl
from whyrl import InputError
from whyrl.envs import Unscored
from whyrl.envs.environment import TaskFault, TaskSet
from whyrl.envs.registry import load_env_factory
from whyrl.envs.sandbox import images
from whyrl.envs.swe import factory, preparation
from whyrl.envs.swe.environment import SweEnvironment
from whyrl.files.user_dirs import cache_path
from whyrl.recipe.load import build_recipe, load_recipe
from whyrl.runs.folder import RunFolder
from whyrl.trainer import launch
from whyrl.trainer.setup import build_setup

GOOD = toy_task("unittest")
FAILS = TaskFault("tests-fail", "its own `patch` fails test_add here")


@pytest.fixture(autouse=True)
def no_pauses(monkeypatch):
    monkeypatch.setattr(images, "PAUSES", (0, 0))


@pytest.fixture
def checked(monkeypatch):
    """No sandbox starts. A task is usable unless its id begins with `bad`, and this lists those that were checked."""
    ids = []

    def check(self, problem):
        ids.append(problem.id)
        return FAILS if problem.id.startswith("bad") else None

    monkeypatch.setattr(preparation.Preparation, "check", check)
    monkeypatch.setattr(factory, "require_sandbox", lambda settings: None)
    monkeypatch.setattr(SweEnvironment, "start", lambda self: self.problem.prompt)
    monkeypatch.setattr(SweEnvironment, "reward", lambda self, messages: 0.0)
    monkeypatch.setattr(SweEnvironment, "partial_credit", lambda self, messages: 0.0)
    monkeypatch.setattr(SweEnvironment, "behaviours", lambda self, messages: {})
    return ids


def write_tasks(path, *ids, **changes):
    rows = [GOOD | {"instance_id": id, "problem_statement": id, "image": id} | changes.get(id, {}) for id in ids]
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return str(path)


def prepare(source, known=(), said=None, **swe):
    tables = {"model": {"name": "x"}, "task": {"env": "swe", "train": source}, "rollout": {"concurrency": 1}}
    env = load_env_factory(build_recipe(tables | {"swe": swe}, "test"))
    tasks = TaskSet(source, env.read(source, "train"), dict.fromkeys(known))
    return {id: fault.reason for id, fault in env.prepare(tasks, ([] if said is None else said).append).items()}


def test_a_task_is_kept_only_if_its_fix_passes_and_its_bug_fails(tmp_path, monkeypatch):
    changes = {
        "wrong": {"patch": GOOD["patch"].replace("a + b", "a * b + 1")},
        "easy": {"FAIL_TO_PASS": GOOD["PASS_TO_PASS"]},
        "stale": {"patch": GOOD["patch"].replace("a - b", "b - a")},
    }
    source, said = write_tasks(tmp_path / "tasks.jsonl", "good", *changes, **changes), []
    monkeypatch.setattr(preparation, "REPORT_EVERY", 0.05)
    expected = {"wrong": "tests-fail", "easy": "passes-unfixed", "stale": "bad-patch"}
    assert prepare(source, said=said, min_usable=0.25) == expected
    assert any("of 4 prepared" in line for line in said) and "Using 1 of the 4 tasks" in said[-1]
    monkeypatch.setattr(preparation.Preparation, "check", None)  # From here on, the cache must answer.
    with pytest.raises(InputError, match=r"(?s)3 of 4 are not.*such as wrong: .*fails test_add.*`swe.min_usable`"):
        prepare(source)


def test_only_what_changed_or_was_unfinished_is_checked_again(tmp_path, checked, monkeypatch):
    source, check = write_tasks(tmp_path / "tasks.jsonl", "a", "bad", "c"), preparation.Preparation.check

    def interrupted(self, problem):
        if problem.id == "c":
            raise KeyboardInterrupt
        return check(self, problem)

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(preparation.Preparation, "check", interrupted)
        prepare(source)
    assert prepare(source) == {"bad": "tests-fail"} and checked == ["a", "bad", "c"]
    prepare(write_tasks(tmp_path / "tasks.jsonl", "a", "bad", "c", a={"PASS_TO_PASS": []}))
    assert checked[3:] == ["a"]
    prepare(source, memory_mb=4096)
    for entry in cache_path("swe").iterdir():
        entry.write_text("{")
    prepare(source)
    assert checked[4:] == ["a", "bad", "c"] * 2
    assert prepare(source, prepare=False) == {}


def test_a_fault_that_may_pass_counts_only_if_it_repeats(tmp_path, checked, monkeypatch):
    timeout, lost = TaskFault("timeout", "It is slow."), Unscored("The engine restarted.")
    script = {"busy": [timeout, lost], "slow": [timeout] * 2, "lost": [lost]}

    def check(self, problem):
        checked.append(problem.id)
        fault = script[problem.id].pop(0) if script[problem.id] else None
        if isinstance(fault, Unscored):
            raise fault
        return fault

    monkeypatch.setattr(preparation.Preparation, "check", check)
    with pytest.raises(InputError, match="1 timeout"):  # One timeout can refuse a run, but is not cached.
        prepare(write_tasks(tmp_path / "tasks.jsonl", "busy"))
    script["busy"], checked[:] = [timeout], []
    source = write_tasks(tmp_path / "tasks.jsonl", *script)
    assert prepare(source, min_usable=0) == prepare(source, min_usable=0) == {"slow": "timeout"}
    assert sorted(checked) == sorted([*script] * 2)


# An image is present if `have/` holds its id. Each pull fails with the next line of `errors-IMAGE`, while one is left.
ENGINE = """#!/bin/sh
cd "$(dirname "$0")"; for image; do :; done
[ "$1" = image ] && exec cat "have/$image"
echo "$image" >> pulls
error=$(sed -n "$(grep -cx "$image" pulls)p" "errors-$image" 2>/dev/null)
[ "$error" = hang ] && exec sleep 60
[ -n "$error" ] && { echo "$error" >&2; exit 1; }
echo first > "have/$image"
"""


@pytest.fixture
def engine(tmp_path, monkeypatch, checked):
    (folder := tmp_path / "engine").mkdir()
    (folder / "have").mkdir()
    (folder / "docker").write_text(ENGINE)
    (folder / "docker").chmod(0o755)
    monkeypatch.setenv("PATH", f"{folder}:{os.environ['PATH']}")
    return folder


def test_a_pull_is_retried_and_an_image_that_does_not_exist_drops_only_its_task(engine, tmp_path, checked):
    (engine / "errors-a").write_text("net/http: TLS handshake timeout\nunexpected EOF\n")
    (engine / "errors-gone").write_text("manifest for gone not found: manifest unknown\n" * 9)
    source = write_tasks(tmp_path / "tasks.jsonl", "a", "gone", "bad", "d")
    assert prepare(source, sandbox="docker") == {"gone": "no-image", "bad": "tests-fail"}
    assert (engine / "pulls").read_text().split() == ["a", "a", "a", "gone", "bad", "d", "gone"]
    (engine / "have/bad").unlink()
    (engine / "have/d").write_text("rebuilt")
    assert prepare(source, sandbox="docker") == {"gone": "no-image", "bad": "tests-fail"}
    assert (engine / "pulls").read_text().split()[7:] == ["gone"] * 2 and checked == ["a", "bad", "d", "d"]

    said = []
    (engine / "have/a").unlink()
    assert prepare(source, ["a", "gone", "bad", "d"], said, sandbox="docker") == {}  # A frozen list loses no task.
    assert (engine / "have/a").exists() and "1 task will be unscored" in said[-1] and len(checked) == 4


@pytest.mark.parametrize(
    ("error", "message", "tries"),
    [
        ("toomanyrequests: You have reached your pull rate limit", "rate limit .* `docker login`", 3),
        ("write /var/lib/docker/tmp/blob: no space left on device", "disk filled up", 1),
        ("dial tcp: lookup registry: no such host", "3 tries to pull b failed: dial tcp", 3),
        ("unauthorized: incorrect username or password", "3 tries to pull b failed: unauthorized", 3),
        ("hang", "`swe.pull_timeout`", None),
    ],
)
def test_a_fault_of_the_registry_or_the_disk_stops_the_run_and_drops_no_task(engine, tmp_path, error, message, tries):
    (engine / "have/a").write_text("first")
    (engine / "errors-b").write_text(f"{error}\n" * 3)
    source = write_tasks(tmp_path / "tasks.jsonl", "a", "b")
    with pytest.raises(InputError, match=f"{message}.*finished work is kept"):
        prepare(source, sandbox="docker", pull_timeout=60 if tries else 1e-6)
    assert not tries or len((engine / "pulls").read_text().split()) == tries
    (engine / "errors-b").unlink()
    assert prepare(source, sandbox="docker") == {}


def write_recipe(folder, model, **changes):
    sizes = {"rollout__prompts": 2, "rollout__group_size": 2, "rollout__max_tokens": 1, "train__steps": 1}
    task = {"task__env": "swe", "reward__correctness": "env", "guard__mode": "off"}
    path = tiny.write_recipe(folder, model, **sizes | task | changes)
    write_tasks(folder / "train.jsonl", "a", "bad1", "b")
    write_tasks(folder / "heldout.jsonl", "x", "bad2", "y")
    return path


def ids(path):
    return sorted({line["id"] for line in lines(path)})


def test_a_resume_and_a_fork_keep_the_list_whatever_a_new_check_would_say(byte_model, tmp_path, checked, monkeypatch):
    monkeypatch.setattr(launch, "write_report", lambda trainer: "healthy")
    recipe, run = write_recipe(tmp_path, byte_model), RunFolder(tmp_path / "run")
    whyrl.train(recipe, run.path)
    dropped = [(task["set"], task["id"], task["detail"]) for task in lines(run.task_list) if task["dropped"]]
    assert dropped == [("train", "bad1", FAILS.detail), ("eval/heldout", "bad2", FAILS.detail)]
    assert ids(run.rollouts(1)) == ["a", "b"] and ids(run.evals("before") / "heldout.jsonl") == ["x", "y"]

    def broken(self, messages):
        raise Unscored("It has broken since.")

    shutil.rmtree(cache_path("swe"))
    monkeypatch.setattr(preparation.Preparation, "check", lambda self, problem: None if problem.id == "c" else FAILS)
    monkeypatch.setattr(SweEnvironment, "reward", lambda self, m: broken(self, m) if self.problem.id == "y" else 1.0)
    whyrl.train(recipe, run.path, overrides=["train.steps=2"], resume=True)
    assert ids(run.rollouts(2)) == ["a", "b"] and lines(run.metrics)[-1]["eval/heldout"] == 0.5

    write_tasks(tmp_path / "train.jsonl", "a", "bad1", "b", "c", "d")
    with pytest.raises(InputError, match="content of train has changed"):
        build_setup(load_recipe(recipe), out=run)
    whyrl.train(recipe, tmp_path / "fork", overrides=["train.steps=3"], fork_from=f"{run.path}@2")
    usable = [task["id"] for task in lines(tmp_path / "fork/task_list.jsonl") if not task["dropped"]]
    assert usable == ["a", "b", "c", "x", "y"]

    run.task_list.unlink()
    with pytest.raises(InputError, match=r"task_list.jsonl is missing"):
        build_setup(load_recipe(recipe), out=run)


def test_a_run_without_a_list_and_an_evaluation_use_every_task(byte_model, tmp_path, checked):
    recipe, run = load_recipe(write_recipe(tmp_path, byte_model)), RunFolder(tmp_path / "run")
    run.checkpoint(1).mkdir(parents=True)
    run.manifest.write_text('{"format_version": 1}')
    resumed = build_setup(recipe, out=run)
    assert (len(resumed.problems), len(resumed.eval_sets["heldout"]), resumed.task_list) == (3, 3, None)
    assert len(build_setup(recipe, training=False).eval_sets["heldout"]) == 3 and not checked
    assert resumed.env_factory.identity != "swe 0056b9542ebf"  # The last release ran other tests on such tasks.


def test_a_set_with_no_usable_task_is_refused_before_the_weights_load(byte_model, tmp_path, checked):
    with pytest.raises(InputError, match=r"1 of 1 are not(?s:.*)remove those tasks\.$"):
        setup_for(byte_model, task__env="swe", task__train=write_tasks(tmp_path / "t.jsonl", "bad"), swe__min_usable=0)
