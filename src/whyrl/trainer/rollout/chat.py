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
from whyrl.rewards.math.extract import ANSWER_TAGS
from whyrl.trainer.models.loading import ModelSource, short_error
from whyrl.trainer.rollout import reasoning, templated
from whyrl.trainer.rollout.demonstrations import demonstration
from whyrl.trainer.rollout.episode import Segment
from whyrl.trainer.rollout.tool_calls import call_format
from whyrl.trainer.rollout.tool_calls.format import CallFormat
from whyrl.trainer.rollout.tool_calls.infer import infer_tool_format
from whyrl.trainer.rollout.tool_calls.markup import markup, spaced_out
from whyrl.trainer.rollout.tool_calls.native import QUESTION, Native

# Some templates tell the model the date. With the real one, a run's prompts would change at midnight.
TODAY = date(2025, 1, 1)
REPLY = {"role": "assistant", "content": "<reply>"}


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
        if isinstance(chat.native, Native):  # one sampler serves every episode, whatever its tools
            chat.stop_ids |= {chat.native.stop}
        return chat

    def with_tools(self, tools: list[Schema]) -> "Chat":
        if tools and (key := json.dumps(tools)) not in self.equipped:
            self.equipped[key] = replace(self, calls=call_format(self, tools), equipped={})
        return self.equipped[key] if tools else self

    @cached_property
    def native(self) -> Native | str:
        """The template's own format of calls, or why it has none that can be used."""
        return infer_tool_format(self)

    def end_of_turn(self) -> int | None:
        """The special token with which the template closes a reply. Base models often do not declare it as a stop."""
        if (id := self.after_reply()) is not None:
            return id if self.is_special(id) else None
        return id if (id := self.after_reply(QUESTION)) in self.stop_ids else None  # GLM stops on `<|user|>`

    def after_reply(self, *following: Message) -> int | None:
        if self.template is None:
            return None
        text = self.render([QUESTION, REPLY, *following], False)
        return next(iter(self.encode(text.rpartition(REPLY["content"])[2].lstrip())), None)

    @cached_property
    def handovers(self) -> set[int | None]:
        """Stops that also say who speaks next, so that no other stop can take their place."""
        calling: set[int | None] = {self.calls.stop} if isinstance(self.calls, Native) else set()
        closing = {self.after_reply(QUESTION)}
        return closing | calling if self.after_reply() is None else calling - closing

    @cached_property
    def indent(self) -> str:
        """White space that the model writes before a reply, and that the template would add a second time."""
        if self.template is None:
            return ""
        whole = self.render([QUESTION, REPLY], False).rpartition(REPLY["content"])[0]
        return lead if (lead := whole.removeprefix(self.render([QUESTION], True))).isspace() else ""

    def is_special(self, id: int) -> bool:
        return id in (added := self.tokenizer.added_tokens_decoder) and added[id].special

    def conversation(self, prompt: str | list[Message]) -> list[Message]:
        """Return the prompt as messages. Templated text is taken apart, unless the model can read it as it is."""
        messages = [{"role": "user", "content": prompt}] if isinstance(prompt, str) else prompt
        first = int(len(messages) > 1 and messages[0]["role"] == "system")
        if self.template is None or messages[first]["role"] != "user":
            return messages
        turns = templated.as_turns(messages[first]["content"])
        is_whole = not (first or self.system_prompt or self.calls)
        if not turns or (is_whole and templated.is_in_own_template(self, messages[0])):
            return messages
        later = messages[first + 1 :]
        if later and later[0]["role"] == turns[-1]["role"] == "assistant":  # a demonstration goes on with the reply
            later[0] = later[0] | {"content": turns.pop()["content"] + later[0]["content"]}
        return [*messages[: first if turns[0]["role"] != "system" else 0], *turns, *later]

    def prompt_ids(self, prompt: str | list[Message]) -> list[int]:
        """If the prompt ends with an assistant message, the model continues that reply."""
        messages = self.conversation(prompt)
        if self.template is not None:  # it writes its own start token
            begun = messages[-1]["content"] if len(messages) > 1 and messages[-1]["role"] == "assistant" else None
            context = self.render(messages if begun is None else messages[:-1], True)
            return self.encode(context + reasoning.unwritten(context, begun or ""))
        if any(message["role"] not in ("system", "user") for message in messages):
            raise InputError("This is a conversation, but the model has no chat template. Set `model.chat_template`.")
        text = "\n\n".join(message["content"] for message in self.with_system(messages))
        has_start = self.tokenizer.bos_token and text.startswith(self.tokenizer.bos_token)
        return self.encode(text) if has_start else self.tokenizer.encode(text)

    def next_prompt_ids(self, messages: list[Message], so_far: list[int]) -> list[int]:
        """`so_far` ends with a sampled turn. Its very ids are kept, wherever the template keeps their text."""
        whole = self.render(messages, True)
        rest = self.after(self.decode(so_far[:-1]), whole)
        if not rest and isinstance(self.calls, Native):
            # The template respells calls. If it changes nothing else, the model's own spelling stays.
            turn = max(index for index, message in enumerate(messages) if message["role"] == "assistant")
            context = self.render(messages[:turn], True)
            rest = self.after(context + self.calls.spelt(messages[turn], context), whole)
        if not rest:
            return self.encode(whole)
        # The model's own stop token stands in for the template's, which may be another.
        stands_in = so_far[-1] == rest[0] or not self.handovers & {so_far[-1], rest[0]}
        return so_far + rest[1:] if stands_in else so_far[:-1] + rest

    def after(self, kept: str, whole: str) -> list[int]:
        """What follows `kept` in `whole`, if that begins with a stop token."""
        rest = self.encode(whole[len(kept) :]) if whole.startswith(kept) else []
        return rest if rest and rest[0] in self.stop_ids else []

    def demonstration(self, messages: list[Message]) -> list[Segment]:
        return demonstration(self, messages)

    def render(self, messages: list[Message], open_reply: bool) -> str:
        if templated.is_in_own_template(self, messages[0]):
            return templated.continued(self, messages[0]["content"], messages[1:], open_reply)
        messages = self.with_system(messages)
        if self.calls:
            return self.apply(self.calls.present(messages), open_reply, self.calls.template_options)
        return self.apply(list(map(as_written, messages)), open_reply, {})

    def apply(self, shown: list[Message], open_reply: bool, options: Mapping[str, Any]) -> str:
        try:
            return self.tokenizer.apply_chat_template(
                shown,
                chat_template=self.template,
                add_generation_prompt=open_reply,
                tokenize=False,
                **{**self.options, **options},
            )
        except Exception as error:  # a template can raise anything
            raise InputError(f"The chat template refuses these messages: {short_error(error)}") from None

    def with_system(self, messages: list[Message]) -> list[Message]:
        if not self.system_prompt or messages[0]["role"] == "system":
            return messages
        return [{"role": "system", "content": self.system_prompt}, *messages]

    def encode(self, text: str) -> list[int]:
        return self.tokenizer.encode(text, add_special_tokens=False)

    def decode(self, ids: list[int]) -> str:
        return self.tokenizer.decode(ids, clean_up_tokenization_spaces=False)

    def read_turn(self, ids: list[int], prompt: list[int], make_calls: bool) -> tuple[Message, list[Call]]:
        """A turn that was cut off makes no calls, and the one that it began is no part of its answer."""
        # With the thought's opening, or a template that keeps the turn would show only its closing tag.
        written = reasoning.opened(self.decode(prompt[-32:])) + self.decode(self.without_stop(ids))
        written = written.removeprefix(self.indent)
        content = self.plain(written, None) if self.calls else self.text(ids, prompt)
        calls: list[Call] = []
        is_native = isinstance(self.calls, Native)
        is_thinking = content.lstrip().startswith("<think>") and "</think>" not in content
        if self.calls and (is_native or not is_thinking):
            rest, calls = self.calls.parse(written, finished=make_calls)
            content = self.plain(rest, None).strip() if calls or is_native else content
        if "<|channel|>" in written:  # gpt-oss's template refuses to be handed its own channels
            written = reasoning.split(self.plain(written, None))[1]
        return {"role": "assistant", "content": content, "written": written}, calls if make_calls else []

    def read_continuation(
        self, messages: list[Message], ids: list[int], make_calls: bool
    ) -> tuple[Message, list[Call]]:
        """`read_turn` for the rest of a reply that the last message began. The turn includes that beginning."""
        context = self.render(messages[:-1], True)
        begun = self.encode(reasoning.unwritten(context, messages[-1]["content"]))
        return self.read_turn(begun + ids, self.encode(context), make_calls)

    def defused(self, text: str) -> str:
        """Text from outside stays text: markup that it spells must not end a turn or a result, or open one."""
        return spaced_out(self.markup, text)

    def disarmed(self, text: str) -> str:
        return spaced_out(self.special_tokens, text)

    @cached_property
    def markup(self) -> re.Pattern[str]:
        return markup(self)

    def without_stop(self, ids: list[int]) -> list[int]:
        return ids[:-1] if ids and ids[-1] in self.stop_ids else ids

    def text(self, ids: list[int], prompt: list[int] | None = None) -> str:
        """What the grader reads: the reply without special tokens, its reasoning marked by think tags."""
        return self.plain(self.decode(self.without_stop(ids)), prompt)

    def plain(self, text: str, prompt: list[int] | None) -> str:
        text = self.special_tokens.sub("", reasoning.with_think_tags(text))
        # Reasoning that the prompt opened and that never closed must not pass for an answer.
        still_thinking = prompt and "</think>" not in text and reasoning.opened(self.decode(prompt[-32:]))
        return f"<think>{text}" if still_thinking else text

    @cached_property
    def special_tokens(self) -> re.Pattern[str]:
        """Those that frame the conversation. Tags that mark a part of a reply are text, which graders must see."""
        special = {token.content for token in self.tokenizer.added_tokens_decoder.values() if token.special}
        free = {token for token in special if token not in (self.template or "")} - {self.tokenizer.eos_token}
        pairs = [(token, closing) for token in free if (closing := token.replace("<", "</", 1)) in free - {token}]
        tags = {"<think>", "</think>", *ANSWER_TAGS, *(tag for pair in pairs for tag in pair)} - {"<s>", "</s>"}
        return re.compile("|".join(map(re.escape, sorted(special - tags))) or "(?!)")


def as_written(message: Message) -> Message:
    return {"role": message["role"], "content": message["written"]} if "written" in message else message


def with_fixed_date(template: str) -> str:
    return re.sub(r"""strftime_now\((['"])(.*?)\1\)""", lambda call: repr(TODAY.strftime(call[2])), template)
