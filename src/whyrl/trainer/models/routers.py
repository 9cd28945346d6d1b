"""Hooks that record, and can override, the choices of a mixture of experts' routers.

In transformers a router maps hidden states to (logits, weights, experts). That is enough to add noise to its input and
to record its output. Forcing other experts also needs its formula for the weights, which is a `RouterGate`.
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

# (probs [tokens, layers, experts], routes [tokens, layers, k]) -> named tensors, each with one entry per token
RouterStatistic = Callable[[Tensor, Tensor], dict[str, Tensor]]


@dataclass(frozen=True)
class RouterGate:
    shares: Callable[[Tensor], Tensor]  # logits -> each expert's probability
    weights: Callable[[Any, Tensor, Tensor], Tensor]  # router, logits [rows, experts], experts [rows, k] -> [rows, k]
    is_sorted: bool  # the router lists its heaviest expert first


def softmax_weights(router: Any, logits: Tensor, experts: Tensor) -> Tensor:
    if getattr(router, "norm_topk_prob", True):
        return logits.gather(1, experts).softmax(-1)
    return logits.softmax(-1).gather(1, experts)


def sigmoid_weights(router: Any, logits: Tensor, experts: Tensor) -> Tensor:
    logits = logits.gather(1, experts)
    return (sigmoid_probs(logits) if router.norm_topk_prob else logits.sigmoid()) * router.routed_scaling_factor


def sigmoid_probs(logits: Tensor) -> Tensor:
    return nn.functional.logsigmoid(logits).softmax(-1)


SOFTMAX = RouterGate(partial(torch.softmax, dim=-1), softmax_weights, is_sorted=True)
SIGMOID = RouterGate(sigmoid_probs, sigmoid_weights, is_sorted=False)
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
    """The inputs and outputs of the hooks in one forward pass. Rows are the model's input tokens, flattened."""

    forced: Tensor | None = None  # [rows, layers, k]
    noise: Callable[[int], Tensor] | None = None  # a router's number -> [rows, width], factors for its input
    recorded: list[tuple[Tensor, Tensor]] | None = field(default_factory=list)  # each router's logits and experts

    def pop_routes(self) -> Tensor:  # -> [rows, layers, k], the heaviest expert first
        """Return the routes of the last pass, and clear the record for the next."""
        assert self.recorded
        routes, self.recorded = torch.stack([experts for _, experts in self.recorded], dim=1).short(), []
        return routes


# This is a context variable because gradient checkpointing reruns a layer later, in a copy of the context.
HOOK_STATE: ContextVar[RouterHookState | None] = ContextVar("router_hook_state", default=None)


@contextmanager
def router_hooks(state: RouterHookState) -> Iterator[RouterHookState]:
    token = HOOK_STATE.set(state)
    try:
        yield state
    finally:
        HOOK_STATE.reset(token)
        state.recorded = None  # a layer that runs again keeps its override, but is not recorded twice


@dataclass
class Routers:
    modules: dict[int, Any]  # by the index of their layer; a model may have dense layers too
    gate: RouterGate
    experts: int
    top_k: int

    @classmethod
    def of(cls, model: nn.Module) -> "Routers | None":
        """Find the model's routers, or return None if it has no known ones. It may be on the meta device."""
        modules: dict[int, Any] = {
            int(layer[1]): module
            for name, module in model.named_modules()
            if type(module).__name__ in GATES and (layer := re.search(r"\blayers\.(\d+)\.", name))
        }
        if not modules:
            return None
        first = next(iter(modules.values()))
        return cls(modules, GATES[type(first).__name__], first.num_experts, first.top_k)

    def register_hooks(self) -> None:
        """Register the hooks, which do nothing outside `router_hooks`."""
        for number, module in enumerate(self.modules.values()):
            module.register_forward_pre_hook(partial(add_router_noise, number))
            module.register_forward_hook(partial(force_and_record_routes, number, self.gate))


def add_router_noise(number: int, router: nn.Module, inputs: tuple[Tensor]) -> Tensor | None:
    state, (states,) = HOOK_STATE.get(), inputs
    if state is None or state.noise is None:
        return None
    return (states * state.noise(number).view(states.shape)).to(states.dtype)


def force_and_record_routes(
    number: int, gate: RouterGate, router: nn.Module, inputs: object, output: tuple[Tensor, Tensor, Tensor]
) -> tuple[Tensor, Tensor, Tensor] | None:
    if (state := HOOK_STATE.get()) is None:
        return None
    is_reversed = not output[0].is_floating_point()  # Granite's routers are, in some releases of transformers.
    logits, weights, experts = output[::-1] if is_reversed else output
    if state.forced is not None:
        experts = state.forced[:, number].long()
        weights = gate.weights(router, logits.float(), experts).to(weights.dtype)
    if state.recorded is not None:
        order = None if gate.is_sorted else weights.detach().argsort(descending=True, stable=True)
        ranked = experts if order is None else experts.gather(1, order)
        state.recorded.append((logits, ranked))
    return (experts, weights, logits) if is_reversed else (logits, weights, experts)


def has_experts(model: nn.Module) -> bool:
    return any(name.endswith(".experts") or "Experts" in type(each).__name__ for name, each in model.named_modules())


@dataclass
class RoutingOverride:
    """Routing for whole sequences in one forward pass. A token's routing never depends on the rest of the batch."""

    routers: Routers
    routes: Sequence[np.ndarray] | None = None  # to force: for each sequence, [tokens, layers, k]
    noise: Tensor | None = None  # [draws, width], factors for a router's input. A token's prefix picks its row
    statistic: RouterStatistic | None = None
    recorded: list[tuple[Tensor, Tensor]] = field(default_factory=list)

    def route_keys(self) -> list[list[bytes]] | None:
        """Return a key per token, so that differently routed tokens do not share a node of the prefix tree."""
        return None if self.routes is None else [[token.tobytes() for token in routes] for routes in self.routes]

    @contextmanager
    def applied(self, sequences: Sequence[Sequence[int]], paths: list[list[int]], ids: Tensor) -> Iterator[None]:
        """Override a pass over `ids`, where `paths` gives the row of each token of `sequences`."""
        state = RouterHookState(recorded=self.recorded if self.statistic else None)
        rows = [row for path in paths for row in path]
        if self.routes is not None:
            shape = (ids.numel(), len(self.routers.modules), 1)
            forced = np.tile(np.arange(self.routers.top_k, dtype=np.int16), shape)  # padding goes anywhere
            forced[rows] = np.concatenate(self.routes)
            state.forced = torch.from_numpy(forced).to(ids.device)
        if (noise := self.noise) is not None:
            keys = np.zeros(ids.numel(), dtype=np.int64)
            keys[rows] = [key for sequence in sequences for key in prefix_keys(sequence)]
            draws = torch.from_numpy(keys).to(ids.device)
            state.noise = lambda number: noise[draws * (number + 1) % PRIME % len(noise)]
        with router_hooks(state):
            yield

    def compute_statistic(self, rows: Tensor) -> dict[str, Tensor]:  # rows: [tokens]
        if not self.statistic:
            return {}
        logits, routes = (torch.stack(each, dim=1).index_select(0, rows) for each in zip(*self.recorded, strict=True))
        return self.statistic(self.routers.gate.shares(logits.float()), routes)


def prefix_keys(sequence: Sequence[int]) -> list[int]:
    """Return, for each token, a hash of the sequence up to and including it."""
    return list(accumulate(sequence, lambda key, token: (key + token + 1) * 48271 % PRIME, initial=0))[1:]
