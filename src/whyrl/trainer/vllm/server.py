"""This is the HTTP client for one vLLM server."""

import logging
import os
import socket
import sys
import textwrap
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import lru_cache
from ipaddress import ip_address, ip_network
from multiprocessing.pool import ThreadPool
from typing import Any, TypeVar

import httpx

from whyrl.errors import InputError
from whyrl.files.text import printable
from whyrl.retry import TransientError, with_retries
from whyrl.trainer.vllm.process import VllmProcess

PRIVATE_RANGES = (
    "127.0.0.0/8",
    "10.0.0.0/8",
    "172.16.0.0/12",
    "192.168.0.0/16",
    "100.64.0.0/10",
    "::1/128",
    "fc00::/7",
)
UNIX = "unix:"
MAX_CONNECTIONS = 4096  # At most this many are open at once.
QUICK_TIMEOUT = 30.0  # These seconds are allowed to connect, and to answer a request that takes no work.

Item = TypeVar("Item")
Result = TypeVar("Result")


class ServerError(Exception):
    """A vLLM server failed. The message completes a sentence that begins with the server's URL."""

    def __init__(self, reason: str, status: int = 0) -> None:
        super().__init__(reason)
        self.status = status


class TransientServerError(ServerError, TransientError):
    """A vLLM server failed in a way that is worth retrying."""


@dataclass(eq=False)
class VllmServer:
    url: str  # For a server that whyrl has started, this is UNIX and the path of its socket.
    timeout: float
    is_prefill: bool = False  # A prefill server only processes prompts.
    process: VllmProcess | None = None  # This is set if whyrl started the server.
    model_name: str = ""  # The server offers its model under this name.
    context: int = 0  # A prompt and its completion may have this many tokens.
    dead_reason: str = ""  # This says why the server is marked dead. Only a weight sync clears it.

    @property
    def socket(self) -> str | None:
        return self.url.removeprefix(UNIX) if self.url.startswith(UNIX) else None

    @property
    def base_url(self) -> str:
        return "http://127.0.0.1" if self.socket else self.url

    def get(self, route: str, timeout: float = QUICK_TIMEOUT) -> Any:
        return with_retries(lambda: self.request("GET", route, None, min(timeout, self.timeout)))

    def post(self, route: str, body: dict[str, Any] | None = None) -> Any:
        """Post once, without retries: a request that changes the server's state may not be safe to repeat."""
        return self.request("POST", route, body, self.timeout)

    def complete(self, body: dict[str, Any]) -> dict[str, Any]:
        def attempt() -> dict[str, Any]:
            if self.dead_reason:  # Another request has found it dead.
                raise ServerError(self.dead_reason)
            reply = self.post("/v1/completions", body)
            if reply["choices"][0]["finish_reason"] not in ("stop", "length"):
                raise TransientServerError(f"ended a completion by {reply['choices'][0]['finish_reason']!r}")
            return dict(reply)

        return with_retries(attempt)

    def prompt_logprobs(self, model: str, ids: list[int], top_k: int) -> list[dict[int, float]]:
        """Return the log-probs of each token but the first and of its `top_k` rivals, uncached, at temperature 1."""
        body = {"model": model, "prompt": ids, "max_tokens": 1, "temperature": 0.0, "prompt_logprobs": top_k}
        positions = self.complete(body)["choices"][0].get("prompt_logprobs") or []
        logprobs = [{int(id): entry["logprob"] for id, entry in (position or {}).items()} for position in positions[1:]]
        if len(positions) != len(ids) or any(id not in known for id, known in zip(ids[1:], logprobs, strict=True)):
            raise ServerError("does not give the log-prob of every token of a prompt")
        return logprobs

    def read_label(self) -> str:
        """Return the label of the server's weights, which it forgets when it restarts."""
        return str(self.get("/weight_info")["weight_version"])

    def reset_cache(self) -> None:
        if not self.post("/reset_prefix_cache?reset_external=true")["success"]:  # The status is 200 either way.
            raise TransientServerError("could not empty its prefix cache: something still holds blocks of it")

    def resume(self) -> None:
        """Resume the server even if it was just marked dead, since a user's own server must not be left paused."""
        try:
            self.request("POST", "/resume", None, min(self.timeout, QUICK_TIMEOUT))
        except ServerError as error:
            self.mark_dead(str(error))

    def request(self, method: str, route: str, body: dict[str, Any] | None, timeout: float) -> Any:
        name, key = route.partition("?")[0], os.environ.get("VLLM_API_KEY")  # vLLM reads the same variable.
        headers = {b"Authorization": f"Bearer {key}".strip().encode()} if key else {}
        try:
            limit = httpx.Timeout(timeout, connect=min(timeout, QUICK_TIMEOUT))
            response = http_client(self.socket).request(
                method, self.base_url + route, json=body, headers=headers, timeout=limit
            )
        except httpx.TimeoutException:
            raise ServerError(f"did not answer {name} within {timeout:g} s") from None
        except httpx.HTTPError as error:
            raise TransientServerError(f"cannot be reached ({error or type(error).__name__})") from None
        if (status := response.status_code) != 200:
            kind = TransientServerError if status >= 500 or status == 429 else ServerError
            raise kind(f"answered {name} with {status}: {error_message(response)}", status)
        return response.json() if "json" in response.headers.get("content-type", "") else None

    def mark_dead(self, reason: str) -> None:
        self.dead_reason = self.dead_reason or reason

    def describe_failure(self) -> str:
        return f"{self.url} {self.dead_reason.rstrip('.')}.{self.process.describe_exit() if self.process else ''}"


