"""Call a reward function as TRL or verl does, and keep its failures to the completions that caused them."""

import inspect
import math
from collections.abc import Callable, Collection, Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any, SupportsFloat

from whyrl.errors import InputError, PreflightFailed, did_you_mean
from whyrl.files.tables import find_column
from whyrl.files.user_code import describe
from whyrl.rewards.adapters import REFERENCE_COLUMNS, last_reply
from whyrl.rewards.deadline import Overdue, awaited, within

EPISODE = ("prompts", "completions", "completion_ids")
TRL_ARGUMENTS = (*EPISODE, "trainer_state", "log_extra", "log_metric")
VERL_ARGUMENTS = ("data_source", "solution_str", "ground_truth", "extra_info")

BATCH = 64  # a call has the deadline once for this many completions
MOST_TIMEOUTS = 4  # in a row, at which the function is taken to hang on anything

Rows = Mapping[str, list[Any]]  # the arguments that have a value a completion


@dataclass
class RewardResult:
    """What one function made of one completion."""

    value: float | None
    error: str | None = None
    extra: dict[str, Any] = field(default_factory=dict)


class RewardFunction:
    """A function in TRL's signature: it takes the whole batch."""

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
        cure = f"Write it as `def {self.name}(completions, answer, **kwargs)`, returning a number a completion."
        # Data often has a column of this name, and the function would then grade that and not the model.
        if "completion" in self._required and "completions" not in self._named:
            raise InputError(f"The reward function `{self.name}` takes one `completion`, but gets a batch. {cure}")
        available = list(dict.fromkeys([*TRL_ARGUMENTS, "answer", *columns]))
        for name in self._required:
            if not find_column(available, [name]) and name not in REFERENCE_COLUMNS:
                raise InputError(
                    f"The reward function `{self.name}` needs `{name}`, which is not a column of the data."
                    f"{did_you_mean(name, available)} It can take: {', '.join(available)}. {cure}"
                )

    def __call__(self, rows: Rows, references: list[str | None], context: Mapping[str, Any]) -> list[RewardResult]:
        """`context` holds the arguments that the batch shares."""
        extras: dict[str, list[Any]] = {}
        log_extra = {"log_extra": lambda key, row: extras.update({key: list(row)})}
        arguments = self._taken({**self._by_parameter(rows, references), **context, **log_extra})
        try:
            result = self._run(arguments, len(references))
        except PreflightFailed:
            raise
        except (Exception, SystemExit, Overdue) as error:
            if len(references) == 1:
                return [self._failure(error)]
            alone = (({key: [row[i]] for key, row in rows.items()}, [each]) for i, each in enumerate(references))
            return [self(row, reference, context)[0] for row, reference in alone]
        outcomes = [self._outcome(value) for value in self._one_each(result, len(references))]
        for key, row in extras.items():
            for outcome, value in zip(outcomes, row, strict=False):
                outcome.extra[key] = value
        return outcomes

    def _run(self, arguments: Mapping[str, Any], completions: int) -> Any:
        def call() -> Any:
            result = awaited(self._function(**arguments))
            is_lazy = inspect.isgenerator(result) or isinstance(result, map)  # its work and its errors are yet to come
            return list(result) if is_lazy else result

        earlier, self._timeouts = self._timeouts, 0
        try:
            return within(self._timeout * max(1, completions / BATCH), call)
        except Overdue as error:
            self._timeouts = earlier + 1
            if self._timeouts < MOST_TIMEOUTS:
                raise
            raise PreflightFailed(
                f"The reward function `{self.name}` hangs: {self._timeouts} calls in a row gave {error}. "
                "Mend it, or raise `reward.function_timeout`."
            ) from None

    def _by_parameter(self, rows: Rows, references: list[str | None]) -> Rows:
        """A column comes as it is in the data, as in TRL. The reference stands in for one that is not there."""
        stand_ins = {name: references for name in ("answer", *self._required) if name in REFERENCE_COLUMNS}
        respelt = {name: rows[column] for name in self._named if (column := find_column(rows, [name]))}
        # Copies, so that a function that sorts or pops its lists cannot misalign the next one.
        return {key: list(row) for key, row in {**stand_ins, **rows, **respelt}.items()}

    def _taken(self, offered: Mapping[str, Any]) -> dict[str, Any]:
        return {key: value for key, value in offered.items() if self._takes_any or key in self._named}

    def _one_each(self, result: Any, size: int) -> list[Any]:
        values = result.tolist() if hasattr(result, "tolist") else result
        if not isinstance(values, Iterable) or isinstance(values, str | bytes | Mapping | set):
            found = f"{values!r:.60}"
        elif len(values := list(values)) != size:
            found = f"{len(values)} rewards for {size} completions"
        else:
            return values
        raise InputError(f"The reward function `{self.name}` returned {found}. Return a list, a number a completion.")

    def _outcome(self, value: Any) -> RewardResult:
        value = value.tolist() if hasattr(value, "tolist") else value
        if isinstance(value, list) and len(value) == 1:  # a reward model's logits come as a column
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
    """A function in verl's signature: it takes one completion, and returns a number or a dict with a `score`."""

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
        """Data in verl's layout has all of these. Other data gives its reference, and its columns as `extra_info`."""
        columns = {key: value for key, value in row.items() if key not in EPISODE}
        holder = nested if isinstance(nested := row.get("reward_model"), Mapping) else row
        arguments = {
            "data_source": row.get("data_source", ""),
            "solution_str": last_reply(row["completions"]),
            "ground_truth": holder.get("ground_truth", reference),
            "extra_info": dict(info) if isinstance(info := row.get("extra_info"), Mapping) else columns,
        }
        try:
            result = self._run(self._taken(arguments), 1)
        except PreflightFailed:
            raise
        except (Exception, SystemExit, Overdue) as error:
            return self._failure(error)
        if not isinstance(result, Mapping):
            return self._outcome(result)
        if "score" not in result:
            raise InputError(f"The reward function `{self.name}` returned {result!r:.60}. Put the reward in `score`.")
        outcome = self._outcome(result["score"])
        outcome.extra = {key: value for key, value in result.items() if key != "score"}
        return outcome


def reward_function(name: str, function: Callable[..., Any], timeout: float = 0) -> RewardFunction:
    is_verl = any(parameter.name == "solution_str" for parameter in _parameters(name, function))
    return (VerlFunction if is_verl else RewardFunction)(name, function, timeout)


def _parameters(name: str, function: Callable[..., Any]) -> list[inspect.Parameter]:
    try:
        return list(inspect.signature(function).parameters.values())
    except ValueError as error:
        raise InputError(f"The reward function `{name}` has no signature. Wrap it in a `def`.") from error
