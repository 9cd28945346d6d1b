"""Write rollouts in the layouts that other trainers save them in."""

import json
from collections.abc import Iterable, Mapping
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
