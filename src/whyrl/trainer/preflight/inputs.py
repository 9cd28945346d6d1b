"""These checks cover the data, the settings and the disk. They need neither the reward nor the weights."""

import re
import shutil
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from whyrl.doctor.diagnosis import Finding, Severity
from whyrl.errors import InputError
from whyrl.formatting import counted
from whyrl.recipe.schema import Recipe
from whyrl.recipe.sections import REWARD_MODEL, VERIFIER
from whyrl.rewards import check_math, check_text
from whyrl.stats.paired import half_width
from whyrl.trainer.eval_items import trained_on
from whyrl.trainer.preflight.findings import make_finding, mark_invalidating, question, spread
from whyrl.trainer.preflight.memory.model_dims import dims_of
from whyrl.trainer.preflight.word_answers import check_word_answers
from whyrl.trainer.setup import RunSetup

CRITICAL_OVERLAP = 0.05  # this fraction of an eval set is as large as the gains that people report
CRITICAL_BAD_REFERENCES = 0.2
FEW_ITEMS = 100
# A spreadsheet turns an answer such as 1/2 or -x+1 into one of these when it is typed into a cell.
SPREADSHEET_DAMAGE = re.compile(
    r"\d{{4}}-\d\d-\d\d|"
    r"\d\d?-{month}|{month}-\d\d|\d\d?([/.])\d\d?\1\d{{4}}|#(?:NAME\?|VALUE!|REF!|DIV/0!|N/A)".format(
        month="(?:Jan|Feb|Mar|Apr|May|Jun|Jul|Aug|Sep|Oct|Nov|Dec)"
    )
)
TOY_MODEL_WEIGHTS = 10**7  # the usual learning rates do not apply to a smaller model


class ModelSize(NamedTuple):
    total: int  # weights
    trained: int


def check_inputs(setup: RunSetup, out: Path, references: int) -> list[Finding]:
    """Return the findings on a run's inputs. `references` is how many reference answers of each set to read."""
    size = model_size(setup)
    return [
        *check_overlap(setup),
        *check_references(setup, references),
        *check_word_answers(setup),
        *check_disk(setup.recipe, size, out),
        *check_learning_rate(setup.recipe, size),
        *(make_finding(id, "warning", evidence) for id, evidence in risky_settings(setup)),
        *check_eval_size(setup),
    ]


def check_overlap(setup: RunSetup) -> Iterator[Finding]:
    for name, items in setup.eval_sets.items():
        if shared := trained_on(setup, items):
            severity: Severity = "critical" if len(shared) >= CRITICAL_OVERLAP * len(items) else "warning"
            evidence = f"{len(shared):,} of the {counted(len(items), 'item')} of `{name}` are also trained on."
            examples = [f"{item.place}: {question(item.prompt)}" for item in shared[:2]]
            yield mark_invalidating(make_finding("eval-overlap", severity, evidence, examples), [name])


def check_references(setup: RunSetup, count: int) -> Iterator[Finding]:
    """Report references that a built-in grader rejects as their own answer, so that no completion can match them."""
    recipe = setup.recipe
    sets = [(n or "task.train", setup.problems_of(n), recipe.for_source(n).reward.correctness) for n in setup.weights]
    for name, problems, spec in (*sets, *((n, items, recipe.grader_of(n)) for n, items in setup.eval_sets.items())):
        if (grader := {"math": check_math, "text": check_text}.get(spec)) is None:
            continue
        read = spread([each for each in problems if each.answer is not None], count)  # a teacher's prompts need none
        damaged = [each for each in read if grader is check_math and SPREADSHEET_DAMAGE.fullmatch(each.answer or "")]
        if bad := damaged + [e for e in read if not grader(f"\\boxed{{{e.answer}}}", e.answer) and e not in damaged]:
            severity: Severity = "critical" if len(bad) >= CRITICAL_BAD_REFERENCES * len(read) else "warning"
            evidence = f"Of {counted(len(read), 'reference')} read from `{name}`, the grader cannot use {len(bad):,}."
            fix = "A spreadsheet has read them as dates or formulas. Format the column as text, and type them again."
            examples = [f"{each.place}: {each.answer}" for each in bad[:2]]
            yield make_finding("bad-reference", severity, evidence, examples, fix=fix if damaged else "")


