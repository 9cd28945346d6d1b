"""How the policy's answers changed: their entropy, length, turns and experts.

Healthy runs move all of these a long way. `harm` is the step from which results have been worse, or None.
"""

from collections.abc import Iterator

import numpy as np

from whyrl.doctor.chart import CLEAR, FEWEST_POINTS, Chart, held
from whyrl.doctor.detectors.weighing import excursion, weigh
from whyrl.doctor.diagnosis import Finding, Severity
from whyrl.doctor.wording import counted, moved, number
from whyrl.stats.series import running_median

FEW_TOKENS = 50  # too few to reason in


def entropy_collapse(chart: Chart, harm: int | None) -> Iterator[Finding]:
    fall = chart["entropy"].shift(-1, floor=1e-6)
    if fall is None or fall.z < CLEAR or fall.factor < 3:
        return
    evidence = f"Entropy {moved(fall)}"
    halfway = (fall.onset + chart.steps[-1]) / 2
    stuck = not chart.at_ceiling and fall.points >= FEWEST_POINTS and not chart.gained(halfway)
    has_room = not chart.learned or (chart.attainment is not None and chart.attainment < 0.7)
    severity: Severity
    if harm is not None:
        severity, evidence = "critical", f"{evidence}, and results went with it."
    elif stuck and fall.factor >= 100 and (has_room or chart.attainment is None):
        severity, evidence = "critical", f"{evidence}: sampling is all but deterministic, and progress has stopped."
    elif stuck and has_room and (_variance_went(chart, fall.onset) or not chart.gained()):
        severity, evidence = "warning", f"{evidence}, and progress has stopped short of full marks."
    else:
        if chart.learned or chart.at_ceiling:
            evidence += " while the run learned. That is normal, unless groups come to tie short of full marks."
            yield Finding("productive-sharpening", "info", fall.onset, evidence, signals=["entropy", chart.target])
        return
    yield Finding("entropy-collapse", severity, fall.onset, evidence, signals=["entropy", chart.ties[0]])


def _variance_went(chart: Chart, step: int) -> bool:
    if ties := chart["zero_variance"]:
        return ties.end >= 0.7 and ties.end - ties.start >= 0.2
    spread = chart["reward_std"]
    earlier = spread.between(last=step)
    return bool(earlier) and spread.end <= earlier.values.mean() / 3


def entropy_explosion(chart: Chart, harm: int | None) -> Iterator[Finding]:
    rise, stands = excursion(chart["entropy"], harm, factor=2, floor=1e-3)
    if rise is None or rise.size < (0.3 if harm is not None else 0.5):
        return
    if harm is None and rise.factor < 3 and rise.after < 2:
        return
    severity = weigh(chart, harm, stands)
    if severity == "warning" and stands and rise.after >= 4 and rise.points >= FEWEST_POINTS:
        severity = "critical"  # a choice among 50 tokens at every position is noise
    yield Finding("entropy-explosion", severity, rise.onset, f"Entropy {moved(rise)}.", signals=["entropy"])


def length_collapse(chart: Chart, harm: int | None) -> Iterator[Finding]:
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
    severity = weigh(chart, harm)
    if harm is None and not poor and chart.learned:
        severity = "info"
    elif severity == "warning" and poor and len(short) >= 20:
        severity = "critical"
    earlier = lengths.between(last=short.steps[0] - 1)
    began = held(earlier, earlier.values <= 0.7 * before) or short
    evidence = f"Answers shrank from {number(before)} tokens to {number(after)}"
    evidence += f", and earn {chart.attainment:.0%} of full marks." if poor else "."
    yield Finding("length-collapse", severity, int(began.steps[0]), evidence, signals=["response_length"])


def length_explosion(chart: Chart, harm: int | None) -> Iterator[Finding]:
    rise, stands = excursion(chart["response_length"], harm, factor=2 if harm is None else 1.6, floor=1)
    if rise is None or (harm is None and (rise.points < 10 or chart.gained(rise.onset - rise.points // 4))):
        return
    evidence = f"Mean length {moved(rise)} tokens, with nothing gained."
    yield Finding("length-explosion", weigh(chart, harm, stands), rise.onset, evidence, signals=["response_length"])


def truncation(chart: Chart, harm: int | None) -> Iterator[Finding]:
    if shares := chart["truncated"]:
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
    if len(most) >= FEWEST_POINTS and not (easing or chart.thriving):
        severity = "critical"
    elif harm is not None and not easing:
        severity = "critical" if share >= 0.5 else "warning"
    elif chart.learned or chart.at_ceiling or easing:
        severity = "warning" if share >= 0.75 else "info"
    else:
        severity = "warning" if share >= 0.5 or len(cut) >= 40 else "info"
    evidence += f" over the last {counted(len(told), 'logged step')}."
    signals = list(dict.fromkeys([name, "response_length"]))
    yield Finding("truncation", severity, int(cut.steps[0]), evidence, signals=signals)


def strategy_shift(chart: Chart, harm: int | None) -> Iterator[Finding]:
    rise, stands = excursion(chart["turns"], harm, factor=1.5, floor=0.1)
    if rise is None:
        return
    evidence = f"Turns an episode {moved(rise)}."
    severity = weigh(chart, harm, stands)
    if harm is None and chart.gained(rise.onset):
        severity, evidence = "info", f"{evidence} Reward rose with them."
    elif harm is None:
        severity, evidence = (
            "warning",
            f"{evidence} Reward has not risen with them, and such a jump can precede a fall.",
        )
    yield Finding("strategy-shift", severity, rise.onset, evidence, signals=["turns", "reward"])


def router_collapse(chart: Chart, harm: int | None) -> Iterator[Finding]:
    fall = chart["router/entropy"].fall()
    if fall is None or fall.z < 2 * CLEAR or fall.size < 0.25 * fall.before:
        return
    # Entropy is the log of the number of experts that are in effect in use.
    evidence = f"Routing entropy {moved(fall)}: {np.exp(-fall.size):.0%} as many experts share the load."
    severity: Severity = "critical" if harm is not None else "warning"
    yield Finding("router-collapse", severity, fall.onset, evidence, signals=["router/entropy", "router/flips"])
