"""`[search]`: the corpus and retriever behind the `search` environment."""

import re
from collections.abc import Iterator
from typing import TYPE_CHECKING, Literal

from pydantic import Field

from whyrl.recipe.table import Part

if TYPE_CHECKING:
    from whyrl.recipe.schema import Recipe


class Search(Part):
    paths = ("corpus", "encoder")

    corpus: str = ""
    """The passages: a JSONL, JSON, CSV, Parquet or text file, a folder of them, or `builtin:facts`."""
    retriever: Literal["bm25", "dense", "http"] = "bm25"
    """By words, by E5's embeddings, or from a server that speaks Search-R1's protocol."""
    encoder: str = Field("intfloat/e5-small-v2", min_length=1)
    """For `dense`: an E5 model, as a hub id or a folder."""
    url: str = ""
    """For `http`: the server's endpoint, such as `http://127.0.0.1:8000/retrieve`."""
    top_k: int = Field(3, ge=1, le=100)
    """The most passages that a search shows."""
    metric: Literal["exact-match", "f1"] = "exact-match"
    """Correctness. `f1` gives partial credit by words, to an answer that has most of its words right."""

    def impossible(self, recipe: "Recipe") -> Iterator[str]:
        if recipe.task.env != "search":
            return
        if self.retriever != "http" and not self.corpus:
            yield '`search.corpus` is missing. Name the passages to search, or set `search.retriever = "http"`.'
        if self.retriever == "http" and not re.match(r"https?://[^\s/]", self.url):
            yield "`search.url` must be the retriever's endpoint, such as http://127.0.0.1:8000/retrieve."
        if recipe.rollout.max_turns < 2:
            yield "`rollout.max_turns` must be 2 or more: one turn to search, and one to answer."

    def without_effect(self, recipe: "Recipe") -> Iterator[tuple[list[str], str]]:
        if recipe.task.env != "search":
            yield self.keys, "`task.env` is not search"
            return
        if self.retriever == "http":
            yield ["corpus"], "`search.retriever` is http, and the server has its own"
        else:
            yield ["url"], "`search.retriever` is not http"
        if self.retriever != "dense":
            yield ["encoder"], "`search.retriever` is not dense"
