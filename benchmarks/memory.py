"""Compare the estimate of `whyrl check --gpu` with the bytes that real steps allocate on this machine.

    python benchmarks/memory.py [CASE...]

Each case samples a rollout from a random model, and trains on it. PyTorch's profiler reports every allocation, so the
peaks are those of live tensors, without the allocator's waste. Attention and linear layers take their CUDA paths.
"""

import gc
import os
import sys
import tempfile
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any
from unittest import mock

import torch
from torch.profiler import profile, record_function

sys.path.insert(0, str(Path(__file__).parents[1] / "tests/support"))
import tiny

from whyrl.envs import Problem
from whyrl.recipe.load import build_recipe
from whyrl.recipe.schema import Recipe
from whyrl.trainer.inference.sampler import Request
from whyrl.trainer.learner.learner import Learner
from whyrl.trainer.learner.update import train_step
from whyrl.trainer.models import onednn, packing
from whyrl.trainer.models.loading import find_model
from whyrl.trainer.preflight.memory.gpus import Gpu
from whyrl.trainer.preflight.memory.model_dims import read_recipe_dims
from whyrl.trainer.preflight.memory.trainer import EpisodeLengths, TrainerMemory
from whyrl.trainer.rollout.episode import Episode, Segment

SMALL = {"hidden_size": 64, "intermediate_size": 224, "num_hidden_layers": 4, "head_dim": 16, "vocab_size": 512}
WIDE = {"hidden_size": 512, "intermediate_size": 1536, "num_hidden_layers": 4, "head_dim": 128, "vocab_size": 8192}
EXPERTS = {"num_experts": 16, "num_experts_per_tok": 4, "moe_intermediate_size": 32}
BF16, RECOMPUTED = {"model__precision": "bf16"}, {"model__gradient_checkpointing": True}
LORA, KL = {"model__lora_rank": 8}, {"algorithm__kl_coef": 0.01}
FEW = {"rollout__max_tokens": 16, "rollout__prompts": 2, "train__micro_batch_tokens": 80, "prompt": 8}
# name: the architecture, its sizes, and changes to the recipe
CASES: dict[str, tuple[str, dict[str, Any], dict[str, Any]]] = {
    "fp32": ("llama", SMALL, {}),
    "bf16, tied": ("qwen3", SMALL, BF16),
    "bf16, checkpointing": ("qwen3", SMALL | {"num_hidden_layers": 8}, BF16 | RECOMPUTED),
    "bf16, LoRA": ("qwen3", SMALL, BF16 | LORA),
    "bf16, experts": ("qwen3_moe", SMALL | EXPERTS, BF16),
    "experts, LoRA, checkpointing": ("qwen3_moe", SMALL | EXPERTS, LORA | RECOMPUTED),
    "teacher": ("qwen3", SMALL, {"algorithm__name": "distill", "teacher__name": "itself"}),
    "episodes over the budget": ("llama", SMALL, {"train__micro_batch_tokens": 16}),
    "long prompts": ("llama", SMALL, {"prompt": 160, "rollout__max_tokens": 32}),
    "uneven episodes": ("llama", SMALL, {"uneven": True}),
    "sliding window": ("mistral", SMALL | {"sliding_window": 32}, {}),
    "stock path": ("gemma2", SMALL | {"layer_types": ["sliding_attention", "full_attention"] * 2}, {}),
    "wide, KL": ("llama", WIDE, FEW | KL),
    "wide, 8-bit state": ("llama", WIDE, FEW | {"learner__optimizer": "adamw-8bit"}),
    "wide, NF4": ("llama", WIDE, FEW | LORA | {"learner__quantization": "nf4"}),
    "wide, two ranks": ("llama", WIDE, FEW | KL | {"parallel__devices": 2, "rollout__prompts": 4}),
}
BASE_SETTINGS = {"prompt": 32, "uneven": False, "rollout__max_tokens": 64, "train__micro_batch_tokens": 576}


