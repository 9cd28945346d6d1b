"""Whole runs on several gloo ranks: how they start, stop, resume and die."""

import json
import os
import signal
import socket
import subprocess
import sys

import pytest
import sharded_trials as trials
import tiny
import torch
from devices import CUDA
from runs_on_disk import PROCESSES, forked_rank, let_ranks_share_a_gpu, log, on_all_ranks, run, scripted_doctor
from transformers import AutoModelForCausalLM

import whyrl
from whyrl.errors import InputError, RankLostError
from whyrl.trainer.fsdp import world
from whyrl.trainer.guard.guard import Guard

TWO = "parallel.devices=2"


@pytest.fixture(autouse=True)
def forked_ranks(monkeypatch):
    monkeypatch.setattr(world, "child", forked_rank)
    let_ranks_share_a_gpu(monkeypatch.setattr)


def write_recipe(folder, model, **changes):
    return tiny.write_recipe(folder, model, **trials.SMALL | changes)


def after_step(step, action):
    def fault(trainer):
        trainer.console.step = lambda done, *_: done == step and action(trainer)

    return fault


def assert_close_runs(folder, other):
    for row, expected in zip(log(folder), log(other), strict=True):
        assert row == pytest.approx(expected, rel=2e-2, abs=1e-4)
    ours, theirs = (AutoModelForCausalLM.from_pretrained(each / "model").state_dict() for each in (folder, other))
    assert all(torch.allclose(ours[name], theirs[name], atol=2e-5) for name in theirs)


def test_a_run_stops_on_sigterm_and_resumes_on_any_number_of_ranks(tiny_model, tmp_path):
    """That it is exact on the same number is held in tests/combinations."""
    recipe = write_recipe(tmp_path, tiny_model(), algorithm__kl_coef=0.1, train__lr=1e-4, train__steps=4)
    run(recipe, tmp_path / "whole")
    for step, devices in enumerate((1, 3, 2), start=1):
        stop = after_step(step, lambda trainer: signal.raise_signal(signal.SIGTERM))
        stopped = run(recipe, tmp_path / "parts", f"parallel.devices={devices}", resume=True, fault=stop)
        assert (stopped.step, stopped.interrupted_by) == (step, signal.SIGTERM)
    run(recipe, tmp_path / "parts", resume=True)
    assert_close_runs(tmp_path / "parts", tmp_path / "whole")


def test_warm_start_drift_overlap_and_rollbacks_go_as_in_one_process(tiny_model, tmp_path, monkeypatch):
    monkeypatch.setattr(Guard, "diagnose", Guard.diagnose)  # to be put back
    examples = [{"prompt": f"{a}+1=?", "completion": str(a + 1)} for a in range(8)]
    (tmp_path / "sft.jsonl").write_text("".join(json.dumps(row) + "\n" for row in examples))
    recipe = write_recipe(
        tmp_path,
        tiny_model(),
        **{"warm_start__data": "sft.jsonl", "warm_start__steps": 2, "warm_start__batch_size": 3, "train__lr": 1e-4},
        **{"guard__mode": "recover", "train__checkpoint_every": 2, "train__steps": 4},
        **{"drift__every": 2, "drift__tokens": 16, "rollout__max_tokens": 8, "sampler__max_staleness": 1},
    )
    for name, devices in (("one", 1), ("two", 2)):
        outcome = run(recipe, tmp_path / name, f"parallel.devices={devices}", fault=scripted_doctor)
        assert (outcome.rollbacks, outcome.halted) == (2, False)
    assert {"kl", "drift/kl", "staleness"} <= log(tmp_path / "two")[-1].keys()
    assert_close_runs(tmp_path / "two", tmp_path / "one")


