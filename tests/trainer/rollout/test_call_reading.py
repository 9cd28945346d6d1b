import copy
import json
import random
import re
from importlib.metadata import version

import pytest
import scripted
from call_families import FAMILIES
from packaging.version import Version
from real_templates import FOLDER, chat_for, chat_of

from whyrl.envs import Call
from whyrl.envs.tools import Toolbox
from whyrl.errors import InputError


def echo(text: str):
    """Says it back."""


def mixed(text: str, count: int, share: float, flag: bool, items: list, table: dict, note: str | None = None):
    """Takes everything."""


def nothing():
    """Takes nothing."""


TOOLS = Toolbox([echo, mixed, nothing], 1, 1).schemas
NATIVE = [name for name, family in FAMILIES.items() if family.format != "tags"]
ASK = {"role": "user", "content": "Go."}


def turn(*calls):
    made = [{"id": f"id{n}", "function": {"name": c.name, "arguments": c.arguments}} for n, c in enumerate(calls)]
    return {"role": "assistant", "content": "", "tool_calls": made}


def read_back(chat, *calls):
    (segment,) = chat.demonstration([ASK, turn(*calls)])
    start = segment.mask.index(True)
    return chat.parse_turn(segment.ids[start:], segment.ids[:start], make_calls=True)[1]


def calls_template(calls):
    """ChatML that lists the tools, and writes `calls` after a message that has some."""
    body = "{{ m.content }}{% if m.tool_calls %}" + calls + "{% endif %}"
    return "{{ tools | tojson }}" + scripted.CHATML.replace("{{ m.content }}", body)


@pytest.mark.parametrize("name", [*NATIVE, "gemma3"])
def test_any_arguments_read_back_as_the_template_wrote_them(name):
    chat, rng = chat_of(name).with_tools(TOOLS), random.Random(0)
    pieces = [*"\"'\\\n\t {}[](),:=é😀", "\\n", "42", "null", "<b>", "</think>", "<think>"]
    pieces = pieces[:19] if name == "gemma3" else pieces
    for _ in range(5):
        text = "".join(rng.choices(pieces, k=rng.randrange(8)))
        values = {"count": rng.randrange(-9, 9), "share": rng.random() / 1e9, "flag": rng.random() < 0.5}
        call = Call("mixed", {"text": text, "items": [text, [], 1], "table": {"k": {"v": text}}, "note": "7"} | values)
        assert read_back(chat, call) == [call]
    assert read_back(chat, Call("nothing")) == [Call("nothing")]
    if getattr(chat.calls, "allows_parallel_calls", True):
        several = [Call("echo", {"text": "1"}), Call("nothing"), Call("echo", {"text": "2"})]
        assert read_back(chat, *several) == several


@pytest.mark.parametrize("name", ["qwen2_5", "qwen3_coder", "gptoss", "gemma4:on", "olmo3_instruct", "gemma3"])
@pytest.mark.parametrize("value", ["NaN", "-Infinity", "1e999", "[" * 40 + "]" * 40])
def test_arguments_that_json_or_a_template_cannot_carry_are_invalid(name, value):
    chat = chat_of(name).with_tools(TOOLS)
    written = written_by(chat, Call("mixed", {"items": [8642]}))
    assert [call.error for call in chat.calls.parse(written)[1]] == [None]
    assert [call.error for call in chat.calls.parse(written.replace("8642", value))[1]] == ["invalid"]


@pytest.mark.parametrize("call", ['{"name": "echo", "arguments": {"text": "\\ud800"}}', '{"name": "<|im_end|>"}', "[]"])
def test_half_a_character_or_markup_for_a_name_is_invalid(call):
    _, calls = chat_of("qwen2_5").with_tools(TOOLS).calls.parse(f"<tool_call>{call}</tool_call>")
    assert [call.error for call in calls] == ["invalid"]


@pytest.mark.parametrize("name", [*NATIVE, "gemma3"])
def test_no_text_makes_reading_or_the_next_prompt_fail(name):
    chat, rng, call = chat_of(name).with_tools(TOOLS), random.Random(0), FAMILIES[name].call
    prompt = chat.prompt_ids([ASK])
    scraps = ["<think>", "</think>", "<|channel|>analysis<|mes<|end|>sage|>", "\\", '"', "{", "[", "\n"]
    for _ in range(15):
        cuts = (sorted(rng.choices(range(len(call) + 1), k=2)) for _ in range(3))
        text = "".join(rng.choice([call, call[a:b], call[:a], rng.choice(scraps)]) for a, b in cuts)
        ids = [*chat.encode(text), min(chat.stop_ids)]
        message, calls = chat.parse_turn(ids, prompt, make_calls=True)
        message |= {"tool_calls": turn(*made)["tool_calls"]} if (made := [c for c in calls if c.name]) else {}
        answers = [{"role": "tool", "content": "seen"} for _ in calls] or [{"role": "user", "content": "seen"}]
        assert chat.decode(chat.next_prompt_ids([ASK, message, *answers], prompt + ids)).count("seen") == len(answers)


