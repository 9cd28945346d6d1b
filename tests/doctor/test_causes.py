"""The doctor ranks the causes of a whole run, with probabilities, from the evidence that its log holds."""

import json
import math
import random
from dataclasses import replace

import numpy as np
import pytest
from drawn_curves import curve, flat, jump, serious, spiked
from log_files import read_one
from simulated_runs import healthy_run, run_of

from whyrl.cli.output import plain
from whyrl.doctor import catalogue
from whyrl.doctor.causes.evidence import all_evidence
from whyrl.doctor.causes.evidence.registry import NO_FAULT
from whyrl.doctor.causes.model import hypotheses, shipped_model
from whyrl.doctor.diagnose import diagnose_run
from whyrl.doctor.verdict import reason_to_stop
from whyrl.recipe.schema import DEFAULTS
from whyrl.runs import Crash, Sample
from whyrl.runs.signals import is_signal

RISING = curve((1, 0.2), (100, 0.8))
COLLAPSING = curve((1, 0.2), (64, 0.6), (70, 0.03), (100, 0.03))
FLAT = {"reward": flat(0.4, noise=0.04), "zero_variance": flat(0.2), "grad_norm": flat(0.5), "entropy": flat(0.4)}
OVER = {"train.steps": 100}


def ids(diagnosis):
    return [cause.id for cause in diagnosis.causes]


def rollouts(grade, accuracy=0.5):
    """Return groups of eight short answers, scored by `grade(is_right, rng)`."""
    rng, samples = random.Random(0), []
    for group in range(100):
        for _ in range(8):
            is_right = rng.random() < accuracy
            text = f"The answer is {group if is_right else group + rng.randint(1, 2)}."
            samples.append(Sample(group + 1, f"Problem {group}", text, float(grade(is_right, rng)), answer=str(group)))
    return samples


def test_evidence_and_weights_name_only_what_exists():
    for hypothesis in set(hypotheses()) - {NO_FAULT}:
        assert catalogue.entry(hypothesis.partition("/")[0]).kind == "cause"
    needs = {need for each in all_evidence().values() for need in each.needs} - {"rollouts", "eval/", "reward/"}
    assert [need for need in needs if not is_signal(need) and need not in DEFAULTS] == []
    model = shipped_model()
    assert model.prior.keys() == set(hypotheses()), "Fit the weights again."
    assert {name for row in model.particular.values() for name in row} <= all_evidence().keys()


def test_evidence_that_identifies_a_cause_always_raises_it():
    model = shipped_model()
    for name, each in all_evidence().items():
        for cause in each.links.get("identifies", ()):
            assert model.probabilities([name])[cause] > 3 * model.probabilities([])[cause], name


def test_the_json_has_one_ranking_whose_probabilities_sum_to_at_most_one():
    document = plain(diagnose_run(run_of({"reward": COLLAPSING, "lr": flat(1e-2)})))
    probabilities = [cause["probability"] for cause in document["causes"]]
    assert document["last_step"] == 100
    assert document["causes"][0].keys() == {"id", "probability", "why", "check", "fix"}
    assert probabilities == sorted(probabilities, reverse=True)
    assert 0.6 <= probabilities[0] <= sum(probabilities) <= 1


@pytest.mark.parametrize(
    ("key", "value", "cause"),
    [
        ("algorithm.kl_coef", 10.0, "strong-kl-anchor"),
        ("rollout.temperature", 3.0, "high-temperature"),
        ("train.weight_decay", 50.0, "weight-decay"),
    ],
)
def test_a_setting_far_out_of_range_is_stated_with_its_value(key, value, cause):
    curves = {"reward": FLAT["reward"], "lr": flat(5e-4)}
    stated = diagnose_run(run_of(curves, settings=OVER | {key: value})).stated_cause
    assert stated.id == cause
    assert f"{value:g}" in stated.why


def test_default_settings_speak_for_no_cause():
    defaults = {key: value for key, value in DEFAULTS.items() if key not in ("train.lr", "train.steps")}
    for curves in (FLAT, {"reward": COLLAPSING}):
        bare, known = (diagnose_run(run_of(curves, settings=OVER | each)) for each in ({}, defaults))
        assert {cause.why for cause in known.causes if cause.id in ids(bare)} <= {cause.why for cause in bare.causes}
        assert known.stated_cause is None


