"""`whyrl view`, as a process: who may read from it, and its page in a real browser while a log grows."""

import json
import os
import signal
import socket
import subprocess
import sys
from contextlib import contextmanager

import chromium
import httpx
import pytest
import view_fixtures as made
from agent_logs import episode, write_run
from chromium import PHONE, playwright, plot, point_at, step_ranges

from whyrl.cli.doctor_steps import DoctorRequest
from whyrl.cli.follow import LogFollower
from whyrl.doctor.view import server
from whyrl.errors import InputError
from whyrl.runs.folder import RunFolder, write_lines

pytestmark, browser = chromium.MARKS, chromium.browser
LINES = made.log_lines(120, collapse_at=60)
WITHOUT_TORCH = "import sys; sys.modules['torch'] = None; from whyrl.cli import main; main()"


@contextmanager
def viewing(tmp_path, *paths):
    """Yield the page's address and the process, which must then end quietly and leave no file behind."""
    (scratch := tmp_path / "scratch").mkdir()
    command = [sys.executable, "-c", WITHOUT_TORCH, "view", *paths, "--port", "0", "--json"]
    env = os.environ | {"TMPDIR": str(scratch)}
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True, env=env) as process:
        try:
            yield json.loads(process.stdout.readline())["url"], process
        finally:
            process.send_signal(signal.SIGTERM)
        assert "Traceback" not in process.stderr.read()
    assert (process.returncode, list(scratch.iterdir())) == (0, [])


@contextmanager
def opened(browser, url, **device):
    page, errors = browser.new_page(**device), []
    page.set_default_timeout(120_000)
    page.on("pageerror", errors.append)
    page.on("request", lambda request: request.url.startswith(url) or errors.append(request.url))
    page.goto(url)
    yield page
    page.close()
    assert errors == []


def test_a_busy_port_is_refused_only_if_it_was_asked_for(monkeypatch):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        monkeypatch.setattr(server, "DEFAULT_PORT", port := taken.getsockname()[1])
        with server.listen(None) as other:
            assert other.getsockname()[0] == "127.0.0.1" and other.getsockname()[1] != port
        with pytest.raises(InputError, match=f"--port {port}"):
            server.listen(port)


def test_an_old_log_with_no_plan_is_not_called_unfinished_until_it_has_been_seen_to_grow(tmp_path):
    log, now = tmp_path / "train.jsonl", [0.0]
    follower = LogFollower(DoctorRequest([log], {}, None, None, None, False, False), lambda: now[0], assumes_live=False)
    for lines, expected in ((50, []), (51, [True])):
        log.write_text("".join(LINES[:lines]))
        assert not follower.poll().diagnoses[0].is_unfinished
        now[0] += 1e6
        assert [each.is_unfinished for each in getattr(follower.poll(), "diagnoses", [])] == expected


def test_the_time_left_comes_from_a_progress_bar_or_else_from_watching(tmp_path):
    log, now = tmp_path / "train.log", [0.0]
    request = DoctorRequest([log], {}, None, None, None, False, False, forecast=100)
    follower = LogFollower(request, lambda: now[0], assumes_live=False)
    for steps in (44, 46, 48, 50):
        log.write_text("".join(LINES[:steps]))
        now[0] += 6
        (outlook,) = follower.poll().outlooks
    assert outlook.seconds_left == 50 * 3
    log.write_text("".join(LINES[:50]) + " 50%|#####     | 50/100 [08:20<08:20, 10.00s/it]\n")
    assert follower.poll().outlooks[0].seconds_left == 50 * 10


