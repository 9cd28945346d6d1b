"""How the policy's answers changed: their entropy and length.

Healthy runs move all of these a long way. `harm` is the step from which results have been worse, or None.
"""

import numpy as np

from whyrl.doctor.detectors.progress import PATIENCE, SHORT_PATIENCE, is_stalled
from whyrl.doctor.detectors.registry import Findings, Stage, detector
from whyrl.doctor.detectors.severity import find_sustained_rise, severity_for
from whyrl.doctor.diagnosis import Category, Finding, Severity, Tag
from whyrl.doctor.phrases import moved
from whyrl.doctor.signals import CLEAR, FEWEST_POINTS, RunSignals, held
from whyrl.formatting import counted, number
from whyrl.stats.series import Change, Series, running_median

NO_ENTROPY = 1e-3  # nats; how far under it makes no difference
FEW_TOKENS = 50  # too few to reason in


@detector("truncation", Stage.POLICY, needs=["truncated"])
def truncation(chart: RunSignals, harm: int | None) -> Findings:
    if (shares := chart["truncated"]) and not _merely_equal_lengths(chart):
        name, cut = "truncated", held(shares, shares.values >= 0.3)
        most = held(shares, shares.values >= 0.75)
        told = most if len(most) >= FEWEST_POINTS else cut
        share = float(told.values.mean()) if told else 0.0
        evidence = f"{share:.0%} of answers hit the token limit"
    elif chart.length_cap and (lengths := chart["response_length"]):
        name, cut = "response_length", held(lengths, lengths.values >= 0.97 * chart.length_cap)
        most = told = cut
        share, evidence = 1.0, f"Mean length sat at the limit of {number(chart.length_cap)} tokens"
    else:
        return
    if len(cut) < 5:
        return
    easing = chart[name].between(cut.steps[0]).gain.z <= -CLEAR
    severity: Severity
    if len(most) >= FEWEST_POINTS and not (easing or chart.thriving) and _starves(chart, most):
        severity = "critical"
    elif harm is not None and not easing:
        severity = "critical" if share >= 0.5 else "warning"
    elif chart.learned or chart.at_ceiling or easing:
        severity = "warning" if share >= 0.75 else "info"
    else:
        severity = "warning" if share >= (0.5 if len(cut) >= 15 else 0.75) or is_stalled(chart) else "info"
    evidence += f" over the last {counted(len(told), 'logged step')}."
    signals = list(dict.fromkeys([name, "response_length"]))
    yield Finding("truncation", severity, int(cut.steps[0]), evidence, signals=signals)


def _starves(chart: RunSignals, cut_off: Series) -> bool:
    """Whether a stretch of truncation has stopped the learning. Answers cut off after their result teach as usual."""
    first, last = int(cut_off.steps[0]), int(cut_off.steps[-1])
    if last - first >= PATIENCE and not (chart.vouched_for or chart.distils):
        return True
    if chart.gained(first) or chart.at_ceiling:
        return False
    source, ties, norms = chart.ties[0], chart.ties[1].between(first), chart["grad_norm"].between(first)
    if (ties and ties.values.mean() >= 0.75) or (norms and np.mean(norms.values == 0) >= 0.75):
        return True
    if chart.distils:  # a teacher judges an unfinished answer as it does any other
        return False
    if source != "zero_variance" and chart.attainment is not None and 0 <= chart.attainment < 0.15:
        return True  # the log does not count ties, but so low a reward means many
    return last - first >= SHORT_PATIENCE and not chart.may_have_gained(first)


def _merely_equal_lengths(chart: RunSignals) -> bool:
    """Some trainers count every answer as long as its batch's longest as cut off, however short they all are."""
    lengths = chart["response_length"]
    if chart.in_usual_unit("truncated") or not lengths:
        return False
    return lengths.end < 0.5 * chart["truncated"].end * (chart.setting("rollout.max_tokens") or 32)


