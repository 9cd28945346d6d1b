"""Calls as tags, for any chat template: `<search>capital of Peru</search>`, answered by `<result>...</result>`."""

import json
import re
from dataclasses import dataclass
from itertools import groupby
from typing import Any, ClassVar

from whyrl.envs import Call, Message
from whyrl.envs.tools import Schema
from whyrl.trainer.rollout import reasoning
from whyrl.trainer.rollout.tool_calls.format import invalid_call, with_instructions
from whyrl.trainer.rollout.tool_calls.values import validate_arguments


@dataclass
class TagFormat:
    """A tool with one text argument has it between the tags as it is. Any other has a JSON object there."""

    tools: list[Schema]
    name: str = "tags"
    template_options: ClassVar[dict[str, Any]] = {}

    def format_messages(self, messages: list[Message]) -> list[Message]:
        formatted = []
        for is_result, run in groupby(messages, key=lambda message: message["role"] == "tool"):
            if is_result:
                formatted.append(
                    {"role": "user", "content": "\n".join(f"<result>{m['content']}</result>" for m in run)}
                )
            else:
                formatted += [{"role": m["role"], "content": m.get("written") or self.write(m)} for m in run]
        return with_instructions(formatted, self.instructions())

    def instructions(self) -> str:
        lines = ["To use a tool, write its tags and end your turn."]
        for tool in (schema["function"] for schema in self.tools):
            arguments = tool["parameters"]["properties"]
            shape = {key: spec.get("enum") or spec.get("type", "any") for key, spec in arguments.items()}
            inside = self.sole_text_argument(tool["name"]) or json.dumps(shape)
            notes = [f"{key}: {spec['description']}" for key, spec in arguments.items() if "description" in spec]
            lines.append(" ".join([f"<{tool['name']}>{inside}</{tool['name']}>", tool["description"], *notes]).strip())
        return "\n".join(lines)

    def write(self, message: Message) -> str:
        parts = [message["content"]] if message["content"] else []
        for call in (call["function"] for call in message.get("tool_calls", ())):
            name, arguments = call["name"], call["arguments"]
            is_lone = list(arguments) == [self.sole_text_argument(name)]
            parts.append(f"<{name}>{next(iter(arguments.values())) if is_lone else json.dumps(arguments)}</{name}>")
        return "\n".join(parts)

    def parse(self, written: str, finished: bool = True) -> tuple[str, list[Call]]:
        thought, reply = reasoning.split_after_reasoning(written)  # a call that is only thought about is not made
        names = "|".join(re.escape(schema["function"]["name"]) for schema in self.tools)
        calls: list[Call] = []

        def take(tag: re.Match[str]) -> str:
            calls.append(self.read(*tag.groups()))
            return tag[0] if calls[-1].error and finished else ""

        reply = re.sub(rf"<({names})>(.*?)(</\1>|\Z)", take, reply, flags=re.DOTALL)
        return (thought + reply).strip(), calls

    def read(self, name: str, inside: str, closing: str) -> Call:
        if not closing:
            return invalid_call(f"close the call with </{name}>")
        if key := self.sole_text_argument(name):
            return Call(name, {key: inside.strip()})
        try:
            arguments = json.loads(inside.strip() or "{}", strict=False)
        except (ValueError, RecursionError):
            arguments = None
        if not isinstance(arguments, dict):
            return invalid_call(f"write a JSON object between the {name} tags")
        try:
            return Call(name, validate_arguments(arguments))
        except ValueError as error:
            return invalid_call(str(error))

    def sole_text_argument(self, name: str) -> str | None:
        """Return the name of the tool's only argument, if that is text."""
        for tool in (schema["function"] for schema in self.tools if schema["function"]["name"] == name):
            arguments = tool["parameters"]["properties"]
            if [spec.get("type") for spec in arguments.values()] == ["string"]:
                return next(iter(arguments))
        return None
