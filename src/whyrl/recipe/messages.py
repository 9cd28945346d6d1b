"""What tomllib and pydantic find wrong with a recipe, in the recipe's own terms."""

import re
from collections.abc import Iterator, Mapping
from difflib import get_close_matches
from typing import Any

from pydantic import ValidationError

from whyrl.errors import did_you_mean

# What TRL, verl and common usage call our keys. Spelling distance would not find these.
OTHER_NAMES = {
    "learning_rate": "train.lr",
    "max_steps": "train.steps",
    "save_steps": "train.checkpoint_every",
    "save_total_limit": "train.keep_checkpoints",
    "lr_scheduler_type": "train.schedule",
    "report_to": "train.log_to",
    "batch_size": "rollout.prompts",
    "num_generations": "rollout.group_size",
    "n": "rollout.group_size",
    "data": "task.train",
    "dataset": "task.train",
    "max_completion_length": "rollout.max_tokens",
    "max_response_length": "rollout.max_tokens",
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
# These tables describe the training itself, and people put a key of one in another.
RUN_TABLES = ("", "model", "task", "reward", "rollout", "algorithm", "train")
SHARED = {"eval.max_tokens": ["rollout.max_tokens"], "eval.data": ["task.eval"], "eval.dataset": ["task.eval"]}
RUN_LENGTH = ("train.steps", "rollout.prompts")
NOT_OFFERED = dict.fromkeys(
    ("top_p", "top_k", "min_p", "repetition_penalty"),
    " whyrl samples from the whole distribution, since cutting it would bias every importance ratio.",
)
BACKSLASH = "Between double quotes, a backslash begins an escape. Use 'single quotes', or double the backslash."
SLIPS = {  # in a line that is not TOML, the first that matches
    r"=[\s\[]*[“”„‘’«»]|[“”‘’«»]\]?\s*(#.*)?$": "Its quotes are curly. Retype them as \" or '.",
    r"[\xa0\u2000-\u200f\u202f\u3000\ufeff]": "It has a no-break or invisible space. Retype its spaces.",
    r'".*\\': BACKSLASH,
    r"^\s*```": "Remove the Markdown fence.",
    r"^\s*[\w.-]+\s*:": "This looks like YAML. Write `key = value` under a `[table]`.",
    r"=\s*(?!true|false)(?i:true|false)\b": "Write `true` or `false` in small letters.",
    r"=\s*-?(\d+,\d|\.\d|\d+\.(?!\d))": "Write a number as 0.5, 1e-5 or 1000.",
    r"=\s*(?!true|false)[A-Za-z./~]": 'Put text in quotes, as in name = "grpo".',
}
# These may have line breaks.
PROSE = ("task.system_prompt", "task.prompt_template", "verifier.criteria", "model.chat_template_kwargs", "vllm.args")


def explain_syntax(error: ValueError, text: str) -> str:
    lines = text.rstrip().split("\n")
    number = int(place[1]) if (place := re.search(r"at line (\d+)", str(error))) else len(lines)
    line = lines[min(number, len(lines)) - 1]
    if re.search("twice|overwrite|redefine", str(error)):
        cure = "It is given twice. Keep one."
    else:
        cure = next((cure for slip, cure in SLIPS.items() if re.search(slip, line[:1000])), "")
    return f"{error}.\n  {line.strip()[:200]}\n{cure or '`whyrl recipes quickstart` prints an example.'}"


def swallowed_backslashes(values: Mapping[str, Any]) -> Iterator[str]:
    r"""In TOML, "\boxed{}" begins with a backspace, and "data\train.jsonl" has a tab."""
    for key, value in values.items():
        texts = value.values() if isinstance(value, dict) else value if isinstance(value, list) else [value]
        if found := re.search("[\b\f]" if key in PROSE else "[\b\f\n\r\t]", "".join(map(str, texts))):
            escape = {"\b": r"\b", "\f": r"\f"}.get(found[0], repr(found[0]).strip("'"))
            yield f"`{key}` has `{escape}`, which is a control character. {BACKSLASH}"


def explain(error: ValidationError, keys: list[str]) -> list[str]:
    problems: dict[str, str] = {}  # one a key, though a key of two types fails twice
    for issue in error.errors():
        key = ".".join(map(str, issue["loc"][:2]))
        if issue["type"] == "extra_forbidden":
            message = f"unknown key `{key}`.{suggestion(key, keys)}"
        elif issue["type"] == "missing":
            needed = {"model": "model.name", "task": "task.train"}.get(key, key)
            message = f"`{needed}` is missing."
        elif issue["type"] == "model_type":
            message = f"`{key}` must be a table: write [{key}] and its keys below it."
        else:
            given, wanted = repr(issue["input"])[:80], issue["msg"].split(" ", 1)[1]
            message = f"`{key}` is {given}, but {wanted}."
            if issue["type"] == "literal_error":
                message += did_you_mean(str(issue["input"]), issue["ctx"]["expected"].split("'")[1::2])
        problems.setdefault(key, message)
    return list(problems.values())


def suggestion(key: str, keys: list[str]) -> str:
    table, _, name = key.lower().rpartition(".")
    if name in NOT_OFFERED:
        return NOT_OFFERED[name]
    if re.fullmatch(r"(num_|n_|max_|total_)?(train_)?epochs?", name) and (table, name) != ("algorithm", "epoch"):
        steps, size = ("warm_start.steps", "warm_start.batch_size") if table == "warm_start" else RUN_LENGTH
        return f" Length is set in steps: for one pass over the data, set `{steps}` to its rows divided by `{size}`."
    meant = [OTHER_NAMES[close] for close in get_close_matches(name, OTHER_NAMES, n=1, cutoff=0.9)]
    meant = meant or [known for known in keys if known.endswith(f".{name}")]
    if table not in RUN_TABLES:  # `warm_start.learning_rate` is not `train.lr`, and `teacher.dtype` not the policy's.
        own = [f"{table}.{known.partition('.')[2]}" for known in meant]
        meant = [known for known in own if known in keys][:1] or SHARED.get(key, [])
    elif "_" not in name:  # A plain word means something else in a table with its own subject.
        meant = [known for known in meant if known.partition(".")[0] in RUN_TABLES]
    if meant:
        return f" Did you mean {' or '.join(f'`{known}`' for known in meant)}?"
    siblings = sorted({known.split(".")[bool(table)] for known in keys if not table or known.startswith(f"{table}.")})
    return did_you_mean(name, siblings) or f" Known here: {', '.join(siblings)}."
