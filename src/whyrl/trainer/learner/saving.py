"""The learner on disk. A checkpoint is an ordinary model or adapter folder, with the optimizer's state beside it."""

from dataclasses import replace
from pathlib import Path

import torch
from safetensors.torch import load_file
from torch import Tensor
from transformers import GenerationConfig, PreTrainedModel

from whyrl.trainer.learner.learner import Learner
from whyrl.trainer.learner.quantization import take_nf4_values
from whyrl.trainer.models.loading import load_weights, merge_adapter


def save_learner(learner: Learner, folder: Path, stop_ids: frozenset[int]) -> None:
    with learner.saving():
        if learner.adapter:
            learner.adapter.save_pretrained(folder, save_embedding_layers=False)
            (folder / "README.md").unlink(missing_ok=True)  # peft's empty model card
        else:
            save_model(learner.hf_model, folder, stop_ids)
    learner.source.tokenizer.save_pretrained(folder)


def restore(learner: Learner, folder: Path) -> None:
    learner.load(saved_weights(learner, folder))
    learner.load_state(folder)


def saved_weights(learner: Learner, folder: Path) -> dict[str, Tensor]:
    """By the model's own names. transformers and peft each write others, and only they know the way back."""
    if not learner.adapter:
        return load_weights(replace(learner.source, name=str(folder), adapters=()), torch.float32).state_dict()
    from peft import set_peft_model_state_dict

    with learner.saving():
        report = set_peft_model_state_dict(learner.adapter, load_file(folder / "adapter_model.safetensors"))
        # peft leaves a weight as it is if the file lacks it.
        if missing := [key for key in report.missing_keys if key.endswith(tuple(learner.weights))]:
            raise ValueError(f"its adapter lacks {missing[0]}")
        return {name: learner.hf_model.get_parameter(name).data for name in learner.weights}


def export(learner: Learner, checkpoint: Path, folder: Path, stop_ids: frozenset[int]) -> None:
    """A plain fp32 model with the checkpoint's weights, which are the learner's. An adapter is merged, on the CPU."""
    if not learner.adapter:
        save_learner(learner, folder, stop_ids)
        return
    save_model(merged(learner, checkpoint), folder, stop_ids)
    learner.source.tokenizer.save_pretrained(folder)


def export_start(learner: Learner, folder: Path, stop_ids: frozenset[int]) -> None:
    """Export the model that training started from."""
    save_model(starting_model(learner), folder, stop_ids)
    learner.source.tokenizer.save_pretrained(folder)


def merged(learner: Learner, adapter: Path) -> PreTrainedModel:
    """Merge the adapter into the base that it was trained on."""
    return merge_adapter(starting_model(learner), str(adapter))


def starting_model(learner: Learner) -> PreTrainedModel:
    """Load the model that training started from. Under QLoRA that is the quantized one."""
    model = load_weights(learner.source, torch.float32)
    if learner.recipe.learner.quantization == "nf4":
        take_nf4_values(model, learner.hf_model)
    return model


def save_model(model: PreTrainedModel, folder: Path, stop_ids: frozenset[int]) -> None:
    """It will stop where it was trained to. The base's sampling settings are left behind: training never used them."""
    shipped = model.generation_config
    model.generation_config = GenerationConfig(
        bos_token_id=shipped.bos_token_id, eos_token_id=sorted(stop_ids), pad_token_id=shipped.pad_token_id
    )
    model.save_pretrained(folder)
