"""The tensors on a card of the trainer, phase by phase, and those that it keeps in the host's memory."""

from collections import Counter
from dataclasses import dataclass
from functools import cached_property
from math import ceil

from whyrl.recipe.schema import Recipe
from whyrl.trainer.preflight.memory.activations import (
    CHARS_A_TOKEN,
    Lengths,
    Load,
    activations,
    forward_only,
    sampling,
    training_logits,
)
from whyrl.trainer.preflight.memory.gpus import Gpu
from whyrl.trainer.preflight.memory.model_dims import Models
from whyrl.trainer.verifier.local import MAX_ROWS

NF4 = 0.5 + 1 / 64 + 4 / 64 / 256  # bytes a weight, with the scales of its blocks and the scales of those
EIGHT_BIT_MOMENTS = 2 + 8 / 256
NCCL_BUFFERS = 2 * 2**30  # vLLM's, on both ends of a transfer

Parts = dict[str, float]  # bytes, by what they hold


def added(*parts: Parts) -> Parts:
    total: Counter[str] = Counter()
    for each in parts:
        total.update(each)
    return dict(total)


def number_size(precision: str, gpu: Gpu) -> int:
    return 2 if precision == "bf16" or (precision == "auto" and gpu.has_bf16) else 4


@dataclass
class Trainer:
    """On several cards this is the first rank's, which also holds a verifier, and gathers the weights for a sync."""

    recipe: Recipe
    models: Models
    lengths: Lengths
    gpu: Gpu

    def __post_init__(self) -> None:
        recipe, self.shape = self.recipe, self.models.policy
        self.ranks, self.offload = recipe.parallel.devices, recipe.learner.offload
        self.size = self.teacher_size = number_size(recipe.model.precision, self.gpu)
        if recipe.teacher.precision != "auto":
            self.teacher_size = number_size(recipe.teacher.precision, self.gpu)
        self.trained = self.shape.trained(recipe.model)
        self.frozen = self.shape.weights if recipe.model.lora_rank else 0

    @cached_property
    def state(self) -> Parts:
        """What `learner.offload` moves to the host, over all the ranks."""
        recipe, trained, teacher = self.recipe, self.trained, self.models.teacher
        moments = 8.0 * trained
        if recipe.learner.optimizer == "adamw-8bit":
            exact = 0 if self.frozen else self.shape.embeddings
            moments = 8 * exact + EIGHT_BIT_MOMENTS * (trained - exact)
        has_reference = bool(recipe.algorithm.kl_coef)
        if self.ranks == 1:
            masters = 0 if self.size == 4 and not self.offload else 4  # in fp32 they are the weights themselves
            return {"optimizer": masters * trained + moments, "reference": self.size * trained * has_reference}
        return {
            "weights": self.size * self.frozen,
            "optimizer": 4 * trained + moments,
            "reference": 4 * trained * has_reference,
            "teacher": self.teacher_size * teacher.weights if teacher else 0,
        }

    @cached_property
    def at_rest(self) -> Parts:
        shape, teacher, verifier = self.shape, self.models.teacher, self.models.verifier
        weights: float
        if self.ranks > 1:  # embeddings and head stay gathered
            weights, taught = self.size * shape.outside, teacher.outside if teacher else 0
        else:
            small = shape.linear_weights if self.recipe.learner.quantization == "nf4" else 0
            weights = self.size * (self.frozen + self.trained - small) + NF4 * small
            taught = teacher.weights if teacher else 0
        whole: Parts = {"weights": weights, "teacher": self.teacher_size * taught}
        whole["verifier"] = self.size * verifier.weights if verifier else 0
        return added(whole, {} if self.offload else {name: each / self.ranks for name, each in self.state.items()})

    def offloaded(self) -> Parts:
        """While a server has the card."""
        return self.at_rest | ({"weights": 0} if self.offload and self.ranks == 1 else {})

    def update(self) -> Parts:
        shape, recipe, size, teacher = self.shape, self.recipe, self.size, self.models.teacher
        load = Load.of(shape, recipe, self.lengths)
        held = activations(shape, recipe, load, self.lengths.episode, size)
        if teacher:
            held = max(held, forward_only(teacher, load.tokens, self.teacher_size))
        logits = training_logits(shape, recipe, load, size)
        # A gradient is whole until it is added to its master's. The head's is summed over chunks, so there are two.
        buffers = 0.0 if self.frozen else size * max(2 * shape.vocabulary * shape.width, shape.largest)
        if self.ranks > 1:
            # Layers being gathered and run, and a gradient on its way to the other ranks in fp32. That of the
            # embeddings and the head goes last, when the activations are gone.
            leaving = (size + 4) * (self.trained / shape.layers if self.frozen else shape.layer)
            last = 0 if self.frozen else (size + 4 + 4 / self.ranks) * shape.outside + 4 * shape.layer
            reading = 3 * self.teacher_size * teacher.layer if teacher else 0
            buffers = max(buffers + 3 * size * shape.layer + leaving, max(last, reading) - held - logits)
        elif self.offload and recipe.algorithm.kl_coef:  # the reference comes to the card for a pass of its own
            buffers = max(buffers, size * self.trained + forward_only(shape, load.tokens, size) - held)
        if recipe.learner.fp8 or recipe.learner.quantization != "none":  # a layer's weights, in the other format
            buffers += size * max(rows * columns for rows, columns in shape.linears.values())
        gradients = 0 if self.offload else 4 * self.trained / self.ranks
        return added(self.at_rest, {"gradients": gradients, "activations": held, "logits": logits, "buffers": buffers})

    def decoding(self, ranks: int = 1) -> Parts:
        """What the local engine needs besides weights, when its episodes are shared among so many `ranks`."""
        recipe, rollout = self.recipe, self.recipe.rollout
        waves = [] if recipe.algorithm.is_supervised else [(rollout.prompts * rollout.group_size, rollout.group_size)]
        if recipe.eval_sets:  # with a prompt for each row, it may be the larger
            waves.append(((recipe.eval.limit or rollout.concurrency) * recipe.eval.samples, recipe.eval.samples))
        rows = [(ceil(min(episodes, rollout.concurrency) / ranks), group) for episodes, group in waves]
        needs = [sampling(self.shape, self.lengths, each, ceil(each / group), self.size) for each, group in rows]
        return max(needs, key=lambda parts: sum(parts.values()), default={})

    def sampling(self) -> Parts:
        """On the learner's own weights. Every rank gathers all of them."""
        layers = self.shape.weights - self.shape.outside + (self.trained if self.frozen else 0)
        gathered: Parts = {"sampler": self.size * layers, "buffers": self.size * self.shape.layer}
        return added(self.at_rest, gathered if self.ranks > 1 else {}, self.decoding(self.ranks))

    def verifying(self) -> Parts:
        verifier, settings = self.models.verifier, self.recipe.verifier
        if not verifier:
            return {}
        length = min(settings.max_chars // CHARS_A_TOKEN, self.lengths.episode)
        if settings.analysis_tokens:
            analysis = Lengths(length, settings.analysis_tokens, length + settings.analysis_tokens, 1)
            rows = min(MAX_ROWS, self.recipe.rollout.concurrency)
            return {"verifier": sum(sampling(verifier, analysis, rows, rows, self.size).values())}
        return {"verifier": forward_only(verifier, max(self.recipe.train.micro_batch_tokens, 2 * length), self.size)}

    def replica(self) -> Parts:
        """A local sampler's own weights. torchao keeps even 4 bits in a byte."""
        small = self.shape.linear_weights if self.recipe.sampler.quantization != "none" else 0
        return {"sampler": self.size * (self.frozen + self.trained - small) + small}

    def sync(self) -> Parts:
        """Weights leave a layer at a time. Sharded, one is gathered while the one before it is still held."""
        piece = self.trained / self.shape.layers if self.frozen else max(self.shape.layer, self.shape.largest)
        held = self.size * piece * (2 + 1 / self.ranks if self.ranks > 1 else 1)
        return {"buffers": held + NCCL_BUFFERS * (self.recipe.vllm.transfer == "nccl")}

    def host(self) -> Parts:
        """Loading and exporting come before and after the run, and pass through the first rank's host."""
        recipe, teacher, weights = self.recipe, self.models.teacher, self.shape.weights
        taught = self.teacher_size * teacher.weights if teacher else 0
        loading = (self.size if self.frozen else 4) * weights
        parts: Parts = {"loading": loading + taught if self.ranks > 1 else max(loading, taught)}
        if self.frozen or self.ranks > 1 or not self.offload:  # offloaded masters are saved where they lie
            parts["export"] = 4 * weights
        if self.offload:
            parts["offload"] = sum(self.state.values()) + 4 * self.trained
        if teacher and recipe.teacher.kl == "full":  # on every rank, in pieces and joined
            tokens = recipe.rollout.prompts * recipe.rollout.group_size * self.lengths.written
            parts["teacher"] = 2 * self.ranks * tokens * teacher.width * self.teacher_size
        return parts
