"""For whoever watches a live run: which findings are news, and which are worth halting for."""

from dataclasses import dataclass, field

from whyrl.doctor.diagnosis import Diagnosis, Finding


@dataclass
class Alarms:
    raised: set[tuple[str, str]] = field(default_factory=set)

    def news(self, diagnosis: Diagnosis) -> list[Finding]:
        """Each finding once, and once more if it turns critical."""
        fresh = [
            finding
            for finding in diagnosis.findings
            if finding.severity != "info"
            and not {(finding.id, finding.severity), (finding.id, "critical")} & self.raised
        ]
        self.raised |= {(finding.id, finding.severity) for finding in fresh}
        return fresh


def reason_to_stop(diagnosis: Diagnosis) -> Finding | None:
    """The first critical finding, if the run should halt.

    The doctor calls a mechanism critical only beside harm: KL with a falling eval, say, or low entropy with no reward
    variance and no gain. Low entropy by itself never halts a run. The book's best run had it.
    """
    critical = [finding for finding in diagnosis.findings if finding.severity == "critical"]
    return critical[0] if any(finding.id != "entropy-collapse" for finding in critical) else None


def is_review_due(step: int) -> bool:
    """A review reads the whole log, so a long run gets one every few steps."""
    return step % min(10, 1 + step // 200) == 0
