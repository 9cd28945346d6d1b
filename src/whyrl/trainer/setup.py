"""Everything that a run needs but the weights. Whatever can be wrong with it is raised here, in seconds.

A teacher reads the student's own tokens, so both must mean the same by them. Nothing else would show it.
"""

import math
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field

from transformers import set_seed

from whyrl.envs.dry_run import EnvInfo, dry_run
from whyrl.envs.environment import EnvFactory
from whyrl.envs.problems import Demonstration, Problem, load_demonstrations, load_problems
from whyrl.envs.registry import load_env_factory
from whyrl.envs.tools import Schema
from whyrl.errors import InputError
from whyrl.files.user_code import fingerprint, imports_fingerprint
from whyrl.recipe.load import with_changes
from whyrl.recipe.schema import Recipe, RewardConfig
from whyrl.rewards.scoring import Scorer, TrainerState, load_scorer
from whyrl.trainer.drift_corpus import neutral_tokens
from whyrl.trainer.inference.sampler import derive_seed
from whyrl.trainer.models.embedding import E5
from whyrl.trainer.models.hardware import pick_device
from whyrl.trainer.models.loading import ModelSource, find_model, vocabulary_difference
from whyrl.trainer.rollout.chat import Chat
from whyrl.trainer.rollout.episode import Episode
from whyrl.trainer.rollout.runner import EpisodeConfig
from whyrl.trainer.verifier.judge import Judge, open_judge
from whyrl.trainer.verifier.local import LocalScorer
from whyrl.trainer.vllm.teacher import ServedTeacher

EXCHANGE = [
    {"role": "user", "content": "1+2"},
    {"role": "assistant", "content": "3"},
    {"role": "user", "content": "4+5"},
]


def find_teacher(recipe: Recipe, key: str, student: Chat, longest: int, tools: Sequence[Schema] = ()) -> ModelSource:
    """`key` is `name` or `stands_in_for`. `longest` is the most tokens that an episode can have."""
    settings = recipe.teacher
    source = find_model(getattr(settings, key), settings.revision if key == "name" else "main")
    teacher = Chat.of(source, "", student.system_prompt, student.options)
    problem = other_vocabulary(student, teacher) or other_template(student, teacher) or other_stop(student, teacher)
    if not problem and tools:
        problem = other_template(student.with_tools([*tools]), teacher.with_tools([*tools]))
    if not problem and source.context_length and source.context_length < longest:
        problem = (
            f"reads at most {source.context_length:,} tokens, and an episode can have {longest:,}. "
            f"Lower `rollout.{'max_context' if recipe.task.multi_turn else 'max_tokens'}`."
        )
    if problem:
        raise InputError(f"teacher.{key}: `{source.name}` {problem}")
    return source


def other_vocabulary(student: Chat, teacher: Chat) -> str:
    difference = vocabulary_difference(student.tokenizer, teacher.tokenizer)
    return difference and f"has another vocabulary ({difference}). Choose a teacher of the student's family."


def other_template(student: Chat, teacher: Chat) -> str:
    messages = EXCHANGE if student.template and teacher.template else EXCHANGE[:1]
    ours, theirs = (student.decode(chat.prompt_ids(messages)) for chat in (student, teacher))
    if ours == theirs:
        return ""
    return (
        "has another chat template, so it would judge prompts that it was never trained on.\n"
        f"  student: {ours!r:.300}\n  teacher: {theirs!r:.300}\n"
        "Set `model.chat_template` to the teacher's template, or `task.system_prompt` if only that differs."
    )


def other_stop(student: Chat, teacher: Chat) -> str:
    """The teacher would punish every stop of the student's, or teach one that the sampler does not stop at."""
    ours, theirs = (
        chat.tokenizer.eos_token_id if (id := chat.end_of_turn()) is None else id for chat in (student, teacher)
    )
    if ours == theirs:
        return ""
    return (
        f"ends a reply with {teacher.decode([theirs])!r}, and the student with {student.decode([ours])!r}. "
        "Give the student's tokenizer the teacher's `eos_token`."
    )


