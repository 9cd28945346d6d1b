"""A job's processes, and what passes between them: rank 0's calls, and the others' replies.

Messages go over a gloo group of their own, which waits for ever, and a thread listens to each peer. So a rank that
dies is noticed at once, even while the main thread is inside a collective, and a slow grader times nobody out.
"""

import copyreg
import io
import os
import pickle
import signal
import sys
import threading
import time
import traceback
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from queue import Empty, SimpleQueue
from typing import Any, NoReturn

import torch
import torch.distributed as dist

from whyrl.files.masking import mask
from whyrl.trainer.rollout.episode import Episode

SIGNALS = (signal.SIGINT, signal.SIGTERM)
CALL, CANCEL, SHUTDOWN, REPLY, FAILURE = range(5)
GRACE_SECONDS = 2.0  # for the report of a rank's failure to catch up with its effects


class RankLostError(RuntimeError):
    """Another rank has died, failed or stopped answering."""


class WorkerGroup:
    def __init__(self, control: Any, device: torch.device, timeout: float) -> None:
        self.rank, self.size = dist.get_rank(), dist.get_world_size()
        self.control, self.device, self.timeout = control, device, timeout
        self.learner: Any = None  # this rank's part of the learner
        self.busy = False  # every rank is executing the same call
        self.cancel_requested = False  # rank 0 has been told to stop, so work that can be done again should give up
        self.broken = False  # a call was left half done, and the ranks are out of step for good
        self.failed_ranks: dict[int, str] = {}  # why each failed, in the order in which they were noticed
        self.crash_file: Path | None = None  # for rank 1 to write if rank 0 dies
        self.inbox: SimpleQueue[tuple[int, bytes]] = SimpleQueue()
        self.peers = range(1, self.size) if self.rank == 0 else range(1)
        listen = self.listen_for_replies if self.rank == 0 else self.listen_for_calls
        self.listeners = [threading.Thread(target=listen, args=(peer,), daemon=True) for peer in self.peers]
        for listener in self.listeners:
            listener.start()

    # Rank 0

    def broadcast_call(self, function: Callable[..., Any], *args: Any, **rank_0_kwargs: Any) -> list[Any]:
        """Return each rank's `function(group, *args)`. Only rank 0's call gets the keyword arguments."""
        if self.failed_ranks or self.broken:
            raise self.failure_error()
        payload = dumps((function, args))
        with self.signals_deferred():
            self.busy = self.broken = True
            try:
                self.send_to_all(CALL, payload)
                results = [function(self, *args, **rank_0_kwargs), *self.wait_for_replies()]
            except RuntimeError as error:  # which is how a collective fails
                deadline = time.monotonic() + GRACE_SECONDS
                while not self.failed_ranks and time.monotonic() < deadline:
                    time.sleep(0.02)
                if self.failed_ranks and not isinstance(error, RankLostError):
                    raise self.failure_error() from error
                raise
            finally:
                self.busy = False
            self.broken = False
        return results

    def wait_for_replies(self) -> list[Any]:
        replies: dict[int, Any] = {}
        deadline, has_cancelled = time.monotonic() + self.timeout, False
        while late := [peer for peer in self.peers if peer not in replies]:
            if time.monotonic() > deadline:
                self.failed_ranks.setdefault(late[0], f"did not answer within {self.timeout:g} s (`parallel.timeout`).")
            if self.failed_ranks:
                raise self.failure_error()
            if self.cancel_requested and not has_cancelled:
                self.send_to_all(CANCEL)
                has_cancelled = True
            with suppress(Empty):
                peer, payload = self.inbox.get(timeout=0.1)
                replies[peer] = pickle.loads(payload)
        return [replies[peer] for peer in self.peers]

    def listen_for_replies(self, peer: int) -> None:
        try:
            while (message := self.receive(peer))[0] == REPLY:
                self.inbox.put((peer, message[1]))
            self.failed_ranks.setdefault(peer, f"failed.\n{message[1].decode()}")
        except RuntimeError:
            self.failed_ranks.setdefault(peer, "died with no message: it was killed, it crashed, or its node was lost.")
        if self.busy and self.device.type == "cuda":
            abort_collectives()  # gloo notices a closed socket, but NCCL would wait out its time

    def failure_error(self) -> RankLostError:
        """Name the root cause, since one failure makes the others fail: a death, or else the first failure."""
        if not self.failed_ranks:
            return RankLostError("The ranks are out of step after an earlier error.")
        peer, how = min(self.failed_ranks.copy().items(), key=lambda failure: failure[1].startswith("failed"))
        return RankLostError(f"Rank {peer} of {self.size} {how}")

    @contextmanager
    def signals_deferred(self) -> Iterator[None]:
        """Hold signals back: an exception in mid-call would leave the ranks out of step, and unable to save."""
        received: list[int] = []

        def note(number: int, _: object) -> None:
            received.append(number)
            self.cancel_requested = True

        self.cancel_requested, in_main = False, threading.current_thread() is threading.main_thread()
        previous = {number: signal.signal(number, note) for number in SIGNALS if in_main}
        try:
            yield
        finally:
            for number, handler in previous.items():
                signal.signal(number, handler)
        if received:
            signal.raise_signal(received[0])

    def send_to_all(self, kind: int, payload: bytes = b"") -> None:
        for peer in self.peers:
            self.send(peer, kind, payload)

    def shutdown(self) -> None:
        """Make the other ranks exit at once, whatever they are doing."""
        if self.device.type == "cuda" and not self.broken:
            torch.cuda.synchronize()
        for peer in self.peers:
            with suppress(RuntimeError):
                self.send(peer, SHUTDOWN)
        for listener in self.listeners:
            listener.join(5 * GRACE_SECONDS)

    # The other ranks

    def serve(self) -> NoReturn:
        self.busy = True
        try:
            while True:
                function, args = pickle.loads(self.inbox.get()[1])
                self.send(0, REPLY, dumps(function(self, *args)))
        except BaseException:
            with suppress(RuntimeError):
                self.send(0, FAILURE, traceback.format_exc().strip().encode(errors="replace"))
            self.listeners[0].join(GRACE_SECONDS / 2)  # if it is rank 0 that died, the listener has that to record
            os._exit(1)

    def listen_for_calls(self, peer: int) -> NoReturn:
        try:
            while (message := self.receive(peer))[0] != SHUTDOWN:
                self.cancel_requested = message[0] == CANCEL
                if message[0] == CALL:
                    self.inbox.put((peer, message[1]))
            os._exit(0)
        except RuntimeError:
            reason = mask(f"RankLostError: Rank 0 of {self.size} died with no message: it was killed, or it crashed.")
            if self.rank == 1 and self.crash_file and not self.crash_file.exists():
                self.crash_file.write_text(reason + "\n", encoding="utf-8")
                print(f"whyrl: {reason} See `whyrl doctor {self.crash_file.parent}`.", file=sys.stderr, flush=True)
        finally:
            os._exit(1)

    # Both

    def send(self, peer: int, kind: int, payload: bytes = b"") -> None:
        dist.send(torch.tensor([kind, len(payload)]), peer, self.control)
        if payload:
            dist.send(torch.frombuffer(bytearray(payload), dtype=torch.uint8), peer, self.control)

    def receive(self, peer: int) -> tuple[int, bytes]:
        header = torch.zeros(2, dtype=torch.long)
        dist.recv(header, peer, self.control)
        payload = torch.empty(int(header[1]), dtype=torch.uint8)
        if len(payload):
            dist.recv(payload, peer, self.control)
        return int(header[0]), payload.numpy().tobytes()


def abort_collectives() -> None:
    with suppress(RuntimeError):
        if dist.group.WORLD:
            dist.group.WORLD.abort()


def dumps(message: Any) -> bytes:
    """Pickle a message. Episodes lose what users' code put in them: the learner never reads it, and it may fail."""
    pickler = pickle.Pickler(file := io.BytesIO(), pickle.HIGHEST_PROTOCOL)
    pickler.dispatch_table = copyreg.dispatch_table | {Episode: reduce_episode}
    pickler.dump(message)
    return file.getvalue()


def reduce_episode(episode: Episode) -> Any:
    needed = {name: getattr(episode, name) for name in ("stop", "reward", "kept", "turns", "turn_rewards")}
    return Episode, (None, episode.group, episode.segments), needed
