"""TRL's environment protocol: `reset` opens an episode, public methods are tools, and `get_reward` scores it."""

import inspect
import random
import threading
import weakref
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from copy import deepcopy
from functools import cached_property, wraps
from typing import Any

import numpy as np

from whyrl.envs.environment import Environment, Unscored
from whyrl.envs.fields import Message
from whyrl.envs.problems import Problem
from whyrl.envs.sources import read_source
from whyrl.envs.tools import Schema, Toolbox
from whyrl.errors import InputError
from whyrl.files.masking import mask
from whyrl.recipe.sections import TaskConfig
from whyrl.rewards.deadline import await_result

DescribeTool = Callable[[Callable[..., Any]], Schema]
RESETS, MAX_RESETS = "resets:", 1_000_000
DRAW = "whyrl:reset"  # This column tells the rows of `resets:N` apart, which would otherwise count as repeats.
RESET_PATIENCE = 60.0  # After these seconds, a `reset` is taken to hang and the others stop waiting for it.


class TrlFactory:
    """This stands for TRL's `environment_factory`. As there, an instance is built once and reset for each episode."""

    resetting = threading.Lock()  # All factories share it, as they do the generators.

    def __init__(self, name: str, factories: Any, describe_tool: DescribeTool | None, is_read: bool) -> None:
        self.name, self.describe_tool = name, describe_tool
        self.is_read = is_read  # A reward function may read an instance after its episode.
        self.factories = dict(factories) if isinstance(factories, Mapping) else {None: factories}
        self.idle: dict[Any, list[Any]] = {kind: [] for kind in self.factories}

    def __call__(self, problem: Problem) -> "TrlEnvironment":
        return TrlEnvironment(problem, self)

    @contextmanager
    def seeded(self, seed: int) -> Iterator[None]:
        """Seed the global generators for one `reset` at a time, which TRL also calls one at a time."""
        if not (lock := self.resetting).acquire(timeout=RESET_PATIENCE):
            lock = TrlFactory.resetting = threading.Lock()
            lock.acquire()
        states = random.getstate(), np.random.get_state()
        try:
            random.seed(seed)
            np.random.seed(seed % 2**32)
            yield
        finally:
            random.setstate(states[0])
            np.random.set_state(states[1])
            lock.release()


class TrlEnvironment(Environment):
    """An episode keeps this until its rewards are computed, since reward functions may read the instance."""

    def __init__(self, problem: Problem, factory: TrlFactory) -> None:
        super().__init__(problem)
        self.factory, self.seed = factory, 0
        self.row = {"prompt": problem.prompt, **problem.columns} if problem.prompt else dict(problem.columns)
        self.row.pop(DRAW, None)
        self.kind = None if None in factory.factories else self.row.pop("environment", "")
        if self.kind not in factory.factories:
            known = ", ".join(map(str, factory.factories))
            raise InputError(f"The row's `environment` column is {self.kind!r:.60}, and must be one of {known}.")
        self.calls_under_way = 0

    @cached_property
    def instance(self) -> Any:
        try:
            instance = self.factory.idle[self.kind].pop()
        except IndexError:
            with self.factory.seeded(self.seed + 1):  # It must not draw from the generators during another's `reset`.
                instance = self.factory.factories[self.kind]()
        if not callable(getattr(instance, "reset", None)):
            raise InputError(f"It makes a {type(instance).__name__}, which has no `reset` method. Add one.")
        return instance

    @property
    def has_reward(self) -> bool:
        return callable(getattr(self.instance, "get_reward", None))

    def tools(self) -> Sequence[Callable[..., Any]]:
        # The members of the class are listed, since listing the instance's would evaluate its properties.
        names = [name for name, _ in inspect.getmembers(type(self.instance), inspect.isfunction)]
        public = [name for name in names if name not in ("reset", "get_reward") and not name.startswith("_")]
        return [getattr(self.instance, name) for name in public]

    def toolbox(self, timeout: float, max_chars: int) -> Toolbox:
        tools = self.tools()
        toolbox = TrlToolbox(list(map(self.as_tool, tools)), timeout, max_chars)
        if describe := self.factory.describe_tool:
            for index, tool in enumerate(tools):
                with suppress(Exception):  # transformers insists on a full docstring, and whyrl's own schema does not.
                    toolbox.schemas[index] = describe(tool)
        return toolbox

    def as_tool(self, method: Callable[..., Any]) -> Callable[..., str]:
        @wraps(method)
        def tool(**arguments: Any) -> str:
            self.calls_under_way += 1
            try:
                result = await_result(method(**arguments))  # Every async tool runs on one loop, as in TRL.
            finally:
                self.calls_under_way -= 1
            return text_of(result) if is_content(result) else str(result)

        return tool

    def start(self) -> list[Message]:
        instance, prompt = self.instance, self.problem.prompt
        with self.factory.seeded(self.seed):
            observation = await_result(instance.reset(**deepcopy(self.row)))
        if not (observation is None or isinstance(observation, str) or is_content(observation)):
            raise InputError(f"Its `reset` returned {observation!r:.60}. Return text, or None.")
        *earlier, last = [{"role": "user", "content": prompt}] if isinstance(prompt, str) else prompt
        added = observation if isinstance(observation, str) else text_of(observation or [])
        if not (earlier or last["content"] or added):
            raise InputError("Its `reset` returns no text, and the row has no `prompt`. Set `task.prompt_column`.")
        return [*earlier, last | {"content": last["content"] + added}]

    def reward(self, messages: list[Message]) -> float | None:
        return await_result(self.instance.get_reward())

    def release(self) -> None:
        """Let a later episode reuse the instance once nothing can read it, unless a tool of it is still running."""
        if not self.calls_under_way:
            give_back = weakref.finalize(self, self.factory.idle[self.kind].append, self.instance)
            if not self.factory.is_read:
                give_back()


