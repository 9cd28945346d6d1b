"""Whether two models are alike enough for each part. Asked before any weights load."""

import copy

import torch
from transformers import AutoModelForCausalLM

from whyrl.errors import InputError
from whyrl.trainer.models.loading import ModelSource, vocabulary_difference


def require_match(base: ModelSource, trained: ModelSource, parts: list[str]) -> None:
    obstacles = {}
    if {"forks", "drift", "weights"} & set(parts) and (reason := other_words(base, trained)):
        obstacles = dict.fromkeys(("forks", "drift", "weights"), reason)
    elif "weights" in parts and (reason := other_shapes(base, trained)):
        obstacles = {"weights": reason}
    if blocked := [part for part in parts if part in obstacles]:
        rest = ",".join(part for part in parts if part not in obstacles)
        cure = f"For the rest, add --parts {rest}" if rest else "pass-at-k, with --data, compares any two models."
        raise InputError(
            f"`{base.name}` and `{trained.name}` {obstacles[blocked[0]]}, which rules out {' and '.join(blocked)}. "
            f"Was the second trained from the first? {cure}"
        )


def other_words(base: ModelSource, trained: ModelSource) -> str:
    """Tokens that training added at the end do no harm, as long as the old ids mean what they meant."""
    difference = vocabulary_difference(base.tokenizer, trained.tokenizer, may_grow=True)
    return difference and f"have different vocabularies ({difference})"


def other_shapes(base: ModelSource, trained: ModelSource) -> str:
    ours, theirs = shapes(base), shapes(trained)
    if not (differing := [name for name in ours | theirs if ours.get(name) != theirs.get(name)]):
        return ""
    first = differing[0]
    return (
        f"have different shapes ({len(differing):,} tensors differ: {first} is {ours.get(first, 'absent')} in one and "
        f"{theirs.get(first, 'absent')} in the other)"
    )


def shapes(source: ModelSource) -> dict[str, list[int]]:
    with torch.device("meta"):
        model = AutoModelForCausalLM.from_config(copy.deepcopy(source.config))
    return {name: list(weight.shape) for name, weight in model.named_parameters()}
