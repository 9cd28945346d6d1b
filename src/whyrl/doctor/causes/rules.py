"""Rank a finding's causes by what this log and its settings show."""

import re
from dataclasses import dataclass

from whyrl.doctor import catalogue
from whyrl.doctor.causes import evidence
from whyrl.doctor.causes import evidence as c
from whyrl.doctor.causes.evidence import CauseContext, Clue
from whyrl.doctor.diagnosis import NO_EVIDENCE, Cause, Finding, Tag

MOST_CAUSES = 4
STRONG, FAIR, WEAK, AGAINST, RULED_OUT = 4, 2, 1, -2, -100

FALLS = (
    "reward-collapse",
    "eval-regression",
    "length-collapse",
    "length-explosion",
    "entropy-explosion",
    "entropy-collapse",
)
STALLS = ("no-learning", "no-reward-variance", "dead-reward-component")
TIES = ("no-reward-variance",)
UNSTABLE = (*FALLS, "router-collapse", "ratio-explosion", "gradient-spike")
PLATEAU = ("distillation-plateau",)


@dataclass(frozen=True)
class Rule:
    cause: str
    weight: int
    clue: Clue
    # The symptoms for which it counts, even if the catalogue does not list the cause under them.
    # Empty: those under which it does.
    symptoms: tuple[str, ...] = ()


