"""Classes in TRL's environment protocol, under whyrl and under TRL's own trainer."""

import gc
import random

import pytest
import real_templates
import tiny
from agent_runs import ReplyingSampler, agent_setup, play
from datasets import Dataset
from trl import GRPOConfig, GRPOTrainer

from whyrl.errors import InputError
from whyrl.files.user_code import load_object
from whyrl.trainer.generate import compute_rewards, generate_episodes
from whyrl.trainer.inference.sampler import Request

BANK = '''
import asyncio

seen = []


class Bank:
    @property
    def broken(self):
        raise RuntimeError("A property is not a tool.")

    def reset(self, prompt, goal, **others):
        self.balance, self.goal, self.loop = 0, goal, None
        return f" Reach {goal}."

    def deposit(self, amount: int, account: str = "main") -> dict:
        """Pays money in.

        Args:
            amount: How much,
                in whole pounds.
            account: Where to. (choices: ["main", "savings"])

        Returns:
            The balance.
        """
        if amount < 0:
            raise ValueError("That is negative.")
        self.balance += amount
        return {"balance": self.balance, "ok": True}

    async def audit(self) -> str:
        """Checks the books."""
        self.loop = self.loop or asyncio.get_running_loop()
        return f"Same loop: {self.loop is asyncio.get_running_loop()}"

    def _hidden(self): ...

    async def get_reward(self):
        return self.balance / self.goal


def thrift(prompts, completions, environments, **kwargs):
    seen.append((prompts[0], [(each["role"], each["content"]) for each in completions[0]]))
    return [-each.balance / 100 for each in environments]
'''
CALLS = [("deposit", '{"amount": 3}'), ("deposit", '{"amount": -1}'), ("audit", "{}"), ("audit", "{}")]
ROW = {"prompt": [{"role": "user", "content": "Save."}], "goal": 4}


def next_turn(prompt):
    turns = [f'<tool_call>\n{{"name": "{name}", "arguments": {given}}}\n</tool_call>' for name, given in CALLS]
    return [*turns, "Done."][prompt.count("<|im_start|>assistant") - 1]


def test_one_class_gives_the_same_tokens_and_rewards_under_trl_and_whyrl(tmp_path, monkeypatch):
    monkeypatch.setenv("TRL_EXPERIMENTAL_SILENCE", "1")
    tokenizer = real_templates.chat_for((real_templates.FOLDER / "qwen2_5.jinja").read_text()).tokenizer
    ends = {"eos_token_id": tokenizer.eos_token_id, "pad_token_id": tokenizer.eos_token_id, "bos_token_id": None}
    model = tiny.save_model(tmp_path / "model", vocab_size=len(tokenizer), max_position_embeddings=8192, **ends)
    tokenizer.save_pretrained(model)
    rewards = {"reward__auxiliary": [f"{tmp_path}/agent.py:thrift"], "reward__combine": "sum"}
    setup = agent_setup(tmp_path, model, BANK, "Bank", [ROW], rollout__max_turns=5, **rewards)
    (episode,), sampler = play(setup, next_turn)

    bank, thrift, seen = (load_object(f"{tmp_path}/agent.py:{name}", "")[1] for name in ("Bank", "thrift", "seen"))
    sizes = {"per_device_train_batch_size": 2, "num_generations": 2, "max_completion_length": 2000}
    config = GRPOConfig(str(tmp_path / "trl"), use_cpu=True, bf16=False, report_to=[], **sizes)
    trainer = GRPOTrainer(str(model), [thrift], config, Dataset.from_list([ROW] * 2), environment_factory=bank)

    def generate(prompts, *arguments, **options):
        return [sampler.complete(Request(prompt, 0)).ids for prompt in prompts], None, None

    trainer._generate_single_turn = generate
    trainer.model.train()
    batch = trainer._generate_and_score_completions([ROW] * 2)

    (segment,) = episode.segments
    prompt, completion = batch["prompt_ids"][0].tolist(), batch["completion_ids"][0].tolist()
    assert setup.chat.decode(segment.ids) == setup.chat.decode(prompt + completion)
    assert segment.ids == prompt + completion
    assert segment.mask[len(prompt) :] == batch["tool_mask"][0].bool().tolist()
    assert episode.reward == pytest.approx(trainer._metrics["train"]["reward"][0]) == pytest.approx(0.72)
    assert seen[0] == seen[1] and ("tool", "{'error': 'That is negative.'}") in seen[0][1]
    assert seen[0][1][-2] == ("tool", "Same loop: True")


