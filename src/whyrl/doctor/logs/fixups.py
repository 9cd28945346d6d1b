"""Fixups correct the keys of particular frameworks that need arithmetic or context before they match a signal."""

import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from whyrl.doctor.logs.keys import KeyIndex
from whyrl.doctor.logs.steps import Steps
from whyrl.doctor.logs.values import Column
from whyrl.runs import Signal


@dataclass(frozen=True)
class MutableSignals:
    """A run's signals while the fixups may still correct them, with the context that the fixups need."""

    signals: dict[str, Signal]
    keys: KeyIndex
    series: Callable[[str], Signal]  # returns any key of the log as one value per step
    config: Mapping[str, Any]
    settings: Mapping[str, Any]
    notes: list[str]

    def find(self, *patterns: str) -> Signal | None:
        return self.series(key) if (key := self.keys.first(*patterns)) else None

    def drop(self, signal: str, reason: str) -> None:
        if dropped := self.signals.pop(signal, None):
            self.notes.append(f"`{dropped.key}` is not read as {signal}: {reason}.")


def apply_framework_fixups(run: MutableSignals, framework: str) -> None:
    if fix := SIGNAL_FIXUPS.get(framework):
        fix(run)
    if framework != "whyrl":
        _fix_common(run)


def _fix_common(run: MutableSignals) -> None:
    signals = run.signals
    for name in ("truncated", "zero_variance", "clip_fraction"):
        if name in signals and np.any(signals[name].values > 1 + 1e-6):
            if re.search("pct|percent|%", signals[name].key, re.IGNORECASE):
                signals[name] = replace(signals[name], values=signals[name].values / 100)
            else:
                run.drop(name, "it goes above 1, so it is not a fraction")
    if (entropy := signals.get("entropy")) and np.any(entropy.values < 0) and not np.any(entropy.values > 0):
        signals["entropy"] = replace(entropy, values=-entropy.values)
        run.notes.append(f"`{entropy.key}` is never positive, so it is read as minus the entropy.")
    length, cap = signals.get("response_length"), run.settings.get("rollout.max_tokens")
    if length and cap and not (length.unit or "turns" in signals) and np.all(length.values > 8 * cap):
        run.drop("response_length", "it is far above the token limit, so it is a total over the batch")
    kl = signals.get("kl")
    if kl and not kl.unit and np.mean(kl.values < -1e-3) >= 0.1:
        # A KL is never negative, so this is a mean log-ratio: noisy about 0, and of either sign by convention.
        sign = -1 if np.median(kl.values[np.isfinite(kl.values)]) < 0 else 1
        signals["kl"] = replace(kl, values=sign * kl.values, unit="signed log-ratio")
        run.notes.append(f"`{kl.key}` is often negative, so it is read as a log-ratio{', negated' * (sign < 0)}.")
    if kl and len(kl.steps) > 1 and not kl.values.any() and not run.settings.get("algorithm.kl_coef"):
        run.drop("kl", "it is always 0, as trainers write it when they compute no KL")


def _fix_trl(run: MutableSignals) -> None:
    signals, config = run.signals, run.config
    is_summed_after_scaling = config.get("multi_objective_aggregation") == "normalize_then_sum"
    by_batch = config.get("scale_rewards") == "batch" or is_summed_after_scaling
    if by_batch and (zero_variance := signals.get("zero_variance")):
        # TRL then tests whether the whole batch has zero variance. If it does, so does every group.
        signals["zero_variance"] = replace(zero_variance, unit="lower bound")
    reward_std = signals.get("reward_std")
    if reward_std and reward_std.key.endswith("reward_std") and (by_batch or _is_batch_std(run, reward_std)):
        signals["reward_std"] = replace(reward_std, unit="batch std")


def _is_batch_std(run: MutableSignals, reward_std: Signal) -> bool:
    """Return whether `reward_std` is the whole batch's, as from TRL 0.27. The log has no version, so use its values."""
    if zero_variance := run.signals.get("zero_variance"):
        all_zero_variance = np.isin(reward_std.steps, zero_variance.steps[zero_variance.values == 1])
        if np.any(reward_std.values[all_zero_variance] > 1e-6):
            return True
    parts = [run.series(key) for key in run.keys.matching("rewards/*/std")]
    varying = [part for part in parts if part.values.any() and len(part.steps) == len(reward_std.steps)]
    if len(varying) == 1:
        # With one group per step the two coincide, and then the zero-variance fraction is always 0 or 1.
        fractions = zero_variance.values if zero_variance else np.zeros(0)
        one_group = np.isin(fractions, (0, 1)).all() and fractions.any()
        return not one_group and np.allclose(varying[0].values, reward_std.values, rtol=1e-3, equal_nan=True)
    return False


def _fix_verl(run: MutableSignals) -> None:
    signals = run.signals
    if (lr := signals.get("lr")) and (scale := re.search(r"\((1e-\d)\)", lr.key)):
        signals["lr"] = replace(lr, values=lr.values * float(scale[1]))
    truncated, longest = signals.get("truncated"), run.find("response_length/max")
    if truncated and longest and np.array_equal(truncated.steps, longest.steps):
        # The key counts rows as long as the padded tensor, which may be only as long as the batch's longest.
        limit = run.settings.get("rollout.max_tokens") or _infer_token_limit(longest)
        signals["truncated"] = replace(truncated, values=np.where(longest.values >= limit, truncated.values, 0.0))


