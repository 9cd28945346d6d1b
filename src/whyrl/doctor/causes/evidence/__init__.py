"""Collect the evidence about causes that a log holds. Every module of this package is imported, to register its own."""

import importlib
import pkgutil
from functools import cache, partial

from whyrl.doctor import catalogue
from whyrl.doctor.causes.evidence.context import Context
from whyrl.doctor.causes.evidence.registry import LOW_LR, REGISTERED, Evidence

for module in pkgutil.iter_modules(__path__):
    importlib.import_module(f"{__name__}.{module.name}")

# These say nothing about the causes that are ranked, and get those of the catalogue.
WITHOUT_CAUSES = ("crash", "unfinished", "slowdown", "memory-growth", "noisy-eval", "false-claims")


@cache
def all_evidence() -> dict[str, Evidence]:
    """Return all evidence by name. A symptom is evidence too, for the causes that the catalogue lists under it."""
    symptoms = (e.id for e in catalogue.entries() if e.kind == "symptom" and e.id not in WITHOUT_CAUSES)
    return {each.name: each for each in (*REGISTERED, *map(_symptom_as_evidence, symptoms))}


def _symptom_as_evidence(symptom: str) -> Evidence:
    causes = usual_causes(symptom)
    return Evidence(
        symptom, partial(Context.found, symptom=symptom), (), {"lists_first": causes[:1], "lists": causes[1:]}
    )


def usual_causes(finding: str) -> list[str]:
    """Return the hypotheses that the catalogue lists for a finding. A finding may be named after its cause."""
    entry = catalogue.entry(finding)
    causes = [finding] if entry.kind == "cause" else entry.causes
    return [LOW_LR if (cause, finding) == ("learning-rate", "no-learning") else cause for cause in causes]


def collect_evidence(log: Context) -> dict[str, str]:
    """Return what the log shows, as a clause for each name of evidence."""
    checked = (each for each in all_evidence().values() if all(map(log.holds, each.needs)))
    return {each.name: clause for each in checked if (clause := each.find(log))}
