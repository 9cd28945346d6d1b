"""Which completions to show: a few from before the trouble began, and a few from after."""

import math
from dataclasses import dataclass

from whyrl.runs import Sample

SHOWN = 3


@dataclass(frozen=True)
class Exhibit:
    heading: str
    samples: list[Sample]


def exhibits(samples: list[Sample], onset: int | None) -> list[Exhibit]:
    """The last step before `onset` beside the last of all. With no such step, the first beside the last."""
    steps = sorted({sample.step for sample in samples if sample.step is not None})
    if not steps:
        return [Exhibit("From the log", _spread(samples))] if samples else []
    early = max((step for step in steps[:-1] if onset is not None and step < onset), default=steps[0])
    return [
        Exhibit(_heading(step, onset), _spread([sample for sample in samples if sample.step == step]))
        for step in sorted({early, steps[-1]})
    ]


def _heading(step: int, onset: int | None) -> str:
    if onset is None:
        return f"Step {step}"
    return f"{'Before' if step < onset else 'After'} the onset: step {step}"


def _spread(samples: list[Sample]) -> list[Sample]:
    """The best paid, the median and the worst paid, so that nobody picks the examples to suit the story."""
    ranked = sorted(samples, key=_pay, reverse=True)
    places = {round(place * (len(ranked) - 1) / (SHOWN - 1)) for place in range(SHOWN)}
    return [ranked[place] for place in sorted(places)]


def _pay(sample: Sample) -> float:
    return -math.inf if sample.reward is None or math.isnan(sample.reward) else sample.reward
