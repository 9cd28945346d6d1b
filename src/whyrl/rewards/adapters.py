"""This module offers the graders in the signatures of TRL and verl, and gates auxiliary rewards on correctness."""

import math
from collections.abc import Mapping, Sequence
from typing import Any

from whyrl.errors import InputError
from whyrl.rewards.math.extract import Truncated
from whyrl.rewards.math.grader import DEFAULT_TIMEOUT, check_math
from whyrl.rewards.text_answers import check_text

REFERENCE_COLUMNS = ("answer", "solution", "ground_truth", "gold", "reference", "golden_answers", "answers", "target")
MAX_BARE_ANSWER_CHARS = 64  # A completion this short has not reached a token limit.

Completion = str | Sequence[Mapping[str, Any]]


def math_reward(
    completions: Sequence[Completion], *, extract: str = "auto", timeout: float = DEFAULT_TIMEOUT, **columns: Any
) -> list[float | None]:
    """Apply `check_math` as one of TRL's `reward_funcs`. Each reward is 1.0, 0.0, or None for unscored."""
    questions = [last_question(prompt) for prompt in columns.get("prompts", [""] * len(completions))]
    return [
        _reward(check_math(reply, gold, extract, timeout=timeout, question=question))
        for reply, gold, question in zip(_replies(completions, columns), _references(columns), questions, strict=True)
    ]


def text_reward(completions: Sequence[Completion], **columns: Any) -> list[float | None]:
    """Apply `check_text` as one of TRL's `reward_funcs`. Each reward is 1.0, 0.0, or None for unscored."""
    pairs = zip(_replies(completions, columns), _references(columns), strict=True)
    return [_reward(check_text(reply, gold)) for reply, gold in pairs]


def compute_score(
    data_source: Any,
    solution_str: str,
    ground_truth: Any,
    extra_info: Any = None,
    *,
    check: str = "math",
    extract: str | None = None,
    timeout: float = DEFAULT_TIMEOUT,
    **_: Any,
) -> dict[str, float]:
    """Grade as a verl `custom_reward_function`. verl has no unscored reward, so those get 0 and an `unscored` flag.

    verl does not say which completions were truncated, so by default a long one must mark its answer.
    """
    if check not in ("math", "text"):
        raise InputError(f"`check` is {check!r}. Use 'math' or 'text'.")
    if isinstance(ground_truth, Mapping):  # verl's search data sets wrap the accepted answers.
        ground_truth = ground_truth.get("target")
    if check == "math":
        # verl does not pass the prompt, but its data scripts keep the question here.
        question = extra_info.get("question") if isinstance(extra_info, Mapping) else None
        may_be_truncated = extract is None and len(solution_str) > MAX_BARE_ANSWER_CHARS
        reply = Truncated(solution_str) if may_be_truncated else solution_str
        verdict = check_math(
            reply, ground_truth, "auto" if extract is None else extract, timeout=timeout, question=str(question or "")
        )
    else:
        verdict = check_text(solution_str, ground_truth)
    score = float(verdict is True)
    return {"score": score, "acc": score, "unscored": float(verdict is None)}


def _replies(completions: Sequence[Completion], columns: Mapping[str, Any]) -> list[str]:
    """Mark the completions that the token limit cut off, which TRL shows only in `completion_ids`.

    One that is shorter than the longest has ended by itself, so its last token is a stop token.
    """
    replies = list(map(last_reply, completions))
    sampled = [list(ids) for ids in columns.get("completion_ids") or ()]
    if len(sampled) != len(replies) or not all(sampled):
        return replies
    longest = max(map(len, sampled), default=0)
    stop_ids = {ids[-1] for ids in sampled if len(ids) < longest}
    if not stop_ids and len({ids[-1] for ids in sampled}) == 1:  # They may all have stopped at the same length.
        return replies
    return [reply if ids[-1] in stop_ids else Truncated(reply) for reply, ids in zip(replies, sampled, strict=True)]


def _references(columns: Mapping[str, Any]) -> Sequence[Any]:
    for name in REFERENCE_COLUMNS:
        if name in columns:
            return columns[name]
    raise InputError(f"The data set has no column of references. Name it one of: {', '.join(REFERENCE_COLUMNS)}.")


def last_reply(completion: Completion) -> str:
    """Return the last assistant message, so that a tool's output is never graded."""
    return _last_content(completion, "assistant")


def last_question(prompt: Completion | None) -> str:
    return _last_content(prompt or "", "user")


def _last_content(messages: Completion, role: str) -> str:
    if isinstance(messages, str):
        return messages
    turns = [message for message in messages if message.get("role", role) == role]
    content = (turns[-1].get("content") if turns else None) or ""
    return content if isinstance(content, str) else "".join(part.get("text") or "" for part in content)


def _reward(verdict: bool | None) -> float | None:
    return None if verdict is None else float(verdict)


def gated(correctness: float | None, auxiliary: float | None) -> float | None:
    """Return `c + c * sigmoid(c) * auxiliary`, so that auxiliary rewards count only as far as the answer is correct.

    Unscored correctness (None or NaN) stays unscored. An auxiliary of None or NaN does not apply.
    """
    if correctness is None or math.isnan(correctness):
        return None
    # Below zero the formula would turn a bonus into a penalty, so a grader that scores -1 keeps the gate shut.
    if correctness <= 0 or auxiliary is None or math.isnan(auxiliary):
        return float(correctness)
    return correctness + correctness / (1 + math.exp(-correctness)) * auxiliary
