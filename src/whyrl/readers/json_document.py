"""One JSON document: trainer_state.json, rows in an array, columns under their names, a W&B table, a notebook."""

import re
from collections.abc import Iterator
from contextlib import suppress
from typing import Any

from whyrl.errors import InputError
from whyrl.files.header import MAX_CELLS
from whyrl.readers import console
from whyrl.readers.jsonl import DECODER, add_row
from whyrl.readers.log import CONFIG_KEYS, WRAPPERS, Log, dotted, limit_runs
from whyrl.readers.source import Source
from whyrl.readers.words import is_eval, reward_rank, step_rank, words

Rows = list[dict[str, Any]]

# A comment, or the fence that comes along from a chat, may stand first.
OPENING = re.compile(r'(?:\s*(?://|#|```).*)*+\s*(\{\s*"|\[\s*[\[{]\s*["\d\[{-])')
BETWEEN_ROWS = re.compile(r"[\s,\[\]]*")
MAX_DEPTH = 4
# Names under which one run keeps its rows. Any other name is taken to be a run's.
SECTIONS = frozenset(words("history log logs metrics train eval step episode rollout samples curve records"))


def is_json(source: Source) -> bool:
    return bool(OPENING.match(source.head()))


def read(source: Source) -> list[Log]:
    if source.data.count(b",") > MAX_CELLS:
        raise InputError(f"{source.path}: more than the limit of {MAX_CELLS:,} values. Save it as JSON Lines.")
    document, is_whole = _document(source.text())
    notes = [] if is_whole else [f"{source.path.name} is not one whole JSON document, so its whole rows were read."]
    if (printed := _captured_output(document)) is not None:
        return console.read(Source(source.path, printed.encode(errors="replace")))
    config = _config(document)
    logs: dict[str, Log] = {}
    for place, rows in _tables(document, (), MAX_DEPTH):
        label = " ".join(name for name in place if not SECTIONS & set(words(name)) and name not in WRAPPERS)
        if label not in logs:
            limit_runs(len(logs) + 1, source.path)
            logs[label] = Log(source.path, label, config=dict(config), notes=list(notes))
        phase = {"phase": "eval"} if any(map(is_eval, place)) else {}
        for row in rows:
            add_row(logs[label], phase | row)
    return list(logs.values())


def _document(text: str) -> tuple[Any, bool]:
    """The document, and whether it is whole. If it is not, its whole rows stand for it."""
    start = opening.start(1) if (opening := OPENING.match(text)) else 0
    with suppress(ValueError, RecursionError):
        document, end = DECODER.raw_decode(text, start)
        if not text[end:].strip("`\0 \t\n"):
            return document, True
    return list(_whole_rows(text, start)), False


def _whole_rows(text: str, start: int) -> Iterator[Any]:
    """The objects of a file that was cut short, or that holds one after another."""
    history = re.search(r'"log_history"\s*:', text)
    position = history.end() if history else start
    while gap := BETWEEN_ROWS.match(text, position):
        try:
            row, position = DECODER.raw_decode(text, gap.end())
        except (ValueError, RecursionError):
            return
        yield row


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


def _objects(values: Any) -> Rows:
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
            yield place, rows
    elif not isinstance(node, dict) or not room:
        return
    elif isinstance(node.get("log_history"), list):
        yield place, _objects(node["log_history"])
    elif isinstance(names := node.get("columns"), list) and isinstance(cells := node.get("data"), list):
        yield place, [dict(zip(map(str, names), row, strict=False)) for row in cells if isinstance(row, list)]
    elif node and all(key.isdigit() and isinstance(row, dict) for key, row in node.items()):
        yield place, [{"step": step} | row for step, row in node.items()]
    else:
        series = {key: points for key, value in node.items() if (points := _points(value))}
        if rows := _rows_of_columns(node) + _rows_of_series(series):
            yield place, rows
        elif not place and not any(isinstance(value, list | dict) for value in node.values()):
            yield place, [node]
        for key, child in node.items():
            if key not in CONFIG_KEYS and key not in series and (isinstance(child, dict) or _objects(child)):
                yield from _tables(child, (*place, key), room - 1)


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
    rows = [dict(zip(main, cells, strict=True)) for cells in zip(*main.values(), strict=True)]
    counter = next((key for key in main if step_rank(key)), None)
    counters = {len(steps): steps for name, steps in reversed(columns.items()) if step_rank(name)}
    for key, values in columns.items():
        if key in main or step_rank(key):
            continue
        own = counters.get(len(values))
        for index, value in enumerate(values):
            if own and counter:
                rows.append({counter: own[index], key: value})
            else:
                rows[max((index + 1) * size // len(values) - 1, 0)][key] = value
    return rows


def _points(value: Any) -> list[tuple[Any, Any]]:
    """(step, value) pairs from [[step, value], ...], [{"step", "value"}, ...] or {"step": value, ...}."""
    if isinstance(value, dict):
        if value.keys() in ({"steps", "values"}, {"step", "value"}) and all(
            isinstance(part, list) for part in value.values()
        ):
            return list(zip(*(value[key] for key in sorted(value)), strict=False))
        return (
            list(value.items())
            if all(key.isdigit() and not isinstance(cell, dict) for key, cell in value.items())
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
    rows: dict[str, dict[str, Any]] = {}
    for key, points in series.items():
        for step, value in points:
            rows.setdefault(str(step), {"step": step})[key] = value
    return list(rows.values())
