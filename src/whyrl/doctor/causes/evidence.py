"""Look for evidence about a cause in a run's log and settings.

A piece of evidence is a function of a `CauseContext`. It returns the fact as a clause, or None if the log does not show
it. The functions that take other arguments build such a function.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Literal

import numpy as np

from whyrl.doctor.diagnosis import Finding, Tag, describe_change
from whyrl.doctor.signals import CLEAR, FEWEST_POINTS, NEGLIGIBLE_KL, POINTS_AFTER_REGRESSION, RunSignals
from whyrl.formatting import number

# Evidence names a setting in these words, which fit any framework.
SETTINGS = {
    "algorithm.clip": "the clip",
    "algorithm.entropy_coef": "the entropy coefficient",
    "algorithm.epochs": "the number of passes over a rollout",
    "algorithm.kl_coef": "the KL coefficient",
    "algorithm.mask_truncated": "masking of truncated completions",
    "algorithm.ratio": "the level of the importance ratio",
    "algorithm.reduction": "the loss's reduction",
    "algorithm.updates": "the number of updates per rollout",
    "reward.combine": "the rule that combines rewards",
    "rollout.group_size": "the group size",
    "rollout.max_tokens": "the token limit",
    "rollout.temperature": "the temperature",
}
ACTIVITY_WORDS = ("call", "tool", "search", "step", "edit", "turn")  # These words in a reward's name mean activity.
MATCHING_KL = 0.05  # Below this many nats per token, a student already matches its teacher.


@dataclass(frozen=True)
class CauseContext:
    signals: RunSignals
    findings: list[Finding]  # all of the run's
    finding: Finding  # the one whose causes are sought

    @property
    def onset(self) -> int:
        return self.finding.onset_step or 0

    def onset_of(self, symptom: str) -> int | None:
        return next((finding.onset_step for finding in self.findings if finding.id == symptom), None)


Evidence = Callable[[CauseContext], str | None]


def found(symptom: str, signal: str | None = None) -> Evidence:
    """Look for a serious finding of a symptom. With `signal`, that must be the finding's main signal."""

    def check(context: CauseContext) -> str | None:
        for other in context.findings:
            fits = other.id == symptom and other.severity != "info" and signal in (None, *other.signals[:1])
            if fits and not _is_long_after(other, context.finding):
                dated = other is not context.finding and other.onset_step is not None
                return _as_clause(other.evidence) + (f" (step {other.onset_step})" if dated else "")
        return None

    return check


