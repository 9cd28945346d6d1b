"""The frozen teacher of distillation. It scores each rollout once, and never stores a whole vocabulary per token."""

from dataclasses import dataclass, replace
from itertools import islice

import torch
from torch import Tensor

from whyrl.errors import InputError
from whyrl.recipe.schema import Recipe
from whyrl.trainer.learner.batch import Batch
from whyrl.trainer.models.loading import ModelSource
from whyrl.trainer.models.logprobs import Chunk, LogitStatistic, log_softmax
from whyrl.trainer.models.packing import take_rows
from whyrl.trainer.models.policy import Policy, load_policy
from whyrl.trainer.objectives.losses import full_kl, top_k_kl


@dataclass
class Teacher:
    policy: Policy
    kl: str
    top_k: int
    vocab_size: int  # the tokenizer's size; any logits past these are padding

    @classmethod
    def of(cls, source: ModelSource, recipe: Recipe, policy: Policy | None = None) -> "Teacher":
        settings, policy = recipe.teacher, policy or load_policy(source, recipe.model.device, teacher_precision(recipe))
        if settings.kl == "full" and not policy.separate_head:
            raise InputError(f'`{source.name}` cannot form its logits in chunks. Set `teacher.kl = "top-k"`.')
        return cls(policy, settings.kl, settings.top_k, len(source.tokenizer))

    def score(self, batch: Batch) -> None:
        """Store the teacher's outputs on the batch, and its log-probs on the episodes' segments."""
        batch.teacher_outputs = batch.measure(self.policy, statistics=[self.extra_outputs])
        logprobs = iter(batch.teacher_outputs["logprobs"].tolist())
        for episode in batch.episodes:
            episode.segments = [replace(s, teacher=list(islice(logprobs, sum(s.mask)))) for s in episode.segments]

    def extra_outputs(self, chunk: Chunk) -> dict[str, Tensor]:
        """Return what the chosen KL needs besides log-probs: the top K tokens, or the last hidden states."""
        if self.kl == "top-k":
            logprobs, ids = chunk.logprobs[:, : self.vocab_size].topk(min(self.top_k, self.vocab_size))
            return {"top_logprobs": logprobs[chunk.rows], "top_ids": ids[chunk.rows]}
        return {"features": chunk.features[chunk.rows]} if self.kl == "full" else {}

    def kl_statistic(self, batch: Batch, indices: Tensor) -> LogitStatistic:
        """Return a statistic that computes KL(student ‖ teacher), with a gradient, at the tokens `indices`."""

        def statistic(chunk: Chunk) -> dict[str, Tensor]:
            tokens, device = indices[chunk.tokens], chunk.logprobs.device
            if self.kl == "top-k":
                ids, logprobs = (batch.teacher_outputs[name][tokens].to(device) for name in ("top_ids", "top_logprobs"))
                return {"teacher_kl": top_k_kl(chunk.at(ids), logprobs)}
            token_of_row = tokens.new_zeros(len(chunk.logprobs)).scatter_reduce(0, chunk.rows.cpu(), tokens, "amax")
            with torch.no_grad():
                logits = self.policy.head(batch.teacher_outputs["features"][token_of_row].to(device))
            kl = full_kl(chunk.logprobs, log_softmax(logits, batch.temperature))
            return {"teacher_kl": take_rows(kl, chunk.rows)}

        return statistic


def teacher_precision(recipe: Recipe) -> str:
    return recipe.model.precision if recipe.teacher.precision == "auto" else recipe.teacher.precision
