"""The learner on several ranks. Rank 0 uses it like a plain learner, and each call is broadcast to all ranks."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from functools import wraps
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
import transformers
from safetensors import SafetensorError
from torch import Tensor
from transformers import PreTrainedModel

from whyrl.recipe.schema import Recipe
from whyrl.trainer.fsdp.policy import ShardedPolicy
from whyrl.trainer.fsdp.ranks import WorkerGroup
from whyrl.trainer.fsdp.sampler import ShardedSampler
from whyrl.trainer.fsdp.sharding import gather_rows, meta_model, scatter_shards, shard
from whyrl.trainer.inference.kv_cache import KVPrefix
from whyrl.trainer.inference.sampler import Sampler
from whyrl.trainer.learner.layers import apply_lora
from whyrl.trainer.learner.learner import Learner, Result
from whyrl.trainer.learner.moe_checks import require_routers
from whyrl.trainer.learner.teacher import Teacher, teacher_precision
from whyrl.trainer.models.hardware import pick_dtype
from whyrl.trainer.models.loading import ModelSource, load_weights
from whyrl.trainer.models.policy import DUMMY_SEQUENCE


def on_every_rank(method: Callable[..., Any]) -> Any:
    @wraps(method)
    def call(self: "ShardedLearner", *args: Any) -> Any:
        return method(self, *args) if self.ranks.busy else self.run_on_all_ranks(call, *args)

    return call


class ShardedLearner(Learner):
    """A learner whose `weights` are FSDP's fp32 DTensors, and whose `masters` are this rank's rows of them.

    On rank 0, `hf_model` and `adapter` are the model as it was loaded, with its weights emptied. They are filled during
    a save, so the folder is the same as a single process writes.
    """

    policy: ShardedPolicy

    def __init__(
        self, ranks: WorkerGroup, source: ModelSource, recipe: Recipe, teacher: ModelSource | None, **loaded: Any
    ) -> None:
        transformers.logging.set_verbosity_error()
        self.ranks, self.source, self.config, self.device = ranks, source, recipe.learner, ranks.device
        self.dtype, offload = pick_dtype(recipe.model.precision, ranks.device), recipe.learner.offload
        self.hf_model = loaded.get("trained")
        model = meta_model(self.hf_model)
        self.adapter = apply_lora(self.hf_model, source, recipe)[0] if self.hf_model else None
        with torch.device("meta"):
            _, linears = apply_lora(model, source, recipe)
        self.policy = shard(model.eval(), self.hf_model, source.tokenizer, ranks, self.dtype, offload)
        self.policy.dummy_forward = lambda forward: self.run_on_all_ranks(dummy_forward, False, forward=forward)

        model.reshard()
        self.weights = {name: weight for name, weight in model.named_parameters() if weight.requires_grad}
        self.masters = {name: weight.to_local().detach() for name, weight in self.weights.items()}
        self.kv_caches: dict[int, KVPrefix] = {}  # the sampler's, by handle
        self._finish_init(recipe, linears)
        self.teacher = None
        if teacher:
            dtype, hf_teacher = pick_dtype(teacher_precision(recipe), ranks.device), loaded.get("frozen")
            policy = shard(meta_model(hf_teacher), hf_teacher, teacher.tokenizer, ranks, dtype, offload)
            policy.dummy_forward = lambda forward: self.run_on_all_ranks(dummy_forward, True, forward=forward)
            self.teacher = Teacher.of(teacher, recipe, policy)
        model.unshard()

    @classmethod
    def of(
        cls, ranks: WorkerGroup, source: ModelSource, recipe: Recipe, teacher: ModelSource | None
    ) -> "ShardedLearner":
        """Read the weights on rank 0 alone, before any broadcast: a download may outlast `parallel.timeout`."""
        require_routers(source, recipe.moe)
        dtype = pick_dtype(recipe.model.precision, ranks.device) if recipe.model.lora_rank else torch.float32
        loaded = {"trained": load_weights(source, dtype)}
        if teacher:
            dtype = pick_dtype(teacher_precision(recipe), ranks.device)
            loaded["frozen"] = load_weights(teacher, dtype).requires_grad_(False)
        ranks.broadcast_call(build_learner, source, recipe, teacher, **loaded)
        return ranks.learner

    def run_on_all_ranks(self, function: Callable[..., Result], *args: Any, **rank_0_kwargs: Any) -> Result:
        return self.ranks.broadcast_call(execute, function, *args, **rank_0_kwargs)[0]

    @on_every_rank
    def check_ranks_alive(self) -> None:
        """Do nothing: the broadcast itself fails if a rank is gone."""

    @on_every_rank
    def reset_optimizer(self) -> None:
        super().reset_optimizer()

    def gradient_norm(self) -> Tensor:
        for name, weight in self.weights.items():
            if weight.grad is not None and self.masters[name].numel():
                self.masters[name].grad = weight.grad.to_local()
            weight.grad = None
        square = super().gradient_norm().square().cpu()
        dist.all_reduce(square)
        return square.sqrt()

    @on_every_rank
    def copy_master_to_model(self) -> None:
        self.policy.model.reshard()  # the next pass gathers them afresh, and rounds them as it does

    @on_every_rank
    def set_reference(self) -> None:
        self.reference = {name: master.clone() for name, master in self.masters.items()}

    @contextmanager
    def with_weights(self, weights: Mapping[str, Tensor]) -> Iterator[None]:
        """Swap the values in and out, because FSDP holds on to the masters' memory."""
        try:
            self.swap_values(weights)
            yield
        finally:
            self.swap_values(weights)

    def swap_values(self, weights: Mapping[str, Tensor]) -> None:
        for name, master in self.masters.items():
            kept = master.clone()
            master.copy_(weights[name])
            weights[name].copy_(kept)
        self.copy_master_to_model()

    def sampler(self, stop_ids: frozenset[int], concurrency: int) -> Sampler:
        return ShardedSampler(self.ranks, stop_ids, concurrency)

    @contextmanager
    def offloaded(self) -> Iterator[None]:
        self.free_memory()  # offloaded shards are off the GPU already
        yield

    @on_every_rank
    def free_memory(self) -> None:
        torch.cuda.empty_cache()

    def trained_weights(self) -> Iterator[tuple[str, Tensor]]:
        return ((name, self.gather_weight(name, self.dtype)) for name in self.weights)

    @on_every_rank
    def gather_weight(self, name: str, dtype: torch.dtype) -> Tensor | None:
        return gather_rows(self.ranks, self.masters[name], self.weights[name].shape, dtype)

    @contextmanager
    def master_weights_in_model(self) -> Iterator[None]:
        weights = {name: self.hf_model.get_parameter(name) for name in self.weights}
        try:
            for name, weight in weights.items():
                weight.data = self.gather_weight(name, torch.float32).to("cpu", copy=True)
            yield
        finally:
            for weight in weights.values():
                weight.data = torch.empty(0)

    def load(self, weights: Mapping[str, Tensor]) -> None:
        for name in self.weights:  # one call each, so that a slow disk does not count against `parallel.timeout`
            self.run_on_all_ranks(load_weight_shard, name, weight=weights[name])
        self.copy_master_to_model()

    def save_state(self, folder: Path) -> None:
        self.run_on_all_ranks(Learner.save_state, folder.absolute())

    def load_state(self, folder: Path) -> None:
        for error in filter(None, self.ranks.broadcast_call(execute, load_state_shard, folder.absolute())):
            raise ValueError(error)


