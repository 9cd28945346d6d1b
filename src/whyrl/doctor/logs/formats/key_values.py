"""The names and numbers in one printed line."""

import json
import re
from contextlib import suppress
from dataclasses import dataclass, field
from functools import lru_cache
from typing import Any

from whyrl.doctor.logs.key_heuristics import counts_updates, step_rank, words
from whyrl.doctor.logs.notation import is_counter, parse_number

NUMBER = r"[-+]?(?:(?:\d{1,30}(?:\.\d{0,30})?|\.\d{1,30})(?:[eE][-+]?\d{1,3})?|[nN]a[nN]\b|[iI]nf(?:inity)?\b)"
WRAPPER = r"(?:(?:np\.\w{1,10}|tensor|array)\(\[?)?"
# The value must be followed by something, or the line may have been cut in the middle of it.
DICT_ITEM = re.compile(rf"""['"]([^'"]{{1,200}}+)['"]: ?{WRAPPER}['"]?({NUMBER}|\d{{1,12}}/\d{{1,12}})['"]?[,}})\]]""")
DICT_WRITTEN = re.compile(r"""['"]([^'"]{1,200}+)['"]: ?['"]([-+]?\d(?:[\d.,’_/ ]|'(?=\d)){0,30}[kKM%]?)['"]""")
DICT_TEXT = re.compile(r"""['"](type|phase|split|mode|event)['"]: ?['"](\w{1,40})['"]""")
VERL_ROW = re.compile(r"step:(?<![\w/]step:)(\d{1,12}) - ")
VERL_WRAPPER = re.compile(r"np\.\w{1,10}\(|tensor\(")
# A number with commas, or with several points. A longer row of commas is a list, and a clock's comma is no part of it.
MARKED = (
    r"[-+]?(?:[1-9]\d{0,2}(?:,\d{3}){1,5}(?:\.\d{1,30})?|[1-9]\d{0,2}(?:\.\d{3}){2,5}|"
    r"(?<!\d,)(?:[1-9]\d{0,2}(?:\.\d{3}){1,5}|\d{1,30}),\d{1,30}(?:[eE][-+]?\d{1,3})?)(?![.,]?\d)"
)
TOTAL = r" ?/ ?(?:\d{1,3}(?:[,.]\d{3}){1,4}|\d{1,12}(?:[.,]\d{1,3}(?=[kKM]))?)[kKM]?(?![.\d])"
FREE_NUMBER = re.compile(
    rf"(?=[-+.\dnNiIta])(?<![\w.@/+-]){WRAPPER}((?:{MARKED}|{NUMBER})(?:[kKM](?![\w@-]))?)"
    rf"( ?%|{TOTAL}|(?:s|ms|GB|GiB)\b|(?![\w@]|[.:-]\d))"
)
CLOCK_COMMA = re.compile(r"(?<=\d:\d\d:\d\d),(?=\d)")
DIGIT_GROUPS = re.compile(r"(?<![\w.])[1-9]\d{0,2}(?:['’_]\d{3}){1,5}(?!\w)")
# Only a step is sure enough to be one number when it is written as `1 250`, `1.2 k` or `1.2m`.
SPACED_STEP = re.compile(
    r"((?i:step|iter|iteration|update|episode)s?[ :=#]{1,3})"
    r"(\d{1,3}(?: \d{3}){1,4}(?![\d.,]?\d)|\d{1,9}(?:[.,]\d{1,9})?(?: [kKM]|[mbBG])(?! ?[=\d]|\w|: ?-?\d))"
)
KEY_AT_END = re.compile(r"[A-Za-z][\w/@.%-]*(?:(?: |: ?)[A-Za-z(][\w/@.%()-]*){0,3}$")
COUNT = "unnamed_count"
YAML_LINE = re.compile(r"( {0,16})([a-z][\w@]{0,60}):( \S{1,40}|)")
STATISTICS = frozenset({"mean", "std", "min", "max", "median"})
QUALIFIERS = frozenset({"per", "best", "format", "max", "min", "total", "warmup", "every", "num", "eval"})
LOG_LEVELS = re.compile(r".*\b(?:INFO|DEBUG|WARNING|SUCCESS)\b:?")
BRACKETED_COUNT = re.compile(r"(?:([A-Za-z]{2,12}):? ?)?[\[(] *(\d[\d.,]{0,12}[kKM]?) ?/ ?\d[\d.,]{0,12}[kKM]?[\])]")


def dict_row(text: str) -> dict[str, Any]:
    """A Python dict or a JSON object, as printed from its opening brace on."""
    if text.startswith('{"'):
        with suppress(ValueError, RecursionError):
            return json.JSONDecoder().raw_decode(text)[0]
    if text.endswith("}") and "step': '" not in text:  # '1.000' may be a thousand
        cells = text[1:-1].replace("'", "").replace(", ", ": ").split(": ")
        with suppress(ValueError):  # the usual row, all numbers, needs no pattern
            return dict(zip(cells[::2], map(float, cells[1::2]), strict=True))
    items = DICT_ITEM.findall(text)
    try:
        row: dict[str, Any] = {key: float(value) for key, value in items}
    except ValueError:  # a step such as 3/100
        row = dict(items)
    return row | dict(DICT_WRITTEN.findall(text)) | dict(DICT_TEXT.findall(text))


