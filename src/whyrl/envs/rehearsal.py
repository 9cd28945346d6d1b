"""Try an environment once, with no model, so that its mistakes surface before any weights load."""

from dataclasses import dataclass, field

from whyrl.envs.cells import as_messages
from whyrl.envs.environment import Environment, Unscored
from whyrl.envs.gym import Gym
from whyrl.envs.problems import Problem
from whyrl.envs.tools import Schema, Toolbox
from whyrl.errors import InputError
from whyrl.recipe.schema import Recipe
from whyrl.rewards.loading import describe


@dataclass(frozen=True)
class Rehearsal:
    tools: list[Schema] = field(default_factory=list)
    behaviours: list[str] = field(default_factory=list)
    idle_reward: float | None = None  # for an agent that does nothing and says nothing


def rehearse(recipe: Recipe, gym: Gym, problem: Problem) -> Rehearsal:
    try:
        environment = gym.new(problem)
        try:
            return idle_episode(recipe, environment)
        finally:
            environment.close()
    except (Exception, SystemExit) as error:
        reason = str(error) if isinstance(error, InputError | Unscored) else describe(error)
        raise InputError(f"task.env fails on {problem.place}: {reason}") from error


def idle_episode(recipe: Recipe, environment: Environment) -> Rehearsal:
    scores, is_asked = type(environment).reward is not Environment.reward, recipe.reward.correctness == "env"
    if is_asked and not scores:
        raise InputError("It has no `reward` method. Add one, or name a grader in `reward.correctness`.")
    if scores and not is_asked:
        raise InputError('It has a `reward` method, which would have no effect. Set `reward.correctness = "env"`.')
    toolbox = Toolbox(environment.tools(), recipe.rollout.tool_timeout, recipe.rollout.max_tool_chars)
    messages = [*as_messages(environment.start(), "user"), {"role": "assistant", "content": ""}]
    try:
        reward = environment.reward(messages) if scores else None
    except Unscored:  # that is this problem's fault; the others may be fine
        return Rehearsal(toolbox.schemas, list(environment.behaviours(messages)))
    if reward is not None and not hasattr(reward, "__float__"):
        raise InputError(f"Its `reward` returned {reward!r:.60}. Return a number, or None.")
    return Rehearsal(toolbox.schemas, list(environment.behaviours(messages)), reward)
