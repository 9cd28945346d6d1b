"""A recipe on a machine: what each kind of card holds in each phase of a step, and whether that fits."""

from dataclasses import dataclass
from typing import Literal

from whyrl.recipe.schema import Recipe
from whyrl.trainer.preflight.memory.activations import Lengths
from whyrl.trainer.preflight.memory.constraints import LayoutConstraint, cards_needed, sampler_card, walls
from whyrl.trainer.preflight.memory.gpus import Machine
from whyrl.trainer.preflight.memory.model_dims import Models
from whyrl.trainer.preflight.memory.serving import Serving, share, starts_servers
from whyrl.trainer.preflight.memory.trainer import Parts, Trainer, added

PROMPT = 512  # tokens, where no data is read
CUDA_CONTEXT, NCCL = 1e9, 1e9  # allowances, for what PyTorch does not count
WASTE = 0.15  # what its allocator may hold beyond the tensors, whose sizes change with every micro-batch

Verdict = Literal["fits", "tight", "does-not-fit"]
VERDICTS: tuple[Verdict, ...] = ("fits", "tight", "does-not-fit")


@dataclass(frozen=True)
class GpuUsage:
    role: str  # trainer, sampler, or both
    count: int
    phases: dict[str, dict[str, int]]  # bytes, by phase and by what they hold
    peak: int
    verdict: Verdict
    evidence: str  # if it does not simply fit


@dataclass(frozen=True)
class MemoryEstimate:
    gpu: str
    gpus: int
    capacity: int  # of a card; like all sizes, in bytes
    verdict: Verdict
    lengths: Lengths
    cards: list[GpuUsage]
    cache_tokens: int | None  # of each vLLM server
    host: dict[str, int]
    host_peak: int
    walls: list[LayoutConstraint]
    cannot_start: bool  # not even the weights would load
    notes: list[str]


def estimate(recipe: Recipe, models: Models, machine: Machine, prompt: int = PROMPT) -> MemoryEstimate:
    """`prompt` is the longest, in tokens."""
    lengths, capacity = Lengths.of(recipe, prompt, models.policy.context), machine.gpu.memory
    trainer = Trainer(recipe, models, lengths, machine.gpu)
    host, cache_tokens = trainer.host(), None
    if starts_servers(recipe):
        serving = Serving(recipe, models.policy, machine.gpu, lengths.episode)
        cards, cache_tokens = with_servers(trainer, serving, machine), serving.cache_tokens
        if recipe.vllm.colocate:  # each sleeps in the host's memory while the other works
            resting = trainer.size * trainer.frozen if trainer.offload and trainer.ranks == 1 else 0
            host["sleeping"] = resting + serving.weights * server_cards(recipe, machine)
    else:
        cards = in_process(trainer, capacity)
    stopping = list(walls(recipe, models.policy, machine))
    is_stopped = any(wall.stops for wall in stopping)
    passing = max(host.get("export", 0), host.get("teacher", 0))
    return MemoryEstimate(
        gpu=machine.gpu.name,
        gpus=machine.gpus,
        capacity=capacity,
        verdict="does-not-fit" if is_stopped else max((card.verdict for card in cards), key=VERDICTS.index),
        lengths=lengths,
        cards=cards,
        cache_tokens=cache_tokens,
        host=whole_bytes(host),
        host_peak=int(host.get("offload", 0) + max(host["loading"], host.get("sleeping", 0) + passing)),
        walls=stopping,
        cannot_start=is_stopped or sum(trainer.at_rest.values()) > capacity or cache_tokens == 0,
        notes=notes(recipe, models, machine),
    )


def in_process(trainer: Trainer, capacity: int) -> list[GpuUsage]:
    """Without servers, or with the user's own, whose cards are none of ours."""
    recipe, rest = trainer.recipe, trainer.at_rest
    sampler, verifying = recipe.sampler, trainer.verifying()
    if not sampler.has_own_weights:
        phases = {"sampling": added(trainer.sampling(), verifying), "update": trainer.update()}
        return [card("trainer and sampler", trainer, phases, capacity)]
    phases = {"sampling": added(rest, verifying), "update": trainer.update(), "sync": added(rest, trainer.sync())}
    if sampler.quantization != "none" and recipe.eval_sets:  # evaluation is on the learner's own weights
        phases["sampling"] = added(trainer.sampling(), verifying)
    if sampler.engine == "vllm" or sampler.device == "cpu":
        return [card("trainer", trainer, phases, capacity)]
    replica, working = trainer.replica(), added(trainer.replica(), trainer.decoding())
    own = {"sampling": working, "update": working if sampler.max_staleness else replica, "sync": replica}
    if sampler_card(recipe) < trainer.ranks:
        return [card("trainer and sampler", trainer, {name: added(phases[name], own[name]) for name in own}, capacity)]
    own = {name: parts | {"runtime": CUDA_CONTEXT} for name, parts in own.items()}
    own["sync"] = added(own["sync"], trainer.sync())
    return [card("trainer", trainer, phases, capacity), judged("sampler", 1, own, capacity)]


