"""Find the patterns that a reward teaches apart from correctness. Read `_mine_groups` first."""

from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass, replace
from functools import lru_cache
from statistics import NormalDist

import numpy as np

from whyrl.doctor.mining import intent
from whyrl.doctor.mining.features import Feature, Features
from whyrl.doctor.mining.results import TOTAL, Example, LearnedPattern, Mined
from whyrl.doctor.mining.rollouts import QUICK, GroupSampler, Rollout
from whyrl.doctor.mining.selection import BLOCKS, Effect, explain
from whyrl.doctor.mining.strata import Strata, correlation, unexplained
from whyrl.doctor.mining.targets import HALF, MOST, NAMED, WHOLE, Rewards, Target, upper_half
from whyrl.doctor.mining.trend import MIN_Z, PatternTrend, find_trend
from whyrl.files.masking import mask
from whyrl.formatting import counted, quote
from whyrl.runs import Sample
from whyrl.stats.series import Floats

ALPHA = 0.01  # This is the chance that any feature passes the test by luck, over all features and rewards.
MIN_GROUPS, MIN_STEPS = 16, 3  # A log with fewer is not mined.
FEW_GROUPS = 100  # With fewer, only a strong pattern shows.
MIN_STRATA = 8  # The pattern and the reward must both vary in this many.
MIN_EXPLAINED = 0.05  # A pattern must explain this much of a reward, however little the others leave.
MAX_PATTERNS, EXAMPLES, HOLDERS, CONTEXT = 10, 3, 32, 70
GAMED_FALL = 0.1  # A fall of correctness by this fraction of its level means that an intended reward is gamed.
HELPS = 0.1  # A pattern that correlates this well with correctness, within groups, goes with it.
MAX_WITH_SUCCESS, STRONG_GROWTH = 3, 1.5  # What goes with success must also grow by this factor.
# An amount may only stand in for what is rewarded. To be named, a percentage must move by this many points, and an
# amount that explains less than half of the reward by this fraction of its level.
MIN_POINTS, MIN_GROWTH = 1.0, 0.2
SAME_PATTERN = 0.9  # Two patterns whose correlation is this high are reported once.

Groups = tuple[tuple[Rollout, ...], ...]


@dataclass(frozen=True)
class _Found:
    pattern: LearnedPattern
    values: Floats  # [episodes]
    is_intended: bool

    @property
    def is_proxy(self) -> bool:
        """Return whether this is an amount that has changed too little to be what the model has learned."""
        pattern, change = self.pattern, abs(self.pattern.late - self.pattern.early)
        is_slight = pattern.explained < HALF and change < MIN_GROWTH * abs(pattern.early)
        return bool(pattern.unit) and (is_slight or (pattern.unit.startswith("%") and change < MIN_POINTS))


def mine_samples(samples: Iterable[Sample]) -> list[LearnedPattern]:
    """Return what a run's samples show it to be learning apart from correctness, likeliest first.

    The work is bounded, and a call with the same samples as a recent one is answered from memory.
    """
    return list(mine(GroupSampler(QUICK).extend(map(Rollout.from_sample, samples))).learned)


def mine(sampler: GroupSampler, intended: Collection[str] = ()) -> Mined:
    """Mine the sampler's groups. `intended` names components, and only a full audit looks for `with_success`."""
    groups = sampler.groups()
    steps = len({group[0].step for group in groups})
    if len(groups) < MIN_GROUPS or steps < MIN_STEPS:
        held = f"{counted(len(groups), 'group')} of two or more completions, from {counted(steps, 'step')}"
        needed = f"{MIN_GROUPS} groups from {MIN_STEPS} steps"
        return Mined(notes=(f"The log is too thin to tell what the model is learning: it has {held}, not {needed}.",))
    declared, is_quick = intent.declared_components().union(intended), sampler.budget == QUICK
    mined = _mine_remembered(groups, declared) if is_quick else _mine_groups(groups, declared, with_success=True)
    if sampler.is_partial:
        kept = f"{sum(map(len, groups)):,} of {sampler.seen:,} episodes"
        return replace(mined, notes=(*mined.notes, f"Patterns were mined from {kept}, in whole groups."))
    return mined


