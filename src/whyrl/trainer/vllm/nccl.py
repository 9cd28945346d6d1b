"""vLLM's transfer engine sends weights from GPU to GPU. It needs vLLM in the trainer's environment too."""

import socket
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from importlib import import_module
from itertools import accumulate
from typing import Any

import httpx
import torch
from torch import Tensor

from whyrl.errors import InputError
from whyrl.trainer.learner.learner import Learner
from whyrl.trainer.models.loading import short_error
from whyrl.trainer.vllm.launch import free_port
from whyrl.trainer.vllm.server import ServerError, VllmServer, for_each_live, thread_map
from whyrl.trainer.vllm.weight_sync import OVERWRITTEN, as_checkpoint, read_labels


@dataclass
class NcclTransfer:
    learner: Learner
    prefix: str = OVERWRITTEN
    engine: Any = None
    members: list[VllmServer] = field(default_factory=list)  # These servers are in the engine's process group.
    label: str = ""  # This is the label of the last weights sent.

    def __post_init__(self) -> None:
        try:
            self.api = import_module("vllm.distributed.weight_transfer")
            self.init_info = import_module("vllm.distributed.weight_transfer.nccl_engine").NCCLTrainerInitInfo
        except (ImportError, AttributeError) as error:
            raise InputError(
                f"`vllm.transfer` is nccl, which needs vLLM 0.32 in the trainer's own environment: "
                f'{short_error(error)}. Install it, or set `vllm.transfer = "disk"`.'
            ) from None

    def stage(self, label: str) -> None:
        """Do nothing, since the weights are sent straight from the GPU."""

    def send(self, servers: Sequence[VllmServer], label: str) -> None:
        loaded_labels = read_labels(servers)
        if not (live := [server for server in servers if not server.dead_reason]):
            return
        if self.learner.device.type == "cuda":
            torch.cuda.set_device(self.learner.device.index or 0)  # The engine sends from the current device.
        try:
            # A broadcast to a rank that has gone would never return, so any change of members means a new group.
            if not self.engine or live != self.members or set(loaded_labels.values()) != {self.label}:
                self.close(live)
                self.connect(live)
            self.engine.send_weights()
            self.label = label
        except ServerError as error:
            self.engine = None
            for server in live:
                server.mark_dead(f"took part in an NCCL transfer that failed: one server {error}")

    def connect(self, servers: list[VllmServer]) -> None:
        sizes = [server.get("/get_world_size")["world_size"] for server in servers]
        info = self.init_info(local_address(servers[0]), free_port(), 1 + sum(sizes), rank=0)
        client = BroadcastClient(dict(zip(servers, accumulate([0, *sizes[:-1]]), strict=True)))
        source = NcclWeightSource(self.learner, self.api.ParamMeta)
        self.engine = self.api.WeightTransferTrainerFactory.trainer_init(info, client=client, source=source)
        self.members = servers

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
    described: list[Any] = field(default_factory=list)

    def metadata(self) -> list[Any]:
        self.described = self.described or [self.describe(name, each.dtype, tuple(each.shape)) for name, each in self]
        return self.described

    def __iter__(self) -> Iterator[tuple[str, Tensor]]:
        for layer in as_checkpoint(self.learner.hf_model, self.learner.trained_weights()):
            yield from ((name, tensor.to(self.learner.device)) for name, tensor in layer.items())


@dataclass
class BroadcastClient:
    """This implements vLLM's `VLLMWeightSyncClient` for all replicas at once, since they receive one broadcast."""

    ranks_before: dict[VllmServer, int]

    def init_weight_transfer_engine(self, init_info: dict[str, Any]) -> None:
        def join(server: VllmServer) -> None:
            offset = init_info["rank_offset"] + self.ranks_before[server]
            server.post("/init_weight_transfer_engine", {"init_info": init_info | {"rank_offset": offset}})

        thread_map(join, list(self.ranks_before))

    def start_weight_update(self) -> None:
        self.post("/start_weight_update")

    def update_weights(self, update_info: dict[str, Any]) -> None:
        self.post("/update_weights", {"update_info": update_info})

    def finish_weight_update(self, weight_version: str | None = None) -> None:
        self.post("/finish_weight_update")

    def post(self, route: str, body: dict[str, Any] | None = None) -> None:
        thread_map(lambda server: server.post(route, body), list(self.ranks_before))


def local_address(server: VllmServer) -> str:
    """Return this machine's address as the server sees it. Connecting a datagram socket sends nothing."""
    host = httpx.URL(server.base_url).host
    family = socket.AF_INET6 if ":" in host else socket.AF_INET
    with socket.socket(family, socket.SOCK_DGRAM) as probe:
        probe.connect((host, httpx.URL(server.base_url).port or 80))
        return str(probe.getsockname()[0])
