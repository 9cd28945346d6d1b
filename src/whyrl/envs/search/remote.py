"""A retrieval server that speaks Search-R1's protocol."""

import json
import time
from typing import Any

import httpx

from whyrl.envs import Unscored
from whyrl.envs.search.passages import Passage, as_passage
from whyrl.errors import InputError
from whyrl.files.text import printable

PAUSES = (0.5, 2.0)  # seconds before each retry
MAX_REPLY = 2**24  # bytes


class Busy(Unscored):
    """Worth another try."""


class HttpRetriever:
    def __init__(self, url: str, timeout: float) -> None:
        """Asks once, so that a dead server is found before any weights load."""
        try:
            self.url = httpx.URL(url)
        except httpx.InvalidURL as error:
            raise InputError(f"search.url: {error}. Write it as http://127.0.0.1:8000/retrieve.") from None
        self.timeout = timeout
        self.identity = str(self.url.copy_with(userinfo=b"", query=None))  # it is shown, so it holds no secret
        # A cluster's HTTP_PROXY must not capture a server on this machine.
        self.client = httpx.Client(trust_env=self.url.host not in ("localhost", "127.0.0.1", "::1"))
        try:
            self.search("history of the world", 1)
        except Unscored as error:
            raise InputError(f"search.url: {error}. Start the server, and give its /retrieve endpoint.") from None

    def search(self, query: str, count: int) -> list[Passage]:
        deadline, pauses = time.monotonic() + self.timeout, list(PAUSES)
        while True:
            try:
                return self.passages_in(self.post(query, count, deadline))[:count]
            except Busy:
                if not pauses or time.monotonic() + pauses[0] >= deadline:
                    raise
            time.sleep(pauses.pop(0))

    def post(self, query: str, count: int, deadline: float) -> bytes:
        # Always with scores, as Search-R1's trainer asks: some versions of the server fail without them.
        request = {"queries": [query], "topk": count, "return_scores": True}
        body, left = bytearray(), max(deadline - time.monotonic(), 0.001)
        try:
            with self.client.stream("POST", self.url, json=request, timeout=left) as reply:
                if not reply.is_success:
                    kind = Busy if reply.is_server_error or reply.status_code == 429 else Unscored
                    raise kind(f"{self.identity} answered with HTTP {reply.status_code}")
                for part in reply.iter_bytes():
                    body += part
                    if len(body) > MAX_REPLY:
                        raise Unscored(f"{self.identity} sent more than the limit of {MAX_REPLY // 2**20} MiB")
                    if time.monotonic() > deadline:
                        raise httpx.ReadTimeout("timed out")
        except (httpx.HTTPError, UnicodeError) as error:
            raise Busy(f"no answer from {self.identity} ({printable(str(error)) or type(error).__name__})") from None
        return bytes(body)

    def passages_in(self, body: bytes) -> list[Passage]:
        try:
            (hits,) = json.loads(body)["result"]  # a list for each query
            if isinstance(hits, list):
                return [passage_of(hit.get("document", hit)) for hit in hits]
        except (ValueError, KeyError, TypeError, AttributeError, RecursionError):
            pass
        raise Unscored(f'{self.identity} did not answer with {{"result": [[{{"document": {{"contents": ...}}}}]]}}')


def passage_of(document: Any) -> Passage:
    cells = {"contents": document} if isinstance(document, str) else document
    if not cells.keys() & {"contents", "text"}:
        raise KeyError("contents")
    return as_passage(cells)
