"""Episodes in, a judgement for each out: the mean over criteria and repeats, for the whole or for each turn.

Write the verifier's judgements into episodes and, if it has a weight, into their rewards.
"""

from collections.abc import Collection
from dataclasses import dataclass
from itertools import pairwise
from statistics import fmean

from whyrl.errors import InputError
from whyrl.recipe.schema import Recipe
from whyrl.trainer.inference.sampler import derive_seed
from whyrl.trainer.rollout.episode import Episode
from whyrl.trainer.verifier.local import LocalScorer
from whyrl.trainer.verifier.prompt import Block, Question, VerifierBackend, VerifierError, View, views
from whyrl.trainer.verifier.server import ServerScorer

REAL_FALL = 1 / 19  # one letter
LEAST_CHARS = 500  # of transcript, below which a score would mean nothing
TRIAL = View([Block("user", "What is 2 + 2?"), Block("agent", "It is 4.")], "The attempt ends here.")


@dataclass(frozen=True)
class Judgement:
    score: float | None  # of the whole episode. None: unscored
    turns: list[float | None]  # after each turn, the last being `score`; empty if only the whole was judged
    error: str | None = None  # the latest fault that left any of those unscored

    @property
    def wrong_turn(self) -> int | None:
        """The turn, counted from 1, after which the score fell most; None if it never fell by a whole letter."""
        steps = enumerate(pairwise(self.turns), start=2)
        falls = {turn: a - b for turn, (a, b) in steps if a is not None and b is not None and a - b >= REAL_FALL - 1e-9}
        return max(falls, key=falls.__getitem__, default=None)


@dataclass(frozen=True)
class Judge:
    recipe: Recipe
    scorer: VerifierBackend

    def __call__(self, episodes: list[Episode]) -> list[Judgement]:
        per_turn = self.recipe.verifier.per == "turn"
        seen = [views(episode, self.recipe.task.system_prompt)[0 if per_turn else -1 :] for episode in episodes]
        asked = [[self.questions(view, e.group) for view in turns] for e, turns in zip(episodes, seen, strict=True)]
        distinct = list(dict.fromkeys(q for turns in asked for criteria in turns for qs in criteria for q in qs))
        answers = dict(zip(distinct, self.scorer.score(distinct) if distinct else [], strict=True))
        judgements = []
        for turns in asked:
            means = [average([[answers[q] for q in repeats] for repeats in criteria]) for criteria in turns]
            scores = [None if isinstance(mean, VerifierError) else mean for mean in means]
            error = next(
                (f"The verifier failed: {m.reason}." for m in reversed(means) if isinstance(m, VerifierError)), None
            )
            judgements.append(Judgement(scores[-1], scores if per_turn else [], error))
        return judgements

    def questions(self, view: View, group: int) -> list[list[Question]]:  # [criteria][repeats]
        """Seeded by their text: siblings that did the same get the same score, so noise cannot tell them apart."""
        repeats = range(self.recipe.verifier.repeats)
        return [
            [Question(prompt, derive_seed(self.recipe.seed, "verifier", group, prompt, n)) for n in repeats if prompt]
            for prompt in (self.prompt(view, criterion) for criterion in self.recipe.verifier.criteria)
        ]

    def prompt(self, view: View, criterion: str) -> str:
        """Empty if no shortening makes it fit."""
        settings = self.recipe.verifier
        limit = settings.max_chars
        while limit >= LEAST_CHARS:
            if self.scorer.fits(prompt := view.prompt(criterion, limit, settings.analysis_tokens > 0)):
                return prompt
            limit = min(limit, len(prompt)) * 4 // 5
        return ""


def average(criteria: list[list[float | VerifierError]]) -> float | VerifierError:
    """A repeat may be missing. A criterion may not, or episodes would be compared on different things."""
    means = []
    for repeats in criteria:
        if not (scores := [score for score in repeats if not isinstance(score, VerifierError)]):
            return repeats[0] if repeats else VerifierError("the transcript does not fit its context, even shortened")
        means.append(fmean(scores))
    return fmean(means)


def open_judge(recipe: Recipe, components: Collection[str] = ()) -> Judge:
    """Raises whatever can be found without weights. `components` are the names that other rewards are logged under."""
    settings = recipe.verifier
    if settings.weight and "verifier" in components:
        raise InputError("verifier.weight: two rewards would be logged as `reward/verifier`. Rename the other one.")
    scorer = ServerScorer(settings) if settings.url else local_scorer(recipe)
    judge = Judge(recipe, scorer)
    trial = judge.questions(TRIAL, 0)
    if not all(trial):
        raise InputError(
            f"verifier.name: the context of `{settings.name}` has no room for a transcript. Choose another model, "
            "or shorten `verifier.criteria` or `verifier.analysis_tokens`."
        )
    if settings.url and isinstance(fault := average([scorer.score(trial[0])]), VerifierError):
        raise InputError(
            f"verifier.url: `{settings.name}` at {settings.url} gave no score to a trial question: {fault.reason}.\n"
            "Check that the server is up, that `verifier.url` ends as its API does (often in /v1), and that "
            "`verifier.name` and the key are right."
        )
    return judge


def local_scorer(recipe: Recipe) -> LocalScorer:
    try:
        return LocalScorer(recipe)
    except InputError as error:
        raise InputError(f"verifier.name: {error}\nFor a model on a server, set `verifier.url`.") from None


def verify(judge: Judge, episodes: list[Episode]) -> None:
    """Of graded episodes. One whose environment failed has no outcome to agree with, and is passed over."""
    sound = [episode for episode in episodes if episode.stop != "fault"]
    for episode, judgement in zip(sound, judge(sound), strict=True):
        record = {"score": judgement.score, "turns": judgement.turns, "wrong_turn": judgement.wrong_turn}
        episode.extra |= {"verifier": record} | ({"verifier_error": judgement.error} if judgement.error else {})
        if weight := judge.recipe.verifier.weight:
            add_verifier_reward(episode, judgement, weight)


def add_verifier_reward(episode: Episode, judgement: Judgement, weight: float) -> None:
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
