"""The model that is trained, with its master weights and its optimizer."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager
from functools import partial
from pathlib import Path
from typing import Any, TypeVar

import torch
from torch import Tensor, nn

from whyrl.recipe.schema import Recipe
from whyrl.trainer.inference.local import LocalSampler
from whyrl.trainer.inference.sampler import Sampler
from whyrl.trainer.learner.layers import apply_lora, enable_gradient_checkpointing
from whyrl.trainer.learner.moe_checks import attach_routers, require_routers
from whyrl.trainer.learner.optimizer import fill_state, moments, new_optimizer, open_state, write_state
from whyrl.trainer.learner.quantization import multiply_in_fp8, store_in_nf4
from whyrl.trainer.learner.teacher import Teacher
from whyrl.trainer.models.hardware import pick_device, pick_dtype
from whyrl.trainer.models.loading import ModelSource, load_weights
from whyrl.trainer.models.policy import Policy
from whyrl.trainer.models.routers import has_experts

Result = TypeVar("Result")


class Learner:
    """The model computes in bf16 where it can, and each trained weight has an fp32 master.

    An update of 1e-6 is below what bf16 can resolve, so gradients are summed and applied in fp32, and the model's
    weights are the masters, rounded. In fp32 the two are the same memory.
    """

    def __init__(self, source: ModelSource, recipe: Recipe, teacher: ModelSource | None = None) -> None:
        self.source, self.recipe = source, recipe
        require_routers(source, recipe.moe)
        device = self.device = pick_device(recipe.model.device)
        dtype = self.dtype = pick_dtype(recipe.model.precision, device)
        model = load_weights(source, dtype if recipe.model.lora_rank else torch.float32)
        self.hf_model: Any = model  # what is saved and loaded, if there is no adapter
        self.adapter, linears = apply_lora(model, source, recipe)
        if recipe.learner.quantization == "nf4":
            store_in_nf4(model, linears, device)

        home = "cpu" if recipe.learner.offload else device
        self.weights = {name: weight for name, weight in model.named_parameters() if weight.requires_grad}
        self.masters = {name: weight.data.to(home, torch.float32, copy=True) for name, weight in self.weights.items()}
        for name, weight in self.weights.items():
            weight.data = self.masters[name].to(device, dtype, copy=recipe.learner.offload)
        self.policy = Policy.of(model.to(device).eval(), source.tokenizer)
        for name, weight in self.weights.items():
            weight.register_post_accumulate_grad_hook(partial(pass_gradient, self.masters[name]))
        self.equip(linears)
        self.teacher = Teacher.of(teacher, recipe) if teacher else None

    def equip(self, linears: list[nn.Module]) -> None:
        """The rest of the set-up, once the weights are in place."""
        recipe, policy = self.recipe, self.policy
        attach_routers(policy, self.source, recipe.moe)
        if recipe.model.gradient_checkpointing:
            enable_gradient_checkpointing(policy.model)
        # After the probes of the fast paths, whose tolerance FP8's rounding would exceed.
        if recipe.learner.fp8 and (left := len(linears) - multiply_in_fp8(linears, self.device, self.dtype)):
            policy.notes.append(f"{left} linear layers are not in FP8: their sides are not multiples of 16.")
        if (recipe.learner.fp8 or recipe.learner.quantization != "none") and has_experts(policy.model):
            policy.notes.append("The experts are not linear layers, so they keep the model's own precision.")
        tables = [f"{name}.weight" for name, layer in policy.model.named_modules() if isinstance(layer, nn.Embedding)]
        embeddings = [self.masters[name] for name in tables if name in self.masters]
        self.optimizer = new_optimizer(self.masters.values(), embeddings, recipe)
        self.reference: dict[str, Tensor] = {}  # the trained weights as RL started; empty if there is no KL term

    def run_on_all_ranks(self, work: Callable[..., Result], *args: Any) -> Result:
        """`work(learner, *args)`. A sharded learner has every rank do it."""
        return work(self, *args)

    def check_ranks_alive(self) -> None:
        """Raises if a rank has been lost."""

    def reset_optimizer(self) -> None:
        for master in self.masters.values():
            for tensor in moments(self.optimizer, master).values():
                tensor.zero_()

    def gradient_norm(self) -> Tensor:
        return nn.utils.get_total_norm([master.grad for master in self.masters.values() if master.grad is not None])

    def step(self, lr: float) -> float:
        """Apply the gradient that has accumulated, unless it is not finite. Returns its norm before clipping."""
        norm, most = self.gradient_norm(), self.recipe.train.max_grad_norm
        if norm.isfinite():
            if norm > most:
                nn.utils.clip_grads_with_norm_(self.masters.values(), most, norm)
            for group in self.optimizer.param_groups:
                group["lr"] = lr
            self.optimizer.step()
            self.copy_master_to_model()
        self.optimizer.zero_grad()
        return norm.item()

    def sampler(self, stop_ids: frozenset[int], concurrency: int) -> Sampler:
        """One that runs on these very weights."""
        return LocalSampler(self.policy, stop_ids, concurrency)

    def trained_weights(self) -> Iterator[tuple[str, Tensor]]:
        """Each whole, as the model computes with it: what a sampler with weights of its own needs."""
        return ((name, weight.data.to(self.dtype)) for name, weight in self.weights.items())

    def copy_master_to_model(self) -> None:
        for name, weight in self.weights.items():
            weight.data.copy_(self.masters[name])

    def set_reference(self) -> None:
        self.reference = {name: each.to(self.masters[name].device, copy=True) for name, each in self.trained_weights()}

    def using(self, weights: Mapping[str, Tensor]) -> AbstractContextManager[None]:
        """Run the model with other values of its trained weights, such as the reference's."""
        return self.holding({name: weight.to(self.device) for name, weight in weights.items()})

    def saving(self) -> AbstractContextManager[None]:
        """Meanwhile `stock` and `adapter` hold the whole masters."""
        return self.holding(self.masters)

    def load(self, weights: Mapping[str, Tensor]) -> None:
        """These, each whole, become the masters."""
        for name, master in self.masters.items():
            master.copy_(weights[name])
        self.copy_master_to_model()

    @contextmanager
    def holding(self, weights: Mapping[str, Tensor]) -> Iterator[None]:
        own = {name: weight.data for name, weight in self.weights.items()}
        try:
            for name, weight in self.weights.items():
                weight.data = weights[name]
            yield
        finally:
            for name, weight in self.weights.items():
                weight.data = own[name]

    @contextmanager
    def offloaded(self) -> Iterator[None]:
        """Leave the card to a sampler. The model cannot run meanwhile, but its weights can be read and saved."""
        moved = dict(self.hf_model.named_parameters() if self.recipe.learner.offload else ())
        kinds = {name: weight.dtype for name, weight in moved.items()}
        for name, weight in moved.items():
            weight.data = self.masters[name] if name in self.masters else weight.data.cpu()
        torch.cuda.empty_cache()  # another process cannot use what PyTorch has merely freed
        try:
            yield
        finally:
            for name, weight in moved.items():
                weight.data = weight.data.to(self.device, kinds[name], copy=True)

    def training_state(self) -> dict[str, Tensor]:
        """All that a checkpoint holds besides the weights: the tensors themselves, not copies."""
        state = {f"{name}/reference": weight for name, weight in self.reference.items()}
        for name, master in self.masters.items():
            state |= {f"{name}/{key}": value for key, value in moments(self.optimizer, master).items()}
        return state

    def save_state(self, folder: Path) -> None:
        write_state(self.training_state(), folder, *self.policy.place())

    def load_state(self, folder: Path) -> None:
        """A checkpoint from before the guard added a KL term has no reference, and leaves the learner's as it is."""
        shards = open_state(folder)
        has_reference = any(key.endswith("/reference") for key in shards[0])
        if has_reference and not self.reference:
            self.set_reference()
        state = {key: each for key, each in self.training_state().items() if has_reference or "/reference" not in key}
        fill_state(state, shards, *self.policy.place())


def pass_gradient(master: Tensor, weight: Tensor) -> None:
    assert weight.grad is not None
    gradient, weight.grad = weight.grad.to(master.device), None
    master.grad = gradient.float() if master.grad is None else master.grad.add_(gradient)
