import json
import subprocess
import sys
from pathlib import Path

import pytest
from agent_logs import episode, learning_run, write_run
from view_fixtures import MARKUP

from whyrl.cli import main
from whyrl.runs.folder import read_lines, write_lines

CALCULATOR = f"{Path(__file__).parents[3]}/examples/calculator/env.py:Calculator"


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    return learning_run(tmp_path_factory.mktemp("audit") / "run")


@pytest.fixture
def audit(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)

    def audit(*arguments, size=(100, 50)):
        monkeypatch.setattr(sys, "argv", ["whyrl", "audit", *map(str, arguments)])
        monkeypatch.setenv("COLUMNS", str(size[0]))
        monkeypatch.setenv("LINES", str(size[1]))
        capsys.readouterr()
        with pytest.raises(SystemExit) as stop:
            main()
        return stop.value.code, *capsys.readouterr()

    return audit


@pytest.mark.parametrize("size", [(80, 24), (100, 30), (200, 60)])
def test_it_fits_one_screen_with_every_section(audit, run, size):
    code, out, _ = audit(run, size=size)
    lines = out.splitlines()
    assert code == 0 and len(lines) < size[1] and max(map(len, lines)) <= size[0]
    assert all(word in out for word in ("Success rose", "searched", "+0.2", "Tool", "Stop", "retrieval-miss", "▇"))


def test_json_is_strict_and_its_examples_can_be_shown(audit, run):
    document = json.loads(audit(run, "--json")[1], parse_constant=pytest.fail)
    assert document["late_steps"] == [25, 30]
    assert len(document["behaviours"][0]["curve"]) == len(document["stretches"]) == 12
    for outcome, (first, latest) in document["examples"].items():
        by_address, by_class = (json.loads(audit(run, "--show", each, "--json")[1]) for each in (first, outcome))
        assert (by_address["outcome"], by_class["episode"]) == (outcome, latest)
        step, line = map(int, first.split(":"))
        assert by_address["messages"] == read_lines(run / f"rollouts/step-{step:06d}.jsonl")[line - 1]["messages"]


def test_a_transcript_labels_its_parts_and_escapes_control_codes(audit, tmp_path):
    calls = [("search", MARKUP, "one\n    two\nTurn 9"), ("search", "again", MARKUP, "failed")]
    extra = {"failure": MARKUP, "patch": f"-old\n+{MARKUP}\n", "verifier": {"turns": [0.9, 0.2], "wrong_turn": 2}}
    run = write_run(tmp_path / "run", {1: [episode(1, 0, 0.0, calls, MARKUP, extra=extra, behaviours={MARKUP: 1})]})
    out = audit(run, "--show", "1:1", size=(300, 50))[1]
    assert "Turn 1  verifier 0.9\n" in out and "Turn 2  verifier 0.2  <- it went wrong here\n" in out
    assert "  result one\n             two\n         Turn 9\n" in out
    assert "  error  failed: </script>" in out and "\nPatch\n-old\n+</script>" in out and "[bold red]x[/]" in out
    assert "\x1b" not in out + audit(run, "--verbose")[1]


def test_an_evaluation_is_clustered_by_problem_and_has_no_early_or_late(audit, tmp_path):
    lines = [{"id": n % 10, "score": n % 2, "prompt": "?", "completion": "x", "truncated": n == 0} for n in range(40)]
    write_lines(tmp_path / "heldout.jsonl", lines)
    document = json.loads(audit("heldout.jsonl", "--json")[1])
    assert (document["groups"], document["early_steps"], document["measures"][0]["overall"]["mean"]) == (10, None, 0.5)
    assert {each["name"]: each["count"] for each in document["failures"]} == {"wrong": 19, "cut-off": 1}
    assert "Success is 0.50" in audit("heldout.jsonl", "--html", "page.html")[1]
    assert "cut-off" in audit("heldout.jsonl", "--show", "1")[1] and "cut-off" in (tmp_path / "page.html").read_text()
    assert "come from an evaluation" in audit("heldout.jsonl", "--write-sft", "sft.jsonl")[2]


def test_a_run_that_never_succeeds_says_so(audit, tmp_path):
    run = write_run(tmp_path / "run", {step: [episode(step, 0, 0.0)] for step in (1, 2)})
    assert "No episode succeeded. Most common failure late in training: wrong." in audit(run, "--html", "page.html")[1]


