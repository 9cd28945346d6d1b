"""Each symptom beside its harmless look-alike, on curves drawn here."""

import json
from dataclasses import asdict, replace

import numpy as np
import pytest
from drawn_curves import curve, flat, jump, serious, spiked
from hypothesis import given, settings
from hypothesis import strategies as st
from simulated_runs import healthy_run, run_of

from whyrl.doctor import catalogue
from whyrl.doctor.detectors.registry import DETECTORS
from whyrl.doctor.diagnose import diagnose_run
from whyrl.runs import Crash, Run, Signal
from whyrl.runs.signals import FAMILIES, SIGNALS

RISING = curve((1, 0.2), (100, 0.7))
PLATEAU = curve((1, 0.2), (25, 0.45), (100, 0.45))
COLLAPSING = curve((1, 0.2), (64, 0.6), (70, 0.03), (100, 0.03))
TO_CEILING = np.minimum(curve((1, 0.3), (40, 1), (100, 1), noise=0.01), 1)

# symptom, verdict, onset, curves
SYMPTOMS = [
    ("reward-collapse", "broken", 66, {"reward": COLLAPSING}),
    ("reward-collapse", "broken", 66, {"reward": 10 * COLLAPSING - 8}),
    ("reward-collapse", "broken", 2, {"reward": np.r_[0.3, np.zeros(20)]}),
    ("reward-collapse", "broken", 2, {"reward": np.r_[0.4, flat(0.1, noise=0.7).clip(0)], "eval/a": {0: 0.4, 99: 0.1}}),
    ("reward-collapse", "at-risk", 60, {"reward": curve((1, 0.3), (30, 0.7), (59, 0.7), (62, 0.5), (100, 0.5))}),
    ("no-reward-variance", "broken", 1, {"reward": np.zeros(15)}),
    ("no-reward-variance", "broken", 1, {"reward": np.ones(40), "zero_variance": np.ones(40)}),
    ("no-reward-variance", "broken", 20, {"reward": curve((1, -3), (20, -1), (60, -1), noise=0)}),
    ("no-learning", "stalled", 1, {"reward": flat(0.3)}),
    ("no-learning", "at-risk", 1, {"reward": flat(0.3)[:60]}),
    ("no-learning", "stalled", 1, {"teacher_kl": flat(2)}),
    (
        "dead-reward-component",
        "stalled",
        1,
        {"reward": flat(0.3), "reward/accuracy": flat(0), "reward/format": flat(0.3)},
    ),
    (
        "reward-hacking",
        "broken",
        60,
        {"reward": 5 * RISING, "reward/accuracy": jump(0.4, 0.02), "reward/style": RISING},
    ),
    ("reward-hacking", "at-risk", 1, {"reward": RISING, "eval/a": dict.fromkeys(range(0, 101, 20), 0.305)}),
    ("eval-regression", "broken", 75, {"reward": PLATEAU, "eval/a": {0: 0.4, 25: 0.5, 50: 0.55, 75: 0.2, 100: 0.15}}),
    ("eval-regression", "at-risk", 100, {"reward": RISING, "eval/a": {0: 30, 100: 60}, "eval/b": {0: 70, 100: 45}}),
    (
        "source-regression",
        "at-risk",
        60,
        {"reward": RISING, "source/a/reward": RISING, "source/b/reward": jump(0.6, 0.2)},
    ),
    ("entropy-collapse", "broken", 60, {"reward": PLATEAU, "entropy": jump(1, 1e-5)}),
    ("entropy-collapse", "at-risk", 60, {"reward": PLATEAU, "entropy": jump(1, 0.1), "zero_variance": jump(0.2, 0.72)}),
    ("entropy-explosion", "broken", 60, {"reward": COLLAPSING, "entropy": jump(0.5, 3)}),
    ("length-collapse", "broken", 60, {"reward": PLATEAU, "response_length": jump(300, 8)}),
    ("length-explosion", "at-risk", 60, {"reward": PLATEAU, "response_length": jump(200, 900)}),
    ("truncation", "broken", 1, {"reward": flat(0.1)[:12], "truncated": flat(0.9, noise=0.02)[:12]}),
    ("truncation", "broken", 62, {"reward": PLATEAU, "response_length": jump(200, 256, noise=0)}),
    ("kl-blowup", "broken", 60, {"reward": PLATEAU, "kl": jump(0.02, 40)}),
    ("kl-blowup", "stalled", 1, {"reward": flat(0.3), "kl": flat(0.8)}),
    ("kl-blowup", "broken", 60, {"teacher_kl": jump(0.3, 3)}),
    ("gradient-spike", "at-risk", 60, {"reward": PLATEAU, "grad_norm": jump(0.5, 30)}),
    ("gradient-spike", "broken", 58, {"reward": COLLAPSING, "grad_norm": spiked(flat(0.5), 58, 900)}),
    ("non-finite", "broken", 96, {"reward": RISING, "grad_norm": spiked(flat(1), range(96, 101), np.nan)}),
    ("non-finite", "at-risk", 60, {"reward": RISING, "unscored": jump(0, 0.5)}),
    ("ratio-explosion", "broken", 60, {"reward": COLLAPSING, "clip_fraction": jump(0.01, 0.6)}),
    ("sampler-mismatch", "stalled", 60, {"reward": flat(0.3), "mismatch": jump(0.01, 0.3)}),
    ("router-collapse", "at-risk", 60, {"reward": RISING, "router/entropy": jump(3, 1, noise=0.01)}),
    ("strategy-shift", "at-risk", 60, {"reward": PLATEAU, "turns": jump(2, 3.6)}),
    ("slowdown", "at-risk", 60, {"reward": RISING, "time/step": jump(10, 45), "response_length": flat(300)}),
    ("memory-growth", "at-risk", 21, {"reward": RISING, "memory": curve((1, 20), (100, 70), noise=0)}),
]

