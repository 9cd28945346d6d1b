"""These free checks need a whyrl run's own reward function and data, as well as its stored rollouts."""

from collections.abc import Iterator
from typing import Any

from whyrl.doctor.experiment.reward_checks import EXAMPLES, MIN_SAMPLES, Check, check_rescoring
from whyrl.envs import Problem, final_reply
from whyrl.envs.agent import Agent
from whyrl.formatting import quote
from whyrl.rewards.math.extract import Truncated
from whyrl.rewards.reference_match import match_reference, reference_labels
from whyrl.rewards.scoring import CORRECT
from whyrl.runs.folder import RunFolder, read_lines
from whyrl.trainer.generate import compute_rewards
from whyrl.trainer.rollout.episode import Episode, Segment
from whyrl.trainer.setup import RunSetup

RESCORED, ALIGNED = 128, 256  # Each check reads at most this many completions.


def read_rollouts(run: RunFolder, steps: list[int], limit: int) -> list[dict[str, Any]]:
    rows: list[dict[str, Any]] = []
    for step in steps:
        rows += [row for row in read_lines(run.rollouts(step)) if row["stop"] != "fault"]
        if len(rows) >= limit:
            break
    return rows[:limit]


def key_of(setup: RunSetup, row: dict[str, Any]) -> tuple[str, str]:
    """Return the source and the id of a rollout's problem. An id is unique only within its source."""
    return row.get("source", "") if setup.mixture else "", row["id"]


def agent_answer(setup: RunSetup, row: dict[str, Any]) -> str | None:
    """Return what an agent that owns its loop answered, which a rollout stores as its completion."""
    if not isinstance(setup.for_source(key_of(setup, row)[0]).env_factory.new, Agent):
        return None
    is_last_reply = row["completion"] == final_reply(row.get("messages", []))
    return (
        Truncated(row["completion"])
        if row["stop"] in ("length", "context") and not is_last_reply
        else row["completion"]
    )


def score_twice(run: RunFolder, setup: RunSetup) -> Iterator[Check]:
    """Score the latest completions twice, in opposite orders. An environment's own reward cannot be called again."""
    steps, problems = run.steps("rollouts"), {(problem.source, problem.id): problem for problem in setup.problems}
    # Nor can a function that may read the instances of a TRL environment, which are gone.
    repeatable = {name for name, part in setup.parts().items() if part.scorer.correctness and not part.env_info.columns}
    rows = [row for row in read_rollouts(run, steps[::-1], RESCORED) if key_of(setup, row) in problems]
    if not (rows := [row for row in rows if key_of(setup, row)[0] in repeatable]):
        return

    def score(ordered: list[dict[str, Any]]) -> list[float | None]:
        episodes = [
            Episode(
                problems[key_of(setup, row)],
                row["group"],
                [Segment(each["ids"], list(map(bool, each["mask"]))) for each in row["segments"]],
                row["completion"],
                row["stop"],
                messages=row.get("messages", []),
                agent_answer=agent_answer(setup, row),
            )
            for row in ordered
        ]
        compute_rewards(setup, episodes, auxiliary=False)
        return [episode.rewards.get(CORRECT) for episode in episodes]

    setup.set_reward_state(steps[-1] - 1, 0)
    yield check_rescoring([row["completion"] for row in rows], score(rows), score(rows[::-1])[::-1])


def check_row_alignment(run: RunFolder, setup: RunSetup) -> Iterator[Check]:
    """See whether the first completions answer the reference of a neighbouring row more often than their own."""
    rows = [row for row in read_rollouts(run, run.steps("rollouts"), ALIGNED * len(setup.weights)) if row["answer"]]
    for name in setup.weights:
        yield from check_source_alignment(
            setup.problems_of(name), [row for row in rows if key_of(setup, row)[0] == name]
        )


def check_source_alignment(problems: list[Problem], rows: list[dict[str, Any]]) -> Iterator[Check]:
    places = {problem.id: place for place, problem in enumerate(problems)}
    rows = [row for row in rows if row["id"] in places]
    labels = reference_labels(problem.answer for problem in problems)

    def matching(offset: int) -> list[dict[str, Any]]:
        references = (problems[(places[row["id"]] + offset) % len(problems)].answer for row in rows)
        return [
            row for row, each in zip(rows, references, strict=True) if match_reference(row["completion"], each, labels)
        ]

    def describe(row: dict[str, Any]) -> str:
        return f"{problems[places[row['id']]].place}, reference {quote(row['answer'])}: {quote(row['completion'])}"

    own = matching(0)
    for offset, neighbour in ((1, "next"), (-1, "previous")):
        found = matching(offset)
        if len(found) >= max(MIN_SAMPLES, 3 * len(own)):
            evidence = (
                f"{len(found)} of the first {len(rows)} completions give the {neighbour} row's reference, "
                f"and {len(own)} their own."
            )
            distinct = list({row["id"]: row for row in found}.values())
            yield Check("rows", evidence, "bad-reference", examples=list(map(describe, distinct[:EXAMPLES])))
