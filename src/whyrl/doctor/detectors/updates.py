"""The numerics of the update: NaN, KL, the gradient, importance ratios, and the gap between sampler and trainer."""

import numpy as np

from whyrl.doctor.causes.evidence import chosen
from whyrl.doctor.causes.rules import FAIR, Rule
from whyrl.doctor.detectors.registry import Findings, Stage, detector
from whyrl.doctor.detectors.severity import find_sustained_rise, severity_for, views
from whyrl.doctor.diagnosis import Category, Finding, Severity, Tag
from whyrl.doctor.phrases import moved, subject
from whyrl.doctor.signals import FEWEST_POINTS, RunSignals, held
from whyrl.formatting import counted, number
from whyrl.stats.series import SUSTAINED, Series, running_median, standing

WILD = 30  # times its neighbours: a spike
LEAD = 15  # points by which a spike may precede the harm that it is blamed for


@detector("non-finite", Stage.DIVERGENCE, needs=["grad_norm", "loss"])
def non_finite(chart: RunSignals, harm: int | None) -> Findings:
    names = [
        name for name in ("loss", "grad_norm", "kl", "entropy", "reward", "teacher_kl") if name in chart.run.signals
    ]
    bad = {name: ~np.isfinite(chart.run.signals[name].values) for name in names}
    bad = {name: mask for name, mask in bad.items() if mask.any()}
    if not bad:
        yield from _unscored(chart)
        return
    streaks = {name: standing(np.where(mask, 1.0, -1.0)) for name, mask in bad.items()}
    name = max(bad, key=lambda name: (streaks[name], bad[name].sum()))
    steps, mask, streak = chart.run.signals[name].steps, bad[name], streaks[name]
    onset = int(steps[-streak] if streak >= SUSTAINED else steps[mask][0])
    evidence = f"{subject(name)} was NaN or infinite in {mask.sum()} of {counted(len(mask), 'logged step')}"
    # A loss scaler overflows for its first few steps, and now and then later; it skips those updates.
    scaling = list(bad) == ["grad_norm"] and len(mask) < FEWEST_POINTS
    severity: Severity
    if (streak >= SUSTAINED and not scaling) or (sum(mask[-1] for mask in bad.values()) >= 2 and "loss" in bad):
        severity, evidence = "warning" if chart.gained(onset, z=5) else "critical", f"{evidence}, and still is."
    elif harm is not None or (mask.sum() >= 5 and mask.mean() >= 0.1) or (mask[-1] and name != "grad_norm"):
        severity, evidence = "warning", f"{evidence}."
    else:
        severity, evidence = "info", f"{evidence}. A few skipped updates do no harm."
    yield Finding("non-finite", severity, onset, evidence, signals=list(dict.fromkeys([name, *bad])))


def _unscored(chart: RunSignals) -> Findings:
    lost = held(chart["unscored"], chart["unscored"].values >= 0.2)
    if len(lost) >= 5:
        share = lost.values.mean()
        evidence = f"The grader or the environment left {share:.0%} of episodes unscored in the last {len(lost)} steps."
        severity: Severity = "critical" if share >= 0.9 else "warning"
        yield Finding(
            "non-finite", severity, int(lost.steps[0]), evidence, signals=["unscored"], tag=Tag.REWARDS_MISSING
        )


