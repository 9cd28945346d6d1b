"""The model that is trained, with its master weights and its optimizer."""

import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from functools import partial
from itertools import groupby
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from whyrl.recipe.schema import Recipe
from whyrl.recipe.sections import TrainConfig
from whyrl.trainer.inference.local import LocalSampler
from whyrl.trainer.inference.sampler import Sampler
from whyrl.trainer.learner.layers import apply_lora, enable_gradient_checkpointing
from whyrl.trainer.learner.moe_checks import attach_routers, require_routers
from whyrl.trainer.learner.offload import HostMemory, on_device, upload
from whyrl.trainer.learner.optimizer import (
    create_optimizer,
    load_training_state,
    open_training_state,
    optimizer_moments,
    write_training_state,
)
from whyrl.trainer.learner.quantization import convert_to_fp8, quantize_to_nf4
from whyrl.trainer.learner.teacher import Teacher
from whyrl.trainer.models.hardware import pick_device, pick_dtype, release_cached_memory, synchronize
from whyrl.trainer.models.loading import ModelSource, load_weights
from whyrl.trainer.models.policy import Policy
from whyrl.trainer.models.routers import has_experts
from whyrl.trainer.rollout.episode import Episode


class Learner:
    """The policy, its optimizer, and the reference and teacher that it is compared with.

    The model computes in bf16 where it can. An update of 1e-6 is below what bf16 can resolve, so gradients are summed
    and applied on fp32 `masters`, and the model's `weights` are those, rounded. In fp32 they are the same memory. Of
    the recipe it keeps only `[learner]`, which is fixed at loading; each step passes in the rest.

    With `learner.offload`, the masters, the optimizer's state and the reference live in host memory. The reference
    comes to the GPU for its pass, and the rest in `step`, so no transfer depends on the number of micro-batches.
    """

    def __init__(self, source: ModelSource, recipe: Recipe, teacher: ModelSource | None = None) -> None:
        self.source, self.config = source, recipe.learner
        require_routers(source, recipe.moe)
        device = self.device = pick_device(recipe.model.device)
        dtype = self.dtype = pick_dtype(recipe.model.precision, device)
        model = load_weights(source, dtype if recipe.model.lora_rank else torch.float32)
        self.hf_model: Any = model  # what is saved and loaded, if there is no adapter
        self.adapter, linears = apply_lora(model, source, recipe)
        if recipe.learner.quantization == "nf4":
            quantize_to_nf4(model, linears, device)

        self.host, self.frozen_on_host = HostMemory(device), dict[str, Tensor]()
        self.weights = {name: weight for name, weight in model.named_parameters() if weight.requires_grad}
        self.masters: dict[str, Tensor] = {}
        for name, weight in self.weights.items():
            master = self.masters[name] = self.store(weight.data, torch.float32)
            weight.data = master.to(device, dtype, copy=recipe.learner.offload)
        self.policy = Policy.of(model.to(device).eval(), source.tokenizer)
        self.gradients: dict[str, Tensor] = {}  # They are summed over micro-batches, in fp32 and on the device.
        for name, weight in self.weights.items():
            weight.register_post_accumulate_grad_hook(partial(accumulate_fp32_grad, self.gradients, name))
        self._finish_init(recipe, linears)
        self.teacher = Teacher.of(teacher, recipe) if teacher else None

    def _finish_init(self, recipe: Recipe, linears: list[nn.Module]) -> None:
        """Do the part of the set-up that needs the weights in place. The sharded learner shares it."""
        policy = self.policy
        attach_routers(policy, self.source, recipe.moe)
        if recipe.model.gradient_checkpointing:
            enable_gradient_checkpointing(policy.model)
        # FP8 comes after the parity checks of the fast paths, whose tolerance its rounding would exceed.
        if self.config.fp8 and (skipped := len(linears) - convert_to_fp8(linears, self.device, self.dtype)):
            policy.notes.append(f"{skipped} linear layers are not in FP8: their dimensions are not multiples of 16.")
        if (self.config.fp8 or self.config.quantization != "none") and has_experts(policy.model):
            policy.notes.append("The experts are not linear layers, so they keep the model's own precision.")
        tables = [f"{name}.weight" for name, layer in policy.model.named_modules() if isinstance(layer, nn.Embedding)]
        embeddings = [self.masters[name] for name in tables if name in self.masters]
        self.optimizer = create_optimizer(
            self.masters.values(),
            embeddings,
            self.config.optimizer,
            self.device,
            self.host if self.config.offload else None,
        )
        self.set_hyperparameters(recipe.train)
        self.reference: dict[str, Tensor] = {}  # the trained weights at the start of RL; empty if there is no KL term

    def set_hyperparameters(self, train: TrainConfig) -> None:
        self.max_grad_norm = train.max_grad_norm
        self.optimizer.param_groups[0]["weight_decay"] = train.weight_decay  # the group of the matrices
        for group in self.optimizer.param_groups:
            group["betas"], group["eps"] = (train.adam_beta1, train.adam_beta2), train.adam_epsilon

    def store(self, tensor: Tensor, dtype: torch.dtype | None = None) -> Tensor:
        """Return a copy in the place where the training state is kept."""
        return self.host.copy(tensor, dtype) if self.config.offload else tensor.to(self.device, dtype, copy=True)

    def together(self, *command: Any) -> AbstractContextManager[None]:
        """Wrap work that every rank must do at once. A sharded learner sends the other ranks `command` to join in."""
        return nullcontext()

    def broadcast_episodes(self, episodes: list[Episode]) -> list[Episode]:
        """Return rank 0's episodes."""
        return episodes

    def gather_object(self, value: Any) -> list[Any]:
        """Return every rank's `value`, on rank 0."""
        return [value]

    def barrier(self) -> None:
        """Wait for every rank, and raise if one has been lost."""
        with self.together("barrier"):
            pass

    def set_teacher(self, teacher: Teacher) -> None:
        with self.together("set_teacher", teacher):
            self.teacher = teacher

    def reset_optimizer(self) -> None:
        with self.together("reset_optimizer"):
            for master in self.masters.values():
                for tensor in optimizer_moments(self.optimizer, master).values():
                    tensor.zero_()

    def zero_grad(self) -> None:
        with self.together("zero_grad"):
            self.gradients.clear()

    def add_noise(self, scale: float) -> None:
        """Move each matrix by up to `scale` standard deviations. Checks use this, as an update is lost in rounding."""
        with self.together("add_noise", scale):
            generator = torch.Generator(next(iter(self.masters.values())).device).manual_seed(0)
            for master in self.masters.values():
                if master.ndim > 1 and master.numel() > 1:  # A rank may have no rows of it.
                    std = master.std().item() or 0.2  # Half of a new adapter is zeros.
                    master.add_(torch.empty_like(master).uniform_(-1, 1, generator=generator), alpha=scale * std)
            self.copy_master_to_model()

    def gradient_norm(self) -> Tensor:
        return nn.utils.get_total_norm([self.gradients[name] for name in self.masters if name in self.gradients])

    def step(self, lr: float) -> float:
        """Clip and apply the accumulated gradient, unless it is not finite. Return its norm before clipping."""
        norm = self.gradient_norm()
        if norm.isfinite():
            for group in self.optimizer.param_groups:
                group["lr"] = lr
            for names in by_layer(self.masters) if self.config.offload else [list(self.masters)]:
                self.apply_gradients(names, norm if norm > self.max_grad_norm else None)
            synchronize(self.device)
        self.gradients.clear()
        return norm.item()

    def apply_gradients(self, names: list[str], norm_to_clip: Tensor | None) -> None:
        stepped = [name for name in names if name in self.gradients]
        with on_device([each for name in stepped for each in self.offloaded_state(name)], self.device):
            try:
                for name in stepped:
                    self.masters[name].grad = self.gradients.pop(name)
                if stepped and norm_to_clip is not None:
                    nn.utils.clip_grads_with_norm_([self.masters[n] for n in stepped], self.max_grad_norm, norm_to_clip)
                self.optimizer.step()
            finally:
                self.optimizer.zero_grad()
            self.copy_master_to_model(stepped)

    def offloaded_state(self, name: str) -> list[Tensor]:
        """Return what the optimizer needs from host memory to update a weight."""
        master = self.masters[name]
        state = [master, *self.optimizer.state[master].values()] if self.config.offload else []
        return [tensor for tensor in state if tensor is master or tensor.ndim]

    def sampler(self, stop_ids: frozenset[int], concurrency: int) -> Sampler:
        """Return a sampler that runs on the learner's own weights."""
        return LocalSampler(self.policy, stop_ids, concurrency)

    def gather_weights(self, names: Sequence[str], dtype: torch.dtype) -> dict[str, Tensor]:
        """Return these trained weights whole, on every rank."""
        return {name: self.weights[name].data.to(dtype) for name in names}

    def trained_weights(self) -> Iterator[tuple[str, Tensor]]:
        """Yield each trained weight whole and in the compute dtype, for a sampler with its own copy."""
        for names in by_layer(self.weights):
            yield from self.gather_weights(names, self.dtype).items()

    def copy_master_to_model(self, names: Sequence[str] | None = None) -> None:
        for name in self.weights if names is None else names:
            self.weights[name].data.copy_(self.masters[name])

    def reference_weights(self) -> Iterator[tuple[str, Tensor]]:
        return self.trained_weights()

    def set_reference(self) -> None:
        with self.together("set_reference"):
            for name, weight in self.reference_weights():
                kept = self.reference.get(name)
                self.reference[name] = self.store(weight) if kept is None else kept.copy_(weight)

    def with_weights(self, weights: Mapping[str, Tensor]) -> AbstractContextManager[None]:
        """Run the model with other values of its trained weights, such as the reference's."""
        return self.swap_weights({name: weight.to(self.device) for name, weight in weights.items()})

    def master_weights_in_model(self) -> AbstractContextManager[None]:
        """Put the whole fp32 masters in `hf_model` and `adapter`, so that those can be saved or loaded."""
        return self.swap_weights(self.masters)

    def load(self, weights: Mapping[str, Tensor]) -> None:
        """Replace the masters with these whole weights."""
        for name, master in self.masters.items():
            master.copy_(weights[name])
        self.copy_master_to_model()

    @contextmanager
    def swap_weights(self, weights: Mapping[str, Tensor]) -> Iterator[None]:
        original = {name: weight.data for name, weight in self.weights.items()}
        try:
            for name, weight in self.weights.items():
                weight.data = weights[name]
            yield
        finally:
            for name, weight in self.weights.items():
                weight.data = original[name]

    def free_memory(self) -> None:
        with self.together("free_memory"):
            release_cached_memory(self.device)

    @contextmanager
    def offloaded(self) -> Iterator[None]:
        """Leave the GPU to a sampler. The model cannot run meanwhile, but its weights can be read and saved.

        Nothing is copied to the host, which has the masters, and keeps the frozen weights from the first time.
        """
        moved = dict(self.hf_model.named_parameters() if self.config.offload else ())
        dtypes = {name: weight.dtype for name, weight in moved.items()}
        for name, weight in moved.items():
            if name not in self.masters and name not in self.frozen_on_host:
                self.frozen_on_host[name] = self.host.copy(weight.data)
            weight.data = self.masters[name] if name in self.masters else self.frozen_on_host[name]
        self.free_memory()
        try:
            yield
        finally:
            for name, weight in moved.items():
                weight.data = upload(weight.data, self.device).to(dtypes[name])
            synchronize(self.device)

    def training_state(self) -> dict[str, Tensor]:
        """Return what a checkpoint holds besides the weights: the tensors themselves, not copies."""
        state = {f"{name}/reference": weight for name, weight in self.reference.items()}
        for name, master in self.masters.items():
            state |= {f"{name}/{key}": value for key, value in optimizer_moments(self.optimizer, master).items()}
        return state

    def save_state(self, folder: Path) -> None:
        with self.together("save_state", folder.absolute()):
            write_training_state(self.training_state(), folder, *self.policy.rank_and_world_size())

    def load_state(self, folder: Path) -> None:
        """Load the training state. If it dates from before the guard added a KL term, keep the current reference."""
        shards = open_training_state(folder)
        has_reference = any(key.endswith("/reference") for key in shards[0])
        if has_reference and not self.reference:
            self.set_reference()
        state = {key: each for key, each in self.training_state().items() if has_reference or "/reference" not in key}
        load_training_state(state, shards, *self.policy.rank_and_world_size())


def accumulate_fp32_grad(gradients: dict[str, Tensor], name: str, weight: Tensor) -> None:
    """Take a weight's fresh gradient from it, and add that to the sum in fp32."""
    assert weight.grad is not None
    gradient, weight.grad = weight.grad, None
    gradients[name] = gradients[name].add_(gradient) if name in gradients else gradient.float()


def by_layer(names: Iterable[str]) -> list[list[str]]:
    """Group consecutive names by decoder layer. What lies before or after the layers is a group of its own."""
    return [list(group) for _, group in groupby(names, layer_of)]


def layer_of(name: str) -> list[str]:
    return re.findall(r"\.(\d+)\.", name)[:1]
