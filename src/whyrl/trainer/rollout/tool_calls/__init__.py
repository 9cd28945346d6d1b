"""How a model spells its tool calls: in its template's own format where it has one, and in tags otherwise."""

from dataclasses import replace
from typing import TYPE_CHECKING

from whyrl.envs.tools import Schema
from whyrl.errors import InputError
from whyrl.trainer.rollout.tool_calls.format import CallFormat
from whyrl.trainer.rollout.tool_calls.tags import Tags

if TYPE_CHECKING:
    from whyrl.trainer.rollout.chat import Chat


def call_format(chat: "Chat", tools: list[Schema]) -> CallFormat:
    """`chat` has no tools yet."""
    if isinstance(chat.native, str):
        return Tags(tools, f"tags, since {chat.native}")
    native = replace(chat.native, tools=tools)
    try:
        native.render([], True)
    except InputError as error:  # templates that retype a schema know only some of JSON Schema
        return Tags(tools, f"tags, since the chat template cannot describe these tools ({error})")
    return native
