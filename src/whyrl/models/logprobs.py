"""Log-probs of chosen tokens, without ever holding batch × length × vocabulary."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.utils.checkpoint import checkpoint

from whyrl.models.policy import Policy
from whyrl.models.steering import Steering

CHUNK_LOGITS = 2**24  # held at one time: 64 MB in fp32


@dataclass(frozen=True)
class Chunk:
    """Some tokens, and the distributions that they were drawn from. Tokens after the same prefix share a row."""

    features: Tensor  # [rows, width]
    logprobs: Tensor  # [rows, vocabulary]
    rows: Tensor  # [tokens]
    tokens: Tensor  # [tokens], their places among all the scored tokens; on the CPU

    def at(self, ids: Tensor) -> Tensor:  # [tokens, ids] -> [tokens, ids], log-probs
        places = self.rows[:, None] * self.logprobs.shape[1] + ids
        return self.logprobs.flatten().index_select(0, places.flatten()).view_as(ids)


# Whatever needs the whole distribution: named tensors, each with an entry a token.
Measure = Callable[[Chunk], dict[str, Tensor]]


def entropy(chunk: Chunk) -> dict[str, Tensor]:
    return {"entropy": -(chunk.logprobs.exp() * chunk.logprobs).sum(-1).index_select(0, chunk.rows)}


def score_tokens(
    policy: Policy,
    sequences: Sequence[Sequence[int]],
    masks: Sequence[Sequence[bool]],  # the tokens to score; never a sequence's first
    temperature: float,
    measures: Sequence[Measure] = (),
    steering: Steering | None = None,
) -> dict[str, Tensor]:  # `logprobs` and what was measured, each [scored tokens, ...], in the order given
    # A sequence's last token predicts nothing, so it need not go through the model.
    features, paths = policy.features([sequence[:-1] for sequence in sequences], steering)
    scored = [
        (path[position - 1], sequence[position])
        for sequence, mask, path in zip(sequences, masks, paths, strict=True)
        for position in range(1, len(sequence))
        if mask[position]
    ]
    rows, targets = torch.tensor(scored).unbind(1)
    routed = steering.read(rows.to(policy.device)) if steering else {}
    rows, row_of = rows.unique(return_inverse=True)
    size = max(1, CHUNK_LOGITS // policy.model.config.get_text_config().vocab_size)

    def score(features: Tensor, inside: Tensor) -> dict[str, Tensor]:
        logprobs = log_softmax(policy.head(features), temperature)
        chunk = Chunk(features, logprobs, (row_of[inside] % size).to(policy.device), inside)
        chosen = chunk.at(targets[inside, None].to(policy.device))[:, 0]
        return {"logprobs": chosen} | {name: value for measure in measures for name, value in measure(chunk).items()}

    pieces, order = [], []
    for index, part in enumerate(features.index_select(0, rows.to(policy.device)).split(size)):
        order.append((row_of // size == index).nonzero().flatten())
        # The backward pass forms the chunk's logits again, and so does not have to keep them.
        pieces.append(checkpoint(score, part, order[-1], use_reentrant=False))
    places = torch.cat(order).argsort().to(policy.device)
    return {name: torch.cat([piece[name] for piece in pieces]).index_select(0, places) for name in pieces[0]} | routed


def log_softmax(logits: Tensor, temperature: float) -> Tensor:  # [rows, vocabulary], in fp32
    """The sampled distribution. Sampler and learner both take it from here, so they cannot differ on it."""
    return torch.log_softmax(logits if temperature == 1 else logits.float() / temperature, -1, dtype=torch.float32)
