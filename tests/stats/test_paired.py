import numpy as np
import pytest
from scipy import stats

from whyrl.errors import InputError
from whyrl.stats.paired import compare, compare_sets


def arm(*seeds):
    return [{str(item): np.atleast_1d(score).tolist() for item, score in enumerate(seed)} for seed in seeds]


def flips(gains, losses, n):
    same = [0] * (n - gains - losses)
    return arm([0] * gains + [1] * losses + same), arm([1] * gains + [0] * losses + same)


def test_swapping_the_arms_mirrors_the_result():
    a, b = flips(20, 5, 100)
    forward, back = compare(a, b), compare(b, a)
    assert (forward.n, forward.delta, forward.verdict, back.verdict) == (100, 0.15, "better", "worse")
    assert back.ci == pytest.approx((-forward.ci[1], -forward.ci[0]))


@pytest.mark.parametrize("n", [6, 12, 20])
def test_exact_rate_of_false_verdicts_however_many_items_flip(n):
    tables = [(gains, losses) for gains in range(n + 1) for losses in range(n + 1 - gains)]
    resolved = [(g, w, n - g - w) for g, w in tables if compare(*flips(g, w, n)).verdict != "unresolved"]
    for share in (0.05, 0.2, 0.5, 0.8, 1):
        assert stats.multinomial.pmf(resolved, n, [share / 2, share / 2, 1 - share]).sum() <= 0.055


@pytest.mark.parametrize("n", [36, 200])
def test_whatever_the_exact_sign_test_resolves_is_resolved(n):
    for losses in range(9):
        gains = next(g for g in range(losses + 1, n) if stats.binomtest(g, g + losses).pvalue < 0.045)
        assert compare(*flips(gains, losses, n)).verdict == "better"


@pytest.mark.parametrize("n", [1, 2, 5])
def test_a_few_items_leave_the_verdict_unresolved(n):
    result = compare(*flips(n, 0, n))
    assert result.verdict == "unresolved"
    assert -1 <= result.ci[0] <= 0
    assert result.ci[1] == 1
    assert result.to_settle.items >= 6


def test_identical_arms_still_get_an_interval_with_a_width():
    assert compare(*flips(0, 0, 30)).ci[1] > 0.09
    assert compare(*flips(0, 0, 2000)).to_settle is None


def test_copies_of_samples_or_of_seeds_add_nothing():
    a, b = flips(9, 4, 50)
    copied = ([{item: scores * 8 for item, scores in side[0].items()}] for side in (a, b))
    assert compare(*copied).ci == compare(a * 3, b * 3).ci == compare(a, b).ci


def test_graded_scores_get_the_paired_t_interval():
    a, b = np.random.default_rng(0).normal(5, 2, (2, 25))
    assert compare(arm(a), arm(b)).ci == pytest.approx(tuple(stats.ttest_rel(b, a).confidence_interval()))


def test_one_lucky_seed_is_no_gain_and_asks_for_seeds():
    rng = np.random.default_rng(0)
    a, b = (arm(*(rng.random(2000) < p for p in seeds)) for seeds in ((0.4, 0.42, 0.38), (0.39, 0.58, 0.41)))
    result = compare(a, b)
    assert (result.verdict, result.to_settle.items) == ("unresolved", 2000)
    assert result.to_settle.seeds > 10


def test_the_planned_number_of_items_settles_it_four_times_in_five():
    n = compare(*flips(14, 6, 100)).to_settle.items
    draws = np.random.default_rng(0).multinomial(n, [0.14, 0.06, 0.8], 300)
    assert 0.72 < np.mean([compare(*flips(g, w, n)).verdict == "better" for g, w, _ in draws]) < 0.92


def test_the_best_of_many_equal_sets_seldom_gets_a_verdict():
    rng = np.random.default_rng(0)
    crowned, naive = [], []
    for _ in range(100):
        a, b = ({str(name): arm(rng.integers(0, 2, 40)) for name in range(10)} for _ in "ab")
        overall, sets = compare_sets(a, b)
        crowned.append(any(result.verdict != "unresolved" for result in (overall, *sets.values())))
        naive.append(any(compare(a[name], b[name]).verdict != "unresolved" for name in a))
    assert overall.n == 400
    assert np.mean(crowned) <= 0.07 < np.mean(naive)


def test_arms_must_hold_the_same_items():
    with pytest.raises(InputError, match="such as `2`"):
        compare(arm([0, 1]), arm([0, 1, 1]))
    assert compare(arm([0, []]), arm([1, 1])).unscored == (0.5, 0)
