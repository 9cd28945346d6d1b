"""This module loads problems for RL and demonstrations for SFT from data sets in their usual layouts."""

import hashlib
import json
import re
from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from whyrl.envs.columns import (
    ANSWER_COLUMNS,
    CHAT_COLUMNS,
    CHOICE_COLUMNS,
    CLASS_COLUMNS,
    COMPLETION_COLUMNS,
    ID_COLUMNS,
    QUESTION_COLUMNS,
    SOLUTION_COLUMNS,
    TEXT_COLUMNS,
    cell_error_context,
    cell_of,
    choose_column,
    chosen_letters,
    column_names,
    fill_template,
    format_columns,
    is_one_of,
    nonempty_columns,
    prompt_cell,
    reject_duplicate_column,
    template_columns,
    unpadded_cell,
    with_choices,
)
from whyrl.envs.fields import Message, as_answer, as_messages, as_prompt, as_schemas, as_text, decode_cell, marks_answer
from whyrl.envs.sources import read_source
from whyrl.errors import InputError
from whyrl.files.tables import Row, find_column
from whyrl.rewards.adapters import REFERENCE_COLUMNS
from whyrl.rewards.references import ACCEPTED

PART_OF_QUESTION = re.compile(
    r"(context|passage|paragraph|body|story|article|document|premise|hypothesis|table|choice|option|input"
    r"|question|instruction|text|sentence|system(_?prompt)?)s?[\W_]*\w?",
    re.IGNORECASE,
)
# Columns with these words differ between any two rows, or follow from the answer.
BOOKKEEPING = re.compile(
    r"(?:\b|_)(?:\w?u?id|idx|index|number|row|column|unnamed|source|split|url|date|time|timestamp|created|annotator"
    r"|worker|rater|author|note|comment|label|answer|solution|explanation|rationale|reasoning|response|completion"
    r"|output|equation|formula|info|meta|metadata|reward|confidence|score)s?(?:\b|_)",
    re.IGNORECASE,
)
PROSE_FRACTION, OTHER_FRACTION = 0.05, 0.5  # Any other column must explain conflicts in this fraction of the rows.

EMPTY_REPLY = {"role": "assistant", "content": ""}
WITH_UNIT = re.compile(r"(-?[\d.,/]+) \([a-zA-Z][a-zA-Z '.-]*\)")  # ASDiv's "9 (apples)"
PROSE = re.compile(r"(?:\b[^\W\d]{2,}[,.]?\s+){3}")


@dataclass(frozen=True)
class Problem:
    id: str
    prompt: str | list[Message]
    answer: str | None
    columns: dict[str, Any] = field(default_factory=dict)  # Reward functions get all but `prompt`, unchanged.
    place: str = ""  # An example is "train.jsonl, line 7".
    source: str = ""  # This names the source whose environment and reward apply, if `task.train` lists several.
    prompt_column: str = ""  # This one of the `columns` is the prompt, if no template is.

    @property
    def other_columns(self) -> dict[str, Any]:
        """Return the columns that say something beyond the prompt."""
        return {name: cell for name, cell in self.columns.items() if not name or name != self.prompt_column}


@dataclass(frozen=True)
class Demonstration:
    messages: list[Message]  # The last one is the assistant's.
    place: str = ""
    tools: list[dict[str, Any]] = field(default_factory=list)  # These are the schemas, if the row has them.


@dataclass(frozen=True)
class ColumnLayout:
    """This says which columns of a source hold the parts of its problems."""

    prompt: str
    answer: str | None
    id: str | None
    others: list[str]  # These are all columns but the prompt.
    template: str
    is_solution: bool  # The answer has to be found in a worked solution.
    is_single_turn: bool


