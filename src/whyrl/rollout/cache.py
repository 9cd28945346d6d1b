"""A preallocated key-value cache whose rows can fork and finish."""

import torch
import torch.nn.functional as F
from torch import Tensor

from whyrl.models.packing import gather, pack
from whyrl.models.policy import Policy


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

    def prefill(self, prompts: list[list[int]]) -> Tensor:  # -> [prompts, vocabulary]
        device, tree = self.policy.device, pack(prompts, self.policy.device)
        self.filled = max(map(len, prompts))
        self.starts = torch.tensor([self.filled - len(prompt) for prompt in prompts], device=device)
        nodes = torch.tensor([[0] * (self.filled - len(path)) + path for path in tree.paths], device=device)

        def store(states: Tensor) -> Tensor:  # [1, heads, nodes, dim] -> [slots, heads, columns, dim]
            cache = states.new_empty(self.slots, states.shape[1], self.filled + self.max_tokens, states.shape[3])
            cache[: len(prompts), :, : self.filled] = gather(states[0].transpose(0, 1), nodes)
            return cache

        def attend(layer: int, q: Tensor, k: Tensor, v: Tensor, scale: float | None, window: int | None) -> Tensor:
            self.cache[layer] = store(k), store(v)
            return tree.attend(layer, q, k, v, scale, window)

        features = self.policy.trunk(tree.ids[None], position_ids=tree.positions[None], attend=attend)
        return self.policy.head(features[0, nodes[:, -1]])

    def step(self, parents: list[int], tokens: list[int]) -> Tensor:  # -> [rows, vocabulary]
        """Row `i` becomes row `parents[i]` followed by `tokens[i]`."""
        device = self.policy.device
        if moved := [row for row, parent in enumerate(parents) if row != parent]:
            to, source = torch.tensor([moved, [parents[row] for row in moved]], device=device)
            for pair in self.cache.values():
                for cache in pair:
                    written = cache[:, :, : self.filled]
                    written.index_copy_(0, to, written.index_select(0, source))
        self.starts = self.starts[parents]
        positions = self.filled - self.starts
        self.filled, self.masks = self.filled + 1, {}
        ids = torch.tensor(tokens, device=device)
        features = self.policy.trunk(ids[:, None], position_ids=positions[:, None], attend=self.attend)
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
