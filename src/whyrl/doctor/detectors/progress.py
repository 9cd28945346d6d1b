"""Whether the run is getting anywhere, and the harmless things that make people think it is not."""

import numpy as np

from whyrl.doctor.detectors.registry import Findings, Stage, detector
from whyrl.doctor.diagnosis import Category, Finding, Severity, Tag
from whyrl.doctor.phrases import moved, subject
from whyrl.doctor.signals import CLEAR, LIKELY, STILL_KL, RunSignals, is_style
from whyrl.formatting import counted, number

# Steps for which a flat run is left alone, warm-up apart.
PATIENCE = 100
SHORT_PATIENCE = 30  # if it is over, or has a teacher's signal at every token
LONG_PATIENCE = 150  # with warm-up, in the first half of its plan or with few points; twice in the first quarter
EARLY_WARNING = 60  # if it is measured so finely that any useful gain would show


@detector(
    "no-learning",
    Stage.STALL,
    needs=["reward", "eval", "teacher_kl"],
    categories=[Category.STALL],
    unless="reward-collapse",
)
def no_learning(chart: RunSignals, harm: int | None) -> Findings:
    if chart.never_succeeds:
        solved = chart[name := chart.correctness or "reward"]
        evidence = f"{'Hardly any' if solved.values.any() else 'No'} episode succeeded in {len(solved)} logged steps."
        first = int(solved.steps[0])
        yield Finding("no-learning", "warning", first, evidence, signals=[name, "turns"], tag=Tag.AGENT_NEVER_SUCCEEDS)
        return
    if not _is_flat(chart):
        return
    name = _watched(chart)
    curve = chart[name]
    first = int(curve.steps[0])
    sinking = abs(curve.gain.z) >= LIKELY
    course = moved(curve.gain) if sinking else f"stayed near {number(curve.values.mean())}"
    level = f"{subject(name)} {course} over steps {first} to {curve.steps[-1]}"
    if is_stalled(chart) or _surely_flat(chart):
        evidence = f"{level}." if sinking else f"{level}, with no gain beyond noise."
        yield Finding("no-learning", "warning", first, evidence, signals=[name])
    elif not sinking and _waited(chart) < 1 and chart.ties[1].values.sum() < 0.9 * len(chart.ties[1]):
        evidence = f"{level}. That is normal this early{'' if chart.distils else ', as long as groups still disagree'}."
        yield Finding("slow-start", "info", first, evidence, signals=[name], tag=Tag.REASSURANCE)


def is_stalled(chart: RunSignals) -> bool:
    """Flat for longer than a run that is going to learn stays flat. Each sign of life earns as long again."""
    if chart.never_succeeds:
        return True
    return _is_flat(chart) and _waited(chart) >= 1 + chart.may_have_gained() + _stirs(chart)


def _stirs(chart: RunSignals) -> bool:
    """Curves with less noise than the reward show a policy on the move, in a run that may have far to go."""
    planned, entropy, kl = chart.setting("train.steps"), chart["entropy"].gain, chart["kl"].gain
    if _is_over(chart) or (planned and chart.steps[-1] >= planned / 2):
        return False
    sharpens = entropy.z <= -CLEAR and entropy.after <= 0.85 * entropy.before
    departs = kl.z >= CLEAR and kl.after >= max(STILL_KL, 3 * kl.before)
    return sharpens or departs or any(part.gain.z >= CLEAR for part in chart.components.values())


def _is_over(chart: RunSignals) -> bool:
    """It has reached its last planned step, or its learning rate has run down."""
    planned, rates = chart.setting("train.steps"), chart["lr"].values
    return bool((planned and chart.steps[-1] >= planned) or (len(rates) and rates[-1] < 0.05 * rates.max()))


def _watched(chart: RunSignals) -> str:
    if chart.run.method == "distill" and chart["teacher_kl"]:  # any reward is only logged
        return "teacher_kl"
    return chart.target if chart[chart.target] or not chart.progress else chart.progress.signal


def _is_flat(chart: RunSignals) -> bool:
    if chart.progress is None or chart.progress.change.z >= LIKELY or chart.at_ceiling:
        return False
    return len(chart[_watched(chart)]) >= 4


