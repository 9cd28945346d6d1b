import pytest
import tiny

from whyrl.errors import InputError
from whyrl.trainer.models.loading import find_model
from whyrl.trainer.rollout.chat import Chat

CONVERSATION = [
    {"role": "user", "content": "1+1"},
    {"role": "assistant", "content": "hm.2"},
    {"role": "user", "content": "and 2+2"},
    {"role": "assistant", "content": "so.4"},
]


@pytest.fixture
def chat_with(tiny_model, tmp_path):
    def make(template=tiny.TEMPLATE, system_prompt=""):
        (tmp_path / "t.jinja").write_text(template)
        file = "none" if template == "none" else str(tmp_path / "t.jinja")
        return Chat.of(find_model(str(tiny_model())), file, system_prompt)

    return make


def split(chat, segment):
    """Return the segment's context, and its trained part."""
    cut = segment.mask.index(True)
    assert all(segment.mask[cut:])
    return chat.tokenizer.decode(segment.ids[:cut]), chat.tokenizer.decode(segment.ids[cut:])


def test_text_and_chat_prompts_render_alike_with_one_start_token(chat_with):
    chat = chat_with(system_prompt="be brief")
    assert chat.prompt_ids("1+1") == chat.prompt_ids(CONVERSATION[:1])
    assert chat.tokenizer.decode(chat.prompt_ids("1+1")) == "<s>s:be brief<end>u:1+1<end>a:"
    own = [{"role": "system", "content": "mine"}, CONVERSATION[0]]
    assert chat.tokenizer.decode(chat.prompt_ids(own)) == "<s>s:mine<end>u:1+1<end>a:"


def test_without_a_template_text_goes_in_as_it_is(chat_with):
    chat = chat_with("none")
    assert chat.tokenizer.decode(chat.prompt_ids("1+1=")) == "<s>1+1="
    assert split(chat, chat.demonstration(CONVERSATION[:2])[0]) == ("<s>1+1", "hm.2<eos>")
    with pytest.raises(InputError, match="no chat template"):
        chat.prompt_ids(CONVERSATION[:3])


def test_the_templates_end_of_turn_is_a_stop_though_the_model_does_not_declare_it(chat_with):
    assert chat_with().stop_ids == {tiny.END, tiny.EOS}
    assert chat_with("none").stop_ids == {tiny.EOS}


def test_only_replies_are_trained_and_each_ends_at_its_stop_token(chat_with):
    chat = chat_with(tiny.TEMPLATE.replace("<end>", "<end> "))
    (segment,) = chat.demonstration(CONVERSATION)
    assert chat.decode(segment.ids) == "<s>u:1+1<end> a:hm.2<end> u:and 2+2<end> a:so.4<end>"
    assert chat.decode([id for id, own in zip(segment.ids, segment.mask, strict=True) if own]) == "hm.2<end>so.4<end>"


def test_under_a_template_that_drops_earlier_reasoning_each_reply_keeps_its_own_context(chat_with):
    chat = chat_with(
        tiny.TEMPLATE.replace("message.content", "message.content if loop.last else message.content.split('.')[-1]")
    )
    assert [split(chat, segment) for segment in chat.demonstration(CONVERSATION)] == [
        ("<s>u:1+1<end>a:", "hm.2<end>"),
        ("<s>u:1+1<end>a:2<end>u:and 2+2<end>a:", "so.4<end>"),
    ]


@pytest.mark.parametrize(
    ("template", "reply", "message"),
    [
        (tiny.TEMPLATE.replace("<end>", "."), "2", "never learn to stop"),
        (tiny.TEMPLATE, "2<end>or 3", "holds a stop token"),
    ],
)
def test_a_mask_that_would_be_wrong_is_refused(chat_with, template, reply, message):
    with pytest.raises(InputError, match=message):
        chat_with(template).demonstration([CONVERSATION[0], {"role": "assistant", "content": reply}])


@pytest.fixture
def thinker(chat_with):
    """Its template opens the reasoning, and drops it from a finished reply."""
    chat = chat_with(
        tiny.TEMPLATE.replace("%}a:{%", "%}a:<think>{%").replace("content", "content.split('</think>')[-1]")
    )
    chat.tokenizer.add_tokens(["<think>", "</think>"], special_tokens=True)
    return chat


def test_reasoning_that_the_prompt_opened_is_no_answer_until_it_closes(thinker):
    prompt = thinker.prompt_ids("1+1")
    assert thinker.text(thinker.encode("maybe 2"), prompt) == "<think>maybe 2"
    assert thinker.text(thinker.encode("hm</think><s>2<end>"), prompt) == "hm</think>2"


@pytest.mark.parametrize(
    ("reply", "trained"), [("<think>hm</think>2", "hm</think>2<end>"), ("2", "</think>\n\n2<end>")]
)
def test_a_demonstration_continues_the_reasoning_that_the_prompt_opened(thinker, reply, trained):
    (segment,) = thinker.demonstration([CONVERSATION[0], {"role": "assistant", "content": reply}])
    assert split(thinker, segment) == ("<s>u:1+1<end>a:<think>", trained)


def test_channels_reach_the_grader_as_think_tags(chat_with):
    chat = chat_with()
    chat.tokenizer.add_tokens(["<|channel|>", "<|message|>", "<|end|>", "<|start|>"], special_tokens=True)
    written = "<|channel|>analysis<|message|>3?<|end|><|start|>assistant<|channel|>final<|message|>2<eos>"
    assert chat.text(chat.encode(written)) == "<think>3?</think>2"


def test_a_template_gets_its_options_and_a_date_that_never_changes(chat_with):
    chat = chat_with("{{ strftime_now('%Y') }} {{ effort }}" + tiny.TEMPLATE)
    chat.options = {"effort": "low"}
    assert chat.tokenizer.decode(chat.prompt_ids("1")).startswith("2025 low<s>")
