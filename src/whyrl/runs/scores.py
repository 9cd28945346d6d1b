"""This reads a file of per-item scores: whyrl's own, lm-evaluation-harness's, or any table of ids and scores."""

import math
import re
import unicodedata
from dataclasses import dataclass
from itertools import takewhile
from pathlib import Path
from typing import Any

from whyrl.errors import InputError, did_you_mean
from whyrl.files.numbers import MISSING
from whyrl.files.tables import Row, find_column, read_rows, to_number
from whyrl.runs.measurement import Measurement, ScoredSample, changed_keys

PROMPT_COLUMNS = ("prompt", "question", "problem", "input", "query", "instruction")
ID_COLUMNS = (
    *("id", "doc_id", "item_id", "question_id", "problem_id", "task_id", "example_id", "prompt_id", "instance_id"),
    *("unique_id", "uid", "qid", "item", "idx", "index", "sample_id", *PROMPT_COLUMNS),
)
SCORE_COLUMNS = (
    *("score", "correct", "is_correct", "acc", "accuracy", "exact_match", "em", "passed", "pass", "success"),
    *("resolved", "reward", "scores", "result"),
)
# These show that two rows with one id are the same question, and that two files were measured in the same way.
CONTENT_COLUMNS = ("doc_hash", "prompt_hash", "target_hash", *PROMPT_COLUMNS)
METHOD_COLUMNS = ("temperature", "top_p", "max_tokens", "max_new_tokens", "system_prompt", "extract", "grader")
SEED_COLUMNS = ("seed", "run", "run_id")
# Rows that share an id and differ in one of these are not samples of one item.
PART_COLUMNS = ("task", "dataset", "benchmark", "subject", "subset", "split", "step", "global_step", "checkpoint")
SCORE_WORDS = {
    **dict.fromkeys(("true", "yes", "y", "pass", "passed", "correct", "right", "wahr", "vrai", "verdadero"), 1.0),
    **dict.fromkeys(("false", "no", "n", "fail", "failed", "incorrect", "wrong", "falsch", "faux", "falso"), 0.0),
}
FOOTER = re.compile(r"(grand )?totals?|sum|count|mean|average|avg|median|overall|st(d|d? ?dev)", re.IGNORECASE)
PERCENT = re.compile(r"[\s_(\[]*(%|percent|pct)[)\]]?\s*$", re.IGNORECASE)
MAX_SCORE = 1e15


@dataclass(frozen=True)
class ScoreSelection:
    """The user chose these columns and this filter. An empty field is detected from the file."""

    id_column: str = ""
    score_column: str = ""
    filter: str = ""  # lm-evaluation-harness scores every item once for each of a task's filters


def read_scores(path: Path, selection: ScoreSelection, notes: list[str]) -> list[Measurement]:
    """Return one measurement, or one per seed if a `seed` column repeats the items. Assumptions go into `notes`."""
    rows = _expand_score_map(read_rows(path))
    if not rows:
        raise InputError(f"{path}: there are no rows. Give a row for each sample, with `id` and `score`.")
    score_column = selection.score_column
    if _is_lm_eval(rows[0]):
        rows = _select_filter(path, rows, selection.filter, notes)
        score_column = score_column or _first_metric(rows[0], notes)
    names = list(dict.fromkeys(name for row in rows for name in row.values))
    id_key = _require_column(path, names, selection.id_column, ID_COLUMNS, "id")
    score_key = _require_column(path, names, score_column, SCORE_COLUMNS, "score")
    while (
        len(rows) > 1
        and not _detect_tool(rows[0])
        and FOOTER.fullmatch(_clean_text(rows[-1].values.get(id_key)).strip(" :"))
    ):
        notes.append(f"{path}: left out the summary in {rows.pop().place}.")
    _refuse_mixed_parts(path, rows, names, id_key)
    if not selection.id_column and not _detect_tool(rows[0]):
        _refuse_row_numbers(path, rows, names, id_key)
    seeds = _split_by_seed(path, rows, id_key, find_column(names, SEED_COLUMNS))
    measurements = [_to_measurement(source, part, names, id_key, score_key) for source, part in seeds.items()]
    for measurement in measurements:
        if selection.id_column:
            measurement.problems = {}
        elif measurement.tool != "whyrl":
            measurement.problems = _problem_keys(measurement)
    return measurements


def _problem_keys(measurement: Measurement) -> dict[str, str]:
    """Map each id to its problem. A prompt that every item has is only an instruction, and does not count."""
    keys = ("doc_hash",) if measurement.tool == "lm-eval" else PROMPT_COLUMNS
    problems = {id: [content[key] for key in keys if key in content] for id, content in measurement.content.items()}
    found = {id: str(problem) for id, problem in problems.items() if problem}
    return found if len(set(found.values())) > 1 else {}