@pytest.mark.parametrize(
    ("curves", "settings"), [({"mismatch": flat(0.01)}, {}), ({}, {"sampler.engine": "local"})], ids=["flat", "none"]
)
def test_a_flat_gap_or_no_separate_sampler_rules_out_stale_weights(curves, settings):
    diagnosis = diagnose_run(run_of(FLAT | curves, "trl", settings=OVER | settings))
    assert diagnosis.verdict == "stalled"
    assert "stale-weights" not in [cause.id for each in (diagnosis, *diagnosis.findings) for cause in each.causes]


def test_a_flat_reward_alone_cannot_tell_and_says_what_would():
    diagnosis = diagnose_run(run_of({"reward": FLAT["reward"]}, settings=OVER))
    assert (diagnosis.verdict, diagnosis.stated_cause) == ("stalled", None)
    assert len(diagnosis.causes) >= 3
    assert diagnosis.next_check.startswith(("To tell, run the checks, or log ", "To tell, run the checks, or pass "))


def test_a_healthy_run_has_no_causes():
    diagnosis = diagnose_run(run_of({"reward": RISING}))
    assert (diagnosis.verdict, diagnosis.causes, diagnosis.next_check) == ("healthy", [], "")


def test_a_fault_in_the_settings_is_a_warning_before_the_curves_show_it():
    diagnosis = diagnose_run(run_of({"reward": FLAT["reward"][:10]}, settings={"algorithm.kl_coef": 20.0}))
    assert (diagnosis.verdict, ids(diagnosis)[0], reason_to_stop(diagnosis)) == ("at-risk", "strong-kl-anchor", None)


@pytest.mark.parametrize(
    ("grade", "cause"),
    [
        (lambda is_right, rng: not is_right, "inverted-reward"),
        (lambda is_right, rng: rng.random() < 0.5, "unreliable-reward"),
        (lambda is_right, rng: rng.random() < 0.5 if rng.random() < 0.7 else is_right, "unreliable-reward"),
        (lambda is_right, rng: True, "reward-false-positive"),
    ],
    ids=["inverted", "misordered", "noisy", "accepts anything"],
)
def test_rollouts_show_a_faulty_reward(grade, cause):
    diagnosis = diagnose_run(run_of({"reward": flat(0.5, noise=0.05)}, settings=OVER, samples=rollouts(grade)))
    assert diagnosis.stated_cause.id == cause


def test_a_sound_reward_is_not_suspected():
    diagnosis = diagnose_run(run_of(FLAT, settings=OVER, samples=rollouts(lambda is_right, rng: is_right)))
    assert not {"inverted-reward", "unreliable-reward", "reward-false-positive"} & set(ids(diagnosis))


def test_the_kl_term_shows_in_the_loss_without_the_settings():
    kl = flat(0.004, noise=0.001)
    stated = diagnose_run(run_of(FLAT | {"kl": kl, "loss": 8 * kl}, settings=OVER)).stated_cause
    assert (stated.id, "8 times the KL" in stated.why) == ("strong-kl-anchor", True)


def test_a_zero_gradient_despite_reward_variance_is_found_at_once():
    curves = {name: values[:3] for name, values in (FLAT | {"grad_norm": np.zeros(100)}).items()}
    diagnosis = diagnose_run(run_of(curves))
    assert (diagnosis.verdict, diagnosis.stated_cause.id, diagnosis.last_good_step) == ("broken", "no-gradient", None)


def test_a_norm_of_zero_in_a_run_that_learns_is_a_placeholder():
    assert diagnose_run(run_of(FLAT | {"reward": RISING, "grad_norm": np.zeros(100)})).verdict == "healthy"


def test_truncation_far_below_the_cap_is_the_stop_token():
    curves = {"reward": flat(0.35), "truncated": flat(0.97, noise=0.005), "response_length": flat(350, noise=15)}
    assert ids(diagnose_run(run_of(curves, settings={"rollout.max_tokens": 2048})))[0] == "eos-mismatch"


def test_three_fully_truncated_rows_are_enough():
    levels = {"reward": 0, "truncated": 1, "response_length": 256, "grad_norm": 0, "zero_variance": 1}
    diagnosis = diagnose_run(run_of({name: np.full(3, level) for name, level in levels.items()}))
    assert (diagnosis.verdict, diagnosis.stated_cause.id) == ("stalled", "length-cap")


