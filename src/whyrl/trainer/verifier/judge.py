"""The verifier scores episodes and, if it has a weight, adds those scores to their rewards."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import cached_property, partial
from itertools import pairwise
from statistics import fmean

from whyrl.errors import InputError
from whyrl.recipe.schema import Recipe
from whyrl.trainer.inference.sampler import derive_seed
from whyrl.trainer.models.weights_hash import weights_hash
from whyrl.trainer.rollout.episode import Episode
from whyrl.trainer.verifier.cache import ScoreCache, hash_of
from whyrl.trainer.verifier.local import LocalScorer
from whyrl.trainer.verifier.prompt import (
    TRIAL_VIEW,
    ScoreQuery,
    TranscriptView,
    VerifierBackend,
    VerifierError,
    build_views,
)
from whyrl.trainer.verifier.rubric import Criterion, rubric_of
from whyrl.trainer.verifier.server import HttpVerifierBackend

MIN_DROP = 1 / 19  # A score must drop by at least the distance between two letters.
MIN_TRANSCRIPT_CHARS = 500  # A score of a shorter transcript would mean nothing.


@dataclass(frozen=True)
class VerifierResult:
    score: float | None  # This is the score of the whole episode, or None if it is unscored.
    turns: list[float | None]  # There is a score after each turn, ending with `score`, if turns are judged.
    error: str | None = None  # This is the latest error that left a score missing.
    start: float | None = None  # This is the score before the first turn, if turns are judged.

    @property
    def wrong_turn(self) -> int | None:
        """Return the turn, from 1, after which the score fell most, or None if it never fell by a whole letter."""
        steps = enumerate(pairwise([self.start, *self.turns]), start=1)
        drops = {turn: a - b for turn, (a, b) in steps if a is not None and b is not None and a - b >= MIN_DROP - 1e-9}
        return max(drops, key=drops.__getitem__, default=None)


@dataclass(frozen=True)
class Judge:
    """A verifier scores each episode, or each of its turns, by the mean over criteria and repeats."""

    recipe: Recipe
    scorer: VerifierBackend
    cache: ScoreCache = field(default_factory=ScoreCache)

    @cached_property
    def model_identity(self) -> str:
        """Return what decides the score of a query. A server's address does not, since it may change on resume."""
        settings = self.recipe.verifier
        if not isinstance(self.scorer, LocalScorer):
            return hash_of(settings.name, settings.analysis_tokens, *["prefill"] * settings.prefill)
        weights = self.scorer.source.commit or weights_hash(self.scorer.source)
        return hash_of(weights, self.recipe.model.precision, settings.analysis_tokens)

    @property
    def identity(self) -> str:
        """Return what decides the score of an episode."""
        settings = self.recipe.verifier.model_dump(include={"criteria", "rubric_column", "repeats", "max_chars"})
        return hash_of(self.model_identity, settings)[:16]

    def __call__(self, episodes: list[Episode], system_prompt: str | None = None) -> list[VerifierResult]:
        """Score the episodes, which by default were sampled under the system prompts of their sources."""
        per_turn, queries = self.recipe.verifier.per == "turn", []
        rubrics = [rubric_of(self.recipe.verifier, episode.problem) for episode in episodes]
        for episode, rubric in zip(episodes, rubrics, strict=True):
            own = self.recipe.for_source(episode.problem.source).task.system_prompt
            views = build_views(episode, own if system_prompt is None else system_prompt)
            queries.append([self.build_queries(v, episode.group, rubric) for v in (views if per_turn else views[-1:])])
        answers = self.ask([q for turns in queries for criteria in turns for qs in criteria for q in qs])
        results = []
        for turns, rubric in zip(queries, rubrics, strict=True):
            weights = [criterion.weight for criterion in rubric]
            means = [average_scores([[answers[q] for q in qs] for qs in criteria], weights) for criteria in turns]
            scores = [None if isinstance(mean, VerifierError) else mean for mean in means]
            reasons = [mean.reason for mean in means if isinstance(mean, VerifierError)]
            error = f"The verifier failed: {reasons[-1]}." if reasons else None
            results.append(VerifierResult(scores[-1], scores[1:], error, scores[0] if per_turn else None))
        return results

    def ask(self, queries: list[ScoreQuery]) -> dict[ScoreQuery, float | VerifierError]:
        """Answer each query from the cache, or else by the model. A failure is not kept, so it is tried again."""
        is_sampled = self.recipe.verifier.analysis_tokens > 0
        keys = {q: hash_of(self.model_identity, q.prompt, q.seed if is_sampled else 0) for q in dict.fromkeys(queries)}
        missing = {key: query for query, key in keys.items() if key not in self.cache.scores}
        new = dict(zip(missing, self.scorer.score(list(missing.values())) if missing else [], strict=True))
        self.cache.add({key: score for key, score in new.items() if not isinstance(score, VerifierError)})
        return {query: new[key] if key in new else self.cache.scores[key] for query, key in keys.items()}

    def build_queries(
        self, view: TranscriptView, group: int, rubric: Sequence[Criterion] = ()
    ) -> list[list[ScoreQuery]]:  # [criteria][repeats]
        """Return the queries about a view. Their text seeds them, so identical episodes in a group score alike."""
        settings, seed = self.recipe.verifier, partial(derive_seed, self.recipe.seed, "verifier", group)
        prompts = [self.prompt(view, criterion) for criterion in [each.text for each in rubric] or settings.criteria]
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