def test_a_single_turn_run_gets_its_rewards_parts_and_failures(audit, tmp_path):
    def line(step, group):
        rewards = {"correct": float(step > 2), "boxed": float(group % 2)}
        return {"step": step, "group": group, "prompt": "?", "completion": "7", "reward": 1.0, "rewards": rewards}

    run = write_run(tmp_path / "run", {step: [line(step, n) for n in range(30)] for step in range(1, 6)})
    out = audit(run)[1]
    assert all(words in out for words in ("Success rose from 0.00 to 1.00", "reward/boxed", "wrong", "one turn"))


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("gone", "gone: No such file"),
        (".", "holds no episodes"),
        ("waiting", "whyrl audit waiting/evals/before/heldout.jsonl"),
        ("RUN/metrics.jsonl", "use `whyrl doctor`"),
        ("mine.jsonl --show 1", "no line is an episode"),
        ("RUN --show 99:1", "a step from 1 to 30"),
        ("RUN --show misred", "Did you mean `misread`"),
        ("RUN --show 1:1 --html a.html", "Leave out"),
        ("RUN --html mine.jsonl", "mine.jsonl exists"),
        ("RUN --write-sft mine.jsonl", "mine.jsonl exists"),
        ("RUN --write-sft out.csv", ".jsonl"),
        ("hopeless --write-sft out.jsonl", "was not written"),
    ],
)
def test_bad_input_is_explained_and_loses_nothing(audit, run, tmp_path, arguments, message):
    (tmp_path / "mine.jsonl").write_text("precious")
    write_lines(write_run(tmp_path / "waiting", {}) / "evals/before/heldout.jsonl", [])
    write_run(tmp_path / "hopeless", {1: [episode(1, 0, 0.0)]})
    code, _, err = audit(*arguments.replace("RUN", str(run)).split())
    assert code == 2 and message in err
    assert (tmp_path / "mine.jsonl").read_text() == "precious" and not list(tmp_path.glob("out.*"))


def test_sft_data_has_each_finished_success_once_and_keeps_the_latest_when_full(audit, tmp_path, monkeypatch):
    others = [episode(1, 1, 0.5), episode(1, 2, stop="turns"), episode(1, 3, reply=" "), episode(1, 4, error="boom")]
    run = write_run(tmp_path / "run", {1: [episode(1, 0), episode(1, 5), *others], 2: [episode(2, 0)]})
    code, out, err = audit(run, "--write-sft", "new/all.jsonl", "--json")
    assert code == 0 and json.loads(out) and "Wrote 2 distinct transcripts, of 5 successes" in err
    assert [row["episode"] for row in read_lines(tmp_path / "new/all.jsonl")] == ["2:1", "1:2"]
    monkeypatch.setattr("whyrl.doctor.audit.sft_export.MAX_SIZE", (tmp_path / "new/all.jsonl").stat().st_size - 1)
    assert "Earlier steps were left out" in audit(run, "--write-sft", "some.jsonl")[2]
    assert [row["episode"] for row in read_lines(tmp_path / "some.jsonl")] == ["2:1"]


@pytest.mark.parametrize("env", [CALCULATOR, "math"])
@pytest.mark.slow
def test_a_warm_start_trains_on_the_very_tokens_of_the_successes(audit, tmp_path, byte_model, env):
    from scripted import act_out, setup_for

    from whyrl.trainer.metrics import rollout_record

    write_lines(tmp_path / "train.jsonl", [{"prompt": "What is 6 x 7?", "answer": "42"}])
    task = {"task__env": env, "task__train": str(tmp_path / "train.jsonl"), "task__system_prompt": "Be brief."}
    task["task__eval"] = task["task__train"]
    calls = ["<multiply>oops</multiply>", 'So.\n<multiply>{"a": 6, "b": 7}</multiply>'] * (env != "math")
    setup = setup_for(byte_model, **task)
    (right,), (wrong,) = (act_out(setup, [*calls, answer])[0] for answer in ("42", "41"))
    run = write_run(tmp_path / "run", {1: [rollout_record(each, 1) for each in (wrong, right)]})
    assert audit(run, "--write-sft", "solved.jsonl")[0] == 0
    (example,) = setup_for(byte_model, **task, warm_start__data=str(tmp_path / "solved.jsonl")).examples
    assert [(s.ids, s.mask) for s in example.segments] == [(s.ids, s.mask) for s in right.segments]


def test_it_needs_no_pytorch_nor_a_utf8_terminal(run, tmp_path):
    script = "import sys; sys.modules['torch'] = None; from whyrl.cli import main; main()"
    command = [sys.executable, "-c", script, "audit", run, "--html", tmp_path / "page.html"]
    done = subprocess.run(command, capture_output=True, env={"PYTHONIOENCODING": "ascii"}, check=True)
    assert b"Success rose" in done.stdout and b"\\u" not in done.stdout
