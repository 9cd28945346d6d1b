"""The verifiers in the signatures of TRL and verl."""

from collections.abc import Mapping, Sequence
from typing import Any

from whyrl.errors import InputError
from whyrl.rewards.math_answers import DEFAULT_TIMEOUT, check_math
from whyrl.rewards.text_answers import check_text

REFERENCE_COLUMNS = ("answer", "solution", "ground_truth", "gold", "reference", "golden_answers", "answers", "target")

Completion = str | Sequence[Mapping[str, Any]]


def math_reward(
    completions: Sequence[Completion], *, extract: str = "auto", timeout: float = DEFAULT_TIMEOUT, **columns: Any
) -> list[float | None]:
    """`check_math` for TRL's `reward_funcs`: 1.0, 0.0, or None for unscored."""
    questions = [last_question(prompt) for prompt in columns.get("prompts", [""] * len(completions))]
    return [
        _reward(check_math(last_reply(completion), gold, extract, timeout=timeout, question=question))
        for completion, gold, question in zip(completions, _references(columns), questions, strict=True)
    ]


def text_reward(completions: Sequence[Completion], **columns: Any) -> list[float | None]:
    """`check_text` for TRL's `reward_funcs`: 1.0, 0.0, or None for unscored."""
    pairs = zip(completions, _references(columns), strict=True)
    return [_reward(check_text(last_reply(completion), gold)) for completion, gold in pairs]


def compute_score(
    data_source: Any,
    solution_str: str,
    ground_truth: Any,
    extra_info: Any = None,
    *,
    check: str = "math",
    extract: str = "auto",
    timeout: float = DEFAULT_TIMEOUT,
    **_: Any,
) -> dict[str, float]:
    """A verl `custom_reward_function`. verl has no unscored reward, so those score 0 and are flagged `unscored`."""
    if check not in ("math", "text"):
        raise InputError(f"`check` is {check!r}. Use 'math' or 'text'.")
    if isinstance(ground_truth, Mapping):  # verl's search data sets wrap the accepted answers
        ground_truth = ground_truth.get("target")
    if check == "math":
        # verl does not pass the prompt, but its data scripts keep the question here.
        question = extra_info.get("question") if isinstance(extra_info, Mapping) else None
        verdict = check_math(solution_str, ground_truth, extract, timeout=timeout, question=str(question or ""))
    else:
        verdict = check_text(solution_str, ground_truth)
    score = float(verdict is True)
    return {"score": score, "acc": score, "unscored": float(verdict is None)}


def _references(columns: Mapping[str, Any]) -> Sequence[Any]:
    for name in REFERENCE_COLUMNS:
        if name in columns:
            return columns[name]
    raise InputError(f"The data set has no column of references. Name it one of: {', '.join(REFERENCE_COLUMNS)}.")


def last_reply(completion: Completion) -> str:
    """The model's last words. A tool's output is never graded."""
    return _last_words(completion, "assistant")


def last_question(prompt: Completion | None) -> str:
    return _last_words(prompt or "", "user")


def _last_words(messages: Completion, role: str) -> str:
    if isinstance(messages, str):
        return messages
    turns = [message for message in messages if message.get("role", role) == role]
    content = (turns[-1].get("content") if turns else None) or ""
    return content if isinstance(content, str) else "".join(part.get("text") or "" for part in content)


def _reward(verdict: bool | None) -> float | None:
    return None if verdict is None else float(verdict)