@lru_cache(maxsize=256)
def http_client(unix_socket: str | None = None) -> httpx.Client:
    """Return a shared client. It uses no proxy, and no keep-alive, since vLLM silently drops idle connections."""
    allow_open_files(2 * MAX_CONNECTIONS)
    limits = httpx.Limits(max_connections=None, max_keepalive_connections=0)
    return httpx.Client(trust_env=False, transport=httpx.HTTPTransport(uds=unix_socket, limits=limits, trust_env=False))


def allow_open_files(count: int) -> None:
    """Raise the limit on open files. It is often 1,024, and a failure to connect would look like a dead server."""
    if sys.platform != "win32":
        import resource

        soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
        if 0 <= soft < count:
            resource.setrlimit(resource.RLIMIT_NOFILE, (count if hard < 0 else min(hard, count), hard))


def error_message(response: httpx.Response) -> str:
    try:
        message = response.json()["error"]["message"]
    except (ValueError, KeyError, TypeError):
        message = response.text[:1000]
    return textwrap.shorten(str(message), 400, placeholder=" ...")


def thread_map(work: Callable[[Item], Result], items: Sequence[Item], at_once: int = MAX_CONNECTIONS) -> list[Result]:
    """Map on daemon threads, so that Ctrl-C does not wait for the replies as it would with an executor."""
    if len(items) < 2:
        return list(map(work, items))
    with ThreadPool(min(len(items), at_once)) as pool:
        return pool.map(work, items, chunksize=1)


def for_each_live(servers: Sequence[VllmServer], work: Callable[[VllmServer], object]) -> None:
    """Run `work` on all live servers at once, and mark dead any on which it fails."""

    def attempt(server: VllmServer) -> None:
        try:
            work(server)
        except ServerError as error:
            server.mark_dead(str(error))

    thread_map(attempt, [server for server in servers if not server.dead_reason])


def warn(message: str) -> None:
    logging.getLogger("whyrl").warning("Warning: %s", printable(message))


def private_url(key: str, url: str) -> str:
    """Return `url` as a prefix for routes, after checking that it is private. `key` is its recipe key."""
    try:
        addresses = resolve_host(httpx.URL(url).host)  # The client parses it in the same way.
    except (httpx.InvalidURL, OSError, UnicodeError):
        raise InputError(f"`{key}`: the host of {url} is not known. Check its spelling.") from None
    for address in addresses:
        if not any(ip_address(address) in ip_network(network) for network in PRIVATE_RANGES):
            raise InputError(
                f"`{key}`: {url} is at {address}, which is neither loopback nor a private network. vLLM's routes "
                "can run code, and ask for no password. Give its private address, or reach it through an SSH tunnel."
            )
    return url.rstrip("/").removesuffix("/v1")


def resolve_host(host: str) -> list[str]:
    return [str(found[4][0]) for found in socket.getaddrinfo(host, None, type=socket.SOCK_STREAM)]