def with_servers(trainer: Trainer, serving: Serving, machine: Machine) -> list[GpuUsage]:
    recipe, capacity = trainer.recipe, machine.gpu.memory
    sending = added(trainer.at_rest, trainer.sync())
    verifying, receiving = added(trainer.at_rest, trainer.verifying()), added(serving.awake, serving.sync())
    if recipe.vllm.colocate:
        phases = {
            "sampling": larger(added(trainer.offloaded(), serving.awake), added(verifying, serving.asleep)),
            "update": added(trainer.update(), serving.asleep),
            "sync": larger(added(trainer.offloaded(), receiving), added(sending, serving.asleep)),
        }
        return [card("trainer and sampler", trainer, phases, capacity, serving)]
    phases = {"sampling": verifying, "update": trainer.update(), "sync": sending}
    served = {"sampling": serving.awake, "update": serving.awake, "sync": receiving}
    return [
        card("trainer", trainer, phases, capacity),
        judged("sampler", server_cards(recipe, machine), served, capacity, serving),
    ]


def server_cards(recipe: Recipe, machine: Machine) -> int:
    vllm, devices = recipe.vllm, recipe.parallel.devices
    room = (devices if vllm.colocate else machine.gpus - devices) // vllm.tensor_parallel
    servers = vllm.replicas + vllm.prefill_replicas if vllm.replicas else max(room, 1 + vllm.prefill_replicas)
    return servers * vllm.tensor_parallel


def card(
    role: str, trainer: Trainer, phases: dict[str, Parts], capacity: int, serving: Serving | None = None
) -> GpuUsage:
    runtime = {"runtime": CUDA_CONTEXT + NCCL * (trainer.ranks > 1)}
    return judged(role, trainer.ranks, {name: parts | runtime for name, parts in phases.items()}, capacity, serving)


def judged(role: str, count: int, phases: dict[str, Parts], capacity: int, serving: Serving | None = None) -> GpuUsage:
    exact = ("runtime", "server", "sampler", "cache") if serving else ("runtime",)  # a server keeps to its share
    totals = {name: sum(parts.values()) for name, parts in phases.items()}
    waste = {name: WASTE * sum(parts[key] for key in parts if key not in exact) for name, parts in phases.items()}
    worst, fullest = max(totals, key=totals.__getitem__), max(totals, key=lambda name: totals[name] + waste[name])
    verdict: Verdict = "fits"
    evidence = ""
    if totals[worst] > capacity:
        verdict, evidence = "does-not-fit", f"{use(worst, phases[worst])}, and a card has {gigabytes(capacity)}."
    elif serving and serving.cache_tokens < serving.episode:
        verdict = "does-not-fit"
        evidence = (
            f"With {share(serving.recipe):g} of a card and {gigabytes(serving.weights)} of weights on it, vLLM has "
            f"cache for {serving.cache_tokens:,} tokens, and one episode can have {serving.episode:,}."
        )
    elif totals[fullest] + waste[fullest] > capacity:
        verdict = "tight"
        evidence = (
            f"{use(fullest, phases[fullest])}, of a card's {gigabytes(capacity)}. Fragmentation may take the rest."
        )
    shown = {name: whole_bytes(parts) for name, parts in phases.items()}
    return GpuUsage(role, count, shown, sum(shown[worst].values()), verdict, evidence)


def use(phase: str, parts: Parts) -> str:
    largest = ", ".join(f"{name} {parts[name] / 1e9:.1f}" for name in sorted(parts, key=lambda key: -parts[key])[:3])
    subject = "Sampling" if phase == "sampling" else f"The {phase}"
    return f"{subject} takes {gigabytes(sum(parts.values()))} ({largest})"


def notes(recipe: Recipe, models: Models, machine: Machine) -> list[str]:
    gpu, shape, is_served = machine.gpu, models.policy, starts_servers(recipe)
    apart = server_cards(recipe, machine) if is_served and not recipe.vllm.colocate else 0
    used = max(cards_needed(recipe), recipe.parallel.devices + apart)
    remarks = {
        f"The recipe uses {used} of the {machine.gpus} cards. `parallel.devices` shards over more.": used
        < machine.gpus,
        f"{gpu.name} has no bf16, so everything is in fp32.": not gpu.has_bf16 and recipe.model.precision == "auto",
        "Servers that you start yourself are not counted.": any(
            (recipe.vllm.urls, recipe.teacher.url, recipe.verifier.url)
        ),
        "This architecture takes transformers' own batches and cache, so the estimate is rough.": not shape.packs,
        "NF4 leaves the experts as they are.": bool(shape.experts) and recipe.learner.quantization == "nf4",
        f"{gpu.name} has no FP8 arithmetic: vLLM's FP8 saves memory there, and little time.": (
            is_served and not gpu.has_fp8 and any("fp8" in arg for arg in recipe.vllm.args)
        ),
    }
    return [remark for remark, applies in remarks.items() if applies]


def larger(*choices: Parts) -> Parts:
    return max(choices, key=lambda parts: sum(parts.values()))


def whole_bytes(parts: Parts) -> dict[str, int]:
    return {name: int(size) for name, size in parts.items() if size >= 1}


def gigabytes(size: float) -> str:
    return f"{size / 1e9:,.1f} GB"
