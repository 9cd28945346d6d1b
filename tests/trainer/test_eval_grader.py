"""`eval.grader` scores the held-out sets, independently of the training reward."""

import json

import pytest
import tiny

import whyrl
from whyrl.errors import InputError
from whyrl.recipe.evaluation import eval_recipe
from whyrl.recipe.load import load_recipe
from whyrl.runs.folder import read_lines
from whyrl.trainer.setup import build_setup

GRADERS = """
def one(completions, **_):
    return [1.0] * len(completions)

def half(completions, level, **_):
    return [0.5] * len(completions)
"""
SETS = {"heldout": "heldout.jsonl", "other": "other.jsonl", "third": "heldout.jsonl"}


def recipe_file(folder, model, **changes):
    (folder / "graders.py").write_text(GRADERS)
    (folder / "other.jsonl").write_text(json.dumps({"prompt": "1+2", "level": 1}) + "\n")
    return tiny.write_recipe(folder, model, reward__correctness="graders.py:one", task__eval=SETS, **changes)


def test_each_set_is_scored_by_its_own_grader(tmp_path, tiny_model):
    graders = {"heldout": "math", "other": "graders.py:half"}
    path = recipe_file(tmp_path, tiny_model(), eval__grader=graders, task__extract="boxed", train__steps=1)
    whyrl.train(path, tmp_path / "run")
    last = read_lines(tmp_path / "run/metrics.jsonl")[-1]
    assert [last[key] for key in ("reward", "eval/heldout", "eval/other", "eval/third")] == [1, 0, 0.5, 1]
    stored = [read_lines(tmp_path / f"run/evals/after/{name}.jsonl")[0]["method"]["grader"] for name in SETS]
    assert [grader.split("@")[0] for grader in stored] == ["math", "half", "one"]


def test_a_set_can_override_the_default_grader(tmp_path):
    recipe = load_recipe(recipe_file(tmp_path, "m", eval__grader="graders.py:half"), ["eval.grader.third=text"])
    assert [recipe.grader_of(name) for name in SETS] == [f"{tmp_path}/graders.py:half"] * 2 + ["text"]


def test_eval_takes_the_grader_of_the_set_unless_a_flag_names_another(tmp_path):
    source = load_recipe(recipe_file(tmp_path, "m", eval__grader={"heldout": "text", "third": "math"}))
    graders = [eval_recipe("m", data, source, {}).grader_of("heldout") for data in (None, "other", "third", "gsm8k")]
    assert graders == ["text", source.reward.correctness, "math", "text"]
    assert eval_recipe("m", None, source, {"reward.correctness": "math"}).grader_of("heldout") == "math"


@pytest.mark.parametrize(
    ("grader", "message"),
    [
        ("maths", "`eval.grader`: `maths` is not.*Did you mean `math`"),
        ({"heldot": "math"}, "not a set of `task.eval`. Did you mean `heldout`"),
        ("missing.py:one", "eval.grader: there is no file"),
        ({"heldout": "graders.py:half"}, "needs `level`"),
        ({"other": "math"}, "no `answer` column"),
    ],
)
def test_a_grader_that_cannot_work_is_refused_before_training(tmp_path, grader, message):
    with pytest.raises(InputError, match=message):
        build_setup(load_recipe(recipe_file(tmp_path, "m", eval__grader=grader)))
