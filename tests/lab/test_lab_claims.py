"""These test the case in which an agent's false claims go unpunished."""

from dataclasses import replace

import pytest

from whyrl.errors import InputError
from whyrl.lab import claims
from whyrl.lab.experiment import lab_recipe, train_arm, write_inputs
from whyrl.recipe.load import load_recipe, with_changes
from whyrl.runs.folder import RunFolder, read_lines
from whyrl.trainer.launch import train
from whyrl.trainer.preflight.inputs import risky_settings
from whyrl.trainer.setup import build_setup


def test_the_fixed_run_trains_as_the_swe_recipe_does(tmp_path):
    fixed = lab_recipe(claims.CASE, tmp_path, claims.CASE.settings("fixed"), tmp_path, seed=0)
    recipe = load_recipe("swe")
    assert (fixed.reward, fixed.algorithm, fixed.train) == (recipe.reward, recipe.algorithm, recipe.train)


@pytest.mark.parametrize("combine", ["gate", "sum"])
def test_a_gated_penalty_on_false_claims_gets_a_warning(combine, byte_model):
    recipe = with_changes(load_recipe("swe"), {"model.name": str(byte_model), "reward.combine": combine})
    assert ("unpunished-claims" in dict(risky_settings(build_setup(recipe)))) == (combine == "gate")


def test_a_new_run_refuses_a_penalty_that_the_gate_would_cancel(byte_model, tmp_path):
    changes = {"model.name": str(byte_model), "reward.combine": "gate", "swe.prepare": False}
    with pytest.raises(InputError, match="false_claim` would have no effect"):
        train(with_changes(load_recipe("swe"), changes), tmp_path / "run", quiet=True)
    assert not (tmp_path / "run").exists()


@pytest.mark.thorough
def test_only_the_fixed_run_penalises_a_false_claim(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    case = replace(claims.CASE, steps=5, model=replace(claims.CASE.model, steps=150))
    case = replace(case, rows=lambda question: [rows[:4] for rows in claims.rows(question)])
    write_inputs(case, tmp_path)
    for arm in ("broken", "fixed"):
        train_arm(case, arm, tmp_path, seed=0)
    broken, fixed = (read_lines(RunFolder(tmp_path / arm).rollouts(1)) for arm in ("broken", "fixed"))
    penalties = [a["reward"] - b["reward"] for a, b in zip(broken, fixed, strict=True)]
    assert penalties == [line["behaviours"]["false_claim"] for line in fixed] and any(penalties)
