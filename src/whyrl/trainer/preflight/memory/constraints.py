"""Some layouts cannot start however much memory there is. These checks find them."""

from collections.abc import Iterator
from dataclasses import dataclass

from whyrl.recipe.schema import Recipe
from whyrl.trainer.preflight.memory.gpus import Machine
from whyrl.trainer.preflight.memory.model_dims import ModelDims
from whyrl.trainer.preflight.memory.serving import flag_value, quantization, starts_servers

FP8_BLOCK = 128


@dataclass(frozen=True)
class LayoutConstraint:
    id: str  # in the catalogue
    evidence: str
    stops: bool = True


def find_violations(recipe: Recipe, dims: ModelDims, machine: Machine) -> list[LayoutConstraint]:
    """Return the constraints that the recipe violates on this machine."""
    violated = [LayoutConstraint("device-layout", evidence) for evidence in _device_errors(recipe, dims, machine)]
    return [*violated, *_fp8_block_constraints(recipe, dims)] if starts_servers(recipe) else violated


def _device_errors(recipe: Recipe, dims: ModelDims, machine: Machine) -> Iterator[str]:
    gpu, vllm = machine.gpu, recipe.vllm
    if (needed := gpus_needed(recipe)) > machine.gpus:
        yield f"The recipe needs {needed} GPUs, and has {machine.gpus}."
    if recipe.learner.fp8 and not gpu.has_fp8:
        yield f"`learner.fp8` needs compute capability 8.9, and {gpu.name} has {gpu.capability}."
    if recipe.model.precision == "bf16" and not gpu.has_bf16:
        yield f"bf16 needs compute capability 8.0, and {gpu.name} has {gpu.capability}."
    if not starts_servers(recipe):
        return
    tp_size, devices = vllm.tensor_parallel, recipe.parallel.devices
    if vllm.colocate and (needed := (vllm.replicas or 1) * tp_size) > devices:
        yield f"The servers need {needed} of the trainer's GPUs, and it has {devices}."
    if dims.heads % tp_size or (dims.key_heads % tp_size and tp_size % dims.key_heads):
        heads = f"{dims.heads} attention heads and {dims.key_heads} key heads"
        yield f"`vllm.tensor_parallel` is {tp_size}, which cannot split {heads}."


def _fp8_block_constraints(recipe: Recipe, dims: ModelDims) -> Iterator[LayoutConstraint]:
    """Yield a constraint if FP8's blocks do not divide a layer. Per-tensor and per-channel scales have no blocks."""
    kind, tp_size = quantization(recipe), recipe.vllm.tensor_parallel
    if kind not in ("fp8", "fp8_per_block"):
        return
    has_whole_experts = flag_value(recipe.vllm.args, "--enable-expert-parallel", "-ep") is not None
    widths = [
        ("An expert's", dims.expert, 1 if has_whole_experts else tp_size),
        *(("An MLP's", width, tp_size) for width in dims.mlps),
        ("Attention's", dims.queries, tp_size),
    ]
    for whose, width, parts in widths:
        if width % (FP8_BLOCK * parts):
            evidence = (
                f"{whose} width of {width:,} is {width / parts:g} on each GPU, which FP8's blocks of "
                f"{FP8_BLOCK} do not divide. vLLM refuses such a split of block-scaled weights, or at best pads it."
            )
            if kind == "fp8":
                evidence += " Write `fp8_per_tensor` to be sure that it takes one scale per tensor, and no blocks."
            yield LayoutConstraint("fp8-block-size", evidence, stops=kind != "fp8")
            return


def sampler_gpu(recipe: Recipe) -> int:
    """Return the index of the GPU that holds a local sampler's own weights."""
    return int(recipe.sampler.device.partition(":")[2][:6] or 0)


def gpus_needed(recipe: Recipe) -> int:
    vllm, devices = recipe.vllm, recipe.parallel.devices
    if starts_servers(recipe) and not vllm.colocate:
        return devices + ((vllm.replicas or 1) + vllm.prefill_replicas) * vllm.tensor_parallel
    return max(devices, sampler_gpu(recipe) + 1)
