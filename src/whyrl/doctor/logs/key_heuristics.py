"""What a home-made key means, going by the words in it."""

import re
from collections.abc import Iterable
from dataclasses import dataclass
from functools import lru_cache


def _set(text: str) -> frozenset[str]:
    return frozenset(text.split())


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

# These say where or how a value was averaged, not what it is.
FILLER = _set(
    "mean train step batch episode rollout iteration update epoch policy actor grpo ppo rl dapo rloo reinforce "
    "metrics metric stats log logs data info all env per current value objective optim charts global sample s "
    "history curve list"
)
# These make it another quantity: a spread, an extreme, a smoothed copy, a count or a setting.
OTHER = _set(
    "std var variance min max median best worst last prev previous ema ma smooth smoothed running moving rolling "
    "window cumulative cum count num n number p q time timing runtime second coef coeff weight scale threshold "
    "target baseline advantage advantages adv loss length token delta diff gap change improvement ci se sem stderr "
    "err lower upper range zero nonzero normalized norm centered chosen rejected margin margins hist id index idx "
    "size clip entropy group calls ms"
)
SMOOTHED = _set("ema ma smooth smoothed running moving rolling window last")
WHOLE = _set("total overall combined final raw task sum weighted composite verifiable scalar")
OUTCOMES = ("reward", "score", "return", "accuracy", "correct", "success", "solve", "solved", "pass", "em", "win")
STEP_WORDS = ("step", "iteration", "update", "batch", "rollout", "round", "episode", "epoch")


@dataclass(frozen=True)
class KeyRule:
    signal: str
    spellings: str  # alternatives between commas, best first; all the words of one must be in the key
    extras: str = ""  # what else the key may say, besides FILLER
    unit: str = ""


