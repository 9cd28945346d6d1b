import json
import signal
import subprocess
import sys
import threading
from dataclasses import replace
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest
import view_fixtures as made

from whyrl.cli import doctor_steps, watch, webhook
from whyrl.cli.doctor_steps import DoctorRequest
from whyrl.doctor.report.alerts import Alerts

LINES = made.log_lines(120, collapse_at=60)


class Hook(BaseHTTPRequestHandler):
    def do_POST(self):
        self.server.posts.append(json.loads(self.rfile.read(int(self.headers["Content-Length"]))))
        if self.server.status is None:
            self.server.released.wait()
        else:
            self.send_response(self.server.status)
            self.end_headers()

    def log_message(self, *_):
        pass


@pytest.fixture
def server(monkeypatch):
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    with ThreadingHTTPServer(("127.0.0.1", 0), Hook) as server:
        server.posts, server.status, server.released = [], 204, threading.Event()
        server.url = f"http://127.0.0.1:{server.server_port}/secret-token"
        threading.Thread(target=server.serve_forever, args=(0.01,)).start()
        yield server
        server.released.set()
        server.shutdown()


def watching(path, html=None):
    return watch.LogWatcher(DoctorRequest([path], {}, None, html, None, as_json=True, verbose=False))


def alerts_in(output):
    return [alert["finding"]["id"] for line in output.splitlines() for alert in json.loads(line)["alerts"]]


def test_a_watch_waits_for_its_log_survives_torn_lines_and_starts_over_with_it(tmp_path, capsys):
    log = tmp_path / "train.jsonl"
    watcher = watching(log)

    def after_writing(text):
        log.write_text(text)
        watcher.poll()
        return alerts_in(capsys.readouterr().out)

    watcher.poll()
    assert "waiting" in capsys.readouterr().err
    assert watcher.finish() == 3
    assert after_writing("") == []
    assert after_writing("".join(LINES[:50]) + LINES[50][:25]) == []
    assert "entropy-explosion" in after_writing("".join(LINES[:115]))
    assert after_writing("".join(LINES)) == []
    assert after_writing("".join(LINES[:40])) == []
    assert "entropy-explosion" in after_writing("".join(LINES))
    assert watcher.finish() == 1


def test_a_folder_is_read_again_only_when_a_log_in_it_changes(tmp_path, monkeypatch):
    reads, read_and_diagnose = [], doctor_steps.read_and_diagnose
    monkeypatch.setattr(
        doctor_steps, "read_and_diagnose", lambda request: reads.append(1) or read_and_diagnose(request)
    )
    (tmp_path / "metrics.jsonl").write_text("".join(LINES[:50]))
    watcher = watching(tmp_path, html=tmp_path / "live.html")
    watcher.poll()
    watcher.poll()
    assert "steps 1-50" in (tmp_path / "live.html").read_text()
    assert len(reads) == 1
    (tmp_path / "metrics.jsonl").write_text("".join(LINES[:51]))
    watcher.poll()
    page = (tmp_path / "live.html").read_text()
    assert "steps 1-51" in page and '"staleAt":null' not in page  # although the verdict is the same
    (tmp_path / "metrics.jsonl").write_text("".join(LINES))
    watcher.poll()
    assert len(reads) == 3
    watcher.finish()
    assert '"staleAt":null' in (tmp_path / "live.html").read_text()


def test_a_finding_alerts_once_and_again_only_when_it_turns_critical():
    run, diagnosis = made.broken()
    alerts = Alerts()
    course = ["info", "warning", "warning", None, "warning", "critical", "warning", "critical"]
    findings = [[made.finding(severity=severity)] if severity else [] for severity in course]
    assert [len(alerts.new(run, replace(diagnosis, findings=each))) for each in findings] == [0, 1, 0, 0, 0, 1, 0, 0]


def test_a_posted_alert_mentions_nobody_and_fits_discord(server):
    run, diagnosis = made.marked_up()
    findings = [replace(diagnosis.findings[0], evidence=made.MARKUP * 99)]
    hook = webhook.Webhook(server.url)
    hook.outbox.extend(Alerts().new(run, replace(diagnosis, findings=findings)))
    hook.deliver()
    (post,) = server.posts
    assert post["allowed_mentions"] == {"parse": []}
    assert "<" not in post["text"]
    assert "@everyone" not in post["text"] + post["content"]
    assert post["content"].count("```") == 2
    assert len(post["content"]) <= 2000


@pytest.mark.parametrize("status", [500, None], ids=["refuses", "hangs"])
def test_a_failing_webhook_is_tried_three_times_and_its_url_is_never_shown(server, status, monkeypatch, capsys):
    monkeypatch.setattr(webhook, "TIMEOUT", 0.1 if status is None else 60)
    server.status = status
    hook = webhook.Webhook(server.url)
    hook.outbox.append(Alerts().new(*made.broken())[0])
    for _ in range(5):
        hook.deliver()
    err = capsys.readouterr().err
    assert err.count("the webhook failed") == 3
    assert "secret-token" not in err
    assert not hook.outbox


def test_the_command_follows_a_log_posts_and_ends_with_the_verdict(tmp_path, server):
    log = tmp_path / "train.jsonl"
    log.write_text("".join(LINES[:50]))
    command = [sys.executable, "-m", "whyrl", "doctor", log, "--watch", "--json", "--webhook", server.url]
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True) as process:
        try:
            assert json.loads(process.stdout.readline())["alerts"] == []
            with log.open("a") as file:
                file.write("".join(LINES[50:]))
            alerted = alerts_in(process.stdout.readline())
            process.send_signal(signal.SIGTERM)  # which the watch turns into Ctrl-C
            out, err = process.communicate(timeout=60)
        finally:
            process.kill()
    assert process.returncode == 1
    assert "Traceback" not in err
    assert json.loads(out.splitlines()[-1])["runs"][0]["verdict"] == "broken"
    assert "entropy-explosion" in alerted
    assert all(any(id in post["text"] for post in server.posts) for id in alerted)
