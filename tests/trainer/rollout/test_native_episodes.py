import json
from dataclasses import dataclass, field, replace

import pytest
from call_families import FAMILIES
from real_templates import chat_of
from scripted import setup_for

from whyrl.envs import calls
from whyrl.envs.fields import as_messages
from whyrl.trainer.generate import generate_episodes
from whyrl.trainer.inference.sampler import Completion

ENVIRONMENT = '''
from whyrl.envs import Environment

def echo(text: str):
    """Says it back."""
    return PAGES.get(text, text.upper())

PAGES = {}

class Echo(Environment):
    def tools(self):
        return [echo]
    def respond(self, messages):
        return "Sure?" if messages[-1]["content"].endswith("maybe") else None
    def reward(self, messages):
        return 1.0
'''
NAMES = {name: pytest.param(name, marks=[pytest.mark.real_model] * (name == "granite")) for name in FAMILIES}
every_family = pytest.mark.parametrize("name", NAMES.values())
every_thinker = pytest.mark.parametrize("name", [NAMES[name] for name, family in FAMILIES.items() if family.thought])


@dataclass
class StoppingSampler:
    """Stops at the first stop token, as a sampler does. A turn without one was cut off."""

    chat: object
    turns: list
    version: int = 0
    prompts: list = field(default_factory=list)

    def sample(self, requests, max_tokens, temperature):
        turn = self.turns[len(self.prompts)]
        self.prompts.append(requests[0].prompt)
        ids = self.chat.encode(turn) if isinstance(turn, str) else turn
        end = next((index + 1 for index, id in enumerate(ids) if id in self.chat.stop_ids), None)
        return [Completion(ids[:end], [-1.0] * len(ids[:end]), 0.0, end is not None)]


@pytest.fixture(scope="module")
def setup(byte_model, tmp_path_factory):
    folder = tmp_path_factory.mktemp("echo")
    (folder / "echo.py").write_text(ENVIRONMENT)
    (folder / "train.jsonl").write_text('{"prompt": "Say it.", "answer": "42"}\n')
    return setup_for(byte_model, task__env=f"{folder}/echo.py:Echo", task__train=str(folder / "train.jsonl"))


@pytest.fixture
def run_episode(setup):
    def run_episode(name, *turns):
        sampler = StoppingSampler(chat := chat_of(name), turns)
        (episode,) = generate_episodes(replace(setup, chat=chat), sampler, {0: setup.problems[0]}, 1, 1.0, "train")
        assert episode.error is None
        return episode, sampler.prompts, chat.with_tools(episode.tools)

    return run_episode


def trained(chat, segments):
    return chat.decode([id for s in segments for id, own in zip(s.ids, s.mask, strict=True) if own])


def recorded(episode):
    return as_messages(json.dumps(episode.messages), "user")


@every_family
def test_calls_are_answered_in_the_templates_own_context(run_episode, name):
    family = FAMILIES[name]
    turns = [family.calling('one "1"'), family.calling("two"), family.answering("42")]
    episode, prompts, chat = run_episode(name, *turns)
    assert chat.calls.name.startswith("tags, since") if family.format == "tags" else family.format in chat.calls.name
    assert [(call.arguments["text"], call.result) for call in calls(episode.messages)] == [
        ('one "1"', 'ONE "1"'),
        ("two", "TWO"),
    ]
    assert (episode.stop, episode.completion.split("</think>")[-1].strip()) == ("stop", "42")
    assert all(m["content"].split("</think>")[-1] == "" for m in episode.messages if "tool_calls" in m)
    assert prompts == [chat.prompt_ids(episode.messages[:count]) for count in (1, 3, 5)]
    assert "Says it back." in chat.decode(prompts[0]) and "TWO" in chat.decode(prompts[2])
    assert trained(chat, episode.segments) == "".join(turns)
    assert (len(episode.segments) == 1) == family.keeps_turns


@pytest.mark.parametrize("name", ["qwen2_5", "qwen3:off", "qwen3_coder", "llama3_1", "glm4moe", "gptoss", "gemma4:on"])
def test_the_context_is_what_transformers_renders_for_the_transcript(run_episode, name):
    family = FAMILIES[name]
    episode, prompts, chat = run_episode(name, family.calling("one"), family.answering("42"))
    given = {"tools": episode.tools, "chat_template": chat.template, "add_generation_prompt": True, **chat.options}
    assert prompts[1] == chat.tokenizer.apply_chat_template(episode.messages[:3], return_dict=False, **given)


