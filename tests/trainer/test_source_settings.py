"""Each source and eval set gets the settings that were meant for it, and a grader that can score its answers."""

import json

import pytest
import tiny

from whyrl.cli.terminal import show_preflight
from whyrl.errors import InputError
from whyrl.recipe.evaluation import eval_recipe
from whyrl.recipe.load import build_recipe, load_recipe
from whyrl.trainer.generate import compute_rewards
from whyrl.trainer.launch import train
from whyrl.trainer.manifest import columns_hash, digest
from whyrl.trainer.preflight.full_check import check
from whyrl.trainer.preflight.synthetic_answers import synthetic_episode
from whyrl.trainer.preflight.word_answers import check_word_answers, require_gradable_answers
from whyrl.trainer.setup import build_setup

OWN = """
def asked(completions, question, **kwargs):
    return [len(each) for each in question]

def five(completion_ids, **kwargs):
    return [sum(ids) % 5 for ids in completion_ids]
"""


def mixture(*sources, **changes):
    listed = [{"data": f"{name}.jsonl"} | source for name, source in zip("ab", sources, strict=False)]
    return build_recipe(tiny.tables("m", task__train=listed, task__eval="c.jsonl", **changes), "test")


@pytest.fixture
def recipe_of(tiny_model, tmp_path):
    (tmp_path / "own.py").write_text(OWN)
    for name, answers in (("words", ["Paris", "New York"]), ("some", ["Paris", "1", "2", "x^2"])):
        rows = [{"question": f"Where {index}?", "answer": answer} for index, answer in enumerate(answers)]
        (tmp_path / f"{name}.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    return lambda **changes: load_recipe(tiny.write_recipe(tmp_path, tiny_model(), **changes))


def test_a_set_without_a_source_takes_what_all_sources_share():
    own = {"reward": "r.py:f", "prompt_template": "{q}", "system_prompt": "Hi"}
    recipe = mixture(own | {"answer_column": "a"}, own)
    task = recipe.for_eval_set("heldout").task
    assert (task.prompt_template, task.system_prompt, task.answer_column) == ("{q}", "Hi", "")
    assert recipe.grader_of("heldout") == eval_recipe("m", None, recipe, {}).grader_of("heldout") == "r.py:f"
    recipe = mixture({"env": "e.py:E"}, {"env": "e.py:E"})
    assert (recipe.grader_of("heldout"), recipe.for_eval_set("heldout").task.env) == ("env", "e.py:E")
    assert mixture(own, reward__correctness="text").grader_of("heldout") == "text"
    assert mixture(own, {}).grader_of("heldout") == "math"


@pytest.mark.parametrize(
    "sources", [({"reward": "text"}, {"reward": "r.py:f"}), ({"env": "e.py:E"}, {"env": "e.py:F"})]
)
def test_a_set_is_not_left_to_a_grader_that_no_source_uses(sources):
    with pytest.raises(InputError, match=r"which no source uses.*eval.grader = \{ heldout"):
        mixture(*sources)
    assert mixture(*sources, eval__grader="math").grader_of("heldout") == "math"


def test_files_of_one_name_are_named_by_their_folders():
    assert list(mixture({"data": "x/train.parquet"}, {"data": "y/train.parquet"}).sources) == ["x", "y"]
    with pytest.raises(InputError, match="two sources named `train`"):
        mixture({"data": "x/train.parquet"}, {"data": "x/train.csv"})


def test_other_names_for_a_setting_get_a_hint(recipe_of):
    with pytest.raises(InputError, match=r"reward\.normalize"):
        recipe_of(algorithm__name="GDPO")
    with pytest.raises(InputError, match=r"`reward-model` or a function.*Did you mean `verifier`"):
        build_setup(recipe_of(reward__correctness="judge"))
    with pytest.raises(InputError, match="Did you mean `verifier`"):
        recipe_of(eval__grader="llm-judge")


def test_a_source_has_its_own_system_prompt(recipe_of):
    sources = ["train.jsonl", {"data": "train.jsonl", "name": "own", "system_prompt": "9876543210"}]
    setup = build_setup(recipe_of(task__train=sources, task__system_prompt="11"))
    chats = [setup.for_source(name).episode_config.chat for name in ("train", "own", "")]
    assert [chat.system_prompt for chat in chats] == ["11", "9876543210", "11"]
    assert setup.longest_training_prompt == max(len(chats[1].prompt_ids(each.prompt)) for each in setup.problems)


def test_words_under_the_math_grader_are_refused_wherever_they_are(recipe_of, tmp_path):
    for changes, fix in (
        ({"task__train": "words.jsonl"}, "reward.correctness"),
        ({"task__train": ["train.jsonl", "words.jsonl"]}, "its `reward"),
        ({"task__eval": "words.jsonl"}, "eval.grader"),
    ):
        with pytest.raises(InputError, match=f"the answer is 'Paris'.*{fix}.*text"):
            train(recipe_of(reward__correctness="math", **changes), tmp_path / "run", quiet=True)
    asking = recipe_of(reward__correctness="math", task__train="words.jsonl", task__system_prompt="Use \\boxed{}.")
    assert not list(check_word_answers(build_setup(asking)))
    require_gradable_answers(setup := build_setup(recipe_of(reward__correctness="math", task__train="some.jsonl")))
    assert [(each.id, each.severity) for each in check_word_answers(setup)] == [("bad-reference", "critical")]


@pytest.mark.parametrize("column", ["", "question"])
def test_the_prompts_column_is_passed_on_and_changes_no_hash(recipe_of, column):
    changes = {"task__train": "words.jsonl", "task__eval": "some.jsonl", "task__prompt_column": column}
    setup = build_setup(recipe_of(reward__correctness="own.py:asked", **changes))
    compute_rewards(setup, [episode := synthetic_episode(setup, setup.problems[0], "1")], auxiliary=True)
    assert episode.reward == len("Where 0?")
    assert columns_hash(setup.problems) == digest(['{"answer": "Paris"}', '{"answer": "New York"}'])


def test_check_scores_each_source_and_does_not_take_a_continuous_reward_for_binary(recipe_of, capsys):
    sources = ["train.jsonl", {"data": "train.jsonl", "name": "other"}]
    report = check(recipe_of(task__train=sources, reward__correctness="own.py:five", rollout__group_size=3), prompts=8)
    assert "binary-reward" not in [each.id for each in report.findings]
    assert {name: each.groups for name, each in report.sampled.sources.items()} == {"train": 4, "other": 4}
    show_preflight(report, "recipe", None)
    assert f"other: {report.sampled.sources['other'].score.mean:.3f}" in capsys.readouterr().out
