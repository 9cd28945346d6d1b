"""The learner on disk. A checkpoint is an ordinary model or adapter folder, with the optimizer's state beside it."""

from dataclasses import replace
from pathlib import Path

import torch
from safetensors.torch import load_file, save_file
from transformers import GenerationConfig, PreTrainedModel

from whyrl.learner.learner import Learner
from whyrl.models.loading import load_weights


def save_learner(learner: Learner, folder: Path, stop_ids: frozenset[int]) -> None:
    with learner.using(learner.masters):
        if learner.adapter:
            learner.adapter.save_pretrained(folder, save_embedding_layers=False)
            (folder / "README.md").unlink(missing_ok=True)  # peft's empty model card
        else:
            save_model(learner.policy.model, folder, stop_ids)
    learner.source.tokenizer.save_pretrained(folder)


def save_training_state(learner: Learner, folder: Path) -> None:
    state = {f"{name}/reference": weight for name, weight in learner.reference.items()}
    for name, master in learner.masters.items():
        state |= {f"{name}/{key}": value for key, value in learner.optimizer.state[master].items()}
    save_file({key: value.contiguous() for key, value in state.items()}, folder / "training.state")


def restore(learner: Learner, folder: Path) -> None:
    with learner.using(learner.masters), torch.no_grad():
        if learner.adapter:
            from peft import set_peft_model_state_dict

            set_peft_model_state_dict(learner.adapter, load_file(folder / "adapter_model.safetensors"))
        else:
            saved = load_weights(replace(learner.source, name=str(folder), adapters=()), torch.float32)
            learner.policy.model.load_state_dict(saved.state_dict())
    learner.round_masters()

    learner.reference = {}
    for key, stored in load_file(folder / "training.state").items():
        name, _, part = key.rpartition("/")
        if part == "reference":
            learner.reference[name] = stored.to(learner.weights[name], copy=True)  # the file is mapped, and will go
        else:
            learner.optimizer.state[learner.masters[name]][part].copy_(stored)


def export(learner: Learner, checkpoint: Path, folder: Path, stop_ids: frozenset[int]) -> None:
    """A plain fp32 model with the checkpoint's weights, which are the learner's. An adapter is merged, on the CPU."""
    if not learner.adapter:
        save_learner(learner, folder, stop_ids)
        return
    source = replace(learner.source, adapters=(*learner.source.adapters, str(checkpoint)))
    save_model(load_weights(source, torch.float32), folder, stop_ids)
    source.tokenizer.save_pretrained(folder)


def save_model(model: PreTrainedModel, folder: Path, stop_ids: frozenset[int]) -> None:
    """It will stop where it was trained to. The base's sampling settings are left behind: training never used them."""
    shipped = model.generation_config
    model.generation_config = GenerationConfig(
        bos_token_id=shipped.bos_token_id, eos_token_id=sorted(stop_ids), pad_token_id=shipped.pad_token_id
    )
    model.save_pretrained(folder)
