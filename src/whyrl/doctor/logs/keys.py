"""Decide which key of a log is which signal.

`map_keys` is the entry point. It uses the tables in keys.toml for known frameworks, and otherwise the words in a key.
"""

import re
import tomllib
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from functools import cache, lru_cache
from pathlib import Path
from typing import Any

from whyrl.runs.signals import FAMILIES, is_signal

SYNONYMS = {
    "mean": "avg average averaged",
    "reward": "rewards rew rwd",
    "score": "scores",
    "return": "returns ret",
    "accuracy": "acc accuracies",
    "correct": "correctness",
    "length": "len lengths lens",
    "token": "tokens tok toks",
    "response": "responses resp completion completions comp output outputs gen generation generated",
    "std": "stdev stddev sd",
    "grad": "grads gradient",
    "fraction": "frac rate pct percent share proportion",
    "truncated": "truncation trunc",
    "entropy": "ent",
    "group": "groups",
    "turn": "turns",
    "time": "seconds secs sec duration",
    "step": "steps",
    "episode": "episodes ep",
    "iteration": "iter iters iterations it itr",
    "update": "updates upd",
    "rollout": "rollouts",
    "train": "training",
    "eval": "evaluation val valid validation test dev heldout holdout",
    "memory": "mem vram",
    "kl": "kld",
}
CANONICAL = {variant: word for word, variants in SYNONYMS.items() for variant in variants.split()}
WORD = re.compile(r"[A-Z]+(?![a-z])|[A-Z]?[a-z]+|\d+")
OUTCOMES = ("reward", "score", "return", "accuracy", "correct", "success", "solve", "solved", "pass", "em", "win")
STEP_WORDS = ("step", "iteration", "update", "batch", "rollout", "round", "episode", "epoch")

FRAMEWORKS: dict[str, dict[str, Any]] = tomllib.loads(Path(__file__).with_name("keys.toml").read_text(encoding="utf-8"))
SEPARATORS = str.maketrans("/-. ", "____")
MEAN_STEPS = re.compile(r"(?:\w+/)?(?:mean|avg)_(?:episode_|num_)?steps|episode/length/mean")
MAX_FAMILY_SIZE = 32
STATISTIC_WORDS = frozenset({"std", "min", "max", "median", "step"})


def _word_set(text: str) -> frozenset[str]:
    return frozenset(text.split())


# These say where or how a value was averaged, not what it is.
FILLER = _word_set(
    "mean train step batch episode rollout iteration update epoch policy actor grpo ppo rl dapo rloo reinforce "
    "metrics metric stats log logs data info all env per current value objective optim charts global sample s "
    "history curve list"
)
# These make it another quantity: a spread, an extreme, a smoothed copy, a count or a setting.
OTHER_QUANTITY = _word_set(
    "std var variance min max median best worst last prev previous ema ma smooth smoothed running moving rolling "
    "window cumulative cum count num n number p q time timing runtime second coef coeff weight scale threshold "
    "target baseline advantage advantages adv loss length token delta diff gap change improvement ci se sem stderr "
    "err lower upper range zero nonzero normalized norm centered chosen rejected margin margins hist id index idx "
    "size clip entropy group calls ms counts weights schedule curriculum"
)
# Under `eval/`, these name a measure that is no score, or one of which less is better.
NO_SCORE = _word_set(
    "format penalty kl fraction ratio per sample samples total perplexity ppl bpb bpc error errors mse mae rmse wer "
    "cer ece brier latency throughput speed cost costs toxicity hallucination hallucinations refusal refusals fail "
    "failed failure failures invalid memory response"
)
SMOOTHED = _word_set("ema ma smooth smoothed running moving rolling window last")
CERTAIN_EVAL_WORDS = _word_set(SYNONYMS["eval"]) - {"valid", "test"} | {"eval"}
STEP_EXTRAS = _word_set(
    "global train trainer grpo rl ppo policy outer progress current idx index id num number no eval"
)
WEAK_STEP_EXTRAS = _word_set("optimizer optim opt wandb total env max")
TOTAL_WORDS = _word_set("total overall combined final raw task sum weighted composite verifiable scalar")


@dataclass(frozen=True)
class KeyRule:
    """The words by which a key of an unknown framework is recognised as a signal."""

    signal: str
    spellings: str  # alternatives between commas, best first; all the words of one must be in the key
    extras: str = ""  # what else the key may say, besides FILLER
    unit: str = ""


