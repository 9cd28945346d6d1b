"""The estimate says what each kind of GPU holds in each phase of a step, and whether that fits."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Literal

from whyrl.recipe.schema import Recipe
from whyrl.trainer.preflight.memory.constraints import LayoutConstraint, find_violations, gpus_needed, sampler_gpu
from whyrl.trainer.preflight.memory.gpus import Machine
from whyrl.trainer.preflight.memory.model_dims import RecipeDims
from whyrl.trainer.preflight.memory.serving import ServerMemory, memory_fraction, starts_servers
from whyrl.trainer.preflight.memory.trainer import EpisodeLengths, TrainerMemory, Usage, add_usage
from whyrl.trainer.vllm.launch import pick_transfer

PROMPT = 512  # the prompt length that is assumed if no data is read
CUDA_CONTEXT, NCCL = 1e9, 1e9  # bytes allowed for what PyTorch does not count
FRAGMENTATION = 0.15  # the allocator may hold this much beyond the tensors, whose sizes change with every micro-batch

Verdict = Literal["fits", "tight", "does-not-fit"]
VERDICTS: tuple[Verdict, ...] = ("fits", "tight", "does-not-fit")


@dataclass(frozen=True)
class GpuUsage:
    role: str  # trainer, sampler, or both
    count: int
    phases: dict[str, dict[str, int]]  # bytes, by phase and by what they hold
    peak: int
    verdict: Verdict
    evidence: str  # empty if it fits


@dataclass(frozen=True)
class MemoryEstimate:
    gpu: str
    gpus: int
    capacity: int  # per GPU; like all sizes, in bytes
    verdict: Verdict
    lengths: EpisodeLengths
    cards: list[GpuUsage]
    cache_tokens: int | None  # the KV cache of each vLLM server
    host: dict[str, int]
    host_peak: int
    walls: list[LayoutConstraint]
    cannot_start: bool  # not even the weights would load
    notes: list[str]


def estimate(recipe: Recipe, models: RecipeDims, machine: Machine, prompt: int = PROMPT) -> MemoryEstimate:
    """Estimate a recipe's memory on a machine. `prompt` is the length of the longest prompt, in tokens."""
    lengths, capacity = EpisodeLengths.of(recipe, prompt, models.policy.context), machine.gpu.memory
    trainer = TrainerMemory(recipe, models, lengths, machine.gpu)
    host, cache_tokens = trainer.host(), None
    if starts_servers(recipe):
        server = ServerMemory(recipe, models.policy, machine.gpu, lengths.episode)
        usages, cache_tokens = _gpus_with_servers(trainer, server, machine), server.cache_tokens
        if recipe.vllm.colocate:  # each sleeps in the host's memory while the other works
            resting = trainer.size * trainer.frozen if trainer.offload and trainer.ranks == 1 else 0
            is_dropped = pick_transfer(recipe, on_gpus=True) == "ipc" and not server.is_quantised
            host["sleeping"] = resting + (0 if is_dropped else server.weights * _server_gpu_count(recipe, machine))
    else:
        usages = _gpus_without_servers(trainer, capacity)
    constraints = find_violations(recipe, models.policy, machine)
    is_stopped = any(constraint.stops for constraint in constraints)
    transient = max(host.get("export", 0), host.get("teacher", 0))
    return MemoryEstimate(
        gpu=machine.gpu.name,
        gpus=machine.gpus,
        capacity=capacity,
        verdict="does-not-fit" if is_stopped else max((usage.verdict for usage in usages), key=VERDICTS.index),
        lengths=lengths,
        cards=usages,
        cache_tokens=cache_tokens,
        host=_whole_bytes(host),
        host_peak=int(host.get("offload", 0) + max(host["loading"], host.get("sleeping", 0) + transient)),
        walls=constraints,
        cannot_start=is_stopped or sum(trainer.resident.values()) > capacity or cache_tokens == 0,
        notes=list(_notes(recipe, models, machine)),
    )


def _gpus_without_servers(trainer: TrainerMemory, capacity: int) -> list[GpuUsage]:
    """Return the usage when whyrl starts no servers. The GPUs of the user's own servers are not counted."""
    recipe, rest = trainer.recipe, trainer.resident
    sampler, verifying = recipe.sampler, trainer.scoring_usage()
    if not sampler.has_own_weights:
        phases = {"sampling": add_usage(trainer.sampling(), verifying), "update": trainer.update()}
        return [_trainer_gpu("trainer and sampler", trainer, phases, capacity)]
    sending = add_usage(rest, trainer.sync())
    phases = {"sampling": add_usage(rest, verifying), "update": trainer.update(), "sync": sending}
    if sampler.quantization != "none" and recipe.eval_sets:  # evaluation is on the learner's own weights
        phases["sampling"] = add_usage(trainer.sampling(), verifying)
    if sampler.engine == "vllm" or sampler.device == "cpu":
        return [_trainer_gpu("trainer", trainer, phases, capacity)]
    replica, working = trainer.replica(), add_usage(trainer.replica(), trainer.decoding_usage())
    own = {"sampling": working, "update": working if sampler.max_staleness else replica, "sync": replica}
    if sampler_gpu(recipe) < trainer.ranks:
        both = {name: add_usage(phases[name], own[name]) for name in own}
        return [_trainer_gpu("trainer and sampler", trainer, both, capacity)]
    own = {name: usage | {"runtime": CUDA_CONTEXT} for name, usage in own.items()}
    own["sync"] = add_usage(own["sync"], trainer.sync())
    return [_trainer_gpu("trainer", trainer, phases, capacity), _judge_gpu("sampler", 1, own, capacity)]