def test_a_crash_after_a_nan_is_its_consequence():
    crash = Crash(25, "RuntimeError: probability tensor contains either `inf`, `nan` or element < 0")
    diagnosis = diagnose_run(
        run_of({"reward": flat(0.3)[:25], "grad_norm": np.r_[flat(0.5)[:24], math.nan]}, crash=crash)
    )
    assert diagnosis.summary.startswith("NaN or infinity (from step 25)")
    assert diagnosis.last_good_step == 24
    assert "non-finite-logits" not in ids(diagnosis)


def test_what_follows_a_nan_is_no_evidence():
    nan = np.where(np.arange(1, 101) >= 90, math.nan, 0)
    curves = {"reward": np.where(np.arange(1, 101) > 90, 0, RISING), "response_length": jump(600, 4096, at=91)}
    diagnosis = diagnose_run(run_of(curves | {"grad_norm": flat(0.2) + nan, "kl": flat(0.01) + nan}))
    assert diagnosis.summary.startswith("NaN or infinity (from step 90)")
    assert ids(diagnosis)[0] == "kl-estimator"
    assert diagnosis.stated_cause is None  # An overflow in half precision would look the same.


def test_an_unknown_crash_is_said_to_be_unknown():
    diagnosis = diagnose_run(run_of({"reward": RISING}, crash=Crash(100, "ZeroDivisionError: oops")))
    assert diagnosis.causes == []
    assert "does not know this error" in diagnosis.next_check


def test_a_held_out_score_that_stays_at_zero_is_not_healthy_and_loses_no_weights():
    diagnosis = diagnose_run(run_of({"reward": RISING, "eval/a": dict.fromkeys((10, 50, 100), 0.0)}))
    assert (diagnosis.verdict, ids(diagnosis)[0], reason_to_stop(diagnosis)) == ("stalled", "eval-method", None)


def test_kl_that_explodes_is_not_cured_by_removing_the_kl_term():
    kl = np.r_[np.geomspace(0.001, 400, 12), np.full(88, 2.0)]
    kl[[22, 37]] = 2000, 300
    diagnosis = diagnose_run(run_of({"reward": flat(0.5, noise=0.1), "kl": kl}))
    assert diagnosis.verdict == "broken"
    assert ids(diagnosis)[0] in ("learning-rate", "weak-kl-anchor")


def test_an_agent_that_learns_to_quit_is_broken(tmp_path):
    columns = zip(np.maximum(np.linspace(3.8, 0, 24), 1), np.linspace(0.3, 0.04, 24), strict=True)
    rows = [
        {"mean_reward": -0.9 + 0.01 * (n % 3), "mean_steps": t, "success_rate": s} for n, (t, s) in enumerate(columns)
    ]
    diagnosis = diagnose_run(read_one(tmp_path, rows))
    assert serious(diagnosis)["strategy-shift"].severity == "critical"
    assert ids(diagnosis)[0] in ("penalty-outweighs-task", "ungated-auxiliary")


def test_a_falling_reward_is_not_called_stable():
    diagnosis = diagnose_run(run_of({"reward": curve((1, 0.5), (100, 0.44), noise=0.02)}, settings=OVER))
    assert diagnosis.summary.startswith("Not learning, and the reward is falling")


def test_entropy_that_fell_while_the_run_learned_is_not_blamed_for_a_later_cliff():
    curves = {"reward": curve((1, 0.05), (60, 0.4), (88, 0.45), (89, 0.1), (100, 0.1), noise=0.01)}
    diagnosis = diagnose_run(run_of(curves | {"entropy": curve((1, 0.5), (30, 0.08), (100, 0.07), noise=0.002)}))
    assert list(serious(diagnosis)) == ["reward-collapse"]


def test_a_noisy_run_whose_held_out_score_rose_is_not_stopped():
    curves = {"reward": flat(0.25, noise=0.4), "eval/a": {25: 0.27, 50: 0.28, 75: 0.305, 100: 0.29}}
    assert diagnose_run(run_of(curves, settings=OVER)).verdict == "at-risk"


def test_a_short_noisy_run_is_stalled_only_if_a_cause_is_stated():
    run = run_of({"reward": flat(0.4, noise=0.3)[:50]}, settings={"train.steps": 50})
    assert diagnose_run(run).verdict == "at-risk"
    assert diagnose_run(replace(run, settings=run.settings | {"algorithm.kl_coef": 10.0})).verdict == "stalled"


