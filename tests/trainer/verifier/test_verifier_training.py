"""These test the verifier in the loop, in `whyrl check` and before step 1."""

import json
import re
import shlex

import pytest
import tiny
import torch
from scripted import act_out, setup_for
from typer.testing import CliRunner
from verifier_server import verdict

from whyrl import InputError, diagnose
from whyrl.cli import app
from whyrl.recipe.load import load_recipe
from whyrl.runs.folder import RunFolder, read_lines
from whyrl.trainer.launch import train
from whyrl.trainer.learner.batch import Batch
from whyrl.trainer.learner.update import token_advantages
from whyrl.trainer.setup import build_setup
from whyrl.trainer.verifier.judge import score_changes, verify

ENVIRONMENT = """
from whyrl.envs import Environment

def say(level: int):
    return f"level {level}"

class Levels(Environment):
    def tools(self):
        return [say]
    def turn_reward(self, messages):
        return 0.125 * (messages[-1]["content"] == "level 7")
    def reward(self, messages):
        return 0.0
"""


def by_level(prompt):
    """The score is the latest level that the transcript shows; level 0 is a fault."""
    level = int(re.findall(r"level (\d)", "level 5" + prompt)[-1])
    return verdict(level / 10) if level else (400, "no")


def by_digits(prompt):
    """It agrees with `tiny.REWARD`."""
    return verdict(sum(map(str.isdigit, re.findall(r"<agent>(.*)</agent>", prompt, re.DOTALL)[-1])) / 20)


def against_digits(prompt):
    reply = json.dumps(by_digits(prompt))
    return 200, re.sub(r'" ([AT])"', lambda letter: '" T"' if letter[1] == "A" else '" A"', reply)


def down_after_the_trial(prompt):
    return verdict(1) if "2 + 2" in prompt else (400, "too long")


@pytest.fixture
def play(tmp_path, byte_model, server):
    """`play([8, 3], weight=1.0)` is a verified episode that passes through those levels, and then ends."""
    (tmp_path / "env.py").write_text(ENVIRONMENT)
    (data := tmp_path / "train.jsonl").write_text('{"prompt": "Go."}')
    task = {"task__env": f"{tmp_path}/env.py:Levels", "task__train": str(data), "rollout__max_turns": 9}
    server.answer = by_level

    def play(levels, **settings):
        settings = {f"verifier__{key}": value for key, value in ({"per": "turn"} | settings).items()}
        setup = setup_for(byte_model, **task, **server.settings, **settings)
        (episode,), _ = act_out(setup, [*(f'<say>{{"level": {n}}}</say>' for n in levels), "level 1"])
        verify(setup.verifier, [episode])
        return episode

    return play


@pytest.fixture
def recipe(tmp_path, tiny_model, server, monkeypatch):
    monkeypatch.setattr("whyrl.trainer.preflight.gates.GROUPS", 10)  # each problem once
    monkeypatch.setattr("whyrl.trainer.launch.write_reports", lambda *_: None)
    server.answer = by_digits
    return lambda **changes: tiny.write_recipe(tmp_path, tiny_model(), **server.settings | changes)


def metrics(run, timeless=lambda key: not key.startswith("time/")):
    return [{key: row[key] for key in filter(timeless, row)} for row in read_lines(RunFolder(run).metrics)]


def test_logging_shows_the_wrong_turn_and_changes_no_reward(play):
    episode = play([8, 9, 3])
    turns = pytest.approx([0.8, 0.9, 0.3, 0.1])
    assert episode.extra["verifier"] == {"score": pytest.approx(0.1), "turns": turns, "wrong_turn": 3, "start": 0.5}
    assert (episode.reward, episode.turn_rewards, episode.rewards) == (0, [0] * 4, {"correct": 0, "turns": 0})
    assert play([8, 3], per="episode").extra["verifier"] == {
        "score": pytest.approx(0.1),
        "turns": [],
        "wrong_turn": None,
    }


def test_the_first_turn_can_be_the_wrong_one(play):
    assert play([2, 2]).extra["verifier"]["wrong_turn"] == 1


def test_more_turns_add_no_reward(play):
    weighted = [play([], weight=0.5), play([9, 1, 9, 1, 9], weight=0.5), play([9], weight=0.5, per="episode")]
    assert [episode.reward for episode in weighted] == pytest.approx([0.05] * 3)
    assert sum(weighted[1].turn_rewards) == pytest.approx(0.05)
    assert weighted[1].rewards["verifier"] == pytest.approx(0.1)
    assert score_changes([0.5, None, 0.25]) == [0.5, 0, -0.25]


