"""This retriever searches by keywords, with Lucene's BM25 as bm25s implements it."""

import re
import unicodedata
from array import array
from functools import cache
from pathlib import Path

import bm25s
import numpy as np
import snowballstemmer
from bm25s.stopwords import STOPWORDS_EN

from whyrl.envs.search.passages import Passage
from whyrl.envs.search.store import Store, build_once, damaged_cache_error
from whyrl.errors import InputError

K1, B = 0.9, 0.4  # These are Pyserini's defaults, which Search-R1's BM25 server uses.
STOPWORDS = frozenset(STOPWORDS_EN)
# Chinese and Japanese have no spaces, so each character counts. Indic vowel signs are part of a word, though not `\w`.
WORD = re.compile(r"[\u3040-\u9fff]|(?:[^\W_\u3040-\u9fff]|[\u0900-\u0963\u0970-\u0dff])+")
ACCENT = re.compile(r"[\u0300-\u036f]")


class Bm25:
    def __init__(self, store: Store) -> None:
        self.store = store
        folder = build_once("bm25", [store.folder.name], self.build, f"Indexing {len(store):,} passages")
        self.identity = folder.name
        try:
            self.index = bm25s.BM25.load(folder, mmap=True, show_progress=False)
        except (OSError, ValueError, EOFError):
            raise damaged_cache_error(folder) from None

    def build(self, folder: Path) -> None:
        vocabulary: dict[str, int] = {}
        stemmer = snowballstemmer.stemmer("english")

        @cache
        def token_id(word: str) -> int:
            return vocabulary.setdefault(stemmer.stemWord(word), len(vocabulary))

        documents = [
            array("i", map(token_id, split_words(passage.line))) for passage in self.store
        ]  # Half a list's size.
        if not vocabulary:
            raise InputError(f"{self.store.source}: its passages have no words to search for. Check the `text` column.")
        index = bm25s.BM25(k1=K1, b=B, csc_backend="scipy")
        index.index(bm25s.tokenization.Tokenized(documents, vocabulary), show_progress=False)
        index.save(folder, show_progress=False)

    def search(self, query: str, count: int) -> list[Passage]:
        """Return only passages that share a word with the query. Ties go to the earlier one, on every machine."""
        stems = snowballstemmer.stemmer("english").stemWords(
            split_words(query)
        )  # A stemmer has state, so none is shared.
        if not (ids := self.index.get_tokens_ids(stems)):
            return []
        scores = self.index.get_scores_from_ids(ids)
        hits = np.flatnonzero(scores > 0)
        if len(hits) > count:
            hits = hits[scores[hits] >= np.partition(scores[hits], -count)[-count]]
        return [self.store[number] for number in hits[np.argsort(-scores[hits], kind="stable")[:count]]]


def split_words(text: str) -> list[str]:
    plain = ACCENT.sub("", unicodedata.normalize("NFKD", text).casefold())
    return [word for word in WORD.findall(plain) if word not in STOPWORDS]
