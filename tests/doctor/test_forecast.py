import json
from dataclasses import astuple, replace

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from typer.testing import CliRunner

from whyrl.cli import app
from whyrl.doctor.forecast import Forecast, Outlook, outlook_of
from whyrl.runs import Run, Signal
from whyrl.runs.run import Activity

pytestmark = pytest.mark.filterwarnings("error::RuntimeWarning")
NOISE = np.random.default_rng(0).normal(size=400)
RISING = 2 + 3 * (1 - np.exp(-np.arange(400) / 150)) + 0.1 * NOISE
STEPS = np.arange(1, 201)


def sigmoid(middle):
    return 0.1 + 0.7 / (1 + np.exp((middle - STEPS) / 12))


def run_of(reward, steps=None, **others):
    steps = np.arange(1, len(reward) + 1) if steps is None else np.array(steps, dtype=np.int64)
    curves = {"reward": reward} | {name.replace("time_", "time/"): values for name, values in others.items()}
    signals = {name: Signal(name, steps, np.broadcast_to(each, steps.shape) * 1.0) for name, each in curves.items()}
    return Run("run", "custom", signals, "rl")


def interval(reward, step):
    return astuple(outlook_of(run_of(reward), step).forecast)[2:]


def test_a_rising_run_is_expected_to_rise_further_and_a_flat_one_to_stay():
    low, median, high = interval(RISING[:100], 400)
    assert low < RISING[-40:].mean() < high
    assert median > RISING[90:100].mean()
    low, _, high = interval(2 + 0.1 * NOISE[:100], 400)
    assert 1.85 < low < 2 < high < 2.2


def test_the_interval_widens_with_the_distance_and_closes_on_what_is_already_logged():
    widths = [np.ptp(interval(RISING[:100], step)) for step in (101, 150, 400, 1000)]
    assert widths == sorted(widths)
    assert interval(RISING[:100], 101)[1] == pytest.approx(RISING[90:101].mean(), abs=0.02)


def test_the_forecast_follows_a_collapse_of_a_few_steps_ago():
    assert interval(np.r_[RISING[:190], 0.1 * NOISE[:10]], 300)[1] < 0.5


TRENDS = {
    "straight fall": 0.8 - 0.003 * STEPS,
    "straight rise": 0.1 + 0.002 * STEPS,
    "fall of a negative reward": -1 - 0.003 * STEPS,
    "collapse under way": np.clip(0.7 - 0.02 * (STEPS - 88), 0, 0.7),
    "take-off": np.clip(0.1 + 0.015 * (STEPS - 88), 0.1, 0.8),
    "middle of a sigmoid": sigmoid(100),
    "shoulder of a sigmoid": sigmoid(80),
    "saturating exponential": 0.8 - 0.6 * np.exp(-STEPS / 100),
    "decaying exponential": 0.2 + 0.6 * np.exp(-STEPS / 50),
}
PLATEAUS = {
    "collapsed": np.where(STEPS > 94, 0.1, 0.7),
    "jumped up": np.where(STEPS > 90, 0.7, 0.1),
    "one bad step": np.where(STEPS == 96, 0.1, 0.7),
    "top of a sigmoid": sigmoid(30),
    "saturated exponential": 0.8 - 0.6 * np.exp(-STEPS / 15),
}


def intervals_at_half(curve, noise):
    """Return the lower ends, medians and upper ends for 20 noisy copies of the curve's first half."""
    draws = np.random.default_rng(1).normal(size=(20, 100))
    outlooks = [outlook_of(run_of(curve[:100] + noise * draw), 200) for draw in draws]
    intervals = [astuple(each.forecast)[2:] for each in outlooks if each.forecast]
    assert len(intervals) >= 18
    return np.array(intervals).T


