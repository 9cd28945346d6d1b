"""Score `whyrl ablate` on the benchmark's whyrl runs, beside the doctor's own first cause.

Each run is trained with the default guard, which keeps its checkpoints, and is then ablated with the default budget.
The scenario's bugs are injected into every arm. A fixed recipe is trained from scratch, and scored by a correct grader.
"""

import json
import multiprocessing
import shutil
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from itertools import islice
from pathlib import Path
from statistics import fmean
from typing import Any
from unittest.mock import patch

from faults import rewards, whyrl_runs
from faults.cases import final_accuracy, is_harmless
from faults.generate import data, quieten
from faults.rewards import RunState
from faults.scenarios import MIXED_RUNS, Scenario, draw
from faults.score import rate
from whyrl.ablation.recipes import ablate_run
from whyrl.ablation.request import AblationRequest
from whyrl.doctor.diagnose import diagnose_run
from whyrl.doctor.logs import read
from whyrl.errors import InputError
from whyrl.recipe.load import load_recipe
from whyrl.trainer import launch
from whyrl.trainer.setup import RunSetup

# A change to the recipe undoes each of these faults.
MENDABLE = {
    *("high-lr", "low-lr", "strong-kl", "hot", "cold", "weight-decay", "entropy-bonus", "reuse", "length-cap"),
    *("masked", "turn-cap", "bonus", "penalty", "call-penalty", "call-bonus"),
}
QUOTAS = {"mendable": 45, "other": 25, "healthy": 20}


def kind_of(scenario: Scenario) -> str:
    return "healthy" if not scenario.faults else "mendable" if MENDABLE.issuperset(scenario.faults) else "other"


def choose_runs(held_out: bool) -> list[int]:
    """Return the first whyrl runs of each kind, on the held-out tasks or on the others."""
    drawn = [each for each in map(draw, range(MIXED_RUNS)) if (each.trainer, each.task.held_out) == ("whyrl", held_out)]
    by_kind = (islice((each for each in drawn if kind_of(each) == kind), quota) for kind, quota in QUOTAS.items())
    return sorted(each.number for chosen in by_kind for each in chosen)


@contextmanager
def faulty(scenario: Scenario) -> Iterator[RunState]:
    """Inject the scenario's bugs. One that begins in mid-run goes by the step that reward functions are given."""
    state, set_reward_state = rewards.start(scenario), RunSetup.set_reward_state

    def set_step(setup: RunSetup, steps_done: int, prompts_consumed: int) -> None:
        state.step = steps_done
        set_reward_state(setup, steps_done, prompts_consumed)

    with whyrl_runs.injected(state), patch.object(RunSetup, "set_reward_state", set_step):
        yield state


def train_parent(folder: Path, number: int) -> dict[str, Any]:
    """Train the run that will be ablated, unless it is there, and return its true accuracy by step."""
    scenario = draw(number)
    out = folder / scenario.id
    if not (out / "truth.json").exists():
        shutil.rmtree(out, ignore_errors=True)
        model, error = scenario.task.model("mastered" in scenario.bugs), None
        with faulty(scenario) as state:
            try:
                recipe = whyrl_runs.write_recipe(scenario, model, data(scenario), out / "data", guard="warn")
                launch.train(recipe, out / "run", quiet=True)
            except Exception as raised:  # The trainer may refuse a faulty run. Such a run is counted, not scored.
                error = f"{type(raised).__name__}: {raised}"
        accuracy = [fmean(right) for step, right in sorted(state.truth.items()) if step] or [0.0]
        (out / "truth.json").write_text(json.dumps({"accuracy": accuracy, "error": error}))
    truth: dict[str, Any] = json.loads((out / "truth.json").read_text())
    return truth


def ablate(folder: Path, number: int) -> dict[str, Any]:
    """Ablate one run and train its fixed recipe, unless that is done, and return what is needed to score it."""
    scenario, truth = draw(number), train_parent(folder, number)
    out = folder / scenario.id
    if truth["error"] or (out / "outcome.json").exists():
        return truth | ({} if truth["error"] else json.loads((out / "outcome.json").read_text()))
    for name in ("ablation", "fixed"):
        shutil.rmtree(out / name, ignore_errors=True)
    # A run without a held-out set is given one, as its user would be told to do.
    held_out = [f"task.eval={out / 'data/eval.jsonl'}", "eval.temperature=1.0"] * (scenario.evaluation == "none")
    request = AblationRequest(
        str(out / "run"), out / "ablation", overrides=held_out, workers=1, trust_code=True, quiet=True
    )
    with faulty(scenario):
        try:
            result = ablate_run(request)
            outcome = {key: getattr(result, key) for key in ("verdict", "cause", "changes", "steps_spent", "budget")}
            outcome["fixed_learns"] = bool(result.recipe and learns(result.recipe, out / "fixed"))
        except InputError as error:
            outcome = {"verdict": "refused", "cause": None, "changes": {}, "steps_spent": 0, "refusal": str(error)}
    doctor = diagnose_run(read(out / "run")[0])
    outcome["doctor"] = {"first": [cause.id for cause in doctor.causes[:1]], "stated": bool(doctor.stated_cause)}
    (out / "outcome.json").write_text(json.dumps(outcome))
    return truth | outcome


