"""The bubblewrap backend: the host's programs and one Python, read-only, on a root that exists only in memory."""

import json
import os
import platform
import re
import shutil
import subprocess
import sys
from collections.abc import Iterable
from dataclasses import dataclass
from functools import cache
from pathlib import Path

from whyrl.envs.environment import Unscored
from whyrl.envs.sandbox.backend import FOLDER, NOBODY, SHARED_MEMORY, Launch, Limits

LIBRARIES = ("bin", "sbin", "lib", "lib32", "lib64", "libexec")
# Never all of /usr or of a Python's prefix: people keep checkouts in /usr/src, and make a venv of their project's root.
SYSTEM = (
    *(f"{prefix}/{name}" for prefix in ("/usr", "/usr/local") for name in (*LIBRARIES, "include", "share")),
    *(f"/{name}" for name in LIBRARIES),
    *("/etc/alternatives", "/etc/ld.so.cache"),
)
OF_PYTHON = ("bin", "lib", "lib64", "include", "pyvenv.cfg")
ETC = {
    "passwd": f"nobody:x:{NOBODY}:{NOBODY}::/tmp/home:/bin/bash",
    "group": f"nogroup:x:{NOBODY}:",
    "hosts": "127.0.0.1 localhost sandbox",
}
ASK_PYTHON = (
    "import json, sys; print(json.dumps([sys.executable, [sys.prefix, sys.base_prefix], "
    "[p for p in sys.path if p.endswith('-packages')]]))"
)
UBUNTU_RESTRICTION = Path("/proc/sys/kernel/apparmor_restrict_unprivileged_userns")
INSTALL = (
    "Install bubblewrap 0.8 or newer: `sudo apt-get install bubblewrap`, `sudo dnf install bubblewrap`, or, without "
    "root and on Ubuntu 22.04, whose own is too old, `conda install -c conda-forge bubblewrap`."
)


@dataclass(frozen=True)
class Python:
    executable: Path
    prefixes: list[Path]
    packages: list[Path]


@cache
def find_python(executable: str) -> Python:
    try:
        said = subprocess.run([executable, "-I", "-c", ASK_PYTHON], capture_output=True, check=True, timeout=60)
        found, prefixes, packages = json.loads(said.stdout.splitlines()[-1])
    except (OSError, subprocess.SubprocessError, ValueError, IndexError):
        raise Unscored(f"{executable} is not a Python that runs. Name one, such as .venv/bin/python.") from None
    return Python(Path(found), list(map(Path, prefixes)), list(map(Path, packages)))


def launch(limits: Limits, python: str, hide: Iterable[Path]) -> Launch:
    if sys.platform != "linux":
        raise Unscored(
            "There is no sandbox: bubblewrap needs Linux. Use a Linux machine or VM (WSL 2 on Windows), or, for tasks "
            'that have images, install Docker or Podman and set `swe.sandbox` to "docker" or "podman".'
        )
    if not (bwrap := shutil.which("bwrap")):
        raise Unscored(f"There is no sandbox, and a model's commands never run without one. {INSTALL}")
    found = find_python(python)
    shown = visible(found)
    command = [
        *(bwrap, "--unshare-all", "--unshare-user", "--disable-userns", "--cap-drop", "ALL", "--as-pid-1"),
        *("--uid", str(NOBODY), "--gid", str(NOBODY), "--hostname", "sandbox"),
        *("--size", str(limits.disk), "--tmpfs", "/", "--dir", "/tmp", "--dir", FOLDER, "--proc", "/proc"),
        *("--dev", "/dev", "--size", str(SHARED_MEMORY), "--tmpfs", "/dev/shm", "--remount-ro", "/dev"),
        *mounts(shown),
        *masks(shown, found, hide),
        # No --die-with-parent: the parent that it means is the thread, and the supervisor sees to it anyway.
        *(
            "--chdir",
            "/",
            "/bin/sh",
            "-c",
            "".join(f"echo '{ETC[name]}' > /etc/{name}; " for name in ETC) + 'exec "$@"',
        ),
        *("sh", str(found.executable)),
    ]
    if os.geteuid() == 0:
        command = [*as_nobody(bwrap, shown), *command]
    path = f"{found.executable.parent}:/usr/local/bin:/usr/bin:/bin"
    # Before Linux 5.14 the kernel counts all of a user's processes, not those of one sandbox.
    is_counted = tuple(map(int, re.findall(r"\d+", platform.release())[:2])) >= (5, 14)
    # Room for the supervisor, and for the one too many by which it notices.
    return Launch(command, fix_hint, {}, {"PATH": path}, {"RLIMIT_NPROC": limits.processes + 2} if is_counted else {})


