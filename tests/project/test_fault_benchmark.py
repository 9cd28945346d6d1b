"""Test the parts of the fault benchmark that need no training: its scenarios, and the fit of the cause model."""

import importlib
from pathlib import Path

import pytest

from whyrl.doctor import catalogue


@pytest.fixture
def load(monkeypatch):
    monkeypatch.syspath_prepend(Path(__file__).parents[2] / "benchmarks")
    return lambda name: importlib.import_module(f"faults.{name}")


def test_the_scenarios_are_repeatable_and_cover_many_causes(load):
    module = load("scenarios")
    scenarios = [module.draw(number) for number in range(module.RUNS)]
    assert scenarios[7] == module.draw(7)
    assert sum(not each.faults for each in scenarios) >= len(scenarios) / 4
    for is_held_out in (False, True):
        causes = {cause for each in scenarios if each.task.held_out == is_held_out for cause in each.causes}
        assert len(causes) >= 25
        assert {catalogue.entry(cause).kind for cause in causes} == {"cause"}


def test_the_faults_from_the_lab_are_repeatable_and_vary(load):
    module = load("lab_faults")
    for name, cause in module.LAB_FAULTS.items():
        assert (module.CASES[name].cause, catalogue.entry(cause).kind) == (cause, "cause")
        assert module.draw(name, 0) == module.draw(name, 0) != module.draw(name, 1)


def test_the_bugs_are_patched_into_names_that_the_trainer_has(load):
    module = load("whyrl_runs")
    with module.injected(None):
        assert module.update.compute_advantages.func is module.faulty_advantages


def test_the_fit_recovers_how_often_each_cause_lies_behind_the_evidence(load):
    module = load("fit")
    counts = {("entropy_rose", "weight-decay"): 150, ("entropy_rose", "entropy-bonus"): 50, ("score_rose", "none"): 200}
    examples = [
        module.Example("task", frozenset([shown]), frozenset([cause]), count, is_public=False)
        for (shown, cause), count in counts.items()
    ]
    probabilities = module.fit(examples, module.Hyperparameters()).probabilities(["entropy_rose"])
    assert probabilities["weight-decay"] == pytest.approx(0.75, abs=0.05)
    assert probabilities["entropy-bonus"] == pytest.approx(0.25, abs=0.05)
