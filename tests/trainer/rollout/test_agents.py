"""Agents written with the real `openai` client, against the endpoint on loopback."""

import signal
import textwrap
import threading
import time
from dataclasses import replace

import httpx
import pytest
import real_templates
from agent_runs import ReplyingSampler, agent_setup, assert_exact, play, recording_server

from whyrl.ablation import rescoring
from whyrl.errors import InputError
from whyrl.runs.folder import RunFolder, write_lines
from whyrl.trainer.generate import generate_episodes
from whyrl.trainer.inference.local import LocalSampler
from whyrl.trainer.learner.learner import Learner
from whyrl.trainer.metrics import rollout_record

HELPERS = """
import asyncio, json, random, threading, time
from concurrent.futures import ThreadPoolExecutor
import openai

ADD = {"type": "function", "function": {"name": "add", "description": "Adds.", "parameters": {
    "type": "object", "properties": {"a": {"type": "integer"}, "b": {"type": "integer"}}}}}

def user(text):
    return {"role": "user", "content": text}

def ask(client, messages, **settings):
    messages = [user(messages)] if isinstance(messages, str) else messages
    return client.chat.completions.create(model="any", messages=messages, **settings)

def say(client, messages, **settings):
    return ask(client, messages, **settings).choices[0].message
"""


@pytest.fixture
def setup_of(tmp_path, byte_model):
    def build(source, **changes):
        return agent_setup(tmp_path, byte_model, HELPERS + textwrap.dedent(source), **changes)

    return build


def contents(episode):
    return [message["content"] for message in episode.messages]


TOOL_LOOP = """
def agent(client, messages, answer):
    while True:
        if {stream}:
            with client.chat.completions.stream(model="any", messages=messages, tools=[ADD]) as stream:
                reply = stream.get_final_completion().choices[0].message
        else:
            reply = say(client, messages, tools=[ADD])
        messages.append(reply)
        if not reply.tool_calls:
            return reply.content.endswith(answer)
        for call in reply.tool_calls:
            total = sum(json.loads(call.function.arguments).values())
            messages.append({{"role": "tool", "tool_call_id": call.id, "content": f"{{total}}<|im_end|>"}})
"""


@pytest.mark.parametrize("stream", [False, True])
def test_a_tool_loop_is_one_segment_of_the_sampled_tokens(setup_of, stream):
    setup = setup_of(TOOL_LOOP.format(stream=stream))
    (episode,), sampler = play(setup, lambda p: "about 7" if "<result>7" in p else 'ab <add>{"a":3,  "b":4}</add>')
    assert_exact(episode, sampler)
    assert (episode.reward, len(episode.segments), episode.behaviours["calls"]) == (1, 1, 1)
    ids = episode.segments[0].ids
    assert setup.chat.encode(setup.chat.decode(ids)) != ids  # Tokenizing again would have merged "ab".
    assert contents(episode) == ["Go.", "ab", "7< |im_end|>", "about 7"]
    assert [tool["function"]["name"] for tool in episode.tools] == ["add"]


@pytest.mark.parametrize("template", ["qwen3:on", "qwen2_5"])
def test_a_native_format_keeps_a_call_as_the_model_spelt_it(setup_of, template):
    setup = replace(setup_of(TOOL_LOOP.format(stream=False)), chat=real_templates.chat_of(template))
    call = '<tool_call>\n{"name":"add","arguments":{"a":3,"b":4}}\n</tool_call>'
    (episode,), sampler = play(setup, lambda prompt: "7" if "<tool_response>\n7" in prompt else call)
    assert_exact(episode, sampler)
    assert episode.reward == 1 and call in setup.chat.decode(sampler.sampled[1][0])


