"""Sequences as a prefix tree, so that a token which several of them share is computed once.

A group shares its prompt, all groups share the system prompt, and completions often open alike. The tree's nodes go
through the model as one row with no padding. Only attention needs to know that they are a tree: there, each branch
(the nodes that one sequence added) attends to its own path from the root, so cost stays linear in the group's size.
"""

from collections.abc import Hashable, Sequence
from dataclasses import dataclass, field
from itertools import repeat
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

MAX_PADDING = 2.0  # a bucket's padded attention may cost this many times its useful part
MAX_PLAIN_KEYS = 512  # up to here plain matmuls are faster on a CPU in bf16, and up to a quarter of this in fp32
MASK_ALIGNMENT = 8  # CUDA pads a mask whose rows are not aligned, and each layer keeps its copy for the backward pass

# cuDNN's attention builds a plan for each new shape, and here nearly every pass and every sampled token has one.
torch.backends.cuda.enable_cudnn_sdp(False)


class Branch(NamedTuple):
    path: list[int]  # nodes, from the root
    new: int  # how many of them, at the end, this branch added


@dataclass
class Bucket:
    """Branches of similar size, padded into one attention call."""

    queries: Tensor  # [branches, Q] nodes
    keys: Tensor  # [branches, K] nodes
    positions: Tensor  # [branches, Q], of the queries; a key's position is its column
    masks: dict[int | None, Tensor] = field(default_factory=dict)  # by sliding window, shared by the layers

    def attend(self, query: Tensor, key: Tensor, value: Tensor, scale: float | None, window: int | None) -> Tensor:
        """[nodes, heads, dim] each -> [branches * Q, heads, dim]"""
        query, key, value = gather(query, self.queries), gather(key, self.keys), gather(value, self.keys)
        if query.is_cpu and key.shape[2] <= MAX_PLAIN_KEYS // (4 if query.dtype == torch.float32 else 1):
            out = plain_attention(query, key, value, self.mask(window, query.dtype), scale)
            return out.transpose(1, 2).flatten(0, 1)
        # With a query for every key the mask is the plain causal one, for which there are faster kernels.
        causal = self.queries is self.keys and (window is None or window >= self.keys.shape[1])
        mask = None if causal else self.mask(window, query.dtype)
        if not (causal and query.dtype == torch.bfloat16):  # FlashAttention takes shared key heads as they are.
            key, value = repeat_kv_heads(key, query), repeat_kv_heads(value, query)
        out = F.scaled_dot_product_attention(query, key, value, mask, is_causal=causal, scale=scale, enable_gqa=True)
        return out.transpose(1, 2).flatten(0, 1)

    def mask(self, window: int | None, dtype: torch.dtype) -> Tensor:  # -> [branches, 1, Q, K]
        if window not in self.masks:
            keys = self.keys.shape[1]
            columns = torch.arange(keys + -keys % MASK_ALIGNMENT, device=self.keys.device)
            distance = self.positions[:, None, :, None] - columns
            hidden = (distance < 0) | (distance >= window) if window else distance < 0
            self.masks[window] = torch.zeros_like(hidden, dtype=dtype).masked_fill_(hidden, -torch.inf)[..., :keys]
        return self.masks[window]


@dataclass
class PrefixTree:
    ids: Tensor  # [nodes]
    positions: Tensor  # [nodes]
    paths: list[list[int]]  # each sequence's nodes
    buckets: list[Bucket]
    order: Tensor  # [nodes], the row of each node in the buckets' joined outputs

    def attend(
        self, layer: int, query: Tensor, key: Tensor, value: Tensor, scale: float | None, window: int | None
    ) -> Tensor:
        """[1, heads, nodes, dim] each -> [1, nodes, heads, dim]"""
        query, key, value = (states.squeeze(0).transpose(0, 1) for states in (query, key, value))
        outputs = [bucket.attend(query, key, value, scale, window) for bucket in self.buckets]
        return torch.cat(outputs).index_select(0, self.order).unsqueeze(0)


