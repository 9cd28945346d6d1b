"""Keys that need arithmetic or context before they mean what a signal means."""

import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from whyrl.doctor.logs.keys import Keys
from whyrl.runs import Signal


@dataclass(frozen=True)
class MutableSignals:
    """A run's signals while they may still be corrected."""

    signals: dict[str, Signal]
    keys: Keys
    series: Callable[[str], Signal]  # any key of the log, by step
    config: Mapping[str, Any]
    settings: Mapping[str, Any]
    notes: list[str]

    def find(self, *patterns: str) -> Signal | None:
        return self.series(key) if (key := self.keys.first(*patterns)) else None

    def drop(self, signal: str, reason: str) -> None:
        if dropped := self.signals.pop(signal, None):
            self.notes.append(f"`{dropped.key}` is not read as {signal}: {reason}.")


def apply_framework_fixups(draft: MutableSignals, framework: str) -> None:
    if fix := FIXES.get(framework):
        fix(draft)
    if framework != "whyrl":
        _any_framework(draft)


def _any_framework(draft: MutableSignals) -> None:
    signals = draft.signals
    for name in ("truncated", "zero_variance", "clip_fraction"):
        if name in signals and np.any(signals[name].values > 1 + 1e-6):
            if re.search("pct|percent|%", signals[name].key, re.IGNORECASE):
                signals[name] = replace(signals[name], values=signals[name].values / 100)
            else:
                draft.drop(name, "it goes above 1, so it is not a share")
    if (entropy := signals.get("entropy")) and np.any(entropy.values < 0) and not np.any(entropy.values > 0):
        signals["entropy"] = replace(entropy, values=-entropy.values)
        draft.notes.append(f"`{entropy.key}` is never positive, so it is read as minus the entropy.")
    if (
        (kl := signals.get("kl"))
        and len(kl.steps) > 1
        and not kl.values.any()
        and not draft.settings.get("algorithm.kl_coef")
    ):
        draft.drop("kl", "it is always 0, as trainers write it when they compute no KL")


def _trl(draft: MutableSignals) -> None:
    signals, config = draft.signals, draft.config
    by_batch = (
        config.get("scale_rewards") == "batch" or config.get("multi_objective_aggregation") == "normalize_then_sum"
    )
    if by_batch and (tied := signals.get("zero_variance")):
        # TRL then asks whether the whole batch ties. If it does, every group does.
        signals["zero_variance"] = replace(tied, unit="lower bound")
    spread = signals.get("reward_std")
    if spread and spread.key.endswith("reward_std") and (by_batch or _is_batch_std(draft, spread)):
        signals["reward_std"] = replace(spread, unit="batch std")


def _is_batch_std(draft: MutableSignals, spread: Signal) -> bool:
    """From TRL 0.27, `reward_std` is the whole batch's. The log gives no version, but its numbers tell."""
    if tied := draft.signals.get("zero_variance"):
        all_tied = np.isin(spread.steps, tied.steps[tied.values == 1])
        if np.any(spread.values[all_tied] > 1e-6):
            return True
    parts = [draft.series(key) for key in draft.keys.matching("rewards/*/std")]
    varying = [part for part in parts if part.values.any() and len(part.steps) == len(spread.steps)]
    if len(varying) == 1:
        # With one group a step the two coincide, and then the tied share is only ever 0 or 1.
        one_group = tied is not None and np.isin(tied.values, (0, 1)).all() and tied.values.any()
        return not one_group and np.allclose(varying[0].values, spread.values, rtol=1e-3, equal_nan=True)
    return False


def _verl(draft: MutableSignals) -> None:
    signals = draft.signals
    if (lr := signals.get("lr")) and (scale := re.search(r"\((1e-\d)\)", lr.key)):
        signals["lr"] = replace(lr, values=lr.values * float(scale[1]))
    truncated, longest = signals.get("truncated"), draft.find("response_length/max")
    if truncated and longest and np.array_equal(truncated.steps, longest.steps):
        # The key counts rows as long as the padded tensor, which may be only as long as the batch's longest.
        limit = draft.settings.get("rollout.max_tokens") or _plateau(longest)
        signals["truncated"] = replace(truncated, values=np.where(longest.values >= limit, truncated.values, 0.0))


def _plateau(longest: Signal) -> float:
    """The token limit, if the longest response keeps hitting the same length."""
    top = float(np.max(longest.values))
    return top if np.sum(longest.values == top) > 1 or top % 64 == 0 else np.inf


def _slime(draft: MutableSignals) -> None:
    counts = [draft.series(key) for key in draft.keys.matching("rollout/zero_std/count_*")]
    if (
        counts
        and (groups := draft.settings.get("rollout.prompts"))
        and (length := draft.signals.get("response_length"))
    ):
        tied = np.zeros(len(length.steps))
        for count in counts:  # a count of 0 is not logged
            tied[np.isin(length.steps, count.steps)] += count.values[np.isin(count.steps, length.steps)]
        draft.signals["zero_variance"] = Signal("rollout/zero_std/count_*", length.steps, tied / groups)


def _areal(draft: MutableSignals) -> None:
    whole, prompt = draft.find("*actor/seq_len/avg"), draft.find("*actor/prompt_len/avg")
    if whole and prompt and np.array_equal(whole.steps, prompt.steps):
        draft.signals["response_length"] = Signal(
            f"{whole.key} - {prompt.key}", whole.steps, whole.values - prompt.values
        )
    truncated, longest = draft.signals.get("truncated"), draft.find("*actor/seq_len/max")
    shortest_prompt, limit = draft.find("*actor/prompt_len/min"), draft.settings.get("rollout.max_tokens")
    if (
        truncated
        and longest
        and shortest_prompt
        and limit
        and len({len(s.steps) for s in (truncated, longest, shortest_prompt)}) == 1
    ):
        reached = longest.values - shortest_prompt.values >= limit
        draft.signals["truncated"] = replace(truncated, values=np.where(reached, truncated.values, 0.0))


def _tinker(draft: MutableSignals) -> None:
    if not (mixed := draft.find("env/all/by_group/frac_mixed")):
        return
    if draft.settings.get("algorithm.sampling") == "dynamic" or (len(mixed.steps) > 5 and np.all(mixed.values == 1)):
        draft.notes.append("Tied groups seem to be removed before tinker measures, so reward is that of the rest.")
    else:
        draft.signals["zero_variance"] = Signal(f"1 - {mixed.key}", mixed.steps, 1 - mixed.values)


def _prime_rl(draft: MutableSignals) -> None:
    none = draft.find("agg/all/*/solved_none", "batch/solve_none", "solve_none/all")
    every = draft.find("agg/all/*/solved_all", "batch/solve_all", "solve_all/all")
    if none and every and np.array_equal(none.steps, every.steps):
        key, values = f"{none.key} + {every.key}", none.values + every.values
        draft.signals["zero_variance"] = Signal(key, none.steps, values, unit="holds for rewards of 0 or 1 only")
    if (teacher := draft.signals.get("teacher_kl")) and "ref_kl" in teacher.key:
        draft.signals["teacher_kl"] = replace(teacher, values=-teacher.values)  # logged as teacher minus student


FIXES = {
    **dict.fromkeys(("trl", "unsloth"), _trl),
    "verl": _verl,
    "slime": _slime,
    "areal": _areal,
    "tinker": _tinker,
    "prime-rl": _prime_rl,
}
