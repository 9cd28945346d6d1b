"""Write rollouts in the layouts that other trainers save them in."""

import json
import pickle
import zipfile
from collections.abc import Callable, Iterable, Mapping
from pathlib import Path
from typing import Any

import pyarrow
import pyarrow.parquet


def write_lines(path: Path, rows: Iterable[Mapping[str, Any]]) -> Path:
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text("".join(json.dumps(row, ensure_ascii=False) + "\n" for row in rows), encoding="utf-8")
    return path


def sums(prompts: int = 2, group: int = 2) -> list[dict[str, Any]]:
    """Return a step's rows for the writers below. Every other completion is right."""
    return [
        {
            "prompt": f"What is {n} + 1?",
            "completion": f"It is {n + 1 + wrong}.",
            "answer": str(n + 1),
            "rewards": {"accuracy_reward": 1.0 - wrong, "format_reward": 0.25},
        }
        for n in range(prompts)
        for wrong in (index % 2 for index in range(group))
    ]


def write_trl(run: Path, step: int, rows: list[dict[str, Any]]) -> Path:
    """Write the table of `log_completions=True`. A row has `prompt`, `completion` and `rewards`."""
    totals = [sum(value or 0 for value in row["rewards"].values()) for row in rows]
    table = []
    for row, total in zip(rows, totals, strict=True):
        group = [other for peer, other in zip(rows, totals, strict=True) if peer["prompt"] == row["prompt"]]
        texts = {"step": step, "prompt": row["prompt"], "completion": row["completion"]}
        table.append(texts | row["rewards"] | row.get("extra", {}) | {"advantage": total - sum(group) / len(group)})
    path = run / "completions" / f"completions_{step:05d}.parquet"
    path.parent.mkdir(parents=True, exist_ok=True)
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist(table), path)
    return path


def write_verl(folder: Path, step: int, rows: list[dict[str, Any]]) -> Path:
    """Write a file of `trainer.rollout_data_dir`, for a reward function that also returns `acc`."""
    lines = (
        {"input": row["prompt"], "output": row["completion"], "gts": row.get("answer")}
        | {"score": sum(row["rewards"].values()), "step": step}
        | {"acc" if name == "accuracy_reward" else name: value for name, value in row["rewards"].items()}
        | row.get("extra", {})
        for row in rows
    )
    return write_lines(folder / f"{step}.jsonl", lines)


def write_slime(folder: Path, step: int, rows: list[dict[str, Any]], *, name: str = "{}.pt") -> Path:
    """Write the archive of `--save-debug-rollout-data`, as `torch.save` lays it out."""
    prompts = list(dict.fromkeys(row["prompt"] for row in rows))
    samples = [
        {"group_index": prompts.index(row["prompt"]), "index": index, "prompt": row["prompt"], "tokens": [1, 2, 3]}
        | {"response": row["completion"], "response_length": 2, "label": row.get("answer")}
        | {"reward": sum(row["rewards"].values()), "status": "completed", "metadata": {}}
        | row.get("extra", {})
        for index, row in enumerate(rows)
    ]
    folder.mkdir(parents=True, exist_ok=True)
    with zipfile.ZipFile(path := folder / name.format(step), "w") as archive:
        archive.writestr(f"{path.stem}/data.pkl", pickle.dumps({"rollout_id": step, "samples": samples}, protocol=2))
    return path


SEARCH = {"name": "search", "description": "Search.", "parameters": {"type": "object", "properties": {}}}


def search_messages(row: Mapping[str, Any]) -> list[dict[str, Any]]:
    """Return the turns of an agent that searches once and then answers, with its call as verifiers spells it."""
    call = {"id": "c1", "name": "search", "arguments": json.dumps({"query": row["prompt"]})}
    return [
        {"role": "assistant", "reasoning_content": "Look.", "tool_calls": [call]},
        {"role": "tool", "tool_call_id": "c1", "content": "Found."},
        {"role": "assistant", "content": row["completion"]},
    ]


