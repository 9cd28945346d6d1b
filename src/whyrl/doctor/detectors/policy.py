"""Detect truncation, and changes in entropy and length. Healthy runs also change these a lot."""

import numpy as np

from whyrl.doctor.detectors.progress import PATIENCE, SHORT_PATIENCE, is_stalled
from whyrl.doctor.detectors.registry import Findings, Stage, detector
from whyrl.doctor.detectors.severity import LONG_BEFORE, find_sustained_rise, severity_for
from whyrl.doctor.diagnosis import Finding, Severity, Tag, describe_change
from whyrl.doctor.signals import CLEAR, FEWEST_POINTS, RunSignals, trailing_run
from whyrl.formatting import counted, number
from whyrl.stats.series import Change, Series, running_median

NO_ENTROPY = 1e-3  # Below this many nats, it makes no difference how low entropy is.
FEW_TOKENS = 50  # A completion this short has no room for reasoning.


@detector("truncation", Stage.POLICY, needs=["truncated"])
def detect_truncation(signals: RunSignals, regressed_at: int | None) -> Findings:
    if (fractions := signals["truncated"]) and not _merely_equal_lengths(signals):
        name, cut = "truncated", trailing_run(fractions, fractions.values >= 0.3)
        most = trailing_run(fractions, fractions.values >= 0.75)
        reported = most if len(most) >= FEWEST_POINTS else cut
        fraction = float(reported.values.mean()) if reported else 0.0
        evidence = f"{fraction:.0%} of completions hit the token limit"
    elif signals.length_cap and (lengths := signals["response_length"]):
        name, cut = "response_length", trailing_run(lengths, lengths.values >= 0.97 * signals.length_cap)
        most = reported = cut
        fraction, evidence = 1.0, f"Mean length sat at the limit of {number(signals.length_cap)} tokens"
    else:
        return
    is_futile = (
        len(cut) >= 3 and fraction >= 0.9 and not signals["grad_norm"].values.any() and signals.scores_below(0.02)
    )
    if len(cut) < 5 and not is_futile:
        return
    easing = signals[name].between(cut.steps[0]).gain.z <= -CLEAR
    severity: Severity
    if is_futile and len(cut) < FEWEST_POINTS and signals["grad_norm"]:
        severity = "warning"
    elif len(most) >= FEWEST_POINTS and not (easing or signals.still_improving) and _stopped_learning(signals, most):
        severity = "critical"
    elif regressed_at is not None and not easing:
        severity = "critical" if fraction >= 0.5 else "warning"
    elif signals.learned or signals.at_ceiling or easing:
        severity = "warning" if fraction >= 0.75 else "info"
    else:
        severity = "warning" if fraction >= (0.5 if len(cut) >= 15 else 0.75) or is_stalled(signals) else "info"
    evidence += f" over the last {counted(len(reported), 'logged step')}."
    names = list(dict.fromkeys([name, "response_length"]))
    yield Finding("truncation", severity, int(cut.steps[0]), evidence, signals=names)


def _stopped_learning(signals: RunSignals, truncated: Series) -> bool:
    """Return whether truncation has stopped the learning. A completion cut off after its answer still teaches."""
    first, last = int(truncated.steps[0]), int(truncated.steps[-1])
    if last - first >= PATIENCE and not (signals.true_score_improved or signals.has_teacher):
        return True
    if signals.gained(first) or signals.at_ceiling:
        return False
    zero_variance, norms = signals.zero_variance_fraction.between(first), signals["grad_norm"].between(first)
    if (zero_variance and zero_variance.values.mean() >= 0.75) or (norms and np.mean(norms.values == 0) >= 0.75):
        return True
    if signals.has_teacher:  # a teacher judges an unfinished answer as it does any other
        return False
    if not signals["zero_variance"] and signals.scores_below(0.15) and not signals.scores_below(0):
        return True  # The log does not count zero-variance groups, but so low a reward means many.
    return last - first >= SHORT_PATIENCE and not signals.may_have_gained(first)


def _merely_equal_lengths(signals: RunSignals) -> bool:
    """Some trainers count every completion as long as its batch's longest as truncated, however short it is."""
    lengths = signals["response_length"]
    if signals.in_usual_unit("truncated") or not lengths:
        return False
    return lengths.end < 0.5 * signals["truncated"].end * (signals.setting("rollout.max_tokens") or 32)


