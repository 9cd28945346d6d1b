"""Compare whyrl with TRL's GRPOTrainer on identical completions: seconds per step, peak memory and MFU.

    python benchmarks/speed.py [--shape quickstart|long|gpu] [--precision fp32|bf16] [--trl NAME|all]...

The `gpu` workload runs only if it is named. It builds a model of Qwen3-0.6B's shape, and downloads nothing.
Each trainer runs in a process of its own. Run it on a quiet machine. Its figures are in docs/results.md.
"""

import argparse
import json
import os
import subprocess
import sys
import tempfile
import time
from functools import partial
from pathlib import Path
from statistics import fmean
from typing import Any

import torch
from speed_trainers import SHAPES, TRL_SETTINGS
from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer

sys.path.insert(0, str(Path(__file__).parents[1] / "tests/support"))

from qwen3_configs import save_random_qwen3

from whyrl.trainer.models.hardware import pick_device, pick_dtype
from whyrl.trainer.models.onednn import KERNEL_CACHES, linear
from whyrl.trainer.models.packing import pack

# Page faults can slow a step severalfold. whyrl sets these for itself; here TRL gets them too.
MALLOC = {"MALLOC_MMAP_MAX_": "0", "MALLOC_TRIM_THRESHOLD_": "20000000000"}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--shape", choices=SHAPES, action="append")
    parser.add_argument("--precision", choices=["fp32", "bf16"], default="fp32")
    parser.add_argument("--trl", choices=[*TRL_SETTINGS, "all", "none"], action="append")
    args = parser.parse_args()
    chosen = args.trl or ["best"]
    trainers = ["whyrl", *(name for name in TRL_SETTINGS if name in chosen or "all" in chosen)]
    peak = peak_flops(args.precision)
    device = torch.cuda.get_device_name() if torch.cuda.is_available() else pick_device("auto")
    print(f"{args.precision} on {device}, {torch.get_num_threads()} threads, peak {peak / 1e9:,.0f} GFLOP/s")
    for shape in args.shape or ["quickstart", "long"]:
        with tempfile.TemporaryDirectory() as folder:
            compare(trainers, model_of(shape, Path(folder)), shape, args.precision, peak)


def model_of(shape: str, folder: Path) -> str:
    """Return the hub id of the workload's model, or build the model in `folder`."""
    if "/" in (name := SHAPES[shape].model):
        return name
    return str(save_random_qwen3(folder, name))


def compare(trainers: list[str], model: str, shape: str, precision: str, peak: float) -> None:
    print(f"\n{shape} ({SHAPES[shape].model}): {SHAPES[shape].about}\n")
    print("| trainer | s/step | times whyrl's | peak GB | MFU | prompt | completion | zero-variance |")
    print("| --- | --- | --- | --- | --- | --- | --- | --- |")
    whyrl_seconds, replayed = None, []
    for trainer in trainers:
        result = measure(trainer, model, shape, precision, replayed)
        replayed = replayed or result["steps"]
        if tokens_of(result["steps"]) != tokens_of(replayed):
            sys.exit(f"{trainer} did not train on the same completions as whyrl.")
        seconds, work = fmean(result["seconds"][1:]), count_necessary_work(model, replayed[1:])
        whyrl_seconds = whyrl_seconds or seconds
        cells = [
            trainer if trainer == "whyrl" else f"TRL, {trainer}",
            f"{seconds:.1f} ({', '.join(f'{each:.1f}' for each in result['seconds'][1:])})",
            f"{seconds / whyrl_seconds:.1f}",
            f"{result['peak_gb']:.1f}",
            f"{work['flops'] / seconds / peak:.0%}",
            f"{work['prompt']:.0f}",
            f"{work['completion']:.0f}",
            f"{work['zero_variance']:.0%}",
        ]
        print(f"| {' | '.join(cells)} |", flush=True)


