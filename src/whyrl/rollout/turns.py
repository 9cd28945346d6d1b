"""Play episodes side by side: the sampler writes everybody's next turn, then all the environments answer at once."""

from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor

from whyrl.rollout.agent import Agent, Rules
from whyrl.rollout.sampler import Sampler


def play_out(agents: Sequence[Agent], rules: Rules, sampler: Sampler, temperature: float) -> None:
    pool = ThreadPoolExecutor(rules.limits.tool_concurrency, "whyrl-environment")

    def each(work: Callable[[Agent], None], among: Sequence[Agent]) -> None:
        list((pool.map if rules.multi_turn else map)(work, among))

    try:
        each(Agent.begin, agents)
        while waiting := {agent: request for agent in agents if (request := agent.request())}:
            longest = max(request.room or 0 for request in waiting.values())
            completions = sampler.sample(list(waiting.values()), longest, temperature)
            for agent, completion in zip(waiting, completions, strict=True):
                agent.hear(completion, sampler.version)
            each(Agent.act, list(waiting))
        each(Agent.conclude, agents)
    finally:  # a Ctrl-C must not wait for the tools, nor leave their sandboxes behind
        pool.shutdown(wait=False, cancel_futures=True)
        for agent in agents:
            agent.close()