@pytest.mark.parametrize("noise", [0, 0.01])
@pytest.mark.parametrize("curve", TRENDS.values(), ids=TRENDS)
def test_the_interval_reaches_from_the_present_level_to_where_a_clear_trend_leads(curve, noise):
    now, later = curve[99], curve[180:].mean()
    low, median, high = intervals_at_half(curve, noise)
    assert np.all((low - noise <= now) & (now <= high + noise))
    assert np.mean((low - noise <= later) & (later <= high + noise)) >= 0.8
    assert np.all((median - now) / (later - now) > 0.2)


@pytest.mark.parametrize("name", ["straight fall", "straight rise"])
def test_a_noisy_trend_has_room_to_go_on_too(name):
    now, later = TRENDS[name][99], TRENDS[name][180:].mean()
    ends = np.median(intervals_at_half(TRENDS[name], 0.05), axis=1)
    assert ends[0] < now < ends[2]
    assert np.max((ends - now) / (later - now)) > 0.6


@pytest.mark.parametrize("curve", PLATEAUS.values(), ids=PLATEAUS)
def test_a_change_that_is_over_is_not_carried_forward(curve):
    low, median, high = intervals_at_half(curve, 0.01)
    assert np.all((low < curve[-1]) & (curve[-1] < high))
    assert median == pytest.approx(curve[-1], abs=0.07)


def test_noise_alone_is_not_taken_for_a_trend_or_a_jump():
    low, _, high = intervals_at_half(np.full(200, 0.4), 0.05)
    assert np.all((low > 0.3) & (high < 0.5))


def test_an_interval_that_ends_at_an_assumed_highest_reward_says_so():
    assert "assumes that the reward cannot pass 1." in outlook_of(run_of(np.linspace(0.1, 0.95, 50)), 100).describe()[1]
    assert "assumes" not in " ".join(outlook_of(run_of(np.linspace(0.1, 0.2, 50)), 100).describe())


def test_the_forecast_is_in_the_logs_own_units_and_a_rate_stays_a_rate():
    assert interval(1000 * RISING[:100] - 9000, 400) == pytest.approx(
        1000 * np.array(interval(RISING[:100], 400)) - 9000
    )
    assert interval(np.linspace(0.1, 0.95, 50), 400)[2] == 1
    assert interval(np.linspace(0.9, 0.01, 50), 400)[0] == 0