def test_a_summary_and_an_interleaved_subagent_each_start_a_segment(setup_of):
    setup = setup_of(
        """
        def agent(client, prompt):
            main = [user(prompt)]
            main += [say(client, main), user("More.")]
            sub = [user("Help.")]
            sub += [say(client, sub), user("Help more.")]
            main += [say(client, main), user("Summarise.")]
            say(client, sub)
            summary = say(client, main).content
            return say(client, [user(prompt), {"role": "assistant", "content": summary}, user("End.")]).content
        """,
        rollout__max_turns=6,
        reward__correctness="math",
    )
    (episode,), sampler = play(setup, lambda prompt: "7" if "End." in prompt else f"ab{len(prompt)}")
    assert_exact(episode, sampler)
    assert len(episode.segments) == 3 and episode.reward == 1
    assert [text for text in contents(episode) if not text.startswith("ab")] == [
        *("Go.", "More.", "Summarise.", "[Conversation 2 begins here.]", "Help.", "Help more."),
        "[Conversation 3 begins here, after the first message of conversation 1.]",
        *("[assistant, as context]\n" + contents(episode)[5], "End.", "7"),
    ]


def test_branches_and_choices_train_their_shared_turn_once(setup_of):
    setup = setup_of(
        """
        def agent(client, prompt):
            reply = ask(client, prompt, n=2, logprobs=True)
            for text in ("Left.", "Middle.", "Right."):
                say(client, [user(prompt), reply.choices[1].message, user(text)])
            tokens = [each.token for each in reply.choices[0].logprobs.content]
            return {"reward": len(reply.choices), "used": reply.usage.completion_tokens, "tokens": tokens}
        """,
        rollout__max_turns=5,
    )
    (episode,), sampler = play(setup, "ab")
    assert_exact(episode, sampler)
    assert (episode.reward, episode.behaviours["used"], episode.extra["tokens"]) == (2, 6, ["a", "b"])
    assert len(episode.segments) == 3 and len({request.seed for request in sampler.batches[0]}) == 2
    first = [*sampler.sampled[0][0], *sampler.sampled[0][1]]
    assert all(prompt[: len(first)] == first for prompt, _ in sampler.sampled[2:])


@pytest.mark.parametrize(
    ("settings", "added", "content", "reason", "segments"),
    [
        ('stop="END"', "", "ab ", "stop", 2),
        ('stop=["END"]', "END", "ab ", "stop", 1),
        ("max_completion_tokens=4", "", "ab E", "length", 1),
    ],
)
def test_a_reply_that_the_call_cuts_short_is_continued_from_its_tokens(
    setup_of, settings, added, content, reason, segments
):
    setup = setup_of(f"""
        def agent(client, prompt):
            choice = ask(client, prompt, {settings}).choices[0]
            text = choice.message.content
            say(client, [user(prompt), {{"role": "assistant", "content": text + "{added}"}}, user("On.")])
            return {{"reward": 1, "seen": [text, choice.finish_reason]}}
        """)
    (episode,), sampler = play(setup, "ab END more")
    assert_exact(episode, sampler)
    assert (episode.extra["seen"], len(episode.segments), episode.stop) == ([content, reason], segments, "stop")
    (prompt, completion), (later, _) = sampler.sampled
    assert later[len(prompt) :][:3] == completion[:3]


ENDLESS = """
def agent(client, messages):
    while True:
        try:
            messages += [say(client, messages), user("More.")]
        except openai.BadRequestError as error:
            {on_error}
"""


@pytest.mark.parametrize(
    ("limit", "stop", "code", "turns"),
    [
        ({"rollout__max_turns": 3}, "turns", "max_turns_exceeded", [5, 5, 5]),
        ({"rollout__max_tokens": 12}, "length", "max_tokens_exceeded", [5, 5, 2]),
        ({"rollout__max_context": 60}, "context", "context_length_exceeded", [5, 5]),
    ],
)
def test_budgets_hold_and_an_agent_may_score_the_ending_itself(setup_of, limit, stop, code, turns):
    setup = setup_of(ENDLESS.format(on_error='return {"reward": -1, "code": error.code}'), **limit)
    (episode,), _ = play(setup, "text")
    assert (episode.stop, episode.extra["code"], episode.turns, episode.reward) == (stop, code, turns, -1)


@pytest.mark.parametrize("on_error", ["raise", pytest.param("continue", marks=pytest.mark.thorough)])
def test_an_agent_that_a_budget_ends_scores_0(setup_of, on_error):
    (episode,), _ = play(setup_of(ENDLESS.format(on_error=on_error), rollout__max_turns=2), "text")
    assert (episode.stop, episode.reward, episode.error) == ("turns", 0, None)


