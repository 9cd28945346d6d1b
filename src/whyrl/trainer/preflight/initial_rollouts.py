"""Sample the starting model as training would, and count what came out.

Progress lines for `check`. They are whole lines, so that a log file shows them as well as a terminal does.
"""

import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from statistics import fmean

from whyrl.envs.problems import Problem
from whyrl.rewards.scoring import CORRECT
from whyrl.stats.intervals import Estimate, mean_interval, wilson
from whyrl.trainer.evaluate import lacks_answer
from whyrl.trainer.generate import compute_rewards, generate_episodes, has_reward_variance
from whyrl.trainer.inference.sampler import Sampler
from whyrl.trainer.rollout.episode import Episode, by_group
from whyrl.trainer.setup import RunSetup

Group = list[Episode]

Tell = Callable[[str], None]

INTERVAL = 10.0  # seconds


@dataclass(frozen=True)
class InitialRolloutStats:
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


def sample(setup: RunSetup, sampler: Sampler, problems: dict[int, Problem], max_tokens: int = 0) -> list[Group]:
    """With the run's own seeds, so a larger `max_tokens` continues the very same completions."""
    rollout = setup.recipe.rollout.model_copy(update={"max_tokens": max_tokens or setup.recipe.rollout.max_tokens})
    setup = replace(setup, recipe=setup.recipe.model_copy(update={"rollout": rollout}))
    episodes = generate_episodes(setup, sampler, problems, rollout.group_size, rollout.temperature, "train")
    compute_rewards(setup, episodes, auxiliary=True)
    return by_group(episodes)


def summarise(setup: RunSetup, groups: list[Group]) -> InitialRolloutStats:
    episodes, teaching = flatten(groups), sum(map(has_reward_variance, groups))
    ties = [scores[0] for group in groups if (scores := correctness(group)) and not has_reward_variance(group)]
    lacking = [lacks_answer(setup.recipe, episode) for episode in episodes]
    return InitialRolloutStats(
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


@contextmanager
def repeating(tell: Tell) -> Iterator[Tell]:
    """Yield a `tell` whose latest message is repeated, with its age, whenever `INTERVAL` passes without another."""
    stage, since, done = "", time.monotonic(), threading.Event()

    def begin(message: str) -> None:
        nonlocal stage, since
        stage, since = message, time.monotonic()
        tell(message)

    def repeat() -> None:
        while not done.wait(INTERVAL):
            if (age := time.monotonic() - since) >= INTERVAL / 2:
                tell(f"{stage} ({age:.0f} s so far)")

    thread = threading.Thread(target=repeat, name="whyrl-check-progress", daemon=True)
    thread.start()
    try:
        yield begin
    finally:
        done.set()
        thread.join()
