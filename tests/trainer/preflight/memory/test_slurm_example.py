"""The example script runs against stubs of Slurm's commands and of torchrun, which record how they are called."""

import os
import subprocess
from pathlib import Path

import pytest

SCRIPT = Path(__file__).parents[4] / "examples/slurm/train.sbatch"
STUBS = {
    "scontrol": 'if [ "$1" = show ]; then printf "node-a\\nnode-b\\n"; else echo "scontrol $*" >> calls; fi',
    "scancel": 'echo "scancel $*" >> calls; kill -TERM "$(cat pid)"',
    "srun": 'while [[ $1 = --* ]]; do shift; done; SLURM_NODEID=1 exec "$@"',
    "torchrun": """
        printf "%s\\n" "$@" > arguments
        echo "$OMP_NUM_THREADS" > threads
        [ "$ENDING" = time-limit ] || exit "$ENDING"
        trap 'sleep 0.2; echo saved >> calls; exit 1' TERM
        echo $$ > pid
        sleep 0.2
        kill -USR1 $PPID
        for _ in $(seq 300); do sleep 0.1; done
    """,
}


@pytest.fixture
def submit(tmp_path):
    for name, body in STUBS.items():
        (tmp_path / name).write_text(f"#!/bin/bash\n{body}\n")
        (tmp_path / name).chmod(0o755)
    (tmp_path / "calls").touch()
    job = {"SLURM_JOB_ID": "70042", "SLURM_JOB_NUM_NODES": "2", "SLURM_JOB_NODELIST": "x", "SLURM_CPUS_PER_TASK": "4"}

    def run(ending, *arguments):
        environment = job | {"PATH": f"{tmp_path}:{os.environ['PATH']}", "ENDING": ending, "SLURM_GPUS_ON_NODE": "2"}
        status = subprocess.run(["bash", SCRIPT, *arguments], cwd=tmp_path, env=environment, check=False).returncode
        return status, (tmp_path / "calls").read_text().splitlines()

    return run


def test_the_job_is_requeued_only_once_the_run_has_saved(submit):
    calls = ["scancel --signal=TERM 70042", "saved", "scontrol requeue 70042"]
    assert submit("time-limit", "my.toml", "run") == (0, calls)


@pytest.mark.parametrize("status", [0, 1])
def test_a_run_that_ends_by_itself_is_not_requeued(submit, status):
    assert submit(str(status), "my.toml", "run") == (status, [])


def test_arguments_reach_each_node_whole(submit, tmp_path):
    submit("0", "my recipe.toml", "runs/a b", "--set", 'vllm.args=["$x"]')
    launch = "--node-rank 1 --nnodes 2 --nproc-per-node gpu --master-addr node-a --master-port 20042 -m whyrl train"
    own = ["my recipe.toml", "--out", "runs/a b", "--resume", "--set", 'vllm.args=["$x"]']
    assert (tmp_path / "arguments").read_text().splitlines() == launch.split() + own
    assert submit("0", "my.toml")[0] == 2


def test_the_ranks_share_the_nodes_cores(submit, tmp_path):
    submit("0", "my.toml", "run")
    assert (tmp_path / "threads").read_text() == "2\n"
