"""Defaults that follow from other keys: above all, an algorithm's name as settings on its five axes."""

from typing import Any

from whyrl.recipe.schema import DEFAULTS, AlgorithmConfig, Recipe, RolloutConfig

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


def preset(algorithm: AlgorithmConfig, rollout: RolloutConfig) -> AlgorithmConfig:
    """What `algorithm`'s name alone would give, at this size of rollout."""
    settings: dict[str, Any] = dict(PRESETS[algorithm.name], name=algorithm.name)
    if algorithm.name == "dapo":
        settings["overlong_buffer"] = rollout.max_tokens // 5  # published: 4,096 of 20,480
    if settings.get("updates", 1) > rollout.prompts:
        # An update takes whole groups. A lone group is visited twice, so that the clip still has work to do.
        settings |= {"updates": rollout.prompts, "epochs": 2 if rollout.prompts == 1 else 1}
    if algorithm.kl_in == "reward":
        settings["kl_estimator"] = "k1"
    return AlgorithmConfig(**settings)


def implied(recipe: Recipe) -> dict[str, Any]:
    """By dotted key, the value that each has in `recipe` unless it is given."""
    values = DEFAULTS | {
        f"algorithm.{key}": value for key, value in preset(recipe.algorithm, recipe.rollout) if key != "name"
    }
    if recipe.sampler.max_staleness and recipe.has_advantages:
        values["algorithm.correction"] = "token-truncate"
    if recipe.task.multi_turn:
        values["reward.correctness"] = "env"
    return values


def non_default_values(recipe: Recipe) -> dict[str, Any]:
    """The values that differ from the implied ones. They alone give the same recipe again."""
    unasked = implied(recipe)
    return {key: value for key, value in recipe.flat().items() if value != unasked[key]}
