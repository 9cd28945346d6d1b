"""These tests run the commands of examples/calculator/README.md on the example's own files, with a tiny model."""

import json
import re
import shlex
import shutil
from pathlib import Path

from typer.testing import CliRunner

from whyrl.cli import app
from whyrl.envs import calls, final_reply
from whyrl.envs.problems import load_demonstrations, load_problems

EXAMPLE = Path(__file__).parents[2] / "examples/calculator"
SMALL = ["warm_start.steps=1", "train.steps=2", "rollout.prompts=2", "rollout.max_tokens=4", "eval.limit=4"]


def test_the_readmes_commands_run(byte_model, tmp_path, monkeypatch):
    shutil.copytree(EXAMPLE, tmp_path / "examples/calculator")
    monkeypatch.chdir(tmp_path)
    small = [f"--set={each}" for each in (f"model.name={byte_model}", *SMALL)]
    extra_flags = {"check": [*small, "--limit=2", "--json"], "train": small}
    results = {}
    for line in re.findall(r"^    whyrl (.*)", (EXAMPLE / "README.md").read_text(), re.MULTILINE):
        name, *arguments = shlex.split(line.replace("solved", "cut-off"), comments=True)  # This model solves nothing.
        results[line] = CliRunner().invoke(app, [name, *arguments, *extra_flags.get(name, [])], catch_exceptions=False)
    check, train, compare, audit, show = results.values()
    assert list(json.loads(check.stdout)["seams"].values()) == [True] * 6
    assert [each.exit_code for each in (train, compare, audit, show)] == [0] * 4
    assert "multiply" in audit.stdout and "What is" in show.stdout
    page = (tmp_path / "runs/calculator/report.html").read_text()
    assert "steps 1-2, 24 episodes in 4 groups" in page and "<code>computed</code>" in page
    assert "<h3>behaviour/calls</h3>" in page and 'class="transcript"' in page.partition("What the model wrote")[2]


def test_the_data_is_right_and_no_question_is_asked_twice():
    demonstrations = [each.messages for each in load_demonstrations(str(EXAMPLE / "demos.jsonl"))]
    rows = [(messages[0]["content"], final_reply(messages)) for messages in demonstrations]
    rows += [(messages[0]["content"], call.result) for messages in demonstrations for call in calls(messages)]
    problems = [each for name in ("train", "heldout") for each in load_problems(str(EXAMPLE / f"{name}.jsonl"))]
    rows += [(each.prompt, each.answer) for each in problems]
    for question, answer in rows:
        a, b, product = map(int, re.findall(r"\d+", f"{question} {answer}"))
        assert a * b == product
    assert len(dict(rows)) == len(demonstrations) + len(problems)