def tokens_of(steps: list[list[dict[str, Any]]]) -> list[Any]:
    return [(episode["prompt"], episode["ids"]) for episodes in steps for episode in episodes]


def measure(trainer: str, model: str, shape: str, precision: str, replayed: list[Any]) -> dict[str, Any]:
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "replay.json").write_text(json.dumps(replayed))
        script = Path(__file__).with_name("speed_trainers.py")
        command = [sys.executable, str(script), trainer, model, shape, precision, folder]
        inherited = {name: value for name, value in os.environ.items() if name not in KERNEL_CACHES}  # whyrl set these
        done = subprocess.run(command, env=inherited | MALLOC, capture_output=True, text=True)
        if done.returncode:
            sys.exit(f"{trainer} failed:\n{done.stderr[-3000:]}")
        steps_seen = [json.loads(line) for line in Path(folder, "graded.jsonl").read_text().splitlines()]
        result = json.loads(Path(folder, "result.json").read_text())
    # Before its first step, whyrl tests the reward function on answers of its own.
    result["steps"] = steps_seen[-len(result["seconds"]) :]
    for key in ("steps", "seconds") if trainer == "whyrl" else ():
        result[key] = [result[key][step - 1] for step in (1, *SHAPES[shape].timed)]
    return dict(result)


def count_necessary_work(name: str, steps: list[list[dict[str, Any]]]) -> dict[str, float]:
    """Return the FLOPs that a step needs, with the mean lengths and the fraction of zero-variance groups.

    Each distinct prefix counts once, and zero-variance groups get no backward pass. Only matrix products with the
    weights count, at 2 operations per weight forwards and 4 backwards.
    """
    tokenizer = AutoTokenizer.from_pretrained(name)
    with torch.device("meta"):
        model = AutoModelForCausalLM.from_config(AutoConfig.from_pretrained(name))
    trunk, head = model.num_parameters(exclude_embeddings=True), model.get_output_embeddings().weight.numel()

    def forward(episodes: list[dict[str, Any]]) -> float:
        if not episodes:
            return 0.0
        tree = pack([episode["prompt_ids"] + episode["ids"][:-1] for episode in episodes], torch.device("cpu"))
        pairs = zip(tree.paths, episodes, strict=True)
        predicting = {node for path, episode in pairs for node in path[-len(episode["ids"]) :]}
        return 2.0 * (trunk * len(tree.ids) + head * len(predicting))

    flops, zero_variance = [], []
    for episodes in steps:
        rewards: dict[str, set[float]] = {}
        for episode in episodes:
            chat = tokenizer.apply_chat_template(episode["prompt"], add_generation_prompt=True, return_dict=False)
            episode["prompt_ids"] = chat
            rewards.setdefault(str(chat), set()).add(episode["reward"])
        trained = [episode for episode in episodes if len(rewards[str(episode["prompt_ids"])]) > 1]
        flops.append(forward(episodes) + 3 * forward(trained))
        zero_variance.append(1 - len(trained) / len(episodes))
    all_episodes = [episode for episodes in steps for episode in episodes]
    return {
        "flops": fmean(flops),
        "zero_variance": fmean(zero_variance),
        "prompt": fmean(len(episode["prompt_ids"]) for episode in all_episodes),
        "completion": fmean(len(episode["ids"]) for episode in all_episodes),
    }


def peak_flops(precision: str) -> float:
    """Return the best FLOP/s of several large matrix products, in the precision that training uses."""
    device = pick_device("auto")
    size = 2048 if device.type == "cpu" else 8192
    matrix = torch.randn(size, size, device=device).to(pick_dtype(precision, device))
    times = []
    for multiply in [torch.matmul, partial(linear, bias=None)] * 15:  # On a CPU, these are MKL's and oneDNN's.
        started = time.perf_counter()
        multiply(matrix, matrix)[0, 0].item()
        times.append(time.perf_counter() - started)
    return 2 * size**3 / min(times)


if __name__ == "__main__":
    main()
