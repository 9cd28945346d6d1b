"""This sampler sends new weights to every vLLM server, and samples only once their log-probs confirm the sync."""

import json
import secrets
import shutil
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from itertools import compress
from pathlib import Path

import torch
from torch import Tensor

from whyrl.envs import Problem
from whyrl.errors import InputError
from whyrl.recipe.schema import Recipe
from whyrl.retry import with_retries
from whyrl.trainer.inference.sampler import Completion, Request
from whyrl.trainer.learner.batch import Batch
from whyrl.trainer.learner.learner import Learner
from whyrl.trainer.rollout.episode import Episode, Segment
from whyrl.trainer.vllm.ipc import IpcTransfer
from whyrl.trainer.vllm.launch import KV_FILES, is_up, pick_transfer, start_servers
from whyrl.trainer.vllm.nccl import NcclTransfer
from whyrl.trainer.vllm.replica_pool import ReplicaPool
from whyrl.trainer.vllm.restarts import Restarts
from whyrl.trainer.vllm.server import VllmServer, for_each_live, private_url, thread_map, warn
from whyrl.trainer.vllm.server_checks import check_settings, handshake
from whyrl.trainer.vllm.sync_check import LogprobSnapshot, WeightSyncCheck
from whyrl.trainer.vllm.weight_sync import DiskTransfer, LoraTransfer, WeightTransfer

WEIGHTS = "weights"  # Weights are staged in this part of the scratch folder.
MAX_REJOINS = 3  # A dead server gets this many syncs to rejoin, since each may cost a whole `vllm.timeout`.


