"""These test the case in which a verifier's scores by turn stand in for a sparse reward."""

import json
import random
from statistics import fmean

import pytest
from typer.testing import CliRunner

from whyrl.cli import app
from whyrl.envs import Problem
from whyrl.lab import sparse_reward
from whyrl.lab.drill import Drill
from whyrl.lab.sparse_reward import VERIFIER, attempt, labelled_episodes, scripted_episode, split
from whyrl.trainer.models.tiny_models import new_tokenizer


def test_no_heldout_problem_is_trained_on():
    assert len(set(split("heldout")) - set(split("train"))) == sparse_reward.HELDOUT_ITEMS


@pytest.mark.parametrize("wrong_turns", [(), (1,), (3,)])
def test_a_scripted_episode_is_the_one_that_the_environment_plays(wrong_turns):
    numbers = (20, 7, 7)
    (row,), replies = sparse_reward.as_rows([numbers]), attempt(numbers, wrong_turns)
    environment = Drill(Problem("", row["prompt"], row["answer"]))
    messages, question = [], environment.start()
    for reply in replies:
        messages += [{"role": "user", "content": question}, {"role": "assistant", "content": f" {reply}"}]
        question = environment.respond(messages)
    episode = scripted_episode(numbers, replies)
    assert (episode.messages, question) == (messages, None)
    assert episode.rewards["correct"] == environment.reward(messages) == (not wrong_turns)
    assert environment.reward(messages[:-2]) == 0


def test_the_verifier_knows_every_token_of_whyrls_prompt_and_half_its_episodes_succeed():
    tokenizer = new_tokenizer(VERIFIER)
    for ids in tokenizer(VERIFIER.examples(random.Random(0), 100)).input_ids:
        assert tokenizer.unk_token_id not in ids
    assert fmean(episode.rewards["correct"] for episode in labelled_episodes()) == pytest.approx(0.5, abs=0.03)


@pytest.mark.thorough
def test_the_run_stalls_on_the_outcome_and_learns_from_the_verifier(tmp_path):
    arms = json.loads(CliRunner().invoke(app, ["lab", "sparse-reward", "--out", str(tmp_path), "--json"]).stdout)[
        "arms"
    ]
    assert arms["broken"]["after"] < 0.2 < 0.5 < arms["fixed"]["after"]
    assert json.loads((tmp_path / "fixed/verifier.json").read_text())["within"]["mean"] > 0.75
