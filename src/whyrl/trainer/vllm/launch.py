"""Servers that whyrl starts: on loopback, on the right cards, and for no longer than the run."""

import json
import os
import re
import socket
import subprocess
import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

import torch

from whyrl.errors import InputError
from whyrl.recipe.schema import COLOCATED_SHARE, Recipe
from whyrl.trainer.models.loading import ModelSource
from whyrl.trainer.vllm import watchdog
from whyrl.trainer.vllm.server import PROMPTLY, Server, ServerError
from whyrl.trainer.vllm.server_checks import lora_room

ENTRY = "vllm.entrypoints.launchers.api_server.entry"  # what `vllm serve` runs
CPU_SHARE = 0.3  # of main memory, for all the servers together
KV_FILES = "kv"  # ExampleConnector's, in the scratch folder
# The trainer's own: vLLM would join torchrun's job, and cannot sleep with expandable segments.
NOT_INHERITED = re.compile(r"(LOCAL_|GROUP_|ROLE_)?(RANK|WORLD_SIZE)$|MASTER_|TORCHELASTIC_|PYTORCH_(CUDA_)?ALLOC_CONF")
ERROR = re.compile(r"(\b\w*(Error|Exception): |\berror: |Value error, |No module named ).*")
ECHO = re.compile(r"root cause|initialization failed|EngineDeadError|validation errors? for|Engine process failed")


@dataclass
class Process:
    keeper: subprocess.Popen[bytes]
    log: Path
    begins: int  # where this one's part of the log does

    def explain(self) -> str:
        if self.keeper.poll() is None:
            return f" Its log is {self.log}"
        with self.log.open("rb") as file:
            file.seek(max(self.begins, self.log.stat().st_size - 2**24))  # each waiting request adds a traceback
            lines = file.read().decode(errors="replace").strip().splitlines()
        errors = [found[0] for line in lines if (found := ERROR.search(line)) and not ECHO.search(line)]
        cause = (errors or lines or ["it said nothing"])[-1]
        if re.search(r"No module named '?vllm", cause):
            cause = "vLLM is not installed. Install it, or set `vllm.python` to the Python of an environment with it"
        return f" It has ended: {cause.strip()[:600].rstrip('.')}. Its log is {self.log}"


@contextmanager
def started(
    recipe: Recipe, source: ModelSource, device: torch.device, dtype: torch.dtype, scratch: Path
) -> Iterator[list[Server]]:
    """`device` and `dtype` are the trainer's."""
    servers: dict[Server, Process] = {}
    try:
        for number, cards in enumerate(assign_gpus(recipe, device)):
            port, log = free_port(), scratch / f"vllm-{number}.log"
            python = recipe.vllm.python or sys.executable
            command = [python, "-m", ENTRY, *arguments(recipe, source, device, dtype, scratch, port)]
            with log.open("ab") as file:
                begins = file.tell()
                kept = subprocess.Popen(
                    [sys.executable, "-I", watchdog.__file__, str(os.getpid()), *command],
                    env=environment(recipe, cards),
                    stdin=subprocess.DEVNULL,
                    stdout=file,
                    stderr=file,
                    start_new_session=True,  # Ctrl-C is for the trainer, which may still need it
                )
            process, prefills = Process(kept, log, begins), number < recipe.vllm.prefill_replicas
            servers[Server(f"http://127.0.0.1:{port}", recipe.vllm.timeout, prefills, process)] = process
        await_all(servers, recipe.vllm.timeout)
        yield list(servers)
    finally:
        for process in servers.values():
            process.keeper.terminate()
        for process in servers.values():
            process.keeper.wait()


def await_all(servers: dict[Server, Process], timeout: float) -> None:
    deadline, waiting = time.monotonic() + timeout, list(servers)
    while waiting := [server for server in waiting if not is_up(server)]:
        for process in servers.values():
            if process.keeper.poll() is not None:
                raise InputError(f"vLLM did not start.{process.explain()}")
        if time.monotonic() > deadline:
            raise InputError(f"vLLM did not start within `vllm.timeout`, {timeout:g} s.{servers[waiting[0]].explain()}")
        time.sleep(0.2)


def is_up(server: Server, timeout: float = PROMPTLY) -> bool:
    try:
        server.call("GET", "/health", None, min(timeout, server.timeout))
    except ServerError:
        return False
    return True


