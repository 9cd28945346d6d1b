"""Write a reply as OpenAI's API does, whole or as server-sent events."""

import json
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

from whyrl.envs.endpoint.request import ChatRequest, Refusal
from whyrl.envs.fields import Message

MODEL = "policy"


@dataclass(frozen=True)
class Choice:
    message: Message
    finish_reason: str = "stop"
    length: int = 0  # in tokens
    logprobs: list[tuple[str, float]] = field(default_factory=list)  # These are given only on request.


@dataclass(frozen=True)
class Reply:
    choices: list[Choice]
    prompt_tokens: int = 0


def completion_body(request: ChatRequest, reply: Reply) -> dict[str, Any]:
    choices = [
        {
            "index": index,
            "message": message_body(choice.message),
            "logprobs": logprobs_body(choice) if request.logprobs else None,
            "finish_reason": choice.finish_reason,
        }
        for index, choice in enumerate(reply.choices)
    ]
    return envelope(request, "chat.completion") | {"choices": choices, "usage": usage_body(reply)}


def events(request: ChatRequest, reply: Reply) -> Iterator[str]:
    """Yield the events of a stream. The reply is already complete, so each choice's text is one chunk."""
    chunks: list[dict[str, Any]] = []
    for index, choice in enumerate(reply.choices):
        delta = message_body(choice.message)
        for number, call in enumerate(delta.get("tool_calls", ())):
            call["index"] = number
        logprobs = logprobs_body(choice) if request.logprobs else None
        parts: list[dict[str, Any]] = [{"delta": {"role": delta.pop("role")}}, {"delta": delta, "logprobs": logprobs}]
        parts.append({"delta": {}, "finish_reason": choice.finish_reason})
        chunks += [{"choices": [{"index": index, "finish_reason": None, **part}]} for part in parts]
    if request.streams_usage:
        chunks.append({"choices": [], "usage": usage_body(reply)})
    for chunk in chunks:
        yield f"data: {json.dumps(envelope(request, 'chat.completion.chunk') | chunk)}\n\n"
    yield "data: [DONE]\n\n"


def envelope(request: ChatRequest, kind: str) -> dict[str, Any]:
    """Return the fields around the choices. None depends on the clock, since an agent may show them to the model."""
    return {"id": f"chatcmpl-{request.digest[:24]}", "object": kind, "created": 0, "model": MODEL}


def message_body(message: Message) -> dict[str, Any]:
    calls = [
        call | {"function": call["function"] | {"arguments": json.dumps(call["function"]["arguments"])}}
        for call in message.get("tool_calls", ())
    ]
    if calls:
        return {"role": "assistant", "content": message["content"] or None, "tool_calls": calls}
    return {"role": "assistant", "content": message["content"]}


def logprobs_body(choice: Choice) -> dict[str, Any]:
    tokens = [
        {"token": text, "logprob": logprob, "bytes": list(text.encode()), "top_logprobs": []}
        for text, logprob in choice.logprobs
    ]
    return {"content": tokens}


def usage_body(reply: Reply) -> dict[str, int]:
    read, written = reply.prompt_tokens, sum(choice.length for choice in reply.choices)
    return {"prompt_tokens": read, "completion_tokens": written, "total_tokens": read + written}


def error_body(refusal: Refusal) -> dict[str, Any]:
    return {
        "error": {
            "message": str(refusal),
            "type": "invalid_request_error",
            "code": refusal.code,
            "param": refusal.param,
        }
    }
