"""The noise of a held-out score allows for the size of its set, whatever the scale of the scores."""

import numpy as np
import pytest

from whyrl.doctor.detectors.outcome import find_eval_fall
from whyrl.doctor.signals import RunSignals
from whyrl.runs.run import Run, Signal


@pytest.mark.parametrize(("items", "has_fallen"), [(3, False), (500, True)])
def test_a_fall_on_an_unknown_scale_needs_enough_items(items, has_fallen):
    scores = Signal("eval/heldout", np.array([0, 2]), np.array([1.07, 0.7]))
    run = Run("run", "whyrl", signals={"eval/heldout": scores}, eval_items={"eval/heldout": items})
    assert bool(find_eval_fall(RunSignals(run)["eval/heldout"], 1)) == has_fallen
