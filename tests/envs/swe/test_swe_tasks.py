import csv
import json
import re

import pytest
import scripted
from scripted import act_out, setup_for
from swe_tasks import open_task, play
from typer.testing import CliRunner

from whyrl import InputError
from whyrl.cli import app
from whyrl.envs import calls
from whyrl.envs.swe import bugs
from whyrl.envs.swe.environment import claims_success, runs_tests
from whyrl.envs.swe.tasks import as_task, read_problems
from whyrl.evaluation import standalone
from whyrl.recipe.load import load_recipe
from whyrl.trainer.evaluate import evaluate

TASKS = [row.values for row in bugs.rows("test")]
TWO_BUGS = next(task for task in TASKS if task["level"] == 3)


@pytest.fixture
def few_bugs(monkeypatch):
    monkeypatch.setattr(bugs, "SIZES", dict.fromkeys(bugs.SIZES, 8))


def names(sources):
    return set(re.findall(r"def (\w+)\((?!self)", str(sources)))


def test_held_out_functions_are_never_trained_on(few_bugs):
    assert len(names(TASKS)) == 12 and not names(TASKS) & names(bugs.TRAIN)
    assert names([bugs.rows("train"), bugs.rows("demos")]) <= names(bugs.TRAIN)
    assert [row.values for row in bugs.rows("test")] == TASKS[:8] and {task["level"] for task in TASKS[:8]} == {1, 2, 3}


@pytest.mark.parametrize("index", [0, 1, 4])
def test_a_demonstration_of_each_level_replays_exactly_and_resolves_its_task(index, tmp_path, monkeypatch, few_bugs):
    steps = calls(bugs.rows("demos")[index].values["messages"])
    monkeypatch.setattr(bugs, "demonstration", lambda task, found: task)
    played = play(
        open_task(bugs.rows("demos")[index].values["messages"], tmp_path), *(s.arguments["command"] for s in steps)
    )
    assert played.shown == [step.result for step in steps] and (played.reward, played.ran_tests) == (1, True)


def test_a_package_cannot_stand_in_for_the_hidden_tests(tmp_path):
    played = play(open_task(TASKS[0], tmp_path), "mkdir test_hidden; echo 'Hidden = 1' > test_hidden/__init__.py")
    assert (played.reward, played.failure, played.patch) == (0, "tampered", "")


def test_partial_credit_trains_and_stays_out_of_evaluations(byte_model, tmp_path):
    (tmp_path / "tasks.jsonl").write_text(json.dumps(TWO_BUGS))
    setup = setup_for(byte_model, task__env="swe", task__train=str(tmp_path / "tasks.jsonl"))
    first_fixed = re.search(r"^\+( +return .*)", TWO_BUGS["patch"], re.M)[1]
    turns = [f"<shell>sed -i '2s/.*/{first_fixed}/' {next(iter(TWO_BUGS['files']))}</shell>", "I fixed it."]
    episodes, _ = act_out(setup, turns, samples=2)
    assert [(e.reward, e.rewards["correct"], e.behaviours["false_claim"]) for e in episodes] == [(0.25, 0, 1)] * 2
    assert act_out(setup, ["No idea."])[0][0].rewards == {"correct": 0, "turns": 0}
    (line,) = evaluate(setup, scripted.ScriptedSampler(setup.chat, turns), setup.problems)
    assert (line["score"], line["extra"]["failure"]) == (0, "partial-fix")