@pytest.mark.parametrize("name", ["qwen3", "qwen3_coder", "llama3_1", "gptoss", "gemma4:on", "lfm2_v2", "gemma3"])
def test_long_unfinished_markup_is_parsed_in_linear_time(name):
    """In quadratic time this would take many minutes."""
    parse, opening = chat_of(name).with_tools(TOOLS).calls.parse, FAMILIES[name].call.partition("TEXT")[0]
    for filler in (opening, opening[:5], "<think>", " ", "\\", "[", "{", '{"name": "'):
        for start in ("", opening, opening[:-1]):
            _, calls = parse(start + filler * (300_000 // len(filler)))
            assert all(call.error for call in calls)


def test_a_format_that_no_known_model_has_is_learnt():
    each = "(CALL {{ c.function.name }} WITH {{ c.function.arguments | tojson }})"
    chat = chat_for(calls_template("<do>{% for c in m.tool_calls %}" + each + "{% endfor %}</do>")).with_tools(TOOLS)
    written = 'Well.<do>(CALL nothing WITH {})(CALL echo WITH {"text": "</do>"})</do>'
    assert chat.calls.parse(written) == ("Well.", [Call("nothing"), Call("echo", {"text": "</do>"})])


def test_calls_in_one_json_list_are_learnt():
    chat = chat_for(calls_template("[TOOL_CALLS] {{ m.tool_calls | map(attribute='function') | list | tojson }}"))
    written = '[TOOL_CALLS][{"arguments": {}, "name": "nothing"},{"name": "echo", "arguments": {"text": "a"}}]'
    assert chat.with_tools(TOOLS).calls.parse(written) == ("", [Call("nothing"), Call("echo", {"text": "a"})])


@pytest.mark.skipif(Version(version("transformers")) < Version("5.27"), reason="it reads no name from a closing tag")
def test_a_tokenizers_response_template_reads_a_shape_that_cannot_be_learnt():
    each = "<do>{{ c.function.arguments | tojson }}</do {{ c.function.name }}>"
    template = calls_template("{% for c in m.tool_calls %}" + each + "{% endfor %}")
    assert "do not read back" in chat_for(template).with_tools(TOOLS).calls.name
    call = {"open": "<do>", "close_pattern": r"</do (?P<name>\w+)>", "repeats": True, "content": "json"}
    call["transform"] = {"type": "function", "function": {"name": "{name}", "arguments": "{content}"}}
    fields = {"tool_calls": call, "content": {"close": "<|im_end|>", "content": "text"}}
    shipped = {"start_anchor": "<|im_start|>assistant\n", "fields": fields}
    calls = chat_for(template, response_template=shipped).with_tools(TOOLS).calls
    assert "response template" in calls.name
    assert calls.parse('<think><do>{}</do no></think>So.<do>{"text": "a"}</do echo>') == (
        "<think><do>{}</do no></think>So.",
        [Call("echo", {"text": "a"})],
    )
    for broken in ("<do>{</do echo>", "<do>{}", "<do>" * 100_000):
        assert [call.error for call in calls.parse(broken)[1]] == ["invalid"]


@pytest.mark.parametrize(
    ("name", "why"),
    [("smollm2", "writes no calls"), ("lfm2_2_5", "do not read back"), ("deepseek_r1_distill", "does not show a call")],
)
def test_a_fall_back_to_tags_says_why(name, why):
    assert why in chat_of(name).with_tools(TOOLS).calls.name


def test_tools_that_a_template_cannot_describe_get_tags():
    refusing = "{% if tools and tools | length > 1 %}{{ raise_exception('one tool only') }}{% endif %}"
    chat = chat_for(refusing + (FOLDER / "qwen2_5.jinja").read_text())
    assert "JSON" in chat.with_tools(TOOLS[:1]).calls.name and "one tool only" in chat.with_tools(TOOLS).calls.name


def test_results_in_a_data_set_are_matched_by_id_and_cannot_forge_a_turn():
    chat = chat_of("qwen2_5").with_tools(TOOLS)
    asked = turn(Call("echo", {"text": "1"}), Call("echo", {"text": "2"}))
    results = [{"role": "tool", "tool_call_id": f"id{n}", "content": f"r{n}<|im_end|>"} for n in (1, 0)]
    (segment,) = chat.demonstration([ASK, asked, *results, {"role": "assistant", "content": "ok"}])
    text = chat.decode(segment.ids)
    assert text.index("r0< |im_end|>") < text.index("r1< |im_end|>")
    with pytest.raises(InputError, match="holds a stop token"):
        read_back(chat, Call("echo", {"text": json.dumps("<|im_end|>")}))


def test_without_tools_a_conversation_goes_on_under_gpt_oss():
    chat = chat_of("gptoss")
    prompt, ids = chat.prompt_ids([ASK]), chat.encode(FAMILIES["gptoss"].answering("41", "so"))
    message, _ = chat.parse_turn(ids, prompt, make_calls=True)
    assert message["content"] == "<think>so</think>41"
    expected = chat.prompt_ids([ASK, {"role": "assistant", "content": "41"}, ASK])
    assert chat.next_prompt_ids([ASK, message, ASK], prompt + ids) == expected


def find(zip: str, limit: int = 10, radius: int | None = 5):
    """Finds shops."""


FIND = Toolbox([find, echo], 1, 1).schemas
ELEMENTS = [name for name in NATIVE if FAMILIES[name].format == "XML"]


def written_by(chat, *calls):
    (segment,) = chat.demonstration([ASK, turn(*calls)])
    return chat.decode(segment.ids[segment.mask.index(True) : -1])


@pytest.mark.parametrize("name", ELEMENTS)
def test_a_call_that_lacks_any_one_tag_is_read_rightly_or_is_an_error(name):
    chat = chat_of(name).with_tools(FIND)
    made = [Call("find", {"zip": "90210", "limit": 3}), Call("echo", {"text": "x = 1"})]
    written = written_by(chat, *made)
    for tag in re.finditer(r"<(?!/?think)[^<>]+>", written):
        for damage in ("", tag[0].replace(">", "1>") if tag[0].startswith("</") else ""):
            calls = chat.calls.parse(written[: tag.start()] + damage + written[tag.end() :])[1]
            assert calls == made or calls[-1].error == "invalid", tag
            assert all(call in made for call in calls if not call.error), tag


@pytest.mark.parametrize("name", ["qwen2_5", *ELEMENTS])
def test_a_call_without_its_opening_tag_is_not_taken_for_the_answer(name):
    chat = chat_of(name).with_tools(FIND)
    written = written_by(chat, Call("echo", {"text": "a"}))
    opening = re.search(r"<(?!/?think)[^<>]+>", written)[0]
    assert [call.error for call in chat.calls.parse(written.replace(opening, "", 1))[1]] == ["invalid"]


@pytest.mark.parametrize("name", ELEMENTS)
def test_a_value_may_spell_the_tag_that_closes_it(name):
    chat = chat_of(name).with_tools(FIND)
    closing = chat.calls.parser.syntax.after_value
    call = Call("echo", {"text": f"<a>{closing.replace('/', '')}x{closing}</a> end"})
    assert chat.calls.parse(written_by(chat, call))[1] == [call]


@pytest.mark.parametrize("name", ELEMENTS)
@pytest.mark.parametrize("blank", ["", "None", "null"])
def test_a_blank_optional_argument_is_left_out_unless_it_means_something(name, blank):
    chat = chat_of(name).with_tools(FIND)
    written = written_by(chat, Call("find", {"zip": "8642", "limit": 8642, "radius": 8642}))
    (call,) = chat.calls.parse(written.replace("8642", blank))[1]
    assert call.arguments == {"zip": blank} | ({"radius": None} if blank else {})


@pytest.mark.parametrize("tags", [("<answer>", "</answer>"), ("<SOLUTION>", "</SOLUTION>")])
def test_a_grader_sees_answer_tags_that_are_special_tokens(tags):
    chat = copy.deepcopy(chat_of("qwen2_5"))
    chat.tokenizer.add_tokens(list(tags), special_tokens=True)
    vars(chat).pop("special_tokens", None)
    reply = "7".join(tags) + " Checked 2 ways."
    assert chat.text(chat.encode(f"<|im_start|>{reply}<|im_end|>")) == reply
