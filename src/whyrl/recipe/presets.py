"""Some defaults depend on other keys. Above all, an algorithm's name is a preset for the `[algorithm]` section."""

from typing import Any

from whyrl.recipe.schema import DEFAULTS, Recipe
from whyrl.recipe.sections import GYM, AlgorithmConfig, RolloutConfig, is_gym

# Each lists only what sets it apart from GRPO, which is the schema's defaults.
PRESETS: dict[str, dict[str, Any]] = {
    "grpo": {},
    "dr-grpo": {"baseline": "group-mean", "reduction": "constant"},
    "rloo": {"baseline": "leave-one-out", "reduction": "constant"},
    "dapo": {"reduction": "token-mean", "sampling": "dynamic", "clip_high": 0.28, "updates": 4},
    "gspo": {"ratio": "sequence", "clip_low": 3e-4, "clip_high": 4e-4, "updates": 4},
    "cispo": {"clip": "cispo", "reduction": "token-mean", "clip_low": 1.0, "clip_high": 4.0, "updates": 4},
    "clip-cov": {"clip": "clip-cov", "reduction": "token-mean", "clip_high": 0.28, "updates": 4},
    "kl-cov": {"clip": "kl-cov", "reduction": "token-mean", "cov_fraction": 2e-3, "updates": 4},
    "distill": {"reduction": "token-mean"},
    "sft": {"reduction": "token-mean"},
}


def _preset(algorithm: AlgorithmConfig, rollout: RolloutConfig) -> AlgorithmConfig:
    """Return the settings that the algorithm's name gives at this size of rollout."""
    settings: dict[str, Any] = dict(PRESETS[algorithm.name], name=algorithm.name)
    if algorithm.name == "dapo":
        settings["overlong_buffer"] = rollout.max_tokens // 5  # published: 4,096 of 20,480
    if settings.get("updates", 1) > rollout.prompts:
        # An update takes whole groups. A single group is visited twice, so that the clip still has work to do.
        settings |= {"updates": rollout.prompts, "epochs": 2 if rollout.prompts == 1 else 1}
    if algorithm.kl_in == "reward":
        settings["kl_estimator"] = "k1"
    return AlgorithmConfig(**settings)


def implied_defaults(recipe: Recipe) -> dict[str, Any]:
    """Return the default that each dotted key has, given the recipe's other keys."""
    values = DEFAULTS | {
        f"algorithm.{key}": value for key, value in _preset(recipe.algorithm, recipe.rollout) if key != "name"
    }
    if recipe.sampler.max_staleness and recipe.has_advantages:
        values["algorithm.correction"] = "token-truncate"
    if recipe.task.multi_turn:
        values["reward.correctness"] = "env"
    if is_gym(recipe.task.train):
        values["reward.correctness"] = GYM
    return values


def non_default_values(recipe: Recipe) -> dict[str, Any]:
    """Return the values that differ from their implied defaults. They alone give the same recipe again."""
    defaults = implied_defaults(recipe)
    return {key: value for key, value in recipe.flat().items() if value != defaults[key]}
