"""A run's successes, as data for SFT."""

import json
from collections.abc import Iterator
from dataclasses import dataclass

from whyrl.doctor.audit.episodes import SOLVED, EpisodeReader, Logged
from whyrl.files.text import MAX_BYTES
from whyrl.runs.folder import to_line

MAX_SIZE = MAX_BYTES // 4  # well within what `warm_start.data` reads


@dataclass(frozen=True)
class Harvest:
    lines: list[str]  # of JSON
    solved: int  # episodes looked at, repeats and unfinished ones included
    is_full: bool  # earlier steps were left out for their size


def export_sft_data(logbook: EpisodeReader) -> Harvest:
    """Each distinct transcript once, from the latest step backwards."""
    lines: dict[int, str] = {}
    solved = size = 0
    for episode in _successes(logbook):
        solved += 1
        key = hash(json.dumps([episode.messages, episode.tools]))
        if key not in lines and _is_worth_imitating(episode):
            tools = {"tools": episode.tools} if episode.tools else {}
            line = to_line({"messages": episode.messages, **tools, "id": episode.line.id, "episode": episode.address})
            if (size := size + len(line)) > MAX_SIZE:
                return Harvest(list(lines.values()), solved, is_full=True)
            lines[key] = line
    return Harvest(list(lines.values()), solved, is_full=False)


def _successes(logbook: EpisodeReader) -> Iterator[Logged]:
    return (episode for step in reversed(logbook.files) for episode in logbook.read(step) if episode.outcome == SOLVED)


def _is_worth_imitating(episode: Logged) -> bool:
    """One that hit a limit would teach the model never to finish, or to stop in mid-sentence."""
    own = [message for message in episode.messages[episode.opening :] if message["role"] == "assistant"]
    has_last_word = bool(own) and bool(own[-1]["content"].strip() or own[-1].get("tool_calls"))
    return episode.stop == "stop" and episode.opening > 0 and has_last_word
