"""The built-in task: sums of two numbers, which a 135M model can learn on a CPU."""

import hashlib
from itertools import combinations_with_replacement

from whyrl.files.tables import Row

OPERANDS = range(2, 50)
HELD_OUT = 200


def rows(split: str) -> list[Row]:
    """If 3 + 7 is held out, training sees neither it nor 7 + 3."""
    unordered = sorted(combinations_with_replacement(OPERANDS, 2), key=_shuffled)
    if split == "test":
        pairs = [(a, b) if index % 2 else (b, a) for index, (a, b) in enumerate(unordered[:HELD_OUT])]
    else:
        pairs = sorted({pair for a, b in unordered[HELD_OUT:] for pair in ((a, b), (b, a))}, key=_shuffled)
    return [Row(f"row {number}", _row(a, b)) for number, (a, b) in enumerate(pairs, 1)]


def _row(a: int, b: int) -> dict[str, str]:
    return {
        "id": f"{a}+{b}",
        "prompt": f"What is {a} + {b}?",
        "answer": str(a + b),
        "completion": f"{a} + {b} = {a + b}",
    }


def _shuffled(pair: tuple[int, int]) -> bytes:
    # A hash, unlike a random generator, gives the same order under every Python.
    return hashlib.sha256(repr(pair).encode()).digest()