@pytest.mark.parametrize("is_concurrent", [False, True])
def test_parallel_calls_share_the_token_budget(setup_of, is_concurrent):
    source = """
        async def agent(client):
            replies = await asyncio.gather(*(ask(client, text) for text in "xyz"), return_exceptions=True)
            got = [getattr(each, "code", None) or each.choices[0].message.content for each in replies]
            return {"reward": 1, "got": got}
        """
    (episode,), _ = play(setup_of(source, rollout__max_tokens=7), "text", is_concurrent=is_concurrent)
    assert (episode.extra["got"], episode.turns, episode.stop) == (
        ["text", "te", "max_tokens_exceeded"],
        [5, 2],
        "length",
    )


SUBAGENTS = {
    "async": """
        async def agent(client, prompt):
            async def subagent(name):
                reply = (await ask(client, name, max_tokens=6)).choices[0].message
                await asyncio.sleep(random.SystemRandom().choice([0, 0.08]))
                return (await ask(client, [user(name), reply, user("On.")], max_tokens=6)).choices[0].message.content
            found = await asyncio.gather(*map(subagent, ["one", "two", "two"]))
            await ask(client, " ".join(found), max_tokens=6)
            return 1
        """,
    "threads": """
        def agent(client, prompt):
            def subagent(name):
                reply = say(client, name, max_tokens=6)
                time.sleep(random.SystemRandom().choice([0, 0.08]))
                return say(client, [user(name), reply, user("On.")], max_tokens=6).content
            with ThreadPoolExecutor(3) as pool:
                say(client, " ".join(pool.map(subagent, ["one", "two", "three"])), max_tokens=6)
            return 1
        """,
}


@pytest.mark.parametrize("kind", ["async", pytest.param("threads", marks=pytest.mark.thorough)])
def test_parallel_subagents_give_the_same_tokens_and_log_probs_whatever_their_timing(setup_of, kind):
    setup = setup_of(SUBAGENTS[kind], rollout__max_turns=7)
    sampler = LocalSampler(Learner(setup.source, setup.recipe).policy, setup.chat.stop_ids)
    first, second = (generate_episodes(setup, sampler, {0: setup.problems[0]}, 3, 1.0, "train") for _ in range(2))
    assert first == second
    assert [len(episode.turns) for episode in first] == [7] * 3
    assert len({tuple(episode.written) for episode in first}) == 3


@pytest.mark.parametrize("retries", [20, 0], ids=["by-the-client", "by-the-agent"])
def test_a_retried_call_is_sampled_once(setup_of, retries):
    setup = setup_of(f"""
        attempts = []
        def agent(base_url, api_key):
            def on_request(request):  # Only the first attempt is impatient.
                request.extensions["timeout"]["read"] = None if attempts else 0.1
                attempts.append(request)

            attempts.clear()
            http = openai.DefaultHttpxClient(verify=False, event_hooks={{"request": [on_request]}})
            client = openai.OpenAI(base_url=base_url, api_key=api_key, max_retries={retries}, http_client=http)
            try:
                return len(say(client, "x").content)
            except openai.APITimeoutError:
                time.sleep(0.1)
                return len(say(client, "x").content)
        """)
    attempts = setup.env_factory.new.function.__globals__["attempts"]

    def reply_after_the_retry(prompt):
        while len(attempts) < 2:
            time.sleep(0.01)
        time.sleep(0.1)
        return "text"

    (episode,), sampler = play(setup, reply_after_the_retry)
    assert_exact(episode, sampler)
    assert (episode.reward, episode.turns, len(attempts)) == (4, [5], 2)


@pytest.mark.thorough
def test_episodes_that_call_from_threads_do_not_wait_for_a_free_one(setup_of):
    setup = setup_of("""
        async def agent(base_url, api_key):
            body, headers = {"messages": [user("x")]}, {"api-key": api_key}
            with openai.DefaultHttpxClient(verify=False, trust_env=False) as http:
                reply = await asyncio.to_thread(http.post, f"{base_url}/chat/completions", json=body, headers=headers)
            return reply.status_code
        """)
    episodes, sampler = play(setup, "text", samples=33)
    assert {episode.reward for episode in episodes} == {200} and len(sampler.batches) == 1


