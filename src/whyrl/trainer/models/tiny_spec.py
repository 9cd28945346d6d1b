"""The specification of a tiny model. It is apart from `tiny_models` so that declaring one needs no PyTorch."""

import random
from collections.abc import Callable, Sequence
from dataclasses import dataclass

TEMPLATE = (
    "{% for message in messages %}<{{ message.role }}> {{ message.content }}"
    "{% if message.role == 'assistant' %}<end>{% endif %}{% endfor %}"
    "{% if add_generation_prompt %}<assistant>{% endif %}"
)
# A model this small cannot read the tool descriptions, which precede a blank line, so this template drops them.
AGENT_TEMPLATE = (
    "{% for message in messages %}<{{ message.role }}>{{ message.content.split('\\n\\n')[-1] }}"
    "{% if message.role == 'assistant' %}<end>{% endif %}{% endfor %}"
    "{% if add_generation_prompt %}<assistant>{% endif %}"
)


@dataclass(frozen=True)
class TinyModelSpec:
    name: str
    examples: Callable[[random.Random, int], list[str]]  # returns that many rendered conversations for SFT
    words: Sequence[str]  # its vocabulary, besides the numbers
    steps: int
    tags: Sequence[str] = ()  # tokens that are never split
    template: str = TEMPLATE
    roles: Sequence[str] = ("<user>", "<assistant>")  # the special tokens with which the template opens a turn
    peak_lr: float = 5e-3
    experts: int = 0  # per layer; 0 is a dense model
    heads: int = 4  # They share 64 dimensions. vLLM serves only heads of 32 or more.
    layers: int = 2
