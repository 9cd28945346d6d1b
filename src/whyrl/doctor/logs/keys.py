"""Which key is which signal: the user's word first, then the framework's table, then the words in the key."""

import re
import tomllib
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import Any

from whyrl.doctor.logs import key_heuristics
from whyrl.runs.signals import FAMILIES, is_signal

TABLES: dict[str, dict[str, Any]] = tomllib.loads(Path(__file__).with_name("keys.toml").read_text(encoding="utf-8"))
SEPARATORS = str.maketrans("/-. ", "____")
MAX_FAMILY = 32
NOT_A_MEMBER = frozenset({"std", "min", "max", "median", "step"})


@dataclass(frozen=True)
class KeyChoice:
    key: str
    unit: str = ""


class Keys:
    """A log's keys, searchable by the patterns of keys.toml."""

    def __init__(self, keys: Iterable[str]) -> None:
        self.folded = {key: key.translate(SEPARATORS) for key in keys}

    def matching(self, pattern: str) -> dict[str, str]:
        """Each key that fits, with the text that stands for `{}`."""
        needle = max(re.split(r"\*|\{\}", pattern.translate(SEPARATORS).lower()), key=len)
        likely = ((key, folded) for key, folded in self.folded.items() if needle in folded.lower())
        found = ((key, _compiled(pattern).fullmatch(folded)) for key, folded in likely)
        return {key: key[slice(*match.span(1))] if match.lastindex else "" for key, match in found if match}

    def first(self, *patterns: str) -> str | None:
        return next((key for pattern in patterns for key in self.matching(pattern)), None)


def framework_of(keys: Keys) -> str:
    for name, table in TABLES.items():
        if any(all(map(keys.matching, mark.split())) for mark in table.get("marks", ())):
            return name
    return "custom"


def choose(names: Iterable[str], framework: str, mapping: Mapping[str, str]) -> dict[str, KeyChoice]:
    """The key behind each signal."""
    names = list(names)
    chosen = {signal: KeyChoice(key) for key, signal in mapping.items() if key in names and is_signal(signal)}
    free = [key for key in names if key not in mapping and not key_heuristics.step_rank(key)]
    if framework == "whyrl":
        return {key: KeyChoice(key) for key in free if is_signal(key)} | chosen
    keys = Keys(free)
    tables = [TABLES[framework], *([TABLES[like]] if (like := TABLES[framework].get("like")) else [])]
    misleading = {key for table in tables for pattern in table.get("misleading", ()) for key in keys.matching(pattern)}
    for table in tables:
        _from_table(keys, table, misleading, chosen)
    taken = {choice.key for choice in chosen.values()}
    _from_words([key for key in free if key not in taken and key not in misleading], chosen)
    return chosen


def _from_table(keys: Keys, table: Mapping[str, Any], misleading: set[str], chosen: dict[str, KeyChoice]) -> None:
    units = {key: unit for pattern, unit in table.get("units", {}).items() for key in keys.matching(pattern)}
    for signal, patterns in table.get("signals", {}).items():
        for pattern in patterns:
            for key, member in keys.matching(pattern).items():
                # A pattern that ends in its name would also take each statistic below that name.
                is_statistic = pattern.endswith("{}") and (
                    key in misleading or NOT_A_MEMBER & set(key_heuristics.words(member)[-1:])
                )
                if not is_statistic and (signal.startswith(("eval/", "reward/")) or not key_heuristics.is_eval(key)):
                    _offer(chosen, signal.format(member), KeyChoice(key, units.get(key, "")))


def _from_words(keys: list[str], chosen: dict[str, KeyChoice]) -> None:
    # These mean what they say: `verifier/score` is no reward, and `behaviour/ran_test` no eval set.
    exact = [key for key in keys if is_signal(key) and not key.startswith(("eval/", "reward/"))]
    for key in (key for key in exact if "/" in key):
        _offer(chosen, key, KeyChoice(key))
    keys = [key for key in keys if "/" not in key or key not in exact]
    for signal, (key, unit) in key_heuristics.guess(keys).items():
        _offer(chosen, signal, KeyChoice(key, unit))
    ranks = {key: rank for key in keys if (rank := key_heuristics.reward_rank(key))}
    if ranks:
        _offer(chosen, "reward", KeyChoice(min(ranks, key=ranks.__getitem__)))
    if not any(signal.startswith("reward/") for signal in chosen):
        for key in keys:
            if name := key_heuristics.component_name(key):
                _offer(chosen, f"reward/{name}", KeyChoice(key))
    if not any(signal.startswith("eval/") for signal in chosen):
        for (name, _), key in sorted((found, key) for key in keys if (found := key_heuristics.eval_set(key))):
            _offer(chosen, f"eval/{name}", KeyChoice(key))
    for key in exact:
        _offer(chosen, key, KeyChoice(key))


def _offer(chosen: dict[str, KeyChoice], signal: str, choice: KeyChoice) -> None:
    """The first offer for a signal stands, and a key makes one signal."""
    family = signal.partition("/")[0]
    is_full = family in FAMILIES and sum(name.startswith(f"{family}/") for name in chosen) >= MAX_FAMILY
    if signal not in chosen and not is_full and all(other.key != choice.key for other in chosen.values()):
        chosen[signal] = choice


@cache
def _compiled(pattern: str) -> re.Pattern[str]:
    body = re.escape(pattern.translate(SEPARATORS)).replace(r"\*", ".*").replace(r"\{\}", "(.+?)")
    return re.compile(f"(?:train_)?{body}", re.IGNORECASE)
