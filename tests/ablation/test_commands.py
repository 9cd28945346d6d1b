"""`whyrl ablate --command`, with a script that only imitates a trainer's logs, and then with TRL itself."""

import json
import runpy
import shlex
import subprocess
import sys
from pathlib import Path

import pytest
import tiny

from whyrl.ablation.commands import hf_checkpoint
from whyrl.ablation.commands.ablate import ablate_command
from whyrl.ablation.commands.dialects import Trl
from whyrl.ablation.commands.held_out import read_one_run
from whyrl.ablation.commands.runner import CommandRunner
from whyrl.ablation.commands.template import Template
from whyrl.ablation.request import AblationRequest
from whyrl.doctor.experiment.arms import CONTROL, Arm
from whyrl.doctor.experiment.candidates import Candidate
from whyrl.errors import InputError
from whyrl.runs.checkpoint import checksums

SCRIPT = shlex.join([sys.executable, str(Path(tiny.__file__).with_name("scripted_trainer.py"))])
EXAMPLE = Path(__file__).parents[2] / "examples/trl_train.py"


@pytest.fixture
def stalled(tmp_path):
    subprocess.run([*shlex.split(SCRIPT), "trl", tmp_path / "run"], check=True)
    return tmp_path / "run"


def ablate(source, flags="", out="why", framework="trl", **options):
    command = f"{SCRIPT} {framework} {{out}} {flags} {{overrides}}"
    return ablate_command(AblationRequest(str(source), source.with_name(out), command=command, **options))


def test_a_cause_is_proved_and_no_argument_meets_a_shell(stalled):
    out = f"why $(touch {stalled.name}-marker); 'x' {{checkpoint}}"
    result = ablate(stalled, "--note '$HOME; echo'", out)
    assert (result.verdict, result.cause, result.changes) == ("proved", "strong-kl-anchor", {"algorithm.kl_coef": 0})
    assert result.steps_spent <= 120
    arguments = json.loads((result.arms[1].folder / "argv").read_text())
    assert arguments[2:5] == [str(stalled.with_name(out) / "arms/arm-1"), "--note", "$HOME; echo"]
    assert arguments[-2:] == shlex.split(result.command)[-2:] == ["--beta", "0.0"]


def test_a_log_without_settings_takes_them_from_the_control(stalled):
    for file in stalled.glob("*/training_args.json"):
        file.unlink()
    first, again = ablate(stalled), ablate(stalled)
    assert (first.verdict, first.changes, first) == ("proved", {"algorithm.kl_coef": 0}, again)


def test_verl_gets_its_own_flags_and_never_the_runs_checkpoint_folder(tmp_path):
    with (log := tmp_path / "train.log").open("w") as file:
        subprocess.run([*shlex.split(SCRIPT), "verl", tmp_path / "run"], check=True, stdout=file)
    result = ablate(log, "trainer.resume_mode=resume_path trainer.resume_from_path={checkpoint}", framework="verl")
    assert (result.verdict, result.cause) == ("proved", "strong-kl-anchor")
    settings = dict(flag.split("=") for flag in json.loads((result.arms[1].folder / "argv").read_text())[3:])
    assert settings["trainer.default_local_dir"] == json.dumps(str(result.arms[1].folder))
    assert (settings["trainer.resume_mode"], "trainer.resume_from_path" in settings) == ('"disable"', False)


def test_a_change_that_the_script_ignores_is_found_in_its_log(stalled):
    result = ablate(stalled, "--deaf yes", tries=["optimiser_flavour=mint"], budget=200)
    errors = {next(iter(arm.changes)): arm.error for arm in result.arms[1:]}
    assert result.verdict == "unresolved"
    assert "shows `beta` at 5.0, not at 0.0" in errors["algorithm.kl_coef"]
    assert "`optimiser_flavour` had no effect" in errors["optimiser_flavour"]


def test_a_failed_arm_is_tried_again_and_a_finished_one_is_not(stalled):
    failed = next(arm for arm in ablate(stalled, "--crash fixed").arms if arm.status == "failed")
    assert "RuntimeError: out of luck" in failed.error
    (control := stalled.with_name("why") / "arms/control/argv").unlink()
    stalled.with_name("mended").touch()
    assert (ablate(stalled, "--crash fixed").verdict, control.exists()) == ("proved", False)


