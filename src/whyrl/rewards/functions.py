"""Call a reward function as TRL or verl does, and keep its failures to the completions that caused them."""

import inspect
import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Iterable, Mapping
from dataclasses import dataclass, field, replace
from typing import Any, SupportsFloat

from whyrl.errors import InputError, PreflightFailed, did_you_mean
from whyrl.files.tables import find_column
from whyrl.files.user_code import describe
from whyrl.formatting import counted
from whyrl.rewards.adapters import REFERENCE_COLUMNS, last_reply
from whyrl.rewards.deadline import Overdue, await_result, within

EPISODE_ARGUMENTS = ("prompts", "completions", "completion_ids")
TRL_ARGUMENTS = (*EPISODE_ARGUMENTS, "trainer_state", "log_extra", "log_metric")
VERL_ARGUMENTS = ("data_source", "solution_str", "ground_truth", "extra_info")

COMPLETIONS_PER_TIMEOUT = 64  # A call gets the timeout once for every so many completions.
MAX_TIMEOUTS = 4  # After this many in a row, the function is taken to hang on every input.

Rows = Mapping[str, list[Any]]  # Each argument has one value per completion.


class Transcript(list[dict[str, Any]]):
    """These are the messages of an episode in an environment, as distinct from a column that is named `messages`."""


@dataclass
class RewardResult:
    """This is one function's result for one completion."""

    value: float | None
    error: str | None = None
    extra: dict[str, Any] = field(default_factory=dict)


class BatchGrader(ABC):
    """A grader scores a batch of completions. Its `identity` changes whenever they could get other scores."""

    name: str
    identity: str = ""

    @abstractmethod
    def require_columns(self, columns: Collection[str]) -> None:
        """Raise InputError if data with these columns cannot be scored."""

    @abstractmethod
    def __call__(self, rows: Rows, references: list[str | None], context: Mapping[str, Any]) -> list[RewardResult]: ...


class RewardFunction(BatchGrader):
    """This wraps a function in TRL's signature, which takes the whole batch."""

    def __init__(self, name: str, function: Callable[..., Any], timeout: float = 0) -> None:
        self.name = name
        self._function, self._timeout, self._timeouts = function, timeout, 0
        parameters = _parameters(name, function)
        if any(p.kind is p.POSITIONAL_ONLY and p.default is p.empty for p in parameters):
            raise InputError(f"The reward function `{name}` is called by keyword. Remove the `/` from its signature.")
        named = [p for p in parameters if p.kind in (p.POSITIONAL_OR_KEYWORD, p.KEYWORD_ONLY)]
        self._named = {p.name for p in named}
        self._required = [p.name for p in named if p.default is p.empty]
        self._takes_any = any(p.kind is p.VAR_KEYWORD for p in parameters)

    def require_columns(self, columns: Collection[str]) -> None:
        fix = f"Write it as `def {self.name}(completions, answer, **kwargs)`, returning one number per completion."
        # Data often has a column of this name, and the function would then grade that and not the model.
        if "completion" in self._required and "completions" not in self._named:
            raise InputError(f"The reward function `{self.name}` takes one `completion`, but gets a batch. {fix}")
        available = list(dict.fromkeys([*TRL_ARGUMENTS, "answer", *columns]))
        for name in self._required:
            if not find_column(available, [name]) and name not in REFERENCE_COLUMNS:
                raise InputError(
                    f"The reward function `{self.name}` needs `{name}`, which is not a column of the data."
                    f"{did_you_mean(name, available)} It can take: {', '.join(available)}. {fix}"
                )

    def __call__(self, rows: Rows, references: list[str | None], context: Mapping[str, Any]) -> list[RewardResult]:
        """Score a batch, or each completion alone if that raises. `context` holds the arguments that all rows share."""
        extras: dict[str, list[Any]] = {}
        log_extra = {"log_extra": lambda key, row: extras.update({key: list(row)})}
        arguments = self._accepted_arguments({**self._column_arguments(rows, references), **context, **log_extra})
        try:
            result = self._run(arguments, len(references))
        except PreflightFailed:
            raise
        except (Exception, SystemExit, Overdue) as error:
            if len(references) == 1:
                return [self._failure(error)]
            single_rows = (({key: [row[i]] for key, row in rows.items()}, [each]) for i, each in enumerate(references))
            return [self(row, reference, context)[0] for row, reference in single_rows]
        results = [self._as_result(value) for value in self._as_list(result, len(references))]
        for key, row in extras.items():
            for scored, value in zip(results, row, strict=False):
                scored.extra[key] = value
        return results

    def _run(self, arguments: Mapping[str, Any], completions: int) -> Any:
        def call() -> Any:
            result = await_result(self._function(**arguments))
            is_lazy = inspect.isgenerator(result) or isinstance(result, map)  # Its work and its errors are yet to come.
            return list(result) if is_lazy else result

        earlier, self._timeouts = self._timeouts, 0
        try:
            return within(self._timeout * max(1, completions / COMPLETIONS_PER_TIMEOUT), call)
        except Overdue as error:
            self._timeouts = earlier + 1
            if self._timeouts < MAX_TIMEOUTS:
                raise
            raise PreflightFailed(
                f"The reward function `{self.name}` hangs: {self._timeouts} calls in a row gave {error}. "
                "Fix it, or raise `reward.function_timeout`."
            ) from None

    def _column_arguments(self, rows: Rows, references: list[str | None]) -> Rows:
        """Return the columns as the data has them, as TRL does. The reference replaces a missing answer column."""
        fallbacks = {name: references for name in ("answer", *self._required) if name in REFERENCE_COLUMNS}
        respelt = {name: rows[column] for name in self._named if (column := find_column(rows, [name]))}
        # The lists are copied, so that a function that sorts or pops them cannot misalign the next function.
        return {key: list(row) for key, row in {**fallbacks, **rows, **respelt}.items()}

    def _accepted_arguments(self, offered: Mapping[str, Any]) -> dict[str, Any]:
        return {key: value for key, value in offered.items() if self._takes_any or key in self._named}

    def _as_list(self, result: Any, size: int) -> list[Any]:
        values = result.tolist() if hasattr(result, "tolist") else result
        if not isinstance(values, Iterable) or isinstance(values, str | bytes | Mapping | set):
            found = f"{values!r:.60}"
        elif len(values := list(values)) != size:
            found = f"{counted(len(values), 'reward')} for {counted(size, 'completion')}"
        else:
            return values
        raise InputError(
            f"The reward function `{self.name}` returned {found}. Return a list, one number per completion."
        )

    def _as_result(self, value: Any) -> RewardResult:
        if isinstance(value, Mapping):
            if "score" not in value:
                raise InputError(
                    f"The reward function `{self.name}` returned {value!r:.60}. Put the reward in `score`."
                )
            return replace(self._as_result(value["score"]), extra={k: v for k, v in value.items() if k != "score"})
        value = value.tolist() if hasattr(value, "tolist") else value
        if isinstance(value, list) and len(value) == 1:  # A reward model's logits come as a column.
            value = value[0]
        if value is None:
            return RewardResult(None)
        if not isinstance(value, SupportsFloat):
            raise InputError(
                f"The reward function `{self.name}` returned {value!r:.60} as a reward. "
                "Return a number, or None for a completion that it cannot judge."
            )
        number = float(value)
        if math.isinf(number):
            return RewardResult(None, f"{self.name}: returned {number}")
        return RewardResult(None if math.isnan(number) else number)

    def _failure(self, error: BaseException) -> RewardResult:
        return RewardResult(None, f"{self.name}: {error if isinstance(error, Overdue) else describe(error)}")


