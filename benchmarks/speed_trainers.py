"""Run one trainer on one workload, for speed.py.

whyrl runs first, and samples freely. TRL then gets the same prompts in the same order, and its `generate` is made to
choose the same tokens. So both decode, grade and train on identical completions.
"""

import json
import os
import random
import resource
import sys
import time
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import pairwise
from pathlib import Path
from typing import Any

import torch

from whyrl.rewards import check_math

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
GROUP_SIZE, LR = 8, 1e-5


@dataclass(frozen=True)
class Shape:
    about: str
    prompts: int
    max_tokens: int
    micro_batch_tokens: int
    timed: range  # whyrl trains up to the last of these steps. TRL replays only step 1, to warm up, and these.
    model: str = MODEL  # This is a hub id, or the size of a Qwen3 model that is built with random weights.


SHAPES = {
    "quickstart": Shape('8 x 8 completions of up to 32 tokens to "What is a + b?"', 8, 32, 512, range(2, 31, 5)),
    "long": Shape(
        "2 x 8 completions of up to 160 tokens to long prompts; a coin-flip reward", 2, 160, 2048, range(2, 4)
    ),
    "gpu": Shape(
        "16 x 8 completions of 256 tokens to long prompts; a coin-flip reward", 16, 256, 8192, range(2, 5), "0.6B"
    ),
}

# All keep fp32 weights, like whyrl's master weights, except the last, which rounds small updates away.
TRL_SETTINGS: dict[str, dict[str, Any]] = {
    "best": {"per_device_train_batch_size": 8},
    "micro-batch-16": {"per_device_train_batch_size": 16},
    "micro-batch-32": {"per_device_train_batch_size": 32},
    "static-cache": {"per_device_train_batch_size": 8, "cache_implementation": "static"},
    "bf16-weights": {"per_device_train_batch_size": 8, "model_init_kwargs": {"dtype": "bfloat16"}},
}


def rows(shape: str) -> list[dict[str, Any]]:
    rng, problems = random.Random(0), []
    for _ in range(500):
        numbers = [rng.randint(2, 49) for _ in range(2 if shape == "quickstart" else 12)]
        text = f"What is {numbers[0]} + {numbers[1]}?"
        if shape != "quickstart":
            days = " ".join(f"On day {day} it sold {count} books." for day, count in enumerate(numbers, 1))
            text = f"{days} How many books did the shop sell in all? Explain each step at length."
        problems.append({"prompt": [{"role": "user", "content": text}], "answer": str(sum(numbers)), "shape": shape})
    return problems


def reward(
    prompts: list[Any], completions: list[Any], completion_ids: list[Any], answer: list[str], shape: list[str], **_: Any
) -> list[float]:
    """Grade the completions, and log them for speed.py.

    The model cannot solve the long problems, so their reward is a coin flip. Few groups then have zero variance, which
    is whyrl's worst case.
    """
    texts = [completion[0]["content"] for completion in completions]
    rewards = [
        float(len(text) % 2 if shape[0] != "quickstart" else bool(check_math(text, gold)))
        for text, gold in zip(texts, answer, strict=True)
    ]
    graded = [{"prompt": p, "ids": i, "reward": r} for p, i, r in zip(prompts, completion_ids, rewards, strict=True)]
    with Path("graded.jsonl").open("a") as file:
        print(json.dumps(graded), file=file)
    return rewards


def run_whyrl(model: str, shape: str, precision: str, steps: int) -> list[float]:
    from whyrl.recipe.load import build_recipe
    from whyrl.runs.folder import read_lines, write_lines
    from whyrl.trainer.launch import train

    write_lines(Path("train.jsonl"), rows(shape))
    tables = {
        "model": {"name": model, "precision": precision},
        "task": {"train": str(Path("train.jsonl").absolute())},
        "reward": {"correctness": f"{__file__}:reward"},
        "rollout": {"prompts": SHAPES[shape].prompts, "group_size": GROUP_SIZE, "max_tokens": SHAPES[shape].max_tokens},
        "train": {"steps": steps, "lr": LR, "micro_batch_tokens": SHAPES[shape].micro_batch_tokens},
    }
    train(build_recipe(tables, "benchmark"), Path("run"))
    return [row["time/step"] for row in read_lines(Path("run/metrics.jsonl"))[1:]]


def run_trl(
    model: str, settings: dict[str, Any], shape: str, precision: str, replayed: list[list[dict[str, Any]]]
) -> list[float]:
    from datasets import Dataset
    from transformers import TrainerCallback
    from trl import GRPOConfig, GRPOTrainer

    timestamps = []

    class StepTimer(TrainerCallback):
        def on_step_end(self, *args: Any, **kwargs: Any) -> None:
            timestamps.append(time.perf_counter())

        on_train_begin = on_step_end

    config = GRPOConfig(
        output_dir="run",
        use_cpu=not torch.cuda.is_available(),
        bf16=precision == "bf16",
        shuffle_dataset=False,
        gradient_checkpointing=False,
        gradient_accumulation_steps=SHAPES[shape].prompts * GROUP_SIZE // settings["per_device_train_batch_size"],
        num_generations=GROUP_SIZE,
        max_completion_length=SHAPES[shape].max_tokens,
        learning_rate=LR,
        lr_scheduler_type="constant",
        max_steps=len(replayed),
        save_strategy="no",
        report_to=[],
        **settings,
    )
    by_prompt = {str(row["prompt"]): row for row in rows(shape)}
    data = [by_prompt[str(episode["prompt"])] for episodes in replayed for episode in episodes[::GROUP_SIZE]]
    rewards = ([episode["reward"] for episode in episodes] for episodes in replayed)

    def same_reward(**arguments: Any) -> list[float]:
        """Do the work of grading, and return whyrl's rewards. It grades a truncated completion more strictly."""
        reward(**arguments)
        return next(rewards)

    trainer = GRPOTrainer(model, same_reward, config, Dataset.from_list(data), callbacks=[StepTimer()])
    replay_completions(trainer.model, ([episode["ids"] for episode in episodes] for episodes in replayed))
    trainer.train()
    return [end - start for start, end in pairwise(timestamps)]


def replay_completions(model: Any, batches: Iterator[list[list[int]]]) -> None:
    """Make each call of `generate` sample the next batch, by giving those tokens an overwhelming logit."""
    generate = model.generate

    def replaying(**inputs: Any) -> Any:
        completions, start = next(batches), inputs["input_ids"].shape[1]

        def favour(ids: torch.Tensor, logits: torch.Tensor) -> torch.Tensor:
            tokens = [each[min(ids.shape[1] - start, len(each) - 1)] for each in completions]
            logits[range(len(tokens)), tokens] = logits.max() + 60  # A larger gap would make slow denormal numbers.
            return logits

        return generate(**inputs, logits_processor=[favour])

    model.generate = replaying


def peak_gb() -> float:
    if torch.cuda.is_available():
        return torch.cuda.max_memory_allocated() / 1e9
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024) / 1e9


if __name__ == "__main__":
    trainer, model, shape, precision, folder = sys.argv[1:]
    os.environ["HF_HUB_DISABLE_TELEMETRY"] = "1"  # Otherwise TRL reports its use.
    os.chdir(folder)
    if trainer == "whyrl":
        seconds = run_whyrl(model, shape, precision, SHAPES[shape].timed[-1])
    else:
        seconds = run_trl(model, TRL_SETTINGS[trainer], shape, precision, json.loads(Path("replay.json").read_text()))
    Path("result.json").write_text(json.dumps({"seconds": seconds, "peak_gb": peak_gb()}))
