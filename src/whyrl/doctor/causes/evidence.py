"""Clues: what a log can show about a cause. Each returns the fact as a clause, or None if the log does not show it.

Clues in an agent's log.

Clues in the routers of a mixture of experts.

Clues in the log of a distillation.
"""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from whyrl.doctor.diagnosis import Finding, Tag
from whyrl.doctor.phrases import clause, moved
from whyrl.doctor.signals import AFTERMATH, CLEAR, FEWEST_POINTS, STILL_KL, RunSignals
from whyrl.formatting import number

# Settings in words that hold for any framework.
SETTINGS = {
    "algorithm.clip": "the clip",
    "algorithm.entropy_coef": "the entropy coefficient",
    "algorithm.epochs": "the number of passes over a rollout",
    "algorithm.kl_coef": "the KL coefficient",
    "algorithm.mask_truncated": "masking of truncated answers",
    "algorithm.ratio": "the level of the importance ratio",
    "algorithm.reduction": "the loss's reduction",
    "algorithm.updates": "the number of updates a rollout",
    "reward.combine": "the rule that combines rewards",
    "rollout.group_size": "the group size",
    "rollout.max_tokens": "the token limit",
    "rollout.temperature": "the temperature",
}

ACTIVITY = ("call", "tool", "search", "step", "edit", "turn")

AGREES = 0.05  # nats a token, under which a student already is as its teacher


@dataclass(frozen=True)
class CauseContext:
    chart: RunSignals
    findings: list[Finding]  # all of the run's
    finding: Finding  # the one whose causes are sought


Clue = Callable[[CauseContext], str | None]


def found(symptom: str, signal: str | None = None) -> Clue:
    """A serious finding, or with `signal` one that rests on that signal."""

    def clue(case: CauseContext) -> str | None:
        for other in case.findings:
            fits = other.id == symptom and other.severity != "info" and signal in (None, *other.signals[:1])
            if fits and not _long_after(other, case.finding):
                dated = other is not case.finding and other.onset_step is not None
                return clause(other.evidence) + (f" (step {other.onset_step})" if dated else "")
        return None

    return clue


