"""Whether the run is getting anywhere, and the harmless things that make people think it is not."""

from collections.abc import Iterator

import numpy as np

from whyrl.doctor.chart import LIKELY, Chart
from whyrl.doctor.diagnosis import Finding, Severity
from whyrl.doctor.wording import counted, moved, number

# Steps after warm-up for which a flat run is left alone.
PATIENCE = 80
SHORT_PATIENCE = 30  # if it is over
LONG_PATIENCE = 150  # if it is in the first quarter of its plan, or logs few points


def no_learning(chart: Chart) -> Iterator[Finding]:
    gain = chart.progress
    if gain is None or chart.learned or chart.at_ceiling:
        return
    name = chart.target if chart[chart.target] else gain.signal
    curve = chart[name]
    if name in chart.evals and len(curve) < 4:
        return
    first, steps = int(curve.steps[0]), int(curve.steps[-1] - curve.steps[0]) + 1
    level = f"{name} stayed near {number(curve.values.mean())} for {counted(steps, 'step')}"
    if abs(curve.gain.z) >= LIKELY:
        level = f"{name} {moved(curve.gain)} in {counted(steps, 'step')}"
    waited = _waited(chart)
    # While there is time left, a hint of a gain earns more of it.
    if waited < 1 or (waited < 2 and 1.5 <= gain.change.z < LIKELY):
        if chart.ties[1].values.sum() < 0.9 * len(chart.ties[1]) and curve.gain.z > -LIKELY:
            evidence = f"{level}. That is normal this early, as long as groups still disagree."
            yield Finding("slow-start", "info", first, evidence, signals=[name])
    elif gain.change.z < LIKELY:
        yield Finding("no-learning", "warning", first, f"{level}, with no gain beyond noise.", signals=[name])


def _waited(chart: Chart) -> float:
    """The steps since warm-up, as a multiple of those in which a run that is going to learn shows it."""
    planned, rates, last = chart.setting("train.steps"), chart["lr"], chart.steps[-1]
    peak = rates.values.max() if rates else 0.0
    warm = rates.steps[(rates.values >= peak / 2).argmax()] if rates else chart.steps[0]
    if (planned and last >= planned) or (peak and rates.values[-1] < 0.05 * peak):
        patience = SHORT_PATIENCE
    elif (planned and last < planned / 4) or len(chart[chart.target]) < 30:
        patience = LONG_PATIENCE
    else:
        patience = PATIENCE
    return float(last - warm + 1) / patience


def dead_components(chart: Chart) -> Iterator[Finding]:
    dead = {name: c.values[0] for name, c in chart.components.items() if len(c) >= 20 and np.ptp(c.values) == 0}
    dead = {name: value for name, value in dead.items() if value <= 0}  # one that always pays has been learned
    if not dead or len(chart.components) == 1:
        return
    vital = chart.correctness in dead or any(f.id == "no-learning" for f in no_learning(chart))
    severity: Severity = "warning" if vital else "info"
    evidence = f"{', '.join(f'{name} is always {number(value)}' for name, value in dead.items())}."
    evidence += " What never varies teaches nothing." if vital else " The other components carry the run."
    yield Finding(
        "dead-reward-component", severity, int(chart[next(iter(dead))].steps[0]), evidence, signals=list(dead)
    )


def noisy_eval(chart: Chart) -> Iterator[Finding]:
    unresolved = {
        name: scores
        for name, scores in chart.evals.items()
        if len(scores) >= 2
        and scores.values[-1] != scores.values[0]
        and abs(scores.gain.z) < LIKELY
        and np.ptp(scores.values) < 5 * scores.noise
    }
    if unresolved:
        name, scores = next(iter(unresolved.items()))
        error = f"±{number(1.96 * np.sqrt(2) * scores.noise)}"
        items = chart.run.eval_items.get(name)
        error += f" on {counted(items, 'item')}" if items else " (estimated: the log does not give the set's size)"
        evidence = f"{name} went from {number(scores.values[0])} to {number(scores.values[-1])}, with no trend"
        evidence += f" beyond its error. Two evaluations can differ by {error}."
        yield Finding("noisy-eval", "info", None, evidence, signals=list(unresolved))


def loss_near_zero(chart: Chart) -> Iterator[Finding]:
    loss, norms = chart["loss"], chart["grad_norm"]
    if len(loss) < 5 or not chart["reward"] or not norms or norms.end <= 0:
        return
    if abs(loss.start) < 1e-3 or abs(loss.values.mean()) < 1e-3 or (loss.values < 0).mean() > 0.2:
        evidence = f"The loss is about {number(loss.end)} while the gradient norm is {number(norms.end)}. Centred"
        evidence += " advantages cancel, so this loss does not measure progress; a gradient of 0 would be abnormal."
        yield Finding("loss-near-zero", "info", None, evidence, signals=["loss", "grad_norm"])


def step_count(chart: Chart) -> Iterator[Finding]:
    prompts, group = chart.setting("rollout.prompts"), chart.setting("rollout.group_size")
    if chart.run.framework == "trl" and prompts and group and prompts <= 2 and group > 1:
        evidence = f"TRL counts its batch in completions: each step holds {prompts * group:.0f} of them, but only"
        evidence += (
            f" {counted(int(prompts), 'prompt')}. So an epoch takes many steps, and each step's reward is noisy."
        )
        yield Finding("step-count", "info", None, evidence)