@pytest.mark.parametrize(
    ("kind", "said", "cause"),
    [
        ("killed", "Rank 1 of 2 died", "collective-hang"),
        ("raises", "Rank 1 of 2 failed", "out-of-memory"),
        ("stuck", "Rank 1 of 2 did not answer", "collective-hang"),
    ],
)
@pytest.mark.parametrize("device", ["cpu", CUDA])
def test_a_lost_rank_ends_the_job_with_a_diagnosis(tiny_model, tmp_path, device, kind, said, cause):
    def fail_rank_1(trainer):
        if kind == "stuck":
            trainer.learner.ranks.timeout = 0.2
        on_all_ranks(trainer.learner, trials.fail_rank_1, kind)

    recipe = write_recipe(tmp_path, tiny_model(), model__device=device, train__checkpoint_every=1)
    folder = tmp_path / "run"
    with pytest.raises(RankLostError, match=said):
        run(recipe, folder, TWO, fault=after_step(2, fail_rank_1))
    assert said in (folder / "crash.txt").read_text() and (folder / "postmortem.md").exists()
    (crash,) = (finding for finding in whyrl.diagnose(folder).findings if finding.id == "crash")
    assert crash.causes[0].id == cause
    assert [path.name for path in (folder / "checkpoints").iterdir()] == ["step-000001"]
    if kind == "killed":
        assert run(recipe, folder, resume=True).step == 3


def test_if_rank_0_is_killed_rank_1_reports_it_and_exits(tiny_model, tmp_path):
    alive, held_by_both = PROCESSES.Pipe(duplex=False)
    recipe = write_recipe(tmp_path, tiny_model())
    process = PROCESSES.Process(target=trials.drive_until_killed, args=(recipe, tmp_path / "run", held_by_both))
    process.start()
    held_by_both.close()
    assert alive.poll(600)  # the end of the pipe, once neither holds it
    (crash,) = (finding for finding in whyrl.diagnose(tmp_path / "run").findings if finding.id == "crash")
    assert "Rank 0 of 2 died" in crash.examples[0] and crash.causes[0].id == "collective-hang"


def test_damaged_shards_are_named(tiny_model, tmp_path):
    recipe = write_recipe(tmp_path, tiny_model(), train__steps=1)
    run(recipe, tmp_path / "run", TWO)
    shard = tmp_path / "run/checkpoints/step-000001/training.shards/rank-00001.state"
    for devices, damage in ((1, lambda: shard.write_bytes(b"torn")), (2, shard.unlink)):
        damage()
        with pytest.raises(InputError, match="step-000001 is damaged"):
            run(recipe, tmp_path / "run", f"parallel.devices={devices}", "train.steps=2", resume=True)


def test_torchrun_trains_and_only_rank_0_prints(tiny_model, tmp_path):
    recipe = write_recipe(tmp_path, tiny_model(), train__steps=1)
    with socket.create_server(("127.0.0.1", 0)) as server:
        port = server.getsockname()[1]
    torchrun = ["torch.distributed.run", "--nproc-per-node=2", "--master-addr=127.0.0.1", f"--master-port={port}"]
    command = [sys.executable, "-m", *torchrun, "-m", "whyrl", "train", recipe, "--out", tmp_path / "run", "--json"]
    done = subprocess.run(command, env=os.environ | {"GLOO_SOCKET_IFNAME": world.LOOPBACK}, capture_output=True)
    assert done.returncode == 0, done.stderr.decode()
    assert json.loads(done.stdout)["step"] == 1
    assert json.loads((tmp_path / "run/manifest.json").read_text())["hardware"]["ranks"] == 2


@pytest.mark.parametrize(
    ("overrides", "reason"),
    [
        (["parallel.devices=3"], "torchrun started 2"),
        (["learner.optimizer=adamw-8bit"], "must be adamw on several devices"),
        (["learner.quantization=nf4", "model.lora_rank=2"], "cannot be sharded"),
    ],
)
def test_an_unshardable_recipe_is_refused_under_torchrun(tiny_model, tmp_path, monkeypatch, overrides, reason):
    for name, value in {"TORCHELASTIC_RUN_ID": "x", "RANK": "0", "WORLD_SIZE": "2", "LOCAL_WORLD_SIZE": "2"}.items():
        monkeypatch.setenv(name, value)
    with pytest.raises(InputError, match=reason):
        run(write_recipe(tmp_path, tiny_model()), tmp_path / "run", *overrides)
    assert not (tmp_path / "run").exists()
