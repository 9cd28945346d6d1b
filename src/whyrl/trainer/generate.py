"""Training and evaluation both generate episodes and compute rewards with these functions."""

from whyrl.envs import Problem, final_reply
from whyrl.recipe.schema import Recipe
from whyrl.rewards.functions import Transcript
from whyrl.rewards.math.extract import Truncated
from whyrl.rewards.scoring import Scorer
from whyrl.trainer.inference.sampler import Sampler, keep_awake
from whyrl.trainer.inference.settings import with_settings
from whyrl.trainer.objectives.advantages import ZERO_VARIANCE_TOLERANCE, overlong_penalty
from whyrl.trainer.rollout.episode import Episode, trl_columns
from whyrl.trainer.rollout.runner import EpisodeRunner
from whyrl.trainer.rollout.scheduling import run_episodes
from whyrl.trainer.setup import RunSetup


def generate_episodes(
    setup: RunSetup, sampler: Sampler, problems: dict[int, Problem], samples: int, temperature: float, purpose: str
) -> list[Episode]:
    """Generate `samples` episodes for each group's problem. `purpose` gives each use its own random numbers."""
    sources = {name: setup.for_source(name) for name in dict.fromkeys(each.source for each in problems.values())}
    configs = {name: own.episode_config for name, own in sources.items()}
    runners = [
        EpisodeRunner(configs[problem.source], problem, group, (setup.recipe.seed, purpose, group, n))
        for group, problem in problems.items()
        for n in range(samples)
    ]
    by_environment: dict[str, list[EpisodeRunner]] = {}  # Sources with the same environment are sampled together.
    for runner in runners:
        by_environment.setdefault(sources[runner.episode.problem.source].recipe.task.env, []).append(runner)
    with keep_awake(sampler):
        for alike in by_environment.values():
            run_episodes(alike, alike[0].config, with_settings(sampler, setup.recipe, purpose == "eval"), temperature)
    return [runner.episode for runner in runners]


def compute_rewards(setup: RunSetup, episodes: list[Episode], auxiliary: bool, scorer: Scorer | None = None) -> None:
    """Set each episode's reward. An evaluation leaves out the `auxiliary` rewards, and may bring its own `scorer`."""
    for name in dict.fromkeys(episode.problem.source for episode in episodes):
        own = [episode for episode in episodes if episode.problem.source == name]
        compute_source_rewards(setup.for_source(name), own, auxiliary, scorer)


def compute_source_rewards(setup: RunSetup, episodes: list[Episode], auxiliary: bool, scorer: Scorer | None) -> None:
    gradable = [episode for episode in episodes if episode.stop != "fault"]
    problems, weighted = [episode.problem for episode in gradable], setup.recipe.reward.weights if auxiliary else {}
    columns = {name: [problem.columns.get(name) for problem in problems] for name in episodes[0].problem.columns}
    if setup.recipe.task.multi_turn:
        columns |= trl_columns(gradable) if setup.env_info.columns else {}
        columns["messages"] = [Transcript(episode.messages) for episode in gradable]
    scores = (scorer or setup.scorer).score(
        [problem.prompt for problem in problems],
        [graded_text(episode) for episode in gradable],
        [episode.written for episode in gradable],
        [problem.answer for problem in problems],
        columns,
        auxiliary=auxiliary,
        measured=[
            e.rewards | {name: e.behaviours[name] for name in weighted if name in e.behaviours} for e in gradable
        ],
        system_prompt=setup.recipe.task.system_prompt,
    )
    for episode, score in zip(gradable, scores, strict=True):
        episode.reward, episode.rewards = score.reward, dict(score.components)
        episode.error, episode.extra = score.error, episode.extra | score.extra
    if auxiliary and (setup.env_info.has_turn_rewards or any(any(episode.turn_rewards) for episode in gradable)):
        add_turn_rewards(gradable)


def graded_text(episode: Episode) -> str:
    """Return the text that the reward sees, as a `Truncated` string if it reached the length cap."""
    if episode.agent_answer is not None:
        return episode.agent_answer
    if episode.messages:
        return final_reply(episode.messages)
    return Truncated(episode.completion) if episode.truncated else episode.completion


def add_turn_rewards(episodes: list[Episode]) -> None:
    """Add the per-turn rewards. The environment has verified that progress, so they are not gated on correctness."""
    for episode in episodes:
        episode.rewards["turns"] = total = sum(episode.turn_rewards)
        if episode.reward is not None:
            episode.reward += total


def add_overlong_penalty(episodes: list[Episode], recipe: Recipe) -> None:
    buffer, penalty = recipe.algorithm.overlong_buffer, recipe.algorithm.overlong_penalty
    for episode in episodes:
        episode.rewards["overlong"] = cost = overlong_penalty(
            episode.length, recipe.rollout.max_tokens, buffer, penalty
        )
        if episode.reward is not None:
            episode.reward += cost


def has_reward_variance(group: list[Episode]) -> bool:
    """Return whether correctness varies in the group. One that varies only in length would teach only brevity."""
    scores = [episode.rewards["correct"] or 0.0 for episode in group if episode.reward is not None]
    return bool(scores) and max(scores) - min(scores) > ZERO_VARIANCE_TOLERANCE