RULES = [
    # Data
    Rule("task-too-hard", FAIR, c.reward_always_zero, STALLS),
    Rule("task-too-hard", WEAK, c.earns(lambda share: share < 0.15)),
    Rule("task-too-hard", AGAINST, c.was_paid),
    Rule("task-too-hard", RULED_OUT, c.earns(lambda share: share > 0.5)),
    Rule("task-too-hard", STRONG, evidence.finishes_and_fails, (*STALLS, "out-of-turns")),
    Rule("task-too-hard", RULED_OUT, evidence.present),
    Rule("weak-teacher", STRONG, evidence.agrees_at_once, ("no-learning",)),
    Rule(
        "weak-teacher", STRONG + FAIR, evidence.kl_fell_without_gain, ("eval-regression", "reward-collapse", *PLATEAU)
    ),
    Rule("turn-cap", FAIR, c.found("out-of-turns"), (*STALLS, "out-of-turns")),
    Rule("turn-cap", STRONG, c.level("out_of_turns", lambda share: share >= 0.75, "start"), (*STALLS, "out-of-turns")),
    Rule("turn-cap", 2 * AGAINST, evidence.wastes_turns),
    Rule("task-too-easy", STRONG, c.earns(lambda share: share >= 0.85)),
    Rule("task-too-easy", RULED_OUT, c.earns(lambda share: share < 0.5)),
    Rule("task-too-easy", AGAINST, c.found("truncation")),
    # Reward
    Rule("binary-reward", FAIR, c.earns(lambda share: 0.2 <= share < 0.85), TIES),
    Rule("binary-reward", AGAINST, c.earns(lambda share: not 0.1 < share < 0.9)),
    Rule("binary-reward", RULED_OUT, evidence.present),
    Rule("binary-reward", WEAK, c.setting("rollout.group_size", lambda size: size <= 4), TIES),
    Rule(
        "reward-false-negative", STRONG + FAIR, c.tagged(Tag.RIGHT_ANSWER_REJECTED), (*STALLS, "reward-false-negative")
    ),
    Rule("reward-false-negative", STRONG, c.eval_outscores_reward, STALLS),
    Rule("reward-false-negative", FAIR, c.others_pay),
    Rule("reward-false-negative", WEAK, c.never_once_paid, STALLS),
    Rule("reward-false-positive", STRONG + FAIR, c.tagged(Tag.WRONG_ANSWER_REWARDED)),
    Rule("reward-false-positive", STRONG + FAIR, c.tagged(Tag.EMPTY_REWARDED)),
    Rule("ungated-auxiliary", STRONG, c.auxiliary_rose, ("reward-hacking", *FALLS, *STALLS)),
    Rule("extraction-failure", FAIR, c.found("format-errors"), STALLS),
    Rule("ungated-auxiliary", WEAK, c.chosen("reward.combine", "sum")),
    Rule("ungated-auxiliary", AGAINST, c.chosen("reward.combine", "gate")),
    Rule("ungated-auxiliary", RULED_OUT, c.sole_component),
    Rule(
        "activity-shaping",
        STRONG + FAIR,
        evidence.activity_paid,
        ("reward-hacking", "tool-spam", "out-of-turns", *FALLS),
    ),
    Rule("activity-shaping", -WEAK, c.no_turns_logged),
    Rule("activity-shaping", FAIR, c.grows("turns", 1.5)),
    Rule("activity-shaping", FAIR, c.found("tool-spam")),
    Rule("activity-shaping", RULED_OUT, c.single_turn),
    Rule("channel-dilution", FAIR, c.found("strategy-shift"), ("reward-collapse",)),
    Rule("missing-reward", STRONG, c.level("unscored", lambda share: share >= 0.1), ("non-finite", *STALLS)),
    Rule("missing-reward", STRONG, c.found("non-finite", "reward")),
    Rule("missing-reward", AGAINST, c.found("non-finite", "grad_norm")),
    # Evaluation
    Rule("small-eval", FAIR, c.few_items, ("noisy-eval", "eval-regression")),
    Rule("forgetting", STRONG, c.other_evals_hold, ("eval-regression",)),
    Rule("forgetting", AGAINST, c.was_paid),
    # Seams
    Rule("sampling-override", STRONG + FAIR, c.tagged(Tag.IDENTICAL_COMPLETIONS)),
    Rule("sampling-override", STRONG, c.identical_group_samples, STALLS),
    Rule("sampling-override", STRONG, c.setting("rollout.temperature", lambda heat: heat < 0.3), STALLS),
    Rule("stale-weights", STRONG, c.both(c.grows("mismatch", 3), c.level("mismatch", lambda gap: gap >= 0.02))),
    Rule("stale-weights", FAIR, c.both(c.found("sampler-mismatch"), c.grows("mismatch", 3)), (*FALLS, *STALLS)),
    Rule("stale-weights", AGAINST, c.gap_from_start(0.08)),  # before any update, no weights are stale
    Rule("stale-weights", RULED_OUT, c.level("mismatch", lambda gap: abs(gap) < 1e-3)),
    *(
        Rule(cause, RULED_OUT, c.lag_explains_gap)
        for cause in ("stale-weights", "corrupt-weight-sync", "stale-prefix-cache")
    ),
    *(Rule(cause, RULED_OUT, c.only_when_stale) for cause in ("numerics-mismatch", "lossy-rollout")),
    Rule("corrupt-weight-sync", FAIR, c.cliff, FALLS),
    Rule(
        "corrupt-weight-sync", STRONG + FAIR, c.both(c.cliff, c.found("sampler-mismatch")), ("sampler-mismatch", *FALLS)
    ),
    Rule("corrupt-weight-sync", RULED_OUT, c.level("mismatch", lambda gap: abs(gap) < 1e-3)),
    Rule("numerics-mismatch", FAIR, c.gap_from_start(0.02)),
    Rule("lossy-rollout", STRONG + FAIR, c.gap_from_start(0.08), ("sampler-mismatch", "no-learning", *FALLS)),
    Rule(
        "importance-ratio-bias",
        FAIR,
        c.both(c.gap_from_start(0.02), c.setting("rollout.temperature", lambda heat: heat != 1)),
    ),
    Rule("eos-mismatch", FAIR, c.level("truncated", lambda share: share >= 0.99, at="start")),
    Rule("padding-in-loss", FAIR, c.nan_before_any_update),
    Rule("padding-in-loss", FAIR, c.sampler_nan),
    Rule("retokenization", FAIR, c.sampler_nan, ("non-finite",)),
    Rule(
        "tool-tokens-in-loss",
        3 * STRONG,
        evidence.unsampled_tokens,
        ("sampler-mismatch", "no-learning", "reward-hacking", *FALLS),
    ),
    Rule("tool-tokens-in-loss", AGAINST, c.no_turns_logged),
    Rule("tool-tokens-in-loss", RULED_OUT, c.single_turn),
    Rule("chat-template-mismatch", FAIR, c.found("format-errors")),
    Rule("wrong-reference", STRONG, c.kl_starts_high, ("kl-blowup", "no-learning")),
    Rule("wrong-reference", RULED_OUT, c.level("kl", lambda kl: kl < 0.01, at="start")),
    Rule("resume-state", STRONG, c.after_restart, (*FALLS, "kl-blowup", "gradient-spike")),
    Rule("advantage-computation", STRONG, c.no_baseline, FALLS),
    # Infrastructure
    Rule("out-of-memory", FAIR, c.found("memory-growth")),
    # Configuration
    Rule("length-cap", STRONG, c.found("truncation"), ("truncation", *STALLS)),
    Rule("length-cap", WEAK, c.setting("rollout.max_tokens", lambda tokens: tokens <= 256), ("truncation",)),
    Rule("length-cap", AGAINST, c.found("length-explosion")),
    Rule("length-cap", RULED_OUT, c.level("truncated", lambda share: share < 0.05)),
    Rule(
        "masked-truncation",
        STRONG + FAIR,
        c.both(c.found("truncation"), c.chosen("algorithm.mask_truncated", True)),
        ("truncation", *STALLS),
    ),
    Rule("masked-truncation", STRONG + FAIR, c.both(c.found("truncation"), c.gradient_masked), ("truncation", *STALLS)),
    Rule("masked-truncation", RULED_OUT, c.chosen("algorithm.mask_truncated", False)),
    Rule("learning-rate", WEAK, c.rate_high, (*FALLS, "gradient-spike", "kl-blowup", "non-finite", "ratio-explosion")),
    Rule("learning-rate", FAIR, c.rate_just_peaked, (*FALLS, "gradient-spike", "kl-blowup")),
    Rule("learning-rate", STRONG, c.at_once, (*FALLS, *TIES, "truncation")),
    Rule("learning-rate", WEAK, c.found("gradient-spike"), FALLS),
    Rule("learning-rate", FAIR, c.rate_low, ("no-learning",)),
    Rule("learning-rate", FAIR, c.policy_still, ("no-learning",)),
    Rule("learning-rate", WEAK, c.entropy_still, ("no-learning",)),
    Rule("learning-rate", FAIR, c.found("kl-blowup", "teacher_kl"), ("kl-blowup",)),
    Rule("learning-rate", FAIR, evidence.flips("router/flips", 0.1, "in a single step"), UNSTABLE),
    Rule("learning-rate", FAIR, evidence.swings, ("no-learning",)),
    Rule("learning-rate", FAIR, evidence.flat_and_far, ("no-learning",)),
    Rule("learning-rate", RULED_OUT, c.nan_before_any_update),
    Rule("unchecked-sharpening", FAIR, c.found("entropy-collapse"), ("entropy-collapse", "no-learning", *TIES)),
    Rule("unchecked-sharpening", AGAINST, c.chosen("algorithm.clip", "clip-cov", "kl-cov")),
    Rule("entropy-bonus", FAIR, c.found("entropy-explosion"), (*FALLS, "truncation")),
    Rule(
        "entropy-bonus",
        STRONG + FAIR,
        c.both(c.found("entropy-explosion"), c.setting("algorithm.entropy_coef", lambda weight: weight > 0)),
        (*FALLS, *STALLS, "truncation"),
    ),
    Rule("entropy-bonus", STRONG, c.both(c.bonus_in_loss, c.entropy_held_up), (*FALLS, "truncation")),
    Rule(
        "entropy-bonus",
        STRONG,
        c.both(c.setting("algorithm.entropy_coef", lambda weight: weight >= 0.01), c.entropy_held_up),
        (*FALLS, "truncation"),
    ),
    Rule("entropy-bonus", AGAINST, c.found("gradient-spike")),
    Rule("entropy-bonus", RULED_OUT, c.setting("algorithm.entropy_coef", lambda weight: weight == 0)),
    Rule("off-policy-drift", STRONG, c.found("ratio-explosion"), (*FALLS, "ratio-explosion", "gradient-spike")),
    Rule("off-policy-drift", FAIR, c.reuses_rollouts(2), (*FALLS, "ratio-explosion")),
    Rule("off-policy-drift", STRONG, c.reuses_rollouts(8), (*FALLS, "ratio-explosion")),
    Rule("off-policy-drift", FAIR, c.level("ratio_max", lambda ratio: ratio >= 5, at="start"), FALLS),
    Rule("off-policy-drift", STRONG, c.unclipped, (*FALLS, "ratio-explosion", "gradient-spike")),
    Rule("off-policy-drift", FAIR, c.chosen("algorithm.clip", "none")),
    Rule(
        "off-policy-drift",
        STRONG,
        c.both(c.found("sampler-mismatch"), c.lag_explains_gap),
        ("sampler-mismatch", *FALLS),
    ),
    Rule("off-policy-drift", RULED_OUT, c.on_policy),
    Rule("length-bias", FAIR, c.found("length-explosion"), ("length-explosion", "truncation")),
    Rule("length-bias", WEAK, c.chosen("algorithm.reduction", "sequence-mean"), ("length-explosion",)),
    Rule("length-bias", AGAINST, c.was_paid),  # it wastes tokens, but does not wreck the reward
    Rule("weak-kl-anchor", FAIR, c.both(c.found("kl-blowup"), c.found("eval-regression")), ("kl-blowup", *FALLS)),
    Rule("weak-kl-anchor", WEAK, c.setting("algorithm.kl_coef", lambda weight: weight < 1e-3)),
    Rule("weak-kl-anchor", AGAINST, c.setting("algorithm.kl_coef", lambda weight: weight >= 0.01)),
    Rule("kl-estimator", STRONG, c.kl_spiky, ("kl-blowup", "gradient-spike", "non-finite")),
    Rule("kl-estimator", RULED_OUT, c.setting("algorithm.kl_coef", lambda weight: weight == 0)),
    Rule("gspo-clip", FAIR, c.chosen("algorithm.ratio", "sequence"), ("ratio-explosion",)),
    Rule("routing-flips", STRONG, evidence.flips_between_updates, UNSTABLE),
    Rule(
        "routing-flips",
        STRONG,
        evidence.flips("router/sampler_flips", 0.05, "between sampler and trainer"),
        ("sampler-mismatch", *UNSTABLE),
    ),
    Rule("routing-flips", RULED_OUT, evidence.no_router_signals),
    Rule("routing-flips", RULED_OUT, evidence.replayed),
    Rule("expert-overload", STRONG + FAIR, evidence.collapsed_first, ("router-collapse", *FALLS)),
    Rule("tokenizer-mismatch", STRONG, evidence.flat_and_far),
    Rule("tokenizer-mismatch", RULED_OUT, evidence.no_teacher_signals),
    Rule("tokenizer-mismatch", RULED_OUT, evidence.vetted),
    Rule("teacher-drift", STRONG, evidence.swings, ("no-learning", "kl-blowup")),
    Rule("teacher-drift", WEAK, evidence.flat_and_far, ("no-learning",)),
    Rule("over-distillation", FAIR, evidence.has_fallen, ("entropy-collapse", "eval-regression", *PLATEAU)),
    Rule("over-distillation", STRONG, evidence.levelled_first, FALLS),
    Rule("over-distillation", RULED_OUT, evidence.no_teacher_signals),
]