@pytest.mark.parametrize(
    "curves",
    [
        {"reward": RISING, "kl": np.r_[spiked(flat(0.01), [20, 45, 70], 500)[:99], 2]},
        {"reward": curve((1, 0.03), (100, 0.22)), "turns": curve((1, 3), (30, 1.3), (100, 1.3))},
        {"reward": RISING, "eval/aime24": dict.fromkeys((0, 50, 100), 0.0)},
    ],
    ids=["KL spikes", "fewer turns", "a hard set"],
)
def test_a_run_that_learns_is_not_stopped_for_an_oddity(curves):
    assert diagnose_run(run_of(curves)).verdict == "healthy"


def test_partial_credit_is_no_reward_for_wrong_answers():
    samples = rollouts(lambda is_right, rng: 1 if is_right else -1 if rng.random() < 0.05 else 0.1)
    assert diagnose_run(run_of({"reward": RISING}, samples=samples)).verdict == "healthy"


@pytest.mark.parametrize("name", ["incorrect_answer", "accuracy_gap"])
def test_a_component_with_a_negative_weight_is_not_an_inverted_reward(name):
    samples = [replace(each, components={name: 1 - each.reward}) for each in rollouts(lambda is_right, rng: is_right)]
    assert diagnose_run(run_of({"reward": RISING}, samples=samples)).verdict != "broken"


def test_a_fault_of_the_last_few_steps_is_not_averaged_away():
    curves = {"reward": curve((1, 0.2), (306, 0.7)), "unscored": np.r_[np.zeros(300), np.full(6, 0.95)]}
    assert diagnose_run(run_of(curves)).stated_cause.id == "missing-reward"


@pytest.mark.parametrize(
    "settings", [{"algorithm.entropy_coef": 0.01}, {"algorithm.updates": 8, "algorithm.epochs": 1}]
)
def test_a_common_setting_is_not_blamed_if_its_own_signal_is_calm(settings):
    curves = {"reward": COLLAPSING, "entropy": flat(0.4), "ratio_max": flat(1.3), "clip_fraction": flat(0.001)}
    assert diagnose_run(run_of(curves, settings=settings)).stated_cause is None


def test_a_reward_that_steps_down_without_any_spread_is_a_collapse():
    curves = {"reward": np.repeat([0.0, -1.0], 20), "reward_std": np.zeros(40)}
    assert "reward-collapse" in serious(diagnose_run(run_of(curves)))


def test_a_run_that_learns_only_the_format_score_is_at_risk():
    diagnosis = diagnose_run(run_of({"reward": curve((1, 0.04), (60, 0.1), (200, 0.1))}))
    assert (diagnosis.verdict, ids(diagnosis)[0]) == ("at-risk", "task-too-hard")


def test_a_bonus_is_not_blamed_while_correctness_rises_too():
    parts = {"reward/accuracy": curve((1, 0.3), (100, 0.42), noise=0.35), "reward/format": curve((1, 0.1), (100, 0.3))}
    assert diagnose_run(run_of(parts | {"reward": sum(parts.values())})).causes == []


def test_counters_and_weights_are_no_reward_components(tmp_path):
    others = {"misbehavior_counts/reward_hacking": 4, "reward_schedule/weights/accuracy": 0.1, "format_reward": 1}
    run = read_one(tmp_path, [{"step": step, "reward": step / 50} | others for step in range(40)])
    assert list(run.family("reward")) == ["reward/format"]


def test_an_agents_max_steps_is_not_the_planned_steps(tmp_path):
    (tmp_path / "config.json").write_text(json.dumps({"env": {"max_steps": 6}}))
    run = read_one(tmp_path, [{"step": step, "reward": 0.5, "max_steps": 6} for step in range(40)])
    assert diagnose_run(replace(run, crash=Crash(39, "OSError: No space left on device"))).verdict == "broken"


@pytest.mark.parametrize("sign", [1, -1])
def test_a_kl_that_is_logged_as_a_signed_log_ratio_is_read_with_either_sign(tmp_path, sign):
    ratios = curve((1, 0), (100, 0.05), noise=0.01) - 0.015
    run = read_one(tmp_path, [{"step": n, "reward": RISING[n], "kl": sign * ratios[n]} for n in range(100)])
    assert (run.signals["kl"].unit, run.signals["kl"].values[-10:].mean() > 0) == ("signed log-ratio", True)
    assert diagnose_run(run).verdict == "healthy"


