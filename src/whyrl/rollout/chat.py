"""The one place where messages become tokens, for training, evaluation and SFT alike."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

from whyrl.envs.problems import Message
from whyrl.errors import InputError
from whyrl.files.text import read_text
from whyrl.models.loading import ModelSource, first_line
from whyrl.rollout.episode import Segment


@dataclass
class Chat:
    tokenizer: Any
    template: str | None  # None: text prompts go in as they are
    system_prompt: str
    stop_ids: frozenset[int]

    @classmethod
    def of(cls, source: ModelSource, template_file: str = "", system_prompt: str = "") -> "Chat":
        tokenizer = source.tokenizer
        if template_file:  # set on the tokenizer, so that the export renders as training did
            tokenizer.chat_template = None if template_file == "none" else read_text(Path(template_file))
        template = tokenizer.get_chat_template() if tokenizer.chat_template else None
        chat = cls(tokenizer, template, system_prompt, source.stop_ids)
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
        if not whole.startswith(context):
            raise InputError(
                "The chat template writes a finished reply differently from how it opens one, so the assistant's "
                "tokens cannot be told apart. Set `model.chat_template` to one that does not."
            )
        reply = self.encode(whole[len(context) :])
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
            )
        except Exception as error:  # a template can raise anything
            raise InputError(f"The chat template refuses these messages: {first_line(error)}") from None

    def with_system(self, messages: list[Message]) -> list[Message]:
        if not self.system_prompt or messages[0]["role"] == "system":
            return messages
        return [{"role": "system", "content": self.system_prompt}, *messages]

    def encode(self, text: str) -> list[int]:
        return self.tokenizer.encode(text, add_special_tokens=False)

    def text(self, ids: list[int]) -> str:
        """What the grader reads: the reply, without its stop token."""
        return self.tokenizer.decode(ids[:-1] if ids and ids[-1] in self.stop_ids else ids, skip_special_tokens=True)