class TrlToolbox(Toolbox):
    def describe_failure(self, failure: BaseException) -> str:
        return str({"error": mask(str(failure))})


def is_content(value: Any) -> bool:
    """Return whether the value is a list of content blocks, such as `{"type": "text", "text": "..."}`."""
    return isinstance(value, list) and bool(value) and all(isinstance(each, dict) and "type" in each for each in value)


def text_of(blocks: list[dict[str, Any]]) -> str:
    if any(block["type"] != "text" for block in blocks):
        raise Unscored("It gave an image or another block that is not text, and whyrl trains only on text.")
    return "".join(block["text"] for block in blocks)


def is_trl_factory(value: Any) -> bool:
    """Return whether TRL would take the value: a class with `reset`, a function of no arguments, or a dict of them."""
    if isinstance(value, Mapping):
        return bool(value) and all(map(is_trl_factory, value.values()))
    if inspect.isclass(value):
        return callable(getattr(value, "reset", None))
    try:
        inspect.signature(value).bind()
    except (TypeError, ValueError):
        return False
    return True


def new_toolbox(environment: Environment, timeout: float, max_chars: int) -> Toolbox:
    if isinstance(environment, TrlEnvironment):
        return environment.toolbox(timeout, max_chars)
    return Toolbox(environment.tools(), timeout, max_chars)


def read_rows(task: TaskConfig, source: str, split: str) -> list[Problem] | None:
    """Read `resets:N` or rows with no `prompt`, whose whole prompt comes from `reset`. Return None for other data."""
    if source.startswith(RESETS):
        count = source.removeprefix(RESETS)
        if not (count.isdecimal() and len(count) < 9 and 0 < int(count) <= MAX_RESETS):
            raise InputError(f"{source}: write `{RESETS}N`, with N from 1 to {MAX_RESETS:,}.")
        ids = (f"{split}-{number}" for number in range(1, int(count) + 1))
        return [Problem(id, "", None, {DRAW: id}, f"{source}, {id}") for id in ids]
    if task.prompt_column or task.prompt_template:
        return None
    rows = read_source(source, split)
    if "prompt" in (names := dict.fromkeys(name for row in rows for name in row.values)):
        return None
    problems = []
    for number, row in enumerate(rows, 1):
        answer = row.values.get(task.answer_column or "answer")
        answer = str(answer) if isinstance(answer, str | int | float) else None
        columns = {name: row.values.get(name) for name in names}
        problems.append(Problem(f"{split}-{number}", "", answer, columns, f"{source}, {row.place}"))
    return problems
