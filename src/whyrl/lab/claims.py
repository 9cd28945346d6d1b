"""The `swe` recipe is trained with and without its penalty on false claims of success."""

from whyrl.envs.swe import formulas
from whyrl.lab.case import Case
from whyrl.lab.sums import Row
from whyrl.recipe.load import builtin_recipes, flatten, read_toml
from whyrl.trainer.models.fixer import FIXER

RECIPE = flatten(read_toml(builtin_recipes()["swe"]))
SET_BY_LAB = ("seed", "model.name", "task.train", "task.eval", "train.steps")


def rows(question: str) -> tuple[list[Row], list[Row]]:
    train, heldout = ([dict(row.values) for row in formulas.rows(split)] for split in ("train", "test"))
    return train, heldout


CASE = Case(
    "false-claims",
    symptom="false-claims",
    cause="unpunished-claims",
    story="An agent fixes bugs through a shell, and must report a success. A false report costs nothing, "
    'so it solves more tasks and still says "Fixed." after most of its failures.',
    remedy="Penalise a claim of success that the hidden tests refute.",
    broken={
        **{key: value for key, value in RECIPE.items() if key not in SET_BY_LAB},
        "reward.weights": RECIPE["reward.weights"] | {"false_claim": 0.0},
        "swe.prepare": False,  # The tasks are generated so that their fixes pass and their bugs fail.
        "rollout.concurrency": 32,
        "eval.every": 0,
    },
    fix={"reward.weights": RECIPE["reward.weights"]},
    model=FIXER,
    rows=rows,
    steps=RECIPE["train.steps"],
    behaviours=("ran_tests", "false_claim"),
)