KEY_RULES = (
    KeyRule("reward_std", "reward std group, reward std within, group std", "in intra prompt"),
    KeyRule("reward_std", "reward std, score std", "total raw", unit="batch std"),
    KeyRule(
        "zero_variance",
        "zero std fraction, zero variance fraction, zero var fraction, zero advantage fraction, zero adv fraction, "
        "zero std ratio, zero variance ratio, zero variance, degenerate group fraction, tied group fraction",
        "reward group",
    ),
    KeyRule("entropy", "entropy, entropy loss", "token response masked"),
    KeyRule(
        "kl",
        "kl ref, kl reference, kl base, kl, kl loss, kl penalty",
        "div divergence to token vs from losses exact est estimate k 1 3",
    ),
    KeyRule("mismatch", "mismatch kl", unit="k3"),
    KeyRule("teacher_kl", "teacher kl, distill kl", "reverse student"),
    KeyRule("clip_fraction", "clip fraction, clipfrac, clipped fraction, clip ratio", "pg token losses"),
    KeyRule("ratio_max", "ratio max", "importance is prob"),
    KeyRule("loss", "loss", "total losses"),
    KeyRule("loss", "loss pg, loss sft, loss lm, loss ce, loss dpo, nll", "losses"),
    KeyRule("lr", "lr, learning fraction"),  # SYNONYMS turns "rate" into "fraction"
    KeyRule("grad_norm", "grad norm, gradnorm, gnorm, gn", "total pre before clip preclip l 2"),
    KeyRule("response_length", "response length, response token, answer length, length mean, length", "token num n"),
    KeyRule("response_length", "seq length", "token", unit="tokens, perhaps with the prompt's"),
    KeyRule("response_length", "response chars, response char, response words", "length", unit="characters or words"),
    KeyRule(
        "truncated",
        "truncated, response clipped ratio, hit max fraction, no eos fraction, overlong fraction",
        "fraction ratio response is length token",
    ),
    KeyRule("turns", "turn", "num n assistant"),
    KeyRule("time/step", "step time, iteration time, time per step", "total perf"),
    KeyRule("memory", "memory gb, memory gi b", "peak max gpu cuda allocated perf"),
)


@dataclass(frozen=True)
class KeyChoice:
    """The log key that was chosen for a signal, with its unit if that differs from the signal's."""

    key: str
    unit: str = ""


class KeyIndex:
    """A log's keys, searchable by the patterns of keys.toml."""

    def __init__(self, keys: Iterable[str]) -> None:
        self.folded = {key: key.translate(SEPARATORS) for key in keys}

    def matching(self, pattern: str) -> dict[str, str]:
        """Return each key that matches the pattern, with the text that stands for `{}` in it."""
        needle = max(re.split(r"\*|\{\}", pattern.translate(SEPARATORS).lower()), key=len)
        likely = ((key, folded) for key, folded in self.folded.items() if needle in folded.lower())
        found = ((key, _compile_pattern(pattern).fullmatch(folded)) for key, folded in likely)
        return {key: key[slice(*match.span(1))].strip("/ ") if match.lastindex else "" for key, match in found if match}

    def first(self, *patterns: str) -> str | None:
        return next((key for pattern in patterns for key in self.matching(pattern)), None)


def detect_framework(keys: KeyIndex) -> str:
    for name, table in FRAMEWORKS.items():
        if any(all(map(keys.matching, mark.split())) for mark in table.get("marks", ())):
            return name
    return "custom"


def map_keys(names: Iterable[str], framework: str, mapping: Mapping[str, str]) -> dict[str, KeyChoice]:
    """Return the key behind each signal: from the user's `mapping`, the framework's table, or else the key's words."""
    names = list(names)
    chosen = {signal: KeyChoice(key) for key, signal in mapping.items() if key in names and is_signal(signal)}
    unassigned = [key for key in names if key not in mapping and not step_rank(key)]
    if turns := next(filter(MEAN_STEPS.fullmatch, unassigned), None):  # An agent's steps in an episode are its turns.
        chosen.setdefault("turns", KeyChoice(turns))
    if framework == "whyrl":
        return {key: KeyChoice(key) for key in unassigned if is_signal(key)} | chosen
    keys = KeyIndex(unassigned)
    tables = [FRAMEWORKS[framework], *([FRAMEWORKS[like]] if (like := FRAMEWORKS[framework].get("like")) else [])]
    misleading = {key for table in tables for pattern in table.get("misleading", ()) for key in keys.matching(pattern)}
    for table in tables:
        _map_from_table(keys, table, misleading, chosen)
    taken = {choice.key for choice in chosen.values()}
    _map_from_words([key for key in unassigned if key not in taken and key not in misleading], chosen)
    return chosen


