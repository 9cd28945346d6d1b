"""Harm: reward or a held-out score fell, reward parted from correctness, or the gradient stopped."""

import numpy as np

from whyrl.doctor.detectors.registry import Findings, Stage, detector
from whyrl.doctor.diagnosis import Category, Finding, Severity
from whyrl.doctor.phrases import moved, subject
from whyrl.doctor.signals import CLEAR, FEWEST_POINTS, LIKELY, RunSignals, max_score
from whyrl.formatting import counted, number
from whyrl.stats.series import Change, Series, deepest_dip, standing

# A fall is the best of many splits, sought again at every step, so chance alone reaches 4 standard errors.
SURE = 5.0


@detector("reward-collapse", Stage.OUTCOME, needs=["reward"], categories=[Category.COLLAPSE, Category.SCORE_DROP])
def reward_collapse(chart: RunSignals, harm: int | None) -> Findings:
    name = chart.target
    curve = chart[name]
    if len(curve) < FEWEST_POINTS or name == "teacher_kl":
        return
    fall = _reward_fall(chart, curve)
    if fall and (lost := _share_lost(chart, curve, fall)) >= 0.2:
        evidence = f"Reward {moved(fall)} and has stayed down for {counted(fall.points, 'logged step')}."
        # Under a smaller drop that has not lasted, a run of hard prompts is the likelier story.
        severity: Severity = "critical" if lost >= (0.4 if fall.points >= 10 else 0.6) else "warning"
        if _evals_held_since(chart, fall.onset):
            severity = "warning"
            evidence += " Held-out scores have not followed, so the prompts or the reward may have changed."
        if severity == "critical" or fall.points >= 10:
            yield Finding("reward-collapse", severity, fall.onset, evidence, signals=[name])
        return
    past = curve.between(last=deepest_dip(curve))
    dip = past.fall()
    if dip and dip.z >= SURE and _share_lost(chart, past, dip) >= 0.4 and curve.end > dip.before - dip.size / 2:
        evidence = f"Reward {moved(dip)}, and has since come back to {number(curve.end)}."
        yield Finding("reward-collapse", "info", dip.onset, evidence, signals=[name])


def _reward_fall(chart: RunSignals, curve: Series) -> Change | None:
    """A sure fall, or a merely clear one that tied groups or a deep fall in held-out scores bear out."""
    fall = curve.fall()
    if fall and (fall.z >= SURE or (fall.z >= CLEAR and _ties_followed(chart, fall))):
        return fall
    if not any(finding.severity == "critical" for finding in eval_regression(chart, None)):
        return None
    # A run that its first update wrecks has one good point to show, which alone would prove little.
    first, rest = float(curve.values[0]), float(curve.values[1:].mean())
    at_once = Change(
        int(curve.steps[1]), first, curve.end, (first - max(rest, curve.end)) / curve.noise, len(curve) - 1
    )
    return next((change for change in (at_once, fall) if change and change.z >= CLEAR), None)


def _ties_followed(chart: RunSignals, fall: Change) -> bool:
    """Small batches leave a fall unsure. But groups that mostly disagreed, and now mostly fail alike, settle it."""
    ties = chart["zero_variance"]
    before, after = ties.between(last=fall.onset - 1).values[-20:], ties.between(fall.onset).values
    if min(len(before), len(after)) < 10 or not 0 <= fall.after <= fall.before / 3:
        return False
    return bool(before.mean() <= 0.5 and after.mean() >= 0.8)


def _share_lost(chart: RunSignals, curve: Series, fall: Change) -> float:
    """The fall as a share of what there was to lose, whatever the reward's scale and sign."""
    gained = fall.before - curve.start
    if curve.values.min() >= 0:
        is_rate = curve.values.max() <= 1
        return 0.0 if is_rate and fall.size < 0.02 else fall.size / fall.before  # a few lucky answers are no level
    spread = chart["reward_std"].between(last=fall.onset).values
    # A reward that crosses zero has no natural size but its gain so far and its spread.
    size = max(gained, abs(fall.before), 2 * float(spread.mean()) if len(spread) else 4 * curve.noise)
    return fall.size / size