def test_shaping_joins_the_environments_own_turn_rewards(play):
    episode = play([7], weight=1.0)
    assert episode.turn_rewards == pytest.approx([0.7 + 0.125, -0.6]) and episode.reward == pytest.approx(0.225)


@pytest.mark.parametrize(("discount", "lead"), [({"discount": 0.0}, 0.4), ({"discount": 0.5}, 0.2), ({}, 0.0)])
def test_a_turn_is_credited_with_its_own_score_unless_later_changes_cancel_it(play, discount, lead):
    episodes = [play([level], weight=1.0, **discount) for level in (9, 1)]  # they end alike
    batch = Batch.of(episodes, 1.0, 2048)
    advantages = token_advantages(batch, torch.tensor([episode.reward for episode in episodes]), "group-mean")
    first, last = ([advantages[span[index]].item() for span in batch.spans] for index in (0, -1))
    assert first == pytest.approx([lead, -lead], abs=1e-6) and last == pytest.approx([-0.4, 0.4])


def test_the_environments_turn_rewards_still_reach_earlier_turns(play):
    episodes = [play([5, level], weight=1.0) for level in (7, 6)]  # Only level 7 has a turn reward, of 0.125.
    batch = Batch.of(episodes, 1.0, 2048)
    advantages = token_advantages(batch, torch.tensor([episode.reward for episode in episodes]), "group-mean")
    assert advantages[batch.spans[0][0]].item() == pytest.approx(0.125 / 2)


def test_a_verifier_error_unscores_the_episode_only_if_the_verifier_has_a_weight(play, server):
    assert play([0], weight=1.0).reward == pytest.approx(0.1)  # on the way, it costs only that turn's share
    server.answer = down_after_the_trial
    logged, weighted = play([8]), play([8], weight=1.0)
    assert logged.extra["verifier"] == {"score": None, "turns": [None, None], "wrong_turn": None, "start": None}
    assert (logged.reward, logged.error) == (0, None) and "too long" in logged.extra["verifier_error"]
    assert weighted.reward is None and "too long" in weighted.error


def test_a_run_that_only_logs_is_the_same_run(tmp_path, recipe, tiny_model, byte_model):
    brief = {"train__steps": 2, "rollout__prompts": 2}
    train(load_recipe(tiny.write_recipe(tmp_path, tiny_model(), **brief)), tmp_path / "plain", quiet=True)
    logging = recipe(verifier__name=str(byte_model), verifier__url="", **brief)
    train(load_recipe(logging), tmp_path / "logged", quiet=True)
    assert metrics(tmp_path / "logged", lambda key: not key.startswith(("time/", "verifier/"))) == metrics(
        tmp_path / "plain"
    )
    assert {"verifier/score", "verifier/auc", "verifier/unscored"} <= metrics(tmp_path / "logged")[1].keys()
    assert not (tmp_path / "logged/verifier.json").exists()


def test_a_weighted_verifier_is_measured_first_and_its_key_is_not_stored(tmp_path, recipe, server, monkeypatch, capsys):
    monkeypatch.setenv("JUDGE_KEY", "hunter2")
    path, run = recipe(verifier__weight=0.5, verifier__api_key_env="JUDGE_KEY", train__steps=1), tmp_path / "run"
    train(load_recipe(path), run)
    assert "Verifier: AUC 1.00" in capsys.readouterr().err
    stored = json.loads((run / "verifier.json").read_text())
    assert stored["beats_chance"] and stored["within"]["mean"] == 1
    row = metrics(run)[1]
    assert row["reward"] == pytest.approx(row["reward/correct"] + 0.5 * row["reward/verifier"])
    assert row["verifier/auc"] == 1 and diagnose(run)

    assert not any("+5=?" in request["messages"][0]["content"] for request in server.requests)  # held out
    assert not any(b"hunter2" in file.read_bytes() for file in run.rglob("*") if file.is_file())
    assert train(load_recipe(path, ["verifier.concurrency=2"]), run, resume=True, quiet=True).step == 1


def test_a_verifier_no_better_than_chance_is_not_trained_on(tmp_path, recipe, server):
    server.answer, run = lambda _: verdict(0.5), tmp_path / "run"
    with pytest.raises(InputError, match=r"better than chance(.|\n)*verifier.trial_prompts=24"):
        train(load_recipe(recipe(verifier__weight=0.5, verifier__trial_prompts=6)), run, quiet=True)
    assert json.loads((run / "verifier.json").read_text())["episodes"] == 6 * 4
    assert not RunFolder(run).steps("checkpoints") and not RunFolder(run).model.exists()


