import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from whyrl.stats.series import Series, clip_outliers, long_run_noise, trailing_run_length


def series(values):
    return Series(np.arange(1, len(values) + 1), np.asarray(values, float))


def noise(count, seed=0):
    return np.random.default_rng(seed).normal(size=count)


def test_noise_is_not_inflated_by_a_trend_or_a_step():
    values = noise(2000) + np.linspace(0, 30, 2000) + 20 * (np.arange(2000) > 900)
    assert long_run_noise(values) == pytest.approx(1, rel=0.3)


def test_noise_counts_correlation_between_neighbours():
    smoothed = np.convolve(noise(5000), np.ones(5) / 5, "valid")  # a mean of many still errs by 1/√k
    assert np.std(np.diff(smoothed)) < 0.3
    assert long_run_noise(smoothed) > 0.7


def test_one_outlier_does_not_move_the_mean():
    values = noise(100)
    values[40] = 1e9
    assert abs(clip_outliers(values).mean()) < 0.3


def test_pure_noise_seldom_shows_a_gain_and_never_a_sure_fall():
    curves = [series(noise(100, seed)) for seed in range(300)]
    assert np.mean([curve.gain.z >= 3 for curve in curves]) < 0.02
    assert max(fall.z for curve in curves if (fall := curve.fall())) < 5


@pytest.mark.parametrize("count", [30, 300, 30_000])
def test_a_fall_is_dated_and_measured_however_long_the_history(count):
    values = 0.8 + 0.03 * noise(count)
    values[-12:] -= 0.6
    fall = series(values).fall()
    assert fall.onset == pytest.approx(count - 11, abs=1)
    assert (fall.before, fall.after) == pytest.approx((0.8, 0.2), abs=0.06)
    assert fall.z > 8


def test_a_slow_decline_long_before_a_sharp_fall_is_not_its_onset():
    values = np.r_[np.full(50, 0.5), np.full(60, 0.35), np.zeros(40)] + 0.01 * noise(150)
    assert series(values).fall().onset == pytest.approx(111, abs=3)


def test_a_dip_that_recovered_is_not_a_fall():
    values = np.r_[np.ones(50), np.zeros(30), np.ones(8)] + 0.02 * noise(88)
    fall = series(values).fall()
    assert fall is None or fall.size < 0.2


def test_shift_measures_factors_and_ignores_a_spike():
    values = np.exp(0.1 * noise(100)) * np.r_[np.full(70, 0.01), np.full(30, 0.2)]
    values[20] = 1e6
    rise = series(values).shift(+1, floor=1e-6)
    assert (rise.onset, rise.factor) == (pytest.approx(71, abs=2), pytest.approx(20, rel=0.2))


def test_a_trailing_run_survives_lapses_but_not_a_recovery():
    assert trailing_run_length(np.array([-1, -1, 1, 1, -1, 1, 1, 1, -1, 1.0])) == 8
    assert trailing_run_length(np.r_[np.ones(12), -np.ones(4)]) == 0


@settings(derandomize=True, deadline=None, max_examples=40)
@given(st.integers(0, 1000), st.floats(1e-3, 1e3), st.floats(-100, 100))
def test_significance_does_not_depend_on_scale_or_offset(seed, scale, offset):
    values = noise(60, seed) - 3 * (np.arange(60) > 40)
    plain, mapped = series(values), series(scale * values + offset)
    assert mapped.gain.z == pytest.approx(plain.gain.z, rel=1e-4)
    assert mapped.fall().z == pytest.approx(plain.fall().z, rel=1e-4)
