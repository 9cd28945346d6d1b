"""A detector is added to a copy of the package by writing one source file and one catalogue entry."""

import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

import whyrl

DETECTOR = """
from whyrl.doctor.causes.evidence import level
from whyrl.doctor.causes.rules import STRONG, Rule
from whyrl.doctor.detectors.registry import Stage, detector
from whyrl.doctor.diagnosis import Finding

RULES = [Rule("resume-state", STRONG, level("lr", lambda lr: lr > 0, at="start"))]


@detector("lr-zero", Stage.UPDATE, needs=["lr"], rules=RULES)
def detect_lr_zero(signals, regressed_at):
    if (lr := signals["lr"]) and lr.end == 0:
        yield Finding("lr-zero", "warning", int(lr.steps[lr.values == 0][0]), "The learning rate is 0.")
"""
ENTRY = """
[lr-zero]
title = "The learning rate is zero"
seen_in = "loss, KL, gradient"
summary = "The weights cannot change."
mechanism = "Each update is scaled by the learning rate."
check = "Plot it."
fix = "Check the schedule."
causes = ["version-drift", "learning-rate"]
evidence = "derived"
sources = []
described_as = ["lr is zero"]
"""


@pytest.fixture(scope="module")
def python(tmp_path_factory):
    """Return a function that runs Python on the extended copy, and returns what it printed."""
    root = tmp_path_factory.mktemp("extended")
    doctor = shutil.copytree(Path(whyrl.__file__).parent, root / "whyrl") / "doctor"
    (doctor / "detectors/schedule.py").write_text(DETECTOR)
    with (doctor / "catalogue/symptoms.toml").open("a") as symptoms:
        symptoms.write(ENTRY)
    options = {"env": os.environ | {"PYTHONPATH": str(root)}, "stdout": subprocess.PIPE, "encoding": "utf-8"}
    return lambda *arguments: subprocess.run([sys.executable, *arguments], **options).stdout


def diagnose(python, log, rows):
    log.write_text(
        "".join(json.dumps({"step": step, "reward": step / 50} | row) + "\n" for step, row in enumerate(rows))
    )
    return json.loads(python("-m", "whyrl", "doctor", str(log), "--json"))["runs"][0]


@pytest.mark.parametrize(
    ("first_lr", "causes"),
    [(0, ["version-drift", "learning-rate"]), (1e-6, ["resume-state", "version-drift", "learning-rate"])],
    ids=["no rule fires", "its own rule fires"],
)
def test_its_causes_are_ranked_by_the_catalogue_and_by_its_rules(python, tmp_path, first_lr, causes):
    diagnosis = diagnose(python, tmp_path / "log.jsonl", [{"lr": first_lr}] * 10 + [{"lr": 0}] * 20)
    assert diagnosis["summary"].startswith("The learning rate is zero")
    assert [cause["id"] for cause in diagnosis["findings"][0]["causes"]] == causes


def test_a_log_without_its_signal_lists_it_as_unchecked(python, tmp_path):
    assert {"id": "lr-zero", "needs": "lr"} in diagnose(python, tmp_path / "log.jsonl", [{}] * 30)["unchecked"]


def test_the_catalogue_page_indexes_and_describes_it(python):
    script = str(Path(__file__).parents[2] / "scripts/catalogue_page.py")
    page = python("-X", "utf8", "-c", f"import runpy; print(runpy.run_path({script!r})['page']())")
    assert "| The learning rate is zero | [lr-zero](#lr-zero) |" in page
    assert "### lr-zero" in page
