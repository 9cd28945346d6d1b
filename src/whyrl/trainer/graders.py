"""Scorers are loaded here, with the graders that `whyrl.rewards` cannot load because they need more than it has."""

from collections.abc import Callable, Collection
from functools import cached_property

from whyrl.envs.reasoning_gym.grader import GymGrader
from whyrl.files.user_code import fingerprint
from whyrl.recipe.schema import Recipe
from whyrl.recipe.sections import GYM, REWARD_MODEL, VERIFIER, RewardConfig
from whyrl.rewards.functions import BatchGrader
from whyrl.rewards.scoring import Scorer, load_scorer
from whyrl.trainer.models.loading import ModelSource
from whyrl.trainer.verifier.grader import JudgeGrader
from whyrl.trainer.verifier.judge import Judge, open_judge
from whyrl.trainer.verifier.local import LocalScorer
from whyrl.trainer.verifier.reward_model import RewardModel


class Graders:
    """This opens each such grader once, however many sources and eval sets use it."""

    def __init__(self, recipe: Recipe) -> None:
        self.recipe, self.opened = recipe, dict[str, BatchGrader]()

    @cached_property
    def judge(self) -> Judge:
        return open_judge(self.recipe)

    @property
    def used_judge(self) -> Judge | None:
        """Return the verifier if anything uses it."""
        return vars(self).get("judge")

    @property
    def sources(self) -> dict[str, ModelSource]:
        """Return the models that the graders load, by their sections in the recipe."""
        users = {"verifier": self.used_judge and self.used_judge.scorer, "reward_model": self.opened.get(REWARD_MODEL)}
        return {role: each.source for role, each in users.items() if isinstance(each, LocalScorer | RewardModel)}

    def load(self) -> None:
        """Load the graders' weights now, so that a lack of memory shows before the first step."""
        if self.used_judge:
            self.used_judge.scorer.load()
        if isinstance(reward_model := self.opened.get(REWARD_MODEL), RewardModel):
            _ = reward_model.model

    def open(self, spec: str) -> BatchGrader | None:
        openers: dict[str, Callable[[], BatchGrader]] = {
            GYM: GymGrader,
            VERIFIER: lambda: JudgeGrader(self.judge),
            REWARD_MODEL: lambda: RewardModel(self.recipe),
        }
        if spec in openers and spec not in self.opened:
            self.opened[spec] = openers[spec]()
        return self.opened.get(spec)

    def scorer(self, settings: RewardConfig, behaviours: Collection[str] = ()) -> Scorer:
        return load_scorer(settings, self.recipe.task.extract, behaviours, self.open)

    def fingerprint(self, spec: str) -> str:
        return grader.identity if (grader := self.open(spec)) else fingerprint(spec)
