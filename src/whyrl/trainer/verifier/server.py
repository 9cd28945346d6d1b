"""This verifier calls `/chat/completions`. Without `prefill`, it sends only fields that OpenAI documents."""

import json
import os
import re
import textwrap
import time
from bisect import bisect_right
from collections.abc import Callable, Sequence
from functools import partial
from itertools import accumulate
from multiprocessing.pool import ThreadPool
from typing import Any, TypeVar

import httpx

from whyrl.errors import InputError
from whyrl.recipe.sections import VerifierConfig
from whyrl.retry import TransientError, with_retries
from whyrl.trainer.verifier.prompt import TAG, TOP_LOGPROBS, ScoreQuery, VerifierError, expected_score, up_to_tag

Read = TypeVar("Read")

ATTEMPTS = 4
FIRST_PAUSE = 1.0  # Each later pause is twice as many seconds, unless the server sends Retry-After.
TRANSIENT_STATUSES = (408, 409, 429, 500, 502, 503, 504)
MAX_FAILURES = 8  # After this many queries in a row exhaust their attempts, the rest are not sent.
SCORE_TOKENS = 24  # The reply may be this much longer than the analysis.
MAX_REPLY_BYTES = 2**27  # With its twenty candidates, a token takes about 2 kB.
NO_LOGPROBS = VerifierError("its reply has no log-probs. The server and model must offer `logprobs` and `top_logprobs`")


class HttpVerifierBackend:
    def __init__(self, settings: VerifierConfig) -> None:
        self.settings, self.key = settings, read_key(settings.api_key_env)
        self.url = settings.url.rstrip("/").removesuffix("/chat/completions") + "/chat/completions"
        self.failures = 0  # This counts consecutive queries that exhausted their attempts.

    def load(self) -> None:
        """Do nothing, since the server holds the weights."""

    def fits(self, prompt: str) -> bool:
        return True  # Only the server knows. It rejects a prompt that is too long, which leaves it unscored.

    def score(self, questions: Sequence[ScoreQuery]) -> list[float | VerifierError]:
        self.failures = 0
        headers = {"Authorization": f"Bearer {self.key}"} if self.key else {}
        limits = httpx.Limits(max_connections=None)
        try:
            is_remote = httpx.URL(self.url).host not in ("localhost", "127.0.0.1", "::1")  # No proxy can reach these.
            client = httpx.Client(headers=headers, timeout=self.settings.timeout, limits=limits, trust_env=is_remote)
        except (OSError, ValueError, ImportError) as error:
            return [VerifierError(f"the proxy or TLS settings are unusable ({type(error).__name__})")] * len(questions)
        # Its threads are daemons, unlike an executor's, so Ctrl-C does not wait for the replies.
        with client, ThreadPool(max(1, min(self.settings.concurrency, len(questions)))) as pool:
            return pool.map(partial(self.ask, client), questions, chunksize=1)

    def ask(self, client: httpx.Client, question: ScoreQuery) -> float | VerifierError:
        if self.failures >= MAX_FAILURES:
            return VerifierError(f"the server failed on {MAX_FAILURES} questions in a row, so this one was not sent")
        pauses = [FIRST_PAUSE * 2**retry for retry in range(ATTEMPTS - 1)]
        try:
            score = with_retries(partial(self.request_score, client, question), pauses)
        except TransientError as error:
            self.failures += 1
            return VerifierError(f"after {ATTEMPTS} attempts, {error}")
        self.failures = 0
        return score

    def request_score(self, client: httpx.Client, question: ScoreQuery) -> float | VerifierError:
        messages, tokens = [{"role": "user", "content": question.prompt}], self.settings.analysis_tokens
        plain = {"model": self.settings.name, "messages": messages, "temperature": 1.0, "seed": question.seed % 2**31}
        scored = plain | {"logprobs": True, "top_logprobs": TOP_LOGPROBS}
        if not self.settings.prefill:
            return self.post(client, scored | {"max_completion_tokens": tokens + SCORE_TOKENS}, read_choice)
        prefix = self.post(client, plain | {"max_completion_tokens": tokens}, read_analysis) if tokens else TAG
        if isinstance(prefix, VerifierError):
            return prefix
        scored |= {"messages": [*messages, {"role": "assistant", "content": prefix}], "max_completion_tokens": 1}
        scored |= {"continue_final_message": True, "add_generation_prompt": False}
        return self.post(client, scored, read_continuation)

    def post(
        self, client: httpx.Client, request: dict[str, Any], read: Callable[[dict[str, Any]], Read]
    ) -> Read | VerifierError:
        body, deadline = bytearray(), time.monotonic() + self.settings.timeout
        try:
            with client.stream("POST", self.url, json=request) as reply:
                for piece in reply.iter_bytes():
                    body += piece
                    if time.monotonic() > deadline:  # httpx times each read, so a slow trickle would never end.
                        raise httpx.ReadTimeout("")
                    if len(body) > MAX_REPLY_BYTES:
                        return VerifierError(f"its reply is over {MAX_REPLY_BYTES:,} bytes")
        except httpx.TimeoutException:
            raise TransientError(f"no reply came in {self.settings.timeout:g} seconds") from None
        except (httpx.HTTPError, OSError) as error:
            raise TransientError(f"the connection failed: {self.redact(str(error) or type(error).__name__)}") from None
        except (httpx.InvalidURL, UnicodeError):
            return VerifierError("`verifier.url` is not a valid address")
        if not reply.is_success:
            reason = f"the server answered HTTP {reply.status_code}: {self.redact(body.decode(errors='replace'))}"
            if reply.status_code not in TRANSIENT_STATUSES:
                return VerifierError(reason)
            retry_after = reply.headers.get("retry-after", "")
            raise TransientError(reason, float(retry_after) if retry_after.isdecimal() else 0.0)
        try:
            return read(json.loads(body)["choices"][0])
        except (ValueError, LookupError, TypeError, AttributeError, RecursionError, OverflowError):
            return VerifierError(f"its reply is not a chat completion: {self.redact(body.decode(errors='replace'))}")

    def redact(self, text: str) -> str:
        """Shorten a server's error and remove the API key from it, since errors are stored with the run."""
        text = text.replace(self.key, "[key]") if self.key else text
        return textwrap.shorten(text[:2000], 300, placeholder=" ...")