def assign_gpus(recipe: Recipe, device: torch.device) -> list[list[str]]:
    """Each server's cards, as CUDA_VISIBLE_DEVICES names them. Those that prefill come first."""
    settings, width = recipe.vllm, recipe.vllm.tensor_parallel
    if device.type != "cuda":
        return [[] for _ in range(settings.prefill_replicas + (settings.replicas or 1))]
    count, listed = torch.cuda.device_count(), os.environ.get("CUDA_VISIBLE_DEVICES")
    names = [name.strip() for name in listed.split(",")][:count] if listed else list(map(str, range(count)))
    ranks = int(os.environ.get("LOCAL_WORLD_SIZE", recipe.parallel.devices))
    trainer = range(ranks) if ranks > 1 else [device.index or 0]
    cards = [name for index, name in enumerate(names) if (index in trainer) == settings.colocate]
    wanted = settings.prefill_replicas + (settings.replicas or max(1, len(cards) // width - settings.prefill_replicas))
    if wanted * width > len(cards):
        has = "the trainer has" if settings.colocate else "the trainer leaves"
        cure = "" if settings.colocate else ", or share the trainer's with `vllm.colocate = true`"
        raise InputError(
            f"vLLM needs {wanted * width} of this machine's {count} cards, and {has} {len(cards)}. "
            f"Lower `vllm.replicas` or `vllm.tensor_parallel`{cure}."
        )
    return [cards[number * width : (number + 1) * width] for number in range(wanted)]


def arguments(
    recipe: Recipe, source: ModelSource, device: torch.device, dtype: torch.dtype, scratch: Path, port: int
) -> list[str]:
    """The last of a flag wins: defaults come before the user's own, and what must hold comes after."""
    settings = recipe.vllm
    flags = ["--model", source.name, "--dtype", str(dtype).removeprefix("torch."), "--generation-config", "vllm"]
    flags += ["--max-model-len", "-1", "--disable-uvicorn-access-log"]  # -1: as long as its memory allows
    if source.revision != "main":
        flags += ["--revision", source.revision, "--tokenizer-revision", source.revision]
    if source.adapters and (Path(source.adapters[-1]) / "tokenizer_config.json").is_file():
        flags += ["--tokenizer", source.adapters[-1]]
    if recipe.model.lora_rank:
        flags += ["--enable-lora", "--max-lora-rank", str(lora_room(recipe.model.lora_rank))]
    if recipe.moe.replay:
        flags += ["--enable-return-routed-experts"]
    if settings.colocate:  # the trainer keeps its CUDA context and its communicators
        flags += ["--enable-sleep-mode", "--gpu-memory-utilization", str(COLOCATED_SHARE)]
    if device.type != "cuda":  # there the share is of main memory, and vLLM's own would leave the trainer none
        flags += ["--gpu-memory-utilization", f"{CPU_SHARE / len(assign_gpus(recipe, device)):.2g}"]
        flags += ["--no-enable-chunked-prefill"]  # on a CPU, vLLM dies when it splits the prompt of a seeded request
    if settings.transfer == "nccl":
        flags += ["--weight-transfer-config", json.dumps({"backend": "nccl"})]
    if settings.prefill_replicas:
        connector: dict[str, object] = {"kv_connector": settings.connector, "kv_role": "kv_both"}
        if settings.connector == "ExampleConnector":  # it can only store and load a prompt whole
            connector["kv_connector_extra_config"] = {"shared_storage_path": str(scratch / KV_FILES)}
            flags += ["--no-enable-prefix-caching", "--no-enable-chunked-prefill"]
        flags += ["--kv-transfer-config", json.dumps(connector)]
    flags += [*settings.args, "--tensor-parallel-size", str(settings.tensor_parallel)]
    return [*flags, "--logprobs-mode", "processed_logprobs", "--host", "127.0.0.1", "--port", str(port)]


def environment(recipe: Recipe, cards: list[str]) -> dict[str, str]:
    loopback = "lo" if sys.platform == "linux" else "lo0"
    ours = {"VLLM_NO_USAGE_STATS": "1", "DO_NOT_TRACK": "1", "HF_HUB_DISABLE_TELEMETRY": "1"}
    ours |= {"VLLM_HOST_IP": "127.0.0.1", "GLOO_SOCKET_IFNAME": loopback, "VLLM_SERVER_DEV_MODE": "1"}
    if recipe.model.lora_rank:
        ours["VLLM_ALLOW_RUNTIME_LORA_UPDATING"] = "1"
    if recipe.vllm.prefill_replicas:
        ours |= {"VLLM_NIXL_SIDE_CHANNEL_HOST": "127.0.0.1", "VLLM_NIXL_SIDE_CHANNEL_PORT": str(free_port())}
    if (python := Path(recipe.vllm.python)).is_absolute():  # it compiles kernels with its own environment's tools
        ours["PATH"] = os.pathsep.join([str(python.parent), os.environ.get("PATH", os.defpath)])
    if cards:
        ours["CUDA_VISIBLE_DEVICES"] = ",".join(cards)
    return {name: value for name, value in os.environ.items() if not NOT_INHERITED.match(name)} | ours


def free_port() -> int:
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return int(probe.getsockname()[1])
