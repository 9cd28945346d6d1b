"""Whether a model's routers can be measured and steered. It is not taken on trust."""

from copy import deepcopy

import torch
from torch import nn
from transformers import AutoModelForCausalLM

from whyrl.errors import InputError
from whyrl.recipe.schema import MoeConfig
from whyrl.trainer.models.loading import ModelSource
from whyrl.trainer.models.policy import Policy, probe
from whyrl.trainer.models.routers import FAMILIES, RouterHookState, Routers, has_experts, tapped


def require_routers(source: ModelSource, settings: MoeConfig) -> None:
    """Refuse a `[moe]` that cannot be honoured, from the config alone."""
    if settings == MoeConfig():
        return
    with torch.device("meta"):
        skeleton = AutoModelForCausalLM.from_config(deepcopy(source.config))
    if not has_experts(skeleton):
        raise refusal(source, "it is a dense model, with no routers")
    if reason := unfit(skeleton):
        raise refusal(source, reason)


def attach_routers(policy: Policy, source: ModelSource, settings: MoeConfig) -> None:
    """Sets `policy.routers`, or leaves a note of why not. A dense model is left as it is."""
    if not has_experts(policy.model):
        return
    reason = unfit(policy.model)
    if not reason and (routers := Routers.of(policy.model)):
        routers.hook()
        if not (reason := disagreement(policy, routers, probe(source.tokenizer))):
            policy.routers = routers
            return
    if settings != MoeConfig():
        raise refusal(source, reason)
    policy.notes.append(f"Routing is not measured for this model: {reason}.")


def refusal(source: ModelSource, reason: str) -> InputError:
    return InputError(f"`[moe]` cannot apply to `{source.name}`: {reason}. Remove `[moe]`, or choose another model.")


def unfit(model: nn.Module) -> str:
    if not (routers := Routers.of(model)):
        return f"whyrl does not know the router of {type(model).__name__}, only those of {FAMILIES}"
    return "every token goes to every expert" if routers.top_k == routers.experts else ""


@torch.no_grad()
def disagreement(policy: Policy, routers: Routers, sequences: list[list[int]]) -> str:
    """Why the hooks cannot be relied on; empty if they can."""

    def logits(forced: torch.Tensor) -> torch.Tensor:
        with tapped(RouterHookState(forced)):
            return policy.logits(sequences)

    try:
        with tapped(RouterHookState()) as tap:
            own, routes = policy.logits(sequences), tap.take()
        replayed, diverted = logits(routes), logits((routes + 1) % routers.experts)
    except Exception as failure:  # whatever another version of transformers has made of the router
        return f"a forward pass with its routers hooked raised {type(failure).__name__}"
    error, effect = (replayed - own).norm(), (diverted - own).norm()
    if not effect:
        return "forcing other experts does not change its output"
    # Beside `effect`, since the experts may be a small part of the logits.
    if error > (1e-3 if policy.model.dtype == torch.float32 else 0.25) * effect:
        return "replaying its own routes does not give its own output"
    return ""
