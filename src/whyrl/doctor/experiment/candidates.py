"""A candidate is one change that might mend a run: the fix for a likely cause, or an unusual setting put back.

Changes are under whyrl's recipe keys, whichever trainer made the run. A log may lack any setting.
"""

import math
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, Literal

import numpy as np

from whyrl.doctor.diagnosis import Diagnosis
from whyrl.doctor.experiment.reward_checks import Check, component_cause
from whyrl.doctor.signals import RunSignals
from whyrl.runs import Run
from whyrl.stats.series import median

Settings = Mapping[str, Any]
Changes = dict[str, Any]
Pace = Literal["slower", "faster"] | None

# A prior only orders the arms, and decides how soon a slow one is dropped. It is no calibrated probability.
CHECKED, FAR_OUT, UNUSUAL, POSSIBLE = 0.9, 0.6, 0.25, 0.03
SUSPECTED = 0.15  # From this probability, the doctor's cause names a change that several causes share.
LR_RANGE = 8  # A learning rate this many times above or below the usual one is far out.
PACES: dict[tuple[str, str], Pace] = {
    ("train.lr", "down"): "slower",
    ("train.lr", "up"): "faster",
    ("train.warmup_steps", "up"): "slower",
    ("algorithm.kl_coef", "up"): "slower",
}


@dataclass(frozen=True)
class Candidate:
    changes: Changes
    cause: str | None
    prior: float
    why: str
    # Slower training postpones almost any collapse, and faster training gets almost any run further.
    pace: Pace = None
    is_requested: bool = False  # The user asked for it, so it starts in the first wave.
    parts: tuple["Candidate", ...] = ()  # These are the two changes of a pair.


def _longer_cap(settings: Settings) -> Changes:
    return {"rollout.max_tokens": max(2 * settings["rollout.max_tokens"], 16)}


def _is_reused(settings: Settings) -> bool:
    return bool(settings["algorithm.updates"] * settings["algorithm.epochs"] > 1)


def _kl_cov(settings: Settings) -> Changes:
    """Return KL-Cov at the fraction that helps in the lab. It needs a second update, and TRL does not have it."""
    if "algorithm.cov_fraction" not in settings:
        return REMEDIES["learning-rate"](settings)
    reuse = {} if _is_reused(settings) else {"algorithm.epochs": 2}
    return {"algorithm.clip": "kl-cov", "algorithm.cov_fraction": 0.1, **reuse}


