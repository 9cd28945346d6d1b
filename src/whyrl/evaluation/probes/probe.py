"""The probe's parts are run here. The base is loaded, measured and freed before the trained model is loaded."""

import copy
import gc
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor
from transformers import AutoModelForCausalLM

from whyrl.envs import Problem
from whyrl.errors import InputError
from whyrl.evaluation.probes.drift import DriftResult, summarize_drift
from whyrl.evaluation.probes.forks import ForkResult, ScoredReply, analyze_forks
from whyrl.evaluation.probes.pair import NEED_DATA, ModelPair
from whyrl.evaluation.probes.pass_at_k import PassAtKResult, compare_pass_at_k
from whyrl.evaluation.probes.weights import WeightsResult, compare_weights, paired_tensors
from whyrl.formatting import counted
from whyrl.recipe.schema import Recipe
from whyrl.runs.measurement import Measurement
from whyrl.stats.intervals import filled
from whyrl.trainer.drift import measure_drift, record_outputs
from whyrl.trainer.drift_corpus import neutral_tokens
from whyrl.trainer.evaluate import evaluate
from whyrl.trainer.generate import generate_episodes
from whyrl.trainer.inference.local import LocalSampler
from whyrl.trainer.inference.sampler import derive_seed
from whyrl.trainer.learner.batch import Batch
from whyrl.trainer.models.hardware import pick_device, pick_dtype
from whyrl.trainer.models.loading import ModelSource, find_model, vocabulary_difference
from whyrl.trainer.models.logprobs import entropy
from whyrl.trainer.models.policy import Policy, load_policy
from whyrl.trainer.setup import RunSetup, build_setup

NEUTRAL_TOKENS = 2048  # the base's log-probs of these wait in memory: 1.2 GB with a vocabulary of 150,000
FORK_PROBLEMS = 64


@dataclass
class ProbeResult:
    """The fields are the keys of `whyrl probe --json`. A part that was not chosen or not measurable is None."""

    base: str
    trained: str
    method: dict[str, Any]
    pass_at_k: PassAtKResult | None = None
    forks: ForkResult | None = None
    weights: WeightsResult | None = None
    drift: DriftResult | None = None
    notes: list[str] = field(default_factory=list)


def run_probes(pair: ModelPair, parts: list[str], text: str, progress: Callable[[str], None]) -> ProbeResult:
    recipes = pair.base, pair.trained
    base, trained = sources = [find_model(recipe.model.name, recipe.model.revision) for recipe in recipes]
    check_compatible(base, trained, parts)
    context = min((each.context_length for each in sources if each.context_length), default=None)
    texts = neutral_tokens(text, base.tokenizer, NEUTRAL_TOKENS, context) if "drift" in parts else []
    setups = [build_setup(recipe, training=False) for recipe in recipes] if set(parts) & set(NEED_DATA) else []
    result = ProbeResult(pair.base.model.name, pair.trained.model.name, _collect_settings(pair.base, parts, text))

    if "weights" in parts:
        progress("Comparing the weights")
        result.weights = compare_weights(paired_tensors(base, trained))
    if parts == ["weights"]:
        return result

    policy = _load(base, pair.base, "base", progress)
    before = _score_samples(setups[0], policy, progress) if "pass-at-k" in parts else {}
    replies = _generate_greedy(setups[0], policy) if "forks" in parts else None
    scored = replies.measure(policy, range(len(replies.episodes)), [entropy]) if replies else {}
    base_activations = record_outputs(policy, texts) if texts else None
    del policy

    policy = _load(trained, pair.trained, "trained", progress)
    if "pass-at-k" in parts:
        after = _score_samples(setups[1], policy, progress)
        result.pass_at_k = compare_pass_at_k(before, after, {each.id: _question(each) for each in _problems(setups[0])})
        result.notes += _collect_sampling_notes(setups, before, after, result.pass_at_k)
    if replies and replies.episodes:
        change = replies.logprobs(policy, range(len(replies.episodes))) - scored["logprobs"]
        seed = derive_seed(pair.base.seed, "forks")
        result.forks = analyze_forks(_split_by_reply(replies, scored["entropy"], change), setups[0].chat.decode, seed)
    elif replies:
        result.notes.append("There are no fork tokens: every episode failed before the base wrote anything.")
    if base_activations:
        result.drift = summarize_drift(measure_drift(policy, base_activations), len(base_activations.ids))
    return result


def _collect_settings(recipe: Recipe, parts: list[str], text: str) -> dict[str, Any]:
    """Return the settings that the chosen parts depend on."""
    dtype = pick_dtype(recipe.model.precision, pick_device(recipe.model.device))
    precision = "fp32" if dtype == torch.float32 else "bf16"
    settings: dict[str, Any] = {} if parts == ["weights"] else {"precision": precision}
    if set(parts) & set(NEED_DATA):
        settings |= {"data": recipe.eval_sets[recipe.target_set], "max_tokens": recipe.rollout.max_tokens}
    if "pass-at-k" in parts:
        settings |= {"samples": recipe.eval.samples, "temperature": recipe.eval.temperature, "seed": recipe.seed}
        settings["grader"] = recipe.grader_of(recipe.target_set)
    return settings | ({"text": text or "built-in"} if "drift" in parts else {})


