"""These rules find settings that are valid one by one, but that conflict or would have no effect together."""

import re
from collections.abc import Iterator
from urllib.parse import urlsplit

from whyrl.errors import did_you_mean
from whyrl.recipe.markers import Unused
from whyrl.recipe.messages import unknown_grader
from whyrl.recipe.presets import non_default_values
from whyrl.recipe.schema import MARKERS, Recipe, unshardable
from whyrl.recipe.sections import ENVIRONMENTS, GRADERS, ONE_UPDATE, REWARD_MODEL, VERIFIER, VERIFIERS, source_names

BUILT_IN_GRADERS = [name for name in GRADERS if name != "env"]
MIN_VLLM_TEMPERATURE = 0.01  # vLLM raises a lower temperature to this
MAX_VLLM_STOP_STRINGS = 4
RESERVED_VLLM_FLAGS = {  # each with the reason why `vllm.args` cannot set it
    **dict.fromkeys(("--host", "--port"), "its routes can run code, so it listens only on a private socket"),
    "--uds": "whyrl picks the socket",
    "--model": "it is `model.name`",
    "--logprobs-mode": "training needs the log-probs after temperature",
    **dict.fromkeys(("--tensor-parallel-size", "-tp"), "set `vllm.tensor_parallel`"),
    **dict.fromkeys(("--data-parallel-size", "-dp"), "set `vllm.replicas`"),
}


def validation_errors(recipe: Recipe) -> list[str]:
    """Return the conflicts or, if there are none, the unused keys. A misspelt `task.env` would cause both."""
    conflicts = list(conflict_errors(recipe))
    return conflicts or [f"`{key}` would have no effect: {why}." for key, why in unused_keys(recipe).items()]


def unused_keys(recipe: Recipe) -> dict[str, str]:
    """Return the keys that are not at their default although nothing reads them, each with the reason."""
    given = non_default_values(recipe)
    return {key: why for key, why in inactive_keys(recipe).items() if key in given}


def inactive_keys(recipe: Recipe) -> dict[str, str]:
    """Return every key that nothing reads in this recipe, with the reason of its first `Unused` marker that holds."""
    reasons: dict[str, str] = {}
    for key, markers in MARKERS.items():
        for marker in markers:
            if isinstance(marker, Unused) and marker.holds(recipe):
                reasons.setdefault(key, marker.reason or marker.when)
    return reasons


def without_effect(recipe: Recipe) -> Iterator[tuple[list[str], str]]:
    return (([key], why) for key, why in inactive_keys(recipe).items())


def conflict_errors(recipe: Recipe) -> Iterator[str]:
    """Yield an error for each group of settings that conflict."""
    yield from _eval_grader_errors(recipe)
    yield from _source_errors(recipe)
    yield from _reward_errors(recipe)
    yield from _verifier_errors(recipe)
    yield from _teacher_errors(recipe)
    if recipe.sampler.engine == "vllm":
        yield from _vllm_errors(recipe)
    if recipe.learner.quantization != "none":
        yield from _qlora_errors(recipe)
    if recipe.parallel.devices > 1:
        yield from unshardable(recipe)
    yield from _task_errors(recipe)
    yield from _training_errors(recipe)


def _task_errors(recipe: Recipe) -> Iterator[str]:
    for name in recipe.eval_sets:
        if not re.fullmatch(r"\w[\w.-]{0,63}", name):
            yield f"`task.eval`: {name!r} will name a file. Use letters, digits, `.`, `_` and `-`."


def _source_errors(recipe: Recipe) -> Iterator[str]:
    if isinstance(recipe.task.train, list):
        names = source_names(recipe.task.train)
        for name in dict.fromkeys(name for name in names if names.count(name) > 1):
            yield f"`task.train` has two sources named `{name}`. Give each a `name` of its own."
        if recipe.algorithm.is_supervised and any(source.reward for source in recipe.task.train):
            yield "A source's `reward` would have no effect: SFT has no rewards. To score a set, use `eval.grader`."
    for name, data in recipe.training_data.items():
        if data.startswith(VERIFIERS) and not recipe.for_source(name).task.env.startswith(VERIFIERS):
            yield f"The tasks of `{data}` run only in their own environment. Name it in `env`, in place of the data."
    used = dict.fromkeys(name if name in recipe.sources else "" for name in (*recipe.training_data, *recipe.eval_sets))
    for name in used:
        for error in _environment_errors(recipe.for_source(name)):
            yield f"In the source `{name}`, {error}" if name else error


