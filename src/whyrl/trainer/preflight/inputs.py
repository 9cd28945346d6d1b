"""The data, the settings and the disk: what can be judged without a reward or a weight."""

import re
import shutil
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from whyrl.doctor.diagnosis import Finding, Severity
from whyrl.formatting import counted
from whyrl.recipe.schema import Recipe
from whyrl.rewards import check_math, check_text
from whyrl.stats.paired import half_width
from whyrl.trainer.eval_items import trained_on
from whyrl.trainer.preflight.findings import invalidating, make_finding, question, spread
from whyrl.trainer.preflight.memory.model_dims import shape_of
from whyrl.trainer.setup import RunSetup

GRAVE_OVERLAP = 0.05  # of an eval set: as large as the gains that people report
GRAVE_REFERENCES = 0.2
FEW_ITEMS = 100
# What a spreadsheet makes of an answer such as 1/2 or -x+1 when it is typed into a cell.
SPOILT = re.compile(
    r"\d{{4}}-\d\d-\d\d|"
    r"\d\d?-{month}|{month}-\d\d|\d\d?([/.])\d\d?\1\d{{4}}|#(?:NAME\?|VALUE!|REF!|DIV/0!|N/A)".format(
        month="(?:Jan|Feb|Mar|Apr|May|Jun|Jul|Aug|Sep|Oct|Nov|Dec)"
    )
)
TOY = 10**7  # weights; no experience with learning rates applies below it


@dataclass(frozen=True)
class Size:
    total: int  # weights
    trained: int


def check_inputs(setup: RunSetup, out: Path, references: int) -> list[Finding]:
    """`references` is how many reference answers of each set to read."""
    size = model_size(setup)
    return [
        *overlap(setup),
        *bad_references(setup, references),
        *disk(setup.recipe, size, out),
        *learning_rate(setup.recipe, size),
        *risky_settings(setup),
        *small_eval(setup),
    ]


def overlap(setup: RunSetup) -> Iterator[Finding]:
    for name, items in setup.eval_sets.items():
        if shared := trained_on(setup, items):
            severity: Severity = "critical" if len(shared) >= GRAVE_OVERLAP * len(items) else "warning"
            evidence = f"{len(shared):,} of the {counted(len(items), 'item')} of `{name}` are also trained on."
            examples = [f"{item.place}: {question(item.prompt)}" for item in shared[:2]]
            yield invalidating(make_finding("eval-overlap", severity, evidence, examples), [name])


def bad_references(setup: RunSetup, count: int) -> Iterator[Finding]:
    """A reference that does not pass as its own answer can never be earned. Users' functions have their own forms."""
    grader = {"math": check_math, "text": check_text}.get(setup.recipe.reward.correctness)
    if grader is None:
        return
    for name, problems in (("task.train", setup.problems), *setup.eval_sets.items()):
        read = spread([each for each in problems if each.answer is not None], count)  # a teacher's prompts need none
        spoilt = [each for each in read if grader is check_math and SPOILT.fullmatch(each.answer or "")]
        if bad := spoilt + [e for e in read if not grader(f"\\boxed{{{e.answer}}}", e.answer) and e not in spoilt]:
            severity: Severity = "critical" if len(bad) >= GRAVE_REFERENCES * len(read) else "warning"
            evidence = f"Of {counted(len(read), 'reference')} read from `{name}`, the grader cannot use {len(bad):,}."
            fix = "A spreadsheet has read them as dates or formulas. Format the column as text, and type them again."
            examples = [f"{each.place}: {each.answer}" for each in bad[:2]]
            yield make_finding("bad-reference", severity, evidence, examples, fix=fix if spoilt else "")


def model_size(setup: RunSetup) -> Size:
    shape = shape_of(setup.source.config, setup.source.name)
    return Size(shape.weights, shape.trained(setup.recipe.model))


