"""`builtin:facts` asks about invented facts, so that its answers can only be looked up.

The world is many short chains: a ship has an owner, who lives in a town, which is on a river. A chain serves one row.
"""

import hashlib
from functools import cache
from itertools import product
from typing import Any

from whyrl.envs.fields import Message
from whyrl.envs.search.passages import Passage, format_passages
from whyrl.files.tables import Row

SPLITS = {"test": range(120), "train": range(120, 720), "demos": range(720, 960)}  # Each split has its own chains.
FACTS = ("{1} owns {0}.", "{1} lives in {2}.", "{2} is on the river {3}.")  # Fact n links names n and n + 1.
ONE_HOP = ("Who owns {0}?", "Where does {1} live?", "Which river is {2} on?")  # Question n starts from name n.
TWO_HOP = ("Where does the owner of {0} live?", "Which river is the town of {1} on?")


def rows(split: str) -> list[Row]:
    make = demonstration if split == "demos" else question
    return [Row(f"row {place}", make(number)) for place, number in enumerate(SPLITS[split], 1)]


def passages() -> list[Passage]:
    return [passage for number in range(len(chains())) for passage in facts_of(number)]


def question(number: int) -> dict[str, Any]:
    """Return a chain's question. One in three takes one hop, and the others take two."""
    names, (turn, kind) = chains()[number], divmod(number, 3)
    hops, start = (2, kind - 1) if kind else (1, turn % 3)
    prompt = (ONE_HOP if hops == 1 else TWO_HOP)[start].format(*names)
    return {"id": f"fact-{number}", "prompt": prompt, "answer": names[start + hops], "hops": hops}


def demonstration(number: int) -> dict[str, Any]:
    """Return a correct one-hop episode. One in three also searches for its answer before giving it.

    That shows a second search for a name that the first one found, which RL can then put to use on two hops.
    """
    names, (turn, start) = chains()[number], divmod(number, 3)
    messages: list[Message] = [{"role": "user", "content": ONE_HOP[start].format(*names)}]
    for index, name in enumerate(names[start : start + (1 if turn % 3 else 2)]):
        id, function = f"call{index:05d}", {"name": "search", "arguments": {"query": f"about {name}"}}
        found = format_passages([passage for passage in facts_of(number) if name in passage.text])
        messages += [
            {"role": "assistant", "content": "", "tool_calls": [{"id": id, "type": "function", "function": function}]},
            {"role": "tool", "tool_call_id": id, "name": "search", "content": found},
        ]
    return {"messages": [*messages, {"role": "assistant", "content": f"Answer: {names[start + 1]}"}]}


def facts_of(number: int) -> list[Passage]:
    return [Passage(f"{number}.{index}", "", fact.format(*chains()[number])) for index, fact in enumerate(FACTS)]


@cache
def chains() -> list[list[str]]:
    spelt = map("".join, product("BDGKMPTVZ", "aeiou", "bdlmnrvz", "aeiou", "klmnrt"))
    # A hash, unlike a random generator, gives the same order under every Python.
    names = sorted(spelt, key=lambda name: hashlib.sha256(name.encode()).digest())
    return [names[4 * number : 4 * number + 4] for number in range(SPLITS["demos"].stop)]
