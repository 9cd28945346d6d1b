import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from view_fixtures import signal

from whyrl.doctor.report.curves import keep_extremes, smooth, suits_log_scale
from whyrl.doctor.report.sparkline import Axis, sparkline


def test_thinning_keeps_the_ends_a_lone_spike_a_lone_dip_and_a_lone_nan():
    values = np.random.default_rng(0).normal(size=100_000)
    values[[123, 45_678, 99_000]] = 1e6, -1e6, np.nan
    kept = keep_extremes(values, 4000)
    assert {0, 123, 45_678, 99_000, 99_999} <= set(kept)
    assert len(kept) <= 4003
    assert (np.diff(kept) > 0).all()


def test_smoothing_does_not_lag_a_step_change():
    steps, levels = smooth("reward", signal([0.0] * 200 + [1.0] * 200))
    assert steps[np.argmax(levels > 0.5)] == 201


def test_one_spike_moves_no_smoothed_kl_but_turns_on_the_log_scale():
    values = np.full(200, 0.01)
    assert not suits_log_scale("kl", values)
    values[100] = 5000
    assert (smooth("kl", signal(values))[1] == 0.01).all()
    assert suits_log_scale("kl", values)


@pytest.mark.parametrize(
    ("values", "steps", "drawn"),
    [
        ([0, 1, 2, 3, 4, 5, 6, 3], None, "▁▂▃▄▅▆▇▄"),
        ([0, 1], [1, 5], "▁▁▁▁▇   "),
        ([0, 1], [5, 8], "    ▁▁▁▇"),
        ([0] * 8, None, "▁" * 8),
        ([0, 0, 0, np.nan, 1, 1, np.inf, 1], None, "▁▁▁!▇▇!▇"),
    ],
)
def test_a_sparkline_puts_each_value_at_its_step(values, steps, drawn):
    assert sparkline("reward", signal(values, steps=steps), Axis(1, 8, 8)) == drawn


@pytest.mark.filterwarnings("error")
@settings(derandomize=True, max_examples=60, deadline=None)
@given(st.lists(st.floats(), min_size=1, max_size=40), st.integers(1, 60), st.sampled_from(["reward", "kl"]))
def test_any_values_give_a_sparkline_of_the_asked_width(values, width, name):
    assert len(sparkline(name, signal(values), Axis(1, len(values), width))) == width
