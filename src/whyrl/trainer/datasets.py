"""A run's sources and eval sets are read here, each with the environment and the column settings that apply to it."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace

from transformers.utils import get_json_schema

from whyrl.envs.environment import EnvFactory
from whyrl.envs.problems import Demonstration, Problem, load_demonstrations, load_problems
from whyrl.envs.reasoning_gym.tasks import TASK
from whyrl.envs.registry import load_env_factory
from whyrl.errors import InputError
from whyrl.formatting import counted
from whyrl.recipe.schema import Recipe
from whyrl.recipe.sections import GYM, is_gym
from whyrl.trainer.models.embedding import E5


@dataclass(frozen=True)
class Datasets:
    """The keys of `train` and `factories` are sources' names. The empty one is the recipe's own."""

    train: dict[str, list[Problem]]
    eval_sets: dict[str, list[Problem]]
    factories: dict[str, EnvFactory]

    def problems_of(self, source: str) -> list[Problem]:
        """Return every problem that runs under the settings of `source`, beginning with those that are trained on."""
        held_out = (problem for items in self.eval_sets.values() for problem in items if problem.source == source)
        return [*self.train.get(source, []), *held_out]


def read_datasets(recipe: Recipe, training: bool) -> Datasets:
    factories, train, eval_sets = load_factories(recipe), {}, {}
    for name, data in recipe.training_data.items() if training and not recipe.algorithm.is_supervised else ():
        train[name] = of_source(name, read_problems(recipe.for_source(name), factories[name], data, "train"))
    for name, data in recipe.eval_sets.items():
        source = name if name in recipe.sources else ""
        items = read_problems(recipe.for_eval_set(name), factories[source], data, "test", recipe.grader_of(name))
        eval_sets[name] = of_source(source, items[: recipe.eval.limit or None])
    return Datasets(train, eval_sets, factories)


def gym_notices(recipe: Recipe) -> Iterator[str]:
    """Yield a line for each source in which reasoning-gym's scorer takes the place of an environment's reward."""
    for name, data in recipe.training_data.items():
        own = recipe.for_source(name)
        if own.task.multi_turn and own.reward.correctness == GYM:
            yield (
                f"{data} is scored by {GYM}, not by the environment. "
                f"For the environment's reward, set {_reward_key(name)} to env."
            )


def require_gym_graders(recipe: Recipe, data: Datasets) -> None:
    """Refuse a file of reasoning-gym's rows that the default `math` grader would score, since it misjudges them."""
    for name, problems in data.train.items():
        path = recipe.training_data[name]
        is_chosen = is_gym(path) or bool(name and recipe.sources[name].reward)
        if recipe.for_source(name).reward.correctness == "math" and TASK in problems[0].columns and not is_chosen:
            raise InputError(f"{path} has {GYM}'s rows, but `math` scores them. Set {_reward_key(name)} to {GYM}.")
    for name, problems in data.eval_sets.items():
        if recipe.grader_of(name) == "math" and TASK in problems[0].columns and not recipe.named_grader(name):
            path = recipe.eval_sets[name]
            raise InputError(f"{path} has {GYM}'s rows, but `math` scores them. Set `eval.grader` to {GYM}.")


def _reward_key(source: str) -> str:
    return "the source's `reward`" if source else "`reward.correctness`"


def of_source(name: str, problems: list[Problem]) -> list[Problem]:
    return [replace(problem, source=name) for problem in problems] if name else problems


def load_factories(recipe: Recipe) -> dict[str, EnvFactory]:
    """Load each source's environment. Sources with the same settings share one, and so an index or a server."""
    loaded: dict[str, EnvFactory] = {}
    factories: dict[str, EnvFactory] = {}
    for name in (*recipe.sources, ""):
        own = recipe.for_source(name)
        if not name and recipe.sources and recipe.eval_sets.keys() <= recipe.sources.keys():  # Nothing runs in it.
            factories[name] = next(iter(factories.values()))
            continue
        if (key := repr((own.task, own.reward.correctness == "env"))) not in loaded:
            with naming_source(name):
                loaded[key] = load_env_factory(own, E5, get_json_schema)
        factories[name] = loaded[key]
    return factories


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


def read_demonstrations(recipe: Recipe) -> dict[str, list[Demonstration]]:
    """Return the examples of SFT or of the warm start, by the name of their source."""
    files = recipe.training_data if recipe.algorithm.is_supervised else {"": recipe.warm_start.data}
    return {
        name: load_demonstrations(
            data, prompt_template=(recipe.for_source(name) if name else recipe).task.prompt_template
        )
        for name, data in files.items()
        if data
    }


def within_limit(recipe: Recipe, source: str, lengths: list[int], progress: Callable[[str], None]) -> list[bool]:
    """Return whether each prompt of a source is short enough to train on, and report those that are not."""
    limit, data = recipe.task.max_prompt_tokens, recipe.training_data[source]
    fits = [not limit or length <= limit for length in lengths]
    if not any(fits):
        raise InputError(
            f"{data}: no prompt is within `task.max_prompt_tokens` ({limit:,}). The shortest has {min(lengths):,}."
        )
    if not all(fits):
        progress(
            f"Left out {fits.count(False):,} of {counted(len(fits), 'row')} of {data}: over {limit:,} prompt tokens"
        )
    return fits


@contextmanager
def naming_source(name: str) -> Iterator[None]:
    try:
        yield
    except InputError as error:
        if not name:
            raise
        raise type(error)(f"In the source `{name}`: {error}") from error
