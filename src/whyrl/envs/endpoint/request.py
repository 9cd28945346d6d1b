"""Read the body of a chat completion request, and refuse what a policy in training cannot honour."""

import hashlib
import json
from dataclasses import dataclass
from typing import Annotated, Any

from pydantic import BaseModel, Field, ValidationError

from whyrl.envs.fields import Message, as_messages, as_schemas
from whyrl.errors import InputError

# The recipe decides the sampling distribution, since the trainer must compute the same one.
SAMPLING = (
    *("temperature", "top_p", "top_k", "min_p", "reasoning_effort", "verbosity"),
    *("frequency_penalty", "presence_penalty", "repetition_penalty"),
)
# These do not change a reply. `seed` only tells otherwise identical calls apart.
HARMLESS = (
    *("model", "seed", "user", "metadata", "store", "service_tier", "safety_identifier", "prediction"),
    *("prompt_cache_key", "prompt_cache_retention"),
)
CONSTRAINS = "constrains sampling, so the tokens would not be the policy's own."
# Each parameter has the values that ask for nothing, and the reason why any other is refused.
REFUSED: dict[str, tuple[tuple[Any, ...], str]] = {
    "response_format": (({"type": "text"},), f"{CONSTRAINS} Ask for the format in the prompt, and reward it."),
    "tool_choice": (("auto", "none"), f'{CONSTRAINS} Use "auto" or "none".'),
    "logit_bias": (({},), f"{CONSTRAINS} Remove it."),
    "top_logprobs": ((0,), "is not recorded. `logprobs=True` gives the log-prob of each sampled token."),
    "modalities": ((["text"],), "must be text alone."),
    "functions": (([],), "is the old form of `tools`. Use `tools`."),
}


class Refusal(Exception):
    """A call gets this error instead of a reply. The `openai` client raises it as a `BadRequestError`."""

    def __init__(self, message: str, code: str = "invalid_request", param: str | None = None) -> None:
        super().__init__(message)
        self.code, self.param = code, param


class StreamOptions(BaseModel):
    include_usage: bool | None = None


class Parameters(BaseModel):
    messages: list[dict[str, Any]] = Field(min_length=1)
    tools: list[dict[str, Any]] = []
    parallel_tool_calls: bool = True
    n: int = Field(1, ge=1)
    stop: list[Annotated[str, Field(min_length=1)]] | str = []
    max_tokens: int | None = Field(None, ge=1)
    max_completion_tokens: int | None = Field(None, ge=1)
    logprobs: bool = False
    stream: bool = False
    stream_options: StreamOptions = StreamOptions()


@dataclass(frozen=True)
class ChatRequest:
    messages: list[Message]
    tools: list[dict[str, Any]]
    max_calls: int | None  # A reply may have this many tool calls.
    n: int
    stop: tuple[str, ...]
    max_tokens: int | None
    logprobs: bool
    stream: bool
    streams_usage: bool
    ignored: tuple[str, ...]  # These are the sampling parameters that it set.
    digest: str  # A retry has the same one.


def read_request(data: bytes) -> ChatRequest:
    try:
        body = {key: value for key, value in json.loads(data).items() if value is not None}
        given = Parameters.model_validate(body)
    except ValidationError as error:
        first = error.errors()[0]
        raise Refusal(f"`{first['loc'][0]}`: {first['msg']}.", param=str(first["loc"][0])) from None
    except (ValueError, AttributeError, RecursionError):
        raise Refusal("The body is not a JSON object.") from None
    for key, value in body.items():
        if key in REFUSED and value not in REFUSED[key][0]:
            raise Refusal(f"`{key}` {REFUSED[key][1]}", "unsupported_value", key)
        if key not in (*Parameters.model_fields, *REFUSED, *SAMPLING, *HARMLESS):
            raise Refusal(f"whyrl's endpoint does not support `{key:.60}`. Remove it.", "unsupported_parameter", key)
    tools = read_tools(given.tools)
    is_strict = any(isinstance(each := tool.get("function"), dict) and each.get("strict") for tool in given.tools)
    return ChatRequest(
        messages=read_messages(given.messages),
        tools=tools,
        max_calls=0 if body.get("tool_choice") == "none" else None if given.parallel_tool_calls else 1,
        n=given.n,
        stop=tuple(filter(None, [given.stop] if isinstance(given.stop, str) else given.stop)),
        max_tokens=given.max_completion_tokens or given.max_tokens,
        logprobs=given.logprobs,
        stream=given.stream,
        streams_usage=bool(given.stream_options.include_usage),
        ignored=tuple(key for key in SAMPLING if key in body) + ("strict",) * is_strict,
        digest=hashlib.sha256(json.dumps(body, sort_keys=True).encode()).hexdigest(),
    )


def read_messages(given: list[dict[str, Any]]) -> list[Message]:
    try:
        # A data set's conversation may not be blank, but an agent's may, so it is read with one more message.
        messages = as_messages([*({"content": ""} | each for each in given), {"role": "user", "content": "."}], "user")
    except InputError as error:
        raise Refusal(f"`messages` {error}.", param="messages") from None
    return [each | {"role": "system"} if each["role"] == "developer" else each for each in messages[:-1]]


def read_tools(given: list[dict[str, Any]]) -> list[dict[str, Any]]:
    if any(tool.get("type", "function") != "function" for tool in given):
        raise Refusal("`tools` may hold only functions.", "unsupported_value", "tools")
    try:
        tools = as_schemas(given)
    except InputError as error:
        raise Refusal(f"`tools` {error}.", param="tools") from None
    for function in (tool["function"] for tool in tools):
        is_named = isinstance(function["name"], str) and function["name"] and isinstance(function["description"], str)
        if not is_named or not all(isinstance(each, dict) for each in function["parameters"]["properties"].values()):
            raise Refusal("Each of `tools` needs a name, and a JSON schema for each argument.", param="tools")
    return tools
