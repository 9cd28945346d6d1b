"""Runs the parts. The base is loaded, measured and let go before the trained model is loaded."""

import gc
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from whyrl.envs import Problem
from whyrl.evaluation.probes.compatibility import require_match
from whyrl.evaluation.probes.drift import Drift, drift
from whyrl.evaluation.probes.forks import Forks, Reply, forks
from whyrl.evaluation.probes.pair import NEED_DATA, Pair
from whyrl.evaluation.probes.pass_at_k import Reach, reach
from whyrl.evaluation.probes.weights import Weights, paired_tensors, weights
from whyrl.recipe.schema import Recipe
from whyrl.runs.measurement import Measurement
from whyrl.stats.intervals import filled
from whyrl.trainer.drift import read, shift
from whyrl.trainer.drift_corpus import neutral_tokens
from whyrl.trainer.evaluate import evaluate
from whyrl.trainer.generate import generate_episodes
from whyrl.trainer.inference.local import LocalSampler
from whyrl.trainer.inference.sampler import derive_seed
from whyrl.trainer.learner.batch import Batch
from whyrl.trainer.models.hardware import pick_device, pick_dtype
from whyrl.trainer.models.loading import ModelSource, find_model
from whyrl.trainer.models.logprobs import entropy
from whyrl.trainer.models.policy import Policy, load_policy
from whyrl.trainer.setup import RunSetup, build_setup

NEUTRAL_TOKENS = 2048  # the base's log-probs of these wait in memory: 1.2 GB with a vocabulary of 150,000
FORK_PROBLEMS = 64


@dataclass
class ProbeResult:
    """A part that was not asked for, or could not be measured, is None."""

    base: str
    trained: str
    method: dict[str, Any]
    pass_at_k: Reach | None = None
    forks: Forks | None = None
    weights: Weights | None = None
    drift: Drift | None = None
    notes: list[str] = field(default_factory=list)


def probe(pair: Pair, parts: list[str], text: str, say: Callable[[str], None]) -> ProbeResult:
    recipes = pair.base, pair.trained
    base, trained = sources = [find_model(recipe.model.name, recipe.model.revision) for recipe in recipes]
    require_match(base, trained, parts)
    context = min((each.context_length for each in sources if each.context_length), default=None)
    texts = neutral_tokens(text, base.tokenizer, NEUTRAL_TOKENS, context) if "drift" in parts else []
    setups = [build_setup(recipe, training=False) for recipe in recipes] if set(parts) & set(NEED_DATA) else []
    result = ProbeResult(pair.base.model.name, pair.trained.model.name, method(pair.base, parts, text))

    if "weights" in parts:
        say("Comparing the weights")
        result.weights = weights(paired_tensors(base, trained))
    if parts == ["weights"]:
        return result

    policy = load(base, pair.base, "base", say)
    before = sample(setups[0], policy, say) if "pass-at-k" in parts else {}
    replies = greedy_replies(setups[0], policy) if "forks" in parts else None
    scored = replies.measure(policy, range(len(replies.episodes)), [entropy]) if replies else {}
    reading = read(policy, texts) if texts else None
    del policy

    policy = load(trained, pair.trained, "trained", say)
    if "pass-at-k" in parts:
        after = sample(setups[1], policy, say)
        result.pass_at_k = reach(before, after, {each.id: question(each) for each in problems(setups[0])})
        result.notes += sampling_notes(setups, before, after, result.pass_at_k)
    if replies and replies.episodes:
        change = replies.logprobs(policy, range(len(replies.episodes))) - scored["logprobs"]
        seed = derive_seed(pair.base.seed, "forks")
        result.forks = forks(by_reply(replies, scored["entropy"], change), setups[0].chat.decode, seed)
    elif replies:
        result.notes.append("There are no fork tokens: every episode failed before the base wrote anything.")
    if reading:
        result.drift = drift(shift(policy, reading), len(reading.ids))
    return result


