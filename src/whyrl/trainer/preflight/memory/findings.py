"""The estimate of memory, as findings."""

import shlex
from dataclasses import dataclass

from whyrl.doctor.diagnosis import Finding, Severity
from whyrl.recipe.schema import Recipe
from whyrl.trainer.preflight.findings import gravest_first, make_finding
from whyrl.trainer.preflight.memory.estimate import MemoryEstimate, estimate, gigabytes
from whyrl.trainer.preflight.memory.gpus import Machine
from whyrl.trainer.preflight.memory.model_dims import models_of
from whyrl.trainer.preflight.memory.proposal import GpuLayout, propose

HOPELESS = "No layout of this model fits. Take more or larger cards, a smaller model, or shorter episodes."


@dataclass(frozen=True)
class Fit:
    memory: MemoryEstimate
    layouts: list[GpuLayout]
    findings: list[Finding]


def check_memory(recipe: Recipe, machine: Machine, prompt: int) -> Fit:
    models = models_of(recipe)
    memory, layouts = estimate(recipe, models, machine, prompt), propose(recipe, models, machine, prompt)
    faults: list[tuple[str, Severity, str]] = [
        (wall.id, "critical" if wall.stops else "warning", wall.evidence) for wall in memory.walls
    ]
    for card in memory.cards:
        if card.evidence:
            faults.append(("out-of-memory", "warning" if card.verdict == "tight" else "critical", card.evidence))
    fix = " Or: ".join(map(advice, layouts)) or (HOPELESS if memory.verdict == "does-not-fit" else "")
    findings = [make_finding(id, severity, evidence, fix=fix) for id, severity, evidence in faults]
    if machine.host and memory.host_peak > machine.host:
        most = max(memory.host, key=memory.host.__getitem__)
        evidence = f"The host needs {gigabytes(memory.host_peak)}, most for {most}, and has {gigabytes(machine.host)}."
        findings.append(make_finding("out-of-memory", "warning", evidence, fix="Train an adapter, or a smaller model."))
    return Fit(memory, layouts, gravest_first(findings))


def advice(layout: GpuLayout) -> str:
    arguments = shlex.join(word for override in layout.set for word in ("--set", override))
    needs = f"takes {gigabytes(layout.peak)} of a card and {gigabytes(layout.host_peak)} of the host"
    tight = ", which is tight" if layout.verdict == "tight" else ""
    return f"`{arguments}` {needs}{tight}. {' '.join(layout.notes) or 'It trains the same.'}"