def _evals_held_since(chart: RunSignals, step: int) -> bool:
    """Whether sets scored both before and well after `step` are no worse for it."""
    late = (step + chart.steps[-1]) / 2
    spanning = [scores for scores in chart.evals.values() if scores.steps[0] < step and scores.steps[-1] >= late]
    earlier = [scores.between(last=step - 1).values.max() for scores in spanning]
    return bool(spanning) and all(0 < 0.9 * best <= s.values[-1] for s, best in zip(spanning, earlier, strict=True))


@detector(
    "no-reward-variance",
    Stage.OUTCOME,
    needs=["zero_variance", "reward_std"],
    categories=[Category.STALL],
    needed_if=lambda chart: not chart.distils,
)
def no_reward_variance(chart: RunSignals, harm: int | None) -> Findings:
    if chart.distils:  # the gradient comes from the teacher
        return
    source, ties = chart.ties
    for share, fewest in ((0.97, 10), (0.9, 20), (0.75, 20)):
        count = standing(ties.values - share)
        if count >= fewest and _beyond_chance(ties, count):
            break
    else:
        return
    onset, tied = int(ties.steps[-count]), float(ties.values[-count:].mean())
    reward = chart["reward"].between(onset)
    stretch = f"the {'last ' if count < len(ties) else ''}{count} logged steps"
    often = f"{'all' if tied == 1 else f'{tied:.0%}'} of {stretch}"
    evidence = {
        "zero_variance": f"{tied:.0%} of groups tied over {stretch}",
        "reward_std": f"Every group tied in {often}",
        "reward": f"Reward was the same in {often}, as it is when groups tie",
        "grad_norm": f"The gradient was exactly 0 in {often}",
    }[source] + (f", at a mean reward of {number(reward.values.mean())}." if reward else ".")
    severity: Severity
    if chart.at_ceiling:
        idle = share > 0.9 and not chart.learned
        severity = "critical" if idle and count >= max(20, 0.9 * len(ties)) else "warning" if idle else "info"
        evidence += " If that is full marks, these prompts have little left to teach."
    elif share < 0.9 or chart.gained(onset, z=CLEAR):
        stuck_low = chart.attainment is not None and chart.attainment < 0.5 and not chart.thriving
        severity = "warning" if len(ties) >= 40 and (stuck_low or not chart.learned) else "info"
    else:
        # A run that learned and now ties on varied prompts has got what it can from them, and is not harmed.
        settled = chart.learned and (chart.attainment is None or chart.attainment >= 0.5) and _varies(reward)
        severity = "warning" if settled or chart.never_succeeds else "critical"  # that is a stall, with nothing to undo
        evidence += " Tied groups give no gradient."
    if source == "zero_variance" and (mostly := standing(ties.values - 0.75)) >= count + 50:
        onset = int(ties.steps[-mostly])
        evidence += f" Most have tied since step {onset}."
    yield Finding("no-reward-variance", severity, onset, evidence, signals=list(dict.fromkeys([source, "reward"])))


def _beyond_chance(ties: Series, count: int) -> bool:
    """With one group a step, streaks of ties come by luck. Is this one too long for the rate before it?"""
    earlier = ties.values[:-count][-50:]
    if len(earlier) < 10 or not np.isin(ties.values, (0, 1)).all():
        return True
    return count >= 50 or float(earlier.mean()) ** ties.values[-count:].sum() < 1e-5


def _varies(reward: Series) -> bool:
    return bool(reward) and float(np.mean(np.isclose(reward.values, reward.end, rtol=1e-2))) < 0.8


@detector("eval-regression", Stage.OUTCOME, needs=["eval"], categories=[Category.COLLAPSE, Category.SCORE_DROP])
def eval_regression(chart: RunSignals, harm: int | None) -> Findings:
    falls = {name: fall for name, scores in chart.evals.items() if (fall := _eval_fall(scores, len(chart.evals)))}
    if not falls:
        return
    deep = [fall for fall in falls.values() if _is_deep(fall)]
    # One set among several that hold is forgetting, which is worth a look but not a rollback.
    severity: Severity = "critical" if 2 * len(deep) > len(chart.evals) else "warning"
    told = [f"{name} {moved(fall)}, by {fall.z:.0f} standard errors" for name, fall in list(falls.items())[:3]]
    more = f", and {len(falls) - 3} more sets fell" if len(falls) > 3 else ""
    onset = min(fall.onset for fall in falls.values())
    yield Finding("eval-regression", severity, onset, f"{'; '.join(told)}{more}.", signals=list(falls))


