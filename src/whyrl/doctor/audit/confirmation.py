"""Confirm a pattern by scoring episodes again without it. This runs the user's reward functions."""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cache, partial
from pathlib import Path
from typing import Any

import numpy as np

from whyrl.doctor.audit.analysis import Audit
from whyrl.doctor.audit.episodes import EpisodeReader, Logged
from whyrl.doctor.mining.results import TOTAL, Confirmation, Edit, LearnedPattern
from whyrl.envs import Message, final_reply
from whyrl.envs.problems import load_problems
from whyrl.envs.reasoning_gym.grader import GymGrader
from whyrl.errors import InputError, PreflightFailed
from whyrl.files.user_code import load_function
from whyrl.recipe.schema import Recipe
from whyrl.recipe.sections import GYM, REWARD_MODEL, VERIFIER, RewardConfig, is_gym
from whyrl.rewards.adapters import REFERENCE_COLUMNS
from whyrl.rewards.functions import BatchGrader, reward_function
from whyrl.rewards.math.extract import Truncated
from whyrl.rewards.scoring import BUILT_IN, CORRECT, TrainerState, load_scorer
from whyrl.runs.folder import RunFolder
from whyrl.runs.stored_recipe import read_recipe, require_usable
from whyrl.stats.series import Floats

REWARD_KEYS = ("reward.correctness", "reward.auxiliary")
MIN_EPISODES = 4
CONFIRMED = 0.3  # Taking the pattern out must undo this fraction of its effect.
RANKS = {"confirmed": 0, "unresolved": 1, "refuted": 2}
NEVER_RUN = {
    VERIFIER: "the verifier, a model that the audit never calls",
    REWARD_MODEL: "a reward model, which the audit never loads",
    "env": "the environment, which the audit never runs",
}

Columns = Mapping[str, Mapping[str, Any]]  # by problem


class _NotScored(Exception):
    """The message says why a pattern could not be scored again."""


