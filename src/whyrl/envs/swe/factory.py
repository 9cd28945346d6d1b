"""The factory of SWE environments checks the sandbox and the tasks' rows, and holds what episodes share."""

import hashlib
import json
import sys
from functools import partial

from whyrl.envs import Problem, Unscored
from whyrl.envs.environment import EnvFactory
from whyrl.envs.sandbox import Sandbox
from whyrl.envs.sandbox.containers import run_engine
from whyrl.envs.sandbox.images import ImagePuller
from whyrl.envs.swe.commands import command_of
from whyrl.envs.swe.environment import SweEnvironment, SweResources
from whyrl.envs.swe.grader import PatchGrader
from whyrl.envs.swe.preparation import prepare_tasks
from whyrl.envs.swe.repositories import find_clone
from whyrl.envs.swe.tasks import as_task, read_problems
from whyrl.errors import InputError
from whyrl.recipe.schema import Recipe
from whyrl.recipe.sections import SweConfig

GRADING_SETTINGS = {"sandbox", "test_timeout", "memory_mb", "disk_mb", "processes"}


def swe_factory(recipe: Recipe) -> EnvFactory:
    settings = recipe.swe
    require_sandbox(settings)
    sources = [*recipe.data_paths, settings.repos]
    # The sandbox must be the one to stop a command, so that the model is shown what it printed until then.
    timeout = 0.9 * recipe.rollout.tool_timeout
    grader, puller = PatchGrader(settings.test_timeout), ImagePuller(settings.sandbox, settings.pull_timeout)
    shared = SweResources(settings, timeout, [path for path in sources if path], grader, puller)
    grading = json.dumps(settings.model_dump(include=GRADING_SETTINGS)).encode()
    identity = f"swe {hashlib.sha256(grading).hexdigest()[:12]}"
    if not all(data.startswith("builtin:") for data in recipe.eval_sets.values()):
        identity += " upstream-commands"  # Scores that were stored without this ran other tests.
    read, prepare = partial(read_and_check_tasks, settings), partial(prepare_tasks, shared, recipe.rollout.concurrency)
    return EnvFactory(partial(SweEnvironment, shared), identity, read, prepare)


def require_sandbox(settings: SweConfig) -> None:
    try:
        if settings.sandbox != "bubblewrap":
            run_engine(settings.sandbox, "info", fix="Start its service, and check that your user may use it.")
            return
        with Sandbox(python=settings.python or sys.executable) as sandbox:
            if sandbox.run("git --version && tar --version").status:
                raise Unscored("The sandbox needs the system's git and tar. Run `sudo apt-get install git tar`.")
    except Unscored as error:
        raise InputError(str(error)) from None


def read_and_check_tasks(settings: SweConfig, source: str, split: str) -> list[Problem]:
    """Read the tasks, and report a missing clone or pytest now rather than as unscored episodes hours later."""
    problems, needs_pytest = read_problems(source, split), None
    for problem in problems:
        task = as_task(problem.columns)
        try:
            if settings.sandbox == "bubblewrap" and not task.files:
                find_clone(task, settings)
            elif settings.sandbox != "bubblewrap" and task.files and not task.image:
                raise Unscored('It has `files` and no `image`. Name one, or set `swe.sandbox` to "bubblewrap".')
        except Unscored as error:
            raise InputError(f"{problem.place}: {error}") from None
        if command_of(task).framework == "pytest" and not task.repo.endswith("/pytest"):
            needs_pytest = needs_pytest or problem
    if needs_pytest and settings.sandbox == "bubblewrap":
        with Sandbox(python=(python := settings.python or sys.executable)) as sandbox:
            if sandbox.run("python3 -c 'import pytest'").status:
                raise InputError(
                    f"{needs_pytest.place}: its tests need pytest. Run `{python} -m pip install pytest`, or set "
                    "`swe.python` to a Python that has it."
                )
    return problems
