"""A run that is diagnosed again and again should alert on each finding only once. This module tracks which are new."""

from dataclasses import dataclass, field, replace

from whyrl.doctor.diagnosis import Diagnosis, Finding
from whyrl.doctor.report import summary
from whyrl.runs import Run

OPENING_POINTS = 5

Opening = tuple[tuple[int, str], ...]  # a run's first steps and values, by which it is known under a new name


@dataclass(frozen=True)
class Alert:
    run: str
    step: int | None  # the last step logged when the alert was raised
    verdict: str
    advice: str
    finding: Finding


@dataclass
class Alerts:
    """Remembers the alerts raised. A finding alerts once, and again if it turns critical, even if it comes and goes."""

    raised: dict[tuple[str, str], Alert] = field(default_factory=dict)  # by run name and finding id
    openings: dict[str, Opening] = field(default_factory=dict)  # by run name

    def follow_renames(self, runs: list[Run]) -> None:
        """Keep the alerts of a run whose name has changed, as when its log is rotated or a namesake appears."""
        current = {run.name: _opening_of(run) for run in runs}
        left = {opening: name for name, opening in self.openings.items() if opening and current.get(name) != opening}
        renamed = {
            left[each]: name for name, each in current.items() if each in left and self.openings.get(name) != each
        }
        moved = {key: self.raised.pop(key) for key in list(self.raised) if key[0] in renamed}
        self.raised |= {(renamed[name], id): replace(alert, run=renamed[name]) for (name, id), alert in moved.items()}
        self.openings = {name: opening for name, opening in self.openings.items() if name not in renamed} | current

    def new(self, run: Run, diagnosis: Diagnosis) -> list[Alert]:
        """Return an alert for each serious finding that has not been raised yet, and remember it."""
        step = logged[1] if (logged := summary.step_span(run)) else None
        findings = summary.serious(diagnosis.findings)
        if diagnosis.status == "crashed":  # the crash is the alert
            findings = [finding for finding in findings if finding.id != "unfinished"]
        self._forget_rewound(run.name, step, {finding.id for finding in findings})
        alerts = []
        for finding in findings:
            earlier = self.raised.get((run.name, finding.id))
            if earlier is None or (earlier.finding.severity, finding.severity) == ("warning", "critical"):
                alerts.append(Alert(run.name, step, diagnosis.verdict, summary.describe_next_step(diagnosis), finding))
                self.raised[run.name, finding.id] = alerts[-1]
        return alerts

    def _forget_rewound(self, run: str, step: int | None, current_ids: set[str]) -> None:
        """Forget alerts from before a restart, rollback or resume, so that a problem that returns alerts again."""
        for (name, id), alert in list(self.raised.items()):
            rewound = (step or 0) < (alert.step or 0)
            trained_past = id == "crash" and (step or 0) > (alert.step or 0)
            if name == run and id not in current_ids and (rewound or trained_past or id == "unfinished"):
                del self.raised[name, id]


def _opening_of(run: Run) -> Opening:
    if not (signal := run.signals.get("reward") or next(iter(run.signals.values()), None)):
        return ()
    return tuple(zip(signal.steps[:OPENING_POINTS].tolist(), map(str, signal.values[:OPENING_POINTS]), strict=True))