class VerlFunction(RewardFunction):
    """This wraps a function in verl's signature: one completion in, and a number or a dict with a `score` out."""

    def require_columns(self, columns: Collection[str]) -> None:
        for name in self._required:
            if name not in VERL_ARGUMENTS:
                raise InputError(
                    f"The reward function `{self.name}` needs `{name}`. With verl's signature, it gets only "
                    f"{', '.join(VERL_ARGUMENTS)}. Give `{name}` a default, or read it from `extra_info`."
                )

    def __call__(self, rows: Rows, references: list[str | None], context: Mapping[str, Any]) -> list[RewardResult]:
        return [self._grade({key: row[i] for key, row in rows.items()}, each) for i, each in enumerate(references)]

    def _grade(self, row: dict[str, Any], reference: str | None) -> RewardResult:
        """Score one row. Unless the data is in verl's layout, its reference and columns fill verl's arguments."""
        columns = {key: value for key, value in row.items() if key not in EPISODE_ARGUMENTS}
        holder = nested if isinstance(nested := row.get("reward_model"), Mapping) else row
        arguments = {
            "data_source": row.get("data_source", ""),
            "solution_str": last_reply(row["completions"]),
            "ground_truth": holder.get("ground_truth", reference),
            "extra_info": dict(info) if isinstance(info := row.get("extra_info"), Mapping) else columns,
        }
        try:
            result = self._run(self._accepted_arguments(arguments), 1)
        except PreflightFailed:
            raise
        except (Exception, SystemExit, Overdue) as error:
            return self._failure(error)
        return self._as_result(result)


def reward_function(name: str, function: Callable[..., Any], timeout: float = 0) -> RewardFunction:
    is_verl = any(parameter.name == "solution_str" for parameter in _parameters(name, function))
    return (VerlFunction if is_verl else RewardFunction)(name, function, timeout)


def _parameters(name: str, function: Callable[..., Any]) -> list[inspect.Parameter]:
    try:
        return list(inspect.signature(function).parameters.values())
    except ValueError as error:
        raise InputError(f"The reward function `{name}` has no signature. Wrap it in a `def`.") from error
