"""`whyrl ablate` on real runs of a tiny model, and as a sweep."""

import errno
import json
import os
import shlex
import shutil
import signal
import subprocess
import sys
import time
import tomllib
from pathlib import Path

import collapse
import pytest
from runs_on_disk import lines, log, run
from typer.testing import CliRunner

from whyrl.ablation.request import AblationRequest
from whyrl.cli import app
from whyrl.doctor.causes.ranking import Ranking
from whyrl.doctor.experiment.result import format_changes
from whyrl.errors import InputError
from whyrl.recipe.load import parse_override
from whyrl.runs.checkpoint import checksums
from whyrl.runs.folder import RunFolder, read_lines
from whyrl.runs.records import read_interventions
from whyrl.trainer import checkpoint
from whyrl.trainer.ablation import recovery

STEPS = 24
FLAKY = """
import pathlib
def digits(completions, **kwargs):
    is_down = (pathlib.Path(__file__).parent / "down").exists() and kwargs["prompts"][0][2] == "3"
    return [0.0 if is_down else sum(map(str.isdigit, text[:4])) / 8 + (len(text) < 10) / 2 for text in completions]
def always(completions, **kwargs):
    return [1.0] * len(completions)
"""
OPPOSITE = """
def is_words(completions, **kwargs):
    return [1 - sum(map(str.isdigit, text[:4])) / 8 - (len(text) < 10) / 2 for text in completions]
"""


def write_recipe(folder, model, **changes):
    return collapse.write_recipe(
        folder, model, **{"train__steps": STEPS, "eval__temperature": 1.0, "eval__limit": 12} | changes
    )


def whyrl(*arguments):
    return CliRunner().invoke(app, list(map(str, arguments)), catch_exceptions=False).stdout


def ablate(source, out, *arguments):
    return json.loads(whyrl("ablate", source, "--out", out, "--workers", 1, "--json", *arguments))


@pytest.fixture(scope="module")
def stalled(tiny_model, tmp_path_factory):
    """Return a run whose KL term is too strong for it to learn."""
    folder = tmp_path_factory.mktemp("stalled")
    run(write_recipe(folder, tiny_model(), algorithm__kl_coef=50.0), folder / "run")
    return folder / "run"


@pytest.fixture(scope="module")
def proved(stalled):
    before = checksums(stalled)
    result = ablate(stalled, stalled.with_name("why"))
    assert checksums(stalled) == before
    return result


def without_paths(result):
    return [result["verdict"], result["steps_spent"], [arm | {"folder": ""} for arm in result["arms"]]]


def test_the_cause_of_a_stall_is_proved_by_a_control_that_repeats_the_run(stalled, proved):
    control, winner, *_ = proved["arms"]
    assert (proved["verdict"], proved["cause"]) == ("proved", "strong-kl-anchor")
    assert proved["changes"] == winner["changes"] == {"algorithm.kl_coef": 0.0}
    assert 0 < winner["ci"][0] < winner["delta"] < winner["ci"][1]
    assert proved["steps_spent"] == sum(arm["step"] for arm in proved["arms"]) <= 2 * STEPS
    assert log(stalled.with_name("why") / "arms/control") == log(stalled)[: control["step"] + 1]
    prompts = [
        [row["id"] for row in lines(stalled.with_name("why") / f"arms/{arm}/rollouts/step-000003.jsonl")]
        for arm in ("control", winner["name"])
    ]
    assert prompts[0] == prompts[1]


def test_the_fixed_recipe_learns_and_the_command_goes_on_from_the_winning_arm(stalled, proved, tmp_path):
    assert run(proved["recipe"], tmp_path / "fixed").evals["heldout"].verdict == "better"
    continued = json.loads(whyrl(*shlex.split(proved["command"])[1:], "--json"))
    assert (continued["step"], continued["evals"]["heldout"]["verdict"]) == (STEPS, "better")
    assert log(tmp_path / "fixed") == log(stalled.with_name("why-continued"))


def test_only_the_winner_keeps_its_weights_and_the_reports_name_the_cause(stalled, proved):
    out = stalled.with_name("why")
    assert [path.parts[-3] for path in out.glob("arms/*/checkpoints/*")] == [proved["arms"][1]["name"]]
    assert "(`strong-kl-anchor`), proved by" in (out / "postmortem.md").read_text().partition("## Confirmed cause")[2]
    assert "algorithm.kl_coef=0.0" in (out / "report.html").read_text()
    assert whyrl("ablate", stalled, "--out", out, "--workers", 1).split()[0] == "PROVED"


