"""Weights on their way to the servers, by disk: all of them, or an adapter."""

import re
import shutil
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from itertools import chain, groupby
from pathlib import Path
from typing import Any, Protocol

from safetensors.torch import save_file
from torch import Tensor
from transformers.core_model_loading import revert_weight_conversion

from whyrl.trainer.learner.learner import Learner
from whyrl.trainer.learner.saving import save_learner
from whyrl.trainer.models.loading import load_weights
from whyrl.trainer.vllm.server import PROMPTLY, Server, ServerError, on_each

OVERWRITTEN = "whyrl-weights"  # how a label begins if the server no longer has the weights that it started with
Weights = Iterable[tuple[str, Tensor]]


class Transfer(Protocol):
    prefix: str  # of its labels

    def stage(self, label: str) -> None:
        """Take down the learner's weights."""
        ...

    def send(self, servers: Sequence[Server], label: str) -> None:
        """To those that are in use, which are paused. One that fails is lost."""
        ...

    def close(self, servers: Sequence[Server]) -> None: ...


@dataclass
class Disk:
    learner: Learner
    folder: Path
    prefix: str = OVERWRITTEN

    def stage(self, label: str) -> None:
        shutil.rmtree(self.folder, ignore_errors=True)
        write(self.learner.hf_model, self.learner.trained_weights(), self.folder / label)

    def send(self, servers: Sequence[Server], label: str) -> None:
        on_each(servers, lambda server: reload(server, self.folder / label))
        shutil.rmtree(self.folder)

    def close(self, servers: Sequence[Server]) -> None:
        """The servers keep the last weights."""


@dataclass
class Adapter:
    """Never merged: in bf16 that would round a small adapter away. Each has a new name, which a restart forgets."""

    learner: Learner
    folder: Path
    loaded: dict[Server, str] = field(default_factory=dict)  # the name of each one's adapter
    prefix: str = field(init=False)

    def __post_init__(self) -> None:
        self.prefix = OVERWRITTEN if self.learner.source.adapters else "whyrl-adapter"

    def stage(self, label: str) -> None:
        save_learner(self.learner, self.folder / label, frozenset())

    def send(self, servers: Sequence[Server], label: str) -> None:
        if baseless := [server for server, held in labels(servers).items() if not self.has_base(server, held)]:
            model = load_weights(self.learner.source, self.learner.dtype)
            write(model, model.named_parameters(), self.folder / "base")
            on_each(baseless, lambda server: reload(server, self.folder / "base"))
        on_each(servers, lambda server: self.swap(server, label))
        for old in set(self.folder.iterdir()) - {self.folder / label}:  # a server may read the current one again
            shutil.rmtree(old)

    def has_base(self, server: Server, held: str) -> bool:
        """Not if another run has overwritten it, or if this one's is a model with an earlier adapter merged in."""
        return held == self.loaded.get(server) or not (self.learner.source.adapters or held.startswith(OVERWRITTEN))

    def swap(self, server: Server, label: str) -> None:
        load(server, "/v1/load_lora_adapter", {"lora_name": label, "lora_path": str(self.folder / label)})
        self.unload(server)
        self.loaded[server] = label

    def unload(self, server: Server) -> None:
        if name := self.loaded.pop(server, ""):
            with suppress(ServerError):  # it may have restarted
                server.call("POST", "/v1/unload_lora_adapter", {"lora_name": name}, PROMPTLY)

    def close(self, servers: Sequence[Server]) -> None:
        on_each(servers, self.unload)


def labels(servers: Sequence[Server]) -> dict[Server, str]:
    """Of those that answer."""
    held: dict[Server, str] = {}
    on_each(servers, lambda server: held.update({server: server.label()}))
    return held


def reload(server: Server, folder: Path) -> None:
    load(server, "/collective_rpc", {"method": "reload_weights", "kwargs": {"weights_path": str(folder)}})


def load(server: Server, route: str, body: dict[str, Any]) -> None:
    try:
        server.post(route, body)
    except ServerError as fault:
        if not fault.status or server.process:
            raise
        raise ServerError(
            f"{fault}. It must serve the recipe's model, and see the run's folder under the same path"
        ) from None


def write(model: Any, weights: Weights, folder: Path) -> None:
    folder.mkdir(parents=True)
    for number, layer in enumerate(as_checkpoint(model, weights)):
        on_host = {name: tensor.detach().to("cpu", copy=True).contiguous() for name, tensor in layer.items()}
        save_file(on_host, folder / f"model-{number:05d}.safetensors", {"format": "pt"})


def as_checkpoint(model: Any, weights: Weights) -> Iterator[dict[str, Tensor]]:
    """A layer at a time, named as on the hub. vLLM knows no other names, and transformers fuses a layer's experts."""
    stored = [
        (f"{path}.{name}", buffer)  # such as a router's bias, which vLLM holds as a weight
        for path, module in model.named_modules()
        for name, buffer in module.named_buffers(recurse=False)
        if name not in module._non_persistent_buffers_set
    ]
    for _, layer in groupby(chain(weights, stored), lambda pair: re.findall(r"\.(\d+)\.", pair[0])[:1]):
        yield revert_weight_conversion(model, dict(layer))
