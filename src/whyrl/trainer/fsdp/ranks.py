"""A job's processes, and what passes between them: rank 0's orders, and the others' replies.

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
ORDER, HURRY, LEAVE, REPLY, FAILURE = range(5)
GRACE = 2.0  # seconds for the news of a rank's end to catch up with its effects


class RankLostError(RuntimeError):
    """Another rank has died, failed or stopped answering."""


class WorkerGroup:
    def __init__(self, control: Any, device: torch.device, timeout: float) -> None:
        self.rank, self.size = dist.get_rank(), dist.get_world_size()
        self.control, self.device, self.timeout = control, device, timeout
        self.learner: Any = None  # this rank's part of it
        self.busy = False  # every rank is carrying out the same order
        self.hurried = False  # rank 0 has been told to stop, so work that can be done again should give up
        self.broken = False  # an order was left half done, and the ranks are out of step for good
        self.losses: dict[int, str] = {}  # by rank, in the order in which they were heard of
        self.crash_file: Path | None = None  # for rank 1 to write if rank 0 dies
        self.inbox: SimpleQueue[tuple[int, bytes]] = SimpleQueue()
        self.peers = range(1, self.size) if self.rank == 0 else range(1)
        listen = self.hear_replies if self.rank == 0 else self.hear_orders
        self.listeners = [threading.Thread(target=listen, args=(peer,), daemon=True) for peer in self.peers]
        for listener in self.listeners:
            listener.start()

    # Rank 0

    def order(self, work: Callable[..., Any], *args: Any, **private: Any) -> list[Any]:
        """Each rank's `work(ranks, *args)`. Only rank 0's call is given `private`."""
        if self.losses or self.broken:
            raise self.loss()
        payload = dumps((work, args))
        with self.signals_deferred():
            self.busy = self.broken = True
            try:
                self.tell_all(ORDER, payload)
                results = [work(self, *args, **private), *self.replies()]
            except RuntimeError as error:  # which is how a collective fails
                deadline = time.monotonic() + GRACE
                while not self.losses and time.monotonic() < deadline:
                    time.sleep(0.02)
                if self.losses and not isinstance(error, RankLostError):
                    raise self.loss() from error
                raise
            finally:
                self.busy = False
            self.broken = False
        return results

    def replies(self) -> list[Any]:
        replies: dict[int, Any] = {}
        deadline, has_hurried = time.monotonic() + self.timeout, False
        while late := [peer for peer in self.peers if peer not in replies]:
            if time.monotonic() > deadline:
                self.losses.setdefault(late[0], f"did not answer within {self.timeout:g} s (`parallel.timeout`).")
            if self.losses:
                raise self.loss()
            if self.hurried and not has_hurried:
                self.tell_all(HURRY)
                has_hurried = True
            with suppress(Empty):
                peer, payload = self.inbox.get(timeout=0.1)
                replies[peer] = pickle.loads(payload)
        return [replies[peer] for peer in self.peers]

    def hear_replies(self, peer: int) -> None:
        try:
            while (message := self.receive(peer))[0] == REPLY:
                self.inbox.put((peer, message[1]))
            self.losses.setdefault(peer, f"failed.\n{message[1].decode()}")
        except RuntimeError:
            self.losses.setdefault(peer, "died without a word: it was killed, it crashed, or its node was lost.")
        if self.busy and self.device.type == "cuda":
            abort_collectives()  # gloo notices a closed socket, but NCCL would wait out its time

    def loss(self) -> RankLostError:
        """One rank's end makes the others fail too. The cause is a death, or else the first failure."""
        if not self.losses:
            return RankLostError("The ranks are out of step after an earlier error.")
        peer, how = min(self.losses.copy().items(), key=lambda loss: loss[1].startswith("failed"))
        return RankLostError(f"Rank {peer} of {self.size} {how}")

    @contextmanager
    def signals_deferred(self) -> Iterator[None]:
        """An exception in mid-order would leave the ranks out of step, and the run could not be saved."""
        received: list[int] = []

        def note(number: int, _: object) -> None:
            received.append(number)
            self.hurried = True

        self.hurried, in_main = False, threading.current_thread() is threading.main_thread()
        previous = {number: signal.signal(number, note) for number in SIGNALS if in_main}
        try:
            yield
        finally:
            for number, handler in previous.items():
                signal.signal(number, handler)
        if received:
            signal.raise_signal(received[0])

    def tell_all(self, kind: int, payload: bytes = b"") -> None:
        for peer in self.peers:
            self.send(peer, kind, payload)

    def dismiss(self) -> None:
        """The others leave at once, whatever they are in the middle of."""
        if self.device.type == "cuda" and not self.broken:
            torch.cuda.synchronize()
        for peer in self.peers:
            with suppress(RuntimeError):
                self.send(peer, LEAVE)
        for listener in self.listeners:
            listener.join(5 * GRACE)

    # The other ranks

    def serve(self) -> NoReturn:
        self.busy = True
        try:
            while True:
                work, args = pickle.loads(self.inbox.get()[1])
                self.send(0, REPLY, dumps(work(self, *args)))
        except BaseException:
            with suppress(RuntimeError):
                self.send(0, FAILURE, traceback.format_exc().strip().encode(errors="replace"))
            self.listeners[0].join(GRACE / 2)  # if it is rank 0 that died, the listener has that to record
            os._exit(1)

    def hear_orders(self, peer: int) -> NoReturn:
        try:
            while (message := self.receive(peer))[0] != LEAVE:
                self.hurried = message[0] == HURRY
                if message[0] == ORDER:
                    self.inbox.put((peer, message[1]))
            os._exit(0)
        except RuntimeError:
            news = f"RankLostError: Rank 0 of {self.size} died without a word: it was killed, or it crashed."
            if self.rank == 1 and self.crash_file and not self.crash_file.exists():
                self.crash_file.write_text(mask(news) + "\n", encoding="utf-8")
                print(f"whyrl: {mask(news)} See `whyrl doctor {self.crash_file.parent}`.", file=sys.stderr, flush=True)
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
    """An episode travels without what users' code has put in it, which the learner never reads and may not pickle."""
    pickler = pickle.Pickler(file := io.BytesIO(), pickle.HIGHEST_PROTOCOL)
    pickler.dispatch_table = copyreg.dispatch_table | {Episode: bare}
    pickler.dump(message)
    return file.getvalue()


def bare(episode: Episode) -> Any:
    needed = {name: getattr(episode, name) for name in ("stop", "reward", "kept", "turns", "turn_rewards")}
    return Episode, (None, episode.group, episode.segments), needed
