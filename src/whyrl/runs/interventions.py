"""What the guard did to a run, as its folder's `guard.json` keeps it."""

from dataclasses import asdict, dataclass, field
from typing import Any, Literal

from whyrl.errors import InputError
from whyrl.runs.folder import RunFolder, read_document, write_document


@dataclass(frozen=True)
class Intervention:
    action: Literal["rollback", "stop"]
    step: int  # at which the guard acted
    symptom: str
    evidence: str
    cause: str | None
    back_to: int | None  # the last good checkpoint
    before: dict[str, Any] = field(default_factory=dict)  # the settings that a rollback changed, by recipe key
    after: dict[str, Any] = field(default_factory=dict)
    reason: str = ""  # why it stopped instead of recovering
    done: bool = True  # False while a rollback is moving files

    @property
    def change(self) -> str:
        return ", ".join(f"`{key}` from {self.before[key]} to {value}" for key, value in self.after.items())


def read_interventions(folder: RunFolder) -> list[Intervention]:
    if not folder.guard.exists():
        return []
    document = read_document(folder.guard)
    try:
        return [Intervention(**entry) for entry in document["interventions"]]
    except (TypeError, KeyError):
        raise InputError(
            f"{folder.guard} is damaged. Restore it: it holds the settings that the guard changed."
        ) from None


def write_interventions(folder: RunFolder, interventions: list[Intervention]) -> None:
    write_document(folder.guard, {"interventions": list(map(asdict, interventions))})


def changed_settings(interventions: list[Intervention]) -> dict[str, Any]:
    """`recipe.toml` stays as the user wrote it. These are in force on top of it."""
    return {key: value for intervention in interventions for key, value in intervention.after.items()}
