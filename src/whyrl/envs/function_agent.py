"""A plain function, sync or async, that calls the policy with the `openai` client."""

import asyncio
import inspect
from collections.abc import Callable, Mapping
from concurrent.futures import Future
from copy import deepcopy
from functools import partial
from typing import TYPE_CHECKING, Any

from whyrl.envs.agent import Agent, AgentOutcome, run_on_loop, run_on_thread
from whyrl.envs.endpoint.response import MODEL
from whyrl.envs.environment import as_score, to_json_types
from whyrl.envs.fields import as_messages
from whyrl.envs.problems import Problem
from whyrl.errors import InputError, did_you_mean, require

if TYPE_CHECKING:
    from whyrl.envs.endpoint.session import Session


def takes_endpoint(function: Any) -> bool:
    """Return whether a function asks for a way to call the policy, which makes it an agent."""
    try:
        names = set(inspect.signature(function).parameters)
    except (TypeError, ValueError):
        return False
    if isinstance(function, partial):  # A TRL factory may bind a client or an address of its own.
        names -= function.keywords.keys()
        function = function.func
    return not inspect.isclass(function) and ("client" in names or {"base_url", "api_key"} <= names)


class FunctionAgent(Agent):
    """The function gets the arguments that it names. `gives_reward` says that the recipe names no grader."""

    def __init__(self, name: str, function: Callable[..., Any], gives_reward: bool) -> None:
        self.name, self.function, self.gives_reward = name, function, gives_reward
        self.parameters = inspect.signature(function).parameters
        self.is_async = any(map(inspect.iscoroutinefunction, (function, type(function).__call__)))
        if "client" in self.parameters:
            require("openai", "openai")

    def start(self, problem: Problem, session: "Session", seed: int) -> Future[AgentOutcome]:
        arguments = self.arguments(deepcopy(problem), session, seed)
        if self.is_async:
            return run_on_loop(self.run_async(arguments, session))
        return run_on_thread(lambda: self.run(arguments, session))

    def run(self, arguments: dict[str, Any], session: "Session") -> AgentOutcome:
        if "client" not in self.parameters:
            return self.as_outcome(self.function(**arguments))
        with new_client(session, is_async=False) as client:
            return self.as_outcome(self.function(**arguments | {"client": client}))

    async def run_async(self, arguments: dict[str, Any], session: "Session") -> AgentOutcome:
        if "client" not in self.parameters:
            return self.as_outcome(await self.function(**arguments))
        async with new_client(session, is_async=True) as client:
            return self.as_outcome(await self.function(**arguments | {"client": client}))

    def arguments(self, problem: Problem, session: "Session", seed: int) -> dict[str, Any]:
        offered = {
            **{"answer": problem.answer, "seed": seed, **problem.columns},
            **{"problem": problem, "prompt": problem.prompt, "messages": as_messages(problem.prompt, "user")},
            **{"client": None, "base_url": session.base_url, "api_key": session.key, "model": MODEL},
        }
        for name, parameter in self.parameters.items():
            is_named = parameter.kind not in (parameter.VAR_KEYWORD, parameter.VAR_POSITIONAL)
            if is_named and parameter.default is parameter.empty and name not in offered:
                raise InputError(
                    f"It needs `{name}`, which is not a column of the data.{did_you_mean(name, offered)} "
                    f"It can take: {', '.join(offered)}."
                )
        if any(each.kind is each.VAR_KEYWORD for each in self.parameters.values()):
            return {name: value for name, value in offered.items() if name != "client"}
        return {name: value for name, value in offered.items() if name in self.parameters}

    def as_outcome(self, value: Any) -> AgentOutcome:
        """Read what the function returned: a reward, an answer, or a dict with one of them and further values."""
        given = dict(value) if isinstance(value, Mapping) else {"answer" if isinstance(value, str) else "reward": value}
        if isinstance(value, tuple | list):
            raise InputError(
                f'It returned {value!r:.60}. To return more than a reward, use a dict: {{"reward": 1.0, ...}}.'
            )
        if self.gives_reward and "reward" not in given and "score" in given:  # as from a reward function
            given["reward"] = given.pop("score")
        has_reward = isinstance(value, Mapping) and "reward" in given
        reward, answer = as_score(self.name, given.pop("reward", None)), given.pop("answer", None)
        if reward is not None and not self.gives_reward:
            raise InputError('It returns a reward, which would have no effect. Set `reward.correctness = "env"`.')
        if self.gives_reward and not has_reward and reward is None:
            raise InputError(
                "It returns no reward. Return a number or a dict with `reward`, "
                "or name a grader in `reward.correctness`."
            )
        numbers = {str(name): each for name, each in given.items() if each is None or hasattr(each, "__float__")}
        return AgentOutcome(
            reward,
            None if answer is None else str(answer),
            {name: as_score(name, each) for name, each in numbers.items()},
            to_json_types({name: each for name, each in given.items() if str(name) not in numbers}),
        )


def new_client(session: "Session", *, is_async: bool) -> Any:
    """Return a client that no environment variable can redirect. It has no timeout, as a call waits for its batch."""
    import openai

    from whyrl.envs.endpoint.server import KEY_HEADER, ORDER_HEADER

    async def number_task(request: Any) -> None:
        """asyncio numbers tasks as they are created, so identical calls get their replies in that order."""
        task = asyncio.current_task()
        number = task.get_name().removeprefix("Task-") if task else ""
        request.headers[ORDER_HEADER] = number if number.isascii() and number.isdecimal() else "0"

    settings: dict[str, Any] = {"base_url": session.base_url, "api_key": session.key, "timeout": None}
    settings["default_headers"] = {KEY_HEADER: session.key}  # OPENAI_CUSTOM_HEADERS may replace `Authorization`.
    plain: dict[str, Any] = {"trust_env": False, "verify": False}  # There is no TLS, and certificates load slowly.
    if is_async:
        http_client = openai.DefaultAsyncHttpxClient(**plain, event_hooks={"request": [number_task]})
        return openai.AsyncOpenAI(**settings, http_client=http_client)
    return openai.OpenAI(**settings, http_client=openai.DefaultHttpxClient(**plain))
