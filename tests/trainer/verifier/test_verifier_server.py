import socket
import threading
import time

import pytest
import tiny
from verifier_server import completion, verdict

from whyrl import InputError
from whyrl.recipe.load import build_recipe
from whyrl.recipe.sections import VerifierConfig
from whyrl.retry import MAX_PAUSE
from whyrl.trainer.verifier import server as client
from whyrl.trainer.verifier.judge import open_judge
from whyrl.trainer.verifier.prompt import TRIAL_VIEW, ScoreQuery, VerifierError

LETTERS = {" A": 0.6, " T": 0.2, " maybe": 0.2}  # 0.75


def ask(server, count=1, **settings):
    scorer = client.HttpVerifierBackend(VerifierConfig(name="judge", url=server.url, **settings))
    scores = scorer.score([ScoreQuery(f"question {number}", 2**62 + number) for number in range(count)])
    return scores[0] if count == 1 else scores


def verifier_for(server, **changes):
    return open_judge(build_recipe(tiny.tables("model", **server.settings | changes), "test"))


def test_the_request_asks_for_twenty_candidates_at_temperature_one(server, monkeypatch):
    monkeypatch.setenv("OPENAI_API_KEY", "not asked for")
    assert ask(server) == 0.5
    assert server.requests == [
        {
            "path": "/v1/chat/completions",
            "key": None,
            "model": "judge",
            "messages": [{"role": "user", "content": "question 0"}],
            "max_completion_tokens": 24,
            "temperature": 1,
            "seed": 0,
            "logprobs": True,
            "top_logprobs": 20,
        }
    ]


@pytest.mark.parametrize(
    "reply",
    [
        completion("<score>", LETTERS),
        completion("<score>", " ", "\n", LETTERS, "</score>"),
        completion("<", "score", {">A": 0.6, ">T": 0.2, ">": 0.1, "B": 0.1}, "</score>"),
        completion("It wrote ", "<score>", " A", ". I say ", "<score>", LETTERS, " </score>"),
        completion("<score>", LETTERS, " </score>", " since", finish="length"),
    ],
)
def test_the_letter_after_the_last_tag_is_read(server, reply):
    server.answer = lambda _: reply
    assert ask(server) == pytest.approx(0.75)


@pytest.mark.parametrize(
    ("reply", "reason"),
    [
        (completion("A"), "no <score> tag"),
        (completion("<score>", " "), "no <score> tag"),
        (completion("<score>", " 7"), "letter from A to T"),
        (completion("It wrote ", "<score>", " A", ", but", finish="length"), "cut off"),
        ({"choices": [{"message": {"content": "<score> A </score>"}, "logprobs": None}]}, "no log-probs"),
        ({"choices": [{"logprobs": {"content": [{"token": "<score> A", "top_logprobs": []}]}}]}, "no `top_logprobs`"),
        ({"choices": []}, "not a chat completion"),
        ((200, "<html>"), "not a chat completion"),
        ((200, "[" * 100_000), "not a chat completion"),
        ((400, "the prompt is too long"), "HTTP 400: the prompt is too long"),
        ((307, "", ("Location", "/elsewhere")), "HTTP 307"),
    ],
)
def test_a_reply_without_a_score_is_an_error_and_is_not_retried(server, reply, reason):
    server.answer = lambda _: reply
    assert reason in ask(server).reason and len(server.requests) == 1


def test_with_prefill_the_server_continues_from_the_tag(server):
    server.answer = lambda _: completion(LETTERS, finish="length")
    assert ask(server, prefill=True) == pytest.approx(0.75)
    (request,) = server.requests
    assert request["messages"][1:] == [{"role": "assistant", "content": "<score>"}]
    assert (request["continue_final_message"], request["add_generation_prompt"]) == (True, False)


