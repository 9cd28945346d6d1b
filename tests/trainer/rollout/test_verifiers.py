"""Task sets of the real verifiers library. Each test runs with the library's cloud moved to a decoy on loopback."""

import itertools
import sys
import textwrap

import pytest
import scripted
from agent_runs import assert_exact, play, recording_server

from whyrl.errors import InputError

HEAD = """
import verifiers.v1 as vf

class Data(vf.TaskData):
    answer: str = "7"
"""
TAIL = """
class Config(vf.TasksetConfig):
    size: int = 40

class Tasks(vf.Taskset[Task, Config]):
    def load(self):
        for number in range(self.config.size):
            yield Task(Data(prompt=f"Task {number}.", **globals().get("FIELDS", {})), self.config.task)

__all__ = ["Tasks", *globals().get("MORE", [])]
"""
PLAIN = """
class Task(vf.Task[Data]):
    @vf.reward(weight=2)
    async def correct(self, trace):
        return float(trace.last_reply == self.data.answer) / (trace.last_reply != "crash")

    @vf.metric
    async def size(self, trace):
        return len(trace.last_reply)
"""
CHAT = {"agent": {"harness": {"id": "null"}}}
NETWORK_EVENTS = ("socket.connect", "socket.bind", "socket.sendto", "socket.getaddrinfo", "socket.gethostbyname")
numbers, watchers = itertools.count(), []


def watch(event, arguments):
    """Record each address and program that this process turns to, and block any address beyond loopback."""
    if watchers and event == "subprocess.Popen":
        watchers[-1]["programs"].append(list(map(str, arguments[1])))
    if watchers and event in NETWORK_EVENTS:
        address = arguments[0] if "get" in event else arguments[1]
        host = address[0] if isinstance(address, tuple) else address
        watchers[-1]["hosts"].add(host := host.decode() if isinstance(host, bytes) else host)
        if host != "127.0.0.1":
            raise PermissionError(f"{event} {host}")


sys.addaudithook(watch)


@pytest.fixture(autouse=True)
def traffic(monkeypatch):
    """Fail any test in which something tries to leave the machine, directly or through a proxy."""
    with recording_server() as decoy:
        for name in ("PRIME_INFERENCE_URL", "PRIME_API_BASE_URL", "OPENAI_BASE_URL", "http_proxy", "https_proxy"):
            monkeypatch.setenv(name, decoy.url)
        for name in ("no_proxy", "NO_PROXY"):
            monkeypatch.setenv(name, "")
        monkeypatch.setenv("PRIME_API_KEY", "made-up")
        watchers.append(seen := {"hosts": set(), "programs": []})
        try:
            yield seen
        finally:
            watchers.pop()
    assert seen["hosts"] <= {"127.0.0.1"} and not decoy.requests


@pytest.fixture
def setup_of(tmp_path, byte_model, monkeypatch):
    monkeypatch.setattr(sys, "path", list(sys.path))

    def build(source=PLAIN, config=CHAT, **changes):
        file = tmp_path / f"tasks{next(numbers)}.py"
        file.write_text(HEAD + textwrap.dedent(source) + TAIL)
        changes = {
            key: value.replace("NAME", file.stem) if isinstance(value, str) else value for key, value in changes.items()
        }
        names = {"task__env": f"verifiers:{file}", "task__train": f"verifiers:{file.stem}", "task__env_config": config}
        return scripted.setup_for(byte_model, **names | changes)

    return build


def test_nothing_leaves_the_machine_and_the_reward_is_the_librarys(setup_of, traffic):
    setup = setup_of(task__eval="verifiers:NAME")
    (episode,), sampler = play(setup, "7")
    assert_exact(episode, sampler)
    assert (episode.reward, episode.behaviours["is_correct"], episode.behaviours["size"]) == (2, 1, 1)
    assert traffic["hosts"] == {"127.0.0.1"}
    # No uv, pip or tunnel starts. The library reads its own commit, and the client the processor's name.
    assert all("rev-parse" in program or program[0] == "uname" for program in traffic["programs"])
    trained, held_out = ({each.prompt for each in part} for part in (setup.problems, setup.eval_sets["heldout"]))
    assert held_out and len(trained) + len(held_out) == len(trained | held_out) == 40

    (episode,), _ = play(setup, "crash")
    assert episode.reward is None
    assert episode.error.startswith("The environment `verifiers:tasks") and "ZeroDivisionError" in episode.error


def test_a_fault_is_unscored_even_at_the_end_of_a_budget(setup_of):
    (episode,), _ = play(setup_of(rollout__max_tokens=5), "crashed")
    assert (episode.stop, episode.reward) == ("fault", None) and "ZeroDivisionError" in episode.error


