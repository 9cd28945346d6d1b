"""These test the correctness gate, and the calls that TRL and verl make."""

import functools
import pickle

import numpy as np
import pytest

from whyrl.errors import InputError
from whyrl.rewards import compute_score, gated, math_reward, text_reward


@pytest.mark.parametrize(("correctness", "gate"), [(0, 0), (0.1, 0.052), (0.5, 0.311), (1, 0.731), (-1, 0)])
def test_the_gate_opens_with_correctness(correctness, gate):
    assert gated(correctness, 1.0) == pytest.approx(correctness + gate, abs=1e-3)
    assert gated(correctness, -2.0) == pytest.approx(correctness - 2 * gate, abs=2e-3)


def test_the_gate_takes_verdicts_and_missing_values():
    assert [gated(False, 9.0), gated(None, 9.0), gated(float("nan"), 9.0), gated(True, None)] == [0, None, None, 1]


def trl_call(function, completions, **columns):
    blanks = [[]] * len(completions)
    hooks = {"trainer_state": None, "log_extra": print, "log_metric": print}
    return function(prompts=blanks, completions=completions, completion_ids=blanks, **hooks, **columns)


@pytest.mark.parametrize("column", ["answer", "solution", "ground_truth"])
def test_trl_gets_a_float_or_none_per_completion(column):
    assert trl_call(math_reward, ["8", "9", "8"], **{column: ["8", "8", ""]}) == [1.0, 0.0, None]


def test_only_the_models_last_turn_is_graded():
    asked, tool = {"role": "assistant", "content": None, "tool_calls": []}, {"role": "tool", "content": "Oslo"}
    said = {"role": "assistant", "content": [{"type": "text", "text": "Oslo"}]}
    assert trl_call(text_reward, [[asked, tool], [asked, tool, said]], answer=["Oslo"] * 2) == [0.0, 1.0]


def test_options_bind_and_pickle():
    boxed = pickle.loads(pickle.dumps(functools.partial(math_reward, extract="boxed")))
    assert trl_call(boxed, ["8", r"\boxed{8}"], answer=[8, 8]) == [0.0, 1.0]


def test_a_data_set_without_references_is_named():
    with pytest.raises(InputError, match="answer, solution"):
        trl_call(math_reward, ["8"], result=["8"])


def test_verl_always_gets_the_same_numeric_keys():
    def call(solution, gold, **options):
        return compute_score(data_source="any", solution_str=solution, ground_truth=gold, extra_info={}, **options)

    assert call("#### 8", "8", reward_router_address=None) == {"score": 1.0, "acc": 1.0, "unscored": 0.0}
    assert call("#### 8", "8", extract="boxed") == {"score": 0.0, "acc": 0.0, "unscored": 0.0}
    assert call("#### 8", "") == {"score": 0.0, "acc": 0.0, "unscored": 1.0}
    assert call("<answer>Oslo</answer>", {"target": np.array(["oslo"])}, check="text")["score"] == 1.0
    with pytest.raises(InputError, match="'math' or 'text'"):
        call("8", "8", check="code")


def test_in_verl_a_completion_that_may_be_truncated_must_mark_its_answer():
    working = "Janet has 16 eggs and uses 7 of them, which leaves 9. At 2 dollars each that is 18"
    endings = ["", " and then", ".\n#### 18", ". The answer is 18.", r". \boxed{18}"]
    assert [compute_score("", working + ending, "18")["score"] for ending in endings] == [0, 0, 1, 1, 1]
    assert compute_score("", working, "18", extract="auto")["score"] == 1
    assert compute_score("", "It is 18", "18")["score"] == 1


def test_in_trl_a_truncated_completion_is_not_rewarded_for_its_last_number():
    texts, answers = ["It is 18", "First 9, then 18", "So it must be 18"], ["18"] * 3
    assert math_reward(texts, answer=answers, completion_ids=[[5, 2], [5, 6, 7], [5, 6, 2]]) == [1, 0, 1]
    assert math_reward(texts, answer=answers, completion_ids=[[5, 2]] * 3) == [1, 1, 1]
