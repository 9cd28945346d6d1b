"""A run's setup is everything that it needs but the weights. Building it finds most mistakes within seconds."""

import math
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field, replace

from transformers import set_seed
from transformers.utils import get_json_schema

from whyrl.envs.dry_run import EnvInfo, dry_run
from whyrl.envs.environment import EnvFactory
from whyrl.envs.problems import Demonstration, Problem, load_demonstrations, load_problems
from whyrl.envs.registry import load_env_factory
from whyrl.errors import InputError
from whyrl.files.user_code import fingerprint, imports_fingerprint
from whyrl.recipe.load import with_changes
from whyrl.recipe.schema import Recipe, RewardConfig
from whyrl.rewards.scoring import Scorer, TrainerState, load_scorer
from whyrl.runs.folder import RunFolder
from whyrl.runs.task_list import ListedTask
from whyrl.trainer.drift_corpus import neutral_tokens
from whyrl.trainer.inference.sampler import derive_seed
from whyrl.trainer.models.embedding import E5
from whyrl.trainer.models.hardware import pick_device
from whyrl.trainer.models.loading import ModelSource, find_config, find_model
from whyrl.trainer.parent import Parent
from whyrl.trainer.rollout.chat import Chat
from whyrl.trainer.rollout.episode import Episode
from whyrl.trainer.rollout.runner import EpisodeConfig
from whyrl.trainer.teacher_checks import find_teacher
from whyrl.trainer.usable_tasks import print_progress, select_usable_tasks
from whyrl.trainer.verifier.judge import Judge, open_judge
from whyrl.trainer.verifier.local import LocalScorer
from whyrl.trainer.vllm.teacher import ServedTeacher


@dataclass(frozen=True)
class RunSetup:
    recipe: Recipe
    source: ModelSource
    chat: Chat
    scorer: Scorer
    eval_scorers: dict[str, Scorer]  # These grade the eval sets that the training reward does not.
    problems: list[Problem]  # This is empty in SFT.
    examples: list[Episode]  # These are the demonstrations for SFT or for a warm start.
    eval_sets: dict[str, list[Problem]]
    env_factory: EnvFactory
    env_info: EnvInfo
    longest_prompt: int  # It is in tokens, over the training set and the eval sets.
    longest_training_prompt: int
    graders: dict[str, str]  # Each reward function and eval grader has a fingerprint, taken as it was loaded.
    imports: dict[str, str | None]  # So have the modules that they and the environment import.
    teacher: ModelSource | None = None  # This one is loaded beside the student.
    served_teacher: ServedTeacher | None = None
    verifier: Judge | None = None
    drift_texts: list[list[int]] = field(default_factory=list)
    task_list: list[ListedTask] | None = None  # It includes the dropped tasks, if the environment prepares any.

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
        scorer = self.verifier and self.verifier.scorer
        verifier = scorer.source if isinstance(scorer, LocalScorer) else None
        roles = {"model": self.source, "teacher": self.teacher, "verifier": verifier}
        return {role: source for role, source in roles.items() if source}

    @property
    def longest_episode(self) -> int:
        """Return the most tokens that a training episode can have."""
        return self.longest_after(self.longest_training_prompt)

    def longest_after(self, prompt_tokens: int) -> int:
        """Return the most tokens that an episode with such a prompt can have, or 0 if nothing limits it."""
        if self.recipe.task.multi_turn:
            return 0 if math.isinf(limit := self.episode_config.max_context) else int(limit)
        return prompt_tokens + self.recipe.rollout.max_tokens

    def set_reward_state(self, steps_done: int, prompts_consumed: int) -> None:
        """Give reward functions the step, and seed the global RNGs from it, so that both survive a resume."""
        for scorer in (self.scorer, *self.eval_scorers.values()):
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
    is_sft = recipe.algorithm.is_supervised
    pick_device(recipe.model.device)
    env_factory = load_env_factory(recipe, E5, get_json_schema)
    problems = read_problems(recipe, env_factory, recipe.task.train, "train") if training and not is_sft else []
    eval_sets = {
        name: read_problems(recipe, env_factory, data, "test", recipe.grader_of(name))[: recipe.eval.limit or None]
        for name, data in recipe.eval_sets.items()
    }
    task_list = None
    if env_factory.prepare:
        find_config(recipe.model.name, pinned.model.revision)  # A wrong name must not wait for hours of preparation.
        problems, eval_sets, task_list = select_usable_tasks(
            recipe, env_factory.prepare, problems, eval_sets, training, out, parent, progress
        )
    every = [*problems, *(problem for items in eval_sets.values() for problem in items)]
    env_info = dry_run(recipe, env_factory, every[0]) if recipe.task.multi_turn and every else EnvInfo()
    scorer = load_scorer(recipe.reward, recipe.task.extract, env_info.behaviours)
    given = ["answer", "messages", *env_info.columns] if recipe.task.multi_turn else ["answer"]
    if problems:
        scorer.require_columns([*given, *problems[0].columns])
    eval_scorers = load_eval_scorers(recipe)
    for name, items in eval_sets.items():
        eval_scorers.get(name, scorer).require_columns([*given, *items[0].columns], auxiliary=False)
    sft_data = recipe.task.train if is_sft else recipe.warm_start.data
    template = recipe.task.prompt_template
    demonstrations = load_demonstrations(sft_data, prompt_template=template) if training and sft_data else []

    source = find_model(recipe.model.name, pinned.model.revision)
    chat = Chat.of(source, recipe.model.chat_template, recipe.task.system_prompt, recipe.model.chat_template_kwargs)
    if recipe.task.multi_turn and chat.template is None:
        raise InputError(
            f"`{source.name}` has no chat template, and an environment needs one. Set `model.chat_template`."
        )
    lengths = [prompt_length(problem, recipe, chat, source) for problem in every]
    examples = [
        tokenize_demonstration(each, number, chat.with_tools(each.tools or env_info.tools), source)
        for number, each in enumerate(demonstrations)
    ]
    specs = (recipe.reward.correctness, *recipe.reward.auxiliary, *map(recipe.grader_of, recipe.eval_sets))
    setup = RunSetup(
        recipe=recipe,
        source=source,
        chat=chat,
        scorer=scorer,
        eval_scorers=eval_scorers,
        problems=problems,
        examples=examples,
        eval_sets=eval_sets,
        env_factory=env_factory,
        env_info=env_info,
        longest_prompt=max(lengths, default=2),  # SFT with no eval set has no prompts, and a server still needs room.
        longest_training_prompt=max(lengths[: len(problems)], default=2),
        graders={spec: fingerprint(spec) for spec in specs},
        imports={spec: imports_fingerprint(spec) for spec in (*specs, recipe.task.env)},
        task_list=task_list,
    )
    return add_training_models(setup, pinned) if training else setup


