"""The callback, inside real TRL runs."""

import json
import socket
import subprocess
import sys

import pytest
import quirky_rollouts
import trl_runs
from runs_on_disk import PROCESSES
from transformers import TrainerControl, TrainerState
from trl import GRPOConfig
from trl_runs import STEPS, WRECKED_AT, Wreck, trainer_for

import whyrl
from whyrl.integrations.trl import DoctorCallback


def test_a_broken_run_is_saved_and_stopped_and_its_last_good_checkpoint_outlives_rotation(tiny_model, tmp_path, capsys):
    trainer = trainer_for(tiny_model(), tmp_path, Wreck(), DoctorCallback("stop"), save_total_limit=1)
    trainer.train()
    step, good = trainer.state.global_step, tmp_path / "_last_good_step-14"
    assert WRECKED_AT < step < 28
    assert [path.name for path in tmp_path.glob("checkpoint-*")] == [f"checkpoint-{step}"]
    assert f"Last good checkpoint: {good}" in capsys.readouterr().err
    assert f"Stopped at step {step}" in (tmp_path / "postmortem.md").read_text()
    assert whyrl.diagnose(tmp_path).verdict == "broken"

    resumed = trainer_for(tiny_model(), tmp_path / "again", DoctorCallback("stop"), max_steps=16, learning_rate=1e-4)
    resumed.train(resume_from_checkpoint=str(good))
    assert resumed.state.global_step == 16
    assert resumed.state.log_history[-2]["reward"] > 0.25
    assert resumed.state.log_history[-2]["learning_rate"] == 5e-3  # the checkpoint's, as the docs warn


def test_warn_mode_prints_a_finding_once_and_lets_the_run_finish(tiny_model, tmp_path, capsys):
    trainer = trainer_for(tiny_model(), tmp_path, Wreck(), DoctorCallback())
    trainer.train()
    said = capsys.readouterr().err
    assert trainer.state.global_step == STEPS
    assert said.count("critical reward-collapse") == 1
    assert "In TRL:" in " ".join(said.split())
    assert f"Last good checkpoint: {tmp_path / 'checkpoint-14'}" in said
    assert [path.name for path in tmp_path.glob("postmortem*")] == ["postmortem.md"]


def test_a_healthy_run_is_left_alone(tiny_model, tmp_path, capsys):
    histories = []
    for name, callbacks in (("watched", [DoctorCallback("stop")]), ("plain", [])):
        trainer = trl_runs.with_math(tiny_model(), tmp_path / name, *callbacks)
        trainer.train()
        histories.append([(row["reward"], row["rewards/math_reward/mean"]) for row in trainer.state.log_history[:-1]])
    assert histories[0] == histories[1]
    assert any(math > 0 for _, math in histories[0])
    assert "whyrl: healthy" in capsys.readouterr().err
    assert (tmp_path / "watched/report.html").exists()
    assert not (tmp_path / "watched/postmortem.md").exists()


def test_an_error_in_the_doctor_is_printed_once_and_training_continues(tiny_model, tmp_path, capsys, monkeypatch):
    monkeypatch.setattr("whyrl.integrations.trl.diagnose_run", lambda run: 1 / 0)
    trainer = trainer_for(tiny_model(), tmp_path, DoctorCallback("stop"), max_steps=4)
    trainer.train()
    assert trainer.state.global_step == 4
    assert capsys.readouterr().err.count("ZeroDivisionError") == 1


def test_two_ranks_stop_together_and_only_one_prints(tiny_model, tmp_path, request):
    with socket.socket() as free:
        free.bind(("127.0.0.1", 0))
        port = free.getsockname()[1]
    ranks = [PROCESSES.Process(target=trl_runs.be_a_rank, args=(n, port, tiny_model(), tmp_path)) for n in (0, 1)]
    for process in ranks:
        process.start()
        request.addfinalizer(process.kill)
    for process in ranks:
        process.join(600)
    (first, said), (second, unsaid) = (json.loads((tmp_path / f"rank-{rank}").read_text()) for rank in (0, 1))
    assert WRECKED_AT < first == second < STEPS
    assert said.count("Stopped at step") == 1 and "whyrl" not in unsaid


def test_a_misspelt_mode_is_refused_before_training():
    with pytest.raises(whyrl.InputError, match='"warn" or "stop"'):
        DoctorCallback("recover")


def test_importing_whyrl_imports_no_transformers():
    check = "import sys, whyrl, whyrl.integrations, whyrl.rewards; sys.exit('transformers' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", check]).returncode == 0


def test_saved_completions_give_a_warning_that_stops_nothing(tmp_path, capsys):
    args = GRPOConfig(str(quirky_rollouts.write_run(tmp_path)), log_completions=True, use_cpu=True, bf16=False)
    callback, state, control = DoctorCallback("stop"), TrainerState(max_steps=100), TrainerControl()
    callback.on_train_begin(args, state, control)
    state.global_step, state.log_history = 21, [{"step": step, "reward": step / 20} for step in range(1, 21)]
    callback.on_step_end(args, state, control)
    assert "warning rewarded-pattern" in capsys.readouterr().err and not control.should_training_stop
    callback.on_train_end(args, state, control)
    said = capsys.readouterr().err
    assert "whyrl: at-risk" in said and "warning rewarded-pattern" not in said
    assert "let us delve" in (tmp_path / "report.html").read_text()