# the info finding that it gives, if any; curves
HARMLESS = [
    ("productive-sharpening", {"reward": RISING, "entropy": curve((1, 0.9), (40, 0.02), (100, 0.02))}),
    ("isolated-spike", {"reward": RISING, "kl": spiked(flat(0.02), [30, 100], 5e4)}),
    ("no-reward-variance", {"reward": TO_CEILING, "zero_variance": jump(0.3, 0.98, at=40, noise=0.01)}),
    ("dead-reward-component", {"reward": RISING, "reward/accuracy": RISING, "reward/strict_format": flat(0)}),
    ("non-finite", {"reward": RISING, "grad_norm": spiked(flat(1), [1, 2, 50], np.inf)}),
    ("reward-collapse", {"reward": curve((1, 0.3), (40, 0.6), (44, 0.1), (55, 0.1), (60, 0.6), (100, 0.8))}),
    ("noisy-eval", {"reward": RISING, "eval/contest": {0: 7 / 30, 50: 8 / 30, 100: 4 / 30}}),
    ("loss-near-zero", {"reward": RISING, "loss": flat(0), "grad_norm": flat(0.4)}),
    ("length-collapse", {"reward": TO_CEILING, "reward/accuracy": TO_CEILING, "response_length": jump(300, 8, at=20)}),
    (None, {"reward": RISING, "response_length": curve((1, 200), (100, 1500))}),
    (None, {"reward": 4 * RISING, "reward/accuracy": curve((1, -0.4), (100, -0.05))}),
    (None, {"reward": flat(0.96, noise=0.01)}),
    (None, {"reward": flat(0), "teacher_kl": curve((1, 2), (100, 0.3))}),
    (None, {"eval/a": {0: 0.2, 50: 0.4, 100: 0.5}}),
]


@pytest.mark.parametrize(("symptom", "verdict", "onset", "curves"), SYMPTOMS, ids=[case[0] for case in SYMPTOMS])
def test_a_symptom_is_named_dated_and_explained(symptom, verdict, onset, curves):
    diagnosis = diagnose_run(run_of(curves))
    finding = serious(diagnosis)[symptom]
    assert diagnosis.verdict == verdict
    assert finding.onset_step == pytest.approx(onset, abs=3)
    assert any(character.isdigit() for character in finding.evidence)
    assert finding.causes
    assert all(cause.why and cause.check and cause.fix for cause in finding.causes)


@pytest.mark.parametrize(("note", "curves"), HARMLESS, ids=[str(case[0]) for case in HARMLESS])
def test_a_healthy_run_raises_no_alarm(note, curves):
    diagnosis = diagnose_run(run_of(curves))
    assert (diagnosis.verdict, diagnosis.action, serious(diagnosis)) == ("healthy", "continue", {})
    assert note is None or note in [finding.id for finding in diagnosis.findings]


@pytest.mark.parametrize("curves", [{}, {"reward": [0.1, 0.5, 0.9]}, {"entropy": flat(1)}, {"reward": flat(0.3)[:30]}])
def test_a_log_with_too_little_data_is_inconclusive(curves):
    assert diagnose_run(run_of(curves)).verdict == "inconclusive"