def load_problems(
    source: str,
    *,
    prompt_column: str = "",
    answer_column: str = "",
    prompt_template: str = "",
    need_answer: bool = True,
    any_of: bool = False,
    single_turn: bool = True,
    split: str = "train",
) -> list[Problem]:
    """Load a source's problems, finding the prompt and answer columns unless they are named.

    `need_answer=False` is for reward functions that read the columns themselves, and lets an answer be None. With
    `any_of`, a list holds alternative answers rather than the parts of one. `single_turn=False` is for environments,
    which may show the model other columns themselves.
    """
    rows = read_source(source, split)
    names = column_names(rows)
    shown = template_columns(prompt_template, names, source) if prompt_template else []
    usual_prompts = (*QUESTION_COLUMNS, *CHAT_COLUMNS, *TEXT_COLUMNS)
    prompt_key = find_column(shown, [prompt_column, *usual_prompts]) or next(reversed(shown), None)
    prompt_key = prompt_key or choose_column(source, rows, names, prompt_column, usual_prompts, "prompt")
    hidden = [name for name in names if name not in shown]
    answer_key = _answer_key(source, rows, hidden, prompt_key, answer_column, need_answer)
    is_solution = not answer_column and (answer_key is None or is_one_of(answer_key, SOLUTION_COLUMNS))
    others = [name for name in dict.fromkeys(key for row in rows for key in row.values) if shown or name != prompt_key]
    others = [name for name in others if name != "prompt" or not shown]
    id_key = find_column(names, ID_COLUMNS)
    layout = ColumnLayout(prompt_key, answer_key, id_key, others, prompt_template, is_solution, single_turn)

    problems = [_problem(row, f"{source}, {row.place}", layout, need_answer, any_of) for row in rows]
    if single_turn and not prompt_template:
        if need_answer and answer_key and (choice_key := find_column(nonempty_columns(rows, others), CHOICE_COLUMNS)):
            with cell_error_context(source, answer_key):
                problems = _as_multiple_choice(problems, rows, choice_key, chosen_letters(rows, choice_key, answer_key))
        if need_answer or not is_solution:  # Free-form replies differ anyway.
            used = {answer_key, (answer_key or "").partition(".")[0], layout.id}
            reject_unused_column(problems, [name for name in others if name not in used], prompt_key)
    if need_answer and sum(bool(WITH_UNIT.fullmatch(each.answer or "")) for each in problems) > len(problems) / 2:
        problems = list(map(_without_unit, problems))
    taken: Counter[str] = Counter()
    return [replace(each, id=_unique_id(each.id or _digest(each.prompt), taken)) for each in problems]


def _answer_key(
    source: str, rows: list[Row], names: list[str], prompt_key: str, chosen: str, needed: bool
) -> str | None:
    usual = [*ANSWER_COLUMNS, *SOLUTION_COLUMNS]
    if needed and is_one_of(prompt_key, TEXT_COLUMNS):
        usual += CLASS_COLUMNS
    if needed and find_column(names, CHOICE_COLUMNS):
        usual.append("correct")
    others = [name for name in names if name != prompt_key]
    if chosen or find_column(others, usual) or (needed and not is_one_of(prompt_key, CHAT_COLUMNS)):
        return choose_column(source, rows, others, chosen, usual, "answer")
    return None


def _problem(row: Row, place: str, layout: ColumnLayout, need_answer: bool, any_of: bool) -> Problem:
    """Build the problem in a row. Its id stays empty if the row has none."""
    with cell_error_context(place, "task.prompt_template" if layout.template else layout.prompt):
        prompt, reply = (fill_template(layout.template, row), "") if layout.template else _prompt_and_reply(row, layout)
    columns = {key: row.values.get(key) for key in layout.others}
    with cell_error_context(place, layout.answer or layout.prompt):
        cell = cell_of(row, layout.answer) if layout.answer else reply
        choices = several if any_of and isinstance(several := decode_cell(cell), list) else [cell]
        answer, *others_accepted = (_answer(each, layout.is_solution, need_answer) for each in choices or [None])
    if any_of:
        columns[ACCEPTED] = [answer, *others_accepted]
    # As in TRL, only `prompt` itself is withheld. A column with a reference's name would be taken for the reference.
    is_passed = not (layout.template or is_one_of(layout.prompt, ["prompt", *REFERENCE_COLUMNS]))
    own = {layout.prompt: row.values[layout.prompt]} if is_passed and layout.prompt in row.values else {}
    with cell_error_context(place, layout.id or "id"):
        id = as_text(cell_of(row, layout.id)).strip() if layout.id else ""
    return Problem(id, prompt, answer, columns | own, place, prompt_column=next(iter(own), ""))


