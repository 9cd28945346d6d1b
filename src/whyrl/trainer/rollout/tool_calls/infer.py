"""Learning a template's format: have it write calls, work out how to read them, and check that on harder ones."""

from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace
from typing import TYPE_CHECKING, Any

from whyrl.envs import Call, Message
from whyrl.errors import InputError
from whyrl.trainer.rollout import reasoning
from whyrl.trainer.rollout.tool_calls.native import Native
from whyrl.trainer.rollout.tool_calls.parsers import Blocks, Harmony, Reader, ResponseTemplateParser
from whyrl.trainer.rollout.tool_calls.syntax import ARGUMENTS, SHAPES, TOOL, between
from whyrl.trainer.rollout.tool_calls.values import Cursor

if TYPE_CHECKING:
    from whyrl.trainer.rollout.chat import Chat

HARD = {
    "key_a": ' it\'s "quoted",\n  <b>a & b</b> \\n {x: [1]} (é)\n',
    "key_b": -3,
    "digits": "42",
    "share": 0.5,
    "flag": True,
    "list": [1, "two's", [False]],
    "table": {"inner": {"text": 'a "b"', "items": []}},
}
KINDS = {str: "string", int: "integer", float: "number", bool: "boolean", list: "array", dict: "object"}
PROPERTIES = {key: {"type": KINDS[type(value)], "description": "Any."} for key, value in HARD.items()}
PARAMETERS = {"type": "object", "properties": PROPERTIES, "required": []}
TOOLS = [{"type": "function", "function": {"name": TOOL, "description": "probe_about", "parameters": PARAMETERS}}]
WORDS, THOUGHT = "probe_words", "probe_thought"
RESULT = {"role": "tool", "content": "probe_result"}


def infer_tool_format(chat: "Chat") -> Native | str:
    """The format of this chat's template, or why it has none that can be used."""
    if "tool_calls" not in (chat.template or ""):
        return "the chat template writes no calls"
    try:
        return with_reader(detect_template_quirks(with_stop(first_draft(chat))))
    except (ValueError, InputError) as error:
        return f"the chat template's own format cannot be used: {error}"


def turn(*arguments: dict[str, Any], content: str = "") -> Message:
    calls = [{"function": {"name": TOOL, "arguments": each}} for each in arguments]
    return {"role": "assistant", "content": content} | ({"tool_calls": calls} if calls else {})


def shown(native: Native, *messages: Message) -> str:
    """The prompt after these messages; empty if the template refuses them."""
    try:
        return native.render(list(messages), True)
    except InputError:
        return ""


def first_draft(chat: "Chat") -> Native:
    for as_text in (False, True):
        native = Native(chat, TOOLS, arguments_as_text=as_text)
        if "probe_result" in shown(native, turn(ARGUMENTS), RESULT).partition("value_a")[2]:
            return native
    raise ValueError("it does not show a call and its result")


def with_stop(native: Native) -> Native:
    """The sampler must stop where the result begins. Not every checkpoint declares that token."""
    chat = native.chat
    after = chat.encode(between(shown(native, turn(ARGUMENTS), RESULT), "7531", "probe_result"))
    last = chat.encode(native.render([turn(ARGUMENTS)], False).rstrip())[-1]
    stops = [id for id in after if id in chat.stop_ids] or [id for id in after if id == last and chat.is_special(id)]
    if not stops:
        raise ValueError("no stop token ends a call")
    return replace(native, stop=stops[0])


def detect_template_quirks(native: Native) -> Native:
    call, thinking = turn(ARGUMENTS), turn(ARGUMENTS, content=f"<think>{THOUGHT}</think>")
    body = reasoning.EMPTY.sub("", native.alone(call))
    for key in ("reasoning_content", "thinking", "reasoning"):
        if THOUGHT in (text := replace(native, thought_key=key).alone(thinking)):
            opening, _, rest = text.partition(THOUGHT)
            native = replace(native, thought_key=key, thought_marks=(opening, rest.removesuffix(body)))
            break
    wordy = shown(native, turn(ARGUMENTS, content=thinking["content"] + WORDS), RESULT)
    orphan = {"role": "tool", "content": "probe_orphan"}
    return replace(
        native,
        always_thinks=bool(reasoning.EMPTY.match(shown(native, call, RESULT).removeprefix(native.header()))),
        takes_words="value_a" in wordy.partition(WORDS)[2],
        takes_several=shown(native, turn(ARGUMENTS, ARGUMENTS), RESULT, RESULT).count("value_a") == 2,
        takes_orphans=all(
            "probe_orphan" in shown(native, *before, orphan) for before in ([turn(content=WORDS)], [call, RESULT])
        ),
        example="" if "probe_about" in shown(native) else example(native),
    )


def example(native: Native) -> str:
    return reasoning.EMPTY.sub("", native.alone(turn({"argument": "value"}))).replace(TOOL, "tool_name").strip()


def with_reader(native: Native) -> Native:
    for name, reader in readers(native):
        if reads_back(candidate := replace(native, name=f"the model's own ({name})", reader=reader)):
            return candidate
    raise ValueError("its calls do not read back as they were made")


def readers(native: Native) -> Iterator[tuple[str, Reader]]:
    one = reasoning.EMPTY.sub("", native.alone(turn(ARGUMENTS)))
    if "<|channel|>" in one:
        yield "Harmony", Harmony()
    for name, kind in SHAPES.items():
        with suppress(ValueError):
            shape, start = kind.learn(one)
            shape.read(cursor := Cursor(one, start), TOOLS)
            opening, closing, separator = one[:start], one[cursor.at :], None
            if native.takes_several:
                two = reasoning.EMPTY.sub("", native.alone(turn(ARGUMENTS, ARGUMENTS)))
                joint = two[cursor.at : len(two) - len(one) + start]
                separator = None if "".join(joint.split()) == "".join((closing + opening).split()) else joint
            yield name, Blocks(shape, opening, closing, separator)
    # Last, since these patterns bound neither their time nor what they overlook in a broken call.
    if getattr(native.chat.tokenizer, "response_template", None):
        yield (
            "response template",
            ResponseTemplateParser(native.chat.tokenizer, native.header(), native.chat.decode([native.stop])),
        )


def reads_back(native: Native) -> bool:
    """Calls come back as they were made, words stay words, and a thought stays a thought."""

    def read(*arguments: dict[str, Any], content: str = "") -> tuple[str | None, str, list[Call]]:
        prompt = native.render([], True)
        text, calls = native.parse(reasoning.opened(prompt) + native.spelt(turn(*arguments, content=content), prompt))
        return *reasoning.split(native.chat.plain(text, None)), calls

    trials: list[list[dict[str, Any]]] = [[HARD], [{}], *([[HARD, {}, ARGUMENTS]] if native.takes_several else [])]
    if any(read(*trial)[1:] != ("", [Call(TOOL, arguments) for arguments in trial]) for trial in trials):
        return False
    if read(content=WORDS)[1:] != (WORDS, []):
        return False
    return read(ARGUMENTS, content=f"<think>{THOUGHT}</think>")[1:] == ("", [Call(TOOL, ARGUMENTS)])