def read_key(variable: str) -> str:
    key = os.environ.get(variable, "").strip() if variable else ""
    if variable and not (key and key.isascii() and key.isprintable()):
        name = f"`{variable}`" if variable.isupper() else "that it names"  # Anything else may be the key itself.
        problem = "holds characters that no key has" if key else "is not set"
        raise InputError(
            f"verifier.api_key_env: the environment variable {name} {problem}. Export the server's key in it."
        )
    return key


def read_choice(choice: dict[str, Any]) -> float | VerifierError:
    """Return the score at the first non-blank token after the reply's last tag."""
    if not (positions := (choice.get("logprobs") or {}).get("content")):
        return NO_LOGPROBS
    tokens = [position["token"] for position in positions]
    text, ends = "".join(tokens), list(accumulate(map(len, tokens)))
    tags = list(re.finditer(rf"({TAG})\s*(?=\S)", text))
    # A reply that was cut off had not reached its verdict: a tag in its analysis is a quotation.
    if choice.get("finish_reason") == "length" and not text.lstrip().startswith(TAG):
        return VerifierError(
            "its reply was cut off before the score. Raise `verifier.analysis_tokens`, or set `verifier.prefill`"
        )
    if not tags:
        return VerifierError(
            f"its reply has no {TAG} tag with a letter. If the server allows it, set `verifier.prefill`"
        )
    index = bisect_right(ends, tags[-1].end())
    # Some tokenizers fuse the end of the tag with the letter, as in ">A".
    fused = text[ends[index] - len(tokens[index]) : tags[-1].end(1)]
    return score_at(positions[index], fused)


def read_analysis(choice: dict[str, Any]) -> str:
    return up_to_tag(choice["message"]["content"] or "")


def read_continuation(choice: dict[str, Any]) -> float | VerifierError:
    positions = (choice.get("logprobs") or {}).get("content")
    return score_at(positions[0], "") if positions else NO_LOGPROBS


def score_at(position: dict[str, Any], fused: str) -> float | VerifierError:
    """Return the score from the candidates for one token, each of which starts with `fused`."""
    if not (candidates := position.get("top_logprobs")):
        return VerifierError("its reply has no `top_logprobs`. The server must offer them")
    return expected_score(
        (each["token"].removeprefix(fused), each["logprob"])
        for each in candidates
        if each["token"].startswith(fused) and each["logprob"] is not None
    )
