"""A workspace is a copy of a task's repository in a sandbox. git runs only there: to the host, a patch is text."""

import os
import sys
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from whyrl.envs.environment import Unscored
from whyrl.envs.sandbox import Sandbox
from whyrl.envs.sandbox.backend import MB, WORK_DIR
from whyrl.envs.sandbox.bubblewrap import find_python
from whyrl.envs.sandbox.session import CommandResult
from whyrl.envs.swe.repositories import image_of
from whyrl.envs.swe.tasks import SweTask, touched_files
from whyrl.recipe.sections import SweConfig

MAX_PATCH = MB
SETUP_TIMEOUT = 300.0  # Unpacking and git may take this many seconds.
SOURCE_ROOTS = ("src", "lib")  # Packages lie in these folders if they are not at the top.
CONDA = "/opt/miniconda3"  # This path is inside SWE-bench's images, and has the environment `testbed`.
# The base commit is kept outside the repository, so the agent may commit, stash or delete .git and lose nothing.
GIT = f"git --git-dir=/tmp/.base --work-tree={WORK_DIR} --literal-pathspecs"
DIFF = f"{GIT} diff --cached --binary --no-renames HEAD 2>/dev/null"
UNPACK = r"""set -e
tar -xf -
printf '[safe]\ndirectory=*\n[gc]\nauto=0\n[user]\nname=agent\nemail=agent@localhost\n' > ~/.gitconfig
git init -q --template= 2>/dev/null
mkdir -p .git/info
printf '%s\n' __pycache__ '*.pyc' .pytest_cache .hypothesis > .git/info/exclude
echo '* -text -ident -working-tree-encoding' > .git/info/attributes
git -c core.compression=1 add -A {force}
GIT_AUTHOR_DATE='1700000000 +0000' GIT_COMMITTER_DATE='1700000000 +0000' git commit -qm base --allow-empty
cp -al .git /tmp/.base 2>/dev/null || {{ rm -rf /tmp/.base; cp -a .git /tmp/.base; }}
"""
# Activation takes a second, so it is done once and its variables are kept.
ACTIVATE = f"""set +e; if [ -d {CONDA}/envs/testbed ]; then . {CONDA}/bin/activate; conda activate testbed || exit; fi
export -p | grep -Ev '^declare -x (PWD|OLDPWD|SHLVL)\\b' > /tmp/.environment"""


@dataclass(frozen=True)
class FileChange:
    path: str
    is_new: bool
    removes: bool  # The change deletes or alters something that was there.


class Workspace:
    def __init__(self, task: SweTask, settings: SweConfig, private: list[str]) -> None:
        """Start the sandbox. `private` lists the host's files that hold the tests or the fix."""
        self.task, self.image = task, image_of(task, settings)
        python = settings.python or sys.executable
        where: dict[str, Any] = {"image": self.image, "engine": settings.sandbox}
        if not self.image:
            where = {"python": python, "hide": [*private, *installed_copies(task, python)]}
        limits = settings.model_dump(include={"memory_mb", "disk_mb", "processes"})
        self.sandbox = Sandbox(**where, **limits)
        self.is_installed = bool(self.image) and not task.files
        roots = ":".join([WORK_DIR, *(f"{WORK_DIR}/{root}" for root in SOURCE_ROOTS)])
        self.prelude = ". /tmp/.environment; " if self.image else ""
        self.prelude += "" if self.is_installed else f"export PYTHONPATH={roots}; "

    def unpack(self, archive: bytes) -> None:
        # What git ignores in an image was built there. Anywhere else it was committed.
        script = UNPACK.format(force="" if self.is_installed else "--force") + ACTIVATE * bool(self.image)
        if (result := self.sandbox.run(script, stdin=archive, timeout=SETUP_TIMEOUT)).status:
            raise Unscored(
                f"The repository could not be set up: {str(result)[-300:]} The sandbox needs git and tar, and "
                "`swe.disk_mb` must hold the repository about twice."
            )

    def run(self, command: str, timeout: float = SETUP_TIMEOUT, stdin: str | bytes = b"") -> CommandResult:
        return self.sandbox.run(self.prelude + command, timeout=timeout, stdin=stdin, max_output=MAX_PATCH)

    def patch(self) -> bytes | None:
        """Return the diff from the base commit, or None if it is too large or the copy is wrecked.

        The agent could make this print anything, so it is trusted no more than any other patch that it might write.
        """
        result = self.run(f"rm -f /tmp/.base/index.lock; {GIT} add -A --ignore-errors >/dev/null 2>&1; {DIFF}", 60)
        return None if result.status else result.data

    def stage(self, patch: bytes) -> list[FileChange] | None:
        """Stage a patch without writing files, and return its changes as git reads them, or None if it fails."""
        listing = f"{GIT} diff --cached --no-renames -z HEAD"
        script = f"{GIT} apply --cached 2>/dev/null && {listing} --numstat && echo -n /// && {listing} --name-status"
        if (result := self.run(script, stdin=patch)).status:
            return None
        counts, _, kinds = os.fsdecode(result.data).partition("///")  # No path can contain this.
        rows = [row.split("\t", 2) for row in counts.split("\0")[:-1]]
        return [
            FileChange(path, kind == "A", kind != "A" and (removed != "0" or kind != "M"))
            for (_, removed, path), kind in zip(rows, kinds.split("\0")[:-1:2], strict=True)
        ]

    def staged_without(self, paths: list[str]) -> str | None:
        """Return the staged patch without these files."""
        listed = b"".join(os.fsencode(path) + b"\0" for path in paths)
        result = self.run(f"xargs -0r {GIT} reset -q HEAD -- >/dev/null 2>&1 && {DIFF}", stdin=listed)
        if result.output.encode() != result.data:  # JSON can carry it only as a binary patch.
            result = self.run(f"echo '* -diff' >> /tmp/.base/info/attributes && {DIFF}")
        return None if result.status else result.output

    def apply(self, patch: str) -> bool:
        return not patch or not self.run(f"{GIT} apply", stdin=patch).status


def installed_copies(task: SweTask, python: str) -> list[Path]:
    """Return where the Python may have a release of the package being fixed, which would contain the fix."""
    names = {top_name(path) for path in touched_files(task.patch)} if not task.files else set()
    return [folder / name for folder in find_python(python).packages for name in names]


def top_name(path: str) -> str:
    """Return the top-level file or folder through which `path` would be imported."""
    first, *rest = path.split("/")
    return rest[0] if rest and first in SOURCE_ROOTS else first