def model_size(setup: RunSetup) -> ModelSize:
    dims = dims_of(setup.source.config, setup.source.name)
    return ModelSize(dims.weights, dims.trained(setup.recipe.model))


def check_disk(recipe: Recipe, size: ModelSize, out: Path) -> Iterator[Finding]:
    # Each trained weight stores an fp32 value, Adam's two moments, and the reference if there is one.
    checkpoint = size.trained * (16 if recipe.algorithm.kl_coef else 12)
    keeps_best = bool(recipe.eval.every)
    saves = -(-recipe.train.steps // recipe.train.checkpoint_every) + bool(recipe.warm_start.data) + 2 * keeps_best
    kept = recipe.train.keep_checkpoints + keeps_best  # the guard saves its own only while there is room for them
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


def check_learning_rate(recipe: Recipe, size: ModelSize) -> Iterator[Finding]:
    if size.total < TOY_MODEL_WEIGHTS or recipe.algorithm.is_supervised:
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


def risky_settings(setup: RunSetup) -> Iterator[tuple[str, str]]:
    """Yield a catalogue id and the evidence for each setting that is known to break runs."""
    algorithm, rollout = setup.recipe.algorithm, setup.recipe.rollout
    if algorithm.is_supervised:
        return
    updates, config = algorithm.updates * algorithm.epochs, setup.source.config.get_text_config()
    if algorithm.entropy_coef > 0:
        bonus = algorithm.entropy_coef
        yield "entropy-bonus", f"`algorithm.entropy_coef` is {bonus:g}: a bonus can drive entropy up without limit."
    if setup.recipe.sampler.max_staleness > 0 and algorithm.correction == "none":
        yield "off-policy-drift", "`sampler.max_staleness` lets the sampler lag, and `algorithm.correction` is none."
    elif updates > 1 and algorithm.clip == "none":
        yield "off-policy-drift", f"Each rollout gets {updates} updates, and `algorithm.clip` is none."
    if algorithm.ratio == "sequence" and algorithm.clip == "ppo" and algorithm.clip_high >= 0.05:
        clip = algorithm.clip_high
        yield (
            "gspo-clip",
            f"A sequence's ratio stays near 1, so a clip of {clip:g} acts only on very short completions.",
        )
    if algorithm.kl_coef > 0 and (algorithm.kl_in, algorithm.kl_estimator) == ("loss", "k3"):
        yield "kl-estimator", "Plain k3 in the loss does not have the gradient of the KL that it measures."
    if algorithm.kl_coef > 0 and (algorithm.kl_in, algorithm.baseline) == ("reward", "group-std"):
        evidence = (
            "With KL in the reward and `algorithm.baseline` at group-std, a group with equal scores gets full-size "
            "advantages from its KL alone, however small `algorithm.kl_coef` is."
        )
        yield "advantage-computation", evidence
    if updates > 1 and algorithm.ratio == "token" and getattr(config, "num_experts_per_tok", None):
        evidence = f"This model routes tokens to experts, and takes {updates} updates per rollout on per-token ratios."
        yield "routing-flips", evidence
    if setup.recipe.reward.weights.get("false_claim") and setup.recipe.reward.combine == "gate":
        evidence = "`reward.combine` is gate, so the weight of `false_claim` applies to no episode that failed."
        yield "unpunished-claims", evidence
    may_be_binary = not set(setup.recipe.rewards) <= {VERIFIER, REWARD_MODEL}
    if rollout.group_size < 4 and may_be_binary and not setup.recipe.teacher.name:
        size, chance = rollout.group_size, 2 ** (1 - rollout.group_size)
        yield "binary-reward", f"Under a binary reward, at least {chance:.0%} of groups of {size} have zero variance."


def require_effective_claim_penalty(setup: RunSetup) -> None:
    """Refuse a weight on false claims that the gate would cancel in every episode."""
    recipe = setup.recipe
    is_gated = recipe.reward.combine == "gate" and recipe.task.env == "swe"
    if is_gated and recipe.reward.weights.get("false_claim"):
        raise InputError(
            "`reward.weights.false_claim` would have no effect: only a failed episode can make a false claim, and "
            '`reward.combine = "gate"` drops its other rewards. Set `reward.combine = "sum"`, or remove the weight.'
        )


def check_eval_size(setup: RunSetup) -> Iterator[Finding]:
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
