"""What became of the samples' tool calls. A tool's error goes only to the model, so nothing else would show it."""

from collections.abc import Iterator, Sequence

from whyrl.doctor.diagnosis import Finding
from whyrl.doctor.wording import counted
from whyrl.envs.transcript import Call, calls, opening_length
from whyrl.rollout.episode import Episode
from whyrl.training.preflight.findings import found

MOSTLY = 0.8  # a sound tool may well refuse half of what an untrained model asks of it


def broken_tools(episodes: Sequence[Episode]) -> Iterator[Finding]:
    made = [call for episode in episodes for call in valid_calls(episode)]
    for name in dict.fromkeys(call.name for call in made):
        own = [call for call in made if call.name == name]
        if len(errors := [call.result for call in own if call.error]) >= MOSTLY * len(own):
            evidence = f"`{name}` raised or timed out in {len(errors)} of {counted(len(own), 'valid call')}."
            yield found("broken-tool", "warning", evidence, dict.fromkeys(errors))


def tool_use(episodes: Sequence[Episode]) -> str:
    """A sentence to append to the evidence of a task that is too hard; empty if there are no tools."""
    if not any(episode.tools for episode in episodes):
        return ""
    calling = sum(bool(valid_calls(episode)) for episode in episodes)
    return f" {calling} of {counted(len(episodes), 'episode')} made a valid tool call."


def valid_calls(episode: Episode) -> list[Call]:
    own = episode.messages[opening_length(episode.messages, len(episode.turns)) :]
    return [call for call in calls(own) if call.error != "invalid"]