def test_no_finished_arm_is_lost_to_a_small_budget_a_signal_a_full_disk_or_a_kill(
    stalled, proved, tmp_path, monkeypatch
):
    out, save = tmp_path / "why", checkpoint.save_learner
    assert ablate(stalled, out, "--budget", 4)["steps_spent"] <= 4

    def save_and_stop(learner, folder, stop_ids):
        save(learner, folder, stop_ids)
        os.kill(os.getpid(), signal.SIGTERM)

    def save_until_full(learner, folder, stop_ids):
        if "control" not in folder.parts:
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
        save(learner, folder, stop_ids)

    with monkeypatch.context() as patch:
        patch.setattr(checkpoint, "save_learner", save_and_stop)
        assert CliRunner().invoke(app, ["ablate", str(stalled), "--out", str(out), "--workers", "1"]).exit_code == 130
        patch.setattr(checkpoint, "save_learner", save_until_full)
        with pytest.raises(InputError, match=r"No space left.*No finished arm is lost"):
            ablate(stalled, out)
    finished = {file: file.stat().st_mtime_ns for file in (out / "scores/control").iterdir()}
    with pytest.raises(InputError, match="differs in --seeds"):
        ablate(stalled, out, "--seeds", 2)

    command = [sys.executable, "-m", "whyrl", "ablate", stalled, "--out", out, "--workers", "2"]
    second_look = sorted(map(int, proved["arms"][1]["scores"]))[2]
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True) as process:
        while process.poll() is None and not (out / f"scores/arm-1/step-{second_look:06}.jsonl").exists():
            time.sleep(0.01)
        process.kill()
        assert "Traceback" not in process.communicate(timeout=120)[1]  # This also waits for the workers to end.
    assert without_paths(ablate(stalled, out)) == without_paths(proved)
    assert finished == {file: file.stat().st_mtime_ns for file in finished} != {}


def test_an_outage_that_is_over_does_not_reproduce_and_a_changed_reward_does_not_judge(tiny_model, tmp_path):
    recipe = write_recipe(tmp_path, tiny_model(), train__steps=12)
    (tmp_path / "reward.py").write_text(FLAKY)
    (tmp_path / "down").touch()
    run(recipe, tmp_path / "run")
    result = ablate(
        tmp_path / "run", tmp_path / "a", "--try", f"reward.correctness={tmp_path}/reward.py:always", "--budget", 12
    )
    assert result["verdict"] == "unresolved"
    assert max(score for arm in result["arms"] for score in arm["scores"].values()) < 0.5
    (tmp_path / "down").unlink()
    assert ablate(tmp_path / "run", tmp_path / "b", "--budget", 100)["verdict"] == "did-not-reproduce"


def test_a_sweep_ranks_its_arms_over_seeds_and_compare_takes_them_all(tiny_model, tmp_path):
    recipe = write_recipe(tmp_path, tiny_model(), train__steps=10, train__lr=1e-7, eval__limit=0)
    result = ablate(
        recipe,
        out := tmp_path / "sweep",
        "--try",
        "train.lr=3e-4",
        "--try",
        "train.lr=3e-3 train.weight_decay=0.1",
        "--seeds",
        3,
    )
    assert [arm["changes"].get("train.lr") for arm in result["arms"]] == [None, 3e-3, 3e-4]
    assert (result["verdict"], result["cause"], result["steps_spent"]) == ("proved", None, 90)
    assert tomllib.loads((out / "recipe.toml").read_text())["train"]["weight_decay"] == 0.1
    compared = json.loads(
        whyrl("compare", *sorted(out.glob("arms/*"), key=lambda path: path.name != "control"), "--json")
    )
    assert [(arm["name"][-5:], arm["seeds"]) for arm in compared["arms"]] == [("arm-2", [3, 3]), ("arm-1", [3, 3])]


