"""One update of SmolLM2-135M-Instruct on the same rollout: in one process, on two ranks, and in fewer bits.

python benchmarks/learners.py
"""

import gc
import sys
from contextlib import ExitStack
from pathlib import Path
from typing import Any
from unittest.mock import patch

import torch
from torch import Tensor

sys.path.insert(0, str(Path(__file__).parents[1] / "tests/support"))

from runs_on_disk import forked_rank, on_all_ranks

from whyrl.envs import Problem
from whyrl.recipe.load import build_recipe, nest
from whyrl.recipe.schema import Recipe
from whyrl.trainer.fsdp.learner import ShardedLearner
from whyrl.trainer.fsdp.world import start_driver
from whyrl.trainer.inference.sampler import Request
from whyrl.trainer.learner.learner import Learner
from whyrl.trainer.learner.update import build_batch, compute_advantages, update_policy
from whyrl.trainer.models.loading import ModelSource, find_model
from whyrl.trainer.rollout.chat import Chat
from whyrl.trainer.rollout.episode import Episode, Segment

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
BASE = {"model.name": MODEL, "model.device": "cpu", "model.precision": "fp32", "task.train": "builtin:sums"}
LORA = {"model.lora_rank": 16}
SETTINGS = {  # each is compared with the last before it that has no `learner` or `parallel` key
    "one process": {},
    "two ranks": {"parallel.devices": 2},
    "8-bit moments": {"learner.optimizer": "adamw-8bit"},
    "FP8, emulated": {"learner.fp8": True},
    "LoRA": LORA,
    "QLoRA": LORA | {"learner.quantization": "nf4"},
}


def rollout(learner: Learner, source: ModelSource) -> list[Episode]:
    """Sample two groups of four, with rewards of 0 and 1 in turn."""
    chat = Chat.of(source, "", "", {})
    prompts = [chat.prompt_ids([{"role": "user", "content": f"Why is the {what} blue?"}]) for what in ("sky", "sea")]
    requests = [Request(prompts[seed // 4], seed) for seed in range(8)]
    completions = learner.sampler(chat.stop_ids, 8).sample(requests, 16, 1.0)
    segments = [Segment.from_completion(requests[n].prompt, completion, 0) for n, completion in enumerate(completions)]
    return [Episode(Problem("", "", None), n // 4, [each], reward=float(n % 2)) for n, each in enumerate(segments)]


def measure(learner: Any, episodes: list[Episode], recipe: Recipe) -> tuple[Tensor, float, float]:
    """Return every seventh entry of the gradient, the mean gap to the sampler's log-probs, and this rank's MB."""
    parts: list[Tensor] = []

    def keep_gradient(lr: float) -> float:
        learner.gradient_norm()
        for name in learner.masters:
            whole = torch.cat(learner.policy.all_gather_object(learner.gradients[name]))
            parts.append(whole.flatten()[::7].clone())  # to save memory
        return 0.0

    learner.step = keep_gradient
    batch = build_batch(learner, episodes, recipe)
    compute_advantages(batch, recipe)
    gap = update_policy(learner, batch, recipe, 1, 0.0)["mismatch"]
    frozen = [weight for weight in learner.policy.model.parameters() if not weight.requires_grad]
    scales = [weight.quant_state.absmax for weight in frozen if hasattr(weight, "quant_state")]
    held = [*frozen, *scales, *learner.masters.values(), *Learner.training_state(learner).values()]
    return torch.cat(parts), gap, sum(tensor.nbytes for tensor in held) / 1e6


def main() -> None:
    source, episodes, exact = find_model(MODEL), [], torch.zeros(0)
    print("| learner | weights and moments, MB per rank | gap, nats per token | gradient's error | its cosine |")
    for name, settings in SETTINGS.items():
        recipe = build_recipe(nest(BASE | settings), name)
        with patch("whyrl.trainer.fsdp.world.child", forked_rank), ExitStack() as stack:
            if recipe.parallel.devices > 1:
                learner: Learner = ShardedLearner.of(stack.enter_context(start_driver(recipe, 2)), source, recipe, None)
            else:
                learner = Learner(source, recipe)
            episodes = episodes or rollout(learner, source)
            gradient, gap, megabytes = on_all_ranks(learner, measure, episodes, recipe)
        del learner
        gc.collect()
        exact = gradient.double() if settings in ({}, LORA) else exact
        error, cosine = (gradient - exact).norm() / exact.norm(), torch.cosine_similarity(gradient.double(), exact, 0)
        print(f"| {name} | {megabytes:,.0f} | {gap:.1e} | {error:.1e} | {cosine:.4f} |", flush=True)


if __name__ == "__main__":
    import learners  # by name, as the other rank will have to find `measure`

    learners.main()
