"""Load the environment that `verifiers:NAME` names, and read its tasks as problems."""

import hashlib
import importlib
import json
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from copy import deepcopy
from functools import partial, reduce
from importlib.metadata import version
from itertools import islice
from pathlib import Path
from typing import Any

import verifiers.v1 as vf
from pydantic import ValidationError
from verifiers.v1.utils import loaders

from whyrl.envs.environment import EnvFactory
from whyrl.envs.fields import Message, as_messages
from whyrl.envs.problems import Problem
from whyrl.envs.verifiers import confinement
from whyrl.envs.verifiers.agent import VerifiersAgent
from whyrl.envs.verifiers.runtime import Timeouts
from whyrl.errors import InputError, how_to_install
from whyrl.files.user_code import describe, imports_fingerprint
from whyrl.recipe.load import merge
from whyrl.recipe.schema import Recipe
from whyrl.recipe.sections import VERIFIERS, taskset_name

VERSION = "0.4.0"
MAX_ENDLESS, MAX_TASKS = 2_000, 1_000_000  # An endless task set gives this many tasks, and no other may have more.
HELD_OUT_SHARE = 10  # One task in so many is held out.
NO_LIMIT = 1e6  # seconds


def verifiers_factory(recipe: Recipe) -> EnvFactory:
    spec, settings = recipe.task.env, recipe.task.env_config
    if (installed := version("verifiers")) != VERSION:
        raise InputError(
            f"whyrl can confine verifiers {VERSION}, and this is {installed}. {how_to_install('verifiers')}"
        )
    confinement.confine()
    allowed = confinement.Permissions(set(confinement.addresses_in(settings)), recipe.task.host_tools)
    name = f"{VERIFIERS}{taskset_name(spec)}"
    with explained(name):
        module = import_taskset(spec)
        environment = vf.load_environment(confinement.with_sandbox(environment_config(taskset_name(spec), settings)))
        confinement.check_environment(environment, allowed)
    limits = Timeouts(recipe.rollout.tool_timeout, recipe.reward.function_timeout or NO_LIMIT)
    agent = VerifiersAgent(name, environment, allowed, limits, recipe.reward.correctness == "env")
    identity = json.dumps([name, VERSION, imports_fingerprint(f"{module}:_"), settings], sort_keys=True, default=str)
    return EnvFactory(agent, hashlib.sha256(identity.encode()).hexdigest()[:16], partial(read_tasks, agent))


@contextmanager
def explained(name: str) -> Iterator[None]:
    try:
        yield
    except InputError as error:
        raise InputError(f"{name}: {error}") from None
    except ValidationError as error:
        wrong = "; ".join(f"{'.'.join(map(str, each['loc']))}: {each['msg']}" for each in error.errors())
        raise InputError(f"{name} refuses its settings, which are in `task.env_config`: {wrong}.") from None
    except (Exception, SystemExit) as error:
        raise InputError(f"{name} fails to load: {describe(error)}.") from error


def import_taskset(spec: str) -> str:
    """Import an installed task set, or one in a file, and return its module's name. Nothing is ever installed."""
    name, file = taskset_name(spec), Path(spec.removeprefix(VERIFIERS))
    if is_file := file.suffix == ".py":
        if not file.is_file():
            raise InputError(f"There is no file {file}. Paths are relative to the recipe.")
        if str(file.parent) not in sys.path:
            sys.path.append(str(file.parent))
        importlib.invalidate_caches()
    try:
        module = loaders.import_taskset(name)
    except ModuleNotFoundError as error:
        missing = getattr(error.__cause__, "name", None) or error.name
        raise InputError(f"The module `{missing}` is not installed. Install its package, or name a .py file.") from None
    if is_file and not file.samefile(module.__file__ or "/"):
        raise InputError(f"Another module is called `{name}`: {module.__file__}. Rename {file.name}.")
    if not hasattr(module, "__all__") and hasattr(module, "load_environment"):
        raise InputError(f"It is written for an earlier verifiers. Version {VERSION} needs a `Taskset` in `__all__`.")
    return module.__name__