def test_a_sweep_reports_what_each_arm_does_to_a_regression_set(tiny_model, tmp_path):
    recipe = write_recipe(tmp_path, tiny_model(), train__steps=10, eval__limit=0)
    (tmp_path / "other.py").write_text(OPPOSITE)
    heldout, grader = tmp_path / "heldout.jsonl", tmp_path / "other.py"
    sets = [f'task.eval={{heldout="{heldout}",words="{heldout}"}}', f'eval.grader={{words="{grader}:is_words"}}']
    result = ablate(recipe, out := tmp_path / "sweep", "--try", "train.lr=1e-7", "--set", sets[0], "--set", sets[1])
    control, still = (arm["sets"]["words"] for arm in result["arms"])
    assert control["gain_ci"][1] < 0 < still["ci"][0]
    assert still["delta"] == pytest.approx(still["after"] - control["after"])
    assert "On `words`, control fell" in result["summary"]
    assert "arm-1 beats it" in result["summary"]
    assert "Regression sets" in (out / "report.html").read_text(encoding="utf-8")


def test_a_sweep_logs_learning_curves_only_if_it_is_asked_to(tiny_model, tmp_path):
    recipe = write_recipe(tmp_path, tiny_model(), train__steps=2, eval__every=1)
    for name, flags, steps in (("plain", (), [0, 2]), ("curves", ("--set", "eval.every=1"), [0, 1, 2])):
        for arm in ablate(recipe, tmp_path / name, "--try", "train.lr=1e-7", *flags)["arms"]:
            rows = read_lines(RunFolder(Path(arm["folder"])).metrics)
            assert [row["step"] for row in rows if "eval/heldout" in row] == steps


def test_a_mixture_is_printed_as_try_takes_it():
    changes = {"task.train": [{"data": f"/{'long/' * 30}a b.jsonl", "weight": 3}], "reward.weights": {"a.b": 0.5}}
    request = AblationRequest("", Path(), [format_changes(changes)])
    assert dict(map(parse_override, request.tried_settings()[0])) == changes


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["--try", "train.lr"], "write KEY=VALUE"),
        (["--try", "train.lrr=1"], "unknown key `train.lrr`"),
        (["--try", "eval.samples=2"], "decides how arms are judged"),
        (["--try", "train.steps=99"], "makes no difference"),
        (["--try", "model.lora_rank=2"], "A fork cannot change"),
        (["--set", "task.eval={}"], "the recipe has none"),
    ],
)
def test_bad_arguments_are_refused_before_anything_is_written(stalled, tmp_path, arguments, message):
    with pytest.raises(InputError, match=message):
        ablate(stalled, tmp_path / "why", *arguments)
    assert not (tmp_path / "why").exists()


def test_what_cannot_be_ablated_is_refused(stalled, tmp_path):
    shutil.copytree(stalled, bare := tmp_path / "bare", ignore=shutil.ignore_patterns("checkpoints"))
    for source, out, message in [
        (bare, tmp_path / "why", "no intact checkpoint"),
        (stalled, bare, "is not empty"),
        (stalled / "recipe.toml", tmp_path / "why", "is a recipe, so give the changes"),
        (stalled / "rollouts", tmp_path / "why", "neither a whyrl run nor a recipe"),
    ]:
        with pytest.raises(InputError, match=message):
            ablate(source, out, "--trust-code")


@pytest.fixture
def guarded(tiny_model, tmp_path, monkeypatch):
    """Return a recipe that collapses at its first learning rate, under a doctor that cannot tell why."""
    monkeypatch.setattr(Ranking, "causes", lambda ranking: [])
    borrow = recovery.borrow

    def borrow_with_fault(trainer, job):
        vars(trainer.learner).pop("step", None)
        collapse.wreck(arm := borrow(trainer, job), at=11)
        return arm

    monkeypatch.setattr(recovery, "borrow", borrow_with_fault)
    return write_recipe(tmp_path, tiny_model(), train__steps=40, train__checkpoint_every=5, guard__mode="recover")


def test_the_guard_proves_a_fix_when_no_cause_is_stated(guarded, tmp_path):
    result = run(guarded, out := tmp_path / "run", fault=lambda trainer: collapse.wreck(trainer, at=11))
    (rollback,) = read_interventions(RunFolder(out))
    assert (rollback.action, rollback.cause, list(rollback.after)) == ("rollback", "learning-rate", ["train.lr"])
    assert "ended proved" in rollback.reason
    assert (result.step, result.evals["heldout"].verdict) == (40, "better")
    assert not list(out.glob("ablations/*/arms/*/checkpoints"))


def test_the_guard_halts_if_it_has_no_held_out_set(guarded, tmp_path):
    assert run(guarded, tmp_path / "run", "task.eval={}", fault=lambda trainer: collapse.wreck(trainer, at=11)).halted
    assert "needs a held-out set" in read_interventions(RunFolder(tmp_path / "run"))[0].reason
