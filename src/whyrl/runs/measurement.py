"""A `Measurement` holds one model's scores on one eval set, in the form in which they are compared."""

from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass, field, replace
from statistics import fmean
from typing import Any, NamedTuple

# The oldest score files lack these keys of `method`, so their absence does not count as a difference.
OPTIONAL_METHOD_KEYS = ("imports",)


class ScoredSample(NamedTuple):
    score: float | None  # None: unscored
    matches_reference: bool | None = None  # by a built-in grader, where the training reward gave the score
    acc: float | None = None  # what a function in verl's signature returned under that key
    trained_on: bool = False
    text_hash: int | None = None  # a hash of what was graded, where the file holds it


@dataclass
class Measurement:
    source: str
    samples: dict[str, list[ScoredSample]] = field(default_factory=dict)  # by id
    problems: dict[str, str] = field(default_factory=dict)  # id -> a key that the ids of a repeated problem share
    content: dict[str, dict[str, str]] = field(default_factory=dict)  # id -> its prompt, or hashes of it
    method: dict[str, Any] = field(default_factory=dict)
    tool: str = ""  # the tool that wrote it. Between files of one tool, a missing setting counts as a difference
    confounds: list[str] = field(default_factory=list)  # why a high score here shows no gain

    @classmethod
    def of_records(cls, records: Iterable[Mapping[str, Any]]) -> "Measurement":
        """Build a measurement from the records of one of whyrl's evaluations."""
        measurement = cls("", tool="whyrl")
        for record in records:
            measurement.add_record(record["id"], record["score"], record)
            measurement.method = record["method"]
        return measurement

    def add_record(self, id: str, score: float | None, record: Mapping[str, Any]) -> None:
        text_hash = hash(str((record["completion"], record.get("messages")))) if "completion" in record else None
        trained_on = bool(record.get("trained_on"))
        sample = ScoredSample(score, record.get("matches_reference"), record.get("acc"), trained_on, text_hash)
        self.samples.setdefault(id, []).append(sample)
        # In one turn the model sees only the prompt. An environment's records name their repeats.
        by_prompt = "environment" not in record["method"] and "prompt" in record
        self.problems[id] = str(record["prompt"] if by_prompt else record.get("repeat_of", record["id"]))
        self.confounds = record.get("confounds") or self.confounds

    def only(self, ids: Collection[str]) -> "Measurement":
        return replace(self, samples={id: samples for id, samples in self.samples.items() if id in ids})

    @property
    def by_item(self) -> dict[str, list[ScoredSample]]:
        """Return the samples by item. Rows that repeat a problem are one item, under the least of their ids."""
        first: dict[str, str] = {}
        items: dict[str, list[ScoredSample]] = {}
        for id in sorted(self.samples):
            item = first.setdefault(self.problems[id], id) if id in self.problems else id
            items.setdefault(item, []).extend(self.samples[id])
        return items

    @property
    def scores(self) -> dict[str, list[float | None]]:
        return {item: [sample.score for sample in samples] for item, samples in self.by_item.items()}

    @property
    def unscored(self) -> int:
        return sum(sample.score is None for samples in self.samples.values() for sample in samples)

    @property
    def accuracy(self) -> float | None:
        """Return the mean of `acc` over items, if the grader gave it. A sample without it counts as wrong."""
        items = [[sample.acc for sample in samples] for samples in self.by_item.values()]
        if all(acc is None for item in items for acc in item):
            return None
        return fmean(fmean(acc or 0 for acc in item) for item in items)

    @property
    def is_scored(self) -> bool:
        return self.unscored < sum(map(len, self.samples.values()))


def changed_keys(one: dict[str, Any], other: dict[str, Any]) -> list[str]:
    """Return the settings in which two methods differ."""
    keys = [key for key in one | other if key not in OPTIONAL_METHOD_KEYS or (key in one and key in other)]
    return [key for key in keys if one.get(key) != other.get(key)]
