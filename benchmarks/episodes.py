"""Measure the episodes per second of independent and of lockstep scheduling, when a few tool calls are slow.

    python benchmarks/episodes.py

The scheduler, the chat template and the environment's calls are real. The server is simulated: it answers each request
after a time that grows with the reply's length, however many are in flight.
"""

import random
import time
from collections.abc import Sequence
from dataclasses import replace
from statistics import fmean

from whyrl.envs import Environment, Message
from whyrl.recipe.load import load_recipe
from whyrl.trainer.inference.sampler import Completion, Request
from whyrl.trainer.rollout.runner import EpisodeRunner
from whyrl.trainer.rollout.scheduling import run_episodes
from whyrl.trainer.setup import RunSetup, build_setup

EPISODES, CONCURRENCY, TURNS, SEEDS = 256, 64, 5, 3
SECONDS_PER_TOKEN, MEDIAN_TOOL_SECONDS = 0.01, 0.05
SKEWS = (0.0, 0.5, 1.0, 1.5)  # Each is the standard deviation of the logarithm of a tool call's time.


class SimulatedServer:
    version = 0

    def __init__(self, setup: RunSetup, is_concurrent: bool) -> None:
        self.is_concurrent, self.word, self.end = is_concurrent, setup.chat.encode(" so"), min(setup.chat.stop_ids)

    def sample(self, requests: Sequence[Request], max_tokens: int, temperature: float) -> list[Completion]:
        replies = [[*self.word * random.Random(request.seed).randint(2, 10), self.end] for request in requests]
        time.sleep(SECONDS_PER_TOKEN * max(map(len, replies)))
        return [Completion(ids, [-1.0] * len(ids), 0.0, True) for ids in replies]

    def sync(self, version: int) -> None:
        self.version = version


def episodes_per_second(setup: RunSetup, skew: float, seed: int, is_concurrent: bool) -> float:
    class Slow(Environment):
        def respond(self, messages: list[Message]) -> str:
            rng = random.Random(f"{seed} {self.problem.id} {len(messages)}")
            time.sleep(MEDIAN_TOOL_SECONDS * rng.lognormvariate(0, skew))
            return "?"

    limits = {"max_turns": TURNS, "max_tokens": 100, "concurrency": CONCURRENCY, "tool_concurrency": CONCURRENCY}
    rollout = setup.recipe.rollout.model_copy(update=limits)
    config = replace(setup.episode_config, new_environment=Slow, limits=rollout, multi_turn=True, max_context=10**4)
    runners = [EpisodeRunner(config, each, n, (seed, n)) for n, each in enumerate(setup.problems[:EPISODES])]
    started = time.perf_counter()
    run_episodes(runners, config, SimulatedServer(setup, is_concurrent), 1.0)
    assert all(len(runner.episode.turns) == TURNS for runner in runners)
    return EPISODES / (time.perf_counter() - started)


def main() -> None:
    setup = build_setup(load_recipe("moe"))
    print("| Skew | Lockstep | Independent | Ratio, and its range over seeds |", "| --- | --- | --- | --- |", sep="\n")
    for skew in SKEWS:
        old, new = ([episodes_per_second(setup, skew, seed, mode) for seed in range(SEEDS)] for mode in (False, True))
        ratios = [b / a for a, b in zip(old, new, strict=True)]
        print(
            f"| {skew} | {fmean(old):.1f} | {fmean(new):.1f} | {fmean(ratios):.1f} ({min(ratios):.1f} to "
            f"{max(ratios):.1f}) |"
        )


if __name__ == "__main__":
    main()
