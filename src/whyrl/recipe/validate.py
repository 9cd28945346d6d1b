"""Settings that are valid one by one, but impossible together, or without effect."""

import re
from collections.abc import Iterator

from whyrl.errors import did_you_mean
from whyrl.recipe.presets import non_default_values
from whyrl.recipe.schema import DEFAULTS, ENVIRONMENTS, AlgorithmConfig, Recipe

SHAPING = ("reward.auxiliary", "reward.weights", "reward.combine")  # evaluation reads none of these
ONE_UPDATE = "with one update a rollout the importance ratio is always 1. Set `algorithm.updates` to 2 or more"


def validation_errors(recipe: Recipe) -> list[str]:
    """What is impossible comes alone: a misspelt `task.env` would also leave all of its table without effect."""
    return list(impossible(recipe)) or [
        f"`{key}` would have no effect: {why}." for key, why in unused_keys(recipe).items()
    ]


def unused_keys(recipe: Recipe) -> dict[str, str]:
    """The keys that were asked for and that nothing reads, each with the reason."""
    asked, reasons = non_default_values(recipe), dict[str, str]()
    for keys, reason in without_effect(recipe):
        reasons |= {key: reason for key in keys if key in asked and key not in reasons}
    return reasons


def impossible(recipe: Recipe) -> Iterator[str]:
    algorithm, rollout = recipe.algorithm, recipe.rollout
    for part in recipe.parts.values():
        yield from part.impossible(recipe)
    for name in recipe.eval_sets:
        if not re.fullmatch(r"\w[\w.-]{0,63}", name):
            yield f"`task.eval`: {name!r} will name a file. Use letters, digits, `.`, `_` and `-`."
    if (env := recipe.task.env) not in ENVIRONMENTS and ":" not in env:
        hint = did_you_mean(env, ENVIRONMENTS)
        yield f"`task.env` is {env!r}, but should be {', '.join(ENVIRONMENTS)} or `file.py:Class`.{hint}"
    if recipe.reward.correctness == "env" and not recipe.task.multi_turn:
        yield "`reward.correctness` is env, but there is no environment. Set `task.env`, or choose a grader."
    if algorithm.uses_reward and rollout.group_size < 2:
        yield "`rollout.group_size` must be 2 or more: a completion is judged against the others of its group."
    if algorithm.updates > rollout.prompts:
        yield f"`algorithm.updates` must be at most `rollout.prompts` ({rollout.prompts}): updates take whole groups."
    if algorithm.updates * algorithm.epochs == 1:
        if algorithm.clip in ("cispo", "kl-cov"):
            yield f"{algorithm.clip} would have no effect: {ONE_UPDATE}."
        elif algorithm.ratio == "sequence":
            yield f"A sequence-level ratio would have no effect: {ONE_UPDATE}."
    if algorithm.overlong_buffer > rollout.max_tokens:
        yield f"`algorithm.overlong_buffer` must be at most `rollout.max_tokens` ({rollout.max_tokens})."
    if algorithm.cov_low >= algorithm.cov_high:
        yield "`algorithm.cov_low` must be below `algorithm.cov_high`, or no token can be drawn."
    if algorithm.kl_coef and (algorithm.kl_in, algorithm.kl_estimator) == ("loss", "k1"):
        yield 'k1 in the loss would have no effect: its expected gradient is 0. Set `algorithm.kl_in = "reward"`.'
    if algorithm.kl_coef and (algorithm.kl_in, algorithm.kl_estimator) == ("reward", "k3-corrected"):
        yield 'k3-corrected corrects a gradient, and a reward has none. Set `algorithm.kl_estimator = "k1"`.'
    if algorithm.is_teacher_only and algorithm.kl_coef and algorithm.kl_in == "reward":
        yield 'KL in the reward would have no effect: `distill` trains on no reward. Set `algorithm.kl_in = "loss"`.'
    if algorithm.is_supervised and recipe.guard.mode in ("stop", "recover"):
        yield f"`guard.mode` {recipe.guard.mode} would have no effect: the doctor judges only RL."
    if recipe.train.warmup_steps > recipe.train.steps:
        yield f"`train.warmup_steps` must be at most `train.steps` ({recipe.train.steps})."
    if recipe.eval.samples > 1 and recipe.eval.temperature == 0:
        yield "`eval.samples` would have no effect: greedy samples are all alike. Set `eval.temperature` above 0."


