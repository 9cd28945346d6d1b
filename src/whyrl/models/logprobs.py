"""Log-probs of chosen tokens, without ever holding batch × length × vocabulary."""

from collections.abc import Sequence

import torch
from torch import Tensor
from torch.utils.checkpoint import checkpoint

from whyrl.models.policy import Policy

CHUNK_LOGITS = 2**24  # held at one time: 64 MB in fp32


def token_logprobs(
    policy: Policy,
    sequences: Sequence[Sequence[int]],
    masks: Sequence[Sequence[bool]],  # the tokens to score; never a sequence's first
    temperature: float,
    with_entropy: bool = False,
) -> tuple[Tensor, Tensor | None]:  # log-probs and entropies, each [scored tokens], in the order given
    # A sequence's last token predicts nothing, so it need not go through the model.
    features, paths = policy.features([sequence[:-1] for sequence in sequences])
    scored = [
        (path[position - 1], sequence[position])
        for sequence, mask, path in zip(sequences, masks, paths, strict=True)
        for position in range(1, len(sequence))
        if mask[position]
    ]
    rows, targets = torch.tensor(scored).unbind(1)
    # Tokens that follow the same prefix share one row of logits.
    rows, row_of = rows.unique(return_inverse=True)
    size = max(1, CHUNK_LOGITS // policy.model.config.get_text_config().vocab_size)
    pieces, order = [], []
    for index, chunk in enumerate(features.index_select(0, rows.to(policy.device)).split(size)):
        inside = (row_of // size == index).nonzero().flatten()
        wanted = (row_of[inside] % size).to(policy.device), targets[inside].to(policy.device)
        # The backward pass forms the chunk's logits again, and so does not have to keep them.
        pieces.append(checkpoint(score, policy, chunk, *wanted, temperature, with_entropy, use_reentrant=False))
        order.append(inside)
    scores = torch.cat(pieces, dim=1).index_select(1, torch.cat(order).argsort().to(policy.device))
    return scores[0], scores[1] if with_entropy else None


def score(
    policy: Policy, features: Tensor, rows: Tensor, targets: Tensor, temperature: float, with_entropy: bool
) -> Tensor:  # [chunk, width], [tokens], [tokens] -> [1 or 2, tokens]
    logprobs = log_softmax(policy.head(features), temperature)
    scores = [logprobs.flatten().index_select(0, rows * logprobs.shape[1] + targets)]
    if with_entropy:
        scores.append(-(logprobs.exp() * logprobs).sum(-1).index_select(0, rows))
    return torch.stack(scores)


def log_softmax(logits: Tensor, temperature: float) -> Tensor:  # [rows, vocabulary], in fp32
    """The sampled distribution. Sampler and learner both take it from here, so they cannot differ on it."""
    return torch.log_softmax(logits if temperature == 1 else logits.float() / temperature, -1, dtype=torch.float32)