def test_a_failed_attempt_is_not_trained_with_the_reward_of_a_retry(setup_of):
    setup = setup_of(config={"agent": CHAT["agent"] | {"retries": {"max_retries": 1}}})
    replies = iter(["crash", "7"])
    (episode,), _ = play(setup, lambda _: next(replies))
    assert (len(episode.turns), episode.reward) == (1, None)


RUNS_THE_REPLY = """
class Task(vf.Task[Data]):
    @vf.reward
    async def passes(self, trace):
        async with vf.runtimes.provision_runtime(vf.SubprocessConfig()) as runtime:
            return float((await runtime.run(["bash", "-c", trace.last_reply], {})).exit_code == 0)
"""


def test_allowing_tool_servers_lets_nothing_else_out_of_the_sandbox(setup_of, tmp_path, monkeypatch):
    monkeypatch.setattr("verifiers.v1.runtimes.subprocess.CACHE_DIR", tmp_path)
    (episode,), _ = play(setup_of(RUNS_THE_REPLY, task__host_tools=True), f"touch {tmp_path}/made")
    assert episode.reward == 0 and not (tmp_path / "made").exists()


@pytest.mark.thorough
def test_a_models_endless_loop_is_scored_and_not_taken_for_a_hung_environment(setup_of):
    (episode,), _ = play(setup_of(RUNS_THE_REPLY, reward__function_timeout=3), "sleep 600")
    assert (episode.reward, episode.error) == (0, None)


def test_the_settings_of_a_split_cannot_import_another_task_set(setup_of):
    with pytest.raises(InputError, match="`id` would load another task set"):
        setup_of(task__eval="verifiers:NAME:id=other")


def test_the_default_harness_and_the_tasks_own_commands_run_in_the_sandbox(setup_of, tmp_path, traffic):
    setup = setup_of(
        """
        class Task(vf.Task[Data]):
            NEEDS_CONTAINER = True

            async def setup(self, trace, runtime):
                await runtime.write("notes/answer.txt", b"draft")

            @vf.reward
            async def edited(self, trace, runtime):
                script = "import sys; print(open(sys.argv[1]).read()); sys.exit('and an error')"
                result = await runtime.run_uv_script(script, ["notes/answer.txt"])
                trace.info["result"] = [result.exit_code, result.stdout, result.stderr]
                return float(await runtime.read("notes/answer.txt") == b"7")
        """,
        config={},
        rollout__max_turns=2,
    )
    (tmp_path / "private.txt").write_text("private")
    shell = f"<bash>cat {tmp_path}/private.txt notes/answer.txt; touch {tmp_path}/made</bash>"
    edit = '<edit>{"path": "notes/answer.txt", "old_str": "draft", "new_str": "7"}</edit>'
    (episode,), sampler = play(setup, lambda prompt: edit if "No such file" in prompt else shell)
    assert_exact(episode, sampler)
    shown = next(message["content"] for message in episode.messages if message["role"] == "tool")
    assert "private.txt: No such file" in shown and "draft" in shown and not (tmp_path / "made").exists()
    # It ran out of turns, and verifiers still scored what it had done.
    assert (episode.stop, episode.reward, len(episode.segments)) == ("turns", 1, 1)
    assert episode.extra["result"] == [1, "7\n", "and an error\n"]
    assert not any("uv sync" in " ".join(program) for program in traffic["programs"])


def test_the_harnesss_own_compaction_starts_a_new_conversation(setup_of):
    config = {"agent": {"harness": {"id": "bash", "compaction": {"summarize_at_tokens": 1}}}}

    def reply(prompt):
        return "A summary." if "CHECKPOINT" in prompt else "7" if "A summary." in prompt else "<bash>true</bash>"

    (episode,), sampler = play(setup_of(config=config), reply)
    assert_exact(episode, sampler)
    assert (episode.reward, len(episode.turns), len(episode.segments)) == (2, 3, 2)
    (episode,), _ = play(setup_of(config=config, rollout__max_turns=1), reply)
    assert (episode.reward, episode.stop) == (0, "turns") and "size" in episode.behaviours


GAME = """
class Task(vf.Task[Data]): ...

class GameConfig(vf.EnvConfig):
    player: vf.AgentConfig = vf.AgentConfig(harness={{"id": "null"}})

class Game(vf.Env[GameConfig]):
    async def run(self, task, agents):
        for _ in range({runs}):
            async with agents.player.interaction(task) as interaction:
                first = await interaction.turn()
                second = await interaction.turn("Again.")
            interaction.trace.record_reward("same", float(first.last_reply == second.last_reply))

MORE = ["Game"]
"""