def build_learner(
    ranks: WorkerGroup, source: ModelSource, recipe: Recipe, teacher: ModelSource | None, **loaded: PreTrainedModel
) -> None:
    ranks.learner = ShardedLearner(ranks, source, recipe, teacher, **loaded)


def execute(ranks: WorkerGroup, function: Callable[..., Result], *args: Any, **rank_0_kwargs: Any) -> Result:
    """Run any call other than sampling. The layers are sharded during it, and the head is gathered after it."""
    learner = ranks.learner
    learner.policy.keep_gathered(False)
    learner.kv_caches.clear()
    result = function(learner, *args, **rank_0_kwargs)
    learner.policy.model.unshard()
    return result


@torch.no_grad()
def dummy_forward(learner: ShardedLearner, is_teacher: bool, forward: Callable[[], Any] | None = None) -> Any:
    """Run `forward` on rank 0, and a dummy pass on the other ranks so that FSDP can gather each layer."""
    if forward:
        return forward()
    (learner.teacher if is_teacher and learner.teacher else learner).policy.features([DUMMY_SEQUENCE])
    return None


def load_weight_shard(learner: ShardedLearner, name: str, weight: Tensor | None = None) -> None:
    learner.masters[name].copy_(scatter_shards(learner.ranks, weight, learner.weights[name].shape))


def load_state_shard(learner: ShardedLearner, folder: Path) -> str:
    """Load this rank's training state, and return any error as text: a damaged file is not a lost rank."""
    try:
        Learner.load_state(learner, folder)
    except (OSError, ValueError, SafetensorError) as error:
        return str(error)
    return ""
