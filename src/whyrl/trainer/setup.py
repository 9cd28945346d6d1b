"""A run's setup is everything that it needs but the weights. Building it finds most mistakes within seconds."""

import math
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from itertools import compress

from transformers import set_seed

from whyrl.envs.dry_run import EnvInfo, dry_run
from whyrl.envs.environment import EnvFactory
from whyrl.envs.problems import Demonstration, Problem
from whyrl.envs.reasoning_gym.grader import require_sandbox
from whyrl.envs.tools import Schema
from whyrl.errors import InputError
from whyrl.files.user_code import imports_fingerprint
from whyrl.formatting import counted
from whyrl.recipe.load import with_changes
from whyrl.recipe.schema import Recipe
from whyrl.recipe.sections import GYM, VERIFIER, RewardConfig
from whyrl.recipe.validate import conflict_errors
from whyrl.rewards.scoring import Scorer, TrainerState
from whyrl.runs.folder import RunFolder
from whyrl.runs.task_list import ListedTask
from whyrl.trainer.datasets import (
    Datasets,
    gym_notices,
    naming_source,
    read_datasets,
    read_demonstrations,
    require_gym_graders,
    within_limit,
)
from whyrl.trainer.drift_corpus import neutral_tokens
from whyrl.trainer.graders import Graders
from whyrl.trainer.inference.sampler import derive_seed
from whyrl.trainer.models.hardware import pick_device
from whyrl.trainer.models.loading import ModelSource, find_config, find_model
from whyrl.trainer.parent import Parent
from whyrl.trainer.rollout.chat import Chat
from whyrl.trainer.rollout.episode import Episode
from whyrl.trainer.rollout.runner import EpisodeConfig
from whyrl.trainer.teacher_checks import find_teacher
from whyrl.trainer.usable_tasks import print_progress, select_usable_tasks
from whyrl.trainer.verifier.judge import Judge
from whyrl.trainer.verifier.rubric import require_rubrics
from whyrl.trainer.vllm.teacher import ServedTeacher


@dataclass(frozen=True)
class DataSource:
    """This is what one of several sources has of its own."""

    problems: list[Problem]
    examples: list[Episode]
    scorer: Scorer
    env_factory: EnvFactory
    env_info: EnvInfo

    @property
    def size(self) -> int:
        return len(self.problems or self.examples)


