"""Which findings are news."""

from dataclasses import dataclass, field

from whyrl.doctor.diagnosis import Diagnosis, Finding
from whyrl.doctor.report import summary
from whyrl.runs import Run


@dataclass(frozen=True)
class Alert:
    run: str
    step: int | None  # the last one logged when the alert was raised
    verdict: str
    advice: str
    finding: Finding


@dataclass
class Alerts:
    """A warning alerts once, and once more if it turns critical, however often it comes and goes."""

    raised: dict[tuple[str, str], Alert] = field(default_factory=dict)  # by run and finding

    def new(self, run: Run, diagnosis: Diagnosis) -> list[Alert]:
        step = logged[1] if (logged := summary.span(run)) else None
        findings = summary.serious(diagnosis.findings)
        if diagnosis.status == "crashed":  # the crash is the alert
            findings = [finding for finding in findings if finding.id != "unfinished"]
        self._forget_rewound(run.name, step, {finding.id for finding in findings})
        news = []
        for finding in findings:
            earlier = self.raised.get((run.name, finding.id))
            if earlier is None or (earlier.finding.severity, finding.severity) == ("warning", "critical"):
                news.append(Alert(run.name, step, diagnosis.verdict, summary.advice(diagnosis), finding))
                self.raised[run.name, finding.id] = news[-1]
        return news

    def _forget_rewound(self, run: str, step: int | None, standing: set[str]) -> None:
        """The log has started over, or the run was rolled back or resumed: if the trouble returns, that is news."""
        for (name, id), alert in list(self.raised.items()):
            rewound = (step or 0) < (alert.step or 0)
            trained_past = id == "crash" and (step or 0) > (alert.step or 0)
            if name == run and id not in standing and (rewound or trained_past or id == "unfinished"):
                del self.raised[name, id]