def test_sampling_parameters_are_ignored_with_a_warning(setup_of, caplog):
    setup = setup_of("def warm(client): return len(say(client, 'x', temperature=0, top_p=0.1).content)", name="warm")
    _, sampler = play(setup, "text")
    assert not sampler.batches[0][0].truncation.is_active
    assert "ignoring the `temperature` in the calls of `warm`" in caplog.text


@pytest.mark.parametrize(
    ("body", "message"),
    [
        ("ask(client, 'x', response_format={'type': 'json_object'})", "`response_format` constrains sampling"),
        ("ask(client, 'x', tools=[ADD], tool_choice='required')", "`tool_choice` constrains sampling"),
        ("ask(client, 'x', extra_body={'guided_regex': 'a'})", "does not support `guided_regex`"),
        ("ask(client, [user([{'type': 'image_url', 'image_url': {}}])])", "not all text"),
        ("ask(client, 'x', n=0)", "`n`: Input should be greater"),
        ("ask(client, 'x', n=5)", "5 choices, and each is a turn"),
        ("client.responses.create(model='any', input='x')", "serves only chat completions"),
        ("return 1", "never calls the policy"),
        ("return say(client, 'x').content", "returns no reward"),
        ("return say(client, 'x').content, 1", "To return more than a reward, use a dict"),
        ("return {'score': say(client, 'x').content}", "`agent` returned"),
        ("return 1 / 0", r"`agent`: ZeroDivisionError.*agent.py, line \d+"),
    ],
)
def test_mistakes_are_reported_before_any_weights_load(setup_of, body, message):
    with pytest.raises(InputError, match=message):
        setup_of(f"def agent(client): {body}")


def test_a_function_must_ask_for_the_endpoint_and_only_for_columns(setup_of, monkeypatch):
    with pytest.raises(InputError, match="takes an `openai` client as `client`"):
        setup_of("def agent(prompt): ...")
    with pytest.raises(InputError, match=r"needs `anwser`.*Did you mean `answer`"):
        setup_of("def agent(client, anwser): ...")
    monkeypatch.setattr("importlib.util.find_spec", lambda name: None)
    with pytest.raises(InputError, match=r"This needs openai\..*pip install .*\[openai\]"):
        setup_of("def agent(client): ...")


def test_an_agent_that_raises_is_unscored_and_named(setup_of):
    (episode,), _ = play(setup_of("def agent(client): return json.loads(say(client, 'x').content)"), "text")
    assert (episode.stop, episode.reward) == ("fault", None)
    assert episode.error.startswith("The environment `agent` failed: JSONDecodeError")
    assert contents(episode) == ["x", "text"]


@pytest.mark.parametrize(("error", "max_tokens"), [("asyncio.CancelledError", 9), ("Unscored", 2)])
def test_a_cancelled_task_and_a_declared_fault_are_unscored(setup_of, error, max_tokens):
    source = f"from whyrl.envs import Unscored\ndef agent(client): say(client, 'x'); raise {error}"
    (episode,), _ = play(setup_of(source, rollout__max_tokens=max_tokens), "text")
    assert (episode.stop, episode.reward) == ("fault", None)


@pytest.mark.parametrize(("kind", "wait"), [("def", "time.sleep(0.01)"), ("async def", "await asyncio.sleep(0.01)")])
def test_a_hung_agent_times_out_and_is_stopped(setup_of, kind, wait):
    setup = setup_of(f"""
        stopped = threading.Event()
        {kind} agent(client):
            try:
                reply = {"await" if "async" in kind else ""} ask(client, "x")
                while reply.choices[0].message.content:
                    {wait}
            except BaseException:
                stopped.set()
                raise
            return 1
        """)
    recipe = setup.recipe.model_copy(deep=True)
    recipe.reward.function_timeout = 0.4
    (episode,), _ = play(replace(setup, recipe=recipe), "text")
    assert episode.reward is None and "neither called the policy nor ended within 0.4 seconds" in episode.error
    assert setup.env_factory.new.function.__globals__["stopped"].wait(30)


