import math
from itertools import combinations

import numpy as np
import pytest
from scipy import stats

from whyrl.stats.intervals import mean_interval, pass_at_k, wilson


@pytest.mark.parametrize(("successes", "n"), [(0, 1), (0, 36), (7, 36), (500, 500)])
def test_wilson_matches_scipy(successes, n):
    assert wilson(successes, n) == pytest.approx(tuple(stats.binomtest(successes, n).proportion_ci(method="wilson")))


@pytest.mark.parametrize("n", [5, 10, 36, 100])
def test_exact_coverage_of_pass_or_fail_scores_at_every_accuracy(n):
    estimates = [mean_interval([[1]] * k + [[0]] * (n - k)) for k in range(n + 1)]
    coverage = [
        stats.binom.pmf([k for k, e in enumerate(estimates) if e.low <= p <= e.high], n, p).sum()
        for p in np.linspace(0.001, 0.999, 300)
    ]
    # Counts are whole, so coverage saws around its level; only a needlessly wide interval stays above it throughout.
    assert min(coverage) > 0.90
    assert 0.95 <= np.mean(coverage) < 0.985


def test_copies_of_a_sample_add_nothing_and_fresh_samples_do():
    rng = np.random.default_rng(0)
    once = rng.integers(0, 2, (50, 1))
    single, copied = mean_interval(once.tolist()), mean_interval(once.repeat(8, axis=1).tolist())
    fresh = mean_interval(rng.integers(0, 2, (50, 8)).tolist())
    assert copied == single
    assert fresh.high - fresh.low < (single.high - single.low) / 2


def test_items_weigh_the_same_and_unscored_ones_are_left_out():
    estimate = mean_interval([[1, 1, 1], [0], []])
    assert (estimate.mean, estimate.n) == (0.5, 2)
    assert math.isnan(mean_interval([[]]).mean)


def test_scores_on_another_scale_get_the_t_interval():
    scores = np.random.default_rng(0).normal(40, 9, 12)
    estimate = mean_interval(scores[:, None].tolist())
    assert (estimate.low, estimate.high) == pytest.approx(tuple(stats.ttest_1samp(scores, 0).confidence_interval()))


def test_pass_at_k_is_the_mean_over_every_draw_of_k():
    for right in range(7):
        samples = [1] * right + [0] * (6 - right)
        for k in range(1, 7):
            assert pass_at_k(6, right, k) == pytest.approx(np.mean([any(draw) for draw in combinations(samples, k)]))
    with pytest.raises(ValueError, match="pass@7"):
        pass_at_k(6, 1, 7)