def verl_row(line: str) -> dict[str, float] | None:
    """step:3 - actor/entropy:0.41 - critic/score/mean:np.float64(0.5)"""
    if not (match := VERL_ROW.search(line)):
        return None
    text = line[match.start() :]
    if ":np." in text:
        text = text.replace(":np.float64(", ":").replace(") - ", " - ")
    cells = text.replace(" - ", ":").split(":")
    with suppress(ValueError):
        return dict(zip(cells[::2], map(float, [*cells[1:-1:2], cells[-1].rstrip(")")]), strict=True))
    row = {"step": float(match[1])}
    for item in line[match.end() :].split(" - "):
        key, _, value = item.partition(":")
        try:
            row[key] = float(value)
        except ValueError:
            # Ray may run another process's output on to the end of the line.
            if number := re.match(NUMBER, VERL_WRAPPER.sub("", value[:80])):
                row[key] = float(number[0])
    return row


def free_row(line: str) -> dict[str, float | str]:
    """Step 3/100 | mean reward: 0.5 (std=0.1) | acc 40%. Each number is named by the words just before it."""
    row: dict[str, float | str] = {}
    subject = ""
    line = _with_plain_numbers(line)
    pieces = FREE_NUMBER.split(BRACKETED_COUNT.sub(_spelt_out, line) if "/" in line else line)
    for gap, number, suffix in zip(pieces[::3], pieces[1::3], pieces[2::3], strict=False):
        key = _key(gap[-80:])
        if key.lower() in STATISTICS or key == "±":
            said = [word for word in subject.split() if not set(words(word)) <= STATISTICS]
            key = " ".join([*said, key.replace("±", "std")]) if said else ""
        else:
            subject = key
        if key:
            row.setdefault(key, _value("step" if key == COUNT else key, number, suffix))
    if COUNT in row:
        count = row.pop(COUNT)
        if not any(map(counts_updates, row)):
            row["step"] = count
    return row


@dataclass
class Outline:
    """Metrics printed as YAML, where `mean: 0.5` is named by the less indented lines above it."""

    parents: list[tuple[int, str]] = field(default_factory=list)

    def spelt_out(self, line: str) -> str:
        if not (match := YAML_LINE.fullmatch(line)):
            self.parents = []
            return line
        indent, key, value = len(match[1]), match[2], match[3]
        self.parents = [parent for parent in self.parents if parent[0] < indent]
        if not value:
            self.parents.append((indent, key))
        return "/".join([*(name for _, name in self.parents), key]) + f":{value}" if value else line


def _with_plain_numbers(line: str) -> str:
    line = CLOCK_COMMA.sub(".", line.replace("\u2212", "-"))
    line = DIGIT_GROUPS.sub(lambda number: re.sub(r"\D", "", number[0]), line)
    return SPACED_STEP.sub(lambda step: f"{step[1]}{parse_number('step', step[2]) or 0:.0f}", line)


def _value(key: str, number: str, suffix: str) -> float | str:
    """The text itself, where only the whole log can tell what it means."""
    if "%" in suffix or ("/" in suffix and not step_rank(key)):
        total = 100 if "%" in suffix else parse_number("step", suffix.strip(" /"))
        return (parse_number("step" if "/" in suffix else key, number) or 0.0) / (total or 1)
    try:
        return number if "." in number and is_counter(key) else float(number)
    except ValueError:
        return number


def _spelt_out(count: re.Match[str]) -> str:
    """`Epoch [1/3](40/500)` counts an epoch, and then something with no name, which may be the step."""
    is_named = count[1] and step_rank(count[1])
    return f"| {count[1]} {count[2]} |" if is_named else f"{count[1] or ''} | {COUNT} {count[2]} |"


@lru_cache(maxsize=2**12)
def _key(gap: str) -> str:
    if gap.strip() in ("±", "+/-"):
        return "±"
    text = LOG_LEVELS.sub("", gap).rpartition(".py ")[2].rstrip(" :=#\t'\"")
    if not (match := KEY_AT_END.search(text)) or ".py" in match[0]:
        return ""
    said = match[0].replace(":", " ").split()
    # In `saved it step=3` or `at step 3`, the words before the last are prose.
    is_one_word = (gap.endswith("=") and not gap.endswith(" =")) or "_" in said[-1] or step_rank(said[-1])
    if is_one_word and said[-1].lower() not in STATISTICS and not step_rank(" ".join(said)) and not _is_qualified(said):
        return said[-1]
    return " ".join(said)


def _is_qualified(said: list[str]) -> bool:
    """Whether the word before the last changes its meaning, as in `format reward=1` or `time per step 3`."""
    return len(said) > 1 and not QUALIFIERS.isdisjoint(words(said[-2]))
