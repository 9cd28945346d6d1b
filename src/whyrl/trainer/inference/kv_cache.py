"""A preallocated key-value cache whose rows can fork and finish."""

from dataclasses import dataclass

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from whyrl.trainer.models.packing import gather, pack, repeat_kv_heads, shared_prefix
from whyrl.trainer.models.policy import Attend, Policy
from whyrl.trainer.models.routers import RouterHookState, router_hooks


@dataclass(frozen=True)
class KVPrefix:
    """The KV cache of a finished turn, kept for the episode's next turn."""

    ids: list[int]
    states: dict[int, tuple[Tensor, Tensor]]  # by layer: keys and values, [heads, tokens, dim]
    routes: Tensor | None  # [tokens, layers, k]


class Decoder:
    """Runs the model a token at a time over the live rows, which always fill the cache's first slots.

    Prompts are aligned on the right, so every row writes its next token in the same column.
    """

    def __init__(self, policy: Policy, slots: int, max_tokens: int) -> None:
        self.policy, self.slots, self.max_tokens = policy, slots, max_tokens
        self.cache: dict[int, tuple[Tensor, Tensor]] = {}  # by layer: keys and values, [slots, heads, columns, dim]
        self.starts = torch.empty(0)  # [rows], the column at which each row's prompt starts
        self.filled = 0  # columns
        self.masks: dict[int | None, Tensor | None] = {}  # by sliding window, for the current token
        self.routes: Tensor | None = None  # [slots, columns, layers, k], in a mixture of experts

    def run(self, ids: Tensor, positions: Tensor, attend: Attend) -> tuple[Tensor, Tensor | None]:
        """Return the trunk's output, and the experts that it chose for the flattened `ids`, [tokens, layers, k]."""
        if not self.policy.routers:
            return self.policy.trunk(ids, position_ids=positions, attend=attend), None
        with router_hooks(RouterHookState()) as state:
            return self.policy.trunk(ids, position_ids=positions, attend=attend), state.pop_routes()

    def prefill(self, prompts: list[list[int]]) -> Tensor:  # -> [prompts, vocabulary]
        device, tree = self.policy.device, pack(prompts, self.policy.device)
        self.filled = max(map(len, prompts))
        self.starts = torch.tensor([self.filled - len(prompt) for prompt in prompts], device=device)
        nodes = torch.tensor([[0] * (self.filled - len(path)) + path for path in tree.paths], device=device)

        def store(states: Tensor) -> Tensor:  # [1, heads, nodes, dim] -> [slots, heads, columns, dim]
            cache = self.new_cache(states)
            cache[: len(prompts), :, : self.filled] = gather(states[0].transpose(0, 1), nodes)
            return cache

        def attend(layer: int, q: Tensor, k: Tensor, v: Tensor, scale: float | None, window: int | None) -> Tensor:
            self.cache[layer] = store(k), store(v)
            return tree.attend(layer, q, k, v, scale, window)

        features, routes = self.run(tree.ids[None], tree.positions[None], attend)
        if routes is not None:
            self.store_routes([routes[path] for path in tree.paths])
        return self.policy.head(features[0, nodes[:, -1]])

    def prefill_from_cache(self, prompts: list[list[int]], prefixes: list[KVPrefix | None]) -> Tensor:
        """Do as `prefill` does, but run the model only on the tokens that the cached prefixes do not cover."""
        device = self.policy.device
        cached = [shared_prefix(ids[:-1], kv.ids) if kv else 0 for ids, kv in zip(prompts, prefixes, strict=True)]
        fresh = [range(start, len(prompt)) for start, prompt in zip(cached, prompts, strict=True)]
        counts = list(map(len, fresh))
        self.filled = max(map(len, prompts))
        self.starts = torch.tensor([self.filled - len(prompt) for prompt in prompts], device=device)

        def attend(layer: int, q: Tensor, k: Tensor, v: Tensor, scale: float | None, window: int | None) -> Tensor:
            self.cache[layer] = self.new_cache(k), self.new_cache(v)
            outputs = []
            for row, (query, *new) in enumerate(zip(*(x.split(counts, dim=2) for x in (q, k, v)), strict=True)):
                columns = slice(self.filled - len(prompts[row]), self.filled)
                keys, values = (cache[row : row + 1, :, columns] for cache in self.cache[layer])
                keys[:, :, cached[row] :], values[:, :, cached[row] :] = new
                if prefix := prefixes[row]:
                    for target, source in zip((keys, values), prefix.states[layer], strict=True):
                        target[0, :, : cached[row]] = source[:, : cached[row]]
                outputs.append(attend_at_end(query, keys, values, scale, window))
            return torch.cat(outputs, dim=2).transpose(1, 2)

        ids = torch.tensor([[id for prompt, start in zip(prompts, cached, strict=True) for id in prompt[start:]]])
        positions = torch.tensor([[position for span in fresh for position in span]])
        features, routes = self.run(ids.to(device), positions.to(device), attend)
        if routes is not None:
            earlier = [kv.routes if kv and kv.routes is not None else routes[:0] for kv in prefixes]
            parts = zip(earlier, cached, routes.split(counts), strict=True)
            self.store_routes([torch.cat([old[:start], new]) for old, start, new in parts])
        return self.policy.head(features[0, torch.tensor(counts).cumsum(0) - 1])

    def new_cache(self, states: Tensor) -> Tensor:  # [1, heads, tokens, dim] -> [slots, heads, columns, dim]
        cache = states.new_empty(self.slots, states.shape[1], self.filled + self.max_tokens, states.shape[3])
        cache[:, :, : self.filled] = 0  # a mask hides the padding, but not a NaN in it
        return cache

    def store_routes(self, prompts: list[Tensor]) -> None:  # each [tokens, layers, k]
        self.routes = prompts[0].new_empty(self.slots, self.filled + self.max_tokens, *prompts[0].shape[1:])
        for row, routes in enumerate(prompts):
            self.routes[row, self.filled - len(routes) : self.filled] = routes

    def routes_of(self, row: int) -> np.ndarray | None:  # -> [the row's tokens, layers, k]
        if self.routes is None:
            return None
        return self.routes[row, int(self.starts[row]) : self.filled].to("cpu", copy=True).numpy()

    def copy_prefix(self, row: int, ids: list[int]) -> KVPrefix:
        """Copy the cache of a row, whose tokens are `ids`."""
        columns = slice(self.filled - len(ids), self.filled)
        states = {n: (k[row, :, columns].clone(), v[row, :, columns].clone()) for n, (k, v) in self.cache.items()}
        return KVPrefix(ids, states, None if self.routes is None else self.routes[row, columns].clone())

    def step(self, parents: list[int], tokens: list[int]) -> Tensor:  # -> [rows, vocabulary]
        """Row `i` becomes row `parents[i]` followed by `tokens[i]`."""
        device = self.policy.device
        if moved := [row for row, parent in enumerate(parents) if row != parent]:
            to, source = torch.tensor([moved, [parents[row] for row in moved]], device=device)
            for pair in self.cache.values():
                for cache in pair:
                    written = cache[:, :, : self.filled]
                    written.index_copy_(0, to, written.index_select(0, source))
            if self.routes is not None:
                self.routes[to, : self.filled] = self.routes[source, : self.filled]
        self.starts = self.starts[parents]
        positions = self.filled - self.starts
        self.filled, self.masks = self.filled + 1, {}
        ids = torch.tensor(tokens, device=device)
        features, routes = self.run(ids[:, None], positions[:, None], self.attend)
        if routes is not None and self.routes is not None:
            self.routes[: len(tokens), self.filled - 1] = routes
        return self.policy.head(features[:, 0])

    def attend(
        self, layer: int, query: Tensor, key: Tensor, value: Tensor, scale: float | None, window: int | None
    ) -> Tensor:
        """[rows, heads, 1, dim] each -> [rows, 1, heads, dim]"""
        rows, heads = query.shape[:2]
        first = max(0, self.filled - window) if window else 0
        keys, values = (cache[:rows, :, first : self.filled] for cache in self.cache[layer])
        keys[:, :, -1:], values[:, :, -1:] = key, value
        if window not in self.masks:
            padding = torch.arange(first, self.filled, device=query.device) < self.starts[:, None, None, None]
            self.masks[window] = torch.where(padding, -torch.inf, 0.0).to(query.dtype) if padding.any() else None
        # The query heads that share a key head pose as its queries, so the cache is read once and never copied.
        query = query.reshape(rows, key.shape[1], -1, query.shape[3])
        out = F.scaled_dot_product_attention(query, keys, values, self.masks[window], scale=scale)
        return out.reshape(rows, 1, heads, -1)


def attend_at_end(query: Tensor, key: Tensor, value: Tensor, scale: float | None, window: int | None) -> Tensor:
    """Attend from the keys' last Q tokens. [1, heads, Q, dim], twice [1, key heads, K, dim] -> [1, heads, Q, dim]"""
    columns = torch.arange(key.shape[2], device=key.device)
    distance = columns[-query.shape[2] :, None] - columns
    visible = (distance >= 0) & (distance < (window or key.shape[2]))
    key, value = repeat_kv_heads(key, query), repeat_kv_heads(value, query)
    return F.scaled_dot_product_attention(query, key, value, visible, scale=scale, enable_gqa=True)