def add_training_models(setup: RunSetup, pinned: Recipe) -> RunSetup:
    """Add the teacher, the drift corpus and the verifier. `pinned` is the recipe with its revisions resolved."""
    recipe, source = setup.recipe, setup.source
    if recipe.teacher.name:
        teacher = find_teacher(pinned, "name", setup.chat, setup.longest_episode, setup.env_info.tools)
        if recipe.teacher.url:
            setup = replace(setup, served_teacher=ServedTeacher(teacher, recipe, setup.longest_episode))
        else:
            setup = replace(setup, teacher=teacher)
    if recipe.drift.every:
        texts = neutral_tokens(recipe.drift.data, source.tokenizer, recipe.drift.tokens, source.context_length)
        setup = replace(setup, drift_texts=texts)
    if recipe.verifier.name:
        reward_names = [*(each.name for each in setup.scorer.auxiliaries), *recipe.reward.weights]
        setup = replace(setup, verifier=open_judge(pinned, reward_names))
    return setup


def load_eval_scorers(recipe: Recipe) -> dict[str, Scorer]:
    """Load a scorer for each eval set whose grader is not the training reward."""
    timeouts = recipe.reward.model_dump(include={"timeout", "function_timeout"})
    try:
        return {
            name: load_scorer(RewardConfig(correctness=grader, **timeouts), recipe.task.extract)
            for name in recipe.eval_sets
            if (grader := recipe.grader_of(name)) != recipe.reward.correctness
        }
    except InputError as error:
        raise InputError(str(error).replace("reward.correctness", "eval.grader", 1)) from error


def prompt_length(problem: Problem, recipe: Recipe, chat: Chat, source: ModelSource) -> int:
    with error_context(problem.place):
        length = len(chat.prompt_ids(problem.prompt))
        # In an environment, an episode that runs out of context simply ends there.
        check_context_length(length, 1 if recipe.task.multi_turn else recipe.rollout.max_tokens, source)
    return length


def tokenize_demonstration(demonstration: Demonstration, number: int, chat: Chat, source: ModelSource) -> Episode:
    with error_context(demonstration.place):
        segments = chat.demonstration(demonstration.messages)
        check_context_length(max(len(segment.ids) for segment in segments), 0, source)
    *prompt, reply = demonstration.messages
    return Episode(Problem(str(number), prompt, None, place=demonstration.place), number, segments, reply["content"])


def read_problems(recipe: Recipe, env_factory: EnvFactory, data: str, split: str, grader: str = "") -> list[Problem]:
    """Read the references in the form that `grader` needs, which is the training reward by default."""
    grader = grader or recipe.reward.correctness
    if env_factory.read and (problems := env_factory.read(data, split)) is not None:
        return problems
    return load_problems(
        data,
        prompt_column=recipe.task.prompt_column,
        answer_column=recipe.task.answer_column,
        prompt_template=recipe.task.prompt_template,
        single_turn=not recipe.task.multi_turn,
        need_answer=grader in ("math", "text") and not (recipe.algorithm.is_teacher_only and split == "train"),
        any_of=grader == "text",
        split=split,
    )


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
