"""Extract names and numbers from one line of console output: a dict, verl's format, free text, or a table's row."""

import html
import json
import re
from collections.abc import Container
from contextlib import suppress
from dataclasses import dataclass, field
from functools import lru_cache
from typing import Any

from whyrl.doctor.logs.keys import counts_updates, guess_signals, reward_rank, split_words, step_rank
from whyrl.doctor.logs.values import is_counter, parse_number

NUMBER = r"[-+]?(?:(?:\d{1,30}(?:\.\d{0,30})?|\.\d{1,30})(?:[eE][-+]?\d{1,3})?|[nN]a[nN]\b|[iI]nf(?:inity)?\b)"
WRAPPER = r"(?:(?:np\.\w{1,10}|tensor|array)\(\[?)?"
# The value must be followed by something, or the line may have been cut in the middle of it.
DICT_ITEM = re.compile(rf"""['"]([^'"]{{1,200}}+)['"]: ?{WRAPPER}['"]?({NUMBER}|\d{{1,12}}/\d{{1,12}})['"]?[,}})\]]""")
DICT_QUOTED_NUMBER = re.compile(r"""['"]([^'"]{1,200}+)['"]: ?['"]([-+]?\d(?:[\d.,’_/ ]|'(?=\d)){0,30}[kKM%]?)['"]""")
DICT_TEXT = re.compile(r"""['"](type|phase|split|mode|event)['"]: ?['"](\w{1,40})['"]""")
VERL_ROW = re.compile(r"step:(?<![\w/]step:)(\d{1,12}) - ")
VERL_WRAPPER = re.compile(r"np\.\w{1,10}\(|tensor\(")
# A number with commas, or with several points. A longer row of commas is a list, and a clock's comma is no part of it.
GROUPED_NUMBER = (
    r"[-+]?(?:[1-9]\d{0,2}(?:,\d{3}){1,5}(?:\.\d{1,30})?|[1-9]\d{0,2}(?:\.\d{3}){2,5}|"
    r"(?<!\d,)(?:[1-9]\d{0,2}(?:\.\d{3}){1,5}|\d{1,30}),\d{1,30}(?:[eE][-+]?\d{1,3})?)(?![.,]?\d)"
)
TOTAL = r" ?/ ?(?:\d{1,3}(?:[,.]\d{3}){1,4}|\d{1,12}(?:[.,]\d{1,3}(?=[kKM]))?)[kKM]?(?![.\d])"
FREE_NUMBER = re.compile(
    rf"(?=[-+.\dnNiIta])(?<![\w.@/+-]){WRAPPER}((?:{GROUPED_NUMBER}|{NUMBER})(?:[kKM](?![\w@-]))?)"
    rf"( ?%|{TOTAL}|(?:s|ms|GB|GiB)\b|(?![\w@]|[.:-]\d))"
)
CLOCK_COMMA = re.compile(r"(?<=\d:\d\d:\d\d),(?=\d)")
DIGIT_GROUPS = re.compile(r"(?<![\w.])[1-9]\d{0,2}(?:['’_]\d{3}){1,5}(?!\w)")
# Only a step can safely be read as one number when it is written as `1 250`, `1.2 k` or `1.2m`.
SPACED_STEP = re.compile(
    r"((?i:step|iter|iteration|update|episode)s?[ :=#]{1,3})"
    r"(\d{1,3}(?: \d{3}){1,4}(?![\d.,]?\d)|\d{1,9}(?:[.,]\d{1,9})?(?: [kKM]|[mbBG])(?! ?[=\d]|\w|: ?-?\d))"
)
KEY_AT_END = re.compile(r"[A-Za-z][\w/@.%-]*(?:(?: |: ?)[A-Za-z(][\w/@.%()-]*){0,3}$")
UNNAMED_COUNT = "unnamed_count"
YAML_LINE = re.compile(r"( {0,16})([a-z][\w@]{0,60}):( \S{1,40}|)")
STATISTICS = frozenset({"mean", "std", "min", "max", "median"})
QUALIFIERS = frozenset({"per", "best", "format", "max", "min", "total", "warmup", "every", "num", "eval"})
LOG_LEVELS = re.compile(r".*\b(?:INFO|DEBUG|WARNING|SUCCESS)\b:?")
BRACKETED_COUNT = re.compile(r"(?:([A-Za-z]{2,12}):? ?)?[\[(] *(\d[\d.,]{0,12}[kKM]?) ?/ ?\d[\d.,]{0,12}[kKM]?[\])]")

