"""An episode is laid out turn by turn here, for both the terminal and the HTML page."""

import json
from dataclasses import dataclass, field
from typing import Any

from whyrl.doctor.audit.episodes import Logged
from whyrl.formatting import abridge, number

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
    label: str = ""  # the tool of a call, or the kind of an error


@dataclass(frozen=True)
class Turn:
    number: int  # from 1; turn 0 is the prompt
    entries: list[TranscriptEntry] = field(default_factory=list)
    verifier: float | None = None
    reward: float | None = None
    went_wrong: bool = False  # according to the verifier


def split_turns(episode: Logged) -> list[Turn]:
    """Split an episode into turns. Each holds one message of the model's and the replies to it."""
    scores, rewards = (dict(enumerate(each or (), 1)) for each in (episode.verifier.turns, episode.line.turn_rewards))
    result = [Turn(0)]
    for index, message in enumerate(episode.messages):
        if index >= episode.opening and message["role"] == "assistant":
            turn = len(result)
            result.append(Turn(turn, [], scores.get(turn), rewards.get(turn), episode.verifier.wrong_turn == turn))
        result[-1].entries.extend(_message_entries(message))
    return result


def abridge_turns(all_turns: list[Turn], limit: int) -> list[Turn | int]:
    """Keep about `limit` turns at both ends, and the turn that went wrong. An integer counts the turns left out."""
    shown: list[Turn | int] = []
    for turn in all_turns:
        if turn.went_wrong or not limit // 2 < turn.number < len(all_turns) - limit // 2:
            shown.append(turn)
        elif isinstance(shown[-1], int):
            shown[-1] += 1
        else:
            shown.append(1)
    return shown


def _message_entries(message: dict[str, Any]) -> list[TranscriptEntry]:
    role, text = message["role"], message["content"]
    if role == "tool":
        error = message.get("error")
        return [TranscriptEntry("error", text, str(error)) if error else TranscriptEntry("result", text)]
    functions = [call["function"] for call in message.get("tool_calls", ())]
    calls = [TranscriptEntry("call", _format_arguments(each["arguments"]), each["name"]) for each in functions]
    spoken = TranscriptEntry({"assistant": "model", "developer": "system"}.get(role, role), text)
    return [spoken, *calls] if text or not calls else calls


def _format_arguments(arguments: dict[str, Any]) -> str:
    """Return a call's arguments as JSON, or bare if there is a single string, which reads better unescaped."""
    values = list(arguments.values())
    return values[0] if len(values) == 1 and isinstance(values[0], str) else json.dumps(arguments, ensure_ascii=False)


def describe_result(episode: Logged) -> list[str]:
    """Return short phrases that say how the episode was scored and how it ended."""
    line = episode.line
    parts = {name: value for name, value in line.rewards.items() if name not in line.behaviours}
    numbers = {"reward": line.reward, "score": line.score, **parts, "verifier": episode.verifier.score}
    if parts == {"correct": line.reward}:
        del numbers["correct"]
    phrases = [f"{name} {number(value)}" for name, value in numbers.items() if value is not None]
    phrases += [STOPS.get(episode.stop, episode.stop)] * (episode.stop != "stop")
    return phrases + [f"reference {abridge(str(line.answer), 80)}"] * (line.answer not in (None, ""))


def describe_behaviours(episode: Logged) -> list[str]:
    return [f"{name} {number(value)}" for name, value in episode.line.behaviours.items() if value is not None]


def find_patch(episode: Logged) -> str | None:
    """Return the episode's patch, which is empty if it changed nothing, or None if its environment has no patches."""
    text = episode.line.extra.get("patch")
    return text if isinstance(text, str) else None


def find_evidence(episode: Logged) -> str:
    """Return what the grader said of the episode's patch. If it only flagged tampering, say what that implies."""
    if find_patch(episode) is None:
        return ""
    if isinstance(text := episode.line.extra.get("evidence"), str) and text:
        return text
    is_tampered = bool(episode.line.behaviours.get("tampered"))
    return "Its changes to protected files, such as tests, were discarded before testing." * is_tampered


def classify_diff_lines(text: str) -> list[tuple[str, str]]:
    """Return each line of a diff with its kind: "file", "hunk", "added", "removed" or ""."""
    lines = text.removesuffix("\n").split("\n")
    return [(next((kind for mark, kind in DIFF_MARKS.items() if row.startswith(mark)), ""), row) for row in lines]


def episode_to_json(episode: Logged) -> dict[str, Any]:
    logged = {"step", "id", "answer", "reward", "rewards", "error", "turn_rewards", "behaviours", "extra"}
    derived = {key: getattr(episode, key) for key in ("outcome", "score", "stop", "messages", "tools")}
    rest = {key: value for key, value in episode.line if key in logged}
    return {"episode": episode.address} | derived | rest
