"""Episodes run each on its own if the sampler is a server, and in lockstep if it is the trainer's own model.

A request's seed depends only on its episode and its turn. But a local batch's arithmetic depends on what else is in it,
so batches that formed as tools happened to return would make a run unrepeatable.
"""

from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from multiprocessing.pool import ThreadPool
from threading import Event, Lock, Semaphore

from whyrl.envs.agent import Agent
from whyrl.trainer.inference.sampler import Sampler, is_concurrent
from whyrl.trainer.rollout.agent_runner import AgentRunner
from whyrl.trainer.rollout.agent_scheduling import run_agents
from whyrl.trainer.rollout.runner import EpisodeConfig, EpisodeRunner

MAX_THREADS = 4096


def run_episodes(runners: Sequence[EpisodeRunner], config: EpisodeConfig, sampler: Sampler, temperature: float) -> None:
    """Run the episodes to their end, with at most `rollout.concurrency` of them under way at once."""
    agents = [AgentRunner(each, new) for each in runners if isinstance(new := each.config.new_environment, Agent)]
    run_agents(agents, sampler, temperature, min(config.limits.concurrency, MAX_THREADS))
    runners = [each for each in runners if not isinstance(each.config.new_environment, Agent)]
    try:
        if is_concurrent(sampler):
            run_independently(runners, config, sampler, temperature)
            return
        for start in range(0, len(runners), size := config.limits.concurrency):
            run_in_lockstep(runners[start : start + size], config, sampler, temperature)
    finally:  # A Ctrl-C must not wait for the tools, nor leave their sandboxes behind.
        for runner in runners:
            runner.close()


def run_independently(
    runners: Sequence[EpisodeRunner], config: EpisodeConfig, sampler: Sampler, temperature: float
) -> None:
    """Give each episode a thread, and start the next one whenever an episode ends."""
    tokenizing, stopped = Lock(), Event()
    environments = Semaphore(config.limits.tool_concurrency if config.multi_turn else MAX_THREADS)

    def in_environment(method: Callable[[], None]) -> None:
        with environments:
            if not stopped.is_set():
                method()

    def run_one(runner: EpisodeRunner) -> None:
        try:
            in_environment(runner.start)
            while not stopped.is_set():
                with tokenizing:
                    request = runner.next_request()
                if not request:
                    break
                (completion,) = sampler.sample([request], request.max_tokens or 0, temperature)
                with tokenizing:
                    runner.record_turn(completion, sampler.version)
                in_environment(runner.step_environment)
            in_environment(runner.finish)
        except BaseException:
            stopped.set()
            raise
        finally:
            runner.close()

    # Its threads are daemons, unlike an executor's, so Ctrl-C does not wait for the replies.
    with ThreadPool(max(1, min(len(runners), config.limits.concurrency, MAX_THREADS))) as pool:
        try:
            pool.map(run_one, runners, chunksize=1)
        finally:
            stopped.set()


def run_in_lockstep(
    runners: Sequence[EpisodeRunner], config: EpisodeConfig, sampler: Sampler, temperature: float
) -> None:
    """Sample every next turn in one batch, and then let all the environments respond at once."""
    pool = ThreadPoolExecutor(config.limits.tool_concurrency, "whyrl-environment")

    def run_all(method: Callable[[EpisodeRunner], None], subset: Sequence[EpisodeRunner]) -> None:
        list((pool.map if config.multi_turn else map)(method, subset))

    try:
        run_all(EpisodeRunner.start, runners)
        while waiting := {runner: request for runner in runners if (request := runner.next_request())}:
            longest = max(request.max_tokens or 0 for request in waiting.values())
            completions = sampler.sample(list(waiting.values()), longest, temperature)
            for runner, completion in zip(waiting, completions, strict=True):
                runner.record_turn(completion, sampler.version)
            run_all(EpisodeRunner.step_environment, list(waiting))
        run_all(EpisodeRunner.finish, runners)
    finally:
        pool.shutdown(wait=False, cancel_futures=True)