def _long_after(other: Finding, finding: Finding) -> bool:
    """Too late to say anything of the finding's cause. A stall has no moment, so nothing is too late for it."""
    if other.onset_step is None or finding.onset_step is None or finding.id == "no-learning":
        return False
    return other.onset_step > finding.onset_step + max(25, finding.onset_step // 2)


def tagged(tag: Tag) -> Clue:
    """Look for a finding with this tag."""
    return lambda case: next((clause(f.evidence) for f in case.findings if f.tag is tag), None)


def setting(key: str, test: Callable[[float], bool]) -> Clue:
    name = SETTINGS.get(key, key)

    def clue(case: CauseContext) -> str | None:
        value = case.chart.setting(key)
        return f"{name} is {number(value)}" if value is not None and test(value) else None

    return clue


def chosen(key: str, *values: object) -> Clue:
    name = SETTINGS.get(key, key)

    def clue(case: CauseContext) -> str | None:
        value = case.chart.run.settings.get(key)
        return f"{name} is {'on' if value is True else value}" if value in values else None

    return clue


def level(name: str, test: Callable[[float], bool], at: str = "end") -> Clue:
    """A signal's level at the `start` or the `end` of the run."""

    def clue(case: CauseContext) -> str | None:
        curve = case.chart[name]
        if not curve or not test(value := getattr(curve, at)):
            return None
        return f"{name} {at}s at {number(value)}"

    return clue


def both(first: Clue, second: Clue) -> Clue:
    return lambda case: f"{one}, and {two}" if (one := first(case)) and (two := second(case)) else None


def earns(test: Callable[[float], bool]) -> Clue:
    def clue(case: CauseContext) -> str | None:
        share = case.chart.attainment
        return f"the latest answers earn {case.chart.earnings}" if share is not None and test(share) else None

    return clue


def reward_always_zero(case: CauseContext) -> str | None:
    curve = case.chart[case.chart.correctness or "reward"]
    if curve and curve.values.min() >= 0 and curve.values.mean() <= 0.05 and curve.start <= 0.02:
        return f"almost no answer was right from the first step (mean {number(curve.values.mean())})"
    return None


def never_once_paid(case: CauseContext) -> str | None:
    curve = case.chart[case.chart.correctness or "reward"]
    return "not one answer was ever paid for, even by luck" if len(curve) >= 20 and not curve.values.any() else None


def identical_group_samples(case: CauseContext) -> str | None:
    """Samples drawn apart, from a model that is right only at times, would now and then disagree."""
    chart = case.chart
    (source, ties), reward, entropy = chart.ties, chart["reward"], chart["entropy"]
    if source not in ("zero_variance", "reward_std") or ties.values.min() < 0.97 or not reward:
        return None
    is_mixed = 0.15 <= (chart.attainment or 0) < 0.85 and np.ptp(reward.values) > 0.1 * abs(reward.end)
    if is_mixed and not (entropy and entropy.start < 0.02) and not found("truncation")(case):
        return "no group has ever disagreed, though some prompts are paid and others are not"
    return None


def gradient_masked(case: CauseContext) -> str | None:
    norms, (source, ties) = case.chart["grad_norm"], case.chart.ties
    split = norms.values[np.isin(norms.steps, ties.steps[ties.values < 1])][-20:]
    if source != "grad_norm" and len(split) >= 5 and np.mean(split == 0) >= 0.5:
        return "the gradient is exactly 0 even where groups disagree"
    return None


def sole_component(case: CauseContext) -> str | None:
    reward, parts = case.chart["reward"], list(case.chart.components.values())
    return "reward has one part" if len(parts) == 1 and np.array_equal(parts[0].values, reward.values) else None


def was_paid(case: CauseContext) -> str | None:
    """The model could do the task before the trouble began."""
    falls = [f for f in case.findings if f.id == "reward-collapse" and f.severity != "info"]
    return f"reward was higher until step {falls[0].onset_step}" if falls else None


def peak_rate(chart: RunSignals) -> float | None:
    return float(chart["lr"].values.max()) if chart["lr"] else chart.setting("train.lr")


def _usual_rates(chart: RunSignals) -> tuple[float, float]:
    """From too low to move the weights, to high. Where the log does not say whether it is LoRA, allow for either."""
    rank = chart.setting("model.lora_rank")
    return (2e-7, 1e-4) if rank is None else (5e-6, 2e-4) if rank else (2e-7, 2e-5)


def rate_high(case: CauseContext) -> str | None:
    rate = peak_rate(case.chart)
    return f"the learning rate of {number(rate)} is high" if rate and rate >= _usual_rates(case.chart)[1] else None


def rate_low(case: CauseContext) -> str | None:
    rate = peak_rate(case.chart)
    return f"the learning rate of {number(rate)} is low" if rate and rate <= _usual_rates(case.chart)[0] else None


def rate_just_peaked(case: CauseContext) -> str | None:
    rates, onset = case.chart["lr"], case.finding.onset_step
    if not rates or onset is None or rates.values[0] > rates.values.max() / 2:
        return None
    peak = int(rates.steps[rates.values.argmax()])
    if not peak / 2 <= onset <= peak + 10:
        return None
    return "it began while the rate was still rising" if onset < peak else f"the rate had just peaked, at step {peak}"


def reuses_rollouts(least: int) -> Clue:
    def clue(case: CauseContext) -> str | None:
        updates = (case.chart.setting("algorithm.updates") or 1) * (case.chart.setting("algorithm.epochs") or 1)
        return f"each rollout serves {updates:.0f} updates" if updates >= least else None

    return clue


def unclipped(case: CauseContext) -> str | None:
    """Ratios far from 1 as the trouble began, and no clip to stop them."""
    clipped, onset = case.chart["clip_fraction"], case.finding.onset_step or 0
    ratios = case.chart["ratio_max"].between(last=onset + 5).values[-15:]
    if clipped and not clipped.values.any() and np.sum(ratios >= 2) >= 3:
        return f"ratios reached {number(ratios.max())} and no token was ever clipped"
    return None


def bonus_in_loss(case: CauseContext) -> str | None:
    """Centred advantages cancel, so that an entropy bonus is most of what is left of the loss."""
    loss, entropy = case.chart["loss"], case.chart["entropy"]
    if len(loss) < 10 or not np.array_equal(loss.steps, entropy.steps) or entropy.values.min() < 1e-3:
        return None
    low, middle, high = np.quantile(-loss.values / entropy.values, [0.1, 0.5, 0.9])
    if middle >= 1e-3 and high - low <= middle / 2:
        return f"the loss is about -{middle:.2g} times the entropy at every step, as with a bonus of that size"
    return None


def entropy_held_up(case: CauseContext) -> str | None:
    """A policy that learns grows surer, unless it is paid not to."""
    entropy = case.chart["entropy"].between(last=case.finding.onset_step or 0)
    return "entropy never fell" if len(entropy) >= 10 and entropy.end >= 0.75 * entropy.start else None


def nan_before_any_update(case: CauseContext) -> str | None:
    first = case.chart.run.signals.get("loss")
    if first is not None and len(first.steps) and first.steps[0] <= 1 and not np.isfinite(first.values[0]):
        return "the loss was not finite before any update"
    return None


def sampler_nan(case: CauseContext) -> str | None:
    """The trainer's own entropy is finite, so the NaN in the gap between the two comes from the sampler."""
    gap, entropy = (case.chart.run.signals.get(name) for name in ("mismatch", "entropy"))
    if gap and entropy and not np.isfinite(gap.values).all() and np.isfinite(entropy.values).all():
        return "the sampler's log-probs are not finite, while the trainer's are"
    return None


def no_baseline(case: CauseContext) -> str | None:
    """A KL term, a teacher or a balance loss also keeps the loss above 0, so this tells only where there is none."""
    chart, loss = case.chart, case.chart["loss"].values
    if chart["kl"].values.any() or chart.distils or chart.run.family("router"):
        return None
    if len(loss) >= 20 and loss.min() >= 0 and np.median(loss) > 1e-3:
        return "the loss is never negative, as when advantages have no baseline"
    return None


def policy_still(case: CauseContext) -> str | None:
    kl = case.chart["kl"]
    if len(kl) >= 30 and case.chart.in_usual_unit("kl") and 0 < kl.end < STILL_KL:
        return f"the policy has barely moved (KL {number(kl.end)})"
    return None


def at_once(case: CauseContext) -> str | None:
    """The policy was thrown far within its first few updates."""
    for finding in case.findings:
        if finding.id in ("reward-collapse", "entropy-collapse", "entropy-explosion") and finding.severity != "info":
            curve = case.chart[finding.signals[0]]
            early = curve.between(last=curve.steps[0] + 10)
            began = (finding.onset_step or 0) <= early.steps[-1]
            if began and len(early) >= 5 and early.values[0] > 0 and not 0.5 < early.end / early.values[0] < 2:
                return f"{finding.signals[0]} went from {number(early.values[0])} to {number(early.end)} in ten steps"
    return None


def cliff(case: CauseContext) -> str | None:
    """Reward went from its level to next to nothing between two steps, in mid-run."""
    reward = case.chart["reward"]
    onset = next((f.onset_step for f in case.findings if f.id == "reward-collapse"), None)
    if onset is None:
        return None
    before, after = reward.between(last=onset - 1).values[-5:], reward.between(onset).values[:5]
    if len(before) == 5 and before.min() > 0 and after.max() <= 0.1 * before.min():
        return f"reward vanished in a single step, at {onset}"
    return None


def after_restart(case: CauseContext) -> str | None:
    onset = case.finding.onset_step
    near = [step for step in case.chart.run.restarts if onset is not None and 0 <= onset - step <= 5]
    return f"it began just after the restart at step {near[0]}" if near else None


def grows(name: str, factor: float) -> Clue:
    def clue(case: CauseContext) -> str | None:
        rise = case.chart[name].shift(+1, floor=1e-4)
        return f"{name} {moved(rise)}" if rise and rise.z >= CLEAR and rise.factor >= factor else None

    return clue


def gap_from_start(least: float) -> Clue:
    def clue(case: CauseContext) -> str | None:
        gap = case.chart["mismatch"]
        if gap and min(gap.values[0], gap.start) >= max(least, min(gap.end / 3, 2 * least)):
            return f"sampler and trainer differed by {number(gap.values[0])} from the first step"
        return None

    return clue


def only_when_stale(case: CauseContext) -> str | None:
    if gap := case.chart.stale_gap:
        lag = case.chart["staleness"].values.max()
        return f"sampler and trainer differ, by {number(gap.end)}, only while samples lag, by up to {lag:.0f} steps"
    return None


def lag_explains_gap(case: CauseContext) -> str | None:
    """A bounded lag makes a bounded gap. One that goes on growing means that weights do not arrive."""
    rise = case.chart.stale_gap.shift(+1, floor=1e-4)
    return None if rise and rise.z >= CLEAR and rise.factor >= 3 else only_when_stale(case)


def on_policy(case: CauseContext) -> str | None:
    once = both(chosen("algorithm.updates", 1), chosen("algorithm.epochs", 1))
    return None if case.chart["staleness"].values.any() else once(case)


def auxiliary_rose(case: CauseContext) -> str | None:
    chart = case.chart
    if chart.correctness is None or chart[chart.correctness].gain.z >= CLEAR:
        return None
    for name, curve in chart.bonuses.items():
        if curve.gain.z >= CLEAR:
            return f"{name} {moved(curve.gain)} while {chart.correctness} did not rise"
    return None


def others_pay(case: CauseContext) -> str | None:
    chart = case.chart
    if chart.correctness and not chart[chart.correctness].values.any():
        live = [name for name, curve in chart.bonuses.items() if curve.end > 0]
        return f"{chart.correctness} never pays though {live[0]} does" if live else None
    return None


def eval_outscores_reward(case: CauseContext) -> str | None:
    """Held-out answers are right far more often than training pays for, so two graders disagree."""
    paid = case.chart["reward"].values[:5]
    if not len(paid) or paid.min() < 0:
        return None
    for name, scores in case.chart.evals.items():
        if 0.1 <= scores.values[0] <= 1 and paid.max() <= scores.values[0] / 2 <= scores.end:
            return f"{name} starts at {number(scores.values[0])}, far above what training pays"
    return None


def other_evals_hold(case: CauseContext) -> str | None:
    fell = case.finding.signals
    held = [name for name, scores in case.chart.evals.items() if name not in fell and scores.gain.z > 0]
    return f"{held[0]} did not fall with it" if held else None


def few_items(case: CauseContext) -> str | None:
    sizes = {name: case.chart.run.eval_items.get(name, np.inf) for name in case.finding.signals}
    return next((f"{name} has only {size} items" for name, size in sizes.items() if size < 200), None)


def kl_starts_high(case: CauseContext) -> str | None:
    kl = case.chart["kl"]
    if kl and kl.steps[0] <= 1 and kl.values[0] >= 0.1:
        return f"KL is {number(kl.values[0])} before any update"
    return None


def kl_spiky(case: CauseContext) -> str | None:
    kl = case.chart["kl"].values
    if len(kl) and kl.max() >= max(10, 100 * np.median(kl)):
        return f"single KL values reach {number(kl.max())}, as k3 does when one token dominates"
    return None


def entropy_still(case: CauseContext) -> str | None:
    entropy = case.chart["entropy"]
    if len(entropy) >= 30 and abs(entropy.gain.z) < CLEAR and entropy.gain.size < 0.03 * entropy.end:
        return f"entropy has not moved from {number(entropy.end)}"
    return None


def single_turn(case: CauseContext) -> str | None:
    turns = case.chart["turns"]
    is_single = turns.values.max() <= 1 if turns else case.chart.run.framework == "whyrl"
    return "episodes have one turn" if is_single else None


def no_turns_logged(case: CauseContext) -> str | None:
    return None if case.chart["turns"] else "nothing shows that the model uses tools"


def share(chart: RunSignals, name: str) -> float:
    return float(chart[name].values[-10:].mean()) if chart[name] else 0.0


def finishes_and_fails(case: CauseContext) -> str | None:
    """No limit explains episodes that end by themselves, or that spend their turns going in circles."""
    chart = case.chart
    if not chart.never_succeeds or eval_outscores_reward(case):
        return None
    finished = 1 - share(chart, "truncated") - share(chart, "out_of_turns")
    if finished >= 0.1 and share(chart, "out_of_turns") < 0.75:  # else those that finish are those that give up
        return f"{finished:.0%} of episodes end within the limits, and fail all the same"
    return wastes_turns(case)


def wastes_turns(case: CauseContext) -> str | None:
    wasted = max(share(case.chart, f"behaviour/{habit}") for habit in ("repeated", "invalid"))
    return f"{wasted:.0%} of episodes spend turns on repeated or invalid calls" if wasted >= 0.3 else None


def activity_paid(case: CauseContext) -> str | None:
    chart = case.chart
    if chart[chart.correctness or ""].gain.z >= CLEAR:
        return None
    for name, curve in chart.bonuses.items():
        if any(word in name.lower() for word in ACTIVITY) and curve.gain.z >= CLEAR:
            return f"{name} {moved(curve.gain)}, and no more tasks were solved"
    return None


def unsampled_tokens(case: CauseContext) -> str | None:
    """Tokens that were never sampled make a gap of nats. So does a very lossy sampler, but few run one unawares."""
    gap = case.chart["mismatch"]
    if case.chart.run.settings.get("sampler.quantization", "none") != "none":
        return None
    if case.chart.is_agent and gap and case.chart.in_usual_unit("mismatch") and min(gap.values[0], gap.start) >= 0.5:
        return (
            f"episodes hold tool output, and sampler and trainer differed by {number(gap.values[0])} nats a token "
            "from the first step, as if on tokens that were never sampled"
        )
    return None


def no_router_signals(case: CauseContext) -> str | None:
    """Only our own logs are sure to hold router signals for a mixture of experts."""
    run = case.chart.run
    return "the model has no routers" if run.framework == "whyrl" and not run.family("router") else None


def replayed(case: CauseContext) -> str | None:
    return "routes are replayed" if case.chart.run.settings.get("moe.replay") is True else None


def flips(name: str, least: float, between: str) -> Clue:
    """As the trouble began. Afterwards there may be no gradient left to flip anything."""

    def clue(case: CauseContext) -> str | None:
        shares = case.chart[name].between(last=(case.finding.onset_step or 0) + 1).values[-5:]
        if len(shares) and shares.mean() >= least:
            return f"{shares.mean():.0%} of tokens changed their top expert {between}"
        return None

    return clue


def flips_between_updates(case: CauseContext) -> str | None:
    """With one update on fresh samples, no token is trained on after its route has changed."""
    chart = case.chart
    is_reused = chart["ratio_max"] or chart["clip_fraction"] or chart["staleness"].values.any()
    if on_policy(case) or (chart.run.framework == "whyrl" and not is_reused):
        return None
    return flips("router/flips", 0.05, "across a step's updates")(case)


def collapsed_first(case: CauseContext) -> str | None:
    """A wrecked model also routes oddly, so a collapse that comes after the harm is no cause of it."""
    onset = next((finding.onset_step for finding in case.findings if finding.id == "router-collapse"), None)
    return found("router-collapse")(case) if (onset or 0) <= (case.finding.onset_step or 0) + AFTERMATH else None


def no_teacher_signals(case: CauseContext) -> str | None:
    return None if case.chart.distils else "there is no teacher"


def present(case: CauseContext) -> str | None:
    return "a teacher judges every token" if case.chart.distils else None


def vetted(case: CauseContext) -> str | None:
    run = case.chart.run
    return "whyrl compared the vocabularies" if run.framework == "whyrl" and run.settings.get("teacher.name") else None


def swings(case: CauseContext) -> str | None:
    """Up and down, time and again: each third of the run covers the same wide range."""
    kl = case.chart["teacher_kl"].values
    if len(kl) < 3 * FEWEST_POINTS:
        return None
    lows, highs = np.array([np.quantile(third, [0.1, 0.9]) for third in np.array_split(kl, 3)]).T
    if highs.min() >= max(2 * lows.max(), AGREES):
        return f"teacher KL swings between {number(lows.mean())} and {number(highs.mean())} without settling"
    return None


def flat_and_far(case: CauseContext) -> str | None:
    kl = case.chart["teacher_kl"]
    if kl and abs(kl.gain.z) < 2 and kl.start >= AGREES and not swings(case):
        return f"teacher KL is flat from the first step, at {number(kl.values.mean())}"
    return None


def agrees_at_once(case: CauseContext) -> str | None:
    kl = case.chart["teacher_kl"]
    if kl and abs(kl.start) < AGREES:
        return f"the student began within {number(abs(kl.start))} nats a token of its teacher"
    return None


def kl_fell_without_gain(case: CauseContext) -> str | None:
    """A score that rose and then fell points to the plateau instead."""
    chart = case.chart
    peaked = any(scores.values.max() - scores.values[0] >= 4 * scores.noise for scores in chart.evals.values())
    if chart.taught_nothing and not peaked:
        return f"teacher KL {moved(chart['teacher_kl'].gain)}, and no held-out score ever rose"
    return None


def has_fallen(case: CauseContext) -> str | None:
    return "teacher KL has fallen" if case.chart["teacher_kl"].gain.z <= -CLEAR else None


def levelled_first(case: CauseContext) -> str | None:
    level = next((finding.onset_step for finding in case.findings if finding.id == "distillation-plateau"), None)
    if level is not None and level < (case.finding.onset_step or 0):
        return f"teacher KL had been level since step {level}"
    return None
