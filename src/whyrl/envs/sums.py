"""The built-in task: sums of two numbers, which a 135M model can learn on a CPU."""

import hashlib
import random
from itertools import combinations_with_replacement

from whyrl.files.tables import Row

OPERANDS = range(2, 50)
HELD_OUT = 200
SLIP = 0.18  # the chance of a mistake in each of the working's three sums


def rows(split: str) -> list[Row]:
    """If 3 + 7 is held out, training sees neither it nor 7 + 3."""
    unordered = sorted(combinations_with_replacement(OPERANDS, 2), key=_shuffled)
    if split == "test":
        pairs = [(a, b) if index % 2 else (b, a) for index, (a, b) in enumerate(unordered[:HELD_OUT])]
    else:
        pairs = sorted({pair for a, b in unordered[HELD_OUT:] for pair in ((a, b), (b, a))}, key=_shuffled)
    return [Row(f"row {number}", _row(a, b)) for number, (a, b) in enumerate(pairs, 1)]


def working(pair: tuple[int, int], rng: random.Random, box: bool) -> str:
    """A mistake is carried forward, so the answer is right only if every line is."""

    def carelessly(value: int, unit: int, highest: int) -> int:
        nearby = [value + unit * miss for miss in (-2, -1, 1, 2)]
        return rng.choice([near for near in nearby if 0 <= near <= highest]) if rng.random() < SLIP else value

    (tens_a, ones_a), (tens_b, ones_b) = (divmod(number, 10) for number in pair)
    tens = carelessly(10 * (tens_a + tens_b), 10, 80)
    ones = carelessly(ones_a + ones_b, 1, 18)
    total = carelessly(tens + ones, 1, 99)
    answer = f"\\boxed{{ {total} }}" if box else total
    return f"{10 * tens_a} + {10 * tens_b} = {tens}, {ones_a} + {ones_b} = {ones}, so {answer}"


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
