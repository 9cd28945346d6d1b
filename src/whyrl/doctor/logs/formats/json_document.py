"""One JSON document: trainer_state.json, rows in an array, columns under their names, a W&B table, a notebook."""

import json
import re
from collections import Counter
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from itertools import zip_longest
from typing import Any

from whyrl.doctor.logs.formats import console
from whyrl.doctor.logs.formats.jsonl import BETWEEN_ROWS, DECODER, add_row
from whyrl.doctor.logs.key_heuristics import is_eval, reward_rank, step_rank, words
from whyrl.doctor.logs.notation import parse_number
from whyrl.doctor.logs.omissions import counted
from whyrl.doctor.logs.raw_log import CONFIG_KEYS, WRAPPERS, RawLog, dotted, limit_runs
from whyrl.doctor.logs.source import Source
from whyrl.errors import InputError
from whyrl.files.header import MAX_CELLS

Rows = list[Any]  # each is an object, a `Remark`, or something that stands where a row should

# A comment, or the fence that comes along from a chat, may stand first.
OPENING = re.compile(r'(?:\s*(?://|#|```).*)*+\s*(\{\s*"|\[\s*[\[{]\s*["\d\[{-])')
FLAT_ROW = re.compile(r'\{\s*"')
MAX_FAILURES = 200
MAX_DEPTH = 4
MAX_REMARKS = 5
# Names under which one run keeps its rows. Any other name is taken to be a run's.
SECTIONS = frozenset(words("history log logs metrics train eval step episode rollout samples curve records"))


@dataclass(frozen=True)
class Remark:
    """A note on how the rows beside it were made."""

    text: str


def is_json(source: Source) -> bool:
    return bool(OPENING.match(source.head()))


def read(source: Source) -> list[RawLog]:
    if source.data.count(b",") > MAX_CELLS:
        raise InputError(f"{source.path}: more than the limit of {MAX_CELLS:,} values. Save it as JSON Lines.")
    document, damage = _document(source.text())
    if (printed := _captured_output(document)) is not None:
        return console.read(Source(source.path, printed.encode(errors="replace")))
    config = _config(document)
    logs: dict[str, RawLog] = {}
    for place, rows in _tables(document, (), MAX_DEPTH):
        label = " ".join(name for name in place if not SECTIONS & set(words(name)) and name not in WRAPPERS)
        if label not in logs:
            limit_runs(len(logs) + 1, source.path)
            logs[label] = RawLog(source.path, label, config=dict(config), notes=_notes(damage, source))
        _add_rows(logs[label], rows, {"phase": "eval"} if any(map(is_eval, place)) else {})
    return list(logs.values())


def _notes(damage: int | None, source: Source) -> list[str]:
    if damage is None:
        return []
    where = f" It is first damaged or cut short on line {damage}." if damage else ""
    return [f"{source.path.name} is not one whole JSON document, so its whole rows were read.{where}"]


def _add_rows(log: RawLog, rows: Rows, phase: dict[str, str]) -> None:
    skipped = 0
    for row in rows:
        if isinstance(row, dict):
            add_row(log, phase | row)
        elif isinstance(row, Remark):
            log.notes.append(row.text)
        else:
            skipped += 1
            log.lose(not phase)
    if skipped:
        log.notes.append(f"Skipped {counted(skipped, 'row')} of {log.path.name} that are damaged or of another shape.")


def _document(text: str) -> tuple[Any, int | None]:
    """The document and None. If it is not whole: its rows, and the line of the first damage or else 0."""
    start = opening.start(1) if (opening := OPENING.match(text)) else 0
    with suppress(ValueError, RecursionError):
        document, end = DECODER.raw_decode(text, start)
        if not text[end:].strip("`\0 \t\n"):
            return document, None
    rows, damage = _whole_rows(text, start)
    return rows, 0 if damage is None else text.count("\n", 0, damage) + 1


def _whole_rows(text: str, start: int) -> tuple[Rows, int | None]:
    """The objects of a file that is damaged, or that holds one after another, with None for each that is lost."""
    history = re.search(r'"log_history"\s*:', text)
    position = history.end() if history else start
    rows: Rows = []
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
        resumed = (opening or FLAT_ROW).search(text, position + 1) if failures < MAX_FAILURES else None
        if opening or history or text[start] == "[":
            rows += [None] * max(
                len((opening or FLAT_ROW).findall(text, position, resumed.start() if resumed else len(text))), 1
            )
        elif resumed:
            return [], damage  # a row from deep in the document may belong to any of its runs or sections
        if not resumed:
            break
        position = resumed.start()
    return rows, damage


def _captured_output(document: Any) -> str | None:
    """What a Jupyter notebook or a Kaggle log printed."""
    if isinstance(document, list) and document and isinstance(document[0], dict) and "stream_name" in document[0]:
        return "".join(str(entry.get("data", "")) for entry in _objects(document))
    if not isinstance(document, dict) or "nbformat" not in document:
        return None
    pieces: list[str] = []
    for cell in _objects(document.get("cells")):
        # The code that made the config is the best record of it.
        code = _joined(cell.get("source"))
        if re.search(r"(GRPO|RLOO|PPO)Config\(", code):
            pieces.insert(0, re.sub("#.*", "", code) + "\n")
        for output in _objects(cell.get("outputs")):
            shown = data if isinstance(data := output.get("data"), dict) else {}
            pieces.append(_joined(output.get("text")) + _joined(shown.get("text/html")))
            if "ename" in output:
                pieces.append(f"\nTraceback (most recent call last):\n{output['ename']}: {output.get('evalue')}\n")
    return "".join(pieces)


