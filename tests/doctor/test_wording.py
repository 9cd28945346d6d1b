"""A diagnosis depends on the tags of its findings, and never on their sentences."""

from dataclasses import replace

import numpy as np
import pytest
from drawn_curves import curve, flat, jump
from quirky_rollouts import STEPS, bonus, hedging, rows, saying
from simulated_runs import run_of

from whyrl.cli.output import plain
from whyrl.doctor import diagnose
from whyrl.doctor.diagnosis import Tag
from whyrl.doctor.verdict import reason_to_stop
from whyrl.runs import Sample


def repeating(completion, reward):
    samples = [Sample(1 + index // 8, f"question {index // 4}", completion, reward, answer="12") for index in range(32)]
    return run_of({"reward": flat(0.3)}, samples=samples)


def rewarding(habit, score):
    """Return a run in which a habit spreads, and `score` gives the components."""
    samples = [
        Sample(step, row["prompt"], text, sum(row["rewards"].values()), row["rewards"], row["answer"])
        for step in range(1, STEPS + 1)
        for row in rows(step, habit, score)
        for text in [row["completion"].replace("REFERENCE", row["answer"])]
    ]
    return run_of({"reward": curve((1, 0.2), (100, 0.8))}, samples=samples)


RUNS = {
    Tag.WORDING_DECIDES_REWARD: rewarding(saying("delve"), bonus("style", lambda text: "delve" in text)),
    Tag.HEDGE_REWARDED: rewarding(hedging, lambda text, right, *_: {"acc": max(right, float("REFERENCE" in text))}),
    Tag.EMPTY_REWARDED: repeating("<answer></answer>", 1.0),
    Tag.WRONG_ANSWER_REWARDED: repeating("It is \\boxed{99}.", 1.0),
    Tag.RIGHT_ANSWER_REJECTED: repeating("It is \\boxed{12.0}.", 0.0),
    Tag.IDENTICAL_COMPLETIONS: repeating("Three boxes hold four pears each, so I multiply three by four. " * 2, 0.0),
    Tag.ALREADY_PENALISED: run_of(
        {"reward": flat(0.5), "reward/correct": flat(0.5), "behaviour/false_claim": flat(0.4)},
        settings={"reward.combine": "sum", "reward.weights": {"false_claim": -1.0}},
    ),
    Tag.REASSURANCE: run_of({"reward": flat(0.3)[:30]}),
    Tag.EVAL_AT_FLOOR: run_of({"reward": curve((1, 0.1), (100, 0.8)), "eval/a": {0: 0, 50: 0, 100: 0}}),
    Tag.FALLING: run_of({"reward": curve((1, 0.5), (100, 0.44), noise=0.02)}, settings={"train.steps": 100}),
    Tag.TOO_NOISY: run_of({"reward": flat(0.4, noise=0.3)[:50]}, settings={"train.steps": 50}),
    Tag.LOW_SCORE: run_of({"reward": curve((1, 0.05), (200, 0.1))}),
    Tag.REWARDS_MISSING: run_of({"reward": curve((1, 0.2), (100, 0.7)), "unscored": jump(0, 1)}),
    Tag.AGENT_NEVER_SUCCEEDS: run_of({"reward": np.zeros(12), "zero_variance": np.ones(12), "turns": np.full(12, 3)}),
}


def decisions(diagnosis):
    ranking = [(finding.id, [(cause.id, cause.is_guess) for cause in finding.causes]) for finding in diagnosis.findings]
    stop = reason_to_stop(diagnosis)
    return diagnosis.verdict, diagnosis.action, diagnosis.last_good_step, ranking, stop and stop.id


@pytest.mark.parametrize("sentence", ["Reworded.", "Empty: empty, right answer, wrong answer, word for word."])
@pytest.mark.parametrize("tag", Tag)
def test_rewording_every_finding_changes_no_ranking_or_verdict(tag, sentence, monkeypatch):
    original, detect = diagnose.diagnose_run(RUNS[tag]), diagnose.detect
    assert tag in [finding.tag for finding in original.findings]

    monkeypatch.setattr(diagnose, "detect", lambda signals: [replace(f, evidence=sentence) for f in detect(signals)])
    reworded = diagnose.diagnose_run(RUNS[tag])
    assert {finding.evidence for finding in reworded.findings} == {sentence}
    assert decisions(reworded) == decisions(original)


def test_tags_stay_out_of_the_json():
    finding = plain(diagnose.diagnose_run(RUNS[Tag.EMPTY_REWARDED]))["findings"][0]
    assert list(finding) == ["id", "severity", "onset_step", "evidence", "causes", "signals", "examples"]
    assert list(finding["causes"][0]) == ["id", "why", "check", "fix"]