def test_the_page_follows_a_log_that_appears_grows_collapses_and_is_deleted(browser, tmp_path):
    log = tmp_path / "train.jsonl"
    with viewing(tmp_path, log) as (url, process), opened(browser, url) as page:
        with httpx.Client(trust_env=False) as client:
            root = url.rsplit("/", 2)[0]
            for path in ("/", "/state", f"/{'0' * 32}/state", "/docs", "/%C3%A9/"):
                assert client.get(root + path).status_code == 403
            assert client.get(url, headers={"Host": "rebound.example"}).status_code == 403
            answer = client.get(url + "state", headers={"Origin": "http://other.example"})
            assert "access-control-allow-origin" not in answer.headers and "set-cookie" not in answer.headers
            refusal = client.get(url + "rollouts", params={"sort": "step; DROP TABLE episodes"})
            assert refusal.status_code == 400 and refusal.text.startswith("sort: ")

        playwright.expect(page.locator("#problems")).to_contain_text("train.jsonl")
        log.write_text(json.dumps({"config": {"max_steps": 120}}) + "\n" + "".join(LINES[:50]) + LINES[50][:25])
        playwright.expect(page).to_have_title(f"healthy: {tmp_path.name} · whyrl view")
        playwright.expect(page.locator("#arrival")).to_contain_text("Step 50 arrived")
        box = plot(page, "reward").evaluate("p => p.data.find(trace => trace.name === 'forecast')")
        assert (min(box["x"]), max(box["x"])) == (108, 120) and "80%" in page.locator(".outlook").inner_text()
        page.evaluate("zoomTo(20, 40)")
        page.locator(".log").first.click()
        page.get_by_text("How the log's keys were read").click()

        log.write_text("".join(LINES))
        playwright.expect(page.locator("#badges")).to_have_text("broken")
        assert page.title().startswith("broken") and step_ranges(page) == {(20, 40)}
        assert plot(page, "reward").evaluate("p => [p.data[0].x.length, p.layout.yaxis.type]") == [120, "log"]
        assert page.locator("details:not([open])", has_text="How the log's keys were read").count() == 1

        log.unlink()
        playwright.expect(page.locator("#problems")).to_contain_text("from before")
        assert page.locator("#badges").text_content() == "broken"
        process.send_signal(signal.SIGINT)
        playwright.expect(page.locator("#problems")).to_contain_text("has not been updated")
        assert page.title().startswith("disconnected")
        process.wait()


def test_rollouts_are_reached_from_a_curve_searched_and_followed_and_their_markup_stays_text(browser, tmp_path):
    def lines(step):
        calls = [("search", made.MARKUP, f"Result of step {step}.")]
        odd = {"source": made.MARKUP, "stop": made.MARKUP, "advantage": -0.75}
        return [
            episode(step, 0, 1.0, source=made.MARKUP),
            episode(step, 0, 0.0, calls, "Quito", **odd),
            episode(step, 1, 0.0),
        ]

    folder = write_run(tmp_path / "<img src=x>", {step: lines(step) for step in range(1, 13)})
    with viewing(tmp_path, folder) as (url, _):
        with opened(browser, url) as page:
            playwright.expect(page.locator(".hint")).to_contain_text("rollouts")
            page.mouse.click(*point_at(page, "reward", 7))
            playwright.expect(page.locator("#found")).to_contain_text("3 episodes at step 7")
            assert "advantage -0.75" in page.locator(".episode").nth(1).inner_text()
            assert page.locator("#results .entry.result pre").inner_text() == "Result of step 7."
            page.get_by_text("Follow this prompt").first.click()
            playwright.expect(page.locator("#found")).to_contain_text("24 episodes of this prompt")
            write_lines(RunFolder(folder).rollouts(13), lines(13))
            page.locator("#newer").click()
            playwright.expect(page.locator("#found")).to_contain_text("26 episodes of this prompt")

        with opened(browser, url, **PHONE) as page:
            playwright.expect(page.locator(".hint")).to_contain_text("rollouts")
            page.touchscreen.tap(*point_at(page, "reward", 4))
            page.locator(".readout a", has_text="step 4").first.tap()
            playwright.expect(page.locator("#found")).to_contain_text("at step 4")
            page.get_by_text("All steps").tap()
            playwright.expect(page.locator("#found")).to_contain_text("39 episodes")
            page.get_by_role("searchbox").fill("<IMG src=x")
            page.keyboard.press("Enter")
            playwright.expect(page.locator("#found")).to_contain_text("13 episodes")
            assert page.evaluate("[window.ran, CSS.highlights.get('match').size]") == [None, 13]
            assert page.locator("img, main script").count() == 0
            assert page.evaluate("document.documentElement.scrollWidth") == 390
            page.get_by_label("Correctness").select_option("right")
            playwright.expect(page.locator("#found b")).to_have_text("0 episodes")
            page.go_back()
            playwright.expect(page.locator("#found")).to_contain_text("13 episodes")
            assert page.get_by_label("Correctness").input_value() == ""
