"""A `Recipe` joins the sections, and works out the settings that each source and each eval set is run under."""

import re
from collections.abc import Iterator
from typing import Annotated, Any

from pydantic import (
    Field,
)

from whyrl.recipe.markers import PathKind, Trait, unused_if, unused_unless
from whyrl.recipe.sections import (
    EVAL_METHOD,
    EVAL_OPTION,
    FIXED,
    GYM,
    NO_REWARD_MODEL,
    RESUMABLE,
    REWARD_MODEL,
    SFT_NO_TEACHER,
    SFT_NO_VERIFIER,
    SOURCE_TASK_KEYS,
    VERIFIER,
    AlgorithmConfig,
    DriftConfig,
    EvalConfig,
    GuardConfig,
    LearnerConfig,
    ModelConfig,
    MoeConfig,
    ParallelConfig,
    PromoteConfig,
    RewardConfig,
    RewardModelConfig,
    RolloutConfig,
    SamplerConfig,
    SearchConfig,
    Section,
    SourceConfig,
    SweConfig,
    TaskConfig,
    TeacherConfig,
    TrainConfig,
    VerifierConfig,
    VllmConfig,
    WarmStartConfig,
    is_gym,
    source_names,
    without_environment,
)


class Recipe(Section):
    seed: Annotated[int, EVAL_METHOD] = Field(0, ge=0, lt=2**32)
    """The seed decides the order of the prompts, and every sample."""
    model: ModelConfig
    task: TaskConfig
    reward: RewardConfig = RewardConfig()
    algorithm: AlgorithmConfig = AlgorithmConfig()
    rollout: RolloutConfig = RolloutConfig()
    train: TrainConfig = TrainConfig()
    warm_start: Annotated[WarmStartConfig, FIXED] = WarmStartConfig()
    eval: EvalConfig = EvalConfig()
    guard: Annotated[GuardConfig, RESUMABLE] = GuardConfig()
    promote: PromoteConfig = PromoteConfig()
    search: Annotated[SearchConfig, EVAL_METHOD, without_environment("search")] = SearchConfig()
    swe: Annotated[SweConfig, EVAL_METHOD, without_environment("swe")] = SweConfig()
    verifier: Annotated[VerifierConfig, SFT_NO_VERIFIER, unused_if("verifier.name", "")] = VerifierConfig()
    reward_model: Annotated[RewardModelConfig, EVAL_OPTION, NO_REWARD_MODEL] = RewardModelConfig()
    teacher: Annotated[TeacherConfig, SFT_NO_TEACHER, unused_if("teacher.name", "")] = TeacherConfig()
    moe: MoeConfig = MoeConfig()
    drift: DriftConfig = DriftConfig()
    sampler: SamplerConfig = SamplerConfig()
    vllm: Annotated[VllmConfig, RESUMABLE, unused_unless("sampler.engine", "vllm")] = VllmConfig()
    learner: LearnerConfig = LearnerConfig()
    parallel: Annotated[ParallelConfig, RESUMABLE] = ParallelConfig()

    def flat(self) -> dict[str, Any]:
        """Return every value under its dotted key, such as `train.lr`."""
        tables = self.model_dump(exclude={"seed"})
        return {"seed": self.seed} | {f"{name}.{key}": table[key] for name, table in tables.items() for key in table}

    @property
    def has_advantages(self) -> bool:
        """Return whether the loss goes through the importance ratio. Of a teacher's KLs, only `sampled` does."""
        return self.algorithm.uses_reward or (self.algorithm.is_teacher_only and self.teacher.kl == "sampled")

    @property
    def eval_sets(self) -> dict[str, str]:
        return {"heldout": self.task.eval} if isinstance(self.task.eval, str) else self.task.eval

    @property
    def target_set(self) -> str:
        """Return the eval set that training is meant to improve. Any others watch for regressions."""
        return "heldout" if "heldout" in self.eval_sets else next(iter(self.eval_sets), "heldout")

    def grader_of(self, eval_set: str) -> str:
        """Return the grader of an eval set, which is the training reward unless `eval.grader` names another."""
        if named := self.named_grader(eval_set):
            return named
        if is_gym(self.eval_sets.get(eval_set)):
            return GYM
        reward = self.for_source(eval_set).reward.correctness
        # A task of the library brings its grader only for itself. With any other data, the user has asked for it.
        is_implied = is_gym(self.training_data.get(eval_set if eval_set in self.sources else ""))
        return "math" if reward == GYM and is_implied and eval_set in self.eval_sets else reward

    def lacks_grader(self, eval_set: str) -> bool:
        """Return whether a set of a mixture would fall to a default grader, although no source is graded by it."""
        is_left_over = bool(self.sources) and eval_set not in self.sources and not self.named_grader(eval_set)
        return is_left_over and self.grader_of(eval_set) in {"math", "env"} - set(self.rewards)

    def is_self_graded(self, eval_set: str) -> bool:
        """Return whether the user's function or a model scores the set only because it is the training reward."""
        grader = self.grader_of(eval_set)
        return (":" in grader or grader in (VERIFIER, REWARD_MODEL)) and not self.named_grader(eval_set)

    @property
    def sources(self) -> dict[str, SourceConfig]:
        """Return the sources by name, of which there are none unless `task.train` is a list."""
        listed = self.task.train if isinstance(self.task.train, list) else []
        return dict(zip(source_names(listed), listed, strict=True))

    @property
    def training_data(self) -> dict[str, str]:
        """Return each source's data by its name. That name is empty if `task.train` is not a list."""
        return (
            {"": self.task.train} if isinstance(self.task.train, str) else {n: s.data for n, s in self.sources.items()}
        )

    @property
    def data_paths(self) -> list[str]:
        return [*self.training_data.values(), *self.eval_sets.values(), *filter(None, [self.warm_start.data])]

    def for_source(self, name: str) -> "Recipe":
        """Return the recipe with the settings of the source `name`, or for any other name with those of all sources."""
        if not (sources := self.sources):
            return self
        return self._with_source(sources[name]) if name in sources else self._with_shared_settings()

    def _with_shared_settings(self) -> "Recipe":
        """Return the recipe with each setting that it leaves at its default, and that all its sources agree on."""
        parts = [self._with_source(source) for source in self.sources.values()]
        shared = {
            key: values.pop()
            for key in SOURCE_TASK_KEYS
            if getattr(self.task, key) == DEFAULTS[f"task.{key}"]
            and len(values := {getattr(part.task, key) for part in parts}) == 1
        }
        task, reward = self.task.model_copy(update=shared), self.reward.correctness
        if reward == ("env" if self.task.multi_turn else "math"):
            rewards = {part.reward.correctness for part in parts}
            # An environment's reward needs that environment, and a reasoning-gym task's is only for itself.
            has_their_env = all(part.task.env == task.env for part in parts)
            is_implied = GYM in rewards and any(map(is_gym, self.training_data.values()))
            if len(rewards) == 1 and not is_implied and (has_their_env or "env" not in rewards):
                reward = rewards.pop()
        return self.model_copy(update={"task": task, "reward": self.reward.model_copy(update={"correctness": reward})})

    def _with_source(self, source: SourceConfig) -> "Recipe":
        own = {key: value for key, value in source.model_dump().items() if key in SOURCE_TASK_KEYS}
        task = self.for_data(source.data).task.model_copy(update=own)
        reward = self.reward.correctness
        if is_gym(source.data):
            reward = GYM
        elif task.env != self.task.env and (task.multi_turn or reward == "env"):
            reward = "env" if task.multi_turn else "math"
        settings = self.reward.model_copy(update={"correctness": source.reward or reward})
        return self.model_copy(update={"task": task, "reward": settings})

    def for_data(self, data: str) -> "Recipe":
        """Return the recipe without the column settings that are meant for other data than reasoning-gym's `data`."""
        if not is_gym(data) or data == self.task.train:
            return self
        fields = re.findall(r"(?<!\{)\{([^\W\d][\w .-]*)\}", self.task.prompt_template)
        fits = all(field == "question" or field.startswith("metadata.") for field in fields)
        own = {"prompt_column": "", "answer_column": "", "prompt_template": self.task.prompt_template if fits else ""}
        return self.model_copy(update={"task": self.task.model_copy(update=own)})

    def for_eval_set(self, name: str) -> "Recipe":
        """Return the settings under which an eval set is read and run: its source's, or those of all sources."""
        return self.for_source(name).for_data(self.eval_sets.get(name, ""))

    @property
    def rewards(self) -> list[str]:
        """Return the main rewards that are trained on."""
        return list(dict.fromkeys(self.for_source(name).reward.correctness for name in self.training_data))

    @property
    def graders(self) -> list[str]:
        """Return every reward and grader that is in use."""
        return list(dict.fromkeys([*self.rewards, *self.reward.auxiliary, *map(self.grader_of, self.eval_sets)]))

    @property
    def environments(self) -> list[str]:
        return list(dict.fromkeys(self.for_source(name).task.env for name in (*self.training_data, *self.eval_sets)))

    @property
    def has_environment(self) -> bool:
        return self.environments != ["math"]

    def named_grader(self, eval_set: str) -> str:
        grader = self.eval.grader
        return grader.get(eval_set, grader.get("default", "")) if isinstance(grader, dict) else grader


