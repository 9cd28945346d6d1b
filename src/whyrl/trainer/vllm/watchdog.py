"""`watchdog.py PARENT COMMAND...` runs a command, and kills all its processes when PARENT ends in any way.

It leads a process group of its own, and imports only the standard library.
"""

import os
import signal
import subprocess
import sys
import time
from contextlib import suppress

GRACE = 10.0  # seconds


def supervise(parent: int, command: list[str]) -> None:
    signals: list[int] = []
    signal.signal(signal.SIGTERM, lambda number, _: signals.append(number))
    try:
        server = subprocess.Popen(command)
    except OSError as error:
        sys.exit(f"{type(error).__name__}: {error}")
    try:
        while server.poll() is None and os.getppid() == parent and not signals:
            time.sleep(0.05)
        if server.returncode is not None and server.returncode < 0:
            print(f"ProcessError: it was killed by {signal.Signals(-server.returncode).name}", flush=True)
        server.terminate()
        with suppress(subprocess.TimeoutExpired):
            server.wait(GRACE)
    finally:
        os.killpg(os.getpid(), signal.SIGKILL)  # vLLM's workers can outlive it, and would hold their GPUs.


if __name__ == "__main__":
    supervise(int(sys.argv[1]), sys.argv[2:])
