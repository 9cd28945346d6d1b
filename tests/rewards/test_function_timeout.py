import asyncio
import re
import signal
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

from whyrl.errors import PreflightFailed
from whyrl.recipe.sections import RewardConfig
from whyrl.rewards.functions import reward_function
from whyrl.rewards.scoring import Scorer

SECONDS = 0.2
NEVER = threading.Event()


def waits():
    NEVER.wait()


def backtracks():
    re.match(r"(a+)+$", "a" * 80 + "b")


def retries():
    while True:
        try:
            time.sleep(60)
        except Exception:
            continue


def uses_the_alarm():
    previous = signal.signal(signal.SIGALRM, lambda *_: None)
    signal.signal(signal.SIGALRM, previous)
    NEVER.wait()


def scores(function, *completions):
    scorer = Scorer(reward_function("judge", function, SECONDS), [], RewardConfig())
    count = len(completions)
    return scorer.score(["?"] * count, completions, [[]] * count, ["1"] * count, {})


def hanging_on_bad(hang):
    def judge(completions):
        if "bad" in completions:
            hang()
        return [1.0] * len(completions)

    return judge


@pytest.mark.parametrize("hang", [waits, backtracks, retries, uses_the_alarm])
def test_only_the_completion_on_which_a_function_hangs_is_unscored(hang):
    good, bad = scores(hanging_on_bad(hang), "good", "bad")
    assert (good.reward, bad.reward) == (1, None)
    assert bad.error.startswith(f"judge: no result after 0.2 seconds ({__file__}, line ")


def test_the_deadline_holds_off_the_main_thread():
    with ThreadPoolExecutor(1) as pool:
        good, bad = pool.submit(scores, hanging_on_bad(waits), "good", "bad").result()
    assert (good.reward, bad.reward) == (1, None)


def test_the_deadline_holds_for_an_async_function_in_verls_signature():
    async def compute_score(solution_str):
        await asyncio.sleep(600 * (solution_str == "bad"))
        return 1

    assert [score.reward for score in scores(compute_score, "bad", "good")] == [None, 1]


def test_a_function_that_hangs_on_everything_stops_the_run():
    with pytest.raises(PreflightFailed, match=r"`judge` hangs: 4 calls in a row .* line \d+.*reward.function_timeout"):
        scores(hanging_on_bad(waits), *["bad"] * 50)


def test_the_numbers_beside_a_score_are_logged():
    def compute_score(solution_str):
        return {"score": 1 if solution_str == "good" else -1, "acc": solution_str == "good", "pred": "x"}

    scorer = Scorer(reward_function("judge", compute_score), [], RewardConfig())
    scorer.score(["?"] * 4, ["good", "good", "good", "bad"], [[]] * 4, ["1"] * 4, {})
    assert scorer.pop_metrics() == {"acc": 0.75}
