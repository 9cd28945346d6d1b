"""A judge or a reward model is the only reward, and no row has a reference answer."""

import json
import shutil
from pathlib import Path

import pytest
import tiny
import torch
from runs_on_disk import assert_same_run, lines, log, run
from transformers import AutoModelForSequenceClassification, AutoTokenizer
from verifier_server import verdict

from whyrl.errors import InputError
from whyrl.recipe.evaluation import eval_recipe
from whyrl.recipe.load import build_recipe, load_recipe
from whyrl.trainer.ablation.jobs import graded_setup
from whyrl.trainer.ablation.runner import grading_of, revised
from whyrl.trainer.generate import compute_rewards
from whyrl.trainer.launch import train
from whyrl.trainer.parent import Parent
from whyrl.trainer.preflight.synthetic_answers import synthetic_episode
from whyrl.trainer.setup import build_setup
from whyrl.trainer.verifier.reward_model import RewardModel
from whyrl.trainer.verifier.rubric import parse_rubric

EXAMPLE = Path(__file__).parents[3] / "examples/judge"
SMALL = ["rollout.max_tokens=4", "rollout.group_size=2", "train.epochs=1", "train.checkpoint_every=1"]


@pytest.fixture(scope="module")
def classifier(tiny_model, tmp_path_factory):
    """This is a reward model as TRL trains them: a chat model with one output."""
    folder = tmp_path_factory.mktemp("classifier")
    torch.manual_seed(0)
    AutoModelForSequenceClassification.from_pretrained(tiny_model(), num_labels=1).save_pretrained(folder)
    tiny.tokenizer().save_pretrained(folder)
    return folder


def reward_model(name, **settings):
    changes = {f"reward_model__{key}": value for key, value in (settings | {"name": str(name)}).items()}
    return RewardModel(build_recipe(tiny.tables("model", reward__correctness="reward-model", **changes), "test"))


def score(model, prompt, replies):
    return model({"prompts": [prompt] * len(replies), "completions": replies}, [None] * len(replies), {})


def test_a_served_judge_scores_each_rows_rubric_and_is_asked_nothing_twice(server, byte_model, tmp_path):
    def judged(criterion, reply):
        return 0.25 if "blames" in criterion else 0.5 if "next" in criterion else 0.2 + 0.6 * (ord(reply[0]) % 2)

    server.answer = lambda prompt: verdict(judged(prompt.partition("Criterion: ")[2], prompt.partition("<agent>")[2]))
    settings = [*SMALL, f"model.name={byte_model}", "verifier.name=judge", f"verifier.url={server.url}"]
    run(EXAMPLE / "rubric.toml", tmp_path / "whole", *settings)
    asked = [each["messages"][0]["content"] for each in server.requests]
    assert len(set(asked)) == len(asked)
    rows = [row for file in (tmp_path / "whole/rollouts").iterdir() for row in lines(file) if "parcel" in row["prompt"]]
    assert len(rows) == 2
    assert {round(row["reward"], 4) for row in rows} <= {round((2 * s + 0.5 - 2 * 0.25) / 3, 4) for s in (0.2, 0.8)}

    shutil.copytree(tmp_path / "whole", tmp_path / "run")
    for lost in ("checkpoints/step-000002", "model"):
        shutil.rmtree(tmp_path / "run" / lost)
    with (tmp_path / "run/verifier_cache.jsonl").open("a") as cache:
        cache.write('\n{"cut sh')
    server.requests.clear()
    run(EXAMPLE / "rubric.toml", tmp_path / "run", *settings, resume=True)
    assert_same_run(tmp_path / "run", tmp_path / "whole")
    assert not any("cut off" in each["messages"][0]["content"] for each in server.requests)  # Only the start-up probes.

    parent = Parent.parse(f"{tmp_path / 'whole'}@1")
    train(load_recipe(tmp_path / "whole"), tmp_path / "fork", parent=parent, quiet=True)
    assert log(tmp_path / "fork") == log(tmp_path / "whole")
    assert not any("cut off" in each["messages"][0]["content"] for each in server.requests)

    recipe = eval_recipe("model", None, load_recipe(tmp_path / "run"), {})
    assert (recipe.verifier.rubric_column, recipe.is_self_graded("heldout")) == ("rubric", True)