def _reward_errors(recipe: Recipe) -> Iterator[str]:
    algorithm, verifier = recipe.algorithm, recipe.verifier
    if VERIFIER in recipe.graders and not verifier.name:
        yield "`verifier.name` is missing: the grader `verifier` needs a model to judge with."
    if REWARD_MODEL in recipe.graders and not recipe.reward_model.name:
        yield "`reward_model.name` is missing: the grader `reward-model` needs a sequence-classification model."
    if VERIFIER in recipe.reward.auxiliary:
        yield "`reward.auxiliary` cannot name the verifier. To add its score to the reward, set `verifier.weight`."
    if VERIFIER in recipe.rewards and (verifier.weight or verifier.per == "turn"):
        yield "As the main reward, the verifier scores an episode once. Remove `verifier.weight` and `verifier.per`."
    if recipe.reward.normalize and algorithm.baseline != "group-std":
        yield '`reward.normalize` divides by the standard deviation, so it needs `algorithm.baseline = "group-std"`.'
    if recipe.reward.normalize and algorithm.kl_coef and algorithm.kl_in == "reward":
        yield '`reward.normalize` would scale the KL up to the size of the reward. Set `algorithm.kl_in = "loss"`.'
    if recipe.reward.normalize and verifier.weight and verifier.per == "turn":
        yield "`reward.normalize` gives an episode one advantage, so `verifier.per` cannot credit its turns."


def _environment_errors(recipe: Recipe) -> Iterator[str]:
    if recipe.task.env == "search":
        yield from _search_errors(recipe)
    if recipe.task.env == "swe":
        yield from _swe_errors(recipe)
    if (env := recipe.task.env) not in ENVIRONMENTS and ":" not in env:
        hint = did_you_mean(env, ENVIRONMENTS)
        yield f"`task.env` is {env!r}, but should be {', '.join(ENVIRONMENTS)} or `file.py:Class`.{hint}"
    if recipe.reward.correctness == "env" and not recipe.task.multi_turn:
        yield "`reward.correctness` is env, but there is no environment. Set `task.env`, or choose a grader."


def _training_errors(recipe: Recipe) -> Iterator[str]:
    algorithm, rollout = recipe.algorithm, recipe.rollout
    if algorithm.uses_reward and rollout.group_size < 2:
        yield "`rollout.group_size` must be 2 or more: a completion is judged against the others of its group."
    if rollout.top_k == 1 and not algorithm.is_supervised:
        yield "`rollout.top_k` must be 2 or more, or 0 for no limit: with one choice, a group's completions are alike."
    if "" in rollout.stop:
        yield "`rollout.stop` has an empty string, which would end every turn at once. Remove it."
    if algorithm.updates > rollout.prompts:
        yield f"`algorithm.updates` must be at most `rollout.prompts` ({rollout.prompts}): updates take whole groups."
    if ONE_UPDATE.holds(recipe):
        if algorithm.clip in ("cispo", "kl-cov"):
            yield f"{algorithm.clip} would have no effect: {ONE_UPDATE.reason}."
        elif algorithm.ratio == "sequence":
            yield f"A sequence-level ratio would have no effect: {ONE_UPDATE.reason}."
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
    if recipe.train.warmup_steps > recipe.train.steps and not recipe.train.epochs:
        yield f"`train.warmup_steps` must be at most `train.steps` ({recipe.train.steps})."
    if recipe.eval.samples > 1 and recipe.eval.temperature == 0:
        yield "`eval.samples` would have no effect: greedy samples are all alike. Set `eval.temperature` above 0."


def _eval_grader_errors(recipe: Recipe) -> Iterator[str]:
    graders = recipe.eval.grader if isinstance(recipe.eval.grader, dict) else {"default": recipe.eval.grader}
    for name, grader in graders.items():
        if recipe.eval_sets and name not in (*recipe.eval_sets, "default"):
            hint = did_you_mean(name, recipe.eval_sets) or f" The sets are: {', '.join(recipe.eval_sets)}."
            yield f"`eval.grader` has a grader for {name!r}, which is not a set of `task.eval`.{hint}"
        if grader not in ("", *BUILT_IN_GRADERS, recipe.for_source(name).reward.correctness) and ":" not in grader:
            yield f"`eval.grader`: {unknown_grader(grader, BUILT_IN_GRADERS)}"
    for name in filter(recipe.lacks_grader, recipe.eval_sets):
        sources, grader = list(recipe.sources)[:10], recipe.grader_of(name)
        yield (
            f"The eval set `{name}` has no source's name, so it would get the grader `{grader}`, which no source uses. "
            f'Give it the name of a source ({", ".join(sources)}), as in `task.eval = {{ {sources[0]} = "FILE" }}`, '
            f'or name its grader, as in `eval.grader = {{ {name} = "text" }}`.'
        )


def _search_errors(recipe: Recipe) -> Iterator[str]:
    search = recipe.search
    if search.retriever != "http" and not search.corpus:
        yield '`search.corpus` is missing. Name the passages to search, or set `search.retriever = "http"`.'
    if search.retriever == "http" and not re.match(r"https?://[^\s/]", search.url):
        yield "`search.url` must be the retriever's endpoint, such as http://127.0.0.1:8000/retrieve."
    if recipe.rollout.max_turns < 2:
        yield "`rollout.max_turns` must be 2 or more: one turn to search, and one to answer."