def _is_long_after(other: Finding, finding: Finding) -> bool:
    """Return whether `other` came too late to explain `finding`. A stall has no onset, so nothing is too late."""
    if other.onset_step is None or finding.onset_step is None or finding.id == "no-learning":
        return False
    return other.onset_step > finding.onset_step + max(25, finding.onset_step // 2)


def _as_clause(evidence: str) -> str:
    """Return the first sentence of a finding's evidence, in a form that fits inside another sentence."""
    sentence = evidence.partition(". ")[0].rstrip(".")
    return sentence if sentence[:2].isupper() else sentence[0].lower() + sentence[1:]


def tagged(tag: Tag) -> Evidence:
    """Look for a finding with this tag."""
    return lambda context: next((_as_clause(f.evidence) for f in context.findings if f.tag is tag), None)


def setting(key: str, test: Callable[[float], bool]) -> Evidence:
    def check(context: CauseContext) -> str | None:
        value = context.signals.setting(key)
        return f"{SETTINGS.get(key, key)} is {number(value)}" if value is not None and test(value) else None

    return check


def setting_is(key: str, *values: object) -> Evidence:
    def check(context: CauseContext) -> str | None:
        value = context.signals.run.settings.get(key)
        return f"{SETTINGS.get(key, key)} is {'on' if value is True else value}" if value in values else None

    return check


def level(name: str, test: Callable[[float], bool], at: str = "end") -> Evidence:
    """Test a signal's level at the `start` or the `end` of the run."""

    def check(context: CauseContext) -> str | None:
        curve = context.signals[name]
        return f"{name} {at}s at {number(value)}" if curve and test(value := getattr(curve, at)) else None

    return check


def both(first: Evidence, second: Evidence) -> Evidence:
    return lambda context: f"{one}, and {two}" if (one := first(context)) and (two := second(context)) else None


def score_fraction(test: Callable[[float], bool]) -> Evidence:
    def check(context: CauseContext) -> str | None:
        fraction, score = context.signals.fraction_of_max_reward, context.signals.score_in_words
        return f"the latest completions score {score}" if fraction is not None and test(fraction) else None

    return check


def reward_always_zero(context: CauseContext) -> str | None:
    curve = context.signals[context.signals.correctness or "reward"]
    if curve and curve.values.min() >= 0 and curve.values.mean() <= 0.05 and curve.start <= 0.02:
        return f"almost no answer was right from the first step (mean {number(curve.values.mean())})"
    return None


def never_rewarded(context: CauseContext) -> str | None:
    curve = context.signals[context.signals.correctness or "reward"]
    return "no completion was ever rewarded, even by luck" if len(curve) >= 20 and not curve.values.any() else None


def identical_group_samples(context: CauseContext) -> str | None:
    """Independent samples from a model that is only sometimes right would now and then differ in reward."""
    signals = context.signals
    zero_variance, reward, entropy = signals.zero_variance_fraction, signals["reward"], signals["entropy"]
    is_measured = signals.zero_variance_source in ("zero_variance", "reward_std")
    if not (is_measured and reward) or zero_variance.values.min() < 0.97:
        return None
    is_mixed = 0.15 <= (signals.fraction_of_max_reward or 0) < 0.85 and np.ptp(reward.values) > 0.1 * abs(reward.end)
    if is_mixed and not (entropy and entropy.start < 0.02) and not found("truncation")(context):
        return "no group has ever had reward variance, though some prompts are rewarded and others are not"
    return None


def gradient_masked(context: CauseContext) -> str | None:
    norms, zero_variance = context.signals["grad_norm"], context.signals.zero_variance_fraction
    mixed = norms.values[np.isin(norms.steps, zero_variance.steps[zero_variance.values < 1])][-20:]
    if context.signals.zero_variance_source != "grad_norm" and len(mixed) >= 5 and np.mean(mixed == 0) >= 0.5:
        return "the gradient is exactly 0 even where groups have reward variance"
    return None


def sole_component(context: CauseContext) -> str | None:
    reward, parts = context.signals["reward"], list(context.signals.components.values())
    return "reward has one part" if len(parts) == 1 and np.array_equal(parts[0].values, reward.values) else None


def reward_was_higher(context: CauseContext) -> str | None:
    """A fall in reward shows that the model could do the task before the trouble began."""
    falls = [f for f in context.findings if f.id == "reward-collapse" and f.severity != "info"]
    return f"reward was higher until step {falls[0].onset_step}" if falls else None


def lr_too(direction: Literal["low", "high"]) -> Evidence:
    """Compare the peak learning rate with the usual range. If the log does not say whether it is LoRA, allow either."""

    def check(context: CauseContext) -> str | None:
        signals, rank = context.signals, context.signals.setting("model.lora_rank")
        low, high = (2e-7, 1e-4) if rank is None else (5e-6, 2e-4) if rank else (2e-7, 2e-5)
        lr = float(signals["lr"].values.max()) if signals["lr"] else signals.setting("train.lr")
        is_outside = lr and (lr <= low if direction == "low" else lr >= high)
        return f"the learning rate of {number(lr)} is {direction}" if is_outside else None

    return check


def lr_just_peaked(context: CauseContext) -> str | None:
    lrs, onset = context.signals["lr"], context.finding.onset_step
    if not lrs or onset is None or lrs.values[0] > lrs.values.max() / 2:
        return None
    peak = int(lrs.steps[lrs.values.argmax()])
    fact = "it began while the rate was still rising" if onset < peak else f"the rate had just peaked, at step {peak}"
    return fact if peak / 2 <= onset <= peak + 10 else None


def reuses_rollouts(minimum: int) -> Evidence:
    def check(context: CauseContext) -> str | None:
        updates = math.prod(context.signals.setting(key) or 1 for key in ("algorithm.updates", "algorithm.epochs"))
        return f"each rollout is used for {updates:.0f} updates" if updates >= minimum else None

    return check


def ratios_unclipped(context: CauseContext) -> str | None:
    """Look for ratios far from 1 as the trouble began, with no clip to stop them."""
    clipped = context.signals["clip_fraction"]
    ratios = context.signals["ratio_max"].between(last=context.onset + 5).values[-15:]
    if clipped and not clipped.values.any() and np.sum(ratios >= 2) >= 3:
        return f"ratios reached {number(ratios.max())} and no token was ever clipped"
    return None


def bonus_in_loss(context: CauseContext) -> str | None:
    """Centred advantages cancel, so that an entropy bonus is most of what is left of the loss."""
    loss, entropy = context.signals["loss"], context.signals["entropy"]
    if len(loss) < 10 or not np.array_equal(loss.steps, entropy.steps) or entropy.values.min() < 1e-3:
        return None
    low, middle, high = np.quantile(-loss.values / entropy.values, [0.1, 0.5, 0.9])
    if middle >= 1e-3 and high - low <= middle / 2:
        return f"the loss is about -{middle:.2g} times the entropy at every step, as with a bonus of that size"
    return None


def entropy_held_up(context: CauseContext) -> str | None:
    """A policy that learns loses entropy, unless it is rewarded for keeping it."""
    entropy = context.signals["entropy"].between(last=context.onset)
    return "entropy never fell" if len(entropy) >= 10 and entropy.end >= 0.75 * entropy.start else None


def nan_before_any_update(context: CauseContext) -> str | None:
    first = context.signals.run.signals.get("loss")
    if first is not None and len(first.steps) and first.steps[0] <= 1 and not np.isfinite(first.values[0]):
        return "the loss was not finite before any update"
    return None


def sampler_nan(context: CauseContext) -> str | None:
    """The trainer's own entropy is finite, so the NaN in the gap between the two comes from the sampler."""
    gap, entropy = (context.signals.run.signals.get(name) for name in ("mismatch", "entropy"))
    if gap and entropy and not np.isfinite(gap.values).all() and np.isfinite(entropy.values).all():
        return "the sampler's log-probs are not finite, while the trainer's are"
    return None


def no_baseline(context: CauseContext) -> str | None:
    """A KL term, a teacher or a balance loss also keeps the loss above 0, so this counts only without them."""
    signals, loss = context.signals, context.signals["loss"].values
    if signals["kl"].values.any() or signals.has_teacher or signals.run.family("router"):
        return None
    if len(loss) >= 20 and loss.min() >= 0 and np.median(loss) > 1e-3:
        return "the loss is never negative, as when advantages have no baseline"
    return None


def policy_unchanged(context: CauseContext) -> str | None:
    kl = context.signals["kl"]
    if len(kl) >= 30 and context.signals.in_usual_unit("kl") and 0 < kl.end < NEGLIGIBLE_KL:
        return f"the policy has barely moved (KL {number(kl.end)})"
    return None


def moved_far_at_once(context: CauseContext) -> str | None:
    """Look for a policy that moved far within its first few updates."""
    for finding in context.findings:
        if finding.id in ("reward-collapse", "entropy-collapse", "entropy-explosion") and finding.severity != "info":
            curve = context.signals[finding.signals[0]]
            early = curve.between(last=curve.steps[0] + 10)
            began = (finding.onset_step or 0) <= early.steps[-1]
            if began and len(early) >= 5 and early.values[0] > 0 and not 0.5 < early.end / early.values[0] < 2:
                return f"{finding.signals[0]} went from {number(early.values[0])} to {number(early.end)} in ten steps"
    return None


def reward_cliff(context: CauseContext) -> str | None:
    """Look for a reward that fell to almost nothing between two steps, in the middle of the run."""
    reward = context.signals["reward"]
    if (onset := context.onset_of("reward-collapse")) is None:
        return None
    before, after = reward.between(last=onset - 1).values[-5:], reward.between(onset).values[:5]
    if len(before) == 5 and before.min() > 0 and after.max() <= 0.1 * before.min():
        return f"reward vanished in a single step, at {onset}"
    return None


def after_restart(context: CauseContext) -> str | None:
    onset = context.finding.onset_step
    near = [step for step in context.signals.run.restarts if onset is not None and 0 <= onset - step <= 5]
    return f"it began just after the restart at step {near[0]}" if near else None


def grows(name: str, factor: float) -> Evidence:
    def check(context: CauseContext) -> str | None:
        rise = context.signals[name].shift(+1, floor=1e-4)
        return f"{name} {describe_change(rise)}" if rise and rise.z >= CLEAR and rise.factor >= factor else None

    return check


def gap_from_start(minimum: float) -> Evidence:
    def check(context: CauseContext) -> str | None:
        gap = context.signals["mismatch"]
        if gap and min(gap.values[0], gap.start) >= max(minimum, min(gap.end / 3, 2 * minimum)):
            return f"sampler and trainer differed by {number(gap.values[0])} from the first step"
        return None

    return check


def only_when_stale(context: CauseContext) -> str | None:
    if gap := context.signals.mismatch_when_stale:
        lag = context.signals["staleness"].values.max()
        return f"sampler and trainer differ, by {number(gap.end)}, only while samples lag, by up to {lag:.0f} steps"
    return None


def lag_explains_gap(context: CauseContext) -> str | None:
    """A bounded lag makes a bounded gap. One that goes on growing means that weights do not arrive."""
    rise = context.signals.mismatch_when_stale.shift(+1, floor=1e-4)
    return None if rise and rise.z >= CLEAR and rise.factor >= 3 else only_when_stale(context)


def on_policy(context: CauseContext) -> str | None:
    once = both(setting_is("algorithm.updates", 1), setting_is("algorithm.epochs", 1))
    return None if context.signals["staleness"].values.any() else once(context)


def auxiliary_rose(context: CauseContext) -> str | None:
    signals = context.signals
    if signals.correctness is None or signals[signals.correctness].gain.z >= CLEAR:
        return None
    for name, curve in signals.auxiliary_rewards.items():
        if curve.gain.z >= CLEAR:
            return f"{name} {describe_change(curve.gain)} while {signals.correctness} did not rise"
    return None


def only_auxiliary_rewarded(context: CauseContext) -> str | None:
    signals = context.signals
    never_right = signals.correctness and not signals[signals.correctness].values.any()
    nonzero = [name for name, curve in signals.auxiliary_rewards.items() if curve.end > 0]
    return f"{signals.correctness} is always zero though {nonzero[0]} is not" if never_right and nonzero else None


def eval_outscores_reward(context: CauseContext) -> str | None:
    """If held-out answers are right far more often than training answers are rewarded, two graders disagree."""
    rewards = context.signals["reward"].values[:5]
    if not len(rewards) or rewards.min() < 0:
        return None
    for name, scores in context.signals.evals.items():
        if 0.1 <= scores.values[0] <= 1 and rewards.max() <= scores.values[0] / 2 <= scores.end:
            return f"{name} starts at {number(scores.values[0])}, far above the training reward"
    return None


def other_evals_hold(context: CauseContext) -> str | None:
    fell = context.finding.signals
    steady = [name for name, scores in context.signals.evals.items() if name not in fell and scores.gain.z > 0]
    return f"{steady[0]} did not fall with it" if steady else None


def few_eval_items(context: CauseContext) -> str | None:
    sizes = {name: context.signals.run.eval_items.get(name, np.inf) for name in context.finding.signals}
    return next((f"{name} has only {size} items" for name, size in sizes.items() if size < 200), None)


def kl_starts_high(context: CauseContext) -> str | None:
    kl = context.signals["kl"]
    starts_high = kl and kl.steps[0] <= 1 and kl.values[0] >= 0.1
    return f"KL is {number(kl.values[0])} before any update" if starts_high else None


def kl_spiky(context: CauseContext) -> str | None:
    kl = context.signals["kl"].values
    if len(kl) and kl.max() >= max(10, 100 * np.median(kl)):
        return f"single KL values reach {number(kl.max())}, as k3 does when one token dominates"
    return None


def entropy_unchanged(context: CauseContext) -> str | None:
    entropy = context.signals["entropy"]
    if len(entropy) >= 30 and abs(entropy.gain.z) < CLEAR and entropy.gain.size < 0.03 * entropy.end:
        return f"entropy has not moved from {number(entropy.end)}"
    return None


def single_turn(context: CauseContext) -> str | None:
    turns = context.signals["turns"]
    is_single = turns.values.max() <= 1 if turns else context.signals.run.framework == "whyrl"
    return "episodes have one turn" if is_single else None


def no_turns_logged(context: CauseContext) -> str | None:
    return None if context.signals["turns"] else "nothing shows that the model uses tools"


def _recent_mean(signals: RunSignals, name: str) -> float:
    return float(signals[name].values[-10:].mean()) if signals[name] else 0.0


def finishes_and_fails(context: CauseContext) -> str | None:
    """No limit explains episodes that end by themselves, or that spend their turns going in circles."""
    signals = context.signals
    if not signals.agent_never_succeeds or eval_outscores_reward(context):
        return None
    out_of_turns = _recent_mean(signals, "out_of_turns")
    finished = 1 - _recent_mean(signals, "truncated") - out_of_turns
    if finished >= 0.1 and out_of_turns < 0.75:  # Otherwise, the episodes that finish are those that give up.
        return f"{finished:.0%} of episodes end within the limits, and still fail"
    return wastes_turns(context)


def wastes_turns(context: CauseContext) -> str | None:
    wasted = max(_recent_mean(context.signals, f"behaviour/{name}") for name in ("repeated", "invalid"))
    return f"{wasted:.0%} of episodes spend turns on repeated or invalid calls" if wasted >= 0.3 else None


def activity_rewarded(context: CauseContext) -> str | None:
    signals = context.signals
    if signals[signals.correctness or ""].gain.z >= CLEAR:
        return None
    for name, curve in signals.auxiliary_rewards.items():
        if any(word in name.lower() for word in ACTIVITY_WORDS) and curve.gain.z >= CLEAR:
            return f"{name} {describe_change(curve.gain)}, and no more tasks were solved"
    return None


def unsampled_tokens(context: CauseContext) -> str | None:
    """Tokens that were never sampled make a gap of nats. So does a very lossy sampler, but few run one unawares."""
    signals, gap = context.signals, context.signals["mismatch"]
    if signals.run.settings.get("sampler.quantization", "none") != "none":
        return None
    if signals.is_agent and gap and signals.in_usual_unit("mismatch") and min(gap.values[0], gap.start) >= 0.5:
        size = f"sampler and trainer differed by {number(gap.values[0])} nats per token from the first step"
        return f"episodes hold tool output, and {size}, as if on tokens that were never sampled"
    return None


def no_router_signals(context: CauseContext) -> str | None:
    """Only whyrl's own logs are sure to hold router signals for a mixture of experts."""
    run = context.signals.run
    return "the model has no routers" if run.framework == "whyrl" and not run.family("router") else None


def routes_replayed(context: CauseContext) -> str | None:
    return "routes are replayed" if context.signals.run.settings.get("moe.replay") is True else None


def route_flips(name: str, minimum: float, between: str) -> Evidence:
    """Look for changed routes as the trouble began. Afterwards there may be no gradient left to change any."""

    def check(context: CauseContext) -> str | None:
        fractions = context.signals[name].between(last=context.onset + 1).values[-5:]
        if len(fractions) and fractions.mean() >= minimum:
            return f"{fractions.mean():.0%} of tokens changed their top expert {between}"
        return None

    return check


def flips_between_updates(context: CauseContext) -> str | None:
    """With one update on fresh samples, no token is trained on after its route has changed."""
    signals = context.signals
    is_reused = signals["ratio_max"] or signals["clip_fraction"] or signals["staleness"].values.any()
    if on_policy(context) or (signals.run.framework == "whyrl" and not is_reused):
        return None
    return route_flips("router/flips", 0.05, "across a step's updates")(context)


def routers_collapsed_first(context: CauseContext) -> str | None:
    """A damaged model also routes oddly, so a router collapse that follows the regression is not its cause."""
    onset = context.onset_of("router-collapse")
    return found("router-collapse")(context) if (onset or 0) <= context.onset + POINTS_AFTER_REGRESSION else None


def no_teacher(context: CauseContext) -> str | None:
    return None if context.signals.has_teacher else "there is no teacher"


def has_teacher(context: CauseContext) -> str | None:
    return "a teacher scores every token" if context.signals.has_teacher else None


def vocabularies_compared(context: CauseContext) -> str | None:
    run = context.signals.run
    return "whyrl compared the vocabularies" if run.framework == "whyrl" and run.settings.get("teacher.name") else None


def teacher_kl_swings(context: CauseContext) -> str | None:
    """Look for a KL that goes up and down, so that each third of the run covers the same wide range."""
    kl = context.signals["teacher_kl"].values
    if len(kl) < 3 * FEWEST_POINTS:
        return None
    lows, highs = np.array([np.quantile(third, [0.1, 0.9]) for third in np.array_split(kl, 3)]).T
    if highs.min() >= max(2 * lows.max(), MATCHING_KL):
        return f"teacher KL swings between {number(lows.mean())} and {number(highs.mean())} without settling"
    return None


def teacher_kl_flat_and_high(context: CauseContext) -> str | None:
    kl = context.signals["teacher_kl"]
    if kl and abs(kl.gain.z) < 2 and kl.start >= MATCHING_KL and not teacher_kl_swings(context):
        return f"teacher KL is flat from the first step, at {number(kl.values.mean())}"
    return None


def matches_teacher_at_start(context: CauseContext) -> str | None:
    kl = context.signals["teacher_kl"]
    if kl and abs(kl.start) < MATCHING_KL:
        return f"the student began within {number(abs(kl.start))} nats per token of its teacher"
    return None


def kl_fell_without_gain(context: CauseContext) -> str | None:
    """A score that rose and then fell points to the plateau instead."""
    signals = context.signals
    peaked = any(scores.values.max() - scores.values[0] >= 4 * scores.noise for scores in signals.evals.values())
    if signals.distilled_without_gain and not peaked:
        return f"teacher KL {describe_change(signals['teacher_kl'].gain)}, and no held-out score ever rose"
    return None


def teacher_kl_fell(context: CauseContext) -> str | None:
    return "teacher KL has fallen" if context.signals["teacher_kl"].gain.z <= -CLEAR else None


def plateau_came_first(context: CauseContext) -> str | None:
    start = context.onset_of("distillation-plateau")
    return f"teacher KL had been level since step {start}" if start is not None and start < context.onset else None