def _load(source: ModelSource, recipe: Recipe, role: str, progress: Callable[[str], None]) -> Policy:
    progress(f"Loading the {role} model, {recipe.model.name}")
    gc.collect()  # a model's modules refer to each other, so the last one may still be there
    torch.cuda.empty_cache()
    return load_policy(source, recipe.model.device, recipe.model.precision)


def _problems(setup: RunSetup) -> list[Problem]:
    return setup.eval_sets[setup.recipe.target_set]


def _make_sampler(setup: RunSetup, policy: Policy) -> LocalSampler:
    return LocalSampler(policy, setup.chat.stop_ids, setup.recipe.rollout.concurrency)


def _score_samples(setup: RunSetup, policy: Policy, progress: Callable[[str], None]) -> dict[str, list[float]]:
    """Return the scores of each problem's samples, with an unscored sample as 0."""
    progress(f"Sampling {setup.recipe.eval.samples} completions of each of {counted(len(_problems(setup)), 'problem')}")
    setup.set_reward_state(0, 0)
    measurement = Measurement.of_records(evaluate(setup, _make_sampler(setup, policy), _problems(setup)))
    return {item: filled(scores, 0) for item, scores in measurement.scores.items()} if measurement.is_scored else {}


def _generate_greedy(setup: RunSetup, policy: Policy) -> Batch:
    chosen = dict(enumerate(_problems(setup)[:FORK_PROBLEMS]))
    episodes = generate_episodes(setup, _make_sampler(setup, policy), chosen, 1, 0.0, "forks")
    return Batch.of([episode for episode in episodes if episode.length], 1.0, setup.recipe.train.micro_batch_tokens)


def _split_by_reply(batch: Batch, entropies: Tensor, changes: Tensor) -> list[ScoredReply]:  # [tokens] each
    """Split the per-token entropies and changes of a batch by reply."""
    lengths = [episode.length for episode in batch.episodes]
    replies = zip(batch.episodes, entropies.double().split(lengths), changes.double().split(lengths), strict=True)
    return [
        ScoredReply(each.problem.id, _question(each.problem), each.written, entropy.numpy(), change.numpy())
        for each, entropy, change in replies
    ]


def _question(problem: Problem) -> str:
    return problem.prompt if isinstance(problem.prompt, str) else problem.prompt[-1]["content"]


def _collect_sampling_notes(
    setups: list[RunSetup], before: dict[str, list[float]], after: dict[str, list[float]], found: PassAtKResult | None
) -> list[str]:
    notes = []
    if found is None:
        notes.append("There is no pass@k: the grader left too many samples unscored. `whyrl check` can say why.")
    elif dropped := len(_problems(setups[0])) - len(found.problems):
        notes.append(f"pass@k leaves out {dropped:,} of the problems, on which too many samples were unscored.")
    if any(score not in (0, 1) for scores in (*before.values(), *after.values()) for score in scores):
        notes.append("The grader gives scores other than 0 and 1. For pass@k, a sample passes with 1 or more.")
    prompt = _problems(setups[0])[0].prompt
    if len({setup.chat.decode(setup.chat.prompt_ids(prompt)) for setup in setups}) > 1:
        notes.append("The chat templates differ, and pass@k uses each model's own. Set `model.chat_template` for one.")
    return notes


def check_compatible(base: ModelSource, trained: ModelSource, parts: list[str]) -> None:
    obstacles = {}
    if {"forks", "drift", "weights"} & set(parts) and (reason := _describe_vocabulary_mismatch(base, trained)):
        obstacles = dict.fromkeys(("forks", "drift", "weights"), reason)
    elif "weights" in parts and (reason := _describe_shape_mismatch(base, trained)):
        obstacles = {"weights": reason}
    if blocked := [part for part in parts if part in obstacles]:
        rest = ",".join(part for part in parts if part not in obstacles)
        fix = f"For the rest, add --parts {rest}" if rest else "pass-at-k, with --data, compares any two models."
        raise InputError(
            f"`{base.name}` and `{trained.name}` {obstacles[blocked[0]]}, which rules out {' and '.join(blocked)}. "
            f"Was the second trained from the first? {fix}"
        )


def _describe_vocabulary_mismatch(base: ModelSource, trained: ModelSource) -> str:
    """Say how the vocabularies differ, or return "". Tokens added at the end are harmless if the old ids are kept."""
    difference = vocabulary_difference(base.tokenizer, trained.tokenizer, may_grow=True)
    return difference and f"have different vocabularies ({difference})"


def _describe_shape_mismatch(base: ModelSource, trained: ModelSource) -> str:
    """Say how the tensors' shapes differ, or return ""."""
    base_shapes, trained_shapes = _read_shapes(base), _read_shapes(trained)
    if not (
        differing := [
            name for name in base_shapes | trained_shapes if base_shapes.get(name) != trained_shapes.get(name)
        ]
    ):
        return ""
    first = differing[0]
    return (
        f"have different shapes ({len(differing):,} tensors differ: {first} is {base_shapes.get(first, 'absent')} "
        f"in one and {trained_shapes.get(first, 'absent')} in the other)"
    )


def _read_shapes(source: ModelSource) -> dict[str, list[int]]:
    with torch.device("meta"):
        model = AutoModelForCausalLM.from_config(copy.deepcopy(source.config))
    return {name: list(weight.shape) for name, weight in model.named_parameters()}
