"""The Docker and Podman backend: an image, read-only, with the working folder and /tmp in memory."""

import shutil
import subprocess
import uuid

from whyrl.envs.environment import Unscored
from whyrl.envs.sandbox.backend import FOLDER, MB, NOBODY, SHARED_MEMORY, Launch, Limits

CONFINED = (
    *("--rm", "--pull=never", "--network=none", "--read-only", "--cap-drop=ALL", "--log-driver=none"),
    # Podman's defaults are higher than some hosts allow. `nproc` counts the processes of all containers together.
    *("--ulimit=nofile=1024:1024", "--ulimit=nproc=16384:16384"),
)


def launch(limits: Limits, engine: str, image: str) -> Launch:
    name, is_podman = f"whyrl-{uuid.uuid4().hex[:16]}", engine == "podman"
    # A tmpfs takes the mode of the folder under it, so it must be the user's own. Podman says that with `U`, and would
    # also fill it with what the image has there, git history included.
    tmpfs = f"rw,exec,nosuid,nodev,size={limits.disk}," + (
        "U,notmpcopyup" if is_podman else f"uid={NOBODY},gid={NOBODY}"
    )
    # The engine's limits stand behind the supervisor's, which acts first and can say what happened. Files count here.
    memory = limits.memory + 2 * limits.disk + SHARED_MEMORY + 64 * MB
    command = [
        *(find_engine(engine), "run", *CONFINED, "--interactive", "--init=false", f"--name={name}"),
        *(f"--user={NOBODY}:{NOBODY}", "--security-opt=no-new-privileges", "--workdir=/"),
        *(f"--memory={memory}", f"--memory-swap={memory}", f"--pids-limit={limits.processes + 2}"),
        *(f"--tmpfs={FOLDER}:{tmpfs}", f"--tmpfs=/tmp:{tmpfs}", f"--shm-size={SHARED_MEMORY}"),
        *(("--read-only-tmpfs=false", "--http-proxy=false", "--image-volume=ignore") if is_podman else ()),
        *("--entrypoint=python3", "--", image),
    ]
    cure = f"Check that `{engine} run --rm {image} python3 -V` works."
    return Launch(command, lambda said: cure, removal=[engine, "rm", "--force", name])


def find_engine(engine: str) -> str:
    if not (found := shutil.which(engine)):
        raise Unscored(f"There is no sandbox: `{engine}` is not installed. Install it, or choose another.")
    return found


def ask(engine: str, *arguments: str, cure: str) -> bytes:
    done = subprocess.run([find_engine(engine), *arguments], capture_output=True, stdin=subprocess.DEVNULL)
    if done.returncode:
        said = done.stderr.decode(errors="replace").strip()[-300:].rstrip(".")
        raise Unscored(f"`{engine} {arguments[0]}` failed: {said}. {cure}")
    return done.stdout


def working_folder(engine: str, image: str) -> bytes:
    """What the image has in the working folder, as a tar archive without git's history. A missing image is pulled."""
    try:
        ask(engine, "image", "inspect", "--", image, cure="")
    except Unscored:
        ask(engine, "pull", "--quiet", "--", image, cure=f"Check that {image} exists, or build it.")
    script = f"cd {FOLDER} && find . -mindepth 1 -maxdepth 1 -print0 | tar --exclude=.git --null -T - -cf -"
    cure = f"The image needs tar, and the repository in {FOLDER}."
    return ask(engine, "run", *CONFINED, "--entrypoint=sh", "--", image, "-c", script, cure=cure)
