"""What a reader leaves out is counted, and a log that is largely unread is never healthy."""

import json

import pytest
from log_files import read_one, write

from whyrl.doctor.diagnose import diagnose_run
from whyrl.doctor.logs import read

ROWS = [{"step": step, "reward": round(0.2 + step / 100 + step % 3 / 50, 3)} for step in range(1, 61)]
HEADERS = {"csv": "step,reward,gpus\n", "table": "| step | reward |\n|---|---|\n", "array": "[\n"}
# How a row is written, and then each way in which it may be unreadable.
SPELLINGS = {
    "line": [
        "step {step} | reward: {reward}",
        "step ?{step}? | reward: {reward}",
        "step {step} | reward: <{reward}>",
        "step {step} | reward: error",
        "{{'step': {step}, 'reward': {reward}}}",
    ],
    "jsonl": [
        '{{"step": {step}, "reward": {reward}}}',
        '{{"step": {step}, "reward": {reward}',
        '{{"step": "s{step}", "reward": {reward}}}',
        '{{"step": {step}, "reward": "tensor[{reward}]"}}',
        '{{"step": {step}, "reward": null}}',
    ],
    "array": ['{{"step": {step}, "reward": {reward}}},', '{{"step": {step}, "reward": {reward}..}},'],
    "csv": ["{step},{reward},0", "{step}x,{reward},0", "{step},#VALUE!,0", "{step},,0", "{step};{reward};0"],
    "table": ["| {step} | {reward} |", "| {step} | {reward} | 1 |", "| {step} | ({reward}) |"],
}
DAMAGE = [(layout, bad) for layout, (_, *others) in SPELLINGS.items() for bad in others]


def log_of(layout, bad, steps):
    rows = ((bad if row["step"] in steps else SPELLINGS[layout][0]).format(**row) for row in ROWS)
    return HEADERS.get(layout, "") + "\n".join(rows) + "\n"


@pytest.mark.parametrize(("layout", "bad"), [*DAMAGE, ("jsonl", '{{"step": {step}, "gain": {reward}}}')])
def test_a_log_whose_end_is_unread_is_not_healthy(tmp_path, layout, bad):
    diagnosis = diagnose_run(read_one(tmp_path, log_of(layout, bad, range(41, 61))))
    assert diagnosis.verdict == "inconclusive"
    assert diagnosis.summary.startswith("Too much of the log could not be read")


@pytest.mark.parametrize(("layout", "bad"), DAMAGE)
def test_a_few_unread_rows_are_counted_and_change_no_verdict(tmp_path, layout, bad):
    run = read_one(tmp_path, log_of(layout, bad, range(21, 26)))
    assert diagnose_run(run).verdict == "healthy"
    assert any(" 5 " in note or "and 4 more" in note for note in run.notes), run.notes


@pytest.mark.parametrize("layout", ["line", "jsonl", "csv", "table"])
def test_a_clean_log_has_no_notes(tmp_path, layout):
    run = read_one(tmp_path, log_of(layout, "", ()))
    assert (run.notes, run.unread) == ([], "")


def test_a_collapse_in_the_part_that_was_read_still_counts(tmp_path):
    rows = [json.dumps({"step": step, "reward": 0.7 * (step < 25) + step % 3 / 50}) for step in range(1, 51)]
    run = read_one(tmp_path, "\n".join(rows + ['{"step": 51, "rew'] * 30) + "\n")
    assert run.unread
    assert diagnose_run(run).verdict == "broken"


def test_an_unread_file_still_counts_after_it_is_joined_with_another(tmp_path):
    write(tmp_path / "train.jsonl", log_of("jsonl", SPELLINGS["jsonl"][1], range(31, 61)))
    write(tmp_path / "eval.jsonl", '{"step": 0, "accuracy": 0.2}\n{"step": 30, "accuracy": 0.5}\n')
    (run,) = read(tmp_path)
    assert diagnose_run(run).verdict == "inconclusive"
