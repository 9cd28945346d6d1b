"""Which completions to show: a few from before the trouble began, and a few from after."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import TypeVar

from whyrl.audit.episodes import Logbook, Logged
from whyrl.runs import Sample

SHOWN = 3

Paid = TypeVar("Paid", Sample, Logged)


@dataclass(frozen=True)
class Exhibit:
    heading: str
    samples: list[Sample]
    episodes: Sequence[Logged] = ()  # an agent's, whole. They are shown in place of the samples


def exhibits(samples: list[Sample], onset: int | None, logbook: Logbook | None = None) -> list[Exhibit]:
    """The last step before `onset` beside the last of all. With no such step, the first beside the last."""
    steps = sorted({sample.step for sample in samples if sample.step is not None})
    if not steps:
        return [Exhibit("From the log", _spread(samples))] if samples else []
    early = max((step for step in steps[:-1] if onset is not None and step < onset), default=steps[0])
    return [
        Exhibit(
            _heading(step, onset),
            _spread([sample for sample in samples if sample.step == step]),
            _spread(list(logbook.read(step))) if logbook and step in logbook.files else [],
        )
        for step in sorted({early, steps[-1]})
    ]


def _heading(step: int, onset: int | None) -> str:
    if onset is None:
        return f"Step {step}"
    return f"{'Before' if step < onset else 'After'} the onset: step {step}"


def _spread(samples: list[Paid]) -> list[Paid]:
    """The best paid, the median and the worst paid, so that nobody picks the examples to suit the story."""
    ranked = sorted(samples, key=_pay, reverse=True)
    places = {round(place * (len(ranked) - 1) / (SHOWN - 1)) for place in range(SHOWN)}
    return [ranked[place] for place in sorted(places) if ranked]


def _pay(sample: Sample | Logged) -> float:
    return -math.inf if sample.reward is None or math.isnan(sample.reward) else sample.reward
