"""Reasoning in a turn: how models mark it, and how much of it a chat template has already written."""

import re

# Other models' markers, mapped to the tags that graders and transcripts know.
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
    """Return what a prompt has already written of the reply: an opening think tag, an empty thought, or ""."""
    return PREFILL.findall(context[-64:])[0]


def opened(context: str) -> str:
    """Return the prefill if it leaves a thought open, and "" otherwise."""
    return "" if CLOSE.search(start := prefill(context)) else start


def split_after_reasoning(written: str) -> tuple[str, str]:
    """Return a turn up to the end of its last thought, and the rest."""
    end = max((close.end() for close in CLOSE.finditer(written)), default=0)
    return written[:end], written[end:]


def split(content: str) -> tuple[str | None, str]:
    """Return a message's reasoning (None if it has no think tags), and the rest of its text."""
    thought, end, answer = content.rpartition("</think>")
    if not end and not content.lstrip().startswith("<think>"):
        return None, content
    thought, answer = (thought, answer) if end else (content, "")
    return thought.strip().removeprefix("<think>").strip(), answer.strip()


def continuation(context: str, reply: str) -> str:
    """Return the text that the model must write after `context` to give `reply`."""
    if not opened(context):
        return reply
    return reply.lstrip().removeprefix("<think>").lstrip() if "</think>" in reply else f"</think>\n\n{reply}"


def strip_repeated_opening(context: str, prefilled: str) -> str:
    """Return a prefilled reply without its opening think tag, if the context has already written that."""
    return prefilled.lstrip().removeprefix("<think>").lstrip() if opened(context) else prefilled
