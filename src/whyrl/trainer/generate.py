"""Sample and score: a step's episodes."""

import random
from collections.abc import Sequence
from dataclasses import replace
from functools import lru_cache
from typing import TypeVar

from whyrl.envs import Problem, final_reply
from whyrl.recipe.schema import Recipe
from whyrl.rewards.math.extract import Truncated
from whyrl.rewards.scoring import Scorer
from whyrl.trainer.inference.sampler import Sampler, derive_seed, keep_awake
from whyrl.trainer.objectives.advantages import ZERO_VARIANCE_TOLERANCE, overlong_penalty
from whyrl.trainer.rollout.episode import Episode, by_group
from whyrl.trainer.rollout.runner import EpisodeRunner, run_episodes
from whyrl.trainer.setup import RunSetup
from whyrl.trainer.verifier.judge import verify

Item = TypeVar("Item")


def collect(setup: RunSetup, recipe: Recipe, sampler: Sampler, drawn: int) -> list[Episode]:
    """`drawn` prompts came before. A group's id is its prompt's place in the stream."""
    algorithm, rollout = recipe.algorithm, recipe.rollout
    if algorithm.is_supervised:
        examples = next_prompts(setup.examples, drawn, rollout.prompts, recipe.seed)
        return [replace(example, group=group) for group, example in examples.items()]

    sampled: list[Episode] = []
    wanted = rollout.prompts  # groups
    for attempt in range(algorithm.sampling_rounds if algorithm.sampling == "dynamic" else 1):
        problems = next_prompts(setup.problems, drawn + attempt * rollout.prompts, rollout.prompts, recipe.seed)
        episodes = generate_episodes(setup, sampler, problems, rollout.group_size, rollout.temperature, "train")
        compute_rewards(setup, episodes, auxiliary=True)
        if setup.verifier:
            verify(setup.verifier, episodes)
        if algorithm.overlong_buffer:
            penalise_length(episodes, recipe)
        sampled += episodes
        for group in by_group(episodes):
            keep = wanted > 0 and (algorithm.sampling == "plain" or has_reward_variance(group))
            wanted -= keep
            for episode in group:
                episode.kept = keep
        if not wanted:
            break
    return sampled


def next_prompts(items: Sequence[Item], start: int, count: int, seed: int) -> dict[int, Item]:
    """Part of an endless stream of shuffled epochs, by place. The place is all that a checkpoint has to keep."""
    epochs = {place: divmod(place, len(items)) for place in range(start, start + count)}
    return {place: items[shuffled(len(items), seed, epoch)[index]] for place, (epoch, index) in epochs.items()}


@lru_cache(maxsize=4)
def shuffled(size: int, seed: int, epoch: int) -> list[int]:
    return random.Random(derive_seed(seed, "order", epoch)).sample(range(size), size)


def generate_episodes(
    setup: RunSetup, sampler: Sampler, problems: dict[int, Problem], samples: int, temperature: float, purpose: str
) -> list[Episode]:
    """`samples` episodes, not yet graded, for each group's problem."""
    rules, seed = setup.rules, setup.recipe.seed
    agents = [
        EpisodeRunner(rules, problems[group], group, (seed, purpose, group, n))
        for group in problems
        for n in range(samples)
    ]
    with keep_awake(sampler):
        for start in range(0, len(agents), wave := rules.limits.concurrency):
            run_episodes(agents[start : start + wave], rules, sampler, temperature)
    return [agent.episode for agent in agents]


def compute_rewards(setup: RunSetup, episodes: list[Episode], auxiliary: bool, scorer: Scorer | None = None) -> None:
    """An evaluation goes without `auxiliary`: its score is correctness alone. `scorer` defaults to the setup's."""
    sound = [episode for episode in episodes if episode.stop != "fault"]
    problems, weighted = [episode.problem for episode in sound], setup.recipe.reward.weights if auxiliary else {}
    columns = {name: [problem.columns.get(name) for problem in problems] for name in episodes[0].problem.columns}
    if setup.recipe.task.multi_turn:
        columns["messages"] = [episode.messages for episode in sound]
    scores = (scorer or setup.scorer).score(
        [problem.prompt for problem in problems],
        [graded_text(episode) for episode in sound],
        [episode.written for episode in sound],
        [problem.answer for problem in problems],
        columns,
        auxiliary=auxiliary,
        measured=[e.rewards | {name: e.behaviours[name] for name in weighted if name in e.behaviours} for e in sound],
    )
    for episode, score in zip(sound, scores, strict=True):
        episode.reward, episode.rewards = score.reward, dict(score.components)
        episode.error, episode.extra = score.error, episode.extra | score.extra
    if auxiliary and (setup.env_info.has_turn_rewards or any(any(episode.turn_rewards) for episode in sound)):
        add_turn_rewards(sound)


def graded_text(episode: Episode) -> str:
    """In a transcript, the turn that was cut off is `Truncated` already."""
    if episode.messages:
        return final_reply(episode.messages)
    return Truncated(episode.completion) if episode.truncated else episode.completion


def add_turn_rewards(episodes: list[Episode]) -> None:
    """They are for progress that the environment has verified, so they do not pass through the gate."""
    for episode in episodes:
        episode.rewards["turns"] = earned = sum(episode.turn_rewards)
        if episode.reward is not None:
            episode.reward += earned


def penalise_length(episodes: list[Episode], recipe: Recipe) -> None:
    buffer, penalty = recipe.algorithm.overlong_buffer, recipe.algorithm.overlong_penalty
    for episode in episodes:
        episode.rewards["overlong"] = cost = overlong_penalty(
            episode.length, recipe.rollout.max_tokens, buffer, penalty
        )
        if episode.reward is not None:
            episode.reward += cost


def has_reward_variance(group: list[Episode]) -> bool:
    """On correctness. A group that differs only in its length penalty would teach nothing but brevity."""
    scores = [episode.rewards["correct"] or 0.0 for episode in group if episode.reward is not None]
    return bool(scores) and max(scores) - min(scores) > ZERO_VARIANCE_TOLERANCE