def _is_deep(fall: Change) -> bool:
    sure = fall.z >= (SURE if fall.points < 3 else SURE - 1)
    return sure and fall.size >= (0.3 if fall.points > 1 else 0.45) * abs(fall.before)


def _eval_fall(scores: Series, sets: int) -> Change | None:
    fall = scores.fall(points=1)
    if fall is None or fall.size < max(0.08 * abs(fall.before), 0.02 * (max_score(scores.values) or 0)):
        return None
    # Each further evaluation and each further set is one more chance of a fluke.
    needed = np.sqrt(2 * np.log(100 * sets * (len(scores) - 1) ** 1.5))
    return fall if fall.z >= needed else None


@detector("reward-hacking", Stage.OUTCOME, needs=["eval", "reward/<correctness>"], categories=[Category.SCORE_DROP])
def reward_hacking(chart: RunSignals, harm: int | None) -> Findings:
    reward = chart["reward"]
    if len(reward) < FEWEST_POINTS:
        return
    paid = next((name for name in ["reward", *chart.bonuses] if _rose_much(chart[name])), None)
    if paid is None:
        return
    rise = f"{subject(paid)} {moved(chart[paid].gain)}"
    for name in [*([chart.correctness] if chart.correctness else []), *chart.evals]:
        truth = chart[name]
        fall = _eval_fall(truth, len(chart.evals)) if name in chart.evals else truth.fall()
        if fall and fall.z >= SURE and fall.size >= 0.25 * abs(fall.before) and _kept_pay(chart[paid], fall.onset):
            if name in chart.evals and any(scores.gain.z >= CLEAR for scores in chart.evals.values()):
                continue
            severity: Severity = "critical" if fall.size >= 0.5 * abs(fall.before) else "warning"
            evidence = f"{rise} while {name} {moved(fall)}."
            yield Finding("reward-hacking", severity, fall.onset, evidence, signals=[name, paid])
            return
    if paid == "reward" and len(reward) >= 30 and (flat := _unmoved_truth(chart)):
        evidence = f"{rise} while {flat} stayed near {number(chart[flat].values.mean())}."
        yield Finding("reward-hacking", "warning", int(reward.steps[0]), evidence, signals=[flat, paid])


def _rose_much(curve: Series) -> bool:
    gain = curve.gain
    return gain.z >= 4 and gain.size >= 0.2 * max(abs(gain.before), abs(gain.after))


def _kept_pay(pay: Series, step: int) -> bool:
    """Whether pay is as high as it was at `step`. If it fell too, that is a collapse and no hack."""
    earlier = pay.between(last=step - 1)
    return not earlier or pay.end >= earlier.end - 0.1 * abs(earlier.end)


def _unmoved_truth(chart: RunSignals) -> str | None:
    """A measure of correctness that had room and time to follow the reward, and surely did not, if none did."""
    if any(scores.gain.z >= 1.5 for scores in chart.evals.values()):
        return None
    if chart.correctness:
        truth = chart[chart.correctness]
        # Learning the format first is normal. Being paid ever more for answers that are all wrong is not.
        climbs_from_below = truth.values.min() < 0 and truth.gain.z >= LIKELY  # 0 is not the floor of every scale
        return chart.correctness if truth.values[len(truth) // 2 :].mean() <= 0.05 and not climbs_from_below else None
    for name, scores in chart.evals.items():
        marks = max_score(scores.values) or abs(scores.end)
        at_most = scores.gain.after - scores.gain.before + 2 * scores.noise
        watched = len(scores) >= 4 and _rose_much(chart["reward"].between(scores.steps[0], scores.steps[-1]))
        if watched and at_most <= 0.08 * marks and scores.end < 0.8 * marks and scores.noise < abs(scores.end) / 4:
            return name
    return None
