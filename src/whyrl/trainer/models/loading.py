"""Finding and loading a model. The small files are read first, so that mistakes surface before any weights load."""

import gc
import json
import textwrap
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
import transformers
from huggingface_hub import try_to_load_from_cache
from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer, GenerationConfig, PreTrainedModel
from transformers.pytorch_utils import Conv1D

from whyrl.errors import InputError
from whyrl.files.masking import mask
from whyrl.runs.checkpoint import quantized_from, require_intact_weights
from whyrl.trainer.models.bitsandbytes import import_offline, round_to_nf4
from whyrl.trainer.models.builtin import builtin_model


@dataclass(frozen=True)
class ModelSource:
    """A model's description, without its weights."""

    name: str
    revision: str
    adapters: tuple[str, ...]  # LoRA folders to merge into it, in order
    config: Any
    tokenizer: Any
    stop_ids: frozenset[int]  # as the checkpoint declares them

    @property
    def commit(self) -> str | None:
        """The hub commit that `revision` resolves to, read from the snapshot that the config came from."""
        if Path(self.name).is_dir():
            return None
        config = try_to_load_from_cache(self.name, "config.json", revision=self.revision)
        return Path(config).parent.name if isinstance(config, str) else None

    @property
    def context_length(self) -> int | None:
        config = self.config.get_text_config()
        rope = getattr(config, "rope_parameters", None) or {}
        if rope.get("rope_type") == "longrope":
            # Past this, it changes every token's frequencies, so log-probs would depend on the rest of the batch.
            return rope.get("original_max_position_embeddings") or config.original_max_position_embeddings
        return getattr(config, "max_position_embeddings", None)


def find_config(name: str, revision: str = "main") -> tuple[str, str, tuple[str, ...], Any]:
    """Return the base model's name and revision, its adapters and its config. A folder needs only config.json."""
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    if name.startswith("builtin:"):
        name = str(builtin_model(name))
    if (Path(name) / "manifest.json").is_file() and (Path(name) / "model").is_dir():
        name = str(Path(name) / "model")  # a run folder stands for its export
    base, trained_on, adapters = unstack_adapters(name)
    if revision == "main":  # which may have moved on since the adapter was trained
        revision = trained_on
    if Path(base).is_absolute() and not Path(base).is_dir():
        raise InputError(f"{base}: no such model folder. Give a folder that holds config.json, or a hub id.")
    try:
        config = AutoConfig.from_pretrained(base, revision=revision, trust_remote_code=False)
    except Exception as error:  # the hub raises many kinds
        raise open_error(base, error) from None
    if type(config) not in transformers.MODEL_FOR_CAUSAL_LM_MAPPING or config.is_encoder_decoder:
        raise InputError(f"`{base}` is a {config.model_type} model, not a causal language model. Choose another.")
    if getattr(config, "quantization_config", None):
        raise InputError(f"`{base}` is quantized, and whyrl needs unquantized weights. Choose its bf16 release.")
    return base, revision, adapters, config


def open_error(name: str, error: Exception) -> InputError:
    return InputError(
        f"Cannot open the model `{name}`: {short_error(error)}\n"
        "Give a folder that holds config.json and a tokenizer, or a hub id; a gated model needs `hf auth login`."
    )


def find_model(name: str, revision: str = "main") -> ModelSource:
    base, revision, adapters, config = find_config(name, revision)
    for folder in (base, *adapters):
        require_intact_weights(Path(folder))
    has_tokenizer = adapters and (Path(adapters[-1]) / "tokenizer_config.json").is_file()
    tokenizer_source = adapters[-1] if has_tokenizer else base
    try:
        tokenizer = AutoTokenizer.from_pretrained(tokenizer_source, revision=revision, trust_remote_code=False)
    except Exception as error:
        raise open_error(base, error) from None
    if not tokenizer.encode("What is 2 + 2?", add_special_tokens=False):
        raise InputError(f"`{base}` has no tokenizer files. Save the tokenizer beside the weights.")
    return ModelSource(base, revision, adapters, config, tokenizer, declared_stop_ids(base, revision, config))


