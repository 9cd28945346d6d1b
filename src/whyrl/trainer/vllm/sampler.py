"""The `Sampler` on vLLM: new weights go to every server, and none samples until its log-probs show that they came."""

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
from whyrl.trainer.inference.sampler import Completion, Request
from whyrl.trainer.learner.batch import Batch
from whyrl.trainer.learner.learner import Learner
from whyrl.trainer.rollout.episode import Episode, Segment
from whyrl.trainer.vllm.launch import KV_FILES, is_up, started
from whyrl.trainer.vllm.nccl import Nccl
from whyrl.trainer.vllm.replica_pool import ReplicaPool
from whyrl.trainer.vllm.server import Server, ServerError, on_each, patiently, private_url, thread_map, warn
from whyrl.trainer.vllm.server_checks import check_settings, handshake
from whyrl.trainer.vllm.sync_check import LogprobSnapshot, WeightSyncCheck
from whyrl.trainer.vllm.weight_sync import Adapter, Disk, Transfer

WEIGHTS = "weights"  # in the scratch folder
CHANCES = 3  # for a lost server that answers but takes no sync: each may cost a whole `vllm.timeout`


@dataclass
class VllmSampler:
    fleet: ReplicaPool
    learner: Learner
    recipe: Recipe
    transfer: Transfer
    probe: list[list[int]]  # the texts on which a sync is verified
    longest: int  # the tokens that a server must be able to read
    scratch: Path
    version: int = 0
    due: str = ""  # the label of weights that are staged, and not yet sent
    expected: Tensor = field(default_factory=lambda: torch.zeros(0))  # the trainer's log-probs of the probe
    witnesses: dict[Server, WeightSyncCheck] = field(default_factory=dict)
    quantised: dict[Server, bool] = field(default_factory=dict)  # of those that have been checked
    failed_returns: Counter[Server] = field(default_factory=Counter)
    stale: str = ""  # why nothing more may be sampled
    is_asleep: bool = False

    @property
    def servers(self) -> list[Server]:
        return self.fleet.servers

    def sample(self, requests: Sequence[Request], max_tokens: int, temperature: float) -> list[Completion]:
        with self.awake():
            if self.stale:
                raise InputError(
                    f"A sync did not arrive: {self.stale}.\n"
                    "Nothing was sampled after it. Restart that server or change `vllm.transfer`, and add --resume."
                )
            return self.fleet.sample(requests, max_tokens, temperature)

    def sync(self, version: int) -> None:
        """What goes wrong with the servers is raised by the next `sample`. By then the step is whole, and is saved."""
        episodes = [Episode(Problem("", "", None), 0, [Segment.of(ids[:1], ids[1:], [])]) for ids in self.probe]
        batch = Batch.of(episodes, 1.0, self.recipe.train.micro_batch_tokens)
        self.expected = batch.logprobs(self.learner.policy, range(len(episodes)))
        # Random, since a rollback or another run has other weights at the same step.
        self.version, self.due = version, f"{self.transfer.prefix}-{version}-{secrets.token_hex(6)}"
        self.transfer.stage(self.due)
        if not self.is_asleep:
            self.deliver()

    @contextmanager
    def awake(self) -> Iterator[None]:
        """Servers on the trainer's cards have them meanwhile."""
        if not self.is_asleep:
            yield
            return
        with self.learner.offloaded():
            self.is_asleep = False
            try:
                on_each(self.servers, lambda server: server.post("/wake_up"))
                if self.due:
                    self.deliver()
                else:
                    on_each(self.servers, self.verify)
                yield
            finally:
                self.sleep()

    def sleep(self) -> None:
        """Level 1 keeps the weights in the host's memory. Level 2 would drop an adapter's base with the rest."""
        on_each(self.servers, lambda server: server.post("/sleep?level=1"))
        for server in self.servers:
            if server.lost and server.process:  # it may be awake, and the trainer needs the card
                server.process.keeper.terminate()
                server.process.keeper.wait()
        self.is_asleep = True

    def deliver(self) -> None:
        label, self.due = self.due, ""
        back = self.recall()
        on_each(self.servers, lambda server: server.post("/pause?mode=wait"))
        paused = [server for server in self.servers if not server.lost]
        try:
            self.transfer.send(self.servers, label)
            # ExampleConnector knows a cache by its tokens alone, whatever the salt, and no route empties it.
            shutil.rmtree(self.scratch / KV_FILES, ignore_errors=True)
            on_each(self.servers, lambda server: patiently(lambda: reset_cache(server)))
            on_each(self.servers, lambda server: server.post("/update_weight_version", {"new_version": label}))
        finally:
            thread_map(resume, paused)
        self.fleet.label, self.fleet.adapter = label, label if self.recipe.model.lora_rank else ""
        on_each(self.servers, self.verify)
        for server in back:
            self.failed_returns[server] += bool(server.lost)
            if not server.lost:
                warn(f"{server.url} is back, and has the weights of step {self.version}.")

    def recall(self) -> list[Server]:
        """The lost servers that answer again. Nothing is sampled from them before this sync is over."""
        lost = [server for server in self.servers if server.lost and self.failed_returns[server] < CHANCES]
        back = list(compress(lost, thread_map(lambda server: is_up(server, 2.0), lost)))
        for server in back:
            server.lost = ""
        on_each(back, self.admit)
        return back

    def admit(self, server: Server) -> None:
        handshake(server, self.learner.source.tokenizer, self.longest)
        self.quantised[server] = check_settings(server, self.recipe, self.probe[0][:8])

    def verify(self, server: Server) -> None:
        """A text at a time, and never from a cache: the same weights then give the same bits."""
        model, logprobs = self.fleet.adapter or server.base, list[float]()
        for ids in self.probe:
            places = server.read(model, ids, 0)
            logprobs += [place[id] for id, place in zip(ids[1:], places, strict=True)]
        self.fleet.confirm(server)  # a restart just now would look like a stale sync
        reading, ours = LogprobSnapshot(self.expected, torch.tensor(logprobs)), self.recipe.learner
        is_rough = self.quantised[server] or ours.fp8 or ours.quantization != "none"
        if objection := self.witnesses.setdefault(server, WeightSyncCheck()).objection(reading, is_rough):
            self.stale = f"at step {self.version}, {server.url} {objection}"
        with (self.scratch / "syncs.log").open("a", encoding="utf-8") as log:
            print(json.dumps({"step": self.version, "server": server.url, "gap": reading.gap}), file=log)

    def require_all(self) -> None:
        """At the start, a server that cannot be used is a mistake, and not an accident."""
        if problem := "\n".join(server.account() for server in self.servers if server.lost) or self.stale:
            raise InputError(f"vLLM: {problem}")


