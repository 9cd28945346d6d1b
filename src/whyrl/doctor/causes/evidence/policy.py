"""This evidence comes from how the policy changed: its entropy, KL, lengths and turns."""

import numpy as np

from whyrl.doctor.causes.evidence.context import Context
from whyrl.doctor.causes.evidence.registry import evidence
from whyrl.doctor.signals import CLEAR, NEGLIGIBLE_KL
from whyrl.formatting import number

FROZEN = "learning-rate/low no-gradient strong-kl-anchor"
GARBLED_ENTROPY = 2.0  # Above this many nats per token, a language model's samples are partly noise.


@evidence("entropy", suggests=f"{FROZEN} stale-weights", contradicts="learning-rate entropy-bonus weight-decay")
def entropy_unchanged(log: Context) -> str | None:
    is_level = len(log["entropy"]) >= 20 and 0.92 < log.growth("entropy") < 1.08
    return log.describe_course("entropy") if is_level else None


@evidence("entropy", suggests="unchecked-sharpening", contradicts=f"{FROZEN} entropy-bonus weight-decay stale-weights")
def entropy_fell(log: Context) -> str | None:
    return log.describe_course("entropy") if log.growth("entropy") <= 0.8 and log["entropy"].gain.z <= -CLEAR else None


@evidence("entropy", suggests="learning-rate off-policy-drift unchecked-sharpening")
def entropy_vanished(log: Context) -> str | None:
    return log.describe_course("entropy") if log.growth("entropy") <= 0.15 and not log.last_rate >= 0.8 else None


@evidence("entropy zero_variance", suggests="unchecked-sharpening", contradicts="sampling-override binary-reward")
def variance_faded_with_entropy(log: Context) -> str | None:
    if log.sharpened and log.last_rate < 0.8 and not log.score_fell:
        return (
            f"{log.describe_course('zero_variance')}, as entropy slid and {log.score_name} stayed short of its maximum"
        )
    return None


@evidence("entropy", suggests="entropy-bonus weight-decay advantage-computation", contradicts=f"none {FROZEN}")
def entropy_rose(log: Context) -> str | None:
    return log.describe_course("entropy") if log.growth("entropy") >= 1.25 and log["entropy"].gain.z >= CLEAR else None


@evidence("entropy reward", suggests="inverted-reward reward-false-positive", contradicts="none")
def entropy_rose_with_reward(log: Context) -> str | None:
    """There are few ways to be right and many to be wrong, so a policy that learns a task loses entropy."""
    is_together = entropy_rose(log) and log.rose(log.score_name) and not log.score_fell
    return f"{log.score_name} rose while {log.describe_course('entropy')}" if is_together else None


@evidence("entropy", suggests="entropy-bonus weight-decay")
def entropy_climbed_smoothly(log: Context) -> str | None:
    entropy = log["entropy"].values
    if len(entropy) < 20 or not log.growth("entropy") >= 2:
        return None
    levels = np.array([part.mean() for part in np.array_split(entropy, 6)])
    rises = np.diff(levels)
    is_smooth = rises.min() >= -0.02 * levels.max() and rises.max() <= 0.55 * np.ptp(levels)
    return f"entropy climbed smoothly to a recent mean of {number(log.late('entropy'))}" if is_smooth else None


@evidence("entropy", identifies="high-temperature", suggests="lossy-rollout", contradicts="length-cap task-too-hard")
def entropy_high_from_start(log: Context) -> str | None:
    entropy = log["entropy"]
    is_high = entropy.steps[0] <= 10 and min(entropy.values[0], log.early("entropy")) >= GARBLED_ENTROPY
    return log.describe_early("entropy") if is_high and log.signals.in_usual_unit("entropy") else None


@evidence("entropy", contradicts="high-temperature")
def entropy_usual_at_start(log: Context) -> str | None:
    return log.describe_early("entropy") if log["entropy"].values[0] < 0.8 else None


@evidence("entropy", identifies="sampling-override")
def entropy_zero_from_start(log: Context) -> str | None:
    is_zero = log["entropy"].steps[0] <= 10 and max(log["entropy"].values[0], log.early("entropy")) <= 0.03
    return log.describe_early("entropy") if is_zero and not log.first_rate >= 0.97 else None


