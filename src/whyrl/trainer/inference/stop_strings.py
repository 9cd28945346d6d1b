"""A completion ends with the token that completes a stop string, wherever the string's token boundaries fall."""

from collections.abc import Sequence
from typing import Any

from tokenizers.decoders import DecodeStream

from whyrl.errors import InputError


class StopMatcher:
    """This decodes one completion token by token, as vLLM does. Text in the prompt is never part of a match."""

    def __init__(self, tokenizer: Any, prompt: list[int], strings: Sequence[str]) -> None:
        self.backend: Any = getattr(tokenizer, "backend_tokenizer", None)
        if self.backend is None:
            raise InputError("Stop strings need a model that has a tokenizer.json. Remove `rollout.stop`.")
        # The prompt decides whether the first token begins with a space.
        self.stream = DecodeStream(ids=prompt, skip_special_tokens=False)
        self.strings, self.tail, self.longest = strings, "", max(map(len, strings))

    def is_completed_by(self, id: int) -> bool:
        """Take the next token, and return whether the text now holds a stop string."""
        try:
            piece = self.stream.step(self.backend, id)
        except Exception as error:  # tokenizers has no narrower class
            if not str(error).startswith("Invalid prefix"):
                raise
            # Bytes that are not UTF-8 have changed the text before them.
            self.stream = DecodeStream(skip_special_tokens=False)
            piece = self.stream.step(self.backend, id)
        self.tail = self.tail[-self.longest :] + (piece or "")
        return any(string in self.tail for string in self.strings)