def environment_config(name: str, settings: dict[str, Any]) -> vf.EnvConfig:
    settings = deepcopy(settings)
    for dotted in [key for key in settings if "." in key]:  # `--set` leaves these.
        nested = reduce(lambda value, key: {key: value}, reversed(dotted.split(".")), settings.pop(dotted))
        settings = merge(settings, nested)
    if pinned := [role for role, table in settings.items() if isinstance(table, dict) and "runtime" in table]:
        raise InputError(f"`task.env_config.{pinned[0]}.runtime` cannot be set: the runtime is whyrl's sandbox.")
    return loaders.resolve_env_config(settings | {"taskset": {**settings.get("taskset", {}), "id": name}})


def read_tasks(agent: VerifiersAgent, source: str, split: str) -> list[Problem]:
    """Read `verifiers:NAME`, whose `test` split is a fixed tenth, or all of `verifiers:NAME:KEY=VALUE,...`."""
    if source != agent.name and not source.startswith(f"{agent.name}:"):
        raise InputError(f"{source}: this environment runs only its own tasks. Write `{agent.name}`.")
    pairs = [pair.partition("=") for pair in source[len(agent.name) + 1 :].split(",") if pair]
    if not all(equals for _, equals, _ in pairs):
        raise InputError(f"{source}: write the task set's settings as `{agent.name}:KEY=VALUE,KEY=VALUE`.")
    if any(key.strip() == "id" for key, _, _ in pairs):
        raise InputError(f"{source}: `id` would load another task set. Name that one in `env`.")
    with explained(source):
        taskset = agent.environment.taskset
        if pairs:
            settings = dict(taskset.config) | {key.strip(): value.strip() for key, _, value in pairs}
            taskset = loaders.load_taskset(type(taskset.config).model_validate(settings))
        tasks = list(islice(taskset, MAX_TASKS + 1 if taskset.bounded else MAX_ENDLESS))
        if len(tasks) > MAX_TASKS:
            raise InputError(f"It has over {MAX_TASKS:,} tasks. Choose fewer with its settings.")
        problems = []
        for task in tasks:
            confinement.check_task(task, agent.allowed)
            problems.append(problem := as_problem(task, source))
            agent.tasks[problem.id] = task
    chosen = problems if pairs else held_out(problems, split == "test")
    if not chosen:
        raise InputError(f"{source} has {len(problems)} tasks, which leaves none for the `{split}` split.")
    return chosen


def as_problem(task: vf.Task, source: str) -> Problem:
    data = task.data.model_dump(mode="json")
    prompt: str | list[Message] = data["prompt"] or ""
    columns = {key: value for key, value in data.items() if key not in vf.TaskData.model_fields}
    columns |= {key: data[key] for key in ("name", "description", "system_prompt") if data[key]}
    answer = columns.get("answer")
    return Problem(
        f"{task.data.id or task.data.name or task.data.idx}-{task.hash[:8]}",
        prompt if isinstance(prompt, str) else as_messages(prompt, "user"),
        str(answer) if isinstance(answer, str | int | float) else None,
        columns,
        f"{source}, task {task.data.idx}",
    )


def held_out(problems: list[Problem], is_test: bool) -> list[Problem]:
    """Split by a hash of the prompt, so that a repeated one stays on one side. Tasks that all share one go by id."""
    prompts = [json.dumps(problem.prompt) for problem in problems]
    keys = prompts if len(set(prompts)) > 1 else [problem.id for problem in problems]
    marks = [int.from_bytes(hashlib.sha256(key.encode()).digest()[:8]) % HELD_OUT_SHARE == 0 for key in keys]
    return [problem for problem, is_held_out in zip(problems, marks, strict=True) if is_held_out == is_test]
