"""A kind of task: where its environments come from, and how its problems are read."""

from collections.abc import Callable
from dataclasses import dataclass

from whyrl.envs.environment import Environment
from whyrl.envs.problems import Problem


@dataclass(frozen=True)
class Gym:
    new: Callable[[Problem], Environment]  # called for each episode. What episodes share, such as an index, is bound in
    identity: str = ""  # changes whenever the same replies could earn another score
    read: Callable[[str, str], list[Problem]] | None = None  # (source, split), if its rows have a layout of their own
