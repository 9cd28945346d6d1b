"""The model that is trained, with its master weights and its optimizer."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager
from functools import partial
from pathlib import Path
from typing import Any, TypeVar

import torch
from torch import Tensor, nn

from whyrl.recipe.schema import Recipe, TrainConfig
from whyrl.trainer.inference.local import LocalSampler
from whyrl.trainer.inference.sampler import Sampler
from whyrl.trainer.learner.layers import apply_lora, enable_gradient_checkpointing
from whyrl.trainer.learner.moe_checks import attach_routers, require_routers
from whyrl.trainer.learner.optimizer import (
    create_optimizer,
    load_training_state,
    open_training_state,
    optimizer_moments,
    write_training_state,
)
from whyrl.trainer.learner.quantization import convert_to_fp8, quantize_to_nf4
from whyrl.trainer.learner.teacher import Teacher
from whyrl.trainer.models.hardware import pick_device, pick_dtype
from whyrl.trainer.models.loading import ModelSource, load_weights
from whyrl.trainer.models.policy import Policy
from whyrl.trainer.models.routers import has_experts

Result = TypeVar("Result")


class Learner:
    """The policy, its optimizer, and the reference and teacher that it is compared with.

    The model computes in bf16 where it can. An update of 1e-6 is below what bf16 can resolve, so gradients are summed
    and applied on fp32 `masters`, and the model's `weights` are those, rounded. In fp32 they are the same memory. Of
    the recipe it keeps only `[learner]`, which is fixed at loading; each step passes in the rest.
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

        master_device = "cpu" if recipe.learner.offload else device
        self.weights = {name: weight for name, weight in model.named_parameters() if weight.requires_grad}
        self.masters = {
            name: weight.data.to(master_device, torch.float32, copy=True) for name, weight in self.weights.items()
        }
        for name, weight in self.weights.items():
            weight.data = self.masters[name].to(device, dtype, copy=recipe.learner.offload)
        self.policy = Policy.of(model.to(device).eval(), source.tokenizer)
        for name, weight in self.weights.items():
            weight.register_post_accumulate_grad_hook(partial(accumulate_fp32_grad, self.masters[name]))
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
        self.optimizer = create_optimizer(self.masters.values(), embeddings, self.config.optimizer)
        self.set_hyperparameters(recipe.train)
        self.reference: dict[str, Tensor] = {}  # the trained weights at the start of RL; empty if there is no KL term

    def set_hyperparameters(self, train: TrainConfig) -> None:
        self.max_grad_norm = train.max_grad_norm
        self.optimizer.param_groups[0]["weight_decay"] = train.weight_decay  # the group of the matrices

    def run_on_all_ranks(self, function: Callable[..., Result], *args: Any) -> Result:
        """Return `function(learner, *args)`. A sharded learner calls it on every rank."""
        return function(self, *args)

    def check_ranks_alive(self) -> None:
        """Raise if a rank has been lost."""

    def reset_optimizer(self) -> None:
        for master in self.masters.values():
            for tensor in optimizer_moments(self.optimizer, master).values():
                tensor.zero_()

    def gradient_norm(self) -> Tensor:
        return nn.utils.get_total_norm([master.grad for master in self.masters.values() if master.grad is not None])

    def step(self, lr: float) -> float:
        """Clip and apply the accumulated gradient, unless it is not finite. Return its norm before clipping."""
        norm = self.gradient_norm()
        if norm.isfinite():
            if norm > self.max_grad_norm:
                nn.utils.clip_grads_with_norm_(self.masters.values(), self.max_grad_norm, norm)
            for group in self.optimizer.param_groups:
                group["lr"] = lr
            self.optimizer.step()
            self.copy_master_to_model()
        self.optimizer.zero_grad()
        return norm.item()

    def sampler(self, stop_ids: frozenset[int], concurrency: int) -> Sampler:
        """Return a sampler that runs on the learner's own weights."""
        return LocalSampler(self.policy, stop_ids, concurrency)

    def trained_weights(self) -> Iterator[tuple[str, Tensor]]:
        """Yield each trained weight whole and in the compute dtype, for a sampler with its own copy."""
        return ((name, weight.data.to(self.dtype)) for name, weight in self.weights.items())

    def copy_master_to_model(self) -> None:
        for name, weight in self.weights.items():
            weight.data.copy_(self.masters[name])

    def set_reference(self) -> None:
        self.reference = {name: each.to(self.masters[name].device, copy=True) for name, each in self.trained_weights()}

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

    @contextmanager
    def offloaded(self) -> Iterator[None]:
        """Leave the GPU to a sampler. The model cannot run meanwhile, but its weights can be read and saved."""
        moved = dict(self.hf_model.named_parameters() if self.config.offload else ())
        dtypes = {name: weight.dtype for name, weight in moved.items()}
        for name, weight in moved.items():
            weight.data = self.masters[name] if name in self.masters else weight.data.cpu()
        torch.cuda.empty_cache()  # another process cannot use what PyTorch has merely freed
        try:
            yield
        finally:
            for name, weight in moved.items():
                weight.data = weight.data.to(self.device, dtypes[name], copy=True)

    def training_state(self) -> dict[str, Tensor]:
        """Return what a checkpoint holds besides the weights: the tensors themselves, not copies."""
        state = {f"{name}/reference": weight for name, weight in self.reference.items()}
        for name, master in self.masters.items():
            state |= {f"{name}/{key}": value for key, value in optimizer_moments(self.optimizer, master).items()}
        return state

    def save_state(self, folder: Path) -> None:
        write_training_state(self.training_state(), folder, *self.policy.rank_and_world_size())

    def load_state(self, folder: Path) -> None:
        """Load the training state. If it dates from before the guard added a KL term, keep the current reference."""
        shards = open_training_state(folder)
        has_reference = any(key.endswith("/reference") for key in shards[0])
        if has_reference and not self.reference:
            self.set_reference()
        state = {key: each for key, each in self.training_state().items() if has_reference or "/reference" not in key}
        load_training_state(state, shards, *self.policy.rank_and_world_size())


def accumulate_fp32_grad(master: Tensor, weight: Tensor) -> None:
    """Move a weight's fresh gradient to its master, where micro-batches add up in fp32."""
    assert weight.grad is not None
    gradient, weight.grad = weight.grad.to(master.device), None
    master.grad = gradient.float() if master.grad is None else master.grad.add_(gradient)