@dataclass(frozen=True)
class Rescorer:
    # The mappings are by source, whose name is empty unless the run mixes several.
    functions: Mapping[str, Mapping[str, BatchGrader]]  # then by the name of their component
    columns: Mapping[str, Callable[[], Columns]] = field(default_factory=dict)  # Data is read only when it is needed.
    recipe: Recipe | None = None  # Without it, any function may be the one behind a component.

    @classmethod
    def of_functions(cls, specs: Sequence[str]) -> "Rescorer":
        """Load the functions that the user has just named, which therefore need no further trust."""
        loaded = [load_function(spec, "--reward") for spec in specs]
        timeout = RewardConfig().function_timeout
        functions = {name: reward_function(name, function, timeout) for name, function in loaded}
        return cls({"": functions})

    @classmethod
    def of_run(cls, path: Path, *, trust_code: bool) -> "Rescorer":
        """Load a whyrl run's reward functions. Its environment and any grader that is a model are never called."""
        run = RunFolder(path)
        if not (path.is_dir() and run.recipe.is_file()):
            raise InputError(
                f"--confirm: {path} has no recipe.toml that names its rewards. Give --reward FILE.py:NAME."
            )
        recipe = read_recipe(run.recipe)
        checked = [*REWARD_KEYS, *["task.train"] * bool(recipe.sources)]  # A source may name a reward of its own.
        require_usable(run.recipe, recipe, recipe.flat().keys() - checked, trust_code=trust_code)
        own = {name: recipe.for_source(name) for name in recipe.training_data}
        columns = {name: cache(partial(_read_columns, data, own[name])) for name, data in recipe.training_data.items()}
        return cls({name: _load_functions(each) for name, each in own.items()}, columns, recipe)

    def _source_of(self, episode: Logged) -> str:
        return source if (source := episode.line.source or "") in self.functions else ""

    def confirm(self, pattern: LearnedPattern, episodes: list[Logged]) -> Confirmation:
        edit = pattern.edit or Edit()
        episodes = [each for each in episodes if _edited(each, edit) != each.messages]
        if len(episodes) < MIN_EPISODES:
            raise _NotScored("it cannot be taken out of an episode")
        pairs, reasons = [np.zeros((2, 0))], []
        for source in dict.fromkeys(map(self._source_of, episodes)):  # Each source has its own functions.
            own = [each for each in episodes if self._source_of(each) == source]
            try:
                function, as_chat, scores = self._reproduce(pattern, own)
                without, error = self._score(function, own, edit, as_chat=as_chat)
                pairs.append(np.array([scores, without]))
                reasons += [f"the edited episodes got no score ({error})"] * bool(error)
            except _NotScored as reason:
                reasons.append(f"in the source `{source}`, " * bool(source) + str(reason))
        scores, without = np.hstack(pairs)
        if (known := np.isfinite(scores - without)).sum() < MIN_EPISODES:
            raise _NotScored(next(iter(reasons), "the edited episodes got no score"))
        undone = (scores - without)[known] / pattern.effect
        margin = 2 * undone.std(ddof=1) / math.sqrt(len(undone))
        is_confirmed = undone.mean() >= CONFIRMED and undone.mean() > margin
        return Confirmation(
            "confirmed" if is_confirmed else "refuted" if undone.mean() + margin < CONFIRMED else "unresolved",
            len(undone),
            float(scores[known].mean()),
            float(without[known].mean()),
        )

    def _reproduce(self, pattern: LearnedPattern, episodes: list[Logged]) -> tuple[BatchGrader, bool, Floats]:
        """Return the function that gives the logged scores, whether it takes messages, and its scores.

        A log does not show whether TRL passed text or messages, nor always the function's name.
        """
        name = pattern.component
        logged = np.array([each.line.rewards.get(name, each.reward if name == TOTAL else None) for each in episodes])
        reason = f"no function gives the logged scores of `{name}`"
        functions = self.functions.get(source := self._source_of(episodes[0]), {})
        if self.recipe and name not in functions:
            functions = {name: _open_grader(name, self.recipe.for_source(source))}
        for function in [functions[name]] if name in functions else functions.values():
            for as_chat in sorted((False, True), reverse=isinstance(episodes[0].line.prompt, list)):
                scores, error = self._score(function, episodes, Edit(), as_chat=as_chat)
                gaps = np.abs(scores - logged.astype(float))
                if np.mean(gaps <= abs(pattern.effect) / 2) >= 0.5:
                    return function, as_chat, scores
                reason = f"the function failed ({error})" if error else reason
        raise _NotScored(reason)

    def _score(self, function: BatchGrader, episodes: list[Logged], edit: Edit, *, as_chat: bool) -> tuple[Floats, str]:
        """Return the scores, with NaN for a failure, and the first error."""
        rows = [self._row(episode, _edited(episode, edit), as_chat=as_chat) for episode in episodes]
        columns = {key: [row.get(key) for row in rows] for key in rows[0]}
        step = max(episode.line.step or 1 for episode in episodes)
        context = {"trainer_state": TrainerState(step - 1, step), "log_metric": lambda name, value: None}
        try:
            results = function(columns, [row["answer"] for row in rows], context)
        except (InputError, PreflightFailed) as error:
            raise _NotScored(str(error).rstrip(".")) from None
        return np.array([each.value for each in results], float), next((e.error for e in results if e.error), "")

    def _row(self, episode: Logged, messages: list[Message], *, as_chat: bool) -> dict[str, Any]:
        line, text = episode.line, final_reply(messages)
        text = Truncated(text) if episode.stop == "length" and not episode.is_agent else text
        # The tokenizer is not at hand, so the ids stand only for the length.
        tokens = round((line.length or len(line.completion.split())) * len(text) / max(1, len(line.completion)))
        return {
            **dict.fromkeys(REFERENCE_COLUMNS, line.answer),
            "data_source": line.source or "",
            **self.columns.get(self._source_of(episode), dict)().get(str(line.id), {}),
            "prompts": messages[: episode.opening] if as_chat else line.prompt,
            "completions": [{"role": "assistant", "content": text}] if as_chat else text,
            "completion_ids": [0] * tokens,
            "messages": messages,
        }


