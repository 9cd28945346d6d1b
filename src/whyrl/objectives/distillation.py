"""Reverse KL from the student to its teacher, at the places that the student itself reached."""

import torch
from torch import Tensor

LEAST_REST = 1e-7  # fp32 cannot tell a smaller remainder from 0


def full_kl(student: Tensor, teacher: Tensor) -> Tensor:  # log-probs, [rows, vocabulary] each -> [rows]
    """Models of one family pad their vocabularies to different sizes, with tokens that are never written."""
    size = min(student.shape[1], teacher.shape[1])
    return (student[:, :size].exp() * (student[:, :size] - teacher[:, :size])).sum(-1)


def top_k_kl(student: Tensor, teacher: Tensor) -> Tensor:  # log-probs of the same K tokens, [rows, K] each -> [rows]
    """All other tokens count as one more. Without that, a student could lower the sum by leaving the K altogether."""
    return full_kl(with_rest(student), with_rest(teacher))


def with_rest(logprobs: Tensor) -> Tensor:  # [rows, K] -> [rows, K + 1]
    rest = (1 - logprobs.exp().sum(-1, keepdim=True)).clamp(min=LEAST_REST)
    return torch.cat([logprobs, rest.log()], dim=-1)
