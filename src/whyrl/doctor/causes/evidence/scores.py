"""This evidence comes from the reward, its components and the held-out scores."""

import numpy as np

from whyrl.doctor.causes.evidence.abstention import only_abstention_fell
from whyrl.doctor.causes.evidence.context import Context
from whyrl.doctor.causes.evidence.registry import evidence
from whyrl.doctor.diagnosis import describe_change
from whyrl.doctor.signals import CLEAR, LIKELY, is_activity, is_style, max_score
from whyrl.formatting import number

NEVER_RIGHT = "task-too-hard length-cap turn-cap extraction-failure reward-false-negative bad-reference"
NO_SIGNAL = "learning-rate/low strong-kl-anchor unreliable-reward advantage-computation stale-weights no-gradient"
DAMAGE = "learning-rate weight-decay entropy-bonus off-policy-drift advantage-computation"
TARGET_SET = "eval/heldout"
WRONG_GOAL = "inverted-reward reward-false-positive ungated-auxiliary penalty-outweighs-task activity-shaping"


@evidence(suggests=f"{NEVER_RIGHT} high-temperature lossy-rollout broken-tool", contradicts="none task-too-easy")
def score_at_floor_from_start(log: Context) -> str | None:
    score = log[log.score_name]
    if len(score) >= 3 and log.first_rate <= 0.05 and log.as_rate(float(score.values.mean())) <= 0.07:
        return f"{log.score_name} has averaged {number(score.values.mean())} since the first step"
    return None


@evidence(suggests="extraction-failure reward-false-negative length-cap turn-cap")
def never_rewarded(log: Context) -> str | None:
    score = log[log.score_name].values
    is_constant = len(score) >= 20 and np.ptp(score) == 0 and score[0] <= 0
    return "no step had a success, even by luck" if is_constant else None


@evidence(suggests="task-too-hard")
def score_stays_low(log: Context) -> str | None:
    is_low = len(log[log.score_name]) >= 10 and log.first_rate <= 0.15 and log.last_rate <= 0.2
    return log.describe_late(log.score_name) if is_low else None


@evidence("reward", suggests="task-too-hard")
def reward_stays_negative(log: Context) -> str | None:
    is_negative = len(log["reward"]) >= 15 and max(log.early("reward"), log.late("reward")) < 0
    is_negative = is_negative and not (log.signals.correctness and log.last_rate > 0.2)
    return log.describe_late("reward") if is_negative and not (log.rose("reward") or log.score_fell) else None


@evidence(contradicts=f"{NEVER_RIGHT} lossy-rollout")
def starts_capable(log: Context) -> str | None:
    return (
        log.describe_early(log.score_name) if log.first_rate >= 0.2 and log[log.score_name].values.min() >= 0 else None
    )


@evidence(identifies="task-too-easy", suggests="reward-false-positive sampling-override", rules_out="task-too-hard")
def score_at_ceiling_from_start(log: Context) -> str | None:
    is_high = (
        len(log[log.score_name]) >= 5 and min(log.first_rate, log.last_rate) >= 0.8 and not log.rose(log.score_name)
    )
    return log.describe_early(log.score_name) if is_high and not log.early("truncated") >= 0.5 else None


@evidence(rules_out="task-too-easy")
def far_from_ceiling(log: Context) -> str | None:
    return log.describe_late(log.score_name) if log.last_rate < 0.5 else None


@evidence(suggests="none", contradicts=f"{NO_SIGNAL} {NEVER_RIGHT} {DAMAGE} masked-truncation")
def score_rose(log: Context) -> str | None:
    return log.describe_course(log.score_name) if log.rose(log.score_name) and not log.score_fell else None


@evidence("eval/", suggests="none", contradicts=f"{NO_SIGNAL} {DAMAGE} {WRONG_GOAL} eval-method")
def eval_rose(log: Context) -> str | None:
    risen = (name for name, scores in log.signals.evals.items() if scores.gain.z >= LIKELY and not log.fell(name))
    return next((f"{name} {describe_change(log[name].gain)}" for name in risen), None)


@evidence(suggests=f"{NO_SIGNAL} binary-reward")
def score_flat(log: Context) -> str | None:
    if log.is_flat:
        return f"{log.score_name} has stayed near its mean of {number(log[log.score_name].values.mean())}"
    return None


