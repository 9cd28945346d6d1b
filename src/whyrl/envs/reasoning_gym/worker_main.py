"""This script generates and scores reasoning-gym's problems. It reads a JSON request per line, and answers each.

It imports nothing of whyrl, because it also runs in the sandbox, where whyrl is hidden.
"""

import contextlib
import dataclasses
import enum
import functools
import hashlib
import json
import math
import os
import random
import select
import signal
import typing
from datetime import date, time
from typing import Any

CHUNK = 500  # Some tasks draw all their problems at once, so a fixed size keeps a problem independent of `size`.


def convert(value: Any, kind: Any) -> Any:
    """Convert a setting from JSON's types to the type that the task's config declares."""
    origin, inner = typing.get_origin(kind) or kind, typing.get_args(kind)
    if origin in (list, tuple) and isinstance(value, list):
        return origin(convert(item, inner[0] if inner else None) for item in value)
    if isinstance(kind, type) and issubclass(kind, enum.Enum):
        return kind(value)
    if isinstance(kind, type) and dataclasses.is_dataclass(kind) and isinstance(value, dict):
        return kind(**value)
    return kind.fromisoformat(value) if kind in (date, time) else value


@functools.lru_cache(maxsize=256)
def dataset(name: str, settings: str, chunk: int) -> Any:
    from reasoning_gym.factory import DATASETS, create_dataset

    kinds = typing.get_type_hints(DATASETS[name][1])
    given = {key: convert(value, kinds.get(key)) for key, value in json.loads(settings).items()}
    seed = given.pop("seed", 0) + chunk * CHUNK
    random.seed(seed)
    return create_dataset(name, **given, seed=seed, size=CHUNK)


@functools.lru_cache(maxsize=100_000)
def entry(name: str, settings: str, index: int) -> dict[str, Any]:
    import numpy as np

    problems = dataset(name, settings, index // CHUNK)
    random.seed(problems.seed + index % CHUNK)  # A few generators draw from the global ones.
    np.random.seed((problems.seed + index % CHUNK) % 2**32)
    return problems[index % CHUNK]


def plain(value: Any) -> Any:
    """Convert a problem's metadata to JSON's own types."""
    value = value.tolist() if hasattr(value, "tolist") else value
    if isinstance(value, dict):
        return {str(key): plain(item) for key, item in value.items()}
    if isinstance(value, list | tuple | set | frozenset):
        return list(map(plain, value))
    if isinstance(value, str | int | float | None):
        return value
    return str(value) if " at 0x" not in str(value) else type(value).__name__


def list_tasks() -> dict[str, list[str]]:
    from reasoning_gym.factory import DATASETS

    return {name: [field.name for field in dataclasses.fields(config)] for name, (_, config) in DATASETS.items()}


def configure(name: str, settings: str) -> None:
    dataset(name, settings, 0)


def generate(name: str, settings: str, index: int) -> dict[str, Any]:
    return plain(entry(name, settings, index))


def score(name: str, settings: str, index: int, digest: str, answer: str, timeout: float) -> float:
    """Return the library's score. An answer that breaks a scorer which otherwise works is a wrong answer."""
    problem = entry(name, settings, index)
    if not hashlib.sha256(problem["question"].encode(errors="replace")).hexdigest().startswith(digest):
        raise ValueError("this version of the library generates another problem in its place")
    scorer = functools.partial(dataset(name, settings, index // CHUNK).score_answer, entry=problem)
    if (value := score_in_child(scorer, answer, timeout)) is not None:
        return value
    if not math.isfinite(scorer(problem["answer"])):
        raise ValueError("its scorer gives the reference no finite score")
    return 0.0


def score_in_child(scorer: Any, answer: str, timeout: float) -> float | None:
    """Score in a forked process, so that an answer can neither hang this one nor change how later ones are scored."""
    reader, writer = os.pipe()
    if not (pid := os.fork()):
        try:
            os.setsid()
            os.closerange(3, writer)
            os.write(writer, repr(float(scorer(answer))).encode())
        finally:
            os._exit(0)
    os.close(writer)
    try:
        value = float(os.read(reader, 64)) if select.select([reader], [], [], timeout)[0] else math.nan
    except ValueError:
        value = math.nan
    os.close(reader)
    for kill in (os.killpg, os.kill):
        with contextlib.suppress(OSError):
            kill(pid, signal.SIGKILL)
    os.waitpid(pid, 0)
    return value if math.isfinite(value) else None


def main() -> None:
    requests, replies = os.fdopen(os.dup(0)), os.fdopen(os.dup(1), "w")
    for stream in (0, 1, 2):  # Some tasks print.
        os.dup2(os.open(os.devnull, os.O_RDWR), stream)
    calls: dict[str, Any] = {each.__name__: each for each in (list_tasks, configure, generate, score)}
    for line in requests:
        call, arguments = json.loads(line)
        try:
            reply = json.dumps({"result": calls[call](*arguments)})
        except Exception as error:
            reply = json.dumps({"error": f"{type(error).__name__}: {error}"[:300]})
        print(reply, file=replies, flush=True)


if __name__ == "__main__":
    with contextlib.suppress(KeyboardInterrupt, BrokenPipeError):
        main()
