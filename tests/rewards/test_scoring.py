"""These test users' reward functions, from the recipe to a score."""

import sys

import pytest

from whyrl.errors import InputError
from whyrl.recipe.sections import RewardConfig
from whyrl.rewards import gated
from whyrl.rewards.scoring import Score, load_scorer

SHORT = "def short(completions): return [0.5] * len(completions)\n"


@pytest.fixture
def load(tmp_path, monkeypatch):
    monkeypatch.setattr(sys, "path", list(sys.path))

    def load(source, correctness="", auxiliary=(), **settings):
        path = tmp_path / "mine.py"
        path.write_text(source, encoding="utf-8")
        if correctness:
            settings["correctness"] = f"{path}:{correctness}"
        return load_scorer(RewardConfig(auxiliary=[f"{path}:{name}" for name in auxiliary], **settings), "auto")

    return load


def score(scorer, completions, prompt="What is 3 + 4?", auxiliary=True, references=(), **columns):
    size = len(completions)
    return scorer.score(
        [prompt] * size, completions, [[5]] * size, references or ["7"] * size, columns, auxiliary=auxiliary
    )


def rewards(*args, **kwargs):
    return [each.reward for each in score(*args, **kwargs)]


def test_the_built_in_graders_see_the_completion_alone():
    prompt = [{"role": "user", "content": r"Write \boxed{7}"}]
    scores = score(
        load_scorer(RewardConfig(), "boxed"), [r"\boxed{7}", "7", "", "7"], prompt, references=["7", "7", "7", None]
    )
    assert scores == [Score(value, {"correct": value}) for value in (1.0, 0.0, 0.0, None)]
    assert rewards(
        load_scorer(RewardConfig(correctness="text"), "auto"), ["Oslo"], references=["oslo"], answer=["Why? #### oslo"]
    ) == [1.0]
    assert rewards(
        load_scorer(RewardConfig(correctness="text"), "auto"), ["Seven"], golden_answers=[["7", "seven"]]
    ) == [1]


def test_auxiliaries_are_weighed_then_gated_or_summed(load):
    settings = {"auxiliary": ["short"], "weights": {"short": 4.0}}
    assert rewards(load(SHORT, **settings), ["7", "8"]) == [gated(1, 2), 0]
    assert rewards(load(SHORT, combine="sum", **settings), ["7", "8"]) == [3, 2]
    assert score(load(SHORT, **settings), ["7"])[0].components == {"correct": 1, "short": 0.5}
    assert score(load(SHORT, **settings), ["7"], auxiliary=False) == [Score(1, {"correct": 1})]


def test_none_is_unscored_as_correctness_and_ignored_as_an_auxiliary(load):
    source = "def blank(completions): return [None, float('nan')]\n" + SHORT
    assert rewards(load(source, "blank", ["short"], combine="sum"), ["7", "7"]) == [None, None]
    assert rewards(load(source, auxiliary=["blank"]), ["7", "8"]) == [1, 0]


def test_a_function_gets_what_trl_passes(load):
    source = """
def spy(prompts, completions, completion_ids, solution, trainer_state, log_extra, log_metric, **kwargs):
    log_extra("saw", list(zip(prompts, completions, completion_ids, solution, kwargs["level"])))
    log_metric("step", trainer_state.global_step)
    return [1]
"""
    scorer, chat = load(source, "spy"), [{"role": "user", "content": "Hi"}]
    scorer.require_columns(["answer", "level"])
    scorer.state.global_step = 12
    assert score(scorer, ["x"], "Hi", level=[2])[0].extra == {"saw": ("Hi", "x", [5], "7", 2)}
    assert score(scorer, ["x"], chat, level=[2])[0].extra["saw"][:2] == (chat, [{"role": "assistant", "content": "x"}])
    assert [scorer.pop_metrics(), scorer.pop_metrics()] == [{"step": 12}, {}]


