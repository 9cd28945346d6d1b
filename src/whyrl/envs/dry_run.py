"""Try an environment once, with no model, so that its mistakes surface before any weights load."""

import inspect
from collections.abc import Callable
from contextlib import suppress
from copy import deepcopy
from dataclasses import dataclass, field
from threading import Event

from whyrl.envs import Environment, Problem, Unscored
from whyrl.envs.agent import MAX_REFUSALS, Agent, AgentOutcome, AgentRun, hung_message
from whyrl.envs.endpoint.request import Refusal
from whyrl.envs.endpoint.response import Choice, Reply
from whyrl.envs.environment import EnvFactory, as_behaviours, as_notes, as_opening, as_response, as_score
from whyrl.envs.tools import Schema
from whyrl.envs.trl import TrlEnvironment, new_toolbox
from whyrl.errors import InputError
from whyrl.files.user_code import describe
from whyrl.recipe.schema import Recipe

METHODS = [name for name in vars(Environment) if not name.startswith("_")]
INIT_HINT = "Write `def __init__(self, problem):`, and begin it with `super().__init__(problem)`."


@dataclass(frozen=True)
class EnvInfo:
    tools: list[Schema] = field(default_factory=list)
    behaviours: list[str] = field(default_factory=list)
    idle_reward: float | None = None  # An agent that does nothing and says nothing gets this reward.
    has_turn_rewards: bool = False  # If so, a step with no turn reward logs 0 rather than a gap.
    columns: tuple[str, ...] = ()  # Reward functions may take these further arguments.


def dry_run(recipe: Recipe, factory: EnvFactory, problem: Problem) -> EnvInfo:
    """Check the environment on one problem, and return what the trainer needs to know about it."""
    try:
        if isinstance(factory.new, Agent):
            return run_idle_agent(recipe, factory.new, problem)
        environment = new_environment(factory.new, problem)
        try:
            return run_idle_episode(recipe, environment)
        finally:
            environment.close()
    except (InputError, Unscored) as error:
        raise InputError(f"task.env fails on {problem.place}: {error}") from error
    except (Exception, SystemExit) as error:
        raise InputError(
            f"task.env fails on {problem.place}: {describe(error)}. "
            "It was tried with an empty reply and no call, which a model may give too."
        ) from error


def new_environment(new: Callable[[Problem], Environment], problem: Problem) -> Environment:
    if not accepts_arguments(new, problem):
        raise InputError(f"Its `__init__` must take the problem, and nothing else. {INIT_HINT}")
    environment = new(deepcopy(problem))
    if not hasattr(environment, "problem"):
        raise InputError(f"It has no `self.problem`. {INIT_HINT}")
    for name in METHODS:
        if not callable(method := getattr(environment, name)):
            raise InputError(
                f"Its `{name}` is of type {type(method).__name__}, and must be a method. "
                f"Return the value from `def {name}`, or give your attribute another name."
            )
        if inspect.iscoroutinefunction(method):
            raise InputError(f"Its `{name}` is async, but only tools may be. Remove `async`, and use `asyncio.run`.")
        arguments = list(inspect.signature(getattr(Environment, name)).parameters)
        if not accepts_arguments(method, *arguments[1:]):
            raise InputError(
                f"Its `{name}` takes the wrong arguments. Write `def {name}({', '.join(arguments)}):`, "
                "or give your method another name."
            )
    if callable(getattr(environment, "behaviors", None)) and not overrides(environment, "behaviours"):
        raise InputError("Its `behaviors` would never be called. Spell it `behaviours`.")
    return environment


def accepts_arguments(function: Callable[..., object], *arguments: object) -> bool:
    try:
        inspect.signature(function).bind(*arguments)
    except TypeError:
        return False
    return True


def overrides(environment: Environment, method: str) -> bool:
    return getattr(type(environment), method) is not getattr(Environment, method)


def run_idle_episode(recipe: Recipe, environment: Environment) -> EnvInfo:
    """Call every method in an episode's order, with an empty reply."""
    method, has_reward = "reward", overrides(environment, "reward")
    if isinstance(environment, TrlEnvironment):
        method, has_reward = "get_reward", environment.has_reward
    if (needs_reward := recipe.reward.correctness == "env") and not has_reward:
        raise InputError(f"It has no `{method}` method. Add one, or name a grader in `reward.correctness`.")
    if has_reward and not needs_reward:
        raise InputError(f'It has a `{method}` method, which would have no effect. Set `reward.correctness = "env"`.')
    toolbox = new_toolbox(environment, recipe.rollout.tool_timeout, recipe.rollout.max_tool_chars)
    messages, reward = [*as_opening(environment.start()), {"role": "assistant", "content": ""}], None
    with suppress(Unscored):  # Only this problem is at fault, and the others may be fine.
        messages += (responses := as_response(environment.respond(deepcopy(messages))))
        as_score("turn_reward", environment.turn_reward(deepcopy(messages)))
        if responses:
            environment.is_done(deepcopy(messages))
        reward = as_score("reward", environment.reward(deepcopy(messages))) if has_reward else None
        as_score("partial_credit", environment.partial_credit(deepcopy(messages)))
    behaviours = as_behaviours(environment.behaviours(messages))
    as_notes(getattr(environment, "notes", {}))
    has_turn_rewards = overrides(environment, "turn_reward") or overrides(environment, "partial_credit")
    columns = ("environments",) if isinstance(environment, TrlEnvironment) else ()
    return EnvInfo(toolbox.schemas, list(behaviours), reward, has_turn_rewards, columns)


def run_idle_agent(recipe: Recipe, agent: Agent, problem: Problem) -> EnvInfo:
    """Answer each of an agent's calls with an empty reply, up to the limit on turns."""
    changed, timeout, max_turns = Event(), recipe.reward.function_timeout, recipe.rollout.max_turns
    run = AgentRun(agent, problem, 0, None, changed.set)
    calls = run.session.calls
    try:
        while not run.outcome.done() and len(calls) < max_turns + MAX_REFUSALS:
            if run.is_hung(timeout):
                raise InputError(f"`{agent.name}` hangs: {hung_message(timeout)}.")
            changed.wait(0.1)
            changed.clear()
            for call in run.session.take_calls():
                if (n := call.request.n) > max_turns:
                    raise InputError(f"It asks for {n} choices, and each is a turn. Raise `rollout.max_turns`.")
                reply = Reply([Choice({"role": "assistant", "content": ""})] * n)
                over = Refusal("The episode has used up `rollout.max_turns`.", "max_turns_exceeded")
                run.answer(call, reply if calls.index(call) < max_turns else over)
        error = run.outcome.exception() if run.outcome.done() else None
        outcome = run.outcome.result() if run.outcome.done() and not error else AgentOutcome()
    finally:
        run.close()
    if run.session.refusal and (error or not calls):
        raise InputError(f"The endpoint refuses a call of `{agent.name}`: {run.session.refusal}")
    if error and (not calls or agent.must_survive_dry_run or isinstance(error, InputError)):
        reason = str(error) if isinstance(error, InputError | Unscored) else describe(error)
        raise InputError(f"`{agent.name}`: {reason}")
    if not calls:
        raise InputError(f"`{agent.name}` never calls the policy. Use the `client`, or the address, that it is given.")
    behaviours = [*Environment(problem).behaviours([]), *outcome.behaviours]
    return EnvInfo(calls[0].request.tools, list(dict.fromkeys(behaviours)), outcome.reward)