def test_with_prefill_an_analysis_that_was_cut_off_is_scored_and_a_failed_one_is_not(server):
    replies = [completion("It seems", " right, but", finish="length"), completion(LETTERS), (400, "too long")]
    server.answer = lambda _: replies.pop(0)
    assert ask(server, prefill=True, analysis_tokens=2) == pytest.approx(0.75)
    assert server.requests[1]["messages"][1]["content"] == "It seems right, but\n<score>"
    assert "too long" in ask(server, prefill=True, analysis_tokens=2).reason


def test_retry_after_is_honoured_up_to_the_longest_pause(server, monkeypatch):
    replies, pauses = [(429, "", ("Retry-After", "7")), (503, "", ("Retry-After", "9999")), verdict(0.25)], []
    monkeypatch.setattr(time, "sleep", pauses.append)
    server.answer = lambda _: replies.pop(0)
    assert ask(server) == pytest.approx(0.25) and pauses == [7, MAX_PAUSE]


def test_an_outage_costs_a_bounded_number_of_requests(server):
    server.answer = lambda _: (500, "down")
    assert all(isinstance(score, VerifierError) for score in ask(server, 100, concurrency=1))
    assert len(server.requests) == client.MAX_FAILURES * client.ATTEMPTS


@pytest.mark.parametrize("trickles", [False, True])
def test_a_reply_that_never_ends_times_out(server, trickles):
    over = threading.Event()

    def body():
        while not over.wait(0.01):
            yield " " * trickles

    server.answer = lambda _: (200, body())
    fault = ask(server, timeout=0.1)
    over.set()
    assert "no reply came" in fault.reason


def test_requests_are_concurrent_and_scores_come_back_in_order(server):
    together = threading.Barrier(4)

    def answer(prompt):
        together.wait(20)
        return verdict(int(prompt[-1]) / 10)

    server.answer = answer
    assert ask(server, 8, concurrency=4) == pytest.approx([number / 10 for number in range(8)])


def test_repeats_have_seeds_of_their_own(server):
    verifier = verifier_for(server, verifier__repeats=3, verifier__analysis_tokens=100)
    assert len({request["seed"] for request in server.requests}) == 3
    first, again, other_group = (verifier.build_queries(TRIAL_VIEW, group) for group in (0, 0, 1))
    assert first == again != other_group


def test_the_key_is_sent_and_never_repeated(server, monkeypatch):
    with pytest.raises(InputError, match="`JUDGE_KEY` is not set"):
        verifier_for(server, verifier__api_key_env="JUDGE_KEY")
    monkeypatch.setenv("JUDGE_KEY", "hunter2\n")
    server.answer = lambda _: (401, "hunter2 is no key")
    with pytest.raises(InputError, match=r"HTTP 401: \[key\] is no key"):
        verifier_for(server, verifier__api_key_env="JUDGE_KEY")
    assert [request["key"] for request in server.requests] == ["Bearer hunter2"]


def test_a_server_that_is_not_up_is_refused(server):
    with socket.socket() as closed, pytest.raises(InputError, match=r"the connection failed|no reply came"):
        closed.bind(("127.0.0.1", 0))
        verifier_for(server, verifier__url=f"http://127.0.0.1:{closed.getsockname()[1]}/v1", verifier__timeout=1.0)


def test_a_server_on_this_machine_is_reached_without_the_proxy(server, monkeypatch):
    direct = ask(server)
    for name in ("HTTP_PROXY", "http_proxy"):
        monkeypatch.setenv(name, "unusable://proxy")
    assert ask(server) == direct


@pytest.mark.parametrize(("error", "blames_url"), [("unknown field continue_final_message", False), ("no", True)])
def test_a_rejected_prefill_is_named(server, error, blames_url):
    server.answer = lambda _: (400, error)
    with pytest.raises(InputError, match=r"set `verifier\.prefill = false`") as refused:
        verifier_for(server, verifier__prefill=True)
    assert ("Check that the server is up" in str(refused.value)) == blames_url
