"""The endpoint's server. A process has one, which listens on loopback and admits only the keys of running episodes."""

import asyncio
import hashlib
import os
import socket
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from functools import cache
from typing import Any

import uvicorn
from fastapi import FastAPI, Request
from fastapi.responses import JSONResponse, Response
from starlette.requests import ClientDisconnect

from whyrl.envs.endpoint.request import Refusal, read_request
from whyrl.envs.endpoint.response import MODEL, Reply, completion_body, error_body, events
from whyrl.envs.endpoint.session import ChatCall, Session

HOST = "127.0.0.1"
MAX_BODY = 32 * 2**20  # bytes
OPEN_FILES = 65_536
KEY_HEADER, ORDER_HEADER, RETRY_HEADER = "api-key", "x-whyrl-order", "x-stainless-retry-count"
UNKNOWN_KEY = Refusal("This is not the key of a running episode.", "invalid_api_key")
UNKNOWN_PATH = Refusal(
    "whyrl's endpoint serves only chat completions. Call `client.chat.completions.create`, and use a client of your "
    "own for any other model.",
    "unknown_url",
)

_sessions: dict[bytes, Session] = {}  # They are keyed by a hash, so the time of a look-up says nothing about a key.
_starting = threading.Lock()


@contextmanager
def open_session(context_length: int | None, notify: Callable[[], None]) -> Iterator[Session]:
    """Admit one episode's calls, under a new key that works only inside this block."""
    with _starting:
        session = Session(start_server(os.getpid()), context_length, notify)
        bypass_proxies()
    _sessions[hashed(session.key)] = session
    try:
        yield session
    finally:
        del _sessions[hashed(session.key)]
        session.close()


def hashed(key: str) -> bytes:
    return hashlib.sha256(key.encode(errors="replace")).digest()


def bypass_proxies() -> None:
    """Exempt loopback from any proxy, which would otherwise get the calls of a client that the agent builds itself."""
    names = [name for name in ("no_proxy", "NO_PROXY") if name in os.environ]
    if any(name.lower() in ("http_proxy", "all_proxy") for name in os.environ):
        for name in names or ["no_proxy"]:
            hosts = [host.strip() for host in os.environ.get(name, "").split(",") if host.strip()]
            if not {HOST, "*"}.intersection(hosts):
                os.environ[name] = ",".join([*hosts, HOST])


@cache
def start_server(pid: int) -> str:
    """Serve on a daemon thread, and return the base URL. Connections queue until the thread is ready."""
    raise_file_limit()
    listener = socket.socket(socket.AF_INET, socket.SOCK_STREAM, socket.IPPROTO_TCP)  # asyncio then sets TCP_NODELAY.
    listener.bind((HOST, 0))
    listener.listen(4096)
    # Clients close their connections. If the server did, it could close one that a client is about to use.
    config = uvicorn.Config(
        build_app(), log_config=None, access_log=False, ws="none", lifespan="off", timeout_keep_alive=10**6
    )
    threading.Thread(target=uvicorn.Server(config).run, args=([listener],), name="whyrl-endpoint", daemon=True).start()
    return f"http://{HOST}:{listener.getsockname()[1]}/v1"


def raise_file_limit() -> None:
    """Both ends of each connection are in this process, so a step's episodes can pass the usual 1,024 open files."""
    with suppress(ImportError, ValueError, OSError):
        import resource

        soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
        if 0 <= soft < OPEN_FILES:
            resource.setrlimit(resource.RLIMIT_NOFILE, (OPEN_FILES if hard < 0 else min(OPEN_FILES, hard), hard))


def build_app() -> FastAPI:
    app = FastAPI(openapi_url=None)

    @app.api_route("/{path:path}", methods=["GET", "POST", "PUT", "DELETE"])
    async def route(request: Request, path: str) -> Response:
        key = request.headers.get(KEY_HEADER) or request.headers.get("authorization", "").removeprefix("Bearer ")
        if (session := _sessions.get(hashed(key))) is None:
            return refuse(UNKNOWN_KEY, 401)
        if (request.method, path) == ("GET", "v1/models"):
            return JSONResponse({"object": "list", "data": [model_card(session)]})
        if (request.method, path) != ("POST", "v1/chat/completions"):
            session.refusal = UNKNOWN_PATH
            return refuse(UNKNOWN_PATH, 404)
        try:
            return await complete(request, session)
        except Refusal as refusal:
            session.refusal = refusal
            return refuse(refusal)
        except ClientDisconnect:
            return Response(status_code=499)

    return app


def model_card(session: Session) -> dict[str, Any]:
    return {"id": MODEL, "object": "model", "created": 0, "owned_by": "whyrl", "max_model_len": session.context_length}


def refuse(refusal: Refusal, status: int = 400) -> Response:
    return JSONResponse(error_body(refusal), status, {"x-should-retry": "false"})


async def complete(request: Request, session: Session) -> Response:
    data = bytearray()
    async for part in request.stream():
        data += part
        if len(data) > MAX_BODY:
            raise Refusal(f"A request may have at most {MAX_BODY // 2**20} MB.", "context_length_exceeded")
    asked, order = read_request(bytes(data)), request.headers.get(ORDER_HEADER, "")[:18]
    is_retry = request.headers.get(RETRY_HEADER, "0") != "0"
    call = session.submit(asked, is_retry=is_retry, order=int(order) if order.isdecimal() else 0)
    if isinstance(result := await wait_for_result(call, request), Refusal):
        return refuse(result)
    if asked.stream:
        return Response("".join(events(asked, result)), media_type="text/event-stream")
    return JSONResponse(completion_body(asked, result))


async def wait_for_result(call: ChatCall, request: Request) -> Reply | Refusal:
    """Return the call's result, unless the client hangs up first. The call then stays, for a retry to find."""
    result, hung_up = asyncio.wrap_future(call.result), asyncio.ensure_future(request.receive())
    call.waiters += 1
    try:
        either: list[asyncio.Future[Any]] = [result, hung_up]
        await asyncio.wait(either, return_when=asyncio.FIRST_COMPLETED)
        if hung_up.done():
            raise ClientDisconnect
        call.is_delivered = True
        return result.result()
    finally:
        call.waiters -= 1
        hung_up.cancel()