REMEDIES: dict[str, Callable[[Settings], Changes]] = {
    "learning-rate": lambda settings: {"train.lr": float(f"{settings['train.lr'] / 10:.3g}")},
    "entropy-bonus": lambda settings: {"algorithm.entropy_coef": 0.0},
    "off-policy-drift": lambda settings: {"algorithm.updates": 1, "algorithm.epochs": 1},
    "length-cap": _longer_cap,
    "masked-truncation": _longer_cap,
    "turn-cap": lambda settings: {"rollout.max_turns": 2 * settings["rollout.max_turns"]},
    "length-bias": lambda settings: {"algorithm.overlong_buffer": max(1, settings["rollout.max_tokens"] // 2)},
    "binary-reward": lambda settings: {"algorithm.sampling": "dynamic"},
    "weak-kl-anchor": lambda settings: {"algorithm.kl_coef": max(10 * settings["algorithm.kl_coef"], 0.01)},
    "strong-kl-anchor": lambda settings: {"algorithm.kl_coef": 0.0},
    "high-temperature": lambda settings: {"rollout.temperature": min(settings["rollout.temperature"], 1.0)},
    "weight-decay": lambda settings: {"train.weight_decay": 0.0},
    "kl-estimator": lambda settings: {"algorithm.kl_estimator": "k2"},
    "gspo-clip": lambda settings: {"algorithm.clip_low": 3e-4, "algorithm.clip_high": 4e-4},
    "numerics-mismatch": lambda settings: {"algorithm.correction": "token-truncate"},
    "importance-ratio-bias": lambda settings: {"algorithm.correction": "token-truncate"},
}
# These are worth an arm, but often fail, so the guard never applies one on the doctor's word alone.
UNCERTAIN_REMEDIES: dict[str, Callable[[Settings], Changes]] = {
    "sampling-override": lambda settings: {"rollout.temperature": 1.0} if settings["rollout.temperature"] < 0.7 else {},
    "wrong-reference": lambda settings: {"algorithm.kl_coef": 0.0},
    "unchecked-sharpening": _kl_cov,
    "lossy-rollout": lambda settings: {"sampler.quantization": "none"},
    "routing-flips": lambda settings: {"moe.freeze_router" if _is_reused(settings) else "moe.replay": True},
    "expert-overload": lambda settings: {"moe.balance_coef": max(10 * settings["moe.balance_coef"], 0.01)},
    "weak-verifier": lambda settings: {"verifier.weight": 0.0},
}
# Each line has a key, its normal value, the cause if it is to blame, and the tests for unusual and for far out.
RANGES: list[tuple[str, Any, str | None, Callable[[Any], bool], Callable[[Any], bool]]] = [
    ("algorithm.kl_coef", 0.0, "strong-kl-anchor", lambda value: value > 0.1, lambda value: value >= 0.4),
    ("algorithm.entropy_coef", 0.0, "entropy-bonus", lambda value: value >= 0.01, lambda value: value >= 0.05),
    ("rollout.temperature", 1.0, "high-temperature", lambda value: value > 1.25, lambda value: value >= 1.5),
    ("rollout.temperature", 1.0, "sampling-override", lambda value: value < 0.55, lambda value: value < 0.3),
    ("train.weight_decay", 0.0, "weight-decay", lambda value: value > 0.3, lambda value: value >= 2),
    ("train.max_grad_norm", 1.0, "no-gradient", lambda value: value < 1e-3, lambda value: value < 1e-6),
    ("rollout.group_size", 8, "binary-reward", lambda value: value <= 2, lambda value: False),
    ("sampler.quantization", "none", "lossy-rollout", lambda value: value != "none", lambda value: value == "int4"),
    ("sampler.max_staleness", 0, "off-policy-drift", lambda value: value > 2, lambda value: value > 8),
    ("algorithm.overlong_penalty", 1.0, "penalty-outweighs-task", lambda value: value > 1, lambda value: value > 3),
    ("moe.balance_coef", 0.0, None, lambda value: value > 0.1, lambda value: value >= 1),
    ("moe.jitter", 0.0, "routing-flips", lambda value: value > 0.1, lambda value: value >= 0.5),
    ("learner.fp8", False, "numerics-mismatch", bool, lambda value: False),
]


def find_candidates(run: Run, diagnosis: Diagnosis, trained_weights: int | None) -> list[Candidate]:
    """Return the changes that are worth an arm, likeliest first. Each differs from the run's settings."""
    found = [
        *_fixes_of_causes(run.settings, diagnosis),
        *_unusual_settings(run.settings),
        *_tight_limits(run),
        *_learning_rates(run.settings, diagnosis, trained_weights),
    ]
    return merge_candidates(found, run.settings)


def merge_candidates(candidates: Iterable[Candidate], settings: Settings) -> list[Candidate]:
    """Drop what changes nothing, join equal changes under the first cause that is suspected, and sort by prior."""
    merged: dict[str, Candidate] = {}
    for candidate in candidates:
        changes = {key: value for key, value in candidate.changes.items() if value != settings.get(key)}
        first = merged.get(name := repr(sorted(changes.items())), candidate)
        named = first if first.cause and (first.prior >= min(SUSPECTED, candidate.prior)) else candidate
        merged[name] = replace(
            named,
            changes=changes,
            prior=max(first.prior, candidate.prior),
            is_requested=first.is_requested or candidate.is_requested,
            pace=_pace_of(changes, settings),
        )
    return sorted((each for each in merged.values() if each.changes), key=lambda each: -each.prior)


def _pace_of(changes: Changes, settings: Settings) -> Pace:
    paces = {PACES.get((key, str(move))) for key, move in _directions(changes, settings).items()}
    return None if None in paces or not paces else "slower" if "slower" in paces else "faster"


def _directions(changes: Changes, settings: Settings) -> dict[str, Any]:
    """Replace each number by the way in which it moves."""
    numeric = [key for key in changes if {type(changes[key]), type(settings.get(key))} <= {int, float}]
    return changes | {key: "up" if changes[key] > settings[key] else "down" for key in numeric}


def requested(changes: Changes, settings: Settings, candidates: Iterable[Candidate]) -> Candidate:
    """Return a user's change. It takes the cause and the prior of a candidate that moves the same settings alike."""
    alike = (each for each in candidates if _directions(each.changes, settings) == _directions(changes, settings))
    model = next(alike, Candidate(changes, None, POSSIBLE, ""))
    return replace(model, changes=changes, why="you asked for it", is_requested=True)


def _fixes_of_causes(settings: Settings, diagnosis: Diagnosis) -> Iterator[Candidate]:
    remedies = REMEDIES | UNCERTAIN_REMEDIES
    for cause in diagnosis.causes:
        if cause.id in remedies and cause.id != "learning-rate":
            try:
                changes = {key: value for key, value in remedies[cause.id](settings).items() if key in settings}
            except KeyError:  # The log does not hold the setting.
                continue
            yield Candidate(changes, cause.id, cause.probability, f"the doctor gives it {cause.probability:.0%}")


def _unusual_settings(settings: Settings) -> Iterator[Candidate]:
    for key, normal, cause, is_unusual, is_far_out in RANGES:
        if key not in settings:
            continue
        if is_unusual(value := settings[key]):
            yield Candidate({key: normal}, cause, FAR_OUT if is_far_out(value) else UNUSUAL, f"{value} is unusual")
        elif normal == 0 and value:
            yield Candidate({key: normal}, cause, POSSIBLE, "it is not needed for learning")
    reuse = {key: 1 for key in ("algorithm.updates", "algorithm.epochs") if key in settings}
    if (updates := math.prod(settings[key] for key in reuse)) > 1:
        prior = FAR_OUT if updates >= 8 else UNUSUAL if settings.get("algorithm.clip") == "none" else POSSIBLE
        yield Candidate(reuse, "off-policy-drift", prior, f"each rollout is used for {updates} updates")


def _tight_limits(run: Run) -> Iterator[Candidate]:
    """A limit is unusual if it cuts episodes off from the start, and goes on doing so. A collapse reaches it later."""
    signals, settings = RunSignals(run), run.settings
    curves = signals["truncated"], signals["out_of_turns"]
    truncated, out_of_turns = (min(curve.start, median(curve.values)) if curve else 0.0 for curve in curves)
    if truncated >= 0.3 and "rollout.max_tokens" in settings:
        is_masked, why = settings.get("algorithm.mask_truncated"), f"{truncated:.0%} of completions are truncated"
        cause, prior = "masked-truncation" if is_masked else "length-cap", FAR_OUT if truncated >= 0.6 else UNUSUAL
        yield Candidate(longer := _longer_cap(settings), cause, prior, why)
        yield Candidate({key: 4 * value for key, value in longer.items()}, cause, prior / 6, why)
        if is_masked:
            yield Candidate({"algorithm.mask_truncated": False}, cause, prior / 2, why)
    if out_of_turns >= 0.3 and "rollout.max_turns" in settings:
        why = f"{out_of_turns:.0%} of episodes run out of turns"
        yield Candidate(REMEDIES["turn-cap"](settings), "turn-cap", FAR_OUT if out_of_turns >= 0.6 else UNUSUAL, why)


def reward_candidates(run: Run, diagnosis: Diagnosis, checks: Sequence[Check], grader: str) -> Iterator[Candidate]:
    """Yield each auxiliary reward switched off, and a sound `grader`, if there is one, in place of a faulty reward."""
    fault = next((check for check in checks if check.cause and not check.component), None)
    if fault and grader:
        yield Candidate({"reward.correctness": grader}, fault.cause, CHECKED, "the reward failed a check")
    signals, likelihoods = RunSignals(run), {cause.id: cause.probability for cause in diagnosis.causes}
    checked = {check.component: check.cause for check in checks if check.cause}
    weights = run.settings.get("reward.weights") or {}
    names = {*weights, *(spec.rpartition(":")[2] for spec in run.settings.get("reward.auxiliary", ()))}
    # A component's swing is how far it has moved the reward over the run.
    swings = {
        name: weights.get(name, 1.0) * curve.values for name in sorted(names) if (curve := signals[f"reward/{name}"])
    }
    largest = max((np.ptp(values) for values in swings.values()), default=0.0)
    for name, values in swings.items():
        cause = checked.get(name) or component_cause(name, float(values.mean()))
        changes = {f"reward.weights.{name}": 0.0}
        if name in checked:
            yield Candidate(changes, cause, CHECKED, "it puts wrong completions first")
        elif values.any():
            prior = max(POSSIBLE, likelihoods.get(cause, 0.0) * float(np.ptp(values) / (largest or 1)))
            yield Candidate(changes, cause, prior, "it is an auxiliary reward")


def usual_lr(trained_weights: int) -> float:
    """Return a rate for a model or an adapter of this size: 3e-4 for 100,000 weights, and 1e-6 for 10 billion."""
    return 0.1 / math.sqrt(trained_weights)


def _learning_rates(settings: Settings, diagnosis: Diagnosis, trained_weights: int | None) -> Iterator[Candidate]:
    """Yield up to two lower and two higher rates. The first of each is aimed at the usual rate, if that is known."""
    if not (lr := settings.get("train.lr")):
        return
    lower, higher = [lr / 10, lr / 100], [lr * 10, lr * 100]
    priors, whys = {"high": POSSIBLE, "low": POSSIBLE}, dict.fromkeys(("high", "low"), "the rate is a common cause")
    if trained_weights:
        # A long warm-up lowers the mean rate, so the peak may be higher.
        warm_up = min(1.0, settings.get("train.warmup_steps", 0) / settings.get("train.steps", math.inf))
        warm_up = warm_up or settings.get("train.warmup_ratio", 0)
        usual = usual_lr(trained_weights) / (1 - warm_up / 2)
        lower = [min(lr / 3, usual), min(lr / 10, 5 * usual)]
        higher = [max(lr * 3, usual), max(lr * 10, usual / 5)]
        for direction, ratio in (("high", lr / usual), ("low", usual / lr)):
            if ratio >= LR_RANGE / 2:
                priors[direction] = FAR_OUT if ratio >= LR_RANGE else UNUSUAL
                whys[direction] = f"about {usual:.0e} is usual for a model of this size"
    for cause in diagnosis.causes:
        if cause.id == "learning-rate" and cause.probability > priors[cause.direction]:
            priors[cause.direction], whys[cause.direction] = (
                cause.probability,
                f"the doctor gives it {cause.probability:.0%}",
            )
    for direction, (first, second) in (("high", lower), ("low", higher)):
        if priors[direction] == POSSIBLE and max(priors.values()) >= UNUSUAL:
            continue  # The evidence points the other way.
        yield Candidate({"train.lr": float(f"{first:.0e}")}, "learning-rate", priors[direction], whys[direction])
        if priors[direction] > POSSIBLE and not 0.4 < first / second < 2.5:
            yield Candidate(
                {"train.lr": float(f"{second:.0e}")}, "learning-rate", priors[direction] / 2, whys[direction]
            )
