"""reasoning-gym's tasks load by name, split cleanly, and get the library's own scores."""

import json
import os
import subprocess
import sys

import pytest

from whyrl.envs.environment import Unscored
from whyrl.envs.problems import load_problems
from whyrl.envs.reasoning_gym import grader, tasks, worker
from whyrl.envs.reasoning_gym.grader import EVALUATING_TASKS, GymGrader, extract_answer, require_sandbox
from whyrl.errors import InputError

pytestmark = pytest.mark.slow

# This asks the library itself, and notes whether a scorer compiles a reply. Every reply here is harmless.
ORACLE = """
import json, random, sys
import numpy as np
import reasoning_gym
out, sys.stdout, compiled, results = sys.stdout, sys.stderr, [], {}
sys.addaudithook(lambda event, args: event == "compile" and "918273" in str(args[0]) and compiled.append(1))
for name, cases in json.load(sys.stdin).items():
    random.seed(0)
    dataset, results[name] = reasoning_gym.create_dataset(name, seed=0, size=500), []
    for index, answers in cases:
        random.seed(index), np.random.seed(index), compiled.clear()
        entry, scores = dataset[index], []
        for answer in answers:
            try:
                scores.append(float(dataset.score_answer(answer, entry)))
            except Exception:
                scores.append(0.0)
        results[name].append([entry["question"], scores, bool(compiled)])
json.dump(results, out)
"""


def load(source, split="train"):
    return load_problems(f"reasoning-gym:{source}", need_answer=False, split=split)


def score(problem, replies):
    rows = {name: [cell] * len(replies) for name, cell in problem.columns.items()} | {"completions": replies}
    return GymGrader()(rows, [problem.answer] * len(replies), {})


def assert_equal_to_the_library(names):
    problems = {name: load(f"{name}:size=2") for name in names}

    def answers(problem):
        right = str(problem.columns["answer"]).strip()
        return [right, f"It is {right}", right[:-1].strip(), "", "no idea", "918273 + 1", "[[918273]]"]

    cases = {name: [(each.columns[tasks.INDEX], answers(each)) for each in problems[name]] for name in names}
    printed = subprocess.run(
        [sys.executable, "-c", ORACLE],
        input=json.dumps(cases),
        env=os.environ | {"PYTHONHASHSEED": "0"},
        capture_output=True,
        text=True,
        check=True,
    )
    for name, expected in json.loads(printed.stdout).items():
        assert len(expected) == 2, name
        assert any(compiles for _, _, compiles in expected) == (name in EVALUATING_TASKS), name
        for problem, (question, scores, _) in zip(problems[name], expected, strict=True):
            assert problem.prompt == question, name
            tagged = [f"So, <answer>{answer}</answer>" for answer in answers(problem)]
            assert [each.value for each in score(problem, answers(problem) + tagged)] == scores * 2, name


def test_rewards_equal_the_librarys():
    assert_equal_to_the_library(["leg_counting", "ransom_note", "graph_color", "prime_factorization", "spiral_matrix"])


@pytest.mark.thorough
def test_every_task_loads_and_its_rewards_equal_the_librarys():
    names = sorted(tasks.list_tasks().keys() - {"composite"})
    assert len(names) >= 105
    assert_equal_to_the_library(names)


def test_a_composite_is_scored_by_its_parts_and_settings_take_the_librarys_types():
    parts = "{name=gcd,weight=1,config={max_value=50}},{name=aiw,weight=1,config={}}"
    problems = load(f"composite:size=8,datasets=[{parts}]")
    assert {each.columns["metadata"]["source_dataset"] for each in problems} == {"gcd", "aiw"}
    assert all(score(each, [each.answer])[0].value == 1 for each in problems)
    assert all("friends" in each.prompt for each in load("aiw:size=3,task_types=[friends],task_type_weights=[1.0]"))
    assert grader.needs_sandbox(tasks.Task("composite", '{"datasets": [{"name": "countdown"}]}'))


def test_the_splits_are_disjoint_whatever_the_seeds_and_a_small_task_gives_each_question_once():
    train = [each.prompt for each in load("products:max_digits=1")]
    held_out = [each.prompt for each in load("products:max_digits=1,seed=1", "test")]
    assert len({*train, *held_out}) == len(train) + len(held_out) <= 100
    assert 10 < len(held_out) < len(train)
    assert load("gcd:size=3:test") != load("gcd:size=3")
    assert [each.prompt for each in load("gcd:size=9")[:3]] == [each.prompt for each in load("gcd:size=3")]


def test_the_default_scorer_gives_part_credit_to_a_reply_that_contains_the_answer():
    (problem,) = load("leg_counting:size=1")
    whole, part = score(problem, [f"<think>Hmm.</think>\n{problem.answer}", f"{problem.answer} legs"])
    assert (whole.value, whole.extra) == (1, {"acc": 1})
    assert (part.value, part.extra) == (len(problem.answer) / len(f"{problem.answer} legs"), {"acc": 0})
    assert extract_answer("<answer>1</answer> or <answer> 2 </answer> <answer>3") == "2"


def test_an_answer_that_is_run_as_code_stays_in_the_sandbox_and_affects_no_other(tmp_path, monkeypatch):
    monkeypatch.setattr(grader, "TIMEOUT", 1.0)
    (problem,) = load("spiral_matrix:size=1")
    replies = [f"[open({str(tmp_path / 'written')!r}, 'w')]", "[9**9**9]", "exit()", problem.answer]
    assert [each.value for each in score(problem, replies)] == [0, 0, 0, 1]
    assert not list(tmp_path.iterdir())


def test_without_a_sandbox_such_a_task_is_refused(monkeypatch):
    def no_sandbox():
        raise Unscored("There is no sandbox.")

    monkeypatch.setattr(worker, "start_in_sandbox", no_sandbox)
    monkeypatch.setattr(worker.worker(is_sandboxed=True), "process", None)
    require_sandbox(load("gcd:size=1"))
    with pytest.raises(InputError, match=r"spiral_matrix may run an answer as code.*no sandbox"):
        require_sandbox(load("spiral_matrix:size=1"))
    monkeypatch.setattr(grader, "AUDITED_VERSION", "0")
    with pytest.raises(InputError, match="gcd may run"):
        require_sandbox(load("gcd:size=1"))


def test_a_fault_of_the_library_is_unscored_and_names_the_task():
    (problem,) = load("gcd:size=1")
    problem.columns[tasks.QUESTION] = "0" * 16
    (result,) = score(problem, [problem.answer])
    assert result.value is None
    assert result.error.startswith("reasoning-gym:gcd: ValueError: this version")


@pytest.mark.parametrize(
    ("source", "message"),
    [
        ("leg_countin", "Did you mean `leg_counting`"),
        ("gcd:max_valu=3", "Did you mean `max_value`"),
        ("gcd:min_value=9,max_value=3", "`gcd` fails with these settings: AssertionError"),
        ("gcd:size=0", "`size` must be"),
        ("gcd:size=[", "cannot read the settings"),
        ("gcd:dev", ":train or :test"),
    ],
)
def test_a_bad_source_is_refused(source, message):
    with pytest.raises(InputError, match=message):
        load(source)


def test_a_missing_extra_gets_one_line(monkeypatch):
    monkeypatch.setitem(sys.modules, "reasoning_gym", None)
    with pytest.raises(InputError, match=r'^This needs reasoning_gym\. .*pip install ".*\[reasoning-gym\].*$'):
        load("gcd")
