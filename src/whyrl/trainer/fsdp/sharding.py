"""Sharding the model that rank 0 has loaded, with no device ever holding all of it. Every rank makes each call."""

from copy import deepcopy
from functools import partial
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.fsdp import (
    MixedPrecisionPolicy,
    fully_shard,
    register_fsdp_forward_method,
)
from transformers import PreTrainedModel
from transformers.modeling_layers import GradientCheckpointingLayer

from whyrl.errors import InputError
from whyrl.trainer.fsdp.policy import ShardedPolicy
from whyrl.trainer.fsdp.ranks import Ranks
from whyrl.trainer.learner.optimizer import local_shard, rows_per_rank
from whyrl.trainer.models.policy import DUMMY_SEQUENCE, Policy
from whyrl.trainer.models.routers import has_experts

# A tensor's first name (weights may be tied), its shape and dtype, and whether it trains (None for a buffer).
TensorInfo = tuple[str, torch.Size, torch.dtype, bool | None]


def meta_model(loaded: PreTrainedModel | None) -> PreTrainedModel:
    """Build, on every rank, the model that rank 0 has loaded, with no weights yet."""
    description = loaded and (type(loaded), deepcopy(loaded.config), getattr(loaded, "_weight_conversions", None))
    kind, config, conversions = from_rank_0(description)
    with torch.device("meta"):
        model = kind._from_config(config).eval()
    model._weight_conversions = conversions  # These give the weights the names that their checkpoint has.
    return model


def shard(
    model: PreTrainedModel,
    loaded: nn.Module | None,
    tokenizer: Any,
    ranks: Ranks,
    dtype: torch.dtype,
) -> ShardedPolicy:
    """Fill the meta `model` from rank 0's `loaded`, a layer at a time. `loaded` is left with empty weights."""
    layers = [layer for layer in model.get_decoder().modules() if isinstance(layer, GradientCheckpointingLayer)]
    if not layers:
        raise InputError(f"{type(model).__name__} does not mark its decoder layers, so it cannot be sharded.")
    assert dist.group.WORLD
    settings: dict[str, Any] = {
        "mesh": DeviceMesh.from_group(dist.group.WORLD, ranks.device.type),
        "mp_policy": MixedPrecisionPolicy(dtype, reduce_dtype=torch.float32, cast_forward_inputs=False),
    }
    layout = from_rank_0(loaded and describe_tensors(loaded))
    names = {module: name for name, module in model.named_modules()}
    for unit in [*layers, model]:
        prefix, made = f"{names[unit]}.".lstrip("."), dict[str, Tensor]()
        for name in [name for name in layout if name.startswith(prefix)]:
            owner, shape, _, trained = info = layout.pop(name)
            if name == owner:
                made[name] = broadcast_tensor(loaded, name, info, ranks.device)
            if owner not in made or (trained is not None and not shape):
                raise InputError(f"This model cannot be sharded: {name} is a scalar, or is shared between layers.")
            module, _, attribute = name.rpartition(".")
            setattr(model.get_submodule(module), attribute, made[owner])
        sharded = fully_shard(unit, reshard_after_forward=unit is not model, **settings)
        # Each token's weight is fixed over the whole minibatch, so the ranks' gradients add. FSDP would average them.
        sharded.set_gradient_divide_factor(1.0)
        sharded.set_force_sum_reduction_for_comms(True)
    if has_experts(model) and hasattr(model, "set_reduce_scatter_unused_params"):
        model.set_reduce_scatter_unused_params(True)  # where each expert is a module, a rank may never call one

    model.trunk = Policy(model, separate_head=True).trunk
    register_fsdp_forward_method(model, "trunk")
    policy = ShardedPolicy.of(model, tokenizer)
    with torch.no_grad():
        policy.features([DUMMY_SEQUENCE])  # resets FSDP, if a parity check raised in mid-pass
    policy.ranks, policy.layers = ranks, layers
    model._call_impl = partial(policy.guarded_forward, model._call_impl)
    model.generate = partial(model.generate, synced_gpus=False)  # or it would wait for ranks that have no requests
    return policy


def describe_tensors(model: nn.Module) -> dict[str, TensorInfo]:
    first: dict[Tensor, str] = {}
    return {
        name: (first.setdefault(weight, name), weight.shape, weight.dtype, weight.requires_grad)
        for name, weight in model.named_parameters(remove_duplicate=False)
    } | {name: (name, buffer.shape, buffer.dtype, None) for name, buffer in model.named_buffers(remove_duplicate=False)}


def broadcast_tensor(loaded: nn.Module | None, name: str, info: TensorInfo, device: torch.device) -> Tensor:
    _, shape, dtype, trained = info
    tensor = torch.empty(shape, dtype=torch.float32 if trained else dtype, device=device)
    if loaded and trained is None:
        tensor.copy_(loaded.get_buffer(name))
    elif loaded:
        weight = loaded.get_parameter(name)
        tensor.copy_(weight.data)
        weight.data = weight.new_empty(0)
    dist.broadcast(tensor, 0)
    return tensor if trained is None else nn.Parameter(tensor, trained)


def from_rank_0(value: Any) -> Any:
    dist.broadcast_object_list(box := [value], 0)
    return box[0]


def frozen_shards(model: nn.Module) -> list[Tensor]:
    weights: list[Any] = [weight for weight in model.parameters() if not weight.requires_grad]
    return [weight.to_local().detach() for weight in weights]


def all_gather_rows(ranks: Ranks, rows: Tensor, shape: torch.Size, dtype: torch.dtype) -> Tensor:
    """Return the whole weight, on every rank's device."""
    padded = torch.zeros(rows_per_rank(shape[0], ranks.size), *shape[1:], dtype=dtype, device=ranks.device)
    padded[: len(rows)] = rows
    parts = padded.new_empty(ranks.size, *padded.shape)
    dist.all_gather(list(parts), padded)
    return parts.flatten(0, 1)[: shape[0]]


def scatter_shards(ranks: Ranks, weight: Tensor | None, shape: torch.Size) -> Tensor:
    """Return this rank's rows of the `weight` that rank 0 gives, in fp32."""
    whole = torch.empty(shape, device=ranks.device)
    if weight is not None:
        whole.copy_(weight)
    dist.broadcast(whole, 0)
    return local_shard([whole], ranks.rank, ranks.size)
