"""The least change to a recipe that is estimated to fit. Lengths, batch sizes and the algorithm are never touched."""

import json
from collections.abc import Iterator
from dataclasses import dataclass, field
from itertools import product
from typing import Any

from whyrl.recipe.schema import Recipe
from whyrl.recipe.validate import validation_errors
from whyrl.trainer.preflight.memory.constraints import sampler_card
from whyrl.trainer.preflight.memory.estimate import PROMPT, VERDICTS, MemoryEstimate, Verdict, estimate
from whyrl.trainer.preflight.memory.gpus import Machine
from whyrl.trainer.preflight.memory.model_dims import Models
from whyrl.trainer.preflight.memory.serving import SHARE, share, starts_servers, with_flag

BUSY, IDLE = (1024, 8), (256, 1)  # the fewest tokens a micro-batch and episodes a card: to keep it busy, or at all
RANK, LORA_LR = 32, 10  # an adapter wants a rate this many times that of full fine-tuning
NODE = 8  # cards that tensor parallelism can span

Changes = dict[str, Any]  # by dotted key


@dataclass(frozen=True)
class ConfigChange:
    cost: int = 0  # to the user. From 100 up it changes what is learnt
    changes: Changes = field(default_factory=dict)
    caveat: str = ""
    least: tuple[int, int] = BUSY


@dataclass(frozen=True)
class GpuLayout:
    set: list[str]  # as `--set` takes them
    notes: list[str]  # how the result would differ; none if only the speed does
    verdict: Verdict
    peak: int  # bytes, on the fullest card
    host_peak: int


@dataclass
class ConfigSearch:
    recipe: Recipe
    models: Models
    machine: Machine
    prompt: int

    def tried(self, changes: Changes) -> MemoryEstimate:
        return estimate(changed(self.recipe, changes), self.models, self.machine, self.prompt)

    def reaches(self, changes: Changes, goal: Verdict) -> bool:
        result = self.tried(changes)
        has_room = not changes.get("learner.offload") or result.host_peak <= (self.machine.host or result.host_peak)
        return VERDICTS.index(result.verdict) <= VERDICTS.index(goal) and has_room and not result.walls

    def first(self, choices: list[tuple[ConfigChange, ...]], goal: Verdict) -> GpuLayout | None:
        """Each choice is tried with the dials turned right down. Then they go back as far as they can."""
        for moves in choices:
            changes = {key: value for move in moves for key, value in move.changes.items()}
            dials = self.dials(changes, *min(move.least for move in moves))
            changes |= {key: values[-1] for key, values in dials.items()}
            if not self.reaches(changes, goal) and not (changes := self.with_another_share(changes, goal)):
                continue
            if any(validation_errors(changed(self.recipe, changes))):
                continue
            for key, values in dials.items():
                changes[key] = next(value for value in values if self.reaches(changes | {key: value}, goal))
            result, own = self.tried(changes), self.recipe.flat()
            overrides = [override(key, value) for key, value in changes.items() if value != own[key]]
            peak = max(card.peak for card in result.cards)
            return GpuLayout(overrides, [m.caveat for m in moves if m.caveat], result.verdict, peak, result.host_peak)
        return None

    def dials(self, changes: Changes, tokens: int, rows: int) -> dict[str, list[Any]]:
        """Settings that only trade time for memory, each from the recipe's value to the most frugal."""
        recipe = changed(self.recipe, changes)
        return {
            "rollout.concurrency": halves(recipe.rollout.concurrency, rows * recipe.parallel.devices),
            "model.gradient_checkpointing": [recipe.model.gradient_checkpointing, True],
            "train.micro_batch_tokens": halves(recipe.train.micro_batch_tokens, tokens),
        }

    def with_another_share(self, changes: Changes, goal: Verdict) -> Changes:
        """The most of a card that the servers can have. Empty if no share of it helps."""
        recipe = changed(self.recipe, changes)
        if not starts_servers(recipe):
            return {}
        result = self.tried(changes)
        if result.walls or max(sum(card.phases["update"].values()) for card in result.cards) > result.capacity:
            return {}
        for part in (twentieths / 20 for twentieths in range(18, 3, -1)):
            trial = changes | {"vllm.args": with_flag(recipe.vllm.args, SHARE, f"{part:g}")}
            if part != share(recipe) and self.reaches(trial, goal):
                return trial
        return {}


