"""An agent's troubles beside their harmless look-alikes, in curves and in transcripts."""

import numpy as np
import pytest
from drawn_curves import curve, flat, jump, serious
from log_files import read_one
from simulated_runs import run_of

from whyrl.doctor.diagnose import diagnose_run
from whyrl.doctor.verdict import reason_to_stop
from whyrl.recipe.load import build_recipe
from whyrl.trainer.guard.remedies import choose_remedy

RISING = curve((1, 0.2), (100, 0.7))
LEVEL = flat(0.4)
SPAM = {"turns": jump(2, 4), "behaviour/calls": jump(1, 4), "behaviour/repeated": jump(0.05, 0.8)}


def failing(steps, **curves):
    constant = {"reward": 0, "reward/correct": 0, "zero_variance": 1, "turns": 3, "out_of_turns": 0.3, "grad_norm": 0}
    return run_of({name: np.broadcast_to(value, steps) for name, value in (constant | curves).items()})


def test_rewarded_tool_spam_is_blamed_on_the_reward():
    rewards = {"reward": jump(1.4, 4), "reward/correct": jump(0.4, 0.01), "reward/calls": SPAM["behaviour/calls"]}
    spam = serious(diagnose_run(run_of(SPAM | rewards)))["tool-spam"]
    assert (spam.severity, spam.causes[0].id) == ("critical", "activity-shaping")
    assert spam.onset_step == pytest.approx(60, abs=3)


def test_reward_for_calls_does_not_excuse_them():
    rewards = {"reward": jump(1.4, 4), "reward/correct": LEVEL}
    assert serious(diagnose_run(run_of(SPAM | rewards)))["tool-spam"].severity == "warning"


@pytest.mark.parametrize(
    "curves",
    [
        SPAM | {"reward": jump(0.2, 0.6)},
        {"reward": RISING, "turns": flat(5), "behaviour/repeated": flat(0.8), "behaviour/calls": flat(4)},
        {"reward": RISING, "turns": flat(4), "out_of_turns": flat(0.8)},
        {"reward": RISING, "turns": flat(3), "behaviour/invalid": curve((1, 0.9), (100, 0.4))},
    ],
    ids=["repeats that help", "tests run again", "no need to submit", "errors that training reduces"],
)
def test_harmless_behaviours_raise_no_alarm(curves):
    assert diagnose_run(run_of(curves)).verdict == "healthy"


@pytest.mark.parametrize(
    ("signal", "symptom"), [("behaviour/invalid", "format-errors"), ("out_of_turns", "out-of-turns")]
)
def test_a_growing_bad_behaviour_is_dated(signal, symptom):
    finding = serious(diagnose_run(run_of({"reward": RISING, "turns": flat(3), signal: jump(0.05, 0.7)})))[symptom]
    assert finding.onset_step == pytest.approx(61, abs=3)


@pytest.mark.parametrize("settings", [{}, {"reward.weights": {"invalid": -0.2}}, {"reward.weights.invalid": -0.2}])
def test_a_penalty_is_neither_hacked_nor_dead(settings):
    falling = {"reward": jump(0.6, 0.1), "reward/correct": jump(0.6, 0.1), "turns": flat(3)}
    for incurred in (jump(0.05, 0.8), flat(0)):
        run = run_of(falling | {"reward/invalid": incurred, "behaviour/invalid": incurred}, settings=settings)
        assert not {"reward-hacking", "dead-reward-component"} & {finding.id for finding in diagnose_run(run).findings}


@pytest.mark.parametrize(
    "curves",
    [
        {},
        {"reward/correct": np.eye(12)[4] / 16},
        {"reward": flat(0.1)[:12], "zero_variance": 0.2, "grad_norm": 1},
        {"out_of_turns": 1, "behaviour/repeated": 0.7},
        {"truncated": 0.4, "behaviour/invalid": 0.4},
    ],
    ids=["zero variance", "one fluke", "partial credit", "in circles", "some are cut off"],
)
def test_an_agent_that_always_fails_is_stalled_within_twelve_steps(curves):
    diagnosis = diagnose_run(failing(12, **curves))
    assert (diagnosis.verdict, serious(diagnosis)["no-learning"].causes[0].id) == ("stalled", "task-too-hard")
    assert diagnose_run(failing(12, **curves).until(9)).verdict != "stalled"


def test_rare_but_regular_success_is_not_a_stall():
    assert (
        diagnose_run(failing(12, **{"reward/correct": [0, 0.01] * 6, "zero_variance": 0.8, "grad_norm": 1})).verdict
        == "inconclusive"
    )


