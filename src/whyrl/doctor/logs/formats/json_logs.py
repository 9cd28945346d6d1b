"""Parse logs in JSON Lines (`parse_jsonl`) or in one JSON document (`parse_json`), salvaging what is damaged."""

import json
import re
from collections import Counter
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from itertools import zip_longest
from typing import Any

from whyrl.doctor.logs.formats.console import parse_console
from whyrl.doctor.logs.keys import is_eval, reward_rank, split_words, step_rank
from whyrl.doctor.logs.raw_log import CONFIG_KEYS, NESTED_ROLLOUTS, WRAPPERS, RawLog, check_run_count, flatten_config
from whyrl.doctor.logs.rollout_records import step_in_path, trainer_of
from whyrl.doctor.logs.rollout_records.messages import objects_in
from whyrl.doctor.logs.source import Source, strip_escapes
from whyrl.doctor.logs.values import parse_number
from whyrl.errors import InputError
from whyrl.files.header import MAX_CELLS
from whyrl.files.jsonl import PADDING, decode_lines, decode_values
from whyrl.formatting import counted

DECODER = json.JSONDecoder(strict=False)
BETWEEN_ROWS = re.compile(r"[\s,\[\]\0]*")
METRIC_LINE = re.compile(r"""^\{|["']: ?-?\d|(?:reward|step)\W{1,3}\d|^[-\d.]+,""", re.IGNORECASE)  # unlike a message

JsonRows = list[Any]  # each is an object, a `RowNote`, or something that stands where a row should

# A comment, or the fence that comes along from a chat, may stand first.
DOCUMENT_START = re.compile(r'(?:\s*(?://|#|```).*)*+\s*(\{\s*"|\[\s*[\[{]\s*["\d\[{-])')
OBJECT_START = re.compile(r'\{\s*"')
MAX_FAILURES = 200
MAX_TABLE_DEPTH = 4
MAX_ROW_NOTES = 5
# Names under which one run keeps its rows. Any other name is taken to be a run's.
SECTIONS = frozenset(split_words("history log logs metrics train eval step episode rollout samples curve records"))


def is_jsonl(source: Source) -> bool:
    """Return whether nearly every line opens an object. The first may be truncated, and any may be too long to see."""
    lines = [line.strip() for line in strip_escapes(source.head()).split("\n")[:200] if line.strip()]
    objects = [line for line in lines if re.match(r'\{\s*"', line)]
    if len(lines) == len(objects) == 1 and _is_episode(source):
        return True
    return len(lines) > 1 and len(objects) >= max(0.9 * len(lines) - 1, 1) and "stream_name" not in objects[0][:20]


def _is_episode(source: Source) -> bool:
    """Return whether the first line is an agent's episode, which may be the only one, or longer than the head."""
    first = next(decode_lines(_clean_json_lines(source), _decode_row), (0, "", None))[2]
    return first is not None and trainer_of(tuple(first)) in NESTED_ROLLOUTS


def parse_jsonl(source: Source) -> list[RawLog]:
    log = RawLog(source.path)
    skipped = []
    for number, line, record in decode_lines(_clean_json_lines(source), _decode_row):
        if record is not None:
            add_row(log, record)
        elif rest := _add_leading_objects(log, line):
            skipped.append(number)
            log.mark_lost(bool(METRIC_LINE.search(rest)))
            # A restarted writer appends its first row to the torn one.
            if record := _row_after_truncation(rest):
                add_row(log, record)
    if skipped:
        more = f" and {len(skipped) - 1:,} more" if skipped[1:] else ""
        log.notes.append(f"Skipped what is not a whole JSON object in {source.path.name}: line {skipped[0]}{more}.")
    return [log]


def is_json(source: Source) -> bool:
    return bool(DOCUMENT_START.match(source.head()))


