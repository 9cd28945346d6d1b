"""A math worker's deadline holds wherever the grader is called from, and the worker ends with its parent."""

import os
import signal
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from whyrl.rewards import check_math
from whyrl.rewards.math import pool

pytestmark = pytest.mark.slow

GOLD, RIGHT, WRONG = "2x+6", r"\boxed{2(x+3)}", r"\boxed{2(x+4)}"
ENDLESS = r"\boxed{x + 8^{8^{8^{8^{8}}}}}"
PRELUDE = f"""
import os, signal, sys
from whyrl.rewards import check_math
from whyrl.rewards.math import pool
GOLD, RIGHT, WRONG, ENDLESS = {(GOLD, RIGHT, WRONG, ENDLESS)!r}
"""


def script(tmp_path, body):
    """Start a script with no `__main__` guard, in a process group of its own."""
    path = tmp_path / "script.py"
    path.write_text(PRELUDE + body)
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
    return subprocess.Popen([sys.executable, path], text=True, start_new_session=True, cwd=tmp_path, **pipes)


def output(tmp_path, body):
    stdout, stderr = script(tmp_path, body).communicate(timeout=200)
    assert stderr == ""
    return stdout.split()


def workers():
    return {each.process.pid for each in pool.POOL.workers}


def test_plain_numbers_need_no_worker_and_no_heavy_import(tmp_path):
    body = """
print(check_math("3 + 4 = 7", "7"), check_math("Answer: 50%", "1/2"), check_math(ENDLESS, "7"))
print(len(pool.POOL.workers), *{"sympy", "numpy", "torch", "pydantic"} & set(sys.modules))
"""
    assert output(tmp_path, body) == ["True", "True", "False", "0"]


def test_threads_get_their_own_verdicts_while_one_answer_stalls(monkeypatch):
    monkeypatch.setattr(pool.POOL, "_slots", pool.threading.BoundedSemaphore(2))
    jobs = [(ENDLESS, 0.3)] + [(rf"\boxed{{2(x+{n % 4})}}", 60) for n in range(24)]
    with ThreadPoolExecutor(8) as threads:
        verdicts = list(threads.map(lambda job: check_math(job[0], GOLD, timeout=job[1]), jobs))
    assert verdicts == [False] + [n % 4 == 3 for n in range(24)]


def test_a_worker_is_reused_until_its_deadline_kills_it():
    assert check_math(RIGHT, GOLD, timeout=60)
    before = workers()
    assert check_math(WRONG, GOLD, timeout=60) is False
    assert workers() == before
    assert check_math(ENDLESS, GOLD, timeout=0.2) is False
    (killed,) = before - workers()
    with pytest.raises(ProcessLookupError):
        os.kill(killed, 0)


def test_a_worker_killed_from_outside_is_replaced_and_start_up_is_not_grading_time(monkeypatch):
    assert check_math(RIGHT, GOLD, timeout=60)
    monkeypatch.setattr(pool, "_BOOT", "import time; time.sleep(1); " + pool._BOOT)
    for pid in workers():
        os.kill(pid, signal.SIGKILL)
    assert pool.POOL.ask(["same", "1", "1"], timeout=1) is True


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux enforces the limit")
def test_a_worker_has_a_memory_limit():
    import resource

    assert check_math(RIGHT, GOLD, timeout=60)
    assert resource.prlimit(pool.POOL._idle[-1].process.pid, resource.RLIMIT_AS)[0] == 2 * 2**30


@pytest.mark.parametrize("fault", [(pool, "_BOOT", "raise SystemExit"), (sys, "executable", "/no/such/python")])
def test_a_grader_that_is_down_leaves_answers_unscored_and_is_not_remembered(monkeypatch, fault):
    gold = f"z+{len(fault[1])}"
    with monkeypatch.context() as patch:
        patch.setattr(pool.POOL, "_idle", [])
        patch.setattr(*fault)
        with pytest.warns(RuntimeWarning, match="unscored"):
            assert check_math(rf"\boxed{{{gold}}}", gold) is None
    assert check_math(rf"\boxed{{{gold}}}", gold) is True


def test_the_pool_survives_ctrl_c_and_works_in_a_forked_daemon(tmp_path):
    (tmp_path / "sympy.py").write_text("raise SystemExit('a file beside the script shadowed a library')")
    body = """
import multiprocessing
signal.signal(signal.SIGINT, lambda *_: None)
print(check_math(RIGHT, GOLD, timeout=60), flush=True)
before = set(pool.POOL.workers)
os.killpg(0, signal.SIGINT)

def child():
    print(check_math(RIGHT, GOLD, timeout=60), check_math(ENDLESS, GOLD, timeout=0.2), flush=True)

daemon = multiprocessing.get_context("fork").Process(target=child, daemon=True)
daemon.start()
daemon.join()
print(check_math(RIGHT, GOLD, timeout=60), pool.POOL.workers == before)
"""
    assert output(tmp_path, body) == ["True", "True", "False", "True", "True"]


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
def test_a_busy_worker_dies_with_its_parent(tmp_path):
    body = """
check_math(RIGHT, GOLD, timeout=60)
(only,) = pool.POOL.workers
print(only.process.pid, flush=True)
signal.signal(signal.SIGALRM, lambda *_: os.kill(os.getpid(), signal.SIGKILL))
signal.setitimer(signal.ITIMER_REAL, 0.3)
check_math(ENDLESS, GOLD, timeout=1)
"""
    # The worker holds the script's stderr, so this returns only once it has gone.
    (pid,) = output(tmp_path, body)
    status = Path(f"/proc/{pid}/cmdline")
    time.sleep(0.2)
    assert not status.exists() or status.read_text() == ""


def test_nothing_that_a_model_writes_is_evaluated(tmp_path):
    marker = tmp_path / "ran"
    code = f"__import__('pathlib').Path('{marker}').touch()"
    for answer in (code, rf"\text{{{code}}}", rf"\variable{{{code}}}", rf"\operatorname{{{code}}}(x)"):
        assert check_math(rf"\boxed{{{answer}}}", GOLD, timeout=60) is False
    body = f"""
import sympy
from whyrl.rewards.math import symbolic
symbolic.forbid_eval()
try:
    sympy.sympify({code!r})
except ValueError:
    print("refused")
"""
    assert output(tmp_path, body) == ["refused"]
    assert not marker.exists()