def test_columns_come_as_the_data_has_them_however_they_are_spelt(load):
    scorer = load("def f(completions, answer, max_words): return [answer == [7] and max_words == ['8']]", "f")
    scorer.require_columns(["answer", "Max words"])
    assert rewards(scorer, ["x"], **{"answer": [7], "Max words": ["8"]}) == [1]


VERL = """def compute_score(data_source, solution_str, ground_truth, extra_info=None):
    return {"score": 1 / int(solution_str), "saw": (data_source, ground_truth, extra_info)}
"""


@pytest.mark.parametrize("keyword", ["", "async "])
def test_a_function_in_verls_signature_is_called_as_verl_does(load, keyword):
    scorer, chat = load(keyword + VERL, "compute_score"), [{"role": "user", "content": "Hi"}]
    scorer.require_columns(["level"])
    good, broken = score(scorer, ["2", "0"], level=[1, 2])
    assert (good.reward, good.extra) == (0.5, {"saw": ("", "7", {"level": 1})})
    assert broken.reward is None and "ZeroDivisionError" in broken.error
    layout = {"data_source": ["sums"], "reward_model": [{"ground_truth": {"target": 7}}], "extra_info": [{"index": 0}]}
    assert score(scorer, ["1"], chat, **layout)[0].extra == {"saw": ("sums", {"target": 7}, {"index": 0})}
    assert rewards(load("def f(solution_str, ground_truth): return solution_str == ground_truth", "f"), ["7"]) == [1]
    with pytest.raises(InputError, match="Put the reward in `score`"):
        score(load("def f(solution_str): return {'acc': 1}", "f"), ["7"])


@pytest.mark.parametrize(
    ("parameters", "message"),
    [("completion, answer", "gets a batch"), ("solution_str, level", "read it from `extra_info`")],
)
def test_a_signature_that_fits_neither_trainer_is_refused(load, parameters, message):
    with pytest.raises(InputError, match=message):
        load(f"def f({parameters}): pass", "f").require_columns(["completion", "level"])


@pytest.mark.parametrize(
    "source",
    [
        "async def f(completions, **kwargs): return [0, 1]",
        "class F:\n  async def __call__(self, completions): return (False, True)\nf = F()",
        "import functools\nf = functools.partial(lambda completions, top: [0, top], top=1)",
        "import numpy\ndef f(*, completions): return numpy.array([False, True])",
        "import numpy\ndef f(completions): return [numpy.float32(0), numpy.array([1.0])]",
        pytest.param(
            "import torch\ndef f(completions): return torch.tensor([0.0, 1.0], requires_grad=True).bfloat16()",
            marks=pytest.mark.slow,
        ),
        "def f(completions): yield from (0, 1)",
        "from __future__ import annotations\nimport dataclasses\n@dataclasses.dataclass\nclass F:\n  top: int\n"
        "  def __call__(self, completions): return [0, self.top]\nf = F(1)",
        "\ufeffdef f(completions):\r\n    return [0, 1]  # é\r\n",
    ],
)
def test_every_form_of_function_and_result_is_accepted(load, source):
    values = rewards(load(source, "f"), ["a", "b"])
    assert values == [0, 1]
    assert {type(value) for value in values} == {float}


@pytest.mark.parametrize("keyword", ["def", "async def"])
@pytest.mark.parametrize("role", [{"correctness": "inverse"}, {"auxiliary": ["inverse"]}])
def test_an_exception_unscores_only_its_own_row(load, keyword, role):
    scorer = load(f"{keyword} inverse(completions):\n    return [1 / int(text) for text in completions]", **role)
    first, broken, last = score(scorer, ["7", "0", "2"])
    assert None not in (first.reward, last.reward)
    assert (first.error, broken.reward, last.error) == (None, None, None)
    assert "inverse: ZeroDivisionError" in broken.error
    assert "mine.py, line 2" in broken.error


@pytest.mark.parametrize("body", ["return [float('inf')]", "raise SystemExit(3)"])
@pytest.mark.parametrize("keyword", ["def", "async def"])
def test_infinity_and_exit_are_errors(load, keyword, body):
    (only,) = score(load(f"{keyword} f(completions): {body}", "f"), ["a"])
    assert only.reward is None
    assert only.error.startswith("f: ")


