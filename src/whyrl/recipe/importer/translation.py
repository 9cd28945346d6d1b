"""A `Translation` keeps the account of an import: each of the file's settings ends in a recipe key or in a list."""

import math
import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from difflib import get_close_matches
from fnmatch import fnmatchcase
from functools import cached_property
from typing import Any

from whyrl.errors import InputError
from whyrl.files.masking import masked
from whyrl.recipe.importer.shell.expansion import UNKNOWN

PLACEHOLDER = re.compile(r"|\?\?\?|<.*>|(?!TRUE|FALSE|NO$|YES)[A-Z][A-Z_]+")  # as in TO_BE_FILLED
TRUTH = {"true": True, "yes": True, "on": True, "1": True, "false": False, "no": False, "off": False, "0": False}
MAX_NUMBER = 1e15
NO_CLIPPING = 1e9  # as a bound on a gradient's norm or on an importance weight

# These are the reasons for which a setting is not in the recipe, in the order in which they are listed.
NO_COUNTERPART = "whyrl has no counterpart"
NOT_KNOWN = "whyrl does not know these. They may be the training script's own, a fork's or an older version's"
UNRESOLVED = "The file does not give their values, so the trainer's defaults stand in"
HARDWARE = (
    "These fit the work to the hardware or the engine. whyrl has its own ways, and `whyrl check` estimates memory"
)
RECORDS = "These concern logs, uploads and where files go. whyrl writes a run to --out, and uploads no model"
NOT_SET = "These are not set"


@dataclass(frozen=True)
class SourceTrainer:
    """This describes another trainer's settings."""

    name: str
    version: str
    defaults: Mapping[str, Any]  # of the settings that are translated
    aliases: Mapping[str, tuple[str, ...]]  # other spellings, which count where the setting itself is not given
    reasons: Mapping[str, str]  # each reason with the patterns of the settings that it explains; the first one wins
    prefix: str = ""  # The names above leave this out.


