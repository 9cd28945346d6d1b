"""A model whose decoder layers are sharded by FSDP2.

Each layer is gathered for its forward and backward pass, so all ranks must make the same passes. What lies outside
the layers (embeddings, last norm, head) stays gathered after a pass, and so the head can run on any rank at any time.
"""

from collections.abc import Callable
from concurrent.futures import CancelledError
from copy import deepcopy
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.fsdp import (
    CPUOffloadPolicy,
    FSDPModule,
    MixedPrecisionPolicy,
    OffloadPolicy,
    fully_shard,
    register_fsdp_forward_method,
)
from transformers import PreTrainedModel
from transformers.modeling_layers import GradientCheckpointingLayer

from whyrl.errors import InputError
from whyrl.models.policy import FILLER, Policy
from whyrl.models.routers import has_experts
from whyrl.parallel.ranks import Ranks


@dataclass
class ShardedPolicy(Policy):
    ranks: Ranks | None = None  # None while it is being probed
    # Runs a pass that rank 0 wants for itself, such as a probe's, while the other ranks make an empty one.
    escort: Callable[[Callable[[], Any]], Any] | None = None
    layers: list[FSDPModule] = field(default_factory=list)
    is_gathered: bool = False  # every rank holds all the layers, and can make passes of its own

    @property
    def device(self) -> torch.device:
        return self.model.compute_device  # offloaded shards are on the CPU

    def place(self) -> tuple[int, int]:
        return (self.ranks.rank, self.ranks.size) if self.ranks and self.ranks.busy else (0, 1)

    def from_all(self, value: Any) -> list[Any]:
        values = [value] * self.place()[1]
        if len(values) > 1:
            dist.all_gather_object(values, value)
        return values

    def trunk(self, ids: Tensor, **kwargs: Any) -> Tensor:
        return self.enter(self.model.trunk, ids, **kwargs) if self.splits else super().trunk(ids, **kwargs)

    def enter(self, forward: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        """Every pass through the layers begins here, before any of FSDP's hooks."""
        if self.ranks and not self.ranks.busy:
            assert self.escort
            return self.escort(partial(forward, *args, **kwargs))
        if self.ranks and self.ranks.hurried and self.is_gathered:  # when no other rank waits for this one's passes
            raise CancelledError
        return forward(*args, **kwargs)

    def keep_gathered(self, wanted: bool) -> None:
        if wanted != self.is_gathered:
            self.is_gathered = wanted
            for layer in self.layers:
                layer.set_reshard_after_forward(not wanted)
                layer.unshard() if wanted else layer.reshard()


def skeleton(loaded: PreTrainedModel | None) -> PreTrainedModel:
    """On every rank, the model that rank 0 has loaded, with no weights yet."""
    kind, config = from_rank_0(loaded and (type(loaded), deepcopy(loaded.config)))
    with torch.device("meta"):
        return kind._from_config(config).eval()


def shard(
    model: PreTrainedModel, loaded: nn.Module | None, tokenizer: Any, ranks: Ranks, dtype: torch.dtype, offload: bool
) -> ShardedPolicy:
    """Fills the skeleton `model` from rank 0's `loaded`, a layer at a time. `loaded` is left with empty weights."""
    layers = [layer for layer in model.get_decoder().modules() if isinstance(layer, GradientCheckpointingLayer)]
    if not layers:
        raise InputError(f"{type(model).__name__} does not mark its decoder layers, so it cannot be sharded.")
    settings: dict[str, Any] = {
        "mesh": mesh_on(ranks.device),
        "mp_policy": MixedPrecisionPolicy(dtype, reduce_dtype=torch.float32, cast_forward_inputs=False),
        "offload_policy": CPUOffloadPolicy(pin_memory=ranks.device.type == "cuda") if offload else OffloadPolicy(),
    }
    layout, names = from_rank_0(loaded and layout_of(loaded)), {module: name for name, module in model.named_modules()}
    for unit in [*layers, model]:
        prefix, made = f"{names[unit]}.".lstrip("."), dict[str, Tensor]()
        for name in [name for name in layout if name.startswith(prefix)]:
            owner, shape, kind, trained = layout.pop(name)
            if name == owner:
                made[name] = receive(loaded, name, shape, kind, trained, ranks.device)
            if owner not in made or (trained is not None and not shape):
                raise InputError(f"This model cannot be sharded: {name} is a scalar, or is shared between layers.")
            module, _, attribute = name.rpartition(".")
            setattr(model.get_submodule(module), attribute, made[owner])
        sharded = fully_shard(unit, reshard_after_forward=unit is not model, **settings)
        # Each token's weight is fixed over the whole update, so the ranks' gradients add. FSDP would average them.
        sharded.set_gradient_divide_factor(1.0)
        sharded.set_force_sum_reduction_for_comms(True)
    if has_experts(model) and hasattr(model, "set_reduce_scatter_unused_params"):
        model.set_reduce_scatter_unused_params(True)  # where each expert is a module, a rank may never call one

    model.compute_device, model.trunk = ranks.device, Policy(model, splits=True).trunk
    register_fsdp_forward_method(model, "trunk")
    policy = ShardedPolicy.of(model, tokenizer)
    with torch.no_grad():
        policy.features([FILLER])  # a probe that raised has left FSDP in mid-pass, and a whole pass puts that right
    policy.ranks, policy.layers = ranks, layers
    model._call_impl = partial(policy.enter, model._call_impl)
    model.generate = partial(model.generate, synced_gpus=False)  # or it would wait for ranks that have no share
    return policy


def layout_of(model: nn.Module) -> dict[str, tuple[str, torch.Size, torch.dtype, bool | None]]:
    """For each weight: its first name if it is tied, its shape and type, and whether it trains. None for a buffer."""
    first: dict[Tensor, str] = {}
    return {
        name: (first.setdefault(weight, name), weight.shape, weight.dtype, weight.requires_grad)
        for name, weight in model.named_parameters(remove_duplicate=False)
    } | {name: (name, buffer.shape, buffer.dtype, None) for name, buffer in model.named_buffers(remove_duplicate=False)}


def receive(
    loaded: nn.Module | None,
    name: str,
    shape: torch.Size,
    kind: torch.dtype,
    trained: bool | None,
    device: torch.device,
) -> Tensor:
    tensor = torch.empty(shape, dtype=torch.float32 if trained else kind, device=device)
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


def mesh_on(device: torch.device) -> DeviceMesh:
    assert dist.group.WORLD
    return DeviceMesh.from_group(dist.group.WORLD, device.type)
