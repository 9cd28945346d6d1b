"""With a sampler that takes requests from many threads, each episode runs on its own."""

import random
import threading
from concurrent.futures import CancelledError
from dataclasses import replace

import pytest
import scripted

from whyrl.envs import Environment, Problem
from whyrl.errors import InputError
from whyrl.trainer.inference.sampler import Completion
from whyrl.trainer.rollout.runner import EpisodeRunner
from whyrl.trainer.rollout.scheduling import run_episodes

TURNS, DEADLINE = 3, 30


class Server:
    """Each reply is a number that depends only on the request's seed."""

    version, is_concurrent = 0, True

    def __init__(self, chat):
        self.digits, self.end = [chat.encode(str(digit)) for digit in range(10)], chat.tokenizer.eos_token_id

    def sample(self, requests, max_tokens, temperature):
        replies = [[*random.Random(request.seed).choice(self.digits), self.end] for request in requests]
        return [Completion(ids, [-1.0] * len(ids), 0.0, True) for ids in replies]


@pytest.fixture(scope="module")
def setup(byte_model):
    return scripted.setup_for(byte_model, task__train="builtin:sums")


def run(setup, on_turn=lambda id: None, on_close=lambda id: None, sampler=None, episodes=8, **limits):
    class Echo(Environment):
        def respond(self, messages):
            on_turn(self.problem.id)
            return messages[-1]["content"] + "!"

        def reward(self, messages):
            return float(messages[1]["content"])

        def close(self):
            on_close(self.problem.id)

    rollout = setup.recipe.rollout.model_copy(update={"max_turns": TURNS} | limits)
    config = replace(
        setup.episode_config, new_environment=Echo, limits=rollout, multi_turn=True, environment_scores=True
    )
    runners = [EpisodeRunner(config, Problem(str(n), "go", None), n, (0, n)) for n in range(episodes)]
    run_episodes(runners, config, sampler or Server(setup.chat), 1.0)
    return [runner.episode for runner in runners]


def test_a_slow_tool_holds_up_no_other_episode_and_changes_no_result(setup):
    closed, others_ended = [], threading.Event()

    def close(id):
        closed.append(id)
        if len(closed) == 7:
            others_ended.set()

    episodes = run(setup, lambda id: id == "0" and others_ended.wait(DEADLINE), close, concurrency=2)
    assert closed == [*"1234567", "0"]  # The other seven went through the one free place, one after another.
    (lockstep := Server(setup.chat)).is_concurrent = False
    assert episodes == run(setup, sampler=lockstep)
    assert {(each.stop, len(each.turns)) for each in episodes} == {("turns", TURNS)}


def test_no_more_environments_work_at_once_than_the_limit(setup):
    pair, working, most = threading.Barrier(2, timeout=DEADLINE), [], []

    def turn(id):
        working.append(id)
        most.append(len(working))
        if len(most) <= 2:
            pair.wait()
        working.remove(id)

    assert not any(each.error for each in run(setup, turn, tool_concurrency=2, episodes=16))
    assert max(most) == 2


@pytest.mark.parametrize("error", [InputError, CancelledError])
def test_a_failure_of_the_sampler_starts_no_more_episodes_and_closes_those_that_began(setup, error):
    class Failing(Server):
        def sample(self, *_):
            raise error

    closed = []
    with pytest.raises(error):
        run(setup, on_close=closed.append, sampler=Failing(setup.chat), concurrency=2, episodes=50)
    assert 1 <= len(closed) == len(set(closed)) <= 2
