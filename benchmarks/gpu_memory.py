"""Run the trainer's half of the one-GPU recipes at full size, and compare its memory with `whyrl check --gpu`.

    python benchmarks/gpu_memory.py [CASE...]

The models have Qwen3's shapes and random weights, so nothing is downloaded. Each case makes one update on episodes of
the greatest length that the recipe allows, and then one on uneven episodes, which is timed. vLLM is not started. It
needs a GPU of 80 GB, and 64 GB of host memory.
"""

import gc
import json
import random
import sys
import tempfile
import time
import traceback
from pathlib import Path
from typing import Any
from unittest import mock

import torch
from transformers import AutoModelForCausalLM

sys.path.insert(0, str(Path(__file__).parents[1] / "tests/support"))

import tiny
from qwen3_configs import qwen3_config

from whyrl.recipe.load import load_recipe
from whyrl.recipe.schema import Recipe
from whyrl.trainer.inference.sampler import Request
from whyrl.trainer.learner.learner import Learner
from whyrl.trainer.learner.update import train_step
from whyrl.trainer.models.loading import ModelSource, find_model
from whyrl.trainer.preflight.memory.estimate import PROMPT
from whyrl.trainer.preflight.memory.gpus import this_machine
from whyrl.trainer.preflight.memory.model_dims import read_recipe_dims
from whyrl.trainer.preflight.memory.trainer import EpisodeLengths, TrainerMemory
from whyrl.trainer.rollout.episode import Episode, Segment

SMALL = ["model.name=Qwen/Qwen3-0.6B", "learner.offload=false", "model.gradient_checkpointing=false"]
LORA = ["model.lora_rank=32", "learner.offload=false"]
CASES = {  # Each is a built-in recipe, and changes to it.
    "math-1gpu": ["math-1gpu"],
    "search-1gpu": ["search-1gpu"],
    "distill-1gpu": ["distill-1gpu"],
    "swe-1gpu": ["swe-1gpu"],
    "moe-1gpu": ["moe-1gpu"],
    "0.6B": ["math-1gpu", *SMALL, "train.micro_batch_tokens=8192"],
    "4B-lora": ["math-1gpu", *LORA],
    "4B-qlora": ["math-1gpu", *LORA, "learner.quantization=nf4"],
    "4B-8-bit": ["math-1gpu", "learner.offload=false", "learner.optimizer=adamw-8bit"],
    "4B-fp8": ["math-1gpu", "learner.offload=false", "learner.optimizer=adamw-8bit", "learner.fp8=true"],
}
MICRO_BATCHES = 2  # An update has about this many, since more would only add time.
SAMPLED_ROWS, SAMPLED_TOKENS = 32, 8


def offline_recipe(folder: Path, name: str, *changes: str) -> Recipe:
    """Load a recipe, with a folder that holds a config and a tokenizer in place of each of its models."""
    named, local = load_recipe(name, changes), [f"rollout.concurrency={SAMPLED_ROWS}"]
    for table, id in {"model": named.model.name, "teacher": named.teacher.name}.items():
        if id:
            config, model = qwen3_config(id.removeprefix("Qwen/Qwen3-")), folder / id
            if not model.exists():
                tiny.tokenizer(config["vocab_size"]).save_pretrained(model)
                (model / "config.json").write_text(json.dumps(config))
            local.append(f"{table}.name={model}")
    return load_recipe(name, [*changes, *local])


def random_weights(source: ModelSource, dtype: torch.dtype) -> Any:
    with torch.device("cuda"):
        return AutoModelForCausalLM.from_config(source.config, dtype=dtype).eval()


def draw_episodes(recipe: Recipe, lengths: EpisodeLengths, is_uneven: bool) -> list[Episode]:
    """Return groups of random tokens. In an environment, the policy's turns alternate with tool output."""
    rng, episodes, tokens = random.Random(0), list[Episode](), 0

    def draw(count: int) -> list[int]:
        return rng.choices(range(4, 150_000), k=count)

    while tokens < MICRO_BATCHES * recipe.train.micro_batch_tokens or len(episodes) < 2:
        group, member = divmod(len(episodes), recipe.rollout.group_size)
        prompt = episodes[-1].segments[0].ids[: lengths.prompt] if member else draw(lengths.prompt)
        scale = rng.uniform(0.1, 1) if is_uneven else 1
        written = int(scale * lengths.written / lengths.turns)
        output = int(scale * (lengths.episode - lengths.prompt - lengths.written) / max(1, lengths.turns - 1))
        mask = [False] * len(prompt) + [True] * written + ([False] * output + [True] * written) * (lengths.turns - 1)
        episodes.append(tiny.episode([], [], group, member % 2))
        episodes[-1].segments = [Segment(prompt + draw(len(mask) - len(prompt)), mask, [-12.0] * sum(mask))]
        tokens += len(mask) - len(prompt) * bool(member)
    return episodes


