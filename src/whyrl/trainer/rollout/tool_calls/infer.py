"""Inferring a template's tool-call format: render test calls, derive a parser, and verify it on harder ones."""

from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace
from typing import Any

from whyrl.envs import Call, Message
from whyrl.envs.tools import Schema
from whyrl.errors import InputError
from whyrl.trainer.rollout import reasoning
from whyrl.trainer.rollout.chat_template import ChatTemplate
from whyrl.trainer.rollout.tool_calls.format import CallFormat
from whyrl.trainer.rollout.tool_calls.native import NativeFormat
from whyrl.trainer.rollout.tool_calls.parsers import BlockParser, CallParser, HarmonyParser, ResponseTemplateParser
from whyrl.trainer.rollout.tool_calls.syntax import ARGUMENTS, SYNTAXES, TOOL, between
from whyrl.trainer.rollout.tool_calls.tags import TagFormat
from whyrl.trainer.rollout.tool_calls.values import Cursor

HARD_ARGUMENTS = {
    "key_a": ' it\'s "quoted",\n  <b>a & b</b> \\n {x: [1]} (é)\n',
    "key_b": -3,
    "digits": "42",
    "share": 0.5,
    "flag": True,
    "list": [1, "two's", [False]],
    "table": {"inner": {"text": 'a "b"', "items": []}},
}
JSON_TYPE_NAMES = {str: "string", int: "integer", float: "number", bool: "boolean", list: "array", dict: "object"}
PROPERTIES = {
    key: {"type": JSON_TYPE_NAMES[type(value)], "description": "Any."} for key, value in HARD_ARGUMENTS.items()
}
PARAMETERS = {"type": "object", "properties": PROPERTIES, "required": []}
TOOLS = [{"type": "function", "function": {"name": TOOL, "description": "probe_about", "parameters": PARAMETERS}}]
WORDS, THOUGHT = "probe_words", "probe_thought"
RESULT = {"role": "tool", "content": "probe_result"}


def choose_format(native: NativeFormat | str, tools: list[Schema]) -> CallFormat:
    """Return the format for these tools, given the result of `infer_tool_format`."""
    if isinstance(native, str):
        return TagFormat(tools, f"tags, since {native}")
    native = replace(native, tools=tools)
    try:
        native.render([], True)
    except InputError as error:  # templates that retype a schema know only some of JSON Schema
        return TagFormat(tools, f"tags, since the chat template cannot describe these tools ({error})")
    return native


def infer_tool_format(chat: ChatTemplate) -> NativeFormat | str:
    """Return the template's own format, or the reason why it has none that can be used."""
    if "tool_calls" not in (chat.template or ""):
        return "the chat template writes no calls"
    try:
        return choose_parser(detect_template_quirks(detect_stop_token(detect_argument_style(chat))))
    except (ValueError, InputError) as error:
        return f"the chat template's own format cannot be used: {error}"


def make_turn(*arguments: dict[str, Any], content: str = "") -> Message:
    calls = [{"function": {"name": TOOL, "arguments": each}} for each in arguments]
    return {"role": "assistant", "content": content} | ({"tool_calls": calls} if calls else {})


def try_render(native: NativeFormat, *messages: Message) -> str:
    """Return the prompt after these messages, or "" if the template rejects them."""
    try:
        return native.render(list(messages), True)
    except InputError:
        return ""


def detect_argument_style(chat: ChatTemplate) -> NativeFormat:
    for as_text in (False, True):
        native = NativeFormat(chat, TOOLS, arguments_as_text=as_text)
        if "probe_result" in try_render(native, make_turn(ARGUMENTS), RESULT).partition("value_a")[2]:
            return native
    raise ValueError("it does not show a call and its result")


def detect_stop_token(native: NativeFormat) -> NativeFormat:
    """Find the token at which the sampler must stop for a tool result. Not every checkpoint declares it."""
    chat = native.chat
    after = chat.encode(between(try_render(native, make_turn(ARGUMENTS), RESULT), "7531", "probe_result"))
    last = chat.encode(native.render([make_turn(ARGUMENTS)], False).rstrip())[-1]
    stops = [id for id in after if id in chat.stop_ids] or [id for id in after if id == last and chat.is_special(id)]
    if not stops:
        raise ValueError("no stop token ends a call")
    return replace(native, stop=stops[0])


