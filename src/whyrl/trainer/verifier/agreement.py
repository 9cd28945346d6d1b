"""This module measures how well the verifier's scores rank episodes by their true outcome."""

from dataclasses import dataclass
from statistics import fmean

from whyrl.formatting import counted
from whyrl.rewards.scoring import CORRECT
from whyrl.stats.intervals import Estimate, Pair, auc, auc_interval, mean_interval
from whyrl.trainer.rollout.episode import Episode, by_group

FEW_PROBLEMS = 5  # With fewer problems than this, all can go one way by luck.


@dataclass(frozen=True)
class Agreement:
    episodes: int
    unscored: float  # This is a fraction of the episodes.
    overall: Estimate  # This AUC covers all pairs of episodes, so knowing which problems are easy raises it.
    within: Estimate  # This AUC covers pairs within a group, as the gradient does. `n` problems have such a pair.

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
            f"AUC {within} within groups, on {counted(self.within.n, 'problem')}, and {overall} overall; "
            "0.5 is chance. "
            f"{self.unscored:.0%} of {self.episodes:,} episodes unscored"
        )


def agreement(episodes: list[Episode]) -> Agreement:
    """Measure the AUC of verified episodes. A problem is one cluster, however many groups it has."""
    problems: dict[str, list[list[Pair]]] = {}
    for group in by_group(episodes):
        problems.setdefault(group[0].problem.id, []).append(score_outcome_pairs(group))
    within = [[value for group in groups if (value := auc(group)) is not None] for groups in problems.values()]
    overall = [[pair for group in groups for pair in group] for groups in problems.values()]
    scores = recorded_scores(episodes)
    unscored = scores.count(None) / max(1, len(scores))
    return Agreement(len(scores), unscored, auc_interval(overall), mean_interval(within))


def verifier_metrics(episodes: list[Episode]) -> dict[str, float]:
    """Return one step's verifier metrics, which are empty if there is no verifier."""
    if not (scores := recorded_scores(episodes)):
        return {}
    known = [score for score in scores if score is not None]
    within = [value for group in by_group(episodes) if (value := auc(score_outcome_pairs(group))) is not None]
    metrics = {
        "verifier/score": fmean(known) if known else None,
        "verifier/auc": auc(score_outcome_pairs(episodes)),
        "verifier/auc_within": fmean(within) if within else None,
        "verifier/unscored": scores.count(None) / len(scores),
    }
    return {name: value for name, value in metrics.items() if value is not None}


def recorded_scores(episodes: list[Episode]) -> list[float | None]:
    """Return the scores of the verified episodes, ignoring any `verifier` that a user's reward logged."""
    records = (episode.extra.get("verifier") for episode in episodes)
    return [record["score"] for record in records if isinstance(record, dict) and "wrong_turn" in record]


def score_outcome_pairs(episodes: list[Episode]) -> list[Pair]:
    """Pair each score with the episode's correctness. The reward would not do: it may include the score."""
    both = ((score, episode.rewards.get(CORRECT)) for episode in episodes for score in recorded_scores([episode]))
    return [(score, outcome) for score, outcome in both if score is not None and outcome is not None]
