"""The search is run against simulated arms, whose true held-out accuracy is a known function of the step."""

from dataclasses import dataclass, field, replace
from pathlib import Path

import numpy as np
import pytest

from whyrl.doctor.experiment.arms import CONTROL, Arms, Look
from whyrl.doctor.experiment.candidates import Candidate, merge_candidates
from whyrl.doctor.experiment.plan import Failure, make_plan
from whyrl.doctor.experiment.result import summarize
from whyrl.doctor.experiment.scores import ItemScores, LoggedScore
from whyrl.doctor.experiment.search import Search
from whyrl.doctor.experiment.sweep import plan_sweep, run_sweep
from whyrl.doctor.report.ablation import pass_at_k_rows, render_ablation_page
from whyrl.errors import InputError
from whyrl.runs import Run

SETTINGS = {"train.lr": 1e-3, "algorithm.kl_coef": 5.0, "algorithm.entropy_coef": 1.0, "rollout.max_tokens": 8}
KL = Candidate({"algorithm.kl_coef": 0.0}, "strong-kl-anchor", 0.6, "")
ENTROPY = Candidate({"algorithm.entropy_coef": 0.0}, "entropy-bonus", 0.4, "")
LONGER = Candidate({"rollout.max_tokens": 16}, "length-cap", 0.5, "")
SLOWER, FASTER = (Candidate({"train.lr": lr}, "learning-rate", 0.03, "") for lr in (1e-4, 1e-2))
STALL, COLLAPSE = Failure("stall", ""), Failure("collapse", "", fork_step=20, shown_at=30, is_lasting=True)


@dataclass
class Simulation:
    accuracy: object  # It takes an arm's changes and a step.
    seed: int = 0
    items: int = 300
    trained: list = field(default_factory=list)
    discarded: set = field(default_factory=set)

    def accepts(self, changes):
        return True

    def score(self, changes, step):
        rng = np.random.default_rng([self.seed, step, *repr(changes).encode()])
        return ItemScores([{str(n): [float(rng.random() < self.accuracy(changes, step))] for n in range(self.items)}])

    def train(self, arms, until):
        self.trained += [(arm.name, until - arm.step) for arm in arms]
        return [Look(until, {s: self.score(arm.candidate.changes, s) for s in (arm.fork_step, until)}) for arm in arms]

    def discard(self, arm):
        self.discarded.add(arm.name)


def ablate(failure, candidates, accuracy, budget=120, **options):
    plan = make_plan(failure, merge_candidates(candidates, SETTINGS), 60, 60, budget)
    arms = Arms(simulation := Simulation(accuracy, **options), budget, 1, lambda arm: None)
    result = summarize(plan, arms, Search(plan, arms).run(), lambda arm: Path(arm.name))
    assert result.steps_spent == sum(steps for _, steps in simulation.trained) <= budget
    return result


def learns(step):
    return min(0.95, 0.3 + step / 80)


def collapses(step):
    return learns(step) if step < 25 else 0.05


def test_the_change_that_learns_is_proved_and_a_loser_is_dropped_early():
    result = ablate(STALL, [ENTROPY, KL], lambda changes, step: learns(step) if changes == KL.changes else 0.3)
    control, winner, loser = result.arms
    assert (result.verdict, result.cause, result.changes) == ("proved", "strong-kl-anchor", KL.changes)
    assert (control.changes, control.delta, control.ci) == ({}, 0, (0, 0))
    assert winner.ci[0] < learns(winner.step) - 0.3 < winner.ci[1]
    assert loser.step < winner.step


def test_two_changes_that_both_work_are_both_reported():
    result = ablate(STALL, [ENTROPY, KL], lambda changes, step: learns(step) if changes else 0.3)
    assert [arm.changes for arm in result.winners] == [KL.changes, ENTROPY.changes]
    assert "`algorithm.entropy_coef=0.0` works too" in result.summary


@pytest.mark.parametrize("seed", range(5))
def test_a_pair_is_found_within_the_default_budget_when_neither_change_works_alone(seed):
    both = KL.changes | ENTROPY.changes
    result = ablate(STALL, [ENTROPY, KL], lambda changes, step: learns(step) if changes == both else 0.3, seed=seed)
    assert (result.verdict, result.changes) == ("proved", both)
    assert "`strong-kl-anchor` and `entropy-bonus`" in result.summary


