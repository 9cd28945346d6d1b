"""Reasoning in a turn: how models mark it, and how much of it a chat template has written for them."""

import re

# Other models' marks, as the tags that graders and transcripts know.
CHANNELS = {
    "<|channel|>analysis<|message|>": "<think>",  # gpt-oss
    "<|end|><|start|>assistant<|channel|>final<|message|>": "</think>",
    "<|channel|>final<|message|>": "",
    "<|channel>thought\n": "<think>",  # Gemma 4
    "<channel|>": "</think>",
    "[THINK]": "<think>",  # Mistral
    "[/THINK]": "</think>",
}
OPEN = re.compile(r"<think>|<\|channel>thought|\[THINK\]")
CLOSE = re.compile(r"</think>|<channel\|>|\[/THINK\]")
EMPTY = re.compile(rf"\A\s*(?:(?:{OPEN.pattern})\s*)?(?:{CLOSE.pattern})\s*")
PREFILL = re.compile(rf"(?:(?:{OPEN.pattern})\s*)?(?:(?:{CLOSE.pattern})\s*)?\Z")


def with_think_tags(text: str) -> str:
    for mark, tag in CHANNELS.items():
        text = text.replace(mark, tag)
    return text


def prefill(context: str) -> str:
    """What a prompt has already written of the reply: the opening of a thought, an empty one, or nothing."""
    return PREFILL.findall(context[-64:])[0]


def opened(context: str) -> str:
    """The prefill, if it leaves the model in a thought."""
    return "" if CLOSE.search(start := prefill(context)) else start


def set_apart(written: str) -> tuple[str, str]:
    """A turn up to the end of its last thought, and the rest."""
    end = max((close.end() for close in CLOSE.finditer(written)), default=0)
    return written[:end], written[end:]


def split(content: str) -> tuple[str | None, str]:
    """A message's thought (None if it has not even an empty one), and its other words."""
    thought, end, words = content.rpartition("</think>")
    if not end and not content.lstrip().startswith("<think>"):
        return None, content
    thought, words = (thought, words) if end else (content, "")
    return thought.strip().removeprefix("<think>").strip(), words.strip()


def continuation(context: str, reply: str) -> str:
    if not opened(context):
        return reply
    return reply.lstrip().removeprefix("<think>").lstrip() if "</think>" in reply else f"</think>\n\n{reply}"


def unwritten(context: str, begun: str) -> str:
    """Return a begun reply without the opening of a thought, if the context has already written that."""
    return begun.lstrip().removeprefix("<think>").lstrip() if opened(context) else begun
