"""These tests run the guard on a tiny run whose weights are corrupted midway, while its learning rate is high."""

import itertools
import json
from dataclasses import replace
from types import SimpleNamespace

import collapse
import pytest
import quirky_rollouts
import tiny
import torch
from collapse import RATE, wreck
from runs_on_disk import assert_same_run, killed_at, lines, log, run, scripted_doctor

from whyrl.doctor.diagnose import diagnose_run
from whyrl.doctor.diagnosis import Diagnosis, Finding, RankedCause
from whyrl.doctor.experiment.candidates import REMEDIES
from whyrl.doctor.verdict import reason_to_stop
from whyrl.recipe.load import build_recipe, with_changes
from whyrl.runs import Run
from whyrl.runs.folder import RunFolder, write_document, write_lines
from whyrl.runs.records import read_interventions, read_result
from whyrl.trainer.guard import guard as guard_module
from whyrl.trainer.guard.remedies import choose_remedy

WRECKED_AT = 17


def interventions(folder):
    return read_interventions(RunFolder(folder))


def diagnosis_of(*findings):
    return Diagnosis("run", "whyrl", "broken", "rollback", 5, "", [], {}, list(findings), [])


def critical(symptom):
    return Finding(symptom, "critical", 6, "")


def remedy_for(cause, probability=0.9, direction="high", **settings):
    causes = [RankedCause(cause, "", "", "", probability=probability, direction=direction)]
    causes.append(RankedCause("learning-rate", "", "", "", probability=0.05))
    diagnosis = replace(diagnosis_of(critical("reward-collapse")), causes=causes)
    return choose_remedy(diagnosis, build_recipe(tiny.tables("model", **settings), "test"), None)


@pytest.fixture
def recipe(tiny_model, tmp_path):
    return collapse.write_recipe(tmp_path, tiny_model(), train__checkpoint_every=4)


def test_warn_leaves_training_unchanged_but_exports_the_last_good_checkpoint(recipe, tmp_path):
    result = run(recipe, tmp_path / "warn", fault=wreck)
    run(recipe, tmp_path / "off", "guard.mode=off", fault=wreck)
    assert log(tmp_path / "warn") == log(tmp_path / "off")
    assert [read_result(RunFolder(tmp_path / mode)).model_step for mode in ("warn", "off")] == [16, 34]
    assert RunFolder(tmp_path / "off").steps("checkpoints") == [32, 34]
    assert RunFolder(tmp_path / "warn").steps("checkpoints")[-3:] == [16, 32, 34]
    assert (result.verdict, result.halted) == ("broken", False)
    assert "reward-collapse" in (tmp_path / "warn/postmortem.md").read_text()


def test_stop_halts_and_the_user_can_overrule_it(recipe, tmp_path):
    out = tmp_path / "run"
    result = run(recipe, out, "guard.mode=stop", fault=wreck)
    assert result.halted
    assert WRECKED_AT < result.step < 30
    assert interventions(out)[-1].back_to == 16
    assert {16, result.step} <= set(RunFolder(out).steps("checkpoints"))
    assert (out / "postmortem.md").exists()
    assert read_result(RunFolder(out)).model_step == 16
    assert result.evals["heldout"].verdict == "better"
    assert run(recipe, out, "guard.mode=stop", resume=True, fault=wreck) == result
    assert run(recipe, out, "guard.mode=warn", resume=True, fault=wreck).step == 34


def test_recover_rolls_back_changes_one_setting_and_keeps_the_abandoned_steps(recipe, tmp_path):
    out = tmp_path / "run"
    result = run(recipe, out, "guard.mode=recover", fault=wreck)
    (rollback,) = interventions(out)
    assert (rollback.back_to, rollback.after) == (16, {"train.lr": 3e-4})
    assert (result.verdict, result.evals["heldout"].delta > 0.3) == ("healthy", True)
    assert [row["lr"] for row in log(out)[1:]] == [RATE] * 16 + [3e-4] * 18
    assert log(out / "abandoned/1")[:17] == log(out)[:17]
    assert log(out / "abandoned/1")[-1]["step"] == rollback.step
    assert RunFolder(out / "abandoned/1").steps("rollouts") == list(range(17, rollback.step + 1))


def test_a_healthy_run_is_left_alone(recipe, tmp_path):
    assert run(recipe, tmp_path / "guarded", "guard.mode=recover", "train.steps=20").rollbacks == 0
    run(recipe, tmp_path / "off", "guard.mode=off", "train.steps=20")
    assert_same_run(tmp_path / "guarded", tmp_path / "off")
    assert not (tmp_path / "guarded/postmortem.md").exists()


@pytest.fixture
def short_recipe(tiny_model, tmp_path, monkeypatch):
    monkeypatch.setattr(guard_module.Guard, "diagnose", guard_module.Guard.diagnose)  # This restores it afterwards.
    return tiny.write_recipe(tmp_path, tiny_model(), train__steps=4, train__checkpoint_every=2, guard__mode="recover")