def unstack_adapters(name: str) -> tuple[str, str, tuple[str, ...]]:
    """Return the base model, its revision as the lowest adapter names it, and the adapters from that one up."""
    adapters: tuple[str, ...] = ()
    revision = "main"
    while (file := Path(name) / "adapter_config.json").is_file():
        adapters = (name, *adapters)
        try:
            config = json.loads(file.read_bytes())
            name, revision = config["base_model_name_or_path"], config.get("revision") or "main"
        except (ValueError, KeyError, TypeError):
            name = ""
        if not name or name in adapters:
            raise InputError(f"{file}: `base_model_name_or_path` must name the model that the adapter belongs to.")
    return name, revision, adapters


def declared_stop_ids(name: str, revision: str, config: Any) -> frozenset[int]:
    declared = [getattr(config.get_text_config(), "eos_token_id", None)]
    with suppress(OSError, ValueError):  # the file is optional
        declared.append(GenerationConfig.from_pretrained(name, revision=revision).eos_token_id)
    return frozenset(id for ids in declared if ids is not None for id in (ids if isinstance(ids, list) else [ids]))


def load_weights(source: ModelSource, dtype: torch.dtype) -> PreTrainedModel:
    """Load on the CPU, in eval mode for good: with dropout on, the same weights would give different log-probs."""
    if torch.cuda.is_initialized():
        gc.collect()  # an earlier model may lie in a reference cycle, and still hold GPU memory
    # The fused attention kernels leave out Gemma 2's soft cap.
    soft_capped = getattr(source.config.get_text_config(), "attn_logit_softcapping", None)
    try:
        model, report = AutoModelForCausalLM.from_pretrained(
            source.name,
            revision=source.revision,
            dtype=torch.float32 if source.adapters else dtype,  # merging in bf16 would round a small adapter away
            attn_implementation="eager" if soft_capped else None,
            output_loading_info=True,
        )
    except Exception as error:
        raise InputError(f"Cannot load the weights of `{source.name}`: {short_error(error)}") from None
    if missing := sorted(report["missing_keys"]):
        raise InputError(f"`{source.name}` lacks {len(missing)} tensors, such as {missing[0]}. Is it fully saved?")
    for adapter in source.adapters:
        if precision := quantized_from(Path(adapter)):
            round_to_nf4([model.get_submodule(name) for name in linear_layers(model)], getattr(torch, precision))
        model = merge_adapter(model, adapter)
    if source.adapters:
        for parameter in model.parameters():  # not model.to(), which would round the rotary frequencies too
            parameter.data = parameter.data.to(dtype)
    return model.eval().requires_grad_()


def linear_layers(model: Any) -> list[str]:
    """Name the decoder's linear layers: no vision tower, no output head, and no router that subclasses Linear."""
    plain = {layer for layer in model.get_decoder().modules() if type(layer) in (torch.nn.Linear, Conv1D)}
    return [name for name, layer in model.named_modules() if layer in plain - {model.get_output_embeddings()}]


def merge_adapter(model: PreTrainedModel, folder: str) -> PreTrainedModel:
    import_offline()
    from peft import PeftModel

    model = PeftModel.from_pretrained(model, folder).merge_and_unload()
    vars(model).pop("peft_config", None)
    return model


def short_error(error: Exception) -> str:
    return textwrap.shorten(mask(str(error)), 300, placeholder=" ...") or type(error).__name__


def vocabulary_difference(first: Any, second: Any, *, may_grow: bool = False) -> str:
    """Describe how two tokenizers' ids differ, or return "". With `may_grow`, the second may have more tokens."""
    ours, theirs = ({id: word for word, id in tokenizer.get_vocab().items()} for tokenizer in (first, second))
    ids = ours.keys() if may_grow else ours.keys() | theirs.keys()
    if not (differing := [id for id in ids if ours.get(id) != theirs.get(id)]):
        return ""
    id = min(differing)
    count = "1 id differs" if len(differing) == 1 else f"{len(differing):,} ids differ"
    return f"{count}: {id} is {ours.get(id)!r} in one and {theirs.get(id)!r} in the other"
