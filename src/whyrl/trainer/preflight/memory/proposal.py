"""This search finds the smallest change that makes a recipe fit. It never alters lengths, batches or the algorithm."""

import json
import shlex
from collections.abc import Iterator
from dataclasses import dataclass, field
from itertools import product
from typing import Any

from whyrl.doctor.diagnosis import Finding, Severity
from whyrl.formatting import sort_by_severity
from whyrl.recipe.load import nest
from whyrl.recipe.schema import Recipe
from whyrl.recipe.validate import validation_errors
from whyrl.trainer.preflight.findings import make_finding
from whyrl.trainer.preflight.memory.constraints import sampler_gpu
from whyrl.trainer.preflight.memory.estimate import PROMPT, VERDICTS, MemoryEstimate, Verdict, estimate, gigabytes
from whyrl.trainer.preflight.memory.gpus import Machine
from whyrl.trainer.preflight.memory.model_dims import RecipeDims, read_recipe_dims
from whyrl.trainer.preflight.memory.serving import MEMORY_FLAG, memory_fraction, starts_servers, with_flag

EFFICIENT, MINIMAL = (1024, 8), (256, 1)  # floors on (tokens per micro-batch, episodes per GPU)
LORA_RANK, LORA_LR_FACTOR = 32, 10  # an adapter needs this many times the learning rate of full fine-tuning
GPUS_PER_NODE = 8  # tensor parallelism cannot span more

Changes = dict[str, Any]  # by dotted key
NO_LAYOUT_FITS = "No layout of this model fits. Take more or larger GPUs, a smaller model, or shorter episodes."


@dataclass(frozen=True)
class ConfigChange:
    cost: int = 0  # cheaper changes are tried first. From 100 up, a change alters what is learnt
    changes: Changes = field(default_factory=dict)
    caveat: str = ""
    floor: tuple[int, int] = EFFICIENT


@dataclass(frozen=True)
class GpuLayout:
    set: list[str]  # as `--set` takes them
    notes: list[str]  # how the result would differ; none if only the speed does
    verdict: Verdict
    peak: int  # bytes, on the fullest GPU
    host_peak: int


@dataclass
class LayoutSearch:
    recipe: Recipe
    models: RecipeDims
    machine: Machine
    prompt: int

    def estimate_with(self, changes: Changes) -> MemoryEstimate:
        return estimate(_with_changes(self.recipe, changes), self.models, self.machine, self.prompt)

    def reaches(self, changes: Changes, goal: Verdict) -> bool:
        result = self.estimate_with(changes)
        has_room = not changes.get("learner.offload") or result.host_peak <= (self.machine.host or result.host_peak)
        return VERDICTS.index(result.verdict) <= VERDICTS.index(goal) and has_room and not result.walls

    def first_fitting(self, choices: list[tuple[ConfigChange, ...]], goal: Verdict) -> GpuLayout | None:
        """Return the first choice that fits at the most frugal speed settings, with those raised as far as fits."""
        for choice in choices:
            changes = {key: value for change in choice for key, value in change.changes.items()}
            settings = self.speed_settings(changes, *min(change.floor for change in choice))
            changes |= {key: values[-1] for key, values in settings.items()}
            if not self.reaches(changes, goal) and not (changes := self.with_other_fraction(changes, goal)):
                continue
            if any(validation_errors(_with_changes(self.recipe, changes))):
                continue
            for key, values in settings.items():
                changes[key] = next(value for value in values if self.reaches(changes | {key: value}, goal))
            result, current = self.estimate_with(changes), self.recipe.flat()
            overrides = [_format_override(key, value) for key, value in changes.items() if value != current[key]]
            peak, caveats = max(usage.peak for usage in result.cards), [each.caveat for each in choice if each.caveat]
            return GpuLayout(overrides, caveats, result.verdict, peak, result.host_peak)
        return None

    def speed_settings(self, changes: Changes, tokens: int, rows: int) -> dict[str, list[Any]]:
        """Return the settings that only trade time for memory, each from the recipe's value to the most frugal."""
        recipe = _with_changes(self.recipe, changes)
        return {
            "rollout.concurrency": _halvings(recipe.rollout.concurrency, rows * recipe.parallel.devices),
            "model.gradient_checkpointing": [recipe.model.gradient_checkpointing, True],
            "train.micro_batch_tokens": _halvings(recipe.train.micro_batch_tokens, tokens),
        }

    def with_other_fraction(self, changes: Changes, goal: Verdict) -> Changes:
        """Return `changes` with the largest vLLM memory fraction that reaches the goal, or {} if none does."""
        recipe = _with_changes(self.recipe, changes)
        if not starts_servers(recipe):
            return {}
        result = self.estimate_with(changes)
        if result.walls or max(sum(usage.phases["update"].values()) for usage in result.cards) > result.capacity:
            return {}
        for fraction in (twentieths / 20 for twentieths in range(18, 3, -1)):
            trial = changes | {"vllm.args": with_flag(recipe.vllm.args, MEMORY_FLAG, f"{fraction:g}")}
            if fraction != memory_fraction(recipe) and self.reaches(trial, goal):
                return trial
        return {}