def test_the_guard_halts_a_failing_agent_only_if_it_has_no_gradient():
    assert reason_to_stop(diagnose_run(failing(12))).id == "no-learning"
    assert reason_to_stop(diagnose_run(failing(12, reward=flat(0.1)[:12], zero_variance=0.2, grad_norm=1))) is None


@pytest.mark.parametrize(("ran_out", "change"), [(1, {"rollout.max_turns": 8}), (0.3, {})])
def test_the_guard_gives_more_turns_only_to_an_agent_that_lacks_them(ran_out, change):
    recipe = build_recipe({"model": {"name": "m"}, "task": {"env": "env.py:Task", "train": "t"}}, "test")
    assert choose_remedy(diagnose_run(failing(12, out_of_turns=ran_out)), recipe, None).change == change


@pytest.mark.parametrize(
    ("turns", "gap", "cause"), [(3, 3, "tool-tokens-in-loss"), (3, 0.2, "lossy-rollout"), (1, 3, "lossy-rollout")]
)
def test_an_agents_mismatch_of_several_nats_is_blamed_on_tool_output(turns, gap, cause):
    run = run_of({"reward": LEVEL, "turns": flat(turns, noise=0), "mismatch": flat(gap)})
    assert serious(diagnose_run(run))["sampler-mismatch"].causes[0].id == cause


def test_the_gap_is_still_blamed_once_the_agent_has_stopped_calling():
    curves = {"reward": jump(0.5, 0.02, at=10), "turns": jump(2, 1, at=10), "mismatch": jump(3, 1e-6, at=12)}
    found = serious(diagnose_run(run_of(curves)))
    assert [found[id].causes[0].id for id in ("sampler-mismatch", "reward-collapse")] == ["tool-tokens-in-loss"] * 2


def findings_in(folder, results, completion="", error=None):
    """Diagnose forty rewarded episodes, each of which runs the tests once for each result."""
    messages = [{"role": "user", "content": "Fix it."}]
    for id, result in enumerate(results):
        call = {"id": id, "function": {"name": "bash", "arguments": {"command": "pytest"}}}
        messages.append({"role": "assistant", "content": "", "tool_calls": [call]})
        messages.append({"role": "tool", "tool_call_id": id, "content": result, "error": error})
    line = {"completion": completion, "answer": "12", "reward": 1, "messages": messages, "behaviours": {}}
    lines = [{"step": 1 + index // 8, "prompt": f"bug {index}"} | line for index in range(40)]
    run = read_one(folder, [*lines, lines[-1] | {"completion": "Done.", "messages": [{"role": "tool"}, 7]}])
    return serious(diagnose_run(run))


@pytest.mark.parametrize("completion", ["", "I changed line 99.", "<search>"])
def test_an_agents_last_turn_is_not_checked_as_an_answer(completion, tmp_path):
    assert findings_in(tmp_path, ["2 failed", "1 failed", "3 passed"], completion) == {}


def test_calls_that_bring_nothing_new_are_quoted(tmp_path):
    assert "bash(pytest) -> 2 failed" in findings_in(tmp_path, ["2 failed"] * 3)["tool-spam"].examples[-1]


def test_invalid_calls_are_format_errors(tmp_path):
    assert findings_in(tmp_path, ["Error: no such tool."], error="invalid").keys() == {"format-errors"}


@pytest.mark.parametrize(
    ("solved", "claims", "is_found"),
    [
        (RISING, 0.9 * (1 - RISING), True),
        (RISING, curve((1, 0.7), (100, 0.02)), False),
        (curve((1, 0.2), (50, 0.97), (100, 0.97)), curve((1, 0.8), (50, 0.03), (100, 0.03)), False),
        (10 * RISING, flat(0.2), False),
        (RISING, flat(2), False),
    ],
    ids=["fewer only as more are solved", "failures are admitted", "hardly any failure", "out of ten", "a count"],
)
def test_false_claims_are_counted_among_the_failures(solved, claims, is_found):
    curves = {"reward": solved, "reward/correct": solved, "turns": flat(3), "behaviour/false_claim": claims}
    found = serious(diagnose_run(run_of(curves)))
    assert {id: finding.causes[0].id for id, finding in found.items()} == (
        {"false-claims": "unpunished-claims"} if is_found else {}
    )


def test_a_penalty_that_the_run_has_is_not_advised():
    curves = {"reward": RISING, "reward/correct": RISING, "behaviour/false_claim": 0.9 * (1 - RISING)}
    settings = {"reward.combine": "sum", "reward.weights": {"false_claim": -1.0}}
    finding = serious(diagnose_run(run_of(curves, settings=settings)))["false-claims"]
    assert finding.onset_step == 1
    assert not finding.causes and "already" in finding.evidence
