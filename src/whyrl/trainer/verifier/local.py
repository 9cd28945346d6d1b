"""This verifier runs in the trainer's process. whyrl writes the score tag, so the model need not follow a format."""

from collections.abc import Iterator, Sequence
from functools import cached_property

import torch

from whyrl.recipe.schema import Recipe
from whyrl.trainer.inference.local import LocalSampler
from whyrl.trainer.inference.sampler import Request
from whyrl.trainer.models.loading import find_model
from whyrl.trainer.models.logprobs import log_softmax
from whyrl.trainer.models.packing import shared_prefix
from whyrl.trainer.models.policy import Policy, load_policy
from whyrl.trainer.rollout import reasoning
from whyrl.trainer.rollout.chat import Chat
from whyrl.trainer.verifier.prompt import TOP_LOGPROBS, ScoreQuery, VerifierError, expected_score, up_to_tag

SPARE_TOKENS = 32  # Context is reserved for the tag, and for an analysis that grows when it is tokenised again.
MAX_ROWS = 32  # A forward pass takes this many prompts. Attention copies the shared keys for each.


class LocalScorer:
    def __init__(self, recipe: Recipe) -> None:
        """Find the model and its tokenizer. The weights are loaded on first use."""
        self.recipe, self.analysis_tokens = recipe, recipe.verifier.analysis_tokens
        self.source = find_model(recipe.verifier.name, recipe.verifier.revision)
        self.chat = Chat.of(self.source, options={"enable_thinking": False})

    @cached_property
    def policy(self) -> Policy:
        return load_policy(self.source, self.recipe.model.device, self.recipe.model.precision)

    def load(self) -> None:
        _ = self.policy

    def fits(self, prompt: str) -> bool:
        context = self.source.context_length
        return not context or len(self.prompt_ids(prompt)) + self.analysis_tokens + SPARE_TOKENS <= context

    def prompt_ids(self, prompt: str) -> list[int]:
        return self.chat.prompt_ids(self.chat.escape_markup(prompt) + ("" if self.chat.template else "\n"))

    def score(self, questions: Sequence[ScoreQuery]) -> list[float | VerifierError]:
        prompts = [self.prompt_ids(question.prompt) for question in questions]
        analyses = self.analyse(prompts, questions) if self.analysis_tokens else [""] * len(prompts)
        sequences = [(*ids, *self.reply_prefix(ids, text)) for ids, text in zip(prompts, analyses, strict=True)]
        scores: dict[tuple[int, ...], float | VerifierError] = {}
        for batch in self.split_batches(sorted(set(sequences))):  # Sorting brings shared prefixes together.
            scores.update(zip(batch, self.score_batch(batch), strict=True))
        return [scores[sequence] for sequence in sequences]

    def analyse(self, prompts: list[list[int]], questions: Sequence[ScoreQuery]) -> list[str]:
        sampler = LocalSampler(self.policy, self.chat.stop_ids, min(MAX_ROWS, self.recipe.rollout.concurrency))
        requests = [Request(ids, question.seed) for ids, question in zip(prompts, questions, strict=True)]
        return [self.chat.text(reply.ids) for reply in sampler.sample(requests, self.analysis_tokens, 1.0)]

    def reply_prefix(self, prompt: list[int], analysis: str) -> list[int]:
        return self.chat.encode(up_to_tag(analysis, bool(reasoning.opened(self.chat.decode(prompt[-8:])))))

    def split_batches(self, sequences: list[tuple[int, ...]]) -> Iterator[list[tuple[int, ...]]]:
        """Split sequences by token budget. A shared prefix counts once, and a long one leaves room for others."""
        batch: list[tuple[int, ...]] = []
        used = 0
        for sequence in sequences:
            new = len(sequence) - (shared_prefix(batch[-1], sequence) if batch and self.policy.packs else 0)
            budget = max(self.recipe.train.micro_batch_tokens, 2 * len(sequence))
            if batch and (used + new > budget or len(batch) == MAX_ROWS):
                yield batch
                batch, used, new = [], 0, len(sequence)
            batch.append(sequence)
            used += new
        if batch:
            yield batch

    @torch.inference_mode()
    def score_batch(self, batch: list[tuple[int, ...]]) -> list[float | VerifierError]:
        features, paths = self.policy.features(batch)
        logprobs = log_softmax(self.policy.head(features[[path[-1] for path in paths]]), 1.0)
        top = logprobs[:, : len(self.chat.tokenizer)].topk(TOP_LOGPROBS)  # Logits past the tokenizer's are padding.
        return [
            expected_score((self.chat.decode([id]), logprob) for id, logprob in zip(ids, values, strict=True))
            for ids, values in zip(top.indices.tolist(), top.values.tolist(), strict=True)
        ]