@detector("entropy-collapse", Stage.POLICY, needs=["entropy"], categories=[Category.COLLAPSE])
def entropy_collapse(chart: RunSignals, harm: int | None) -> Findings:
    entropy = chart["entropy"]
    fall = entropy.shift(-1, floor=NO_ENTROPY)
    gone = held(entropy, entropy.values < NO_ENTROPY)
    if len(gone) >= 5 and entropy.start >= 10 * NO_ENTROPY:  # however it swung on the way
        onset = min(int(gone.steps[0]), fall.onset) if fall else int(gone.steps[0])
        fall = Change(onset, entropy.start, max(float(np.median(gone.values)), 0), np.inf, len(entropy.between(onset)))
    # Coming back down from an explosion is no collapse.
    if fall is None or fall.z < CLEAR or fall.factor < 3 or fall.after > entropy.start / 2:
        return
    evidence = f"Entropy {moved(fall)}"
    halfway = (fall.onset + chart.steps[-1]) / 2
    gaining = chart.may_have_gained() and chart.may_have_gained(halfway)
    stuck = not (chart.at_ceiling or gaining) and fall.points >= 20
    has_room = not chart.learned or (chart.attainment is not None and chart.attainment < 0.7)
    is_poor = not chart.learned or (chart.attainment is not None and chart.attainment < 0.5)
    severity: Severity
    if harm is not None:
        # Healthy runs lose this much too, so it is a cause of the harm only if it went deep or took the variance.
        severity = "critical" if fall.factor >= 10 or _variance_went(chart, fall.onset) else "warning"
        evidence += ", and results are worse too."
    elif stuck and fall.factor >= 100 and (has_room or chart.attainment is None):
        severity, evidence = "critical", f"{evidence}: sampling is all but deterministic, and progress has stopped."
    elif stuck and is_poor and (_variance_went(chart, fall.onset) or (fall.factor >= 5 and not chart.gained())):
        severity, evidence = "warning", f"{evidence}, and progress has stopped short of full marks."
    else:
        if chart.learned or chart.at_ceiling:
            evidence += " while the run learned. That is normal, unless groups come to tie short of full marks."
            names = ["entropy", chart.target]
            yield Finding("productive-sharpening", "info", fall.onset, evidence, signals=names, tag=Tag.REASSURANCE)
        return
    yield Finding("entropy-collapse", severity, fall.onset, evidence, signals=["entropy", chart.ties[0]])


def _variance_went(chart: RunSignals, step: int) -> bool:
    _, ties = chart.ties
    if ties and ties.values[-10:].mean() >= max(0.7, ties.values[:10].mean() + 0.2):
        return True
    spread = chart["reward_std"]
    earlier = spread.between(last=step)
    return bool(earlier) and spread.end <= earlier.values.mean() / 3


@detector("entropy-explosion", Stage.POLICY, needs=["entropy"], categories=[Category.COLLAPSE])
def entropy_explosion(chart: RunSignals, harm: int | None) -> Findings:
    rise, stands = find_sustained_rise(chart["entropy"], harm, factor=2, floor=1e-3)
    if rise is None or rise.size < (0.3 if harm is not None else 0.5):
        return
    if harm is None and rise.factor < 3 and (rise.after < 2 or rise.points < FEWEST_POINTS):
        return
    severity = severity_for(chart, harm, stands)
    if severity == "warning" and stands and rise.after >= 4 and rise.points >= FEWEST_POINTS:
        severity = "critical"  # a choice among 50 tokens at every position is noise
    yield Finding("entropy-explosion", severity, rise.onset, f"Entropy {moved(rise)}.", signals=["entropy"])


@detector("length-collapse", Stage.POLICY, needs=["response_length"], categories=[Category.COLLAPSE])
def length_collapse(chart: RunSignals, harm: int | None) -> Findings:
    lengths = chart["response_length"]
    if len(lengths) < FEWEST_POINTS:
        return
    usual = np.maximum.accumulate(running_median(lengths.values, 5))
    short = held(lengths, lengths.values <= usual / (4 if harm is None else 3))
    if len(short) < 5:
        return
    before, after = float(usual[-len(short)]), float(np.median(short.values))
    if harm is None and after > FEW_TOKENS:
        return
    # Short answers that score well are what a task with short answers asks for.
    poor = chart.attainment is not None and chart.attainment < 0.5
    severity = severity_for(chart, harm)
    if harm is None and not poor:
        severity = "info" if chart.vouched_for else "warning"
    elif severity == "warning" and poor and len(short) >= 20:
        severity = "critical"
    earlier = lengths.between(last=short.steps[0] - 1)
    began = held(earlier, earlier.values <= before ** (2 / 3) * max(after, 1) ** (1 / 3)) or short
    evidence = f"Answers shrank from {number(before)} tokens to {number(after)}"
    evidence += f", and earn {chart.earnings}." if poor else "."
    yield Finding("length-collapse", severity, int(began.steps[0]), evidence, signals=["response_length"])


@detector("length-explosion", Stage.POLICY, needs=["response_length"], categories=[Category.COLLAPSE])
def length_explosion(chart: RunSignals, harm: int | None) -> Findings:
    factor, settled = (2, 5) if harm is None else (1.6, 1)
    rise, stands = find_sustained_rise(chart["response_length"], harm, factor, floor=1, settled=settled)
    if rise is None or (harm is None and (rise.points < 20 or chart.may_have_gained(rise.onset - rise.points // 4))):
        return
    if harm is None and rise.factor < 3 and chart.may_have_gained():
        return  # runs that learn often come to think twice as long
    evidence = f"Mean length {moved(rise)} tokens, with nothing gained."
    runaway = stands and rise.factor >= 5 and rise.points >= 30 and not (chart.gained() or chart.at_ceiling)
    severity = "critical" if runaway else severity_for(chart, harm, stands)
    yield Finding("length-explosion", severity, rise.onset, evidence, signals=["response_length"])
