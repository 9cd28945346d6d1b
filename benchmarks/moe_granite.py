"""A few LoRA steps on a real mixture of experts, with its routing metrics. It downloads 2.5 GB, and needs 7 GB.

python benchmarks/moe_granite.py --steps 4
python benchmarks/moe_granite.py --steps 1 --precision bf16 --replay
"""

import argparse
import json
import random
import tempfile
from pathlib import Path

from whyrl.recipe.load import build_recipe
from whyrl.recipe.schema import Recipe
from whyrl.trainer.inference.local import LocalSampler
from whyrl.trainer.learner.batch import Batch
from whyrl.trainer.learner.learner import Learner
from whyrl.trainer.learner.update import build_batch, compute_advantages, update_policy
from whyrl.trainer.loop import generate_and_reward
from whyrl.trainer.metrics import rollout_metrics
from whyrl.trainer.objectives.mismatch import LogprobGap
from whyrl.trainer.prompt_stream import PromptStream
from whyrl.trainer.setup import build_setup

MODEL = "ibm-granite/granite-3.1-1b-a400m-instruct"
ROUTER = ("entropy", "load", "dead", "flips", "overlap", "sampler_flips", "sampler_overlap")


def write_products(folder: Path) -> Path:
    """Write multiplication problems that are hard enough for a group's rewards to differ."""
    rng, path = random.Random(0), folder / "products.jsonl"
    pairs = [(rng.randrange(12, 100), rng.randrange(12, 30)) for _ in range(64)]
    path.write_text("".join(json.dumps({"prompt": f"What is {a} * {b}?", "answer": a * b}) + "\n" for a, b in pairs))
    return path


def recipe_for(data: Path, options: argparse.Namespace) -> Recipe:
    tables = {
        "model": {"name": MODEL, "lora_rank": 8, "precision": options.precision},
        "task": {"train": str(data), "system_prompt": "Reply with the equation only."},
        "rollout": {"prompts": 4, "group_size": 4, "max_tokens": 16},
        "train": {"lr": 1e-4},
        "moe": {"replay": options.replay},
    }
    return build_recipe(tables, __file__)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--steps", type=int, default=4)
    parser.add_argument("--precision", choices=["fp32", "bf16"], default="fp32")
    parser.add_argument("--replay", action="store_true", help="also print the mismatch that there would be without it")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        recipe = recipe_for(write_products(Path(folder)), options)
        setup = build_setup(recipe)
    learner = Learner(setup.source, recipe)
    sampler = LocalSampler(learner.policy, setup.chat.stop_ids)
    print(*learner.policy.notes, sep="\n")
    for step in range(1, options.steps + 1):
        episodes = generate_and_reward(setup, sampler, PromptStream((step - 1) * recipe.rollout.prompts))
        row: dict[str, float] = {"step": step, "tokens": sum(episode.length for episode in episodes)}
        batch = build_batch(learner, episodes, recipe)
        compute_advantages(batch, recipe)
        if options.replay:
            row |= unforced_mismatch(learner, recipe, batch)
        metrics = rollout_metrics(episodes) | update_policy(learner, batch, recipe, step, recipe.train.lr)
        sampler.sync(step)
        names = ("reward", "zero_variance", "grad_norm", "mismatch", "mismatch_max", *(f"router/{n}" for n in ROUTER))
        print(json.dumps(row | {name: float(f"{metrics[name]:.4g}") for name in names}), flush=True)


def unforced_mismatch(learner: Learner, recipe: Recipe, batch: Batch) -> dict[str, float]:
    """Measure the mismatch without replay, on the tokens of `mismatch`: those of groups with reward variance."""
    subset = batch.tokens.episode[batch.tokens.advantage != 0].unique().tolist() or range(recipe.rollout.group_size)
    gap = LogprobGap(batch.logprobs(learner.policy, subset), batch.tokens.rollout_logprobs[batch.token_indices(subset)])
    return {"unforced_mismatch": round(gap.mean, 5), "unforced_mismatch_max": round(gap.max, 5)}


if __name__ == "__main__":
    main()