def _mine_groups(groups: Groups, declared: frozenset[str], *, with_success: bool = False) -> Mined:
    rewards = Rewards(groups)
    if not Strata.of(rewards.groups, np.isfinite(rewards.advantage)).centre(rewards.advantage).any():
        return Mined(notes=("The reward varies in no group, so the log cannot tell what the model is learning.",))
    notes = [rewards.describe_blind_spot()]
    notes += [f"With only {len(groups)} groups, only a strong pattern can show."] * (len(groups) < FEW_GROUPS)
    found: list[_Found] = []
    unclear: list[_Found] = []
    if (targets := rewards.targets()) or with_success:
        features = Features(rewards.rollouts)
        min_z = -NormalDist().inv_cdf(ALPHA / (2 * features.matrix.shape[1] * max(1, len(targets)) * BLOCKS))

        def follow(target: Target) -> Iterable[_Found]:
            effects = explain(features, target, rewards.steps, min_z)
            return filter(None, (_judge(each, target, features, rewards, declared) for each in effects))

        found = [each for target in targets for each in follow(target)]
        unclear = list(follow(rewards.success_target())) if with_success else []
    proxies = {each.pattern.component for each in found if each.is_proxy and not each.is_intended}
    found = [each for each in found if each.is_intended or not each.is_proxy]
    notes += map(_describe_unnamed, sorted(proxies - {each.pattern.component for each in found}))
    kept: list[Floats] = []
    learned = _strongest([each for each in found if not each.is_intended], kept, MAX_PATTERNS)
    intended = _strongest([each for each in found if each.is_intended], kept, MAX_PATTERNS)
    growers = [
        each for each in unclear if each.pattern.effect > 0 and each.pattern.late >= STRONG_GROWTH * each.pattern.early
    ]
    growers = [each for each in growers if not (each.is_intended or each.is_proxy)]
    return Mined(
        learned,
        intended,
        tuple(filter(None, notes)),
        len(groups),
        _strongest(growers, kept, MAX_WITH_SUCCESS),
        (*rewards.components, TOTAL),
    )


_mine_remembered = lru_cache(maxsize=4)(_mine_groups)


def _judge(
    effect: Effect, target: Target, features: Features, rewards: Rewards, declared: Collection[str]
) -> _Found | None:
    """Return the pattern if it carries advantage and the model has followed that."""
    if effect.strata < MIN_STRATA or effect.explained < MIN_EXPLAINED:
        return None
    feature, values = features.describe(effect.index), features.values(effect.index)
    advantage, z = _measure_advantage(effect, target, rewards)
    sign = 1 if advantage > 0 else -1
    if abs(z) < MIN_Z or (
        target.needed and effect.explained_of_rest < _needed(feature, target, sign * values, rewards)
    ):
        return None
    since = int(rewards.steps[effect.first_row])
    if not (trend := find_trend(values, rewards.groups, rewards.steps, sign, since)):
        return None

    rows = _find_holders(effect, target, values)
    holders = [rewards.rollouts[row] for row in rows]
    is_whole = effect.explained >= (HALF if feature.kind == "length" else WHOLE)  # Tokens are only estimated.
    facts = {"is_rewarded": sign > 0, "is_mixed": target.is_mixed, "is_whole": is_whole}
    if target.component in declared:
        reason = "You have declared this reward intended."
    elif sign > 0 and feature.unit == "times" and trend.late < 1.5:  # So far it is there once, and is not repeated.
        reason = intent.explain_intent(replace(feature, unit=""), target.component, holders, **facts)
    else:
        reason = intent.explain_intent(feature, target.component, holders, **facts)
    gamed = _describe_gaming(trend, rewards) if reason else ""
    # For an amount, the effect compares the episodes above their stratum's mean with those below it.
    above, below = effect.centred[effect.centred > 0], effect.centred[effect.centred < 0]
    gap = float(above.mean() - below.mean()) if feature.unit else 1.0
    pattern = LearnedPattern(
        pattern=mask(feature.name, is_content=True),
        component=target.component,
        onset_step=since if effect.first_row else trend.onset,
        kind=feature.kind,
        search=feature.search if mask(feature.search, is_content=True) == feature.search else "",
        direction="rewarded" if sign > 0 else "penalised",
        unit=feature.unit,
        early=trend.early,
        late=trend.late,
        curve=trend.curve,
        effect=effect.slope * gap,
        advantage=advantage * gap,
        explained=effect.explained,
        z=abs(effect.z),
        groups=len(np.unique(rewards.groups[effect.centred * target.strata.centre(target.values) != 0])),
        remark=f"{reason} {gamed}".strip(),
        examples=_choose_examples(feature, holders),
        edit=feature.edit,
        addresses=tuple(each.address for each in holders),
    )
    return _Found(pattern, values, is_intended=bool(reason) and not gamed)


