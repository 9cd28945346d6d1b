"""These tests check the lab's case definitions and synthetic data, without training."""

import json
import random
import subprocess
import sys

import pytest

from whyrl.doctor import catalogue
from whyrl.lab import doubling, labelling, sums
from whyrl.lab.cases import CASES
from whyrl.recipe.load import build_recipe, nest
from whyrl.rewards import check_math

each_case = pytest.mark.parametrize("case", CASES.values(), ids=CASES)


def recipe(case, arm):
    return build_recipe(nest({"model.name": "base", **case.settings(arm)}), case.name).flat()


def differences(a, b):
    return {key for key in a if a[key] != b[key]}


@each_case
def test_the_runs_differ_only_by_the_fix(case):
    broken, fixed, guarded = (recipe(case, arm) for arm in ("broken", "fixed", "guarded"))
    changed = differences(broken, fixed)
    assert changed == set(case.fix)
    assert bool(changed) != (case.is_faulty("broken") != case.is_faulty("fixed"))
    assert differences(broken, guarded) == {"guard.mode"}
    assert case.is_faulty("guarded") == case.is_faulty("broken")


@each_case
def test_the_catalogue_lists_the_cause_under_the_symptom(case):
    assert case.cause in (case.symptom, *catalogue.entry(case.symptom).causes)


def test_no_heldout_sum_is_trained_on():
    split = sums.split()
    assert len(set(split.heldout)) == sums.HELDOUT_ITEMS
    assert not set(split.heldout) & set(split.train)


@pytest.mark.parametrize("question", [sums.ASK, sums.WORK])
def test_the_synthetic_sft_data_is_right_about_half_the_time(question):
    rng, pairs = random.Random(0), sums.split().heldout
    right = [check_math(sums.reply(question, pair, rng), str(sum(pair))) for pair in pairs]
    assert 0.4 < sum(right) / len(right) < 0.65


def test_doubling_has_no_heldout_overlap_and_the_student_data_is_almost_never_right():
    train, heldout = ({row["prompt"] for row in rows} for rows in doubling.rows(""))
    assert (len(heldout), train & heldout) == (sums.HELDOUT_ITEMS, set())
    replies = [doubling.problem(random.Random(seed), doubling.FORGETS) for seed in range(1000)]
    assert sum(reply == doubling.problem(random.Random(seed)) for seed, reply in enumerate(replies)) <= 1


def test_labelling_has_no_heldout_overlap_and_its_sft_labels_are_guesses():
    train, heldout = ({row["prompt"] for row in rows} for rows in labelling.rows(""))
    assert (len(heldout), train & heldout) == (labelling.HELDOUT_ITEMS, set())
    replies = [text.removesuffix("<end>").split()[-2:] for text in labelling.examples(random.Random(0), 4000)]
    for label in set(labelling.LABELS):
        given = [guess for number, guess in replies if labelling.LABELS[int(number)] == label]
        assert given.count(label) / len(given) == pytest.approx(labelling.LABELS.count(label) / 24, abs=0.05)


def test_listing_the_cases_needs_no_torch():
    script = "import sys; sys.modules['torch'] = None; from whyrl.cli import main; main()"
    listed = subprocess.run([sys.executable, "-c", script, "lab", "--json"], capture_output=True, check=True)
    cases = json.loads(listed.stdout)["cases"]
    assert len(cases) >= 10
    assert [(case["name"], case["symptom"]) for case in cases] == [(case.name, case.symptom) for case in CASES.values()]
