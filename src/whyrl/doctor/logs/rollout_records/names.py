"""Tell a file's step from its path."""

import re
from pathlib import Path

STEP = re.compile(r"(?:step|iter(?:ation)?|completions|rollouts?)[_-]?(\d{1,9})(?!\d)", re.IGNORECASE)
# verl, ART and slime name a file by its step alone, and slime's users put any word before it.
BARE_STEP = re.compile(r"(\d{1,9})\.(?:jsonl|parquet)(?:\.gz)?|(?:.*\D)?(\d{1,9})\.pt")
# An experiment may be called `grpo_rollout8`, so a folder must be named more plainly than a file.
STEP_FOLDER = re.compile(
    r"(?:(?:[a-z]+[_-])?(?:step|iter(?:ation)?)|completions|rollouts?)[_-]?(\d{1,9})(?:_evals)?", re.IGNORECASE
)
PRIME_RL = re.compile(r"step_(\d{1,9})/(?:train|eval)/\w+")


def step_in_path(path: Path, *, is_numbered_by_step: bool) -> int | None:
    """Return the step in a file's name or its folder's. A bare number may be a task's or a rank's, unless told."""
    match = (
        PRIME_RL.fullmatch("/".join(path.parts[-4:-1]))
        or STEP_FOLDER.fullmatch(path.parent.name)
        or STEP.search(path.name)
        or (BARE_STEP.fullmatch(path.name) if is_numbered_by_step else None)
    )
    return int(match[match.lastindex or 1]) if match else None
