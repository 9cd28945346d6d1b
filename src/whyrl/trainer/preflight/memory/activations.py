"""What a pass through a model holds besides its weights. Every result is in bytes, and `size` is bytes a number."""

from dataclasses import dataclass
from math import ceil

from whyrl.recipe.schema import Recipe
from whyrl.trainer.models.logprobs import CHUNK_LOGITS
from whyrl.trainer.models.packing import MAX_PADDING
from whyrl.trainer.preflight.memory.model_dims import ModelDims

CHARS_A_TOKEN = 3  # of tool output, which is often code
PADDING = MAX_PADDING**0.5  # of each side of a bucket of uneven branches


@dataclass(frozen=True)
class Lengths:
    """Of the longest episode, in tokens. Every episode is taken to be that long."""

    prompt: int
    written: int
    episode: int  # with tool output
    turns: int

    @classmethod
    def of(cls, recipe: Recipe, prompt: int, context: int | None) -> "Lengths":
        rollout = recipe.rollout
        turns = rollout.max_turns if recipe.task.multi_turn else 1
        heard = (turns - 1) * rollout.max_tool_chars // CHARS_A_TOKEN
        episode = rollout.max_context or prompt + rollout.max_tokens + heard
        episode = min(episode, context or episode)
        written = min(rollout.max_tokens, episode)
        return cls(min(prompt, episode - written), written, episode, turns)


@dataclass(frozen=True)
class Load:
    """The largest micro-batch."""

    tokens: float  # that go through the model
    queries: float  # and those that attention lays out, branch by branch
    keys: float
    masked: float  # pairs of them under a mask that is held in memory
    scored: float

    @classmethod
    def of(cls, shape: ModelDims, recipe: Recipe, lengths: Lengths) -> "Load":
        """An episode is never split, so a long one exceeds `train.micro_batch_tokens`."""
        budget, prompt, length = recipe.train.micro_batch_tokens, lengths.prompt, lengths.episode
        group = 1 if recipe.algorithm.is_supervised else recipe.rollout.group_size
        groups = ceil(recipe.rollout.prompts / recipe.algorithm.updates)
        if recipe.warm_start.data:
            groups = max(groups, ceil(recipe.warm_start.batch_size / group))
        own = length - prompt
        tokens = max(length, min(budget, groups * (prompt + group * own) / recipe.parallel.devices))
        rows = min((tokens - prompt) / own, tokens / (own + prompt / group))
        scored, keys = rows * lengths.written, rows * length * (PADDING if rows > 1 else 1)
        if not shape.packs:
            return cls(keys, keys, keys, keys * length, scored)
        if lengths.turns > 1:
            # A template may rewrite earlier turns. Then each turn is a branch, with its own copy of the keys before it.
            tokens = max(tokens, length + lengths.written)
            return cls(tokens, PADDING * tokens, max(keys, (lengths.turns + 1) / 2 * length), tokens * length, scored)
        is_causal = rows == 1 or own >= prompt
        queries = keys if is_causal else PADDING * tokens
        slides = any(window and window < length for window in shape.windows)
        return cls(tokens, queries, keys, queries * length if slides or not is_causal else 0, scored)


def activations(shape: ModelDims, recipe: Recipe, load: Load, length: int, size: int) -> float:
    """What the forward pass keeps for the backward pass, and what that needs to go through one layer."""
    is_full = not recipe.model.lora_rank
    norms = shape.normed * (4 + size * is_full)  # the input in fp32, and for a trained scale the output before it
    inputs = 2 * shape.width + shape.queries + shape.mlp  # of the linear layers, or of their adapters
    adapters = recipe.model.lora_rank * len(shape.linears) / shape.layers
    experts = shape.top_k * (shape.width + 3 * shape.expert + (shape.width + shape.expert) * is_full)
    layer = load.tokens * (norms + size * (inputs + adapters + 3 * shape.mlp + experts))
    layer += 2 * size * shape.queries * (load.queries + load.keys)  # on CUDA each query head has its own keys
    scores = shape.heads * load.tokens * length * (4 + size) * shape.eager

    widest = max(2 * shape.mlp + 2 * shape.top_k * max(shape.width, shape.expert), shape.queries)
    backward = max(load.tokens * size * (widest + 2 * shape.width) + scores, 10 * load.masked)
    ends = load.tokens * shape.width * (4 + 3 * size) + size * load.masked
    if recipe.model.gradient_checkpointing:
        return shape.layers * load.tokens * shape.width * size + layer + scores + backward + ends
    return shape.layers * layer + len(shape.windows) * scores + backward + ends


def forward_only(shape: ModelDims, tokens: float, size: int) -> float:
    """With no gradient, only the widest part of one layer is ever held."""
    mlp = 3 * shape.mlp + shape.top_k * (2 * shape.width + 4 * shape.expert)
    return tokens * size * (4 * shape.width + max(mlp, 8 * shape.queries))


def training_logits(shape: ModelDims, recipe: Recipe, load: Load, size: int) -> float:
    """A chunk's log-probs in fp32, and two gradients. What reads the whole distribution holds more copies."""
    whole = bool(recipe.algorithm.entropy_coef) + 2 * bool(recipe.teacher.name and recipe.teacher.kl == "full")
    return min(CHUNK_LOGITS, load.scored * shape.vocabulary) * (12 + 8 * whole)


def sampling(shape: ModelDims, lengths: Lengths, rows: int, prompts: int, size: int) -> dict[str, float]:
    """The local engine's, for `rows` episodes on that many distinct `prompts`. Its cache ignores sliding windows."""
    columns, read = lengths.episode, prompts * lengths.prompt
    if lengths.turns > 1:
        # Room to write after the longest context; and for each episode a copy from its last turn and one for its next.
        columns = 3 * lengths.episode + lengths.written
        read = max(read, rows * (lengths.episode - lengths.prompt - lengths.written) // (lengths.turns - 1))
    layer = rows * columns * shape.keys * size
    return {
        "cache": 2 * len(shape.windows) * layer,
        "activations": max(forward_only(shape, read if shape.packs else rows * lengths.prompt, size), layer),
        "logits": rows * shape.vocabulary * (size + 16),
    }