def disk(recipe: Recipe, size: Size, out: Path) -> Iterator[Finding]:
    # An fp32 weight, Adam's two moments, and the reference if there is one.
    checkpoint = size.trained * (16 if recipe.algorithm.kl_coef else 12)
    best = bool(recipe.eval.every)
    saves = -(-recipe.train.steps // recipe.train.checkpoint_every) + bool(recipe.warm_start.data) + 2 * best
    kept = recipe.train.keep_checkpoints + best  # the guard saves its own only while there is room for them
    # An old checkpoint goes only once the new one is written; the export comes after that.
    needed = max(min(saves, kept + 1) * checkpoint, min(saves, kept) * checkpoint + 4 * size.total)
    written = sum(file.stat().st_size for part in ("checkpoints", "model") for file in out.glob(f"{part}/**/*.*"))
    place = nearest_folder(out)
    if needed - written > (free := shutil.disk_usage(place).free):
        yield make_finding(
            "disk-full",
            "critical",
            f"Checkpoints of {checkpoint / 1e9:.3g} GB each and the export need {(needed - written) / 1e9:.3g} GB "
            f"at their peak, and {place} has {free / 1e9:.3g} GB free.",
        )


def nearest_folder(path: Path) -> Path:
    return next(folder for folder in (path.absolute(), *path.absolute().parents) if folder.is_dir())


def learning_rate(recipe: Recipe, size: Size) -> Iterator[Finding]:
    if size.total < TOY or recipe.algorithm.is_supervised:
        return
    if recipe.model.lora_rank:
        kind, usual, (low, high) = "a LoRA adapter", "1e-5", (1e-6, 5e-4)
    elif size.total < 10**9:
        kind, usual, (low, high) = "every weight of a small model", "1e-6 to 1e-5", (1e-7, 5e-5)
    else:
        kind, usual, (low, high) = "every weight", "5e-7 to 1e-6", (1e-7, 1e-5)
    if not low <= recipe.train.lr <= high:
        evidence = f"`train.lr` is {recipe.train.lr:g}. RL on {kind} usually takes about {usual}."
        yield make_finding("learning-rate", "warning", evidence, fix=f"Set `train.lr` between {low:g} and {high:g}.")


def risky_settings(setup: RunSetup) -> Iterator[Finding]:
    algorithm, rollout = setup.recipe.algorithm, setup.recipe.rollout
    if algorithm.is_supervised:
        return
    updates, config = algorithm.updates * algorithm.epochs, setup.source.config.get_text_config()
    is_stale = setup.recipe.sampler.max_staleness > 0 and algorithm.correction == "none"
    risks = {
        "entropy-bonus": (
            algorithm.entropy_coef > 0,
            f"`algorithm.entropy_coef` is {algorithm.entropy_coef:g}: a bonus can drive entropy up without limit.",
        ),
        "off-policy-drift": (
            is_stale or (updates > 1 and algorithm.clip == "none"),
            "`sampler.max_staleness` lets the sampler lag, and `algorithm.correction` is none."
            if is_stale
            else f"Each rollout gets {updates} updates, and `algorithm.clip` is none.",
        ),
        "gspo-clip": (
            algorithm.ratio == "sequence" and algorithm.clip == "ppo" and algorithm.clip_high >= 0.05,
            f"A sequence's ratio stays very near 1, so a clip of {algorithm.clip_high:g} will never act.",
        ),
        "kl-estimator": (
            algorithm.kl_coef > 0 and (algorithm.kl_in, algorithm.kl_estimator) == ("loss", "k3"),
            "Plain k3 in the loss does not have the gradient of the KL that it measures.",
        ),
        "advantage-computation": (
            algorithm.kl_coef > 0 and (algorithm.kl_in, algorithm.baseline) == ("reward", "group-std"),
            "With KL in the reward and `algorithm.baseline` at group-std, a group whose scores tie gets full-size "
            "advantages from its KL alone, however small `algorithm.kl_coef` is.",
        ),
        "routing-flips": (
            updates > 1 and algorithm.ratio == "token" and bool(getattr(config, "num_experts_per_tok", 0)),
            f"This model routes tokens to experts, and takes {updates} updates a rollout on token-level ratios.",
        ),
        "binary-reward": (
            rollout.group_size < 4 and not setup.recipe.teacher.name,
            f"Groups of {rollout.group_size} tie at least {2 ** (1 - rollout.group_size):.0%} of the time "
            "under a pass-or-fail reward.",
        ),
    }
    yield from (make_finding(id, "warning", evidence) for id, (applies, evidence) in risks.items() if applies)


def small_eval(setup: RunSetup) -> Iterator[Finding]:
    recipe = setup.recipe
    items = len(setup.eval_sets.get(recipe.target_set, []))
    if not items:
        evidence = "There is no held-out set, so nothing will show whether the run helped."
        yield make_finding("small-eval", "info", evidence, fix="Set `task.eval`.")
    elif items < recipe.promote.min_items:
        yield make_finding(
            "small-eval",
            "warning" if items < FEW_ITEMS else "info",
            f"`{recipe.target_set}` has {counted(items, 'item')}, which measure an accuracy to within "
            f"{100 * half_width(items):.0f} points. `whyrl promote` will ask for {recipe.promote.min_items:,}.",
        )