def _gpus_with_servers(trainer: TrainerMemory, server: ServerMemory, machine: Machine) -> list[GpuUsage]:
    recipe, capacity = trainer.recipe, machine.gpu.memory
    sending = add_usage(trainer.resident, trainer.sync())
    verifying, receiving = add_usage(trainer.resident, trainer.scoring_usage()), add_usage(server.awake, server.sync())
    if recipe.vllm.colocate:
        if pick_transfer(recipe, on_gpus=True) == "ipc":  # The server's weights wake first, beside the trainer's.
            sending = add_usage(sending, server.sync(), {"sampler": server.weights})
            receiving = server.awake
        phases = {
            "sampling": _largest(add_usage(trainer.offloaded(), server.awake), add_usage(verifying, server.asleep)),
            "update": add_usage(trainer.update(), server.asleep),
            "sync": _largest(add_usage(trainer.offloaded(), receiving), add_usage(sending, server.asleep)),
        }
        return [_trainer_gpu("trainer and sampler", trainer, phases, capacity, server)]
    phases = {"sampling": verifying, "update": trainer.update(), "sync": sending}
    served = {"sampling": server.awake, "update": server.awake, "sync": receiving}
    servers = _judge_gpu("sampler", _server_gpu_count(recipe, machine), served, capacity, server)
    return [_trainer_gpu("trainer", trainer, phases, capacity), servers]


def _server_gpu_count(recipe: Recipe, machine: Machine) -> int:
    vllm, devices = recipe.vllm, recipe.parallel.devices
    room = (devices if vllm.colocate else machine.gpus - devices) // vllm.tensor_parallel
    servers = vllm.replicas + vllm.prefill_replicas if vllm.replicas else max(room, 1 + vllm.prefill_replicas)
    return servers * vllm.tensor_parallel


def _trainer_gpu(
    role: str, trainer: TrainerMemory, phases: dict[str, Usage], capacity: int, server: ServerMemory | None = None
) -> GpuUsage:
    runtime = {"runtime": CUDA_CONTEXT + NCCL * (trainer.ranks > 1)}
    return _judge_gpu(role, trainer.ranks, {name: usage | runtime for name, usage in phases.items()}, capacity, server)


def _judge_gpu(
    role: str, count: int, phases: dict[str, Usage], capacity: int, server: ServerMemory | None = None
) -> GpuUsage:
    exact = ("runtime", "server", "sampler", "cache") if server else ("runtime",)  # a server keeps to its fraction
    totals = {name: sum(usage.values()) for name, usage in phases.items()}
    waste = {name: FRAGMENTATION * sum(use[key] for key in use if key not in exact) for name, use in phases.items()}
    worst, fullest = max(totals, key=totals.__getitem__), max(totals, key=lambda name: totals[name] + waste[name])
    verdict: Verdict = "fits"
    evidence = ""
    if totals[worst] > capacity:
        verdict = "does-not-fit"
        evidence = f"{_describe_phase(worst, phases)}, and a GPU has {gigabytes(capacity)}."
    elif server and server.cache_tokens < server.episode:
        verdict = "does-not-fit"
        evidence = (
            f"With {memory_fraction(server.recipe):g} of a GPU and {gigabytes(server.weights)} of weights on it, "
            f"vLLM has KV cache for {server.cache_tokens:,} tokens, and one episode can have {server.episode:,}."
        )
    elif totals[fullest] + waste[fullest] > capacity:
        verdict = "tight"
        evidence = f"{_describe_phase(fullest, phases)}, of {gigabytes(capacity)}. Fragmentation may take the rest."
    shown = {name: _whole_bytes(usage) for name, usage in phases.items()}
    return GpuUsage(role, count, shown, sum(shown[worst].values()), verdict, evidence)


def _describe_phase(phase: str, phases: dict[str, Usage]) -> str:
    usage = phases[phase]
    largest = ", ".join(f"{name} {usage[name] / 1e9:.1f}" for name in sorted(usage, key=lambda key: -usage[key])[:3])
    subject = "Sampling" if phase == "sampling" else f"The {phase}"
    return f"{subject} takes {gigabytes(sum(usage.values()))} ({largest})"


def _notes(recipe: Recipe, models: RecipeDims, machine: Machine) -> Iterator[str]:
    gpu, dims, is_served = machine.gpu, models.policy, starts_servers(recipe)
    apart = _server_gpu_count(recipe, machine) if is_served and not recipe.vllm.colocate else 0
    used = max(gpus_needed(recipe), recipe.parallel.devices + apart)
    if used < machine.gpus:
        yield f"The recipe uses {used} of the {machine.gpus} GPUs. `parallel.devices` shards over more."
    if not gpu.has_bf16 and recipe.model.precision == "auto":
        yield f"{gpu.name} has no bf16, so everything is in fp32."
    if recipe.vllm.urls or recipe.teacher.url or recipe.verifier.url:
        yield "Servers that you start yourself are not counted."
    if not dims.supports_packing:
        yield "This architecture takes transformers' own batches and cache, so the estimate is rough."
    if dims.experts and recipe.learner.quantization == "nf4":
        yield "NF4 leaves the experts as they are."
    if is_served and not gpu.has_fp8 and any("fp8" in arg for arg in recipe.vllm.args):
        yield f"{gpu.name} has no FP8 arithmetic: vLLM's FP8 saves memory there, and little time."


def _largest(*choices: Usage) -> Usage:
    return max(choices, key=lambda usage: sum(usage.values()))


def _whole_bytes(usage: Usage) -> dict[str, int]:
    return {name: int(size) for name, size in usage.items() if size >= 1}


def gigabytes(size: float) -> str:
    return f"{size / 1e9:,.1f} GB"
