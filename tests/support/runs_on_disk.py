"""Run the trainer in a process that can be killed, and compare what runs leave behind."""

import itertools
import json
import multiprocessing
import os
import sys
from contextlib import contextmanager

import torch
from safetensors.torch import load_file

from whyrl.doctor.diagnosis import Diagnosis, Finding, RankedCause
from whyrl.files import atomic
from whyrl.recipe.load import load_recipe
from whyrl.runs.folder import RunFolder
from whyrl.trainer.fsdp import worker, world
from whyrl.trainer.guard.guard import Guard
from whyrl.trainer.launch import train
from whyrl.trainer.parent import Parent

# One server imports PyTorch, and each test's process is forked from it in milliseconds. CUDA does not survive a fork.
PROCESSES = multiprocessing.get_context("spawn" if torch.cuda.is_available() else "forkserver")
PROCESSES.set_forkserver_preload(
    [
        "runs_on_disk",
        "peft.tuners.lora.bnb",
        "whyrl.doctor.report.page",
        "scipy.special",
        "peft",
        "transformers.models.llama.modeling_llama",
        "transformers.models.qwen3.modeling_qwen3",
        "transformers.models.qwen3_moe.modeling_qwen3_moe",
        "fork_server",
    ]
)


def on_all_ranks(learner, function, *args):
    """Return rank 0's `function(learner, *args)`. The other ranks come from `forked_rank`, and import it by name."""
    with learner.together("test", function, args):
        return function(learner, *args)


def let_ranks_share_a_gpu(setattr):
    """Put every rank on the only GPU. NCCL refuses that unless it takes the ranks for separate hosts."""
    join = world.join_process_group

    def join_on_gpu_0(store, rank, size, local_rank, is_local):
        os.environ.update(NCCL_HOSTID=f"rank-{rank}", NCCL_SOCKET_IFNAME=world.LOOPBACK, NCCL_IB_DISABLE="1")
        return join(store, rank, size, 0, is_local)

    if torch.cuda.device_count() == 1:
        setattr(world, "join_process_group", join_on_gpu_0)
        for module in ("launch", "build"):
            setattr(sys.modules[f"whyrl.trainer.{module}"], "count_ranks", lambda recipe: recipe.parallel.devices)


def run_test_worker(*args):
    let_ranks_share_a_gpu(setattr)
    run_command = worker.run_command

    def run_test_or_command(learner, command):
        match command:
            case "test", function, arguments:
                on_all_ranks(learner, function, *arguments)
            case "inspect", function:  # It leaves the learner as it is.
                with learner.ranks.together():
                    function(learner)
            case _:
                run_command(learner, command)

    worker.run_command = run_test_or_command
    worker.run_worker(*args)


@contextmanager
def forked_rank(*args):
    """Stand in for `world.child`, with a rank from the fork server that need not import PyTorch again."""
    process = PROCESSES.Process(target=run_test_worker, args=args)
    process.start()
    process.poll = lambda: process.exitcode
    process.wait = lambda: process.join() or process.exitcode
    try:
        yield process
    finally:
        process.kill()
        process.join()


def run(recipe, out, *overrides, resume=False, fault=None):
    return train(load_recipe(recipe, overrides), out, resume, quiet=True, fault=fault)


def lines(path):
    return [json.loads(line) for line in path.read_text().splitlines()]


def log(folder):
    """Return the run's metric rows, without the timings."""
    rows = lines(folder / "metrics.jsonl")
    return [{key: value for key, value in row.items() if not key.startswith("time/")} for row in rows]


def assert_same_run(folder, other):
    assert log(folder) == log(other)
    weights, expected = (load_file(run / "model/model.safetensors") for run in (folder, other))
    assert weights.keys() == expected.keys()
    assert all(weights[name].equal(expected[name]) for name in expected)
    for part in ("rollouts", "evals/before", "evals/after"):
        texts = [{file.name: file.read_text() for file in (run / part).glob("*")} for run in (folder, other)]
        assert texts[0] == texts[1]
    assert not list(folder.rglob(".*"))


def train_until_killed(recipe, out, flushes, fault, fork_from=None):
    """Train, and SIGKILL this process just before its nth fsync, which falls between two durable writes."""
    count, fsync, flush = itertools.count(1), os.fsync, atomic.flush
    # Only folders are flushed, since a kill at any file of one draft folder leaves the same state.
    atomic.flush = lambda path: path.is_dir() and flush(path)
    os.fsync = lambda descriptor: os.kill(os.getpid(), 9) if next(count) == flushes else fsync(descriptor)
    train(load_recipe(recipe), out, True, parent=fork_from and Parent.parse(fork_from), quiet=True, fault=fault)


def killed_at(recipe, out, flushes, fault=None):
    """Train in a child process until its nth fsync. Return True if it was killed, and False if it finished first."""
    process = PROCESSES.Process(target=train_until_killed, args=(recipe, out, flushes, fault))
    process.start()
    process.join()
    assert process.exitcode in (0, -9)
    return process.exitcode == -9


def fork_worker_and_die(folder, release):
    with RunFolder(folder).locked():
        started = PROCESSES.Pipe()
        if os.fork() == 0:
            started[1].send(True)
            release.poll(60)
            os._exit(0)
        started[0].recv()
        os._exit(0)


def scripted_doctor(trainer):
    """Diagnose the run as broken from step 3 until it has a KL term and a longer cap, which takes two rollbacks."""

    def diagnose(guard, run):
        recipe = trainer.recipe
        cause = RankedCause("length-cap" if recipe.algorithm.kl_coef else "weak-kl-anchor", "", "", "", probability=0.9)
        is_broken = trainer.state.step >= 3 and recipe.rollout.max_tokens == 8
        found = [Finding("reward-collapse", "critical", 3, "")] if is_broken else []
        return Diagnosis("run", "whyrl", "broken", "rollback", 2, "", [], {}, found, [], causes=[cause])

    Guard.diagnose = diagnose
