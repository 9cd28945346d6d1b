"""The errors of tomllib and pydantic are reworded here in terms of recipe keys, with a hint at the fix."""

import re
from collections.abc import Iterator, Mapping, Sequence
from difflib import get_close_matches
from typing import Any

from pydantic import ValidationError

from whyrl.errors import did_you_mean
from whyrl.recipe.markers import Trait
from whyrl.recipe.paths import strings_in
from whyrl.recipe.schema import DEFAULTS, keys_marked
from whyrl.recipe.sections import REWARD_MODEL, VERIFIER, SourceConfig

# TRL, verl and common usage have these names for our keys. Spelling distance would not find these.
SYNONYMS = {
    "learning_rate": "train.lr",
    "max_steps": "train.steps",
    "save_steps": "train.checkpoint_every",
    "save_total_limit": "train.keep_checkpoints",
    "lr_scheduler_type": "train.schedule",
    "min_lr_rate": "train.min_lr_ratio",
    "stop_strings": "rollout.stop",
    "report_to": "train.log_to",
    "batch_size": "rollout.prompts",
    "num_generations": "rollout.group_size",
    "n": "rollout.group_size",
    "data": "task.train",
    "dataset": "task.train",
    "max_completion_length": "rollout.max_tokens",
    "max_response_length": "rollout.max_tokens",
    "max_prompt_length": "task.max_prompt_tokens",
    "max_new_tokens": "rollout.max_tokens",
    "beta": "algorithm.kl_coef",
    "epsilon": "algorithm.clip_low",
    "epsilon_high": "algorithm.clip_high",
    "num_iterations": "algorithm.epochs",
    "dtype": "model.precision",
    "model_name_or_path": "model.name",
    "lora_r": "model.lora_rank",
    "target_modules": "model.lora_targets",
    "reward_funcs": "reward.correctness",
    "reward": "reward.correctness",
}
# These sections describe the training itself, and people put a key of one in another.
CORE_SECTIONS = ("", "model", "task", "reward", "rollout", "algorithm", "train")
MISPLACED_KEYS = {"eval.max_tokens": ["rollout.max_tokens"], "eval.data": ["task.eval"], "eval.dataset": ["task.eval"]}
UNSUPPORTED = dict.fromkeys(
    ("min_p", "repetition_penalty", "presence_penalty", "frequency_penalty"),
    " The trainer cannot repeat it, so it would bias every importance ratio. There are `top_p` and `top_k`.",
)
VALUE_HINTS = {
    ("algorithm.name", "gdpo"): " For GDPO, choose grpo and set `reward.normalize = true`.",
}
GRADER_SYNONYMS = {r"judge|rubric|llm": VERIFIER, r"^rm$|classifier": REWARD_MODEL, r"exact|^em$|string": "text"}
BACKSLASH = "Between double quotes, a backslash begins an escape. Use 'single quotes', or double the backslash."
SYNTAX_HINTS = {  # a line that is not TOML gets the hint of the first pattern that it matches
    r"=[\s\[]*[“”„‘’«»]|[“”‘’«»]\]?\s*(#.*)?$": "Its quotes are curly. Retype them as \" or '.",
    r"[\xa0\u2000-\u200f\u202f\u3000\ufeff]": "It has a no-break or invisible space. Retype its spaces.",
    r'".*\\': BACKSLASH,
    r"^\s*```": "Remove the Markdown fence.",
    r"^\s*[\w.-]+\s*:": "This looks like YAML. Write `key = value` under a `[table]`.",
    r"=\s*(?!true|false)(?i:true|false)\b": "Write `true` or `false` in small letters.",
    r"=\s*-?(\d+,\d|\.\d|\d+\.(?!\d))": "Write a number as 0.5, 1e-5 or 1000.",
    r"=\s*(?!true|false)[A-Za-z./~]": 'Put text in quotes, as in name = "grpo".',
}
MULTILINE_KEYS = keys_marked(Trait.MULTILINE)


def explain_syntax_error(error: ValueError, text: str) -> str:
    lines = text.rstrip().split("\n")
    number = int(place[1]) if (place := re.search(r"at line (\d+)", str(error))) else len(lines)
    line = lines[min(number, len(lines)) - 1]
    if re.search("twice|overwrite|redefine", str(error)):
        hint = "It is given twice. Keep one."
    else:
        hint = next((hint for pattern, hint in SYNTAX_HINTS.items() if re.search(pattern, line[:1000])), "")
    return f"{error}.\n  {line.strip()[:200]}\n{hint or '`whyrl recipes quickstart` prints an example.'}"


