"""Agents call the policy when they please. This decides when their calls are sampled, so that timing changes nothing.

With the local sampler, a batch holds the next call of every episode, as in `scheduling.py`. That no longer names one
batch once an agent has calls under way in parallel, so from then on each of its calls is sampled on its own.
"""

import time
from collections.abc import Sequence
from itertools import islice
from multiprocessing.pool import ThreadPool
from threading import Event, Lock

from whyrl.trainer.inference.sampler import Sampler, is_concurrent
from whyrl.trainer.rollout.agent_runner import AgentRunner, SampledCall

POLL = 0.1  # seconds between looks for a hung agent
# Calls are taken to be made together unless the process is idle for QUIET_TICKS ticks between them. Ticks are counted
# rather than seconds, since a busy machine delays the agents too.
TICK, QUIET_TICKS, MAX_TICKS = 0.005, 6, 200


def run_agents(runners: Sequence[AgentRunner], sampler: Sampler, temperature: float, concurrency: int) -> None:
    try:
        if runners and is_concurrent(sampler):
            run_agents_independently(runners, sampler, temperature, min(len(runners), concurrency))
            return
        for start in range(0, len(runners), concurrency):
            run_agents_in_lockstep(runners[start : start + concurrency], sampler, temperature)
    finally:  # A Ctrl-C stops the agents, and does not wait for them.
        for runner in runners:
            runner.close()


def run_agents_in_lockstep(runners: Sequence[AgentRunner], sampler: Sampler, temperature: float) -> None:
    changed = Event()
    for runner in runners:
        runner.start(changed.set)
    while running := wait_for_calls(runners, changed, MAX_TICKS):
        shared, alone = [], []
        for runner in running:
            was_parallel = runner.is_parallel
            calls = [(runner, call) for call in runner.take_calls()]
            if was_parallel:
                alone += [[each] for each in calls]
            else:
                shared += calls
        for batch in filter(None, [shared, *alone]):
            sample(batch, sampler, temperature, Lock())


def run_agents_independently(
    runners: Sequence[AgentRunner], sampler: Sampler, temperature: float, threads: int
) -> None:
    """Give each episode a thread, since the sampler is a server that makes its own batches."""
    tokenizing, stopped = Lock(), Event()

    def run_one(runner: AgentRunner) -> None:
        changed = Event()
        try:
            if not stopped.is_set():
                runner.start(changed.set)
            # The trainer may be at work in this process, which is then never idle.
            while not stopped.is_set() and wait_for_calls([runner], changed, QUIET_TICKS):
                with tokenizing:
                    batch = [(runner, call) for call in runner.take_calls()]
                if batch:
                    sample(batch, sampler, temperature, tokenizing)
        except BaseException:
            stopped.set()
            raise
        finally:
            runner.close()

    with ThreadPool(threads) as pool:  # Its threads are daemons, so Ctrl-C does not wait for the replies.
        try:
            pool.map(run_one, runners, chunksize=1)
        finally:
            stopped.set()


def wait_for_calls(runners: Sequence[AgentRunner], changed: Event, max_ticks: int) -> list[AgentRunner]:
    """Wait until each episode has either ended or made its next calls. Finish the former, and return the latter."""
    while True:
        changed.clear()
        if all(runner.has_waiting_calls or runner.has_ended for runner in runners):
            break
        changed.wait(POLL)
    if any(runner.has_waiting_calls for runner in runners):
        wait_until_quiet(changed, max_ticks)
    for runner in runners:
        if runner.has_ended:
            runner.finish()
    return [runner for runner in runners if runner.run]


def wait_until_quiet(changed: Event, max_ticks: int) -> None:
    """Wait for the rest of any calls that were made together. Each call that arrives allows `max_ticks` more."""
    quiet = ticks = 0
    while quiet < QUIET_TICKS and ticks < max_ticks:
        used = time.process_time()
        if changed.wait(TICK):
            changed.clear()
            quiet = ticks = 0
        else:
            quiet, ticks = quiet + 1 if time.process_time() - used < TICK / 5 else 0, ticks + 1


def sample(
    batch: list[tuple[AgentRunner, SampledCall]], sampler: Sampler, temperature: float, tokenizing: Lock
) -> None:
    requests = [request for _, call in batch for request in call.requests]
    completions = iter(sampler.sample(requests, max(request.max_tokens or 0 for request in requests), temperature))
    for runner, _ in batch:
        runner.is_parallel |= runner.has_waiting_calls  # It made another call without waiting for this reply.
    with tokenizing:
        for runner, call in batch:
            runner.record(call, list(islice(completions, len(call.requests))), sampler.version)