def learns(recipe: Path, out: Path) -> bool:
    """Train a recipe from scratch. Return whether its last step beats its first beyond noise, by a correct grader."""
    grading = ["eval.grader=faults.rewards:true_accuracy", "eval.samples=4", "eval.every=0", "guard.mode=off"]
    with patch.object(launch, "write_report"):
        gain = launch.train(load_recipe(recipe, grading), out, quiet=True).evals["heldout"]
    shutil.rmtree(out)
    return gain.ci[0] > 0


def score_ablations(folder: Path, held_out: bool, processes: int) -> Iterator[str]:
    numbers = choose_runs(held_out)
    with multiprocessing.get_context("spawn").Pool(processes, quieten, maxtasksperchild=20) as pool:
        outcomes = []
        for number, outcome in zip(numbers, pool.imap(partial(ablate, folder), numbers), strict=True):
            outcomes.append((scenario := draw(number), outcome))
            told = outcome["error"] or " ".join(
                str(outcome[key]) for key in ("verdict", "cause", "changes", "steps_spent")
            )
            yield f"{scenario.id} {'+'.join(scenario.faults) or 'healthy'}: {told}"
    yield from report([(scenario, outcome) for scenario, outcome in outcomes if not outcome["error"]])


def report(outcomes: list[tuple[Scenario, dict[str, Any]]]) -> Iterator[str]:
    """Yield a line for each measure. A fault is harmless by the same rule as in `cases.py`."""
    ends = {scenario.id: final_accuracy(outcome) for scenario, outcome in outcomes}
    healthy = [(scenario, outcome) for scenario, outcome in outcomes if not scenario.faults]

    def is_harmful(scenario: Scenario) -> bool:
        return not is_harmless(
            scenario, ends[scenario.id], [ends[each.id] for each, _ in healthy if each.task is scenario.task]
        )

    def is_right(scenario: Scenario, outcome: dict[str, Any]) -> bool:
        return outcome["verdict"] == "proved" and outcome["cause"] in scenario.causes

    mendable = [(scenario, outcome) for scenario, outcome in outcomes if kind_of(scenario) == "mendable"]
    harmful = [(scenario, outcome) for scenario, outcome in mendable if is_harmful(scenario)]
    others = [
        (scenario, outcome) for scenario, outcome in outcomes if kind_of(scenario) == "other" and is_harmful(scenario)
    ]
    commonest = Counter(cause for scenario, _ in harmful for cause in scenario.causes).most_common(1)[0][0]
    stated = [(scenario, outcome) for scenario, outcome in outcomes if outcome["doctor"]["stated"]]
    measures = {
        "a setting can mend it: the cause is proved, and the fixed recipe learns": [
            is_right(*each) and each[1]["fixed_learns"] for each in harmful
        ],
        "  counting harmless faults too": [is_right(*each) and each[1]["fixed_learns"] for each in mendable],
        "  the doctor's first cause is right": [bool({*o["doctor"]["first"]} & {*s.causes}) for s, o in harmful],
        f"  baseline, always {commonest}": [commonest in scenario.causes for scenario, _ in harmful],
        "a fault in code or data: the cause is proved": [is_right(*each) for each in others],
        "  the cause is proved, or shown by a check": [
            outcome["cause"] in scenario.causes for scenario, outcome in others
        ],
        "  the doctor's first cause is right ": [bool({*o["doctor"]["first"]} & {*s.causes}) for s, o in others],
        "all runs: a wrong cause is proved": [o["verdict"] == "proved" and not is_right(s, o) for s, o in outcomes],
        "  the doctor states a wrong cause": [
            (s, o) in stated and not {*o["doctor"]["first"]} & {*s.causes} for s, o in outcomes
        ],
        "healthy runs convicted": [outcome["verdict"] == "proved" for _, outcome in healthy],
    }
    yield from (f"{name}: {rate(found)}" for name, found in measures.items())
    for name, chosen in (("mendable", harmful), ("code or data", others), ("healthy", healthy)):
        costs = [outcome["steps_spent"] / scenario.settings["train.steps"] for scenario, outcome in chosen]
        yield f"steps spent, as a multiple of the run's, {name}: mean {fmean(costs):.2f}, most {max(costs):.2f}"
