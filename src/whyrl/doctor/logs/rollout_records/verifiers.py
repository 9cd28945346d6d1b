"""Read the episodes of verifiers, which prime-rl saves too: `traces.jsonl`, and `results.jsonl` of version 0.1."""

import re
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
from whyrl.doctor.logs.rollout_records.messages import lookup, objects_in, to_tools

STOPS = {
    **dict.fromkeys(("max_turns", "max_turns_reached"), "turns"),
    **dict.fromkeys(("max_output_tokens", "max_total_completion_tokens_reached"), "length"),
    **dict.fromkeys(("max_input_tokens", "max_total_tokens", "compaction_failed", "prompt_too_long"), "context"),
}
COUNTER = re.compile(r"num_turns|\w+_calls")  # Environments add these to the scores, with a weight of 0.
NOT_A_SCORE = re.compile(r"reward|advantage|answer|step|\w+_ms")


def read_episode(row: Mapping[str, Any]) -> Iterator[Record]:
    """Yield a record for each agent of an episode that is trained. Before version 0.4, a row could be one trace."""
    traces = objects_in(row["traces"]) if "traces" in row else [dict(row)]
    trained = [trace for trace in traces if lookup(trace, "agent", "trainable") is not False]
    has_roles = len({str(lookup(trace, "agent", "name")) for trace in trained}) > 1
    for trace in trained or traces or [{}]:  # An episode that failed early has no trace.
        task = trace.get("task") or row.get("task")
        data = lookup(task, "data") or task
        record = _read_trace(trace, lookup(data, "prompt"))
        group = to_label(lookup(row, "group", "id"))
        if group is not None and has_roles:
            group = f"{group}/{lookup(trace, 'agent', 'name')}"  # Agents with different roles are not compared.
        names = (lookup(data, "id"), lookup(data, "idx"), lookup(task, "key"))
        yield add_known(
            record,
            step=whole_number(lookup(row, "run", "work", "step")),
            group=group,
            id=to_label(next((name for name in names if name is not None), None)),
            answer=lookup(data, "answer"),
            source=to_label(lookup(row, "env", "name") or lookup(row, "env", "id")),
            error=(error := _last_error(trace) or _last_error(row)),
            stop="fault" if error else None,
        )


def read_result(row: Mapping[str, Any]) -> Iterator[Record]:
    """Yield the record of a line of `results.jsonl`, whose `metrics` are the scores of its reward functions."""
    # Early versions have no `metrics`, but a column for each function.
    columns = {key: cell for key, cell in row.items() if type(cell) is float and not NOT_A_SCORE.fullmatch(key)}
    metrics = numbers_in(row.get("metrics")) or numbers_in(columns)
    rewards = {name: value for name, value in metrics.items() if not COUNTER.fullmatch(name)}
    stop = "length" if row.get("is_truncated") else "stop" if row.get("is_completed") else None
    error = lookup(row, "error", "error_chain_str") or row.get("error")
    stop = "fault" if error else stop
    record = new_record(row["prompt"], row["completion"], row["reward"], rewards)
    yield add_known(
        record,
        step=whole_number(row.get("step")),
        id=to_label(row.get("example_id", row.get("id"))),
        answer=row.get("answer") or None,
        source=row.get("task") if isinstance(row.get("task"), str) and row["task"] != "default" else None,
        stop=STOPS.get(str(row.get("stop_condition")), stop),
        error=str(error) if error else None,
        advantage=finite_number(row.get("advantage")),
        length=whole_number(lookup(row, "token_usage", "output_tokens")),
        tools=to_tools(row.get("tool_defs") or row.get("oai_tools")) if "messages" in record else None,
    )


def _read_trace(trace: dict[str, Any], task_prompt: Any) -> Record:
    nodes = objects_in(trace.get("nodes"))
    branch = _final_branch(nodes)
    first = next((place for place, index in enumerate(branch) if nodes[index].get("sampled")), len(branch))
    messages = [nodes[index].get("message") or {} for index in branch]
    scores, reward = _read_rewards(trace.get("rewards"))
    record = new_record(messages[:first] or task_prompt, messages[first:], reward, scores)
    calls = [call for call in objects_in(trace.get("calls")) if not call.get("error")]
    lengths = {
        whole_number(call.get("node")): whole_number(lookup(call, "usage", "completion_tokens")) for call in calls
    }
    turns = [lengths.get(index) for index in branch if nodes[index].get("sampled")]
    is_cut = bool(calls) and calls[-1].get("finish_reason") == "length"
    is_agent, is_counted = "messages" in record, bool(turns) and None not in turns
    return add_known(
        record,
        stop=STOPS.get(str(trace.get("stop_condition")), "length" if is_cut else "stop" if messages[first:] else None),
        length=sum(filter(None, lengths.values())) or None,
        advantage=_read_advantage(trace, [nodes[index] for index in branch]),
        tools=to_tools(trace.get("tools")) if is_agent else None,
        turns=turns if is_agent and is_counted else None,
        behaviours=numbers_in(trace.get("metrics")) or None,
    )


def _final_branch(nodes: list[dict[str, Any]]) -> list[int]:
    """Return the path from the root to the last message. Other branches are retries or contexts that were dropped."""
    branch = [len(nodes) - 1] if nodes else []
    while branch and type(parent := nodes[branch[-1]].get("parent")) is int and 0 <= parent < branch[-1]:
        branch.append(parent)
    return branch[::-1]


def _read_rewards(cell: Any) -> tuple[dict[str, float], float | None]:
    """Return the unweighted scores, and their weighted sum. Older versions stored each as one weighted number."""
    parts = cell if isinstance(cell, dict) else {}
    scores = numbers_in({name: part.get("score") if isinstance(part, dict) else part for name, part in parts.items()})
    weights = numbers_in({name: lookup(part, "weight") for name, part in parts.items()})
    return scores, sum(score * weights.get(name, 1.0) for name, score in scores.items()) if scores else None


def _read_advantage(trace: dict[str, Any], nodes: list[dict[str, Any]]) -> float | None:
    """Return the advantage that a trainer noted, or else the mean over the sampled tokens."""
    if (advantage := finite_number(lookup(trace, "info", "advantage"))) is not None:
        return advantage
    lists = (node["advantages"] for node in nodes if node.get("sampled") and isinstance(node.get("advantages"), list))
    values = [value for each in lists for value in each if isinstance(value, int | float)]
    return finite_number(sum(values) / len(values)) if values else None


def _last_error(holder: Mapping[str, Any]) -> str | None:
    """Return the error that ended an episode or a trace. One that is `ok` recovered from its errors."""
    errors = [] if holder.get("ok") else objects_in(holder.get("errors"))
    return f"{errors[-1].get('type')}: {errors[-1].get('message')}" if errors else None
