"""vLLM's transfer engine sends weights from GPU to GPU. It needs vLLM in the trainer's environment too."""

import socket
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from functools import partial
from importlib import import_module
from itertools import accumulate
from queue import SimpleQueue
from threading import Thread
from typing import Any

import httpx
import torch
from torch import Tensor

from whyrl.trainer.learner.learner import Learner
from whyrl.trainer.models.hardware import synchronize
from whyrl.trainer.vllm.launch import free_port
from whyrl.trainer.vllm.server import ServerError, VllmServer, for_each_live
from whyrl.trainer.vllm.weight_sync import OVERWRITTEN, as_checkpoint, read_labels


@dataclass
class NcclTransfer:
    learner: Learner
    prefix: str = OVERWRITTEN
    engine: Any = None
    members: list[VllmServer] = field(default_factory=list)  # These servers are in the engine's process group.
    label: str = ""  # This is the label of the last weights sent.

    def __post_init__(self) -> None:
        self.api = import_module("vllm.distributed.weight_transfer")
        self.init_info = import_module("vllm.distributed.weight_transfer.nccl_engine").NCCLTrainerInitInfo

    def stage(self, label: str) -> None:
        """Do nothing, since the weights are sent straight from the GPU."""

    def send(self, servers: Sequence[VllmServer], label: str) -> None:
        loaded_labels = read_labels(servers)
        if not (live := [server for server in servers if not server.dead_reason]):
            return
        if self.learner.device.type == "cuda":
            torch.cuda.set_device(self.learner.device.index or 0)  # The engine sends from the current device,
        synchronize(self.learner.device)  # and on streams of its own.
        try:
            # A broadcast to a rank that has gone would never return, so any change of members means a new group.
            if not self.engine or live != self.members or set(loaded_labels.values()) != {self.label}:
                self.close(live)
                self.connect(live)
            self.engine.send_weights()
            self.label = label
        except ServerError as error:
            self.abandon(live, f"one server {error}")
        except (RuntimeError, AssertionError) as error:  # The trainer's own end of the broadcast may notice first.
            is_aborted = self.engine and self.engine.client.error
            if not (is_aborted or str(error).startswith("NCCL error")):
                raise
            self.abandon(live, f"one server {is_aborted}" if is_aborted else str(error))

    def abandon(self, servers: list[VllmServer], reason: str) -> None:
        if self.engine and not self.engine.client.error:  # Otherwise it has been aborted already.
            self.engine.shutdown()
        self.engine = None
        for server in servers:
            server.mark_dead(f"took part in an NCCL transfer that failed: {reason}")

    def connect(self, servers: list[VllmServer]) -> None:
        sizes = [server.get("/get_world_size")["world_size"] for server in servers]
        info = self.init_info(local_address(servers[0]), free_port(), 1 + sum(sizes), rank=0)
        client = BroadcastClient(dict(zip(servers, accumulate([0, *sizes[:-1]]), strict=True)))
        source = NcclWeightSource(self.learner, self.api.ParamMeta, client)
        device = torch.cuda.current_device() if self.learner.device.type == "cuda" else -1
        outcomes: SimpleQueue[Any] = SimpleQueue()

        def join_group() -> Any:
            with torch.cuda.device(device):
                return self.api.WeightTransferTrainerFactory.trainer_init(info, client=client, source=source)

        # Nothing can interrupt NCCL's rendezvous. If a server fails during it, the thread is left behind.
        client.on_failure = outcomes.put
        start_thread(join_group, outcomes)
        self.engine, self.members = result_of(outcomes), servers
        client.on_failure = partial(abort_broadcast, self.engine)

    def close(self, servers: Sequence[VllmServer]) -> None:
        if self.engine:
            for_each_live(servers, lambda server: server.post("/shutdown_weight_transfer_engine"))
            self.engine.shutdown()
            self.engine = None


@dataclass
class NcclWeightSource:
    """This implements the part of vLLM's `WeightSource` that its NCCL engine uses."""

    learner: Learner
    describe: Callable[[str, torch.dtype, tuple[int, ...]], Any]
    client: "BroadcastClient"
    described: list[Any] = field(default_factory=list)

    def metadata(self) -> list[Any]:
        self.described = self.described or [self.describe(name, each.dtype, tuple(each.shape)) for name, each in self]
        return self.described

    def __iter__(self) -> Iterator[tuple[str, Tensor]]:
        for layer in as_checkpoint(self.learner.hf_model, self.learner.trained_weights()):
            synchronize(self.learner.device)  # The engine may pack the rest of a layer on another stream.
            for name, tensor in layer.items():
                if self.client.error:  # The communicator has been aborted.
                    raise self.client.error
                yield name, tensor.to(self.learner.device)


@dataclass
class BroadcastClient:
    """This implements vLLM's `VLLMWeightSyncClient` for all replicas at once, since they receive one broadcast."""

    ranks_before: dict[VllmServer, int]
    on_failure: Callable[[ServerError], None] = lambda error: None
    error: ServerError | None = None

    def init_weight_transfer_engine(self, init_info: dict[str, Any]) -> None:
        def join(server: VllmServer) -> None:
            offset = init_info["rank_offset"] + self.ranks_before[server]
            server.post("/init_weight_transfer_engine", {"init_info": init_info | {"rank_offset": offset}})

        self.on_all_servers(join)

    def start_weight_update(self) -> None:
        self.post("/start_weight_update")

    def update_weights(self, update_info: dict[str, Any]) -> None:
        self.post("/update_weights", {"update_info": update_info})

    def finish_weight_update(self, weight_version: str | None = None) -> None:
        self.post("/finish_weight_update")

    def post(self, route: str, body: dict[str, Any] | None = None) -> None:
        self.on_all_servers(lambda server: server.post(route, body))

    def on_all_servers(self, request: Callable[[VllmServer], object]) -> None:
        """Raise at the first failure: the other servers are then stuck in the collective, and will not answer."""
        outcomes: SimpleQueue[Any] = SimpleQueue()
        for server in self.ranks_before:
            start_thread(partial(request, server), outcomes)
        try:
            for _ in self.ranks_before:
                result_of(outcomes)
        except ServerError as error:
            self.error = error
            self.on_failure(error)
            raise


def abort_broadcast(engine: Any, _: ServerError) -> None:
    """Abort the trainer's communicator, which ends the broadcast that the main thread is waiting for."""
    engine.shutdown()


def start_thread(work: Callable[[], Any], outcomes: SimpleQueue[Any]) -> None:
    """Run `work` on a daemon thread, and put its result or its exception in `outcomes`."""

    def run() -> None:
        try:
            outcomes.put(work())
        except Exception as error:
            outcomes.put(error)

    Thread(target=run, daemon=True).start()


def result_of(outcomes: SimpleQueue[Any]) -> Any:
    if isinstance(outcome := outcomes.get(), Exception):
        raise outcome
    return outcome


def local_address(server: VllmServer) -> str:
    """Return this machine's address as the server sees it. Connecting a datagram socket sends nothing."""
    host = httpx.URL(server.base_url).host
    family = socket.AF_INET6 if ":" in host else socket.AF_INET
    with socket.socket(family, socket.SOCK_DGRAM) as probe:
        probe.connect((host, httpx.URL(server.base_url).port or 80))
        return str(probe.getsockname()[0])
