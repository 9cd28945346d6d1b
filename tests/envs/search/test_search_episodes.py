import json
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest
from scripted import act_out, setup_for

from whyrl import InputError
from whyrl.envs import calls
from whyrl.envs.search import remote

CORPUS = [
    {"id": "ship", "title": "Zed", "text": "A ship that Bolam owns."},
    {"id": "owner", "title": "Bolam", "text": "He lives in Upper Kedor."},
]
QUESTIONS = [
    {"question": "Where does the owner of Zed live?", "answer": ["Upper Kedor", "Kedor Heights"]},
    {"question": "Is Zed a ship? Say so in <answer> tags.", "answer": "yes"},
]
FIRST, SECOND, RIGHT = "<search>Zed</search>", "<search>Bolam lives</search>", "<answer> upper kedor </answer>"
WEIGHTS = {"grounded": 0.1, "calls": -0.02, "redundant": -0.05, "invalid": -0.1}
REPLY = {"result": [[{"document": {"id": "7", "contents": '"Bolam"\nHe lives in Upper Kedor.'}, "score": 0.9}]]}


@pytest.fixture
def open_search(byte_model, tmp_path):
    for name, rows in (("corpus", CORPUS), ("train", QUESTIONS)):
        (tmp_path / f"{name}.jsonl").write_text("\n".join(map(json.dumps, rows)))

    def opened(**changes):
        base = {"task__env": "search", "task__train": str(tmp_path / "train.jsonl")}
        if "search__url" not in changes:
            base["search__corpus"] = str(tmp_path / "corpus.jsonl")
        return setup_for(byte_model, **base | changes)

    return opened


def played(setup, *turns, problem=0):
    return act_out(setup, list(turns), setup.problems[problem])[0][0]


def test_a_two_hop_answer_is_rewarded_and_its_behaviours_are_recorded(open_search):
    episode = played(open_search(search__top_k=1), FIRST, SECOND, RIGHT)
    assert [call.result for call in calls(episode.messages)] == [
        "- Zed: A ship that Bolam owns.",
        "- Bolam: He lives in Upper Kedor.",
    ]
    assert episode.reward == 1 and episode.extra == {"passages": [["ship"], ["owner"]]}
    shown = dict.fromkeys(["searched", "retrieved", "grounded", "refined", "answered", "exact_match", "f1"], 1)
    assert episode.behaviours == shown | {"calls": 2, "repeated": 0, "invalid": 0, "redundant": 0}


@pytest.mark.parametrize(
    ("turns", "failure", "behaviours"),
    [
        (["Paris"], "no-search", {"searched": 0, "grounded": 0, "refined": None, "redundant": None}),
        ([FIRST, "Bolam"], "retrieval", {"retrieved": 0, "grounded": 1, "refined": 0}),
        ([FIRST], "retrieval", {"repeated": 1, "refined": 0, "redundant": 0.75, "answered": 0}),
        ([FIRST, "<search>ship</search>", "Bolam"], "retrieval", {"repeated": 0, "refined": 1, "redundant": 0.5}),
        (["<search> </search>", "No results"], "retrieval", {"grounded": 0}),
        ([SECOND, "Bolam"], "extraction", {"retrieved": 1, "refined": None}),
        ([SECOND, "He lives in Upper Kedor."], "extraction", {"exact_match": 0, "grounded": 1}),
        ([SECOND, "<answer>Bolam</answer> or <answer>Upper Kedor</answer>"], "extraction", {"exact_match": 0}),
        ([SECOND, "<answer>Upper Kedor"], "format", {"answered": 0}),
        ([SECOND + RIGHT], "format", {"answered": 0}),
        (["<search>Zed", "Paris"], "format", {"invalid": 1, "searched": 0}),
    ],
)
def test_a_wrong_episode_gets_zero_reward_and_a_failure_class(open_search, turns, failure, behaviours):
    episode = played(open_search(search__metric="f1", reward__weights=WEIGHTS), *turns)
    assert (episode.reward, episode.extra["failure"]) == (0, failure)
    assert {name: episode.behaviours[name] for name in behaviours} == behaviours


def test_a_grounded_answer_with_the_fewest_searches_gets_the_highest_reward(open_search):
    setup = open_search(reward__weights=WEIGHTS)
    ways = [[SECOND], [FIRST, SECOND], [SECOND, SECOND], [], ["<search>Zed"]]
    rewards = [played(setup, *way, RIGHT).reward for way in ways]
    assert rewards == sorted(set(rewards), reverse=True) and rewards[3] == 1


def test_the_metric_decides_partial_credit(open_search):
    rewards = [played(open_search(search__metric=metric), SECOND, "Kedor").reward for metric in ("exact-match", "f1")]
    assert rewards == [0, pytest.approx(2 / 3)]


