"""How well the verifier's scores rank episodes by their true outcome."""

from dataclasses import dataclass
from statistics import fmean

from whyrl.rewards.scoring import CORRECT
from whyrl.stats.intervals import Estimate, Pair, auc, auc_interval, mean_interval
from whyrl.trainer.rollout.episode import Episode, by_group

FEW_PROBLEMS = 5  # fewer than this can all go one way by luck


@dataclass(frozen=True)
class Agreement:
    episodes: int
    unscored: float  # the share of them
    overall: Estimate  # AUC over all pairs of episodes. Knowing which problems are easy is enough to raise it
    within: Estimate  # over pairs from one group, which is all that the gradient sees; `n` problems have such a pair

    @property
    def beats_chance(self) -> bool:
        return self.within.n >= FEW_PROBLEMS and self.within.low > 0.5

    @property
    def is_backwards(self) -> bool:
        return self.within.n >= FEW_PROBLEMS and self.within.high < 0.5

    def describe(self) -> str:
        within, overall = (
            f"{each.mean:.2f} ({each.low:.2f} to {each.high:.2f})" if each.n else "unknown"
            for each in (self.within, self.overall)
        )
        return (
            f"AUC {within} within groups, on {self.within.n:,} problems, and {overall} overall; 0.5 is chance. "
            f"{self.unscored:.0%} of {self.episodes:,} episodes unscored"
        )


def agreement(episodes: list[Episode]) -> Agreement:
    """Of verified episodes. A problem is one cluster, however many groups it was drawn for."""
    problems: dict[str, list[list[Pair]]] = {}
    for group in by_group(episodes):
        problems.setdefault(group[0].problem.id, []).append(pairs(group))
    within = [[value for group in groups if (value := auc(group)) is not None] for groups in problems.values()]
    overall = [[pair for group in groups for pair in group] for groups in problems.values()]
    given = scores(episodes)
    return Agreement(len(given), given.count(None) / max(1, len(given)), auc_interval(overall), mean_interval(within))


def verifier_metrics(episodes: list[Episode]) -> dict[str, float]:
    """A step's. Nothing if there is no verifier."""
    if not (given := scores(episodes)):
        return {}
    known = [score for score in given if score is not None]
    within = [value for group in by_group(episodes) if (value := auc(pairs(group))) is not None]
    metrics = {
        "verifier/score": fmean(known) if known else None,
        "verifier/auc": auc(pairs(episodes)),
        "verifier/auc_within": fmean(within) if within else None,
        "verifier/unscored": given.count(None) / len(given),
    }
    return {name: value for name, value in metrics.items() if value is not None}


def scores(episodes: list[Episode]) -> list[float | None]:
    """Of the episodes that were verified. A user's reward may log a `verifier` of its own."""
    records = (episode.extra.get("verifier") for episode in episodes)
    return [record["score"] for record in records if isinstance(record, dict) and "wrong_turn" in record]


def pairs(episodes: list[Episode]) -> list[Pair]:
    """The outcome is correctness alone: the reward may hold the verifier's own score."""
    both = ((score, episode.rewards.get(CORRECT)) for episode in episodes for score in scores([episode]))
    return [(score, outcome) for score, outcome in both if score is not None and outcome is not None]