def parse_json(source: Source) -> list[RawLog]:
    """Parse one JSON document: trainer_state.json, an array of rows, named columns, a W&B table or a notebook."""
    if source.data.count(b",") > MAX_CELLS:
        raise InputError(f"{source.path}: more than the limit of {MAX_CELLS:,} values. Save it as JSON Lines.")
    document, damage = _decode_document(source.text())
    if (printed := _captured_output(document)) is not None:
        return parse_console(Source(source.path, printed.encode(errors="replace")))
    config = _extract_config(document)
    logs: dict[str, RawLog] = {}
    for parents, rows in _find_tables(document, (), MAX_TABLE_DEPTH):
        label = " ".join(name for name in parents if not SECTIONS & set(split_words(name)) and name not in WRAPPERS)
        if label not in logs:
            check_run_count(len(logs) + 1, source.path)
            logs[label] = RawLog(source.path, label, config=dict(config), notes=_damage_notes(damage, source))
        _add_rows(logs[label], rows, {"phase": "eval"} if any(map(is_eval, parents)) else {})
    return list(logs.values())


def _clean_json_lines(source: Source) -> Iterator[str]:
    for number, line in enumerate(source.lines(), 1):
        text = (strip_escapes(line) if "\x1b" in line else line).strip(PADDING)
        if len(text) > MAX_CELLS and text.count(",") > MAX_CELLS:
            raise InputError(f"{source.path}, line {number}: more than the limit of {MAX_CELLS:,} values. Remove it.")
        yield text


def _decode_row(line: str) -> Any:
    return DECODER.decode(line.removesuffix(","))  # the rows may be those of an array


def _add_leading_objects(log: RawLog, line: str) -> str:
    """Add each object that the line starts with, and return the rest of the line."""
    for start, value in decode_values(line, DECODER, BETWEEN_ROWS):
        if not isinstance(value, dict):
            return line[start:]
        add_row(log, value)
    return ""


def add_row(log: RawLog, record: dict[str, Any]) -> None:
    """Add a row. A dump of completions often has its step only in its path, and verl names the file by the step."""
    if log.size == 0 and log.samples.step is None:
        log.samples.step = step_in_path(
            log.path, is_numbered_by_step=bool(record.keys() & {"output", "trajectory_index"})
        )
    log.add(record)


def _row_after_truncation(text: str) -> dict[str, Any] | None:
    start = text.rfind('{"', 1)
    try:
        # An object that follows a colon, or lies in a list, is part of the truncated row.
        return json.loads(text[start:]) if start > 0 and text[:start].rstrip()[-1:] not in ":[," else None
    except (ValueError, RecursionError):
        return None


@dataclass(frozen=True)
class RowNote:
    """A note for the user on how the rows beside it were built."""

    text: str


def _damage_notes(damage: int | None, source: Source) -> list[str]:
    if damage is None:
        return []
    where = f" It is first damaged or cut short on line {damage}." if damage else ""
    return [f"{source.path.name} is not one whole JSON document, so its whole rows were read.{where}"]


def _add_rows(log: RawLog, rows: JsonRows, phase: dict[str, str]) -> None:
    skipped = 0
    for row in rows:
        if isinstance(row, dict):
            add_row(log, phase | row)
        elif isinstance(row, RowNote):
            log.notes.append(row.text)
        else:
            skipped += 1
            log.mark_lost(not phase)
    if skipped:
        log.notes.append(f"Skipped {counted(skipped, 'row')} of {log.path.name} that are damaged or of another shape.")


def _decode_document(text: str) -> tuple[Any, int | None]:
    """Return the document and None, or for a damaged one its whole rows and the line of the first damage (or 0)."""
    start = opening.start(1) if (opening := DOCUMENT_START.match(text)) else 0
    with suppress(ValueError, RecursionError):
        document, end = DECODER.raw_decode(text, start)
        if not text[end:].strip("`\0 \t\n"):
            return document, None
    rows, damage = _salvage_rows(text, start)
    return rows, 0 if damage is None else text.count("\n", 0, damage) + 1


