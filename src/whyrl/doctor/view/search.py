"""The rollout browser's queries are defined and run here. What a user typed reaches DuckDB only as a parameter."""

import itertools
import json
import re
from dataclasses import dataclass
from typing import Annotated, Any, Literal
from urllib.parse import urlencode

from duckdb import DuckDBPyConnection
from pydantic import BaseModel, ConfigDict, Field, FiniteFloat

from whyrl.doctor.audit.episodes import Logged, to_episode
from whyrl.doctor.view.index import RolloutIndex

PAGE_SIZE, MAX_PAGES = 64, 1000
MAX_BINS = 40
MAX_CHOICES = 200  # of the sources and stop reasons that the filters offer
LOAD_SECONDS = 3.0

Integer = Annotated[int, Field(gt=-(2**53), lt=2**53)]
Key = Annotated[int, Field(ge=0, lt=2**64)]
Text = Annotated[str, Field(max_length=1000)]

CORRECTNESS = {"right": "score >= 1", "wrong": "score < 1", "unknown": "score IS NULL"}
# The condition that each field of a query sets. `{length}` is the column in which the run measures length.
STEP_FILTERS = {"first": "step >= $first", "last": "step <= $last"}
FILTERS = {
    "prompt": "prompt_key = $prompt",
    "group": "group_key = $group",
    "min_reward": "reward >= $min_reward",
    "max_reward": "reward <= $max_reward",
    "min_length": "{length} >= $min_length",
    "max_length": "{length} <= $max_length",
    "source": "source = $source",
    "stop": "stop = $stop",
    "text": "regexp_matches({within}, $text, 'i')",
}


class RolloutQuery(BaseModel):
    """These are the parameters in the browser's address."""

    model_config = ConfigDict(extra="forbid")

    run: Annotated[str, Field(max_length=5000)] | None = None
    step: Integer | None = None  # It stands for the nearest step that has rollouts.
    first: Integer | None = None
    last: Integer | None = None
    text: Text | None = None
    within: Literal["completion", "prompt"] = "completion"
    prompt: Key | None = None
    group: Key | None = None
    min_reward: FiniteFloat | None = None
    max_reward: FiniteFloat | None = None
    correctness: Literal["right", "wrong", "unknown"] | None = None
    min_length: Integer | None = None
    max_length: Integer | None = None
    source: Text | None = None
    stop: Text | None = None
    sort: Literal["step", "reward", "correctness", "length", "source", "stop"] = "step"
    order: Literal["desc", "asc"] = "desc"
    page: Annotated[int, Field(ge=1, le=MAX_PAGES)] = 1

    @property
    def is_filtered(self) -> bool:
        """Return whether anything but the steps narrows the query."""
        return any(getattr(self, name) is not None for name in (*FILTERS, "correctness"))

    def link(self, **changes: Any) -> str:
        """Return the address of the first page of this query, with some fields changed."""
        changed = self.model_copy(update={"page": 1, **changes})
        return f"#rollouts?{urlencode(changed.model_dump(exclude_defaults=True))}"

    def link_afresh(self, **fields: Any) -> str:
        """Return the address of another query of the same run."""
        return RolloutQuery(run=self.run).link(**fields)


@dataclass(frozen=True)
class Overview:
    """This describes all the rollouts of a run that have been indexed."""

    steps: list[int]
    sources: list[str]
    stops: list[str]
    length_unit: Literal["tokens", "characters"]
    files: int
    files_loaded: int
    problems: list[str]


@dataclass(frozen=True)
class Bin:
    """This counts the episodes of a range of steps."""

    first: int | None
    last: int | None
    episodes: int
    matches: int
    mean_reward: float | None  # of the matches

    @property
    def fraction(self) -> float:
        return self.matches / self.episodes


@dataclass(frozen=True)
class Match:
    row: dict[str, Any]  # the table's columns
    components: dict[str, float | None]
    transcript: Logged | None  # an agent's turns


@dataclass(frozen=True)
class Group:
    """This holds neighbouring matches of one group. Its figures are those of the whole group."""

    size: int
    mean_reward: float | None
    is_zero_variance: bool
    matches: list[Match]


@dataclass(frozen=True)
class SearchResult:
    query: RolloutQuery  # with `step` resolved
    asked_step: int | None
    overview: Overview
    total: int
    bins: list[Bin]  # over all steps, whichever the query names
    groups: list[Group]


def search(index: RolloutIndex, query: RolloutQuery) -> SearchResult:
    """Return one page of the episodes that match, and how the matches are spread over training."""
    name = query.run or next(iter(index.runs))
    run, asked_step = index.runs[name], query.step
    query = query.model_copy(update={"run": name, "step": None})
    with index.database.cursor() as cursor:
        steps = _list_steps(index, cursor, run)
        if asked_step is not None:
            query.first = query.last = min(steps, key=lambda step: abs(step - asked_step), default=asked_step)
        if query.first is not None and query.first == query.last:
            index.load_step(run, query.first, LOAD_SECONDS)
        overview = _describe_run(index, cursor, run, steps)
        cursor.begin()  # The counts and the page then see the same rows.
        _mark_matches(cursor, run, query, overview)
        total, bins = _count(cursor, overview)
        rows = _fetch_page(cursor, query) if total else []
        return SearchResult(query, asked_step, overview, total, bins, _group_rows(cursor, run, rows))


