"""Prompts that a data set has already put through a chat template."""

import re

from whyrl.envs import Message
from whyrl.envs.fields import ROLES
from whyrl.trainer.rollout import reasoning
from whyrl.trainer.rollout.chat_template import TEST_QUESTION, ChatTemplate

ROLE = "(system|user|assistant|model)"
# How ChatML, Llama 3 and Gemma open a turn, and how they close it.
FAMILIES = (
    (re.compile(rf"<\|im_start\|>{ROLE}(?:\n|\Z)"), "<|im_end|>"),
    (re.compile(rf"<\|start_header_id\|>{ROLE}<\|end_header_id\|>\n{{0,2}}"), "<|eot_id|>"),
    (re.compile(rf"<start_of_turn>{ROLE}(?:\n|\Z)"), "<end_of_turn>"),
)
START_TOKENS = ("", "<s>", "<bos>", "<|begin_of_text|>")
FIRST_MARK = re.compile(r"<[^>]*>|\[[^\]]*\]|\S+")


def as_turns(text: str) -> list[Message]:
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
