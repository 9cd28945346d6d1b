"""The one place where messages become tokens, for training, evaluation and SFT alike."""

import re
from collections.abc import Mapping
from dataclasses import dataclass
from datetime import date
from functools import cached_property
from pathlib import Path
from typing import Any

from whyrl.envs.problems import Message
from whyrl.errors import InputError
from whyrl.files.text import read_text
from whyrl.models.loading import ModelSource, gist
from whyrl.rollout.episode import Segment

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

    def demonstration(self, messages: list[Message]) -> list[Segment]:
        """A segment for each assistant turn: the context that the model would get, and the reply up to its stop."""
        turns = [index for index, message in enumerate(messages) if message["role"] == "assistant" and index]
        if not turns:
            raise InputError("There is no assistant reply to learn from.")
        return [
            Segment.of(self.prompt_ids(messages[:turn]), self.reply_ids(messages[: turn + 1]), []) for turn in turns
        ]

    def reply_ids(self, messages: list[Message]) -> list[int]:
        if self.template is None:
            stop = self.tokenizer.eos_token_id
            return [*self.encode(messages[-1]["content"]), min(self.stop_ids) if stop is None else stop]
        context, whole = self.render(messages[:-1], True), self.render(messages, False)
        if whole.startswith(context):
            reply = self.encode(whole[len(context) :])
        else:  # it rewrites a finished reply, so the reply is taken as the model would have to write it
            reply = self.encode(continuation(context, messages[-1]["content"]))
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

    def render(self, messages: list[Message], open_reply: bool) -> str:
        try:
            return self.tokenizer.apply_chat_template(
                self.with_system(messages),
                chat_template=self.template,
                add_generation_prompt=open_reply,
                tokenize=False,
                **self.options,
            )
        except Exception as error:  # a template can raise anything
            raise InputError(f"The chat template refuses these messages: {gist(error)}") from None

    def with_system(self, messages: list[Message]) -> list[Message]:
        if not self.system_prompt or messages[0]["role"] == "system":
            return messages
        return [{"role": "system", "content": self.system_prompt}, *messages]

    def encode(self, text: str) -> list[int]:
        return self.tokenizer.encode(text, add_special_tokens=False)

    def text(self, ids: list[int], prompt: list[int] | None = None) -> str:
        """What the grader reads: the reply without special tokens, its reasoning marked by think tags."""
        text = self.tokenizer.decode(ids[:-1] if ids and ids[-1] in self.stop_ids else ids)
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


def with_fixed_date(template: str) -> str:
    return re.sub(r"""strftime_now\((['"])(.*?)\1\)""", lambda call: repr(TODAY.strftime(call[2])), template)


def opens_thought(context: str) -> bool:
    return context.rstrip().endswith("<think>")


def continuation(context: str, reply: str) -> str:
    if not opens_thought(context):
        return reply
    return reply.lstrip().removeprefix("<think>").lstrip() if "</think>" in reply else f"</think>\n\n{reply}"
