"""An algorithm's name, as settings on the five axes: baseline, ratio level, clip, reduction and sampling."""

from typing import Any

from whyrl.recipe.schema import Algorithm, Rollout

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


def preset(algorithm: Algorithm, rollout: Rollout) -> Algorithm:
    """What `algorithm`'s name alone would give, at this size of rollout."""
    settings: dict[str, Any] = dict(PRESETS[algorithm.name], name=algorithm.name)
    if algorithm.name == "dapo":
        settings["overlong_buffer"] = rollout.max_tokens // 5  # published: 4,096 of 20,480
    if settings.get("updates", 1) > rollout.prompts:
        # An update takes whole groups. A lone group is visited twice, so that the clip still has work to do.
        settings |= {"updates": rollout.prompts, "epochs": 2 if rollout.prompts == 1 else 1}
    if algorithm.kl_in == "reward":
        settings["kl_estimator"] = "k1"
    return Algorithm(**settings)


def apply_preset(algorithm: Algorithm, rollout: Rollout) -> Algorithm:
    return preset(algorithm, rollout).model_copy(update=algorithm.model_dump(exclude_unset=True))