@dataclass
class Translation:
    trainer: SourceTrainer
    source: str  # the file, for messages
    given: dict[str, Any]  # by dotted name, as the file spells it
    values: dict[str, Any] = field(default_factory=dict)  # by recipe key
    origins: dict[str, list[str]] = field(default_factory=dict)  # the given settings behind each of those
    left_out: dict[str, str] = field(default_factory=dict)  # a given setting, with the reason
    to_do: list[str] = field(default_factory=list)
    assumptions: list[str] = field(default_factory=list)
    differences: list[str] = field(default_factory=list)
    spellings: dict[str, str] = field(default_factory=dict)  # the name in `given` of each of the trainer's names

    def __post_init__(self) -> None:
        self.spellings = {name.removeprefix(self.trainer.prefix): name for name in self.given} | self.spellings

    # Reading the other trainer's settings

    def find(self, name: str) -> str | None:
        """Return the name under which the file gives this setting a value."""
        found = (self.spellings.get(each) for each in (name, *self.trainer.aliases.get(name, ())))
        return next((each for each in found if each and self.given[each] is not None), None)

    def raw(self, name: str) -> Any:
        found = self.find(name)
        return self.given[found] if found else self.trainer.defaults[name]

    def resolved(self, name: str) -> Any:
        """Return a setting's value or, if the file has only a placeholder for it, its default."""
        value, found = self.raw(name), self.find(name)
        if not (found and isinstance(value, str) and (UNKNOWN.search(value) or PLACEHOLDER.fullmatch(value))):
            return value
        if value == (default := self.trainer.defaults[name]):
            return value
        self.left_out[found] = UNRESOLVED
        self.to_do.append(f"`{found}` is {self.shown(name)}, so {self.trainer.name}'s default of {default} is used.")
        return default

    def shown(self, name: str) -> str:
        return f"{masked({name: self.raw(name)})[name]!r:.200}"

    def refuse(self, name: str, wanted: str) -> InputError:
        return InputError(f"{self.source}: `{self.find(name) or name}` is {self.shown(name)}, but should be {wanted}.")

    def number(self, name: str, least: float = -MAX_NUMBER) -> Any:
        """Return a float, or None for a setting that is not set. YAML takes `1e-6` for text."""
        if (value := self.resolved(name)) is None:
            return None
        if (number := as_number(value)) is None or number < least:
            raise self.refuse(name, "a number" + f" of at least {least:g}" * (least > -MAX_NUMBER))
        return number

    def integer(self, name: str, least: float = -MAX_NUMBER) -> Any:
        if (number := self.number(name, least)) is not None and not number.is_integer():
            raise self.refuse(name, "a whole number")
        return None if number is None else int(number)

    def flag(self, name: str) -> bool:
        if (value := self.resolved(name)) is not None and str(value).lower() not in TRUTH:
            raise self.refuse(name, "true or false")
        return TRUTH.get(str(value).lower(), False)

    def choice(self, name: str) -> str:
        """Return one of a setting's named values. YAML takes `no` for false."""
        return str(self.resolved(name)).strip().lower()

    def text(self, name: str) -> str:
        if isinstance(value := self.raw(name), list | dict):
            raise self.refuse(name, "text")
        return "" if value is None else str(value)

    def items(self, name: str) -> list[Any]:
        value = self.raw(name)
        return value if isinstance(value, list) else [] if value is None else [value]

    def table(self, name: str) -> tuple[dict[str, Any], list[str]]:
        """Return the values below a name, and their own full names."""
        names = [each for each in self.spellings if each.startswith(f"{name}.")]
        return {each.removeprefix(f"{name}."): self.given[self.spellings[each]] for each in names}, names

    # Writing the recipe

    def put(self, key: str, value: Any, *names: str) -> None:
        """Set a recipe key from the settings `names`. A value of None leaves the key at whyrl's default."""
        if value is not None:
            found = (each for each in map(self.find, names) if each and self.left_out.get(each) != UNRESOLVED)
            self.values[key], self.origins[key] = value, list(dict.fromkeys(found))

    def copy_numbers(self, keys: Mapping[str, str]) -> None:
        for name, key in keys.items():
            self.put(key, self.number(name), name)

    def leave_out(self, reason: str, *names: str) -> None:
        self.left_out |= {found: reason for found in map(self.find, names) if found and found not in self.left_out}

    def approximate(self, difference: str, *names: str) -> None:
        """Say how the objective differs because these settings have no counterpart."""
        self.differences.append(difference)
        self.leave_out(NO_COUNTERPART, *names)

    def check_features(self, features: Mapping[str, str]) -> None:
        """Report each of these settings that is on. Its value in `features` says what the trainer then does."""
        for name, effect in features.items():
            default, value = self.trainer.defaults[name], self.raw(name)
            if value == default or (not default and str(value).lower() in ("false", "0", "0.0", "none", "[]", "{}")):
                self.leave_out("whyrl has no counterpart, and these are off", name)
            else:
                setting = f"`{self.find(name)}`" + " off" * (default is True)
                self.approximate(f"With {setting}, {self.trainer.name} {effect}. whyrl does not.", name)

    def unmatched(self) -> dict[str, str]:
        """Return each given setting that no recipe key repeats, with the reason."""
        approximated = {name for name, reason in self.left_out.items() if reason == NO_COUNTERPART}
        used = {name for names in self.origins.values() for name in names} - approximated
        return {name: self.left_out.get(name) or self.reason_for(name) for name in self.given if name not in used}

    def misspellings(self) -> Iterator[str]:
        """Yield a note for each unknown setting that is a letter or two from a known one of the same section."""
        known = [*self.trainer.defaults, *(alias for aliases in self.trainer.aliases.values() for alias in aliases)]
        for given in (name for name, reason in self.unmatched().items() if reason == NOT_KNOWN):
            section, _, name = self.short_names.get(given, given).rpartition(".")
            siblings = [each.rpartition(".")[2] for each in known if each.rpartition(".")[0] == section]
            for close in get_close_matches(name, siblings, n=1, cutoff=0.9):
                meant = given.removesuffix(name) + close
                yield f"`{given}` is not known, and is left out. Did you mean `{meant}`?"

    @cached_property
    def short_names(self) -> dict[str, str]:
        """The trainer's own name for each given setting. It is read once the spellings are final."""
        return {given: name for name, given in sorted(self.spellings.items(), key=lambda pair: -len(pair[0]))}

    def reason_for(self, given: str) -> str:
        if self.given[given] in (None, {}):
            return NOT_SET
        name = self.short_names.get(given, given)
        for reason, patterns in self.trainer.reasons.items():
            if any(fnmatchcase(name, pattern) for pattern in patterns.split()):
                return reason
        is_known = name in self.trainer.defaults or any(name in each for each in self.trainer.aliases.values())
        return f"With the other settings, these have no effect in {self.trainer.name}" if is_known else NOT_KNOWN


def as_number(value: Any) -> float | None:
    try:
        number = math.nan if isinstance(value, bool) else float(value)
    except (TypeError, ValueError, OverflowError):
        return None
    return number if abs(number) <= MAX_NUMBER else None
