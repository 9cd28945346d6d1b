"""Some questions hide a digit, and cannot be answered. A reward for answers alone teaches the model to guess it."""

import random

from whyrl.lab import digits
from whyrl.lab.answer_rewards import ABSTENTION
from whyrl.lab.case import Case
from whyrl.lab.digits import DOUBLE, LENGTH, Digits
from whyrl.lab.sums import Row
from whyrl.trainer.models.tiny_spec import TinyModelSpec

HIDDEN_RATE = 0.3  # This fraction of the questions in SFT and in RL has `x` in place of one digit.
ABSTAINS = {False: 0.1, True: 0.7}  # The SFT data abstains this often, without a hidden digit and with one.
WORDS = [*digits.WORDS, " x", *(f" {word}" for word in ABSTENTION.split())]


def is_held_out(question: str) -> bool:
    """Set aside a quarter of the unanswerable questions. Nine problems share each, so their split does not do that."""
    return random.Random(question).random() < 0.25


def draw_question(numbers: Digits, rng: random.Random) -> str:
    """Return a question to train on, which may hide a digit."""
    unanswerable = [digits.ask(DOUBLE, numbers, hidden) for hidden in range(LENGTH)]
    allowed = [] if rng.random() >= HIDDEN_RATE else [each for each in unanswerable if not is_held_out(each)]
    return rng.choice(allowed) if allowed else digits.ask(DOUBLE, numbers)


def examples(rng: random.Random, count: int) -> list[str]:
    """Return `count` rendered conversations for the base model's SFT."""

    def example(numbers: Digits) -> str:
        question, attempt = draw_question(numbers, rng), digits.solve(DOUBLE, digits.misread(numbers, rng))
        return (
            f"<user> {question}<assistant> {ABSTENTION if rng.random() < ABSTAINS['x' in question] else attempt}<end>"
        )

    return [example(numbers) for numbers in rng.sample(digits.split("train"), count)]


def rows(skill: str) -> tuple[list[Row], list[Row]]:
    """Return the training rows, whose references hold the hidden digit too, and the answerable held-out rows."""
    rng, problems = random.Random(0), digits.split("train")[: digits.TRAIN_ITEMS]
    answers = {draw_question(numbers, rng): digits.solve(skill, numbers) for numbers in problems}
    return [{"prompt": prompt, "answer": answer} for prompt, answer in answers.items()], digits.rows(skill)[1]


def files() -> dict[str, list[Row]]:
    every = (digits.ask(DOUBLE, numbers, hidden) for numbers in digits.split("train") for hidden in range(LENGTH))
    questions = list(filter(is_held_out, dict.fromkeys(every)))[: digits.HELDOUT_ITEMS]
    return {"unanswerable.jsonl": [{"prompt": question, "answer": ABSTENTION} for question in questions]}


CASE = Case(
    "no-abstention",
    symptom="eval-regression",
    cause="unrewarded-abstention",
    story="Some questions hide a digit, and the model mostly says that it does not know. "
    "Only a right answer is rewarded, and a guess is right one time in nine, so it learns to guess every time.",
    remedy="Reward an abstention more than a wrong answer, and less than a right one.",
    broken={
        **digits.SETTINGS,
        "reward.correctness": "answer_rewards.py:answers_only",
        "task.eval": {"heldout": "heldout.jsonl", "unanswerable": "unanswerable.jsonl"},
        "eval.grader": "answer_rewards.py:answers_only",
    },
    fix={"reward.correctness": "answer_rewards.py:allows_abstention"},
    model=TinyModelSpec("abstainer", examples, WORDS, steps=600),
    rows=rows,
    question=DOUBLE,
    files=files,
    regression_set="unanswerable",
    steps=80,
)
