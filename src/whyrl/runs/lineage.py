"""A fork's manifest records its lineage: each run that it descends from, the step it left at, and what changed."""

from dataclasses import dataclass, field
from typing import Any

from whyrl.runs.folder import RunFolder, validate


@dataclass(frozen=True)
class Fork:
    parent: str  # the parent's folder, at the time
    id: str  # the id in the parent's manifest
    step: int
    before: dict[str, Any] = field(default_factory=dict)  # the settings that differ from the parent's, by recipe key
    after: dict[str, Any] = field(default_factory=dict)
    edited: list[str] = field(default_factory=list)  # the inputs whose content differs, such as "reward" or "train"
    inherited: dict[str, Any] = field(default_factory=dict)  # what the parent's guard had changed by `step`

    def describe(self) -> str:
        changes = [f"`{key}` from {self.before.get(key)} to {value}" for key, value in self.after.items()]
        changes += [f"the content of `{name}`" for name in self.edited]
        sentence = f"Forked from {self.parent} at step {self.step}, changing {', '.join(changes) or 'nothing'}."
        inherited = ", ".join(f"`{key}` to {value}" for key, value in self.inherited.items())
        return f"{sentence} The parent's guard had set {inherited}." if inherited else sentence


def read_lineage(folder: RunFolder) -> list[Fork]:
    """Return the forks that led to this run, oldest first. A run that was trained from the start has none."""
    stored = folder.read_manifest().get("lineage", []) if folder.manifest.is_file() else []
    return validate(folder.manifest, stored, list[Fork])
