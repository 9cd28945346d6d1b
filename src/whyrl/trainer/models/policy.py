"""A Hugging Face causal language model, split into a trunk (the decoder) and a head (the output projection).

There are two fast paths. The trunk can run with our attention, through transformers' `AttentionInterface`, and the head
can run on a few tokens at a time. `Policy.of` enables each only if it matches the model's own forward pass.
"""

from collections.abc import Callable, Sequence
from contextlib import nullcontext
from dataclasses import dataclass, field
from typing import Any, Self

import torch
from torch import Tensor
from transformers import AttentionInterface, PreTrainedModel

from whyrl.trainer.models.hardware import pick_device, pick_dtype
from whyrl.trainer.models.loading import ModelSource, load_weights
from whyrl.trainer.models.onednn import linear, use_onednn
from whyrl.trainer.models.packing import pack, pad_right
from whyrl.trainer.models.routers import Routers, RoutingOverride

# (layer, query, key, value, scale, sliding window) -> output
Attend = Callable[[int, Tensor, Tensor, Tensor, float | None, int | None], Tensor]
DUMMY_SEQUENCE = [1, 2, 3]  # for a pass that a rank makes only to stay in step with the others


class UnsupportedError(Exception):
    """This architecture cannot take a fast path."""


def attention_hook(
    module: Any, query: Tensor, key: Tensor, value: Tensor, attention_mask: Tensor | None, **kwargs: Any
) -> tuple[Tensor, None]:
    if attention_mask is not None or any(kwargs.get(name) is not None for name in ("softcap", "s_aux")):
        raise UnsupportedError("its attention has soft-capping, sinks or a bias")
    window = kwargs.get("sliding_window")
    return kwargs["attend"](module.layer_idx, query, key, value, kwargs.get("scaling"), window), None


AttentionInterface.register("whyrl", attention_hook)


def parity_test_inputs(tokenizer: Any) -> list[list[int]]:
    """Return sequences that share prefixes. They are ordinary text: on random tokens, bf16 rounding is chaotic."""
    ids = list(dict.fromkeys([*tokenizer.encode("what is the sum of two and five? it is 7."), *range(10)]))
    return [ids[:10], ids[:3] + ids[7:10], ids[:1] + ids[4:8]]


