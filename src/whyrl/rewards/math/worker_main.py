"""This is the main loop of a math worker. Only worker processes run it, and only they import sympy."""

import contextlib
import json
import logging
import os
import resource
import signal
import threading
import time
from collections.abc import Callable
from multiprocessing.connection import Connection

from whyrl.rewards.math.compare import AnswerComparer

MEMORY_BYTES = 2 * 2**30


def serve(descriptor: int) -> None:
    connection = Connection(descriptor)
    threading.Thread(target=_die_with_parent, args=(os.getppid(),), daemon=True).start()
    with contextlib.suppress(EOFError, ConnectionError):  # The parent has gone.
        try:
            requests = _warm_grader()
        except Exception as error:
            connection.send_bytes(f"math-verify does not work here ({type(error).__name__}: {error})".encode())
            return
        _limit_resources()
        connection.send_bytes(b"ready")
        while True:
            timeout, request, *texts = json.loads(connection.recv_bytes())
            # The kernel's alarm ends even a computation that holds the GIL, should the parent not be there to.
            signal.setitimer(signal.ITIMER_REAL, timeout + 1)
            try:
                verdict = requests[request](*texts)
            except Exception:  # Even a MemoryError or RecursionError is caused by the answer.
                verdict = False
            signal.setitimer(signal.ITIMER_REAL, 0)
            connection.send_bytes(json.dumps(bool(verdict)).encode())


def _warm_grader() -> dict[str, Callable[..., bool]]:
    """Load and warm up the parser and the simplifier, so that their first use counts against no answer's deadline."""
    from whyrl.rewards.math import symbolic

    logging.disable()  # math-verify warns that its own timeout is off.
    symbolic.forbid_eval()
    grader = AnswerComparer(symbolic)
    if not grader.same(r"\frac{(x+1)^2}{\sqrt{4}}", r"\frac{x^2+1}{2}+x"):
        raise RuntimeError("it failed its self-test")
    return {"readable": grader.readable, "same": grader.same, "restates": symbolic.restates}


def _limit_resources() -> None:
    signal.signal(signal.SIGALRM, signal.SIG_DFL)
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    with contextlib.suppress(ValueError, OSError):  # A lower limit is in force, or this is macOS.
        resource.setrlimit(resource.RLIMIT_AS, (MEMORY_BYTES, MEMORY_BYTES))


def _die_with_parent(parent: int) -> None:
    # Linux's own PR_SET_PDEATHSIG would fire when the thread that started us ends.
    while os.getppid() == parent:
        time.sleep(0.2)
    os._exit(0)
