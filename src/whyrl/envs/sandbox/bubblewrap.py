"""The bubblewrap backend shows the host's programs and one Python, read-only, on a root that exists only in memory."""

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
from whyrl.envs.sandbox.backend import NOBODY, SHARED_MEMORY, WORK_DIR, LaunchSpec, SandboxLimits

LIBRARIES = ("bin", "sbin", "lib", "lib32", "lib64", "libexec")
# Never all of /usr or of a Python's prefix: people keep checkouts in /usr/src, and make a venv of their project's root.
SYSTEM = (
    *(f"{prefix}/{name}" for prefix in ("/usr", "/usr/local") for name in (*LIBRARIES, "include", "share")),
    *(f"/{name}" for name in LIBRARIES),
    *("/etc/alternatives", "/etc/ld.so.cache"),
)
PYTHON_PARTS = ("bin", "lib", "lib64", "include", "pyvenv.cfg")
ETC = {
    "passwd": f"nobody:x:{NOBODY}:{NOBODY}::/tmp/home:/bin/bash",
    "group": f"nogroup:x:{NOBODY}:",
    "hosts": "127.0.0.1 localhost sandbox",
}
DESCRIBE_PYTHON = (
    "import json, sys; print(json.dumps([sys.executable, [sys.prefix, sys.base_prefix], "
    "[p for p in sys.path if p.endswith('-packages')]]))"
)
UBUNTU_RESTRICTION = Path("/proc/sys/kernel/apparmor_restrict_unprivileged_userns")
INSTALL_HINT = (
    "Install bubblewrap 0.8 or newer: `sudo apt-get install bubblewrap`, `sudo dnf install bubblewrap`, or, without "
    "root and on Ubuntu 22.04, whose own is too old, `conda install -c conda-forge bubblewrap`."
)


@dataclass(frozen=True)
class PythonInstall:
    executable: Path
    prefixes: list[Path]
    packages: list[Path]


@cache
def find_python(executable: str) -> PythonInstall:
    try:
        result = subprocess.run([executable, "-I", "-c", DESCRIBE_PYTHON], capture_output=True, check=True, timeout=60)
        found, prefixes, packages = json.loads(result.stdout.splitlines()[-1])
    except (OSError, subprocess.SubprocessError, ValueError, IndexError):
        raise Unscored(f"{executable} is not a Python that runs. Name one, such as .venv/bin/python.") from None
    return PythonInstall(Path(found), list(map(Path, prefixes)), list(map(Path, packages)))


def launch(limits: SandboxLimits, python: str, hide: Iterable[Path]) -> LaunchSpec:
    if sys.platform != "linux":
        raise Unscored(
            "There is no sandbox: bubblewrap needs Linux. Use a Linux machine or VM (WSL 2 on Windows), or, for tasks "
            'that have images, install Docker or Podman and set `swe.sandbox` to "docker" or "podman".'
        )
    if not (bwrap := shutil.which("bwrap")):
        raise Unscored(f"There is no sandbox, and a model's commands never run without one. {INSTALL_HINT}")
    install = find_python(python)
    shown = visible_paths(install)
    write_etc = "".join(f"echo '{ETC[name]}' > /etc/{name}; " for name in ETC)
    command = [
        *(bwrap, "--unshare-all", "--unshare-user", "--disable-userns", "--cap-drop", "ALL", "--as-pid-1"),
        *("--uid", str(NOBODY), "--gid", str(NOBODY), "--hostname", "sandbox"),
        *("--size", str(limits.disk), "--tmpfs", "/", "--dir", "/tmp", "--dir", WORK_DIR, "--proc", "/proc"),
        *("--dev", "/dev", "--size", str(SHARED_MEMORY), "--tmpfs", "/dev/shm", "--remount-ro", "/dev"),
        *mount_arguments(shown),
        *mask_arguments(shown, install, hide),
        # --die-with-parent would follow the thread that starts it. The supervisor ends with whyrl anyway.
        *("--chdir", "/", "/bin/sh", "-c", write_etc + 'exec "$@"'),
        *("sh", str(install.executable)),
    ]
    if os.geteuid() == 0:
        command = [*as_nobody(bwrap, shown), *command]
    path = f"{install.executable.parent}:/usr/local/bin:/usr/bin:/bin"
    # Before Linux 5.14 the kernel counts all of a user's processes, not those of one sandbox.
    counts_per_sandbox = tuple(map(int, re.findall(r"\d+", platform.release())[:2])) >= (5, 14)
    # The 2 leaves room for the supervisor, and for the excess process by which it detects the limit.
    rlimits = {"RLIMIT_NPROC": limits.processes + 2} if counts_per_sandbox else {}
    return LaunchSpec(command, fix_hint, {}, {"PATH": path}, rlimits)


