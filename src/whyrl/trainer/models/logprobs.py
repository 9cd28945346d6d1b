"""Log-probs of chosen tokens, without ever holding batch × length × vocabulary."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from whyrl.trainer.models.hardware import gpu_memory
from whyrl.trainer.models.packing import take_rows
from whyrl.trainer.models.policy import Policy
from whyrl.trainer.models.routers import RoutingOverride

CHUNK_LOGITS = 2**24  # This many are held at one time on a CPU: 64 MB in fp32.
GPU_BYTES_PER_LOGIT = 256  # A chunk and its gradients take 12 bytes for each logit, so at most 5% of a GPU.


@dataclass(frozen=True)
class Chunk:
    """Some tokens, and the distributions that they were drawn from. Tokens after the same prefix share a row."""

    features: Tensor  # [rows, width]
    logprobs: Tensor  # [rows, vocabulary]
    rows: Tensor  # [tokens]
    tokens: Tensor  # [tokens], their indices among all the scored tokens; on the CPU
    targets: Tensor  # [tokens], their ids

    def at(self, ids: Tensor) -> Tensor:  # [tokens, ids] -> [tokens, ids], log-probs
        indices = self.rows[:, None] * self.logprobs.shape[1] + ids
        return take_rows(self.logprobs.flatten(), indices.flatten()).view_as(ids)


# Computes whatever needs the whole distribution, as named tensors with one entry per token.
LogitStatistic = Callable[[Chunk], dict[str, Tensor]]


def entropy(chunk: Chunk) -> dict[str, Tensor]:
    return {"entropy": take_rows(-(chunk.logprobs.exp() * chunk.logprobs).sum(-1), chunk.rows)}


def score_tokens(
    policy: Policy,
    sequences: Sequence[Sequence[int]],
    masks: Sequence[Sequence[bool]],  # the tokens to score; never a sequence's first
    temperature: float,
    statistics: Sequence[LogitStatistic] = (),
    override: RoutingOverride | None = None,
) -> dict[str, Tensor]:  # `logprobs` and the statistics, each [scored tokens, ...], in the order given
    # A sequence's last token predicts nothing, so it need not go through the model.
    features, paths = policy.features([sequence[:-1] for sequence in sequences], override)
    scored = [
        (path[position - 1], sequence[position])
        for sequence, mask, path in zip(sequences, masks, paths, strict=True)
        for position in range(1, len(sequence))
        if mask[position]
    ]
    rows, targets = torch.tensor(scored).unbind(1)
    router_outputs = override.compute_statistic(rows.to(policy.device)) if override else {}
    rows, row_of = rows.unique(return_inverse=True)
    size = chunk_rows(policy)
    head_weight = summed_in_fp32(policy) if len(rows) > size else lambda: None

    def score(features: Tensor, rows: Tensor, targets: Tensor, tokens: Tensor) -> dict[str, Tensor]:
        chunk = Chunk(features, log_softmax(policy.head(features, head_weight()), temperature), rows, tokens, targets)
        outputs = {"logprobs": chunk.at(targets[:, None])[:, 0]}
        return outputs | {name: value for statistic in statistics for name, value in statistic(chunk).items()}

    # Indices cross to the device once, in the order of the chunks: each crossing makes the host wait for a GPU.
    order, counts = (row_of // size).argsort(stable=True), (row_of // size).bincount().tolist()
    indices = torch.stack([row_of[order] % size, targets[order], order.argsort()])
    inner_rows, targets, inverse_order = indices.to(policy.device)
    parts = features.index_select(0, rows.to(policy.device)).split(size)
    first, *others = zip(parts, inner_rows.split(counts), targets.split(counts), order.split(counts), strict=True)
    # The backward pass recomputes a chunk's logits, so they need not be kept. It begins with the chunk that ran last.
    pieces = [checkpoint(score, *chunk, use_reentrant=False) for chunk in others]
    pieces.insert(0, score(*first))
    outputs = {name: torch.cat([piece[name] for piece in pieces]).index_select(0, inverse_order) for name in pieces[0]}
    return outputs | router_outputs


def chunk_logits(gpu_memory: int) -> int:
    """Return how many logits a chunk has on a GPU of this many bytes. Each chunk reads the head's weight again."""
    return max(CHUNK_LOGITS, 1 << (gpu_memory // GPU_BYTES_PER_LOGIT).bit_length() - 1)


def chunk_rows(policy: Policy) -> int:
    memory = gpu_memory(policy.device)
    return max(
        1, (chunk_logits(memory) if memory else CHUNK_LOGITS) // policy.model.config.get_text_config().vocab_size
    )


def summed_in_fp32(policy: Policy) -> Callable[[], Tensor | None]:
    """Return a function that gives each chunk the head's weight. Autograd would add their gradients in bf16."""
    head = policy.model.get_output_embeddings()
    is_plain = policy.separate_head and type(head) is nn.Linear and head.weight.dtype != torch.float32
    if not (is_plain and head.weight.requires_grad and torch.is_grad_enabled()):
        return lambda: None
    total: list[Tensor] = []
    shared = ReturnSum.apply(head.weight, total)
    return lambda: AddToSum.apply(shared, total)


class AddToSum(torch.autograd.Function):
    """This is the identity, but its gradient goes to an fp32 sum instead of its input."""

    @staticmethod
    def forward(ctx: Any, weight: Tensor, total: list[Tensor]) -> Tensor:
        ctx.total = total
        return weight.view_as(weight)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[None, None]:
        ctx.total[:] = [ctx.total[0].add_(grad) if ctx.total else grad.float()]
        return None, None


class ReturnSum(torch.autograd.Function):
    """This is the identity, and its gradient is that sum. Autograd runs it after every `AddToSum` that used it."""

    @staticmethod
    def forward(ctx: Any, weight: Tensor, total: list[Tensor]) -> Tensor:
        ctx.total, ctx.dtype = total, weight.dtype
        ctx.set_materialize_grads(False)
        return weight.view_as(weight)

    @staticmethod
    def backward(ctx: Any, _: None) -> tuple[Tensor | None, None]:
        return ctx.total.pop().to(ctx.dtype) if ctx.total else None, None


def log_softmax(logits: Tensor, temperature: float) -> Tensor:  # [rows, vocabulary], in fp32
    """Return the sampled distribution. Sampler and learner both call this, so they cannot differ on it."""
    return torch.log_softmax(logits if temperature == 1 else logits.float() / temperature, -1, dtype=torch.float32)
