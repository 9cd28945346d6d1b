"""A verifiers environment as an agent: it owns the loop and the reward, and its policy is whyrl's endpoint."""

import asyncio
import atexit
import logging
from concurrent.futures import Future
from contextlib import AsyncExitStack, suppress
from dataclasses import replace
from typing import TYPE_CHECKING

import verifiers.v1 as vf
from verifiers.v1.clients import EvalClientConfig, ModelContext

from whyrl.envs.agent import Agent, AgentOutcome, run_on_loop
from whyrl.envs.endpoint.response import MODEL
from whyrl.envs.endpoint.server import KEY_HEADER
from whyrl.envs.environment import Unscored, as_score, to_json_types
from whyrl.envs.problems import Problem
from whyrl.envs.verifiers.chat_program import BUDGET_CODES
from whyrl.envs.verifiers.confinement import Permissions, permissions
from whyrl.envs.verifiers.runtime import Timeouts, timeouts
from whyrl.errors import InputError
from whyrl.files.masking import mask

if TYPE_CHECKING:
    from whyrl.envs.endpoint.session import Session

NO_KEY = "WHYRL_UNSET_KEY"  # verifiers sends the value of an environment variable as the key, so it gets an unset one.
STOP_SECONDS = 10.0


class VerifiersAgent(Agent):
    must_survive_dry_run = True

    def __init__(self, name: str, environment: vf.Env, allowed: Permissions, limits: Timeouts, scores: bool) -> None:
        self.name, self.environment, self.allowed, self.limits, self.scores = name, environment, allowed, limits, scores
        self.tasks: dict[str, vf.Task] = {}  # by the id of the problem
        self.serving: asyncio.Task[None] | None = None
        self.is_serving = asyncio.Event()
        # Faults are recorded with their episodes, and every budget's end would be logged as a failed call.
        logging.getLogger("verifiers").setLevel(logging.CRITICAL)

    def start(self, problem: Problem, session: "Session", seed: int) -> Future[AgentOutcome]:
        return run_on_loop(self.run(self.tasks[problem.id], session))

    async def run(self, task: vf.Task, session: "Session") -> AgentOutcome:
        permissions.set(Permissions([*self.allowed.addresses, session.base_url], self.allowed.host_tools))
        timeouts.set(replace(self.limits, on_command=session.allow_command))
        await self.wait_until_serving()
        client = EvalClientConfig(base_url=session.base_url, api_key_var=NO_KEY, headers={KEY_HEADER: session.key})
        episode = await self.environment.run_episode(task, ModelContext(MODEL, client, vf.SamplingConfig()))
        for error in (*episode.errors, *(each for trace in episode.traces if not trace.ok for each in trace.errors)):
            # A harness that dies of a budget's refusal scores 0. Any other fault is unscored, even at a budget's end.
            kind = RuntimeError if any(code in error.message for code in BUDGET_CODES) else Unscored
            raise kind(f"{error.type}: {' '.join(mask(error.message).split())[:400]}")
        own = [trace for trace in episode.traces if trace.agent.config.client == client]
        if len(own) != 1 or not own[0].agent.trainable:
            roles = ", ".join(trace.agent.name for trace in own) or "none"
            raise InputError(
                f"whyrl trains one run of one role in an episode, and these runs use the policy: {roles}. "
                "Give each other role a `client.base_url` and a `model` in `task.env_config`."
            )
        return self.as_outcome(own[0])

    def as_outcome(self, trace: vf.Trace) -> AgentOutcome:
        if trace.is_timeout and trace.stop_condition != "agent_timeout":
            raise Unscored(f"it stopped with {trace.stop_condition}")
        parts = {name: reward and reward.score for name, reward in trace.rewards.items()}
        is_scored = self.scores and bool(parts) and None not in parts.values()
        return AgentOutcome(
            as_score("reward", trace.reward) if is_scored else None,
            behaviours={name: as_score(name, value) for name, value in (trace.metrics | parts).items()},
            notes=to_json_types(trace.info),
        )

    async def wait_until_serving(self) -> None:
        """Start what the episodes share, such as tool servers, once. It lasts until the process exits."""
        if self.serving is None:
            self.serving = asyncio.create_task(self.serve())
            atexit.register(self.stop)
        await self.is_serving.wait()
        if self.serving.done():
            self.serving.result()

    async def serve(self) -> None:
        async with AsyncExitStack() as stack:
            try:
                await stack.enter_async_context(self.environment.serving())
            finally:
                self.is_serving.set()
            # A shared proxy would keep a client for each episode's key for ever. Without one, each episode has its own.
            self.environment._interception = None
            await asyncio.Future()

    def stop(self) -> None:
        async def cancel(task: asyncio.Task[None]) -> None:
            task.cancel()
            await asyncio.wait([task])

        if self.serving:
            with suppress(TimeoutError):
                run_on_loop(cancel(self.serving)).result(STOP_SECONDS)
