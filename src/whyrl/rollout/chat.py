"""The one place where messages become tokens, for training, evaluation and SFT alike."""

import json
import re
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from datetime import date
from functools import cached_property
from pathlib import Path
from typing import Any

from whyrl.envs import Call, Message
from whyrl.envs.tools import Schema
from whyrl.errors import InputError
from whyrl.files.text import read_text
from whyrl.models.loading import ModelSource, gist
from whyrl.models.packing import shared_prefix
from whyrl.rollout.calls import call_format
from whyrl.rollout.calls.format import CallFormat
from whyrl.rollout.episode import Segment, add_turn

# Some templates tell the model the date. With the real one, a run's prompts would change at midnight.
TODAY = date(2025, 1, 1)
# gpt-oss's channels, as the tags that graders know.
CHANNELS = {
    "<|channel|>analysis<|message|>": "<think>",
    "<|end|><|start|>assistant<|channel|>final<|message|>": "</think>",
    "<|channel|>final<|message|>": "",
}


@dataclass
class Chat:
    tokenizer: Any
    template: str | None  # None: text prompts go in as they are
    system_prompt: str
    options: Mapping[str, Any]
    stop_ids: frozenset[int]
    calls: CallFormat | None = None  # None: there are no tools
    equipped: dict[str, "Chat"] = field(default_factory=dict, repr=False, compare=False)  # by their tools

    @classmethod
    def of(
        cls,
        source: ModelSource,
        template_file: str = "",
        system_prompt: str = "",
        options: Mapping[str, Any] | None = None,
    ) -> "Chat":
        tokenizer = source.tokenizer
        if template_file:  # set on the tokenizer, so that the export renders as training did
            tokenizer.chat_template = None if template_file == "none" else read_text(Path(template_file))
        template = with_fixed_date(tokenizer.get_chat_template()) if tokenizer.chat_template else None
        chat = cls(tokenizer, template, system_prompt, options or {}, source.stop_ids)
        chat.stop_ids |= {id for id in (tokenizer.eos_token_id, chat.end_of_turn()) if id is not None}
        if not chat.stop_ids:
            raise InputError(f"`{source.name}` declares no end-of-sequence token. Set its tokenizer's `eos_token`.")
        return chat

    def with_tools(self, tools: list[Schema]) -> "Chat":
        if tools and (key := json.dumps(tools)) not in self.equipped:
            self.equipped[key] = replace(self, calls=call_format(self, tools), equipped={})
        return self.equipped[key] if tools else self

    def end_of_turn(self) -> int | None:
        """The special token with which the template closes a reply. Base models often do not declare it as a stop."""
        if self.template is None:
            return None
        text = self.render([{"role": "user", "content": "Hi"}, {"role": "assistant", "content": "<reply>"}], False)
        after = self.encode(text.rpartition("<reply>")[2].lstrip())
        added = self.tokenizer.added_tokens_decoder
        return after[0] if after and after[0] in added and added[after[0]].special else None

    def prompt_ids(self, prompt: str | list[Message]) -> list[int]:
        messages = [{"role": "user", "content": prompt}] if isinstance(prompt, str) else prompt
        if self.template is not None:
            return self.encode(self.render(messages, True))  # the template writes its own start token
        if any(message["role"] not in ("system", "user") for message in messages):
            raise InputError("This is a conversation, but the model has no chat template. Set `model.chat_template`.")
        return self.tokenizer.encode("\n\n".join(message["content"] for message in self.with_system(messages)))

    def next_prompt_ids(self, messages: list[Message], so_far: list[int]) -> list[int]:
        """`so_far` ends with a sampled turn. Its very ids are kept, wherever the template keeps their text."""
        whole, kept = self.render(messages, True), self.decode(so_far[:-1])
        rest = self.encode(whole[len(kept) :]) if whole.startswith(kept) else []
        # The model's own stop token stands in for the template's, which may be another.
        return so_far + rest[1:] if rest and rest[0] in self.stop_ids else self.encode(whole)

    def demonstration(self, messages: list[Message]) -> list[Segment]:
        """Each assistant turn up to its stop, in the context that the model would get."""
        turns = [index for index, message in enumerate(messages) if message["role"] == "assistant" and index]
        if not turns:
            raise InputError("There is no assistant reply to learn from.")
        if not self.calls and any("tool_calls" in message for message in messages):
            raise InputError("It calls tools, and none are described. Add a `tools` column, or set `task.env`.")
        segments: list[Segment] = []
        for turn in turns:
            add_turn(segments, Segment.of(self.prompt_ids(messages[:turn]), self.reply_ids(messages[: turn + 1]), []))
        return segments

    def reply_ids(self, messages: list[Message]) -> list[int]:
        if self.template is None:
            stop = self.tokenizer.eos_token_id
            return [*self.encode(messages[-1]["content"]), min(self.stop_ids) if stop is None else stop]
        context, whole = self.render(messages[:-1], True), self.render(messages, False)
        if whole.startswith(context):
            reply = self.encode(whole[len(context) :])
        else:  # it rewrites a finished reply, so the reply is taken as the model would have to write it
            reply = self.encode(continuation(context, self.spelt(messages, whole)))
            reply += [] if (stop := self.end_of_turn()) is None else [stop]
        end = next((index + 1 for index, id in enumerate(reply) if id in self.stop_ids), None)
        if end is None:
            raise InputError(
                "The chat template ends a reply with no stop token, so the model would never learn to stop. "
                "Set `model.chat_template` to one that writes it."
            )
        if any(id in self.stop_ids for id in self.encode(messages[-1]["content"])):
            raise InputError("The reply holds a stop token. Remove it: the chat template adds its own.")
        return reply[:end]

    def spelt(self, messages: list[Message], rendered: str) -> str:
        """The last message's text, with its calls as `rendered` has them."""
        last = messages[-1]
        if "tool_calls" not in last:
            return last["content"]
        plain = self.render([*messages[:-1], {"role": "assistant", "content": last["content"]}], False)
        start = shared_prefix(plain, rendered)
        start = len(re.sub(r"<\|?$", "", rendered[:start]))  # a call's marker may begin as the end of a turn does
        end = rendered.rfind(self.decode([stop])) if (stop := self.end_of_turn()) is not None else -1
        return last["content"] + rendered[start : end if end > start else None]

    def render(self, messages: list[Message], open_reply: bool) -> str:
        messages = self.with_system(messages)
        try:
            return self.tokenizer.apply_chat_template(
                self.calls.present(messages) if self.calls else list(map(as_written, messages)),
                chat_template=self.template,
                add_generation_prompt=open_reply,
                tokenize=False,
                **{**self.options, **(self.calls.template_options if self.calls else {})},
            )
        except Exception as error:  # a template can raise anything
            raise InputError(f"The chat template refuses these messages: {gist(error)}") from None

    def with_system(self, messages: list[Message]) -> list[Message]:
        if not self.system_prompt or messages[0]["role"] == "system":
            return messages
        return [{"role": "system", "content": self.system_prompt}, *messages]

    def encode(self, text: str) -> list[int]:
        return self.tokenizer.encode(text, add_special_tokens=False)

    def decode(self, ids: list[int]) -> str:
        return self.tokenizer.decode(ids, clean_up_tokenization_spaces=False)

    def read_turn(self, ids: list[int], prompt: list[int], make_calls: bool) -> tuple[Message, list[Call]]:
        written, text = self.decode(self.without_stop(ids)), self.text(ids, prompt)
        is_thinking = text.lstrip().startswith("<think>") and "</think>" not in text
        rest, calls = self.calls.parse(written) if self.calls and make_calls and not is_thinking else ("", [])
        return {"role": "assistant", "content": self.plain(rest, prompt) if calls else text, "written": written}, calls

    def defused(self, text: str) -> str:
        """Text from outside stays text: a special token that it spells must not end a turn or open one."""
        return self.special_tokens.sub(lambda token: f"{token[0][:1]} {token[0][1:]}" if token[0] else "", text)

    def without_stop(self, ids: list[int]) -> list[int]:
        return ids[:-1] if ids and ids[-1] in self.stop_ids else ids

    def text(self, ids: list[int], prompt: list[int] | None = None) -> str:
        """What the grader reads: the reply without special tokens, its reasoning marked by think tags."""
        return self.plain(self.decode(self.without_stop(ids)), prompt)

    def plain(self, text: str, prompt: list[int] | None) -> str:
        for marker, tag in CHANNELS.items():
            text = text.replace(marker, tag)
        text = self.special_tokens.sub("", text)
        # Reasoning that the prompt opened and that never closed must not pass for an answer.
        still_thinking = prompt and "</think>" not in text and opens_thought(self.tokenizer.decode(prompt[-8:]))
        return f"<think>{text}" if still_thinking else text

    @cached_property
    def special_tokens(self) -> re.Pattern[str]:
        special = {token.content for token in self.tokenizer.added_tokens_decoder.values() if token.special}
        return re.compile("|".join(map(re.escape, sorted(special - {"<think>", "</think>"}))))


def as_written(message: Message) -> Message:
    return {"role": message["role"], "content": message["written"]} if "written" in message else message


def with_fixed_date(template: str) -> str:
    return re.sub(r"""strftime_now\((['"])(.*?)\1\)""", lambda call: repr(TODAY.strftime(call[2])), template)


def opens_thought(context: str) -> bool:
    return context.rstrip().endswith("<think>")


def continuation(context: str, reply: str) -> str:
    if not opens_thought(context):
        return reply
    return reply.lstrip().removeprefix("<think>").lstrip() if "</think>" in reply else f"</think>\n\n{reply}"
