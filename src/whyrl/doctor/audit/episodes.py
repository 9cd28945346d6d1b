"""Read the episodes that any trainer logged, from a run's folder or a single file, one at a time."""

import math
from collections.abc import Iterator
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Annotated, Any

from pydantic import AfterValidator, BaseModel, Field, ValidationError

from whyrl.doctor.logs.rollouts import (
    RolloutFile,
    find_rollout_files,
    find_rollouts_by_run,
    read_rollouts,
)
from whyrl.envs import Call, Message, calls
from whyrl.envs.fields import as_messages, as_schemas
from whyrl.envs.transcript import opening_length
from whyrl.errors import InputError
from whyrl.files.tables import is_too_deep
from whyrl.runs.folder import RunFolder

SOLVED, UNSCORED = "solved", "unscored"
# These classes apply to a failed episode that its environment did not classify.
FAILURE_BY_STOP = {"length": "cut-off", "context": "cut-off", "turns": "out-of-turns"}
MAX_MAGNITUDE = 1e100  # past this a number counts as missing, since its square is summed

Number = Annotated[float | None, AfterValidator(lambda value: value if abs(value or 0) < MAX_MAGNITUDE else None)]


class EpisodeVerdict(BaseModel):
    """The scores that a verifier gave to an episode and to its turns."""

    score: Number = None
    turns: list[Number] | None = None
    wrong_turn: int | None = None  # from 1


class EpisodeRecord(BaseModel):
    """The fields that the audit reads from a record of `read_rollouts`."""

    step: int | None = Field(None, ge=0, lt=2**53)
    group: int | str | None = None
    id: int | str | None = None
    prompt: Any = ""
    completion: str = ""
    answer: Any = None
    score: Number = None  # correctness alone, where the log tells it from the reward
    reward: Number = None
    rewards: dict[str, Number] = {}
    advantage: Number = None
    source: str | None = None
    length: Number = None  # in tokens
    error: str | None = None
    stop: str | None = None
    truncated: bool | None = None
    no_answer: bool | None = None
    messages: list[Any] = []
    tools: Any = None
    turns: list[Annotated[int, Field(ge=0, lt=2**53)]] = []
    turn_rewards: list[Number] = []
    behaviours: dict[str, Number] = {}
    extra: dict[str, Any] = {}


@dataclass(frozen=True)
class Logged:
    """One logged episode, with its messages and tool calls parsed."""

    address: str  # what `--show` takes: STEP:LINE in a run, LINE in a file
    line: EpisodeRecord
    messages: list[Message]  # built from the prompt and completion for a single-turn episode
    opening: int  # how many of them came before the model's first turn
    tools: list[dict[str, Any]]
    calls: list[Call]

    @property
    def is_agent(self) -> bool:
        return bool(self.line.messages)

    @property
    def reward(self) -> float | None:
        return self.line.reward

    @property
    def score(self) -> float | None:
        """The correctness score alone. An error anywhere in the grading leaves the episode unscored."""
        return None if self.line.error else self.line.rewards.get("correct", self.line.score)

    @property
    def turns(self) -> int:
        """How many turns the model took. Other trainers often do not log the tokens of each, as `line.turns` has."""
        return len(self.line.turns) or sum(message["role"] == "assistant" for message in self.messages[self.opening :])

    @property
    def stop(self) -> str:
        return self.line.stop or ("length" if self.line.truncated else "stop")

    @cached_property
    def outcome(self) -> str:
        """The episode's outcome: `solved`, `unscored`, or the class of its failure."""
        if self.score is None or self.score >= 1:
            return UNSCORED if self.score is None else SOLVED
        if (named := self.line.extra.get("failure")) and named not in (SOLVED, UNSCORED):
            return str(named)[:80]
        failure = "no-answer" if self.line.no_answer else "partly-right" if self.score > 0 else "wrong"
        return FAILURE_BY_STOP.get(self.stop, failure)

    @cached_property
    def verifier(self) -> EpisodeVerdict:
        try:
            return EpisodeVerdict.model_validate(self.line.extra.get("verifier") or {})
        except ValidationError:  # a user's function may log anything under that name
            return EpisodeVerdict()