RULES = (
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
    KeyRule("lr", "lr, learning fraction"),  # "rate" is spelt "fraction" here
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


@lru_cache(maxsize=2**14)
def words(key: str) -> tuple[str, ...]:
    """`avgRespLen` is (mean, response, length)."""
    return tuple(CANONICAL.get(word, word) for word in map(str.lower, WORD.findall(key)))


def is_eval(key: str) -> bool:
    # "valid" and "test" also describe answers, as in valid_json_rate, test_pass_reward or unit_test_score.
    said = [word.lower() for word in WORD.findall(key)]
    if "train" in words(key)[:1] and not {"eval", "val"} & set(said):
        return False
    if re.match(r"(valid|test)/", key, re.IGNORECASE):
        return True
    if {"valid", "test"} & set(said) and not (set(said) & (_set(SYNONYMS["eval"]) - {"valid", "test"} | {"eval"})):
        leads = said[0] == "test" and not {"pass", "case", "cases"} & set(said[1:2])
        return leads or set(words(key)) <= {"eval", "reward", "accuracy", "score", "loss", "mean"}
    return "eval" in words(key)


def guess(keys: Iterable[str]) -> dict[str, tuple[str, str]]:
    """The best key, and its unit, for each signal that RULES can find."""
    found: dict[str, tuple[str, str]] = {}
    said = {key: frozenset(words(key)) for key in keys if not is_eval(key)}
    for rule in RULES:
        allowed = FILLER | _set(rule.extras)
        for needed in map(_set, rule.spellings.split(",")):
            fitting = [key for key, has in said.items() if needed <= has and has - needed <= allowed]
            if fitting:
                found.setdefault(rule.signal, (min(fitting, key=lambda key: len(said[key] - {"mean"})), rule.unit))
    return found


@lru_cache(maxsize=2**14)
def reward_rank(key: str) -> tuple[int, ...] | None:
    """How surely `key` is the mean total training reward: lower is surer, None is never."""
    said = set(words(key)) - FILLER
    outcome = next((word for word in OUTCOMES if word in said), "reward" if said == {"r"} else None)
    if "group" in said and "mean" in words(key):
        said.remove("group")
    if outcome is None or is_eval(key) or (said - SMOOTHED) & OTHER:
        return None
    own = said - WHOLE - SMOOTHED - {*OUTCOMES, "fraction", "answer", "r"} - {word for word in said if word.isdigit()}
    if own and outcome != "reward" and not said & {"score", "accuracy"}:
        return None
    is_part = bool(own) or (outcome == "reward" and bool(said & {*OUTCOMES[3:], "answer"}))
    is_total = bool(said & {"total", "overall", "combined"})
    is_outcome = bool(said & {*OUTCOMES[3:], "answer"})
    tier = min(OUTCOMES.index(outcome), 3)
    # Any reward, even one part of it, says more of what was optimised than an accuracy does.
    grade = (0 if not is_part else 3 if "format" not in said else 6) + tier
    return grade, bool(said & SMOOTHED), len(own), is_part and not is_outcome, len(said - WHOLE), not is_total, len(key)


@lru_cache(maxsize=2**14)
def component_name(key: str) -> str | None:
    """`format` for `mean_format_reward`; None if `key` is not the mean of one part of the reward."""
    said = set(words(key))
    is_part = said & {"reward", "accuracy", "correct", "success", "pass"} or words(key)[:1] == ("r",)
    if not is_part or is_eval(key) or (said - {"length"} if "reward" in said else said) & OTHER:
        return None
    name = _without(key, FILLER | {"reward", "r"})
    return name if set(words(name)) - WHOLE else None


def eval_set(key: str) -> tuple[str, tuple[int, ...]] | None:
    """The held-out set that `key` scores, and the key's rank among others on that set."""
    said = set(words(key))
    order = ("accuracy", "correct", "success", "solve", "solved", "pass", "em", "exact", "score", "reward", "return")
    outcome = next((word for word in (*order, "win", "f") if word in said), None)
    if outcome is None or not is_eval(key) or said & (OTHER | {"format", "penalty", "kl"}):
        return None
    measure = {*order, "win", "f", "eval", "fraction", "answer", "match", "at", "greedy", "k"}
    name = _without(re.sub(r"(@|(?<=pass)|(?<=at_)|(?<=\bf))\d+", "", key), FILLER | WHOLE | measure)
    tries = [int(word[:6]) for word in words(key)[-1:] if word.isdigit()]
    return name or "heldout", ((*order, "win", "f").index(outcome), *tries, len(key))


@lru_cache(maxsize=2**14)
def step_rank(key: str) -> tuple[int, ...] | None:
    """How surely `key` counts training steps: lower is surer, None is never."""
    said = set(words(key))
    counter = next((word for word in STEP_WORDS if word in said), None)
    prefixes = _set("global train trainer grpo rl ppo policy outer progress current idx index id num number no eval")
    late = _set("optimizer optim opt wandb total env max")
    if (
        counter is None
        or not said <= prefixes | late | set(STEP_WORDS)
        or said & {"max", "num"} == said - {counter} != set()
    ):
        return None
    is_last_resort = key == "_step" or bool(said & late and "global" not in said) or "eval" in said
    # Beside `episode`, `steps` is how many that episode took.
    place = len(STEP_WORDS) - 2 if key.lower() == "steps" else STEP_WORDS.index(counter)
    return place + 2 * is_last_resort, key.lower() == "steps", "global" not in said, key == "_step", len(said)


def counts_updates(key: str) -> bool:
    """Whether `key` counts steps, iterations or updates."""
    return step_rank(key) is not None and not {"step", "iteration", "update"}.isdisjoint(words(key))


def counts_steps_of_samples(key: str) -> bool:
    """Beside a completion, `rollout_index` and `episode_id` number the samples of one step."""
    return counts_updates(key) or (step_rank(key) is not None and _set("rollout idx index id").isdisjoint(words(key)))


def _without(key: str, dropped: frozenset[str]) -> str:
    parts = re.split(r"[\s/_.:-]+", key)
    return "_".join(part for part in parts if part and not set(words(part)) <= dropped)
