"""Score right and wrong answers to many problems in one batch, each of them twice.

Probing one problem at a time misses a reward that is random, that returns its scores out of order, or that is wrong
on only part of the data.
"""

import random
from dataclasses import dataclass

from whyrl.envs.problems import Problem
from whyrl.objectives.advantages import TIE
from whyrl.rewards.scoring import CORRECT
from whyrl.rollout.episode import Episode
from whyrl.training.preflight.answers import fill, made_up, wrong_answer
from whyrl.training.preflight.findings import spread
from whyrl.training.sampling.collect import grade
from whyrl.training.setup import Setup

PROBLEMS = 12
COPIES = 2


@dataclass(frozen=True)
class MixedBatch:
    wrong: int  # the wrong answers that were scored
    overpaid: list[Episode]  # those that scored as high as the right answer to their problem
    texts: int  # the distinct completions whose copies were all scored
    unstable: int  # those whose copies scored far apart


def score_mixed_batch(setup: Setup, problems: list[Problem], form: str, low: float, high: float) -> MixedBatch:
    """Score answers written in `form`. `low` and `high` are what the reward gives to no answer and to a right one."""
    order, groups, batch = random.Random(0), [], []
    for problem in spread(problems, PROBLEMS):
        answers = problem.answer or "", wrong_answer(problem.answer or "", problems)
        right, wrong = ([made_up(setup, problem, fill(form, answer)) for _ in range(COPIES)] for answer in answers)
        groups.append((right, wrong))
        batch += order.sample([*right, *wrong], 2 * COPIES)
    grade(setup, batch, auxiliary=False)

    margin = (high - low) / 2
    overpaid = []
    for right, wrong in groups:
        bar = max([low + margin, *scores(right)]) - TIE
        overpaid += [episode for episode in wrong if any(score >= bar for score in scores([episode]))]
    copies = [scored for group in groups for each in group if len(scored := scores(each)) == COPIES]
    unstable = sum(max(scored) - min(scored) >= margin for scored in copies)
    return MixedBatch(sum(len(scores(wrong)) for _, wrong in groups), overpaid, len(copies), unstable)


def scores(episodes: list[Episode]) -> list[float]:
    return [score for each in episodes if not each.error and (score := each.rewards.get(CORRECT)) is not None]
