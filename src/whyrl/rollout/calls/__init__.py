"""How a model spells its tool calls: in its template's own format where it has one, and in tags otherwise."""

from typing import TYPE_CHECKING

from whyrl.envs.tools import Schema
from whyrl.rollout.calls.format import CallFormat
from whyrl.rollout.calls.tags import Tags

if TYPE_CHECKING:
    from whyrl.rollout.chat import Chat


def call_format(chat: "Chat", tools: list[Schema]) -> CallFormat:
    """`chat` has no tools yet."""
    return Tags(tools)