@evidence(suggests="learning-rate off-policy-drift", contradicts="none weight-decay learning-rate/low")
def policy_changed_at_once(log: Context) -> str | None:
    """Look for a run that became unstable, in which a few updates changed entropy or length several times over."""
    for name, factor in (("entropy", 2.5), ("response_length", 2)) if log.is_unstable else ():
        curve = log[name]
        logs = np.log(np.maximum(curve.values, 0.05 * log.early(name) + 1e-9))
        moves = np.minimum(np.abs(logs[3:-1] - logs[:-4]), np.abs(logs[4:] - logs[:-4])) if len(logs) > 5 else logs[:0]
        if len(moves) and moves.max() >= np.log(factor) and moves.max() >= 6 * np.quantile(np.abs(np.diff(logs)), 0.4):
            first = int(moves.argmax())
            values = f"{number(curve.values[first])} to {number(curve.values[first + 3])}"
            return f"{name} went from {values} between steps {curve.steps[first]} and {curve.steps[first + 3]}"
    return None


def _kl_level(log: Context) -> float:
    kl = log["kl"].values
    return float(np.median(kl[len(kl) // 2 :])) if len(kl) >= 15 and log.signals.in_usual_unit("kl") else np.nan


@evidence("kl", suggests=FROZEN, contradicts="learning-rate weak-kl-anchor off-policy-drift weight-decay")
def kl_negligible(log: Context) -> str | None:
    level = _kl_level(log)
    return (
        f"the policy has barely moved (median KL {number(level)} in the later half)"
        if level < NEGLIGIBLE_KL / 2
        else None
    )


@evidence("kl", contradicts=FROZEN)
def kl_grew(log: Context) -> str | None:
    return f"the median KL in the later half is {number(level)}" if (level := _kl_level(log)) >= 0.03 else None


@evidence("kl", suggests="strong-kl-anchor")
def kl_levelled_off(log: Context) -> str | None:
    kl, level = log["kl"].values, _kl_level(log)
    is_level = 1e-4 < level < 0.03 and np.median(kl[len(kl) // 10 : len(kl) // 3]) >= level and log.is_flat
    return f"KL stopped growing early, at about {number(level)}" if is_level else None


@evidence("kl", suggests="learning-rate weak-kl-anchor off-policy-drift", contradicts="none")
def kl_rose_fast(log: Context) -> str | None:
    kl = log["kl"]
    if not log.signals.in_usual_unit("kl") or len(kl) < 5 or kl.values[0] >= 0.1:
        return None
    held = np.minimum(np.minimum(kl.values[:-2], kl.values[1:-1]), kl.values[2:])
    first = int((held >= 0.5).argmax())
    is_fast = held[first] >= 0.5 and kl.steps[first] <= 30
    return f"KL had reached {number(kl.values[first])} by step {kl.steps[first]}" if is_fast else None


@evidence("kl", identifies="wrong-reference")
def kl_starts_high(log: Context) -> str | None:
    kl = log["kl"]
    return f"KL is {number(kl.values[0])} before any update" if kl.steps[0] <= 1 and kl.values[0] >= 0.02 else None


@evidence("kl", rules_out="wrong-reference")
def kl_starts_at_zero(log: Context) -> str | None:
    return f"KL starts at {number(log['kl'].values[0])}" if abs(log["kl"].values[0]) < 0.005 else None


@evidence("kl", identifies="kl-estimator")
def kl_spikes_alone(log: Context) -> str | None:
    """A KL that rose steadily before its first spike shows a policy that moved, and not a faulty estimate."""
    kl = log["kl"].values
    first = int((kl >= 10).argmax())
    usual = float(np.median(kl[max(0, first - 5) : first])) if first >= 3 else np.nan
    if kl[first] >= 10 and usual < 0.2 and kl[first - 1] < 1 and log.is_unstable and log.may_use_k3:
        return f"KL leapt from about {number(usual)} to {number(kl.max())}, as k3 does when one token dominates"
    return None


@evidence(
    "truncated",
    identifies="length-cap",
    suggests="masked-truncation eos-mismatch",
    contradicts="task-too-hard task-too-easy none",
)
def truncated_from_start(log: Context) -> str | None:
    is_cut = log.early("truncated") >= 0.5 and not truncated_below_cap(log)
    return log.describe_early("truncated") if is_cut and log.finding("truncation") else None


@evidence("response_length", suggests="length-cap eos-mismatch")
def lengths_at_cap_from_start(log: Context) -> str | None:
    cap = log.signals.length_cap
    is_full = cap and not log["truncated"] and log.early("response_length") >= 0.9 * cap
    return f"{log.describe_early('response_length')}, with a limit of {number(cap)}" if is_full else None


@evidence("truncated", suggests="length-cap")
def often_truncated(log: Context) -> str | None:
    return log.describe_early("truncated") if 0.2 <= log.early("truncated") < 0.5 else None


@evidence("truncated", suggests="eos-mismatch masked-truncation", contradicts="length-cap")
def truncated_yet_rewarded(log: Context) -> str | None:
    is_rewarded = log.early("truncated") >= 0.9 and log.first_rate >= 0.15
    return f"{log.describe_early(log.score_name)}, though almost all completions are truncated" if is_rewarded else None


@evidence("truncated response_length", identifies="eos-mismatch", rules_out="length-cap masked-truncation")
def truncated_below_cap(log: Context) -> str | None:
    """If a fraction of completions reach the cap, the mean length is at least that fraction of it."""
    fractions, lengths = log["truncated"].values, log["response_length"].values
    if (
        not log["truncated"]
        or len(fractions) != len(lengths)
        or log["turns"]
        or not log.signals.in_usual_unit("truncated")
    ):
        return None
    cap = np.fmax(log.setting("rollout.max_tokens"), lengths.max())
    if np.mean((fractions >= 0.75) & (lengths < 0.95 * fractions * cap)) >= 0.3:
        known = f"the limit of {number(cap)}" if cap > lengths.max() else "any one limit"
        counts = f"{fractions.mean():.0%} of completions count as truncated"
        return f"{counts}, yet their mean length of {number(lengths.mean())} is too short for {known}"
    return None


@evidence("truncated", rules_out="length-cap masked-truncation eos-mismatch")
def seldom_truncated(log: Context) -> str | None:
    fraction = float(log["truncated"].values.mean())
    return f"{fraction:.0%} of completions were truncated" if fraction < 0.05 and log.late("truncated") < 0.15 else None


@evidence("truncated", suggests="length-bias", contradicts="length-cap masked-truncation eos-mismatch")
def truncated_only_later(log: Context) -> str | None:
    is_later = log["truncated"].values[0] < 0.15 and log.late("truncated") >= 0.4
    return log.describe_course("truncated") if is_later else None


@evidence("response_length", suggests="penalty-outweighs-task ungated-auxiliary reward-false-positive")
def completions_shrank(log: Context) -> str | None:
    is_shorter = log.growth("response_length") <= 0.7 and not (log.signals.true_score_improved and not log.score_fell)
    return log.describe_course("response_length") if is_shorter else None


@evidence("response_length", suggests="length-bias", contradicts="penalty-outweighs-task")
def completions_grew(log: Context) -> str | None:
    return log.describe_course("response_length") if log.growth("response_length") >= 1.4 else None


@evidence(
    "turns",
    suggests="penalty-outweighs-task ungated-auxiliary tool-tokens-in-loss",
    contradicts="activity-shaping none",
)
def turns_fell(log: Context) -> str | None:
    return log.describe_course("turns") if log.growth("turns") <= 0.8 and log["turns"].gain.z <= -CLEAR else None


@evidence("turns", suggests="activity-shaping broken-tool channel-dilution")
def turns_rose(log: Context) -> str | None:
    return log.describe_course("turns") if log.growth("turns") >= 1.25 and log["turns"].gain.z >= CLEAR else None


@evidence("out_of_turns", identifies="turn-cap", contradicts="task-too-hard")
def out_of_turns_from_start(log: Context) -> str | None:
    return log.describe_early("out_of_turns") if log.early("out_of_turns") >= 0.7 and not turns_wasted(log) else None


@evidence("out_of_turns", rules_out="turn-cap")
def turns_suffice_at_start(log: Context) -> str | None:
    return (
        log.describe_early("out_of_turns") if max(log.early("out_of_turns"), log.late("out_of_turns")) < 0.2 else None
    )


@evidence("turns", suggests="task-too-hard activity-shaping", contradicts="turn-cap")
def turns_wasted(log: Context) -> str | None:
    wasted = np.fmax(log.late("behaviour/repeated"), log.late("behaviour/invalid"))
    return f"{wasted:.0%} of recent episodes spend turns on repeated or invalid calls" if wasted >= 0.3 else None


@evidence(rules_out="turn-cap activity-shaping tool-tokens-in-loss broken-tool")
def single_turn(log: Context) -> str | None:
    turns = log["turns"]
    is_single = turns.values.max() <= 1 and not log["out_of_turns"] if turns else log.run.framework == "whyrl"
    return "episodes have one turn" if is_single else None


@evidence(contradicts="turn-cap activity-shaping tool-tokens-in-loss broken-tool")
def no_sign_of_tools(log: Context) -> str | None:
    return None if log["turns"] else "nothing shows that the model uses tools"
