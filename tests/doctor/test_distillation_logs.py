"""A distillation is judged on its KL to the teacher and its held-out scores."""

import numpy as np
import pytest
from drawn_curves import curve, flat, jump, serious
from simulated_runs import run_of

from whyrl.doctor.diagnose import diagnose_run
from whyrl.runs import Sample

FALLING = 2 * np.exp(-np.arange(100) / 40) * flat(1, noise=0.1)
ZERO_VARIANCE = {"reward": flat(0), "reward/correct": flat(0), "zero_variance": flat(1, noise=0), "grad_norm": flat(1)}
GAINED = {0: 0.2, 20: 0.5, 40: 0.6, 60: 0.6}


def levelling(steps, seed=0):
    return curve((1, 2), (10, 0.8), (30, 0.3), (steps, 0.3), noise=0.1, seed=seed)


def findings(curves, **fields):
    return {finding.id: finding for finding in diagnose_run(run_of(curves, **fields)).findings}


@pytest.mark.parametrize(
    "rewards", [{}, ZERO_VARIANCE, ZERO_VARIANCE | {"truncated": flat(0.6), "reward/format": flat(0.2)}]
)
def test_a_falling_kl_is_healthy_whatever_the_reward_and_never_stopped(rewards):
    copies = [Sample(100, f"question {index // 4}", "The same answer as the others. " * 4) for index in range(40)]
    run = run_of({"teacher_kl": FALLING} | rewards, samples=copies)
    diagnosis = diagnose_run(run)
    assert diagnosis.verdict == "healthy"
    assert "no-reward-variance" not in [each.id for each in (*diagnosis.findings, *diagnosis.unchecked)]
    assert not {diagnose_run(run.until(step)).verdict for step in range(5, 100, 5)} & {"broken", "stalled"}


def test_answers_that_are_cut_off_still_learn_from_a_teacher():
    run = run_of(ZERO_VARIANCE | {"teacher_kl": flat(1), "truncated": flat(0.9)}).until(12)
    assert diagnose_run(run).verdict != "broken"


@pytest.mark.parametrize("seed", range(5))
def test_the_plateau_is_dated_and_a_fall_is_not_taken_for_one(seed):
    plateau = findings({"teacher_kl": levelling(80, seed)})["distillation-plateau"]
    assert (plateau.severity, plateau.onset_step) == ("info", pytest.approx(30, abs=8))
    assert "distillation-plateau" not in findings({"teacher_kl": FALLING * flat(1, seed=seed)})


def test_a_long_plateau_is_a_warning_unless_a_score_still_rises():
    plateau = findings({"teacher_kl": levelling(200)})["distillation-plateau"]
    assert (plateau.severity, plateau.causes[0].id) == ("warning", "over-distillation")
    assert "distillation-plateau" not in findings({"teacher_kl": levelling(200), "reward": curve((1, 0.2), (200, 0.7))})


@pytest.mark.parametrize(
    ("curves", "symptom", "cause"),
    [
        (
            {"teacher_kl": levelling(100), "eval/a": GAINED | {80: 0.4, 100: 0.3}},
            "eval-regression",
            "over-distillation",
        ),
        ({"teacher_kl": FALLING, "eval/a": {0: 0.6, 50: 0.4, 100: 0.3}}, "eval-regression", "weak-teacher"),
        ({"teacher_kl": levelling(60), "eval/a": dict.fromkeys(GAINED, 0.3)}, "distillation-plateau", "weak-teacher"),
        ({"teacher_kl": flat(0.02)[:35]}, "no-learning", "weak-teacher"),
        (
            {name: each[:35] for name, each in (ZERO_VARIANCE | {"teacher_kl": flat(3)}).items()},
            "no-learning",
            "tokenizer-mismatch",
        ),
        ({"teacher_kl": (1 + 0.6 * np.cos(np.arange(50) * 0.9 + 1)) * flat(1)[:50]}, "no-learning", "teacher-drift"),
    ],
)
def test_the_shape_of_the_kl_decides_the_cause(curves, symptom, cause):
    assert serious(diagnose_run(run_of(curves)))[symptom].causes[0].id == cause


def test_a_vocabulary_that_whyrl_checked_is_not_suspected():
    stall = findings({"teacher_kl": flat(3)}, settings={"teacher.name": "t"})["no-learning"]
    assert stall.causes[0].id == "learning-rate"
    assert "tokenizer-mismatch" not in [cause.id for cause in stall.causes]


def test_a_student_that_also_gets_a_reward_may_outgrow_its_teacher():
    assert (
        diagnose_run(run_of({"teacher_kl": jump(0.2, 0.9), "reward": curve((1, 0.2), (100, 0.8))})).verdict == "healthy"
    )
