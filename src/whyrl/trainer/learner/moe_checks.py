"""Checks that a model's routers can be observed and overridden, before training relies on that."""

from copy import deepcopy

import torch
from torch import nn
from transformers import AutoModelForCausalLM

from whyrl.errors import InputError
from whyrl.recipe.sections import MoeConfig
from whyrl.trainer.models.loading import ModelSource
from whyrl.trainer.models.policy import Policy, parity_test_inputs
from whyrl.trainer.models.routers import FAMILIES, RouterHookState, Routers, has_experts, router_hooks


def require_routers(source: ModelSource, settings: MoeConfig) -> None:
    """Raise if the `[moe]` settings cannot apply. This needs only the model's config."""
    if settings == MoeConfig():
        return
    with torch.device("meta"):
        meta_model = AutoModelForCausalLM.from_config(deepcopy(source.config))
    if not has_experts(meta_model):
        raise moe_error(source, "it is a dense model, with no routers")
    if reason := unsupported_reason(meta_model):
        raise moe_error(source, reason)


def attach_routers(policy: Policy, source: ModelSource, settings: MoeConfig) -> None:
    """Set `policy.routers`, or add a note that says why not. A dense model is left as it is."""
    if not has_experts(policy.model):
        return
    reason = unsupported_reason(policy.model)
    if not reason and (routers := Routers.of(policy.model)):
        routers.register_hooks()
        if not (reason := hook_error(policy, routers, parity_test_inputs(source.tokenizer))):
            policy.routers = routers
            return
    if settings != MoeConfig():
        raise moe_error(source, reason)
    policy.notes.append(f"Routing is not measured for this model: {reason}.")


def moe_error(source: ModelSource, reason: str) -> InputError:
    return InputError(f"`[moe]` cannot apply to `{source.name}`: {reason}. Remove `[moe]`, or choose another model.")


def unsupported_reason(model: nn.Module) -> str:
    if not (routers := Routers.of(model)):
        return f"whyrl does not know the router of {type(model).__name__}, only those of {FAMILIES}"
    return "every token goes to every expert" if routers.top_k == routers.experts else ""


@torch.no_grad()
def hook_error(policy: Policy, routers: Routers, sequences: list[list[int]]) -> str:
    """Return why the router hooks cannot be relied on, or "" if they can."""

    def logits(forced: torch.Tensor) -> torch.Tensor:
        with router_hooks(RouterHookState(forced)):
            return policy.logits(sequences)

    try:
        with router_hooks(RouterHookState()) as state:
            expected, routes = policy.logits(sequences), state.pop_routes()
        replayed, diverted = logits(routes), logits((routes + 1) % routers.experts)
    except Exception as failure:  # whatever another version of transformers has made of the router
        return f"a forward pass with its routers hooked raised {type(failure).__name__}"
    error, effect = (replayed - expected).norm(), (diverted - expected).norm()
    if not effect:
        return "forcing other experts does not change its output"
    # The tolerance is relative to `effect`, since the experts may contribute little to the logits.
    if error > (1e-3 if policy.model.dtype == torch.float32 else 0.25) * effect:
        return "replaying its own routes does not give its own output"
    return ""
