"""Wait for what a user's function returned, whether or not it is `async`."""

import asyncio
import functools
import inspect
import os
import threading
from collections.abc import Awaitable
from typing import Any


def awaited(result: Any) -> Any:
    if not inspect.isawaitable(result):
        return result
    future = asyncio.run_coroutine_threadsafe(_wait(result), _event_loop(os.getpid()))
    try:
        return future.result()
    finally:
        future.cancel()  # if the wait was interrupted


async def _wait(awaitable: Awaitable[Any]) -> Any:
    try:
        return await awaitable
    except SystemExit as error:  # it would stop the loop, and the trainer would wait for ever
        raise RuntimeError(f"exit({error.code!r})") from error


@functools.cache
def _event_loop(pid: int) -> asyncio.AbstractEventLoop:
    """One loop a process, as async clients bind to the first they meet; on a thread, as a notebook runs its own."""
    loop = asyncio.new_event_loop()
    threading.Thread(target=loop.run_forever, name=f"whyrl-rewards-{pid}", daemon=True).start()
    return loop
