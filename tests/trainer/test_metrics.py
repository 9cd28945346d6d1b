"""Every metric is in the reference, under the one name that runs log it by."""

import tiny
from runs_on_disk import lines, run

from whyrl.runs.signals import LAYER, METRICS

ENVIRONMENT = """
from whyrl.envs import Environment

class Digits(Environment):
    def respond(self, messages):
        return "more"
    def reward(self, messages):
        return sum(letter.isdigit() for message in messages for letter in message["content"]) / 100
    def behaviours(self, messages):
        return {"messages": len(messages)}

def noted(completions, log_metric, **kwargs):
    log_metric("calls", 1)
    return [0.0] * len(completions)
"""


def listed_as(key):
    """Return the name under which the metric reference lists a logged key."""
    if key.startswith("source/"):
        return "source/<name>/" + ("eval/<set>" if "/eval/" in key else key.rpartition("/")[2])
    families = {name.partition("/")[0]: name for name in METRICS if "<" in name}
    key = layer["signal"] if (layer := LAYER.fullmatch(key)) else key
    return families.get(key.partition("/")[0], key) if "/" in key else key


def test_a_run_with_every_feature_logs_exactly_the_listed_metrics(tiny_model, byte_model, tmp_path):
    (tmp_path / "env.py").write_text(ENVIRONMENT)
    task = {"task__env": "env.py:Digits", "reward__correctness": "env", "reward__auxiliary": ["env.py:noted"]}
    algorithm = {"algorithm__name": "clip-cov", "algorithm__updates": 2, "algorithm__kl_coef": 0.1}
    parts = {"teacher__name": str(tiny_model()), "verifier__name": str(byte_model), "drift__every": 1}
    sizes = {"train__steps": 1, "rollout__prompts": 2, "rollout__max_turns": 2, "sampler__max_staleness": 1}
    data = {"task__train": ["train.jsonl"], "task__curriculum": "pass-rate"}
    recipe = tiny.write_recipe(tmp_path, tiny_model("qwen3_moe"), **task, **algorithm, **parts, **sizes, **data)
    (tmp_path / "heldout.jsonl").write_text("prompt,data_source\n1+1=?,a\n2+2=?,b\n")
    run(recipe, tmp_path / "run")
    logged = {listed_as(key) for row in lines(tmp_path / "run/metrics.jsonl") for key in row}
    assert logged - {"step"} == METRICS.keys() - {"memory"}
