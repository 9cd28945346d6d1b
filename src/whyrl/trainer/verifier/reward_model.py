"""The grader `reward-model` scores completions with a sequence-classification model."""

import math
from collections.abc import Collection, Iterator, Mapping
from functools import cached_property
from typing import Any

import torch
import transformers
from transformers import AutoConfig, AutoModelForSequenceClassification, AutoTokenizer

from whyrl.envs.fields import Message, as_messages
from whyrl.errors import InputError, did_you_mean
from whyrl.recipe.schema import Recipe
from whyrl.rewards.adapters import last_question, last_reply
from whyrl.rewards.functions import BatchGrader, RewardResult, Rows, Transcript
from whyrl.trainer.models.hardware import pick_device, pick_dtype
from whyrl.trainer.models.loading import ModelSource, open_error, short_error
from whyrl.trainer.models.weights_hash import weights_hash
from whyrl.trainer.verifier.cache import hash_of

BATCH_TOKENS = 4096  # One forward pass takes this many tokens.


class RewardModel(BatchGrader):
    def __init__(self, recipe: Recipe) -> None:
        """Find the model and its tokenizer. The weights are loaded on first use."""
        self.name, self.recipe, settings = "reward_model", recipe, recipe.reward_model
        transformers.logging.set_verbosity_error()
        transformers.logging.disable_progress_bar()
        options = {"revision": settings.revision, "trust_remote_code": False}
        try:
            config = AutoConfig.from_pretrained(settings.name, **options)
            self.tokenizer = AutoTokenizer.from_pretrained(settings.name, **options, truncation_side="left")
        except Exception as error:  # The hub raises many kinds.
            raise InputError(f"reward_model.name: {open_error(settings.name, error)}") from None
        if not any(name.endswith("ForSequenceClassification") for name in config.architectures or ()):
            raise InputError(
                f"reward_model.name: `{settings.name}` is not a sequence-classification model. To let a chat model "
                'judge, set `reward.correctness = "verifier"` and `verifier.name`.'
            )
        self.source = ModelSource(settings.name, settings.revision, (), config, self.tokenizer, frozenset())
        self.label = find_label(config, settings.label)
        self.limit = min(self.source.context_length or math.inf, self.tokenizer.model_max_length, 2**24)
        weights = self.source.commit or weights_hash(self.source)
        self.identity = f"reward-model@{hash_of(weights, self.label, settings.input)[:16]}"

    @cached_property
    def model(self) -> Any:
        source, device = self.source, pick_device(self.recipe.model.device)
        try:
            model, report = AutoModelForSequenceClassification.from_pretrained(
                source.name,
                revision=source.revision,
                dtype=pick_dtype(self.recipe.model.precision, device) if device.type == "cuda" else torch.float32,
                output_loading_info=True,
            )
        except Exception as error:
            raise InputError(f"Cannot load the weights of `{source.name}`: {short_error(error)}") from None
        if missing := sorted(report["missing_keys"]):
            raise InputError(f"reward_model.name: `{source.name}` lacks {missing[0]}, so its scores would be random.")
        return model.to(device).eval()

    def require_columns(self, columns: Collection[str]) -> None:
        """Do nothing, since the model reads only the prompt and the completion."""

    def __call__(self, rows: Rows, references: list[str | None], context: Mapping[str, Any]) -> list[RewardResult]:
        transcripts = rows.get("messages") or [None] * len(references)
        episodes = zip(rows["prompts"], rows["completions"], transcripts, strict=True)
        inputs = [self.encode(*episode, context.get("system_prompt", "")) for episode in episodes]
        keys = [str(each) for each in inputs]
        distinct, scores = dict(zip(keys, inputs, strict=True)), dict[str, float]()
        for batch in self.split_batches(distinct):
            scores.update(zip(batch, self.score_batch([distinct[key] for key in batch]), strict=True))
        return [
            RewardResult(score, extra={"reward_model_truncated": len(each["input_ids"]) >= self.limit})
            if math.isfinite(score := scores[key])
            else RewardResult(None, f"reward-model: `{self.source.name}` returned {score}")
            for key, each in zip(keys, inputs, strict=True)
        ]

    def encode(self, prompt: Any, completion: Any, transcript: Any, system: str = "") -> dict[str, list[int]]:
        """Tokenize an episode. One that is too long loses its beginning, so that nothing can hide at its end."""
        kind, reply = self.recipe.reward_model.input, self.escape(last_reply(completion))
        opening = as_messages(prompt, "user") if prompt else []  # An environment may write the whole prompt.
        messages: list[Message] = [*opening, {"role": "assistant", "content": reply}]
        if isinstance(transcript, Transcript):
            messages = [message | {"content": self.escape(message["content"])} for message in transcript]
        if system and messages[0]["role"] != "system":
            messages = [{"role": "system", "content": system}, *messages]
        is_templated = kind == "conversation" and self.tokenizer.chat_template
        if is_templated:
            texts = [self.tokenizer.apply_chat_template(messages, tokenize=False)]
        elif kind == "conversation":
            texts = ["\n".join(message["content"] for message in messages)]
        else:
            texts = [last_question(prompt), reply] if kind == "pair" else [reply]
        # A list keeps an empty completion as the second of a pair.
        encoded = self.tokenizer(
            *([text] for text in texts), add_special_tokens=not is_templated, truncation=True, max_length=self.limit
        )
        if not encoded["input_ids"][0]:
            return {"input_ids": [self.tokenizer.eos_token_id or 0], "attention_mask": [1]}
        return {name: values[0] for name, values in encoded.items()}

    def escape(self, text: str) -> str:
        """Keep a completion from spelling one of the model's special tokens, with which it could forge a turn."""
        for token in (each.content for each in self.tokenizer.added_tokens_decoder.values() if each.special):
            text = text.replace(token, f"{token[0]} {token[1:]}")
        return text

    def split_batches(self, inputs: dict[str, dict[str, list[int]]]) -> Iterator[list[str]]:
        """Yield batches of similar lengths. A model with no padding token cannot find where a padded row ends."""
        can_pad = self.tokenizer.pad_token_id is not None
        can_pad = can_pad and self.tokenizer.pad_token_id == self.source.config.get_text_config().pad_token_id
        batch: list[str] = []
        for key in sorted(inputs, key=lambda key: len(inputs[key]["input_ids"])):
            if batch and (not can_pad or (len(batch) + 1) * len(inputs[key]["input_ids"]) > BATCH_TOKENS):
                yield batch
                batch = []
            batch.append(key)
        yield batch

    @torch.no_grad()
    def score_batch(self, inputs: list[dict[str, list[int]]]) -> list[float]:
        padded = self.tokenizer.pad(inputs, padding=len(inputs) > 1, padding_side="right", return_tensors="pt")
        logits = self.model(**padded.to(self.model.device)).logits.float()
        if self.label is None:
            return logits[:, 0].tolist()
        is_multi_label = self.source.config.problem_type == "multi_label_classification"
        return (logits.sigmoid() if is_multi_label or logits.shape[1] == 1 else logits.softmax(1))[
            :, self.label
        ].tolist()


def find_label(config: Any, wanted: str) -> int | None:
    """Return the index of the label whose probability is the reward, or None if the model's one logit is."""
    labels = {str(name): int(index) for index, name in config.id2label.items()}
    if not wanted and len(labels) == 1:
        return None
    for name in sorted(labels, key=lambda name: name != wanted):
        if name.casefold() == wanted.casefold():
            return labels[name]
    problem = f"has no label `{wanted}`.{did_you_mean(wanted, labels)}" if wanted else "has several labels."
    raise InputError(f"reward_model.label: the model {problem} Name the one to reward: {', '.join(list(labels)[:20])}.")
