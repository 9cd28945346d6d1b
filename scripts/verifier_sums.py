"""Measure whether a verifier can tell right sums from wrong: `python scripts/verifier_sums.py MODEL [PROBLEMS [URL]]`.

With a URL, the scores are also compared with those of a server that offers the same model under the name `verifier`.
"""

import math
import random
import sys
from statistics import fmean

from whyrl.envs import Problem, sums
from whyrl.errors import InputError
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


def verify_with(settings: dict[str, object], episodes: list[Episode]) -> None:
    model = {"name": settings["name"], "precision": "fp32"}
    tables = {"model": model, "task": {"train": "builtin:sums"}, "verifier": settings}
    verify(open_judge(build_recipe(tables, "this script")), episodes)


def compare_server(url: str, episodes: list[Episode]) -> None:
    local = recorded_scores(episodes)
    for prefill in (False, True):
        try:
            verify_with({"name": "verifier", "url": url, "prefill": prefill}, episodes)
        except InputError as error:
            print(f"prefill {prefill}: {error}")
            continue
        pairs = zip(local, recorded_scores(episodes), strict=True)
        gaps = [abs(a - b) for a, b in pairs if a is not None and b is not None]
        print(f"prefill {prefill}: {len(gaps)} of {len(local)} scored, largest gap {max(gaps, default=math.nan):.1e}")


def main(model: str, count: str = "100", url: str = "") -> None:
    kinds = build_episodes(int(count))
    episodes = [episode for kind in kinds.values() for episode in kind]
    verify_with({"name": model}, episodes)
    print(f"right against all wrong: {agreement(episodes).describe()}")
    for kind, some in kinds.items():
        if kind != "right":
            print(f"right against {kind}: {agreement(kinds['right'] + some).describe()}")
        if known := [score for score in recorded_scores(some) if score is not None]:
            print(f"{kind}: mean score {fmean(known):.4f}, from {min(known):.4f} to {max(known):.4f}")
    if url:
        compare_server(url, episodes)


if __name__ == "__main__":
    main(*sys.argv[1:])
