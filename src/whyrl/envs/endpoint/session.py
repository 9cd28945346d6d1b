"""A session holds one episode's calls, between the server that receives them and the thread that answers them."""

import secrets
import time
from collections.abc import Callable
from concurrent.futures import Future, InvalidStateError
from contextlib import suppress
from dataclasses import dataclass, field
from threading import Lock

from whyrl.envs.endpoint.request import ChatRequest, Refusal
from whyrl.envs.endpoint.response import Reply

ENDED = Refusal("This episode has ended.", "episode_ended")
MAX_COMMANDS = 64  # So many commands between two replies get time of their own. An endless loop of them must end.


@dataclass(eq=False)
class ChatCall:
    request: ChatRequest
    order: int  # An async client numbers its tasks, which orders the calls that it makes at once.
    result: Future[Reply | Refusal] = field(default_factory=Future)
    waiters: int = 0  # This many connections wait for the result.
    is_delivered: bool = False

    def answer(self, result: Reply | Refusal) -> None:
        with suppress(InvalidStateError):  # The episode has ended meanwhile.
            self.result.set_result(result)


class Session:
    """`notify` is called, on the server's thread, whenever a call arrives."""

    def __init__(self, base_url: str, context_length: int | None, notify: Callable[[], None]) -> None:
        self.base_url, self.context_length, self.notify = base_url, context_length, notify
        self.key = "whyrl-" + secrets.token_urlsafe(24)
        self.refusal: Refusal | None = None  # This is the latest request that could not be read.
        self.calls: list[ChatCall] = []
        self._taken, self._is_closed, self._lock = 0, False, Lock()
        self.restart_clock()

    def restart_clock(self) -> None:
        """Begin to count the time in which the agent neither calls the policy nor ends."""
        self.idle_since, self._commands = time.monotonic(), 0

    def allow_command(self, seconds: float) -> None:
        """Leave out of that time a command that has a limit of its own. It may be the model that makes it slow."""
        self._commands += 1
        if self._commands <= MAX_COMMANDS:
            self.idle_since = max(self.idle_since, time.monotonic() + seconds)

    @property
    def has_waiting_calls(self) -> bool:
        return self._taken < len(self.calls)

    def submit(self, request: ChatRequest, *, is_retry: bool, order: int) -> ChatCall:
        """Add a call. A retry joins the call that it repeats, so that no reply is sampled or trained on twice."""
        with self._lock:
            same = [call for call in self.calls if call.request.digest == request.digest]
            unanswered = [call for call in same if not call.is_delivered]
            repeated = [call for call in unanswered if not call.waiters]  # Their client has hung up.
            if is_retry:
                repeated = repeated or [call for call in unanswered or same if call.order == order]
            call = repeated[-1] if repeated else ChatCall(request, order)
            if self._is_closed:
                call.answer(ENDED)
            elif not repeated:
                self.calls.append(call)
        self.notify()
        return call

    def take_calls(self) -> list[ChatCall]:
        """Return the calls that wait for an answer, in an order that does not depend on when they arrived."""
        with self._lock:
            waiting, self._taken = self.calls[self._taken :], len(self.calls)
        return sorted(waiting, key=lambda call: (call.order, call.request.digest))

    def close(self) -> None:
        with self._lock:
            self._is_closed = True
        for call in self.calls:
            call.answer(ENDED)
