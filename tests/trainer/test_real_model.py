"""This test trains the quickstart's model for one step, through the command line."""

import json
import re

import pytest
from runs_on_disk import lines
from typer.testing import CliRunner

from whyrl.cli import app
from whyrl.runs.folder import RunFolder


@pytest.mark.real_model
def test_a_quickstart_step_takes_the_fast_path_and_agrees_with_its_sampler(tmp_path):
    sizes = ["train.steps=1", "rollout.prompts=2", "eval.limit=4", "model.lora_rank=4"]
    command = ["train", "quickstart", "--out", str(tmp_path / "run"), "--json", *(f"--set={size}" for size in sizes)]
    result = CliRunner().invoke(app, command, catch_exceptions=False)
    assert json.loads(result.stdout)["evals"]["heldout"]["n"] == 4
    assert re.fullmatch(r"[0-9a-f]{40}", RunFolder(tmp_path / "run").read_manifest()["model"]["revision"])
    assert "training" in result.stderr and "stock path" not in result.stderr
    step = lines(tmp_path / "run/metrics.jsonl")[1]
    assert step["mismatch"] < 0.05
    assert 0.3 < step["entropy"] < 3