def sample(learner: Learner, lengths: EpisodeLengths, group_size: int) -> None:
    """Sample a few tokens with the local engine, which allocates its whole KV cache at the start."""
    prompts = torch.randint(4, 150_000, (SAMPLED_ROWS, lengths.prompt)).tolist()
    requests = [Request(prompts[row // group_size], row, SAMPLED_TOKENS) for row in range(SAMPLED_ROWS)]
    learner.sampler(frozenset({-1}), SAMPLED_ROWS).sample(requests, lengths.written, 1.0)


def measure(recipe: Recipe) -> list[str]:
    dims = read_recipe_dims(recipe)
    lengths = EpisodeLengths.of(recipe, PROMPT, dims.policy.context)
    estimate = TrainerMemory(recipe, dims, lengths, this_machine().gpu)
    teacher = find_model(recipe.teacher.name) if recipe.teacher.name else None
    learner = Learner(find_model(recipe.model.name), recipe, teacher)
    assert learner.policy.packs and learner.policy.separate_head, learner.policy.notes
    if recipe.algorithm.kl_coef:
        learner.set_reference()

    def restart_peaks() -> None:
        gc.collect()
        torch.cuda.empty_cache()
        torch.cuda.reset_peak_memory_stats()

    def compared(usage: dict[str, float]) -> list[str]:
        peak = torch.cuda.max_memory_allocated()
        return [f"{peak / 1e9:.1f}", f"{sum(usage.values()) / peak - 1:+.0%}"]

    restart_peaks()
    train_step(learner, draw_episodes(recipe, lengths, is_uneven=False), recipe, 1)
    episodes, started = draw_episodes(recipe, lengths, is_uneven=True), time.perf_counter()
    metrics = train_step(learner, episodes, recipe, 2)
    seconds = time.perf_counter() - started
    assert 0 < metrics["grad_norm"] < float("inf"), metrics
    prompts = {episode.group for episode in episodes}
    tokens = sum(len(each.segments[0].ids) - lengths.prompt for each in episodes) + len(prompts) * lengths.prompt
    free, total = torch.cuda.mem_get_info()
    cells = [*compared(estimate.update()), f"{torch.cuda.max_memory_reserved() / 1e9:.1f}"]
    cells += [f"{(total - free - torch.cuda.memory_reserved()) / 1e9:.1f}", f"{tokens:,}", f"{seconds:.2f}"]
    if lengths.turns > 1 or sum(estimate.sampling().values()) > 0.9 * total:
        return [*cells, "", ""]
    restart_peaks()
    sample(learner, lengths, recipe.rollout.group_size)
    return [*cells, *compared(estimate.sampling())]


def main() -> None:
    if unknown := set(sys.argv[1:]) - set(CASES):
        sys.exit(f"{__doc__}\nThere is no case {min(unknown)}. The cases are {', '.join(CASES)}.")
    if not this_machine():
        sys.exit("PyTorch finds no CUDA device.")
    columns = ["case", "update, GB", "estimate", "reserved, GB", "outside PyTorch, GB", "tokens", "seconds"]
    columns += ["sampling, GB", "estimate"]
    print(f"{torch.cuda.get_device_name()}\n\n| {' | '.join(columns)} |\n{'| --- ' * len(columns)}|")
    status = 0
    with (
        tempfile.TemporaryDirectory() as folder,
        mock.patch("whyrl.trainer.learner.learner.load_weights", random_weights),
        mock.patch("whyrl.trainer.models.policy.load_weights", random_weights),
    ):
        for name in sys.argv[1:] or CASES:
            try:
                cells = measure(offline_recipe(Path(folder), *CASES[name]))
            except Exception as error:  # The other cases may still run.
                traceback.print_exc()
                cells, status = [type(error).__name__], 1
            print(f"| {name} | {' | '.join(cells)} |", flush=True)
            gc.collect()
            torch.cuda.empty_cache()
    sys.exit(status)


if __name__ == "__main__":
    main()