def propose_layouts(recipe: Recipe, models: RecipeDims, machine: Machine, prompt: int = PROMPT) -> list[GpuLayout]:
    """Return layouts that would fit, unless the recipe does. One that offloads gets a second, for a small host."""
    search = LayoutSearch(recipe, models, machine, prompt)
    if search.reaches({}, "fits"):
        return []
    choices = sorted(product(*_change_options(recipe, machine)), key=lambda choice: sum(each.cost for each in choice))
    if search.estimate_with({}).verdict != "does-not-fit":  # it may well run, so what it learns is left alone
        harmless = [choice for choice in choices if not any(change.caveat for change in choice)]
        layout = search.first_fitting(harmless, "fits")
        return [layout] if layout else []
    if not (layout := search.first_fitting(choices, "fits") or search.first_fitting(choices, "tight")):
        return []
    if "learner.offload=true" not in layout.set:
        return [layout]
    no_offload = [choice for choice in choices if not any("learner.offload" in change.changes for change in choice)]
    return [each for each in (layout, search.first_fitting(no_offload, "fits")) if each]


def _change_options(recipe: Recipe, machine: Machine) -> Iterator[list[ConfigChange]]:
    """Yield the options for each independent decision. A layout takes one option from each list."""
    counts = {2**power for power in range(7)} | {machine.gpus}
    if starts_servers(recipe):
        counts |= {machine.gpus - 2**power for power in range(4)}
    others = sorted((n for n in counts if 0 < n <= min(machine.gpus, 64)), key=lambda n: (n & (n - 1) > 0, -n))
    yield [ConfigChange(), *(ConfigChange(4, {"parallel.devices": n}) for n in others if n != recipe.parallel.devices)]
    if starts_servers(recipe):
        vllm = recipe.vllm
        widths = sorted((2**power for power in range(4)), key=lambda width: abs(width - vllm.tensor_parallel))
        splits = [n for n in widths if n != vllm.tensor_parallel and n <= min(machine.gpus, GPUS_PER_NODE)]
        yield [ConfigChange(), *(ConfigChange(2, {"vllm.tensor_parallel": width}) for width in splits)]
        yield _optional(vllm.replicas > 0, ConfigChange(1, {"vllm.replicas": 0}))
        yield _optional(not vllm.colocate, ConfigChange(8, {"vllm.colocate": True, "vllm.transfer": "disk"}))
    yield _optional(sampler_gpu(recipe) >= machine.gpus, ConfigChange(1, {"sampler.device": ""}))
    yield _optional(not recipe.learner.offload, ConfigChange(20, {"learner.offload": True}))
    yield [ConfigChange(), ConfigChange(50, floor=MINIMAL)]

    stale = ConfigChange(100, {"sampler.max_staleness": 0}, "Sampling no longer overlaps training.")
    yield _optional(recipe.sampler.max_staleness > 0, stale)
    no_fp8 = ConfigChange(100, {"learner.fp8": False}, "The trainer no longer multiplies in FP8.")
    yield _optional(recipe.learner.fp8, no_fp8)
    native, other = ("bf16", "fp32") if machine.gpu.has_bf16 else ("fp32", "bf16")
    precision = ConfigChange(100, {"model.precision": "auto"}, f"Arithmetic is in {native}.")
    yield _optional(recipe.model.precision == other, precision)
    yield [ConfigChange(), *_smaller_state_options(recipe)]