def _salvage_rows(text: str, start: int) -> tuple[JsonRows, int | None]:
    """Return the objects of a damaged or concatenated file, with None for each lost one, and the first bad offset."""
    history = re.search(r'"log_history"\s*:', text)
    position = history.end() if history else start
    rows: JsonRows = []
    opening, damage, failures = None, None, 0
    while (gap := BETWEEN_ROWS.match(text, position)) and (position := gap.end()) < len(text):
        if (history and "]" in gap[0]) or text.startswith("```", position):
            break
        try:
            row, end = DECODER.raw_decode(text, position)
        except (ValueError, RecursionError):
            row, end = None, position
        if isinstance(row, dict):
            rows.append(row)
            # The next row is found by how the first one opens: an object within a row opens otherwise.
            opening = opening or re.compile(rf"\{{\s*{re.escape(json.dumps(next(iter(row), '')))}\s*:")
            position = end
            continue
        damage, failures = position if damage is None else damage, failures + 1
        # Each failure costs a pass over the text before it, so their number is limited.
        resumed = (opening or OBJECT_START).search(text, position + 1) if failures < MAX_FAILURES else None
        if opening or history or text[start] == "[":
            lost = (opening or OBJECT_START).findall(text, position, resumed.start() if resumed else len(text))
            rows += [None] * max(len(lost), 1)
        elif resumed:
            return [], damage  # a row from deep in the document may belong to any of its runs or sections
        if not resumed:
            break
        position = resumed.start()
    return rows, damage


def _captured_output(document: Any) -> str | None:
    """Return what a Jupyter notebook or a Kaggle log printed, or None if the document is neither."""
    if isinstance(document, list) and document and isinstance(document[0], dict) and "stream_name" in document[0]:
        return "".join(str(entry.get("data", "")) for entry in objects_in(document))
    if not isinstance(document, dict) or "nbformat" not in document:
        return None
    pieces: list[str] = []
    for cell in objects_in(document.get("cells")):
        # The code that made the config is the best record of it.
        code = _join_text(cell.get("source"))
        if re.search(r"(GRPO|RLOO|PPO)Config\(", code):
            pieces.insert(0, re.sub("#.*", "", code) + "\n")
        for output in objects_in(cell.get("outputs")):
            shown = data if isinstance(data := output.get("data"), dict) else {}
            pieces.append(_join_text(output.get("text")) + _join_text(shown.get("text/html")))
            if "ename" in output:
                pieces.append(f"\nTraceback (most recent call last):\n{output['ename']}: {output.get('evalue')}\n")
    return "".join(pieces)


def _join_text(text: Any) -> str:
    return "".join(map(str, text)) if isinstance(text, list) else str(text or "")


def _extract_config(document: Any) -> dict[str, Any]:
    if not isinstance(document, dict):
        return {}
    kept = {key: value for key, value in document.items() if key in CONFIG_KEYS or not isinstance(value, dict | list)}
    return dict(flatten_config(kept))


def _find_tables(node: Any, parents: tuple[str, ...], depth_left: int) -> Iterator[tuple[tuple[str, ...], JsonRows]]:
    """Yield each list of rows in the document, with the names that lead to it."""
    if isinstance(node, list):
        rows = objects_in(node)
        if len(rows) < 100 and all(_holds_history(row) for row in rows) and depth_left:
            for index, row in enumerate(rows, 1):
                name = next((value for value in row.values() if isinstance(value, str)), f"run {index}")
                yield from _find_tables(row, (*parents, name), depth_left - 1)
        else:
            yield parents, node if rows else []
    elif not isinstance(node, dict) or not depth_left:
        return
    elif isinstance(node.get("log_history"), list):
        yield parents, node["log_history"]
    elif isinstance(names := node.get("columns"), list) and isinstance(cells := node.get("data"), list):
        fitting = (row if isinstance(row, list) and len(row) == len(names) else None for row in cells)
        yield parents, [row and dict(zip(map(str, names), row, strict=True)) for row in fitting]
    elif sum(_is_step(key) and isinstance(row, dict) for key, row in node.items()) > len(node) / 2:
        yield parents, [{"step": step} | row if isinstance(row, dict) else None for step, row in node.items()]
    else:
        series = {key: points for key, value in node.items() if (points := _to_points(value))}
        if rows := _rows_from_columns(node) + _rows_from_series(series):
            yield parents, rows
        elif not parents and not any(isinstance(value, list | dict) for value in node.values()):
            yield parents, [node]
        for key, child in node.items():
            if key not in CONFIG_KEYS and key not in series and (isinstance(child, dict) or objects_in(child)):
                yield from _find_tables(child, (*parents, key), depth_left - 1)


