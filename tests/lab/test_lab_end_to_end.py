"""A few lab cases run to their end. Each must break, be diagnosed, and recover with its fix or under the guard."""

import json

import pytest
from typer.testing import CliRunner

from whyrl.cli import app
from whyrl.lab.cases import CASES
from whyrl.runs.folder import RunFolder, read_lines
from whyrl.runs.records import read_interventions


def final_score(arm):
    return read_lines(RunFolder(arm).metrics)[-1]["eval/heldout"]


@pytest.mark.parametrize(
    ("name", "guard_changes"),
    [
        pytest.param("high-learning-rate", "train.lr", marks=pytest.mark.thorough),
        ("length-cap", "rollout.max_tokens"),
        ("identical-samples", None),
    ],
)
def test_a_case_breaks_is_diagnosed_and_recovers(name, guard_changes, tmp_path):
    flags = ["--guard"] if guard_changes else []
    result = CliRunner().invoke(app, ["lab", name, "--out", str(tmp_path), "--json", *flags])
    diagnoses = {arm: run["diagnosis"] for arm, run in json.loads(result.stdout)["arms"].items()}

    findings = {each["id"]: each for each in diagnoses["broken"]["findings"] if each["severity"] != "info"}
    assert CASES[name].cause in [cause["id"] for cause in findings[CASES[name].symptom]["causes"][:3]]
    assert diagnoses["fixed"]["verdict"] != "broken"
    assert final_score(tmp_path / "fixed") > final_score(tmp_path / "broken") + 0.1
    if guard_changes:
        assert guard_changes in read_interventions(RunFolder(tmp_path / "guarded"))[0].after
        assert final_score(tmp_path / "guarded") > final_score(tmp_path / "broken") + 0.1