def test_a_lower_rate_that_only_postpones_the_collapse_proves_nothing():
    suspected = Candidate(SLOWER.changes, "learning-rate", 0.9, "")
    result = ablate(COLLAPSE, [suspected], lambda changes, step: 0.55 if changes else collapses(step))
    assert (result.verdict, result.cause, result.arms[1].status) == ("unresolved", None, "held")


def test_a_lower_rate_that_learns_yields_to_the_real_fix_and_alone_needs_other_evidence():
    def accuracy(changes, step):
        return learns(step) if changes else collapses(step)

    assert ablate(COLLAPSE, [SLOWER, ENTROPY], accuracy).cause == "entropy-bonus"
    assert ablate(COLLAPSE, [SLOWER], accuracy).verdict == "unresolved"
    assert ablate(COLLAPSE, [Candidate(SLOWER.changes, "learning-rate", 0.6, "")], accuracy).cause == "learning-rate"


def test_a_higher_rate_is_not_blamed_for_a_stall_without_other_evidence():
    assert ablate(STALL, [FASTER], lambda changes, step: learns(step) if changes else 0.3).verdict == "unresolved"


def test_a_fix_at_the_ceiling_is_proved_by_learning_from_step_0():
    result = ablate(COLLAPSE, [ENTROPY], lambda changes, step: min(0.9, 0.3 + step / 30) if changes or step < 25 else 0)
    assert (result.verdict, [arm.status for arm in result.arms]) == ("proved", ["control", "works", "learns"])


def test_a_longer_cap_that_raises_the_score_without_learning_does_not_win():
    assert ablate(STALL, [LONGER], lambda changes, step: 0.6 if changes else 0.0).verdict == "unresolved"


@pytest.mark.parametrize("failure", [STALL, COLLAPSE])
def test_no_other_arm_is_trained_if_the_control_does_not_fail(failure):
    result = ablate(failure, [KL], lambda changes, step: learns(step))
    assert (result.verdict, len(result.arms)) == ("did-not-reproduce", 1)