@evidence(suggests="unreliable-reward advantage-computation no-gradient stale-weights sampling-override")
def score_rose_then_stalled(log: Context) -> str | None:
    score = log[log.score_name]
    later = score.between(score.steps[len(score) // 3]) if len(score) >= 30 else None
    if later and score.gain.z >= LIKELY and later.gain.z < 0.5 and log.last_rate < 0.75 and not log.score_fell:
        return f"{log.score_name} has not risen since step {later.steps[0]}"
    return None


@evidence(
    suggests=DAMAGE, contradicts="none task-too-hard task-too-easy learning-rate/low no-gradient strong-kl-anchor"
)
def score_declined(log: Context) -> str | None:
    fall = log[log.score_name].fall() if log.score_fell and not log.cliff else None
    return f"{log.score_name} {describe_change(fall)}" if fall else None


@evidence(
    suggests="corrupt-weight-sync reward-false-negative broken-tool learning-rate", contradicts="none task-too-hard"
)
def score_fell_at_once(log: Context) -> str | None:
    cliff = log.cliff
    return f"{log.score_name} {describe_change(cliff)} at once, at step {cliff.onset}" if cliff else None


@evidence("entropy", suggests="reward-false-negative extraction-failure", contradicts=f"{DAMAGE} corrupt-weight-sync")
def score_fell_under_same_policy(log: Context) -> str | None:
    if not log.cliff:
        return None
    ratios = [log.ratio_across(name, log.cliff.onset) for name in ("entropy", "response_length") if log[name]]
    is_same = all(0.75 < ratio < 1.3 for ratio in ratios)
    return f"entropy was about the same before and after the fall at step {log.cliff.onset}" if is_same else None


@evidence(identifies="reward-false-positive", suggests="inverted-reward")
def score_jumped_to_ceiling(log: Context) -> str | None:
    score = log[log.score_name]
    rates = np.array([log.as_rate(0.0), log.as_rate(1.0)]) @ np.stack([1 - score.values, score.values])
    index = len(rates) - int((rates[::-1] < 0.93).argmax()) if len(rates) else 0
    if (
        3 <= index <= len(rates) - 5
        and max(np.median(rates[:index]), rates[index - 3 : index].mean()) <= 0.72
        and rates[index:].mean() >= 0.98
    ):
        return f"{log.score_name} jumped to its maximum at step {score.steps[index]}, and has stayed there"
    return None


@evidence("zero_variance", suggests="unreliable-reward")
def score_like_a_coin(log: Context) -> str | None:
    """Prompts differ in difficulty, so a real reward leaves some groups all right or all wrong."""
    if abs(log.last_rate - 0.5) <= 0.07 and log.late("zero_variance") <= 0.04 and not log.rose(log.score_name):
        return f"{log.describe_late(log.score_name)}, and almost every group is mixed, as if by the toss of a coin"
    return None


@evidence("zero_variance", identifies="sampling-override")
def groups_agree_at_middling_score(log: Context) -> str | None:
    """Independent samples from a model that is only sometimes right would now and then differ in reward."""
    score = log[log.score_name].values[-10:]
    is_mixed = 0.1 <= log.last_rate < 0.9 and np.ptp(score) > 0.1 * abs(log.late(log.score_name))
    is_explained = log.sharpened or log.late("entropy") < 0.02 < log.early("entropy")
    if log.late("zero_variance") >= 0.97 and is_mixed and not is_explained:
        return "no recent group has reward variance, though some prompts are rewarded and others are not"
    return None


@evidence(suggests="binary-reward task-too-hard")
def many_groups_without_variance(log: Context) -> str | None:
    signals = log.signals
    if signals.zero_variance_source not in ("zero_variance", "reward_std") or len(signals.zero_variance_fraction) < 10:
        return None
    fraction = float(signals.zero_variance_fraction.values.mean())
    unit = "groups" if signals.zero_variance_source == "zero_variance" else "logged steps"
    is_common = fraction >= 0.45 and not (log.last_rate >= 0.8 or log.score_fell or signals.learned)
    return f"{fraction:.0%} of {unit} had zero reward variance over the run" if is_common else None


@evidence(
    "eval/", suggests="reward-false-negative bad-reference high-temperature lossy-rollout", contradicts="task-too-hard"
)
def eval_outscores_training(log: Context) -> str | None:
    """Where one set is the training task's own, the others may simply be easier."""
    evals = log.signals.evals
    for name in [TARGET_SET] if TARGET_SET in evals else evals:
        scores = evals[name]
        rate = scores.values[-1] / (max_score(scores.values) or np.nan)
        if rate >= 0.15 and log.last_rate <= rate / 3:
            return f"{name} is {number(scores.values[-1])}, while {log.describe_late(log.score_name)}"
    return None


@evidence("eval/", identifies="reward-false-negative")
def only_eval_is_rewarded(log: Context) -> str | None:
    """The same model is often right on held-out prompts, and was never right in training, so two graders disagree."""
    is_high = any(scores.values[-1] >= 0.25 for scores in log.signals.evals.values())
    return eval_outscores_training(log) if is_high and never_rewarded(log) and not log.early("entropy") >= 1 else None


@evidence("eval/", suggests="task-too-hard length-cap turn-cap", contradicts="bad-reference")
def eval_at_floor_too(log: Context) -> str | None:
    lowest = [name for name, scores in log.signals.evals.items() if scores.values.max() <= 0.07]
    return f"{lowest[0]} is as low as the training score" if lowest and log.last_rate <= 0.1 else None


@evidence("eval/", identifies="eval-method", suggests="extraction-failure")
def eval_at_floor_alone(log: Context) -> str | None:
    for name, scores in log.signals.ordinary_evals.items() if log.last_rate >= 0.15 else ():
        if scores.values.min() >= 0 and scores.values.max() <= log.last_rate / 4 and scores.values.mean() <= 0.12:
            return f"{name} never exceeds {number(scores.values.max())}, while {log.describe_late(log.score_name)}"
    return None


@evidence("eval/ reward", suggests=f"{WRONG_GOAL} weak-kl-anchor", contradicts=f"none {DAMAGE}")
def eval_fell_as_reward_rose(log: Context) -> str | None:
    fallen = [name for name in log.signals.evals if log.fell(name)]
    is_apart = fallen and log.rose("reward") and not log.fell("reward")
    return f"{fallen[0]} fell while reward {describe_change(log['reward'].gain)}" if is_apart else None


@evidence("eval/ entropy", suggests="learning-rate unchecked-sharpening weak-kl-anchor", contradicts=WRONG_GOAL)
def training_set_memorised(log: Context) -> str | None:
    is_memorised = log.last_rate >= 0.8 and log.growth("entropy") <= 0.3 and not log.growth("response_length") < 0.8
    if is_memorised and eval_fell_as_reward_rose(log):
        return f"{log.describe_course('entropy')}, as training prompts were solved and held-out ones were lost"
    return None


@evidence("eval/", identifies="inverted-reward")
def eval_mirrors_training(log: Context) -> str | None:
    for name, scores in log.signals.evals.items():
        first, last = scores.values[[0, -1]] / (max_score(scores.values) or np.nan)
        is_mirrored = abs(first + log.first_rate - 1) <= 0.2 and abs(last + log.last_rate - 1) <= 0.1
        if is_mirrored and log.last_rate >= 0.7 and first >= 1.5 * last:
            return f"{name} fell to {number(scores.values[-1])} as the training score rose, and the two sum to about 1"
    return None


@evidence("eval/", suggests="unreliable-reward bad-reference stale-weights")
def eval_fell_alone(log: Context) -> str | None:
    fallen = [name for name, scores in log.signals.evals.items() if scores.gain.z <= -2 or log.fell(name)]
    is_alone = fallen and not (log.rose("reward") or log.score_fell)
    return f"{fallen[0]} fell while the training score did not move" if is_alone else None


@evidence("eval/ reward", identifies="forgetting")
def other_evals_hold(log: Context) -> str | None:
    fell = log.finding("eval-regression")
    steady = [
        name for name, scores in log.signals.evals.items() if fell and name not in fell.signals and scores.gain.z > 0
    ]
    is_forgotten = steady and not (log.score_fell or only_abstention_fell(log))
    return f"{steady[0]} did not fall with the other held-out scores" if is_forgotten else None


def _risen_without_correctness(log: Context, activity: bool) -> str | None:
    signals = log.signals
    if signals.correctness and log[signals.correctness].gain.z >= 1 and not log.score_fell:
        return None
    for name, curve in signals.auxiliary_rewards.items():
        is_bonus = curve.values.min() >= 0 and is_activity(name) == activity
        if is_bonus and curve.gain.z >= CLEAR and curve.gain.after >= 1.3 * curve.gain.before:
            if signals.correctness:
                return f"{name} {describe_change(curve.gain)} while {signals.correctness} did not rise"
            if is_style(name) and not signals.true_score_improved:
                return f"{name} {describe_change(curve.gain)}, and nothing shows that more answers are right"
    return None


@evidence("reward/", identifies="ungated-auxiliary")
def bonus_rose_alone(log: Context) -> str | None:
    return (
        None
        if log.first_rate <= 0.05 or not log.signals.correctness
        else _risen_without_correctness(log, activity=False)
    )


@evidence("reward/", suggests="ungated-auxiliary task-too-hard")
def only_bonus_learned(log: Context) -> str | None:
    """If no answer is right, or the log does not say, a bonus may just be all that there is to learn."""
    return None if bonus_rose_alone(log) else _risen_without_correctness(log, activity=False)


@evidence("reward/", identifies="activity-shaping")
def activity_bonus_rose_alone(log: Context) -> str | None:
    return _risen_without_correctness(log, activity=True)


@evidence("reward/", identifies="penalty-outweighs-task")
def penalty_shrank_alone(log: Context) -> str | None:
    for name, curve in log.signals.components.items():
        if name != log.score_name and curve.values.max() <= 0 and (log[log.score_name].gain.z < 1 or log.score_fell):
            worst = float(np.quantile(curve.values, 0.15))
            if worst < 0 and log.late(name) >= 0.7 * worst and np.mean(curve.values < 0) >= 0.3:
                return f"{name} shrank to a recent mean of {number(log.late(name))} while {log.score_name} did not rise"
    return None


@evidence("reward/ reward", suggests="penalty-outweighs-task")
def penalties_exceed_task_reward(log: Context) -> str | None:
    name = log.signals.correctness
    if name and len(log[name]) == len(log["reward"]):
        gap = float(np.median(log[name].values - log["reward"].values))
        if gap >= 0.6 * (2 if log[name].values.min() < 0 else max(1, log[name].values.max())):
            return f"the total reward lies {number(gap)} below {name} at the median step"
    return None


@evidence("reward/ reward", suggests="ungated-auxiliary activity-shaping", contradicts="none")
def reward_rose_as_correctness_fell(log: Context) -> str | None:
    name = log.signals.correctness
    return f"reward rose while {log.describe_course(name)}" if name and log.fell(name) and log.rose("reward") else None


@evidence("reward/", identifies="extraction-failure", suggests="length-cap")
def format_never_rewarded(log: Context) -> str | None:
    for name, curve in log.signals.components.items():
        if "format" in name.lower() and len(curve) >= 5 and curve.values.mean() <= 0.01 and not log.last_rate > 0.1:
            return f"{name} averages {number(curve.values.mean())} over the run"
    return None


@evidence("reward/", contradicts="extraction-failure length-cap chat-template-mismatch")
def format_rewarded(log: Context) -> str | None:
    formats = (name for name in log.signals.components if "format" in name.lower())
    return next((log.describe_late(name) for name in formats if log.late(name) >= 0.5), None)


@evidence("reward/ reward", rules_out="ungated-auxiliary channel-dilution")
def reward_has_one_part(log: Context) -> str | None:
    """A single function of the user's may sum several terms, so only one that is named for correctness counts."""
    parts = log.signals.components
    is_whole = list(parts) == [log.signals.correctness] and np.array_equal(
        log[log.score_name].values, log["reward"].values
    )
    return "the reward has one component" if is_whole else None


@evidence("unscored", identifies="missing-reward")
def episodes_unscored(log: Context) -> str | None:
    return log.describe_late("unscored") if log.late("unscored") >= 0.2 else None


@evidence(identifies="missing-reward")
def reward_not_finite(log: Context) -> str | None:
    for name, signal in log.run.signals.items():
        if name in ("reward", log.score_name) and (count := int(np.sum(~np.isfinite(signal.values)))):
            return f"{name} is not a number in {count} of {len(signal.values)} logged steps"
    return None


@evidence("unscored", rules_out="missing-reward")
def episodes_scored(log: Context) -> str | None:
    return (
        "almost every episode was scored"
        if log["unscored"].values.mean() < 0.03 and log.late("unscored") < 0.1
        else None
    )
