"""The learner on several ranks. Rank 0 uses it as it would any other, and each call becomes an order to all."""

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
from whyrl.trainer.models.policy import FILLER


def on_every_rank(method: Callable[..., Any]) -> Any:
    @wraps(method)
    def call(self: "ShardedLearner", *args: Any) -> Any:
        return method(self, *args) if self.ranks.busy else self.run_on_all_ranks(call, *args)

    return call


class ShardedLearner(Learner):
    """`weights` are FSDP's fp32 DTensors, and `masters` are this rank's rows of them, as plain tensors.

    On rank 0, `stock` and `adapter` are the model as it was loaded, with its weights emptied. They are filled for the
    length of a save, so the folder is the one that a single process writes.
    """

    policy: ShardedPolicy

    def __init__(
        self,
        ranks: WorkerGroup,
        source: ModelSource,
        recipe: Recipe,
        teacher: ModelSource | None,
        loaded: Mapping[str, Any],
    ) -> None:
        transformers.logging.set_verbosity_error()
        self.ranks, self.source, self.recipe, self.device = ranks, source, recipe, ranks.device
        self.dtype, offload = pick_dtype(recipe.model.precision, ranks.device), recipe.learner.offload
        self.hf_model = loaded.get("trained")
        model = meta_model(self.hf_model)
        self.adapter = apply_lora(self.hf_model, source, recipe)[0] if self.hf_model else None
        with torch.device("meta"):
            _, linears = apply_lora(model, source, recipe)
        self.policy = shard(model.eval(), self.hf_model, source.tokenizer, ranks, self.dtype, offload)
        self.policy.escort = lambda own: self.run_on_all_ranks(escort, False, own=own)

        model.reshard()
        self.weights = {name: weight for name, weight in model.named_parameters() if weight.requires_grad}
        self.masters = {name: weight.to_local().detach() for name, weight in self.weights.items()}
        self.pasts: dict[int, KVPrefix] = {}  # the sampler's, by ticket
        self.equip(linears)
        self.teacher = None
        if teacher:
            dtype, stock = pick_dtype(teacher_precision(recipe), ranks.device), loaded.get("frozen")
            policy = shard(meta_model(stock), stock, teacher.tokenizer, ranks, dtype, offload)
            policy.escort = lambda own: self.run_on_all_ranks(escort, True, own=own)
            self.teacher = Teacher.of(teacher, recipe, policy)
        model.unshard()

    @classmethod
    def of(
        cls, ranks: WorkerGroup, source: ModelSource, recipe: Recipe, teacher: ModelSource | None
    ) -> "ShardedLearner":
        """Only rank 0 reads the weights, and before any order is given: a download may outlast `parallel.timeout`."""
        require_routers(source, recipe.moe)
        dtype = pick_dtype(recipe.model.precision, ranks.device) if recipe.model.lora_rank else torch.float32
        loaded = {"trained": load_weights(source, dtype)}
        if teacher:
            dtype = pick_dtype(teacher_precision(recipe), ranks.device)
            loaded["frozen"] = load_weights(teacher, dtype).requires_grad_(False)
        ranks.order(build, source, recipe, teacher, **loaded)
        return ranks.learner

    def run_on_all_ranks(self, work: Callable[..., Result], *args: Any, **private: Any) -> Result:
        return self.ranks.order(carry_out, work, *args, **private)[0]

    @on_every_rank
    def check_ranks_alive(self) -> None:
        """The order itself fails if a rank is gone."""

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
    def using(self, weights: Mapping[str, Tensor]) -> Iterator[None]:
        """FSDP holds on to the masters' memory, so the values change places, and change back."""
        try:
            self.exchange(weights)
            yield
        finally:
            self.exchange(weights)

    def exchange(self, weights: Mapping[str, Tensor]) -> None:
        for name, master in self.masters.items():
            kept = master.clone()
            master.copy_(weights[name])
            weights[name].copy_(kept)
        self.copy_master_to_model()

    def sampler(self, stop_ids: frozenset[int], concurrency: int) -> Sampler:
        return ShardedSampler(self.ranks, stop_ids, concurrency)

    @contextmanager
    def offloaded(self) -> Iterator[None]:
        self.free_memory()  # offloaded shards are off the card already
        yield

    @on_every_rank
    def free_memory(self) -> None:
        torch.cuda.empty_cache()

    def trained_weights(self) -> Iterator[tuple[str, Tensor]]:
        return ((name, self.whole(name, self.dtype)) for name in self.weights)

    @on_every_rank
    def whole(self, name: str, dtype: torch.dtype) -> Tensor | None:
        return gather_rows(self.ranks, self.masters[name], self.weights[name].shape, dtype)

    @contextmanager
    def saving(self) -> Iterator[None]:
        weights = {name: self.hf_model.get_parameter(name) for name in self.weights}
        try:
            for name, weight in weights.items():
                weight.data = self.whole(name, torch.float32).to("cpu", copy=True)
            yield
        finally:
            for weight in weights.values():
                weight.data = torch.empty(0)

    def load(self, weights: Mapping[str, Tensor]) -> None:
        for name in self.weights:  # an order each, so that a slow disk does not count against `parallel.timeout`
            self.run_on_all_ranks(take_rows, name, weight=weights[name])
        self.copy_master_to_model()

    def save_state(self, folder: Path) -> None:
        self.run_on_all_ranks(Learner.save_state, folder.absolute())

    def load_state(self, folder: Path) -> None:
        for damage in filter(None, self.ranks.order(carry_out, load_shards, folder.absolute())):
            raise ValueError(damage)


def build(
    ranks: WorkerGroup, source: ModelSource, recipe: Recipe, teacher: ModelSource | None, **loaded: PreTrainedModel
) -> None:
    ranks.learner = ShardedLearner(ranks, source, recipe, teacher, loaded)


def carry_out(ranks: WorkerGroup, work: Callable[..., Result], *args: Any, **private: Any) -> Result:
    """Any order but sampling: the layers are sharded during it, and the head is ready after it."""
    learner = ranks.learner
    learner.policy.keep_gathered(False)
    learner.pasts.clear()
    result = work(learner, *args, **private)
    learner.policy.model.unshard()
    return result


@torch.no_grad()
def escort(learner: ShardedLearner, of_teacher: bool, own: Callable[[], Any] | None = None) -> Any:
    if own:
        return own()
    (learner.teacher if of_teacher and learner.teacher else learner).policy.features([FILLER])
    return None


def take_rows(learner: ShardedLearner, name: str, weight: Tensor | None = None) -> None:
    learner.masters[name].copy_(scatter_shards(learner.ranks, weight, learner.weights[name].shape))


def load_shards(learner: ShardedLearner, folder: Path) -> str:
    """What is wrong with this rank's part of the checkpoint. A damaged file is not a lost rank."""
    try:
        Learner.load_state(learner, folder)
    except (OSError, ValueError, SafetensorError) as error:
        return str(error)
    return ""