def _as_multiple_choice(problems: list[Problem], rows: list[Row], key: str, letters: list[str] | None) -> list[Problem]:
    """Add the choices to each prompt, since a letter means nothing to a model that is not shown them."""
    if letters is None or not all(isinstance(problem.prompt, str) for problem in problems):
        return problems
    return [
        replace(_with_answer(problem, letter), prompt=with_choices(str(problem.prompt), row, key))
        for problem, row, letter in zip(problems, rows, letters, strict=True)
    ]


def _without_unit(problem: Problem) -> Problem:
    number = WITH_UNIT.fullmatch(problem.answer or "")
    return _with_answer(problem, as_answer(number[1])) if number else problem


def _with_answer(problem: Problem, answer: str) -> Problem:
    columns = problem.columns | ({ACCEPTED: [answer]} if ACCEPTED in problem.columns else {})
    return replace(problem, answer=answer, columns=columns)


def reject_unused_column(problems: Sequence[Problem], unused: list[str], prompt_key: str) -> None:
    """Raise if equal prompts have different answers, and an `unused` column that reads like the question says why."""
    by_prompt = defaultdict(list)
    for problem in problems:
        if problem.answer is not None:
            by_prompt[json.dumps(problem.prompt)].append(problem)
    conflicts = [group for group in by_prompt.values() if len({problem.answer for problem in group}) > 1]
    for column in sorted(unused, key=lambda name: not PART_OF_QUESTION.fullmatch(name)):
        explained = [group for group in conflicts if _tells_apart(group, column)]
        if explained and _belongs_in_prompt(column, explained, len(problems)):
            first = explained[0][0]
            other = next(problem for problem in explained[0] if problem.answer != first.answer)
            fix = f'Set `task.prompt_template = "{{{column}}}\\n\\n{{{prompt_key}}}"`.'
            raise InputError(
                f"{first.place} and {other.place.rpartition(', ')[2]}: two equal prompts have different answers, and "
                f"`{column}`, which tells them apart, is unused: the model never sees it. "
                + (fix if isinstance(first.prompt, str) else "Write it into the messages, or remove the column.")
            )


def _tells_apart(group: list[Problem], column: str) -> bool:
    if all(isinstance(each.prompt, str) and each.prompt in str(each.columns.get(column)) for each in group):
        return False  # It holds the prompt with its answer, as a `text` column for SFT does.
    answers = {(repr(problem.columns.get(column)), problem.answer) for problem in group}
    cells = {cell for cell, _ in answers}
    return len(cells) > 1 and len(cells) > len(answers) / 2  # The column's own repeats may hold label noise.


def _belongs_in_prompt(column: str, groups: list[list[Problem]], rows: int) -> bool:
    if PART_OF_QUESTION.fullmatch(column):
        return True
    cells = [str(problem.columns.get(column)) for group in groups for problem in group]
    is_prose = sum(len(cell.split()) > 2 for cell in cells) > len(cells) / 2
    return not BOOKKEEPING.search(column) and len(cells) > (PROSE_FRACTION if is_prose else OTHER_FRACTION) * rows


def load_demonstrations(source: str, *, prompt_template: str = "", split: str = "train") -> list[Demonstration]:
    """Load a source's demonstrations. `prompt_template` applies unless the rows are whole conversations."""
    rows = read_source(source, split)
    names = column_names(rows)
    chat_key = find_column(names, CHAT_COLUMNS)
    if prompt_template and not chat_key:
        template_columns(prompt_template, names, source)
        rows = [_with_prompt(row, prompt_template, source) for row in rows]
        names = column_names(rows)
    prompt_key = chat_key or find_column(names, QUESTION_COLUMNS)
    completion_key = find_column(names, COMPLETION_COLUMNS)
    if not prompt_key or not (chat_key or completion_key):
        raise InputError(
            f"{source}: no demonstrations among the columns {format_columns(names)}. "
            "Give `messages`, or `prompt` and `completion`."
        )
    for key in filter(None, (prompt_key, completion_key)):
        reject_duplicate_column(source, rows, names, key)
    return [_demonstration(row, f"{source}, {row.place}", prompt_key, completion_key) for row in rows]


