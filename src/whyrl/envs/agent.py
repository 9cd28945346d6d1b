"""An agent owns its loop, and calls the policy through the chat endpoint. This module starts, watches and stops one."""

import asyncio
import ctypes
import os
import threading
import time
from abc import ABC, abstractmethod
from collections.abc import Callable, Coroutine
from concurrent.futures import Future, InvalidStateError, ThreadPoolExecutor
from contextlib import ExitStack, suppress
from dataclasses import dataclass, field
from functools import cache
from typing import TYPE_CHECKING, Any, TypeVar

from whyrl.envs.problems import Problem

if TYPE_CHECKING:
    from whyrl.envs.endpoint.request import Refusal
    from whyrl.envs.endpoint.response import Reply
    from whyrl.envs.endpoint.session import ChatCall, Session

Result = TypeVar("Result")

MAX_THREADS = 4096
MAX_REFUSALS = 16  # An agent that is refused this often in a row is not going to end by itself.


@dataclass(frozen=True)
class AgentOutcome:
    reward: float | None = None
    answer: str | None = None  # The grader reads this. By default it reads the last reply.
    behaviours: dict[str, float | None] = field(default_factory=dict)
    notes: dict[str, Any] = field(default_factory=dict)

    def __post_init__(self) -> None:
        if "correct" in self.behaviours:  # Libraries often use the name that whyrl gives to the whole reward.
            self.behaviours["is_correct"] = self.behaviours.pop("correct")


class Agent(ABC):
    name: str  # Errors give this name.
    must_survive_dry_run: bool = False  # If not, it may raise on the dry run's empty replies.

    @abstractmethod
    def start(self, problem: Problem, session: "Session", seed: int) -> Future[AgentOutcome]:
        """Begin an episode in the background. Cancelling the future stops it. A group's episodes share `seed`."""


class AgentRun:
    """One episode of an agent. `notify` is called, on any thread, when it makes a call and when it ends."""

    def __init__(
        self, agent: Agent, problem: Problem, seed: int, context_length: int | None, notify: Callable[[], None]
    ) -> None:
        from whyrl.envs.endpoint.server import open_session  # FastAPI takes a while to import.

        with ExitStack() as stack:
            self.session = stack.enter_context(open_session(context_length, notify))
            self.outcome = agent.start(problem, self.session, seed)
            stack.callback(self.outcome.cancel)
            self.close = stack.pop_all().close
        self.outcome.add_done_callback(lambda _: notify())

    def answer(self, call: "ChatCall", result: "Reply | Refusal") -> None:
        self.session.restart_clock()
        call.answer(result)

    def is_hung(self, timeout: float) -> bool:
        """Return whether it has spent `timeout` seconds without a call. With 0 there is no limit."""
        is_idle = not (self.outcome.done() or self.session.has_waiting_calls)
        return is_idle and 0 < timeout < time.monotonic() - self.session.idle_since


def hung_message(timeout: float) -> str:
    return (
        f"it neither called the policy nor ended within {timeout:g} seconds. If it is only slow, raise "
        "`reward.function_timeout`. Its episodes must not hold a shared lock, or block the event loop, during a call"
    )


class Stopped(BaseException):
    """This is raised in an agent's thread to end it. It is not an Exception, so that a retry loop misses it."""


def run_on_thread(function: Callable[[], Result]) -> Future[Result]:
    """Call a function on a daemon thread. Cancelling the future interrupts it when it next runs Python code."""
    future: Future[Result] = Future()
    running, is_running = threading.Lock(), True

    def work() -> None:
        nonlocal is_running
        with suppress(Stopped, InvalidStateError):
            try:
                try:
                    result = function()
                finally:
                    with running:
                        is_running = False
            except BaseException as error:
                future.set_exception(error)
            else:
                future.set_result(result)

    def interrupt(_: Future[Result]) -> None:
        with running:  # The id of a thread that has ended may be another's by now.
            if is_running:
                ctypes.pythonapi.PyThreadState_SetAsyncExc(ctypes.c_ulong(thread.ident or 0), ctypes.py_object(Stopped))

    thread = threading.Thread(target=work, name="whyrl-agent", daemon=True)
    thread.start()
    future.add_done_callback(interrupt)
    return future


def run_on_loop(coroutine: Coroutine[Any, Any, Result]) -> Future[Result]:
    """Run a coroutine on the loop that all agents share, since an async client at module level binds to one loop."""

    async def guarded() -> Result:
        try:
            return await coroutine
        except SystemExit as error:  # It would stop the loop, and every other episode with it.
            raise RuntimeError(f"exit({error.code!r})") from error

    with _starting:
        loop = agent_loop(os.getpid())
    return asyncio.run_coroutine_threadsafe(guarded(), loop)


_starting = threading.Lock()


@cache
def agent_loop(pid: int) -> asyncio.AbstractEventLoop:
    loop = asyncio.new_event_loop()
    # With the default of a few threads, episodes that call the policy from `to_thread` would wait for each other.
    loop.set_default_executor(ThreadPoolExecutor(MAX_THREADS, "whyrl-agent-call"))
    threading.Thread(target=loop.run_forever, name="whyrl-agents", daemon=True).start()
    return loop