def test_a_run_that_learned_costs_nothing_and_is_not_convicted_by_a_better_setting():
    healthy, asked = Failure("none", ""), Candidate(FASTER.changes, None, 0.03, "", is_requested=True)
    assert ablate(healthy, [KL], learns, budget=100).verdict == "did-not-reproduce"
    assert ablate(healthy, [KL], learns).steps_spent == 0
    result = ablate(healthy, [asked], lambda changes, step: learns(step if changes else step // 3))
    assert (result.verdict, result.changes, result.arms[1].status) == ("did-not-reproduce", {}, "works")


def test_a_run_that_the_doctor_would_stop_is_not_cleared_by_an_earlier_gain():
    result = ablate(Failure("slow", "", objection="The sampler disagrees."), [SLOWER], learns)
    assert (result.verdict, result.steps_spent, result.summary[:22]) == ("unresolved", 0, "The sampler disagrees.")


def test_noise_is_not_proved_though_there_are_many_arms_and_looks():
    useless = [Candidate({f"key{n}": 1}, None, 0.5, "") for n in range(8)]
    results = [ablate(STALL, useless, lambda *_: 0.5, budget=400, seed=seed, items=40) for seed in range(20)]
    assert not any(result.verdict == "proved" for result in results)


@pytest.mark.parametrize("budget", range(4, 130, 9))
@pytest.mark.parametrize("failure", [STALL, COLLAPSE])
def test_no_budget_is_exceeded(failure, budget):
    def accuracy(changes, step):
        return 0.5 + step / 600 if changes else collapses(step) if failure is COLLAPSE else 0.5

    result = ablate(failure, [KL, ENTROPY, LONGER, SLOWER], accuracy, budget, items=40)
    assert result.steps_spent > 0 or "need a budget of" in result.summary


def test_a_control_that_is_still_learning_is_not_taken_to_have_failed(monkeypatch):
    train = Simulation.train
    monkeypatch.setattr(Simulation, "train", lambda *args: [replace(look, is_broken=True) for look in train(*args)])
    verdicts = {ablate(COLLAPSE, [KL], lambda _, step: learns(step), seed=seed).verdict for seed in range(5)}
    assert verdicts == {"did-not-reproduce"}


def test_a_change_of_pace_cannot_win_inside_a_pair_or_beside_another():
    def accuracy(changes, step):
        return learns(step) if "train.lr" in changes else collapses(step)

    both = Candidate({"train.lr": 1e-4, "algorithm.kl_coef": 10.0}, None, 0.03, "", is_requested=True)
    assert {ablate(COLLAPSE, [ENTROPY, SLOWER, both], accuracy, 300, seed=seed).verdict for seed in range(8)} == {
        "unresolved"
    }


def test_an_arm_keeps_its_name_when_the_order_changes(tmp_path):
    def names(*candidates):
        arms = Arms(Simulation(learns), 100, 1, print, tmp_path / "arms.json")
        return [arms.new(candidate, 0).name for candidate in (CONTROL, *candidates)]

    assert names(KL, ENTROPY) == ["control", "arm-1", "arm-2"]
    assert names(KL, LONGER, ENTROPY) == ["control", "arm-1", "arm-3", "arm-2"]


def sweep(budget):
    rates = [Candidate({"train.lr": lr}, None, 0.03, "", is_requested=True) for lr in (0.5, 1.5, 0.1, 1.0)]
    plan = plan_sweep(rates, 40, budget, 1)
    arms = Arms(Simulation(lambda changes, step: learns(step * changes.get("train.lr", 0))), plan.budget, 1, print)
    return summarize(plan, arms, run_sweep(plan, arms), lambda arm: Path(arm.name))


def test_a_sweep_ranks_every_arm_and_under_a_small_budget_finishes_only_the_best():
    assert [(arm.changes.get("train.lr"), arm.step) for arm in sweep(None).arms] == [
        (lr, 40) for lr in (None, 1.5, 1.0, 0.5, 0.1)
    ]
    assert (sweep(130).changes, sweep(130).steps_spent <= 130) == ({"train.lr": 1.5}, True)
    with pytest.raises(InputError, match="needs 110 steps at least"):
        sweep(100)


def test_the_interval_of_logged_means_covers_the_true_difference():
    rng, covered = np.random.default_rng(0), 0
    for _ in range(400):
        before = rng.beta(1, 2, 100)
        means = [float(rng.binomial(4, p).mean() / 4) for p in (before, before + 0.3 * (1 - before))]
        old, new = (LoggedScore([mean], mean * (1 - mean), 100, 4) for mean in means)
        covered += new.minus(old).low < 0.2 < new.minus(old).high
    assert covered >= 380


def test_pass_at_k_shows_the_diversity_that_equal_accuracy_hides():
    class Sampled(Simulation):
        def score(self, changes, step):
            """Give every arm an accuracy of a quarter. The control ends by always solving the same items."""
            is_certain = step and not changes
            items = {str(n): [float((n if is_certain else i) % 4 == 0) for i in range(4)] for n in range(40)}
            return ItemScores([items])

    plan, arms = plan_sweep([ENTROPY], 10, None, 1), Arms(Sampled(None), 20, 1, lambda arm: None)
    result = summarize(plan, arms, run_sweep(plan, arms), lambda arm: Path(arm.name))
    control, other = (arm.pass_at_k for arm in result.arms)
    assert (control.k, control.start, control.score, control.ci) == (4, 1, 0.25, (0, 0))
    assert (result.arms[1].delta, other.score, other.delta) == (0, 1, 0.75)
    assert 0.5 < other.ci[0] < 0.75 < other.ci[1]
    assert pass_at_k_rows(result)[1] == ["control", "pass@4", "1.000", "0.250", ""]
    log = Run.of_rows("control", "whyrl", [{"step": 1, "reward": 0.25}])
    assert "pass@4" in render_ablation_page(result, "sweep", [(result.arms[0], log)])


def test_pass_at_k_needs_several_samples_that_pass_or_fail():
    assert [arm.pass_at_k for arm in sweep(None).arms] == [None] * 5
    assert ItemScores([{"a": [0.5, 1.0]}]).tries == 0
    assert ItemScores([{"a": [None, 1.0], "b": [None, 0.0]}]).pass_at(2).mean == 0.5
