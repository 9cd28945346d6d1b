"""These shared rules say which evidence speaks for or against which cause. A detector can declare more."""

from whyrl.doctor.causes import evidence as ev
from whyrl.doctor.diagnosis import Category, Tag

DECISIVE, STRONG, FAIR, WEAK, AGAINST, RULED_OUT = 6, 4, 2, 1, -2, -100
COLLAPSE, INSTABILITY, STALL = Category.COLLAPSE, Category.INSTABILITY, Category.STALL


class Rule:
    """A rule adds `weight` to the score of a cause if the log shows the evidence.

    A rule that names symptoms or categories applies only to them, and can add a cause that the catalogue does not list
    for them. A rule that names none applies wherever its cause is a candidate already.
    """

    def __init__(self, cause: str, weight: int, evidence: ev.Evidence, *symptoms: str | Category) -> None:
        self.cause, self.weight, self.evidence, self.symptoms = cause, weight, evidence, symptoms


HIGH_LR = ev.lr_too("high")
ENTROPY_COLLAPSED = ev.found("entropy-collapse")
NO_GAP = ev.level("mismatch", lambda x: abs(x) < 1e-3)
CLIFF_WITH_GAP = ev.both(ev.reward_cliff, ev.found("sampler-mismatch"))
GAP_WITH_TEMPERATURE = ev.both(ev.gap_from_start(0.02), ev.setting("rollout.temperature", lambda x: x != 1))
GAP_FROM_LAG = ev.both(ev.found("sampler-mismatch"), ev.lag_explains_gap)
TRUNCATION_WITH_MASK = ev.both(ev.found("truncation"), ev.setting_is("algorithm.mask_truncated", True))
TRUNCATION_WITHOUT_GRADIENT = ev.both(ev.found("truncation"), ev.gradient_masked)
EXPLOSION_WITH_BONUS = ev.both(ev.found("entropy-explosion"), ev.setting("algorithm.entropy_coef", lambda x: x > 0))
LARGE_BONUS = ev.both(ev.setting("algorithm.entropy_coef", lambda x: x >= 0.01), ev.entropy_held_up)
SAMPLER_FLIPS = ev.route_flips("router/sampler_flips", 0.05, "between sampler and trainer")