def verifiers_episode(row: Mapping[str, Any], index: int) -> dict[str, Any]:
    """Return a line of `traces.jsonl`. The format reward has a weight of 2."""
    messages = [{"role": "user", "content": row["prompt"]}, *search_messages(row)]
    task = {"type": "Sum", "data": {"idx": index, "prompt": row["prompt"], "answer": row.get("answer")}}
    trace = {
        **{"task": task, "agent": {"name": "agent", "trainable": True}, "tools": [SEARCH], "ok": True, "errors": []},
        "nodes": [
            {"message": message, "sampled": message["role"] == "assistant"} | ({"parent": n - 1} if n else {})
            for n, message in enumerate(messages)
        ],
        "calls": [{"node": n, "finish_reason": "stop", "usage": {"completion_tokens": 5 + n}} for n in (1, 3)],
        "rewards": {name: {"score": v, "weight": 1 + ("format" in name)} for name, v in row["rewards"].items()},
        **{"metrics": {}, "stop_condition": "agent_completed"},
    }
    return {"id": "e", "env": {"id": "sums"}, "task": task, "ok": True, "errors": [], "traces": [trace]}


def verifiers_result(row: Mapping[str, Any], index: int) -> dict[str, Any]:
    """Return a line of `results.jsonl`, in which each tool call is JSON text."""
    first, *rest = search_messages(row)
    metrics = row["rewards"] | {"num_turns": 2.0, "search_calls": 1.0}
    return {
        **{"example_id": index, "prompt": [{"role": "user", "content": row["prompt"]}], "answer": row.get("answer")},
        "completion": [first | {"tool_calls": list(map(json.dumps, first["tool_calls"]))}, *rest],
        **{"reward": sum(row["rewards"].values()), "error": None, "timing": {"total": 1.5}, "metrics": metrics},
        **{"is_completed": True, "is_truncated": False, "tool_defs": [SEARCH], **metrics},
    }


def nemo_gym_rollout(row: Mapping[str, Any], index: int) -> dict[str, Any]:
    """Return a line of NeMo Gym's rollouts."""
    output = [
        {"type": "reasoning", "summary": [{"type": "summary_text", "text": "Look."}]},
        {"type": "function_call", "call_id": "c1", "name": "search", "arguments": json.dumps({"query": row["prompt"]})},
        {"type": "function_call_output", "call_id": "c1", "output": "Found."},
        {"type": "message", "role": "assistant", "content": [{"type": "output_text", "text": row["completion"]}]},
    ]
    request = {"input": [{"role": "user", "content": row["prompt"]}], "tools": [{"type": "function"} | SEARCH]}
    return {
        **{"responses_create_params": request, "response": {"output": output, "usage": {"output_tokens": 14}}},
        **{"reward": sum(row["rewards"].values()), "expected_answer": row.get("answer"), **row["rewards"]},
        **{"_ng_task_index": index, "_ng_rollout_index": 0, "agent_ref": {"name": "sums"}},
    }


def write_episodes(path: Path, layout: Callable[[Mapping[str, Any], int], Any], rows: list[dict[str, Any]]) -> Path:
    """Write rows in one of the three layouts above, with the prompts numbered from 0."""
    prompts = list(dict.fromkeys(row["prompt"] for row in rows))
    return write_lines(path, (layout(row, prompts.index(row["prompt"])) for row in rows))


def write_nemo_rl(folder: Path, step: int, rows: list[dict[str, Any]]) -> Path:
    """Write `train_data_step*.jsonl`, in which each line is a batch of one."""
    lines = (
        {
            "content": [[row["prompt"], row["completion"], "Environment: done"]],
            "rewards": [sum(row["rewards"].values())],
        }
        | {"token_loss_mask": [[0, 1, 1, 0]], "advantages": [[0.0, 0.5, 0.5, 0.0]], "idx": index}
        for index, row in enumerate(rows)
    )
    return write_lines(folder / f"train_data_step{step}.jsonl", lines)


def write_art(model: Path, step: int, rows: list[dict[str, Any]], split: str = "train") -> Path:
    """Write a step of ART's `trajectories/`."""
    prompts = list(dict.fromkeys(row["prompt"] for row in rows))
    table = [
        {"group_index": prompts.index(row["prompt"]), "reward": sum(row["rewards"].values())}
        | {"metrics": json.dumps({"correct": row["rewards"]["accuracy_reward"]})}
        | {
            "messages": [
                {"role": "user", "content": row["prompt"]},
                {"role": "assistant", "content": row["completion"]},
            ]
        }
        for row in rows
    ]
    (folder := model / "trajectories" / split).mkdir(parents=True, exist_ok=True)
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist(table), path := folder / f"{step:04d}.parquet")
    return path