def test_text_truncated_from_a_result_does_not_ground_an_answer(open_search):
    episode = played(open_search(rollout__max_tool_chars=20), SECOND, RIGHT)
    assert (episode.reward, episode.behaviours["retrieved"], episode.behaviours["grounded"]) == (1, 0, 0)


def test_a_yes_or_no_needs_no_passage_that_says_it(open_search):
    episode = played(open_search(), FIRST, "no", problem=1)
    assert episode.extra["failure"] == "extraction" and episode.behaviours["grounded"] is None


def test_only_a_bare_question_gets_the_instruction(open_search):
    def opening(setup, problem=0):
        return played(setup, "no", problem=problem).messages[0]["content"]

    assert "<answer>" in opening(open_search()) and opening(open_search(), 1) == QUESTIONS[1]["question"]
    assert opening(open_search(task__system_prompt="Be brief.")) == QUESTIONS[0]["question"]


def test_the_identity_follows_whatever_changes_scores(open_search, tmp_path):
    changes = [{}, {"search__top_k": 1}, {"search__metric": "f1"}, {"search__corpus": "builtin:facts"}]
    identities = [open_search(**change).env_factory.identity for change in changes]
    assert len(set(identities)) == 4 and open_search(seed=1).env_factory.identity == identities[0]


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"search__corpus": ""}, "`search.corpus` is missing"),
        ({"search__url": "localhost:8000", "search__retriever": "http"}, "`search.url` must be"),
        ({"search__encoder": "other"}, "`search.encoder` would have no effect"),
        ({"task__env": "math"}, "`search.corpus` would have no effect"),
        ({"rollout__max_turns": 1}, "one turn to search"),
    ],
)
def test_settings_that_cannot_work_are_refused(open_search, changes, message):
    with pytest.raises(InputError, match=message):
        open_search(**changes)


class Retrieve(BaseHTTPRequestHandler):
    """This handler first replies with the server's `faults` first: a status, a body, "drop" or "hang"."""

    def do_POST(self):
        self.server.requests.append(json.loads(self.rfile.read(int(self.headers["Content-Length"]))))
        reply = self.server.faults.pop(0) if self.server.faults else REPLY
        if reply == "hang":
            self.server.released.wait(30)
        if reply not in ("hang", "drop"):
            self.send_response(reply if isinstance(reply, int) else 200)
            self.end_headers()
            self.wfile.write(reply if isinstance(reply, bytes) else json.dumps(reply).encode())

    def log_message(self, *_):
        pass


@pytest.fixture
def server(monkeypatch):
    monkeypatch.setattr("whyrl.retry.PAUSES", (0, 0))
    with ThreadingHTTPServer(("127.0.0.1", 0), Retrieve) as server:
        server.requests, server.faults, server.released = [], [], threading.Event()
        url = f"http://user:secret@127.0.0.1:{server.server_port}/retrieve"
        server.settings = {"search__retriever": "http", "search__url": url}
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        yield server
        server.released.set()
        server.shutdown()


@pytest.mark.parametrize("faults", [[], [503, "drop"], [429], [{"result": [[REPLY["result"][0][0]["document"]]]}]])
def test_the_http_retriever_uses_search_r1s_protocol_and_retries(open_search, server, faults):
    setup = open_search(**server.settings)
    server.faults += faults
    episode = played(setup, SECOND, RIGHT)
    assert server.requests[-1] == {"queries": ["Bolam lives"], "topk": 3, "return_scores": True}
    assert calls(episode.messages)[0].result == "- Bolam: He lives in Upper Kedor." and episode.reward == 1
    assert "secret" not in setup.env_factory.identity


@pytest.mark.parametrize(
    "faults",
    [[500] * 3, ["drop"] * 3, [404], [b"<html>"], [b"x" * 2000], [{"result": []}], [{"result": [[{"score": 1}]]}]],
)
def test_a_broken_server_is_found_at_the_start_and_later_leaves_episodes_unscored(
    open_search, server, monkeypatch, faults
):
    monkeypatch.setattr(remote, "MAX_REPLY", 1000)
    server.faults += faults
    with pytest.raises(InputError, match=r"search.url: .*http://127.0.0.1.* Start the server"):
        open_search(**server.settings)
    assert len(server.requests) == len(faults)
    setup = open_search(**server.settings)
    server.faults += faults
    episode = played(setup, SECOND, RIGHT)
    assert (episode.reward, episode.stop) == (None, "fault") and "secret" not in episode.error


def test_a_server_that_hangs_leaves_the_episode_unscored(open_search, server):
    setup = open_search(**server.settings, rollout__tool_timeout=2.0)
    server.faults.append("hang")
    episode = played(setup, SECOND, "Paris")
    assert (episode.reward, episode.stop) == (None, "fault")
