"""The hidden tests and the patched code run in two sandboxes, and only lines of JSON pass between them."""

import json
import os
import shlex
import time
from dataclasses import replace

from whyrl.envs.sandbox.backend import MB
from whyrl.envs.swe.hidden_tests import RUN, TestRun, install, order_for, read_report, read_tests, void
from whyrl.envs.swe.protected import own_code_of_tests
from whyrl.envs.swe.rewriting import TestSource, assertion_helpers
from whyrl.envs.swe.tasks import touched
from whyrl.envs.swe.workspace import Workspace

FRAMEWORKS = ("pytest", "unittest")
MAX_LINE = 16 * MB
MAX_REQUESTS = 100_000  # With the reference fix. Tests that need more are too slow to isolate.


def run_isolated(tests: Workspace, code: Workspace, patch: str, timeout: float, reference: TestRun | None) -> TestRun:
    """`reference` is this same run with the reference fix, unless this is that run.

    The tests' copy has the reference fix and nothing of the patch. The code's copy has the patch and no hidden test.
    """
    task = tests.task
    if not (install(tests, task.patch, task.test_patch) and install(code, patch)):
        return void(task, "bad-patch")
    paths = os.fsdecode(tests.sandbox.run("find . -name '*.py' -printf '%P\\0'", max_output=MAX_LINE).data).split("\0")
    sources = list(read_tests(tests).values())
    bound = [test for source in sources for test in source.bound_to_their_process()]
    if set(bound) == set(task.tests):
        return void(task, "")
    order = order_for(task, patch) | {
        "test_code": own_code_of_tests(paths, task) + helper_files(tests, sources),
        "exports": reference.exports if reference else {},
        "max_requests": MAX_REQUESTS * (100 if reference else 1),
    }
    deadline = time.monotonic() + timeout
    tests.sandbox.attach(f"{tests.prelude}exec {RUN} runner isolated", timeout)
    code.sandbox.attach(f"{code.prelude}exec {RUN} worker", timeout)
    said = tests.sandbox.converse(json.dumps(order).encode() + b"\n", MAX_LINE)
    while said.startswith(b"["):  # A request is a list, and the report is not.
        said = tests.sandbox.converse(code.sandbox.converse(said, MAX_LINE) or b"null\n", MAX_LINE)
    if (run := read_report(task, said)).trouble or time.monotonic() >= deadline:
        return void(task, "timeout" if time.monotonic() >= deadline else run.trouble)
    return replace(run, unusual=run.unusual | dict.fromkeys(bound, "missing"), exports=json.loads(said)["exports"])


def helper_files(tests: Workspace, sources: list[TestSource]) -> list[str]:
    """Returns the files whose assertion helpers the tests call. They judge, so they run on the tests' side."""
    called = {name for source in sources for name in source.called_for_effect()}
    found = tests.run("grep -rlZF --include='*.py' -f - .", stdin="\n".join(f"def {name}(" for name in called))
    paths = {path.removeprefix("./") for path in os.fsdecode(found.data).split("\0")[:-1]}
    return [
        path
        for path in sorted(paths - set(touched(tests.task.patch)))
        if called & assertion_helpers(tests.run(f"cat < {shlex.quote(path)}").data)
    ]
