"""This is a fake OpenAI-compatible server on loopback. Its replies have the layout of OpenAI's reference."""

import json
import math
import threading
from contextlib import contextmanager, suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer


def completion(*positions, finish="stop"):
    """Build a reply. A position is a token, or a table of candidates and their probabilities, the sampled one first."""
    content = []
    for position in positions:
        candidates = {position: 1.0} if isinstance(position, str) else position
        top = [
            {"token": token, "logprob": math.log(p), "bytes": list(token.encode())} for token, p in candidates.items()
        ]
        content.append(top[0] | {"top_logprobs": top})
    message = {"role": "assistant", "content": "".join(each["token"] for each in content)}
    return {"choices": [{"index": 0, "message": message, "logprobs": {"content": content}, "finish_reason": finish}]}


def verdict(score):
    """Return a reply whose expected score is `score`."""
    letters = {letter: p for letter, p in ((" A", score), (" T", 1 - score)) if p > 0}
    return completion("<", "score", ">", letters, " </", "score", ">")


class VerifierHandler(BaseHTTPRequestHandler):
    def do_POST(self):
        request = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        self.server.requests.append(request | {"path": self.path, "key": self.headers["Authorization"]})
        reply = self.server.answer(request["messages"][0]["content"])
        status, body, *headers = reply if isinstance(reply, tuple) else (200, reply)
        with suppress(OSError):  # the client may have given up
            self.send_response(status)
            for header in headers:
                self.send_header(*header)
            self.end_headers()
            body = json.dumps(body) if isinstance(body, dict) else body
            for piece in [body] if isinstance(body, str) else body:
                self.wfile.write(piece.encode())

    def log_message(self, *_):
        pass


class FakeVerifierServer(ThreadingHTTPServer):
    request_queue_size = 64


@contextmanager
def serving(monkeypatch):
    """Yield the server. Its `answer` maps a prompt to a reply, or to (status, body, header...)."""
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    monkeypatch.setattr("whyrl.trainer.verifier.server.FIRST_PAUSE", 0.0)
    with FakeVerifierServer(("127.0.0.1", 0), VerifierHandler) as server:
        server.requests, server.answer = [], lambda _: verdict(0.5)
        server.url = f"http://127.0.0.1:{server.server_port}/v1"
        server.settings = {"verifier__name": "judge", "verifier__url": server.url}
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        try:
            yield server
        finally:
            server.shutdown()