def _smaller_state_options(recipe: Recipe) -> Iterator[ConfigChange]:
    adapter, caveat = Changes(), ""
    if not recipe.model.lora_rank:
        yield ConfigChange(200, {"learner.optimizer": "adamw-8bit"}, "Adam's moments are rounded to 8 bits.")
        lr = float(f"{LORA_LR_FACTOR * recipe.train.lr:.3g}")
        adapter = {"model.lora_rank": LORA_RANK, "train.lr": lr, "vllm.transfer": "disk"}
        caveat = f"It trains a LoRA adapter and not every weight, at {LORA_LR_FACTOR} times the learning rate. "
        yield ConfigChange(400, adapter, caveat.strip())
    caveat += "The frozen weights are rounded to 4 bits."
    yield ConfigChange(800, adapter | {"learner.quantization": "nf4"}, caveat)


def _optional(applies: bool, change: ConfigChange) -> list[ConfigChange]:
    return [ConfigChange(), change] if applies else [ConfigChange()]


def _halvings(value: int, least: int) -> list[int]:
    return [value, *(value >> shift for shift in range(1, value.bit_length()) if value >> shift >= least)]


def _with_changes(recipe: Recipe, changes: Changes) -> Recipe:
    """Return a changed copy of the recipe, without validating it."""
    sections = {name: getattr(recipe, name).model_copy(update=values) for name, values in nest(changes).items()}
    return recipe.model_copy(update=sections)


def _format_override(key: str, value: Any) -> str:
    return f"{key}={value if isinstance(value, str) else json.dumps(value, ensure_ascii=False, separators=(',', ':'))}"


@dataclass(frozen=True)
class Fit:
    memory: MemoryEstimate
    layouts: list[GpuLayout]
    findings: list[Finding]


def check_memory(recipe: Recipe, machine: Machine, prompt: int) -> Fit:
    models = read_recipe_dims(recipe)
    memory, layouts = estimate(recipe, models, machine, prompt), propose_layouts(recipe, models, machine, prompt)
    fix = " Or: ".join(map(_describe_layout, layouts)) or (NO_LAYOUT_FITS if memory.verdict == "does-not-fit" else "")
    findings = [make_finding(c.id, "critical" if c.stops else "warning", c.evidence, fix=fix) for c in memory.walls]
    for usage in memory.cards:
        if usage.evidence:
            severity: Severity = "warning" if usage.verdict == "tight" else "critical"
            findings.append(make_finding("out-of-memory", severity, usage.evidence, fix=fix))
    if machine.host and memory.host_peak > machine.host:
        most = max(memory.host, key=memory.host.__getitem__)
        evidence = f"The host needs {gigabytes(memory.host_peak)}, most for {most}, and has {gigabytes(machine.host)}."
        findings.append(make_finding("out-of-memory", "warning", evidence, fix="Train an adapter, or a smaller model."))
    return Fit(memory, layouts, sort_by_severity(findings))


def _describe_layout(layout: GpuLayout) -> str:
    arguments = shlex.join(word for override in layout.set for word in ("--set", override))
    needs = f"takes {gigabytes(layout.peak)} of a GPU and {gigabytes(layout.host_peak)} of the host"
    tight = ", which is tight" if layout.verdict == "tight" else ""
    return f"`{arguments}` {needs}{tight}. {' '.join(layout.notes) or 'What it learns does not change.'}"