def _with_prompt(row: Row, template: str, source: str) -> Row:
    others = {name: cell for name, cell in row.values.items() if not is_one_of(name, ["prompt"])}
    with cell_error_context(f"{source}, {row.place}", "task.prompt_template"):
        return replace(row, values=others | {"prompt": fill_template(template, row)})


def _demonstration(row: Row, place: str, prompt_key: str, completion_key: str | None) -> Demonstration:
    is_chat = is_one_of(prompt_key, CHAT_COLUMNS)
    with cell_error_context(place, prompt_key):
        messages = as_messages(prompt_cell(row, prompt_key), "user")
    if is_chat and any(message["role"] == "assistant" for message in messages):
        while messages[-1]["role"] != "assistant":  # An episode may end on the environment's response.
            messages.pop()
    is_prefill = not is_chat and messages[-1]["role"] == "assistant" and is_one_of(completion_key or "", ["completion"])
    if completion_key and (is_prefill or messages[-1]["role"] != "assistant"):
        with cell_error_context(place, completion_key):
            reply = as_messages(unpadded_cell(row, completion_key), "assistant")
        if is_prefill:
            reply[0]["content"] = messages.pop()["content"] + reply[0]["content"]
        messages += reply
    last = messages[-1]
    if last["role"] != "assistant" or not (last["content"].strip() or "tool_calls" in last) or len(messages) < 2:
        raise InputError(f"{place}: nothing to learn from. Give a prompt, and end with the assistant's reply.")
    with cell_error_context(place, "tools"):
        tools = as_schemas(unpadded_cell(row, "tools"))
    _drop_undeclared_nulls(messages, tools)
    return Demonstration(messages, place, tools)


def _drop_undeclared_nulls(messages: list[Message], tools: list[dict[str, Any]]) -> None:
    """Drop null arguments that the tool does not declare. They are padding in JSON that was exported from Arrow."""
    declared = {tool["function"]["name"]: tool["function"]["parameters"]["properties"] for tool in tools}
    for call in (call["function"] for message in messages for call in message.get("tool_calls", ())):
        known = declared.get(call["name"], call["arguments"])
        call["arguments"] = {key: cell for key, cell in call["arguments"].items() if cell is not None or key in known}


def _prompt_and_reply(row: Row, layout: ColumnLayout) -> tuple[str | list[Message], str]:
    """Split off a conversation's final reply, which the model must not see. A prefilled reply stays in the prompt."""
    prompt, reply = as_prompt(prompt_cell(row, layout.prompt, layout.is_single_turn)), ""
    if isinstance(prompt, list):
        last = prompt[-1]
        if last["role"] == "assistant" and (is_one_of(layout.prompt, CHAT_COLUMNS) or last == EMPTY_REPLY):
            reply = prompt.pop()["content"]
        if len(prompt) > 1 and prompt[-1] is last and _is_prefill(last) and prompt[-2]["role"] != "assistant":
            return prompt, reply
        if not prompt or prompt[-1]["role"] == "assistant":
            raise InputError("leaves the model nothing to answer. End it with a user message, or a prefilled reply")
    return prompt, reply


def _is_prefill(message: Message) -> bool:
    return message["role"] == "assistant" and "tool_calls" not in message and not marks_answer(message["content"])


def _answer(cell: Any, is_solution: bool, needed: bool) -> str | None:
    try:
        answer = as_answer(cell)
        if not answer:
            raise InputError("holds no answer. Fill it in, or remove the row")
        if is_solution and isinstance(cell, str) and answer == cell.strip() and PROSE.search(answer):
            raise InputError("marks no final answer. Put it in \\boxed{}, or add an `answer` column")
    except InputError:
        if needed:
            raise
        return None
    return answer


def _digest(prompt: str | list[Message]) -> str:
    return hashlib.sha256(json.dumps(prompt).encode()).hexdigest()[:12]


def _unique_id(name: str, taken: Counter[str]) -> str:
    taken[name] += 1
    return name if taken[name] == 1 else _unique_id(f"{name}#{taken[name]}", taken)