RULES = [
    # Data
    Rule("task-too-hard", FAIR, ev.reward_always_zero, STALL),
    Rule("task-too-hard", WEAK, ev.score_fraction(lambda x: x < 0.15)),
    Rule("task-too-hard", AGAINST, ev.reward_was_higher),
    Rule("task-too-hard", RULED_OUT, ev.score_fraction(lambda x: x > 0.5)),
    Rule("task-too-hard", STRONG, ev.finishes_and_fails, STALL, "out-of-turns"),
    Rule("task-too-hard", RULED_OUT, ev.has_teacher),
    Rule("weak-teacher", STRONG, ev.matches_teacher_at_start, "no-learning"),
    Rule(
        "weak-teacher", DECISIVE, ev.kl_fell_without_gain, "eval-regression", "reward-collapse", "distillation-plateau"
    ),
    Rule("turn-cap", FAIR, ev.found("out-of-turns"), STALL, "out-of-turns"),
    Rule("turn-cap", STRONG, ev.level("out_of_turns", lambda x: x >= 0.75, "start"), STALL, "out-of-turns"),
    Rule("turn-cap", 2 * AGAINST, ev.wastes_turns),
    Rule("task-too-easy", STRONG, ev.score_fraction(lambda x: x >= 0.85)),
    Rule("task-too-easy", RULED_OUT, ev.score_fraction(lambda x: x < 0.5)),
    Rule("task-too-easy", AGAINST, ev.found("truncation")),
    # Reward
    Rule("binary-reward", FAIR, ev.score_fraction(lambda x: 0.2 <= x < 0.85), "no-reward-variance"),
    Rule("binary-reward", AGAINST, ev.score_fraction(lambda x: not 0.1 < x < 0.9)),
    Rule("binary-reward", RULED_OUT, ev.has_teacher),
    Rule("binary-reward", WEAK, ev.setting("rollout.group_size", lambda x: x <= 4), "no-reward-variance"),
    Rule("reward-false-negative", DECISIVE, ev.tagged(Tag.RIGHT_ANSWER_REJECTED), STALL, "reward-false-negative"),
    Rule("reward-false-negative", STRONG, ev.eval_outscores_reward, STALL),
    Rule("reward-false-negative", FAIR, ev.only_auxiliary_rewarded),
    Rule("reward-false-negative", WEAK, ev.never_rewarded, STALL),
    Rule("reward-false-positive", DECISIVE, ev.tagged(Tag.WRONG_ANSWER_REWARDED)),
    Rule("reward-false-positive", DECISIVE, ev.tagged(Tag.EMPTY_REWARDED)),
    Rule("ungated-auxiliary", STRONG, ev.auxiliary_rose, "reward-hacking", COLLAPSE, STALL),
    Rule("extraction-failure", FAIR, ev.found("format-errors"), STALL),
    Rule("ungated-auxiliary", WEAK, ev.setting_is("reward.combine", "sum")),
    Rule("ungated-auxiliary", AGAINST, ev.setting_is("reward.combine", "gate")),
    Rule("ungated-auxiliary", RULED_OUT, ev.sole_component),
    Rule("activity-shaping", DECISIVE, ev.activity_rewarded, "reward-hacking", "tool-spam", "out-of-turns", COLLAPSE),
    Rule("activity-shaping", -WEAK, ev.no_turns_logged),
    Rule("activity-shaping", FAIR, ev.grows("turns", 1.5)),
    Rule("activity-shaping", FAIR, ev.found("tool-spam")),
    Rule("activity-shaping", RULED_OUT, ev.single_turn),
    Rule("channel-dilution", FAIR, ev.found("strategy-shift"), "reward-collapse"),
    Rule("missing-reward", STRONG, ev.level("unscored", lambda x: x >= 0.1), "non-finite", STALL),
    Rule("missing-reward", STRONG, ev.found("non-finite", "reward")),
    Rule("missing-reward", AGAINST, ev.found("non-finite", "grad_norm")),
    # Evaluation
    Rule("small-eval", FAIR, ev.few_eval_items, "noisy-eval", "eval-regression"),
    Rule("forgetting", STRONG, ev.other_evals_hold, "eval-regression"),
    Rule("forgetting", AGAINST, ev.reward_was_higher),
    # Seams, where two parts of the system must agree
    Rule("sampling-override", DECISIVE, ev.tagged(Tag.IDENTICAL_COMPLETIONS)),
    Rule("sampling-override", STRONG, ev.identical_group_samples, STALL),
    Rule("sampling-override", STRONG, ev.setting("rollout.temperature", lambda x: x < 0.3), STALL),
    Rule("stale-weights", STRONG, ev.both(ev.grows("mismatch", 3), ev.level("mismatch", lambda x: x >= 0.02))),
    Rule("stale-weights", FAIR, ev.both(ev.found("sampler-mismatch"), ev.grows("mismatch", 3)), COLLAPSE, STALL),
    Rule("stale-weights", AGAINST, ev.gap_from_start(0.08)),  # before any update, no weights are stale
    Rule("stale-weights", RULED_OUT, NO_GAP),
    Rule("stale-weights", RULED_OUT, ev.lag_explains_gap),
    Rule("corrupt-weight-sync", RULED_OUT, ev.lag_explains_gap),
    Rule("stale-prefix-cache", RULED_OUT, ev.lag_explains_gap),
    *(Rule(cause, RULED_OUT, ev.only_when_stale) for cause in ("numerics-mismatch", "lossy-rollout")),
    Rule("corrupt-weight-sync", FAIR, ev.reward_cliff, COLLAPSE),
    Rule("corrupt-weight-sync", DECISIVE, CLIFF_WITH_GAP, "sampler-mismatch", COLLAPSE),
    Rule("corrupt-weight-sync", RULED_OUT, NO_GAP),
    Rule("numerics-mismatch", FAIR, ev.gap_from_start(0.02)),
    Rule("lossy-rollout", DECISIVE, ev.gap_from_start(0.08), "sampler-mismatch", "no-learning", COLLAPSE),
    Rule("importance-ratio-bias", FAIR, GAP_WITH_TEMPERATURE),
    Rule("eos-mismatch", FAIR, ev.level("truncated", lambda x: x >= 0.99, at="start")),
    Rule("padding-in-loss", FAIR, ev.nan_before_any_update),
    Rule("padding-in-loss", FAIR, ev.sampler_nan),
    Rule("retokenization", FAIR, ev.sampler_nan, "non-finite"),
    Rule("tool-tokens-in-loss", 3 * STRONG, ev.unsampled_tokens, "sampler-mismatch", "no-learning", "reward-hacking"),
    Rule("tool-tokens-in-loss", 3 * STRONG, ev.unsampled_tokens, COLLAPSE),
    Rule("tool-tokens-in-loss", AGAINST, ev.no_turns_logged),
    Rule("tool-tokens-in-loss", RULED_OUT, ev.single_turn),
    Rule("chat-template-mismatch", FAIR, ev.found("format-errors")),
    Rule("wrong-reference", STRONG, ev.kl_starts_high, "kl-blowup", "no-learning"),
    Rule("wrong-reference", RULED_OUT, ev.level("kl", lambda x: x < 0.01, at="start")),
    Rule("resume-state", STRONG, ev.after_restart, COLLAPSE, "kl-blowup", "gradient-spike"),
    Rule("advantage-computation", STRONG, ev.no_baseline, COLLAPSE),
    # Infrastructure
    Rule("out-of-memory", FAIR, ev.found("memory-growth")),
    # Configuration
    Rule("length-cap", STRONG, ev.found("truncation"), "truncation", STALL),
    Rule("length-cap", WEAK, ev.setting("rollout.max_tokens", lambda x: x <= 256), "truncation"),
    Rule("length-cap", AGAINST, ev.found("length-explosion")),
    Rule("length-cap", RULED_OUT, ev.level("truncated", lambda x: x < 0.05)),
    Rule("masked-truncation", DECISIVE, TRUNCATION_WITH_MASK, "truncation", STALL),
    Rule("masked-truncation", DECISIVE, TRUNCATION_WITHOUT_GRADIENT, "truncation", STALL),
    Rule("masked-truncation", RULED_OUT, ev.setting_is("algorithm.mask_truncated", False)),
    Rule("learning-rate", WEAK, HIGH_LR, COLLAPSE, "gradient-spike", "kl-blowup", "non-finite", "ratio-explosion"),
    Rule("learning-rate", FAIR, ev.lr_just_peaked, COLLAPSE, "gradient-spike", "kl-blowup"),
    Rule("learning-rate", STRONG, ev.moved_far_at_once, COLLAPSE, "no-reward-variance", "truncation"),
    Rule("learning-rate", WEAK, ev.found("gradient-spike"), COLLAPSE),
    Rule("learning-rate", FAIR, ev.lr_too("low"), "no-learning"),
    Rule("learning-rate", FAIR, ev.policy_unchanged, "no-learning"),
    Rule("learning-rate", WEAK, ev.entropy_unchanged, "no-learning"),
    Rule("learning-rate", FAIR, ev.found("kl-blowup", "teacher_kl"), "kl-blowup"),
    Rule("learning-rate", FAIR, ev.route_flips("router/flips", 0.1, "in a single step"), COLLAPSE, INSTABILITY),
    Rule("learning-rate", FAIR, ev.teacher_kl_swings, "no-learning"),
    Rule("learning-rate", FAIR, ev.teacher_kl_flat_and_high, "no-learning"),
    Rule("learning-rate", RULED_OUT, ev.nan_before_any_update),
    Rule("unchecked-sharpening", FAIR, ENTROPY_COLLAPSED, "entropy-collapse", "no-learning", "no-reward-variance"),
    Rule("unchecked-sharpening", AGAINST, ev.setting_is("algorithm.clip", "clip-cov", "kl-cov")),
    Rule("entropy-bonus", FAIR, ev.found("entropy-explosion"), COLLAPSE, "truncation"),
    Rule("entropy-bonus", DECISIVE, EXPLOSION_WITH_BONUS, COLLAPSE, STALL, "truncation"),
    Rule("entropy-bonus", STRONG, ev.both(ev.bonus_in_loss, ev.entropy_held_up), COLLAPSE, "truncation"),
    Rule("entropy-bonus", STRONG, LARGE_BONUS, COLLAPSE, "truncation"),
    Rule("entropy-bonus", AGAINST, ev.found("gradient-spike")),
    Rule("entropy-bonus", RULED_OUT, ev.setting("algorithm.entropy_coef", lambda x: x == 0)),
    Rule("off-policy-drift", STRONG, ev.found("ratio-explosion"), COLLAPSE, "ratio-explosion", "gradient-spike"),
    Rule("off-policy-drift", FAIR, ev.reuses_rollouts(2), COLLAPSE, "ratio-explosion"),
    Rule("off-policy-drift", STRONG, ev.reuses_rollouts(8), COLLAPSE, "ratio-explosion"),
    Rule("off-policy-drift", FAIR, ev.level("ratio_max", lambda x: x >= 5, at="start"), COLLAPSE),
    Rule("off-policy-drift", STRONG, ev.ratios_unclipped, COLLAPSE, "ratio-explosion", "gradient-spike"),
    Rule("off-policy-drift", FAIR, ev.setting_is("algorithm.clip", "none")),
    Rule("off-policy-drift", STRONG, GAP_FROM_LAG, "sampler-mismatch", COLLAPSE),
    Rule("off-policy-drift", RULED_OUT, ev.on_policy),
    Rule("length-bias", FAIR, ev.found("length-explosion"), "length-explosion", "truncation"),
    Rule("length-bias", WEAK, ev.setting_is("algorithm.reduction", "sequence-mean"), "length-explosion"),
    Rule("length-bias", AGAINST, ev.reward_was_higher),  # it wastes tokens, but does not wreck the reward
    Rule("weak-kl-anchor", FAIR, ev.both(ev.found("kl-blowup"), ev.found("eval-regression")), "kl-blowup", COLLAPSE),
    Rule("weak-kl-anchor", WEAK, ev.setting("algorithm.kl_coef", lambda x: x < 1e-3)),
    Rule("weak-kl-anchor", AGAINST, ev.setting("algorithm.kl_coef", lambda x: x >= 0.01)),
    Rule("kl-estimator", STRONG, ev.kl_spiky, "kl-blowup", "gradient-spike", "non-finite"),
    Rule("kl-estimator", RULED_OUT, ev.setting("algorithm.kl_coef", lambda x: x == 0)),
    Rule("routing-flips", STRONG, ev.flips_between_updates, COLLAPSE, INSTABILITY),
    Rule("routing-flips", STRONG, SAMPLER_FLIPS, "sampler-mismatch", COLLAPSE, INSTABILITY),
    Rule("routing-flips", RULED_OUT, ev.no_router_signals),
    Rule("routing-flips", RULED_OUT, ev.routes_replayed),
    Rule("expert-overload", DECISIVE, ev.routers_collapsed_first, "router-collapse", COLLAPSE),
    Rule("tokenizer-mismatch", STRONG, ev.teacher_kl_flat_and_high),
    Rule("tokenizer-mismatch", RULED_OUT, ev.no_teacher),
    Rule("tokenizer-mismatch", RULED_OUT, ev.vocabularies_compared),
    Rule("teacher-drift", STRONG, ev.teacher_kl_swings, "no-learning", "kl-blowup"),
    Rule("teacher-drift", WEAK, ev.teacher_kl_flat_and_high, "no-learning"),
    Rule("over-distillation", FAIR, ev.teacher_kl_fell, "entropy-collapse", "eval-regression", "distillation-plateau"),
    Rule("over-distillation", STRONG, ev.plateau_came_first, COLLAPSE),
    Rule("over-distillation", RULED_OUT, ev.no_teacher),
]
