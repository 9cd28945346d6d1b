"""Test the stored log in examples/collapse, and the script that made it."""

import json
import runpy
from pathlib import Path

import pytest
from typer.testing import CliRunner

import whyrl
from whyrl.cli import app

EXAMPLE = Path(__file__).parents[2] / "examples" / "collapse"


def test_the_run_collapses_and_the_learning_rate_is_blamed():
    diagnosis = whyrl.diagnose(EXAMPLE)
    first = diagnosis.findings[0]
    assert (diagnosis.framework, diagnosis.verdict, diagnosis.last_good_step) == ("trl", "broken", 20)
    assert (first.id, first.causes[0].id) == ("reward-collapse", "learning-rate")


def test_the_run_is_healthy_at_step_20_and_broken_at_step_30():
    for step, verdict in ((20, "healthy"), (30, "broken")):
        printed = CliRunner().invoke(app, ["doctor", str(EXAMPLE), "--until", str(step), "--json"]).stdout
        assert json.loads(printed)["runs"][0]["verdict"] == verdict


@pytest.mark.slow
def test_the_script_writes_a_log_like_the_stored_one(tmp_path):
    runpy.run_path(str(EXAMPLE / "train.py"))["main"](["--out", str(tmp_path), "--steps", "1"])
    assert json.loads((tmp_path / "trainer_state.json").read_bytes())["global_step"] == 1
    assert whyrl.diagnose(tmp_path).signals.keys() == whyrl.diagnose(EXAMPLE).signals.keys()
