"""Parse the reports that SkyRL, NeMo-RL and prime-rl print at each step, into the keys of their own metric logs."""

import re
from dataclasses import dataclass

from whyrl.doctor.logs.formats.console_metrics import NUMBER

Row = dict[str, float]

SKYRL_HEADING = re.compile(r"tracking:log:\d{1,6} - Step (\d{1,12}):$")
SKYRL_ITEM = re.compile(rf"[{{ ]'([^']{{1,200}})': '?({NUMBER})'?[,}}]")

NEMO_HEADING = re.compile(r"={25} (Epoch|Step) (\d{1,12})/\d{1,12} ={25}")
NEMO_VALIDATION = re.compile(r"Starting validation at step (\d{1,12})")
NEMO_ITEM = re.compile(rf" {{2,4}}• ([\w ]{{1,40}}): ({NUMBER})")
NEMO_KEYS = {
    "Loss": "train/loss",
    "Generation KL Error": "train/gen_kl_error",
    "Avg Reward": "train/reward",
    "Avg Total Reward": "train/reward",  # before dynamic sampling drops groups
    "Mean Generation Length": "train/mean_gen_tokens_per_sample",
    "Total step time": "timing/train/total_step_time",
    "generation": "timing/train/generation",
    "policy_training": "timing/train/policy_training",
}

PRIME_STEP = re.compile(r"SUCCESS Step (\d{1,12}) \| (?:Time:)? *([\d.dhms ]{1,20}) \| ")
PRIME_EVAL = re.compile(rf"SUCCESS Evaluated (\S{{1,100}}) \(Step (\d{{1,12}})\) \|.*? \| Reward ({NUMBER})")
PRIME_ITEM = re.compile(rf"\| ([A-Z][A-Za-z. ]{{0,30}}?):? ({NUMBER})(%?)")
PRIME_KEYS = {
    "Reward": "reward/mean",
    "Turns": "num_turns/mean",
    "Truncation": "is_truncated/mean",
    "Seq. Length": "seq_len/mean",
    "Loss": "loss/mean",
    "Entropy": "entropy/mean",
    "Mismatch KL": "mismatch_kl/mean",
    "Grad. Norm": "optim/grad_norm",
    "LR": "optim/lr",
    "Peak Mem.": "perf/peak_memory",
}
DURATION = re.compile(r"(\d{1,9}(?:\.\d{1,9})?)(ms|[dhms])")
SECONDS = {"ms": 1e-3, "s": 1, "m": 60, "h": 3600, "d": 86400}


@dataclass
class StepReportParser:
    """Takes a console log one line at a time, and returns the metrics in a line with their step."""

    framework: str = ""  # of the latest report
    is_filtered: bool = False  # whether the printed reward is only that of the episodes that were trained on
    _step: int = 0
    _epoch: int = 0
    _earlier_steps: int = 0  # NeMo-RL counts from 1 again in each epoch
    _validated: int | None = None
    _is_in_dict: bool = False

    def parse(self, line: str) -> Row:
        if self._is_in_dict and (item := SKYRL_ITEM.match(line)):
            self._is_in_dict = not line.endswith("}")
            # Four decimals make 0 of any learning rate.
            return {"step": self._step} | ({} if item[1].endswith("_lr") else {item[1]: float(item[2])})
        if "SUCCESS" in line:
            return self._parse_prime_rl(line)
        if "Step" in line and (heading := SKYRL_HEADING.search(line)):
            self.framework, self._step, self._is_in_dict = "skyrl", int(heading[1]), True
        elif line.startswith("====") and (heading := NEMO_HEADING.match(line)):
            self._start_nemo_rl(heading[1], int(heading[2]))
        elif "Starting validation" in line and (heading := NEMO_VALIDATION.search(line)):
            self._validated = int(heading[1])
        elif "•" in line and (item := NEMO_ITEM.match(line)):
            if item[1] == "Accuracy" and self._validated is not None:
                step, self._validated = self._validated, None
                return {"step": step, "validation/accuracy": float(item[2])}
            if self.framework == "nemo-rl" and item[1] in NEMO_KEYS:
                return {"step": self._step, NEMO_KEYS[item[1]]: float(item[2])}
        return {}

    def _start_nemo_rl(self, unit: str, count: int) -> None:
        self.framework = "nemo-rl"
        if unit == "Epoch":
            if count != self._epoch:  # A resumed run prints its epoch again.
                self._earlier_steps = self._step if count > self._epoch else 0
            self._epoch = count
        else:
            self._step = self._earlier_steps + count

    def _parse_prime_rl(self, line: str) -> Row:
        if evaluated := PRIME_EVAL.search(line):
            return {"step": int(evaluated[2]), f"eval/{evaluated[1]}/avg@k": float(evaluated[3])}
        if not (heading := PRIME_STEP.search(line)):
            return {}
        self.framework = "prime-rl"
        self.is_filtered |= "| Trainable " in line
        items = (item for item in PRIME_ITEM.findall(line) if item[0] in PRIME_KEYS)
        row = {PRIME_KEYS[name]: float(number) / (100 if percent else 1) for name, number, percent in items}
        seconds = sum(float(number) * SECONDS[unit] for number, unit in DURATION.findall(heading[2]))
        return {"step": int(heading[1]), "time/step": seconds} | row