BORDER = re.compile(r"[│┃║|]")
HTML_ROW = re.compile(r"<tr\b[^<>]{0,200}>", re.IGNORECASE)
HTML_CELL = re.compile(r"<t[hd]\b[^<>]{0,200}>([^<]{0,200})", re.IGNORECASE)
COLUMN_NAME = re.compile(r"[A-Za-z][\w/@.()% -]{0,120}")


def parse_dict(text: str) -> dict[str, Any]:
    """Parse a printed Python dict or JSON object, from its opening brace on."""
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
    return row | dict(DICT_QUOTED_NUMBER.findall(text)) | dict(DICT_TEXT.findall(text))


def parse_verl_line(line: str) -> dict[str, float] | None:
    """Parse a line such as `step:3 - actor/entropy:0.41 - critic/score/mean:np.float64(0.5)`."""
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


def parse_free_text(line: str) -> dict[str, float | str]:
    """Parse a line such as `Step 3/100

    mean reward: 0.5 (std=0.1)`. The words before a number are its name.
    """
    row: dict[str, float | str] = {}
    subject = ""
    line = _normalize_numbers(line)
    pieces = FREE_NUMBER.split(BRACKETED_COUNT.sub(_name_bracketed_count, line) if "/" in line else line)
    for gap, number, suffix in zip(pieces[::3], pieces[1::3], pieces[2::3], strict=False):
        key = _key_before_number(gap[-80:])
        if key.lower() in STATISTICS or key == "±":
            words = [word for word in subject.split() if not set(split_words(word)) <= STATISTICS]
            key = " ".join([*words, key.replace("±", "std")]) if words else ""
        else:
            subject = key
        if key:
            row.setdefault(key, _parse_value("step" if key == UNNAMED_COUNT else key, number, suffix))
    if UNNAMED_COUNT in row:
        count = row.pop(UNNAMED_COUNT)
        if not any(map(counts_updates, row)):
            row["step"] = count
    return row


@dataclass
class YamlNesting:
    """Follows metrics printed as YAML, where `mean: 0.5` is named by the less indented lines above it."""

    parents: list[tuple[int, str]] = field(default_factory=list)

    def qualify(self, line: str) -> str:
        if not (match := YAML_LINE.fullmatch(line)):
            self.parents = []
            return line
        indent, key, value = len(match[1]), match[2], match[3]
        self.parents = [parent for parent in self.parents if parent[0] < indent]
        if not value:
            self.parents.append((indent, key))
        return "/".join([*(name for _, name in self.parents), key]) + f":{value}" if value else line


def _normalize_numbers(line: str) -> str:
    line = CLOCK_COMMA.sub(".", line.replace("\u2212", "-"))
    line = DIGIT_GROUPS.sub(lambda number: re.sub(r"\D", "", number[0]), line)
    return SPACED_STEP.sub(lambda step: f"{step[1]}{parse_number('step', step[2]) or 0:.0f}", line)


def _parse_value(key: str, number: str, suffix: str) -> float | str:
    """Return the number, or its text if only the whole log can show what its commas and points mean."""
    if "%" in suffix or ("/" in suffix and not step_rank(key)):
        total = 100 if "%" in suffix else parse_number("step", suffix.strip(" /"))
        return (parse_number("step" if "/" in suffix else key, number) or 0.0) / (total or 1)
    try:
        return number if "." in number and is_counter(key) else float(number)
    except ValueError:
        return number


