"""The findings of the checks that `train` runs before step 1, as a run folder stores them."""

from collections.abc import Iterable
from dataclasses import asdict, dataclass, field
from typing import Literal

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
    """Return a sentence for each finding that voids a gain on `eval_set`."""
    return [f"{each.id}: {each.evidence}" for each in read_preflight(folder) if eval_set in each.invalid_sets]