def rank(case: CauseContext, earlier: list[Finding]) -> list[Cause]:
    """The likeliest causes first. The catalogue's order breaks ties, and is all there is where the log is silent."""
    symptom = case.finding.id
    entry = catalogue.entry(symptom)
    usual = [symptom] if entry.kind == "cause" else entry.causes
    scores = {cause: -place / len(usual) for place, cause in enumerate(usual)}
    reasons: dict[str, list[str]] = {}
    for cause, weight, why in _signatures(case) + _clues(case, usual) + _inherited(case, earlier):
        scores[cause] = scores.get(cause, -1) + weight
        if weight > 0 and not any(why in said for said in reasons.setdefault(cause, [])):
            reasons[cause].append(why)
    likely = [cause for cause in scores if scores[cause] > RULED_OUT / 2 and (cause in usual or reasons.get(cause))]
    likely.sort(key=lambda cause: -scores[cause])
    if symptom == "crash":  # a guess at a crash's cause only misleads: the error line says more
        likely = [cause for cause in likely if reasons.get(cause)]
    return [_cause(cause, reasons.get(cause, []), case) for cause in likely[:MOST_CAUSES]]


def _clues(case: CauseContext, usual: list[str]) -> list[tuple[str, int, str]]:
    symptom = case.finding.id
    raised = {rule.cause for rule in RULES if symptom in rule.symptoms}.union(usual)
    counted = [rule for rule in RULES if (symptom in rule.symptoms if rule.symptoms else rule.cause in raised)]
    shown = [(rule, why) for rule in counted if (why := rule.clue(case))]
    in_play = {rule.cause for rule, _ in shown if rule.symptoms}.union(usual)
    return [(rule.cause, rule.weight, why) for rule, why in shown if rule.cause in in_play]