def to_episode(record: dict[str, Any] | None, address: str, *, is_checked: bool) -> Logged:
    """Build an episode from a record, or raise ValueError. `is_checked` says that its messages are well formed."""
    try:
        if record is None or is_too_deep(record):
            raise ValueError("not an episode")
        line = EpisodeRecord.model_validate(record)
        if not line.messages:
            prompt = _to_messages(line.prompt, is_checked=is_checked)
            messages = [*prompt, {"role": "assistant", "content": line.completion}]
            return Logged(address, line, messages, len(prompt), [], [])
        messages = _to_messages(line.messages, is_checked=is_checked)
        opening = (
            len(line.prompt)
            if is_checked and isinstance(line.prompt, list)
            else opening_length(messages, len(line.turns))
        )
        return Logged(address, line, messages, opening, as_schemas(line.tools), calls(messages[opening:]))
    except (TypeError, RecursionError) as error:
        raise ValueError(str(error)) from None


def _to_messages(cell: Any, *, is_checked: bool) -> list[Message]:
    if not cell:
        return []
    if not is_checked:
        return as_messages(cell, "user")
    return cell if isinstance(cell, list) else [{"role": "user", "content": cell}]


@dataclass
class EpisodeReader:
    """Reads episodes from their files. It skips what is damaged, and records that in `damaged`."""

    path: Path
    files: dict[int | None, list[RolloutFile]]  # by step; a lone file has none, nor has one whose rows carry theirs
    steps_logged: int = 0
    damaged: dict[str, int] = field(default_factory=dict)  # the first bad place of each file, and how many it has

    @classmethod
    def at(cls, path: Path) -> "EpisodeReader":
        """Return the reader of a run's folder, or of one file of rollouts."""
        try:
            if not path.is_dir():
                path.stat()
                return cls(path, {None: find_rollout_files(path) or [RolloutFile(path, None, "whyrl")]})
            folder = RunFolder(path.resolve().parent if path.resolve().name == "rollouts" else path)
            if folder.manifest.exists():
                folder.read_manifest()
        except OSError as error:
            raise InputError(f"{path}: {error.strerror}. Give a run folder, or a file of `whyrl eval`.") from None
        run = folder.path if folder.manifest.exists() else path
        if not (files := find_rollout_files(run)) and len(runs := find_rollouts_by_run(run)) > 1:
            raise InputError(f"{path} holds the rollouts of {len(runs):,} runs. Give one, such as {next(iter(runs))}.")
        return cls.of(run, files)

    @classmethod
    def of(cls, path: Path, files: list[RolloutFile]) -> "EpisodeReader":
        by_step: dict[int | None, list[RolloutFile]] = {}
        for file in files:
            by_step.setdefault(file.step, []).append(file)
        return cls(path, by_step, len(by_step.keys() - {None}))

    def thinned(self, last: int, limit: int) -> "EpisodeReader":
        """Return a reader of at most `limit` of the steps up to `last`, spread evenly and including the latest."""
        steps = [step for step in self.files if step is not None and step <= last]
        if not self.steps_logged:  # The steps cannot be told apart without reading them.
            return EpisodeReader(self.path, self.files)
        kept = steps[:: -(math.ceil(len(steps) / limit) or 1)][::-1]
        return EpisodeReader(self.path, {step: self.files[step] for step in kept}, len(steps))

    def __iter__(self) -> Iterator[Logged]:
        for step in self.files:
            yield from self.read(step)

    def read(self, step: int | None) -> Iterator[Logged]:
        """Yield a step's episodes. Where it has several files, or a row several episodes, the lines count on."""
        line = 0
        for file in self.files[step]:
            offset, first_damage = line, ""
            for number, record in self._records(file):
                line = max(line + 1, offset + number)
                try:
                    address = str(line) if step is None else f"{step}:{line}"
                    episode = to_episode(record, address, is_checked=file.trainer != "whyrl")
                except ValueError:
                    count = self.damaged[first_damage] if first_damage else 0
                    first_damage = first_damage or f"{file.path.name}, line {number}"
                    self.damaged[first_damage] = count + 1
                else:
                    yield episode

    def _records(self, file: RolloutFile) -> Iterator[tuple[int, dict[str, Any] | None]]:
        try:
            yield from read_rollouts(file)
        except InputError:
            if sum(map(len, self.files.values())) == 1 and None in self.files:
                raise
            self.damaged[f"all of {file.path.name}"] = 1  # in a live run, a rollback may just have taken it

    def find(self, address: str) -> Logged | None:
        head = address.rpartition(":")[0]
        step = int(head) if head.isdecimal() and len(head) < 20 else None
        return next((each for each in self.read(step) if each.address == address), None) if step in self.files else None