def control_character_errors(values: Mapping[str, Any]) -> Iterator[str]:
    r"""Yield an error for each accidental escape: "\boxed{}" begins with a backspace, and "data\train" has a tab."""
    sources = train if isinstance(train := values.get("task.train"), list) else []
    own = [(f"task.{key}" if "_" in key else "task.train", value) for each in sources for key, value in each.items()]
    for key, value in (*values.items(), *own):
        if found := re.search("[\b\f]" if key in MULTILINE_KEYS else "[\b\f\n\r\t]", "".join(strings_in(value))):
            escape = {"\b": r"\b", "\f": r"\f"}.get(found[0], repr(found[0]).strip("'"))
            yield f"`{key}` has `{escape}`, which is a control character. {BACKSLASH}"


def explain_validation_error(error: ValidationError) -> list[str]:
    problems: dict[str, str] = {}  # one per key, although a key with two types fails twice
    for issue in error.errors():
        key = ".".join(map(str, issue["loc"][:2]))
        if issue["loc"][:3] == ("task", "train", "sources") and issue["loc"][3:]:
            message = _explain_source_error(issue)
        elif issue["type"] == "extra_forbidden":
            message = f"unknown key `{key}`.{_suggest_key(key)}"
        elif issue["type"] == "missing":
            needed = {"model": "model.name", "task": "task.train"}.get(key, key)
            message = f"`{needed}` is missing."
        elif issue["type"] == "model_type":
            message = f"`{key}` must be a table: write [{key}] and its keys below it."
        else:
            given, wanted = repr(issue["input"])[:80], issue["msg"].split(" ", 1)[1]
            message = f"`{key}` is {given}, but {wanted}."
            if issue["type"] == "literal_error":
                value, choices = str(issue["input"]), issue["ctx"]["expected"].split("'")[1::2]
                message += VALUE_HINTS.get((key, value.lower())) or did_you_mean(value, choices)
        problems.setdefault(key, message)
    return list(problems.values())


def unknown_grader(name: str, built_in: Sequence[str]) -> str:
    """Return the sentences that refuse a grader's name, with the names that it could have."""
    meant = next((each for pattern, each in GRADER_SYNONYMS.items() if re.search(pattern, name.lower())), name)
    listed = ", ".join(f"`{each}`" for each in built_in)
    return f"`{name}` is not {listed} or a function as `file.py:name`.{did_you_mean(meant, built_in)}"


def _explain_source_error(issue: Mapping[str, Any]) -> str:
    number, *key = issue["loc"][3:]
    place = f"source {number + 1} of `task.train`"
    if not key:
        return f'{place} must be a table, as in {{ data = "maths.jsonl", weight = 3 }}.'
    if issue["type"] == "extra_forbidden":
        known = list(SourceConfig.model_fields)
        hint = did_you_mean(key[0], known) or f" A source has: {', '.join(known)}."
        return f"{place} has the unknown key `{key[0]}`.{hint}"
    if issue["type"] == "missing":
        return f"{place} has no `{key[0]}`."
    return f"`{key[0]}` of {place} is {issue['input']!r:.80}, but {issue['msg'].split(' ', 1)[1]}."


def _suggest_key(key: str) -> str:
    """Return a sentence that says what an unknown key may have been meant to be."""
    section, _, name = key.lower().rpartition(".")
    if name in UNSUPPORTED:
        return UNSUPPORTED[name]
    if re.fullmatch(r"(num_|n_|max_|total_)?(train_)?epochs?", name) and (section, name) != ("algorithm", "epoch"):
        if section != "warm_start":
            return " Did you mean `train.epochs`?"
        steps, size = "warm_start.steps", "warm_start.batch_size"
        return f" Length is set in steps: for one pass over the data, set `{steps}` to its rows divided by `{size}`."
    matches = [SYNONYMS[close] for close in get_close_matches(name, SYNONYMS, n=1, cutoff=0.9)]
    matches = matches or [known for known in DEFAULTS if known.endswith(f".{name}")]
    if (
        section not in CORE_SECTIONS
    ):  # `warm_start.learning_rate` is not `train.lr`, and `teacher.dtype` not the policy's.
        own = [f"{section}.{known.partition('.')[2]}" for known in matches]
        matches = [known for known in own if known in DEFAULTS][:1] or MISPLACED_KEYS.get(key, [])
    elif "_" not in name:  # A plain word means something else in a section with its own subject.
        matches = [known for known in matches if known.partition(".")[0] in CORE_SECTIONS]
    if matches:
        return f" Did you mean {' or '.join(f'`{known}`' for known in matches)}?"
    prefix = f"{section}." if section else ""
    siblings = sorted({known.removeprefix(prefix).split(".")[0] for known in DEFAULTS if known.startswith(prefix)})
    return did_you_mean(name, siblings) or f" Known here: {', '.join(siblings)}."
