"""Run the detectors. Every module of this package is imported, so a detector needs only its `@detector` line.

The OUTCOME stage asks whether results have got worse: did reward or a held-out score fall, or the gradient stop?
Later stages look at changes that healthy runs also show, such as falling entropy, and rate them by that answer.
"""

import importlib
import pkgutil

from whyrl.doctor import catalogue
from whyrl.doctor.detectors.registry import DETECTORS, Stage
from whyrl.doctor.diagnosis import Finding, Tag, Unchecked
from whyrl.doctor.signals import RunSignals

for module in pkgutil.iter_modules(__path__):
    importlib.import_module(f"{__name__}.{module.name}")

OUTCOMES = {each.id for each in DETECTORS if each.stage is Stage.OUTCOME}


def detect(signals: RunSignals) -> list[Finding]:
    """Return the findings of all detectors, without their causes."""
    findings = [finding for each in DETECTORS if each.stage is Stage.OUTCOME for finding in each.find(signals, None)]
    regressed_at = find_regression_step(signals, findings)
    for each in DETECTORS:
        if each.stage > Stage.OUTCOME and not any(f.id == each.unless and f.severity != "info" for f in findings):
            findings += each.find(signals, regressed_at)
    is_broken = any(finding.severity == "critical" and finding.id != "crash" for finding in findings)
    return [finding for finding in findings if not (is_broken and finding.tag is Tag.REASSURANCE)]


def find_regression_step(signals: RunSignals, findings: list[Finding]) -> int | None:
    """Return the step from which the run's results have been worse, or None if they have not."""
    onsets = [f.onset_step for f in findings if f.onset_step is not None and _is_regression(signals, f)]
    return min(onsets, default=None)


def _is_regression(signals: RunSignals, finding: Finding) -> bool:
    if finding.severity == "warning" and finding.id == "eval-regression":
        # A modest fall counts once a second evaluation confirms it, on most of the sets.
        confirmed = [name for name in finding.signals if len(signals[name].between(finding.onset_step or 0)) > 1]
        return 2 * len(confirmed) > len(signals.evals)
    if finding.severity == "warning":
        return finding.id == "reward-collapse"
    return finding.severity == "critical" and finding.id in OUTCOMES


def list_unchecked(signals: RunSignals, findings: list[Finding]) -> list[Unchecked]:
    """Return the symptoms that the log has too little data to rule out, in the catalogue's order."""
    found = {finding.id for finding in findings}
    missing = {
        each.id: f"more steps of {each.needs[0]}" if signals[each.needs[0]] else each.needs[0]
        for each in DETECTORS
        if each.needs and each.id not in found and each.needed_if(signals) and not any(map(signals.has, each.needs))
    }
    return [Unchecked(entry.id, missing[entry.id]) for entry in catalogue.entries() if entry.id in missing]
