"""Parse one cell of a data set: a conversation, tools, or a reference answer. Callers add the place to any error."""

import ast
import json
import math
import re
from decimal import Decimal
from typing import Any

from whyrl.errors import InputError

Message = dict[str, Any]  # A message has `role` and `content`, and tool calls as in OpenAI's API.

ROLES = {"human": "user", "gpt": "assistant", "model": "assistant", "bot": "assistant", "observation": "tool"} | {
    role: role for role in ("system", "developer", "user", "assistant", "tool")
}
ENCODED_CHAT = re.compile(r"""\s*\[\s*\{\s*["'](role|content|from|value)["']\s*:""")
GSM8K_ANSWER = re.compile(r"####([^\n]*)\Z")
BRACES = re.compile(r"\\(?:boxed|fbox)\s*\{|\\.|[{}]", re.DOTALL)

ENCODED_COLLECTION = re.compile(r"""\s*(?:[\[{]\s*["']|(?:\[\s*\]|\{\s*\})\s*$)""")
QUOTED = re.compile(r"""'(?:[^'\\]|\\.)*+'|"(?:[^"\\]|\\.)*+\"""")


def as_text(cell: Any) -> str:
    """Return a plain value as text, which is empty for a missing one. A number is written out, and 7.0 becomes 7."""
    if cell is None or (isinstance(cell, float) and math.isnan(cell)):
        return ""
    if isinstance(cell, dict | list | bytes):
        raise InputError(f"holds a {type(cell).__name__}. Give text or a number")
    if isinstance(cell, float):
        return format(Decimal(repr(cell)), "f").removesuffix(".0")
    # JSON can spell half a surrogate pair, which no tokenizer takes.
    return str(cell).encode(errors="replace").decode()


def is_conversation(cell: Any) -> bool:
    if isinstance(cell, list):
        return any(isinstance(turn, dict) and ("role" in turn or "from" in turn) for turn in cell)
    return isinstance(cell, str) and bool(ENCODED_CHAT.match(cell))


def without_nulls(cell: Any) -> Any:
    """Return messages or tools from Arrow without the null fields that it adds from other rows."""
    if isinstance(cell, list):
        return list(map(without_nulls, cell))
    if not isinstance(cell, dict):
        return cell
    return {key: without_nulls(value) for key, value in cell.items() if value is not None}


def as_prompt(cell: Any) -> str | list[Message]:
    if isinstance(cell, str) and ENCODED_CHAT.match(cell):
        cell = _decode_chat(cell)
    prompt = [_message(turn) for turn in cell] if isinstance(cell, list) else as_text(cell)
    if not (prompt.strip() if isinstance(prompt, str) else any(message["content"].strip() for message in prompt)):
        raise InputError("is empty. Fill it in, or remove the row")
    return prompt


def as_messages(cell: Any, role: str) -> list[Message]:
    """Return a cell as a conversation. Plain text becomes one message from `role`."""
    prompt = as_prompt(cell)
    return [{"role": role, "content": prompt}] if isinstance(prompt, str) else prompt


def _decode_chat(text: str) -> Any:
    try:
        return json.loads(text, strict=False)
    except (ValueError, RecursionError):
        pass
    try:
        # pandas writes a list of messages to CSV as Python would print it, and an array without the commas.
        return ast.literal_eval(text.strip().replace("}\n {", "}, {"))
    except (ValueError, TypeError, SyntaxError, RecursionError, MemoryError):
        raise InputError("starts like a list of messages, but is not valid JSON. Fix it") from None


def _message(turn: Any) -> Message:
    turn = _from_json(turn)
    if isinstance(turn, dict) and (turn.get("tool_calls") or turn.keys() <= {"role", "name", "tool_call_id"}):
        turn = {"content": ""} | turn
    if not isinstance(turn, dict) or not ({"role", "content"} <= turn.keys() or {"from", "value"} <= turn.keys()):
        raise InputError('has an entry that is not a message. Write each as {"role": "user", "content": "..."}')
    role, content = str(turn.get("role", turn.get("from"))), turn.get("content", turn.get("value"))
    if role.lower() not in ROLES:
        raise InputError(f"has the role `{role[:40]}`. Use system, user, assistant or tool")
    if isinstance(content, list):
        if not all(isinstance(part, dict) and part.get("type") == "text" for part in content):
            raise InputError("has a message that is not all text. Remove images and other parts")
        content = "".join(as_text(part.get("text")) for part in content)
    message: Message = {"role": ROLES[role.lower()], "content": as_text(content)}
    if calls := _from_json(turn.get("tool_calls")):
        message["tool_calls"] = _tool_calls([calls] if isinstance(calls, dict) else calls)
    if message["role"] == "tool":
        message |= {key: turn[key] for key in ("tool_call_id", "name", "error") if turn.get(key)}
    return message


