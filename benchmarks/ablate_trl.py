"""Train examples/trl_train.py with each of four faults and with none, and let `whyrl ablate --command` find the cause.

    python benchmarks/ablate_trl.py FOLDER [NAME]...

The model and the data are the lab's. The ablations fork TRL's own checkpoints, and have the default budget.
"""

import shlex
import subprocess
import sys
from pathlib import Path

from whyrl.ablation.commands.ablate import ablate_command
from whyrl.ablation.request import AblationRequest
from whyrl.lab import sums
from whyrl.runs.folder import write_lines
from whyrl.trainer.models.tiny_models import base_model

SCRIPT = Path(__file__).parents[1] / "examples/trl_train.py"
SETTINGS = (
    "--max_steps 60 --learning_rate 3e-4 --per_device_train_batch_size 64 --num_generations 8 "
    "--max_completion_length 28 --per_device_eval_batch_size 300 --num_generations_eval 2 --eval_strategy steps "
    "--eval_steps 10 --eval_on_start true --logging_steps 1 --save_steps 10 --use_cpu true --bf16 false "
    "--activation_checkpointing false --report_to none --disable_tqdm true"
)
FAULTS = {
    "learning-rate": "--learning_rate 1.5e-2 --warmup_steps 60",
    "strong-kl-anchor": "--beta 5",
    "high-temperature": "--temperature 3",
    "length-cap": "--max_completion_length 10",
    "healthy": "",
}


def main(folder: Path, names: list[str]) -> None:
    for split, rows in zip(("train", "eval"), sums.rows(sums.ASK), strict=True):
        write_lines(folder / f"{split}.jsonl", rows)
    inputs = [
        "--model",
        base_model(sums.BASE),
        "--train_file",
        folder / "train.jsonl",
        "--eval_file",
        folder / "eval.jsonl",
    ]
    for name in names or FAULTS:
        command, run = (
            f"{shlex.join(map(str, [sys.executable, SCRIPT, *inputs]))} {SETTINGS} {FAULTS[name]}",
            folder / name,
        )
        if not (run / "trainer_state.json").exists():
            subprocess.run([*shlex.split(command), "--output_dir", run], check=True, capture_output=True)
        template = f"{command} --output_dir {{out}} --resume_from_checkpoint {{checkpoint}} {{overrides}}"
        result = ablate_command(AblationRequest(str(run), folder / f"{name}-ablation", command=template))
        print(f"{name}: {result.verdict} {result.cause} in {result.steps_spent} steps. {result.summary}", flush=True)


if __name__ == "__main__":
    main(Path(sys.argv[1]).resolve(), sys.argv[2:])
