"""The verifier's scores are kept, so that no question is asked twice: within a run, after a resume, or in a fork."""

import hashlib
import json
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path

FILE = "verifier_cache.jsonl"


@dataclass
class ScoreCache:
    scores: dict[str, float] = field(default_factory=dict)  # The keys are hashes, so the file holds no text.
    file: Path | None = None

    def read_from(self, folder: Path) -> None:
        self.scores |= read_scores(folder / FILE)

    def keep_in(self, folder: Path) -> None:
        """Read the scores that a run's folder has, and store every other one there, from now on too."""
        known, self.file, self.scores = self.scores, folder / FILE, read_scores(folder / FILE)
        self.add({key: score for key, score in known.items() if key not in self.scores})

    def add(self, scores: Mapping[str, float]) -> None:
        self.scores |= scores
        if self.file and scores:
            with self.file.open("a", encoding="utf-8") as lines:
                lines.write(f"\n{json.dumps(scores)}")  # The line break ends any line that a kill has cut short.


def read_scores(file: Path) -> dict[str, float]:
    scores: dict[str, float] = {}
    for line in file.read_bytes().splitlines() if file.is_file() else []:
        with suppress(ValueError, AttributeError, TypeError):  # A lost score is asked for again.
            scores |= {key: float(score) for key, score in json.loads(line).items() if 0 <= score <= 1}
    return scores


def hash_of(*parts: object) -> str:
    return hashlib.sha256(json.dumps(parts).encode()).hexdigest()[:24]
