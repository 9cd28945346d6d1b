"""The checks of gpu_check.py. Each returns its `status` and a sentence of `evidence`."""

import gc
import json
import sys
import time
from collections import Counter
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from importlib.util import find_spec
from pathlib import Path
from statistics import fmean
from typing import Any

import torch
from torch import Tensor
from torch.profiler import profile, record_function
from transformers import AutoModelForCausalLM

sys.path.insert(0, str(Path(__file__).parents[1] / "tests/support"))

import tiny
from memory import peak_bytes
from naive_trainer import NaiveTrainer
from qwen3_configs import qwen3_config, save_random_qwen3

from whyrl.recipe.load import load_recipe
from whyrl.recipe.schema import Recipe
from whyrl.runs.folder import RunFolder, read_lines
from whyrl.trainer.launch import train
from whyrl.trainer.learner.learner import Learner
from whyrl.trainer.learner.update import train_step
from whyrl.trainer.models.hardware import has_bf16, synchronize
from whyrl.trainer.models.loading import find_model
from whyrl.trainer.preflight.memory.estimate import FRAGMENTATION
from whyrl.trainer.preflight.memory.gpus import Gpu, this_machine
from whyrl.trainer.preflight.memory.model_dims import read_recipe_dims
from whyrl.trainer.preflight.memory.trainer import EpisodeLengths, TrainerMemory
from whyrl.trainer.rollout.episode import Episode

SIZE = "0.6B"
TINY = {"hidden_size": 64, "intermediate_size": 128, "head_dim": 32, "vocab_size": 256}
SYSTEM_PROMPT = "add the two numbers. work step by step and give the sum at the end. "
STEPS, GROUP_SIZE, LR = 3, 8, 1e-5
VLLM_FRACTION = 0.3
MAX_MISMATCH = 0.05  # nats per token
MAX_UPDATE_ERROR = 0.2  # Adam magnifies the rounding of a backward pass that adds in a varying order.

Result = dict[str, Any]


