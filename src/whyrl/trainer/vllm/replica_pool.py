"""Completions from several replicas, whichever of them fail."""

import base64
import io
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np

from whyrl.errors import InputError
from whyrl.trainer.inference.sampler import Completion, Request
from whyrl.trainer.vllm.server import Server, ServerError, on_each, thread_map, warn

# What a request leaves out, the server takes from the checkpoint's generation_config.json.
PLAIN = {"top_p": 1.0, "top_k": 0, "min_p": 0.0, "repetition_penalty": 1.0, "watermarking": False}
PLAIN |= {"presence_penalty": 0.0, "frequency_penalty": 0.0, "ignore_eos": True}
KEEP_FOR_DECODE = {"do_remote_decode": True, "do_remote_prefill": False}


class ReplicaAffinity(NamedTuple):
    """Where a request goes. An episode's next turn goes there again, to find its context in the prefix cache."""

    decode: Server
    prefill: Server | None


@dataclass
class ReplicaPool:
    servers: list[Server]
    stop_ids: frozenset[int]
    routed_layers: list[int] = field(default_factory=list)  # those with a router that the trainer knows
    version: int = 0
    label: str = ""  # of the weights that every server must hold. Empty: they never change
    adapter: str = ""  # the name that requests ask for, if it is not the model's
    mourned: set[Server] = field(default_factory=set)  # lost, and warned of

    def sync(self, version: int) -> None:
        self.version = version

    def sample(self, requests: Sequence[Request], max_tokens: int, temperature: float) -> list[Completion]:
        """Each round that leaves something undone has lost a server, so the rounds come to an end."""
        done: dict[int, Completion] = {}
        while waiting := [index for index in range(len(requests)) if index not in done]:
            seats = dict(zip(waiting, self.seat([requests[index] for index in waiting]), strict=True))
            answers = thread_map(
                lambda item: self.ask(item[1], requests[item[0]], max_tokens, temperature), list(seats.items())
            )
            if self.label:
                on_each(self.servers, self.confirm)
            for (index, seat), answer in zip(seats.items(), answers, strict=True):
                if answer and not any(server.lost for server in seat if server):
                    done[index] = answer
        self.mourn()
        return [done[index] for index in range(len(requests))]

    def confirm(self, server: Server) -> None:
        """A restart drops the label. So if it is there after the answers, they came from the right weights."""
        if server.label() != self.label:
            raise ServerError("no longer holds this run's weights: it has restarted, or another run is using it")

    def seat(self, requests: Sequence[Request]) -> list[ReplicaAffinity]:
        """Requests with the same prompt stay together. Without a prefill server, the others read their own prompts."""
        live = [server for server in self.servers if not server.lost]
        decoders, prefillers = ([each for each in live if each.prefills == role] for role in (False, True))
        if not decoders:
            accounts = "".join(f"\n  {server.account()}" for server in self.servers if server.lost)
            raise InputError(f"No vLLM server is left to sample from.{accounts}\nOnce that is mended, add --resume.")
        kept = [
            seat if (seat := request.cache) and not any(server.lost for server in seat if server) else None
            for request in requests
        ]
        load = Counter(server for seat in kept if seat for server in seat)
        groups = Counter(tuple(request.prompt) for request, seat in zip(requests, kept, strict=True) if not seat)
        seats = {}
        for prompt, size in groups.most_common():
            seats[prompt] = ReplicaAffinity(
                min(decoders, key=load.__getitem__), min(prefillers, key=load.__getitem__, default=None)
            )
            load.update(dict.fromkeys(seats[prompt], size))
        return [seat or seats[tuple(request.prompt)] for request, seat in zip(requests, kept, strict=True)]

    def ask(self, seat: ReplicaAffinity, request: Request, max_tokens: int, temperature: float) -> Completion | None:
        limit = min(max_tokens, request.room or max_tokens)
        body: dict[str, Any] = PLAIN | {"prompt": request.prompt, "seed": request.seed, "temperature": temperature}
        # Not every store of KV caches can be reset. Under a new salt, nothing in one is found again.
        body |= {"cache_salt": self.label} if self.label else {}
        if seat.prefill:
            if not (read := self.send(seat.prefill, body | {"max_tokens": 1, "kv_transfer_params": KEEP_FOR_DECODE})):
                return None
            body |= {"kv_transfer_params": read.get("kv_transfer_params")}  # where the cache waits to be fetched
        body |= {"max_tokens": limit, "stop_token_ids": sorted(self.stop_ids), "logprobs": 0, "return_token_ids": True}
        if not (reply := self.send(seat.decode, body | {"return_tokens_as_token_ids": True})):
            return None
        choice = reply["choices"][0]
        ids, logprobs = choice["token_ids"], choice["logprobs"]["token_logprobs"]
        if choice["prompt_token_ids"] != request.prompt or not ids or len(ids) != len(logprobs):
            seat.decode.lose("changed a prompt, or did not give a log-prob for each token")
            return None
        # The surprise of a token that was drawn has the entropy as its mean, and needs no more of the distribution.
        return Completion(ids, logprobs, -sum(logprobs), ids[-1] in self.stop_ids, seat, self.routes(choice))

    def send(self, server: Server, body: dict[str, Any]) -> dict[str, Any] | None:
        try:
            return server.complete(body | {"model": self.adapter or server.base})
        except ServerError as fault:
            if fault.status == 400:  # any other replica would say the same
                raise InputError(f"{server.url} {fault}") from None
            server.lose(str(fault))
            return None

    def routes(self, choice: dict[str, Any]) -> np.ndarray | None:  # -> [tokens - 1, routed layers, k]
        if not self.routed_layers or not choice.get("routed_experts"):
            return None
        every_layer = np.load(io.BytesIO(base64.b64decode(choice["routed_experts"])), allow_pickle=False)
        inputs = len(choice["prompt_token_ids"]) + len(choice["token_ids"]) - 1
        return every_layer[:inputs, self.routed_layers].astype(np.int16) if len(every_layer) >= inputs else None

    def mourn(self) -> None:
        lost = {server for server in self.servers if server.lost}
        for server in lost - self.mourned:
            warn(f"{server.account()} The others have its work until it answers a sync.")
        self.mourned = lost