def _swe_errors(recipe: Recipe) -> Iterator[str]:
    if recipe.task.prompt_column or recipe.task.answer_column:
        yield "`task.prompt_column` and `task.answer_column` would have no effect: SWE-bench's columns are fixed."
    if recipe.task.prompt_template:
        yield "`task.prompt_template` would have no effect: SWE-bench's columns are fixed."


def _verifier_errors(recipe: Recipe) -> Iterator[str]:
    verifier = recipe.verifier
    if verifier.url and not _is_plain_url(verifier.url):
        yield (
            "`verifier.url` should be like http://localhost:8000/v1, with no password and no query: the recipe is "
            "stored with the run. Put a key in an environment variable, and name that in `verifier.api_key_env`."
        )
    if verifier.api_key_env and not verifier.api_key_env.isidentifier():
        yield "`verifier.api_key_env` should be the name of an environment variable, never the key itself."
    if verifier.trial_set and not recipe.eval_sets.get(verifier.trial_set):
        names = ", ".join(name for name, data in recipe.eval_sets.items() if data) or "none"
        yield f"`verifier.trial_set` should name a set of `task.eval`, which has: {names}."
    if len({criterion.strip() for criterion in verifier.criteria} - {""}) < len(verifier.criteria):
        yield "`verifier.criteria` has an empty or a repeated entry. Remove it."


def _teacher_errors(recipe: Recipe) -> Iterator[str]:
    teacher = recipe.teacher
    if recipe.algorithm.is_teacher_only and not teacher.name:
        yield "`teacher.name` is missing: distillation needs a model to learn from."
    if not teacher.url or not teacher.name:
        return
    if not _is_plain_url(teacher.url):
        yield "`teacher.url` should be like http://127.0.0.1:8001, with no password and no query."
    if teacher.kl == "full":
        yield 'A served teacher cannot give its whole vocabulary. Set `teacher.kl` to "top-k" or "sampled".'
    if recipe.rollout.temperature != 1:
        yield "`rollout.temperature` must be 1 with `teacher.url`: vLLM gives a prompt's log-probs at no other."
    if teacher.stands_in_for:
        yield "`teacher.stands_in_for` needs a teacher that is loaded here. Remove it, or `teacher.url`."


def _vllm_errors(recipe: Recipe) -> Iterator[str]:
    vllm = recipe.vllm
    for flag in (arg.partition("=")[0].replace("_", "-") for arg in vllm.args):
        if flag in RESERVED_VLLM_FLAGS:
            yield f"`vllm.args` cannot have {flag}: {RESERVED_VLLM_FLAGS[flag]}."
    for key in ("urls", "prefill_urls"):
        if not all(map(_is_plain_url, getattr(vllm, key))):
            yield f"`vllm.{key}` should be like http://127.0.0.1:8000, with no password and no query."
    urls = [url.rstrip("/").removesuffix("/v1") for url in (*vllm.urls, *vllm.prefill_urls)]
    if len(set(urls)) < len(urls):
        yield "`vllm.urls` and `vllm.prefill_urls` name one server twice. Name each once."
    if vllm.colocate and recipe.sampler.max_staleness:
        yield "With `vllm.colocate`, sampling and training take turns. Remove it, or `sampler.max_staleness`."
    if vllm.colocate and vllm.transfer == "nccl":
        yield "NCCL cannot send from a GPU to itself. With `vllm.colocate`, remove `vllm.transfer`."
    if vllm.colocate and vllm.prefill_replicas:
        yield "A KV connector's memory cannot sleep. Remove `vllm.colocate`, or `vllm.prefill_replicas`."
    if vllm.connector == "ExampleConnector" and vllm.prefill_replicas > 1:
        yield "`vllm.prefill_replicas` must be 1 with ExampleConnector: two would write the same files."
    if len(recipe.rollout.stop) > MAX_VLLM_STOP_STRINGS:
        yield f"`rollout.stop` may have at most {MAX_VLLM_STOP_STRINGS} strings: vLLM takes no more."
    if 0 < recipe.rollout.temperature < MIN_VLLM_TEMPERATURE:
        yield f"`rollout.temperature` must be at least {MIN_VLLM_TEMPERATURE}: vLLM allows none lower."


def _qlora_errors(recipe: Recipe) -> Iterator[str]:
    if not recipe.model.lora_rank:
        yield "`learner.quantization` needs an adapter: 4-bit weights cannot be trained. Set `model.lora_rank`."
    if recipe.learner.fp8:
        yield "`learner.fp8` and `learner.quantization` both replace the linear layers. Choose one."
    if recipe.sampler.quantization != "none":
        yield "`sampler.quantization` would round weights that `learner.quantization` has rounded. Choose one."


def _is_plain_url(text: str) -> bool:
    """Return whether the text is an HTTP URL with no password and no query, and so safe to store with a run."""
    try:
        url = urlsplit(text)
        is_complete = url.scheme in ("http", "https") and bool(url.hostname) and url.port != 0
    except ValueError:
        return False
    return is_complete and "@" not in url.netloc and not (url.query or url.fragment) and text.isprintable()
