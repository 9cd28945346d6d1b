"""Drift is how far a model's predictions and residual stream have moved on text that is unrelated to its task.

The starting model's outputs on that text are stored once, so no second model is ever held in memory.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import torch
from safetensors import SafetensorError
from safetensors.torch import load_file, save_file
from torch import Tensor, nn

from whyrl.files.atomic import atomic_folder, remove_folder
from whyrl.runs.folder import RunFolder
from whyrl.trainer.console import ConsoleLogger
from whyrl.trainer.models.logprobs import chunk_rows, log_softmax
from whyrl.trainer.models.policy import Policy
from whyrl.trainer.objectives.losses import full_kl
from whyrl.trainer.setup import RunSetup


@dataclass(frozen=True)
class ModelOutputs:
    """This holds a model's outputs on some texts, on the CPU."""

    ids: Tensor  # [tokens], every text's tokens but its last, which predicts nothing
    lengths: Tensor  # [texts]
    logprobs: Tensor  # [tokens, vocabulary]
    residuals: Tensor  # [layers, tokens, width]; no layers if the architecture hides them


@dataclass(frozen=True)
class DriftPerText:
    """These are means over each text's tokens, relative to |h|. h is the start's residual, and h' is the model's."""

    kl: Tensor  # [texts], KL(start ‖ model)
    signed: Tensor  # [texts, layers], h' - h along h: outward if positive, back towards 0 if negative
    norm: Tensor  # [texts, layers], |h'| - |h|
    distance: Tensor  # [texts, layers], |h' - h|


@torch.no_grad()
def record_outputs(policy: Policy, texts: list[list[int]]) -> ModelOutputs:
    sequences = [ids[:-1] for ids in texts]
    features, residuals = forward(policy, sequences)
    logprobs = torch.cat([chunk.cpu() for chunk in distributions(policy, features)])
    ids, lengths = [id for each in sequences for id in each], list(map(len, sequences))
    return ModelOutputs(torch.tensor(ids), torch.tensor(lengths), logprobs, residuals)


@torch.no_grad()
def measure_drift(policy: Policy, start: ModelOutputs) -> DriftPerText:
    lengths = start.lengths.tolist()
    features, residuals = forward(policy, [ids.tolist() for ids in start.ids.split(lengths)])
    kls, done = [], 0
    for logprobs in distributions(policy, features):
        kls.append(full_kl(start.logprobs[done : done + len(logprobs)].to(logprobs.device), logprobs).cpu())
        done += len(logprobs)

    layers = len(residuals) if residuals.shape == start.residuals.shape else 0
    moves = torch.zeros(done, 3, layers)
    for layer in range(layers):
        before, after = start.residuals[layer].float(), residuals[layer].float()
        # Each token is scaled by its own norm, since a few have residuals a thousand times larger than the rest.
        size, change = before.norm(dim=-1), after - before
        along = (change * before).sum(-1) / size
        relative = torch.stack([along, after.norm(dim=-1) - size, change.norm(dim=-1)], 1) / size[:, None]
        moves[:, :, layer] = relative.where(size[:, None] > 0, 0.0)

    def by_text(values: Tensor) -> Tensor:  # [tokens, ...] -> [texts, ...]
        return torch.stack([text.double().mean(0) for text in values.split(lengths)])

    return DriftPerText(by_text(torch.cat(kls).clamp(min=0)), *by_text(moves).unbind(1))


def forward(policy: Policy, sequences: list[list[int]]) -> tuple[Tensor, Tensor]:
    """Return the final hidden states, [tokens, width], and each layer's, [layers, tokens, width]."""
    outputs: list[Tensor] = []

    def keep(layer: nn.Module, inputs: Any, output: Any) -> None:
        outputs.append((output if isinstance(output, Tensor) else output[0]).to("cpu", copy=True))

    hooks = [layer.register_forward_hook(keep) for layer in decoder_layers(policy.model)]
    try:
        features, paths = policy.features(sequences)
    finally:
        for hook in hooks:
            hook.remove()
    rows = [row for path in paths for row in path]
    streams = [output.flatten(0, -2) for output in outputs]
    if not streams or any(len(stream) != len(features) for stream in streams):
        return features[rows], torch.zeros(0, len(rows), 0)
    return features[rows], torch.stack([stream[rows] for stream in streams])


def distributions(policy: Policy, features: Tensor) -> Iterator[Tensor]:  # -> [some tokens, vocabulary] each
    return (log_softmax(policy.head(part), 1.0) for part in features.split(chunk_rows(policy)))


def decoder_layers(model: Any) -> list[nn.Module]:
    depth = getattr(model.config.get_text_config(), "num_hidden_layers", None)
    stacks = (each for each in model.get_decoder().modules() if isinstance(each, nn.ModuleList) and len(each) == depth)
    return list(next(stacks, ()))


def drift_metrics(
    setup: RunSetup, folder: RunFolder, policy: Policy, step: int, console: ConsoleLogger
) -> dict[str, float]:
    """Return the drift at `step`. Step 0 stores the start before any checkpoint, so a resume or rollback finds it."""
    every, file = setup.recipe.drift.every, folder.path / "drift" / "start.safetensors"
    if not every or step % every:
        return {}
    if step == 0:
        remove_folder(file.parent)
        with atomic_folder(file.parent) as draft:
            save_file(vars(record_outputs(policy, setup.drift_texts)), draft / file.name)
        return {}
    try:
        start = ModelOutputs(**load_file(file))
    except (OSError, SafetensorError):  # A lost measurement is no reason to stop the run.
        console.warn_once("drift", f"{file} is missing or damaged, so drift is no longer measured.")
        return {}
    moved = measure_drift(policy, start)
    residual = {"drift/residual": moved.signed.mean().item()} if moved.signed.numel() else {}
    return {"drift/kl": moved.kl.mean().item()} | residual
