"""These transfers send the full weights, or a LoRA adapter, to the vLLM servers through the disk."""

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

from whyrl.trainer.learner.learner import Learner, layer_of
from whyrl.trainer.learner.saving import save_learner
from whyrl.trainer.models.loading import load_weights
from whyrl.trainer.vllm.server import QUICK_TIMEOUT, ServerError, VllmServer, for_each_live

OVERWRITTEN = "whyrl-weights"  # A label begins with this if the server's original weights were replaced.
Weights = Iterable[tuple[str, Tensor]]


class WeightTransfer(Protocol):
    prefix: str  # Every label of this transfer begins with it.

    def stage(self, label: str) -> None:
        """Take a snapshot of the learner's weights."""

    def send(self, servers: Sequence[VllmServer], label: str) -> None:
        """Send the snapshot to the live servers, which are paused or half asleep. Any that fails is marked dead."""

    def close(self, servers: Sequence[VllmServer]) -> None: ...


@dataclass
class DiskTransfer:
    learner: Learner
    folder: Path
    prefix: str = OVERWRITTEN

    def stage(self, label: str) -> None:
        shutil.rmtree(self.folder, ignore_errors=True)
        write_weights(self.learner.hf_model, self.learner.trained_weights(), self.folder / label)

    def send(self, servers: Sequence[VllmServer], label: str) -> None:
        for_each_live(servers, lambda server: reload_weights(server, self.folder / label))
        shutil.rmtree(self.folder)

    def close(self, servers: Sequence[VllmServer]) -> None:
        """Do nothing, so the servers keep the last weights."""


@dataclass
class LoraTransfer:
    """The adapter is sent unmerged, as merging in bf16 would round a small one away. Each gets a new name."""

    learner: Learner
    folder: Path
    loaded: dict[VllmServer, str] = field(default_factory=dict)  # A server forgets its adapter when it restarts.
    prefix: str = field(init=False)

    def __post_init__(self) -> None:
        self.prefix = OVERWRITTEN if self.learner.source.adapters else "whyrl-adapter"

    def stage(self, label: str) -> None:
        save_learner(self.learner, self.folder / label, frozenset())

    def send(self, servers: Sequence[VllmServer], label: str) -> None:
        labels = read_labels(servers)
        if wrong_base := [server for server in labels if not self.has_base(server, labels[server])]:
            model = load_weights(self.learner.source, self.learner.dtype)
            write_weights(model, model.named_parameters(), self.folder / "base")
            for_each_live(wrong_base, lambda server: reload_weights(server, self.folder / "base"))
        for_each_live(servers, lambda server: self.swap(server, label))
        for old in set(self.folder.iterdir()) - {self.folder / label}:  # A server may read the current one again.
            shutil.rmtree(old)

    def has_base(self, server: VllmServer, label: str) -> bool:
        """Tell whether the base model is right: another run may have replaced it, or ours may have a merged adapter."""
        return label == self.loaded.get(server) or not (self.learner.source.adapters or label.startswith(OVERWRITTEN))

    def swap(self, server: VllmServer, label: str) -> None:
        post_load_request(server, "/v1/load_lora_adapter", {"lora_name": label, "lora_path": str(self.folder / label)})
        self.unload(server)
        self.loaded[server] = label

    def unload(self, server: VllmServer) -> None:
        if name := self.loaded.pop(server, ""):
            with suppress(ServerError):  # It may have restarted.
                server.request("POST", "/v1/unload_lora_adapter", {"lora_name": name}, QUICK_TIMEOUT)

    def close(self, servers: Sequence[VllmServer]) -> None:
        for_each_live(servers, self.unload)


def read_labels(servers: Sequence[VllmServer]) -> dict[VllmServer, str]:
    """Return the label of the weights on each server that answers."""
    found: dict[VllmServer, str] = {}
    for_each_live(servers, lambda server: found.update({server: server.read_label()}))
    return found


def reload_weights(server: VllmServer, folder: Path) -> None:
    post_load_request(server, "/collective_rpc", {"method": "reload_weights", "kwargs": {"weights_path": str(folder)}})


def post_load_request(server: VllmServer, route: str, body: dict[str, Any]) -> None:
    try:
        server.post(route, body)
    except ServerError as error:
        if not error.status or server.process:
            raise
        raise ServerError(
            f"{error}. It must serve the recipe's model, and see the run's folder under the same path"
        ) from None


def write_weights(model: Any, weights: Weights, folder: Path) -> None:
    folder.mkdir(parents=True)
    for number, layer in enumerate(as_checkpoint(model, weights)):
        on_host = {name: tensor.detach().to("cpu", copy=True).contiguous() for name, tensor in layer.items()}
        save_file(on_host, folder / f"model-{number:05d}.safetensors", {"format": "pt"})


def as_checkpoint(model: Any, weights: Weights) -> Iterator[dict[str, Tensor]]:
    """Yield each layer's weights under their checkpoint names. vLLM knows no others, and transformers fuses experts."""
    for _, layer in groupby(chain(weights, stored_buffers(model).items()), lambda pair: layer_of(pair[0])):
        yield revert_weight_conversion(model, dict(layer))


def stored_buffers(model: Any) -> dict[str, Tensor]:
    """Return the buffers that a checkpoint has. vLLM holds some of them, such as a router's bias, as weights."""
    return {
        f"{path}.{name}": buffer
        for path, module in model.named_modules()
        for name, buffer in module.named_buffers(recurse=False)
        if name not in module._non_persistent_buffers_set
    }