# These tables are by dotted key. A key's markers begin with those of its section.
DEFAULTS = Recipe(model=ModelConfig(name="?"), task=TaskConfig(train="?")).flat()
FIELDS = {"seed": Recipe.model_fields["seed"]} | {
    f"{name}.{key}": field
    for name, section in Recipe.model_fields.items()
    for key, field in getattr(section.annotation, "model_fields", {}).items()
}
MARKERS = {key: Recipe.model_fields[key.partition(".")[0]].metadata + field.metadata for key, field in FIELDS.items()}


def keys_marked(marker: Trait | PathKind) -> tuple[str, ...]:
    """Return the dotted keys that carry `marker`, in the order of the schema."""
    return tuple(key for key, markers in MARKERS.items() if marker in markers)


def unshardable(recipe: Recipe) -> Iterator[str]:
    """Yield an error for each setting that cannot be sharded over several devices."""
    if recipe.learner.quantization != "none":
        yield "`learner.quantization` is for one device: NF4 blocks cannot be sharded. Remove it, and keep the LoRA."
    if recipe.learner.optimizer != "adamw":
        yield "`learner.optimizer` must be adamw on several devices: 8-bit state could not resume on another number."
    if recipe.model.device == "mps":
        yield "`model.device` is mps, which cannot be sharded over. Use one device."
