"""Calls as tags, for any chat template: `<search>capital of Peru</search>`, answered by `<result>...</result>`."""

import json
import re
from dataclasses import dataclass
from itertools import groupby
from typing import Any

from whyrl.envs import Call, Message
from whyrl.envs.tools import Schema
from whyrl.trainer.rollout import reasoning
from whyrl.trainer.rollout.tool_calls.format import unreadable, with_manual
from whyrl.trainer.rollout.tool_calls.values import checked


@dataclass
class Tags:
    """A tool that takes one text has it between the tags as it is. Any other has a JSON object there."""

    tools: list[Schema]
    name: str = "tags"

    @property
    def template_options(self) -> dict[str, Any]:
        return {}

    def present(self, messages: list[Message]) -> list[Message]:
        shown = []
        for is_result, run in groupby(messages, key=lambda message: message["role"] == "tool"):
            if is_result:
                shown.append({"role": "user", "content": "\n".join(f"<result>{m['content']}</result>" for m in run)})
            else:
                shown += [{"role": m["role"], "content": m.get("written") or self.write(m)} for m in run]
        return with_manual(shown, self.manual())

    def manual(self) -> str:
        lines = ["To use a tool, write its tags and end your turn."]
        for tool in (schema["function"] for schema in self.tools):
            arguments = tool["parameters"]["properties"]
            shape = {key: about.get("enum") or about.get("type", "any") for key, about in arguments.items()}
            inside = self.lone_text(tool["name"]) or json.dumps(shape)
            notes = [f"{key}: {about['description']}" for key, about in arguments.items() if "description" in about]
            lines.append(" ".join([f"<{tool['name']}>{inside}</{tool['name']}>", tool["description"], *notes]).strip())
        return "\n".join(lines)

    def write(self, message: Message) -> str:
        parts = [message["content"]] if message["content"] else []
        for call in (call["function"] for call in message.get("tool_calls", ())):
            name, arguments = call["name"], call["arguments"]
            is_lone = list(arguments) == [self.lone_text(name)]
            parts.append(f"<{name}>{next(iter(arguments.values())) if is_lone else json.dumps(arguments)}</{name}>")
        return "\n".join(parts)

    def parse(self, written: str, finished: bool = True) -> tuple[str, list[Call]]:
        thought, reply = reasoning.set_apart(written)  # a call that is only thought about is not made
        names = "|".join(re.escape(schema["function"]["name"]) for schema in self.tools)
        calls: list[Call] = []

        def take(tag: re.Match[str]) -> str:
            calls.append(self.read(*tag.groups()))
            return tag[0] if calls[-1].error and finished else ""

        reply = re.sub(rf"<({names})>(.*?)(</\1>|\Z)", take, reply, flags=re.DOTALL)
        return (thought + reply).strip(), calls

    def read(self, name: str, inside: str, closing: str) -> Call:
        if not closing:
            return unreadable(f"close the call with </{name}>")
        if key := self.lone_text(name):
            return Call(name, {key: inside.strip()})
        try:
            arguments = json.loads(inside.strip() or "{}", strict=False)
        except (ValueError, RecursionError):
            arguments = None
        if not isinstance(arguments, dict):
            return unreadable(f"write a JSON object between the {name} tags")
        try:
            return Call(name, checked(arguments))
        except ValueError as error:
            return unreadable(str(error))

    def lone_text(self, name: str) -> str | None:
        """The name of the tool's only argument, if that is text."""
        for tool in (schema["function"] for schema in self.tools if schema["function"]["name"] == name):
            arguments = tool["parameters"]["properties"]
            if [about.get("type") for about in arguments.values()] == ["string"]:
                return next(iter(arguments))
        return None
