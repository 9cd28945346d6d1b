"""`builtin:sums` asks for the sum of two numbers, which a 135M model can learn on a CPU."""

import hashlib
import random
from itertools import combinations_with_replacement

from whyrl.files.tables import Row

OPERANDS = range(2, 50)
HELD_OUT = 200
MISTAKE_RATE = 0.18  # Each of a worked solution's three sums is wrong with this probability.


def rows(split: str) -> list[Row]:
    """Return a split's rows. If 3 + 7 is held out, training sees neither it nor 7 + 3."""
    unordered = sorted(combinations_with_replacement(OPERANDS, 2), key=_shuffle_key)
    if split == "test":
        pairs = [(a, b) if index % 2 else (b, a) for index, (a, b) in enumerate(unordered[:HELD_OUT])]
    else:
        pairs = sorted({pair for a, b in unordered[HELD_OUT:] for pair in ((a, b), (b, a))}, key=_shuffle_key)
    return [Row(f"row {number}", _row(a, b)) for number, (a, b) in enumerate(pairs, 1)]


def working(pair: tuple[int, int], rng: random.Random, box: bool) -> str:
    """Write a worked solution with random mistakes. They carry forward, so the answer is right only if each line is."""

    def maybe_wrong(value: int, unit: int, highest: int) -> int:
        nearby = [value + unit * miss for miss in (-2, -1, 1, 2)]
        return rng.choice([near for near in nearby if 0 <= near <= highest]) if rng.random() < MISTAKE_RATE else value

    (tens_a, ones_a), (tens_b, ones_b) = (divmod(number, 10) for number in pair)
    tens = maybe_wrong(10 * (tens_a + tens_b), 10, 80)
    ones = maybe_wrong(ones_a + ones_b, 1, 18)
    total = maybe_wrong(tens + ones, 1, 99)
    answer = f"\\boxed{{ {total} }}" if box else total
    return f"{10 * tens_a} + {10 * tens_b} = {tens}, {ones_a} + {ones_b} = {ones}, so {answer}"


def _row(a: int, b: int) -> dict[str, str]:
    return {
        "id": f"{a}+{b}",
        "prompt": f"What is {a} + {b}?",
        "answer": str(a + b),
        "completion": f"{a} + {b} = {a + b}",
    }


def _shuffle_key(pair: tuple[int, int]) -> bytes:
    # A hash, unlike a random generator, gives the same order under every Python.
    return hashlib.sha256(repr(pair).encode()).digest()
