"""This module starts vLLM servers on private sockets, assigns their GPUs, and stops them when the run ends."""

import json
import os
import re
import shutil
import socket
import sys
import tempfile
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import torch

from whyrl.errors import InputError
from whyrl.recipe.schema import Recipe
from whyrl.recipe.sections import COLOCATED_SHARE
from whyrl.trainer.models.loading import ModelSource
from whyrl.trainer.models.onednn import KERNEL_CACHES
from whyrl.trainer.vllm.process import VllmProcess
from whyrl.trainer.vllm.server import QUICK_TIMEOUT, UNIX, ServerError, VllmServer
from whyrl.trainer.vllm.server_checks import max_lora_rank

ENTRY = "vllm.entrypoints.launchers.api_server.entry"  # `vllm serve` runs this module.
CPU_MEMORY_FRACTION = 0.3  # All servers on a CPU together get this fraction of main memory.
KV_FILES = "kv"  # ExampleConnector keeps its files in this part of the scratch folder.
# These are the trainer's. With them vLLM would join torchrun's job, and expandable segments prevent its sleep mode.
NOT_INHERITED = re.compile(r"(LOCAL_|GROUP_|ROLE_)?(RANK|WORLD_SIZE)$|MASTER_|TORCHELASTIC_|PYTORCH_(CUDA_)?ALLOC_CONF")


@contextmanager
def start_servers(
    recipe: Recipe, source: ModelSource, device: torch.device, dtype: torch.dtype, scratch: Path
) -> Iterator[list[VllmServer]]:
    """Start the servers, wait until they answer, and stop them on exit. `device` and `dtype` are the trainer's."""
    servers: dict[VllmServer, VllmProcess] = {}
    # vLLM's routes can run code, and every user of the machine can reach a port. Only this user can enter the folder.
    sockets = tempfile.mkdtemp(prefix="whyrl-")
    try:
        for number, gpus in enumerate(assign_gpus(recipe, device)):
            address, log = f"{sockets}/{number}.sock", scratch / f"vllm-{number}.log"
            python = recipe.vllm.python or sys.executable
            command = [python, "-m", ENTRY, *server_flags(recipe, source, device, dtype, scratch, address)]
            environment = server_environment(recipe, gpus) | {"VLLM_RPC_BASE_PATH": sockets}
            process = VllmProcess(command, environment, Path(address), log)
            process.start()
            prefills = number < recipe.vllm.prefill_replicas
            servers[VllmServer(UNIX + address, recipe.vllm.timeout, prefills, process)] = process
        wait_for_servers(servers, recipe.vllm.timeout)
        yield list(servers)
    finally:
        for process in servers.values():
            process.watchdog.terminate()
        for process in servers.values():
            process.stop()
        shutil.rmtree(sockets, ignore_errors=True)


def wait_for_servers(servers: dict[VllmServer, VllmProcess], timeout: float) -> None:
    deadline, waiting = time.monotonic() + timeout, list(servers)
    while waiting := [server for server in waiting if not is_up(server)]:
        for process in servers.values():
            if not process.is_running:
                raise InputError(f"vLLM did not start.{process.describe_exit()}")
        if time.monotonic() > deadline:
            details = servers[waiting[0]].describe_exit()
            raise InputError(f"vLLM did not start within `vllm.timeout`, {timeout:g} s.{details}")
        time.sleep(0.2)


def is_up(server: VllmServer, timeout: float = QUICK_TIMEOUT) -> bool:
    try:
        server.request("GET", "/health", None, min(timeout, server.timeout))
    except ServerError:
        return False
    return True


