"""The one place where messages become tokens, for training, evaluation and SFT alike."""

import json
import re
from contextlib import suppress
from dataclasses import dataclass, field, replace
from datetime import date
from functools import cached_property
from pathlib import Path

from whyrl.envs import Call, Message
from whyrl.envs.tools import Schema
from whyrl.errors import InputError
from whyrl.files.text import read_text
from whyrl.trainer.models.loading import ModelSource
from whyrl.trainer.rollout import reasoning
from whyrl.trainer.rollout.chat_template import (
    TEST_QUESTION,
    ChatTemplate,
    Options,
    escape_matches,
    is_in_own_template,
    parse_templated_prompt,
)
from whyrl.trainer.rollout.episode import Segment, add_turn
from whyrl.trainer.rollout.tool_calls import infer
from whyrl.trainer.rollout.tool_calls.format import CallFormat
from whyrl.trainer.rollout.tool_calls.native import NativeFormat
from whyrl.trainer.rollout.tool_calls.syntax import TAG

# Some templates tell the model the date. With the real one, a run's prompts would change at midnight.
TODAY = date(2025, 1, 1)
TEST_REPLY = {"role": "assistant", "content": "<reply>"}


@dataclass
class Chat(ChatTemplate):
    """Renders conversations, with or without tools, into exact tokens, and parses completions back into turns."""

    calls: CallFormat | None = None  # None: there are no tools
    by_tools: dict[str, "Chat"] = field(default_factory=dict, repr=False, compare=False)  # the cache of `with_tools`
    by_system_prompt: dict[str, "Chat"] = field(default_factory=dict, repr=False, compare=False)

    @classmethod
    def of(
        cls, source: ModelSource, template_file: str = "", system_prompt: str = "", options: Options | None = None
    ) -> "Chat":
        tokenizer = source.tokenizer
        if template_file:  # set on the tokenizer, so that the export renders as training did
            tokenizer.chat_template = None if template_file == "none" else read_text(Path(template_file))
        template = with_fixed_date(tokenizer.get_chat_template()) if tokenizer.chat_template else None
        chat = cls(tokenizer, template, system_prompt, options or {}, source.stop_ids)
        chat.stop_ids |= {id for id in (tokenizer.eos_token_id, chat.end_of_turn()) if id is not None}
        if not chat.stop_ids:
            raise InputError(f"`{source.name}` declares no end-of-sequence token. Set its tokenizer's `eos_token`.")
        if isinstance(chat.native_format, NativeFormat):  # one sampler serves every episode, whatever its tools
            chat.stop_ids |= {chat.native_format.stop}
        return chat

    def with_system_prompt(self, text: str) -> "Chat":
        """Return the chat that has this system prompt in place of its own. It is cached for each text."""
        if text != self.system_prompt and text not in self.by_system_prompt:
            self.by_system_prompt[text] = replace(self, system_prompt=text, by_tools={}, by_system_prompt={})
        return self.by_system_prompt.get(text, self)

    def with_tools(self, tools: list[Schema]) -> "Chat":
        """Return the chat that offers these tools. It is cached for each set of tools."""
        if tools and (key := json.dumps(tools)) not in self.by_tools:
            calls = infer.choose_format(self.native_format, tools)
            self.by_tools[key] = replace(self, calls=calls, by_tools={}, by_system_prompt={})
        return self.by_tools[key] if tools else self

    @cached_property
    def native_format(self) -> NativeFormat | str:
        """The template's own tool-call format, or the reason why it has none that can be used."""
        return infer.infer_tool_format(self)

    def end_of_turn(self) -> int | None:
        """Return the special token that closes a reply. Base models often do not declare it as a stop token."""
        if (id := self.token_after_reply()) is not None:
            return id if self.is_special(id) else None
        id = self.token_after_reply(TEST_QUESTION)  # GLM stops on `<|user|>`
        return id if id in self.stop_ids else None

    def token_after_reply(self, *following: Message) -> int | None:
        if self.template is None:
            return None
        text = self.render([TEST_QUESTION, TEST_REPLY, *following], False)
        return next(iter(self.encode(text.rpartition(TEST_REPLY["content"])[2].lstrip())), None)

    @cached_property
    def role_stop_ids(self) -> set[int | None]:
        """The stop tokens that also say who speaks next, so that no other stop token can replace them."""
        calling: set[int | None] = {self.calls.stop} if isinstance(self.calls, NativeFormat) else set()
        closing = {self.token_after_reply(TEST_QUESTION)}
        return closing | calling if self.token_after_reply() is None else calling - closing

    @cached_property
    def reply_indent(self) -> str:
        """The white space that the model writes before a reply, and that the template would add a second time."""
        if self.template is None:
            return ""
        whole = self.render([TEST_QUESTION, TEST_REPLY], False).rpartition(TEST_REPLY["content"])[0]
        prefix = whole.removeprefix(self.render([TEST_QUESTION], True))
        return prefix if prefix.isspace() else ""

    # Prompts

    def conversation(self, prompt: str | list[Message]) -> list[Message]:
        """Return the prompt as messages. Templated text is taken apart, unless the model can read it as it is."""
        messages = [{"role": "user", "content": prompt}] if isinstance(prompt, str) else prompt
        first = int(len(messages) > 1 and messages[0]["role"] == "system")
        if self.template is None or messages[first]["role"] != "user":
            return messages
        turns = parse_templated_prompt(messages[first]["content"])
        is_whole = not (first or self.system_prompt or self.calls)
        if not turns or (is_whole and is_in_own_template(self, messages[0])):
            return messages
        later = messages[first + 1 :]
        if later and later[0]["role"] == turns[-1]["role"] == "assistant":  # a demonstration goes on with the reply
            later[0] = later[0] | {"content": turns.pop()["content"] + later[0]["content"]}
        return [*messages[: first if turns[0]["role"] != "system" else 0], *turns, *later]

    def prompt_ids(self, prompt: str | list[Message]) -> list[int]:
        """Tokenize a prompt. If it ends with an assistant message, the model continues that reply."""
        messages = self.conversation(prompt)
        if self.template is not None:  # it writes its own start token
            is_prefilled = len(messages) > 1 and messages[-1]["role"] == "assistant"
            context = self.render(messages[:-1] if is_prefilled else messages, True)
            prefilled = messages[-1]["content"] if is_prefilled else ""
            return self.encode(context + reasoning.strip_repeated_opening(context, prefilled))
        if any(message["role"] not in ("system", "user") for message in messages):
            raise InputError("This is a conversation, but the model has no chat template. Set `model.chat_template`.")
        text = "\n\n".join(message["content"] for message in self.with_system(messages))
        has_start = self.tokenizer.bos_token and text.startswith(self.tokenizer.bos_token)
        return self.encode(text) if has_start else self.tokenizer.encode(text)

    def next_prompt_ids(self, messages: list[Message], previous_ids: list[int]) -> list[int]:
        """Tokenize the next turn's prompt, keeping the sampled `previous_ids` where the template keeps their text."""
        whole = self.render(messages, True)
        if previous_ids[-1] not in self.stop_ids:  # A stop string ended the turn, so the template closes it.
            closing = self.ids_after(self.decode(previous_ids), whole)
            return previous_ids + closing if closing else self.encode(whole)
        rest = self.ids_after(self.decode(previous_ids[:-1]), whole)
        if not rest and isinstance(self.calls, NativeFormat):
            # The template reformats calls. If it changes nothing else, the model's own tokens stay.
            turn = max(index for index, message in enumerate(messages) if message["role"] == "assistant")
            context = self.render(messages[:turn], True)
            rest = self.ids_after(context + self.calls.completion_text(messages[turn], context), whole)
        if not rest:
            return self.encode(whole)
        # The model's own stop token stands in for the template's, which may be another.
        keeps_own_stop = previous_ids[-1] == rest[0] or not self.role_stop_ids & {previous_ids[-1], rest[0]}
        return previous_ids + rest[1:] if keeps_own_stop else previous_ids[:-1] + rest

    def ids_after(self, kept: str, whole: str) -> list[int]:
        """Return the tokens that follow `kept` in `whole` if they begin with a stop token, and [] otherwise."""
        rest = self.encode(whole[len(kept) :]) if whole.startswith(kept) else []
        return rest if rest and rest[0] in self.stop_ids else []

    def render(self, messages: list[Message], add_generation_prompt: bool) -> str:
        if is_in_own_template(self, messages[0]):
            return self.render_templated(messages[0]["content"], messages[1:], add_generation_prompt)
        messages = self.with_system(messages)
        if self.calls:
            messages = self.calls.format_messages(messages)
            return self.apply_template(messages, add_generation_prompt, self.calls.template_options)
        return self.apply_template(list(map(as_written, messages)), add_generation_prompt, {})

    def render_templated(self, prompt: str, later: list[Message], add_generation_prompt: bool) -> str:
        """Return an already templated prompt as it is, followed by `later` as the template writes it."""
        opening = self.render([TEST_QUESTION], True)
        whole = self.render([TEST_QUESTION, *later], add_generation_prompt)
        if (start := self.tokenizer.bos_token) and opening.startswith(start) and not prompt.startswith(start):
            prompt = start + prompt
        if not whole.startswith(opening):  # the template drops the thought that it had opened
            opening = opening.removesuffix(reasoning.prefill(opening))
        return prompt + whole[len(opening) :] if later else prompt

    # Completions

    def parse_turn(self, ids: list[int], prompt: list[int], make_calls: bool) -> tuple[Message, list[Call]]:
        """Return a sampled turn's message and calls. A truncated turn makes none, and its partial call is dropped."""
        # Include the opening think tag, or a template that keeps the turn would show only the closing one.
        written = reasoning.opened(self.decode(prompt[-32:])) + self.decode(self.without_stop(ids))
        written = written.removeprefix(self.reply_indent)
        content = self.strip_special_tokens(written, None) if self.calls else self.text(ids, prompt)
        calls: list[Call] = []
        is_native = isinstance(self.calls, NativeFormat)
        is_thinking = content.lstrip().startswith("<think>") and "</think>" not in content
        if self.calls and (is_native or not is_thinking):
            rest, calls = self.calls.parse(written, finished=make_calls)
            content = self.strip_special_tokens(rest, None).strip() if calls or is_native else content
        if "<|channel|>" in written:  # gpt-oss's template refuses to be handed its own channels
            written = reasoning.split(self.strip_special_tokens(written, None))[1]
        return {"role": "assistant", "content": content, "written": written}, calls if make_calls else []

    def parse_prefilled(self, messages: list[Message], ids: list[int], make_calls: bool) -> tuple[Message, list[Call]]:
        """Parse the rest of a reply that the last message prefilled. The turn includes the prefilled text."""
        context = self.render(messages[:-1], True)
        prefilled = self.encode(reasoning.strip_repeated_opening(context, messages[-1]["content"]))
        return self.parse_turn(prefilled + ids, self.encode(context), make_calls)

    def escape_markup(self, text: str) -> str:
        """Escape markup in text from outside, so that it cannot end or open a turn or a tool result."""
        return escape_matches(self.markup, text)

    @cached_property
    def markup(self) -> re.Pattern[str]:
        """A pattern for special tokens, other added tokens of the template, and its tags around turns and results."""
        frames = []
        conversations = [[infer.make_turn(content=infer.WORDS), TEST_QUESTION]]
        if self.calls:
            conversations.append([infer.make_turn({"key": infer.WORDS}), infer.RESULT])
        for messages in conversations:
            with suppress(InputError):
                text = self.render([TEST_QUESTION, *messages], True).rpartition(infer.WORDS)[2]
                stops = (text.find(self.decode([id])) for id in self.stop_ids)
                frames.append(text[min((at for at in stops if at >= 0), default=0) :])
        written = "".join([self.template or "", *frames])
        added = [token.content for token in self.tokenizer.added_tokens_decoder.values()]
        tokens = [token for token in added if re.search(r"[^\w\s]", token) and len(token) > 2 and token in written]
        tags = [tag.split()[0] for tag in TAG.findall("".join(frames))]  # without any attributes
        return re.compile("|".join([self.special_tokens.pattern, *map(re.escape, sorted({*tokens, *tags}))]))

    # SFT

    def demonstration(self, messages: list[Message]) -> list[Segment]:
        """Tokenize a recorded conversation: each assistant turn up to its stop, in the context the model would get."""
        if not self.calls and any("tool_calls" in message for message in messages):
            raise InputError("It calls tools, and none are described. Add a `tools` column, or set `task.env`.")
        messages = self.conversation(messages)
        messages = [m | {"content": self.escape_markup(m["content"])} if m["role"] == "tool" else m for m in messages]
        if isinstance(self.calls, NativeFormat):
            messages = self.calls.adapt_transcript(messages)
        turns = [index for index, message in enumerate(messages) if message["role"] == "assistant" and index]
        if not turns:
            raise InputError("There is no assistant reply to learn from.")
        segments: list[Segment] = []
        for turn in turns:
            before = messages[:turn]
            context = self.next_prompt_ids(before, segments[-1].ids) if segments and self.template else None
            reply = self.reply_ids(before, messages[turn])
            # OLMo's template has one stop for the last turn, and another for the rest.
            may_replace_stop = turn != turns[-1] and reply[-1] not in self.role_stop_ids
            if may_replace_stop and (stop := self.token_after_reply(TEST_QUESTION)) in self.stop_ids:
                reply[-1] = stop
            add_turn(segments, Segment.of(context or self.prompt_ids(before), reply, []))
        return segments

    def reply_ids(self, before: list[Message], message: Message) -> list[int]:
        """Return the tokens that the model must write after `before` to give `message`, stop token included."""
        if self.template is None:
            stop = self.tokenizer.eos_token_id
            return [*self.encode(message["content"]), min(self.stop_ids) if stop is None else stop]
        text = message["content"] + json.dumps(message.get("tool_calls", []), ensure_ascii=False)
        if self.stop_ids.intersection(self.encode(text)):
            raise InputError("The reply holds a stop token. Remove it: the chat template adds its own.")
        context = self.render(before, True)
        if isinstance(self.calls, NativeFormat):
            reply = self.encode(self.calls.completion_text(message, context))
            reply += [self.calls.stop] if "tool_calls" in message else []
        elif (whole := self.render([*before, message], False)).startswith(context):
            reply = self.encode(whole[len(context) :])
        else:  # it rewrites a finished reply, so the reply is taken as the model would have to write it
            text = (self.calls.format_messages([*before, message])[-1] if self.calls else message)["content"]
            reply = self.encode(reasoning.continuation(context, text))
        end = next((index + 1 for index, id in enumerate(reply) if id in self.stop_ids), None)
        if end is not None:
            return reply[:end]
        if (stop := self.end_of_turn()) is None:
            raise InputError(
                "The chat template ends a reply with no stop token, so the model would never learn to stop. "
                "Set `model.chat_template` to one that writes it."
            )
        return [*reply, stop]


def as_written(message: Message) -> Message:
    return {"role": message["role"], "content": message["written"]} if "written" in message else message


def with_fixed_date(template: str) -> str:
    return re.sub(r"""strftime_now\((['"])(.*?)\1\)""", lambda call: repr(TODAY.strftime(call[2])), template)
