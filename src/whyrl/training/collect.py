"""Sample and score: a step's episodes."""

import random
from collections.abc import Sequence
from dataclasses import replace
from functools import lru_cache
from typing import TypeVar

from whyrl.envs.problems import Problem
from whyrl.objectives.advantages import TIE, overlong_penalty
from whyrl.recipe.schema import Recipe
from whyrl.rollout.episode import Episode, Segment, by_group
from whyrl.rollout.sampler import Request, Sampler
from whyrl.rollout.seeds import derive_seed
from whyrl.training.setup import Setup

Item = TypeVar("Item")


def collect(setup: Setup, recipe: Recipe, sampler: Sampler, drawn: int) -> list[Episode]:
    """`drawn` prompts came before. A group's id is its prompt's place in the stream."""
    algorithm, rollout = recipe.algorithm, recipe.rollout
    if algorithm.name == "sft":
        examples = draw(setup.examples, drawn, rollout.prompts, recipe.seed)
        return [replace(example, group=group) for group, example in examples.items()]

    sampled: list[Episode] = []
    wanted = rollout.prompts  # groups
    for attempt in range(algorithm.sampling_rounds if algorithm.sampling == "dynamic" else 1):
        problems = draw(setup.problems, drawn + attempt * rollout.prompts, rollout.prompts, recipe.seed)
        episodes = play(setup, sampler, problems, rollout.group_size, rollout.temperature, "train")
        grade(setup, episodes, auxiliary=True)
        if algorithm.overlong_buffer:
            penalise_length(episodes, recipe)
        sampled += episodes
        for group in by_group(episodes):
            keep = wanted > 0 and (algorithm.sampling == "plain" or disagrees(group))
            wanted -= keep
            for episode in group:
                episode.kept = keep
        if not wanted:
            break
    return sampled


def draw(items: Sequence[Item], start: int, count: int, seed: int) -> dict[int, Item]:
    """Part of an endless stream of shuffled epochs, by place. The place is all that a checkpoint has to keep."""
    epochs = {place: divmod(place, len(items)) for place in range(start, start + count)}
    return {place: items[shuffled(len(items), seed, epoch)[index]] for place, (epoch, index) in epochs.items()}


@lru_cache(maxsize=4)
def shuffled(size: int, seed: int, epoch: int) -> list[int]:
    return random.Random(derive_seed(seed, "order", epoch)).sample(range(size), size)


def play(
    setup: Setup, sampler: Sampler, problems: dict[int, Problem], samples: int, temperature: float, purpose: str
) -> list[Episode]:
    """`samples` episodes, not yet graded, for each group's problem."""
    prompts = {group: setup.chat.prompt_ids(problem.prompt) for group, problem in problems.items()}
    places = [(group, sample) for group in problems for sample in range(samples)]
    requests = [Request(prompts[group], derive_seed(setup.recipe.seed, purpose, group, n)) for group, n in places]
    completions = sampler.sample(requests, setup.recipe.rollout.max_tokens, temperature)
    return [
        Episode(
            problem=problems[group],
            group=group,
            segments=[Segment.of(prompts[group], completion.ids, completion.logprobs, sampler.version)],
            completion=setup.chat.text(completion.ids, prompts[group]),
            stop="stop" if completion.stopped else "length",
            entropy=completion.entropy,
        )
        for (group, _), completion in zip(places, completions, strict=True)
    ]


def grade(setup: Setup, episodes: list[Episode], auxiliary: bool) -> None:
    problems = [episode.problem for episode in episodes]
    columns = {name: [problem.columns.get(name) for problem in problems] for name in problems[0].columns}
    scores = setup.scorer.score(
        [problem.prompt for problem in problems],
        [episode.completion for episode in episodes],
        [episode.written for episode in episodes],
        columns | {"answer": [problem.answer for problem in problems]},
        auxiliary=auxiliary,
    )
    for episode, score in zip(episodes, scores, strict=True):
        episode.reward, episode.rewards = score.reward, dict(score.components)
        episode.error, episode.extra = score.error, score.extra


def penalise_length(episodes: list[Episode], recipe: Recipe) -> None:
    buffer, penalty = recipe.algorithm.overlong_buffer, recipe.algorithm.overlong_penalty
    for episode in episodes:
        episode.rewards["overlong"] = cost = overlong_penalty(
            episode.length, recipe.rollout.max_tokens, buffer, penalty
        )
        if episode.reward is not None:
            episode.reward += cost


def disagrees(group: list[Episode]) -> bool:
    """On correctness. A group that differs only in its length penalty would teach nothing but brevity."""
    scores = [episode.rewards["correct"] or 0.0 for episode in group if episode.reward is not None]
    return bool(scores) and max(scores) - min(scores) > TIE