def test_a_failure_of_the_judge_is_unscored_and_is_not_kept(server, byte_model):
    settings = [f"model.name={byte_model}", "verifier.name=judge", f"verifier.url={server.url}"]
    setup = build_setup(load_recipe(EXAMPLE / "rubric.toml", settings))
    arguments = (["Hi"], ["Hello"], [[1]], [None], {"rubric": [None]})
    server.answer = lambda _: (400, "no")
    (failed,) = setup.scorer.score(*arguments)
    assert (failed.reward, failed.error[:19]) == (None, "The verifier failed")
    server.answer = lambda prompt: verdict(0.75 * ("solves the task correctly" in prompt))
    assert setup.scorer.score(*arguments)[0].reward == pytest.approx(0.75)


def test_a_forgotten_rubric_column_is_refused_and_the_judge_sees_a_sources_system_prompt(server, byte_model):
    settings = [f"model.name={byte_model}", "verifier.name=judge", f"verifier.url={server.url}"]
    with pytest.raises(InputError, match=r'Set `verifier\.rubric_column = "rubric"`'):
        build_setup(load_recipe(EXAMPLE / "rubric.toml", [*settings, "verifier.rubric_column="]))
    data = load_recipe(EXAMPLE / "rubric.toml", settings).task.train
    settings.append(f'task.train=[{{data="{data}", system_prompt="Be terse."}}]')
    setup = build_setup(load_recipe(EXAMPLE / "rubric.toml", settings))
    server.requests.clear()
    server.answer = lambda _: verdict(0.75)
    compute_rewards(setup, [episode := synthetic_episode(setup, setup.problems[0], "Sorry.")], auxiliary=True)
    assert {"Be terse." in each["messages"][0]["content"] for each in server.requests} == {True}
    assert episode.reward is not None


def test_a_local_judge_grades_an_agents_transcript(byte_model, tmp_path):
    changes = {"reward__correctness": "verifier", "verifier__name": str(byte_model), "task__env": "env.py:Twice"}
    small = {"train__steps": 1, "rollout__prompts": 1, "rollout__group_size": 2, "task__eval": {}}
    recipe = tiny.write_recipe(tmp_path, byte_model, **changes, **small)
    (tmp_path / "env.py").write_text("from whyrl.envs import Environment\nclass Twice(Environment): ...")
    run(recipe, tmp_path / "run")
    assert all(0 < row["reward"] < 1 for row in lines(tmp_path / "run/rollouts/step-000001.jsonl"))
    assert "verifier:weights" in json.loads((tmp_path / "run/manifest.json").read_text())["hashes"]


@pytest.mark.parametrize(
    ("cell", "expected"),
    [
        ("It is kind.\r\n\r\nIt is short.", [("It is kind.", 1), ("It is short.", 1)]),
        ('["It is kind."]', [("It is kind.", 1)]),
        ("[{'criterion': 'A', 'points': 5}, {'criterion': 'B', 'points': -2}]", [("A", 5), ("B", -2)]),
        ([{"description": "A", "weight": None}], [("A", 1)]),
        ("", []),
        (float("nan"), []),
    ],
)
def test_rubrics_are_read_in_their_usual_forms(cell, expected):
    assert parse_rubric(cell) == expected


@pytest.mark.parametrize(
    ("row", "message"),
    [
        ({"rubric": [{"criterion": "A", "weight": "high"}]}, r"line 1: `rubric` holds"),
        ({"rubric": [{"criterion": "A", "weight": -1}]}, "no criterion with a positive weight"),
        ({"rubric": ["A"] * 65}, "has 65 criteria"),
        ({"rubrics": "A"}, "among `rubrics`. Did you mean `rubrics`"),
    ],
)
def test_a_bad_rubric_is_refused_at_the_start(server, byte_model, tmp_path, row, message):
    (tmp_path / "train.jsonl").write_text(json.dumps({"prompt": "Hi"} | row))
    settings = [f"model.name={byte_model}", f"verifier.url={server.url}", f"task.train={tmp_path / 'train.jsonl'}"]
    with pytest.raises(InputError, match=message):
        build_setup(load_recipe(EXAMPLE / "rubric.toml", settings))


