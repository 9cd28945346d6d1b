"""The trainer's tensors are counted here, phase by phase. Results are in bytes, and `size` is bytes per number."""

from collections import Counter
from dataclasses import dataclass
from functools import cached_property
from math import ceil

from whyrl.recipe.schema import Recipe
from whyrl.trainer.models.logprobs import chunk_logits
from whyrl.trainer.models.packing import MAX_PADDING
from whyrl.trainer.preflight.memory.gpus import Gpu
from whyrl.trainer.preflight.memory.model_dims import ModelDims, RecipeDims
from whyrl.trainer.verifier.local import MAX_ROWS
from whyrl.trainer.verifier.reward_model import BATCH_TOKENS

CHARS_PER_TOKEN = 3  # for tool output, which is often code
PADDING = MAX_PADDING**0.5  # the factor by which padding grows each side of a bucket of uneven branches
NF4 = 0.5 + 1 / 64 + 4 / 64 / 256  # bytes per weight, with the scales of its blocks and the scales of those
EIGHT_BIT_MOMENTS = 2 + 8 / 256
NCCL_BUFFERS = 2 * 2**30  # vLLM allocates these on both ends of a transfer

Usage = dict[str, float]  # bytes, by what they hold


@dataclass(frozen=True)
class EpisodeLengths:
    """These are the lengths of the longest episode, in tokens. Every episode is assumed to be that long."""

    prompt: int
    written: int
    episode: int  # with tool output
    turns: int

    @classmethod
    def of(cls, recipe: Recipe, prompt: int, context: int | None) -> "EpisodeLengths":
        rollout = recipe.rollout
        turns = rollout.max_turns if recipe.has_environment else 1
        tool_output = (turns - 1) * rollout.max_tool_chars // CHARS_PER_TOKEN
        episode = rollout.max_context or prompt + rollout.max_tokens + tool_output
        episode = min(episode, context or episode)
        written = min(rollout.max_tokens, episode)
        return cls(min(prompt, episode - written), written, episode, turns)


@dataclass(frozen=True)
class MicroBatchSize:
    """These are the sizes of the largest micro-batch."""

    tokens: float  # the tokens that go through the model
    queries: float  # this and `keys` count positions as attention lays them out, branch by branch
    keys: float
    masked: float  # the query-key pairs of a mask that is held in memory
    scored: float

    @classmethod
    def of(cls, dims: ModelDims, recipe: Recipe, lengths: EpisodeLengths) -> "MicroBatchSize":
        """Return the sizes for a recipe. An episode is never split, so it may exceed `train.micro_batch_tokens`."""
        budget, prompt, length = recipe.train.micro_batch_tokens, lengths.prompt, lengths.episode
        group = 1 if recipe.algorithm.is_supervised else recipe.rollout.group_size
        groups = ceil(recipe.rollout.prompts / recipe.algorithm.updates)
        if recipe.warm_start.data:
            groups = max(groups, ceil(recipe.warm_start.batch_size / group))
        own_tokens = length - prompt
        tokens = max(length, min(budget, groups * (prompt + group * own_tokens) / recipe.parallel.devices))
        rows = min((tokens - prompt) / own_tokens, tokens / (own_tokens + prompt / group))
        scored, keys = rows * lengths.written, rows * length * (PADDING if rows > 1 else 1)
        if not dims.supports_packing:
            return cls(keys, keys, keys, keys * length, scored)
        if lengths.turns > 1:
            # A template may rewrite earlier turns. Then each turn is a branch, with its own copy of the keys before it.
            tokens = max(tokens, length + lengths.written)
            return cls(tokens, PADDING * tokens, max(keys, (lengths.turns + 1) / 2 * length), tokens * length, scored)
        is_causal = rows == 1 or own_tokens >= prompt
        queries = keys if is_causal else PADDING * tokens
        has_window = any(window and window < length for window in dims.windows)
        return cls(tokens, queries, keys, queries * length if has_window or not is_causal else 0, scored)