DICE = """
import random

built = []

class Dice:
    def __init__(self, sides=10**9):
        self.sides = sides
        built.append(self)

    def reset(self, **row):
        if row.get("fails"):
            raise KeyError("no such level")
        return f"Say {random.randrange(self.sides)}. {sorted(row)}"

    def get_reward(self):
        return 1

def distinct(environments, **kwargs):
    return [len(set(map(id, environments)))] * len(environments)

def coin():
    return Dice(1)

games = {"coin": coin, "dice": Dice}
"""


@pytest.mark.parametrize("is_read", [False, True])
def test_a_group_shares_its_random_reset_and_instances_are_reused(tmp_path, byte_model, is_read):
    changes = {"reward__auxiliary": [f"{tmp_path}/agent.py:distinct"]} if is_read else {}
    setup = agent_setup(tmp_path, byte_model, DICE, "Dice", task__train="resets:2", rollout__concurrency=2, **changes)
    sampler, before = ReplyingSampler(setup.chat, lambda _: "ok"), random.getstate()

    def openings():
        episodes = generate_episodes(setup, sampler, dict(enumerate(setup.problems)), 2, 1.0, "train")
        compute_rewards(setup, episodes, auxiliary=True)
        assert episodes[0].rewards.get("distinct") == (4 if is_read else None)
        return [episode.messages[0]["content"] for episode in episodes]

    first = openings()
    built = load_object(f"{tmp_path}/agent.py:built", "")[1]
    count = len(built)
    gc.collect()
    assert first[0] == first[1] != first[2] == first[3] and first[0].endswith("[]")
    assert count == (5 if is_read else 3)  # The dry run built one more.
    assert openings() == first and len(built) == count and random.getstate() == before


def test_a_source_reads_its_own_instances_though_another_shares_its_factory(tmp_path, byte_model):
    reader = {"data": "resets:1", "name": "read", "reward": f"{tmp_path}/agent.py:distinct"}
    changes = {"task__train": [str(tmp_path / "train.jsonl"), reader], "rollout__concurrency": 1}
    source = DICE.replace("get_reward", "_unused")
    setup = agent_setup(tmp_path, byte_model, source, "Dice", reward__correctness="math", **changes)
    setup.problems[:] = setup.problems_of("read")
    assert [episode.reward for episode in play(setup, "ok", samples=2)[0]] == [2, 2]


def test_a_factory_that_binds_a_client_is_not_taken_for_an_agent(tmp_path, byte_model):
    source = f"{DICE}\nimport functools\nbound = functools.partial(lambda client: Dice(), client=None)"
    (episode,), _ = play(agent_setup(tmp_path, byte_model, source, "bound"), "ok")
    assert episode.reward == 1


def test_a_table_of_factories_is_chosen_from_by_the_environment_column(tmp_path, byte_model):
    rows = [{"environment": "coin", "level": 1}, {"environment": "dice", "fails": True}, {"environment": "chess"}]
    setup = agent_setup(tmp_path, byte_model, DICE, "games", rows)
    episodes = []
    for _ in rows:
        episodes += play(setup, "ok")[0]
        setup.problems.pop(0)
    assert episodes[0].messages[0]["content"] == "Say 0. ['fails', 'level']"
    assert [episode.reward for episode in episodes] == [1, None, None]
    assert episodes[1].error.startswith("The environment `games` failed: KeyError: 'no such level' (")
    assert "'chess', and must be one of coin, dice" in episodes[2].error


@pytest.mark.parametrize(
    ("body", "changes", "message"),
    [
        ("def reset(self, **row): ...", {}, "no `get_reward` method"),
        ("def reset(self, **row): return 7", {"reward__correctness": "math"}, "`reset` returned 7"),
        ("def reset(self, **row): ...", {"reward__correctness": "math", "task__train": "resets:0"}, "write `resets:N`"),
        ("def reset(self, **row): return [{'type': 'image'}]", {"reward__correctness": "math"}, "only on text"),
    ],
)
def test_mistakes_are_reported_before_any_weights_load(tmp_path, byte_model, body, changes, message):
    with pytest.raises(InputError, match=message):
        agent_setup(tmp_path, byte_model, f"class Game:\n    {body}", "Game", **changes)