def visible_paths(python: PythonInstall) -> list[Path]:
    prefixes = [*python.prefixes, python.executable.resolve().parents[1]]
    if python.executable.is_symlink():  # uv's venvs point at a link to the installed version.
        prefixes.append((python.executable.parent / python.executable.readlink()).parent.parent)
    wanted = [*map(Path, SYSTEM), *(Path(os.path.normpath(p / name)) for p in prefixes for name in PYTHON_PARTS)]
    existing = [path for path in dict.fromkeys(wanted) if os.path.exists(path)]  # noqa: PTH110 (it never raises)
    return [path for path in existing if not any(parent in existing for parent in path.parents)]


def mount_arguments(shown: list[Path]) -> list[str]:
    arguments = []
    for path in shown:
        arguments += ["--dir", str(path.parent)]  # Otherwise bubblewrap creates it for its owner only.
        arguments += ["--symlink" if is_alias(path, shown) else "--ro-bind", str(path.resolve()), str(path)]
    return arguments


def is_alias(path: Path, shown: list[Path]) -> bool:
    return path.is_symlink() and path.resolve() in shown  # An example is /bin, which links to /usr/bin.


def mask_arguments(shown: list[Path], python: PythonInstall, hide: Iterable[Path]) -> list[str]:
    """Return the arguments that hide private paths wherever they lie inside a visible folder."""
    whyrl = str(Path(__file__).parents[2])  # It can generate the built-in tasks with their fixes.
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
    """Return a command prefix that drops root, which in a user namespace has no process limit and owns system files.

    `nobody` could not reach a Python under /root, so an outer bubblewrap mounts the same folders along open paths.
    """
    if not (setpriv := shutil.which("setpriv", path="/usr/bin:/bin")):
        raise Unscored("The sandbox needs `setpriv` to give up root. Install util-linux, or run as an ordinary user.")
    own = [path for path in (Path(bwrap), Path(bwrap).parents[1] / "lib") if path.exists()]
    more = [path for path in own if not any(path.is_relative_to(each) for each in shown)]
    return [
        *(bwrap, "--cap-drop", "ALL", "--cap-add", "CAP_SETUID", "--cap-add", "CAP_SETGID"),
        *("--dir", "/tmp", "--bind", "/proc", "/proc", "--dev", "/dev", "--chdir", "/"),
        *mount_arguments([*shown, *more]),
        *mount_arguments([path.resolve() for path in shown if path.resolve() not in shown]),
        *(setpriv, f"--reuid={NOBODY}", f"--regid={NOBODY}", "--clear-groups", "--inh-caps=-all"),
    ]


def fix_hint(stderr: str) -> str:
    if "Unknown option" in stderr or "setuid" in stderr:
        return INSTALL_HINT
    if "execvp" in stderr or "exec:" in stderr:
        return "Let every user read that Python (`chmod -R o+rX` on its folder), or use one installed under /usr."
    if UBUNTU_RESTRICTION.exists() and UBUNTU_RESTRICTION.read_text().strip() == "1":
        return (
            "Ubuntu restricts user namespaces. Give bubblewrap an AppArmor profile, as docs/agents.md shows, or lift "
            "the restriction with `sudo sysctl kernel.apparmor_restrict_unprivileged_userns=0`."
        )
    return (
        "bubblewrap needs user namespaces. Allow them with `sudo sysctl user.max_user_namespaces=15000` (on older "
        "Debian, `kernel.unprivileged_userns_clone=1`). Inside Docker, start the container with `--security-opt "
        "seccomp=unconfined --security-opt apparmor=unconfined --security-opt systempaths=unconfined`, and as root "
        "also `--cap-add SYS_ADMIN`."
    )
