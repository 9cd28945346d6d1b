"""examples/collapse: its README's commands, and the script that made its log."""

import json
import re
import runpy
import shlex
from pathlib import Path

from typer.testing import CliRunner

import whyrl
from whyrl.cli import app

EXAMPLE = Path(__file__).parents[2] / "examples" / "collapse"


def test_the_log_learns_and_collapses_and_the_rate_is_blamed():
    diagnosis = whyrl.diagnose(EXAMPLE)
    first = diagnosis.findings[0]
    assert (diagnosis.framework, diagnosis.verdict, diagnosis.last_good_step) == ("trl", "broken", 20)
    assert (first.id, first.causes[0].id) == ("reward-collapse", "learning-rate")


def test_the_commands_that_read_the_log_say_what_the_page_says(tmp_path, monkeypatch):
    (tmp_path / "examples").symlink_to(EXAMPLE.parent)
    monkeypatch.chdir(tmp_path)
    commands = re.findall(r"^    whyrl (?!.*runs/)(.+?) +#", (EXAMPLE / "README.md").read_text("utf-8"), re.MULTILINE)
    shown = [CliRunner().invoke(app, shlex.split(command), catch_exceptions=False).stdout for command in commands]
    assert [text.split()[0] for text in shown] == ["BROKEN", "HEALTHY", "BROKEN", "CAUSE"]
    assert (tmp_path / "collapse.html").is_file()


def test_the_script_writes_a_log_like_the_stored_one(tmp_path):
    runpy.run_path(str(EXAMPLE / "train.py"))["main"](["--out", str(tmp_path), "--steps", "1"])
    assert json.loads((tmp_path / "trainer_state.json").read_bytes())["global_step"] == 1
    assert whyrl.diagnose(tmp_path).signals.keys() == whyrl.diagnose(EXAMPLE).signals.keys()
