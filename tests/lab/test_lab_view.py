"""These test what the lab prints."""

from dataclasses import replace

import pytest
import view_fixtures as made

from whyrl.lab.cases import CASES
from whyrl.lab.results import ArmResult
from whyrl.lab.view import render_diagnosis


@pytest.mark.parametrize(("odds", "said"), [([0.9], "suspects nothing else"), ([0.6, 0.3], "ranks it 1 of 2")])
def test_a_rank_is_given_only_among_several_causes(odds, said):
    run, diagnosis = made.broken()
    causes = made.ranked(*odds)
    case = replace(next(iter(CASES.values())), cause=causes[0].id)
    *_, sentence, _ = render_diagnosis(case, ArmResult(run, replace(diagnosis, causes=causes)))
    assert sentence.plain.endswith(f"the doctor {said}.")