@dataclass
class RunSetup:
    recipe: Recipe
    source: ModelSource
    chat: Chat
    scorer: Scorer
    problems: list[Problem]  # empty in SFT
    examples: list[Episode]  # for SFT, as the algorithm or as a warm start
    eval_sets: dict[str, list[Problem]]
    env_factory: EnvFactory
    env_info: EnvInfo
    longest_prompt: int  # in tokens, in training or in an evaluation
    longest_training_prompt: int
    teacher: ModelSource | None = None  # to be loaded beside the student
    verifier: Judge | None = None
    neutral: list[list[int]] = field(default_factory=list)  # the texts on which drift is measured
    served_teacher: ServedTeacher | None = None
    served_contexts: list[int] = field(default_factory=list)  # the longest episode that each server in use can take
    eval_scorers: dict[str, Scorer] = field(default_factory=dict)  # of the sets that the training reward does not score
    graders: dict[str, str] = field(init=False)  # each reward's and eval grader's fingerprint, taken as it was loaded
    imports: dict[str, str | None] = field(init=False)  # the same for the modules that they and the environment import

    def __post_init__(self) -> None:
        recipe = self.recipe
        specs = (recipe.reward.correctness, *recipe.reward.auxiliary, *map(recipe.grader_of, recipe.eval_sets))
        self.graders = {spec: fingerprint(spec) for spec in specs}
        self.imports = {spec: imports_fingerprint(spec) for spec in (*specs, recipe.task.env)}

    @property
    def rules(self) -> EpisodeConfig:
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
        """The models whose weights are loaded here, by their tables in the recipe."""
        scorer = self.verifier and self.verifier.scorer
        verifier = scorer.source if isinstance(scorer, LocalScorer) else None
        roles = {"model": self.source, "teacher": self.teacher, "verifier": verifier}
        return {role: source for role, source in roles.items() if source}

    @property
    def longest_reply(self) -> int | None:
        """What the shortest context leaves after the longest prompt: the model's, its teacher's or a server's."""
        contexts = [source.context_length for source in (self.source, self.teacher) if source and source.context_length]
        contexts += self.served_contexts
        return min(contexts) - self.longest_prompt if contexts else None

    @property
    def longest_episode(self) -> int:
        """In training."""
        return self.longest_after(self.longest_training_prompt)

    def longest_after(self, prompt_tokens: int) -> int:
        """The most tokens that an episode with such a prompt can have; 0 if nothing limits it."""
        if self.recipe.task.multi_turn:
            return 0 if math.isinf(limit := self.rules.max_context) else int(limit)
        return prompt_tokens + self.recipe.rollout.max_tokens

    def tell_rewards(self, steps_done: int, drawn: int) -> None:
        """Users' reward functions may follow a schedule, or use the global generators. Both must survive a resume."""
        for scorer in (self.scorer, *self.eval_scorers.values()):
            scorer.state = TrainerState(steps_done, self.recipe.train.steps, drawn / max(1, len(self.problems)))
            scorer.pop_metrics()  # what they logged during an evaluation belongs to no step
        set_seed(derive_seed(self.recipe.seed, steps_done) % 2**32)

    def logged_by_rewards(self) -> dict[str, float]:
        return {f"custom/{name}": value for name, value in self.scorer.pop_metrics().items()}


def build_setup(recipe: Recipe, training: bool = True, commits: Mapping[str, str] | None = None) -> RunSetup:
    """Without `training`, there are only the eval sets. `commits` stand in for the revisions of their tables."""
    pinned = with_changes(recipe, {f"{role}.revision": commit for role, commit in (commits or {}).items()})
    is_sft = recipe.algorithm.is_supervised
    pick_device(recipe.model.device)
    gym = load_env_factory(recipe, E5)
    problems = read_problems(recipe, gym, recipe.task.train, "train") if training and not is_sft else []
    eval_sets = {
        name: read_problems(recipe, gym, data, "test", recipe.grader_of(name))[: recipe.eval.limit or None]
        for name, data in recipe.eval_sets.items()
    }
    every = [*problems, *(problem for items in eval_sets.values() for problem in items)]
    rehearsal = dry_run(recipe, gym, every[0]) if recipe.task.multi_turn and every else EnvInfo()
    scorer = load_scorer(recipe.reward, recipe.task.extract, rehearsal.behaviours)
    given = ["answer", "messages"] if recipe.task.multi_turn else ["answer"]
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
        as_example(each, number, chat.with_tools(each.tools or rehearsal.tools), source)
        for number, each in enumerate(demonstrations)
    ]
    # SFT with no eval set has no prompts, and a server still needs room.
    longest = max(lengths, default=2), max(lengths[: len(problems)], default=2)
    setup = RunSetup(recipe, source, chat, scorer, problems, examples, eval_sets, gym, rehearsal, *longest)
    setup.eval_scorers = eval_scorers
    if training and recipe.teacher.name:
        teacher = find_teacher(pinned, "name", chat, setup.longest_episode, rehearsal.tools)
        if recipe.teacher.url:
            setup.served_teacher = ServedTeacher(teacher, recipe, setup.longest_episode)
            setup.served_contexts.append(setup.served_teacher.context)
        else:
            setup.teacher = teacher
    if training and recipe.drift.every:
        setup.neutral = neutral_tokens(recipe.drift.data, source.tokenizer, recipe.drift.tokens, source.context_length)
    if training and recipe.verifier.name:
        setup.verifier = open_judge(pinned, [*(each.name for each in scorer.auxiliaries), *recipe.reward.weights])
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


def as_example(demonstration: Demonstration, number: int, chat: Chat, source: ModelSource) -> Episode:
    with error_context(demonstration.place):
        segments = chat.demonstration(demonstration.messages)
        check_context_length(max(len(segment.ids) for segment in segments), 0, source)
    *prompt, reply = demonstration.messages
    return Episode(Problem(str(number), prompt, None, place=demonstration.place), number, segments, reply["content"])


def read_problems(recipe: Recipe, gym: EnvFactory, data: str, split: str, grader: str = "") -> list[Problem]:
    """Read the references in the form that `grader` needs, which is the training reward by default."""
    grader = grader or recipe.reward.correctness
    if gym.read:
        return gym.read(data, split)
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
    """Nothing is ever cut to fit: a shortened prompt is another question."""
    if source.context_length and length + max_tokens > source.context_length:
        more, cure = (f" and up to {max_tokens:,} more", ", or lower `rollout.max_tokens`") if max_tokens else ("", "")
        raise InputError(
            f"{length:,} tokens{more} do not fit the model's context of {source.context_length:,}. "
            f"Shorten or remove the row{cure}."
        )


@contextmanager
def error_context(place: str) -> Iterator[None]:
    try:
        yield
    except InputError as error:
        raise InputError(f"{place}: {error}") from None
