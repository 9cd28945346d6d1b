"""`make gpu-check`, at a tiny size. The checks run here on a CPU as they would on a GPU."""

import signal
from pathlib import Path

import pytest
import torch
from runs_on_disk import PROCESSES


@pytest.fixture
def gpu_check(monkeypatch, tmp_path):
    monkeypatch.syspath_prepend(Path(__file__).parents[2] / "benchmarks")
    from gpu_check import main

    def run(*arguments):
        status = main(["--out", str(tmp_path / "report.md"), "--no-vllm", *arguments], PROCESSES)
        assert [each.name for each in tmp_path.iterdir()] == ["report.md"]
        return status, (tmp_path / "report.md").read_text()

    return run


def test_every_check_passes_and_both_trainers_are_timed(gpu_check):
    status, report = gpu_check("--tiny")
    assert (status, report.count("| passed |")) == (0, 9), report
    assert all(f"| `{run}` |" in report for run in ("full", "lora", "trl")) and "times TRL's" in report


def test_a_check_that_runs_out_of_time_fails_the_whole(gpu_check):
    status, report = gpu_check("--tiny", "--seconds", "0.001")
    assert status == 1 and ("| timed out |" in report or "| not run |" in report)


def test_an_interrupted_check_lists_what_did_not_run(gpu_check, monkeypatch):
    monkeypatch.setattr("gpu_check.run_check", lambda *_: signal.raise_signal(signal.SIGTERM))
    status, report = gpu_check("--tiny")
    assert (status, report.count("| not run |")) == (1, 9)


@pytest.mark.skipif(torch.cuda.is_available(), reason="there is a GPU")
def test_the_real_size_is_refused_without_a_gpu(gpu_check):
    status, report = gpu_check()
    assert status == 1 and "finds no CUDA device" in report and "- torch: 2." in report


def test_a_wrong_gradient_and_a_lost_optimizer_state_fail_their_checks(gpu_check, tmp_path, monkeypatch):
    import gpu_checks

    from whyrl.trainer.learner import learner

    work = gpu_checks.Workload.of(tmp_path / "model", tmp_path, is_tiny=True, uses_vllm=False)
    gpu_checks.prepare(work)
    monkeypatch.setattr(learner.Learner, "load_state", lambda *_: None)
    assert gpu_checks.resume(work)["status"] == "failed"
    monkeypatch.setattr(
        learner, "accumulate_fp32_grad", lambda sums, name, weight: sums.update({name: 2 * weight.grad})
    )
    assert gpu_checks.gradients(work)["status"] == "failed"
