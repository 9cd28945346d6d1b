"""A difference in scores is called a gain only if no known confound could explain it."""

import json

import pytest
import tiny
from runs_on_disk import lines, log, run
from typer.testing import CliRunner

import whyrl
from whyrl.cli import app
from whyrl.envs.problems import Problem
from whyrl.evaluation.standalone import summarize_scores
from whyrl.recipe.load import load_recipe
from whyrl.runs.gains import compare_models
from whyrl.runs.measurement import Measurement
from whyrl.trainer.console import format_gain
from whyrl.trainer.evaluate import match_references
from whyrl.trainer.preflight.findings import to_records
from whyrl.trainer.preflight.gates import run_quick_checks
from whyrl.trainer.result import compute_gain
from whyrl.trainer.rollout.episode import Episode
from whyrl.trainer.setup import build_setup


def records(scores, prompt=lambda index: f"question {index}", **columns):
    base = {"method": {}, "truncated": False, "no_answer": None, "tokens": 1}
    return [
        base | {"id": str(i), "prompt": prompt(i), "score": score} | {key: cells[i] for key, cells in columns.items()}
        for i, score in enumerate(scores)
    ]


def measurement(*args, **kwargs):
    return Measurement.of_records(records(*args, **kwargs))


def first(count, of=100, yes=1, no=0):
    """Return `of` values, of which the first `count` are `yes` and the rest are `no`."""
    return [yes] * count + [no] * (of - count)


def cli(*args):
    return json.loads(CliRunner().invoke(app, [*map(str, args), "--json"]).stdout)