def test_a_flat_run_is_called_stalled_sooner_the_nearer_it_is_to_its_planned_end():
    def verdict(steps, planned):
        return diagnose_run(run_of({"reward": flat(0.3)[:steps]}, settings={"train.steps": planned})).verdict

    assert [verdict(100, 1000), verdict(100, 150), verdict(40, 40)] == ["inconclusive", "stalled", "stalled"]


def test_supervised_logs_are_not_judged():
    assert diagnose_run(run_of({"loss": flat(1)}, method="sft")).verdict == "not-rl"


def test_the_timeline_is_in_order_and_the_last_good_step_precedes_the_first_symptom():
    reward = curve((1, 0.2), (40, 0.6), (64, 0.6), (70, 0.03), (100, 0.03))
    run = run_of({"reward": reward, "entropy": jump(0.5, 3, at=55), "response_length": jump(200, 700, at=75)})
    diagnosis = diagnose_run(run)
    assert list(serious(diagnosis)) == ["entropy-explosion", "reward-collapse", "length-explosion"]
    assert "reward rose" in diagnosis.story[0]
    assert all(f.evidence in line for f, line in zip(serious(diagnosis).values(), diagnosis.story[1:], strict=True))
    assert (diagnosis.action, diagnosis.last_good_step) == ("rollback", pytest.approx(53, abs=2))
    assert diagnose_run(run.until(50)).verdict == "healthy"
    assert diagnose_run(run.until(73)).verdict == "broken"


def test_the_last_good_step_precedes_the_update_that_spoiled_the_rollouts():
    diagnosis = diagnose_run(run_of({"reward": curve((1, 0.2), (40, 0.8), (59, 0.8), (60, 0.03), (100, 0.03))}))
    assert (serious(diagnosis)["reward-collapse"].onset_step, diagnosis.last_good_step) == (60, 58)


def test_a_run_broken_from_its_start_has_no_good_step():
    diagnosis = diagnose_run(run_of({"reward": np.zeros(30), "truncated": np.ones(30)}))
    assert (diagnosis.action, diagnosis.last_good_step) == ("stop", None)


def test_unchecked_names_what_is_missing():
    unchecked = {each.id: each.needs for each in diagnose_run(run_of({"reward": RISING, "kl": [0, 0.1]})).unchecked}
    assert (unchecked["eval-regression"], unchecked["kl-blowup"]) == ("eval", "more steps of kl")
    assert "reward-collapse" not in unchecked


EXPLODING = {"reward": COLLAPSING, "entropy": jump(0.5, 3)}
DEAD = {"reward": flat(0), "zero_variance": flat(1, noise=0)}
TRUNCATED = {**DEAD, "truncated": flat(0.9, noise=0.01)}


@pytest.mark.parametrize(
    ("curves", "recipe", "symptom", "cause"),
    [
        (EXPLODING, {"algorithm.entropy_coef": 0.1}, "entropy-explosion", "entropy-bonus"),
        (EXPLODING, {"algorithm.entropy_coef": 0.1}, "reward-collapse", "entropy-bonus"),
        (EXPLODING, {"algorithm.entropy_coef": 0, "algorithm.epochs": 8}, "entropy-explosion", "off-policy-drift"),
        (EXPLODING, {"algorithm.entropy_coef": 0, "train.lr": 1e-2}, "entropy-explosion", "learning-rate"),
        (DEAD, {}, "no-reward-variance", "task-too-hard"),
        ({**DEAD, "eval/a": {0: 0.4, 100: 0.4}}, {}, "no-reward-variance", "reward-false-negative"),
        (TRUNCATED, {}, "no-reward-variance", "length-cap"),
        ({**TRUNCATED, "reward": flat(0.4)}, {"algorithm.mask_truncated": True}, "truncation", "masked-truncation"),
        ({**DEAD, "reward": np.ones(100)}, {}, "no-reward-variance", "task-too-easy"),
        ({"reward": flat(0.3), "mismatch": curve((1, 0.001), (100, 0.4))}, {}, "no-learning", "stale-weights"),
        ({"reward": flat(0.3), "mismatch": flat(0.4)}, {}, "sampler-mismatch", "lossy-rollout"),
        ({"reward": flat(0.3), "mismatch": curve((1, 0.5), (100, 3))}, {}, "sampler-mismatch", "lossy-rollout"),
        ({"reward": flat(0.3), "kl": flat(0.8)}, {}, "kl-blowup", "wrong-reference"),
        ({**DEAD, "reward": flat(0.5, noise=0.3)}, {}, "no-reward-variance", "sampling-override"),
        ({**TRUNCATED, "zero_variance": flat(0.1), "grad_norm": flat(0)}, {}, "truncation", "masked-truncation"),
        ({**TRUNCATED, "reward": flat(0.9, noise=0.01)}, {}, "no-reward-variance", "length-cap"),
        ({**EXPLODING, "loss": -0.2 * EXPLODING["entropy"], "lr": flat(1e-3)}, {}, "reward-collapse", "entropy-bonus"),
        (
            {"reward": COLLAPSING, "ratio_max": flat(4), "clip_fraction": flat(0), "lr": flat(1e-3)},
            {},
            "reward-collapse",
            "off-policy-drift",
        ),
        ({"reward": flat(0.5), "loss": flat(np.nan), "lr": flat(1e-3)}, {}, "non-finite", "padding-in-loss"),
        ({"teacher_kl": flat(2)}, {}, "no-learning", "tokenizer-mismatch"),
    ],
)
def test_the_evidence_decides_the_first_cause(curves, recipe, symptom, cause):
    first = serious(diagnose_run(run_of(curves, settings=recipe)))[symptom].causes[0]
    assert first.id == cause
    assert first.why.startswith("Here ")