def _surely_flat(chart: RunSignals) -> bool:
    curve, planned = chart[_watched(chart)], chart.setting("train.steps")
    if len(curve) < EARLY_WARNING or (planned and chart.steps[-1] < planned / 2) or chart.may_have_gained():
        return False
    error = curve.noise * np.sqrt(12 / len(curve))  # of a straight line's rise
    is_rate = curve.values.min() >= 0 and curve.values.max() <= 1
    return bool(is_rate and 2 * error <= 0.08 and curve.gain.z < 1.5) and _waited(chart) >= EARLY_WARNING / PATIENCE


def _waited(chart: RunSignals) -> float:
    """The steps so far, as a multiple of the patience that this run is owed."""
    planned, rates, last = chart.setting("train.steps"), chart["lr"], chart.steps[-1]
    peak = rates.values.max() if rates else 0.0
    warm = last + 1 - int(rates.steps[(rates.values >= peak / 2).argmax()] if rates else chart.steps[0])
    if _is_over(chart) or _watched(chart) == "teacher_kl":
        return warm / SHORT_PATIENCE
    if planned and last < planned / 4:
        return (last + 1 - chart.steps[0]) / (2 * LONG_PATIENCE)
    if (planned and last < planned / 2) or len(chart[chart.target]) < 30:
        return min(warm / PATIENCE, (last + 1 - chart.steps[0]) / LONG_PATIENCE)
    return warm / PATIENCE


@detector(
    "dead-reward-component",
    Stage.PROGRESS,
    needs=["reward/<component>"],
    categories=[Category.STALL],
    needed_if=lambda chart: not chart.distils,
)
def dead_components(chart: RunSignals, harm: int | None) -> Findings:
    dead = {name: c.values[0] for name, c in chart.components.items() if len(c) >= 20 and np.ptp(c.values) == 0}
    dead = {name: value for name, value in dead.items() if value <= 0}  # one that always pays has been learned
    dead = {name: value for name, value in dead.items() if name in chart.bonuses or name == chart.correctness}
    if not dead or len(chart.components) == 1 or chart.distils:
        return
    only_style_lives = all(map(is_style, chart.components.keys() - dead.keys())) and not all(map(is_style, dead))
    vital = chart.correctness in dead or only_style_lives or is_stalled(chart)
    severity: Severity = "warning" if vital else "info"
    evidence = f"{', '.join(f'{name} is always {number(value)}' for name, value in dead.items())}."
    evidence += " What never varies teaches nothing." if vital else " The other components carry the run."
    yield Finding(
        "dead-reward-component", severity, int(chart[next(iter(dead))].steps[0]), evidence, signals=list(dead)
    )


@detector("noisy-eval", Stage.PROGRESS)
def noisy_eval(chart: RunSignals, harm: int | None) -> Findings:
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


@detector("loss-near-zero", Stage.PROGRESS)
def loss_near_zero(chart: RunSignals, harm: int | None) -> Findings:
    loss, norms = chart["loss"], chart["grad_norm"]
    if len(loss) < 5 or not chart["reward"] or not norms or norms.end <= 0:
        return
    if abs(loss.start) < 1e-3 or abs(loss.values.mean()) < 1e-3 or (loss.values < 0).mean() > 0.2:
        evidence = f"The loss is about {number(loss.end)} while the gradient norm is {number(norms.end)}. Centred"
        evidence += " advantages cancel, so this loss does not measure progress; a gradient of 0 would be abnormal."
        yield Finding("loss-near-zero", "info", None, evidence, signals=["loss", "grad_norm"])


@detector("step-count", Stage.PROGRESS)
def step_count(chart: RunSignals, harm: int | None) -> Findings:
    prompts, group = chart.setting("rollout.prompts"), chart.setting("rollout.group_size")
    if chart.run.framework == "trl" and prompts and group and prompts <= 2 and group > 1:
        evidence = f"TRL counts its batch in completions: each step holds {prompts * group:.0f} of them, but only"
        evidence += (
            f" {counted(int(prompts), 'prompt')}. So an epoch takes many steps, and each step's reward is noisy."
        )
        yield Finding("step-count", "info", None, evidence)