def pack(
    sequences: Sequence[Sequence[int]], device: torch.device, route_keys: Sequence[Sequence[Hashable]] | None = None
) -> PrefixTree:
    """Build the prefix tree. If tokens have `route_keys`, only those with the same key share a node."""
    children: dict[tuple[int, int, Hashable], int] = {}  # (parent node, token, route key) -> node
    positions: list[int] = []
    branches = []
    for number, sequence in enumerate(sequences):
        known, node, path = len(children), -1, []
        for token, route_key in zip(sequence, route_keys[number] if route_keys else repeat(None), strict=False):
            node = children.setdefault((node, token, route_key), len(children))
            path.append(node)
        branches.append(Branch(path, len(children) - known))
        positions += range(len(path) - branches[-1].new, len(path))
    buckets, order = make_buckets([branch for branch in branches if branch.new], len(children), device)
    ids = torch.tensor([token for _, token, _ in children], device=device)
    return PrefixTree(ids, torch.tensor(positions, device=device), [branch.path for branch in branches], buckets, order)


def shared_prefix(a: Sequence[object], b: Sequence[object]) -> int:
    return next((index for index, (x, y) in enumerate(zip(a, b, strict=False)) if x != y), min(len(a), len(b)))


def make_buckets(branches: list[Branch], nodes: int, device: torch.device) -> tuple[list[Bucket], Tensor]:
    """Return the attention buckets, and the row of each node in their concatenated outputs."""
    buckets, order, row = [], [0] * nodes, 0
    for members in group_by_size(branches):
        keys = pad_nodes([branch.path for branch in members], device)
        # A masked Q x K block costs more than a causal K x K one once Q passes K / 2: then every node is a query.
        whole = 2 * max(branch.new for branch in members) > keys.shape[1]
        starts = [0 if whole else len(path) - new for path, new in members]
        positions = pad_right(
            [range(start, len(path)) for start, (path, _) in zip(starts, members, strict=True)], device
        )
        queries = keys if whole else pad_nodes([path[-new:] for path, new in members], device)
        buckets.append(Bucket(queries, keys, positions))
        for start, (path, new) in zip(starts, members, strict=True):
            for position in range(len(path) - new, len(path)):
                order[path[position]] = row + position - start
            row += positions.shape[1]
    return buckets, torch.tensor(order, device=device)


def group_by_size(branches: list[Branch]) -> list[list[Branch]]:
    buckets: list[list[Branch]] = []
    for branch in sorted(branches, key=lambda branch: -branch.new):
        if buckets and padding_factor([*buckets[-1], branch]) <= MAX_PADDING:
            buckets[-1].append(branch)
        else:
            buckets.append([branch])
    return buckets


def padding_factor(branches: list[Branch]) -> float:
    block = max(new for _, new in branches) * max(len(path) for path, _ in branches)
    return len(branches) * block / sum(new * len(path) for path, new in branches)


def pad_right(rows: Sequence[Sequence[int]], device: torch.device) -> Tensor:  # -> [rows, longest], zeros on the right
    width = max(map(len, rows))
    return torch.tensor([[*row, *[0] * (width - len(row))] for row in rows], device=device)


def pad_nodes(rows: Sequence[Sequence[int]], device: torch.device) -> Tensor:  # -> [rows, longest]
    """Pad with a different node in each column. CUDA adds the gradients of one repeated node one after another."""
    width = max(map(len, rows))
    return torch.tensor([[*row, *range(len(row), width)] for row in rows], device=device)


def gather(states: Tensor, nodes: Tensor) -> Tensor:  # [nodes, heads, dim], [rows, width] -> [rows, heads, width, dim]
    return take_rows(states, nodes.flatten()).unflatten(0, nodes.shape).transpose(1, 2)


def take_rows(tensor: Tensor, rows: Tensor) -> Tensor:
    """Select rows, some more than once, by the operation whose backward pass adds in a fixed order on this device."""
    return tensor[rows] if tensor.is_cuda else tensor.index_select(0, rows)


def plain_attention(query: Tensor, key: Tensor, value: Tensor, mask: Tensor, scale: float | None) -> Tensor:
    """[rows, heads, Q, dim], twice [rows, key heads, K, dim], [rows, 1, Q, K] -> [rows, heads, Q, dim]"""
    rows, heads, length, dim = query.shape
    scores = query.reshape(rows, key.shape[1], -1, dim) @ key.mT  # heads that share a key head go in one product
    weights = mask.add(scores.view(rows, heads, length, -1), alpha=scale or dim**-0.5).softmax(-1)
    return (weights.view_as(scores) @ value).view(rows, heads, length, -1)


def repeat_kv_heads(states: Tensor, query: Tensor) -> Tensor:
    """Repeat the key or value heads on a GPU, whose memory-efficient masked kernel needs one per query head."""
    return states if states.is_cpu else states.repeat_interleave(query.shape[1] // states.shape[1], dim=1)