def _name_bracketed_count(count: re.Match[str]) -> str:
    """Rewrite a bracketed count as a name and a number. In `Epoch [1/3](40/500)` the unnamed one may be the step."""
    is_named = count[1] and step_rank(count[1])
    return f"| {count[1]} {count[2]} |" if is_named else f"{count[1] or ''} | {UNNAMED_COUNT} {count[2]} |"


@lru_cache(maxsize=2**12)
def _key_before_number(gap: str) -> str:
    if gap.strip() in ("±", "+/-"):
        return "±"
    text = LOG_LEVELS.sub("", gap).rpartition(".py ")[2].rstrip(" :=#\t'\"")
    if not (match := KEY_AT_END.search(text)) or ".py" in match[0]:
        return ""
    words = match[0].replace(":", " ").split()
    # In `saved it step=3` or `at step 3`, the words before the last are prose.
    is_one_word = (gap.endswith("=") and not gap.endswith(" =")) or "_" in words[-1] or step_rank(words[-1])
    is_phrase = words[-1].lower() in STATISTICS or step_rank(" ".join(words)) or _is_qualified(words)
    if is_one_word and not is_phrase:
        return words[-1]
    return " ".join(words)


def _is_qualified(words: list[str]) -> bool:
    """Return whether the word before the last changes its meaning, as in `format reward=1` or `time per step 3`."""
    return len(words) > 1 and not QUALIFIERS.isdisjoint(split_words(words[-2]))


@dataclass
class TextTableParser:
    """Parses a printed table: a header that names a step and a signal, then rows with a number under each name."""

    names: list[str] = field(default_factory=list)
    has_borders: bool = False
    mismatched_rows: int = 0  # rows of numbers that do not fit the header

    def parse_row(self, line: str) -> dict[str, str] | None:
        if not self.names and not re.search("step|iter|epoch|episode|update", line[:40], re.IGNORECASE):
            return None
        cells = _split_cells(line)
        if len(cells) < 2:
            return None
        are_names = step_rank(cells[0]) and all(map(COLUMN_NAME.fullmatch, cells))
        if are_names and (guess_signals(cells) or any(map(reward_rank, cells))):
            # The Trainer's notebook table spells `rewards/x` as `rewards / x`.
            self.names = [cell.replace(" / ", "/") for cell in cells]
            self.has_borders = bool(BORDER.search(line))
        elif self.names and bool(BORDER.search(line)) == self.has_borders and cells[0][:1].isdecimal():
            if len(cells) == len(self.names) and parse_number("step", cells[0]) is not None:
                return dict(zip(self.names, cells, strict=True))
            self.mismatched_rows += sum(parse_number("", cell) is not None for cell in cells[1:]) >= len(cells[1:]) / 2
        return None


def parse_boxed_pairs(line: str, known: Container[str]) -> dict[str, str]:
    """Parse `│ name │ value │ name │ value │`. A value that is not a number counts only under a known name."""
    cells = [cell.strip() for cell in BORDER.split(line)[1:-1]]
    return {
        name: cell
        for name, cell in zip(cells[::2], cells[1::2], strict=False)
        if name in known or (COLUMN_NAME.fullmatch(name) and parse_number(name, cell) is not None)
    }


def html_tables_to_lines(text: str) -> str:
    """Rewrite each row of an HTML table as one line of cells between bars."""
    before, *rows = HTML_ROW.split(text)
    lines = [before]
    for row in rows:
        cells, _, after = row.partition("</tr>")
        lines += ["|" + "|".join(map(html.unescape, HTML_CELL.findall(cells))) + "|", after]
    return "\n".join(lines)


def _split_cells(line: str) -> list[str]:
    text = line.strip()
    if BORDER.search(text):
        return [cell.strip() for cell in BORDER.split(text.strip("│┃║|"))]
    return re.split(r"\t| {2,}", text) if "\t" in text or text.count("  ") >= len(text.split()) / 2 else text.split()
