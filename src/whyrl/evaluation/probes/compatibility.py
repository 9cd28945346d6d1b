"""Before any weights load, two models are checked to be alike enough for each part of the probe."""

import copy

import torch
from transformers import AutoModelForCausalLM

from whyrl.errors import InputError
from whyrl.trainer.models.loading import ModelSource, vocabulary_difference


def check_compatible(base: ModelSource, trained: ModelSource, parts: list[str]) -> None:
    obstacles = {}
    if {"forks", "drift", "weights"} & set(parts) and (reason := _describe_vocabulary_mismatch(base, trained)):
        obstacles = dict.fromkeys(("forks", "drift", "weights"), reason)
    elif "weights" in parts and (reason := _describe_shape_mismatch(base, trained)):
        obstacles = {"weights": reason}
    if blocked := [part for part in parts if part in obstacles]:
        rest = ",".join(part for part in parts if part not in obstacles)
        fix = f"For the rest, add --parts {rest}" if rest else "pass-at-k, with --data, compares any two models."
        raise InputError(
            f"`{base.name}` and `{trained.name}` {obstacles[blocked[0]]}, which rules out {' and '.join(blocked)}. "
            f"Was the second trained from the first? {fix}"
        )


def _describe_vocabulary_mismatch(base: ModelSource, trained: ModelSource) -> str:
    """Say how the vocabularies differ, or return "". Tokens added at the end are harmless if the old ids are kept."""
    difference = vocabulary_difference(base.tokenizer, trained.tokenizer, may_grow=True)
    return difference and f"have different vocabularies ({difference})"


def _describe_shape_mismatch(base: ModelSource, trained: ModelSource) -> str:
    """Say how the tensors' shapes differ, or return ""."""
    base_shapes, trained_shapes = _read_shapes(base), _read_shapes(trained)
    if not (
        differing := [
            name for name in base_shapes | trained_shapes if base_shapes.get(name) != trained_shapes.get(name)
        ]
    ):
        return ""
    first = differing[0]
    return (
        f"have different shapes ({len(differing):,} tensors differ: {first} is {base_shapes.get(first, 'absent')} "
        f"in one and {trained_shapes.get(first, 'absent')} in the other)"
    )


def _read_shapes(source: ModelSource) -> dict[str, list[int]]:
    with torch.device("meta"):
        model = AutoModelForCausalLM.from_config(copy.deepcopy(source.config))
    return {name: list(weight.shape) for name, weight in model.named_parameters()}
