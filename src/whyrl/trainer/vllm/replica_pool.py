"""A replica pool spreads requests over vLLM servers, and moves the work of a failed server to the others."""

import base64
import io
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field
from threading import Lock
from typing import Any, NamedTuple

import numpy as np

from whyrl.errors import InputError
from whyrl.trainer.inference.sampler import Completion, Request, SamplerLostError
from whyrl.trainer.models.truncation import NO_TRUNCATION, Truncation
from whyrl.trainer.vllm.server import ServerError, VllmServer, for_each_live, thread_map, warn

# Every sampling parameter is set, since the server takes any that is missing from generation_config.json.
NEUTRAL_SAMPLING = {"top_p": 1.0, "top_k": 0, "min_p": 0.0, "repetition_penalty": 1.0, "watermarking": False}
NEUTRAL_SAMPLING |= {"presence_penalty": 0.0, "frequency_penalty": 0.0, "ignore_eos": True}
KEEP_FOR_DECODE = {"do_remote_decode": True, "do_remote_prefill": False}
RECENT_PROMPTS = 4096
# vLLM matches stop strings in the text that it would return, so that text must be the tokens' own.
RAW_TEXT = {"include_stop_str_in_output": True, "skip_special_tokens": False, "spaces_between_special_tokens": False}
LISTED_TOKENS = 16  # Under top-p and top-k, the server lists this many of each position's likeliest tokens.
REMOVED = -9999.0  # This is the log-prob that it lists for a token that it did not keep.


class ReplicaAffinity(NamedTuple):
    """These servers handle a request. An episode's next turn returns to them, to hit their prefix cache."""

    decode: VllmServer
    prefill: VllmServer | None


