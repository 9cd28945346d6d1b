"""Routers that collapse, beside routers that only move."""

import numpy as np
import pytest
from drawn_curves import curve, flat, jump, serious
from simulated_runs import run_of

from whyrl.doctor.diagnose import diagnose_run

RISING = curve((1, 0.2), (100, 0.7))
COLLAPSING = curve((1, 0.2), (64, 0.6), (70, 0.03), (100, 0.03))
USUAL = {"entropy": (3, 0.02), "load": (2, 0.15), "dead": (0.05, 0.4)}  # level and noise


def routers(layers=24, **in_layer_7):
    """Each layer's signals, and their means."""
    curves = {}
    for name, (level, noise) in USUAL.items():
        each = [flat(level, noise=noise, seed=index) for index in range(layers)]
        each[7] = in_layer_7.get(name, each[7])
        curves |= {f"layer/{index}/router/{name}": values for index, values in enumerate(each)}
        curves[f"router/{name}"] = np.mean(each, axis=0)
    return curves


@pytest.mark.parametrize(("name", "values"), [("load", jump(2, 6, noise=0.1)), ("dead", jump(0.05, 0.5))])
def test_a_collapse_in_one_layer_is_seen_through_the_mean(name, values):
    finding = serious(diagnose_run(run_of({"reward": RISING} | routers(**{name: values}))))["router-collapse"]
    assert (finding.severity, finding.onset_step) == ("warning", pytest.approx(60, abs=3))
    assert (finding.signals[0], finding.causes[0].id) == (f"layer/7/router/{name}", "expert-overload")
    assert "1 of 24 layers" in finding.evidence


@pytest.mark.parametrize(
    "curves",
    [
        routers(layers=94),
        routers(entropy=jump(3, 1.5)),
        routers(dead=jump(0.05, 0.5)) | {"response_length": jump(400, 150)},
    ],
    ids=["noise in many layers", "surer routers", "fewer tokens"],
)
def test_harmless_router_changes_raise_no_alarm(curves):
    assert diagnose_run(run_of({"reward": RISING} | curves)).verdict == "healthy"


@pytest.mark.parametrize(
    ("curves", "settings", "cause"),
    [
        (routers(load=jump(2, 6, at=50)), {}, "expert-overload"),
        (routers(load=jump(2, 6, at=85)), {}, None),
        ({"router/sampler_flips": flat(0.15)}, {}, "routing-flips"),
        ({"router/sampler_flips": flat(0.15)}, {"moe.replay": True}, None),
        ({"router/flips": flat(0.15), "ratio_max": flat(3)}, {}, "routing-flips"),
        ({"router/flips": flat(0.15)}, {}, None),
    ],
    ids=["overload first", "overload after", "sampler", "replayed", "between updates", "one update"],
)
def test_router_signals_decide_the_cause_of_a_reward_collapse(curves, settings, cause):
    run = run_of({"reward": COLLAPSING} | curves, settings=settings)
    first = diagnose_run(run).causes[0].id
    assert (first if first in ("expert-overload", "routing-flips") else None) == cause


@pytest.mark.parametrize(
    ("curves", "is_drift"),
    [
        ({"router/flips": flat(0.18), "ratio_max": flat(4)}, True),
        ({"router/flips": flat(0.18), "ratio_max": flat(4)} | routers(load=jump(2, 6)), True),
        ({"router/flips": flat(0.18), "ratio_max": flat(1.3)}, False),
        ({"router/flips": flat(0.04), "ratio_max": flat(4)}, False),
        ({"router/flips": flat(0.18)}, False),
        ({"router/flips": flat(2.5), "ratio_max": flat(4)}, False),
        ({"router/flips": flat(0.18), "ratio_max": flat(4), "clip_fraction": flat(0.002)}, False),
    ],
)
def test_drift_is_found_in_a_run_that_still_learns(curves, is_drift):
    diagnosis = diagnose_run(run_of({"reward": RISING, "clip_fraction": flat(0.05)} | curves))
    expected = ("at-risk", ["routing-flips"]) if is_drift else ("healthy", [])
    assert (diagnosis.verdict, [cause.id for cause in diagnosis.causes[:1]]) == expected
