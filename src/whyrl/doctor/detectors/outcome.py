"""Detect worse results: reward or a held-out score fell, reward is hacked, or the gradient stopped."""

import numpy as np

from whyrl.doctor.detectors.registry import Findings, Stage, detector
from whyrl.doctor.diagnosis import Finding, Severity, Tag, capitalize_signal, describe_change
from whyrl.doctor.signals import CLEAR, FEWEST_POINTS, LIKELY, RunSignals, max_score
from whyrl.formatting import counted, number
from whyrl.stats.series import Change, Series, deepest_dip, median, trailing_run_length

# A fall is the best of many splits, sought again at every step, so chance alone reaches 4 standard errors.
SURE_Z = 5.0


@detector("reward-collapse", Stage.OUTCOME, needs=["reward"])
def detect_reward_collapse(signals: RunSignals, regressed_at: int | None) -> Findings:
    name = signals.target
    curve = signals[name]
    if len(curve) < FEWEST_POINTS or name == "teacher_kl":
        return
    fall = _find_reward_fall(signals, curve)
    if fall and (lost := _fraction_lost(signals, curve, fall)) >= 0.2:
        evidence = f"Reward {describe_change(fall)} and has stayed down for {counted(fall.points, 'logged step')}."
        # Under a smaller drop that has not lasted, a run of hard prompts is the likelier explanation.
        severity: Severity = "critical" if lost >= (0.4 if fall.points >= 10 else 0.6) else "warning"
        if _evals_held_since(signals, fall.onset):
            severity = "warning"
            evidence += " Held-out scores have not followed, so the prompts or the reward may have changed."
        if severity == "critical" or fall.points >= 10:
            yield Finding("reward-collapse", severity, fall.onset, evidence, signals=[name])
        return
    until_dip = curve.between(last=deepest_dip(curve))
    dip = until_dip.fall()
    has_recovered = dip and curve.end > dip.before - dip.size / 2
    if dip and has_recovered and dip.z >= SURE_Z and _fraction_lost(signals, until_dip, dip) >= 0.4:
        evidence = f"Reward {describe_change(dip)}, and has since come back to {number(curve.end)}."
        yield Finding("reward-collapse", "info", dip.onset, evidence, signals=[name])


def _find_reward_fall(signals: RunSignals, curve: Series) -> Change | None:
    """Return a sure fall, or a merely clear one that zero-variance groups or a deep fall in the evals confirm."""
    fall = curve.fall()
    if fall and (fall.z >= SURE_Z or (fall.z >= CLEAR and _variance_vanished_after(signals, fall))):
        return fall
    if not any(finding.severity == "critical" for finding in detect_eval_regression(signals, None)):
        return None
    # A run that its first update wrecks has one good point to show, which alone would prove little.
    first, rest = float(curve.values[0]), float(curve.values[1:].mean())
    z = (first - max(rest, curve.end)) / curve.noise
    at_once = Change(int(curve.steps[1]), first, curve.end, z, len(curve) - 1)
    return next((change for change in (at_once, fall) if change and change.z >= CLEAR), None)


def _variance_vanished_after(signals: RunSignals, fall: Change) -> bool:
    """Return whether most groups had reward variance before a fall, and now fail alike. That confirms a noisy fall."""
    zero_variance = signals["zero_variance"]
    before, after = zero_variance.between(last=fall.onset - 1).values[-20:], zero_variance.between(fall.onset).values
    if min(len(before), len(after)) < 10 or not 0 <= fall.after <= fall.before / 3:
        return False
    return bool(before.mean() <= 0.5 and after.mean() >= 0.8)


def _fraction_lost(signals: RunSignals, curve: Series, fall: Change) -> float:
    """Return the fall as a fraction of what there was to lose, whatever the reward's scale and sign."""
    gained = fall.before - curve.start
    if curve.values.min() >= 0:
        is_rate = curve.values.max() <= 1
        return 0.0 if is_rate and fall.size < 0.02 else fall.size / fall.before  # a few lucky answers are no level
    spread = signals["reward_std"].between(last=fall.onset).values
    # A reward that crosses zero has no natural size but its gain so far and its spread.
    size = max(gained, abs(fall.before), 2 * float(spread.mean()) if len(spread) else 4 * curve.noise)
    return fall.size / max(size, 1e-30)


def _evals_held_since(signals: RunSignals, step: int) -> bool:
    """Return whether the eval sets that were scored both before and well after `step` are no worse."""
    late = (step + signals.steps[-1]) / 2
    spanning = [scores for scores in signals.evals.values() if scores.steps[0] < step and scores.steps[-1] >= late]
    earlier = [scores.between(last=step - 1).values.max() for scores in spanning]
    return bool(spanning) and all(0 < 0.9 * best <= s.values[-1] for s, best in zip(spanning, earlier, strict=True))


