"""This module archives a task's files at its base commit. It leaves out git's history, which contains the fix."""

import io
import os
import subprocess
import tarfile
from collections.abc import Iterable
from pathlib import Path

from whyrl.envs.environment import Unscored
from whyrl.envs.sandbox.containers import archive_work_dir
from whyrl.envs.sandbox.images import ImagePuller
from whyrl.envs.swe.tasks import SweTask
from whyrl.recipe.sections import SweConfig

REGULAR_FILE, SYMLINK = 0o100644, 0o120000  # These are git's file modes.


def image_of(task: SweTask, settings: SweConfig) -> str:
    """Return the task's image, or none under bubblewrap. SWE-bench writes `__`, which registries ban, as `_1776_`."""
    if settings.sandbox == "bubblewrap":
        return ""
    return task.image or f"docker.io/swebench/sweb.eval.x86_64.{task.id.lower().replace('__', '_1776_')}:latest"


def archive_repository(task: SweTask, settings: SweConfig, puller: ImagePuller) -> bytes:
    """Return the task's files as a tar archive. Its image is pulled if it is not on this machine."""
    if image := image_of(task, settings):
        puller.require(image)
    if task.files:
        return as_tar((path, REGULAR_FILE, text.encode()) for path, text in task.files)
    if image:
        return archive_work_dir(settings.sandbox, image)
    return as_tar(read_tree(find_clone(task, settings), task.base_commit))


def find_clone(task: SweTask, settings: SweConfig) -> Path:
    if not settings.repos:
        raise Unscored(
            f"It needs {task.repo}. Set `swe.repos` to a folder that holds a clone of it, or `swe.sandbox` to "
            '"docker" or "podman" to use its image.'
        )
    names = [task.repo.replace("/", "__"), task.repo, task.repo.rpartition("/")[2]]
    for clone in (Path(settings.repos, name + ending) for name in names for ending in ("", ".git")):
        if (clone / ".git").exists() or (clone / "HEAD").is_file():
            return clone
    raise Unscored(f"There is no clone of {task.repo} in `swe.repos`. Put one at {Path(settings.repos, names[0])}.")


def read_tree(clone: Path, commit: str) -> Iterable[tuple[str, int, bytes]]:
    """Yield each file's path, mode and content. `git archive` would omit or rewrite files by their attributes."""
    listing = git(clone, "ls-tree", "-rz", "--full-tree", commit).split(b"\0")[:-1]
    entries = [(*about.split(), path) for about, path in (line.split(b"\t", 1) for line in listing)]
    blobs = [(mode, name, path) for mode, kind, name, path in entries if kind == b"blob"]  # The rest are submodules.
    contents = io.BytesIO(git(clone, "cat-file", "--batch", stdin=b"".join(name + b"\n" for _, name, _ in blobs)))
    for mode, _, path in blobs:
        if not (size := contents.readline().split()[-1]).isdigit():
            raise Unscored(f"{clone} lacks files of {commit}. Clone it again, without `--filter`.")
        yield os.fsdecode(path), int(mode, 8), contents.read(int(size) + 1)[:-1]


def git(clone: Path, *arguments: str, stdin: bytes = b"") -> bytes:
    environment = {name: value for name, value in os.environ.items() if not name.startswith("GIT_")}  # GIT_DIR, say
    result = subprocess.run(["git", "-C", clone, *arguments], input=stdin, capture_output=True, env=environment)
    if result.returncode:
        stderr = result.stderr.decode(errors="replace").strip().rstrip(".")
        raise Unscored(f"git cannot read {clone}: {stderr}. Check `base_commit`, and fetch the whole history.")
    return result.stdout


def as_tar(files: Iterable[tuple[str, int, bytes]]) -> bytes:
    buffer = io.BytesIO()
    with tarfile.open(fileobj=buffer, mode="w") as tar:
        for path, mode, content in files:
            entry = tarfile.TarInfo(path)
            entry.mode, entry.mtime = mode & 0o777, 1_700_000_000  # Zip files take no date before 1980.
            if mode == SYMLINK:
                entry.type, entry.linkname = tarfile.SYMTYPE, os.fsdecode(content)
            else:
                entry.size = len(content)
            tar.addfile(entry, io.BytesIO(content))
    return buffer.getvalue()