def _map_from_table(keys: KeyIndex, table: dict[str, Any], misleading: set[str], chosen: dict[str, KeyChoice]) -> None:
    units = {key: unit for pattern, unit in table.get("units", {}).items() for key in keys.matching(pattern)}
    for signal, patterns in table.get("signals", {}).items():
        for pattern in patterns:
            for key, member in keys.matching(pattern).items():
                # A pattern that ends in its name would also take each statistic below that name.
                ends_in_statistic = STATISTIC_WORDS & set(split_words(member)[-1:])
                is_statistic = pattern.endswith("{}") and (key in misleading or ends_in_statistic)
                if not is_statistic and (signal.startswith(("eval/", "reward/")) or not is_eval(key)):
                    _assign(chosen, signal.format(member), KeyChoice(key, units.get(key, "")))


def _map_from_words(keys: list[str], chosen: dict[str, KeyChoice]) -> None:
    # These mean what they say: `verifier/score` is not a reward, nor `behaviour/ran_test` an eval set.
    exact = [key for key in keys if is_signal(key) and not key.startswith(("eval/", "reward/"))]
    for key in (key for key in exact if "/" in key):
        _assign(chosen, key, KeyChoice(key))
    keys = [key for key in keys if "/" not in key or key not in exact]
    for signal, (key, unit) in guess_signals(keys).items():
        _assign(chosen, signal, KeyChoice(key, unit))
    ranks = {key: rank for key in keys if (rank := reward_rank(key))}
    if ranks:
        _assign(chosen, "reward", KeyChoice(min(ranks, key=ranks.__getitem__)))
    if not any(signal.startswith("reward/") for signal in chosen):
        for key in keys:
            if name := component_name(key):
                _assign(chosen, f"reward/{name}", KeyChoice(key))
    if not any(signal.startswith("eval/") for signal in chosen):
        for (name, _), key in sorted((found, key) for key in keys if (found := eval_set_name(key))):
            _assign(chosen, f"eval/{name}", KeyChoice(key))
    if not any(signal.startswith("eval/") for signal in chosen):
        for key in filter(names_only_a_set, keys):
            _assign(chosen, key.lower(), KeyChoice(key))
    for key in exact:
        _assign(chosen, key, KeyChoice(key))


def _assign(chosen: dict[str, KeyChoice], signal: str, choice: KeyChoice) -> None:
    """Assign a key to a signal, unless either is already assigned or the signal's family is full."""
    family = signal.partition("/")[0]
    is_full = family in FAMILIES and sum(name.startswith(f"{family}/") for name in chosen) >= MAX_FAMILY_SIZE
    if signal not in chosen and not is_full and all(other.key != choice.key for other in chosen.values()):
        chosen[signal] = choice


@cache
def _compile_pattern(pattern: str) -> re.Pattern[str]:
    body = re.escape(pattern.translate(SEPARATORS)).replace(r"\*", ".*").replace(r"\{\}", "(.+?)")
    return re.compile(f"(?:train_)?{body}", re.IGNORECASE)


@lru_cache(maxsize=2**14)
def split_words(key: str) -> tuple[str, ...]:
    """Split a key into canonical words: `avgRespLen` becomes (mean, response, length)."""
    return tuple(CANONICAL.get(word, word) for word in map(str.lower, WORD.findall(key)))


def is_eval(key: str) -> bool:
    # "valid" and "test" also describe answers, as in valid_json_rate, test_pass_reward or unit_test_score.
    words = [word.lower() for word in WORD.findall(key)]
    if "train" in split_words(key)[:1] and not {"eval", "val"} & set(words):
        return False
    if re.match(r"(valid|test)/", key, re.IGNORECASE):
        return True
    if {"valid", "test"} & set(words) and CERTAIN_EVAL_WORDS.isdisjoint(words):
        leads = words[0] == "test" and not {"pass", "case", "cases"} & set(words[1:2])
        return leads or set(split_words(key)) <= {"eval", "reward", "accuracy", "score", "loss", "mean"}
    return "eval" in split_words(key)


def guess_signals(keys: Iterable[str]) -> dict[str, tuple[str, str]]:
    """Return the best key, and its unit, for each signal that `KEY_RULES` can find."""
    found: dict[str, tuple[str, str]] = {}
    words = {key: frozenset(split_words(key)) for key in keys if not is_eval(key)}
    for rule in KEY_RULES:
        allowed = FILLER | _word_set(rule.extras)
        for needed in map(_word_set, rule.spellings.split(",")):
            matching = [key for key in words if needed <= words[key] <= needed | allowed]
            if matching:
                found.setdefault(rule.signal, (min(matching, key=lambda key: len(words[key] - {"mean"})), rule.unit))
    return found