@detector(
    "no-reward-variance",
    Stage.OUTCOME,
    needs=["zero_variance", "reward_std"],
    needed_if=lambda signals: not signals.has_teacher,
)
def detect_no_reward_variance(signals: RunSignals, regressed_at: int | None) -> Findings:
    if signals.has_teacher:  # the gradient comes from the teacher
        return
    source, zero_variance = signals.zero_variance_source, signals.zero_variance_fraction
    for fraction, min_points in ((0.97, 10), (0.9, 20), (0.75, 20)):
        count = trailing_run_length(zero_variance.values - fraction)
        if count >= min_points and _is_beyond_chance(zero_variance, count):
            break
    else:
        return
    onset, mean_fraction = int(zero_variance.steps[-count]), float(zero_variance.values[-count:].mean())
    reward = signals["reward"].between(onset)
    stretch = f"the {'last ' if count < len(zero_variance) else ''}{count} logged steps"
    often = f"{'all' if mean_fraction == 1 else f'{mean_fraction:.0%}'} of {stretch}"
    evidence = {
        "zero_variance": f"{mean_fraction:.0%} of groups had zero reward variance over {stretch}",
        "reward_std": f"Every group had zero reward variance in {often}",
        "reward": f"Reward was the same in {often}, which suggests zero reward variance",
        "grad_norm": f"The gradient was exactly 0 in {often}",
    }[source] + (f", at a mean reward of {number(reward.values.mean())}." if reward else ".")
    severity: Severity
    if signals.at_ceiling:
        never_learned = fraction > 0.9 and not signals.learned
        from_start = count >= max(20, 0.9 * len(zero_variance))
        severity = ("critical" if from_start else "warning") if never_learned else "info"
        evidence += " If that is the maximum, these prompts have little left to teach."
    elif fraction < 0.9 or signals.gained(onset, z=CLEAR):
        has_hardly_begun = bool(reward) and reward.values.min() == 0 == median(reward.values[-20:])
        stuck_low = has_hardly_begun or (signals.scores_below(0.5) and not signals.still_improving)
        severity = "warning" if len(zero_variance) >= 40 and (stuck_low or not signals.learned) else "info"
    else:
        # A run that learned, and whose reward still varies between prompts, has got what it can from them.
        settled = signals.learned and not signals.scores_below(0.5) and _varies(reward)
        # An agent that never succeeds has stalled, and there is nothing to undo.
        severity = "warning" if settled or signals.agent_never_succeeds else "critical"
        evidence += " Such groups give no gradient."
    if source == "zero_variance" and (mostly := trailing_run_length(zero_variance.values - 0.75)) >= count + 50:
        onset = int(zero_variance.steps[-mostly])
        evidence += f" Most have had zero variance since step {onset}."
    yield Finding("no-reward-variance", severity, onset, evidence, signals=list(dict.fromkeys([source, "reward"])))


def _is_beyond_chance(zero_variance: Series, count: int) -> bool:
    """Return whether a streak of zero variance is too long to be luck, which it can be with one group per step."""
    earlier = zero_variance.values[:-count][-50:]
    if len(earlier) < 10 or not np.isin(zero_variance.values, (0, 1)).all():
        return True
    return count >= 50 or float(earlier.mean()) ** zero_variance.values[-count:].sum() < 1e-5


def _varies(reward: Series) -> bool:
    return bool(reward) and float(np.mean(np.isclose(reward.values, reward.end, rtol=1e-2))) < 0.8


@detector("no-gradient", Stage.OUTCOME)
def detect_no_gradient(signals: RunSignals, regressed_at: int | None) -> Findings:
    """A logger may write 0 for a norm that it does not have, so this holds only while nothing is learned."""
    zeros = signals.zero_gradient_despite_variance
    is_whole_log = len(zeros) == len(signals["grad_norm"])
    if len(zeros) < (3 if is_whole_log else 8) or zeros.values.any() or signals.gained(zeros.steps[0], z=CLEAR):
        return
    onset = int(zeros.steps[0])
    lost = (signals[name].between(onset).values for name in ("truncated", "unscored"))
    if not (signals.at_ceiling or any(len(fractions) and fractions.mean() >= 0.3 for fractions in lost)):
        evidence = (
            f"The gradient norm was exactly 0 in {len(zeros)} logged steps on which rewards varied within groups."
        )
        yield Finding("no-gradient", "critical", onset, evidence, signals=["grad_norm", signals.zero_variance_source])


@detector("eval-regression", Stage.OUTCOME, needs=["eval"])
def detect_eval_regression(signals: RunSignals, regressed_at: int | None) -> Findings:
    sets = len(signals.evals)
    falls = {name: fall for name, scores in signals.evals.items() if (fall := find_eval_fall(scores, sets))}
    if not falls:
        return
    deep = [fall for fall in falls.values() if _is_deep(fall)]
    # One set among several that hold is forgetting, which is worth a look but not a rollback.
    severity: Severity = "critical" if 2 * len(deep) > sets else "warning"
    parts = [f"{name} {describe_change(fall)}, by {fall.z:.0f} standard errors" for name, fall in falls.items()]
    more = f", and {counted(len(falls) - 3, 'more set')} fell" if len(falls) > 3 else ""
    onset = min(fall.onset for fall in falls.values())
    yield Finding("eval-regression", severity, onset, f"{'; '.join(parts[:3])}{more}.", signals=list(falls))