@dataclass(frozen=True)
class Workload:
    model: Path
    scratch: Path
    device: torch.device
    is_tiny: bool
    uses_vllm: bool
    prompts: int
    max_tokens: int

    @classmethod
    def of(cls, model: Path, scratch: Path, is_tiny: bool, uses_vllm: bool) -> "Workload":
        device = torch.device("cuda" if torch.cuda.is_available() else "cpu")
        return cls(model, scratch, device, is_tiny, uses_vllm, *((2, 8) if is_tiny else (8, 128)))

    @property
    def is_cuda(self) -> bool:
        return self.device.type == "cuda"

    def recipe(self, **changes: Any) -> Recipe:
        settings = {"model__device": "auto", "model__precision": "auto", "task__system_prompt": SYSTEM_PROMPT}
        settings |= {"rollout__prompts": self.prompts, "rollout__group_size": GROUP_SIZE, "train__lr": LR}
        settings |= {"rollout__max_tokens": self.max_tokens, "eval__limit": 1, "guard__mode": "off"}
        return load_recipe(tiny.write_recipe(self.scratch, self.model, **settings | changes))

    def learner(self, recipe: Recipe) -> Learner:
        gc.collect()
        return Learner(find_model(str(self.model)), recipe)

    def episodes(self, prompts: int, tokens: Callable[[int], int]) -> list[Episode]:
        """Return groups of random tokens, with alternating rewards."""
        generator, size = torch.Generator().manual_seed(0), (TINY if self.is_tiny else qwen3_config(SIZE))["vocab_size"]

        def draw(count: int) -> list[int]:
            return torch.randint(4, size, (count,), generator=generator).tolist()

        starts = [draw(self.max_tokens // 2) for _ in range(prompts)]
        return [tiny.episode(starts[g], draw(tokens(n)), g, n % 2) for g in range(prompts) for n in range(GROUP_SIZE)]


def verdict(has_passed: bool, evidence: str, **details: Any) -> Result:
    return {"status": "passed" if has_passed else "failed", "evidence": evidence, **details}


def prepare(work: Workload) -> Result:
    if not work.is_cuda and not work.is_tiny:
        return verdict(False, "PyTorch finds no CUDA device. Add --tiny to run the checks on a CPU, at a tiny size.")
    if work.is_tiny:
        tiny.save_model(work.model, "qwen3", **TINY, initializer_range=0.02)
        tiny.tokenizer(TINY["vocab_size"]).save_pretrained(work.model)
    else:
        save_random_qwen3(work.model, SIZE)
    machine = {"Device": "CPU"}
    if gpus := this_machine():
        machine["Device"] = f"{gpus.gpu.name}, {gpus.gpu.memory / 1e9:.0f} GB, CUDA {torch.version.cuda}"
    machine["Sampler"] = "vLLM" if work.uses_vllm else "each trainer's own"
    machine["Workload"] = f"{work.prompts} prompts x {GROUP_SIZE} completions of up to {work.max_tokens} tokens"
    return verdict(True, "It is tiny." if work.is_tiny else "It has Qwen3-0.6B's shape.", machine=machine)


def gradients(work: Workload) -> Result:
    """Compare with padded batches through transformers' own forward pass, in fp32."""
    episodes = work.episodes(1, lambda number: 2 + number * work.max_tokens // 24)
    limits = {"fp32": 1e-3} | ({"bf16": 0.1} if has_bf16(work.device) else {})
    recipes = {each: work.recipe(model__precision=each, train__micro_batch_tokens=work.max_tokens) for each in limits}
    found = {precision: gradient_of(work.learner(recipe), recipe, episodes) for precision, recipe in recipes.items()}
    gc.collect()
    model = AutoModelForCausalLM.from_pretrained(work.model, dtype=torch.float32).to(work.device)
    weights = {name: weight.detach() for name, weight in model.named_parameters()}
    with work.device:
        naive = NaiveTrainer(model, recipes["fp32"], episodes, weights, weights)
        expected = naive.gradient(weights, naive.updates()[0])[0].cpu()
    errors = {precision: relative_error(gradient, expected) for precision, gradient in found.items()}
    evidence = ", ".join(f"{error:.1e} in {each} (limit {limits[each]:g})" for each, error in errors.items())
    return verdict(all(error < limits[each] for each, error in errors.items()), f"The relative error is {evidence}.")


def gradient_of(learner: Any, recipe: Recipe, episodes: list[Episode]) -> Tensor:
    learner.step = lambda lr: 0.0
    train_step(learner, episodes, recipe, 1)
    return torch.cat([learner.gradients[name].flatten().cpu() for name in learner.masters])


def relative_error(found: Tensor, expected: Tensor) -> float:
    return float(((found - expected).square().sum() / expected.square().sum()).sqrt())


def full(work: Workload) -> Result:
    return timed_run(work, [])


def full_offload(work: Workload) -> Result:
    return timed_run(work, ["--enforce-eager"], learner__offload=True)


def lora(work: Workload) -> Result:
    return timed_run(work, ["--enforce-eager"], model__lora_rank=16, learner__offload=True, train__lr=100 * LR)


class Finished(BaseException):
    """This ends a run before it writes a checkpoint, which takes longer than its steps."""


def timed_run(work: Workload, vllm_args: list[str], **changes: Any) -> Result:
    if work.uses_vllm:
        vllm_args = [*vllm_args, f"--gpu-memory-utilization={VLLM_FRACTION}", "--max-num-seqs=64"]
        changes |= {"sampler__engine": "vllm", "vllm__colocate": work.is_cuda, "vllm__args": vllm_args}
        changes |= {"algorithm__correction": "token-truncate"}

    def finish(step: int, *_: Any) -> None:
        if step == STEPS:
            raise Finished

    with suppress(Finished):
        recipe = work.recipe(train__steps=STEPS + 1, **changes)
        train(recipe, work.scratch / "run", quiet=True, fault=lambda trainer: setattr(trainer.console, "step", finish))
    rows = read_lines(RunFolder(work.scratch / "run").metrics)[1:]
    mismatch, norm = max(row["mismatch"] for row in rows), min(row["grad_norm"] for row in rows)
    phases = {name: fmean(row[f"time/{name}"] for row in rows[1:]) for name in ("sample", "update", "sync", "step")}
    phases["tokens"] = fmean(row["response_length"] for row in rows[1:]) * work.prompts * GROUP_SIZE
    evidence = f"`mismatch` is at most {mismatch:.2g} (limit {MAX_MISMATCH}), and `grad_norm` at least {norm:.2g}."
    return verdict(len(rows) == STEPS and mismatch < MAX_MISMATCH and norm > 0, evidence, phases=phases)


def memory(work: Workload) -> Result:
    recipe, episodes = work.recipe(), work.episodes(work.prompts, lambda _: work.max_tokens)
    if machine := this_machine():
        learner, gpu = work.learner(recipe), machine.gpu
        torch.cuda.reset_peak_memory_stats()
        train_step(learner, episodes, recipe, 1)
        measured = torch.cuda.max_memory_allocated()
    else:
        gpu = Gpu("CPU", 2**32, 8.0 if has_bf16(work.device) else 0.0)
        with profile(profile_memory=True) as profiler:
            learner = work.learner(recipe)
            with record_function("phase/update"):
                train_step(learner, episodes, recipe, 1)
        measured = peak_bytes(profiler.profiler.kineto_results.events())["update"]
    lengths = EpisodeLengths.of(recipe, work.max_tokens // 2, None)
    estimated = sum(TrainerMemory(recipe, read_recipe_dims(recipe), lengths, gpu).update().values())
    evidence = f"Tensors take {measured / 1e6:,.1f} MB at the peak, and the estimate is {estimated / 1e6:,.1f} MB."
    return verdict(estimated / 2 < measured < estimated * (1 + FRAGMENTATION), evidence)


def offload(work: Workload) -> Result:
    episodes = work.episodes(2, lambda _: work.max_tokens)
    (kept, plain_seconds, resident), (moved, seconds, left) = (two_updates(work, episodes, on) for on in (False, True))
    error = relative_error(moved, kept)
    evidence = f"Two updates differ by {error:.1e} (limit {MAX_UPDATE_ERROR}). "
    evidence += f"One takes {seconds:.2f} s, or {plain_seconds:.2f} s without offload."
    if work.is_cuda:
        evidence += f" During sampling the trainer holds {left / 1e9:.2f} GB, or {resident / 1e9:.2f} GB without."
    return verdict(error < MAX_UPDATE_ERROR and left <= 0.05 * resident, evidence)


def two_updates(work: Workload, episodes: list[Episode], is_offloaded: bool) -> tuple[Tensor, float, int]:
    """Return how the weights moved, the second update's seconds, and the bytes that stay on the GPU for sampling."""
    recipe = work.recipe(learner__offload=is_offloaded)
    learner = work.learner(recipe)
    before = flat_masters(learner)
    for step in (1, 2):
        with learner.offloaded():
            held = torch.cuda.memory_allocated() if work.is_cuda else 0
        started = time.perf_counter()
        train_step(learner, episodes, recipe, step)
        seconds = time.perf_counter() - started
    return flat_masters(learner) - before, seconds, held


def flat_masters(learner: Learner) -> Tensor:
    return torch.cat([master.flatten().cpu() for master in learner.masters.values()])


def resume(work: Workload) -> Result:
    small = {"rollout__prompts": 2, "rollout__max_tokens": 8, "train__steps": 2, "train__checkpoint_every": 1}
    recipe, folder = work.recipe(learner__offload=True, **small), RunFolder(work.scratch / "run")
    weights, rewards = [], []

    def watch(trainer: Any) -> None:
        def record(step: int, *_: Any) -> None:
            weights.append(flat_masters(trainer.learner))
            if step == 2:
                rewards.append(read_lines(folder.metrics)[-1]["reward"])
                raise Finished

        trainer.console.step = lambda step, *_: step and record(step)

    for is_resumed in (False, True):
        with suppress(Finished):
            train(recipe, folder.path, is_resumed, quiet=True, fault=watch)
    first, whole, resumed = weights
    error = relative_error(resumed - first, whole - first)
    evidence = f"The rewards are {rewards[0]:.4f} and {rewards[1]:.4f}. "
    evidence += f"The updates differ by {error:.1e} (limit {MAX_UPDATE_ERROR})."
    return verdict(rewards[0] == rewards[1] and error < MAX_UPDATE_ERROR, evidence)


def trl(work: Workload) -> Result:
    if not find_spec("trl"):
        return {"status": "skipped", "evidence": "TRL is not installed."}
    from datasets import Dataset
    from transformers import TrainerCallback
    from trl import GRPOConfig, GRPOTrainer

    recipe, steps = work.recipe(), [Counter[str]()]
    system = [{"role": "system", "content": SYSTEM_PROMPT}]
    texts = [json.loads(line)["prompt"] for line in Path(recipe.task.train).read_text().splitlines()]
    rows = [{"prompt": [*system, {"role": "user", "content": text}]} for text in texts]

    def digits(completions: list[Any], completion_ids: list[list[int]], **_: Any) -> list[float]:
        steps[-1]["tokens"] += sum(map(len, completion_ids))
        return [sum(map(str.isdigit, each[0]["content"])) / 8 for each in completions]

    def now() -> float:
        synchronize(work.device)
        return time.perf_counter()

    class StepTimer(TrainerCallback):
        def on_step_end(self, *_: Any, **__: Any) -> None:
            steps[-1]["ended"] = now()
            steps.append(Counter())

    class TimedTrainer(GRPOTrainer):
        def _generate(self, *args: Any, **kwargs: Any) -> Any:
            started, result = now(), super()._generate(*args, **kwargs)
            steps[-1]["sample"] += now() - started
            return result

    served = {"use_vllm": True, "vllm_mode": "colocate", "vllm_gpu_memory_utilization": VLLM_FRACTION}
    config = GRPOConfig(
        output_dir=str(work.scratch / "trl"),
        use_cpu=not work.is_cuda,
        bf16=has_bf16(work.device),
        gradient_checkpointing=False,
        per_device_train_batch_size=GROUP_SIZE,
        gradient_accumulation_steps=work.prompts,
        num_generations=GROUP_SIZE,
        max_completion_length=work.max_tokens,
        learning_rate=LR,
        max_steps=STEPS,
        save_strategy="no",
        report_to=[],
        **(served if work.uses_vllm and work.is_cuda else {}),
    )
    TimedTrainer(str(work.model), digits, config, Dataset.from_list(rows), callbacks=[StepTimer()]).train()
    phases = {name: fmean(step[name] for step in steps[1:STEPS]) for name in ("sample", "tokens")}
    phases["step"] = (steps[STEPS - 1]["ended"] - steps[0]["ended"]) / (STEPS - 1)
    phases |= {"update": phases["step"] - phases["sample"], "sync": 0.0}
    return verdict(phases["tokens"] > 0, f"A step takes {phases['step']:.2f} s.", phases=phases)
