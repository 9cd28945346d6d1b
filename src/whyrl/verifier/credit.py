"""Write the verifier's judgements into episodes and, if it has a weight, into their rewards."""

from itertools import pairwise

from whyrl.rollout.episode import Episode
from whyrl.verifier.judge import Judge, Judgement


def verify(judge: Judge, episodes: list[Episode]) -> None:
    """Of graded episodes. One whose environment failed has no outcome to agree with, and is passed over."""
    sound = [episode for episode in episodes if episode.stop != "fault"]
    for episode, judgement in zip(sound, judge(sound), strict=True):
        record = {"score": judgement.score, "turns": judgement.turns, "wrong_turn": judgement.wrong_turn}
        episode.extra |= {"verifier": record} | ({"verifier_error": judgement.error} if judgement.error else {})
        if weight := judge.recipe.verifier.weight:
            pay(episode, judgement, weight)


def pay(episode: Episode, judgement: Judgement, weight: float) -> None:
    episode.rewards["verifier"] = judgement.score
    if judgement.score is None:  # with the rest of its reward alone, it would be punished as if it had scored 0
        episode.reward, episode.error = None, episode.error or judgement.error
    elif episode.reward is not None:
        episode.reward += weight * judgement.score
        if judgement.turns:
            earned = zip(episode.turn_rewards, changes(judgement.turns), strict=True)
            episode.turn_rewards = [own + weight * change for own, change in earned]


def changes(scores: list[float | None]) -> list[float]:
    """What each turn added. They sum to the last score, however many turns it took. An unscored turn adds nothing."""
    levels = [0.0]
    for score in scores:
        levels.append(levels[-1] if score is None else score)
    return [after - before for before, after in pairwise(levels)]