def _is_deep(fall: Change) -> bool:
    sure = fall.z >= (SURE_Z if fall.points < 3 else SURE_Z - 1)
    return sure and fall.size >= (0.3 if fall.points > 1 else 0.45) * abs(fall.before)


def find_eval_fall(scores: Series, sets: int) -> Change | None:
    fall = scores.fall(points=1)
    if fall is None or fall.size < max(0.08 * abs(fall.before), 0.02 * (max_score(scores.values) or 0)):
        return None
    # Each further evaluation and each further set is one more chance of a fluke.
    needed = np.sqrt(2 * np.log(100 * sets * (len(scores) - 1) ** 1.5))
    return fall if fall.z >= needed else None


@detector("reward-hacking", Stage.OUTCOME, needs=["eval", "reward/<correctness>"])
def detect_reward_hacking(signals: RunSignals, regressed_at: int | None) -> Findings:
    reward = signals["reward"]
    if len(reward) < FEWEST_POINTS:
        return
    rising = next((name for name in ["reward", *signals.auxiliary_rewards] if _rose_much(signals[name])), None)
    if rising is None:
        return
    rise = f"{capitalize_signal(rising)} {describe_change(signals[rising].gain)}"
    for name in [*([signals.correctness] if signals.correctness else []), *signals.evals]:
        true_score = signals[name]
        fall = find_eval_fall(true_score, len(signals.evals)) if name in signals.evals else true_score.fall()
        if not (fall and fall.z >= SURE_Z and fall.size >= 0.25 * abs(fall.before)):
            continue
        an_eval_rose = name in signals.evals and any(scores.gain.z >= CLEAR for scores in signals.evals.values())
        if _stayed_high(signals[rising], fall.onset) and not an_eval_rose:
            severity: Severity = "critical" if fall.size >= 0.5 * abs(fall.before) else "warning"
            evidence = f"{rise} while {name} {describe_change(fall)}."
            yield Finding("reward-hacking", severity, fall.onset, evidence, signals=[name, rising])
            return
    if rising == "reward" and (stuck := _find_eval_at_floor(signals)):
        evidence = f"{rise} while {stuck} never exceeded {number(signals[stuck].values.max())}."
        onset = int(signals[stuck].between(reward.steps[0]).steps[0])
        yield Finding("reward-hacking", "warning", onset, evidence, signals=[stuck, rising], tag=Tag.EVAL_AT_FLOOR)
    elif rising == "reward" and len(reward) >= 30 and (flat := _find_flat_true_score(signals)):
        evidence = f"{rise} while {flat} stayed near {number(signals[flat].values.mean())}."
        yield Finding("reward-hacking", "warning", int(reward.steps[0]), evidence, signals=[flat, rising])


def _rose_much(curve: Series) -> bool:
    gain = curve.gain
    return gain.z >= 4 and gain.size >= 0.2 * max(abs(gain.before), abs(gain.after))


def _stayed_high(reward: Series, step: int) -> bool:
    """Return whether the reward is as high as it was at `step`. If it fell too, that is a collapse and not a hack."""
    earlier = reward.between(last=step - 1)
    return not earlier or reward.end >= earlier.end - 0.1 * abs(earlier.end)


def _find_eval_at_floor(signals: RunSignals) -> str | None:
    """Return an eval set that stayed at 0 while much of the training set came to be solved, if every set did."""
    reward, sets = signals["reward"], signals.evals.values()
    stuck = all(len(scores) >= 2 and 0 <= scores.values.min() <= scores.values.max() <= 0.02 for scores in sets)
    watched = all(_rose_much(reward.between(last=scores.steps[-1])) for scores in sets)
    return next(iter(signals.ordinary_evals), None) if stuck and watched and not signals.scores_below(0.3) else None


def _find_flat_true_score(signals: RunSignals) -> str | None:
    """Return a measure of correctness that had room and time to follow the reward and did not, if none did."""
    if any(scores.gain.z >= 1.5 for scores in signals.evals.values()):
        return None
    if signals.correctness:
        true_score = signals[signals.correctness]
        # Learning the format first is normal. A rising reward for answers that are all wrong is not.
        climbs = true_score.values.min() < 0 and true_score.gain.z >= LIKELY  # 0 is not the floor of every scale.
        return signals.correctness if true_score.values[len(true_score) // 2 :].mean() <= 0.05 and not climbs else None
    for name, scores in signals.evals.items():
        maximum = max_score(scores.values) or abs(scores.end)
        at_most = scores.gain.after - scores.gain.before + 2 * scores.noise
        watched = len(scores) >= 4 and _rose_much(signals["reward"].between(scores.steps[0], scores.steps[-1]))
        if watched and at_most <= 0.08 * maximum and scores.end < 0.8 * maximum and scores.noise < abs(scores.end) / 4:
            return name
    return None