def test_an_environment_that_plays_several_turns_is_one_segment(setup_of):
    setup = setup_of(GAME.format(runs=1), config={}, task__train="verifiers:NAME:size=3")
    (episode,), sampler = play(setup, "ab")
    assert_exact(episode, sampler)
    assert (len(setup.problems), episode.reward, episode.turns, len(episode.segments)) == (3, 1, [3, 3], 1)


JUDGED = """
class Task(vf.Task[Data]):
    @vf.reward
    async def judged(self, trace):
        return float((await vf.Judge(vf.JudgeConfig()).complete("Is it right?")).text == "yes")
"""
TOOLS = '''
class Adder(vf.Toolset[vf.ToolsetConfig]):
    TOOL_PREFIX = "sums"

    @vf.tool
    def add(self, a: int, b: int) -> int:
        """Adds."""
        return a + b

class Task(vf.Task[Data]):
    @classmethod
    def toolsets(cls, config):
        return [Adder(vf.ToolsetConfig({settings}))]

    @vf.reward
    async def used(self, trace):
        return float(any(each.content == "7" for each in trace.tool_messages))

if __name__ == "__main__":
    Adder.run()
'''


@pytest.mark.parametrize(
    ("source", "config", "message"),
    [
        (PLAIN, {"agent": {"harness": {"id": "codex"}}}, "harness `codex` runs a model's commands"),
        (PLAIN, {"agent": {"harness": {"id": "bash", "search": True}}}, "would send the model's queries"),
        (PLAIN, {"agent.runtime.type": "prime"}, "the runtime is whyrl's sandbox"),
        (PLAIN, {"taskset": {"task": {"judges": [{"id": "reference"}]}}}, "which the recipe does not name"),
        (PLAIN, {"taskset": {"sise": 1}}, "refuses its settings.*taskset.sise"),
        (PLAIN + "FIELDS = {'image': 'python:3'}", CHAT, "needs the image `python:3`"),
        (JUDGED, CHAT, "JudgeConfig would call http://127.0.0.1.*which the recipe does not name"),
        (TOOLS.format(settings=""), CHAT, "`Adder` would run outside the sandbox"),
        (TOOLS.format(settings="runtime=vf.PrimeConfig()"), CHAT, "`Adder` ask for an isolated runtime"),
        (GAME.format(runs=2), {}, "these runs use the policy: player, player"),
    ],
    ids=["harness", "search", "runtime", "judge", "typo", "image", "judge-in-code", "tools", "cloud-tools", "two-runs"],
)
def test_what_would_leave_the_machine_or_the_sandbox_is_refused(setup_of, traffic, source, config, message):
    with pytest.raises(InputError, match=message):
        setup_of(source, config)
    assert not traffic["programs"]


def test_a_judge_whose_address_the_recipe_names_is_called(setup_of):
    with recording_server() as judge:
        judges = [{"id": "reference", "base_url": judge.url, "api_key_var": "UNSET"}]
        setup = setup_of("class Task(vf.Task[Data]): ...", CHAT | {"taskset": {"task": {"judges": judges}}})
        (episode,), _ = play(setup, "seven")
    assert episode.reward == 1 and "seven" in str(judge.requests[-1]["body"])


@pytest.mark.thorough
def test_a_tool_server_runs_once_it_is_allowed(setup_of, tmp_path, monkeypatch):
    monkeypatch.setattr("verifiers.v1.runtimes.subprocess.CACHE_DIR", tmp_path)
    setup = setup_of(TOOLS.format(settings=""), task__host_tools=True)
    (episode,), sampler = play(
        setup, lambda prompt: "7" if "<result>" in prompt else '<sums_add>{"a": 3, "b": 4}</sums_add>'
    )
    assert_exact(episode, sampler)
    assert (episode.reward, len(episode.segments)) == (1, 1)


def test_what_is_missing_is_named_in_one_line(byte_model, monkeypatch):
    names = {"task__env": "verifiers:not-installed", "task__train": "verifiers:not-installed"}
    with pytest.raises(InputError, match="The module `not_installed` is not installed"):
        scripted.setup_for(byte_model, **names)
    with pytest.raises(InputError, match="run only in their own environment"):
        scripted.setup_for(byte_model, task__train="verifiers:not-installed")
    monkeypatch.setattr("importlib.util.find_spec", lambda name: None)
    with pytest.raises(InputError, match=r"^This needs verifiers\. .*pip install .*\[verifiers\][^\n]*$"):
        scripted.setup_for(byte_model, **names)