def test_a_mismatch_on_stale_steps_only_is_blamed_on_the_lag():
    def findings(gap):
        lagging = {"reward": PLATEAU, "staleness": np.r_[0, np.full(99, 2)], "mismatch": np.r_[1e-6, gap[1:]]}
        return serious(diagnose_run(run_of(lagging, settings={"algorithm.updates": 1, "algorithm.epochs": 1})))

    assert findings(flat(0.08)) == {}
    causes = [cause.id for cause in findings(flat(0.4))["sampler-mismatch"].causes]
    assert causes[0] == "off-policy-drift"
    assert not {"stale-weights", "numerics-mismatch"} & set(causes)
    assert findings(curve((1, 0.02), (100, 1)))["sampler-mismatch"].causes[0].id == "stale-weights"


def test_a_setting_rules_a_cause_out():
    finding = serious(diagnose_run(run_of(EXPLODING, settings={"algorithm.entropy_coef": 0.0})))["entropy-explosion"]
    assert "entropy-bonus" not in [cause.id for cause in finding.causes]


def test_the_fix_is_in_the_terms_of_the_framework():
    fixes = {
        name: serious(diagnose_run(run_of(TRUNCATED, name)))["truncation"].causes[0].fix for name in ("trl", "verl")
    }
    assert "max_completion_length" in fixes["trl"]
    assert "max_response_length" in fixes["verl"]


@pytest.mark.parametrize(
    ("error", "cause"),
    [
        ("torch.OutOfMemoryError: CUDA out of memory.", "out-of-memory"),
        ("OSError: No space left on device", "disk-full"),
    ],
)
def test_a_crash_is_mapped_to_its_cause(error, cause):
    diagnosis = diagnose_run(run_of({"reward": RISING}, crash=Crash(100, error)))
    assert (diagnosis.verdict, diagnosis.last_good_step) == ("broken", 100)
    assert [each.id for each in serious(diagnosis)["crash"].causes] == [cause]


def test_an_interruption_or_an_error_after_the_last_step_is_no_breakage():
    run = run_of({"reward": RISING}, crash=Crash(100, "KeyboardInterrupt"))
    assert diagnose_run(run).verdict == "healthy"
    finished = replace(run, settings={"train.steps": 100})
    assert (
        diagnose_run(replace(finished, crash=Crash(100, "NameError: name 'model' is not defined"))).verdict == "healthy"
    )
    assert diagnose_run(replace(finished, crash=Crash(100, "OSError: No space left on device"))).verdict == "at-risk"


def test_an_unknown_error_is_quoted_and_blamed_on_nothing():
    crash = serious(diagnose_run(run_of({"reward": RISING}, crash=Crash(100, "ZeroDivisionError: oops"))))["crash"]
    assert (crash.causes, crash.examples) == ([], ["ZeroDivisionError: oops"])


def test_truncation_stops_a_run_only_where_it_stops_the_learning():
    truncated = {"truncated": flat(0.98, noise=0), "zero_variance": flat(0.1), "grad_norm": flat(0.5)}
    learning = run_of({**truncated, "reward": curve((1, 0.1), (15, 0.1), (100, 0.85))})
    assert "broken" not in {diagnose_run(learning.until(step)).verdict for step in range(5, 101, 5)}
    assert diagnose_run(run_of({**truncated, "reward": flat(0.3)}).until(50)).verdict == "broken"
    assert diagnose_run(run_of({**truncated, "reward": flat(0.3), "grad_norm": flat(0)}).until(10)).verdict == "broken"