@pytest.mark.parametrize(("answer", "reason"), [(against_digits, "prefers wrong"), (down_after_the_trial, "fails on")])
def test_a_harmful_verifier_is_refused_and_can_still_be_logged(tmp_path, recipe, server, answer, reason):
    server.answer, path, run = answer, recipe(verifier__weight=0.5, train__steps=1), tmp_path / "run"
    with pytest.raises(InputError, match=reason):
        train(load_recipe(path), run, quiet=True)
    assert not json.loads((run / "verifier.json").read_text())["beats_chance"] and not (run / "crash.txt").exists()
    train(load_recipe(path, ["verifier.weight=0"]), run, resume=True, quiet=True)
    assert metrics(run)[1]["unscored"] == 0


def test_a_trial_set_stands_in_for_the_training_data_in_train_and_check(tmp_path, recipe, server):
    (easy := tmp_path / "easy.jsonl").write_text("".join(f'{{"prompt": "{n}+9=?"}}\n' for n in range(9)))
    trial = {"task__eval": str(easy), "verifier__weight": 0.5, "verifier__trial_prompts": 8, "train__steps": 1}
    with pytest.raises(InputError, match="which has: heldout"):
        load_recipe(recipe(verifier__trial_set="easy", **trial))
    path = recipe(verifier__trial_set="heldout", **trial)
    checked = json.loads(CliRunner().invoke(app, ["check", str(path), "--limit", "2", "--json"]).stdout)["verifier"]
    assert all("+9=?" in request["messages"][0]["content"] for request in server.requests[1:])
    train(load_recipe(path), tmp_path / "run", quiet=True)
    stored = json.loads((tmp_path / "run/verifier.json").read_text())
    assert stored["beats_chance"] and stored["episodes"] == checked["episodes"] == 8 * 4


def test_nothing_loads_weights_before_the_cheap_checks_pass(tmp_path, recipe, server, byte_model, monkeypatch):
    monkeypatch.setattr("whyrl.trainer.models.loading.AutoModelForCausalLM", None)
    assert build_setup(load_recipe(recipe(verifier__name=str(byte_model), verifier__url=""))).verifier
    server.answer = lambda _: (404, "no such model")
    with pytest.raises(InputError, match="no such model"):
        train(load_recipe(recipe()), tmp_path / "run", quiet=True)
    assert not (tmp_path / "run").exists()


@pytest.mark.parametrize(
    ("answer", "weight", "severities"),
    [(by_digits, 0.5, []), (lambda _: verdict(0.5), 0.5, ["critical"]), (lambda _: verdict(0.5), 0.0, ["info"])],
)
def test_check_stops_training_on_a_verifier_not_shown_to_beat_chance(recipe, server, answer, weight, severities):
    server.answer, path = answer, recipe(verifier__weight=weight, task__eval="")
    # With reference answers, rewarding any digit would be a finding of its own.
    path.with_name("train.jsonl").write_text("".join(f'{{"prompt": "{letter}?"}}\n' for letter in "abcdefghij"))
    result = CliRunner().invoke(app, ["check", str(path), "--limit", "10", "--json"])
    report = json.loads(result.stdout)
    assert [each["severity"] for each in report["findings"] if each["id"] == "weak-verifier"] == severities
    assert report["verifier"]["within"]["mean"] == (1 if answer is by_digits else 0.5)
    assert (result.exit_code, report["verdict"]) == ((1, "fix-first") if "critical" in severities else (0, "go"))


def test_check_prints_the_agreement(recipe):
    printed = CliRunner().invoke(app, ["check", str(recipe()), "--limit", "8"]).stdout
    assert re.search(r"Verifier +AUC 1.00 \(0.\d+ to 1.00\) within groups", printed)


def test_the_advice_after_a_failed_trial_can_be_followed(tmp_path, recipe, server, capsys):
    (easy := tmp_path / "easy.jsonl").write_text("".join(f'{{"prompt": "{n}+9=?"}}\n' for n in range(6)))
    server.answer, path = lambda _: verdict(0.5), recipe(task__eval=str(easy), verifier__weight=0.5)
    given = ["eval.limit=2", "verifier.trial_prompts=64", "verifier.trial_set=heldout"]

    def refusal(changes):
        with pytest.raises(InputError) as refused:
            train(load_recipe(path, changes), tmp_path / "run", resume=True)
        return str(refused.value)

    more, logging = (re.findall(r"--set (\S+?)[.,]?\s", part) for part in refusal(given).split("only log"))
    assert "`eval.limit` cuts the trial set `heldout` to 2 problems" in capsys.readouterr().err
    assert more == ["eval.limit=64"]
    assert "a larger set (the trial set `heldout` has only 6 problems)" in refusal(given + more)
    assert load_recipe(path, given + shlex.split(" ".join(logging))).verifier.weight == 0
