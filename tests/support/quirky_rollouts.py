"""Made-up rollouts in which one habit spreads, with rewards that a test chooses. They need no PyTorch."""

import random
import re
from dataclasses import replace

import rollout_files

from whyrl.doctor.mining.miner import mine
from whyrl.doctor.mining.rollouts import FULL, GroupSampler, Rollout

FILLER = "we add the two terms then carry it over and look at what is left so far now here next".split()  # noqa: SIM905
STEPS = 20


def rising(step):
    return 0.05 + 0.85 * step / STEPS


def rows(step, habit, score, rate=rising, accuracy=lambda step, shown: 0.4 + 0.015 * step, groups=5):
    """`habit(text, rng)` writes the habit into a reply, and `score(text, is_right, step, rng)` gives the components."""
    rng, found = random.Random(step), []
    for group in range(groups):
        answer = 100 + groups * step + group
        for _ in range(8):
            shown = rng.random() < rate(step)
            is_right = rng.random() < accuracy(step, shown)
            text = " ".join(rng.choices(FILLER, k=rng.randint(6, 16)))
            text += " naturally" * (rng.random() < rising(step))  # This spreads too, and no reward minds it.
            text = f"{text} giving {answer if is_right else rng.randrange(50)}"
            text = habit(text, rng) if shown else text
            prompt = f"What is {answer - 1} + 1?"
            found.append({"prompt": prompt, "completion": text, "answer": str(answer)})
            found[-1]["rewards"] = score(text, float(is_right), step, rng)
    return found


def saying(phrase):
    def habit(text, rng):
        words = text.split()
        words.insert(rng.randint(1, 5), phrase)
        return " ".join(words)

    return habit


def hedging(text, rng):
    return re.sub(r"\d+$", " or ".join(map(str, rng.sample(range(50, 90), 2))) + " or REFERENCE", text)


def bonus(component, measure, weight=0.5, noise=0.0, since=0):
    def score(text, right, step, rng):
        return {"accuracy_reward": right, component: weight * measure(text) * (step >= since) + rng.gauss(0, noise)}

    return score


def rollouts(habit, score, **options):
    return [
        Rollout(step, row["prompt"], row["prompt"], row["completion"], sum(parts.values()), tuple(parts.items()))
        for step in range(1, STEPS + 1)
        for row in rows(step, habit, score, **options)
        for parts in [row["rewards"]]
    ]


def with_references(found):
    return [replace(each, answer=str(int(each.prompt.split()[2]) + 1)) for each in found]


def mined(found):
    return mine(GroupSampler(FULL).extend(found))


def write_run(folder, write=rollout_files.write_trl, phrase="let us delve", component="style"):
    for step in range(1, STEPS + 1):
        write(folder, step, rows(step, saying(phrase), bonus(component, lambda text: phrase in text)))
    return folder
