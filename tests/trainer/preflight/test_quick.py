import json
import random
import shutil
from types import SimpleNamespace

import numpy as np
import pytest
import tiny
import torch

from whyrl.envs.problems import Problem
from whyrl.errors import InputError
from whyrl.recipe.load import load_recipe
from whyrl.trainer.learner.learner import Learner
from whyrl.trainer.preflight.findings import to_records
from whyrl.trainer.preflight.gates import run_quick_checks
from whyrl.trainer.preflight.inputs import ModelSize, check_learning_rate, model_size
from whyrl.trainer.preflight.rewards import probe_reward
from whyrl.trainer.rollout.episode import Episode
from whyrl.trainer.setup import build_setup

REWARDS = r"""
import random, re, numpy, torch

def box(completions, **kwargs):
    return [float("\\boxed{" in c) for c in completions]

def tags(completions, **kwargs):
    return [0.5 * bool(re.fullmatch(r"<think>.*</think>\s*<answer>.*</answer>", c, re.S)) for c in completions]

def anything(completions, **kwargs):
    return [1.0] * len(completions)

def contains(completions, answer, **kwargs):
    return [float(a in c) for c, a in zip(completions, answer)]

def hashes(completions, answer, **kwargs):
    return [1.0 if c.partition("#### ")[2] == a else -1.0 for c, a in zip(completions, answer)]

def last_number(completions, answer, **kwargs):
    found = [re.findall(r"[0-9]+(?:\.[0-9]+)?", c) for c in completions]
    return [float(bool(f) and float(f[-1]) == float(a)) for f, a in zip(found, answer)]

def partial(completions, answer, **kwargs):
    return [1.0 if c == f"<answer>{a}</answer>" else 0.1 * ("<answer>" in c) for c, a in zip(completions, answer)]

def counts(completions, answer, **kwargs):
    return [float(c.count("\\boxed{" + a + "}")) for c, a in zip(completions, answer)]

def odd_format(completions, **kwargs):
    return [float(c.startswith("result is [")) for c in completions]

def fragile(completions, answer, **kwargs):
    return [float(c.split()[-1] == a) for c, a in zip(completions, answer)]

def none_if_wrong(completions, answer, **kwargs):
    return [1.0 if c == a else None for c, a in zip(completions, answer)]

def none_if_unread(completions, answer, **kwargs):
    return [float(c == a) if c.isdigit() else None for c, a in zip(completions, answer)]

def own_tags(completions, **kwargs):
    return [float(bool(re.fullmatch("<work>.+<done><result>.*</result>", c))) for c in completions]

def short(completions, **kwargs):
    return [-len(c) / 100 for c in completions]

def chatty(completions, answer, **kwargs):
    return [float(c[0]["content"] == a) for c, a in zip(completions, answer)]

def keyword(completions, word, **kwargs):
    return [float(w in c) for c, w in zip(completions, word)]

def one_number(completions, **kwargs):
    return 1.0

def too_few(completions, **kwargs):
    return [1.0]

def flipped(completions, answer, **kwargs):
    return [1 - score for score in last_number(completions, answer)]

def negated(completions, answer, **kwargs):
    return [-score for score in last_number(completions, answer)]

def flipped_in_tags(completions, answer, **kwargs):
    return [float("<answer>" in c and f">{a}<" not in c.replace("\n", "")) for c, a in zip(completions, answer)]

def zero(completions, **kwargs):
    return [0.0] * len(completions)

def shuffled(completions, answer, **kwargs):
    return random.Random(len(completions)).sample(last_number(completions, answer), len(completions))

def coin(completions, answer, **kwargs):
    rng = random.Random(0)
    return [float(rng.random() < 0.5) if rng.random() < 0.6 else s for s in last_number(completions, answer)]

def lenient_on_some(completions, answer, **kwargs):
    return [1.0 if int(a) > 9 else s for s, a in zip(last_number(completions, answer), answer)]

def asserts(completions, answer, **kwargs):
    assert all(last_number(completions, answer))
    return [1.0] * len(completions)

def signed(completions, answer, **kwargs):
    return [2 * score - 1 for score in last_number(completions, answer)]

def with_length_penalty(completions, answer, **kwargs):
    return [score - len(c) / 40 for score, c in zip(last_number(completions, answer), completions)]

def may_abstain(completions, answer, **kwargs):
    return [2 * s - 1 if re.search("[0-9]", c) else 0 for s, c in zip(last_number(completions, answer), completions)]

def crashes(completions, **kwargs):
    raise KeyError("style")

def restless(completions, log_metric, **kwargs):
    print("scoring")
    log_metric("noise", random.random() + numpy.random.rand() + torch.rand(1).item())
    return [0.0] * len(completions)
"""


