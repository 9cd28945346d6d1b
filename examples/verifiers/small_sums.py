"""A task set of the verifiers library. It imports nothing of whyrl's."""

import re
from collections.abc import Iterator

import verifiers.v1 as vf


class SumData(vf.TaskData):
    answer: int


class SumTask(vf.Task[SumData]):
    @vf.reward
    async def right_sum(self, trace: vf.Trace) -> float:
        return float(re.findall(r"\d+", trace.last_reply)[-1:] == [str(self.data.answer)])


class SumsConfig(vf.TasksetConfig):
    largest: int = 9


class SumsTaskset(vf.Taskset[SumTask, SumsConfig]):
    def load(self) -> Iterator[SumTask]:
        for a in range(1, self.config.largest + 1):
            for b in range(1, self.config.largest + 1):
                yield SumTask(SumData(prompt=f"What is {a} + {b}?", answer=a + b), self.config.task)


__all__ = ["SumsTaskset"]