def test_a_function_cannot_disturb_the_next(load):
    source = """
def rude(prompts, answer):
    answer.clear()
    prompts[0].append({"role": "assistant", "content": "mine"})
    return [1]
def polite(prompts, answer): return [len(prompts[0]) + len(answer)]
"""
    chat = [{"role": "user", "content": "Hi"}]
    assert score(load(source, "rude", ["polite"]), ["a"], chat)[0].components["polite"] == 2
    assert len(chat) == 1


@pytest.mark.parametrize("result", ["[1]", "1.0", "None", "['1', '0']", "'10'", "{0: 1, 1: 1}", "[[1, 2], [3, 4]]"])
def test_a_result_of_the_wrong_shape_is_refused(load, result):
    with pytest.raises(InputError, match="`f` returned"):
        score(load(f"def f(completions): return {result}", "f"), ["a", "b"])


def test_a_file_runs_once_and_imports_its_siblings(load, tmp_path, capsys):
    (tmp_path / "reward_sibling.py").write_text("TOP = 3")
    source = "print('ran')\ndef f(completions):\n  from reward_sibling import TOP\n  return [TOP]\ng = f"
    assert score(load(source, "f", ["g"]), ["a"])[0].components == {"correct": 3, "g": 3}
    assert "".join(capsys.readouterr()) == "ran\n"


def test_a_function_is_loaded_from_an_installed_package():
    assert rewards(load_scorer(RewardConfig(correctness="whyrl.rewards:math_reward"), "auto"), ["7"]) == [1]


@pytest.mark.parametrize(
    ("source", "settings", "message"),
    [
        ("x = 1\ndef f(:", {"correctness": "f"}, r"SyntaxError.*mine\.py, line 2"),
        ("\n\nimport not_installed_here", {"correctness": "f"}, r"not_installed_here.*mine\.py, line 3"),
        ("import json\njson.loads('{')", {"correctness": "f"}, r"JSONDecodeError.*mine\.py, line 2"),
        ("raise SystemExit", {"correctness": "f"}, r"SystemExit.*line 1"),
        (SHORT, {"auxiliary": ["shrot"]}, "reward.auxiliary.*Did you mean `short`"),
        (SHORT, {"auxiliary": ["short"], "weights": {"shirt": 1.0}}, "reward.weights.*Did you mean `short`"),
        (SHORT, {"weights": {"correct": 2.0}}, "Only those take a weight"),
        (SHORT, {"auxiliary": ["short", "short"]}, "reward/short"),
        (SHORT + "correct = short", {"auxiliary": ["correct"]}, "reward/correct"),
        ("f = 3", {"correctness": "f"}, "not a function"),
        ("class F: pass", {"correctness": "F"}, "not a function"),
        ("def f(completions, /): pass", {"correctness": "f"}, "by keyword"),
    ],
)
def test_mistakes_are_named_before_training(load, source, settings, message):
    with pytest.raises(InputError, match=message):
        load(source, **settings)


@pytest.mark.parametrize(
    ("spec", "message"),
    [
        ("maths", "Did you mean `math`"),
        ("gone.py:f", "no file gone.py"),
        ("a.py:", "names no"),
        ("no_pkg.m:f", "no_pkg"),
    ],
)
def test_a_spec_that_names_no_function_is_refused(spec, message):
    with pytest.raises(InputError, match=f"reward.correctness.*{message}"):
        load_scorer(RewardConfig(correctness=spec), "auto")


def test_a_missing_column_is_named_before_training(load):
    scorer = load("def f(completions, levels, optional=None, **kwargs): pass", auxiliary=["f"])
    with pytest.raises(InputError, match=r"needs `levels`.*Did you mean `level`"):
        scorer.require_columns(["answer", "level"])
    scorer.require_columns(["answer"], auxiliary=False)
