"""Read logged episodes from a run folder or a single file, holding one file in memory at a time."""

import json
import math
from collections.abc import Iterator
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Annotated, Any

from pydantic import AfterValidator, BaseModel, Field, ValidationError

from whyrl.doctor.logs.source import load_source, to_utf8_source
from whyrl.envs import Call, Message, calls
from whyrl.envs.fields import as_messages, as_schemas
from whyrl.envs.transcript import opening_length
from whyrl.errors import InputError
from whyrl.files.jsonl import PADDING, decode_lines
from whyrl.files.tables import is_too_deep
from whyrl.runs.folder import RunFolder

SOLVED, UNSCORED = "solved", "unscored"
# These classes apply to a failed episode that its environment did not classify.
FAILURE_BY_STOP = {"length": "cut-off", "context": "cut-off", "turns": "out-of-turns"}
SEGMENTS_KEY = ', "segments": ['  # the last key of a rollout's line, and most of its bytes
MAX_MAGNITUDE = 1e100  # past this a number counts as missing, since its square is summed

Number = Annotated[float | None, AfterValidator(lambda value: value if abs(value or 0) < MAX_MAGNITUDE else None)]


class EpisodeVerdict(BaseModel):
    """The scores that a verifier gave to an episode and to its turns."""

    score: Number = None
    turns: list[Number] | None = None
    wrong_turn: int | None = None  # from 1


class EpisodeRecord(BaseModel):
    """The fields that the audit reads from a line in `rollouts/` or `evals/`."""

    step: int | None = Field(None, ge=0, lt=2**53)
    group: int | str | None = None
    id: int | str | None = None
    prompt: Any = ""
    completion: str = ""
    answer: Any = None
    score: Number = None  # set by an evaluation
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


def _to_episode(record: dict[str, Any] | None, address: str) -> Logged:
    """Build an episode from a decoded line. Raise ValueError if the line is not one."""
    try:
        if record is None or not record.keys() & {"messages", "completion"} or is_too_deep(record):
            raise ValueError("not an episode")
        line = EpisodeRecord.model_validate(record)
        if not line.messages:
            prompt = as_messages(line.prompt, "user") if line.prompt else []
            messages = [*prompt, {"role": "assistant", "content": line.completion}]
            return Logged(address, line, messages, len(prompt), [], [])
        messages = as_messages(line.messages, "user")
        opening = opening_length(messages, len(line.turns))
        return Logged(address, line, messages, opening, as_schemas(line.tools), calls(messages[opening:]))
    except (TypeError, RecursionError) as error:
        raise ValueError(str(error)) from None


def _decode_without_segments(text: str) -> Any:
    """Decode a line without its token segments, which the audit does not need."""
    head, found, _ = text.rpartition(SEGMENTS_KEY)
    try:
        return json.loads(head + "}" if found and text.endswith("]}") else text, strict=False)
    except ValueError:  # that key belonged to a nested object
        return json.loads(text, strict=False)


@dataclass
class EpisodeReader:
    """Reads episodes from their files. It skips what is damaged, and records that in `damaged`."""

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

    def thinned(self, last: int, limit: int) -> "EpisodeReader":
        """Return a reader of at most `limit` of the steps up to `last`, spread evenly and including the latest."""
        steps = [step for step in self.files if step is not None and step <= last]
        kept = steps[:: -(math.ceil(len(steps) / limit) or 1)][::-1]
        return EpisodeReader(self.path, {step: self.files[step] for step in kept}, len(steps))

    def __iter__(self) -> Iterator[Logged]:
        for step in self.files:
            yield from self.read(step)

    def read(self, step: int | None) -> Iterator[Logged]:
        path, first_damage = self.files[step], ""
        try:
            lines = (line.strip(PADDING) for line in to_utf8_source(load_source(path)).lines())
        except InputError:
            if step is None:
                raise
            self.damaged[f"all of {path.name}"] = 1  # in a live run, a rollback may just have taken it
            return
        for number, _, record in decode_lines(lines, _decode_without_segments):
            try:
                episode = _to_episode(record, str(number) if step is None else f"{step}:{number}")
            except ValueError:
                count = self.damaged[first_damage] if first_damage else 0
                first_damage = first_damage or f"{path.name}, line {number}"
                self.damaged[first_damage] = count + 1
                continue
            episode.line.step = episode.line.step if step is None else step
            yield episode

    def find(self, address: str) -> Logged | None:
        head = address.rpartition(":")[0]
        step = int(head) if head.isdecimal() and len(head) < 20 else None
        return next((each for each in self.read(step) if each.address == address), None) if step in self.files else None