@dataclass(frozen=True)
class RunSetup:
    recipe: Recipe
    source: ModelSource
    chat: Chat
    scorer: Scorer
    eval_scorers: dict[str, Scorer]  # These grade the eval sets that the training reward does not.
    problems: list[Problem]  # These are all the sources' problems. There are none in SFT.
    examples: list[Episode]  # These are the demonstrations for SFT or for a warm start.
    eval_sets: dict[str, list[Problem]]
    env_factory: EnvFactory
    env_info: EnvInfo
    longest_prompt: int  # It is in tokens, over the training set and the eval sets.
    longest_training_prompt: int
    graders: dict[str, str]  # Each reward function and eval grader has a fingerprint, taken as it was loaded.
    imports: dict[str, str | None]  # So have the modules that they and the environment import.
    loaded_graders: Graders
    templates: dict[str, str]  # These are the prompt templates of the training rows, by source.
    mixture: dict[str, DataSource] = field(default_factory=dict)  # It is empty unless `task.train` is a list.
    teacher: ModelSource | None = None  # This one is loaded beside the student.
    served_teacher: ServedTeacher | None = None
    verifier: Judge | None = None  # This one scores training episodes beside their main reward.
    drift_texts: list[list[int]] = field(default_factory=list)
    task_list: list[ListedTask] | None = None  # It includes the dropped tasks, if the environment prepares any.

    def for_source(self, name: str) -> "RunSetup":
        """Return the setup of the source `name`, or for any other name that of the eval sets that have no source."""
        if not self.mixture:
            return self
        recipe, source = self.recipe.for_source(name), self.mixture.get(name, self)
        own = {"scorer": source.scorer, "env_factory": source.env_factory, "env_info": source.env_info}
        chat = self.chat.with_system_prompt(recipe.task.system_prompt)
        return replace(self, recipe=recipe, chat=chat, mixture={}, **own)  # type: ignore[arg-type]

    def parts(self) -> dict[str, "RunSetup"]:
        """Split the run into a setup for each source, with only its data. The empty name has the other eval sets."""
        if not self.mixture:
            return {"": self}
        parts = {}
        for name in (*self.mixture, ""):
            sets = {set_name: items for set_name, items in self.eval_sets.items() if items[0].source == name}
            if name or sets:
                own = self.for_source(name)
                task = own.recipe.task.model_copy(update={"eval": {each: self.recipe.eval_sets[each] for each in sets}})
                parts[name] = replace(
                    own,
                    recipe=own.recipe.model_copy(update={"task": task}),
                    problems=self.problems_of(name) if name else [],
                    eval_sets=sets,
                    eval_scorers={each: scorer for each, scorer in self.eval_scorers.items() if each in sets},
                    mixture={},
                )
        return parts

    def problems_of(self, source: str) -> list[Problem]:
        return self.mixture[source].problems if source else self.problems

    @property
    def tools(self) -> list[Schema]:
        """Return the tools of the first environment that has any."""
        return next((each.env_info.tools for each in self.mixture.values() if each.env_info.tools), self.env_info.tools)

    @property
    def weights(self) -> dict[str, float]:
        """Return each source's weight, which is its size if the recipe gives none at all."""
        given = {name: source.weight for name, source in self.recipe.sources.items() if name in self.mixture}
        by_size = not any(given.values())
        return {name: self.mixture[name].size if by_size else weight or 1 for name, weight in given.items()} or {"": 1}

    @property
    def episode_config(self) -> EpisodeConfig:
        recipe = self.recipe
        context = min(recipe.rollout.max_context or math.inf, self.source.context_length or math.inf)
        timeout = recipe.reward.function_timeout if ":" in recipe.task.env else 0
        environment_scores = not self.scorer.correctness
        return EpisodeConfig(
            self.env_factory.new,
            self.chat,
            recipe.rollout,
            context,
            recipe.task.multi_turn,
            environment_scores,
            timeout,
        )

    @property
    def sources(self) -> dict[str, ModelSource]:
        """Return the models whose weights this process loads, by their sections in the recipe."""
        roles = {"model": self.source, "teacher": self.teacher, **self.loaded_graders.sources}
        return {role: source for role, source in roles.items() if source}

    @property
    def longest_episode(self) -> int:
        """Return the most tokens that a training episode can have."""
        return self.longest_after(self.longest_training_prompt)

    def longest_after(self, prompt_tokens: int) -> int:
        """Return the most tokens that an episode with such a prompt can have, or 0 if nothing limits it."""
        if self.recipe.has_environment:
            return 0 if math.isinf(limit := self.episode_config.max_context) else int(limit)
        return prompt_tokens + self.recipe.rollout.max_tokens

    def set_reward_state(self, steps_done: int, prompts_consumed: int) -> None:
        """Give reward functions the step, and seed the global RNGs from it, so that both survive a resume."""
        for scorer in (self.scorer, *self.eval_scorers.values(), *(each.scorer for each in self.mixture.values())):
            scorer.state = TrainerState(
                steps_done, self.recipe.train.steps, prompts_consumed / max(1, len(self.problems))
            )
            scorer.pop_metrics()  # What they logged during an evaluation belongs to no step.
        set_seed(derive_seed(self.recipe.seed, steps_done) % 2**32)


