"""Measure whether a verifier can tell right sums from wrong: `python scripts/verifier_sums.py MODEL [PROBLEMS]`."""

import random
import sys
from statistics import fmean

from whyrl.envs import Problem, sums
from whyrl.recipe.load import build_recipe
from whyrl.trainer.rollout.episode import Episode
from whyrl.trainer.verifier.agreement import agreement, recorded_scores
from whyrl.trainer.verifier.judge import open_judge, verify

ERRORS = {"right": [0], "off by 1 or 2": [-2, -1, 1, 2], "off by 10 to 30": [*range(-30, -9), *range(10, 31)]}


def build_episodes(count: int) -> dict[str, list[Episode]]:
    """Answer each of the first `count` training sums once with each kind of error. The wording is the same in all."""
    generator = random.Random(0)
    kinds: dict[str, list[Episode]] = {kind: [] for kind in ERRORS}
    for group, row in enumerate(each.values for each in sums.rows("train")[:count]):
        problem, total = Problem(row["id"], row["prompt"], row["answer"]), int(row["answer"])
        for kind, errors in ERRORS.items():
            answer = total + generator.choice([error for error in errors if total + error > 0])
            reply = f"{row['completion'].partition('=')[0]}= {answer}"
            rewards = {"correct": float(answer == total)}
            kinds[kind].append(Episode(problem, group, [], reply, rewards=rewards, turns=[1]))
    return kinds


def main(model: str, count: str = "100") -> None:
    tables = {"model": {"name": model}, "task": {"train": "builtin:sums"}, "verifier": {"name": model}}
    kinds = build_episodes(int(count))
    episodes = [episode for kind in kinds.values() for episode in kind]
    verify(open_judge(build_recipe(tables, "this script")), episodes)
    print(f"right against all wrong: {agreement(episodes).describe()}")
    for kind, some in kinds.items():
        if kind != "right":
            print(f"right against {kind}: {agreement(kinds['right'] + some).describe()}")
        if known := [score for score in recorded_scores(some) if score is not None]:
            print(f"{kind}: mean score {fmean(known):.4f}, from {min(known):.4f} to {max(known):.4f}")


if __name__ == "__main__":
    main(*sys.argv[1:])