def average_scores(criteria: list[list[float | VerifierError]], weights: Sequence[float] = ()) -> float | VerifierError:
    """Average the scores. A repeat may fail but a whole criterion may not, or episodes would not be comparable.

    A criterion with a negative weight takes away from the others, down to 0.
    """
    means = []
    for repeats in criteria:
        if not (scores := [score for score in repeats if not isinstance(score, VerifierError)]):
            return repeats[0] if repeats else VerifierError("the transcript does not fit its context, even shortened")
        means.append(fmean(scores))
    weights = weights or [1.0] * len(means)
    earned = math.fsum(weight * mean for weight, mean in zip(weights, means, strict=True))
    return max(0.0, earned / math.fsum(weight for weight in weights if weight > 0))


def open_judge(recipe: Recipe) -> Judge:
    """Build and check the verifier without loading weights."""
    settings = recipe.verifier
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
            f"{advise_on_server_error(failure.reason, settings.prefill)}"
        )
    return verifier


def advise_on_server_error(reason: str, has_prefill: bool) -> str:
    """Return what to check after a server gave no score. One that rejects a field does not always name it."""
    address = (
        "Check that the server is up, that `verifier.url` ends as its API does (often in /v1), and that "
        "`verifier.name` and the key are right."
    )
    prefill = (
        "`verifier.prefill` needs a server that takes `continue_final_message`, as vLLM does. "
        "For any other, set `verifier.prefill = false`."
    )
    if has_prefill and ("continue_final_message" in reason or "add_generation_prompt" in reason):
        return prefill
    return f"{prefill}\n{address}" if has_prefill and ("HTTP 400" in reason or "HTTP 422" in reason) else address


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
        record |= {"start": result.start} if result.turns else {}
        episode.extra |= {"verifier": record} | ({"verifier_error": result.error} if result.error else {})
        if weight := verifier.recipe.verifier.weight:
            add_verifier_reward(episode, result, weight, verifier.recipe.verifier.discount)


def add_verifier_reward(episode: Episode, result: VerifierResult, weight: float, discount: float) -> None:
    episode.rewards["verifier"] = result.score
    if result.score is None:  # With only the rest of its reward, it would be penalised as if it had scored 0.
        episode.reward, episode.error = None, episode.error or result.error
    elif episode.reward is not None:
        episode.reward += weight * result.score
        if result.turns:
            changes = [weight * change for change in score_changes(result.turns)]
            episode.turn_rewards = [own + change for own, change in zip(episode.turn_rewards, changes, strict=True)]
            episode.withheld = withheld_changes(changes, discount)


def score_changes(scores: list[float | None]) -> list[float]:
    """Return each turn's change in score, which is 0 if it is unscored. The changes sum to the last score."""
    levels = [0.0]
    for score in scores:
        levels.append(levels[-1] if score is None else score)
    return [after - before for before, after in pairwise(levels)]


def withheld_changes(changes: list[float], discount: float) -> list[float]:
    """Return how much of the later changes each turn gets no credit for.

    Undiscounted, the changes from a turn onwards sum to the last score less the one before that turn. Its own score
    would cancel, and it would be credited no more precisely than by one score for the episode.
    """
    return [
        math.fsum((1 - discount**distance) * change for distance, change in enumerate(changes[turn:]))
        for turn in range(len(changes))
    ]