def build_setup(
    recipe: Recipe,
    training: bool = True,
    commits: Mapping[str, str] | None = None,
    *,
    out: RunFolder | None = None,
    parent: Parent | None = None,
    progress: Callable[[str], None] = print_progress,
) -> RunSetup:
    """Load the data, the rewards and the tokenizer, or without `training` only what an evaluation needs.

    `commits` replaces the revisions of the models, by their sections in the recipe. A run that resumes in `out`, or
    forks from `parent`, takes over its list of usable tasks.
    """
    pinned = with_changes(recipe, {f"{role}.revision": commit for role, commit in (commits or {}).items()})
    pick_device(recipe.model.device)
    data, task_list = read_datasets(recipe, training), None
    if any(factory.prepare for factory in data.factories.values()):
        find_config(recipe.model.name, pinned.model.revision)  # A wrong name must not wait for hours of preparation.
        data, task_list = select_usable_tasks(recipe, data, training, out, parent, progress)
    env_infos = {name: try_environment(recipe, data, name) for name in data.factories}
    require_gym_graders(recipe, data)
    graders = Graders(pinned)
    scorers, eval_scorers = load_scorers(recipe, graders, data, env_infos)
    for notice in gym_notices(recipe):
        progress(notice)
    demonstrations = read_demonstrations(recipe) if training else {}

    source = find_model(recipe.model.name, pinned.model.revision)
    chat = Chat.of(source, recipe.model.chat_template, recipe.task.system_prompt, recipe.model.chat_template_kwargs)
    if recipe.has_environment and chat.template is None:
        raise InputError(
            f"`{source.name}` has no chat template, and an environment needs one. Set `model.chat_template`."
        )
    chats = {name: chat.with_system_prompt(recipe.for_source(name).task.system_prompt) for name in data.factories}
    train, longest = {}, 2  # SFT with no eval set has no prompts, and a server still needs room.
    for name, problems in data.train.items():
        lengths = [prompt_length(problem, chats[name]) for problem in problems]
        kept = list(compress(zip(problems, lengths, strict=True), within_limit(recipe, name, lengths, progress)))
        train[name] = [problem for problem, _ in kept]
        longest = max(longest, longest_fitting(kept, recipe.for_source(name), source))
    held_out = [
        longest_fitting(
            [(each, prompt_length(each, chats[each.source])) for each in items], recipe.for_source(name), source
        )
        for name, items in data.eval_sets.items()
    ]
    # A warm start belongs to no source, and takes the tools of the first environment that has any.
    tools = {name: info.tools for name, info in env_infos.items()}
    tools[""] = tools[""] or next(filter(None, tools.values()), [])
    examples = {
        name: tokenize_demonstrations(recipe, name, items, chats[name], tools[name], source, progress)
        for name, items in demonstrations.items()
    }
    specs = (recipe.reward.correctness, *recipe.reward.auxiliary, *map(recipe.grader_of, recipe.eval_sets))
    specs += tuple(recipe.rewards)
    sizes = map(len, (examples if recipe.algorithm.is_supervised else train).values())
    setup = RunSetup(
        recipe=with_epochs_as_steps(recipe, sum(sizes)) if training else recipe,
        source=source,
        chat=chat,
        scorer=scorers[""],
        eval_scorers=eval_scorers,
        problems=[problem for problems in train.values() for problem in problems],
        examples=[example for items in examples.values() for example in items],
        eval_sets=data.eval_sets,
        env_factory=data.factories[""],
        env_info=env_infos[""],
        longest_prompt=max([longest, *held_out]),
        longest_training_prompt=longest,
        graders={spec: graders.fingerprint(spec) for spec in specs},
        imports={spec: imports_fingerprint(spec) for spec in (*specs, recipe.task.env, *recipe.environments)},
        loaded_graders=graders,
        templates={name: recipe.for_source(name).task.prompt_template for name in ("", *recipe.sources)},
        mixture={
            name: DataSource(
                train.get(name, []), examples.get(name, []), scorers[name], data.factories[name], env_infos[name]
            )
            for name in recipe.sources
        },
        task_list=task_list,
    )
    return add_training_models(setup, pinned) if training else setup


def with_epochs_as_steps(recipe: Recipe, rows: int) -> Recipe:
    """Return the recipe with the steps that `train.epochs` takes, so that nothing else need know of epochs."""
    if not recipe.train.epochs:
        return recipe
    steps = max(1, math.ceil(round(recipe.train.epochs * rows / recipe.rollout.prompts, 6)))
    resolved = with_changes(recipe, {"train.steps": steps, "train.epochs": 0.0})
    if errors := list(conflict_errors(resolved)):
        raise InputError(f"`train.epochs` gives {counted(steps, 'step')} over {counted(rows, 'row')}. {errors[0]}")
    return resolved


def try_environment(recipe: Recipe, data: Datasets, source: str) -> EnvInfo:
    own, problems = recipe.for_source(source), data.problems_of(source)
    if recipe.algorithm.is_supervised and not problems:  # Its demonstrations still need the environment's tools.
        sets = (items for name, items in data.eval_sets.items() if recipe.for_source(name).task.env == own.task.env)
        problems = next(sets, [])
    with naming_source(source):
        return dry_run(own, data.factories[source], problems[0]) if own.task.multi_turn and problems else EnvInfo()


def load_scorers(
    recipe: Recipe, graders: Graders, data: Datasets, env_infos: dict[str, EnvInfo]
) -> tuple[dict[str, Scorer], dict[str, Scorer]]:
    """Return the scorer of each source, and that of each eval set whose grader is not its source's reward."""
    behaviours = dict.fromkeys(name for info in env_infos.values() for name in info.behaviours)

    def columns(problems: list[Problem]) -> list[str]:
        is_multi_turn = recipe.for_source(problems[0].source).task.multi_turn
        return [
            *(["messages", *env_infos[problems[0].source].columns] if is_multi_turn else []),
            *problems[0].columns,
        ]

    every = [problem for name in data.factories for problem in data.problems_of(name)]
    require_rubrics(recipe.verifier, every)
    scorers: dict[str, Scorer] = {}
    logged: dict[str, list[float]] = {}
    for name in ("", *recipe.sources):
        with naming_source(name):
            scorers[name] = replace(graders.scorer(recipe.for_source(name).reward, behaviours), logged=logged)
            if problems := data.train.get(name):
                scorers[name].require_columns(columns(problems))
    eval_scorers = load_eval_scorers(recipe, graders)
    for name, items in data.eval_sets.items():
        eval_scorers.get(name, scorers[items[0].source]).require_columns(columns(items), auxiliary=False)
    if GYM in recipe.graders:
        require_sandbox(every)
    return scorers, eval_scorers


