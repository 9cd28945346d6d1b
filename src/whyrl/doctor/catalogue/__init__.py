"""The failure catalogue: the one source for the doctor's advice, `whyrl explain` and docs/catalogue.md.

The entries are the TOML files in this folder, a table for each id. A file's name gives its entries' kind and area.
"""

import tomllib
from dataclasses import dataclass, field, replace
from functools import cache
from pathlib import Path
from typing import Any, Literal

Kind = Literal["symptom", "cause", "normal"]
Evidence = Literal["derived", "replicated", "reported", "single-study"]

# Where causes lie, in the order in which to check them: the cheap and common ones first.
AREAS = ("data", "reward", "evaluation", "seams", "infrastructure", "configuration")

# Where symptoms show, in the order of the page's index.
PLACES = (
    "reward",
    "held-out score",
    "entropy",
    "answers",
    "loss, KL, gradient",
    "agents",
    "experts, teachers",
    "the job",
)

BOOK = "What Broke & Why (Verma, 2026)"

FRAMEWORKS = {"whyrl": "whyrl", "trl": "TRL", "verl": "verl"}
SAME_SETTINGS = {"unsloth": "trl"}

EVIDENCE: dict[Evidence, str] = {
    "derived": "follows from the maths or the code",
    "replicated": "described by two or more independent sources",
    "reported": "described by one source",
    "single-study": "measured in a few runs by one author",
}


@dataclass(frozen=True)
class Entry:
    id: str
    kind: Kind
    area: str  # one of AREAS for a cause, else empty
    title: str
    summary: str  # a sentence that can stand alone
    mechanism: str
    check: str  # what tells it from its look-alikes
    fix: str  # in no framework's terms
    evidence: Evidence
    sources: list[str]  # "Ch 12" for a chapter of the book, or a URL
    described_as: list[str]  # in the words of someone who has the trouble and not yet its name
    keywords: str = ""  # further search phrases, separated by commas, that its text has no use for
    settings: dict[str, str] = field(default_factory=dict)  # the fix, by key of FRAMEWORKS
    causes: list[str] = field(default_factory=list)  # of a symptom, likeliest first
    signatures: list[str] = field(default_factory=list)  # regexes for error lines; case matters
    seen_in: str = ""  # of a symptom or a normal thing: one of PLACES
    abnormal: str = ""  # of a normal thing: when to worry after all
    lab: str = ""  # the `whyrl lab` case that reproduces it
    # Of a cause that can err either way: the check, fix and settings for a run that moved too much, not too little.
    when_unstable: dict[str, Any] = field(default_factory=dict)

    @property
    def chapters(self) -> str:
        """Of the book, as "Ch 12, 115"; empty if it cites none."""
        numbers = [source.removeprefix("Ch ") for source in self.sources if source not in self.links]
        return f"Ch {', '.join(numbers)}" if numbers else ""

    @property
    def links(self) -> list[str]:
        return [source for source in self.sources if source.startswith("https://")]

    def given(self, symptom: str) -> "Entry":
        """The cause, with its advice narrowed to a run that shows this symptom."""
        return self if symptom == "no-learning" else replace(self, **self.when_unstable)

    def fix_for(self, framework: str) -> str:
        """The general fix, then the framework's own settings where the entry has them."""
        name = SAME_SETTINGS.get(framework.lower(), framework.lower())
        if name not in self.settings:
            return self.fix
        return f"{self.fix} In {FRAMEWORKS[name]}: {self.settings[name]}"


def entry(id: str) -> Entry:
    """Raises KeyError for an unknown id."""
    return _by_id()[id]


def entries() -> list[Entry]:
    """Symptoms, then causes in the order of AREAS, then what is normal."""
    return list(_by_id().values())


@cache
def _by_id() -> dict[str, Entry]:
    causes = [cause for area in AREAS for cause in _read(f"causes_{area}", "cause", area)]
    return {each.id: each for each in (*_read("symptoms", "symptom"), *causes, *_read("normal", "normal"))}


def _read(name: str, kind: Kind, area: str = "") -> list[Entry]:
    tables = tomllib.loads(Path(__file__).with_name(f"{name}.toml").read_text(encoding="utf-8"))
    return [Entry(id=id, kind=kind, area=area, **table) for id, table in tables.items()]
