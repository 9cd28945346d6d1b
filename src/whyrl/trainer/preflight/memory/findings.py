"""The memory estimate is turned into findings here, each with a layout that would fit as its fix."""

import shlex
from dataclasses import dataclass

from whyrl.doctor.diagnosis import Finding, Severity
from whyrl.recipe.schema import Recipe
from whyrl.trainer.preflight.findings import gravest_first, make_finding
from whyrl.trainer.preflight.memory.estimate import MemoryEstimate, estimate, gigabytes
from whyrl.trainer.preflight.memory.gpus import Machine
from whyrl.trainer.preflight.memory.model_dims import read_recipe_dims
from whyrl.trainer.preflight.memory.proposal import GpuLayout, propose_layouts

NO_LAYOUT_FITS = "No layout of this model fits. Take more or larger GPUs, a smaller model, or shorter episodes."


@dataclass(frozen=True)
class Fit:
    memory: MemoryEstimate
    layouts: list[GpuLayout]
    findings: list[Finding]


def check_memory(recipe: Recipe, machine: Machine, prompt: int) -> Fit:
    models = read_recipe_dims(recipe)
    memory, layouts = estimate(recipe, models, machine, prompt), propose_layouts(recipe, models, machine, prompt)
    fix = " Or: ".join(map(_describe_layout, layouts)) or (NO_LAYOUT_FITS if memory.verdict == "does-not-fit" else "")
    findings = [make_finding(c.id, "critical" if c.stops else "warning", c.evidence, fix=fix) for c in memory.walls]
    for usage in memory.cards:
        if usage.evidence:
            severity: Severity = "warning" if usage.verdict == "tight" else "critical"
            findings.append(make_finding("out-of-memory", severity, usage.evidence, fix=fix))
    if machine.host and memory.host_peak > machine.host:
        most = max(memory.host, key=memory.host.__getitem__)
        evidence = f"The host needs {gigabytes(memory.host_peak)}, most for {most}, and has {gigabytes(machine.host)}."
        findings.append(make_finding("out-of-memory", "warning", evidence, fix="Train an adapter, or a smaller model."))
    return Fit(memory, layouts, gravest_first(findings))


def _describe_layout(layout: GpuLayout) -> str:
    arguments = shlex.join(word for override in layout.set for word in ("--set", override))
    needs = f"takes {gigabytes(layout.peak)} of a GPU and {gigabytes(layout.host_peak)} of the host"
    tight = ", which is tight" if layout.verdict == "tight" else ""
    return f"`{arguments}` {needs}{tight}. {' '.join(layout.notes) or 'What it learns does not change.'}"