def _infer_token_limit(longest: Signal) -> float:
    """Return the token limit if the longest response keeps hitting the same length, or else infinity."""
    top = float(np.max(longest.values))
    return top if np.sum(longest.values == top) > 1 or top % 64 == 0 else np.inf


def _slime_updates_to_rollouts(columns: Mapping[str, Column], main_column: Column, steps: Steps) -> None:
    """Renumber slime's `train/` rows in place: they count optimizer updates, while its other rows count rollouts."""
    if updates := columns.get("train/grad_norm") or columns.get("train/loss"):
        rollouts = steps[main_column.rows].max() + 1
        # The last rollout may not have been trained on yet.
        steps[updates.rows] //= max(int(np.ceil((steps[updates.rows].max() + 1) / max(rollouts, 1))), 1)


def _fix_slime(run: MutableSignals) -> None:
    counts = [run.series(key) for key in run.keys.matching("rollout/zero_std/count_*")]
    groups, length = run.settings.get("rollout.prompts"), run.signals.get("response_length")
    if counts and groups and length:
        zero_variance = np.zeros(len(length.steps))
        for count in counts:  # a count of 0 is not logged
            zero_variance[np.isin(length.steps, count.steps)] += count.values[np.isin(count.steps, length.steps)]
        run.signals["zero_variance"] = Signal("rollout/zero_std/count_*", length.steps, zero_variance / groups)


def _fix_areal(run: MutableSignals) -> None:
    whole, prompt = run.find("*actor/seq_len/avg"), run.find("*actor/prompt_len/avg")
    if whole and prompt and np.array_equal(whole.steps, prompt.steps):
        key = f"{whole.key} - {prompt.key}"
        run.signals["response_length"] = Signal(key, whole.steps, whole.values - prompt.values)
    truncated, longest = run.signals.get("truncated"), run.find("*actor/seq_len/max")
    shortest_prompt, limit = run.find("*actor/prompt_len/min"), run.settings.get("rollout.max_tokens")
    if not (truncated and longest and shortest_prompt and limit):
        return
    if len(truncated.steps) == len(longest.steps) == len(shortest_prompt.steps):
        reached = longest.values - shortest_prompt.values >= limit
        run.signals["truncated"] = replace(truncated, values=np.where(reached, truncated.values, 0.0))


def _fix_tinker(run: MutableSignals) -> None:
    if not (mixed := run.find("env/all/by_group/frac_mixed")):
        return
    if run.settings.get("algorithm.sampling") == "dynamic" or (len(mixed.steps) > 5 and np.all(mixed.values == 1)):
        run.notes.append("tinker seems to drop zero-variance groups before logging, so the reward excludes them.")
    else:
        run.signals["zero_variance"] = Signal(f"1 - {mixed.key}", mixed.steps, 1 - mixed.values)


def _fix_prime_rl(run: MutableSignals) -> None:
    none = run.find("agg/all/*/solved_none", "batch/solve_none", "solve_none/all")
    every = run.find("agg/all/*/solved_all", "batch/solve_all", "solve_all/all")
    if none and every and np.array_equal(none.steps, every.steps):
        key, values = f"{none.key} + {every.key}", none.values + every.values
        run.signals["zero_variance"] = Signal(key, none.steps, values, unit="holds for rewards of 0 or 1 only")
    if (teacher := run.signals.get("teacher_kl")) and "ref_kl" in teacher.key:
        run.signals["teacher_kl"] = replace(teacher, values=-teacher.values)  # logged as teacher minus student
    _drop_single_turns(run)


def _drop_single_turns(run: MutableSignals) -> None:
    """Drop a count of turns that is always 1, which would make the run pass for an agent's."""
    if (turns := run.signals.get("turns")) and np.all(turns.values <= 1):
        del run.signals["turns"]


def _fix_skyrl(run: MutableSignals) -> None:
    if "eval/all" in run.signals and sum(name.startswith("eval/") for name in run.signals) == 2:
        del run.signals["eval/all"]  # It repeats the only data source.


def _fix_art(run: MutableSignals) -> None:
    trained = run.find("data/step_num_groups_trainable", "train/num_groups_trainable")
    submitted = run.find("data/step_num_groups_submitted", "train/num_groups_submitted")
    if trained and submitted and np.array_equal(trained.steps, submitted.steps) and submitted.values.all():
        key = f"1 - {trained.key} / {submitted.key}"
        run.signals["zero_variance"] = Signal(key, trained.steps, 1 - trained.values / submitted.values)


# Step fixups run on the step of each row, before the signals are built. Signal fixups run afterwards.
STEP_FIXUPS = {"slime": _slime_updates_to_rollouts}
SIGNAL_FIXUPS = {
    **dict.fromkeys(("trl", "unsloth"), _fix_trl),
    "verl": _fix_verl,
    "slime": _fix_slime,
    "areal": _fix_areal,
    "tinker": _fix_tinker,
    "prime-rl": _fix_prime_rl,
    "skyrl": _fix_skyrl,
    "nemo-rl": _drop_single_turns,
    "art": _fix_art,
}
