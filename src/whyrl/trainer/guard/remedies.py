"""A remedy is one of the catalogue's fixes as a change to the recipe. None touches the user's reward or data."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from whyrl.doctor import catalogue
from whyrl.doctor.diagnosis import Diagnosis
from whyrl.recipe.load import with_changes
from whyrl.recipe.schema import Recipe
from whyrl.recipe.validate import conflict_errors, unused_keys

SettingChanges = dict[str, Any]

# Clip-Cov for `unchecked-sharpening` and importance weights for `lossy-rollout` are left out: they fail in the lab.
REMEDIES: dict[str, Callable[[Recipe], SettingChanges]] = {
    "learning-rate": lambda recipe: {"train.lr": float(f"{recipe.train.lr / 10:.3g}")},
    "entropy-bonus": lambda recipe: {"algorithm.entropy_coef": 0.0},
    "off-policy-drift": lambda recipe: {"algorithm.updates": 1, "algorithm.epochs": 1},
    "length-cap": lambda recipe: {"rollout.max_tokens": max(2 * recipe.rollout.max_tokens, 16)},
    "masked-truncation": lambda recipe: {"rollout.max_tokens": max(2 * recipe.rollout.max_tokens, 16)},
    "turn-cap": lambda recipe: {"rollout.max_turns": 2 * recipe.rollout.max_turns},
    "length-bias": lambda recipe: {"algorithm.overlong_buffer": max(1, recipe.rollout.max_tokens // 2)},
    "binary-reward": lambda recipe: {"algorithm.sampling": "dynamic"},
    "weak-kl-anchor": lambda recipe: {"algorithm.kl_coef": max(10 * recipe.algorithm.kl_coef, 0.01)},
    "kl-estimator": lambda recipe: {"algorithm.kl_estimator": "k2"},
    "gspo-clip": lambda recipe: {"algorithm.clip_low": 3e-4, "algorithm.clip_high": 4e-4},
    "numerics-mismatch": lambda recipe: {"algorithm.correction": "token-truncate"},
    "importance-ratio-bias": lambda recipe: {"algorithm.correction": "token-truncate"},
}


@dataclass(frozen=True)
class Remedy:
    cause: str | None
    change: SettingChanges  # It is empty if only the user can fix the cause, and then `refusal` says why.
    refusal: str = ""


def choose_remedy(diagnosis: Diagnosis, recipe: Recipe, tried: list[str | None], max_tokens: int | None) -> Remedy:
    """Return the fix of the likeliest cause. A cause that has been tried comes after those that have not."""
    ranked = rank_causes(diagnosis)
    if (
        ranked
        and ranked[0] not in REMEDIES
        and (area := catalogue.entry(ranked[0]).area) in ("data", "reward", "seams")
    ):
        where = "outside the recipe" if area == "seams" else f"in the {area}, which the guard never changes"
        return Remedy(ranked[0], {}, f"The likeliest cause lies {where}.")
    settings = recipe.flat()
    for cause in sorted((cause for cause in ranked if cause in REMEDIES), key=tried.count):
        change = {key: value for key, value in REMEDIES[cause](recipe).items() if value != settings[key]}
        changed = with_changes(recipe, change)
        fits = max_tokens is None or changed.rollout.max_tokens <= max_tokens
        if change.keys() - unused_keys(changed).keys() and fits and not any(conflict_errors(changed)):
            return Remedy(cause, change)
    return Remedy(next(iter(ranked), None), {}, "No setting is left that would address its causes.")


def rank_causes(diagnosis: Diagnosis) -> list[str]:
    """Return each critical finding's likeliest cause in order of onset, then their second likeliest, and so on."""
    critical = [finding for finding in diagnosis.findings if finding.severity == "critical"]
    findings = critical or [finding for finding in diagnosis.findings if finding.id == "no-learning"]
    ranked = [(rank, cause.id) for finding in findings for rank, cause in enumerate(finding.causes)]
    return list(dict.fromkeys(cause for _, cause in sorted(ranked, key=lambda pair: pair[0])))
