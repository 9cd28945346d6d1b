"""A sandbox backend takes resource limits, and returns the command that launches a sandbox."""

from collections.abc import Callable
from dataclasses import dataclass, field

WORK_DIR = "/testbed"  # Commands start here, where SWE-bench's images keep their repository.
MB = 2**20
SHARED_MEMORY = 64 * MB  # This is the size of /dev/shm.
NOBODY = 65534


@dataclass(frozen=True)
class SandboxLimits:
    memory: int  # Memory and disk are in bytes.
    disk: int
    processes: int  # Threads count too.


@dataclass(frozen=True)
class LaunchSpec:
    command: list[str]  # This starts a Python as the sandbox's process 1. That Python's arguments are appended.
    fix_hint: Callable[[str], str]  # This turns what a failed launch printed into advice.
    host_environment: dict[str, str] | None = None  # None inherits the user's.
    environment: dict[str, str] = field(default_factory=dict)  # Commands inside get these variables.
    rlimits: dict[str, int] = field(default_factory=dict)
    remove_command: list[str] = field(default_factory=list)  # This command ends a sandbox that does not end by itself.