@pytest.mark.parametrize("seed", range(10))
def test_no_cause_is_stated_for_a_simulated_healthy_run(seed):
    assert diagnose_run(healthy_run(seed)).stated_cause is None


@pytest.mark.parametrize(
    ("entropy", "zero_variance", "cause"),
    [
        (curve((1, 0.45), (30, 0.1), (100, 0.06)), curve((1, 0.4), (35, 0.9), (100, 0.98)), "unchecked-sharpening"),
        (curve((1, 0.45), (40, 0.4), (41, 0.03), (100, 0.03)), jump(0.4, 1.0, 41, noise=0), "sampling-override"),
        (curve((1, 0.45), (40, 0.14), (100, 0.14)), np.where(np.arange(100) < 40, 0.4, 1.0), "sampling-override"),
    ],
)
def test_a_slow_loss_of_variance_is_not_blamed_on_the_sampler(entropy, zero_variance, cause):
    reward = curve((1, 0.15), (30, 0.25), (100, 0.25), noise=0.1)
    run = run_of({"reward": reward, "entropy": entropy, "zero_variance": zero_variance, "response_length": flat(5)})
    assert ids(diagnose_run(run))[0] == cause


@pytest.mark.parametrize(("fallen", "cause"), [("unanswerable", "unrewarded-abstention"), ("gsm8k", "forgetting")])
def test_lost_abstention_is_told_from_forgetting(fallen, cause):
    evals = {"eval/heldout": curve((1, 0.5), (100, 0.9)), f"eval/{fallen}": curve((1, 0.6), (40, 0.02), (100, 0.02))}
    assert ids(diagnose_run(run_of({"reward": RISING, **evals})))[0] == cause


def test_abstention_is_not_blamed_if_every_set_falls():
    evals = {f"eval/{name}": curve((1, 0.6), (100, 0.05)) for name in ("heldout", "gsm8k", "unanswerable")}
    assert "unrewarded-abstention" not in ids(diagnose_run(run_of({"reward": RISING, **evals})))


def test_an_abstention_that_rose_before_it_fell_was_rewarded():
    broke = curve((1, 0.6), (30, 0.9), (60, 0.9), (70, 0.02), (100, 0.02))
    run = run_of({"reward": RISING, "eval/heldout": curve((1, 0.5), (100, 0.9)), "eval/unanswerable": broke})
    assert "unrewarded-abstention" not in ids(diagnose_run(run))


def test_a_reference_that_is_text_is_not_graded_again_as_a_number():
    samples = [Sample(n // 8, f"Label {n} 0", f"{n} red 0 red", 0.0, answer=f"{n} red 0 green") for n in range(200)]
    diagnosis = diagnose_run(replace(run_of({"reward": flat(0.2)}), samples=samples))
    assert "reward-false-negative" not in [finding.id for finding in diagnosis.findings]


def test_an_easier_eval_set_does_not_put_the_training_references_in_doubt():
    curves = {"reward": flat(0.0), "zero_variance": flat(1.0, noise=0), "eval/heldout": flat(0.0)}
    diagnosis = diagnose_run(run_of(curves | {"eval/easy": flat(0.3)}))
    assert ids(diagnosis) == ids(diagnose_run(run_of(curves)))


@pytest.mark.parametrize("differs_earlier", [True, False])
def test_episodes_are_repeats_only_if_every_turn_is(tmp_path, differs_earlier):
    def row(number):
        turns = [
            ("assistant", f"{number % 2 * differs_earlier}"),
            ("user", "On"),
            ("assistant", "Done"),
        ]
        messages = [{"role": role, "content": content} for role, content in turns]
        return {"step": number // 8, "prompt": "Go", "completion": messages, "reward": number % 2}

    found = serious(diagnose_run(read_one(tmp_path, list(map(row, range(320))))))
    assert ("unreliable-reward" in found) != differs_earlier


def test_a_run_that_has_hardly_begun_to_learn_is_not_healthy():
    reward = np.where(np.isin(np.arange(100), (78, 85, 96, 97, 99)), 0.06, 0.0)
    curves = {"reward": reward, "zero_variance": 1 - 5 * reward, "eval/heldout": curve((1, 0.005), (100, 0.04))}
    assert "no-reward-variance" in serious(diagnose_run(run_of(curves)))
