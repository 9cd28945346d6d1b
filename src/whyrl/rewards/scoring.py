"""The scorer runs the functions in a recipe's `[reward]` table, and combines them into a `Score` per completion."""

import math
import statistics
from collections.abc import Callable, Collection, Mapping, Sequence
from copy import deepcopy
from dataclasses import dataclass, field
from numbers import Real
from typing import Any

import numpy as np

from whyrl.errors import InputError, did_you_mean
from whyrl.files.user_code import load_function
from whyrl.recipe.messages import unknown_grader
from whyrl.recipe.sections import GRADERS, RewardConfig
from whyrl.rewards.adapters import gated, math_reward, text_reward
from whyrl.rewards.functions import BatchGrader, RewardFunction, RewardResult, reward_function
from whyrl.rewards.references import ACCEPTED

CORRECT = "correct"
TRANSCRIPTS = "whyrl:transcripts"  # This column has each opening and all the messages after it, as TRL passes them.
BUILT_IN = ("math", "text")


@dataclass(frozen=True)
class Score:
    reward: float | None  # None means unscored.
    components: dict[str, float | None]  # These are unweighted.
    error: str | None = None  # This is what a user's function raised.
    extra: dict[str, Any] = field(default_factory=dict)  # The functions passed this to `log_extra`.


@dataclass
class TrainerState:
    """These are the fields of transformers' `TrainerState` that reward schedules read. The trainer updates them."""

    global_step: int = 0
    max_steps: int = 1
    epoch: float = 0.0


@dataclass
class Scorer:
    correctness: BatchGrader | None  # It is None if the environment gives the correctness.
    auxiliaries: list[BatchGrader]
    settings: RewardConfig
    state: TrainerState = field(default_factory=TrainerState)
    logged: dict[str, list[float]] = field(default_factory=dict)  # The scorers of a run's sources share this.

    def require_columns(self, columns: Collection[str], *, auxiliary: bool = True) -> None:
        """Raise InputError if data with these columns leaves a function without one of its arguments."""
        for function in self._functions(auxiliary).values():
            function.require_columns(columns)

    def score(
        self,
        prompts: Sequence[Any],
        completions: Sequence[str],
        completion_ids: Sequence[Sequence[int]],
        references: Sequence[str | None],
        columns: Mapping[str, Sequence[Any]],
        *,
        auxiliary: bool = True,
        measured: Sequence[Mapping[str, float | None]] = (),
        system_prompt: str = "",
    ) -> list[Score]:
        """Score a batch. Each argument has an entry per completion, and `measured` holds the environment's rewards."""
        if not completions:
            return []
        results, context = {}, {"trainer_state": self.state, "log_metric": self._log_metric}
        for name, function in self._functions(auxiliary).items():
            rows = {key: list(column) for key, column in columns.items()}
            if name == CORRECT and self.settings.correctness in BUILT_IN:
                # A built-in grader takes the parsed reference, and not the cell that it came from.
                rows = {ACCEPTED: rows[ACCEPTED]} if ACCEPTED in rows else {}
            rows["prompts"] = [p if isinstance(p, str) else [dict(message) for message in p] for p in prompts]
            rows["completions"] = [_in_form_of(prompt, text) for prompt, text in zip(prompts, completions, strict=True)]
            if parts := deepcopy(rows.pop(TRANSCRIPTS, None)):
                rows["prompts"], rows["completions"] = map(list, zip(*parts, strict=True))
            rows["completion_ids"] = [list(ids) for ids in completion_ids]
            for_models = {} if isinstance(function, RewardFunction) else {"system_prompt": system_prompt}
            results[name] = function(rows, list(references), context | for_models)
        if auxiliary:
            self._log_extras(results)
        return [
            self._combine(
                {name: RewardResult(value) for name, value in given.items()} | {n: results[n][i] for n in results}
            )
            for i, given in enumerate(measured or [{}] * len(completions))
        ]

    def pop_metrics(self) -> dict[str, float]:
        """Return the mean of each metric that the functions logged since the last call."""
        logged = {name: statistics.fmean(values) for name, values in self.logged.items()}
        self.logged.clear()
        return logged

    def _log_metric(self, name: str, value: float) -> None:
        if math.isfinite(value):
            self.logged.setdefault(name, []).append(float(value))

    def _log_extras(self, results: dict[str, list[RewardResult]]) -> None:
        """Log the numbers that the functions returned beside a `score`, as verl does, or passed to `log_extra`.

        The values of two functions under one key would mean nothing together, so the later one's name is put first.
        """
        owners: dict[str, str] = {}
        for name, scored in results.items():
            for key, value in (item for result in scored for item in result.extra.items()):
                if isinstance(value, Real | np.bool_):
                    self._log_metric(
                        str(key) if owners.setdefault(key, name) == name else f"{name}/{key}", float(value)
                    )

    def _functions(self, auxiliary: bool) -> dict[str, BatchGrader]:
        grader = {CORRECT: self.correctness} if self.correctness else {}
        return grader | {function.name: function for function in self.auxiliaries if auxiliary}

    def _combine(self, results: dict[str, RewardResult]) -> Score:
        components = {name: result.value for name, result in results.items()}
        extra = {key: value for result in results.values() for key, value in result.extra.items()}
        error = next((result.error for result in results.values() if result.error), None)
        correct = components[CORRECT]
        if error or correct is None:
            return Score(None, components, error, extra)
        auxiliaries = {name: value for name, value in components.items() if name != CORRECT and value is not None}
        bonus = sum(self.settings.weights.get(name, 1.0) * value for name, value in auxiliaries.items())
        reward = gated(correct, bonus) if self.settings.combine == "gate" else correct + bonus
        return Score(reward, components, None, extra)