def _inherited(case: CauseContext, earlier: list[Finding]) -> list[tuple[str, int, str]]:
    """What follows a breakage is more often its consequence than a second fault."""
    if case.finding.id in ("crash", "slowdown", "memory-growth"):
        return []
    for first in earlier:
        explained = first.causes and not first.causes[0].is_guess
        if explained and first.severity == "critical" and first.id != "crash":
            return [(first.causes[0].id, STRONG, f"the {first.id} at step {first.onset_step} points to it too")]
    return []


def _signatures(case: CauseContext) -> list[tuple[str, int, str]]:
    """Causes whose known error lines the crash printed. The line that names the error outweighs its traceback."""
    crash = case.chart.run.crash
    if crash is None or case.finding.id != "crash":
        return []
    texts = [(crash.error[:2000], 2 * STRONG, "error"), (crash.traceback[-20_000:], STRONG, "traceback")]
    matched = []
    for entry in (entry for entry in catalogue.entries() if entry.kind == "cause"):
        hits = (
            (re.search(pattern, text), weight, where) for text, weight, where in texts for pattern in entry.signatures
        )
        if hit := next(((weight, f'the {where} says "{m[0][:80]}"') for m, weight, where in hits if m), None):
            matched.append((entry.id, *hit))
    return matched


def _cause(cause: str, reasons: list[str], case: CauseContext) -> Cause:
    entry = catalogue.entry(cause).given(case.finding.id)
    why = f"Here {'; '.join(reasons)}." if reasons else NO_EVIDENCE
    return Cause(cause, why, entry.check, entry.fix_for(case.chart.run.framework), is_guess=not reasons)
