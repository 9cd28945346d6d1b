"""The verifier scores episodes and, if it has a weight, adds those scores to their rewards."""

from collections.abc import Collection
from dataclasses import dataclass
from functools import partial
from itertools import pairwise
from statistics import fmean

from whyrl.errors import InputError
from whyrl.recipe.schema import Recipe
from whyrl.trainer.inference.sampler import derive_seed
from whyrl.trainer.rollout.episode import Episode
from whyrl.trainer.verifier.local import LocalScorer
from whyrl.trainer.verifier.prompt import (
    TRIAL_VIEW,
    ScoreQuery,
    TranscriptView,
    VerifierBackend,
    VerifierError,
    build_views,
)
from whyrl.trainer.verifier.server import HttpVerifierBackend

MIN_DROP = 1 / 19  # A score must drop by at least the distance between two letters.
MIN_TRANSCRIPT_CHARS = 500  # A score of a shorter transcript would mean nothing.


@dataclass(frozen=True)
class VerifierResult:
    score: float | None  # This is the score of the whole episode, or None if it is unscored.
    turns: list[float | None]  # There is a score after each turn, ending with `score`, if turns are judged.
    error: str | None = None  # This is the latest error that left a score missing.

    @property
    def wrong_turn(self) -> int | None:
        """Return the turn, from 1, after which the score fell most, or None if it never fell by a whole letter."""
        steps = enumerate(pairwise(self.turns), start=2)
        drops = {turn: a - b for turn, (a, b) in steps if a is not None and b is not None and a - b >= MIN_DROP - 1e-9}
        return max(drops, key=drops.__getitem__, default=None)


@dataclass(frozen=True)
class Judge:
    """A verifier scores each episode, or each of its turns, by the mean over criteria and repeats."""

    recipe: Recipe
    scorer: VerifierBackend

    def __call__(self, episodes: list[Episode]) -> list[VerifierResult]:
        per_turn, queries = self.recipe.verifier.per == "turn", []
        for episode in episodes:
            views = build_views(episode, self.recipe.task.system_prompt)
            queries.append([self.build_queries(view, episode.group) for view in (views if per_turn else views[-1:])])
        distinct = list(dict.fromkeys(q for turns in queries for criteria in turns for qs in criteria for q in qs))
        answers = dict(zip(distinct, self.scorer.score(distinct) if distinct else [], strict=True))
        results = []
        for turns in queries:
            means = [average_scores([[answers[q] for q in repeats] for repeats in criteria]) for criteria in turns]
            scores = [None if isinstance(mean, VerifierError) else mean for mean in means]
            reasons = [mean.reason for mean in means if isinstance(mean, VerifierError)]
            error = f"The verifier failed: {reasons[-1]}." if reasons else None
            results.append(VerifierResult(scores[-1], scores if per_turn else [], error))
        return results

    def build_queries(self, view: TranscriptView, group: int) -> list[list[ScoreQuery]]:  # [criteria][repeats]
        """Return the queries about a view. Their text seeds them, so identical episodes in a group score alike."""
        settings, seed = self.recipe.verifier, partial(derive_seed, self.recipe.seed, "verifier", group)
        prompts = [self.prompt(view, criterion) for criterion in settings.criteria]
        return [[ScoreQuery(text, seed(text, n)) for n in range(settings.repeats) if text] for text in prompts]

    def prompt(self, view: TranscriptView, criterion: str) -> str:
        """Return the prompt, shortened to fit the model's context, or an empty string if it cannot fit."""
        settings = self.recipe.verifier
        limit = settings.max_chars
        while limit >= MIN_TRANSCRIPT_CHARS:
            if self.scorer.fits(prompt := view.prompt(criterion, limit, settings.analysis_tokens > 0)):
                return prompt
            limit = min(limit, len(prompt)) * 4 // 5
        return ""


def average_scores(criteria: list[list[float | VerifierError]]) -> float | VerifierError:
    """Average the scores. A repeat may fail but a whole criterion may not, or episodes would not be comparable."""
    means = []
    for repeats in criteria:
        if not (scores := [score for score in repeats if not isinstance(score, VerifierError)]):
            return repeats[0] if repeats else VerifierError("the transcript does not fit its context, even shortened")
        means.append(fmean(scores))
    return fmean(means)


def open_judge(recipe: Recipe, components: Collection[str] = ()) -> Judge:
    """Build and check the verifier without loading weights. `components` are the names of the other rewards."""
    settings = recipe.verifier
    if settings.weight and "verifier" in components:
        raise InputError("verifier.weight: two rewards would be logged as `reward/verifier`. Rename the other one.")
    scorer = HttpVerifierBackend(settings) if settings.url else open_local_backend(recipe)
    verifier = Judge(recipe, scorer)
    trial_queries = verifier.build_queries(TRIAL_VIEW, 0)
    if not all(trial_queries):
        raise InputError(
            f"verifier.name: the context of `{settings.name}` has no room for a transcript. Choose another model, "
            "or shorten `verifier.criteria` or `verifier.analysis_tokens`."
        )
    if settings.url and isinstance(failure := average_scores([scorer.score(trial_queries[0])]), VerifierError):
        raise InputError(
            f"verifier.url: `{settings.name}` at {settings.url} gave no score to a trial question: {failure.reason}.\n"
            "Check that the server is up, that `verifier.url` ends as its API does (often in /v1), and that "
            "`verifier.name` and the key are right."
        )
    return verifier


def open_local_backend(recipe: Recipe) -> LocalScorer:
    try:
        return LocalScorer(recipe)
    except InputError as error:
        raise InputError(f"verifier.name: {error}\nFor a model on a server, set `verifier.url`.") from None


def verify(verifier: Judge, episodes: list[Episode]) -> None:
    """Record the verifier's scores in graded episodes. One whose environment failed has no outcome and is skipped."""
    completed = [episode for episode in episodes if episode.stop != "fault"]
    for episode, result in zip(completed, verifier(completed), strict=True):
        record = {"score": result.score, "turns": result.turns, "wrong_turn": result.wrong_turn}
        episode.extra |= {"verifier": record} | ({"verifier_error": result.error} if result.error else {})
        if weight := verifier.recipe.verifier.weight:
            add_verifier_reward(episode, result, weight)


def add_verifier_reward(episode: Episode, result: VerifierResult, weight: float) -> None:
    episode.rewards["verifier"] = result.score
    if result.score is None:  # With only the rest of its reward, it would be penalised as if it had scored 0.
        episode.reward, episode.error = None, episode.error or result.error
    elif episode.reward is not None:
        episode.reward += weight * result.score
        if result.turns:
            pairs = zip(episode.turn_rewards, score_changes(result.turns), strict=True)
            episode.turn_rewards = [own + weight * change for own, change in pairs]


def score_changes(scores: list[float | None]) -> list[float]:
    """Return each turn's change in score, which is 0 if it is unscored. The changes sum to the last score."""
    levels = [0.0]
    for score in scores:
        levels.append(levels[-1] if score is None else score)
    return [after - before for before, after in pairwise(levels)]
