"""Logged episodes, from a run folder or a file of them, one file in memory at a time."""

import json
import math
from collections.abc import Iterator
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Annotated, Any

from pydantic import AfterValidator, BaseModel, Field, ValidationError

from whyrl.doctor.logs import read_lines
from whyrl.envs import Call, Message, calls
from whyrl.envs.fields import as_messages, as_schemas
from whyrl.envs.transcript import opening_length
from whyrl.errors import InputError
from whyrl.files.tables import is_too_deep
from whyrl.runs.folder import RunFolder

SOLVED, UNSCORED = "solved", "unscored"
# For a wrong episode that its environment gave no class.
FAILURE_BY_STOP = {"length": "cut-off", "context": "cut-off", "turns": "out-of-turns"}
TOKENS = ', "segments": ['  # the last key of a rollout's line, and most of its bytes
LARGEST = 1e100  # past this a number counts as missing, since its square is summed

Number = Annotated[float | None, AfterValidator(lambda value: value if abs(value or 0) < LARGEST else None)]


class EpisodeVerdict(BaseModel):
    """A verifier's."""

    score: Number = None
    turns: list[Number] | None = None
    wrong_turn: int | None = None  # from 1


class Line(BaseModel):
    """What the audit reads of a line of `rollouts/` or `evals/`."""

    step: int | None = Field(None, ge=0, lt=2**53)
    group: int | str | None = None
    id: int | str | None = None
    prompt: Any = ""
    completion: str = ""
    answer: Any = None
    score: Number = None  # an evaluation's
    reward: Number = None
    rewards: dict[str, Number] = {}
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
    """One episode."""

    address: str  # what `--show` takes: STEP:LINE in a run, LINE in a file
    line: Line
    messages: list[Message]  # of a single-turn episode too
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
        """Correctness alone. An error anywhere in the grading leaves the episode unscored."""
        return None if self.line.error else self.line.rewards.get("correct", self.line.score)

    @property
    def stop(self) -> str:
        return self.line.stop or ("length" if self.line.truncated else "stop")

    @cached_property
    def outcome(self) -> str:
        """`solved`, `unscored`, or the class of its failure."""
        if self.score is None or self.score >= 1:
            return UNSCORED if self.score is None else SOLVED
        if (named := self.line.extra.get("failure")) and named not in (SOLVED, UNSCORED):
            return str(named)[:80]
        plain = "no-answer" if self.line.no_answer else "partly-right" if self.score > 0 else "wrong"
        return FAILURE_BY_STOP.get(self.stop, plain)

    @cached_property
    def verifier(self) -> EpisodeVerdict:
        try:
            return EpisodeVerdict.model_validate(self.line.extra.get("verifier") or {})
        except ValidationError:  # a user's function may log anything under that name
            return EpisodeVerdict()


def parse(text: str, address: str) -> Logged:
    """Raises ValueError if the line is not an episode."""
    try:
        record = _without_tokens(text)
        if not isinstance(record, dict) or not record.keys() & {"messages", "completion"} or is_too_deep(record):
            raise ValueError("not an episode")
        line = Line.model_validate(record)
        if not line.messages:
            asked = as_messages(line.prompt, "user") if line.prompt else []
            return Logged(
                address, line, [*asked, {"role": "assistant", "content": line.completion}], len(asked), [], []
            )
        messages = as_messages(line.messages, "user")
        opening = opening_length(messages, len(line.turns))
        return Logged(address, line, messages, opening, as_schemas(line.tools), calls(messages[opening:]))
    except (TypeError, RecursionError) as error:
        raise ValueError(str(error)) from None


def _without_tokens(text: str) -> Any:
    head, found, _ = text.rpartition(TOKENS)
    try:
        return json.loads(head + "}" if found and text.endswith("]}") else text, strict=False)
    except ValueError:  # that key was somebody else's
        return json.loads(text, strict=False)


@dataclass
class EpisodeReader:
    """Where the episodes lie. Reading skips what is damaged, and notes it."""

    path: Path
    files: dict[int | None, Path]  # by step; a lone file has none
    steps_logged: int = 0
    damaged: dict[str, int] = field(default_factory=dict)  # the first bad place of each file, and how many it has

    @classmethod
    def at(cls, path: Path) -> "EpisodeReader":
        try:
            if not path.is_dir():
                path.stat()
                return cls(path, {None: path})
            folder = RunFolder(path.resolve().parent if path.resolve().name == "rollouts" else path)
            if folder.manifest.exists():
                folder.read_manifest()
            steps = folder.steps("rollouts")
        except OSError as error:
            raise InputError(f"{path}: {error.strerror}. Give a run folder, or a file of `whyrl eval`.") from None
        return cls(folder.path, {step: folder.rollouts(step) for step in steps}, len(steps))

    def thinned(self, last: int, most: int) -> "EpisodeReader":
        """At most `most` of the steps up to `last`, spread evenly, the latest included."""
        steps = [step for step in self.files if step is not None and step <= last]
        kept = steps[:: -(math.ceil(len(steps) / most) or 1)][::-1]
        return EpisodeReader(self.path, {step: self.files[step] for step in kept}, len(steps))

    def __iter__(self) -> Iterator[Logged]:
        for step in self.files:
            yield from self.read(step)

    def read(self, step: int | None) -> Iterator[Logged]:
        path, first = self.files[step], ""
        try:
            lines = read_lines(path)
        except InputError:
            if step is None:
                raise
            self.damaged[f"all of {path.name}"] = 1  # in a live run, a rollback may just have taken it
            return
        for number, text in enumerate(lines, 1):
            if text := text.strip(" \t\n\0\ufeff"):
                try:
                    episode = parse(text, str(number) if step is None else f"{step}:{number}")
                except ValueError:
                    count = self.damaged[first] if first else 0
                    first = first or f"{path.name}, line {number}"
                    self.damaged[first] = count + 1
                    continue
                episode.line.step = episode.line.step if step is None else step
                yield episode

    def find(self, address: str) -> Logged | None:
        head = address.rpartition(":")[0]
        step = int(head) if head.isdecimal() and len(head) < 20 else None
        return next((each for each in self.read(step) if each.address == address), None) if step in self.files else None
