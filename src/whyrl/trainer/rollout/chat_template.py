"""A tokenizer with its chat template. The tool-call formats are built on this, and `chat` on both."""

import re
from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from whyrl.envs import Message
from whyrl.errors import InputError
from whyrl.rewards.math.extract import ANSWER_TAGS
from whyrl.trainer.models.loading import short_error
from whyrl.trainer.rollout import reasoning

Options = Mapping[str, Any]  # keyword arguments for a template
TEST_QUESTION = {"role": "user", "content": "Hi"}  # rendered to find out what a template does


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
