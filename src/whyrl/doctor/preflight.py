"""What the checks before step 1 found, as part of a diagnosis."""

from whyrl.doctor.diagnosis import StartupFinding, Verdict
from whyrl.runs import Run
from whyrl.runs.preflight import PreflightFinding


def critical_findings(run: Run) -> list[StartupFinding]:
    return [
        StartupFinding(each.id, each.severity, None, evidence(each), examples=each.examples)
        for each in run.preflight
        if each.severity == "critical"
    ]


def evidence(finding: PreflightFinding) -> str:
    """Return the finding's evidence, with what follows from it for the held-out scores."""
    if not finding.invalid_sets:
        return finding.evidence
    sets = ", ".join(f"`{name}`" for name in finding.invalid_sets)
    return f"{finding.evidence} A higher score on {sets} therefore shows no gain."


def amend(verdict: Verdict, summary: str, critical: list[StartupFinding]) -> tuple[Verdict, str]:
    """A critical start-up finding puts a run at risk. It cannot break one, as no step is better to go back to."""
    if not critical or verdict not in ("healthy", "inconclusive"):
        return verdict, summary
    failed = ", ".join(dict.fromkeys(finding.id for finding in critical))
    return "at-risk", f"The run failed a check before step 1 ({failed}), so its results cannot be taken at face value."
