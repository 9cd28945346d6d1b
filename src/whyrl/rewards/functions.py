"""Call a reward function as TRL does, and keep its failures to the rows that caused them."""

import asyncio
import functools
import inspect
import math
import os
import threading
from collections.abc import Awaitable, Callable, Collection, Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any, SupportsFloat

from whyrl.errors import InputError, did_you_mean
from whyrl.rewards.adapters import REFERENCE_COLUMNS
from whyrl.rewards.loading import describe

ALWAYS_PASSED = ("prompts", "completions", "completion_ids", "trainer_state", "log_extra", "log_metric")


@dataclass
class Outcome:
    """What one function made of one completion."""

    value: float | None
    error: str | None = None
    extra: dict[str, Any] = field(default_factory=dict)


class RewardFunction:
    def __init__(self, name: str, function: Callable[..., Any]) -> None:
        self.name = name
        self._function = function
        try:
            parameters = list(inspect.signature(function).parameters.values())
        except ValueError as error:
            raise InputError(f"The reward function `{name}` has no signature. Wrap it in a `def`.") from error
        if any(p.kind is p.POSITIONAL_ONLY and p.default is p.empty for p in parameters):
            raise InputError(f"The reward function `{name}` is called by keyword. Remove the `/` from its signature.")
        named = [p for p in parameters if p.kind in (p.POSITIONAL_OR_KEYWORD, p.KEYWORD_ONLY)]
        self._named = {p.name for p in named}
        self._required = [p.name for p in named if p.default is p.empty]
        self._takes_any = any(p.kind is p.VAR_KEYWORD for p in parameters)

    def require_columns(self, columns: Collection[str]) -> None:
        available = list(dict.fromkeys([*ALWAYS_PASSED, "answer", *columns]))
        for name in self._required:
            if name not in available and name not in REFERENCE_COLUMNS:
                raise InputError(
                    f"The reward function `{self.name}` needs `{name}`, which is not a column of the data."
                    f"{did_you_mean(name, available)} It can take: {', '.join(available)}. "
                    f"Write it as `def {self.name}(completions, answer, **kwargs)`, returning a number a completion."
                )

    def __call__(self, rows: Mapping[str, list[Any]], context: Mapping[str, Any]) -> list[Outcome]:
        """`rows` holds the arguments that have a value a completion; `context` those that the batch shares."""
        size = len(rows["completions"])
        extras: dict[str, list[Any]] = {}
        arguments = self._arguments(rows, {**context, "log_extra": lambda key, row: extras.update({key: list(row)})})
        try:
            result = self._function(**arguments)
            if inspect.isawaitable(result):
                result = asyncio.run_coroutine_threadsafe(_wait(result), _event_loop(os.getpid())).result()
            if inspect.isgenerator(result) or isinstance(result, map):  # their work, and its errors, come only now
                result = list(result)
        except (Exception, SystemExit) as error:
            if size == 1:
                return [Outcome(None, f"{self.name}: {describe(error)}")]
            return [self({key: [row[i]] for key, row in rows.items()}, context)[0] for i in range(size)]
        outcomes = [self._outcome(value) for value in self._one_each(result, size)]
        for key, row in extras.items():
            for outcome, value in zip(outcomes, row, strict=False):
                outcome.extra[key] = value
        return outcomes

    def _arguments(self, rows: Mapping[str, list[Any]], context: Mapping[str, Any]) -> dict[str, Any]:
        # The trainer calls the reference `answer`, whatever the function's author called it.
        aliases = {name: rows["answer"] for name in self._required if name in REFERENCE_COLUMNS}
        # Copies, so that a function that sorts or pops its lists cannot misalign the next one.
        offered = {**{key: list(row) for key, row in {**aliases, **rows}.items()}, **context}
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

    def _outcome(self, value: Any) -> Outcome:
        value = value.tolist() if hasattr(value, "tolist") else value
        if isinstance(value, list) and len(value) == 1:  # a reward model's logits come as a column
            value = value[0]
        if value is None:
            return Outcome(None)
        if not isinstance(value, SupportsFloat):
            raise InputError(
                f"The reward function `{self.name}` returned {value!r:.60} as a reward. "
                "Return a number, or None for a completion that it cannot judge."
            )
        number = float(value)
        if math.isinf(number):
            return Outcome(None, f"{self.name}: returned {number}")
        return Outcome(None if math.isnan(number) else number)


async def _wait(awaitable: Awaitable[Any]) -> Any:
    try:
        return await awaitable
    except SystemExit as error:  # it would stop the loop, and the trainer would wait for ever
        raise RuntimeError(f"exit({error.code!r})") from error


@functools.cache
def _event_loop(pid: int) -> asyncio.AbstractEventLoop:
    """One loop a process, as async clients bind to the first they meet; on a thread, as a notebook runs its own."""
    loop = asyncio.new_event_loop()
    threading.Thread(target=loop.run_forever, name=f"whyrl-rewards-{pid}", daemon=True).start()
    return loop
