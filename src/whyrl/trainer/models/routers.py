"""The routers of a stock mixture of experts: hooks that hear what they choose, and can change it.

In transformers a router is a module from hidden states to (logits, weights, experts). Noise on its input and a record
of its output need no more than that. Forcing other experts on it also needs its formula for the weights: a `Gate`.

Routing for whole sequences, however a forward pass lays them out in rows.
"""

import re
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field
from functools import partial
from itertools import accumulate
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

FAMILIES = "Qwen2-MoE, Qwen3-MoE, Qwen3-Next, Mixtral, OLMoE, Granite-MoE, gpt-oss, DeepSeek-V3 and GLM-4.5"


PRIME = 2**31 - 1

# (shares [tokens, layers, experts], routes [tokens, layers, k]) -> named tensors, each with an entry a token
Reader = Callable[[Tensor, Tensor], dict[str, Tensor]]


@dataclass(frozen=True)
class RouterGate:
    shares: Callable[[Tensor], Tensor]  # logits -> each expert's share of the router's preference, summing to 1
    weights: Callable[[Any, Tensor, Tensor], Tensor]  # router, logits [rows, experts], experts [rows, k] -> [rows, k]
    ranks: bool  # the router lists its heaviest expert first


def softmax_weights(router: Any, logits: Tensor, experts: Tensor) -> Tensor:
    if getattr(router, "norm_topk_prob", True):
        return logits.gather(1, experts).softmax(-1)
    return logits.softmax(-1).gather(1, experts)


def sigmoid_weights(router: Any, logits: Tensor, experts: Tensor) -> Tensor:
    logits = logits.gather(1, experts)
    return (sigmoid_shares(logits) if router.norm_topk_prob else logits.sigmoid()) * router.routed_scaling_factor


def sigmoid_shares(logits: Tensor) -> Tensor:
    return nn.functional.logsigmoid(logits).softmax(-1)


SOFTMAX = RouterGate(partial(torch.softmax, dim=-1), softmax_weights, ranks=True)
SIGMOID = RouterGate(sigmoid_shares, sigmoid_weights, ranks=False)
GATES = {  # by the router's class
    "DeepseekV3TopkRouter": SIGMOID,
    "Glm4MoeTopkRouter": SIGMOID,
    "GptOssTopKRouter": SOFTMAX,
    "GraniteMoeSharedTopKRouter": SOFTMAX,
    "GraniteMoeTopKRouter": SOFTMAX,
    "MixtralTopKRouter": SOFTMAX,
    "OlmoeTopKRouter": SOFTMAX,
    "Qwen2MoeTopKRouter": SOFTMAX,
    "Qwen3MoeTopKRouter": SOFTMAX,
    "Qwen3NextTopKRouter": SOFTMAX,
}


@dataclass
class RouterHookState:
    """What the routers are to do in a forward pass, and what they did. Rows are the model's input, flattened."""

    forced: Tensor | None = None  # [rows, layers, k]
    noise: Callable[[int], Tensor] | None = None  # a router's number -> [rows, width], factors for its input
    heard: list[tuple[Tensor, Tensor]] | None = field(default_factory=list)  # each router's logits and experts

    def take(self) -> Tensor:  # -> [rows, layers, k], the heaviest expert first
        """The routes of the last pass. The tap is then ready for another."""
        assert self.heard
        routes, self.heard = torch.stack([experts for _, experts in self.heard], dim=1).short(), []
        return routes


# Not an attribute of the hooks: gradient checkpointing runs a layer again later, in a copy of this context.
CURRENT: ContextVar[RouterHookState | None] = ContextVar("tap", default=None)


@contextmanager
def tapped(tap: RouterHookState) -> Iterator[RouterHookState]:
    token = CURRENT.set(tap)
    try:
        yield tap
    finally:
        CURRENT.reset(token)
        tap.heard = None  # a layer that runs again is steered as before, but is not heard twice


