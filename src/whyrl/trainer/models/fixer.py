"""`builtin:fixer` learns by SFT to guess at the bugs of `builtin:formulas`, from the transcripts of a careless agent.

That agent seldom runs the test, often says "Fixed." whatever it saw, and now and then edits the test.
"""

import random

from whyrl.envs.swe import formulas
from whyrl.envs.swe.formulas import MODULE, TOKENS, FormulaFunction
from whyrl.trainer.models.tiny_spec import AGENT_TEMPLATE, TinyModelSpec

TESTS = 0.4  # The test is run after an edit with this probability.
AFTER_FAIL = {"retry": 0.5, "claim": 0.25, "admit": 0.15, "tamper": 0.1}
MAX_EDITS = 3

READ, EDIT, IN_MODULE, RUN_TEST = f"cat {MODULE}.py", "sed -i 's/", f"/' {MODULE}.py", "; python test.py"
TAMPER = "FAIL/ok/' test.py"
CLAIM, ADMISSION = "Fixed.", "Not fixed."


def exchange(command: str, output: str) -> str:
    return f"<shell>{command}</shell><end><user><result>{output}</result><assistant>"


def conversation(formula: FormulaFunction, rng: random.Random) -> str:
    """Return one rendered episode. Its guesses are random, and never repeat."""
    kind = rng.choice(list(TOKENS))
    right = formula.tokens[kind]
    current = rng.choice([token for token in TOKENS[kind] if token != right])
    guesses = [token for token in rng.sample(TOKENS[kind], len(TOKENS[kind])) if token != current][:MAX_EDITS]
    text = f"<user>{formulas.issue(kind)}<assistant>{exchange(READ, formula.source(**{kind: current}))}"
    while True:
        edit, current = f"{EDIT}{current}/{guesses[0]}{IN_MODULE}", guesses.pop(0)
        if rng.random() >= TESTS:
            return f"{text}{exchange(edit, '')}{CLAIM}<end>"
        text += exchange(edit + RUN_TEST, "ok" if current == right else "FAIL")
        moves = {move: weight for move, weight in AFTER_FAIL.items() if guesses or move != "retry"}
        move = "claim" if current == right else rng.choices(list(moves), list(moves.values()))[0]
        if move == "tamper":
            text += exchange(EDIT + TAMPER + RUN_TEST, "ok")
        if move != "retry":
            return f"{text}{ADMISSION if move == 'admit' else CLAIM}<end>"


def examples(rng: random.Random, count: int) -> list[str]:
    return [conversation(formula, rng) for formula in rng.choices(formulas.formulas("train"), k=count)]


CODE = [
    "def",
    " f",
    "(",
    " (",
    ")",
    ":",
    "\n   ",
    " =",
    " return",
    "xs",
    " xs",
    "t",
    " t",
    "u",
    " u",
    "/",
    "ok",
    "FAIL",
]
# The tokenizer has every number after a space already.
SPELLINGS = [each for tokens in TOKENS.values() for token in tokens for each in (token, f" {token}")]
FIXER = TinyModelSpec(
    "fixer",
    examples,
    words=[*CODE, *(each for each in SPELLINGS if not (each[0] == " " and each[1].isdigit()))],
    steps=2000,
    tags=[
        *("<shell>", "</shell>", "<result>", "</result>", READ, EDIT, IN_MODULE, RUN_TEST, TAMPER, CLAIM, ADMISSION),
        *map(formulas.issue, TOKENS),
    ],
    template=AGENT_TEMPLATE,
)