@lru_cache(maxsize=2**14)
def reward_rank(key: str) -> tuple[int, ...] | None:
    """Rank `key` as a candidate for the mean total training reward. Lower is better, and None rules it out."""
    words = set(split_words(key)) - FILLER
    outcome = next((word for word in OUTCOMES if word in words), "reward" if words == {"r"} else None)
    if "group" in words and "mean" in split_words(key):
        words.remove("group")
    if outcome is None or is_eval(key) or (words - SMOOTHED) & OTHER_QUANTITY:
        return None
    generic = TOTAL_WORDS | SMOOTHED | {*OUTCOMES, "fraction", "answer", "r"}
    qualifiers = {word for word in words - generic if not word.isdigit()}
    if qualifiers and outcome != "reward" and not words & {"score", "accuracy"}:
        return None
    is_total = bool(words & {"total", "overall", "combined"})
    is_outcome = bool(words & {*OUTCOMES[3:], "answer"})
    is_part = bool(qualifiers) or (outcome == "reward" and is_outcome)
    tier = min(OUTCOMES.index(outcome), 3)
    # Any reward, even one part of it, says more of what was optimised than an accuracy does.
    grade = (0 if not is_part else 3 if "format" not in words else 6) + tier
    tiebreak = (is_part and not is_outcome, len(words - TOTAL_WORDS), not is_total, len(key))
    return grade, bool(words & SMOOTHED), len(qualifiers), *tiebreak


@lru_cache(maxsize=2**14)
def component_name(key: str) -> str | None:
    """Return `format` for `mean_format_reward`, or None if `key` is not the mean of one reward component."""
    words = set(split_words(key))
    is_part = words & {"reward", "accuracy", "correct", "success", "pass"} or split_words(key)[:1] == ("r",)
    if not is_part or is_eval(key) or (words - {"length"} if "reward" in words else words) & OTHER_QUANTITY:
        return None
    name = _drop_words(key, FILLER | {"reward", "r"})
    return name if set(split_words(name)) - TOTAL_WORDS else None


def eval_set_name(key: str) -> tuple[str, tuple[int, ...]] | None:
    """Return the held-out set that `key` scores, and the key's rank among the other keys for that set."""
    words = set(split_words(key))
    order = ("accuracy", "correct", "success", "solve", "solved", "pass", "em", "exact", "score", "reward", "return")
    outcome = next((word for word in (*order, "win", "f") if word in words), None)
    if outcome is None or not is_eval(key) or words & (OTHER_QUANTITY | {"format", "penalty", "kl"}):
        return None
    measure = {*order, "win", "f", "eval", "fraction", "answer", "match", "at", "greedy", "k"}
    name = _drop_words(re.sub(r"(@|(?<=pass)|(?<=at_)|(?<=\bf))\d+", "", key), FILLER | TOTAL_WORDS | measure)
    pass_k = [int(word[:6]) for word in split_words(key)[-1:] if word.isdigit()]
    return name or "heldout", ((*order, "win", "f").index(outcome), *pass_k, len(key))


def names_only_a_set(key: str) -> bool:
    """Return whether `key` is whyrl's own `eval/<set>`, as `eval/gsm8k` is and `eval/perplexity` is not."""
    is_own = key.lower().startswith("eval/") and key.count("/") == 1 and is_signal(key.lower())
    words = set(split_words(key))
    return is_own and not words & (OTHER_QUANTITY | NO_SCORE | set(STEP_WORDS)) and not guess_signals([key[5:]])


@lru_cache(maxsize=2**14)
def step_rank(key: str) -> tuple[int, ...] | None:
    """Rank `key` as a candidate for the step counter. Lower is better, and None rules it out."""
    words = set(split_words(key))
    counter = next((word for word in STEP_WORDS if word in words), None)
    is_setting = words & {"max", "num"} == words - {counter} != set()  # such as `max_steps`
    if counter is None or is_setting or not words <= STEP_EXTRAS | WEAK_STEP_EXTRAS | set(STEP_WORDS):
        return None
    is_last_resort = key == "_step" or bool(words & WEAK_STEP_EXTRAS and "global" not in words) or "eval" in words
    # Beside `episode`, `steps` is how many that episode took.
    place = len(STEP_WORDS) - 2 if key.lower() == "steps" else STEP_WORDS.index(counter)
    return place + 2 * is_last_resort, key.lower() == "steps", "global" not in words, key == "_step", len(words)


def counts_updates(key: str) -> bool:
    """Return whether `key` counts steps, iterations or updates."""
    return step_rank(key) is not None and not {"step", "iteration", "update"}.isdisjoint(split_words(key))


def counts_steps_of_samples(key: str) -> bool:
    """Return whether `key` is the step of a completion. `rollout_index` and `episode_id` only number samples."""
    numbers_samples = not {"rollout", "idx", "index", "id"}.isdisjoint(split_words(key))
    return counts_updates(key) or (step_rank(key) is not None and not numbers_samples)


def _drop_words(key: str, dropped: frozenset[str]) -> str:
    parts = re.split(r"[\s/_.:-]+", key)
    return "_".join(part for part in parts if part and not set(split_words(part)) <= dropped)
