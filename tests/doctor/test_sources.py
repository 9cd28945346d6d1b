"""One source or eval set falls while the others rise, on rewards drawn as a few groups a step would give them."""

import numpy as np
import pytest
from simulated_runs import run_of

from whyrl.doctor.detectors.sources import detect_source_regression
from whyrl.doctor.signals import RunSignals

STEPS = 100


def findings(curves):
    return list(detect_source_regression(RunSignals(run_of(curves)), None))


def sampled(rng, start, end, groups):
    """Return a source's mean reward at each step. Its problems differ in difficulty, and each is tried eight times."""
    rate = np.linspace(start, end, STEPS)[:, None]
    return rng.binomial(8, rng.beta(2 * rate, 2 * (1 - rate), (STEPS, groups))).mean(axis=1) / 8


def mixture(seed, start, end):
    rng = np.random.default_rng(seed)
    others = {f"source/{name}/reward": sampled(rng, level, level, 1) for name, level in (("c", 0.1), ("d", 0.9))}
    return {"source/a/reward": sampled(rng, 0.2, 0.7, 4), "source/b/reward": sampled(rng, start, end, 2)} | others


@pytest.mark.parametrize("runs", [40, pytest.param(1000, marks=pytest.mark.thorough)])
def test_a_decline_is_found_and_noise_is_not(runs):
    found = sum(any("source/b/reward" in f.signals[:-1] for f in findings(mixture(s, 0.6, 0.2))) for s in range(runs))
    false = sum(bool(findings(mixture(seed, 0.4, 0.4))) for seed in range(runs))
    print(f"Found {found} of {runs} declines, with {false} false alarms in {runs} runs")
    assert found >= 0.6 * runs
    assert false <= 0.025 * runs


def test_sources_that_all_fall_are_left_to_the_detector_of_a_collapse():
    rng = np.random.default_rng(0)
    collapsed = np.r_[sampled(rng, 0.2, 0.8, 8), np.zeros(30)]
    assert not findings({"source/a/reward": collapsed, "source/b/reward": collapsed})


@pytest.mark.parametrize("names", [("eval/a", "eval/b"), ("source/x/a/eval/all", "source/b/eval/all")])
def test_an_eval_set_or_a_part_of_one_is_named_with_the_one_that_rose(names):
    (finding,) = findings({names[0]: {0: 0.3, 50: 0.5, 100: 0.7}, names[1]: {0: 0.7, 50: 0.68, 100: 0.35}})
    assert (finding.signals, finding.onset_step) == (list(names[::-1]), 100)