def _expand_score_map(rows: list[Row]) -> list[Row]:
    """Turn a file that is one JSON object from ids to scores into one row per item."""
    if len(rows) != 1 or find_column(cells := rows[0].values, (*ID_COLUMNS, *SCORE_COLUMNS)):
        return rows
    if not all(isinstance(cell, int | float | list | None) for cell in cells.values()):
        return rows
    return [Row(f"key `{item[:60]}`", {"id": item, "score": cell}) for item, cell in cells.items()]


def _detect_tool(row: Row) -> str:
    return "lm-eval" if _is_lm_eval(row) else "whyrl" if isinstance(row.values.get("method"), dict) else ""


def _is_lm_eval(row: Row) -> bool:
    return "doc_id" in row.values and ("filtered_resps" in row.values or {"filter", "metrics"} <= row.values.keys())


def _select_filter(path: Path, rows: list[Row], chosen: str, notes: list[str]) -> list[Row]:
    filters = list(dict.fromkeys(str(row.values.get("filter")) for row in rows))
    if len(filters) == 1:
        return rows
    if not chosen:
        chosen = filters[0]
        notes.append(f"Read the filter {chosen}; --filter chooses among {', '.join(filters)}.")
    if chosen not in filters:
        raise InputError(f"{path}: no filter `{chosen}`. Give --filter one of: {', '.join(filters)}.")
    return [row for row in rows if str(row.values.get("filter")) == chosen]


def _first_metric(row: Row, notes: list[str]) -> str:
    metrics = row.values.get("metrics")
    if not isinstance(metrics, list) or not metrics:
        return ""
    if len(metrics) > 1:
        notes.append(f"Read the metric {metrics[0]}; --score chooses among {', '.join(map(str, metrics))}.")
    return str(metrics[0])


def _require_column(path: Path, names: list[str], chosen: str, usual: tuple[str, ...], flag: str) -> str:
    wanted = [chosen] if chosen else usual
    spellings = {PERCENT.sub("", name): name for name in names} | {name: name for name in names}
    if found := find_column(spellings, wanted):
        return spellings[found]
    if names and to_number(names[-1]) is not None:
        raise InputError(f"{path}: the first row holds data. Put a header above it, such as `id,score`.")
    raise InputError(
        f"{path}: no `{chosen or flag}` column among {', '.join(f'`{name[:40]}`' for name in names[:20])}."
        f"{did_you_mean(chosen or flag, names)} Choose one with --{flag} COLUMN."
    )


def _refuse_mixed_parts(path: Path, rows: list[Row], names: list[str], id_key: str) -> None:
    for key in filter(None, (find_column(names, [name]) for name in PART_COLUMNS)):
        parts: dict[str, Any] = {}
        for row in rows:
            item, part = str(row.values.get(id_key)), row.values.get(key)
            if parts.setdefault(item, part) != part:
                raise InputError(
                    f"{path}, {row.place}: the id `{item[:60]}` comes again under another `{key}`, and the two "
                    f"would be averaged. Give each `{key}` its own file, or drop that column if they are samples."
                )


def _refuse_row_numbers(path: Path, rows: list[Row], names: list[str], id_key: str) -> None:
    """Refuse ids that seem to number samples. Counting those as items would make the interval too narrow."""
    prompt_key = find_column(names, (*PROMPT_COLUMNS, "messages")) or id_key
    ids, prompts = ({_without_reply(row.values.get(key)) for row in rows} for key in (id_key, prompt_key))
    if 1 < len(prompts) <= len(ids) / 2:
        raise InputError(
            f"{path}: {len(ids):,} values of `{id_key}` share {len(prompts):,} of `{prompt_key}`, so it may number "
            f"samples, not items. Say which column names an item: --id '{prompt_key}' or --id '{id_key}'."
        )


def _without_reply(cell: Any) -> str:
    if isinstance(cell, list):
        cell = list(takewhile(lambda part: not isinstance(part, dict) or part.get("role") != "assistant", cell))
    return str(cell)


def _split_by_seed(path: Path, rows: list[Row], id_key: str, seed_key: str | None) -> dict[str, list[Row]]:
    seeds: dict[str, list[Row]] = {}
    for row in rows:
        seeds.setdefault(f"{path} (seed {row.values.get(seed_key or '')})", []).append(row)
    items = [{str(row.values.get(id_key)) for row in part} for part in seeds.values()]
    # A seed that holds only a few of the items is a sampler's seed, not a run's.
    half = len(set().union(*items)) / 2
    return seeds if len(seeds) > 1 and all(len(ids) > half for ids in items) else {str(path): rows}


