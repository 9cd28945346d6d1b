"""An episode laid out turn by turn, for the terminal and the page alike."""

import json
from dataclasses import dataclass, field
from typing import Any

from whyrl.doctor.audit.episodes import Logged
from whyrl.doctor.report import summary

STOPS = {
    "stop": "ended by itself",
    "length": "ran out of tokens",
    "context": "ran out of context",
    "turns": "ran out of turns",
    "fault": "the environment failed",
}
DIFF_MARKS = {"+++": "file", "---": "file", "diff ": "file", "@@": "hunk", "+": "added", "-": "removed"}


@dataclass(frozen=True)
class TranscriptEntry:
    kind: str  # system, user, model, call, result or error
    text: str
    label: str = ""  # a call's tool; an error's kind


@dataclass(frozen=True)
class Turn:
    number: int  # from 1; 0 is the opening
    entries: list[TranscriptEntry] = field(default_factory=list)
    verifier: float | None = None
    reward: float | None = None
    went_wrong: bool = False  # says the verifier


def turns(episode: Logged) -> list[Turn]:
    """A turn of the model's has the answers that it got."""
    scores, rewards = (dict(enumerate(each or (), 1)) for each in (episode.verifier.turns, episode.line.turn_rewards))
    made = [Turn(0)]
    for index, message in enumerate(episode.messages):
        if index >= episode.opening and message["role"] == "assistant":
            number = len(made)
            made.append(
                Turn(number, [], scores.get(number), rewards.get(number), episode.verifier.wrong_turn == number)
            )
        made[-1].entries.extend(_entries(message))
    return made


def abridged(whole: list[Turn], most: int) -> list[Turn | int]:
    """Both ends, and the turn that went wrong. A number stands for so many turns left out."""
    shown: list[Turn | int] = []
    for turn in whole:
        if turn.went_wrong or not most // 2 < turn.number < len(whole) - most // 2:
            shown.append(turn)
        elif isinstance(shown[-1], int):
            shown[-1] += 1
        else:
            shown.append(1)
    return shown


def _entries(message: dict[str, Any]) -> list[TranscriptEntry]:
    role, text = message["role"], message["content"]
    if role == "tool":
        return [
            TranscriptEntry("error", text, str(message["error"]))
            if message.get("error")
            else TranscriptEntry("result", text)
        ]
    asked = [call["function"] for call in message.get("tool_calls", ())]
    said = TranscriptEntry({"assistant": "model", "developer": "system"}.get(role, role), text)
    return [said] * bool(text or not asked) + [
        TranscriptEntry("call", _spelt(call["arguments"]), call["name"]) for call in asked
    ]


def _spelt(arguments: dict[str, Any]) -> str:
    """A lone text, such as a command, is easier to read without JSON's escapes."""
    values = list(arguments.values())
    return values[0] if len(values) == 1 and isinstance(values[0], str) else json.dumps(arguments, ensure_ascii=False)


def facts(episode: Logged) -> list[str]:
    """How it was scored, and how it ended."""
    line = episode.line
    parts = {name: value for name, value in line.rewards.items() if name not in line.behaviours}
    numbers = {"reward": line.reward, "score": line.score, **parts, "verifier": episode.verifier.score}
    if parts == {"correct": line.reward}:
        del numbers["correct"]
    told = [f"{name} {summary.number(value)}" for name, value in numbers.items() if value is not None]
    told += [STOPS.get(episode.stop, episode.stop)] * (episode.stop != "stop")
    return told + [f"reference {summary.abridge(str(line.answer), 80)}"] * (line.answer not in (None, ""))


def behaviours(episode: Logged) -> list[str]:
    return [f"{name} {summary.number(value)}" for name, value in episode.line.behaviours.items() if value is not None]


def patch(episode: Logged) -> str | None:
    """Empty if it changed nothing; None if its environment has no patches."""
    text = episode.line.extra.get("patch")
    return text if isinstance(text, str) else None


def diff_lines(text: str) -> list[tuple[str, str]]:
    """Each line with its kind: file, hunk, added, removed, or none."""
    lines = text.removesuffix("\n").split("\n")
    return [(next((kind for mark, kind in DIFF_MARKS.items() if row.startswith(mark)), ""), row) for row in lines]