def without_effect(recipe: Recipe) -> Iterator[tuple[list[str], str]]:
    """Keys that nothing reads in this recipe, and why."""
    if recipe.algorithm.is_supervised:
        keys = [f"algorithm.{key}" for key in AlgorithmConfig.model_fields if key not in ("name", "reduction")]
        yield [*keys, *SHAPING], "SFT has no rewards and no importance ratio"
        yield ["rollout.group_size", "rollout.temperature"], "SFT samples only to evaluate, and `[eval]` says how"
        yield ["warm_start.data"], "the run itself is SFT. Put the examples in `task.train`"
    else:
        if not recipe.has_advantages:
            yield (
                [key for key in DEFAULTS if re.match(r"algorithm\.(ratio|clip|cov_|correction)", key)],
                'under `distill`, only `teacher.kl = "sampled"` goes through the importance ratio',
            )
        for names, reason in idle_algorithm_keys(recipe.algorithm):
            yield [f"algorithm.{name}" for name in names], reason
    for name, part in recipe.parts.items():
        yield from (([f"{name}.{key}" for key in keys], reason) for keys, reason in part.without_effect(recipe))
    if recipe.algorithm.is_teacher_only:
        keys = ["algorithm.baseline", "algorithm.sampling", "algorithm.overlong_buffer"]
        yield [*keys, *SHAPING], "`distill` trains on no reward. Choose grpo, and keep the `[teacher]`"
    if not recipe.task.multi_turn:
        limits = ("max_turns", "max_context", "tool_timeout", "max_tool_chars", "tool_concurrency")
        yield [f"rollout.{key}" for key in limits], "`task.env` is math, which has one turn and no tools"
    if "math" not in (recipe.reward.correctness, *map(recipe.grader_of, recipe.eval_sets)):
        yield ["task.extract", "reward.timeout"], "it is the math grader's, and `reward.correctness` is not math"
    if recipe.guard.mode != "recover":
        yield ["guard.max_recoveries"], "`guard.mode` is not recover"
    if not recipe.model.lora_rank:
        yield ["model.lora_alpha", "model.lora_targets"], "`model.lora_rank` is 0"
    if not recipe.reward.auxiliary and not recipe.task.multi_turn:
        yield ["reward.weights", "reward.combine"], "`reward.auxiliary` is empty"
    if not recipe.warm_start.data:
        yield ["warm_start.steps", "warm_start.batch_size", "warm_start.lr"], "`warm_start.data` is not set"
    if not recipe.algorithm.kl_coef:
        yield ["promote.max_kl"], "KL is measured only when `algorithm.kl_coef` is above 0"
    if not recipe.task.eval:
        yield ["eval.every"], "`task.eval` is not set"


def idle_algorithm_keys(algorithm: AlgorithmConfig) -> Iterator[tuple[list[str], str]]:
    if algorithm.updates * algorithm.epochs == 1:
        yield ["clip_low", "clip_high"], ONE_UPDATE
    elif algorithm.clip in ("kl-cov", "none"):
        yield ["clip_low", "clip_high"], f"`algorithm.clip` is {algorithm.clip}"
    if algorithm.clip not in ("clip-cov", "kl-cov"):
        yield ["cov_fraction"], "only clip-cov and kl-cov read it"
    if algorithm.clip != "clip-cov":
        yield ["cov_low", "cov_high"], "only clip-cov reads it"
    if algorithm.clip != "kl-cov":
        yield ["cov_coef"], "only kl-cov reads it"
    if algorithm.sampling != "dynamic":
        yield ["sampling_rounds"], "`algorithm.sampling` is not dynamic"
    if not algorithm.overlong_buffer:
        yield ["overlong_penalty"], "`algorithm.overlong_buffer` is 0"
    if not algorithm.kl_coef:
        yield ["kl_estimator", "kl_in"], "`algorithm.kl_coef` is 0"
    if algorithm.correction == "none":
        yield ["correction_cap"], "`algorithm.correction` is none"
    if not algorithm.correction.endswith("mask"):
        yield ["correction_floor"], "only the masking corrections read it"