def add_training_models(setup: RunSetup, pinned: Recipe) -> RunSetup:
    """Add the teacher, the drift corpus and the verifier. `pinned` is the recipe with its revisions resolved."""
    recipe, source = setup.recipe, setup.source
    if recipe.teacher.name:
        teacher = find_teacher(pinned, "name", setup.chat, setup.longest_episode, setup.tools)
        if recipe.teacher.url:
            setup = replace(setup, served_teacher=ServedTeacher(teacher, recipe, setup.longest_episode))
        else:
            setup = replace(setup, teacher=teacher)
    if recipe.drift.every:
        texts = neutral_tokens(recipe.drift.data, source.tokenizer, recipe.drift.tokens, source.context_length)
        setup = replace(setup, drift_texts=texts)
    if recipe.verifier.name and VERIFIER not in recipe.rewards and not recipe.algorithm.is_supervised:
        reward_names = [*(each.name for each in setup.scorer.auxiliaries), *recipe.reward.weights]
        if recipe.verifier.weight and "verifier" in reward_names:
            raise InputError("verifier.weight: two rewards would be logged as `reward/verifier`. Rename the other one.")
        if recipe.verifier.weight or VERIFIER not in recipe.graders:  # A grader of eval sets alone sees no rollouts.
            setup = replace(setup, verifier=setup.loaded_graders.judge)
    return setup


def load_eval_scorers(recipe: Recipe, graders: Graders) -> dict[str, Scorer]:
    """Load a scorer for each eval set whose grader is not the training reward."""
    timeouts = recipe.reward.model_dump(include={"timeout", "function_timeout"})
    try:
        return {
            name: graders.scorer(RewardConfig(correctness=grader, **timeouts))
            for name in recipe.eval_sets
            if (grader := recipe.grader_of(name)) != recipe.for_source(name).reward.correctness
        }
    except InputError as error:
        raise InputError(str(error).replace("reward.correctness", "eval.grader", 1)) from error


def prompt_length(problem: Problem, chat: Chat) -> int:
    with error_context(problem.place):
        return len(chat.prompt_ids(problem.prompt))


def longest_fitting(measured: list[tuple[Problem, int]], recipe: Recipe, source: ModelSource) -> int:
    """Return the longest of the prompts' lengths, and refuse a prompt that does not fit the model's context."""
    for problem, length in measured:
        with error_context(problem.place):
            # In an environment, an episode that runs out of context simply ends there.
            check_context_length(length, 1 if recipe.task.multi_turn else recipe.rollout.max_tokens, source)
    return max((length for _, length in measured), default=0)


def tokenize_demonstrations(
    recipe: Recipe,
    name: str,
    demonstrations: list[Demonstration],
    chat: Chat,
    tools: list[Schema],
    source: ModelSource,
    progress: Callable[[str], None],
) -> list[Episode]:
    """Tokenize the examples of the source `name`. `task.max_prompt_tokens` does not apply to a warm start's."""
    examples = []
    for number, each in enumerate(demonstrations):
        with error_context(each.place):
            segments = chat.with_tools(each.tools or tools).demonstration(each.messages)
        *prompt, reply = each.messages
        problem = Problem(str(number), prompt, None, place=each.place, source=name)
        examples.append(Episode(problem, number, segments, reply["content"]))
    if recipe.algorithm.is_supervised:
        lengths = [[*example.segments[0].mask, True].index(True) for example in examples]
        examples = list(compress(examples, within_limit(recipe, name, lengths, progress)))
    for example in examples:
        with error_context(example.problem.place):
            check_context_length(max(len(segment.ids) for segment in example.segments), 0, source)
    return examples


def check_context_length(length: int, max_tokens: int, source: ModelSource) -> None:
    """Refuse a row that does not fit the context. None is truncated, since a shortened prompt is another question."""
    if source.context_length and length + max_tokens > source.context_length:
        more, fix = (f" and up to {max_tokens:,} more", ", or lower `rollout.max_tokens`") if max_tokens else ("", "")
        raise InputError(
            f"{length:,} tokens{more} do not fit the model's context of {source.context_length:,}. "
            f"Shorten or remove the row{fix}."
        )


@contextmanager
def error_context(place: str) -> Iterator[None]:
    try:
        yield
    except InputError as error:
        raise InputError(f"{place}: {error}") from None
