"""A run folder keeps three small records: the preflight findings, the guard's interventions, and the result."""

from collections.abc import Iterable
from dataclasses import asdict, dataclass, field
from typing import Any, Literal

from whyrl.errors import InputError
from whyrl.runs.folder import RunFolder, read_document, validate, write_document


@dataclass(frozen=True)
class PreflightFinding:
    id: str  # an entry of the catalogue
    severity: Literal["warning", "critical"]
    evidence: str
    fix: str = ""
    examples: list[str] = field(default_factory=list)
    invalid_sets: list[str] = field(default_factory=list)  # eval sets on which a higher score shows no gain


def write_preflight(folder: RunFolder, findings: Iterable[PreflightFinding]) -> None:
    write_document(folder.preflight, {"findings": [asdict(finding) for finding in findings]})


def read_preflight(folder: RunFolder) -> list[PreflightFinding]:
    """Return the stored findings, or none if the run has no record of its checks."""
    if not folder.preflight.exists():
        return []
    return validate(folder.preflight, read_document(folder.preflight).get("findings"), list[PreflightFinding])


def confounds(folder: RunFolder, eval_set: str) -> list[str]:
    """Return a sentence for each preflight finding that invalidates a gain on `eval_set`."""
    return [f"{each.id}: {each.evidence}" for each in read_preflight(folder) if eval_set in each.invalid_sets]


@dataclass(frozen=True)
class Intervention:
    """An intervention is one rollback or stop by the guard, as `guard.json` stores it."""

    action: Literal["rollback", "stop"]
    step: int  # the step at which the guard acted
    symptom: str
    evidence: str
    cause: str | None
    back_to: int | None  # the last good checkpoint
    before: dict[str, Any] = field(default_factory=dict)  # the settings that a rollback changed, by recipe key
    after: dict[str, Any] = field(default_factory=dict)
    reason: str = ""  # why it stopped instead of recovering, or what the ablation before a rollback showed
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
    """Return the settings that the guard changed. They apply on top of `recipe.toml`, which stays as it was."""
    return {key: value for intervention in interventions for key, value in intervention.after.items()}


@dataclass(frozen=True)
class RunResult:
    """The result says at which step a run ended, and which step's weights are in `model/`."""

    step: int  # the last step that was trained
    model_step: int  # the step whose weights are in `model/`, and whose scores are in `evals/after`
    reason: str = ""  # why `model_step` is not `step`, as a sentence
    candidates: int = 1  # the steps among which the target set's scores chose `model_step`


def write_result(folder: RunFolder, result: RunResult) -> None:
    write_document(folder.result, asdict(result))


def read_result(folder: RunFolder) -> RunResult | None:
    """Return the stored result. Without one, `model/` holds the last step, if it exists."""
    if not folder.result.exists():
        return None
    return validate(folder.result, read_document(folder.result), RunResult)