def visible(python: Python) -> list[Path]:
    prefixes = [*python.prefixes, python.executable.resolve().parents[1]]
    if python.executable.is_symlink():  # uv's venvs point at a link to the installed version
        prefixes.append((python.executable.parent / python.executable.readlink()).parent.parent)
    wanted = [*map(Path, SYSTEM), *(Path(os.path.normpath(p / name)) for p in prefixes for name in OF_PYTHON)]
    there = [path for path in dict.fromkeys(wanted) if os.path.exists(path)]  # noqa: PTH110 (never raises)
    return [path for path in there if not any(parent in there for parent in path.parents)]


def mounts(shown: list[Path]) -> list[str]:
    arguments = []
    for path in shown:
        arguments += ["--dir", str(path.parent)]  # left to itself, bubblewrap makes it for its owner only
        arguments += ["--symlink" if is_alias(path, shown) else "--ro-bind", str(path.resolve()), str(path)]
    return arguments


def is_alias(path: Path, shown: list[Path]) -> bool:
    return path.is_symlink() and path.resolve() in shown  # such as /bin for /usr/bin


def masks(shown: list[Path], python: Python, hide: Iterable[Path]) -> list[str]:
    """Covers what is private, wherever it lies inside something that is shown."""
    whyrl = str(Path(__file__).parents[2])  # it can generate the built-in tasks, fixes and all
    usual = [whyrl, os.path.expanduser("~"), os.environ.get("HF_HOME", "/"), "."]  # noqa: PTH111 (never raises)
    needed = [path.resolve() for path in (python.executable, *python.packages, Path(os.__file__))]
    private = {Path(path).resolve() for path in (*usual, *map(str, hide)) if os.path.exists(path)}  # noqa: PTH110
    private = {path for path in private if not any(each.is_relative_to(path) for each in needed)}
    sources = {folder: folder.resolve() for folder in shown if not is_alias(folder, shown)}
    places = {at / path.relative_to(real) for at, real in sources.items() for path in private if real in path.parents}
    arguments = []
    for place in sorted(place for place in places if not places.intersection(place.parents)):
        at = str(place)
        arguments += ["--tmpfs", at, "--remount-ro", at] if place.is_dir() else ["--ro-bind", "/dev/null", at]
    return arguments


def as_nobody(bwrap: str, shown: list[Path]) -> list[str]:
    """Root stays root in a user namespace: no limit on processes binds it, and it owns the system's files.

    So root becomes `nobody` first. That user could not reach a Python under /root, which is why an outer bubblewrap
    lays the same folders out along open paths.
    """
    if not (setpriv := shutil.which("setpriv", path="/usr/bin:/bin")):
        raise Unscored("The sandbox needs `setpriv` to give up root. Install util-linux, or run as an ordinary user.")
    own = [path for path in (Path(bwrap), Path(bwrap).parents[1] / "lib") if path.exists()]
    more = [path for path in own if not any(path.is_relative_to(each) for each in shown)]
    return [
        *(bwrap, "--cap-drop", "ALL", "--cap-add", "CAP_SETUID", "--cap-add", "CAP_SETGID"),
        *("--dir", "/tmp", "--bind", "/proc", "/proc", "--dev", "/dev", "--chdir", "/"),
        *mounts([*shown, *more]),
        *mounts([path.resolve() for path in shown if path.resolve() not in shown]),
        *(setpriv, f"--reuid={NOBODY}", f"--regid={NOBODY}", "--clear-groups", "--inh-caps=-all"),
    ]


def fix_hint(said: str) -> str:
    if "Unknown option" in said or "setuid" in said:
        return INSTALL
    if "execvp" in said or "exec:" in said:
        return (
            "Let every user read that Python (`chmod -R o+rX` on its folder), or use one that is installed under /usr."
        )
    if UBUNTU_RESTRICTION.exists() and UBUNTU_RESTRICTION.read_text().strip() == "1":
        return (
            "Ubuntu restricts user namespaces. Give bubblewrap an AppArmor profile, as docs/sandbox.md shows, or lift "
            "the restriction with `sudo sysctl kernel.apparmor_restrict_unprivileged_userns=0`."
        )
    return (
        "bubblewrap needs user namespaces. Allow them with `sudo sysctl user.max_user_namespaces=15000` (on older "
        "Debian, `kernel.unprivileged_userns_clone=1`). Inside Docker, start the container with `--security-opt "
        "seccomp=unconfined --security-opt apparmor=unconfined --security-opt systempaths=unconfined`, and as root "
        "also `--cap-add SYS_ADMIN`."
    )
