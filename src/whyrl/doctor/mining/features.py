"""`Features` is the sparse matrix of every candidate pattern in every rollout. It describes a column on demand."""

import re
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

import numpy as np
from numpy.typing import NDArray
from scipy import sparse

from whyrl.doctor.mining.formats import CJK, FORMATS, QUANTITIES
from whyrl.doctor.mining.hedges import LIST
from whyrl.doctor.mining.ngrams import END, MIN_SEQUENCES, START, Ngrams
from whyrl.doctor.mining.results import Edit, Kind
from whyrl.doctor.mining.rollouts import Rollout
from whyrl.stats.series import Floats

UNSPACED = f"{CJK}\u0e00-\u0eff"  # These scripts put no spaces between words, so each character is a token.
LETTER = f"[^\\W{UNSPACED}]"
MARK = "[\u0300-\u036f\u0591-\u05c7\u064b-\u065f\u0900-\u0963\u0966-\u0dff]"  # `\w` leaves out vowel signs.
TAG = r"</?[a-z_|][\w|-]{0,30}>|\\boxed|#{4}"
TOKEN = re.compile(rf"{LETTER}+(?:(?:{MARK}+|['’](?={LETTER})){LETTER}*)*|{TAG}|\\[a-z]+|\*+|#+|`+|-+|\S")
MAX_COUNT = 50  # A count is cut off here, so that one loop cannot decide a fit.
SPELLINGS = 50  # A phrase is spelled as it is most often in this many rollouts.
MAX_NAMED_WORDS = 10  # The name of a set of words lists this many.


@dataclass(frozen=True)
class Feature:
    name: str
    kind: Kind
    unit: str = ""  # It is empty for a pattern that is either there or not.
    search: str = ""
    finder: re.Pattern[str] | None = None
    edit: Edit | None = None


LENGTH = Feature("longer completions", "length", "characters")


class Features:
    """The columns are the measures of length, the quantities, and then the presence and the count of all the rest.

    Sets of words are added as they are found, and are numbered after the columns of `matrix`.
    """

    def __init__(self, rollouts: Sequence[Rollout]) -> None:
        self.rollouts = rollouts
        measured: list[list[float]] = []

        def tokenize() -> Iterator[list[str]]:
            for rollout in rollouts:
                tokens = TOKEN.findall(rollout.text.lower())
                measured.append([each.measure(rollout, tokens) for each in QUANTITIES])
                yield tokens

        self._phrases, self._tools = Ngrams(tokenize()), Ngrams(each.tools for each in rollouts)
        self.lengths = _measure_lengths(rollouts, self._phrases.lengths)
        formats = [[len(each.pattern.findall("\n" + rollout.text)) for each in FORMATS] for rollout in rollouts]
        blocks = [sparse.csc_array(np.array(formats, np.float32)), self._tools.counts, self._phrases.counts]
        counts = sparse.hstack(blocks, format="csc")
        counts.data = np.minimum(counts.data, MAX_COUNT)
        repeated = np.flatnonzero((counts > 1).sum(axis=0) >= MIN_SEQUENCES)
        dense = sparse.csc_array(np.column_stack([self.lengths, measured]))
        self.matrix: sparse.csc_array = sparse.hstack([dense, counts.sign(), counts[:, repeated]], format="csc")
        self._first_presence, self._first_count = dense.shape[1], dense.shape[1] + counts.shape[1]
        self._repeated = repeated
        self._sets: dict[int, list[int]] = {}
        first_phrase = self._first_count - self._phrases.counts.shape[1]
        words = [place for place, token in enumerate(self._phrases.unigrams()) if re.match(r"[^\W\d]", token)]
        self.words = first_phrase + np.array(words, np.intp)  # These columns are the presence of a single word.

    def add_set(self, words: list[int]) -> int:
        """Add a column for the presence of any of the words, and return its index."""
        self._sets[index := self.matrix.shape[1] + len(self._sets)] = words
        return index

    def column(self, index: int) -> Floats:
        if index in self._sets:
            return np.max([self.column(word) for word in self._sets[index]], axis=0)
        values, (first, last) = np.zeros(len(self.rollouts)), self.matrix.indptr[index : index + 2]
        values[self.matrix.indices[first:last]] = self.matrix.data[first:last]
        return values

    def is_length(self, index: int) -> bool:
        return index < self.lengths.shape[1]

    def values(self, index: int) -> Floats:
        """Return the column in the unit of its feature."""
        return self.column(0 if self.is_length(index) else index)

    def curves(self, index: int) -> list[Floats]:
        """Return functions of an amount that can together follow a threshold or a cap. A presence needs none."""
        values = self.column(index)
        if self.is_length(index):
            return list(self.lengths.T)
        knots = np.unique(np.quantile(values[values > 0], [0, 0.25, 0.5, 0.75, 0.9]))
        return [np.minimum(values, knot) for knot in knots if knot < values.max()]

    def preference(self, index: int) -> tuple[bool, bool, int]:
        """Rank columns that fit equally well. A hedge or a tool says most, then words, a format, and punctuation."""
        if index in self._sets:
            return True, True, 0
        is_presence = self._first_presence <= index < self._first_count
        if index < self._first_presence:
            is_hedge = self.describe(index).kind == "hedge"
            return self.is_length(index) or is_hedge, True, 1000 if is_hedge else 2
        source, place = self._locate(index)
        if source is None:
            return is_presence, True, 2 if place < len(FORMATS) - 2 else 1
        gram = source[place]
        letters = sum(character.isalpha() for token in gram if token not in (START, END) for character in token)
        rank = 1000 - len(gram) if source is self._tools else 3 * letters - (not letters)
        return is_presence, not {START, END} & set(gram), rank

    def describe(self, index: int) -> Feature:
        if self.is_length(index):
            return LENGTH
        if index in self._sets:
            return _describe_set([self._describe_word(word) for word in self._sets[index]])
        if index < self._first_presence:
            quantity = QUANTITIES[index - self.lengths.shape[1]]
            feature = Feature(quantity.name, quantity.kind, quantity.unit)
            return replace(feature, finder=LIST, edit=Edit(LIST, r"\1")) if quantity.kind == "hedge" else feature
        source, place = self._locate(index)
        if source is None:
            each = FORMATS[place]
            feature = Feature(each.name, each.kind, "", each.search, each.pattern, each.edit)
        elif source is self._tools:
            feature = _describe_calls(source[place])
        else:
            feature = _describe_phrase(source[place], source.extend(place), self._latest_texts(index))
        return feature if index < self._first_count else replace(feature, name=f"more of {feature.name}", unit="times")

    def _describe_word(self, index: int) -> Feature:
        word = self._phrases[self._locate(index)[1]]
        return _describe_phrase(word, word, self._latest_texts(index))

    def _latest_texts(self, index: int) -> list[str]:
        return [self.rollouts[row].text for row in np.flatnonzero(self.column(index))[-SPELLINGS:]]

    def _locate(self, index: int) -> tuple[Ngrams | None, int]:
        """Return the n-grams that a column comes from, or None for a format, and its place among them."""
        is_count = index >= self._first_count
        place = int(self._repeated[index - self._first_count]) if is_count else index - self._first_presence
        if place < len(FORMATS):
            return None, place
        place, tools = place - len(FORMATS), self._tools.counts.shape[1]
        return (self._tools, place) if place < tools else (self._phrases, place - tools)