def method(recipe: Recipe, parts: list[str], text: str) -> dict[str, Any]:
    dtype = pick_dtype(recipe.model.precision, pick_device(recipe.model.device))
    settings: dict[str, Any] = (
        {"precision": "fp32" if dtype == torch.float32 else "bf16"} if parts != ["weights"] else {}
    )
    if set(parts) & set(NEED_DATA):
        settings |= {"data": recipe.eval_sets[recipe.target_set], "max_tokens": recipe.rollout.max_tokens}
    if "pass-at-k" in parts:
        settings |= {"samples": recipe.eval.samples, "temperature": recipe.eval.temperature, "seed": recipe.seed}
        settings["grader"] = recipe.grader_of(recipe.target_set)
    return settings | ({"text": text or "built-in"} if "drift" in parts else {})


def load(source: ModelSource, recipe: Recipe, role: str, say: Callable[[str], None]) -> Policy:
    say(f"Loading the {role} model, {recipe.model.name}")
    gc.collect()  # a model's modules refer to each other, so the last one may still be there
    torch.cuda.empty_cache()
    return load_policy(source, recipe.model.device, recipe.model.precision)


def problems(setup: RunSetup) -> list[Problem]:
    return setup.eval_sets[setup.recipe.target_set]


def sampler(setup: RunSetup, policy: Policy) -> LocalSampler:
    return LocalSampler(policy, setup.chat.stop_ids, setup.recipe.rollout.concurrency)


def sample(setup: RunSetup, policy: Policy, say: Callable[[str], None]) -> dict[str, list[float]]:
    say(f"Sampling {setup.recipe.eval.samples} completions of each of {len(problems(setup)):,} problems")
    setup.tell_rewards(0, 0)
    measurement = Measurement.of_records(evaluate(setup, sampler(setup, policy), problems(setup)))
    return {item: filled(scores, 0) for item, scores in measurement.scores.items()} if measurement.is_scored else {}


def greedy_replies(setup: RunSetup, policy: Policy) -> Batch:
    episodes = generate_episodes(
        setup, sampler(setup, policy), dict(enumerate(problems(setup)[:FORK_PROBLEMS])), 1, 0.0, "forks"
    )
    return Batch.of([episode for episode in episodes if episode.length], 1.0, setup.recipe.train.micro_batch_tokens)


def by_reply(batch: Batch, entropies: Tensor, changes: Tensor) -> list[Reply]:  # [tokens] each
    lengths = [episode.length for episode in batch.episodes]
    return [
        Reply(episode.problem.id, question(episode.problem), episode.written, unsure.numpy(), change.numpy())
        for episode, unsure, change in zip(
            batch.episodes, entropies.double().split(lengths), changes.double().split(lengths), strict=True
        )
    ]


def question(problem: Problem) -> str:
    return problem.prompt if isinstance(problem.prompt, str) else problem.prompt[-1]["content"]


def sampling_notes(
    setups: list[RunSetup], before: dict[str, list[float]], after: dict[str, list[float]], found: Reach | None
) -> list[str]:
    notes = []
    if found is None:
        notes.append("There is no pass@k: the grader left too many samples unscored. `whyrl check` can say why.")
    elif dropped := len(problems(setups[0])) - len(found.problems):
        notes.append(f"pass@k leaves out {dropped:,} of the problems, on which too many samples were unscored.")
    if any(score not in (0, 1) for scores in (*before.values(), *after.values()) for score in scores):
        notes.append("The grader gives scores other than 0 and 1. For pass@k, a sample passes with 1 or more.")
    prompt = problems(setups[0])[0].prompt
    if len({setup.chat.decode(setup.chat.prompt_ids(prompt)) for setup in setups}) > 1:
        notes.append(
            "The chat templates differ, and pass@k gives each model its own. Set `model.chat_template` for one."
        )
    return notes
