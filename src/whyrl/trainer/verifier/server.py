"""A verifier behind `/chat/completions`. Only fields that OpenAI and vLLM both document are sent."""

import json
import os
import re
import textwrap
import time
from bisect import bisect_right
from collections.abc import Sequence
from functools import partial
from itertools import accumulate
from multiprocessing.pool import ThreadPool
from typing import Any

import httpx

from whyrl.errors import InputError
from whyrl.recipe.schema import VerifierConfig
from whyrl.trainer.verifier.prompt import TAG, TOP, Question, VerifierError, expected_score

ATTEMPTS = 4
FIRST_PAUSE, LONGEST_PAUSE = 1.0, 30.0  # seconds. Each pause is twice the last, unless the server asks for another
TRANSIENT = (408, 409, 429, 500, 502, 503, 504)
OUTAGE = 8  # questions in a row that used up their attempts. The rest of their batch is then not sent
SCORE_TOKENS = 24  # beyond the analysis
MAX_REPLY_BYTES = 2**27  # with its twenty candidates, a token takes about 2 kB


class Transient(Exception):
    """A failure that another attempt may not meet."""

    def __init__(self, reason: str, pause: float = 0.0) -> None:
        self.reason, self.pause = reason, pause


class ServerScorer:
    def __init__(self, settings: VerifierConfig) -> None:
        self.settings, self.key = settings, read_key(settings.api_key_env)
        self.url = settings.url.rstrip("/").removesuffix("/chat/completions") + "/chat/completions"
        self.failures = 0  # in a row

    def load(self) -> None:
        """The weights are the server's."""

    def fits(self, prompt: str) -> bool:
        return True  # only the server knows. It refuses a prompt that does not, and that is a fault

    def score(self, questions: Sequence[Question]) -> list[float | VerifierError]:
        self.failures = 0
        headers = {"Authorization": f"Bearer {self.key}"} if self.key else {}
        limits = httpx.Limits(max_connections=None)
        try:
            client = httpx.Client(headers=headers, timeout=self.settings.timeout, limits=limits)
        except (OSError, ValueError, ImportError) as error:
            return [VerifierError(f"the proxy or TLS settings are unusable ({type(error).__name__})")] * len(questions)
        # Its threads are daemons, unlike an executor's, so Ctrl-C does not wait for the replies.
        with client, ThreadPool(max(1, min(self.settings.concurrency, len(questions)))) as pool:
            return pool.map(partial(self.ask, client), questions, chunksize=1)

    def ask(self, client: httpx.Client, question: Question) -> float | VerifierError:
        if self.failures >= OUTAGE:
            return VerifierError(f"the server failed on {OUTAGE} questions in a row, so this one was not sent")
        for attempt in range(ATTEMPTS):
            try:
                score = self.post(client, question)
            except Transient as failure:
                reason = failure.reason
                if attempt + 1 < ATTEMPTS:
                    time.sleep(min(LONGEST_PAUSE, failure.pause or FIRST_PAUSE * 2**attempt))
            else:
                self.failures = 0
                return score
        self.failures += 1
        return VerifierError(f"after {ATTEMPTS} attempts, {reason}")

    def post(self, client: httpx.Client, question: Question) -> float | VerifierError:
        request = {
            "model": self.settings.name,
            "messages": [{"role": "user", "content": question.prompt}],
            "max_completion_tokens": self.settings.analysis_tokens + SCORE_TOKENS,
            "temperature": 1.0,
            "seed": question.seed % 2**31,
            "logprobs": True,
            "top_logprobs": TOP,
        }
        body, deadline = bytearray(), time.monotonic() + self.settings.timeout
        try:
            with client.stream("POST", self.url, json=request) as reply:
                for piece in reply.iter_bytes():
                    body += piece
                    if time.monotonic() > deadline:  # httpx times each read, so a trickle would never end
                        raise httpx.ReadTimeout("")
                    if len(body) > MAX_REPLY_BYTES:
                        return VerifierError(f"its reply is over {MAX_REPLY_BYTES:,} bytes")
        except httpx.TimeoutException:
            raise Transient(f"no reply came in {self.settings.timeout:g} seconds") from None
        except (httpx.HTTPError, OSError) as error:
            raise Transient(f"the connection failed: {self.quoted(str(error) or type(error).__name__)}") from None
        except (httpx.InvalidURL, UnicodeError):
            return VerifierError("`verifier.url` is not a valid address")
        if not reply.is_success:
            reason = f"the server answered HTTP {reply.status_code}: {self.quoted(body.decode(errors='replace'))}"
            if reply.status_code not in TRANSIENT:
                return VerifierError(reason)
            asked = reply.headers.get("retry-after", "")
            raise Transient(reason, float(asked) if asked.isdecimal() else 0.0)
        try:
            return read_choice(json.loads(body)["choices"][0])
        except (ValueError, LookupError, TypeError, AttributeError, RecursionError, OverflowError):
            return VerifierError(f"its reply is not a chat completion: {self.quoted(body.decode(errors='replace'))}")

    def quoted(self, text: str) -> str:
        """A server may repeat the key in its complaint, and complaints are stored with the run."""
        text = text.replace(self.key, "[key]") if self.key else text
        return textwrap.shorten(text[:2000], 300, placeholder=" ...")


def read_key(variable: str) -> str:
    key = os.environ.get(variable, "").strip() if variable else ""
    if variable and not (key and key.isascii() and key.isprintable()):
        name = f"`{variable}`" if variable.isupper() else "that it names"  # anything else may be the key itself
        trouble = "holds characters that no key has" if key else "is not set"
        raise InputError(
            f"verifier.api_key_env: the environment variable {name} {trouble}. Export the server's key in it."
        )
    return key


def read_choice(choice: dict[str, Any]) -> float | VerifierError:
    """The score at the first token that writes anything after the reply's last tag."""
    if not (positions := (choice.get("logprobs") or {}).get("content")):
        return VerifierError(
            "its reply has no log-probs. The server and the model must offer `logprobs` and `top_logprobs`"
        )
    tokens = [position["token"] for position in positions]
    text, ends = "".join(tokens), list(accumulate(map(len, tokens)))
    tags = list(re.finditer(rf"({TAG})\s*(?=\S)", text))
    # A reply that was cut off had not reached its verdict: a tag in its analysis is a quotation.
    if choice.get("finish_reason") == "length" and not text.lstrip().startswith(TAG):
        return VerifierError("its reply was cut off before the score. Raise `verifier.analysis_tokens`")
    if not tags:
        return VerifierError(f"its reply has no {TAG} tag with a letter")
    at = bisect_right(ends, tags[-1].end())
    # Some tokenizers fuse the end of the tag with the letter, as in ">A".
    fused = text[ends[at] - len(tokens[at]) : tags[-1].end(1)]
    if not (candidates := positions[at].get("top_logprobs")):
        return VerifierError("its reply has no `top_logprobs`. The server must offer them")
    return expected_score(
        (each["token"].removeprefix(fused), each["logprob"])
        for each in candidates
        if each["token"].startswith(fused) and each["logprob"] is not None
    )
