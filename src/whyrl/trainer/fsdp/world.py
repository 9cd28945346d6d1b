"""Starting the ranks: either torchrun has started them, or rank 0 starts the others on this machine."""

import json
import os
import signal
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from datetime import timedelta
from pathlib import Path
from typing import Any, NoReturn

import torch
import torch.distributed as dist

from whyrl.errors import InputError
from whyrl.recipe.schema import Recipe, unshardable
from whyrl.trainer.fsdp import torchrun_rank
from whyrl.trainer.fsdp.ranks import SIGNALS, RankLostError, WorkerGroup, abort_collectives
from whyrl.trainer.models.hardware import pick_device

FOREVER = timedelta(days=365)
LOOPBACK = "lo0" if sys.platform == "darwin" else "lo"
TORCHRUN = ("RANK", "LOCAL_RANK", "WORLD_SIZE", "MASTER_ADDR", "MASTER_PORT", "TORCHELASTIC_")


def count_ranks(recipe: Recipe) -> int:
    """Return how many processes will train, and raise if the recipe cannot run on that many."""
    size = here = devices = recipe.parallel.devices
    if torchrun_rank() is not None:
        size, here = int(os.environ["WORLD_SIZE"]), int(os.environ["LOCAL_WORLD_SIZE"])
        if devices not in (1, here, size):
            raise InputError(f"`parallel.devices` is {devices}, but torchrun started {here} here. Set it to 1.")
    if size == 1:
        return 1
    for reason in unshardable(recipe):
        raise InputError(reason)
    kind = pick_device(recipe.model.device).type
    if kind == "mps":
        raise InputError("MPS cannot be sharded over. Use one device, or set `model.device` to cpu.")
    if kind == "cuda" and (present := torch.cuda.device_count()) < here:
        raise InputError(
            f"{here} ranks need a GPU each, and PyTorch finds {present}. "
            "Lower `parallel.devices`, or torchrun's --nproc-per-node."
        )
    return size


@contextmanager
def start_driver(recipe: Recipe, size: int) -> Iterator[WorkerGroup]:
    """Act as rank 0. The other ranks have exited when this ends."""
    settings = {"device": pick_device(recipe.model.device).type, "timeout": recipe.parallel.timeout}
    is_local = torchrun_rank() is None
    with ExitStack() as stack:
        children: dict[int, subprocess.Popen[bytes]] = {}
        if is_local:  # they meet in a file of this user's: a TCP store would listen on every interface
            file = f"{stack.enter_context(tempfile.TemporaryDirectory(prefix='whyrl-ranks-'))}/store"
            store = dist.FileStore(file, -1)
            children = {rank: stack.enter_context(child(file, rank, size)) for rank in range(1, size)}
        else:
            store = torchrun_store()
        store.set("terms", json.dumps(settings))
        await_ranks(store, size, children, recipe.parallel.timeout)
        ranks = join_process_group(store, 0, size, 0, is_local)
        for name in [name for name in os.environ if name.startswith(TORCHRUN)]:
            del os.environ[name]  # or a server that this process starts would take itself for a rank
        try:
            yield ranks
        finally:
            ranks.shutdown()
            if ranks.device.type == "cuda":
                abort_collectives()  # an orderly end would wait for ranks that have left
            dist.destroy_process_group()
            ranks.learner = None


def run_worker(file: str = "", rank: int = 0, size: int = 0) -> NoReturn:
    """Act as a worker until rank 0 is done. With no arguments, this is one of torchrun's ranks."""
    store, local_rank = dist.FileStore(file, -1) if file else torchrun_store(), rank
    if not file:
        rank, size, local_rank = (int(os.environ[name]) for name in ("RANK", "WORLD_SIZE", "LOCAL_RANK"))
    store.wait(["terms"], FOREVER)  # rank 0 may be downloading, or indexing a corpus
    store.set(f"here/{rank}", "")
    ranks = join_process_group(store, rank, size, local_rank, is_local=bool(file))
    for number in SIGNALS:
        signal.signal(number, signal.SIG_IGN)  # rank 0 gets them too, and needs this rank in order to save
    ranks.serve()


def torchrun_store() -> Any:
    store, _, _ = next(dist.rendezvous("env://", timeout=timedelta(minutes=30)))
    return dist.PrefixStore(f"whyrl/{os.environ.get('TORCHELASTIC_RESTART_COUNT', 0)}", store)


@contextmanager
def child(file: str, rank: int, size: int) -> Iterator[subprocess.Popen[bytes]]:
    command = [sys.executable, "-P", "-m", "whyrl.trainer.fsdp", file, str(rank), str(size)]
    threads = str(max(1, torch.get_num_threads() // size))
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(sys.path), "OMP_NUM_THREADS": threads}
    # In a session of its own, out of Ctrl-C's reach, and with nothing to add to the JSON on standard output.
    process = subprocess.Popen(command, env=environment, stdin=subprocess.DEVNULL, stdout=2, start_new_session=True)
    try:
        yield process
    finally:
        process.kill()
        process.wait()


def await_ranks(store: Any, size: int, children: dict[int, subprocess.Popen[bytes]], timeout: float) -> None:
    deadline = time.monotonic() + max(timeout, 600)  # importing PyTorch from a cold network disk takes minutes
    for rank in range(1, size):
        while not store.check([f"here/{rank}"]):
            if rank in children and (status := children[rank].poll()) is not None:
                raise RankLostError(f"Rank {rank} of {size} died as it started, with status {status}.")
            if time.monotonic() > deadline:
                raise RankLostError(f"Rank {rank} of {size} did not answer at the start. Is its node running?")
            time.sleep(0.05)


def join_process_group(store: Any, rank: int, size: int, local_rank: int, is_local: bool) -> WorkerGroup:
    settings = json.loads(store.get("terms"))
    device, backend = torch.device("cpu"), "gloo"
    if settings["device"] == "cuda":
        device, backend = torch.device("cuda", local_rank), "cpu:gloo,cuda:nccl"
        torch.cuda.set_device(device)
        # On a time-out NCCL is to raise an error. By default it aborts the process, and no diagnosis is written.
        os.environ["TORCH_NCCL_ASYNC_ERROR_HANDLING"] = "2"
    with ExitStack() as stack:
        if is_local and "GLOO_SOCKET_IFNAME" not in os.environ:
            os.environ["GLOO_SOCKET_IFNAME"] = LOOPBACK
            stack.callback(os.environ.pop, "GLOO_SOCKET_IFNAME")
        hook, timeout = sys.excepthook, timedelta(seconds=settings["timeout"])
        dist.init_process_group(backend, store=store, rank=rank, world_size=size, timeout=timeout)
        sys.excepthook = hook  # PyTorch's would start each line of a traceback with the rank
        return WorkerGroup(dist.new_group(backend="gloo", timeout=FOREVER), device, settings["timeout"])


def share_folder(ranks: WorkerGroup, folder: Path, crash_file: Path) -> None:
    """Check that every rank sees the run's folder: each writes its shards there, and rank 1 may report a crash."""
    with tempfile.NamedTemporaryFile(dir=folder, prefix=".", suffix=".tmp") as marker:
        seen = ranks.broadcast_call(can_see_file, Path(marker.name).absolute(), crash_file.absolute())
    if not all(seen):
        raise InputError(f"Rank {seen.index(False)} cannot see {folder}. Put --out on a disk that all nodes share.")


def can_see_file(ranks: WorkerGroup, marker: Path, crash_file: Path) -> bool:
    ranks.crash_file = crash_file
    return marker.exists()
