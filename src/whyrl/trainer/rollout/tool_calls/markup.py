"""The markup with which a chat tells its speakers apart, and which text from outside must not spell."""

import re
from contextlib import suppress
from typing import TYPE_CHECKING

from whyrl.errors import InputError
from whyrl.trainer.rollout.tool_calls.infer import RESULT, WORDS, turn
from whyrl.trainer.rollout.tool_calls.native import QUESTION
from whyrl.trainer.rollout.tool_calls.syntax import TAG

if TYPE_CHECKING:
    from whyrl.trainer.rollout.chat import Chat


def markup(chat: "Chat") -> re.Pattern[str]:
    """Special tokens, other added tokens that the template writes, and plain tags around turns and results."""
    frames = []
    probes = [([turn(content=WORDS), QUESTION], WORDS)]
    if chat.calls:
        probes.append(([turn({"key": WORDS}), RESULT], WORDS))
    for messages, start in probes:
        with suppress(InputError):
            text = chat.render([QUESTION, *messages], True).rpartition(start)[2]
            stops = (text.find(chat.decode([id])) for id in chat.stop_ids)
            frames.append(text[min((at for at in stops if at >= 0), default=0) :])
    written = "".join([chat.template or "", *frames])
    added = [token.content for token in chat.tokenizer.added_tokens_decoder.values()]
    tokens = [token for token in added if re.search(r"[^\w\s]", token) and len(token) > 2 and token in written]
    tags = [tag.split()[0] for tag in TAG.findall("".join(frames))]  # of one with attributes, its name
    return re.compile("|".join([chat.special_tokens.pattern, *map(re.escape, sorted({*tokens, *tags}))]))


def spaced_out(marks: re.Pattern[str], text: str) -> str:
    """With a space after the first character of each mark. Marks may overlap."""
    return re.sub(f"(?={marks.pattern}).", r"\g<0> ", text, flags=re.DOTALL) if marks.search(text) else text