def confirm_patterns(audit: Audit, reader: EpisodeReader, rescorer: Rescorer) -> Audit:
    """Return the audit with each learned pattern scored again, and the confirmed ones first."""
    wanted = {address for pattern in audit.learned for address in pattern.addresses}
    steps = {address.rpartition(":")[0] for address in wanted}
    files = (step for step in reader.files if ("" if step is None else str(step)) in steps)
    episodes = {each.address: each for step in files for each in reader.read(step) if each.address in wanted}
    learned, notes = [], ["No pattern is listed as learned, so nothing was scored again."] * (not audit.learned)
    for pattern in audit.learned:
        try:
            result = rescorer.confirm(pattern, [episodes[each] for each in pattern.addresses if each in episodes])
            learned.append(replace(pattern, confirmation=result))
        except _NotScored as reason:
            learned.append(pattern)
            notes.append(f"Not scored again without {pattern.pattern}: {reason}.")
    learned.sort(key=lambda each: RANKS[each.confirmation.verdict if each.confirmation else "unresolved"])
    return replace(audit, learned=learned, notes=[*audit.notes, *notes])


def _edited(episode: Logged, edit: Edit) -> list[Message]:
    """Return the episode's messages with the edit applied to what the model wrote."""
    messages, dropped = episode.messages[: episode.opening], set()
    for message in episode.messages[episode.opening :]:
        if message["role"] == "assistant":
            made = message.get("tool_calls") or []
            dropped = {call["id"] for call in made if call["function"]["name"] == edit.tool != ""}
            kept = [_edited_call(call, edit) for call in made if call["id"] not in dropped]
            if made and not kept:
                continue
            content = message.get("content")
            message = message | ({"content": edit.apply(content)} if isinstance(content, str) else {})
            message |= {"tool_calls": kept} if made else {}
        if message.get("tool_call_id") not in dropped:
            messages.append(message)
    return messages


def _edited_call(call: dict[str, Any], edit: Edit) -> dict[str, Any]:
    """Return the call with the edit applied to its arguments, which are mined as the model's text."""
    if not isinstance(arguments := call["function"].get("arguments"), dict):
        return call
    edited = {key: edit.apply(value) if isinstance(value, str) else value for key, value in arguments.items()}
    return call | {"function": call["function"] | {"arguments": edited}}


def _open_grader(component: str, recipe: Recipe) -> BatchGrader:
    """Return reasoning-gym's scorer if that is behind the component. Otherwise, say what is."""
    reward = recipe.reward
    spec = reward.correctness if component == CORRECT else component.replace("_", "-")
    if spec == GYM:
        try:
            return GymGrader()
        except InputError as error:
            raise _NotScored(str(error).rstrip(".")) from None
    if component == TOTAL:
        reason = "it shows only in the total reward, which no single function gives"
    elif spec in NEVER_RUN or recipe.task.multi_turn:
        reason = f"`{component}` comes from {NEVER_RUN.get(spec, NEVER_RUN['env'])}"
    else:
        reason = f"`{component}` is not a function of the recipe"
    raise _NotScored(f"{reason}. To use a function that gives the same scores, pass --reward FILE.py:NAME")


def _load_functions(recipe: Recipe) -> dict[str, BatchGrader]:
    """Return the user's functions and the built-in checks, by the name of their component."""
    reward = recipe.reward
    correctness = reward.correctness if reward.correctness in BUILT_IN or ":" in reward.correctness else "env"
    plain = {"correctness": correctness, "auxiliary": [spec for spec in reward.auxiliary if ":" in spec], "weights": {}}
    scorer = load_scorer(reward.model_copy(update=plain), recipe.task.extract)
    grader = {CORRECT: scorer.correctness} if scorer.correctness else {}
    return grader | {each.name: each for each in scorer.auxiliaries}


def _read_columns(data: str, recipe: Recipe) -> Columns:
    """Return the training data's columns by problem, if it is a file here or is generated. Nothing is downloaded."""
    try:
        if not (is_gym(data) or Path(data).is_file()):
            return {}
        layout = {key: getattr(recipe.task, key) for key in ("prompt_column", "answer_column", "prompt_template")}
        return {problem.id: problem.columns for problem in load_problems(data, need_answer=False, **layout)}
    except (InputError, OSError):  # A function that needs a column will then say so.
        return {}