@dataclass
class Policy:
    model: PreTrainedModel
    packs: bool = False  # the trunk takes our attention: prefix trees in training, our cache in sampling
    separate_head: bool = False  # the head can run apart from the trunk; if not, the "features" are the logits
    notes: list[str] = field(default_factory=list)  # the fast paths that are off, and why
    routers: Routers | None = None  # of a mixture of experts, once the learner has hooked them
    tokenizer: Any = field(default=None, repr=False)  # for stop strings

    @classmethod
    @torch.no_grad()
    def of(cls, model: PreTrainedModel, tokenizer: Any) -> Self:
        policy, original_attention = cls(model, tokenizer=tokenizer), model.config._attn_implementation
        sequences = parity_test_inputs(tokenizer)
        expected = policy.logits(sequences)
        use_onednn(model)
        if reason := cls(model, separate_head=True).parity_error(sequences, expected):
            policy.notes.append(f"Logits cannot be computed in chunks for this model ({reason}): it needs more memory.")
        else:
            policy.separate_head = True

        config = model.config.get_text_config()
        layer_types = set(getattr(config, "layer_types", None) or ())
        if other := layer_types - {"full_attention", "sliding_attention"}:
            reason = f"it has {' and '.join(sorted(other))} layers"
        else:
            model.config._attn_implementation = "whyrl"
            fast = cls(model, packs=True, separate_head=policy.separate_head)
            reason = fast.parity_error(sequences, expected)
            has_window = getattr(config, "sliding_window", None) and layer_types != {"full_attention"}
            if has_window and not reason and not fast.passes_sliding_window():
                reason = "it applies its sliding window through a mask"
        if reason:
            model.config._attn_implementation = original_attention
            policy.notes.append(f"Prompts cannot be shared for this model ({reason}): using the slower stock path.")
        policy.packs = not reason
        return policy

    @property
    def device(self) -> torch.device:
        return self.model.device

    def rank_and_world_size(self) -> tuple[int, int]:
        """Return this process's rank, and the number of ranks that share the current work."""
        return 0, 1

    def all_gather_object(self, value: Any) -> list[Any]:
        """Return the `value` of each of those ranks."""
        return [value]

    def features(
        self, sequences: Sequence[Sequence[int]], override: RoutingOverride | None = None
    ) -> tuple[Tensor, list[list[int]]]:
        """Return the trunk's output, [rows, width], and for each sequence the row of each of its tokens."""
        if self.packs:
            tree = pack(sequences, self.device, override.route_keys() if override else None)
            ids, paths = tree.ids[None], tree.paths
            layout = {"position_ids": tree.positions[None], "attend": tree.attend}
        else:
            ids, layout = pad_right(sequences, self.device), {}  # on the right, where no real token attends
            starts = range(0, ids.numel(), ids.shape[1])
            paths = [list(range(start, start + len(each))) for start, each in zip(starts, sequences, strict=True)]
        with override.applied(sequences, paths, ids) if override else nullcontext():
            return self.trunk(ids, **layout).flatten(0, 1), paths

    def trunk(self, ids: Tensor, **kwargs: Any) -> Tensor:  # [batch, length] -> [batch, length, width]
        if self.separate_head:
            return self.model.base_model(input_ids=ids, use_cache=False, **kwargs).last_hidden_state
        return self.model(input_ids=ids, use_cache=False, **kwargs).logits

    def head(self, features: Tensor, weight: Tensor | None = None) -> Tensor:  # [rows, width] -> [rows, vocabulary]
        """Return the logits. A `weight` replaces that of the output layer, which must then be a plain one."""
        if not self.separate_head:
            return features
        config = self.model.config.get_text_config()
        output = self.model.get_output_embeddings()
        logits = output(features) if weight is None else linear(features, weight, output.bias)
        if scale := getattr(config, "logit_scale", None):  # Cohere
            logits = logits * scale
        if scale := getattr(config, "logits_scaling", None):  # Granite
            logits = logits / scale
        if cap := getattr(config, "final_logit_softcapping", None):  # Gemma
            logits = torch.tanh(logits / cap) * cap
        return logits

    def logits(self, sequences: Sequence[Sequence[int]]) -> Tensor:  # -> [tokens, vocabulary]
        features, rows = self.features(sequences)
        return self.head(features[[row for path in rows for row in path]]).float()

    def passes_sliding_window(self) -> bool:
        """Return whether attention is given its window. A short parity test cannot show a long one missing."""
        tree, windows = pack([[1, 2]], self.device), []

        def attend(layer: int, q: Tensor, k: Tensor, v: Tensor, scale: float | None, window: int | None) -> Tensor:
            windows.append(window)
            return tree.attend(layer, q, k, v, scale, window)

        self.trunk(tree.ids[None], position_ids=tree.positions[None], attend=attend)
        return any(windows)

    def parity_error(self, sequences: Sequence[Sequence[int]], expected: Tensor) -> str:
        """Return why this path does not give the model's own logits, or "" if it does."""
        try:
            error = (self.logits(sequences) - expected).norm() / expected.norm()
        except UnsupportedError as reason:
            return str(reason)
        except Exception as failure:  # whatever an unknown architecture makes of our arguments
            return f"its forward pass raised {type(failure).__name__}"
        tolerance = 1e-3 if self.model.dtype == torch.float32 else 0.1
        return "" if error <= tolerance else "its own forward pass gives other logits"


def load_policy(source: ModelSource, device_name: str = "auto", precision: str = "auto") -> Policy:
    """Load a frozen model, to sample from or to score with."""
    device = pick_device(device_name)
    model = load_weights(source, pick_dtype(precision, device)).requires_grad_(False)
    return Policy.of(model.to(device), source.tokenizer)