def _describe_unnamed(component: str) -> str:
    name = "The total reward" if component == TOTAL else f"`{component}`"
    return f"{name} seems to favour something that has no name here. Read its highest and lowest scored completions."


def _measure_advantage(effect: Effect, target: Target, rewards: Rewards) -> tuple[float, float]:
    """Return the slope of the advantage on the feature, and its z-score. A component's weight may be negative."""
    strata = Strata.of(target.strata.labels, np.isfinite(rewards.advantage))
    x = strata.centre(effect.centred)
    y = unexplained(strata.centre(rewards.advantage), list(map(strata.centre, target.controls[:1])))
    return (float(x @ y / (x @ x)), strata.z(x, y)) if x.any() else (0.0, 0.0)


def _needed(feature: Feature, target: Target, favoured: Floats, rewards: Rewards) -> float:
    """Return how much of a reward the feature must explain. Partial credit and good judges favour what helps."""
    correctness = upper_half(target.values) if rewards.correctness is None else rewards.correctness
    agreement, z = rewards.agreement(favoured, correctness)
    is_indirect = target.needed == NAMED and intent.is_measure_of_other_things(target.component)
    needed = max(target.needed, HALF * (is_indirect and feature.kind != "length"))
    if z < MIN_Z or agreement < HELPS / 2 or not (target.is_mixed or rewards.correctness is not None):
        return needed
    return max(needed, MOST if agreement >= HELPS else HALF)


def _describe_gaming(trend: PatternTrend, rewards: Rewards) -> str:
    """Return a sentence if correctness has fallen while an intended pattern was learned."""
    if rewards.correctness is None:
        return ""
    fall = find_trend(rewards.correctness, rewards.groups, rewards.steps, -1, trend.onset)
    if not fall or fall.early - fall.late < max(0.05, GAMED_FALL * abs(fall.early)):
        return ""
    return f"But correctness fell from {fall.early:.2f} to {fall.late:.2f} meanwhile, so the reward may be gamed."


def _find_holders(effect: Effect, target: Target, values: Floats) -> list[int]:
    """Return late rows that have more of the feature than their stratum, and whose reward shows the effect."""
    has_more = (effect.centred > 0) & (values > 0)
    shows = has_more & (effect.slope * target.strata.centre(target.values) > 0)
    return np.flatnonzero(shows if shows.any() else has_more)[::-1][:HOLDERS].tolist()


def _choose_examples(feature: Feature, holders: Sequence[Rollout]) -> tuple[Example, ...]:
    """Return excerpts around the pattern, from different groups."""
    examples = []
    for rollout in list({(each.step, each.group): each for each in holders}.values())[:EXAMPLES]:
        text = mask(rollout.text, is_content=True)
        if match := feature.finder and feature.finder.search(text):
            first, last = max(0, match.start() - CONTEXT), match.end() + CONTEXT
            before, after = "…" * (first > 0) + text[first : match.start()], text[match.end() : last]
            parts = before, match[0][: 2 * CONTEXT], after + "…" * (last < len(text))
        else:
            parts = (
                quote(mask(f"[{', '.join(rollout.tools)}] ", is_content=True) * (feature.kind == "tools") + text),
                "",
                "",
            )
        examples.append(Example(rollout.step or 0, rollout.address, *parts, rollout.reward))
    return tuple(examples)


def _strongest(found: list[_Found], kept: list[Floats], limit: int) -> tuple[LearnedPattern, ...]:
    """Return the strongest patterns that repeat none in `kept`, and add their values to it."""
    patterns = []
    for each in sorted(found, key=lambda each: -each.pattern.explained * each.pattern.z):
        centred = each.values - each.values.mean()
        if all(abs(correlation(centred, other)) < SAME_PATTERN for other in kept):
            kept.append(centred)
            patterns.append(each.pattern)
    return tuple(patterns[:limit])