def detect_template_quirks(native: NativeFormat) -> NativeFormat:
    call, thinking = make_turn(ARGUMENTS), make_turn(ARGUMENTS, content=f"<think>{THOUGHT}</think>")
    body = calls_text(native, ARGUMENTS)
    for key in ("reasoning_content", "thinking", "reasoning"):
        if THOUGHT in (text := replace(native, reasoning_key=key).turn_text(thinking)):
            opening, _, rest = text.partition(THOUGHT)
            native = replace(native, reasoning_key=key, reasoning_tags=(opening, rest.removesuffix(body)))
            break
    with_text = try_render(native, make_turn(ARGUMENTS, content=thinking["content"] + WORDS), RESULT)
    orphan = {"role": "tool", "content": "probe_orphan"}
    two_calls, histories = make_turn(ARGUMENTS, ARGUMENTS), ([make_turn(content=WORDS)], [call, RESULT])
    return replace(
        native,
        always_thinks=bool(reasoning.EMPTY.match(try_render(native, call, RESULT).removeprefix(native.header()))),
        allows_text_before_call="value_a" in with_text.partition(WORDS)[2],
        allows_parallel_calls=try_render(native, two_calls, RESULT, RESULT).count("value_a") == 2,
        allows_orphan_results=all("probe_orphan" in try_render(native, *before, orphan) for before in histories),
        example="" if "probe_about" in try_render(native) else example_call(native),
    )


def calls_text(native: NativeFormat, *arguments: dict[str, Any]) -> str:
    return reasoning.EMPTY.sub("", native.turn_text(make_turn(*arguments)))


def example_call(native: NativeFormat) -> str:
    return calls_text(native, {"argument": "value"}).replace(TOOL, "tool_name").strip()


def choose_parser(native: NativeFormat) -> NativeFormat:
    for name, parser in candidate_parsers(native):
        if round_trips(candidate := replace(native, name=f"the model's own ({name})", parser=parser)):
            return candidate
    raise ValueError("its calls do not read back as they were made")


def candidate_parsers(native: NativeFormat) -> Iterator[tuple[str, CallParser]]:
    one = calls_text(native, ARGUMENTS)
    if "<|channel|>" in one:
        yield "Harmony", HarmonyParser()
    for name, syntax_class in SYNTAXES.items():
        with suppress(ValueError):
            syntax, start = syntax_class.infer(one)
            syntax.read(cursor := Cursor(one, start), TOOLS)
            opening, closing, separator = one[:start], one[cursor.at :], None
            if native.allows_parallel_calls:
                two = calls_text(native, ARGUMENTS, ARGUMENTS)
                joint = two[cursor.at : len(two) - len(one) + start]
                separator = None if "".join(joint.split()) == "".join((closing + opening).split()) else joint
            yield name, BlockParser(syntax, opening, closing, separator)
    # Last, since these patterns bound neither their time nor what they overlook in a broken call.
    if getattr(native.chat.tokenizer, "response_template", None):
        stop = native.chat.decode([native.stop])
        yield "response template", ResponseTemplateParser(native.chat.tokenizer, native.header(), stop)


def round_trips(native: NativeFormat) -> bool:
    """Return whether calls parse back as they were made, text stays text, and reasoning stays reasoning."""

    def read(*arguments: dict[str, Any], content: str = "") -> tuple[str | None, str, list[Call]]:
        prompt = native.render([], True)
        completion = native.completion_text(make_turn(*arguments, content=content), prompt)
        text, calls = native.parse(reasoning.opened(prompt) + completion)
        return *reasoning.split(native.chat.strip_special_tokens(text, None)), calls

    cases: list[list[dict[str, Any]]] = [[HARD_ARGUMENTS], [{}]]
    if native.allows_parallel_calls:
        cases.append([HARD_ARGUMENTS, {}, ARGUMENTS])
    if any(read(*case)[1:] != ("", [Call(TOOL, arguments) for arguments in case]) for case in cases):
        return False
    if read(content=WORDS)[1:] != (WORDS, []):
        return False
    return read(ARGUMENTS, content=f"<think>{THOUGHT}</think>")[1:] == ("", [Call(TOOL, ARGUMENTS)])
