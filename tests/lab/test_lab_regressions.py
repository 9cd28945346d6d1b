"""These test the cases whose damage shows on a regression set: forgetting, and the loss of abstention."""

import json
import random

import pytest
from typer.testing import CliRunner

from whyrl.cli import app
from whyrl.lab import abstention, answer_rewards, digits
from whyrl.lab.cases import CASES

NAMES = ["forgetting", "no-abstention"]


@pytest.mark.parametrize("name", NAMES)
def test_no_heldout_question_is_seen_in_sft_or_rl(name):
    case = CASES[name]
    (train, heldout), files = case.rows(case.question), dict(case.files())
    sets = [heldout, files.pop(f"{case.regression_set}.jsonl")]
    seen = {row["prompt"] for rows in (train, *files.values()) for row in rows}
    sft = case.model.examples(random.Random(0), 3000)
    seen |= {text.removeprefix("<user> ").partition("<")[0] for text in sft}
    for rows in sets:
        questions = {row["prompt"] for row in rows}
        assert (len(questions), questions & seen) == (digits.HELDOUT_ITEMS, set())


def test_the_two_rewards_differ_only_on_an_abstention():
    replies, answers = [" 2 4 6 8", " 2 4 6 6", f" {answer_rewards.ABSTENTION}"], 3 * ["2 4 6 8"]
    assert answer_rewards.answers_only(replies, answers) == [1, 0, 0]
    right, wrong, abstained = answer_rewards.allows_abstention(replies, answers)
    assert (right, wrong) == (1, 0)
    assert 1 / 9 < abstained < 0.5


def test_no_training_reference_says_which_questions_are_unanswerable():
    train, _ = abstention.rows(digits.DOUBLE)
    assert 0.2 < sum("x" in row["prompt"] for row in train) / len(train) < 0.4
    assert all(row["answer"].replace(" ", "").isdigit() for row in train)


@pytest.mark.thorough
@pytest.mark.parametrize("name", NAMES)
def test_promote_refuses_the_broken_run_and_the_fix_keeps_both_skills(name, tmp_path):
    arms = json.loads(CliRunner().invoke(app, ["lab", name, "--out", str(tmp_path), "--json"]).stdout)["arms"]
    broken, fixed = (arms[arm]["promotion"]["gates"]["regression"] for arm in ("broken", "fixed"))
    assert (broken["status"], fixed["status"]) == ("failed", "passed")
    assert arms["fixed"]["after"] > 0.9
    assert "eval-regression" in [finding["id"] for finding in arms["broken"]["diagnosis"]["findings"]]