@dataclass
class ReplicaPool:
    servers: list[VllmServer]
    stop_ids: frozenset[int]
    routed_layers: list[int] = field(default_factory=list)  # These layers have a router that the trainer knows.
    version: int = 0
    label: str = ""  # Every server must hold the weights with this label. It is empty if they never change.
    adapter: str = ""  # Requests name this LoRA adapter in place of the model, if it is set.
    reported_dead: set[VllmServer] = field(default_factory=set)  # These dead servers have been warned of.
    in_flight: Counter[VllmServer] = field(default_factory=Counter)  # These requests await their replies.
    # A group's episodes arrive one by one, so the replicas of recent prompts are remembered, by a hash of the prompt.
    recent: dict[int, ReplicaAffinity] = field(default_factory=dict)
    lock: Lock = field(default_factory=Lock)
    is_concurrent = True

    def sync(self, version: int) -> None:
        self.version = version

    def sample(self, requests: Sequence[Request], max_tokens: int, temperature: float) -> list[Completion]:
        """Sample every request, in rounds. A round is only repeated after a server has died, so the rounds end."""
        done: dict[int, Completion] = {}
        while waiting := [index for index in range(len(requests)) if index not in done]:
            assigned = dict(zip(waiting, self.assign_replicas([requests[index] for index in waiting]), strict=True))
            used = Counter(server for replicas in assigned.values() for server in replicas if server)
            try:
                completions = thread_map(
                    lambda item: self.generate(item[1], requests[item[0]], max_tokens, temperature),
                    list(assigned.items()),
                )
            finally:
                with self.lock:
                    self.in_flight -= used
            if self.label:
                for_each_live(list(used), self.check_label)
            for (index, replicas), completion in zip(assigned.items(), completions, strict=True):
                if completion and not any(server.dead_reason for server in replicas if server):
                    done[index] = completion
        self.warn_of_dead_servers()
        return [done[index] for index in range(len(requests))]

    def check_label(self, server: VllmServer) -> None:
        """Check the server's weights after it has answered. A restart drops the label, so this detects one."""
        if server.read_label() != self.label:
            raise ServerError("no longer holds this run's weights: it has restarted, or another run is using it")

    def assign_replicas(self, requests: Sequence[Request]) -> list[ReplicaAffinity]:
        """Assign replicas by load, keeping equal prompts together. With no prefill server, decoders do the prefill."""
        live = [server for server in self.servers if not server.dead_reason]
        decoders, prefillers = ([each for each in live if each.is_prefill == role] for role in (False, True))
        if not decoders:
            reasons = "".join(f"\n  {server.describe_failure()}" for server in self.servers if server.dead_reason)
            raise SamplerLostError(
                f"No vLLM server is left to sample from.{reasons}\nOnce that is fixed, add --resume."
            )
        assigned = []
        with self.lock:
            for request in requests:
                prompt = hash((self.label, *request.prompt))
                replicas = request.cache or self.recent.get(prompt)
                if not replicas or any(server.dead_reason for server in replicas if server):
                    load = self.in_flight.__getitem__
                    replicas = ReplicaAffinity(min(decoders, key=load), min(prefillers, key=load, default=None))
                    self.recent[prompt] = replicas
                if len(self.recent) > RECENT_PROMPTS:
                    del self.recent[next(iter(self.recent))]
                self.in_flight.update(server for server in replicas if server)
                assigned.append(replicas)
        return assigned

    def generate(
        self, replicas: ReplicaAffinity, request: Request, max_tokens: int, temperature: float
    ) -> Completion | None:
        limit = min(max_tokens, request.max_tokens or max_tokens)
        body: dict[str, Any] = {"prompt": request.prompt, "seed": request.seed, "temperature": temperature}
        # Not every KV cache store can be reset, but a new salt makes its old entries unreachable.
        body |= {"cache_salt": self.label} if self.label else {}
        if replicas.prefill:
            prefilled = self.send(replicas.prefill, body | {"max_tokens": 1, "kv_transfer_params": KEEP_FOR_DECODE})
            if not prefilled:
                return None
            body |= {"kv_transfer_params": prefilled.get("kv_transfer_params")}  # This locates the KV cache.
        body |= {"max_tokens": limit, "stop_token_ids": sorted(self.stop_ids), "logprobs": 0, "return_token_ids": True}
        truncation = request.truncation if temperature else NO_TRUNCATION
        body |= truncation._asdict() | {"logprobs": LISTED_TOKENS} if truncation.is_active else {}
        body |= {"stop": list(request.stop)} | RAW_TEXT if request.stop else {}
        if not (reply := self.send(replicas.decode, body | {"return_tokens_as_token_ids": True})):
            return None
        choice = reply["choices"][0]
        ids, logprobs = choice["token_ids"], choice["logprobs"]["token_logprobs"]
        if choice["prompt_token_ids"] != request.prompt or not ids or len(ids) != len(logprobs):
            replicas.decode.mark_dead("changed a prompt, or did not give a log-prob for each token")
            return None
        stopped = ids[-1] in self.stop_ids or (bool(request.stop) and choice["finish_reason"] == "stop")
        listed = choice["logprobs"]["top_logprobs"] if truncation.is_active else []
        truncations = [kept_at(position, truncation) for position in listed]
        # The negative log-prob of a sampled token is an unbiased estimate of the entropy.
        return Completion(ids, logprobs, -sum(logprobs), stopped, replicas, self.decode_routes(choice), truncations)

    def send(self, server: VllmServer, body: dict[str, Any]) -> dict[str, Any] | None:
        try:
            return server.complete(NEUTRAL_SAMPLING | body | {"model": self.adapter or server.model_name})
        except ServerError as error:
            if error.status == 400:  # Every other replica would reject it too.
                raise InputError(f"{server.url} {error}") from None
            server.mark_dead(str(error))
            return None

    def decode_routes(self, choice: dict[str, Any]) -> np.ndarray | None:  # -> [tokens - 1, routed layers, k]
        if not self.routed_layers or not choice.get("routed_experts"):
            return None
        every_layer = np.load(io.BytesIO(base64.b64decode(choice["routed_experts"])), allow_pickle=False)
        inputs = len(choice["prompt_token_ids"]) + len(choice["token_ids"]) - 1
        return every_layer[:inputs, self.routed_layers].astype(np.int16) if len(every_layer) >= inputs else None

    def warn_of_dead_servers(self) -> None:
        with self.lock:
            dead = {server for server in self.servers if server.dead_reason}
            new, self.reported_dead = dead - self.reported_dead, dead
        for server in new:
            warn(f"{server.describe_failure()} The others take over its work until it completes a weight sync.")


def kept_at(listed: dict[str, float], asked: Truncation) -> Truncation:
    """Return how many tokens the server kept at a position, if its list shows that, and otherwise what was asked.

    The trainer then counts for itself. Its count may differ by rounding, but only by a token of little mass.
    """
    kept = sum(logprob > REMOVED for logprob in listed.values())
    return Truncation(top_k=kept) if kept < len(listed) else asked