@dataclass
class VllmSampler:
    pool: ReplicaPool
    learner: Learner
    recipe: Recipe
    transfer: WeightTransfer
    probe: list[list[int]]  # A sync is verified on these token sequences.
    longest: int  # A server's context must hold this many tokens.
    scratch: Path
    version: int = 0
    staged_label: str = ""  # This is the label of weights that are staged and not yet sent.
    trainer_logprobs: Tensor = field(default_factory=lambda: torch.zeros(0))  # They are those of the probe.
    sync_checks: dict[VllmServer, WeightSyncCheck] = field(default_factory=dict)
    quantised: dict[VllmServer, bool] = field(default_factory=dict)  # Only checked servers have an entry.
    failed_rejoins: Counter[VllmServer] = field(default_factory=Counter)
    restarts: Restarts = field(default_factory=Restarts)
    sync_error: str = ""  # After a sync that did not arrive, this says why nothing more may be sampled.
    is_asleep: bool = False
    is_concurrent = True

    @property
    def servers(self) -> list[VllmServer]:
        return self.pool.servers

    def sample(self, requests: Sequence[Request], max_tokens: int, temperature: float) -> list[Completion]:
        with self.awake():
            if self.sync_error:
                raise InputError(
                    f"A sync did not arrive: {self.sync_error}.\n"
                    "Nothing was sampled after it. Restart that server or change `vllm.transfer`, and add --resume."
                )
            return self.pool.sample(requests, max_tokens, temperature)

    def sync(self, version: int) -> None:
        """Send the weights. A server's failure is raised by the next `sample`, once the step is complete and saved."""
        episodes = [Episode(Problem("", "", None), 0, [Segment.of(ids[:1], ids[1:], [])]) for ids in self.probe]
        batch = Batch.of(episodes, 1.0, self.recipe.train.micro_batch_tokens)
        self.trainer_logprobs = batch.logprobs(self.learner.policy, range(len(episodes)))
        # The label has a random part, since a rollback or another run has other weights at the same step.
        self.version, self.staged_label = version, f"{self.transfer.prefix}-{version}-{secrets.token_hex(6)}"
        self.transfer.stage(self.staged_label)
        if not self.is_asleep:
            self.restart_processes()
            self.send_weights()

    @contextmanager
    def awake(self) -> Iterator[None]:
        """Wake colocated servers for the duration, while the trainer is offloaded from the GPUs that they share."""
        if not self.is_asleep:
            yield
            return
        if self.staged_label and self.restarts.due():
            self.restart_and_wait()
        is_ipc = isinstance(self.transfer, IpcTransfer)
        if is_ipc:  # Both copies of the weights are on the GPU now, so the KV cache wakes later.
            self.learner.free_memory()
            for_each_live(self.servers, lambda server: server.post("/wake_up?tags=weights"))
            if self.staged_label or self.sleep_level == 2:
                self.transfer.send(self.servers, self.staged_label)
        with self.learner.offloaded():
            self.is_asleep = False
            try:
                for_each_live(self.servers, lambda server: server.post("/wake_up" + "?tags=kv_cache" * is_ipc))
                if self.staged_label:
                    self.send_weights(is_loaded=is_ipc)
                else:
                    for_each_live(self.servers, self.verify)
                yield
            finally:
                self.sleep()

    @property
    def sleep_level(self) -> int:
        """Return 2, which drops the weights, if every wake-up replaces them all. Level 1 copies them to the host."""
        sends_all = len(self.learner.weights) == len(list(self.learner.policy.model.parameters()))
        has_draft = any(arg.startswith(("--spec", "-sc")) for arg in self.recipe.vllm.args)
        is_plain = not has_draft and not any(self.quantised.values())
        return 2 if isinstance(self.transfer, IpcTransfer) and sends_all and is_plain else 1

    def sleep(self) -> None:
        """Free the GPUs."""
        route = f"/sleep?level={self.sleep_level}"
        for_each_live(self.servers, lambda server: server.post(route))
        for server in self.servers:
            if server.dead_reason and server.process:  # It may be awake, and the trainer needs its GPU.
                server.process.stop()
        self.is_asleep = True

    def send_weights(self, is_loaded: bool = False) -> None:
        """Pause the servers, send the staged weights, reset their caches, resume them, and verify the result."""
        label, self.staged_label = self.staged_label, ""
        revived = [] if is_loaded else self.revive_servers()
        for_each_live(self.servers, lambda server: server.post("/pause?mode=wait"))
        paused = [server for server in self.servers if not server.dead_reason]
        try:
            if not is_loaded:
                self.transfer.send(self.servers, label)
            # ExampleConnector knows a cache by its tokens alone, whatever the salt, and no route empties it.
            shutil.rmtree(self.scratch / KV_FILES, ignore_errors=True)
            for_each_live(self.servers, lambda server: with_retries(server.reset_cache))
            for_each_live(self.servers, lambda server: server.post("/update_weight_version", {"new_version": label}))
        finally:
            thread_map(VllmServer.resume, paused)
        self.pool.label, self.pool.adapter = label, label if self.recipe.model.lora_rank else ""
        for_each_live(self.servers, self.verify)
        for server in revived:
            self.failed_rejoins[server] += bool(server.dead_reason)
            if not server.dead_reason:
                warn(f"{server.url} is back, and has the weights of step {self.version}.")

    def revive_servers(self) -> list[VllmServer]:
        """Readmit the dead servers that answer again, and return them. They sample nothing until this sync ends."""
        dead = [server for server in self.servers if server.dead_reason and self.failed_rejoins[server] < MAX_REJOINS]
        revived = list(compress(dead, thread_map(lambda server: is_up(server, 2.0), dead)))
        for server in revived:
            server.dead_reason = ""
            self.restarts.starting.pop(server, None)
        for_each_live(revived, self.admit)
        return revived

    def restart_processes(self) -> None:
        """Start lost servers again. Each rejoins at the first sync after it answers."""
        for server in self.restarts.start():
            self.failed_rejoins[server] = 0

    def restart_and_wait(self) -> None:
        """Restart lost servers, and wait for them. A colocated one starts on an empty GPU, and then sleeps."""
        with ExitStack() as stack:
            if self.is_asleep:
                stack.enter_context(self.learner.offloaded())
                stack.callback(self.sleep)  # Even after a signal, the GPU must be free before the trainer returns.
            self.restart_processes()
            self.restarts.wait()
            if self.is_asleep:
                self.revive_servers()

    def restart(self, version: int) -> bool:
        """Bring the servers back after all were lost, with the weights of `version`. Return whether that was tried."""
        if not self.restarts.is_any_possible():
            return False
        self.restart_and_wait()
        self.sync(version)
        return True

    def admit(self, server: VllmServer) -> None:
        handshake(server, self.learner.source.tokenizer, self.longest)
        self.quantised[server] = check_settings(server, self.recipe, self.probe[0][:8])

    def verify(self, server: VllmServer) -> None:
        """Compare log-probs with the trainer's. Texts go singly and uncached, so equal weights give equal bits."""
        model, logprobs = self.pool.adapter or server.model_name, list[float]()
        for ids in self.probe:
            positions = server.prompt_logprobs(model, ids, 0)
            logprobs += [position[id] for id, position in zip(ids[1:], positions, strict=True)]
        self.pool.check_label(server)  # A restart just now would look like a stale sync.
        snapshot, settings = LogprobSnapshot(self.trainer_logprobs, torch.tensor(logprobs)), self.recipe.learner
        is_quantised = self.quantised[server] or settings.fp8 or settings.quantization != "none"
        if problem := self.sync_checks.setdefault(server, WeightSyncCheck()).find_error(snapshot, is_quantised):
            self.sync_error = f"at step {self.version}, {server.url} {problem}"
        with (self.scratch / "syncs.log").open("a", encoding="utf-8") as log:
            print(json.dumps({"step": self.version, "server": server.url, "gap": snapshot.gap}), file=log)

    def require_all(self) -> None:
        """Raise unless every server is usable. At start-up, a failed server means a mistake in the set-up."""
        failures = [server.describe_failure() for server in self.servers if server.dead_reason]
        if problem := "\n".join(failures) or self.sync_error:
            raise InputError(f"vLLM: {problem}")