@pytest.mark.parametrize(
    ("run", "step", "reason"),
    [
        (run_of(RISING[:7]), 20, "7 rewards"),
        (run_of(np.zeros(50)), 100, "0 throughout"),
        (run_of(np.full(50, np.nan)), 100, "NaN"),
        (run_of(np.r_[RISING[:50], np.inf]), 100, "infinite"),
        (run_of(np.r_[1e300, RISING[:50]]), 100, "too large"),
        (run_of(np.r_[RISING[:50], 0]), 100, "just jumped"),
        (run_of(np.r_[RISING[:50], 9, 9, 9]), 100, "just jumped"),
        (run_of(RISING[:50]), 50, "already reached step 50"),
        (run_of(RISING[:50]), 501, "any step after 500"),
        (run_of(RISING[:50], time_step=1), 10**400, "any step after 500"),
        (run_of(RISING[:50]), None, "how many steps are planned"),
        (replace(run_of(RISING[:50]), activity=Activity("finished", 51)), None, "has finished"),
        (replace(run_of(RISING[:50]), unread="half"), 100, "could not be read"),
        (Run("run", "custom", {}), 100, "no training reward"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_it_abstains_and_says_why(run, step, reason):
    outlook = outlook_of(run, step)
    assert outlook.forecast is None
    assert reason in outlook.describe()[0]


@settings(max_examples=60, deadline=None)
@given(
    st.lists(st.tuples(st.integers(1, 10**6), st.floats(-1e99, 1e99) | st.just(np.nan)), min_size=8, max_size=30),
    st.floats(0, 9),
)
def test_any_curve_gives_an_ordered_finite_interval_or_a_reason(points, distance):
    gaps, values = zip(*points, strict=True)
    outlook = outlook_of(run_of(values, np.cumsum(gaps)), int(sum(gaps) * (1 + distance)) + 1)
    assert all(sentence.endswith(".") for sentence in outlook.describe())
    if ahead := outlook.forecast:
        assert -np.inf < ahead.low <= ahead.median <= ahead.high < np.inf


def test_without_a_step_it_forecasts_the_planned_steps_also_of_a_run_that_was_cut():
    run = replace(run_of(RISING[:200]), settings={"train.steps": 400}, activity=Activity("running", 400))
    assert outlook_of(run, None) == outlook_of(run, 400)
    assert outlook_of(run.until(100), None) == outlook_of(run_of(RISING[:100]), 400)


def test_the_time_left_follows_the_recent_pace_and_ignores_one_stall():
    times = np.r_[np.full(80, 1.0), np.full(19, 6.0), 5000]
    outlook = outlook_of(run_of(RISING[:100], np.arange(5, 501, 5), time_step=times), 1700)
    assert outlook.seconds_left == pytest.approx(1200 * 6)
    assert "take about 2 hours" in outlook.describe()[1]


def test_zero_variance_groups_are_weighted_by_time_or_bounded_by_the_steps_without_any_variance():
    alternating = np.arange(100) % 2
    timed = run_of(RISING[:100], zero_variance=alternating, time_step=1 + 2 * alternating)
    assert outlook_of(timed, 200).zero_variance == pytest.approx(0.75)
    assert (
        "At least 50% of the recent compute"
        in outlook_of(run_of(RISING[:100], reward_std=alternating), 200).describe()[1]
    )
    unknown = outlook_of(run_of(RISING[:100], reward_std=0.3), 200)
    assert unknown.describe()[1] == "The log does not show the time that is left or the share of zero-variance groups."


@pytest.mark.parametrize(
    ("share", "is_lower_bound", "words"),
    [
        (0, False, "None"),
        (0.003, False, "Less than 1%"),
        (0.003, True, "At least a little"),
        (0.2, False, "About 20%"),
        (0.997, False, "More than 99%"),
        (1, True, "All"),
    ],
)
def test_a_share_near_none_or_all_is_not_rounded_to_it(share, is_lower_bound, words):
    outlook = Outlook(zero_variance=share, is_lower_bound=is_lower_bound)
    assert outlook.describe()[1] == f"{words} of the recent compute went to zero-variance groups."


def test_a_narrow_interval_is_given_with_enough_digits():
    (sentence, _) = Outlook(Forecast("reward", 9, 0.99912, 0.99931, 0.99968)).describe()
    assert "0.99931 (80% interval: 0.99912 to 0.99968)" in sentence


def test_the_command_forecasts_from_the_steps_up_to_until_alone(tmp_path):
    def doctor(*arguments):
        return CliRunner().invoke(app, ["doctor", *map(str, arguments), "--forecast", "400"]).stdout

    logs = {"whole": np.r_[RISING[:100], -RISING[100:]], "cut": RISING[:100], "short": RISING[:3]}
    for name, rewards in logs.items():
        rows = [{"step": step, "reward": each, "step_time": 2} for step, each in enumerate(rewards, 1)]
        (tmp_path / f"{name}.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    cut, short, whole = json.loads(doctor(*sorted(tmp_path.iterdir()), "--until", 100, "--json"))["runs"]
    assert list(cut["forecast"]) == ["signal", "step", "low", "median", "high"]
    assert whole["forecast"] == cut["forecast"]
    assert cut["outlook"] == {"reason": "", "seconds_left": 600, "zero_variance": None}
    assert short["forecast"] is None
    assert "By step 400, expect a mean reward of" in doctor(tmp_path / "cut.jsonl")
    assert doctor(*tmp_path.iterdir()).count("There is no forecast") == 2