@pytest.fixture
def set_up(tmp_path, tiny_model):
    def set_up(train=None, heldout=None, **changes):
        path = tiny.write_recipe(tmp_path, tiny_model(), **{"reward__correctness": "math"} | changes)
        (tmp_path / "own.py").write_text(REWARDS)
        for name, rows in (("train", train), ("heldout", heldout)):
            if rows:
                (tmp_path / f"{name}.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
        return build_setup(load_recipe(path))

    return set_up


@pytest.fixture
def findings(set_up, tmp_path):
    def findings(**changes):
        return {f.id: f.severity for f in run_quick_checks(set_up(**changes), tmp_path / "run") if f.id != "small-eval"}

    return findings


@pytest.mark.parametrize(
    "changes",
    [
        {},
        {"task__extract": "boxed"},
        {"train": [{"prompt": f"0+{n}", "answer": str(n)} for n in range(5)]},  # an echo is right
        {"train": [{"prompt": "half of one", "answer": "1/2"}, {"prompt": "a lot", "answer": "12500"}]},
        {
            "reward__correctness": "text",
            "train": [{"prompt": f"say {n}", "answer": w} for n, w in enumerate(["oslo", "new york", "12"])],
        },
        {"reward__correctness": "own.py:last_number"},
        {"reward__correctness": "own.py:signed"},
        {"reward__correctness": "own.py:with_length_penalty"},
        {"reward__correctness": "own.py:may_abstain"},
        {"reward__correctness": "own.py:last_number", "reward__auxiliary": ["own.py:tags", "own.py:short"]},
        {"reward__correctness": "own.py:short", "heldout": [{"prompt": "hi"}], "train": [{"prompt": "be brief"}]},
        {"reward__auxiliary": ["own.py:box"]},  # gated
        {"reward__auxiliary": ["own.py:short"], "reward__combine": "sum"},
    ],
)
def test_sound_rewards_raise_no_alarm(findings, changes):
    assert findings(**changes) == {}


@pytest.mark.parametrize("function", ["box", "tags", "anything", "contains"])
def test_rewarding_worthless_answers_is_critical(findings, function):
    assert findings(reward__correctness=f"own.py:{function}")["reward-false-positive"] == "critical"


@pytest.mark.parametrize(
    ("function", "evidence"),
    [
        ("flipped", "is inverted"),
        ("negated", "is inverted"),
        ("flipped_in_tags", "is inverted"),
        ("anything", "is constant"),
        ("shuffled", "two different scores"),
        ("coin", "two different scores"),
        ("lenient_on_some", "6 of 20 wrong answers"),
    ],
)
def test_a_faulty_reward_is_named_and_invalidates_the_gain(set_up, tmp_path, function, evidence):
    record = to_records(run_quick_checks(set_up(reward__correctness=f"own.py:{function}"), tmp_path))[0]
    assert (record.id, record.severity, record.invalid_sets) == ("reward-false-positive", "critical", ["heldout"])
    assert evidence in record.evidence


@pytest.mark.parametrize("changes", [{"train": [{"prompt": "1+1=?"}]}, {"reward__auxiliary": ["own.py:crashes"]}])
def test_neither_training_without_references_nor_a_failing_auxiliary_hides_a_fault(findings, changes):
    assert findings(reward__correctness="own.py:box", **changes)["reward-false-positive"] == "critical"


def test_a_reward_that_is_always_zero_is_warned_of(findings):
    assert findings(reward__correctness="own.py:zero") == {"reward-false-negative": "warning"}


@pytest.mark.parametrize("function", ["partial", "counts"])
def test_a_small_false_positive_is_a_warning(findings, function):
    assert findings(reward__correctness=f"own.py:{function}")["reward-false-positive"] == "warning"


@pytest.mark.parametrize(("weight", "severity"), [(1.0, "critical"), (0.05, "warning")])
def test_a_summed_format_reward_is_ungated(findings, weight, severity):
    found = findings(reward__auxiliary=["own.py:tags"], reward__combine="sum", reward__weights={"tags": weight})
    assert found == {"ungated-auxiliary": severity}


def test_records_name_the_sets_whose_gain_is_void(set_up, tmp_path):
    def invalidated(**changes):
        sets = {"task__eval": {"heldout": "heldout.jsonl", "seen": "train.jsonl"}}
        return {
            r.id: r.invalid_sets
            for r in to_records(run_quick_checks(set_up(**sets | changes), tmp_path))
            if r.invalid_sets
        }

    assert invalidated() == {"eval-overlap": ["seen"]}
    assert invalidated(reward__correctness="own.py:partial") == {"eval-overlap": ["seen"]}
    assert invalidated(reward__correctness="own.py:anything")["reward-false-positive"] == ["heldout", "seen"]


def test_a_strict_grader_is_only_noted(findings):
    assert findings(reward__correctness="own.py:hashes") == {"reward-false-negative": "info"}


@pytest.mark.parametrize(
    ("function", "prompt", "fix"),
    [
        ("chatty", "3+4=?", "The prompts are text"),
        ("fragile", [{"role": "user", "content": "3+4=?"}], "The prompts are messages"),
        ("one_number", "3+4=?", "one number per completion"),
        ("too_few", "3+4=?", "returned 1 reward for 2 completions"),
    ],
)
def test_a_reward_that_can_never_work_is_refused(findings, function, prompt, fix):
    with pytest.raises(InputError, match=fix):
        findings(reward__correctness=f"own.py:{function}", train=[{"prompt": prompt, "answer": "7"}])


def test_without_references_an_echo_is_held_against_the_best_sample(set_up):
    rows = [{"prompt": "use the word owl", "word": "owl"}]
    setup = set_up(reward__correctness="own.py:keyword", train=rows, heldout=rows)
    sample = Episode(setup.problems[0], 0, [], "an owl", reward=1.0, rewards={"correct": 1.0})
    (finding,) = probe_reward(setup, [sample])
    assert (finding.id, finding.severity) == ("reward-false-positive", "warning")
    assert "the prompt, echoed" in finding.evidence


def test_a_reward_that_raises_is_reported(findings):
    assert findings(reward__correctness="own.py:fragile")["missing-reward"] == "warning"


@pytest.mark.parametrize(
    ("function", "severity"), [("none_if_wrong", "critical"), ("asserts", "critical"), ("none_if_unread", "warning")]
)
def test_a_reward_that_leaves_bad_answers_unscored_is_reported(findings, function, severity):
    assert findings(reward__correctness=f"own.py:{function}")["missing-reward"] == severity


def test_tags_are_learnt_from_the_prompt(findings):
    asked = "think between <work> and <done> then answer in <result></result>"
    found = findings(reward__correctness="own.py:own_tags", task__system_prompt=asked)
    assert found["reward-false-positive"] == "critical"


def test_an_unknown_format_is_learnt_from_the_samples(set_up):
    setup = set_up(reward__correctness="own.py:odd_format")
    assert [(f.id, f.severity) for f in probe_reward(setup)] == [("reward-false-negative", "warning")]
    sample = Episode(Problem("1", "3+4=?", "7"), 0, [], "result is [7]", reward=1.0, rewards={"correct": 1.0})
    assert [(f.id, f.severity) for f in probe_reward(setup, [sample])] == [("reward-false-positive", "critical")]


def test_the_quick_check_has_no_side_effects(set_up, tmp_path, capsys):
    def states():
        return (
            random.getstate(),
            np.random.get_state()[1].tolist(),
            np.random.get_state()[2],
            torch.get_rng_state().tolist(),
        )

    setup = set_up(reward__correctness="own.py:restless")
    before = states()
    run_quick_checks(setup, tmp_path / "run")
    assert states() == before
    assert setup.scorer.pop_metrics() == {}
    assert capsys.readouterr().out == ""
    assert not (tmp_path / "run").exists()


def test_overlap_ignores_case_spacing_and_layout(findings):
    heldout = [{"prompt": [{"role": "user", "content": "what  is 1+1"}], "answer": "2"}]
    assert findings(train=[{"prompt": "What is 1 + 1", "answer": "2"}], heldout=heldout) == {"eval-overlap": "critical"}


@pytest.mark.parametrize(("answer", "is_damaged"), [("\\frac{1}{", False), ("2-Jan", True), ("#NAME?", True)])
def test_unreadable_references_are_named(set_up, tmp_path, answer, is_damaged):
    setup = set_up(train=[{"prompt": "a", "answer": "4"}, {"prompt": "b", "answer": answer}])
    (finding,) = [f for f in run_quick_checks(setup, tmp_path) if f.id == "bad-reference"]
    assert "line 2" in finding.examples[0]
    assert ("spreadsheet" in finding.causes[0].fix) == is_damaged


@pytest.mark.parametrize(
    ("changes", "id"),
    [
        ({"algorithm__entropy_coef": 0.01}, "entropy-bonus"),
        ({"algorithm__clip": "none", "algorithm__updates": 2}, "off-policy-drift"),
        ({"sampler__max_staleness": 1, "algorithm__correction": "none"}, "off-policy-drift"),
        ({"algorithm__name": "gspo", "algorithm__clip_high": 0.2}, "gspo-clip"),
        ({"algorithm__kl_coef": 0.1, "algorithm__kl_estimator": "k3"}, "kl-estimator"),
        ({"algorithm__kl_coef": 0.1, "algorithm__kl_in": "reward"}, "advantage-computation"),
        ({"rollout__group_size": 2}, "binary-reward"),
    ],
)
def test_risky_settings_get_a_warning(findings, changes, id):
    assert findings(**changes) == {id: "warning"}


def test_a_learning_rate_is_judged_by_the_size_of_the_model(set_up):
    recipe = set_up(train__lr=3e-5).recipe
    assert not list(check_learning_rate(recipe, ModelSize(10**8, 10**8)))
    assert list(check_learning_rate(recipe, ModelSize(7 * 10**9, 7 * 10**9)))


@pytest.mark.parametrize(
    "changes", [{}, {"model__lora_rank": 4}, {"model__lora_rank": 4, "model__lora_targets": ["q_proj"]}]
)
def test_weights_are_counted_without_loading_them(set_up, changes):
    setup = set_up(**changes)
    assert model_size(setup).trained == sum(w.numel() for w in Learner(setup.source, setup.recipe).masters.values())


def test_a_disk_too_small_for_the_checkpoints_is_critical(findings, monkeypatch):
    monkeypatch.setattr(shutil, "disk_usage", lambda _: SimpleNamespace(free=100_000))
    assert findings() == {"disk-full": "critical"}