def reset_cache(server: Server) -> None:
    if not server.post("/reset_prefix_cache?reset_external=true")["success"]:  # the status is 200 either way
        raise ServerError("could not empty its prefix cache: something still holds blocks of it", transient=True)


def resume(server: Server) -> None:
    """Also one that has just been lost, if it answers: it may be the user's, and must not be left paused."""
    try:
        server.call("POST", "/resume", None, min(server.timeout, 30.0))
    except ServerError as fault:
        server.lose(str(fault))


@contextmanager
def open_vllm(
    recipe: Recipe, learner: Learner, stop_ids: frozenset[int], probe: list[list[int]], longest: int, scratch: Path
) -> Iterator[VllmSampler]:
    settings, policy, scratch = recipe.vllm, learner.policy, scratch.absolute()
    scratch.mkdir(parents=True, exist_ok=True)

    def tidy() -> None:
        for name in (WEIGHTS, KV_FILES):
            shutil.rmtree(scratch / name, ignore_errors=True)

    transfer: Transfer
    if recipe.model.lora_rank:
        transfer = Adapter(learner, scratch / WEIGHTS)
    else:
        transfer = Nccl(learner) if settings.transfer == "nccl" else Disk(learner, scratch / WEIGHTS)
    with ExitStack() as stack:
        tidy()  # after a run that was killed
        stack.callback(tidy)
        servers = [Server(private_url("vllm.urls", url), settings.timeout) for url in settings.urls]
        servers += [
            Server(private_url("vllm.prefill_urls", url), settings.timeout, True) for url in settings.prefill_urls
        ]
        with learner.offloaded() if settings.colocate else ExitStack():
            servers = servers or stack.enter_context(
                started(recipe, learner.source, learner.device, learner.dtype, scratch)
            )
            fleet = ReplicaPool(servers, stop_ids, list(policy.routers.modules) if policy.routers else [])
            sampler = VllmSampler(fleet, learner, recipe, transfer, probe, longest, scratch)
            on_each(servers, sampler.admit)
            sampler.require_all()  # before anybody's weights are overwritten
            if settings.colocate:
                sampler.sleep()
        stack.callback(transfer.close, servers)
        sampler.sync(0)
        with sampler.awake():
            sampler.require_all()
        yield sampler
