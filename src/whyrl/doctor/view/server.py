"""The live page's web server. It listens on loopback, and answers only under a secret path.

The secret is in the path and not in a cookie, because a browser sends a cookie to every port of a host, including
those on which other users of the machine listen.
"""

import secrets
import socket
from collections.abc import Awaitable, Callable
from typing import Annotated, Any

import uvicorn
from fastapi import FastAPI, Query, Request, Response
from fastapi.exceptions import RequestValidationError
from fastapi.middleware.gzip import GZipMiddleware
from fastapi.responses import HTMLResponse, PlainTextResponse

from whyrl.doctor.view.live_page import LivePage
from whyrl.doctor.view.search import RolloutQuery
from whyrl.errors import InputError

HOST = "127.0.0.1"
HOST_NAMES = (HOST, "localhost")
DEFAULT_PORT = 8642
HEADERS = {
    "Cache-Control": "no-store",
    "Content-Security-Policy": "frame-ancestors 'none'",  # The page itself restricts its scripts and requests.
    "Cross-Origin-Opener-Policy": "same-origin",
    "Cross-Origin-Resource-Policy": "same-origin",
    "Referrer-Policy": "no-referrer",
    "X-Content-Type-Options": "nosniff",
}
REFUSAL = "Open the whole address that `whyrl view` printed. It has a new one each time it starts."


def listen(port: int | None) -> socket.socket:
    """Open the port on loopback. Without a port, take the usual one, or any other if that is in use."""
    try:
        return socket.create_server((HOST, DEFAULT_PORT if port is None else port))
    except OSError as error:
        if port is None:
            return listen(0)
        raise InputError(f"--port {port}: {error.strerror}. Choose another port, or leave the option out.") from None


def create_app(page: LivePage, token: str) -> FastAPI:
    app = FastAPI(openapi_url=None)
    app.add_middleware(GZipMiddleware, compresslevel=1)

    @app.middleware("http")
    async def admit(request: Request, call_next: Callable[[Request], Awaitable[Response]]) -> Response:
        """Refuse a request without the secret, or under another host's name, which a rebound DNS entry would give."""
        given = request.scope["path"].removeprefix("/").partition("/")[0]
        is_local = request.headers.get("host", "").rsplit(":", 1)[0] in HOST_NAMES
        is_admitted = is_local and secrets.compare_digest(given.encode(errors="replace"), token.encode())
        response = await call_next(request) if is_admitted else PlainTextResponse(REFUSAL, 403)
        response.headers.update(HEADERS)
        return response

    @app.exception_handler(RequestValidationError)
    def explain_bad_query(request: Request, error: RequestValidationError) -> Response:
        return PlainTextResponse(" ".join(f"{each['loc'][-1]}: {each['msg']}." for each in error.errors()), 400)

    @app.get(f"/{token}/")
    def whole_page() -> Response:
        return HTMLResponse(page.render().encode(errors="replace"))

    @app.get(f"/{token}/state")
    def state(version: int = -1) -> Any:
        return Response(page.state_as_json(version), media_type="application/json")

    @app.get(f"/{token}/rollouts")
    def rollouts(query: Annotated[RolloutQuery, Query()]) -> Response:
        return HTMLResponse(page.render_rollouts(query).encode(errors="replace"))

    return app


def serve(app: FastAPI, listener: socket.socket) -> None:
    """Serve until Ctrl-C or SIGTERM. No request is logged, since its path holds the secret."""
    config = uvicorn.Config(app, log_level="error", access_log=False, ws="none", timeout_graceful_shutdown=2)
    uvicorn.Server(config).run([listener])
