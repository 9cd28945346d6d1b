"""What a backend is asked for, and what it answers."""

from collections.abc import Callable
from dataclasses import dataclass, field

FOLDER = "/testbed"  # where commands start. SWE-bench's images keep their repository there
MB = 2**20
SHARED_MEMORY = 64 * MB  # of /dev/shm
NOBODY = 65534


@dataclass(frozen=True)
class Limits:
    memory: int  # bytes
    disk: int
    processes: int  # threads count too


@dataclass(frozen=True)
class Launch:
    command: list[str]  # starts a Python as the sandbox's process 1; that Python's arguments are appended
    cure: Callable[[str], str]  # from what the command printed as it failed
    host_environment: dict[str, str] | None = None  # None: the user's
    environment: dict[str, str] = field(default_factory=dict)  # for the commands inside
    rlimits: dict[str, int] = field(default_factory=dict)
    removal: list[str] = field(default_factory=list)  # the command that ends a sandbox which does not end by itself