def load_scorer(
    settings: RewardConfig,
    extract: str,
    behaviours: Collection[str] = (),
    open_grader: Callable[[str], BatchGrader | None] = lambda spec: None,
) -> Scorer:
    """Import and check every function now, so that no mistake waits for the first rollout.

    `open_grader` returns the graders that need a package above this one, such as those that run a model.
    """
    auxiliaries = [
        open_grader(spec) or reward_function(*load_function(spec, "reward.auxiliary"), settings.function_timeout)
        for spec in settings.auxiliary
    ]
    names = [*(function.name for function in auxiliaries), *behaviours]
    for name in names:
        if [CORRECT, *names].count(name) > 1:
            raise InputError(f"reward.auxiliary: two rewards would be logged as `reward/{name}`. Rename one function.")
    for name in settings.weights:
        if name not in names:
            hint = did_you_mean(name, names) or f" Only those take a weight: {', '.join(names) or 'there are none'}."
            kinds = "a function in reward.auxiliary" + " or a behaviour of the environment" * bool(behaviours)
            raise InputError(f"reward.weights: `{name}` is not {kinds}.{hint}")
    return Scorer(open_grader(settings.correctness) or _load_correctness(settings, extract), auxiliaries, settings)


def _load_correctness(settings: RewardConfig, extract: str) -> RewardFunction | None:
    def math_check(prompts: list[Any], completions: list[Any], answer: list[Any]) -> list[float | None]:
        return math_reward(completions, prompts=prompts, answer=answer, extract=extract, timeout=settings.timeout)

    def text_check(completions: list[Any], answer: list[Any], **columns: Any) -> list[float | None]:
        return text_reward(completions, answer=columns.get(ACCEPTED, answer))

    spec = settings.correctness
    if spec == "env":
        return None
    if spec in BUILT_IN:
        return RewardFunction(spec, math_check if spec == "math" else text_check)
    if ":" not in spec:
        raise InputError(f"reward.correctness: {unknown_grader(spec, GRADERS)}")
    return reward_function(*load_function(spec, "reward.correctness"), settings.function_timeout)


def _in_form_of(prompt: Any, completion: str) -> str | list[dict[str, str]]:
    """Return the completion in the form of its prompt, as TRL does."""
    return completion if isinstance(prompt, str) else [{"role": "assistant", "content": completion}]
