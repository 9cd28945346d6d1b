"""A short run on few prompts, whose reward alone is too noisy to judge."""

import numpy as np
from simulated_runs import run_of

from whyrl.doctor.diagnose import diagnose_run

REWARD = np.array([0.1, 0.2, 0.1, 0.15, 0.1, 0.6, 0.2, 0.5, 0.8, 0.4, 0.8, 0.5] + [0.25, 0.0, 0.1, 0.0, 0.2, 0.0] * 2)


def critical(zero_variance):
    diagnosis = diagnose_run(run_of({"reward": REWARD, "zero_variance": np.array(zero_variance)}))
    return [finding.id for finding in diagnosis.findings if finding.severity == "critical"]


def test_a_noisy_fall_is_a_collapse_if_reward_variance_vanishes():
    assert critical([0.25, 0.5] * 6 + [1.0, 0.75] * 6) == ["reward-collapse"]


def test_the_same_fall_is_no_collapse_while_groups_have_reward_variance():
    assert critical([0.25, 0.5] * 12) == []
