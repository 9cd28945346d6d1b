"""Everything that a run needs but the weights. Whatever can be wrong with it is raised here, in seconds."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field

from transformers import set_seed

from whyrl.envs.problems import Problem, load_demonstrations, load_problems
from whyrl.errors import InputError
from whyrl.models.hardware import pick_device
from whyrl.models.loading import ModelSource, find_model
from whyrl.recipe.schema import Recipe
from whyrl.rewards.scoring import Scorer, TrainerState, load_scorer
from whyrl.rollout.chat import Chat
from whyrl.rollout.episode import Episode
from whyrl.rollout.seeds import derive_seed
from whyrl.training.hashes import grader_name


@dataclass
class Setup:
    recipe: Recipe
    source: ModelSource
    chat: Chat
    scorer: Scorer
    problems: list[Problem]  # empty in SFT
    examples: list[Episode]  # for SFT, as the algorithm or as a warm start
    eval_sets: dict[str, list[Problem]]
    graders: dict[str, str] = field(init=False)  # each reward's fingerprint, taken as it was loaded

    def __post_init__(self) -> None:
        self.graders = {
            spec: grader_name(spec) for spec in (self.recipe.reward.correctness, *self.recipe.reward.auxiliary)
        }

    @property
    def longest_reply(self) -> int | None:
        """What the model's context leaves after the longest prompt."""
        problems = [*self.problems, *(problem for items in self.eval_sets.values() for problem in items)]
        longest = max(len(self.chat.prompt_ids(problem.prompt)) for problem in problems)
        return self.source.context_length and self.source.context_length - longest

    def tell_rewards(self, steps_done: int, drawn: int) -> None:
        """Users' reward functions may follow a schedule, or use the global generators. Both must survive a resume."""
        self.scorer.state = TrainerState(steps_done, self.recipe.train.steps, drawn / max(1, len(self.problems)))
        self.scorer.pop_metrics()  # what they logged during an evaluation belongs to no step
        set_seed(derive_seed(self.recipe.seed, steps_done) % 2**32)

    def logged_by_rewards(self) -> dict[str, float]:
        return {f"custom/{name}": value for name, value in self.scorer.pop_metrics().items()}


def prepare(recipe: Recipe) -> Setup:
    is_sft = recipe.algorithm.name == "sft"
    pick_device(recipe.model.device)
    scorer = load_scorer(recipe.reward, recipe.task.extract)
    problems = [] if is_sft else read_problems(recipe, recipe.task.train, "train")
    eval_sets = {
        name: read_problems(recipe, data, "test")[: recipe.eval.limit or None]
        for name, data in recipe.eval_sets.items()
    }
    if problems:
        scorer.require_columns(["answer", *problems[0].columns])
    for items in eval_sets.values():
        scorer.require_columns(["answer", *items[0].columns], auxiliary=False)
    sft_data = recipe.task.train if is_sft else recipe.warm_start.data
    demonstrations = load_demonstrations(sft_data) if sft_data else []

    source = find_model(recipe.model.name, recipe.model.revision)
    chat = Chat.of(source, recipe.model.chat_template, recipe.task.system_prompt, recipe.model.template_options)
    for problem in [*problems, *(problem for items in eval_sets.values() for problem in items)]:
        with blaming(problem.place):
            check_fit(len(chat.prompt_ids(problem.prompt)), recipe.rollout.max_tokens, source)
    examples = []
    for number, demonstration in enumerate(demonstrations):
        with blaming(demonstration.place):
            segments = chat.demonstration(demonstration.messages)
            check_fit(max(len(segment.ids) for segment in segments), 0, source)
        *prompt, reply = demonstration.messages
        problem = Problem(str(number), prompt, None, place=demonstration.place)
        examples.append(Episode(problem, number, segments, reply["content"]))
    return Setup(recipe, source, chat, scorer, problems, examples, eval_sets)


def read_problems(recipe: Recipe, data: str, split: str) -> list[Problem]:
    return load_problems(
        data,
        prompt_column=recipe.task.prompt_column,
        answer_column=recipe.task.answer_column,
        need_answer=recipe.reward.correctness in ("math", "text"),
        split=split,
    )


def check_fit(length: int, max_tokens: int, source: ModelSource) -> None:
    """Nothing is ever cut to fit: a shortened prompt is another question."""
    if source.context_length and length + max_tokens > source.context_length:
        more, cure = (f" and up to {max_tokens:,} more", ", or lower `rollout.max_tokens`") if max_tokens else ("", "")
        raise InputError(
            f"{length:,} tokens{more} do not fit the model's context of {source.context_length:,}. "
            f"Shorten or remove the row{cure}."
        )


@contextmanager
def blaming(place: str) -> Iterator[None]:
    try:
        yield
    except InputError as error:
        raise InputError(f"{place}: {error}") from None
