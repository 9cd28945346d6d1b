"""The examples of `whyrl recipes --from` train, once their model and their data are replaced with tiny ones."""

import json
from pathlib import Path

import pytest

import whyrl
from whyrl.recipe.importer.convert import import_config
from whyrl.recipe.importer.render import render
from whyrl.runs.folder import read_lines

EXAMPLES = Path(__file__).parents[2] / "examples/configs"
ROWS = [
    {"prompt": [{"role": "user", "content": f"{a}+1=?"}], "reward_model": {"ground_truth": str(a + 1)}}
    for a in range(8)
]


@pytest.mark.parametrize(
    ("name", "overrides", "rates"),
    [
        ("trl.yaml", [], [0.0, 3e-6]),
        ("verl.sh", ["sampler.engine=local", "rollout.prompts=4", "train.warmup_steps=2"], [0.0, 5e-7]),
    ],
)
def test_an_imported_example_trains(tiny_model, tmp_path, name, overrides, rates):
    (tmp_path / "data.jsonl").write_text("".join(json.dumps(row) + "\n" for row in ROWS))
    (tmp_path / "recipe.toml").write_text(render(import_config(EXAMPLES / name)), encoding="utf-8")
    small = [f"model.name={tiny_model()}", f"task.train={tmp_path}/data.jsonl", "task.eval={}", "train.steps=2"]
    small += ["rollout.max_tokens=8", "model.precision=fp32"]
    whyrl.train(tmp_path / "recipe.toml", tmp_path / "run", overrides=small + overrides)
    rows = [row for row in read_lines(tmp_path / "run/metrics.jsonl") if "lr" in row]
    assert [row["lr"] for row in rows] == pytest.approx(rates)
    assert max(row["mismatch"] for row in rows) < 1e-4
