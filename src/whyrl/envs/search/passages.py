"""This module defines passages, the retriever and encoder protocols, and how the model is shown a result."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple, Protocol

import numpy as np

from whyrl.envs.fields import as_text

NOTHING_FOUND = "No results."


class Passage(NamedTuple):
    id: str
    title: str
    text: str

    @property
    def line(self) -> str:
        return " ".join((f"{self.title}: {self.text}" if self.title else self.text).split())


class Retriever(Protocol):
    identity: str  # This changes whenever a query could find something else.

    def search(self, query: str, count: int) -> list[Passage]:
        """Return at most `count` passages, the best first. Many threads call this at once."""


class Encoder(Protocol):
    identity: str  # This identifies the weights.

    def query(self, text: str) -> np.ndarray:  # [1, width], of length 1
        """Embed a query. Many threads call this at once."""

    def passages(self, texts: Sequence[str]) -> np.ndarray:  # [texts, width], each of length 1
        """Embed passages. This is called only while an index is built."""


LoadEncoder = Callable[[str, str], Encoder]  # (name, device)


def format_passages(passages: Sequence[Passage]) -> str:
    return "\n".join(f"- {passage.line}" for passage in passages) or NOTHING_FOUND


def as_passage(cells: Mapping[str, Any]) -> Passage:
    """Read `id`, `title` and `text`, or Search-R1's `contents`, whose first line is the title in quotes."""
    id, title, text = (as_text(cells.get(key)).strip() for key in ("id", "title", "text"))
    if not text:
        text = as_text(cells.get("contents")).strip()
        first, _, rest = text.partition("\n")
        if rest and (first == title or first[0] == first[-1] == '"'):
            title, text = first.strip('"'), rest
    return Passage(id, title, text)
