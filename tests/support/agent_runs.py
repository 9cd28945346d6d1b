"""Agents that own their loop, run against a sampler whose replies are a function of the prompt."""

import json
import re
import textwrap
import threading
from contextlib import contextmanager
from dataclasses import dataclass, field
from http.server import BaseHTTPRequestHandler, HTTPServer
from itertools import compress

import scripted

from whyrl.trainer.generate import compute_rewards, generate_episodes
from whyrl.trainer.inference.sampler import Completion

ROW = {"prompt": "Go.", "answer": "7"}


@dataclass
class ReplyingSampler:
    """`reply(prompt)` gives the text of a completion, with "ab" as two tokens where the tokenizer makes it one."""

    chat: object
    reply: object
    is_concurrent: bool = False
    version: int = 0
    batches: list = field(default_factory=list)
    sampled: list = field(default_factory=list)  # (prompt, completion)

    def sample(self, requests, max_tokens, temperature):
        self.batches.append(requests)
        return list(map(self.complete, requests))

    def complete(self, request):
        text = self.reply(self.chat.decode(request.prompt))
        ends = [text.index(stop) + len(stop) for stop in request.stop if stop in text]
        parts = re.split("(?<=a)(?=b)", text[: min(ends, default=None)])
        whole = [id for part in parts for id in self.chat.encode(part)]
        whole += [] if ends else [self.chat.tokenizer.eos_token_id]
        ids = whole[: request.max_tokens]
        self.sampled.append((request.prompt, ids))
        return Completion(ids, [-1.0] * len(ids), 0.0, ids == whole)


def agent_setup(folder, model, source, name="agent", rows=(ROW,), **changes):
    (folder / "agent.py").write_text(textwrap.dedent(source))
    (folder / "train.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    files = {"task__env": f"{folder}/agent.py:{name}", "task__train": str(folder / "train.jsonl")}
    return scripted.setup_for(model, **files | changes)


def play(setup, reply, samples=1, **settings):
    sampler = ReplyingSampler(setup.chat, reply if callable(reply) else lambda _: reply, **settings)
    episodes = generate_episodes(setup, sampler, {0: setup.problems[0]}, samples, 1.0, "train")
    compute_rewards(setup, episodes, auxiliary=True)
    return episodes, sampler


def trained_spans(episode):
    """Return each turn's context and tokens, as the trainer will read them from the segments."""
    lengths, spans = iter(episode.turns), []
    for segment in episode.segments:
        positions = list(compress(range(len(segment.ids)), segment.mask))
        while positions:
            start, length = positions[0], next(lengths)
            spans.append((segment.ids[:start], segment.ids[start : start + length]))
            positions = positions[length:]
    return spans


def assert_exact(episode, sampler):
    """Assert that every sampled token is trained once, after the tokens that it was sampled after."""
    assert episode.error is None
    assert sorted(trained_spans(episode)) == sorted(sampler.sampled)
    assert sum(message["role"] == "assistant" for message in episode.messages) == len(episode.turns)


class RecordingHandler(BaseHTTPRequestHandler):
    def do_POST(self):
        body = json.loads(self.rfile.read(int(self.headers.get("content-length", 0))) or "{}")
        self.server.requests.append({"path": self.path, "key": self.headers.get("authorization"), "body": body})
        choice = {"index": 0, "message": {"role": "assistant", "content": "yes"}, "finish_reason": "stop"}
        reply = {"id": "1", "object": "chat.completion", "created": 0, "model": "judge", "choices": [choice]}
        self.send_response(200)
        self.send_header("content-type", "application/json")
        self.end_headers()
        self.wfile.write(json.dumps(reply).encode())

    do_GET = do_PUT = do_CONNECT = do_POST

    def log_message(self, *arguments):
        pass


@contextmanager
def recording_server():
    """A server on loopback that says "yes" to every chat. It stands for a judge, a proxy or a cloud."""
    with HTTPServer(("127.0.0.1", 0), RecordingHandler) as server:
        server.requests, server.url = [], f"http://127.0.0.1:{server.server_port}"
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        try:
            yield server
        finally:
            server.shutdown()
