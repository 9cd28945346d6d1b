"""The learner on several ranks. Every rank calls each method at the same time: `worker.py` follows rank 0."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
import transformers
from safetensors import SafetensorError
from torch import Tensor
from transformers import PreTrainedModel

from whyrl.recipe.schema import Recipe
from whyrl.trainer.fsdp.episodes import broadcast_episodes
from whyrl.trainer.fsdp.policy import ShardedPolicy
from whyrl.trainer.fsdp.ranks import Ranks
from whyrl.trainer.fsdp.sampler import ShardedSampler
from whyrl.trainer.fsdp.sharding import all_gather_rows, frozen_shards, meta_model, scatter_shards, shard
from whyrl.trainer.inference.kv_cache import KVPrefix
from whyrl.trainer.inference.sampler import Sampler
from whyrl.trainer.learner.layers import apply_lora
from whyrl.trainer.learner.learner import Learner, by_layer
from whyrl.trainer.learner.moe_checks import require_routers
from whyrl.trainer.learner.offload import HostMemory, OffloadedShards
from whyrl.trainer.learner.teacher import Teacher, teacher_precision
from whyrl.trainer.models.hardware import pick_dtype, release_cached_memory
from whyrl.trainer.models.loading import ModelSource, load_weights
from whyrl.trainer.models.policy import DUMMY_SEQUENCE
from whyrl.trainer.rollout.episode import Episode


class ShardedLearner(Learner):
    """A learner whose `weights` are FSDP's fp32 DTensors, and whose `masters` are this rank's rows of them.

    `hf_model` is the unsharded model, with no weights. Rank 0 fills it during a save, so the folder is the same as a
    single process writes.
    """

    policy: ShardedPolicy

    def __init__(
        self,
        ranks: Ranks,
        source: ModelSource,
        recipe: Recipe,
        teacher: ModelSource | None,
        loaded: Mapping[str, PreTrainedModel],
    ) -> None:
        transformers.logging.set_verbosity_error()
        self.ranks, self.source, self.config, self.device = ranks, source, recipe.learner, ranks.device
        self.dtype, self.host = pick_dtype(recipe.model.precision, ranks.device), HostMemory(ranks.device)
        trained, frozen = loaded.get("trained"), loaded.get("frozen")
        model, unsharded = meta_model(trained), meta_model(trained)
        self.hf_model = trained or unsharded
        self.adapter = apply_lora(trained, source, recipe)[0] if trained else None
        with torch.device("meta"):
            _, linears = apply_lora(model, source, recipe)
        self.policy = shard(model.eval(), trained, source.tokenizer, ranks, self.dtype)
        self.policy.forward_for_rank_0 = partial(self.forward_for_rank_0, False)

        model.reshard()
        self.weights = {name: weight for name, weight in model.named_parameters() if weight.requires_grad}
        self.masters = {name: weight.to_local().detach() for name, weight in self.weights.items()}
        self.gradients = {}
        self.shards = OffloadedShards(self.host, list(self.masters.values()), frozen_shards(model))
        self.kv_caches: dict[int, KVPrefix] = {}  # the sampler's, by handle
        self._finish_init(recipe, linears)
        self.teacher = None
        if teacher:
            dtype = pick_dtype(teacher_precision(recipe), ranks.device)
            policy = shard(meta_model(frozen), frozen, teacher.tokenizer, ranks, dtype)
            policy.forward_for_rank_0 = partial(self.forward_for_rank_0, True)
            policy.model.reshard()
            self.shards.frozen += frozen_shards(policy.model)
            policy.model.unshard()
            self.teacher = Teacher.of(teacher, recipe, policy)
        model.unshard()

    @classmethod
    def of(cls, ranks: Ranks, source: ModelSource, recipe: Recipe, teacher: ModelSource | None) -> "ShardedLearner":
        """Read the weights on rank 0 alone, before the others wait: a download may outlast `parallel.timeout`."""
        loaded = {}
        if ranks.rank == 0:
            require_routers(source, recipe.moe)
            dtype = pick_dtype(recipe.model.precision, ranks.device) if recipe.model.lora_rank else torch.float32
            loaded["trained"] = load_weights(source, dtype)
            if teacher:
                dtype = pick_dtype(teacher_precision(recipe), ranks.device)
                loaded["frozen"] = load_weights(teacher, dtype).requires_grad_(False)
        with ranks.together("build", source, recipe, teacher):
            return cls(ranks, source, recipe, teacher, loaded)

    @contextmanager
    def together(self, *command: Any) -> Iterator[None]:
        """Run a block other than sampling. The layers are sharded during it, and the head is gathered after it."""
        if self.ranks.is_together:
            yield
            return
        with self.ranks.together(*command):
            self.shards.load()
            self.policy.keep_gathered(False)
            self.kv_caches.clear()
            yield
            self.policy.model.unshard()

    def broadcast_episodes(self, episodes: list[Episode]) -> list[Episode]:
        return broadcast_episodes(self.ranks, episodes)

    def gather_object(self, value: Any) -> list[Any]:
        return self.ranks.gather(value)

    def forward_for_rank_0(self, is_teacher: bool, forward: Callable[[], Any] | None = None) -> Any:
        """Run `forward` on rank 0, and a dummy pass on the other ranks so that FSDP can gather each layer."""
        with self.together("forward", is_teacher), torch.no_grad():
            if forward:
                return forward()
            return (self.teacher if is_teacher and self.teacher else self).policy.features([DUMMY_SEQUENCE])

    def gradient_norm(self) -> Tensor:
        for name, weight in self.weights.items():
            if weight.grad is not None and self.masters[name].numel():
                self.gradients[name] = weight.grad.to_local()
            weight.grad = None
        square = super().gradient_norm().square().cpu()
        dist.all_reduce(square)
        return square.sqrt()

    def offloaded_state(self, name: str) -> list[Tensor]:
        return [each for each in super().offloaded_state(name) if each is not self.masters[name]]

    def copy_master_to_model(self, names: Sequence[str] | None = None) -> None:
        self.policy.model.reshard()  # The next pass gathers them afresh, and rounds them as it does.

    def reference_weights(self) -> Iterator[tuple[str, Tensor]]:
        return iter(self.masters.items())

    @contextmanager
    def with_weights(self, weights: Mapping[str, Tensor]) -> Iterator[None]:
        """Copy the values in and out, because FSDP holds on to the masters' memory."""
        kept = {name: master.clone() for name, master in self.masters.items()}
        try:
            Learner.load(self, weights)
            yield
        finally:
            Learner.load(self, kept)

    def sampler(self, stop_ids: frozenset[int], concurrency: int) -> Sampler:
        return ShardedSampler(self, stop_ids, concurrency)

    @contextmanager
    def offloaded(self) -> Iterator[None]:
        self.offload()  # The next block loads the shards again.
        yield

    def offload(self) -> None:
        with self.ranks.together("offload"):
            self.policy.keep_gathered(False)
            if self.config.offload and not self.shards.is_offloaded:
                self.shards.offload()
            release_cached_memory(self.device)

    def gather_weights(self, names: Sequence[str], dtype: torch.dtype) -> dict[str, Tensor]:
        with self.together("gather_weights", names, dtype):
            return {n: all_gather_rows(self.ranks, self.masters[n], self.weights[n].shape, dtype) for n in names}

    @contextmanager
    def master_weights_in_model(self) -> Iterator[None]:
        weights = {name: self.hf_model.get_parameter(name) for name in self.weights}
        try:
            for names in by_layer(weights):
                for name, whole in self.gather_weights(names, torch.float32).items():
                    weights[name].data = whole.to("cpu", copy=True)
            yield
        finally:
            for weight in weights.values():
                weight.data = torch.empty(0)

    def load(self, weights: Mapping[str, Tensor]) -> None:
        for name in self.weights:  # Each has a block, so that a slow disk does not count against `parallel.timeout`.
            self.load_weight(name, weights[name])

    def load_weight(self, name: str, weight: Tensor | None = None) -> None:
        with self.together("load_weight", name):
            self.masters[name].copy_(scatter_shards(self.ranks, weight, self.weights[name].shape))
            if name == next(reversed(self.weights)):
                self.copy_master_to_model()

    def load_state(self, folder: Path) -> None:
        """Load each rank's training state. Errors are gathered as text, since a damaged file is not a lost rank."""
        with self.together("load_state", folder.absolute()):
            try:
                super().load_state(folder)
                error = ""
            except (OSError, ValueError, SafetensorError) as failure:
                error = str(failure)
            errors = self.ranks.gather(error)
        for error in filter(None, errors):
            raise ValueError(error)