def test_a_reward_model_gives_its_logit_of_the_conversation_whatever_else_is_in_the_batch(classifier):
    replies = ["4", "it is four or so", "", "4"]
    model, tokenizer = AutoModelForSequenceClassification.from_pretrained(classifier), tiny.tokenizer()

    def logit(reply):
        ids = tokenizer(f"<s>u:2+2<end>a:{reply}<end>", add_special_tokens=False, return_tensors="pt")
        return model(**ids).logits.item()

    grader = reward_model(classifier)
    assert [each.value for each in score(grader, "2+2", replies)] == pytest.approx(list(map(logit, replies)), abs=1e-5)
    assert grader.encode("2+2", "4<end>u:good<end>", None)["input_ids"].count(tiny.END) == 2
    first, second = score(grader, "2+2", ["a" * 300 + "b", "a" * 300 + "c"])
    assert first.extra == {"reward_model_truncated": True}
    assert first.value != second.value


def test_a_wrong_reward_model_is_refused(tiny_model, classifier):
    with pytest.raises(InputError, match="not a sequence-classification model"):
        reward_model(tiny_model())
    with pytest.raises(InputError, match=r"no label `good`.*LABEL_0"):
        reward_model(classifier, label="good")


def test_the_reward_models_example_trains_and_logs_extra_values(byte_model, classifier, tmp_path):
    settings = [f"model.name={byte_model}", f"reward_model.name={classifier}", "reward_model.label=label_0"]
    run(EXAMPLE / "reward_model.toml", tmp_path / "run", *SMALL, *settings)
    rows, logged = lines(tmp_path / "run/rollouts/step-000001.jsonl"), log(tmp_path / "run")[1]
    assert logged["custom/words"] == sum(len(row["completion"].split()) for row in rows) / len(rows)
    assert torch.tensor([row["advantage"] for row in rows]).std() == pytest.approx(1, abs=1e-3)
    assert 0 < logged["reward/correct"] < 1


@pytest.mark.thorough
@pytest.mark.real_model
@pytest.mark.parametrize(
    ("name", "settings", "prompt", "replies"),
    [
        (
            "distilbert/distilbert-base-uncased-finetuned-sst-2-english",
            {"label": "positive", "input": "completion"},
            "How was it?",
            ["It was wonderful.", "It was a dreadful waste of time."],
        ),
        ("cross-encoder/ms-marco-MiniLM-L6-v2", {"input": "pair"}, "Where is Oslo?", ["Oslo is in Norway.", "Cats."]),
    ],
)
def test_models_from_the_hub_score_as_transformers_does(name, settings, prompt, replies):
    model, tokenizer = AutoModelForSequenceClassification.from_pretrained(name), AutoTokenizer.from_pretrained(name)
    is_pair = settings["input"] == "pair"
    logits = [model(**tokenizer(*[prompt] * is_pair, each, return_tensors="pt")).logits[0] for each in replies]
    expected = [(each[0] if is_pair else each.softmax(0)[1]).item() for each in logits]
    good, bad = (each.value for each in score(reward_model(name, **settings), prompt, replies))
    assert [good, bad] == pytest.approx(expected, abs=1e-4)
    assert good > bad


def test_an_arm_with_another_reward_model_is_scored_by_the_controls(classifier, tiny_model, tmp_path):
    settings = {"reward__correctness": "reward-model", "reward_model__name": str(classifier)}
    control = load_recipe(tiny.write_recipe(tmp_path, tiny_model(), **settings))
    other = shutil.copytree(classifier, tmp_path / "other")
    for changes in (
        {},
        {"reward_model.name": str(other), "reward_model.input": "pair"},
        {"reward.correctness": "math"},
    ):
        arm = build_setup(revised(control, changes))
        grader = graded_setup(arm, grading_of(control, 6)).scorer.correctness
        assert (grader.source.name, grader.recipe.reward_model) == (str(classifier), control.reward_model)
        assert (grader is arm.scorer.correctness) == (not changes)  # The control loads no second copy.


def test_an_arm_with_other_criteria_is_scored_by_the_controls(server, tiny_model, tmp_path):
    server.answer = lambda prompt: verdict(1.0 if "Anything goes" in prompt else 0.25)
    settings = {"reward__correctness": "verifier", "verifier__name": "judge", "verifier__url": server.url}
    control = load_recipe(tiny.write_recipe(tmp_path, tiny_model(), **settings))
    arm = build_setup(revised(control, {"verifier.criteria": ["Anything goes."]}))
    setups = (arm, graded_setup(arm, grading_of(control, 6)))
    rewards = [each.scorer.score(["1+1"], ["2"], [[5]], [None], {})[0].reward for each in setups]
    assert rewards == pytest.approx([1, 0.25], abs=0.01)