@dataclass
class TrainerMemory:
    """This counts the memory of the first rank, which also holds the graders' models and gathers the weights."""

    recipe: Recipe
    models: RecipeDims
    lengths: EpisodeLengths
    gpu: Gpu

    def __post_init__(self) -> None:
        recipe, self.shape = self.recipe, self.models.policy
        self.ranks, self.offload = recipe.parallel.devices, recipe.learner.offload
        self.size = self.teacher_size = dtype_size(recipe.model.precision, self.gpu)
        if recipe.teacher.precision != "auto":
            self.teacher_size = dtype_size(recipe.teacher.precision, self.gpu)
        self.trained = self.shape.trained(recipe.model)
        self.frozen = self.shape.weights if recipe.model.lora_rank else 0

    @cached_property
    def state(self) -> Usage:
        """Return what `learner.offload` keeps on the host, summed over all ranks."""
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
    def resident(self) -> Usage:
        dims, teacher, verifier = self.shape, self.models.teacher, self.models.verifier
        weights: float
        if self.ranks > 1:  # embeddings and head stay gathered
            weights, teacher_weights = self.size * dims.outside, teacher.outside if teacher else 0
        else:
            quantised = dims.linear_weights if self.recipe.learner.quantization == "nf4" else 0
            weights = self.size * (self.frozen + self.trained - quantised) + NF4 * quantised
            teacher_weights = teacher.weights if teacher else 0
        unsharded: Usage = {"weights": weights, "teacher": self.teacher_size * teacher_weights}
        unsharded["verifier"] = self.size * verifier.weights if verifier else 0
        unsharded["reward_model"] = self.size * self.models.reward_model.weights if self.models.reward_model else 0
        return add_usage(unsharded, self.shards())

    def shards(self) -> Usage:
        """Return this rank's part of the state. Offloaded, FSDP's shards of the weights are here during the update."""
        state = self.state
        if self.offload:
            state = state | {"optimizer": 4 * self.trained, "reference": 0} if self.ranks > 1 else {}
        return {name: each / self.ranks for name, each in state.items()}

    def offloaded(self) -> Usage:
        """Return what stays on the GPU while a colocated server is using it."""
        if self.offload and self.ranks > 1:
            return add_usage(self.resident, {name: -each for name, each in self.shards().items()})
        return self.resident | ({"weights": 0} if self.offload else {})

    def update(self) -> Usage:
        dims, recipe, size, teacher = self.shape, self.recipe, self.size, self.models.teacher
        batch = MicroBatchSize.of(dims, recipe, self.lengths)
        held = activation_bytes(dims, recipe, batch, self.lengths.episode, size)
        if teacher:
            held = max(held, inference_bytes(teacher, batch.tokens, self.teacher_size))
        logits = logit_bytes(dims, recipe, batch, self.gpu)
        # A gradient is whole until it is added to its master's. The head's is also summed over chunks, in fp32.
        head = dims.vocabulary * dims.width
        buffers = 0.0 if self.frozen else max((4 + size) * head, size * dims.largest)
        if self.ranks > 1:
            # Layers being gathered and run, and a gradient on its way to the other ranks in fp32. That of the
            # embeddings and the head goes last, when the activations are gone.
            outgoing = (size + 4) * (self.trained / dims.layers if self.frozen else dims.layer)
            last = 0 if self.frozen else (size + 4 + 4 / self.ranks) * dims.outside + 4 * dims.layer
            reading = 3 * self.teacher_size * teacher.layer if teacher else 0
            buffers = max(buffers + 3 * size * dims.layer + outgoing, max(last, reading) - held - logits)
        elif self.offload and recipe.algorithm.kl_coef:  # the reference comes to the GPU for a pass of its own
            buffers = max(buffers, size * self.trained + inference_bytes(dims, batch.tokens, size) - held)
        if recipe.learner.fp8 or recipe.learner.quantization != "none":  # a layer's weights, in the other format
            buffers += size * max(rows * columns for rows, columns in dims.linears.values())
        if self.offload and not self.frozen:  # A layer's state comes to the GPU for the optimizer step.
            buffers = max(buffers, 12 * max(dims.layer, head) / self.ranks - held - logits)
        gradients = 4 * self.trained / self.ranks
        working = {"gradients": gradients, "activations": held, "logits": logits, "buffers": buffers}
        return add_usage(self.resident, working)

    def decoding_usage(self, ranks: int = 1) -> Usage:
        """Return what the local engine needs besides weights, when its episodes are split over `ranks`."""
        recipe, rollout = self.recipe, self.recipe.rollout
        batches = [] if recipe.algorithm.is_supervised else [(rollout.prompts * rollout.group_size, rollout.group_size)]
        if recipe.eval_sets:  # with a prompt for each row, it may be the larger
            batches.append(((recipe.eval.limit or rollout.concurrency) * recipe.eval.samples, recipe.eval.samples))
        rows = [(ceil(min(episodes, rollout.concurrency) / ranks), group) for episodes, group in batches]
        needs = [sampling_usage(self.shape, self.lengths, each, ceil(each / group), self.size) for each, group in rows]
        return max(needs, key=lambda parts: sum(parts.values()), default={})

    def sampling(self) -> Usage:
        """Return the usage while sampling from the learner's own weights. Every rank gathers all of them."""
        layers = self.shape.weights - self.shape.outside + (self.trained if self.frozen else 0)
        gathered: Usage = {"sampler": self.size * layers, "buffers": self.size * self.shape.layer}
        return add_usage(self.resident, gathered if self.ranks > 1 else {}, self.decoding_usage(self.ranks))

    def scoring_usage(self) -> Usage:
        """Return what the verifier and the reward model need beyond their weights."""
        if not (dims := self.models.reward_model):
            return self.verifier_usage()
        tokens = max(BATCH_TOKENS, self.lengths.episode)
        held = tokens * self.size * (4 * dims.width + max(3 * dims.widest, 8 * dims.width))
        return self.verifier_usage() | {"reward_model": held}

    def verifier_usage(self) -> Usage:
        verifier, settings = self.models.verifier, self.recipe.verifier
        if not verifier:
            return {}
        length = min(settings.max_chars // CHARS_PER_TOKEN, self.lengths.episode)
        if settings.analysis_tokens:
            analysis = EpisodeLengths(length, settings.analysis_tokens, length + settings.analysis_tokens, 1)
            rows = min(MAX_ROWS, self.recipe.rollout.concurrency)
            return {"verifier": sum(sampling_usage(verifier, analysis, rows, rows, self.size).values())}
        return {"verifier": inference_bytes(verifier, max(self.recipe.train.micro_batch_tokens, 2 * length), self.size)}

    def replica(self) -> Usage:
        """Return the size of a local sampler's own weights. torchao stores even 4 bits in a byte."""
        quantised = self.shape.linear_weights if self.recipe.sampler.quantization != "none" else 0
        return {"sampler": self.size * (self.frozen + self.trained - quantised) + quantised}

    def sync(self) -> Usage:
        """Return the buffers for sending weights a layer at a time. Sharded, two gathered layers are held at once."""
        piece = self.trained / self.shape.layers if self.frozen else max(self.shape.layer, self.shape.largest)
        held = self.size * piece * (2 + 1 / self.ranks if self.ranks > 1 else 1)
        return {"buffers": held + NCCL_BUFFERS * (self.recipe.vllm.transfer == "nccl")}

    def host(self) -> Usage:
        """Return the host's usage. Loading and export come before and after the run, on the first rank's host."""
        recipe, teacher, weights = self.recipe, self.models.teacher, self.shape.weights
        teacher_weights = self.teacher_size * teacher.weights if teacher else 0
        loading = (self.size if self.frozen else 4) * weights
        parts: Usage = {"loading": loading + teacher_weights if self.ranks > 1 else max(loading, teacher_weights)}
        if self.frozen or self.ranks > 1 or not self.offload:  # offloaded masters are saved in place
            parts["export"] = 4 * weights
        if self.offload:
            parts["offload"] = sum(self.state.values())
        if teacher and recipe.teacher.kl == "full":  # on every rank, in pieces and joined
            tokens = recipe.rollout.prompts * recipe.rollout.group_size * self.lengths.written
            parts["teacher"] = 2 * self.ranks * tokens * teacher.width * self.teacher_size
        return parts


def activation_bytes(dims: ModelDims, recipe: Recipe, batch: MicroBatchSize, length: int, size: int) -> float:
    """Return what the forward pass keeps for the backward pass, plus what the backward pass needs for one layer."""
    is_full = not recipe.model.lora_rank
    norms = dims.normed * (4 + size * is_full)  # the input in fp32, and for a trained scale the output before it
    inputs = 2 * dims.width + dims.queries + dims.mlp  # of the linear layers, or of their adapters
    adapters = recipe.model.lora_rank * len(dims.linears) / dims.layers
    experts = dims.top_k * (dims.width + 3 * dims.expert + (dims.width + dims.expert) * is_full)
    layer = batch.tokens * (norms + size * (inputs + adapters + 3 * dims.mlp + experts))
    layer += 2 * size * dims.queries * (batch.queries + batch.keys)  # on CUDA each query head has its own keys
    scores = dims.heads * batch.tokens * length * (4 + size) * dims.eager

    widest = max(2 * dims.mlp + 2 * dims.top_k * max(dims.width, dims.expert), dims.queries)
    backward = max(batch.tokens * size * (widest + 2 * dims.width) + scores, 10 * batch.masked)
    ends = batch.tokens * dims.width * (4 + 3 * size) + size * batch.masked
    if recipe.model.gradient_checkpointing:
        return dims.layers * batch.tokens * dims.width * size + layer + scores + backward + ends
    return dims.layers * layer + len(dims.windows) * scores + backward + ends


def inference_bytes(dims: ModelDims, tokens: float, size: int) -> float:
    """Return what a pass without gradients needs, which is only the widest part of one layer."""
    mlp = 3 * dims.mlp + dims.top_k * (2 * dims.width + 4 * dims.expert)
    return tokens * size * (4 * dims.width + max(mlp, 8 * dims.queries))


def logit_bytes(dims: ModelDims, recipe: Recipe, batch: MicroBatchSize, gpu: Gpu) -> float:
    """Count a chunk's fp32 log-probs and two gradients. A loss on the whole distribution holds more copies."""
    copies = bool(recipe.algorithm.entropy_coef) + 2 * bool(recipe.teacher.name and recipe.teacher.kl == "full")
    return min(chunk_logits(gpu.memory), batch.scored * dims.vocabulary) * (12 + 8 * copies)


def sampling_usage(dims: ModelDims, lengths: EpisodeLengths, rows: int, prompts: int, size: int) -> dict[str, float]:
    """Return the local engine's usage for `rows` episodes of that many `prompts`. Its cache ignores sliding windows."""
    columns, read = lengths.episode, prompts * lengths.prompt
    if lengths.turns > 1:
        # Room to write after the longest context; and for each episode a copy from its last turn and one for its next.
        columns = 3 * lengths.episode + lengths.written
        read = max(read, rows * (lengths.episode - lengths.prompt - lengths.written) // (lengths.turns - 1))
    layer = rows * columns * dims.keys * size
    return {
        "cache": 2 * len(dims.windows) * layer,
        "activations": max(
            inference_bytes(dims, read if dims.supports_packing else rows * lengths.prompt, size), layer
        ),
        "logits": rows * dims.vocabulary * (size + 16),
    }


def add_usage(*parts: Usage) -> Usage:
    total: Counter[str] = Counter()
    for each in parts:
        total.update(each)
    return dict(total)


def dtype_size(precision: str, gpu: Gpu) -> int:
    return 2 if precision == "bf16" or (precision == "auto" and gpu.has_bf16) else 4
