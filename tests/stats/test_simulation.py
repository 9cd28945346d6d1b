"""The simulations behind the published tables, at fewer trials. Bounds allow two standard errors of simulation."""

import runpy
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest

from whyrl.stats.paired import compare

pytestmark = pytest.mark.slow

BENCHMARK = runpy.run_path(str(Path(__file__).parents[2] / "benchmarks" / "coverage.py"))
Scenario, mean_coverage, paired_rates = (BENCHMARK[name] for name in ("Scenario", "mean_coverage", "paired_rates"))
TRIALS = 500


@pytest.mark.parametrize("correlation", [0.05, 0.5, 0.9])
@pytest.mark.parametrize(("items", "accuracy"), [(8, 0.5), (30, 0.02), (30, 0.3), (60, 0.97)])
def test_a_mean_of_clustered_samples_is_covered(items, accuracy, correlation):
    assert mean_coverage(Scenario(items, accuracy, samples=8, correlation=correlation), TRIALS) >= 0.93


@pytest.mark.parametrize(
    "scenario",
    [
        Scenario(10, 0.5, gain=0.3),
        Scenario(36, 0.02, gain=0.1),
        Scenario(60, 0.95, gain=0.04),
        Scenario(30, 0.02, samples=16, gain=0.03),
        Scenario(30, 0.3, samples=16, gain=0.1),
        Scenario(60, 0.4, gain=0.1, seeds=(2, 2), seed_sd=0.1),
        Scenario(60, 0.4, gain=0.1, seeds=(1, 3), seed_sd=0.1),
    ],
    ids=str,
)
def test_a_true_gain_is_covered_and_false_verdicts_are_rare(scenario):
    assert paired_rates(scenario, TRIALS)[0] >= 0.93
    assert paired_rates(replace(scenario, gain=0), TRIALS)[1] <= 0.07


@pytest.mark.parametrize("scenario", [Scenario(100, 0.5, gain=0.15), Scenario(100, 0.5, samples=4, gain=0.1)], ids=str)
def test_power_is_close_to_that_of_a_t_test(scenario):
    _, power, plain_power = paired_rates(scenario, TRIALS)
    assert power >= plain_power - 0.05 > 0.5


@pytest.mark.parametrize(("items", "logit"), [(30, -3.0), (15, 2.5)])
def test_one_sample_against_many_gives_few_false_verdicts(items, logit):
    rng, verdicts = np.random.default_rng(0), []
    for _ in range(600):
        rates = 1 / (1 + np.exp(-rng.normal(logit, 1.5, (items, 1))))
        arms = [[{str(i): row for i, row in enumerate((rng.random((items, k)) < rates) * 1.0)}] for k in (1, 24)]
        verdicts.append(compare(*arms).verdict)
    assert verdicts.count("unresolved") >= 0.95 * len(verdicts)