@contextmanager
def kernels_as_on_cuda() -> Iterator[None]:
    def repeat_kv_heads(states: torch.Tensor, query: torch.Tensor) -> torch.Tensor:
        return states.repeat_interleave(query.shape[1] // states.shape[1], dim=1)

    without_onednn = mock.patch.object(onednn, "is_faster", return_value=False)  # It keeps a copy of the weights.
    with without_onednn, mock.patch.multiple(packing, MAX_PLAIN_KEYS=0, repeat_kv_heads=repeat_kv_heads):
        yield


def open_learner(recipe: Recipe, stack: ExitStack) -> Learner:
    source = find_model(recipe.model.name)
    teacher = source if recipe.teacher.name else None
    if recipe.parallel.devices == 1:
        return Learner(source, recipe, teacher)
    from whyrl.trainer.fsdp.learner import ShardedLearner
    from whyrl.trainer.fsdp.world import start_driver

    ranks = stack.enter_context(start_driver(recipe, recipe.parallel.devices))
    return ShardedLearner.of(ranks, source, recipe, teacher)


def take_step(learner: Learner, recipe: Recipe, prompt: int, uneven: bool) -> None:
    rollout, generator = recipe.rollout, torch.Generator().manual_seed(0)
    prompts = torch.randint(4, 500, (rollout.prompts, prompt), generator=generator).tolist()
    groups = [group for group in range(rollout.prompts) for _ in range(rollout.group_size)]
    limits = torch.randint(rollout.max_tokens // 8, rollout.max_tokens, (len(groups),), generator=generator).tolist()
    requests = [Request(prompts[group], n, limits[n] if uneven and n else None) for n, group in enumerate(groups)]
    if recipe.algorithm.kl_coef:
        learner.set_reference()
    with record_function("phase/sampling"):
        replies = learner.sampler(frozenset({-1}), rollout.concurrency).sample(requests, rollout.max_tokens, 1.0)
    episodes = [
        Episode(Problem(str(group), "", None), group, [Segment.from_completion(prompts[group], reply, 0)], reward=n % 2)
        for n, (group, reply) in enumerate(zip(groups, replies, strict=True))
    ]
    with record_function("phase/update"):
        train_step(learner, episodes, recipe, 1)


def peak_bytes(events: list[Any]) -> dict[str, int]:
    phases = {event.name().removeprefix("phase/"): event for event in events if event.name().startswith("phase/")}
    found, live = dict.fromkeys(phases, 0), 0
    for event in sorted((each for each in events if each.name() == "[memory]"), key=lambda each: each.start_ns()):
        live += event.nbytes()
        for name, phase in phases.items():
            if phase.start_ns() <= event.start_ns() <= phase.end_ns():
                found[name] = max(found[name], live)
    return found


def copy_mapped_weights(learner: Learner) -> None:
    """Copy weights out of their mapped file, as a GPU would. The profiler counts the whole file otherwise."""
    for policy in (learner.policy, *([learner.teacher.policy] if learner.teacher else [])):
        for weight in policy.model.parameters():
            if type(weight) is torch.nn.Parameter and not weight.untyped_storage().resizable():
                weight.data = weight.data.clone()


def compare(folder: Path, architecture: str, sizes: dict[str, Any], changes: dict[str, Any]) -> dict[str, list[float]]:
    """Return the measured and the estimated bytes of each phase."""
    model, changes = tiny.save_model(folder, architecture, **sizes), BASE_SETTINGS | changes
    prompt, uneven = changes.pop("prompt"), changes.pop("uneven")
    changes |= {"teacher__name": str(model)} if "teacher__name" in changes else {}
    recipe = build_recipe(tiny.tables(model, **changes), "benchmark")
    gc.collect()  # or an earlier case's tensors would be freed in this one's account
    in_this_thread = mock.patch.dict(os.environ, HF_DEACTIVATE_ASYNC_LOAD="1")  # the profiler sees no other
    with in_this_thread, kernels_as_on_cuda(), ExitStack() as stack, profile(profile_memory=True) as profiler:
        learner = open_learner(recipe, stack)
        copy_mapped_weights(learner)
        gc.collect()
        take_step(learner, recipe, prompt, uneven)
    measured = peak_bytes(profiler.profiler.kineto_results.events())
    lengths = EpisodeLengths.of(recipe, prompt, None)
    trainer = TrainerMemory(recipe, read_recipe_dims(recipe), lengths, Gpu("any", 2**32))
    estimated = {"sampling": trainer.sampling(), "update": trainer.update()}
    return {phase: [measured[phase], sum(parts.values())] for phase, parts in estimated.items()}


def main() -> None:
    torch.set_num_threads(1)
    print("| case | sampling, MB | estimate | update, MB | estimate |\n| --- | --- | --- | --- | --- |")
    for name in sys.argv[1:] or CASES:
        with tempfile.TemporaryDirectory() as folder:
            phases = compare(Path(folder), *CASES[name]).values()
        print(f"| {name} |", *(f"{real / 1e6:.1f} | {guess / real - 1:+.0%} |" for real, guess in phases), flush=True)


if __name__ == "__main__":
    main()