def _list_steps(index: RolloutIndex, cursor: DuckDBPyConnection, run: int) -> list[int]:
    """Return the steps that have rollouts, with those that only the name of a waiting file shows."""
    named = {entry.file.step for entry in index.entries(run) if entry.state != "loaded"}
    loaded = {step for (step,) in cursor.execute("SELECT DISTINCT step FROM episodes WHERE run = ?", [run]).fetchall()}
    return sorted(step for step in named | loaded if step is not None)


def _describe_run(index: RolloutIndex, cursor: DuckDBPyConnection, run: int, steps: list[int]) -> Overview:
    entries = index.entries(run)
    loaded = sum(entry.state == "loaded" or bool(entry.replaces) for entry in entries)
    sql = """
        SELECT source, stop, bool_and(tokens IS NOT NULL) FROM episodes WHERE run = ?
        GROUP BY source, stop ORDER BY count(*) DESC"""
    kinds = cursor.execute(sql, [run]).fetchall()
    sources, stops = (sorted([*dict.fromkeys(row[at] for row in kinds if row[at])][:MAX_CHOICES]) for at in (0, 1))
    problems = [entry.problem for entry in entries if entry.problem]
    unit: Literal["tokens", "characters"] = "tokens" if all(row[2] for row in kinds) else "characters"
    return Overview(steps, sources, stops, unit, len(entries), loaded, problems)


def _mark_matches(cursor: DuckDBPyConnection, run: int, query: RolloutQuery, overview: Overview) -> None:
    """Scan the text once, into the cursor's table `marked`, which says of each episode whether it matches."""
    given = {name: value for name, value in query if value is not None and name in STEP_FILTERS | FILTERS}
    steps, others = ([sql for name, sql in filters.items() if name in given] for filters in (STEP_FILTERS, FILTERS))
    if query.text is not None:
        given["text"] = _text_pattern(query.text)
    others += [CORRECTNESS[query.correctness]] if query.correctness else []
    matching = " AND ".join(others or ["true"]).format(length=overview.length_unit, within=query.within)
    column = {"correctness": "score", "length": overview.length_unit}.get(query.sort, query.sort)
    sql = f"""
        CREATE TEMP TABLE marked AS
        SELECT rowid AS id, step, reward, group_number, group_key, {column} AS sort_key, {matching} AS is_match,
            {" AND ".join(steps or ["true"])} AS is_in_steps
        FROM episodes WHERE run = $run"""
    cursor.execute(sql, given | {"run": run})


def _text_pattern(text: str) -> str:
    """Return a pattern for literal text, in which a space stands for any white space, such as a line break."""
    words = ("".join(f"\\x{{{ord(character):x}}}" for character in word) for word in re.split(r"\s+", text))
    return r"[\s\pZ]+".join(words)


def _count(cursor: DuckDBPyConnection, overview: Overview) -> tuple[int, list[Bin]]:
    start, end = (overview.steps[0], overview.steps[-1]) if overview.steps else (0, 0)
    sql = """
        SELECT min(step), max(step), count(*), count(*) FILTER (is_match), avg(reward) FILTER (is_match),
            count(*) FILTER (is_match AND is_in_steps)
        FROM marked GROUP BY (step::HUGEINT - ?) // ? ORDER BY 1"""
    rows = cursor.execute(sql, [start, (end - start) // MAX_BINS + 1]).fetchall()
    return sum(row[-1] for row in rows), [Bin(*row[:-1]) for row in rows]


def _fetch_page(cursor: DuckDBPyConnection, query: RolloutQuery) -> list[dict[str, Any]]:
    """Sort only the rows' numbers, and then fetch the text of those on the page."""
    sql = f"""
        SELECT id FROM marked WHERE is_match AND is_in_steps
        ORDER BY sort_key {query.order} NULLS LAST, step DESC, group_number, group_key, reward DESC NULLS LAST, id
        LIMIT {PAGE_SIZE} OFFSET {PAGE_SIZE * (query.page - 1)}"""
    ids = [id for (id,) in cursor.execute(sql).fetchall()]
    if not ids:
        return []
    cursor.execute(f"SELECT rowid, * FROM episodes WHERE rowid IN ({', '.join(map(str, ids))})")
    names = [each[0] for each in cursor.description]
    rows = {row[0]: dict(zip(names, row, strict=True)) for row in cursor.fetchall()}
    return [rows[id] for id in ids]


def _group_rows(cursor: DuckDBPyConnection, run: int, rows: list[dict[str, Any]]) -> list[Group]:
    sql = """
        SELECT group_key, count(*), avg(reward), count(reward) > 1 AND max(reward) - min(reward) <= 1e-9
        FROM episodes WHERE run = ? AND group_key IN (SELECT unnest(?::UBIGINT[])) GROUP BY ALL"""
    found = cursor.execute(sql, [run, list({row["group_key"] for row in rows})]).fetchall()
    figures = {key: (size, mean, is_zero_variance) for key, size, mean, is_zero_variance in found}
    neighbours = itertools.groupby(rows, key=lambda row: row["group_key"])
    return [Group(*figures[key], list(map(_to_match, members))) for key, members in neighbours]


def _to_match(row: dict[str, Any]) -> Match:
    try:
        logged = {key: value for key, value in json.loads(row["transcript"] or "{}").items() if value is not None}
        episode = to_episode(
            {"completion": "", "rewards": json.loads(row["rewards"] or "{}")} | logged, "", is_checked=False
        )
    except (ValueError, RecursionError):  # The text of its turns is still shown.
        return Match(row, {}, None)
    return Match(row, episode.line.rewards, episode if episode.is_agent else None)