def test_each_stated_cause_is_fixed_and_a_longer_cap_is_not_counted_as_gain(short_recipe, tmp_path):
    assert run(short_recipe, tmp_path / "run", fault=scripted_doctor).rollbacks == 2
    assert [each.cause for each in interventions(tmp_path / "run")] == ["weak-kl-anchor", "length-cap"]
    assert log(tmp_path / "run")[3]["kl"] > 1e-4  # The KL reference is the initial model, not the checkpoint.
    before, after = (lines(tmp_path / "run/evals" / when / "heldout.jsonl")[0] for when in ("before", "after"))
    assert before["method"] == after["method"]
    assert after["method"]["max_tokens"] == 16


def test_the_guard_stops_the_run_after_max_recoveries(short_recipe, tmp_path):
    assert run(short_recipe, tmp_path / "run", "guard.max_recoveries=1", fault=scripted_doctor).halted
    assert [each.action for each in interventions(tmp_path / "run")] == ["rollback", "stop"]
    assert "max_recoveries" in interventions(tmp_path / "run")[-1].reason


@pytest.mark.parametrize("stride", [4, pytest.param(2, marks=pytest.mark.thorough)])
def test_a_run_killed_around_a_recovery_resumes_exactly(short_recipe, tmp_path, stride):
    run(short_recipe, tmp_path / "whole", fault=scripted_doctor)
    interrupted = 0
    for flushes in itertools.count(20, stride):
        out = tmp_path / str(flushes)
        if not killed_at(short_recipe, out, flushes, scripted_doctor):
            break
        interrupted += not all(each.done for each in interventions(out))
        run(short_recipe, out, resume=True, fault=scripted_doctor)
        assert_same_run(out, tmp_path / "whole")
        assert json.loads((out / "guard.json").read_text()) == json.loads((tmp_path / "whole/guard.json").read_text())
        assert log(out / "abandoned/2") == log(tmp_path / "whole/abandoned/2")
    assert interrupted >= 1


def test_a_gradient_that_is_not_finite_never_reaches_the_weights(recipe, tmp_path):
    def fault(trainer):
        trainer.learner.weights["model.norm.weight"].register_hook(lambda gradient: gradient * torch.nan)

    assert run(recipe, tmp_path / "run", "guard.mode=stop", fault=fault).halted
    assert interventions(tmp_path / "run")[-1].symptom == "non-finite"
    assert all(row["grad_norm"] == "nan" and row["mismatch"] < 1e-4 for row in log(tmp_path / "run")[1:])


def test_low_entropy_alone_never_stops_a_run():
    entropy, zero_variance = critical("entropy-collapse"), critical("no-reward-variance")
    assert reason_to_stop(diagnosis_of(entropy)) is None
    assert reason_to_stop(diagnosis_of(entropy, zero_variance)) == zero_variance


def test_the_reason_to_stop_is_the_reward_collapse_and_not_its_precursor():
    lengths, reward_collapse = critical("length-explosion"), critical("reward-collapse")
    assert reason_to_stop(diagnosis_of(lengths, reward_collapse)) == reward_collapse


@pytest.mark.parametrize("cause", ["ungated-auxiliary", "reward-false-negative", "task-too-hard", "stale-weights"])
def test_the_guard_stops_when_only_the_user_can_fix_the_cause(cause):
    remedy = remedy_for(cause)
    assert (remedy.cause, remedy.change, bool(remedy.refusal)) == (cause, {}, True)


@pytest.mark.parametrize("cause", ["turn-cap", "gspo-clip", "kl-estimator"])
def test_no_recovery_is_spent_on_a_setting_that_has_no_effect(cause):
    remedy = remedy_for(cause)
    assert (remedy.cause, remedy.change, bool(remedy.refusal)) == (cause, {}, True)


def test_a_setting_is_changed_only_for_a_stated_cause():
    assert remedy_for("weight-decay", 0.6, train__weight_decay=50).change == {"train.weight_decay": 0}
    guess = remedy_for("weight-decay", 0.59, train__weight_decay=50)
    assert (guess.cause, guess.change) == (None, {})
    assert "weight-decay (59%), learning-rate (5%)" in guess.refusal


def test_a_learning_rate_that_is_too_low_is_not_lowered():
    assert remedy_for("learning-rate").change == {"train.lr": 1e-4}
    assert remedy_for("learning-rate", direction="low").change == {}


def test_no_remedy_touches_the_reward_or_the_data():
    recipe = build_recipe(tiny.tables("model", algorithm__epochs=4), "test")
    for remedy in REMEDIES.values():
        changed = with_changes(recipe, remedy(recipe.flat()))
        assert (changed.task, changed.reward) == (recipe.task, recipe.reward)


def test_a_rewarded_pattern_is_printed_once_and_bears_on_no_decision(tmp_path):
    def write(folder, step, rows):
        records = (row | {"group": row["prompt"], "reward": sum(row["rewards"].values())} for row in rows)
        write_lines(RunFolder(folder).rollouts(step), records)

    (tmp_path / "rollouts").mkdir()
    folder, printed = RunFolder(quirky_rollouts.write_run(tmp_path, write)), []
    write_document(folder.manifest, {})
    guard = guard_module.Guard(folder, SimpleNamespace(finding=printed.append), None)
    run = Run.of_rows("run", "whyrl", [{"step": step, "reward": step / 20} for step in range(1, 21)])
    guard.diagnose(run.until(19))
    assert not printed  # Mining is not due.
    assert guard.diagnose(run) == guard.diagnose(run) == diagnose_run(run)
    assert [(each.id, each.severity) for each in printed] == [("rewarded-pattern", "warning")]