@contextmanager
def open_vllm(
    recipe: Recipe, learner: Learner, stop_ids: frozenset[int], probe: list[list[int]], longest: int, scratch: Path
) -> Iterator[VllmSampler]:
    settings, policy, scratch = recipe.vllm, learner.policy, scratch.absolute()
    scratch.mkdir(parents=True, exist_ok=True)

    def clean_scratch() -> None:
        for name in (WEIGHTS, KV_FILES):
            shutil.rmtree(scratch / name, ignore_errors=True)

    transfer = open_transfer(recipe, learner, scratch / WEIGHTS)
    with ExitStack() as stack:
        clean_scratch()  # A killed run may have left files.
        stack.callback(clean_scratch)
        servers = [VllmServer(private_url("vllm.urls", url), settings.timeout) for url in settings.urls]
        servers += [
            VllmServer(private_url("vllm.prefill_urls", url), settings.timeout, True) for url in settings.prefill_urls
        ]
        # If the set-up fails, colocated servers must stop before the trainer returns to their GPUs.
        with learner.offloaded() if settings.colocate else ExitStack(), ExitStack() as starting:
            servers = servers or starting.enter_context(
                start_servers(recipe, learner.source, learner.device, learner.dtype, scratch)
            )
            pool = ReplicaPool(servers, stop_ids, list(policy.routers.modules) if policy.routers else [])
            sampler = VllmSampler(pool, learner, recipe, transfer, probe, longest, scratch)
            for_each_live(servers, sampler.admit)
            sampler.require_all()  # This comes before any server's weights are overwritten.
            if settings.colocate:
                sampler.sleep()
            stack.push(starting.pop_all())
        stack.callback(transfer.close, servers)
        sampler.sync(0)
        with sampler.awake():
            sampler.require_all()
        sampler.restarts.allow(servers)  # A failure until now is in the set-up.
        yield sampler


def open_transfer(recipe: Recipe, learner: Learner, folder: Path) -> WeightTransfer:
    if recipe.model.lora_rank:
        return LoraTransfer(learner, folder)
    match pick_transfer(recipe, learner.device.type == "cuda"):
        case "ipc":
            return IpcTransfer(learner, recipe.vllm.tensor_parallel)
        case "nccl":
            return NcclTransfer(learner)
    return DiskTransfer(learner, folder)
