"""Confirm a pattern by scoring episodes again without it. This runs the user's reward functions."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from statistics import mode
from typing import Any

import numpy as np

from whyrl.doctor.audit.analysis import Audit
from whyrl.doctor.audit.episodes import EpisodeReader, Logged
from whyrl.doctor.mining.results import TOTAL, Confirmation, Edit, LearnedPattern
from whyrl.envs import Message, final_reply
from whyrl.envs.problems import load_problems
from whyrl.errors import InputError, PreflightFailed
from whyrl.files.user_code import load_function
from whyrl.recipe.schema import Recipe, RewardConfig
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


class _NotScored(Exception):
    """The message says why a pattern could not be scored again."""


@dataclass(frozen=True)
class Rescorer:
    # Both are by source, whose name is empty unless the run mixes several.
    functions: Mapping[str, Mapping[str, BatchGrader]]  # then by the name of their component
    columns: Mapping[str, Mapping[str, Mapping[str, Any]]] = field(default_factory=dict)  # then by problem
    knows_names: bool = True  # Otherwise any function may be the one behind a component.

    @classmethod
    def of_functions(cls, specs: Sequence[str]) -> "Rescorer":
        """Load the functions that the user has just named, which therefore need no further trust."""
        loaded = [load_function(spec, "--reward") for spec in specs]
        timeout = RewardConfig().function_timeout
        functions = {name: reward_function(name, function, timeout) for name, function in loaded}
        return cls({"": functions}, knows_names=False)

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
        columns = {name: _read_local_columns(data, own[name]) for name, data in recipe.training_data.items()}
        return cls({name: _load_functions(each) for name, each in own.items()}, columns)

    def _source_of(self, episode: Logged) -> str:
        return source if (source := episode.line.source or "") in self.functions else ""

    def confirm(self, pattern: LearnedPattern, episodes: list[Logged]) -> Confirmation:
        edit = pattern.edit or Edit()
        episodes = [each for each in episodes if _edited(each, edit) != each.messages]
        source = mode(map(self._source_of, episodes)) if episodes else ""
        episodes = [each for each in episodes if self._source_of(each) == source]
        if len(episodes) < MIN_EPISODES:
            raise _NotScored("it cannot be taken out of an episode")
        function, as_chat, scores = self._reproduce(pattern, episodes)
        without, error = self._score(function, episodes, edit, as_chat=as_chat)
        if (known := np.isfinite(scores - without)).sum() < MIN_EPISODES:
            raise _NotScored(f"the edited episodes got no score{error and f' ({error})'}")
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
        functions = self.functions.get(self._source_of(episodes[0]), {})
        if self.knows_names and name not in functions:
            raise _NotScored(f"`{name}` is not a function of the recipe")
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
            **self.columns.get(self._source_of(episode), {}).get(str(line.id), {}),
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
    learned, notes = [], []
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
            kept = {"tool_calls": [call for call in made if call["id"] not in dropped]} if dropped else {}
            content = message.get("content")
            message = message | kept | ({"content": edit.apply(content)} if isinstance(content, str) else {})
            if kept and not kept["tool_calls"]:
                continue
        if message.get("tool_call_id") not in dropped:
            messages.append(message)
    return messages


def _load_functions(recipe: Recipe) -> dict[str, BatchGrader]:
    """Return the user's functions and the built-in checks, by the name of their component."""
    reward = recipe.reward
    correctness = reward.correctness if reward.correctness in BUILT_IN or ":" in reward.correctness else "env"
    plain = {"correctness": correctness, "auxiliary": [spec for spec in reward.auxiliary if ":" in spec], "weights": {}}
    scorer = load_scorer(reward.model_copy(update=plain), recipe.task.extract)
    grader = {CORRECT: scorer.correctness} if scorer.correctness else {}
    return grader | {each.name: each for each in scorer.auxiliaries}


def _read_local_columns(data: str, recipe: Recipe) -> dict[str, Mapping[str, Any]]:
    """Return the columns of the training data by problem, if it is a file here. Nothing is downloaded."""
    try:
        if not Path(data).is_file():
            return {}
        layout = {key: getattr(recipe.task, key) for key in ("prompt_column", "answer_column", "prompt_template")}
        return {problem.id: problem.columns for problem in load_problems(data, need_answer=False, **layout)}
    except (InputError, OSError):  # A function that needs a column will then say so.
        return {}
