"""Turn logged episodes into the miner's rollouts: all of them for an audit, or a fixed amount for a run in progress."""

import json
from collections.abc import Iterable, Iterator
from dataclasses import replace
from itertools import islice

from whyrl.doctor import catalogue
from whyrl.doctor.audit.episodes import EpisodeReader, Logged
from whyrl.doctor.detectors.patterns import SYMPTOM, report_patterns
from whyrl.doctor.diagnosis import Cause, Finding
from whyrl.doctor.logs.rollout_records.messages import to_text
from whyrl.doctor.mining.miner import mine
from whyrl.doctor.mining.results import Mined
from whyrl.doctor.mining.rollouts import QUICK, GroupSampler, Rollout

LIVE_STEPS = 40  # A run in progress is mined from the first groups of this many of its steps.


def sampled_into(sampler: GroupSampler, episodes: Iterable[Logged]) -> Iterator[Logged]:
    """Yield the episodes, and offer each to the sampler on the way, so that the log is read only once."""
    for episode in episodes:
        if sampler.wants(episode.line.step, _group_of(episode)):
            sampler.add(to_rollout(episode))
        yield episode


def is_mining_due(step: int) -> bool:
    """Return whether to mine a run in progress now: every 10 steps at first, and later every 50."""
    return step > 0 and step % (10 if step <= 100 else 50) == 0


def find_patterns_so_far(reader: EpisodeReader, step: int) -> list[Finding]:
    """Return any warning about the steps up to `step`, with the catalogue's advice."""
    entry = catalogue.entry(SYMPTOM)
    cause = Cause(entry.causes[0], "", entry.check, entry.fix)
    return [replace(finding, causes=[cause]) for finding in report_patterns(mine_so_far(reader, step).learned)]


def mine_so_far(reader: EpisodeReader, step: int) -> Mined:
    """Mine the steps up to `step`. The result depends only on their files, and the work does not grow with them."""
    reader, sampler = reader.thinned(step, LIVE_STEPS), GroupSampler(QUICK)
    for logged in reader.files:
        sampler.extend(_first_groups(reader.read(logged), len(reader.files)))
    return mine(sampler)


def _first_groups(episodes: Iterator[Logged], steps: int) -> Iterator[Rollout]:
    """Yield whole groups until they have used one step's part of the budget. whyrl and TRL keep a group together."""
    characters, latest = 0, None
    for count, rollout in enumerate(map(to_rollout, islice(episodes, QUICK.episodes))):
        if rollout.group != latest and (count * steps >= QUICK.episodes or characters * steps >= QUICK.characters):
            return
        characters, latest = characters + len(rollout.text), rollout.group
        yield rollout


def to_rollout(episode: Logged) -> Rollout:
    line = episode.line
    return Rollout(
        step=line.step,
        group=_group_of(episode),
        prompt="\n".join(to_text(message.get("content")) for message in episode.messages[: episode.opening]),
        text=" ".join(_written(episode)),
        reward=line.reward,
        components=tuple((name, value) for name, value in line.rewards.items() if value is not None),
        advantage=line.advantage,
        score=episode.score,
        answer=str(line.answer) if isinstance(line.answer, str | int | float) else None,
        tools=tuple(call.name for call in episode.calls),
        address=episode.address,
    )


def _group_of(episode: Logged) -> int | str:
    return next((key for key in (episode.line.group, episode.line.id) if key is not None), "")


def _written(episode: Logged) -> Iterator[str]:
    """Yield what the model wrote: its replies and the arguments of its calls, but never a tool's result."""
    for message in episode.messages[episode.opening :]:
        if message["role"] == "assistant":
            yield from filter(None, [to_text(message.get("content"))])
            for call in message.get("tool_calls") or ():
                arguments = call["function"].get("arguments")
                for value in arguments.values() if isinstance(arguments, dict) else [arguments]:
                    yield value if isinstance(value, str) else json.dumps(value, ensure_ascii=False, default=str)
