"""Detect a mixture of experts whose routes drift, or collapse overall or in a few layers, which a mean would hide."""

import math

from whyrl.doctor.detectors.registry import Findings, Stage, detector
from whyrl.doctor.detectors.severity import find_sustained_rise
from whyrl.doctor.diagnosis import Finding, Severity, describe_change
from whyrl.doctor.signals import CLEAR, FEWEST_POINTS, RunSignals
from whyrl.formatting import counted, number
from whyrl.runs.signals import LAYER
from whyrl.stats.series import Change, Series, median

LABELS = {"load": "the busiest expert's load", "dead": "the fraction of unused experts", "entropy": "routing entropy"}
# The median step must reach all of these. The largest ratio alone says little, as it grows with the number of tokens.
DRIFT = {"router/flips": 0.1, "ratio_max": 2.0, "clip_fraction": 0.02}


@detector("routing-flips", Stage.ROUTER, needs=["ratio_max"], needed_if=lambda signals: signals.has("router/flips"))
def detect_routing_drift(signals: RunSignals, regressed_at: int | None) -> Findings:
    """Flips alone are harmless. They do harm when later updates on the same rollout meet large ratios."""
    curves = {name: signals[name].between(last=regressed_at or math.inf) for name in DRIFT}
    if not (curves["router/flips"].is_fraction and curves["clip_fraction"].is_fraction):
        return
    if all(len(curve) >= FEWEST_POINTS and median(curve.values) >= DRIFT[name] for name, curve in curves.items()):
        flips, ratio, clipped = (median(curve.values) for curve in curves.values())
        evidence = f"In the median step, the updates change the top expert of {flips:.0%} of tokens, "
        evidence += f"{clipped:.0%} of tokens are clipped, and an importance ratio reaches {number(ratio)}."
        yield Finding("routing-flips", "warning", int(curves["router/flips"].steps[0]), evidence, signals=[*DRIFT])


@detector("router-collapse", Stage.ROUTER, needs=["router/entropy", "router/load", "router/dead"])
def detect_router_collapse(signals: RunSignals, regressed_at: int | None) -> Findings:
    layers = sorted({int(layer["index"]) for name in signals.run.signals if (layer := LAYER.fullmatch(name))})
    by_layer = {index: changes for index in layers if (changes := _find_changes(signals, f"layer/{index}/router"))}
    overall = _find_changes(signals, "router")
    if not (overall or by_layer):
        return
    changes = overall or max(by_layer.values(), key=lambda layer: (len(layer), max(each.z for each in layer.values())))
    parts = [f"{LABELS[name.rpartition('/')[2]]} {describe_change(change)}" for name, change in changes.items()]
    where = "Over all layers" if overall else f"In layer {next(iter(changes)).split('/')[1]}"
    evidence = f"{where}, {', and '.join(parts)}."
    if by_layer:
        evidence += f" It shows in {len(by_layer)} of {counted(len(layers), 'layer')}."
    every = {name: change for each in (overall, *by_layer.values()) for name, change in each.items()}
    severity: Severity = "critical" if regressed_at is not None else "warning"
    # Routing entropy is per token, so it also falls when each token becomes sure of a different expert.
    if signals["router/load"] and all(name.endswith("entropy") for name in every):
        severity = "info" if regressed_at is None else "warning"
        evidence += " The routers are more confident, but the load has not concentrated."
    onset = min(change.onset for change in every.values())
    yield Finding("router-collapse", severity, onset, evidence, signals=[*changes, "router/flips"])


def _find_changes(signals: RunSignals, router: str) -> dict[str, Change]:
    """Return the signs of collapse by signal name, for the signals that have the prefix `router`."""
    load, dead, entropy = (signals[f"{router}/{name}"] for name in LABELS)
    found = {
        "load": find_sustained_rise(load, None, factor=1.6, floor=1)[0],
        "dead": _find_dead_experts(dead, signals["response_length"]),
        "entropy": _find_sure_fall(entropy, 0.25 * entropy.values.max()) if entropy else None,
    }
    return {f"{router}/{name}": change for name, change in found.items() if change}


def _find_dead_experts(dead: Series, lengths: Series) -> Change | None:
    if lengths and lengths.end < lengths.start / 2:  # fewer tokens leave more experts unused by chance
        return None
    fall = _find_sure_fall(Series(dead.steps, -dead.values), 0.2)
    return fall and Change(fall.onset, -fall.before, -fall.after, fall.z, fall.points)


def _find_sure_fall(curve: Series, minimum: float) -> Change | None:
    if len(curve) < FEWEST_POINTS or curve.values.max() - curve.end < minimum:
        return None  # This is the usual case, which needs no search.
    fall = curve.fall()
    return fall if fall and fall.z >= 2 * CLEAR and fall.size >= minimum else None