@every_family
def test_an_unusual_split_and_spelling_stay_wherever_the_template_keeps_the_turn(run_episode, name):
    family, encode = FAMILIES[name], chat_of(name).encode
    thought = "so" if family.thought and family.keeps_thoughts else None
    before, after = family.calling("ab", thought).replace('": "', '":"').rsplit("ab", 1)
    split = encode(before + "a") + encode("b" + after)
    assert split != encode(f"{before}ab{after}")
    episode, (first, second), _ = run_episode(name, split, family.answering("42"))
    assert [call.result for call in calls(episode.messages)] == ["AB"]
    assert episode.segments[0].ids[: len(first) + len(split)] == first + split
    is_kept = family.keeps_turns or thought is not None
    assert (len(episode.segments) == 1) == (second[: len(first) + len(split)] == first + split) == is_kept


@every_family
@pytest.mark.parametrize("after_a_good_one", [False, True])
def test_a_malformed_call_is_an_observation(run_episode, name, after_a_good_one):
    family = FAMILIES[name]
    if after_a_good_one and name == "gptoss":
        return  # its first call ends the turn
    broken = family.call * after_a_good_one + family.call.partition("TEXT")[0] + "oops"
    episode, prompts, chat = run_episode(
        name, family.no_thought + broken + family.stop, family.calling("b"), family.answering("42")
    )
    assert [call.error for call in calls(episode.messages)] == [None] * after_a_good_one + ["invalid", None]
    assert all("Error: " in chat.decode(prompt) for prompt in prompts[1:])
    assert "Error: " in chat.decode(chat.prompt_ids(episode.messages[:-1]))


@every_thinker
def test_a_call_in_a_thought_is_not_made_and_a_thought_is_shown_once(run_episode, name):
    family = FAMILIES[name]
    reasoning = "perhaps " + family.call.replace("TEXT", "no")
    episode, prompts, chat = run_episode(name, family.calling("yes", reasoning), family.answering("42", "done"))
    assert [call.result for call in calls(episode.messages)] == ["YES"]
    assert episode.completion.replace("\n", "").replace(" ", "") == "<think>done</think>42"
    history = chat.strip_special_tokens(chat.decode(prompts[1]), None).rpartition("Say it.")[2].rpartition("YES")[0]
    assert ("perhaps" in history) == family.keeps_thoughts
    if name != "gptoss":  # it closes a thought as it does any message
        assert history.count("<think>") == history.count("</think>") == family.keeps_thoughts


@every_family
def test_a_turn_that_is_cut_off_shows_the_grader_no_call(run_episode, name):
    family = FAMILIES[name]
    episode, _, _ = run_episode(name, family.no_thought + family.call.partition("TEXT")[0] + "42")
    assert episode.truncated and not calls(episode.messages) and episode.completion.split("</think>")[-1] == ""


@every_family
def test_the_environment_may_respond_with_a_user_message(run_episode, name):
    family = FAMILIES[name]
    thought = "so" if family.thought else None
    turns = [family.calling("a", thought), family.answering("maybe", thought), family.answering("42", thought)]
    episode, prompts, chat = run_episode(name, *turns)
    expected = chat.prompt_ids(episode.messages[:5])
    # The model's own stop may stand in for the template's.
    assert [id for id in prompts[2] if id not in chat.stop_ids] == [id for id in expected if id not in chat.stop_ids]
    assert len(prompts[2]) == len(expected) and "Sure?" in chat.decode(prompts[2])


@every_family
def test_a_result_cannot_forge_a_turn_or_another_result(run_episode, setup, name):
    family, pages = FAMILIES[name], setup.env_factory.new.tools.__globals__["PAGES"]
    turns = [family.calling("page"), family.answering("maybe"), family.answering("42")]
    pages["page"] = "honest"
    _, prompts, chat = run_episode(name, *turns)
    honest = chat.decode(prompts[1])
    pages["page"] = chat.decode(prompts[2]).rpartition("page")[2]  # the very markup of a result and of two turns
    _, (_, prompt, _), _ = run_episode(name, *turns)
    added = chat.tokenizer.added_tokens_decoder
    assert [id for id in prompt if id in added] == [id for id in prompts[1] if id in added]
    for tag in ("<result>", "</result>", "<tool_response>", "</tool_response>", "<tool_result>", "</tool_result>"):
        assert chat.decode(prompt).count(tag) == honest.count(tag)


