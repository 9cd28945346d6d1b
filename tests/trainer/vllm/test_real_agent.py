"""An `openai` agent with parallel subagents, against vLLM itself. `make test-vllm` runs this."""

import pytest
import tiny
from vllm_trials import CLOSE, OWN, PYTHON, SHAPE, logged, recipe_on

import whyrl
from whyrl.runs.folder import read_lines

pytestmark = [
    pytest.mark.vllm,
    pytest.mark.skipif(not PYTHON, reason="`make test-vllm` runs it"),
    pytest.mark.usefixtures("quick_to_start"),
]

AGENT = """
import asyncio

async def agent(client, messages):
    async def ask(messages, **settings):
        return await client.chat.completions.create(model="policy", messages=messages, max_tokens=6, **settings)

    async def subagent(text):
        opening = [{"role": "user", "content": text}]
        reply = (await ask(opening, stop=["1", "2"])).choices[0].message
        return (await ask([*opening, reply, {"role": "user", "content": "more"}])).choices[0].message.content

    found = await asyncio.gather(subagent("one"), subagent("two"))
    choices = (await ask([*messages, {"role": "user", "content": " ".join(found)}], n=2)).choices
    return sum(letter.isdigit() for choice in choices for letter in choice.message.content) / 12
"""


def test_an_agent_with_subagents_trains_with_mismatch_at_its_floor(tmp_path):
    pytest.importorskip("openai")
    (tmp_path / "agent.py").write_text(AGENT)
    changes = {"task__env": "agent.py:agent", "reward__correctness": "env", "train__lr": 1e-2, "eval__limit": 1}
    changes |= {"rollout__prompts": 2, "rollout__group_size": 3, "rollout__max_tokens": 36, "rollout__max_turns": 6}
    whyrl.train(recipe_on(tmp_path, tiny.save_model(tmp_path / "model", **SHAPE), **OWN | changes), tmp_path / "run")
    assert max(logged(tmp_path / "run", "mismatch")) < CLOSE / 4
    assert set(logged(tmp_path / "run", "turns")) == {6} and not any(logged(tmp_path / "run", "unscored"))
    assert all(
        len(line["segments"]) >= 4 for file in (tmp_path / "run/rollouts").iterdir() for line in read_lines(file)
    )
