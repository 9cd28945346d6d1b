"""Read NeMo Gym's rollouts, which are items of OpenAI's Responses API, and NeMo-RL's `train_data_step*.jsonl`."""

from collections.abc import Iterator, Mapping
from typing import Any

from whyrl.doctor.logs.rollout_records.columns import (
    Record,
    add_known,
    finite_number,
    new_record,
    numbers_in,
    to_label,
    whole_number,
)
from whyrl.doctor.logs.rollout_records.messages import is_chat, lookup, objects_in, split_opening, to_text, to_tools

CORRECTNESS_KEYS = ("is_correct", "correct", "accuracy")


def read_gym_rollout(row: Mapping[str, Any]) -> Iterator[Record]:
    request, response = row["responses_create_params"], row["response"]
    items = lookup(response, "output")
    if not isinstance(items, list):
        return
    if items and isinstance(items[-1], list):  # An agent may save the context of each turn, and the last has them all.
        opening, replies = split_opening(items_to_messages(items[-1]))
    else:
        opening, replies = [], items_to_messages(items)
        while replies and replies[0]["role"] != "assistant":  # The environment may speak first.
            opening.append(replies.pop(0))
    opening = [*request_messages(request), *opening]
    parts = {key: value for key, value in row.items() if key.endswith("_reward") or key in CORRECTNESS_KEYS}
    record = new_record(
        opening, replies, row.get("reward"), numbers_in(parts) | numbers_in(row.get("reward_components"))
    )
    turns = [len(ids) for item in objects_in(items) if isinstance(ids := item.get("generation_token_ids"), list)]
    is_agent, is_counted = "messages" in record, len(turns) == sum(reply["role"] == "assistant" for reply in replies)
    error = lookup(response, "error", "message") or lookup(response, "error")
    yield add_known(
        record,
        id=to_label(row.get("_ng_task_index")),
        answer=row.get("expected_answer", row.get("answer")),
        source=to_label(lookup(row, "agent_ref", "name")),
        stop="length" if lookup(response, "incomplete_details", "reason") == "max_output_tokens" else "stop",
        error=str(error) if error else None,
        length=sum(turns) or whole_number(lookup(response, "usage", "output_tokens")) or None,
        tools=to_tools(lookup(request, "tools")) if is_agent else None,
        turns=turns if is_agent and is_counted else None,
    )


def request_messages(request: Any) -> list[dict[str, Any]]:
    """Return the conversation that a request to the Responses API starts from."""
    given, instructions = lookup(request, "input"), lookup(request, "instructions")
    messages = [{"role": "user", "content": given}] if isinstance(given, str) else items_to_messages(given)
    return [{"role": "system", "content": instructions}, *messages] if instructions else messages


def items_to_messages(items: Any) -> list[dict[str, Any]]:
    """Join each turn's reasoning, text and calls, which the Responses API lists apart, into one message."""
    messages: list[dict[str, Any]] = []
    for item in objects_in(items):
        kind = str(item.get("type") or "message")
        if kind.endswith("_call_output"):
            messages.append({"role": "tool", "content": item.get("output"), "tool_call_id": item.get("call_id")})
        elif kind == "message" and item.get("role") != "assistant":
            messages.append({"role": item.get("role"), "content": item.get("content")})
        else:
            if not messages or messages[-1]["role"] != "assistant":
                messages.append({"role": "assistant", "content": "", "reasoning_content": "", "tool_calls": []})
            turn = messages[-1]
            if kind == "reasoning":
                turn["reasoning_content"] += to_text(item.get("content") or item.get("summary"))
            elif kind.endswith("_call"):
                arguments = item.get("arguments") or item.get("action") or item.get("input")
                name = item.get("name") or kind.removesuffix("_call")
                turn["tool_calls"].append({"id": item.get("call_id"), "name": name, "arguments": arguments})
            else:
                turn["content"] += to_text(item.get("content"))
    return messages


def read_training_sample(row: Mapping[str, Any]) -> Iterator[Record]:
    """Yield the record of a line of NeMo-RL, which is a batch of one."""
    sample = {key: cell[0] for key, cell in row.items() if isinstance(cell, list) and len(cell) == 1}
    if not isinstance(messages := sample.get("content"), list) or not messages:
        return
    if not is_chat(messages):  # Training saves no roles. The prompt is first, and then the two sides take turns.
        messages = [{"role": "assistant" if n % 2 else "user", "content": text} for n, text in enumerate(messages)]
    opening, replies = split_opening(objects_in(messages))
    while replies and replies[-1].get("role") != "assistant":  # The model never sees the environment's last words.
        replies.pop()
    mask, advantages = sample.get("token_loss_mask"), sample.get("advantages")
    trained = [place for place, flag in enumerate(mask) if flag] if isinstance(mask, list) else []
    advantage = advantages[trained[0] : trained[0] + 1] if trained and isinstance(advantages, list) else []
    yield add_known(
        new_record(opening, replies, sample.get("rewards"), {}),
        source=to_label(lookup(sample, "agent_ref", "name")),
        length=len(trained) or None,
        advantage=finite_number(advantage[0]) if advantage else None,
    )