def test_a_command_that_always_fails_is_quoted_and_can_be_corrected(stalled):
    with pytest.raises(InputError, match=r"(?s)control arm failed.*console\.log ends.*out of luck"):
        ablate(stalled, "--crash always")
    assert ablate(stalled, seeds=2, workers=2).verdict == "proved"


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("sh {overrides}", "needs {out}"),
        ("sh -c 'train {out} {overrides}'", "an argument of its own"),
        ("sh {out} {overrides} > log", "not run by a shell"),
        ("CUDA_VISIBLE_DEVICES=0 sh {out} {overrides}", "begin with `env "),
        ("sh '{out} {overrides}", "No closing quotation"),
    ],
)
def test_a_template_that_cannot_work_is_refused(text, message):
    with pytest.raises(InputError, match=message):
        Template.parse(text)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ("eval_steps=3", "how arms are judged"),
        ("reward_weights=[1, 0]", "a reward that it changed"),
        ("moe.jitter=0", "own name"),
        ("learning_rat=1", "Did you mean `learning_rate`"),
    ],
)
def test_a_change_that_cannot_be_judged_or_passed_is_refused(stalled, change, message):
    with pytest.raises(InputError, match=message):
        ablate(stalled, tries=[change])


@pytest.mark.parametrize("name", ["trainer_state.json", "scheduler.pt"])
def test_a_damaged_checkpoint_gets_a_message(tmp_path, name):
    (tmp_path / name).write_text("{")
    with pytest.raises(InputError, match="may be damaged"):
        hf_checkpoint.edited_checkpoint(tmp_path, tmp_path / "copy", {"train.lr": 1e-6}, 5)


def test_real_trl_resumes_with_the_new_learning_rate_and_its_log_would_show_the_old_one(
    tiny_model, tmp_path, monkeypatch
):
    tiny.write_recipe(tmp_path, tiny_model())
    command = (
        f"{sys.executable} {EXAMPLE} --model {tiny_model()} --train_file {tmp_path}/train.jsonl "
        f"--eval_file {tmp_path}/heldout.jsonl --max_steps 8 --learning_rate 1e-3 --max_completion_length 4 "
        "--num_generations 2 --save_steps 4 --logging_steps 2 --use_cpu true --bf16 false --report_to none"
    )
    monkeypatch.setenv("HF_DATASETS_CACHE", str(tmp_path / "cache"))
    monkeypatch.setattr("datasets.config.HF_DATASETS_CACHE", tmp_path / "cache")
    monkeypatch.setattr(sys, "argv", [*command.split()[1:], "--output_dir", str(tmp_path / "run")])
    runpy.run_path(str(EXAMPLE), run_name="__main__")
    before, template = (
        checksums(tmp_path / "run"),
        f"{command} --output_dir {{out}} --resume_from_checkpoint {{checkpoint}} {{overrides}}",
    )
    runner = CommandRunner(
        Template.parse(template), Trl(), read_one_run(tmp_path / "run"), {}, tmp_path / "why", 2, 1, [None], print
    )
    slower = Candidate({"train.lr": 1e-4}, None, 0, "")
    control, edited, restored = Arm("control", CONTROL, 4), Arm("edited", slower, 4), Arm("restored", slower, 4)
    looks = runner.train([control, edited], 6)
    assert [(look.error, list(look.scores), look.scores[6].items) for look in looks] == [("", [4, 6], 6)] * 2
    rates = runner.read_log(runner.folder(edited), 4).until(6).signals["lr"]
    assert rates.values.tolist() == pytest.approx([1e-4 * 4 / 8, 1e-4 * 3 / 8])  # The linear decay goes on.
    monkeypatch.setattr(hf_checkpoint, "edit_optimizer", lambda *_: None)
    assert "restored the old one" in runner.train([restored], 6)[0].error
    assert checksums(tmp_path / "run") == before
