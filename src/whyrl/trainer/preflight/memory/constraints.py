"""What stops a layout from starting, however much memory there is."""

from collections.abc import Iterator
from dataclasses import dataclass

from whyrl.recipe.schema import Recipe
from whyrl.trainer.preflight.memory.gpus import Machine
from whyrl.trainer.preflight.memory.model_dims import ModelDims
from whyrl.trainer.preflight.memory.serving import flag, quantization, starts_servers

BLOCK = 128


@dataclass(frozen=True)
class LayoutConstraint:
    id: str  # in the catalogue
    evidence: str
    stops: bool = True


def sampler_card(recipe: Recipe) -> int:
    """The number of the card that holds a local sampler's own weights."""
    return int(recipe.sampler.device.partition(":")[2][:6] or 0)


def cards_needed(recipe: Recipe) -> int:
    vllm, devices = recipe.vllm, recipe.parallel.devices
    if starts_servers(recipe) and not vllm.colocate:
        return devices + ((vllm.replicas or 1) + vllm.prefill_replicas) * vllm.tensor_parallel
    return max(devices, sampler_card(recipe) + 1)


def walls(recipe: Recipe, shape: ModelDims, machine: Machine) -> Iterator[LayoutConstraint]:
    gpu, vllm = machine.gpu, recipe.vllm
    if (needed := cards_needed(recipe)) > machine.gpus:
        yield LayoutConstraint("device-layout", f"The recipe needs {needed} cards, and has {machine.gpus}.")
    if recipe.learner.fp8 and not gpu.has_fp8:
        yield LayoutConstraint(
            "device-layout", f"`learner.fp8` needs compute capability 8.9, and {gpu.name} has {gpu.capability}."
        )
    if recipe.model.precision == "bf16" and not gpu.has_bf16:
        yield LayoutConstraint(
            "device-layout", f"bf16 needs compute capability 8.0, and {gpu.name} has {gpu.capability}."
        )
    if not starts_servers(recipe):
        return
    cards, devices = vllm.tensor_parallel, recipe.parallel.devices
    if vllm.colocate and (needed := (vllm.replicas or 1) * cards) > devices:
        yield LayoutConstraint(
            "device-layout", f"The servers need {needed} of the trainer's cards, and it has {devices}."
        )
    if shape.heads % cards or (shape.key_heads % cards and cards % shape.key_heads):
        heads = f"{shape.heads} attention heads and {shape.key_heads} key heads"
        yield LayoutConstraint("device-layout", f"`vllm.tensor_parallel` is {cards}, which cannot share out {heads}.")
    yield from fp8_blocks(recipe, shape)


def fp8_blocks(recipe: Recipe, shape: ModelDims) -> Iterator[LayoutConstraint]:
    """With a scale for each tensor or each channel there are no blocks."""
    kind, cards = quantization(recipe), recipe.vllm.tensor_parallel
    if kind not in ("fp8", "fp8_per_block"):
        return
    has_whole_experts = flag(recipe.vllm.args, "--enable-expert-parallel", "-ep") is not None
    widths = [
        ("An expert's", shape.expert, 1 if has_whole_experts else cards),
        *(("An MLP's", width, cards) for width in shape.mlps),
        ("Attention's", shape.queries, cards),
    ]
    for whose, width, parts in widths:
        if width % (BLOCK * parts):
            evidence = (
                f"{whose} width of {width:,} is {width / parts:g} on each card, which FP8's blocks of "
                f"{BLOCK} do not divide. vLLM refuses such a split of block-scaled weights, or at best pads it."
            )
            if kind == "fp8":
                evidence += " Write `fp8_per_tensor` to be sure that it takes one scale a tensor, and no blocks."
            yield LayoutConstraint("fp8-block-size", evidence, stops=kind != "fp8")
            return
