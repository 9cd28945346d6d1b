"""This retriever calls a server that speaks Search-R1's protocol."""

import json
import time
from typing import Any

import httpx

from whyrl.envs import Unscored
from whyrl.envs.search.passages import Passage, as_passage
from whyrl.errors import InputError
from whyrl.files.text import printable
from whyrl.retry import TransientError, with_retries

MAX_REPLY = 2**24  # bytes


class RetrieverUnavailable(Unscored, TransientError):
    """The server failed in a way that is worth retrying."""


class HttpRetriever:
    def __init__(self, url: str, timeout: float) -> None:
        """Send one trial query, so that a dead server is found before any weights load."""
        try:
            self.url = httpx.URL(url)
        except httpx.InvalidURL as error:
            raise InputError(f"search.url: {error}. Write it as http://127.0.0.1:8000/retrieve.") from None
        self.timeout = timeout
        self.identity = str(self.url.copy_with(userinfo=b"", query=None))  # It is shown, so it omits secrets.
        # A cluster's HTTP_PROXY must not capture a server on this machine.
        self.client = httpx.Client(trust_env=self.url.host not in ("localhost", "127.0.0.1", "::1"))
        try:
            self.search("history of the world", 1)
        except Unscored as error:
            raise InputError(f"search.url: {error}. Start the server, and give its /retrieve endpoint.") from None

    def search(self, query: str, count: int) -> list[Passage]:
        deadline = time.monotonic() + self.timeout
        body = with_retries(lambda: self.post(query, count, deadline), deadline=deadline)
        return self.passages_in(body)[:count]

    def post(self, query: str, count: int, deadline: float) -> bytes:
        # Scores are always requested, as by Search-R1's trainer: some versions of the server fail without them.
        request = {"queries": [query], "topk": count, "return_scores": True}
        body, left = bytearray(), max(deadline - time.monotonic(), 0.001)
        try:
            with self.client.stream("POST", self.url, json=request, timeout=left) as reply:
                if not reply.is_success:
                    kind = RetrieverUnavailable if reply.is_server_error or reply.status_code == 429 else Unscored
                    raise kind(f"{self.identity} answered with HTTP {reply.status_code}")
                for part in reply.iter_bytes():
                    body += part
                    if len(body) > MAX_REPLY:
                        raise Unscored(f"{self.identity} sent more than the limit of {MAX_REPLY // 2**20} MiB")
                    if time.monotonic() > deadline:
                        raise httpx.ReadTimeout("timed out")
        except (httpx.HTTPError, UnicodeError) as error:
            reason = printable(str(error)) or type(error).__name__
            raise RetrieverUnavailable(f"no answer from {self.identity} ({reason})") from None
        return bytes(body)

    def passages_in(self, body: bytes) -> list[Passage]:
        try:
            (hits,) = json.loads(body)["result"]  # There is a list for each query.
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
