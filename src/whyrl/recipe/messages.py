"""pydantic's complaints about a recipe, in the recipe's own terms."""

from difflib import get_close_matches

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
    "max_completion_length": "rollout.max_tokens",
    "max_response_length": "rollout.max_tokens",
    "max_new_tokens": "rollout.max_tokens",
    "beta": "algorithm.kl_coef",
    "epsilon": "algorithm.clip_low",
    "epsilon_high": "algorithm.clip_high",
    "num_iterations": "algorithm.epochs",
    "dtype": "model.precision",
    "reward_funcs": "reward.correctness",
    "reward": "reward.correctness",
}
NOT_OFFERED = dict.fromkeys(
    ("top_p", "top_k", "min_p", "repetition_penalty"),
    " whyrl samples from the whole distribution, since cutting it would bias every importance ratio.",
)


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
    if close := get_close_matches(name, OTHER_NAMES, n=1, cutoff=0.9):
        return f" Did you mean `{OTHER_NAMES[close[0]]}`?"
    if elsewhere := [known for known in keys if known.endswith(f".{name}")]:
        return f" Did you mean {' or '.join(f'`{known}`' for known in elsewhere)}?"
    siblings = sorted({known.split(".")[bool(table)] for known in keys if not table or known.startswith(f"{table}.")})
    return did_you_mean(name, siblings) or f" Known here: {', '.join(siblings)}."