def _to_measurement(source: str, rows: list[Row], names: list[str], id_key: str, score_key: str) -> Measurement:
    tool = _detect_tool(rows[0])
    content_keys, method_keys = _find_columns(names, CONTENT_COLUMNS), _find_columns(names, METHOD_COLUMNS)
    measurement = Measurement(source, method=_read_method(rows[0], method_keys), tool=tool)
    if tool == "lm-eval":
        measurement.method["metric"] = score_key
    model_key = find_column(names, ["model"]) or "model"
    for row in rows:
        place = f"{source}, {row.place}"
        item = _item_id(row.values.get(id_key), f"{place}: `{id_key}`")
        content = {name: text for name, key in content_keys.items() if (text := _clean_text(row.values.get(key)))}
        known = measurement.content.setdefault(item, {})
        if any(known.setdefault(name, text) != text for name, text in content.items()):
            raise InputError(f"{place}: the id `{item[:60]}` names two prompts. Give each its own id, or use --id.")
        if row.values.get(model_key) != rows[0].values.get(model_key):
            raise InputError(f"{place}: a second model starts here. Give each model its own file.")
        if tool != "lm-eval" and (changed := changed_keys(measurement.method, _read_method(row, method_keys))):
            raise InputError(f"{place}: `{changed[0]}` is not as in {rows[0].place}. Give each method its own file.")
        for score in [_parse_score(cell, score_key, place) for cell in _score_cells(row, score_key)] or [None]:
            if tool == "whyrl":
                measurement.add_record(item, score, {"id": item, **row.values, "method": measurement.method})
            else:
                measurement.samples.setdefault(item, []).append(ScoredSample(score))
    levels = {sample.score for samples in measurement.samples.values() for sample in samples} - {None}
    if tool != "whyrl" and levels in ({0, 100}, {100}):
        measurement.samples = {
            item: [ScoredSample(sample.score and sample.score / 100) for sample in samples]
            for item, samples in measurement.samples.items()
        }
    return measurement


def _find_columns(names: list[str], wanted: tuple[str, ...]) -> dict[str, str]:
    """Map each of the `wanted` columns that the file has to the file's spelling of it."""
    return {name: key for name in wanted if (key := find_column(names, [name]))}


def _read_method(row: Row, columns: dict[str, str]) -> dict[str, Any]:
    values = row.values
    if isinstance(method := values.get("method"), dict):
        return {key: value for key, value in method.items() if key != "samples"}
    if _is_lm_eval(row):
        settings = values.get("arguments")
        for key in ("gen_args_0", "arg_1"):
            settings = settings.get(key) if isinstance(settings, dict) else None
        # For a multiple-choice task the second argument is a continuation, not settings.
        return {"filter": values.get("filter"), **(settings if isinstance(settings, dict) else {})}
    cells = {name: values[key] for name, key in columns.items() if key in values}
    return {name: _clean_text(cell) if (number := to_number(cell)) is None else number for name, cell in cells.items()}


def _clean_text(cell: Any) -> str:
    """Remove the differences that saving or pasting introduces unseen: Unicode form, spaces and line breaks."""
    return "" if cell is None else " ".join(unicodedata.normalize("NFC", str(cell)).split())


def _item_id(cell: Any, place: str) -> str:
    if not (item := _clean_text(cell)):
        raise InputError(f"{place} is empty. Give the row the id of its item, or remove it if it is a note or a total.")
    return re.sub(r"\A(\d+)\.0\Z", r"\1", item)  # 7, "7" and a spreadsheet's 7.0 are one item


def _score_cells(row: Row, key: str) -> list[Any]:
    cell = row.values.get(key if key in row.values else find_column(row.values, [key]) or key)
    # In lm-evaluation-harness, a list is the parts of a corpus-wide metric such as BLEU, not samples.
    return cell if isinstance(cell, list) and not _is_lm_eval(row) else [cell]


def _parse_score(cell: Any, key: str, place: str) -> float | None:
    text = str(cell).strip().lower()
    if text in MISSING:
        return None
    number = SCORE_WORDS.get(text, to_number(cell))
    if number is None or not math.isfinite(number) or abs(number) > MAX_SCORE:
        raise InputError(
            f"{place}: `{key}` is `{str(cell)[:40]}`, not a score. Give a number such as 0.5, true or false, "
            "or nothing for unscored; --score chooses another column."
        )
    return number / 100 if PERCENT.search(key) and not text.endswith("%") else number