def propose(recipe: Recipe, models: Models, machine: Machine, prompt: int = PROMPT) -> list[GpuLayout]:
    """None for a recipe that fits. One that must offload gets a second without, since a host may be small too."""
    search = ConfigSearch(recipe, models, machine, prompt)
    if search.reaches({}, "fits"):
        return []
    choices = sorted(product(*axes(recipe, machine)), key=lambda moves: sum(move.cost for move in moves))
    if search.tried({}).verdict != "does-not-fit":  # it may well run, so what it learns is left alone
        layout = search.first([moves for moves in choices if not any(move.caveat for move in moves)], "fits")
        return [layout] if layout else []
    if not (layout := search.first(choices, "fits") or search.first(choices, "tight")):
        return []
    if "learner.offload=true" not in layout.set:
        return [layout]
    on_card = [moves for moves in choices if not any("learner.offload" in move.changes for move in moves)]
    return [each for each in (layout, search.first(on_card, "fits")) if each]


def axes(recipe: Recipe, machine: Machine) -> Iterator[list[ConfigChange]]:
    """A layout takes one move from each."""
    counts = {2**power for power in range(7)} | {machine.gpus}
    if starts_servers(recipe):
        counts |= {machine.gpus - 2**power for power in range(4)}
    others = sorted((n for n in counts if 0 < n <= min(machine.gpus, 64)), key=lambda n: (n & (n - 1) > 0, -n))
    yield [ConfigChange(), *(ConfigChange(4, {"parallel.devices": n}) for n in others if n != recipe.parallel.devices)]
    if starts_servers(recipe):
        vllm = recipe.vllm
        widths = sorted((2**power for power in range(4)), key=lambda width: abs(width - vllm.tensor_parallel))
        splits = [width for width in widths if width != vllm.tensor_parallel and width <= min(machine.gpus, NODE)]
        yield [ConfigChange(), *(ConfigChange(2, {"vllm.tensor_parallel": width}) for width in splits)]
        yield optional(vllm.replicas > 0, ConfigChange(1, {"vllm.replicas": 0}))
        yield optional(not vllm.colocate, ConfigChange(8, {"vllm.colocate": True, "vllm.transfer": "disk"}))
    yield optional(sampler_card(recipe) >= machine.gpus, ConfigChange(1, {"sampler.device": ""}))
    yield optional(not recipe.learner.offload, ConfigChange(20, {"learner.offload": True}))
    yield [ConfigChange(), ConfigChange(50, least=IDLE)]

    stale = ConfigChange(100, {"sampler.max_staleness": 0}, "Sampling no longer overlaps training.")
    yield optional(recipe.sampler.max_staleness > 0, stale)
    yield optional(
        recipe.learner.fp8, ConfigChange(100, {"learner.fp8": False}, "The trainer no longer multiplies in FP8.")
    )
    precision = ConfigChange(
        100, {"model.precision": "auto"}, f"Arithmetic is in {'bf16' if machine.gpu.has_bf16 else 'fp32'}."
    )
    yield optional(recipe.model.precision == ("fp32" if machine.gpu.has_bf16 else "bf16"), precision)
    yield [ConfigChange(), *smaller_states(recipe)]


def smaller_states(recipe: Recipe) -> Iterator[ConfigChange]:
    adapter, caveat = Changes(), ""
    if not recipe.model.lora_rank:
        yield ConfigChange(200, {"learner.optimizer": "adamw-8bit"}, "Adam's moments are rounded to 8 bits.")
        adapter = {
            "model.lora_rank": RANK,
            "train.lr": float(f"{LORA_LR * recipe.train.lr:.3g}"),
            "vllm.transfer": "disk",
        }
        caveat = f"It trains a LoRA adapter and not every weight, at {LORA_LR} times the rate. "
        yield ConfigChange(400, adapter, caveat.strip())
    yield ConfigChange(
        800, adapter | {"learner.quantization": "nf4"}, caveat + "The frozen weights are rounded to 4 bits."
    )


def optional(applies: bool, move: ConfigChange) -> list[ConfigChange]:
    return [ConfigChange(), move] if applies else [ConfigChange()]


def halves(value: int, least: int) -> list[int]:
    return [value, *(value >> shift for shift in range(1, value.bit_length()) if value >> shift >= least)]


def changed(recipe: Recipe, changes: Changes) -> Recipe:
    tables: dict[str, Changes] = {}
    for key, value in changes.items():
        table, name = key.split(".")
        tables.setdefault(table, {})[name] = value
    return recipe.model_copy(update={name: getattr(recipe, name).model_copy(update=tables[name]) for name in tables})


def override(key: str, value: Any) -> str:
    return f"{key}={value if isinstance(value, str) else json.dumps(value, ensure_ascii=False, separators=(',', ':'))}"
