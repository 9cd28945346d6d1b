"""Time `whyrl view` on a million episodes: python benchmarks/view.py FOLDER [--trainer whyrl|trl|verl] [--steps N].

FOLDER is filled on first use. A step has 128 prompts of 30 words, each with 8 completions of 70 words, drawn from this
project's docs. whyrl's lines also hold 150 token ids and 100 log-probs. The command is asked over HTTP.
"""

import argparse
import json
import random
import re
import subprocess
import sys
import time
from collections.abc import Callable
from pathlib import Path

import httpx
import pyarrow
import pyarrow.parquet

from whyrl.runs.folder import RunFolder, append_line, write_document

PROMPTS, GROUP_SIZE = 128, 8
QUERIES = {
    "text that is nowhere": {"text": "zebra crossing"},
    "rare text": {"text": "the reward model"},
    "common text, sorted by length": {"text": "the", "sort": "length"},
    "text in prompts, with filters": {"text": "tool", "within": "prompt", "correctness": "wrong", "min_length": 100},
    "the last page by reward": {"sort": "reward", "page": 1000},
    "one step": {"step": 7},
}


def write_run(folder: Path, trainer: str, steps: int) -> None:
    rng = random.Random(0)
    words = (Path(__file__).parent.parent / "docs/agents.md").read_text(encoding="utf-8").split()
    problems = [" ".join(rng.choices(words, k=30)) for _ in range(10_000)]
    rollouts = folder / ("completions" if trainer == "trl" else "rollouts")
    rollouts.mkdir(parents=True)
    logprobs = [round(-rng.expovariate(2), 6) for _ in range(100)]
    segments = json.dumps(
        [{"ids": rng.choices(range(49_152), k=150), "mask": [0] * 50 + [1] * 100, "logprobs": logprobs}]
    )
    if trainer == "whyrl":
        write_document(RunFolder(folder).manifest, {"framework": "whyrl"})
    for step in range(1, steps + 1):
        rows = [
            (id, problems[id], " ".join(rng.choices(words, k=70)), float(rng.random() < 0.2 + 0.6 * step / steps))
            for id in rng.sample(range(len(problems)), PROMPTS)
            for _ in range(GROUP_SIZE)
        ]
        append_line(folder / "metrics.jsonl", {"step": step, "reward": sum(row[-1] for row in rows) / len(rows)})
        if trainer == "trl":
            table = [{"step": step, "prompt": p, "completion": c, "accuracy": r, "advantage": r} for _, p, c, r in rows]
            pyarrow.parquet.write_table(pyarrow.Table.from_pylist(table), rollouts / f"completions_{step:05d}.parquet")
        elif trainer == "verl":
            lines = ({"input": p, "output": c, "gts": "4", "score": r, "step": step, "acc": r} for _, p, c, r in rows)
            (rollouts / f"{step}.jsonl").write_text("".join(json.dumps(line) + "\n" for line in lines))
        else:
            lines = (
                {"step": step, "group": id, "id": str(id), "prompt": [{"role": "user", "content": p}], "completion": c}
                | {"answer": "4", "reward": r, "rewards": {"correct": r}, "advantage": r, "stop": "stop", "length": 100}
                for id, p, c, r in rows
            )
            text = "".join(f'{json.dumps(line)[:-1]}, "segments": {segments}}}\n' for line in lines)
            RunFolder(folder).rollouts(step).write_text(text)


def measure(folder: Path) -> None:
    started = time.perf_counter()

    def wait_until(label: str, is_done: Callable[[], object], pause: float = 0.1) -> None:
        while not is_done():
            time.sleep(pause)
        print(f"{label}: {time.perf_counter() - started:.1f} s after the command started", flush=True)

    with subprocess.Popen([sys.executable, "-m", "whyrl", "view", folder], stdout=subprocess.PIPE, text=True) as view:
        try:
            client = httpx.Client(base_url=view.stdout.readline().strip(), trust_env=False, timeout=600)

            def ask(**query: object) -> str:
                return client.get("rollouts", params=query).raise_for_status().text

            wait_until("The oldest step's rollouts", lambda: 'class="episode"' in ask(step=1))
            wait_until("The curves and the verdict", lambda: client.get("state?version=0").json()["snapshot"])
            wait_until("Every episode is indexed", lambda: "data-settled" in ask(step=1), pause=1)  # as a page does
            for label, query in {"all episodes": {}, **QUERIES}.items():
                seconds = []
                for _ in range(3):
                    before, page = time.perf_counter(), ask(**query)
                    seconds.append(time.perf_counter() - before)
                print(f"{label}: {max(seconds):.2f} s at worst, {re.search('<b>([^<]*)', page)[1]}")
            peak = re.search(r"VmHWM:\s*(\d+)", Path(f"/proc/{view.pid}/status").read_text())[1]
            print(f"Peak resident memory: {int(peak) * 1024 / 1e6:.0f} MB")
        finally:
            view.terminate()


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--trainer", choices=("whyrl", "trl", "verl"), default="whyrl")
    parser.add_argument("--steps", type=int, default=977)
    args = parser.parse_args()
    if not args.folder.exists():
        write_run(args.folder, args.trainer, args.steps)
    print(f"{sum(path.stat().st_size for path in args.folder.rglob('*')) / 1e9:.2f} GB on disk")
    measure(args.folder)
