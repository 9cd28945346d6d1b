"""This module pulls container images. It retries what may pass, and names what will not."""

import re
import signal
import subprocess
import threading
import time
from contextlib import suppress

from whyrl.envs.environment import Unscored
from whyrl.envs.sandbox.containers import find_engine, run_engine
from whyrl.files.masking import mask

PAUSES = (2.0, 10.0, 30.0)  # These are the seconds before each retry.
PARALLEL_PULLS = 3  # Each pull already fetches several layers at once.
DISK_FULL = re.compile(r"no space left|disk quota exceeded|not enough space", re.IGNORECASE)
RATE_LIMIT = re.compile(r"too ?many ?requests|rate limit", re.IGNORECASE)
# A registry gives the same answer for an image that does not exist as for one that is private.
NO_IMAGE = re.compile(
    r"(manifest|name) unknown|(manifest for ?|: )\s*not found|repository does not exist|access denied"
    r"|access to the resource is denied|invalid reference format|no matching manifest|no image found in"
    r"|unauthorized(?!: incorrect username)",  # A wrong password fails every pull.
    re.IGNORECASE,
)


class MissingImage(Unscored):
    """The registry will not give this image. Others may be fine."""


class PullFailed(Unscored):
    """The registry, the network or the disk is at fault, so other pulls would fail too."""


class ImagePuller:
    def __init__(self, engine: str, timeout: float) -> None:
        self.engine, self.timeout = engine, timeout
        self.slots, self.cancelled = threading.Semaphore(PARALLEL_PULLS), threading.Event()

    def local_id(self, image: str) -> str | None:
        """Return the id of the image, or None if it is not on this machine."""
        with suppress(Unscored):
            found = run_engine(self.engine, "image", "inspect", "--format={{.Id}}", "--", image, fix="")
            return found.decode(errors="replace").strip()
        return None

    def require(self, image: str) -> str:
        """Pull the image unless it is on this machine, and return its id."""
        if (found := self.local_id(image)) is None:
            with self.slots:
                self.pull(image)
            found = self.local_id(image)
        return found or ""

    def pull(self, image: str) -> None:
        for pause in (0.0, *PAUSES):
            if self.cancelled.wait(pause):
                raise PullFailed(f"The pull of {image} was cancelled.")
            if (error := self.try_pull(image)) is None:
                return
            reason, said = error.replace(image, ""), mask(error.splitlines()[-1])[-300:].rstrip(".")
            if DISK_FULL.search(reason):
                raise PullFailed(
                    f"The disk filled up while {image} was pulled: {said}. Free some space, or move {self.engine}'s "
                    f"storage to a larger disk. `{self.engine} system df` shows what it holds."
                )
            if NO_IMAGE.search(reason) and not RATE_LIMIT.search(reason):
                raise MissingImage(f"{image} cannot be pulled: {said}. Check its name, log in, or build it.")
        if RATE_LIMIT.search(reason):
            raise PullFailed(
                f"The registry's rate limit stopped the pull of {image}: {said}. Run `{self.engine} login` for a "
                "higher limit, use a registry mirror, or wait until the limit resets."
            )
        raise PullFailed(f"{len(PAUSES) + 1} tries to pull {image} failed: {said}. Check the network and the registry.")

    def try_pull(self, image: str) -> str | None:
        """Pull once, and return the error if there is one. A later try keeps the layers that have arrived."""
        command = [find_engine(self.engine), "pull", "--quiet", "--", image]
        deadline, nothing = time.monotonic() + self.timeout, subprocess.DEVNULL
        with subprocess.Popen(command, stdin=nothing, stdout=nothing, stderr=subprocess.PIPE) as pull:
            try:
                while time.monotonic() < deadline and not self.cancelled.is_set():
                    with suppress(subprocess.TimeoutExpired):
                        stderr = pull.communicate(timeout=0.2)[1].decode(errors="replace").strip()
                        if pull.returncode in (-signal.SIGINT, 128 + signal.SIGINT):  # Ctrl-C reaches it too.
                            raise PullFailed(f"The pull of {image} was interrupted.")
                        return (stderr or f"exit status {pull.returncode}") if pull.returncode else None
            finally:
                pull.kill()
        return f"it was still running after `swe.pull_timeout`, {self.timeout:g} seconds"
