"""The Docker and Podman backend runs an image read-only, with the working folder and /tmp in memory."""

import shutil
import subprocess
import uuid

from whyrl.envs.environment import Unscored
from whyrl.envs.sandbox.backend import MB, NOBODY, SHARED_MEMORY, WORK_DIR, LaunchSpec, SandboxLimits

CONFINEMENT_FLAGS = (
    *("--rm", "--pull=never", "--network=none", "--read-only", "--cap-drop=ALL", "--log-driver=none"),
    # Podman's defaults are higher than some hosts allow. `nproc` counts the processes of all containers together.
    *("--ulimit=nofile=1024:1024", "--ulimit=nproc=16384:16384"),
)


def launch(limits: SandboxLimits, engine: str, image: str) -> LaunchSpec:
    name, is_podman = f"whyrl-{uuid.uuid4().hex[:16]}", engine == "podman"
    # A tmpfs takes the mode of the folder under it, so it must be the user's own. Podman says that with `U`, and would
    # also fill it with what the image has there, git history included.
    owner = "U,notmpcopyup" if is_podman else f"uid={NOBODY},gid={NOBODY}"
    tmpfs = f"rw,exec,nosuid,nodev,size={limits.disk},{owner}"
    # The engine's limits back up the supervisor's, which acts first and can say what happened. Files count here.
    memory = limits.memory + 2 * limits.disk + SHARED_MEMORY + 64 * MB
    command = [
        *(find_engine(engine), "run", *CONFINEMENT_FLAGS, "--interactive", "--init=false", f"--name={name}"),
        *(f"--user={NOBODY}:{NOBODY}", "--security-opt=no-new-privileges", "--workdir=/"),
        *(f"--memory={memory}", f"--memory-swap={memory}", f"--pids-limit={limits.processes + 2}"),
        *(f"--tmpfs={WORK_DIR}:{tmpfs}", f"--tmpfs=/tmp:{tmpfs}", f"--shm-size={SHARED_MEMORY}"),
        *(("--read-only-tmpfs=false", "--http-proxy=false", "--image-volume=ignore") if is_podman else ()),
        *("--entrypoint=python3", "--", image),
    ]
    fix = f"Check that `{engine} run --rm {image} python3 -V` works."
    return LaunchSpec(command, lambda _: fix, remove_command=[engine, "rm", "--force", name])


def find_engine(engine: str) -> str:
    if not (found := shutil.which(engine)):
        raise Unscored(f"There is no sandbox: `{engine}` is not installed. Install it, or choose another.")
    return found


def run_engine(engine: str, *arguments: str, fix: str) -> bytes:
    result = subprocess.run([find_engine(engine), *arguments], capture_output=True, stdin=subprocess.DEVNULL)
    if result.returncode:
        stderr = result.stderr.decode(errors="replace").strip()[-300:].rstrip(".")
        raise Unscored(f"`{engine} {arguments[0]}` failed: {stderr}. {fix}")
    return result.stdout


def archive_work_dir(engine: str, image: str) -> bytes:
    """Return the image's working folder as a tar archive, without git's history."""
    script = f"cd {WORK_DIR} && find . -mindepth 1 -maxdepth 1 -print0 | tar --exclude=.git --null -T - -cf -"
    fix = f"The image needs tar, and the repository in {WORK_DIR}."
    return run_engine(engine, "run", *CONFINEMENT_FLAGS, "--entrypoint=sh", "--", image, "-c", script, fix=fix)