def _objects(values: Any) -> list[dict[str, Any]]:
    return [value for value in values if isinstance(value, dict)] if isinstance(values, list) else []


def _joined(text: Any) -> str:
    return "".join(map(str, text)) if isinstance(text, list) else str(text or "")


def _config(document: Any) -> dict[str, Any]:
    if not isinstance(document, dict):
        return {}
    kept = {key: value for key, value in document.items() if key in CONFIG_KEYS or not isinstance(value, dict | list)}
    return dict(dotted(kept))


def _tables(node: Any, place: tuple[str, ...], room: int) -> Iterator[tuple[tuple[str, ...], Rows]]:
    """Each list of rows in the document, with the names that lead to it."""
    if isinstance(node, list):
        rows = _objects(node)
        if len(rows) < 100 and all(_holds_history(row) for row in rows) and room:
            for index, row in enumerate(rows, 1):
                name = next((value for value in row.values() if isinstance(value, str)), f"run {index}")
                yield from _tables(row, (*place, name), room - 1)
        else:
            yield place, node if rows else []
    elif not isinstance(node, dict) or not room:
        return
    elif isinstance(node.get("log_history"), list):
        yield place, node["log_history"]
    elif isinstance(names := node.get("columns"), list) and isinstance(cells := node.get("data"), list):
        fitting = (row if isinstance(row, list) and len(row) == len(names) else None for row in cells)
        yield place, [row and dict(zip(map(str, names), row, strict=True)) for row in fitting]
    elif sum(_is_step(key) and isinstance(row, dict) for key, row in node.items()) > len(node) / 2:
        yield place, [{"step": step} | row if isinstance(row, dict) else None for step, row in node.items()]
    else:
        series = {key: points for key, value in node.items() if (points := _points(value))}
        if rows := _rows_of_columns(node) + _rows_of_series(series):
            yield place, rows
        elif not place and not any(isinstance(value, list | dict) for value in node.values()):
            yield place, [node]
        for key, child in node.items():
            if key not in CONFIG_KEYS and key not in series and (isinstance(child, dict) or _objects(child)):
                yield from _tables(child, (*place, key), room - 1)


def _is_step(key: str) -> bool:
    return key[:1].isdecimal() and parse_number("step", key) is not None


def _holds_history(row: dict[str, Any]) -> bool:
    has_step = any(step_rank(key) and not isinstance(value, list) for key, value in row.items())
    return not has_step and any(SECTIONS & set(words(key)) and _objects(value) for key, value in row.items())


def _rows_of_columns(node: dict[str, Any]) -> Rows:
    """{"step": [...], "reward": [...]}. Columns of another length have their own steps, or are spread evenly."""
    columns = {
        key: value
        for key, value in node.items()
        if isinstance(value, list) and value and not isinstance(value[0], dict | list)
    }
    if not columns:
        return []
    rewards = [key for key in columns if reward_rank(key)]
    size = (
        len(columns[min(rewards, key=lambda key: reward_rank(key) or ())])
        if rewards
        else max(map(len, columns.values()))
    )
    main = {key: values for key, values in columns.items() if len(values) == size}
    rows: Rows = [dict(zip(main, cells, strict=True)) for cells in zip(*main.values(), strict=True)]
    counter = next((key for key in main if step_rank(key)), None)
    counters = {len(steps): steps for name, steps in reversed(columns.items()) if step_rank(name)}
    remarks = []
    if counter is None and counters and (most := max(counters)) > size:
        remarks.append(Remark(f"The document lists {most:,} steps but only {size:,} values of `{next(iter(main))}`."))
    for key, values in columns.items():
        if key in main or step_rank(key):
            continue
        own = counters.get(len(values))
        if not (own and counter) and isinstance(values[0], int | float):
            remarks.append(
                Remark(f"`{key}` has no steps, so its {len(values):,} values are spread over {size:,} rows.")
            )
        for index, value in enumerate(values):
            if own and counter:
                rows.append({counter: own[index], key: value})
            else:
                rows[max((index + 1) * size // len(values) - 1, 0)][key] = value
    return rows + remarks[:MAX_REMARKS]


def _points(value: Any) -> list[tuple[Any, Any]]:
    """(step, value) pairs from [[step, value], ...], [{"step", "value"}, ...] or {"step": value, ...}."""
    if isinstance(value, dict):
        if value.keys() in ({"steps", "values"}, {"step", "value"}) and all(
            isinstance(part, list) for part in value.values()
        ):
            return list(zip_longest(*(value[key] for key in sorted(value))))
        return (
            list(value.items())
            if all(_is_step(key) and not isinstance(cell, dict) for key, cell in value.items())
            else []
        )
    if not isinstance(value, list):
        return []
    if all(isinstance(point, list) and len(point) == 2 and isinstance(point[0], int) for point in value):
        return [(step, cell) for step, cell in value]
    if all(isinstance(point, dict) and {"step", "value"} <= point.keys() and len(point) < 4 for point in value):
        return [(point["step"], point["value"]) for point in value]
    return []


def _rows_of_series(series: dict[str, list[tuple[Any, Any]]]) -> Rows:
    """A step that a series gives twice makes two rows."""
    rows: dict[tuple[str, int], dict[str, Any]] = {}
    for key, points in series.items():
        visits: Counter[str] = Counter()
        for step, value in points:
            visits[str(step)] += 1
            rows.setdefault((str(step), visits[str(step)]), {"step": step})[key] = value
    return list(rows.values())