def assign_gpus(recipe: Recipe, device: torch.device) -> list[list[str]]:
    """Return each server's GPUs, as CUDA_VISIBLE_DEVICES names them. Prefill servers come first."""
    settings, width = recipe.vllm, recipe.vllm.tensor_parallel
    if device.type != "cuda":
        return [[] for _ in range(settings.prefill_replicas + (settings.replicas or 1))]
    count, listed = torch.cuda.device_count(), os.environ.get("CUDA_VISIBLE_DEVICES")
    names = [name.strip() for name in listed.split(",")][:count] if listed else list(map(str, range(count)))
    ranks = int(os.environ.get("LOCAL_WORLD_SIZE", recipe.parallel.devices))
    trainer = range(ranks) if ranks > 1 else [device.index or 0]
    gpus = [name for index, name in enumerate(names) if (index in trainer) == settings.colocate]
    servers = settings.prefill_replicas + (settings.replicas or max(1, len(gpus) // width - settings.prefill_replicas))
    if servers * width > len(gpus):
        has = "the trainer has" if settings.colocate else "the trainer leaves"
        fix = "" if settings.colocate else ", or share the trainer's with `vllm.colocate = true`"
        raise InputError(
            f"vLLM needs {servers * width} of this machine's {count} GPUs, and {has} {len(gpus)}. "
            f"Lower `vllm.replicas` or `vllm.tensor_parallel`{fix}."
        )
    return [gpus[number * width : (number + 1) * width] for number in range(servers)]


def pick_transfer(recipe: Recipe, on_gpus: bool) -> str:
    """Return how weights reach the servers. An adapter is small, and vLLM reads one only from a folder."""
    settings = recipe.vllm
    # CUDA's own pool has no IPC handles, and expandable segments need a system call that containers usually forbid.
    allocator = os.environ.get("PYTORCH_CUDA_ALLOC_CONF", "") + os.environ.get("PYTORCH_ALLOC_CONF", "")
    can_share = on_gpus and not re.search(r"expandable_segments\s*:\s*True|cudaMallocAsync", allocator)
    is_ipc = can_share and settings.colocate and settings.ipc and not recipe.model.lora_rank
    return "ipc" if is_ipc else settings.transfer


def server_flags(
    recipe: Recipe, source: ModelSource, device: torch.device, dtype: torch.dtype, scratch: Path, address: str
) -> list[str]:
    """Return vLLM's flags. The last occurrence wins, so defaults precede the user's flags and required ones follow."""
    settings = recipe.vllm
    flags = ["--model", source.name, "--dtype", str(dtype).removeprefix("torch."), "--generation-config", "vllm"]
    flags += ["--max-model-len", "-1", "--disable-uvicorn-access-log"]  # -1 is the longest that fits in memory.
    if source.revision != "main":
        flags += ["--revision", source.revision, "--tokenizer-revision", source.revision]
    if source.adapters and (Path(source.adapters[-1]) / "tokenizer_config.json").is_file():
        flags += ["--tokenizer", source.adapters[-1]]
    if recipe.model.lora_rank:
        flags += ["--enable-lora", "--max-lora-rank", str(max_lora_rank(recipe.model.lora_rank))]
    if recipe.moe.replay:
        flags += ["--enable-return-routed-experts"]
    if settings.colocate:  # The trainer keeps its CUDA context and its communicators.
        flags += ["--enable-sleep-mode", "--gpu-memory-utilization", str(COLOCATED_SHARE)]
    if device.type != "cuda":  # There the fraction is of main memory, and vLLM's default leaves the trainer none.
        flags += ["--gpu-memory-utilization", f"{CPU_MEMORY_FRACTION / len(assign_gpus(recipe, device)):.2g}"]
        flags += ["--no-enable-chunked-prefill"]  # On a CPU, vLLM crashes when it splits a seeded request's prompt.
    if (transfer := pick_transfer(recipe, device.type == "cuda")) != "disk":
        flags += ["--weight-transfer-config", json.dumps({"backend": transfer})]
    if settings.prefill_replicas:
        connector: dict[str, object] = {"kv_connector": settings.connector, "kv_role": "kv_both"}
        if settings.connector == "ExampleConnector":  # It can only store and load whole prompts.
            connector["kv_connector_extra_config"] = {"shared_storage_path": str(scratch / KV_FILES)}
            flags += ["--no-enable-prefix-caching", "--no-enable-chunked-prefill"]
        flags += ["--kv-transfer-config", json.dumps(connector)]
    flags += [*settings.args, "--tensor-parallel-size", str(settings.tensor_parallel)]
    return [*flags, "--logprobs-mode", "processed_logprobs", "--host", "127.0.0.1", "--uds", address]


def server_environment(recipe: Recipe, gpus: list[str]) -> dict[str, str]:
    loopback = "lo" if sys.platform == "linux" else "lo0"
    overrides = {"VLLM_NO_USAGE_STATS": "1", "DO_NOT_TRACK": "1", "HF_HUB_DISABLE_TELEMETRY": "1"}
    overrides |= {"VLLM_HOST_IP": "127.0.0.1", "GLOO_SOCKET_IFNAME": loopback, "VLLM_SERVER_DEV_MODE": "1"}
    if recipe.model.lora_rank:
        overrides["VLLM_ALLOW_RUNTIME_LORA_UPDATING"] = "1"
    if pick_transfer(recipe, bool(gpus)) == "ipc":  # The handles are pickles. Only this user can reach the socket.
        overrides["VLLM_ALLOW_INSECURE_SERIALIZATION"] = "1"
    if recipe.vllm.prefill_replicas:
        overrides |= {"VLLM_NIXL_SIDE_CHANNEL_HOST": "127.0.0.1", "VLLM_NIXL_SIDE_CHANNEL_PORT": str(free_port())}
    python = Path(recipe.vllm.python or sys.executable)
    if python.is_absolute():  # vLLM compiles kernels with its environment's tools.
        overrides["PATH"] = os.pathsep.join([str(python.parent), os.environ.get("PATH", os.defpath)])
    if gpus:
        overrides["CUDA_VISIBLE_DEVICES"] = ",".join(gpus)
    return {
        name: value for name, value in os.environ.items() if name not in KERNEL_CACHES and not NOT_INHERITED.match(name)
    } | overrides


def free_port() -> int:
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return int(probe.getsockname()[1])
