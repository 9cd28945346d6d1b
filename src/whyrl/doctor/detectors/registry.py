"""The `@detector` decorator, which declares everything that the doctor needs to know about a detector."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from enum import IntEnum
from typing import Any

from whyrl.doctor.causes.rules import RULES, Rule
from whyrl.doctor.diagnosis import Category, Finding
from whyrl.doctor.signals import RunSignals

Findings = Iterator[Finding]
# The second argument, `regressed_at`, is the step from which results have been worse, or None if they have not.
DetectorFunction = Callable[[RunSignals, int | None], Findings]

# Detectors run by stage, and as declared within one. That also orders findings of the same onset and severity.
Stage = IntEnum("Stage", "OUTCOME STALL POLICY AGENT ROUTER DIVERGENCE TEACHER UPDATE PROGRESS SYSTEM SAMPLES")


@dataclass(frozen=True)
class Detector:
    find: DetectorFunction
    id: str  # The catalogue entry that it looks for. Several detectors may look for the same one.
    stage: Stage
    needs: Sequence[str] = ()  # If the log has none of these signals, the diagnosis asks for the first.
    needed_if: Callable[[RunSignals], bool] = lambda signals: True  # Other runs are not asked for them.
    unless: str | None = None  # It is skipped if an earlier detector warned of this symptom.
    categories: Sequence[Category] = ()  # The shared rules for these categories apply to its symptom.
    rules: Sequence[Rule] = ()  # These rules rank the causes of its symptom only.


DETECTORS: list[Detector] = []


def detector(id: str, stage: Stage, **fields: Any) -> Callable[[DetectorFunction], DetectorFunction]:
    """Register the decorated function as a detector. The keywords are the fields of `Detector`."""

    def register(find: DetectorFunction) -> DetectorFunction:
        DETECTORS.append(Detector(find, id, stage, **fields))
        DETECTORS.sort(key=lambda each: each.stage)
        return find

    return register


def symptoms_in(category: Category) -> set[str]:
    return {each.id for each in DETECTORS if category in each.categories}


def rules_for(symptom: str) -> list[Rule]:
    """Return the shared rules that can apply to a symptom, followed by the rules of its detectors."""
    declared = [each for each in DETECTORS if each.id == symptom]
    names = {symptom, *(category for each in declared for category in each.categories)}
    shared = [rule for rule in RULES if not rule.symptoms or names.intersection(rule.symptoms)]
    return shared + [Rule(own.cause, own.weight, own.evidence, symptom) for each in declared for own in each.rules]
