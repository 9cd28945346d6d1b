"""Check whyrl on one GPU, offline and in under ten minutes, and write one file to attach to a report.

    python benchmarks/gpu_check.py [--out gpu-check.md] [--only CHECK]... [--no-vllm] [--tiny]

The model has Qwen3-0.6B's shape and random weights. It needs 16 GB of GPU memory, and 20 GB of disk beside --out.
Each check runs in a process of its own. The exit status is 1 if any fails or runs out of time.
"""

import argparse
import json
import multiprocessing
import os
import sys
import tempfile
import time
import traceback
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from whyrl.files.masking import mask

CHECKS = {  # They run in this order, so that a slow machine loses the least useful ones.
    "gradients": "The gradient equals a naive trainer's",
    "full": "Steps on all weights",
    "memory": "The estimate covers the update's peak",
    "offload": "Offload changes no update, and frees the GPU",
    "resume": "A resumed run repeats its step",
    "trl": "TRL's steps on the same workload",
    "full_offload": "Steps on all weights, with offload",
    "lora": "Steps on an adapter, with offload",
}
PHASES = ("sample", "update", "sync", "step")
SECONDS = 570
LONGEST_CHECK = 0.4  # One check may take this part of the time, so that a hang leaves some for the others.


def main(arguments: list[str] | None = None, processes: Any = None) -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--out", type=Path, default=Path("gpu-check.md"))
    parser.add_argument("--only", choices=CHECKS, action="append")
    parser.add_argument("--no-vllm", action="store_true", help="sample in the trainer even if vLLM is installed")
    parser.add_argument("--tiny", action="store_true", help="use a tiny model, on a CPU if there is no GPU")
    parser.add_argument("--seconds", type=float, default=SECONDS, help="the time limit of all checks together")
    args = parser.parse_args(arguments)
    if not args.out.parent.is_dir() or args.out.is_dir():
        parser.error(f"--out {args.out} should name a file in a folder that exists")
    processes, deadline = processes or multiprocessing.get_context("spawn"), time.monotonic() + args.seconds
    longest = args.seconds * (1 if args.only else LONGEST_CHECK)
    settings = {"is_tiny": args.tiny, "uses_vllm": not args.no_vllm and bool(find_spec("vllm"))}

    with tempfile.TemporaryDirectory(prefix=".gpu-check-", dir=args.out.parent.absolute()) as folder:
        results = {"prepare": run_check(processes, "prepare", Path(folder), settings, deadline)}
        if results["prepare"]["status"] != "passed":
            print(results["prepare"]["evidence"], file=sys.stderr)
        for name in (args.only or CHECKS) if results["prepare"]["status"] == "passed" else ():
            limit = min(deadline, time.monotonic() + longest)
            result = results[name] = run_check(processes, name, Path(folder), settings, limit)
            print(f"{name:10} {result['status']:10} {result['seconds']:4.0f} s  {result['evidence']}", flush=True)
            write_report(args.out, results)  # A Ctrl-C keeps what has finished.
    write_report(args.out, results)
    print(f"Wrote {args.out}")
    return int(any(result["status"] not in ("passed", "skipped") for result in results.values()))


def run_check(processes: Any, name: str, folder: Path, settings: dict[str, bool], deadline: float) -> dict[str, Any]:
    started = time.monotonic()
    if started >= deadline:
        return {"status": "not run", "evidence": "No time was left. Raise --seconds, or use --only.", "seconds": 0}
    with tempfile.TemporaryDirectory(dir=folder) as scratch:
        output, log = Path(scratch, "result.json"), Path(scratch, "output.log")
        process = processes.Process(target=check_in_process, args=(name, folder, output, log, settings))
        process.start()
        try:
            process.join(deadline - started)
        finally:
            timed_out = process.is_alive()
            process.kill()
            process.join()
        if output.exists():
            result = json.loads(output.read_text())
        elif timed_out:
            result = {"status": "timed out", "evidence": "Raise --seconds, or use --only."}
        else:
            result = {"status": "failed", "evidence": f"Its process ended with status {process.exitcode}."}
        if result["status"] not in ("passed", "skipped"):
            logs = [each for each in (log, *Path(scratch).glob("run/servers/*.log")) if each.exists()]
            result["logs"] = {each.name: each.read_text(errors="replace")[-6000:] for each in logs}
    return dict(result, seconds=time.monotonic() - started)


def check_in_process(name: str, folder: Path, output: Path, log: Path, settings: dict[str, bool]) -> None:
    os.environ.update(HF_HUB_OFFLINE="1", HF_HUB_DISABLE_TELEMETRY="1", VLLM_NO_USAGE_STATS="1", DO_NOT_TRACK="1")
    os.environ["XDG_STATE_HOME"] = str(output.parent / "state")  # whyrl lists a user's runs there.
    with log.open("w") as file:
        for stream in (1, 2):
            os.dup2(file.fileno(), stream)
    try:
        import gpu_checks

        result = getattr(gpu_checks, name)(gpu_checks.Workload.of(folder / "model", output.parent, **settings))
    except Exception as error:
        traceback.print_exc()
        result = {"status": "failed", "evidence": f"{type(error).__name__}: {error}".splitlines()[0][:300]}
    output.write_text(json.dumps(result))
    sys.stderr.flush()
    os._exit(0)  # A library's threads must not keep the process alive.


def write_report(path: Path, results: dict[str, dict[str, Any]]) -> None:
    machine = results["prepare"].get("machine", {})
    lines = ["# whyrl's GPU check", "", *(f"- {name}: {value}" for name, value in machine.items()), ""]
    lines += ["| Check | Result | Seconds | Evidence |", "| --- | --- | --- | --- |"]
    for name, result in results.items():
        evidence = result["evidence"].replace("|", "\\|")
        about = CHECKS.get(name, "The model is built")
        lines.append(f"| `{name}`: {about} | {result['status']} | {result['seconds']:.0f} | {evidence} |")
    if timed := {name: result["phases"] for name, result in results.items() if "phases" in result}:
        lines += ["", "These are the mean seconds per step after the first. A colocated server's sync is in sampling."]
        lines += ["", f"| Run | {' | '.join(PHASES)} | Tokens per step |", "| --- " * 6 + "|"]
        for name, phases in timed.items():
            cells = " | ".join(f"{phases[phase]:.2f}" for phase in PHASES)
            lines.append(f"| `{name}` | {cells} | {phases['tokens']:,.0f} |")
        if "full" in timed and "trl" in timed:
            lines += ["", f"whyrl takes {timed['trl']['step'] / timed['full']['step']:.2f} times TRL's steps an hour."]
    for name, result in results.items():
        for file, text in result.get("logs", {}).items():
            lines += ["", f"## The end of {file} in `{name}`", "", *(f"    {line}" for line in text.splitlines())]
    path.write_text(mask("\n".join(lines).replace(f"{Path.home()}/", "~/")) + "\n", encoding="utf-8")


if __name__ == "__main__":
    sys.exit(main())
