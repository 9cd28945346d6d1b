"""Bring logged conversations into OpenAI's layout. Nothing here refuses what a model wrote, however malformed."""

import json
from typing import Any

from whyrl.envs.fields import ROLES, Message, as_schemas, without_nulls
from whyrl.errors import InputError


def lookup(tree: Any, *keys: str) -> Any:
    """Return what nested objects hold under these keys, or None."""
    for key in keys:
        tree = tree.get(key) if isinstance(tree, dict) else None
    return tree


def objects_in(cell: Any) -> list[dict[str, Any]]:
    return [value for value in cell if isinstance(value, dict)] if isinstance(cell, list) else []


def to_tools(cell: Any) -> list[dict[str, Any]] | None:
    """Return the schemas of the tools on offer. A built-in tool, which has no name, is named by its type."""
    tools = [{"name": tool.get("type")} | tool for tool in objects_in(from_json(cell))]
    try:
        return as_schemas(tools) or None
    except InputError:
        return None


def from_json(cell: Any) -> Any:
    """Return the list or object that a text spells in JSON. Any other cell stays as it is."""
    try:
        return (
            json.loads(cell, strict=False) if isinstance(cell, str) and cell.lstrip().startswith(("[", "{")) else cell
        )
    except (ValueError, RecursionError):
        return cell


def to_text(content: Any) -> str:
    """Return the text of a message's content. A part that is not text, such as an image, is named in brackets."""
    if isinstance(content, list):
        return "".join(map(to_text, content))
    if not isinstance(content, dict):
        return "" if content is None else str(content)
    if isinstance(text := content.get("text"), str):
        return text
    return f"[{content['type']}]" if "type" in content else json.dumps(content, ensure_ascii=False, default=str)


def is_chat(cell: Any) -> bool:
    return isinstance(cell, list) and bool(cell) and isinstance(cell[0], dict)


def to_messages(turns: list[Any], role: str) -> list[Message]:
    """Return the turns as messages, with each tool result tied to its call. `role` is for turns that name none."""
    messages = [_to_message(turn if isinstance(turn, dict) else {"content": turn}, role) for turn in turns]
    waiting: list[dict[str, Any]] = []
    for index, message in enumerate(messages):
        if "tool_calls" in message:
            waiting = list(message["tool_calls"])
            for place, call in enumerate(waiting):
                call["id"] = call["id"] or f"call{index}-{place}"
        elif message["role"] == "tool" and waiting:
            # TRL gives its calls no ids, and answers them in order.
            call = next((call for call in waiting if call["id"] == message.get("tool_call_id")), waiting[0])
            waiting.remove(call)
            message.setdefault("tool_call_id", call["id"])
    return messages


def conversation_fields(opening: list[Message], replies: list[Message]) -> dict[str, Any]:
    """Return the completion, which is the model's last turn, and the whole transcript if it is an agent's."""
    own = [message for message in replies if message["role"] == "assistant"]
    fields: dict[str, Any] = {"completion": _written_text(own[-1]) if own else ""}
    if own and (len(replies) > 1 or "tool_calls" in own[0]):
        fields["messages"] = [*opening, *replies]
    return fields


def split_opening(messages: list[Message]) -> tuple[list[Message], list[Message]]:
    """Split a whole transcript before the model's first turn."""
    first = next((index for index, message in enumerate(messages) if message.get("role") == "assistant"), len(messages))
    return messages[:first], messages[first:]


def _written_text(message: Message) -> str:
    calls = (json.dumps(call["function"], ensure_ascii=False, default=str) for call in message.get("tool_calls", ()))
    return "\n".join(filter(None, [message["content"], *calls]))


def _to_message(turn: dict[str, Any], role: str) -> Message:
    role = ROLES.get(str(turn.get("role") or turn.get("from") or role).lower(), "user")
    content = to_text(turn.get("content", turn.get("value")))
    if reasoning := to_text(turn.get("reasoning_content") or turn.get("thinking")):
        content = f"<think>{reasoning}</think>{content}"
    message: Message = {"role": role, "content": content}
    if isinstance(calls := from_json(turn.get("tool_calls")), list) and calls:
        message["tool_calls"] = list(map(_to_call, calls))
    if role == "tool":
        message |= {key: str(turn[key]) for key in ("tool_call_id", "name", "error") if turn.get(key)}
    return message


def _to_call(cell: Any) -> dict[str, Any]:
    call = _to_object(cell, "arguments")
    function = _to_object(call.get("function") or call, "arguments")
    arguments = _to_object(given := function.get("arguments") or {}, "unparsed")
    if isinstance(given, dict):  # Parquet gives each call the arguments of all the others, as nulls.
        arguments = without_nulls(arguments)
    named = {"name": str(function.get("name") or ""), "arguments": arguments}
    return {"id": str(call.get("id") or ""), "type": "function", "function": named}


def _to_object(cell: Any, key: str) -> dict[str, Any]:
    """Return the object that a cell holds or spells in JSON. Anything else is kept whole under `key`."""
    value = from_json(cell)
    return value if isinstance(value, dict) else {key: cell}