def run_compare(tmp_path, before, after, *flags):
    for name, rows in (("a", before), ("b", after)):
        (tmp_path / f"{name}.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    return cli("compare", tmp_path / "a.jsonl", tmp_path / "b.jsonl", *flags)


def test_a_repeated_problem_is_one_item(tmp_path):
    before, after = (records([int(i % 10 < right) for i in range(320)], lambda i: f"q{i % 10}") for right in (4, 5))
    result = run_compare(tmp_path, before, after)
    assert (result["n"], result["verdict"], result["means"]) == (10, "unresolved", [0.4, 0.5])
    assert summarize_scores(after).items == summarize_scores(after).score.n == 10
    assert run_compare(tmp_path, before, after, "--id", "id")["n"] == 320


def test_repeats_in_another_programs_file_are_one_item_too(tmp_path):
    def rows(right):
        return [{"id": i, "prompt": f"q{min(i, 30)}", "score": int(right and i >= 30)} for i in range(50)]

    result = run_compare(tmp_path, rows(False), rows(True))
    assert (result["n"], result["verdict"]) == (31, "unresolved")


def test_an_environments_problems_may_share_a_prompt():
    rows = [row | {"method": {"environment": "game"}} for row in records(first(3, of=6), lambda _: "Guess.")]
    rows[5]["repeat_of"] = "0"
    assert Measurement.of_records(rows).scores == {"0": [1, 0], "1": [1], "2": [1], "3": [0], "4": [0]}


def test_a_grader_that_fails_on_wrong_answers_does_not_give_full_marks():
    result = summarize_scores(records(first(61, no=None)))
    assert (result.score.mean, result.score.high, result.score.n) == (0.61, 1, 100)
    assert (result.pass_at_k[1].mean, result.pass_at_k[1].high) == (0.61, 1)


def test_failures_that_turn_into_unscored_samples_are_not_a_gain():
    change = compare_models(measurement(first(20)), measurement(first(20, no=None)))
    assert (change.verdict, change.means, change.unscored) == ("unresolved", (0.2, 0.2), (0, 0.8))


def test_an_outage_during_one_evaluation_is_neither_gain_nor_loss():
    complete, with_outage = measurement(first(90)), measurement(first(40, no=None))
    for change in (compare_models(with_outage, complete), compare_models(complete, with_outage)):
        assert change.verdict == "unresolved"
        assert "unscored" in change.confounds[0]


def test_a_few_unscored_samples_do_not_hide_a_gain():
    never_scored = [None] * 30
    change = compare_models(measurement([*first(40), None, *never_scored]), measurement([*first(70), 1, *never_scored]))
    assert (change.verdict, change.n) == ("better", 131)


def test_rewards_of_plus_and_minus_one_are_not_shown_as_percentages():
    before, after = (measurement(first(right, no=-1), acc=first(right)) for right in (55, 68))
    assert format_gain(compute_gain(before, after)).startswith("better, 0.1 to 0.36 on 100 items: +0.26 (")
    assert format_gain(compute_gain(before, after)).endswith("accuracy 55.0% to 68.0%")


@pytest.mark.parametrize(
    ("right_before", "right_after", "verdict"),
    [(45, 0, "unresolved"), (45, 55, "unresolved"), (45, 95, "better"), (1, 0, "better")],
    ids=["all wrong", "mostly wrong", "mostly right", "the references cannot judge the task"],
)
def test_a_gain_in_training_reward_is_unresolved_if_the_references_contradict_it(
    tmp_path, right_before, right_after, verdict
):
    before = records(first(45), matches_reference=first(right_before, yes=True, no=False))
    after = records(first(100), matches_reference=first(right_after, yes=True, no=False))
    result = run_compare(tmp_path, before, after)
    assert (result["verdict"], bool(result["confounds"])) == (verdict, verdict != "better")
    assert compute_gain(*map(Measurement.of_records, (before, after))).verdict == verdict


@pytest.mark.parametrize(
    ("completion", "reference", "expected"),
    [
        ("So the sum is 42.", "42", True),
        ("It is 41.", "42", False),
        ("40 41 42 43 44 45", "42", False),
        ("142", "42", False),
        ('{"sum": 42, "confidence": 0.9}', "42", None),
        ("Paris", "Paris", True),
        ("I would say Paris, on balance.", "Paris", None),
        ("Paris Rome Oslo Bern", "Paris", False),
        ("Rome", "Paris", False),
        ("anything", None, None),
    ],
)
def test_a_completion_fails_to_match_its_reference_only_if_it_is_clearly_wrong(completion, reference, expected):
    answers = [reference, "Rome", "Oslo", "Bern"]
    assert match_references([Episode(Problem("", "", a), 0, [], completion) for a in answers])[0] is expected


@pytest.mark.parametrize(("after", "verdict"), [(first(12, of=400), "unresolved"), (first(40, of=400), "better")])
def test_a_gain_must_hold_without_the_items_that_were_trained_on(after, verdict):
    change = compare_models(measurement([0] * 400), measurement(after, trained_on=first(12, of=400)))
    assert change.verdict == verdict


def write_task(folder, model, reward, **changes):
    recipe = tiny.write_recipe(folder, model, **{"train__steps": 1, "train__lr": 1e-9} | changes)
    (folder / "heldout.jsonl").write_text("".join(json.dumps({"prompt": f"{a}+5=?"}) + "\n" for a in range(20)))
    (folder / "reward.py").write_text(reward)
    return recipe


BY_STEP = "def digits(completions, trainer_state, **_):\n    return [trainer_state.global_step] * len(completions)\n"


def test_an_overlap_found_at_the_start_reaches_every_verdict(tiny_model, tmp_path):
    recipe, out = write_task(tmp_path, tiny_model(), BY_STEP, task__train="heldout.jsonl"), tmp_path / "run"
    result = run(recipe, out)
    assert "eval-overlap" in [finding.id for finding in result.preflight]
    assert (result.evals["heldout"].delta, result.evals["heldout"].verdict) == (1, "unresolved")
    assert "eval-overlap" in cli("compare", out)["confounds"][0]
    assert {"preflight", "gain"} <= set(cli("promote", out)["failed"])
    assert "eval-overlap" in cli("eval", out, "--out", tmp_path / "scores.jsonl")["confounds"][0]
    assert lines(tmp_path / "scores.jsonl")[0]["confounds"]


def test_a_change_in_a_module_that_the_grader_imports_gives_no_gain(tiny_model, tmp_path):
    reward = "def digits(completions, **_):\n    from gain_helper import SCORE\n    return [SCORE] * len(completions)\n"
    recipe, out = write_task(tmp_path, tiny_model(), reward), tmp_path / "run"
    (tmp_path / "gain_helper.py").write_text("SCORE = 0\n")
    assert run(recipe, out).evals["heldout"].delta == 0
    (tmp_path / "gain_helper.py").write_text("SCORE = 1.0\n")
    assert not run(recipe, out, "train.steps=2", resume=True).evals
    assert cli("promote", out)["gates"]["gain"]["status"] == "unmeasured"


def test_a_change_in_a_file_that_the_grader_reads_is_applied_to_the_first_evaluation(tiny_model, tmp_path):
    file = tmp_path / "score.txt"
    reward = f"def digits(completions, **_):\n    return [float(open({str(file)!r}).read())] * len(completions)\n"
    recipe, out = write_task(tmp_path, tiny_model(), reward), tmp_path / "run"
    file.write_text("0")
    run(recipe, out)
    file.write_text("1")
    change = whyrl.train(recipe, out, overrides=["train.steps=2"], resume=True).evals["heldout"]
    assert (change.before, change.after, log(out)[0]["eval/heldout"]) == (1, 1, 1)
    assert lines(out / "evals/before/heldout.jsonl")[0]["first_score"] == 0


@pytest.mark.parametrize(
    ("reward", "grader", "voided"),
    [
        ("flipped", None, True),
        ("flipped", "math", False),
        ("flipped", "graders.py:right", False),
        ("right", "graders.py:flipped", True),
    ],
)
def test_a_faulty_grader_invalidates_only_the_sets_that_it_scores(tiny_model, tmp_path, reward, grader, voided):
    changes = {"reward__correctness": f"graders.py:{reward}"} | ({"eval__grader": grader} if grader else {})
    recipe = tiny.write_recipe(tmp_path, tiny_model(), **changes)
    (tmp_path / "graders.py").write_text(
        "from whyrl.rewards import math_reward as right\n"
        "def flipped(completions, answer):\n"
        "    return [1 - score for score in right(completions, answer=answer)]\n"
    )
    found = to_records(run_quick_checks(build_setup(load_recipe(recipe)), tmp_path / "run"))
    (inverted,) = (each for each in found if "is inverted" in each.evidence)
    assert inverted.invalid_sets == ["heldout"] * voided


RULED_ENVIRONMENT = """
import pathlib, sqlite3
from whyrl.envs import Environment

class Ruled(Environment):
    def __init__(self, problem):
        super().__init__(problem)
        self.database = sqlite3.connect(":memory:")  # It may be used only on the thread that opened it.

    def reward(self, messages):
        least = int(pathlib.Path(__file__).with_name("rule.txt").read_text())
        return self.database.execute("select ? >= ?", (len(messages[-1]["content"]), least)).fetchone()[0]
"""


def test_a_change_in_a_file_that_an_environment_reads_gives_no_gain(tiny_model, tmp_path):
    recipe = tiny.write_recipe(tmp_path, tiny_model(), task__env="env.py:Ruled", rollout__tool_concurrency=1)
    recipe.write_text(recipe.read_text().replace('correctness = "reward.py:digits"', ""))
    (tmp_path / "env.py").write_text(RULED_ENVIRONMENT)
    (tmp_path / "heldout.jsonl").write_text("".join(f'{{"prompt": "{a}+9=?"}}\n' for a in range(10, 40)))
    (tmp_path / "rule.txt").write_text("500")
    assert run(recipe, tmp_path / "run").evals["heldout"].unscored == (0, 0)
    assert not run(recipe, tmp_path / "run", "train.steps=4", resume=True).evals["heldout"].confounds
    (tmp_path / "rule.txt").write_text("1")
    change = run(recipe, tmp_path / "run", "train.steps=5", "reward.function_timeout=9", resume=True).evals["heldout"]
    assert change.after > 0.8 and change.verdict == "unresolved" and "environment relies on" in change.confounds[0]


@pytest.mark.parametrize(("reply", "verdict"), [("same", "unresolved"), ("other", "better")])
def test_a_higher_score_for_the_same_completions_is_not_a_gain(reply, verdict):
    before, after = (
        Measurement.of_records({"id": str(n), "score": score, "completion": text, "method": {}} for n in range(30))
        for score, text in ((0.0, "same"), (1.0, reply))
    )
    assert compare_models(before, after).verdict == verdict


@pytest.mark.parametrize("column", ["input", "messages"])
def test_compare_refuses_repeated_prompts_under_other_column_names(tmp_path, column):
    for name, solved in (("a", 4), ("b", 5)):
        prompts = [f"q{n % 10}" for n in range(320)]
        if column == "messages":
            prompts = [
                [{"role": "user", "content": q}, {"role": "assistant", "content": str(n)}]
                for n, q in enumerate(prompts)
            ]
        rows = [{"id": n, column: prompt, "score": int(n % 10 < solved)} for n, prompt in enumerate(prompts)]
        (tmp_path / f"{name}.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    result = CliRunner().invoke(app, ["compare", str(tmp_path / "a.jsonl"), str(tmp_path / "b.jsonl")])
    assert isinstance(result.exception, whyrl.InputError) and "320 values" in str(result.exception)


def test_final_punctuation_does_not_hide_an_overlap(tiny_model, tmp_path):
    recipe = tiny.write_recipe(tmp_path, tiny_model())
    (tmp_path / "train.jsonl").write_text((tmp_path / "heldout.jsonl").read_text().replace("?", ""))
    findings = run_quick_checks(build_setup(load_recipe(recipe)), tmp_path)
    assert ("eval-overlap", "critical") in [(finding.id, finding.severity) for finding in findings]
