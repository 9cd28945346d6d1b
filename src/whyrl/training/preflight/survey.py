"""Sample the starting model as training would, and count what came out."""

from dataclasses import dataclass, replace
from statistics import fmean

from whyrl.envs.problems import Problem
from whyrl.rewards.scoring import CORRECT
from whyrl.rollout.episode import Episode, by_group
from whyrl.rollout.sampler import Sampler
from whyrl.stats.intervals import Estimate, mean_interval, wilson
from whyrl.training.evaluation.evaluate import lacks_answer
from whyrl.training.sampling.collect import disagrees, grade, play
from whyrl.training.setup import Setup

Group = list[Episode]


@dataclass(frozen=True)
class Survey:
    groups: int
    episodes: int
    score: Estimate  # the mean of the correctness reward
    teaching: Estimate  # the share of groups that disagree
    all_wrong: float  # shares of groups
    all_right: float
    truncated: float  # shares of episodes
    no_answer: float | None  # finished without one. None: a user's function does its own extraction
    unscored: float
    response_length: float  # the mean, in tokens


def sample(setup: Setup, sampler: Sampler, problems: dict[int, Problem], max_tokens: int = 0) -> list[Group]:
    """With the run's own seeds, so a larger `max_tokens` continues the very same completions."""
    rollout = setup.recipe.rollout.model_copy(update={"max_tokens": max_tokens or setup.recipe.rollout.max_tokens})
    setup = replace(setup, recipe=setup.recipe.model_copy(update={"rollout": rollout}))
    episodes = play(setup, sampler, problems, rollout.group_size, rollout.temperature, "train")
    grade(setup, episodes, auxiliary=True)
    return by_group(episodes)


def summarise(setup: Setup, groups: list[Group]) -> Survey:
    episodes, teaching = flatten(groups), sum(map(disagrees, groups))
    ties = [scores[0] for group in groups if (scores := correctness(group)) and not disagrees(group)]
    lacking = [lacks_answer(setup.recipe, episode) for episode in episodes]
    return Survey(
        groups=len(groups),
        episodes=len(episodes),
        score=mean_interval(list(map(correctness, groups))),
        teaching=Estimate(teaching / len(groups), *wilson(teaching, len(groups)), len(groups)),
        all_wrong=sum(score <= 0 for score in ties) / len(groups),
        all_right=sum(score > 0 for score in ties) / len(groups),
        truncated=cut_off(groups),
        no_answer=None if None in lacking else lacking.count(True) / len(episodes),
        unscored=fmean(episode.reward is None for episode in episodes),
        response_length=fmean(episode.length for episode in episodes),
    )


def correctness(group: Group) -> list[float]:
    """Of the scored episodes. Groups that differ only in an auxiliary reward teach nothing about the task."""
    return [score for each in group if each.reward is not None and (score := each.rewards[CORRECT]) is not None]


def cut_off(groups: list[Group]) -> float:
    return fmean(episode.truncated for episode in flatten(groups))


def flatten(groups: list[Group]) -> list[Episode]:
    return [episode for group in groups for episode in group]