@dataclass
class Routers:
    modules: dict[int, Any]  # by the index of their layer; a model may have dense layers too
    gate: RouterGate
    experts: int
    top_k: int

    @classmethod
    def of(cls, model: nn.Module) -> "Routers | None":
        """None unless the model has routers that we know. It may be on the meta device."""
        modules: dict[int, Any] = {
            int(layer[1]): module
            for name, module in model.named_modules()
            if type(module).__name__ in GATES and (layer := re.search(r"\blayers\.(\d+)\.", name))
        }
        if not modules:
            return None
        first = next(iter(modules.values()))
        return cls(modules, GATES[type(first).__name__], first.num_experts, first.top_k)

    def hook(self) -> None:
        """Outside `tapped`, the hooks do nothing."""
        for number, module in enumerate(self.modules.values()):
            module.register_forward_pre_hook(partial(before_router, number))
            module.register_forward_hook(partial(after_router, number, self.gate))


def before_router(number: int, router: nn.Module, inputs: tuple[Tensor]) -> Tensor | None:
    tap, (states,) = CURRENT.get(), inputs
    if tap is None or tap.noise is None:
        return None
    return (states * tap.noise(number).view(states.shape)).to(states.dtype)


def after_router(
    number: int, gate: RouterGate, router: nn.Module, inputs: object, output: tuple[Tensor, Tensor, Tensor]
) -> tuple[Tensor, Tensor, Tensor] | None:
    if (tap := CURRENT.get()) is None:
        return None
    logits, weights, experts = output
    if tap.forced is not None:
        experts = tap.forced[:, number].long()
        weights = gate.weights(router, logits.float(), experts).to(weights.dtype)
    if tap.heard is not None:
        ranked = experts if gate.ranks else experts.gather(1, weights.detach().argsort(descending=True, stable=True))
        tap.heard.append((logits, ranked))
    return logits, weights, experts


def has_experts(model: nn.Module) -> bool:
    return any(name.endswith(".experts") or "Experts" in type(each).__name__ for name, each in model.named_modules())


@dataclass
class RoutingOverride:
    """For one forward pass. What a token gets depends on its own sequence alone, never on the rest of the batch."""

    routers: Routers
    routes: Sequence[np.ndarray] | None = None  # to force: for each sequence, [tokens, layers, k]
    noise: Tensor | None = None  # [draws, width], factors for a router's input. A token's prefix picks its draw
    reader: Reader | None = None
    heard: list[tuple[Tensor, Tensor]] = field(default_factory=list)

    def marks(self) -> list[list[bytes]] | None:
        """Tokens that were routed differently are different computations, and cannot share a node of a prefix tree."""
        return None if self.routes is None else [[token.tobytes() for token in routes] for routes in self.routes]

    @contextmanager
    def over(self, sequences: Sequence[Sequence[int]], paths: list[list[int]], ids: Tensor) -> Iterator[None]:
        """The model is about to run on `ids`, where `paths` has the row of each token of `sequences`."""
        tap, rows = RouterHookState(heard=self.heard if self.reader else None), [row for path in paths for row in path]
        if self.routes is not None:
            shape = (ids.numel(), len(self.routers.modules), 1)
            forced = np.tile(np.arange(self.routers.top_k, dtype=np.int16), shape)  # padding goes anywhere
            forced[rows] = np.concatenate(self.routes)
            tap.forced = torch.from_numpy(forced).to(ids.device)
        if (noise := self.noise) is not None:
            keys = np.zeros(ids.numel(), dtype=np.int64)
            keys[rows] = [key for sequence in sequences for key in prefix_keys(sequence)]
            draws = torch.from_numpy(keys).to(ids.device)
            tap.noise = lambda number: noise[draws * (number + 1) % PRIME % len(noise)]
        with tapped(tap):
            yield

    def read(self, rows: Tensor) -> dict[str, Tensor]:  # rows: [tokens]
        if not self.reader:
            return {}
        logits, routes = (torch.stack(each, dim=1).index_select(0, rows) for each in zip(*self.heard, strict=True))
        return self.reader(self.routers.gate.shares(logits.float()), routes)


def prefix_keys(sequence: Sequence[int]) -> list[int]:
    """For each token, a hash of the sequence up to and including it."""
    return list(accumulate(sequence, lambda key, token: (key + token + 1) * 48271 % PRIME, initial=0))[1:]
