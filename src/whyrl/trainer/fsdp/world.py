"""Starting the ranks: either torchrun has started them, or rank 0 starts the others on this machine."""

import json
import os
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from datetime import timedelta
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist

from whyrl.errors import InputError, RankLostError
from whyrl.recipe.schema import Recipe, unshardable
from whyrl.runs.folder import RunFolder
from whyrl.trainer.fsdp import torchrun_rank
from whyrl.trainer.fsdp.failures import Failures
from whyrl.trainer.fsdp.ranks import Ranks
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
def start_driver(recipe: Recipe, size: int) -> Iterator[Ranks]:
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
        for process in children.values() if ranks.device.type == "cuda" else ():
            threading.Thread(target=abort_collectives_after, args=(process, ranks), daemon=True).start()
        try:
            yield ranks
        finally:
            end_job(ranks)


def abort_collectives_after(process: subprocess.Popen[bytes], ranks: Ranks) -> None:
    """Release rank 0 when its child dies. gloo notices a closed socket, but NCCL would wait for `parallel.timeout`."""
    if process.wait() and ranks.is_together:
        abort_collectives()


def abort_collectives() -> None:
    with suppress(RuntimeError):
        if dist.group.WORLD:
            dist.group.WORLD.abort()


def end_job(ranks: Ranks) -> None:
    with suppress(RuntimeError):
        ranks.store.set("ended", "")
        if not ranks.is_broken:
            if ranks.device.type == "cuda":
                torch.cuda.synchronize()
            ranks.broadcast(None)
    if ranks.device.type == "cuda":
        abort_collectives()  # An orderly end would wait for ranks that have left.
    dist.destroy_process_group()


def join_as_worker(file: str, rank: int, size: int) -> Ranks:
    """Join rank 0 through the store in `file`, or else through torchrun's."""
    store, local_rank = dist.FileStore(file, -1) if file else torchrun_store(), rank
    if not file:
        rank, size, local_rank = (int(os.environ[name]) for name in ("RANK", "WORLD_SIZE", "LOCAL_RANK"))
    store.wait(["terms"], FOREVER)  # Rank 0 may be downloading, or indexing a corpus.
    store.set(f"here/{rank}", "")
    return join_process_group(store, rank, size, local_rank, is_local=bool(file))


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


def join_process_group(store: Any, rank: int, size: int, local_rank: int, is_local: bool) -> Ranks:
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
        control, idle = (dist.new_group(backend="gloo", timeout=FOREVER) for _ in range(2))
        return Ranks(rank, size, device, store, control, Failures(size, store, idle), settings["timeout"])


def share_folder(ranks: Ranks, folder: RunFolder) -> None:
    """Check that every rank sees the run's folder: each writes its shards there, and may report a crash."""
    folder = RunFolder(folder.path.absolute())
    with ExitStack() as stack:
        name = ""
        if ranks.rank == 0:
            name = stack.enter_context(tempfile.NamedTemporaryFile(dir=folder.path, prefix=".", suffix=".tmp")).name
        with ranks.together("share_folder", folder):
            ranks.crash_file = folder.crash
            seen = ranks.gather(Path(ranks.broadcast(name)).exists())
    if not all(seen):
        raise InputError(
            f"Rank {seen.index(False)} cannot see {folder.path}. Put --out on a disk that all nodes share."
        )