def _is_step(key: str) -> bool:
    return key[:1].isdecimal() and parse_number("step", key) is not None


def _holds_history(row: dict[str, Any]) -> bool:
    has_step = any(step_rank(key) and not isinstance(value, list) for key, value in row.items())
    return not has_step and any(SECTIONS & set(split_words(key)) and objects_in(value) for key, value in row.items())


def _rows_from_columns(node: dict[str, Any]) -> JsonRows:
    """Turn {"step": [...], "kl": [...]} into rows. Columns of another length use their own steps, or are spread out."""
    lists = {key: value for key, value in node.items() if isinstance(value, list) and value}
    columns = {key: value for key, value in lists.items() if not isinstance(value[0], dict | list)}
    if not columns:
        return []
    ranks = {key: rank for key in columns if (rank := reward_rank(key))}
    size = len(columns[min(ranks, key=ranks.__getitem__)]) if ranks else max(map(len, columns.values()))
    main = {key: values for key, values in columns.items() if len(values) == size}
    rows: JsonRows = [dict(zip(main, cells, strict=True)) for cells in zip(*main.values(), strict=True)]
    counter = next((key for key in main if step_rank(key)), None)
    counters = {len(steps): steps for name, steps in reversed(columns.items()) if step_rank(name)}
    notes = []
    if counter is None and counters and (most := max(counters)) > size:
        notes.append(RowNote(f"The document lists {most:,} steps but only {size:,} values of `{next(iter(main))}`."))
    for key, values in columns.items():
        if key in main or step_rank(key):
            continue
        own = counters.get(len(values))
        if not (own and counter) and isinstance(values[0], int | float):
            notes.append(RowNote(f"`{key}` has no steps, so its {len(values):,} values are spread over {size:,} rows."))
        for index, value in enumerate(values):
            if own and counter:
                rows.append({counter: own[index], key: value})
            else:
                rows[max((index + 1) * size // len(values) - 1, 0)][key] = value
    return rows + notes[:MAX_ROW_NOTES]


def _to_points(value: Any) -> list[tuple[Any, Any]]:
    """Return (step, value) pairs from [[step, value], ...], [{"step", "value"}, ...] or {"step": value, ...}."""
    if isinstance(value, dict):
        are_lists = all(isinstance(part, list) for part in value.values())
        if are_lists and value.keys() in ({"steps", "values"}, {"step", "value"}):
            return list(zip_longest(*(value[key] for key in sorted(value))))
        is_by_step = all(_is_step(key) and not isinstance(cell, dict) for key, cell in value.items())
        return list(value.items()) if is_by_step else []
    if not isinstance(value, list):
        return []
    if all(isinstance(point, list) and len(point) == 2 and isinstance(point[0], int) for point in value):
        return [(step, cell) for step, cell in value]
    if all(isinstance(point, dict) and {"step", "value"} <= point.keys() and len(point) < 4 for point in value):
        return [(point["step"], point["value"]) for point in value]
    return []


def _rows_from_series(series: dict[str, list[tuple[Any, Any]]]) -> JsonRows:
    """Join the series into rows by step. A step that a series gives twice makes two rows."""
    rows: dict[tuple[str, int], dict[str, Any]] = {}
    for key, points in series.items():
        visits: Counter[str] = Counter()
        for step, value in points:
            visits[str(step)] += 1
            rows.setdefault((str(step), visits[str(step)]), {"step": step})[key] = value
    return list(rows.values())
