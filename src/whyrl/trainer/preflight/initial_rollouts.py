"""The starting model is sampled here as training would sample it, and its rollouts are summarised."""

import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from statistics import fmean

from whyrl.envs.problems import Problem
from whyrl.recipe.load import with_changes
from whyrl.rewards.scoring import CORRECT
from whyrl.stats.intervals import Estimate, mean_interval, wilson
from whyrl.trainer.evaluate import lacks_answer
from whyrl.trainer.generate import compute_rewards, generate_episodes, has_reward_variance
from whyrl.trainer.inference.sampler import Sampler
from whyrl.trainer.rollout.episode import Episode, by_group
from whyrl.trainer.setup import RunSetup

Group = list[Episode]
Tell = Callable[[str], None]  # reports a line of progress

INTERVAL = 10.0  # seconds between repeats of a progress line


@dataclass(frozen=True)
class SourceStats:
    groups: int
    varied: int  # the groups with reward variance
    score: Estimate


@dataclass(frozen=True)
class InitialRolloutStats:
    groups: int
    episodes: int
    score: Estimate  # the mean of the correctness reward
    teaching: Estimate  # the fraction of groups with reward variance
    all_wrong: float  # this and the next are fractions of groups
    all_right: float
    truncated: float  # this and the next two are fractions of episodes
    no_answer: float | None  # finished without an answer. None if a user's function does its own extraction
    unscored: float
    response_length: float  # the mean, in tokens
    sources: dict[str, SourceStats] = field(default_factory=dict)  # empty unless `task.train` is a list


def sample(setup: RunSetup, sampler: Sampler, problems: dict[int, Problem], max_tokens: int = 0) -> list[Group]:
    """Sample and score a group per problem. The seeds are the run's, so a larger `max_tokens` extends the text."""
    rollout = setup.recipe.rollout
    setup = replace(setup, recipe=with_changes(setup.recipe, {"rollout.max_tokens": max_tokens or rollout.max_tokens}))
    episodes = generate_episodes(setup, sampler, problems, rollout.group_size, rollout.temperature, "train")
    compute_rewards(setup, episodes, auxiliary=True)
    return by_group(episodes)


def summarize_rollouts(setup: RunSetup, groups: list[Group]) -> InitialRolloutStats:
    episodes, varied = flatten(groups), sum(map(has_reward_variance, groups))
    uniform = [
        scores[0] for group in groups if (scores := correctness_scores(group)) and not has_reward_variance(group)
    ]
    lacking = [lacks_answer(setup.recipe, episode) for episode in episodes]
    return InitialRolloutStats(
        groups=len(groups),
        episodes=len(episodes),
        score=mean_interval(list(map(correctness_scores, groups))),
        teaching=Estimate(varied / len(groups), *wilson(varied, len(groups)), len(groups)),
        all_wrong=sum(score <= 0 for score in uniform) / len(groups),
        all_right=sum(score > 0 for score in uniform) / len(groups),
        truncated=truncated_fraction(groups),
        no_answer=None if None in lacking else lacking.count(True) / len(episodes),
        unscored=fmean(episode.reward is None for episode in episodes),
        response_length=fmean(episode.length for episode in episodes),
        sources={name: summarize_source(groups_of(name, groups)) for name in setup.mixture},
    )


def groups_of(source: str, groups: list[Group]) -> list[Group]:
    return [group for group in groups if group[0].problem.source == source]


def summarize_source(groups: list[Group]) -> SourceStats:
    score = mean_interval(list(map(correctness_scores, groups)))
    return SourceStats(len(groups), sum(map(has_reward_variance, groups)), score)


def is_continuous(groups: list[Group]) -> bool:
    """Return whether the reward of every sampled source took more than two values."""
    values: dict[str, set[float]] = {}
    for group in groups:
        values.setdefault(group[0].problem.source, set()).update(correctness_scores(group))
    return all(len(each) > 2 for each in values.values())


def correctness_scores(group: Group) -> list[float]:
    """Return the correctness of the scored episodes. Auxiliary rewards teach nothing about the task."""
    return [score for each in group if each.reward is not None and (score := each.rewards[CORRECT]) is not None]


def truncated_fraction(groups: list[Group]) -> float:
    return fmean(episode.truncated for episode in flatten(groups))


def flatten(groups: list[Group]) -> list[Episode]:
    return [episode for group in groups for episode in group]


@contextmanager
def repeating(report: Tell) -> Iterator[Tell]:
    """Yield a `report` whose latest message is repeated, with its age, whenever `INTERVAL` passes without another.

    Progress goes out in whole lines, so that a log file shows it as well as a terminal does.
    """
    stage, since, done = "", time.monotonic(), threading.Event()

    def begin(message: str) -> None:
        nonlocal stage, since
        stage, since = message, time.monotonic()
        report(message)

    def repeat() -> None:
        while not done.wait(INTERVAL):
            if (age := time.monotonic() - since) >= INTERVAL / 2:
                report(f"{stage} ({age:.0f} s so far)")

    thread = threading.Thread(target=repeat, name="whyrl-check-progress", daemon=True)
    thread.start()
    try:
        yield begin
    finally:
        done.set()
        thread.join()
