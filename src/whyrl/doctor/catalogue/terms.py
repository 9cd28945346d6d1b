"""Text to search terms: word stems, the field's synonyms, and what is said of each signal.

"Loss and grad_norm are 0.0" gives the stems, the concepts `#loss`, `#gradient` and `#zero`, and the claims
`loss:zero` and `gradient:zero`. Claims are what tell rising entropy from falling entropy.
"""

import math
import re
import tomllib
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cache, lru_cache
from pathlib import Path

import snowballstemmer

CLAUSE_END = re.compile(r"[;:!?\n]|\.(?!\w)|\b(?:but|while|yet|though|although|whereas|however)\b")
NUMBER = r"-?\d+(?:\.\d+)?(?:e[-+]?\d+)?"
WORD = re.compile(rf"(?<![\w.]){NUMBER}(?![a-z\d])%?|[a-z\d]+")
NEGATIONS = {"not", "no", "never", "without", "barely", "hardly", "stop", "refus", "fail"}
NEGATED = {"up": "flat", "down": "flat", "moving": "flat", "zero": "nonzero"}
IMPLIED = {"huge": "up", "spike": "huge", "zero": "low"}  # "KL explodes" also says that it rises
REACH = 7  # the most words between a signal and its state


@dataclass(frozen=True)
class Concept:
    role: str  # a table of vocabulary.toml
    name: str


def terms(text: str) -> list[str]:
    text = re.sub(r"n['’]t\b|(?<=does|.did|..do|..is|..wo)nt\b", " not", text.lower())
    return [term for clause in CLAUSE_END.split(text) for term in _clause_terms(_stems(clause))]


def _clause_terms(stems: list[str]) -> Iterator[str]:
    yield from (stem for stem in stems if stem not in _filler() and not stem[-1].isdigit())
    concepts = list(_concepts(stems))
    yield from (f"#{concept.name}" for _, concept in concepts if concept.role != "states")
    for place, concept in concepts:
        if concept.role == "states":
            negated = not NEGATIONS.isdisjoint(stems[max(place - 3, 0) : place])
            state = NEGATED.get(concept.name) if negated else concept.name
            if state in (None, "moving"):
                continue
            yield f"#{state}"
            for signal in _subjects(place, concepts):
                yield f"{signal}:{state}"
                if state in IMPLIED:
                    yield f"{signal}:{IMPLIED[state]}"


def _concepts(stems: list[str]) -> Iterator[tuple[int, Concept]]:
    """Each phrase of the vocabulary in `stems`, with the place of its last word."""
    phrases, start = _phrases(), 0
    while start < len(stems):
        ends = range(min(start + 5, len(stems)), start, -1)
        end = next((end for end in ends if tuple(stems[start:end]) in phrases), None)
        if end:
            yield end - 1, phrases[tuple(stems[start:end])]
        start = end or start + 1


def _subjects(place: int, concepts: list[tuple[int, Concept]]) -> list[str]:
    """The signals that the state at `place` is said of: the one just after it, or the last list of them before it."""
    signals = [(at, concept.name) for at, concept in concepts if concept.role == "signals"]
    before = [(at, name) for at, name in signals if 0 < place - at <= REACH]
    if not before:
        return [name for at, name in signals if 0 < at - place <= 4][:1]
    states = [at for at, concept in concepts if concept.role == "states" and at < before[-1][0]]
    return [name for at, name in before if at > max(states, default=-1)]


def _stems(text: str) -> list[str]:
    return [_stem(_spell_out(word)) for word in WORD.findall(text.replace("_", " "))]


def _spell_out(word: str) -> str:
    """A word for a number that means something by itself. Others, such as step numbers, are left as they are."""
    if not re.fullmatch(f"{NUMBER}%?", word):
        return word
    value = float(word.rstrip("%")) / (100 if word.endswith("%") else 1)
    if abs(value) < 1e-7:
        return "zero"
    if 0.9 <= value <= 1:
        return "one"
    return "huge" if value >= 1e5 or math.isinf(value) else word.rstrip("%")


_stem = lru_cache(maxsize=10_000)(snowballstemmer.stemmer("english").stemWord)


@cache
def _vocabulary() -> dict:
    return tomllib.loads(Path(__file__).with_name("vocabulary.toml").read_text(encoding="utf-8"))


@cache
def _filler() -> set[str]:
    return set(_stems(_vocabulary()["filler"]))


@cache
def _phrases() -> dict[tuple[str, ...], Concept]:
    return {
        tuple(_stems(phrase)): Concept(role, name)
        for role in ("topics", "states", "signals")
        for name, phrases in _vocabulary()[role].items()
        for phrase in phrases.split(",")
    }
