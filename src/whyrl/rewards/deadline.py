"""Call a user's function with a deadline, and wait for its result whether or not it is `async`.

On the main thread the call stays where it is, because libraries such as math-verify set signal handlers, and a signal
interrupts it. Python cannot interrupt another thread, so there the call goes to a thread that can be abandoned.
"""

import asyncio
import functools
import inspect
import os
import signal
import sys
import threading
import time
import traceback
import weakref
from collections.abc import Awaitable, Callable
from concurrent.futures import Future, wait
from pathlib import Path
from queue import SimpleQueue
from types import FrameType
from typing import Any, TypeVar

from whyrl.files.user_code import own_line

Result = TypeVar("Result")

INTERRUPT_INTERVAL = 0.5  # A call is interrupted again after these seconds, since a bare `except` swallows one.
_thread_state = threading.local()


class Overdue(BaseException):
    """A call passed its deadline. This is not an Exception, so that a user's `except` or retry loop misses it."""

    def __init__(self, seconds: float, frame: FrameType | None) -> None:
        stack = traceback.extract_stack(frame) if frame else []
        start = max((i for i, each in enumerate(stack) if Path(each.filename) == Path(__file__)), default=0)
        super().__init__(f"no result after {seconds:g} seconds{own_line(stack[start:])}")


def within(seconds: float, call: Callable[[], Result]) -> Result:
    """Return what `call` returns, or raise if it takes more than `seconds`. With 0 seconds there is no deadline."""
    if not seconds:
        return call()
    is_main = threading.current_thread() is threading.main_thread()
    can_signal = is_main and hasattr(signal, "setitimer")
    return _call_with_signal(seconds, call) if can_signal else _call_on_thread(seconds, call)


def _call_with_signal(seconds: float, call: Callable[[], Result]) -> Result:
    """Interrupt the call by SIGVTALRM, leaving SIGALRM to it. A thread covers waits, and a CPU timer a held GIL."""
    due, done, main = time.monotonic() + seconds, threading.Event(), threading.get_ident()

    def interrupt(_: int, frame: FrameType | None) -> None:
        nonlocal due
        if time.monotonic() >= due and frame and frame.f_code.co_filename != __file__:
            due = time.monotonic() + INTERRUPT_INTERVAL  # The other timer must not interrupt this handler.
            raise Overdue(seconds, frame)

    def watch() -> None:
        while not done.wait(min(max(due - time.monotonic(), INTERRUPT_INTERVAL / 10), seconds)):
            signal.pthread_kill(main, signal.SIGVTALRM)

    signal.signal(signal.SIGVTALRM, interrupt)  # It stays installed, since a late signal would end the process.
    threading.Thread(target=watch, name="whyrl-deadline", daemon=True).start()
    signal.setitimer(signal.ITIMER_VIRTUAL, seconds, INTERRUPT_INTERVAL)
    try:
        return call()
    finally:
        due = float("inf")
        signal.setitimer(signal.ITIMER_VIRTUAL, 0)
        done.set()


class CallThread:
    """This thread makes another thread's calls. It is reused, since a user's connection may be bound to it."""

    def __init__(self) -> None:
        self.calls: SimpleQueue[Callable[[], None] | None] = SimpleQueue()
        self.thread = threading.Thread(target=_serve, args=(self.calls,), name="whyrl-reward", daemon=True)
        self.thread.start()
        weakref.finalize(self, self.calls.put, None)


def _serve(calls: SimpleQueue[Callable[[], None] | None]) -> None:
    for call in iter(calls.get, None):
        call()


def _call_on_thread(seconds: float, call: Callable[[], Result]) -> Result:
    result: Future[Result] = Future()

    def work() -> None:
        try:
            result.set_result(call())
        except BaseException as error:
            result.set_exception(error)

    helper = vars(_thread_state).pop("helper", None) or CallThread()
    helper.calls.put(work)
    if not wait([result], seconds).done:
        raise Overdue(seconds, sys._current_frames().get(helper.thread.ident or 0))
    _thread_state.helper = helper
    return result.result()


def await_result(result: Any) -> Any:
    if not inspect.isawaitable(result):
        return result
    future = asyncio.run_coroutine_threadsafe(_wait(result), _event_loop(os.getpid()))
    try:
        return future.result()
    finally:
        future.cancel()  # The wait may have been interrupted.


async def _wait(awaitable: Awaitable[Any]) -> Any:
    try:
        return await awaitable
    except SystemExit as error:  # It would stop the loop, and the trainer would wait for ever.
        raise RuntimeError(f"exit({error.code!r})") from error


@functools.cache
def _event_loop(pid: int) -> asyncio.AbstractEventLoop:
    """Return this process's loop. Async clients bind to one loop, and it needs a thread as a notebook runs its own."""
    loop = asyncio.new_event_loop()
    threading.Thread(target=loop.run_forever, name=f"whyrl-rewards-{pid}", daemon=True).start()
    return loop
