"""Run the examples in the training tutorial and in the guides to data, rewards and agents.

Each example is found by a piece of its own code, so the pages' prose and the order of their blocks can change freely.
"""

import json
import shutil
import sys
from pathlib import Path

import pytest
from markdown_it import MarkdownIt
from scripted import act_out, setup_for

from whyrl.envs import Problem

DOCS = Path(__file__).parents[2] / "docs"


def find_example(page, containing):
    """Return the code block of a page that contains the given text."""
    blocks = MarkdownIt().parse((DOCS / page).read_text(encoding="utf-8"))
    return next(block.content for block in blocks if block.type == "fence" and containing in block.content)


def run_example(page, containing):
    """Run a Python example, and return the names that it defines."""
    names = {}
    exec(find_example(page, containing), names)
    return names


@pytest.fixture
def reward_for(byte_model, tmp_path):
    """Return a function that scores one reply to the guide's example row, with the guide's reward functions."""
    page = "data-and-rewards.md"
    (tmp_path / "train.jsonl").write_text(find_example(page, '"prompt":'))
    (tmp_path / "rewards.py").write_text(find_example(page, "def is_short") + find_example(page, "def compute_score"))

    def score(reply, **settings):
        setup = setup_for(byte_model, task__train=f"{tmp_path}/train.jsonl", **settings)
        (episode,), _ = act_out(setup, [reply])
        return episode.reward

    return score


def test_the_length_bonus_goes_only_to_short_right_answers(reward_for, tmp_path):
    bonus = {"reward__auxiliary": [f"{tmp_path}/rewards.py:is_short"]}
    assert reward_for("It is 42", **bonus) > 1
    assert reward_for("Hmm. " * 50 + "It is 42", **bonus) == 1
    assert reward_for("It is 41", **bonus) == 0


def test_the_verl_function_tells_right_from_wrong(reward_for, tmp_path):
    grader = {"reward__correctness": f"{tmp_path}/rewards.py:compute_score"}
    assert reward_for("It is 42", **grader) == 1
    assert reward_for("It is 41", **grader) == 0


def test_the_assertions_about_the_built_in_graders_hold():
    run_example("data-and-rewards.md", "import check_math")


def test_the_shop_rewards_the_right_basket_and_matches_its_demonstration(byte_model, tmp_path):
    (tmp_path / "shop.py").write_text(find_example("agents.md", "class Shop"))
    (tmp_path / "train.jsonl").write_text(find_example("agents.md", '"wanted":'))
    (tmp_path / "demos.jsonl").write_text(json.dumps(json.loads(find_example("agents.md", '"messages":'))))
    setup = setup_for(
        byte_model,
        task__env=f"{tmp_path}/shop.py:Shop",
        task__train=f"{tmp_path}/train.jsonl",
        warm_start__data=f"{tmp_path}/demos.jsonl",
    )
    add, pay = '<add>{"item": "pear", "count": 2}</add>', "<pay>{}</pay>"
    (right,), _ = act_out(setup, [add, pay])
    (wrong,), _ = act_out(setup, [add, add, pay])
    assert (right.reward, wrong.reward) == (1, 0)
    assert setup.examples[0].segments[0].ids == right.segments[0].ids


@pytest.mark.skipif(sys.platform != "linux", reason="bubblewrap needs Linux")
def test_the_interpreter_runs_code_in_the_sandbox():
    interpreter = run_example("agents.md", "class Interpreter")["Interpreter"](Problem("1", "What is 6 * 7?", "42"))
    try:
        assert interpreter.python("print(6 * 7)").strip() == "42"
    finally:
        interpreter.close()


def test_the_tutorial_loads_a_model_and_prints_its_reply(byte_model, tmp_path, monkeypatch, capsys):
    shutil.copytree(byte_model, tmp_path / "runs/first/model")
    monkeypatch.chdir(tmp_path)
    run_example("tutorial-train.md", "import pipeline")
    assert capsys.readouterr().out.strip()
