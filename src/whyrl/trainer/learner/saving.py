"""Saving, restoring and exporting the learner. A checkpoint is a model or adapter folder plus the training state."""

from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import load_file
from torch import Tensor
from transformers import GenerationConfig, PreTrainedModel

from whyrl.trainer.learner.learner import Learner
from whyrl.trainer.learner.quantization import copy_dequantized_weights
from whyrl.trainer.models.loading import load_weights, merge_adapter


def save_learner(learner: Learner, folder: Path, stop_ids: frozenset[int]) -> None:
    with learner.master_weights_in_model():
        if learner.adapter:
            learner.adapter.save_pretrained(folder, save_embedding_layers=False)
            (folder / "README.md").unlink(missing_ok=True)  # peft's empty model card
            learner.source.tokenizer.save_pretrained(folder)
        else:
            save_model(learner.hf_model, learner.source.tokenizer, folder, stop_ids)


def restore(learner: Learner, folder: Path) -> None:
    learner.load(read_saved_weights(learner, folder))
    learner.load_state(folder)


def read_saved_weights(learner: Learner, folder: Path) -> dict[str, Tensor]:
    """Return the weights under their in-memory names. transformers and peft save others, so they do the reading."""
    if not learner.adapter:
        return load_weights(replace(learner.source, name=str(folder), adapters=()), torch.float32).state_dict()
    from peft import set_peft_model_state_dict

    with learner.master_weights_in_model():
        report = set_peft_model_state_dict(learner.adapter, load_file(folder / "adapter_model.safetensors"))
        # peft leaves a weight as it is if the file lacks it.
        if missing := [key for key in report.missing_keys if key.endswith(tuple(learner.weights))]:
            raise ValueError(f"its adapter lacks {missing[0]}")
        return {name: learner.hf_model.get_parameter(name).data for name in learner.weights}


def export(learner: Learner, checkpoint: Path, folder: Path, stop_ids: frozenset[int]) -> None:
    """Write the checkpoint, which the learner has loaded, as a plain fp32 model. An adapter is merged on the CPU."""
    if learner.adapter:
        save_model(merged_model(learner, checkpoint), learner.source.tokenizer, folder, stop_ids)
    else:
        save_learner(learner, folder, stop_ids)


def export_start(learner: Learner, folder: Path, stop_ids: frozenset[int]) -> None:
    """Export the model that training started from."""
    save_model(load_initial_model(learner), learner.source.tokenizer, folder, stop_ids)


def merged_model(learner: Learner, adapter: Path) -> PreTrainedModel:
    """Merge the adapter into the base that it was trained on."""
    return merge_adapter(load_initial_model(learner), str(adapter))


def load_initial_model(learner: Learner) -> PreTrainedModel:
    """Load the model that training started from. Under QLoRA that is the quantized one."""
    model = load_weights(learner.source, torch.float32)
    if learner.config.quantization == "nf4":
        copy_dequantized_weights(model, learner.hf_model)
    return model


def save_model(model: PreTrainedModel, tokenizer: Any, folder: Path, stop_ids: frozenset[int]) -> None:
    """Save with the stop tokens of training, and without the base's sampling settings, which were never used."""
    original = model.generation_config
    model.generation_config = GenerationConfig(
        bos_token_id=original.bos_token_id, eos_token_id=sorted(stop_ids), pad_token_id=original.pad_token_id
    )
    model.save_pretrained(folder)
    tokenizer.save_pretrained(folder)
