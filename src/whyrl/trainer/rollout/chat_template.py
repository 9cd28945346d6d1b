"""A tokenizer with its chat template. The tool-call formats are built on this, and `chat` on both."""

import re
from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from whyrl.envs import Message
from whyrl.envs.fields import ROLES
from whyrl.errors import InputError
from whyrl.rewards.math.extract import ANSWER_TAGS
from whyrl.trainer.models.loading import short_error
from whyrl.trainer.rollout import reasoning

Options = Mapping[str, Any]  # keyword arguments for a template
TEST_QUESTION = {"role": "user", "content": "Hi"}  # rendered to find out what a template does
ROLE = "(system|user|assistant|model)"
# How ChatML, Llama 3 and Gemma open a turn, and how they close it.
FAMILIES = (
    (re.compile(rf"<\|im_start\|>{ROLE}(?:\n|\Z)"), "<|im_end|>"),
    (re.compile(rf"<\|start_header_id\|>{ROLE}<\|end_header_id\|>\n{{0,2}}"), "<|eot_id|>"),
    (re.compile(rf"<start_of_turn>{ROLE}(?:\n|\Z)"), "<end_of_turn>"),
)
START_TOKENS = ("", "<s>", "<bos>", "<|begin_of_text|>")
FIRST_MARK = re.compile(r"<[^>]*>|\[[^\]]*\]|\S+")


@dataclass
class ChatTemplate:
    """Converts between messages, text and tokens. It knows nothing of tools."""

    tokenizer: Any
    template: str | None  # None: text prompts go in as they are
    system_prompt: str
    options: Options
    stop_ids: frozenset[int]

    def apply_template(self, messages: list[Message], add_generation_prompt: bool, options: Options) -> str:
        try:
            return self.tokenizer.apply_chat_template(
                messages,
                chat_template=self.template,
                add_generation_prompt=add_generation_prompt,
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

    def is_special(self, id: int) -> bool:
        return id in (added := self.tokenizer.added_tokens_decoder) and added[id].special

    def without_stop(self, ids: list[int]) -> list[int]:
        return ids[:-1] if ids and ids[-1] in self.stop_ids else ids

    def text(self, ids: list[int], prompt: list[int] | None = None) -> str:
        """Return what the grader reads: the reply without special tokens, with its reasoning in think tags."""
        return self.strip_special_tokens(self.decode(self.without_stop(ids)), prompt)

    def strip_special_tokens(self, text: str, prompt: list[int] | None) -> str:
        text = self.special_tokens.sub("", reasoning.with_think_tags(text))
        # Reasoning that the prompt opened and that never closed must not pass for an answer.
        still_thinking = prompt and "</think>" not in text and reasoning.opened(self.decode(prompt[-32:]))
        return f"<think>{text}" if still_thinking else text

    def escape_special_tokens(self, text: str) -> str:
        return escape_matches(self.special_tokens, text)

    @cached_property
    def special_tokens(self) -> re.Pattern[str]:
        """A pattern for the tokens that frame a conversation. Tags within a reply are text, which graders must see."""
        special = {token.content for token in self.tokenizer.added_tokens_decoder.values() if token.special}
        unused = {token for token in special if token not in (self.template or "")} - {self.tokenizer.eos_token}
        pairs = [(token, closing) for token in unused if (closing := token.replace("<", "</", 1)) in unused - {token}]
        tags = {"<think>", "</think>", *ANSWER_TAGS, *(tag for pair in pairs for tag in pair)} - {"<s>", "</s>"}
        return re.compile("|".join(map(re.escape, sorted(special - tags))) or "(?!)")


def escape_matches(pattern: re.Pattern[str], text: str) -> str:
    """Insert a space after the first character of each match. Matches may overlap."""
    return re.sub(f"(?={pattern.pattern}).", r"\g<0> ", text, flags=re.DOTALL) if pattern.search(text) else text


def parse_templated_prompt(text: str) -> list[Message]:
    """Return the messages of a text in a well-known template, or none. The last may be a prefilled reply."""
    for opening, closing in FAMILIES:
        start, *parts = opening.split(text)
        turns = [
            {"role": ROLES[role], "content": content} for role, content in zip(parts[::2], parts[1::2], strict=True)
        ]
        if start.strip() in START_TOKENS and any(turn["role"] == "user" for turn in turns):
            closed = [turn | {"content": turn["content"].partition(closing)[0]} for turn in turns]
            is_prefilled = parts[-1].strip() and closing not in parts[-1]  # a finished reply would give the answer away
            return closed if is_prefilled or closed[-1]["role"] != "assistant" else closed[:-1]
    return []


def is_in_own_template(chat: ChatTemplate, message: Message) -> bool:
    """Return whether the message is a whole prompt in the model's own template, with the reply left open."""
    text = message["content"].lstrip()
    if message["role"] != "user" or not text.startswith(("<", "[")):
        return False
    head, _, tail = chat.apply_template([TEST_QUESTION], True, {}).rpartition(TEST_QUESTION["content"])
    reply_header = tail.removesuffix(reasoning.prefill(tail)).strip()
    first = FIRST_MARK.search(head.removeprefix(chat.tokenizer.bos_token or ""))
    opens_alike = chat.special_tokens.match(text) or (first and text.startswith(first[0]))
    if not (opens_alike and reply_header and reply_header in text):
        return False
    return not chat.stop_ids.intersection(chat.encode(text.rpartition(reply_header)[2]))