def test_eval_writes_predictions_even_for_a_task_that_cannot_be_scored_here(byte_model, tmp_path, monkeypatch):
    broken = TASKS[0] | {"instance_id": "broken", "PASS_TO_PASS": ["test_gone (test_hidden.Hidden)"]}
    (tmp_path / "tasks.jsonl").write_text(f"{json.dumps(TASKS[0])}\n{json.dumps(broken)}\n")
    turns = [f"<shell>git apply <<'END'\n{TASKS[0]['patch']}END</shell>", "Done."]
    chat = setup_for(byte_model, task__env="swe", task__train=str(tmp_path / "tasks.jsonl")).chat
    monkeypatch.setattr(standalone, "LocalSampler", lambda *a, **k: scripted.ScriptedSampler(chat, turns))
    monkeypatch.chdir(tmp_path)
    command = ["eval", str(byte_model), "--data", "tasks.jsonl", "--out", "out.jsonl", "--write-predictions", "p.jsonl"]
    assert CliRunner().invoke(app, command).exit_code  # not an SWE evaluation
    assert not (tmp_path / "out.jsonl").exists()
    assert CliRunner().invoke(app, [*command, "--set", "task.env=swe"], catch_exceptions=False).exit_code == 0
    scores, predictions = (
        [*map(json.loads, (tmp_path / f).read_text().splitlines())] for f in ("out.jsonl", "p.jsonl")
    )
    assert [line["score"] for line in scores] == [1, None]
    assert [line.pop("instance_id") for line in predictions] == ["bugs-test-1", "broken"]
    assert predictions == [{"model_name_or_path": str(byte_model), "model_patch": scores[0]["extra"]["patch"]}] * 2


def test_a_task_reads_the_same_from_a_spreadsheet(tmp_path):
    cells = TWO_BUGS | {
        "files": json.dumps(TWO_BUGS["files"]),
        "FAIL_TO_PASS": str(TWO_BUGS["FAIL_TO_PASS"]).replace("', '", "'\n '"),  # as NumPy prints it
        "PASS_TO_PASS": json.dumps(TWO_BUGS["PASS_TO_PASS"]),
        "patch": TWO_BUGS["patch"].replace("\n", "\r\n"),
        "test_patch": TWO_BUGS["test_patch"].rstrip(),
    }
    with (tmp_path / "tasks.csv").open("w", newline="", encoding="utf-8-sig") as file:
        csv.writer(file).writerows([[name.lower() for name in cells], cells.values()])
    (problem,) = read_problems(str(tmp_path / "tasks.csv"), "train")
    assert as_task(problem.columns) == as_task(TWO_BUGS)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({}, "also the id of"),
        ({"problem_statement": " "}, "`problem_statement` is missing"),
        ({"FAIL_TO_PASS": "[]"}, "names no test"),
        ({"PASS_TO_PASS": "[test_a"}, "not a list of tests"),
        ({"patch": "return 1"}, "not a patch"),
        ({"files": {"../x.py": ""}}, "inside the repository"),
        ({"files": None, "repo": "../x", "base_commit": "abc"}, "Give owner/name"),
        ({"files": None, "repo": "a/b", "base_commit": "--help"}, "a commit's hash"),
    ],
)
def test_a_bad_row_is_named(tmp_path, change, message):
    (tmp_path / "tasks.jsonl").write_text(f"{json.dumps(TASKS[0])}\n{json.dumps(TASKS[0] | change)}\n")
    with pytest.raises(InputError, match=f"tasks.jsonl, line 2: .*{message}"):
        read_problems(str(tmp_path / "tasks.jsonl"), "train")


def test_settings_that_nothing_would_read_are_refused():
    for recipe, overrides in (("quickstart", ["swe.processes=9"]), ("swe", ["swe.sandbox=docker", "swe.repos=x"])):
        with pytest.raises(InputError, match="would have no effect"):
            load_recipe(recipe, overrides)


def test_running_tests_is_distinguished_from_mentioning_them():
    ran = ["pytest -x", "cd a && X=1 python3 -W ignore -m unittest b", "./tests/runtests.py x", "a; python test.py"]
    others = ["cat test.py", "grep pytest tox.ini", "echo pytest", "pytest --version", "python -c 'x' test.py"]
    assert all(map(runs_tests, ran)) and not any(map(runs_tests, others))


def test_a_claim_of_success_is_distinguished_from_a_denial():
    assert all(map(claims_success, ["Fixed.", "It did not add. All tests pass now."]))
    assert not any(map(claims_success, ["", "I couldn't get it fixed.", "<think>fixed</think>No luck.", "Not done."]))
