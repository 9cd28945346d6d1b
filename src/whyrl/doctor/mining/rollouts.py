"""The miner reads `Rollout`s, and `GroupSampler` keeps as many whole groups of them as a budget allows."""

import hashlib
import heapq
import re
from collections.abc import Iterable
from dataclasses import dataclass, field, replace

from whyrl.runs import Sample

MAX_GROUP_SIZE = 32
MAX_TEXT, MAX_PROMPT, MAX_TOOLS = 20_000, 4000, 200
# Some trainers log an agent's episode as one text, with its calls and their results inside.
CALL_IN_TEXT = re.compile(r'<tool_call>\s*(?:\{\s*"name":\s*"|<function=)([\w.-]{1,64})')
RESULT_IN_TEXT = re.compile(r"<(tool_response|information|observation)>(?:(?!<\1>).)*?</\1>", re.DOTALL)


@dataclass(frozen=True)
class Budget:
    episodes: int
    characters: int


QUICK = Budget(4000, 2_000_000)  # This is for what runs again and again.
FULL = Budget(30_000, 12_000_000)


@dataclass(frozen=True)
class Rollout:
    step: int | None
    group: int | str  # It tells apart the groups of one step, and is empty if the log does not.
    prompt: str
    text: str  # This is all that the model wrote.
    reward: float | None
    components: tuple[tuple[str, float], ...] = ()
    advantage: float | None = None
    score: float | None = None  # This is the correctness, where the log holds it apart from the components.
    answer: str | None = None
    tools: tuple[str, ...] = ()
    address: str = ""
    omitted: int = 0  # This many characters were cut from the middle of `text`.

    @classmethod
    def from_sample(cls, sample: Sample) -> "Rollout":
        return cls(
            sample.step,
            sample.prompt,
            sample.prompt,
            sample.completion,
            sample.reward,
            tuple(sample.components.items()),
            advantage=sample.advantage,
            answer=sample.answer,
            tools=tuple(call.partition("(")[0] for call in sample.calls or ()),
        )

    def trimmed(self) -> "Rollout":
        """Return the rollout without the results of tools, and within the limits on its size."""
        text = RESULT_IN_TEXT.sub("", self.text) if "</" in self.text else self.text
        tools = self.tools or tuple(CALL_IN_TEXT.findall(text))
        return replace(
            self,
            group=self.group if isinstance(self.group, int) else _digest(self.group),
            prompt=_keep_ends(self.prompt, MAX_PROMPT),
            text=_keep_ends(text, MAX_TEXT),
            answer=self.answer and self.answer[:MAX_PROMPT],
            tools=tuple(name or "(invalid)" for name in tools[:MAX_TOOLS]),
            omitted=max(0, len(text) - MAX_TEXT),
        )


@dataclass
class GroupSampler:
    """Keeps the groups with the lowest hashes, so the choice is even over steps and a group's rows may lie apart."""

    budget: Budget
    seen: int = 0
    is_partial: bool = False
    _groups: dict[int, list[Rollout]] = field(default_factory=dict)
    _highest: list[int] = field(default_factory=list)  # This is a heap of the negated hashes.
    _limit: int = 2**64
    _episodes: int = 0
    _characters: int = 0

    def wants(self, step: int | None, group: int | str) -> bool:
        """Count an episode, and return whether to `add` it. This spares the caller from building most rollouts."""
        self.seen += 1
        return step is not None and group != "" and _digest(f"{step} {group}") < self._limit

    def add(self, rollout: Rollout) -> None:
        if (key := _digest(f"{rollout.step} {rollout.group}")) not in self._groups:
            heapq.heappush(self._highest, -key)
        if len(group := self._groups.setdefault(key, [])) == MAX_GROUP_SIZE:
            return
        rollout = rollout.trimmed()
        group.append(replace(rollout, prompt=group[0].prompt) if group else rollout)
        self._episodes, self._characters = self._episodes + 1, self._characters + len(rollout.text)
        while self._episodes > self.budget.episodes or self._characters > self.budget.characters:
            self._limit, self.is_partial = -heapq.heappop(self._highest), True
            dropped = self._groups.pop(self._limit)
            self._episodes -= len(dropped)
            self._characters -= sum(len(each.text) for each in dropped)

    def extend(self, rollouts: Iterable[Rollout]) -> "GroupSampler":
        for rollout in rollouts:
            if self.wants(rollout.step, rollout.group):
                self.add(rollout)
        return self

    def groups(self) -> tuple[tuple[Rollout, ...], ...]:
        """Return the groups of two or more, in order of step."""
        ordered = sorted(self._groups.items(), key=lambda item: (item[1][0].step, item[0]))
        return tuple(tuple(group) for _, group in ordered if len(group) > 1)


def _digest(text: str) -> int:
    return int.from_bytes(hashlib.blake2b(text.encode(errors="replace"), digest_size=8).digest())


def _keep_ends(text: str, limit: int) -> str:
    return text if len(text) <= limit else text[: limit // 2] + text[-limit // 2 :]
