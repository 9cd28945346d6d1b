"""These test the case `routing-drift`, in which many updates on one rollout change a mixture of experts' routes."""

import json
from itertools import combinations
from statistics import fmean

import pytest
from safetensors.torch import load_file
from typer.testing import CliRunner

from whyrl.cli import app
from whyrl.lab import lookup
from whyrl.runs.folder import RunFolder, read_lines


def test_sft_training_and_heldout_share_no_prompt():
    sets = [{row["prompt"] for row in rows} for rows in (*lookup.rows(""), lookup.files()["sft.jsonl"])]
    assert sorted(map(len, sets)) == sorted(lookup.SIZES.values())
    assert not any(a & b for a, b in combinations(sets, 2))


def test_the_sft_data_leaves_room_for_rl():
    answers = (lookup.problem(digits)["answer"] for digits in lookup.split()["sft"])
    shown = (row["completion"] for row in lookup.files()["sft.jsonl"])
    assert fmean(map(str.__eq__, answers, shown)) == pytest.approx(0.6, abs=0.02)


@pytest.mark.thorough
def test_frozen_routers_keep_their_weights_flip_fewer_routes_and_earn_more_reward(tmp_path):
    shown = CliRunner().invoke(app, ["lab", "routing-drift", "--out", str(tmp_path), "--json"])
    assert json.loads(shown.stdout)["injected"] is False

    def mean(arm, name):
        return fmean(row[name] for row in read_lines(RunFolder(tmp_path / arm).metrics)[1:])

    def routers(run):
        weights = load_file(tmp_path / run / "model/model.safetensors")
        return [weights[name].tolist() for name in sorted(weights) if name.endswith(".gate.weight")]

    assert routers("fixed") == routers("first-stage") != routers("broken")
    assert mean("broken", "router/flips") > max(0.1, mean("fixed", "router/flips"))
    assert mean("fixed", "reward") > mean("broken", "reward") + 0.05
