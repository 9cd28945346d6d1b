"""One vLLM server, as its client sees it."""

import logging
import os
import socket
import sys
import textwrap
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cache
from ipaddress import ip_address, ip_network
from multiprocessing.pool import ThreadPool
from typing import TYPE_CHECKING, Any, TypeVar

import httpx

from whyrl.errors import InputError
from whyrl.files.text import printable

if TYPE_CHECKING:
    from whyrl.trainer.vllm.launch import Process

PRIVATE = ("127.0.0.0/8", "10.0.0.0/8", "172.16.0.0/12", "192.168.0.0/16", "100.64.0.0/10", "::1/128", "fc00::/7")
PAUSES = (0.5, 2.0)  # seconds, between the attempts at one request
CONNECTIONS = 4096  # at one time
PROMPTLY = 30.0  # seconds, to connect, and to answer what takes no work

Item = TypeVar("Item")
Result = TypeVar("Result")


class ServerError(Exception):
    """The server failed. The message goes on from its name."""

    def __init__(self, reason: str, status: int = 0, transient: bool = False) -> None:
        super().__init__(reason)
        self.status, self.transient = status, transient


@dataclass(eq=False)
class Server:
    url: str
    timeout: float
    prefills: bool = False  # it only reads prompts
    process: "Process | None" = None  # if whyrl started it
    base: str = ""  # the name under which it offers its model
    context: int = 0  # the most tokens of a prompt and its completion
    lost: str = ""  # why it is not used. Only a sync can clear this

    def get(self, route: str, timeout: float = PROMPTLY) -> Any:
        return patiently(lambda: self.call("GET", route, None, min(timeout, self.timeout)))

    def post(self, route: str, body: dict[str, Any] | None = None) -> Any:
        """Once only: what changes a server's state may not be safe to repeat."""
        return self.call("POST", route, body, self.timeout)

    def complete(self, body: dict[str, Any]) -> dict[str, Any]:
        def attempt() -> dict[str, Any]:
            if self.lost:  # another request has found that out
                raise ServerError(self.lost)
            reply = self.post("/v1/completions", body)
            if reply["choices"][0]["finish_reason"] not in ("stop", "length"):
                raise ServerError(f"ended a completion by {reply['choices'][0]['finish_reason']!r}", transient=True)
            return dict(reply)

        return patiently(attempt)

    def read(self, model: str, ids: list[int], top_k: int) -> list[dict[int, float]]:
        """For each token but the first, its log-prob and those of the `top_k` likeliest: at temperature 1, uncached."""
        body = {"model": model, "prompt": ids, "max_tokens": 1, "temperature": 0.0, "prompt_logprobs": top_k}
        places = self.complete(body)["choices"][0].get("prompt_logprobs") or []
        read = [{int(id): entry["logprob"] for id, entry in (place or {}).items()} for place in places[1:]]
        if len(places) != len(ids) or any(id not in place for id, place in zip(ids[1:], read, strict=True)):
            raise ServerError("does not give the log-prob of every token of a prompt")
        return read

    def label(self) -> str:
        """What its weights were last called. It forgets that when it restarts."""
        return str(self.get("/weight_info")["weight_version"])

    def call(self, method: str, route: str, body: dict[str, Any] | None, timeout: float) -> Any:
        name, key = route.partition("?")[0], os.environ.get("VLLM_API_KEY")  # as vLLM reads it
        headers = {b"Authorization": f"Bearer {key}".strip().encode()} if key else {}
        try:
            limit = httpx.Timeout(timeout, connect=min(timeout, PROMPTLY))
            response = client().request(method, self.url + route, json=body, headers=headers, timeout=limit)
        except httpx.TimeoutException:
            raise ServerError(f"did not answer {name} within {timeout:g} s") from None
        except httpx.HTTPError as error:
            raise ServerError(f"cannot be reached ({error or type(error).__name__})", transient=True) from None
        if (status := response.status_code) != 200:
            raise ServerError(
                f"answered {name} with {status}: {complaint(response)}", status, status >= 500 or status == 429
            )
        return response.json() if "json" in response.headers.get("content-type", "") else None

    def lose(self, reason: str) -> None:
        self.lost = self.lost or reason

    def account(self) -> str:
        return f"{self.url} {self.lost.rstrip('.')}.{self.process.explain() if self.process else ''}"


@cache
def client() -> httpx.Client:
    """No proxy may see these routes. No connection is kept, since the server drops idle ones unannounced."""
    allow_open_files(2 * CONNECTIONS)
    return httpx.Client(trust_env=False, limits=httpx.Limits(max_connections=None, max_keepalive_connections=0))


def allow_open_files(count: int) -> None:
    """The limit is often 1,024, and a connection that cannot open would pass for a dead server."""
    if sys.platform != "win32":
        import resource

        soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
        if 0 <= soft < count:
            resource.setrlimit(resource.RLIMIT_NOFILE, (count if hard < 0 else min(hard, count), hard))


def patiently(attempt: Callable[[], Result]) -> Result:
    for pause in PAUSES:
        try:
            return attempt()
        except ServerError as fault:
            if not fault.transient:
                raise
        time.sleep(pause)
    return attempt()


def complaint(response: httpx.Response) -> str:
    try:
        said = response.json()["error"]["message"]
    except (ValueError, KeyError, TypeError):
        said = response.text[:1000]
    return textwrap.shorten(str(said), 400, placeholder=" ...")


def thread_map(work: Callable[[Item], Result], items: Sequence[Item], at_once: int = CONNECTIONS) -> list[Result]:
    """Its threads are daemons, unlike an executor's, so Ctrl-C does not wait for the replies."""
    if len(items) < 2:
        return list(map(work, items))
    with ThreadPool(min(len(items), at_once)) as pool:
        return pool.map(work, items, chunksize=1)


def on_each(servers: Sequence[Server], work: Callable[[Server], object]) -> None:
    """On those that are in use, at once. One that fails is lost."""

    def attempt(server: Server) -> None:
        try:
            work(server)
        except ServerError as fault:
            server.lose(str(fault))

    thread_map(attempt, [server for server in servers if not server.lost])


def warn(message: str) -> None:
    logging.getLogger("whyrl").warning("Warning: %s", printable(message))


def private_url(key: str, url: str) -> str:
    """`url` as a prefix for routes. `key` is the recipe's."""
    try:
        addresses = addresses_of(httpx.URL(url).host)  # as the client will read it
    except (httpx.InvalidURL, OSError, UnicodeError):
        raise InputError(f"`{key}`: the host of {url} is not known. Check its spelling.") from None
    for address in addresses:
        if not any(ip_address(address) in ip_network(network) for network in PRIVATE):
            raise InputError(
                f"`{key}`: {url} is at {address}, which is neither loopback nor a private network. vLLM's routes "
                "can run code, and ask for no password. Give its private address, or reach it through an SSH tunnel."
            )
    return url.rstrip("/").removesuffix("/v1")


def addresses_of(host: str) -> list[str]:
    return [str(found[4][0]) for found in socket.getaddrinfo(host, None, type=socket.SOCK_STREAM)]
