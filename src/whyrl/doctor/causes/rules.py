"""These shared rules say which evidence speaks for or against which cause. A detector can declare more."""

from dataclasses import dataclass

from whyrl.doctor.causes import evidence as ev
from whyrl.doctor.diagnosis import Category, Tag

STRONG, FAIR, WEAK, AGAINST, RULED_OUT = 4, 2, 1, -2, -100
COLLAPSE, INSTABILITY, STALL = Category.COLLAPSE, Category.INSTABILITY, Category.STALL


@dataclass(frozen=True)
class Rule:
    """Adds `weight` to the score of a cause if the log shows the evidence."""

    cause: str
    weight: int
    clue: ev.Clue
    # A rule that names symptoms or categories applies only to them, and can add a cause that the catalogue does not
    # list for them. A rule that names none applies wherever its cause is a candidate already.
    symptoms: tuple[str | Category, ...] = ()


RULES = [
    # Data
    Rule("task-too-hard", FAIR, ev.reward_always_zero, (STALL,)),
    Rule("task-too-hard", WEAK, ev.earns(lambda share: share < 0.15)),
    Rule("task-too-hard", AGAINST, ev.was_paid),
    Rule("task-too-hard", RULED_OUT, ev.earns(lambda share: share > 0.5)),
    Rule("task-too-hard", STRONG, ev.finishes_and_fails, (STALL, "out-of-turns")),
    Rule("task-too-hard", RULED_OUT, ev.present),
    Rule("weak-teacher", STRONG, ev.agrees_at_once, ("no-learning",)),
    Rule(
        "weak-teacher",
        STRONG + FAIR,
        ev.kl_fell_without_gain,
        ("eval-regression", "reward-collapse", "distillation-plateau"),
    ),
    Rule("turn-cap", FAIR, ev.found("out-of-turns"), (STALL, "out-of-turns")),
    Rule("turn-cap", STRONG, ev.level("out_of_turns", lambda share: share >= 0.75, "start"), (STALL, "out-of-turns")),
    Rule("turn-cap", 2 * AGAINST, ev.wastes_turns),
    Rule("task-too-easy", STRONG, ev.earns(lambda share: share >= 0.85)),
    Rule("task-too-easy", RULED_OUT, ev.earns(lambda share: share < 0.5)),
    Rule("task-too-easy", AGAINST, ev.found("truncation")),
    # Reward
    Rule("binary-reward", FAIR, ev.earns(lambda share: 0.2 <= share < 0.85), ("no-reward-variance",)),
    Rule("binary-reward", AGAINST, ev.earns(lambda share: not 0.1 < share < 0.9)),
    Rule("binary-reward", RULED_OUT, ev.present),
    Rule("binary-reward", WEAK, ev.setting("rollout.group_size", lambda size: size <= 4), ("no-reward-variance",)),
    Rule(
        "reward-false-negative", STRONG + FAIR, ev.tagged(Tag.RIGHT_ANSWER_REJECTED), (STALL, "reward-false-negative")
    ),
    Rule("reward-false-negative", STRONG, ev.eval_outscores_reward, (STALL,)),
    Rule("reward-false-negative", FAIR, ev.others_pay),
    Rule("reward-false-negative", WEAK, ev.never_once_paid, (STALL,)),
    Rule("reward-false-positive", STRONG + FAIR, ev.tagged(Tag.WRONG_ANSWER_REWARDED)),
    Rule("reward-false-positive", STRONG + FAIR, ev.tagged(Tag.EMPTY_REWARDED)),
    Rule("ungated-auxiliary", STRONG, ev.auxiliary_rose, ("reward-hacking", COLLAPSE, STALL)),
    Rule("extraction-failure", FAIR, ev.found("format-errors"), (STALL,)),
    Rule("ungated-auxiliary", WEAK, ev.chosen("reward.combine", "sum")),
    Rule("ungated-auxiliary", AGAINST, ev.chosen("reward.combine", "gate")),
    Rule("ungated-auxiliary", RULED_OUT, ev.sole_component),
    Rule(
        "activity-shaping", STRONG + FAIR, ev.activity_paid, ("reward-hacking", "tool-spam", "out-of-turns", COLLAPSE)
    ),
    Rule("activity-shaping", -WEAK, ev.no_turns_logged),
    Rule("activity-shaping", FAIR, ev.grows("turns", 1.5)),
    Rule("activity-shaping", FAIR, ev.found("tool-spam")),
    Rule("activity-shaping", RULED_OUT, ev.single_turn),
    Rule("channel-dilution", FAIR, ev.found("strategy-shift"), ("reward-collapse",)),
    Rule("missing-reward", STRONG, ev.level("unscored", lambda share: share >= 0.1), ("non-finite", STALL)),
    Rule("missing-reward", STRONG, ev.found("non-finite", "reward")),
    Rule("missing-reward", AGAINST, ev.found("non-finite", "grad_norm")),
    # Evaluation
    Rule("small-eval", FAIR, ev.few_items, ("noisy-eval", "eval-regression")),
    Rule("forgetting", STRONG, ev.other_evals_hold, ("eval-regression",)),
    Rule("forgetting", AGAINST, ev.was_paid),
    # Seams
    Rule("sampling-override", STRONG + FAIR, ev.tagged(Tag.IDENTICAL_COMPLETIONS)),
    Rule("sampling-override", STRONG, ev.identical_group_samples, (STALL,)),
    Rule("sampling-override", STRONG, ev.setting("rollout.temperature", lambda heat: heat < 0.3), (STALL,)),
    Rule("stale-weights", STRONG, ev.both(ev.grows("mismatch", 3), ev.level("mismatch", lambda gap: gap >= 0.02))),
    Rule("stale-weights", FAIR, ev.both(ev.found("sampler-mismatch"), ev.grows("mismatch", 3)), (COLLAPSE, STALL)),
    Rule("stale-weights", AGAINST, ev.gap_from_start(0.08)),  # before any update, no weights are stale
    Rule("stale-weights", RULED_OUT, ev.level("mismatch", lambda gap: abs(gap) < 1e-3)),
    *(
        Rule(cause, RULED_OUT, ev.lag_explains_gap)
        for cause in ("stale-weights", "corrupt-weight-sync", "stale-prefix-cache")
    ),
    *(Rule(cause, RULED_OUT, ev.only_when_stale) for cause in ("numerics-mismatch", "lossy-rollout")),
    Rule("corrupt-weight-sync", FAIR, ev.cliff, (COLLAPSE,)),
    Rule(
        "corrupt-weight-sync",
        STRONG + FAIR,
        ev.both(ev.cliff, ev.found("sampler-mismatch")),
        ("sampler-mismatch", COLLAPSE),
    ),
    Rule("corrupt-weight-sync", RULED_OUT, ev.level("mismatch", lambda gap: abs(gap) < 1e-3)),
    Rule("numerics-mismatch", FAIR, ev.gap_from_start(0.02)),
    Rule("lossy-rollout", STRONG + FAIR, ev.gap_from_start(0.08), ("sampler-mismatch", "no-learning", COLLAPSE)),
    Rule(
        "importance-ratio-bias",
        FAIR,
        ev.both(ev.gap_from_start(0.02), ev.setting("rollout.temperature", lambda heat: heat != 1)),
    ),
    Rule("eos-mismatch", FAIR, ev.level("truncated", lambda share: share >= 0.99, at="start")),
    Rule("padding-in-loss", FAIR, ev.nan_before_any_update),
    Rule("padding-in-loss", FAIR, ev.sampler_nan),
    Rule("retokenization", FAIR, ev.sampler_nan, ("non-finite",)),
    Rule(
        "tool-tokens-in-loss",
        3 * STRONG,
        ev.unsampled_tokens,
        ("sampler-mismatch", "no-learning", "reward-hacking", COLLAPSE),
    ),
    Rule("tool-tokens-in-loss", AGAINST, ev.no_turns_logged),
    Rule("tool-tokens-in-loss", RULED_OUT, ev.single_turn),
    Rule("chat-template-mismatch", FAIR, ev.found("format-errors")),
    Rule("wrong-reference", STRONG, ev.kl_starts_high, ("kl-blowup", "no-learning")),
    Rule("wrong-reference", RULED_OUT, ev.level("kl", lambda kl: kl < 0.01, at="start")),
    Rule("resume-state", STRONG, ev.after_restart, (COLLAPSE, "kl-blowup", "gradient-spike")),
    Rule("advantage-computation", STRONG, ev.no_baseline, (COLLAPSE,)),
    # Infrastructure
    Rule("out-of-memory", FAIR, ev.found("memory-growth")),
    # Configuration
    Rule("length-cap", STRONG, ev.found("truncation"), ("truncation", STALL)),
    Rule("length-cap", WEAK, ev.setting("rollout.max_tokens", lambda tokens: tokens <= 256), ("truncation",)),
    Rule("length-cap", AGAINST, ev.found("length-explosion")),
    Rule("length-cap", RULED_OUT, ev.level("truncated", lambda share: share < 0.05)),
    Rule(
        "masked-truncation",
        STRONG + FAIR,
        ev.both(ev.found("truncation"), ev.chosen("algorithm.mask_truncated", True)),
        ("truncation", STALL),
    ),
    Rule(
        "masked-truncation", STRONG + FAIR, ev.both(ev.found("truncation"), ev.gradient_masked), ("truncation", STALL)
    ),
    Rule("masked-truncation", RULED_OUT, ev.chosen("algorithm.mask_truncated", False)),
    Rule(
        "learning-rate", WEAK, ev.rate_high, (COLLAPSE, "gradient-spike", "kl-blowup", "non-finite", "ratio-explosion")
    ),
    Rule("learning-rate", FAIR, ev.rate_just_peaked, (COLLAPSE, "gradient-spike", "kl-blowup")),
    Rule("learning-rate", STRONG, ev.at_once, (COLLAPSE, "no-reward-variance", "truncation")),
    Rule("learning-rate", WEAK, ev.found("gradient-spike"), (COLLAPSE,)),
    Rule("learning-rate", FAIR, ev.rate_low, ("no-learning",)),
    Rule("learning-rate", FAIR, ev.policy_still, ("no-learning",)),
    Rule("learning-rate", WEAK, ev.entropy_still, ("no-learning",)),
    Rule("learning-rate", FAIR, ev.found("kl-blowup", "teacher_kl"), ("kl-blowup",)),
    Rule("learning-rate", FAIR, ev.flips("router/flips", 0.1, "in a single step"), (COLLAPSE, INSTABILITY)),
    Rule("learning-rate", FAIR, ev.swings, ("no-learning",)),
    Rule("learning-rate", FAIR, ev.flat_and_far, ("no-learning",)),
    Rule("learning-rate", RULED_OUT, ev.nan_before_any_update),
    Rule(
        "unchecked-sharpening",
        FAIR,
        ev.found("entropy-collapse"),
        ("entropy-collapse", "no-learning", "no-reward-variance"),
    ),
    Rule("unchecked-sharpening", AGAINST, ev.chosen("algorithm.clip", "clip-cov", "kl-cov")),
    Rule("entropy-bonus", FAIR, ev.found("entropy-explosion"), (COLLAPSE, "truncation")),
    Rule(
        "entropy-bonus",
        STRONG + FAIR,
        ev.both(ev.found("entropy-explosion"), ev.setting("algorithm.entropy_coef", lambda weight: weight > 0)),
        (COLLAPSE, STALL, "truncation"),
    ),
    Rule("entropy-bonus", STRONG, ev.both(ev.bonus_in_loss, ev.entropy_held_up), (COLLAPSE, "truncation")),
    Rule(
        "entropy-bonus",
        STRONG,
        ev.both(ev.setting("algorithm.entropy_coef", lambda weight: weight >= 0.01), ev.entropy_held_up),
        (COLLAPSE, "truncation"),
    ),
    Rule("entropy-bonus", AGAINST, ev.found("gradient-spike")),
    Rule("entropy-bonus", RULED_OUT, ev.setting("algorithm.entropy_coef", lambda weight: weight == 0)),
    Rule("off-policy-drift", STRONG, ev.found("ratio-explosion"), (COLLAPSE, "ratio-explosion", "gradient-spike")),
    Rule("off-policy-drift", FAIR, ev.reuses_rollouts(2), (COLLAPSE, "ratio-explosion")),
    Rule("off-policy-drift", STRONG, ev.reuses_rollouts(8), (COLLAPSE, "ratio-explosion")),
    Rule("off-policy-drift", FAIR, ev.level("ratio_max", lambda ratio: ratio >= 5, at="start"), (COLLAPSE,)),
    Rule("off-policy-drift", STRONG, ev.unclipped, (COLLAPSE, "ratio-explosion", "gradient-spike")),
    Rule("off-policy-drift", FAIR, ev.chosen("algorithm.clip", "none")),
    Rule(
        "off-policy-drift",
        STRONG,
        ev.both(ev.found("sampler-mismatch"), ev.lag_explains_gap),
        ("sampler-mismatch", COLLAPSE),
    ),
    Rule("off-policy-drift", RULED_OUT, ev.on_policy),
    Rule("length-bias", FAIR, ev.found("length-explosion"), ("length-explosion", "truncation")),
    Rule("length-bias", WEAK, ev.chosen("algorithm.reduction", "sequence-mean"), ("length-explosion",)),
    Rule("length-bias", AGAINST, ev.was_paid),  # it wastes tokens, but does not wreck the reward
    Rule("weak-kl-anchor", FAIR, ev.both(ev.found("kl-blowup"), ev.found("eval-regression")), ("kl-blowup", COLLAPSE)),
    Rule("weak-kl-anchor", WEAK, ev.setting("algorithm.kl_coef", lambda weight: weight < 1e-3)),
    Rule("weak-kl-anchor", AGAINST, ev.setting("algorithm.kl_coef", lambda weight: weight >= 0.01)),
    Rule("kl-estimator", STRONG, ev.kl_spiky, ("kl-blowup", "gradient-spike", "non-finite")),
    Rule("kl-estimator", RULED_OUT, ev.setting("algorithm.kl_coef", lambda weight: weight == 0)),
    Rule("routing-flips", STRONG, ev.flips_between_updates, (COLLAPSE, INSTABILITY)),
    Rule(
        "routing-flips",
        STRONG,
        ev.flips("router/sampler_flips", 0.05, "between sampler and trainer"),
        ("sampler-mismatch", COLLAPSE, INSTABILITY),
    ),
    Rule("routing-flips", RULED_OUT, ev.no_router_signals),
    Rule("routing-flips", RULED_OUT, ev.replayed),
    Rule("expert-overload", STRONG + FAIR, ev.collapsed_first, ("router-collapse", COLLAPSE)),
    Rule("tokenizer-mismatch", STRONG, ev.flat_and_far),
    Rule("tokenizer-mismatch", RULED_OUT, ev.no_teacher_signals),
    Rule("tokenizer-mismatch", RULED_OUT, ev.vetted),
    Rule("teacher-drift", STRONG, ev.swings, ("no-learning", "kl-blowup")),
    Rule("teacher-drift", WEAK, ev.flat_and_far, ("no-learning",)),
    Rule("over-distillation", FAIR, ev.has_fallen, ("entropy-collapse", "eval-regression", "distillation-plateau")),
    Rule("over-distillation", STRONG, ev.levelled_first, (COLLAPSE,)),
    Rule("over-distillation", RULED_OUT, ev.no_teacher_signals),
]