def _from_json(cell: Any) -> Any:
    """Return what a text spells in JSON, as data sets store objects whose fields vary. Any other cell stays."""
    try:
        return json.loads(cell, strict=False) if isinstance(cell, str) else cell
    except (ValueError, RecursionError):
        return cell


def _tool_calls(cell: Any) -> list[dict[str, Any]]:
    """Normalise tool calls. OpenAI's API has the arguments as JSON text, but chat templates want the object."""
    calls: list[dict[str, Any]] = []
    try:
        for call in map(_from_json, cell):
            function = _from_json(call.get("function", call))
            arguments = function.get("arguments") or {}
            arguments = json.loads(arguments) if isinstance(arguments, str) else arguments
            named = {"name": str(function["name"]), "arguments": {**arguments}}
            calls.append({"id": call.get("id") or f"call{len(calls):05d}", "type": "function", "function": named})
    except (AttributeError, KeyError, TypeError, ValueError, RecursionError):
        raise InputError(
            'has `tool_calls` that cannot be read. Write each as {"function": {"name": "...", "arguments": {...}}}'
        ) from None
    return calls


def as_schemas(cell: Any) -> list[dict[str, Any]]:
    """Return a cell's tool schemas in the form that chat templates take."""
    try:
        tools = map(_from_json, _from_json(cell) or [])
        return [{"type": "function", "function": _function(tool.get("function", tool))} for tool in tools]
    except (AttributeError, KeyError, TypeError, ValueError, RecursionError):
        raise InputError("is not a list of tools. Give each as a JSON schema with a `name`") from None


def _function(tool: dict[str, Any]) -> dict[str, Any]:
    parameters: dict[str, Any] = {"type": "object", "properties": {}} | (_from_json(tool.get("parameters")) or {})
    properties = parameters["properties"] or {}
    parameters["properties"] = {name: kind for name, kind in properties.items() if kind is not None}
    return {"name": tool["name"], "description": tool.get("description") or "", "parameters": parameters}


def as_answer(cell: Any) -> str:
    """Return the reference answer: what follows GSM8K's `####`, or the last box, or else the whole cell."""
    if isinstance(cell, list):
        return ", ".join(map(as_answer, cell))
    text = as_text(cell).strip()
    if marked := GSM8K_ANSWER.search(text):
        text = marked[1]
    text = (_last_box(text) or text).strip()
    return re.sub(r"\A(-?\d+)\.0+\Z", r"\1", text)


def marks_answer(text: str) -> bool:
    return bool(_last_box(text) or re.search(r"####[ \t]*[-\d]\S*\s*\Z|</answer>\s*\Z", text))


def _last_box(text: str) -> str:
    found = ""
    opened: list[re.Match[str]] = []
    for token in BRACES.finditer(text):
        if token[0] == "{" or len(token[0]) > 2:
            opened.append(token)
        elif token[0] == "}" and opened and (start := opened.pop())[0] != "{":
            found = text[start.end() : token.start()]
    # MATH has a few boxes without braces: `\boxed 5`.
    return found or "".join(re.findall(r"\\boxed +([^\s${}]+)", text)[-1:])


def decode_cell(cell: Any) -> Any:
    """Parse a list or an object in text, as JSON, Python or NumPy write it. Return any other cell unchanged."""
    if not isinstance(cell, str) or not ENCODED_COLLECTION.match(cell):
        return cell
    try:
        return json.loads(cell, strict=False)
    except (ValueError, RecursionError):
        pass
    try:
        if re.fullmatch(r"\[[\s,]*\]", QUOTED.sub("", cell).strip()):
            return [ast.literal_eval(item) for item in QUOTED.findall(cell)]
        return ast.literal_eval(re.sub(r"array\((\[.*?\]),\s*dtype=object\)", r"\1", cell.strip(), flags=re.DOTALL))
    except (ValueError, TypeError, SyntaxError, RecursionError, MemoryError):
        raise InputError('starts like a list, but cannot be read. Write it as JSON: ["one", "another"]') from None