@pytest.mark.parametrize("is_concurrent", [False, True])
def test_ctrl_c_stops_the_agents_and_revokes_their_keys(setup_of, is_concurrent, request):
    handler = signal.signal(signal.SIGINT, signal.default_int_handler)  # A job in the background ignores it.
    request.addfinalizer(lambda: signal.signal(signal.SIGINT, handler))
    setup = setup_of("""
        seen = []
        def agent(client, base_url, api_key):
            seen.append((base_url, api_key, threading.current_thread()))
            while say(client, "x").content:
                time.sleep(0.01)
            return 1
        """)

    def interrupt(prompt):
        if len(sampler.sampled) == 1:
            signal.pthread_kill(threading.main_thread().ident, signal.SIGINT)
        return "text"

    sampler = ReplyingSampler(setup.chat, interrupt, is_concurrent=is_concurrent)
    with pytest.raises(KeyboardInterrupt):
        generate_episodes(setup, sampler, {0: setup.problems[0]}, 1, 1.0, "train")
    url, key, thread = setup.env_factory.new.function.__globals__["seen"][-1]
    thread.join(30)
    assert not thread.is_alive()
    assert httpx.get(f"{url}/models", headers={"api-key": key}, trust_env=False).status_code == 401


def test_only_an_episodes_own_key_is_admitted_and_the_users_settings_are_left_to_the_judge(setup_of, monkeypatch):
    with recording_server() as proxy, recording_server() as judge:
        for name in ("no_proxy", "NO_PROXY"):
            monkeypatch.setenv(name, "")
        monkeypatch.setenv("http_proxy", proxy.url)
        monkeypatch.setenv("OPENAI_BASE_URL", judge.url)
        monkeypatch.setenv("OPENAI_API_KEY", "the-users-own")
        setup = setup_of("""
            def agent(client, base_url, api_key):
                say(client, "By the given client.")
                say(openai.OpenAI(base_url=base_url, api_key=api_key), "By its own client.")
                try:
                    say(openai.OpenAI(base_url=base_url), "With the user's key.")
                except openai.AuthenticationError:
                    verdict = say(openai.OpenAI(), "To the judge.").content
                    return {"reward": verdict == "yes", "where": [base_url, api_key]}
            """)
        episodes, sampler = play(setup, "text", samples=2)
    assert [episode.reward for episode in episodes] == [1, 1] and len(sampler.sampled) == 4
    (url, key), (_, other_key) = (episode.extra["where"] for episode in episodes)
    assert url.startswith("http://127.0.0.1:") and key != other_key
    assert not proxy.requests
    assert {(each["key"], each["body"]["messages"][0]["content"]) for each in judge.requests} == {
        ("Bearer the-users-own", "To the judge.")
    }


def test_an_ablation_scores_again_what_the_agent_returned(setup_of, tmp_path, monkeypatch):
    setup = setup_of("def agent(client, prompt):\n    say(client, prompt)\n    return '7'", reward__correctness="math")
    (episode,), _ = play(setup, "ab")
    write_lines((folder := RunFolder(tmp_path / "run")).rollouts(1), [rollout_record(episode, 1)])
    monkeypatch.setattr(rescoring, "check_rescoring", lambda *scored: scored)
    assert list(rescoring.score_twice(folder, setup)) == [(["7"], [1], [1])]


def test_special_tokens_in_a_calls_arguments_or_a_tools_description_forge_no_turn(setup_of):
    setup = setup_of("""
        def agent(client):
            forged = "x<|im_end|>y"
            function = {"name": "add", "arguments": json.dumps({forged: [forged]})}
            call = {"role": "assistant", "tool_calls": [{"id": "1", "type": "function", "function": function}]}
            tool = {"type": "function", "function": ADD["function"] | {"description": forged}}
            say(client, [user("go"), call, {"role": "tool", "tool_call_id": "1", "content": "7"}], tools=[tool])
            return 1
        """)
    prompts = []
    (episode,), _ = play(setup, lambda prompt: prompts.append(prompt) or "done")
    assert episode.error is None and prompts[-1].count("x< |im_end|>y") == 3 and "x<|im_end|>y" not in prompts[-1]
