"""The grader `verifier` makes the verifier's score the main reward, for tasks that have no reference answer."""

from collections.abc import Collection, Mapping
from typing import Any

from whyrl.envs import Problem
from whyrl.recipe.sections import VERIFIER
from whyrl.rewards.adapters import last_reply
from whyrl.rewards.functions import BatchGrader, RewardResult, Rows, Transcript
from whyrl.rewards.math.extract import Truncated
from whyrl.trainer.rollout.episode import Episode, Stop
from whyrl.trainer.verifier.judge import Judge
from whyrl.trainer.verifier.rubric import reject_unread_rubrics, require_rubric_column


class JudgeGrader(BatchGrader):
    def __init__(self, judge: Judge) -> None:
        self.name, self.judge, self.identity = VERIFIER, judge, f"{VERIFIER}@{judge.identity}"

    def require_columns(self, columns: Collection[str]) -> None:
        require_rubric_column(self.judge.recipe.verifier, columns)
        reject_unread_rubrics(self.judge.recipe.verifier, columns)

    def __call__(self, rows: Rows, references: list[str | None], context: Mapping[str, Any]) -> list[RewardResult]:
        episodes = [as_episode({key: cells[row] for key, cells in rows.items()}) for row in range(len(references))]
        return [RewardResult(each.score, each.error) for each in self.judge(episodes, context.get("system_prompt"))]


def as_episode(row: dict[str, Any]) -> Episode:
    """Return what the verifier reads of an episode. All are in one group, so a text always gets the same score."""
    prompt, reply = row["prompts"], last_reply(row["completions"])
    messages = row["messages"] if isinstance(row.get("messages"), Transcript) else []
    examples = 0 if isinstance(prompt, str) else sum(message["role"] == "assistant" for message in prompt[:-1])
    turns = max(1, sum(message["role"] == "assistant" for message in messages) - examples)
    stop: Stop = "length" if isinstance(reply, Truncated) else "stop"
    return Episode(Problem("", prompt, None, row), 0, [], reply, stop, turns=[0] * turns, messages=messages)
