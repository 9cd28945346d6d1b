"""The routers of a mixture of experts: over all layers, and in each, since a mean hides the few that collapse."""

from whyrl.doctor.detectors.registry import Findings, Stage, detector
from whyrl.doctor.detectors.severity import find_sustained_rise
from whyrl.doctor.diagnosis import Category, Finding, Severity
from whyrl.doctor.phrases import moved
from whyrl.doctor.signals import CLEAR, FEWEST_POINTS, RunSignals
from whyrl.formatting import counted
from whyrl.runs.signals import LAYER
from whyrl.stats.series import Change, Series

SIGNS = {"load": "the busiest expert's load", "dead": "the share of unused experts", "entropy": "routing entropy"}


@detector(
    "router-collapse",
    Stage.ROUTER,
    needs=["router/entropy", "router/load", "router/dead"],
    categories=[Category.INSTABILITY],
)
def collapse(chart: RunSignals, harm: int | None) -> Findings:
    layers = sorted({int(layer["index"]) for name in chart.run.signals if (layer := LAYER.fullmatch(name))})
    by_layer = {index: signs for index in layers if (signs := _signs(chart, f"layer/{index}/router"))}
    overall = _signs(chart, "router")
    if not (overall or by_layer):
        return
    signs = overall or max(by_layer.values(), key=lambda signs: (len(signs), max(each.z for each in signs.values())))
    told = ", and ".join(f"{SIGNS[name.rpartition('/')[2]]} {moved(change)}" for name, change in signs.items())
    where = "Over all layers" if overall else f"In layer {next(iter(signs)).split('/')[1]}"
    evidence = f"{where}, {told}."
    if by_layer:
        evidence += f" It shows in {len(by_layer)} of {counted(len(layers), 'layer')}."
    every = {name: change for each in (overall, *by_layer.values()) for name, change in each.items()}
    severity: Severity = "critical" if harm is not None else "warning"
    # Entropy is of one token's choice. It also falls when each token grows sure of an expert of its own.
    if chart["router/load"] and all(name.endswith("entropy") for name in every):
        severity = "info" if harm is None else "warning"
        evidence += " The routers are surer, but the load has not piled up."
    onset = min(change.onset for change in every.values())
    yield Finding("router-collapse", severity, onset, evidence, signals=[*signs, "router/flips"])


def _signs(chart: RunSignals, router: str) -> dict[str, Change]:
    """By signal. `router` is their common prefix."""
    load, dead, entropy = (chart[f"{router}/{name}"] for name in SIGNS)
    found = {
        "load": find_sustained_rise(load, None, factor=1.6, floor=1)[0],
        "dead": _died(dead, chart["response_length"]),
        "entropy": _sure_fall(entropy, 0.25 * entropy.values.max()) if entropy else None,
    }
    return {f"{router}/{name}": change for name, change in found.items() if change}


def _died(dead: Series, lengths: Series) -> Change | None:
    if lengths and lengths.end < lengths.start / 2:  # fewer tokens leave more experts unused by chance
        return None
    fall = _sure_fall(Series(dead.steps, -dead.values), 0.2)
    return fall and Change(fall.onset, -fall.before, -fall.after, fall.z, fall.points)


def _sure_fall(curve: Series, least: float) -> Change | None:
    if len(curve) < FEWEST_POINTS or curve.values.max() - curve.end < least:
        return None  # most layers, at most steps: no need to search
    fall = curve.fall()
    return fall if fall and fall.z >= 2 * CLEAR and fall.size >= least else None
