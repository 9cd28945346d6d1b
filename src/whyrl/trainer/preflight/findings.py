"""The preflight checks share these helpers, which mostly build findings from the catalogue's entries."""

import random
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import TypeVar

import numpy as np
import torch

from whyrl.doctor import catalogue
from whyrl.doctor.diagnosis import Cause, Finding, Severity
from whyrl.envs.problems import Message
from whyrl.formatting import quote
from whyrl.runs.records import PreflightFinding

Item = TypeVar("Item")

FIX_ERROR = "Fix that line of the function. If a bad completion causes the error, return the lowest score for that."


@dataclass(frozen=True)
class InvalidatingFinding(Finding):
    """After this finding, a higher score on `invalid_sets` is no evidence of a gain."""

    invalid_sets: list[str] = field(default_factory=list)


def make_finding(
    id: str, severity: Severity, evidence: str, examples: Iterable[str] = (), causes: Sequence[str] = (), fix: str = ""
) -> Finding:
    """Build the finding for a catalogue id. A symptom takes `causes`; for a cause, `fix` replaces the catalogue's."""
    if catalogue.entry(id).kind == "cause":
        advice = [Cause(id, catalogue.entry(id).summary, "", fix or catalogue.entry(id).fix_for("whyrl"))]
    else:
        entries = map(catalogue.entry, causes)
        advice = [Cause(entry.id, entry.summary, entry.check, entry.fix_for("whyrl")) for entry in entries]
    return Finding(id, severity, None, evidence, advice, examples=[quote(text) for text in examples][:2])


def mark_invalidating(finding: Finding, sets: Iterable[str]) -> Finding:
    """Return the finding, marked as invalidating any gain on `sets` if it is critical."""
    return InvalidatingFinding(**vars(finding), invalid_sets=list(sets)) if finding.severity == "critical" else finding


def to_records(findings: Iterable[Finding]) -> list[PreflightFinding]:
    """Return the warnings and the critical findings in the form in which a run folder stores them."""
    return [
        PreflightFinding(
            finding.id,
            finding.severity,
            finding.evidence,
            finding.causes[0].fix if finding.causes else "",
            finding.examples,
            finding.invalid_sets if isinstance(finding, InvalidatingFinding) else [],
        )
        for finding in findings
        if finding.severity != "info"
    ]


def spread(items: Sequence[Item], count: int) -> list[Item]:
    """Return up to `count` evenly spaced items, because files are often sorted by source or difficulty."""
    count = min(count, len(items))
    return [items[index * len(items) // count] for index in range(count)]


def question(prompt: str | list[Message]) -> str:
    """Return the text of the user's messages in a prompt."""
    return prompt if isinstance(prompt, str) else "\n".join(m["content"] for m in prompt if m["role"] == "user")


@contextmanager
def preserve_rng_state() -> Iterator[None]:
    python, numpy = random.getstate(), np.random.get_state()
    gpus = range(torch.cuda.device_count()) if torch.cuda.is_initialized() else []
    try:
        with torch.random.fork_rng(devices=gpus):
            yield
    finally:
        random.setstate(python)
        np.random.set_state(numpy)