@detector("kl-blowup", Stage.DIVERGENCE, needs=["kl"])
def kl_blowup(chart: RunSignals, harm: int | None) -> Findings:
    kl = Series(chart["kl"].steps, np.abs(chart["kl"].values))  # the k1 estimate can run away downwards
    if len(kl) < SUSTAINED:
        return
    # KL starts at 0, so it always grows by a large factor. Its level counts where the unit is known; else its
    # growth beyond the level of the run's first half.
    per_token = chart.in_usual_unit("kl")
    high = (1.0 if harm is None else 0.5) if per_token else max(1.0, 10 * float(np.median(kl.values[: len(kl) // 2])))
    far = held(kl, kl.values >= high)
    if per_token and starts_high(kl):
        evidence = f"KL was already {number(kl.values[0])} at step {kl.steps[0]}, when it should be near 0."
        severity: Severity = "info" if chart.learned and harm is None else "warning"
        yield Finding("kl-blowup", severity, int(kl.steps[0]), evidence, signals=["kl"])
        if not far or far.end < 10 * kl.start:
            return
    if len(far) < (5 if harm is None else SUSTAINED):
        yield from _spikes(chart, "kl", "kl-blowup", harm, least=high)
        return
    level = far.end
    severity = severity_for(chart, harm)
    if harm is None and level >= 10 * high:
        severity = "warning" if chart.thriving or len(far) < FEWEST_POINTS else "critical"
    elif harm is None and chart.learned and level < 2 * high:
        severity = "info"
    earlier = kl.between(last=far.steps[0] - 1)
    evidence = (
        f"KL to the reference has been over {number(high)} for {len(far)} logged steps and is now {number(level)}"
    )
    evidence += f"; before, it was about {number(np.median(earlier.values))}." if earlier else "."
    yield Finding("kl-blowup", severity, int(far.steps[0]), evidence, signals=["kl"])


def starts_high(kl: Series) -> bool:
    return bool(kl) and kl.steps[0] <= 1 and min(kl.values[0], kl.start) >= 0.1


@detector("gradient-spike", Stage.UPDATE, needs=["grad_norm"], categories=[Category.INSTABILITY])
def gradient_spike(chart: RunSignals, harm: int | None) -> Findings:
    norms = _live_gradient(chart)
    rise, stands = find_sustained_rise(norms, harm, factor=10 if harm is None else 5, floor=1e-12, settled=5)
    # A run that starts with tied groups starts with next to no gradient: finding one is no spike.
    if rise and rise.after >= 5 * np.quantile(norms.between(last=rise.onset - 1).values, 0.9):
        if harm is not None or rise.points >= 10:
            evidence = f"The gradient norm {moved(rise)}."
            yield Finding(
                "gradient-spike", severity_for(chart, harm, stands), rise.onset, evidence, signals=["grad_norm"]
            )
    else:
        yield from _spikes(chart, "grad_norm", "gradient-spike", harm, least=0)


def _live_gradient(chart: RunSignals) -> Series:
    """Without the steps at which every group tied, whose gradient is 0 or only the KL term's."""
    norms, (source, ties) = chart["grad_norm"], chart.ties
    live = norms.values > 0
    if source != "reward":
        live &= ~np.isin(norms.steps, ties.steps[ties.values == 1])
    return Series(norms.steps[live], norms.values[live])


def _spikes(chart: RunSignals, name: str, symptom: str, harm: int | None, least: float) -> Findings:
    """Single wild values: normal, unless harm follows one or they keep coming."""
    curve = _live_gradient(chart) if name == "grad_norm" else chart[name]
    if len(curve) < FEWEST_POINTS:
        return
    usual = np.maximum(running_median(curve.values, 7), np.quantile(curve.values, 0.75))
    wild = (curve.values > WILD * usual) & (curve.values > least) & (usual > 0)
    if not wild.any():
        return
    if harm is not None:
        at = int(curve.steps.searchsorted(harm))
        if leading := [index for index in range(max(0, at - LEAD), min(at + 2, len(curve))) if wild[index]]:
            step, value, level = (array[leading[0]] for array in (curve.steps, curve.values, usual))
            evidence = (
                f"{subject(name)} leapt from about {number(level)} to {number(value)}, as results were about to fall."
            )
            yield Finding(symptom, "warning", int(step), evidence, signals=[name])
            return
    onset = int(curve.steps[wild][0])
    evidence = f"{subject(name)} spiked {counted(int(wild.sum()), 'time')}, up to {number(curve.values[wild].max())}"
    evidence += f" against a usual {number(np.median(curve.values))}"
    recent = wild[len(wild) // 2 :]
    if recent.sum() >= 10 and recent.mean() >= (0.2 if chart.learned else 0.08):
        yield Finding(symptom, "warning", onset, f"{evidence}, and the spikes keep coming.", signals=[name])
    else:
        evidence += ". A spike matters only if the level or the reward changes after it."
        yield Finding("isolated-spike", "info", onset, evidence, signals=[name], tag=Tag.REASSURANCE)


@detector(
    "ratio-explosion",
    Stage.UPDATE,
    needs=["clip_fraction", "ratio_max"],
    categories=[Category.INSTABILITY],
    rules=[Rule("gspo-clip", FAIR, chosen("algorithm.ratio", "sequence"))],
)
def ratio_explosion(chart: RunSignals, harm: int | None) -> Findings:
    # A sequence-level clip is narrow by design, and takes a large share of a healthy run's tokens.
    by_sequence = chart.run.settings.get("algorithm.ratio") == "sequence"
    limits = {"clip_fraction": 0.8 if by_sequence else 0.2, "ratio_max": 100 if harm is None else 10}
    for name, limit in limits.items():
        high, stands = _over(chart[name], limit, harm)
        if high:
            level = float(np.median(high.values))
            told = f"The clip took {level:.0%} of tokens" if limit < 1 else f"The largest ratio was {number(level)}"
            evidence = f"{told} over {counted(len(high), 'logged step')}: updates go far from the policy that sampled."
            yield Finding(
                "ratio-explosion", severity_for(chart, harm, stands), int(high.steps[0]), evidence, signals=[name]
            )
            return


def _over(curve: Series, limit: float, harm: int | None) -> tuple[Series | None, bool]:
    """The stretch over a limit, at the end or else at the time of the harm, and whether it still stands."""
    for part, stands in views(curve, harm):
        high = held(part, part.values >= limit)
        if len(high) >= (5 if harm is None else SUSTAINED):
            return high, stands
    return None, False


@detector("sampler-mismatch", Stage.UPDATE, needs=["mismatch"])
def sampler_mismatch(chart: RunSignals, harm: int | None) -> Findings:
    signed = chart["mismatch"]
    gap = Series(signed.steps, np.abs(signed.values))
    if stale := chart.stale_gap:  # the lag opens a gap by design, so the fresh steps are no level to have risen from
        gap = stale
    rise, stands = find_sustained_rise(gap, harm, factor=3, floor=1e-4)
    # Kernels in bf16 differ by 0.01 to 0.03 nats. Other units (probabilities, k3) give smaller numbers for one gap.
    notable = 0.05 if chart.in_usual_unit("mismatch") else 0.02
    notable *= 2 if stale else 1
    if rise and rise.after >= notable:
        onset, level, evidence = rise.onset, rise.after, f"The gap between sampler and trainer {moved(rise)}."
    elif len(high := held(gap, gap.values >= (2 * notable if chart.learned else notable))) >= 5:
        onset, level, stands = int(high.steps[0]), high.end, True
        evidence = f"The gap between sampler and trainer has been about {number(level)} for {len(high)} logged steps."
    elif chart.is_agent and (past := _over(gap, 10 * notable, harm)[0]):  # one that stops calling tools closes the gap
        onset, level, stands = int(past.steps[0]), float(np.median(past.values)), False
        evidence = f"The gap between sampler and trainer was about {number(level)} until results fell."
    else:
        return
    severity = severity_for(chart, harm, stands)
    if severity == "info" and level >= 4 * notable:
        severity = "warning"
    yield Finding("sampler-mismatch", severity, onset, evidence, signals=["mismatch"])