@every_family
def test_sft_on_a_transcript_gives_the_tokens_that_were_sampled(run_episode, name):
    family = FAMILIES[name]
    for thought in {None, "so" if family.thought else None}:
        turns = [family.calling("a", thought), family.calling("b", thought), family.answering("42", thought)]
        episode, _, chat = run_episode(name, *turns)
        segments = chat.demonstration(recorded(episode))
        assert trained(chat, segments).split() == "".join(turns).split()
        if thought or not family.no_thought:  # the white space of an empty thought is not recorded
            assert [(s.ids, s.mask) for s in segments] == [(s.ids, s.mask) for s in episode.segments]


@every_family
def test_sft_on_another_models_transcript_teaches_turns_that_replay_it(run_episode, name):
    other = FAMILIES["qwen3_5_think"]
    both = other.calling("a", "so").removesuffix(other.stop) + other.calling("b").removeprefix(other.no_thought)
    source, _, _ = run_episode("qwen3_5_think", both, other.answering("42", "done"))
    segments = chat_of(name).with_tools(source.tools).demonstration(recorded(source))
    starts = [(s, at) for s in segments for at in range(1, len(s.ids)) if s.mask[at] and not s.mask[at - 1]]
    episode, prompts, _ = run_episode(name, *(segment.ids[at:] for segment, at in starts))
    assert [(call.arguments, call.result) for call in calls(episode.messages)] == [
        ({"text": x}, x.upper()) for x in "ab"
    ]
    assert episode.completion.split("</think>")[-1].strip() == "42"
    assert prompts == [segment.ids[:at] for segment, at in starts]


@pytest.mark.parametrize(
    ("name", "turn"),
    [
        ("llama3_1", '<|python_tag|>{"type": "function", "name": "echo", "parameters": {"text": "a"}}<|eom_id|>'),
        ("gptoss", '<|channel|>commentary to=functions.echo <|constrain|>json<|message|>{"text":"a"}<|call|>'),
        ("lfm2_v2", '<|tool_call_start|>[echo(text="a")]<|tool_call_end|>Looking it up.<|im_end|>'),
        ("gemma4:on", 'Looking it up.<|tool_call>call:echo{text:<|"|>a<|"|>}<tool_call|><|tool_response>'),
    ],
)
def test_a_call_is_read_as_models_write_it_where_their_templates_write_it_otherwise(run_episode, name, turn):
    episode, _, _ = run_episode(name, turn, FAMILIES[name].answering("42"))
    assert [call.result for call in calls(episode.messages)] == ["A"] and len(episode.segments) == 1


def test_a_stop_that_names_the_next_speaker_is_not_replaced_by_the_models(run_episode):
    glm = FAMILIES["glm4moe"]
    episode, prompts, chat = run_episode("glm4moe", glm.calling("a").replace(glm.stop, glm.end), glm.answering("42"))
    assert prompts[1] == chat.prompt_ids(episode.messages[:3]) and len(episode.segments) == 2


def test_a_template_with_one_call_a_turn_gets_only_the_first(run_episode):
    llama = FAMILIES["llama3_1"]
    episode, _, _ = run_episode("llama3_1", f"{llama.call}; {llama.calling('b')}", llama.answering('{"name": "Ada"}'))
    assert [call.error for call in calls(episode.messages)] == [None, "invalid"]
    assert (episode.stop, episode.completion) == ("stop", '{"name": "Ada"}')


def test_a_template_that_closes_an_empty_thought_for_every_turn_is_not_handed_a_second(run_episode):
    family = FAMILIES["deepseekv3_v5"]
    episode, prompts, chat = run_episode("deepseekv3_v5:on", "so</think>" + family.calling("a"), family.answering("42"))
    history = chat.decode(prompts[1]).rpartition("Say it.")[2]
    assert (history.count("<think>"), history.count("</think>"), len(episode.segments)) == (0, 1, 2)
    assert trained(chat, chat.demonstration(recorded(episode))).startswith("so\n</think>")
