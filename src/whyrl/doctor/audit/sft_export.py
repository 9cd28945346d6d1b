"""A run's successful episodes are exported here as data for SFT."""

import json
from pathlib import Path

from whyrl.doctor.audit.episodes import SOLVED, EpisodeReader, Logged
from whyrl.envs.transcript import NEW_CONVERSATION
from whyrl.errors import InputError
from whyrl.files.targets import note_output, write_output
from whyrl.files.text import MAX_BYTES
from whyrl.runs.folder import to_line

MAX_SIZE = MAX_BYTES // 4  # well within what `warm_start.data` reads


def export_sft_data(reader: EpisodeReader, path: Path, *, is_evaluation: bool) -> str:
    """Write each distinct successful transcript once, from the latest step backwards, and return a message about it."""
    lines: dict[int, str] = {}
    solved = size = 0
    for episode in (each for step in reversed(reader.files) for each in reader.read(step) if each.outcome == SOLVED):
        solved += 1
        key = hash(json.dumps([episode.messages, episode.tools]))
        if key not in lines and _is_worth_imitating(episode):
            tools = {"tools": episode.tools} if episode.tools else {}
            line = to_line({"messages": episode.messages, **tools, "id": episode.line.id, "episode": episode.address})
            if (size := size + len(line)) > MAX_SIZE:
                break
            lines[key] = line
    if not lines:
        raise InputError(
            f"--write-sft: no episode of {reader.path} both scored 1 and ended by itself, so {path} was not written. "
            "Train for longer, or take them from a stronger model's `whyrl eval`."
        )
    write_output(path, "".join(lines.values()))
    note_output(path, "sft")
    limit = " Earlier steps were left out, to limit the file's size." * (size > MAX_SIZE)
    warning = " They come from an evaluation: do not judge a model that learns them on that set." * is_evaluation
    return f"Wrote {len(lines):,} distinct transcripts, of {solved:,} successes, to {path}.{limit}{warning}"


def _is_worth_imitating(episode: Logged) -> bool:
    """Return whether the episode ended by itself. One that hit a limit would teach the model not to finish."""
    replies = [message for message in episode.messages[episode.opening :] if message["role"] == "assistant"]
    has_final_reply = bool(replies) and bool(replies[-1]["content"].strip() or replies[-1].get("tool_calls"))
    if any(NEW_CONVERSATION in message for message in episode.messages):  # No model saw such a transcript whole.
        return False
    return episode.stop == "stop" and episode.opening > 0 and has_final_reply