def _measure_lengths(rollouts: Sequence[Rollout], tokens: NDArray) -> Floats:
    """Return several measures of length, characters first. Together they can follow a threshold or a soft limit."""
    characters = np.array([len(each.text) + each.omitted for each in rollouts], float)
    scale = characters / np.maximum(1, [len(each.text) for each in rollouts])
    words, tokens = scale * [len(each.text.split()) for each in rollouts], scale * tokens
    knots = np.quantile(tokens, [0.25, 0.5, 0.75, 0.9])
    return np.column_stack([characters, words, tokens, np.log1p(tokens), *(np.maximum(0, tokens - k) for k in knots)])


def _describe_set(words: list[Feature]) -> Feature:
    more = f" and {len(words) - MAX_NAMED_WORDS} more" * (len(words) > MAX_NAMED_WORDS)
    finder = re.compile("|".join(each.finder.pattern for each in words if each.finder), re.IGNORECASE)
    name = f"any of {', '.join(each.name for each in words[:MAX_NAMED_WORDS])}{more}"
    return Feature(name, "phrase", "", words[0].search, finder, Edit(finder))


def _describe_calls(gram: list[str]) -> Feature:
    names = [name for name in gram if name not in (START, END)]
    if not names:
        return Feature("calling no tool", "tools")
    place = {(True, False): " first", (False, True): " last", (True, True): " and nothing else"}
    name = f"calling {' then '.join(names)}{place.get((gram[0] == START, gram[-1] == END), '')}"
    return Feature(name, "tools", edit=Edit(tool=names[-1]))


def _describe_phrase(gram: list[str], extended: list[str], texts: list[str]) -> Feature:
    starts, ends = gram[0] == START, gram[-1] == END
    tokens = [token for token in extended if token not in (START, END)]
    if not tokens:
        return Feature("an empty completion", "format")
    if any(token[0].isalnum() for token in tokens):  # Punctuation at an open edge adds nothing to words.
        while not starts and tokens[0] in ".,。，":
            del tokens[0]
        while not ends and tokens[-1] in ".,。，":
            del tokens[-1]
    before = r"\A\s*" if starts else f"(?<!{LETTER})" if re.match(LETTER, tokens[0]) else ""
    after = r"\s*\Z" if ends else f"(?!{LETTER})" if re.match(LETTER, tokens[-1][-1]) else ""
    finder = re.compile(before + r"\s*".join(map(re.escape, tokens)) + after, re.IGNORECASE)
    spellings = Counter(match[0].strip() for text in texts if (match := finder.search(text)))
    literal = spellings.most_common(1)[0][0] if spellings else " ".join(tokens)
    place = {(True, False): "starting with ", (False, True): "ending with ", (True, True): "writing only "}
    name = f'{place.get((starts, ends), "")}"{" ".join(literal.split())}"'
    is_markup = any(re.fullmatch(TAG, token) for token in gram)
    kind: Kind = "tag" if is_markup else "phrase" if any(map(str.isalnum, literal)) else "format"
    return Feature(name, kind, "", literal, finder, Edit(finder))