@detector("entropy-collapse", Stage.POLICY, needs=["entropy"])
def detect_entropy_collapse(signals: RunSignals, regressed_at: int | None) -> Findings:
    entropy = signals["entropy"]
    fall = entropy.shift(-1, floor=NO_ENTROPY)
    gone = trailing_run(entropy, entropy.values < NO_ENTROPY)
    if len(gone) >= 5 and entropy.start >= 10 * NO_ENTROPY:  # however it swung on the way
        onset = min(int(gone.steps[0]), fall.onset) if fall else int(gone.steps[0])
        fall = Change(onset, entropy.start, max(float(np.median(gone.values)), 0), np.inf, len(entropy.between(onset)))
    # Coming back down from an explosion is no collapse.
    if fall is None or fall.z < CLEAR or fall.factor < 3 or fall.after > entropy.start / 2:
        return
    evidence = f"Entropy {describe_change(fall)}"
    halfway = (fall.onset + signals.steps[-1]) / 2
    gaining = signals.may_have_gained() and signals.may_have_gained(halfway)
    stuck = not (signals.at_ceiling or gaining) and fall.points >= 20
    has_room = not signals.learned or signals.scores_below(0.7)
    is_poor = not signals.learned or signals.scores_below(0.5)
    severity: Severity
    # A fall that was over long before the harm, and after which the run went on learning, did not do that harm.
    is_long_before = regressed_at is not None and len(entropy.between(fall.onset, regressed_at)) > LONG_BEFORE
    if regressed_at is not None and is_long_before and signals.gained(fall.onset, regressed_at - 1, z=CLEAR):
        at_harm = entropy.between(last=regressed_at - 1).end
        if fall.after >= at_harm / 3 and not _variance_vanished(signals, fall.onset):
            return
    if regressed_at is not None:
        # Healthy runs lose this much too, so it is a cause only if it went deep or the reward variance went too.
        severity = "critical" if fall.factor >= 10 or _variance_vanished(signals, fall.onset) else "warning"
        evidence += ", and results are worse too."
    elif stuck and fall.factor >= 100 and (has_room or signals.fraction_of_max_reward is None):
        severity, evidence = "critical", f"{evidence}: sampling is almost deterministic, and progress has stopped."
    elif stuck and is_poor and (_variance_vanished(signals, fall.onset) or (fall.factor >= 5 and not signals.gained())):
        severity, evidence = "warning", f"{evidence}, and progress has stopped below the maximum reward."
    else:
        if signals.learned or signals.at_ceiling:
            evidence += " while the run learned. That is normal, unless reward variance vanishes at a low reward."
            names = ["entropy", signals.target]
            yield Finding("productive-sharpening", "info", fall.onset, evidence, signals=names, tag=Tag.REASSURANCE)
        return
    yield Finding("entropy-collapse", severity, fall.onset, evidence, signals=["entropy", signals.zero_variance_source])


def _variance_vanished(signals: RunSignals, step: int) -> bool:
    zero_variance = signals.zero_variance_fraction
    if zero_variance and zero_variance.values[-10:].mean() >= max(0.7, zero_variance.values[:10].mean() + 0.2):
        return True
    spread = signals["reward_std"]
    earlier = spread.between(last=step)
    return bool(earlier) and spread.end <= earlier.values.mean() / 3


@detector("entropy-explosion", Stage.POLICY, needs=["entropy"])
def detect_entropy_explosion(signals: RunSignals, regressed_at: int | None) -> Findings:
    rise, persists = find_sustained_rise(signals["entropy"], regressed_at, factor=2, floor=1e-3)
    if rise is None or rise.size < (0.3 if regressed_at is not None else 0.5):
        return
    if regressed_at is None and rise.factor < 3 and (rise.after < 2 or rise.points < FEWEST_POINTS):
        return
    severity = severity_for(signals, regressed_at, persists)
    if severity == "warning" and persists and rise.after >= 4 and rise.points >= FEWEST_POINTS:
        severity = "critical"  # a choice among 50 tokens at every position is noise
    yield Finding("entropy-explosion", severity, rise.onset, f"Entropy {describe_change(rise)}.", signals=["entropy"])


@detector("length-collapse", Stage.POLICY, needs=["response_length"])
def detect_length_collapse(signals: RunSignals, regressed_at: int | None) -> Findings:
    lengths = signals["response_length"]
    if len(lengths) < FEWEST_POINTS:
        return
    usual = np.maximum.accumulate(running_median(lengths.values, 5))
    short = trailing_run(lengths, lengths.values <= usual / (4 if regressed_at is None else 3))
    if len(short) < 5:
        return
    before, after = float(usual[-len(short)]), float(np.median(short.values))
    if regressed_at is None and signals.in_tokens(after) > FEW_TOKENS:
        return
    # Short answers that score well are what a task with short answers asks for.
    poor = signals.scores_below(0.5)
    severity = severity_for(signals, regressed_at)
    if regressed_at is None and not poor:
        severity = "info" if signals.true_score_improved else "warning"
    elif severity == "warning" and poor and len(short) >= 20:
        severity = "critical"
    earlier = lengths.between(last=short.steps[0] - 1)
    began = trailing_run(earlier, earlier.values <= before ** (2 / 3) * max(after, 1) ** (1 / 3)) or short
    evidence = f"Completions shrank from {number(before)} {signals.length_unit} to {number(after)}"
    evidence += f", and score {signals.score_in_words}." if poor else "."
    yield Finding("length-collapse", severity, int(began.steps[0]), evidence, signals=["response_length"])


@detector("length-explosion", Stage.POLICY, needs=["response_length"])
def detect_length_explosion(signals: RunSignals, regressed_at: int | None) -> Findings:
    factor, settled = (2, 5) if regressed_at is None else (1.6, 1)
    rise, persists = find_sustained_rise(signals["response_length"], regressed_at, factor, floor=1, settled=settled)
    if rise is None:
        return
    is_learning = signals.may_have_gained(rise.onset - rise.points // 4)
    if regressed_at is None and (rise.points < 20 or is_learning or (rise.factor < 3 and signals.may_have_gained())):
        return  # Runs that learn often come to reason twice as long.
    evidence = f"Length {describe_change(rise)} {signals.length_unit}, with nothing gained."
    runaway = persists and rise.factor >= 5 and rise.points >= 30 and not (signals.gained() or signals.at_ceiling)
    severity = "critical" if runaway else severity_for(signals, regressed_at, persists)
    yield Finding("length-explosion", severity, rise.onset, evidence, signals=["response_length"])