def test_evidence_names_settings_in_words_that_fit_any_framework():
    run = run_of(EXPLODING, "trl", settings={"algorithm.entropy_coef": 0.1})
    why = serious(diagnose_run(run))["entropy-explosion"].causes[0].why
    assert "the entropy coefficient is 0.1" in why
    assert "algorithm." not in why


def test_rules_and_checks_name_entries_of_the_catalogue():
    named = {each.id for each in DETECTORS} | {each.unless for each in DETECTORS if each.unless}
    assert named <= {entry.id for entry in catalogue.entries()}


def test_detectors_need_only_signals_that_a_log_can_have():
    needed = {name for each in DETECTORS for name in each.needs}
    assert {name for name in needed - {*SIGNALS, "rollouts"} if name.split("/")[0] not in FAMILIES} == set()


NAMES = [*SIGNALS, "reward/accuracy", "reward/format", "eval/a", "eval/b"]
NAMES += ["behaviour/calls", "behaviour/repeated", "behaviour/invalid", "reward/calls", "layer/0/router/load"]
STRETCH = st.tuples(
    st.sampled_from([0, 1, -1, 0.5, 1e-30, 1e300, 256, np.nan, np.inf]) | st.floats(-3, 3), st.integers(0, 25)
)


@pytest.mark.filterwarnings("error::RuntimeWarning")
@settings(derandomize=True, deadline=None, max_examples=120)
@given(st.dictionaries(st.sampled_from(NAMES), st.lists(STRETCH, max_size=5), max_size=12))
def test_any_log_gets_a_consistent_diagnosis_in_strict_json(stretches):
    curves = {name: [value for value, count in parts for _ in range(count)] for name, parts in stretches.items()}
    diagnosis = diagnose_run(run_of(curves))
    json.dumps(asdict(diagnosis), allow_nan=False)
    severities = {finding.severity for finding in diagnosis.findings}
    assert (diagnosis.verdict == "broken") == ("critical" in severities)
    assert diagnosis.verdict != "healthy" or severities <= {"info"}
    onsets = [finding.onset_step for finding in diagnosis.findings if finding.onset_step is not None]
    assert onsets == sorted(onsets)


def test_simulated_healthy_runs_raise_few_alarms_at_the_end():
    verdicts = [diagnose_run(healthy_run(seed)).verdict for seed in range(100)]
    assert verdicts.count("healthy") > 95


def test_simulated_healthy_runs_are_seldom_stopped_when_watched_as_they_go():
    runs = [healthy_run(seed, steps=40) for seed in range(25)]
    stopped = [
        any(diagnose_run(run.until(step)).verdict in ("broken", "stalled") for step in range(2, 41, 2)) for run in runs
    ]
    assert np.mean(stopped) < 0.05


def test_a_top_score_is_not_healthy_if_most_episodes_are_unscored():
    assert diagnose_run(run_of({"reward": np.ones(2), "unscored": np.full(2, 0.75)})).verdict == "inconclusive"
    assert diagnose_run(run_of({"reward": RISING, "unscored": jump(0, 1)})).summary.startswith("Rewards are missing")


@pytest.mark.parametrize(
    ("phases", "told"),
    [
        ({"time/sample": jump(6, 41), "time/update": flat(4)}, "is spent sampling"),
        ({"time/sample": flat(6), "time/update": jump(4, 39)}, "is spent updating"),
        ({"time/sample": flat(6), "time/sync": flat(14)}, "goes on the weight sync"),
        ({"time/sample": flat(19), "time/sync": flat(1)}, None),
    ],
)
def test_the_doctor_says_where_a_slow_step_goes(phases, told):
    run = run_of({"reward": RISING, "time/step": sum(phases.values())} | phases)
    evidence = [finding.evidence for finding in diagnose_run(run).findings if finding.id == "slowdown"]
    assert [told in each for each in evidence] == [True] * bool(told)


def test_a_length_in_characters_is_neither_called_nor_judged_as_tokens():
    steps = np.arange(1, 101)
    lengths = Signal("completion", steps, np.where(steps < 60, 1200.0, 120.0), unit="characters")
    run = Run("run", "trl", {"reward": Signal("reward", steps, PLATEAU), "response_length": lengths}, "rl")
    (found,) = [each for each in diagnose_run(run).findings if each.id == "length-collapse"]
    assert "from 1,200 characters to 120" in found.evidence
