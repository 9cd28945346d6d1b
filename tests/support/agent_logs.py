"""Made-up run folders of an agent and of a mixture of experts, written without PyTorch."""

import json
import random
from statistics import fmean

import numpy as np

from whyrl.runs.folder import RunFolder, write_lines

TOOLS = [{"type": "function", "function": {"name": name, "parameters": {}}} for name in ("search", "open_page")]
RECIPE = "[reward.weights]\ngrounded = 0.2\nrepeated = -0.1\n"


def turn(number, name, query, result, error=None):
    call = {"id": f"call{number:05d}", "type": "function", "function": {"name": name, "arguments": {"query": query}}}
    answer = {"role": "tool", "content": result, "tool_call_id": call["id"], "name": name}
    return [{"role": "assistant", "content": "", "tool_calls": [call]}, answer | ({"error": error} if error else {})]


def episode(step, group, correct=1.0, calls=(), reply="Lima", **more):
    """`calls` are (tool, query, result), with an error's kind if there was one."""
    prompt = f"Where was person {group} born?"
    middle = [message for number, call in enumerate(calls) for message in turn(number, *call)]
    return {
        **{"step": step, "group": group, "id": f"q{group}", "prompt": prompt, "completion": reply, "answer": "Lima"},
        **{"reward": correct, "rewards": {"correct": correct}, "error": None, "stop": "stop", "extra": {}},
        "messages": [{"role": "user", "content": prompt}, *middle, {"role": "assistant", "content": reply}],
        **{"tools": TOOLS, "turns": [9] * (len(calls) + 1), "turn_rewards": [], "behaviours": {}},
        **more,
        "segments": [{"ids": [1, 2, 3], "mask": [0, 1, 1], "logprobs": [-0.5, -0.5], "version": step - 1}],
    }


def searcher(step, group, skill, chance):
    """With skill, it searches more and repeats itself less. Its rate of invalid calls never changes."""
    searched, invalid = chance.random() < 0.3 + 0.68 * skill, chance.random() < 0.06
    repeated, hit = searched and chance.random() < 0.5 - 0.45 * skill, searched and chance.random() < 0.55 + 0.3 * skill
    correct = float(chance.random() < (0.9 if hit else 0.05))
    found = f"[1] Person {group} was born in Lima, and later taught in Quito." if hit else "No passage matches."
    calls = [("lookup", "person", "Error: there is no tool `lookup`.", "invalid")] * invalid
    calls += [("search", f"person {group}", "Error: no answer in 10 s.", "timeout")] * (hit and chance.random() < 0.04)
    calls += [("search", f"person {group} birthplace", found)] * (searched + repeated)
    failure = "misread" if hit else "retrieval-miss" if searched else "never-searched"
    scores = [round(chance.uniform(0.6, 0.9), 2) for _ in calls] + [0.9 if correct else 0.15]
    verifier = {"score": scores[-1], "turns": scores, "wrong_turn": None if correct else len(scores)}
    shown = {"calls": len(calls), "repeated": repeated, "invalid": invalid, "searched": searched, "grounded": hit}
    return episode(
        *(step, group, correct, calls, "Lima" if correct else "Quito"),
        reward=correct * (1 + 0.73 * (0.2 * hit - 0.1 * repeated)),
        rewards={"correct": correct, "grounded": float(hit), "repeated": float(repeated)},
        stop="turns" if len(calls) > 2 else "stop",
        behaviours={name: float(value) for name, value in shown.items()} | {"refined": 0.0 if searched > hit else None},
        extra={"verifier": verifier} | ({} if correct else {"failure": failure}),
    )


def write_run(path, steps, recipe=RECIPE, metrics=None):
    """`steps` holds the episodes of each step."""
    folder = RunFolder(path)
    path.mkdir(parents=True)
    folder.manifest.write_text(json.dumps({"framework": "whyrl", "format_version": 1}))
    folder.recipe.write_text(recipe)
    rows = []
    for step, episodes in steps.items():
        write_lines(folder.rollouts(step), episodes)
        row = {"step": step, "reward": fmean(each["reward"] or 0 for each in episodes)}
        rows.append(row | ({"turns": fmean(len(each["turns"]) for each in episodes)} if "turns" in episodes[0] else {}))
    write_lines(folder.metrics, metrics or rows)
    return path


def learning_run(path, steps=30, groups=8, size=4):
    chance = random.Random(0)
    skill = {step: min(1, 1.4 * (step - 1) / steps) for step in range(1, steps + 1)}
    places = [group for group in range(groups) for _ in range(size)]
    return write_run(path, {at: [searcher(at, at * groups + n, skill[at], chance) for n in places] for at in skill})


def moe_run(path, layers, steps, metrics=("entropy", "flips")):
    """The last layer's values halve in the second half of the run."""
    chance = np.random.default_rng(0)
    values = chance.normal(1, 0.02, (steps, len(layers), len(metrics))) * np.linspace(1, 0.8, len(layers))[:, None]
    values[steps // 2 :, -1] /= 2
    values *= [2.0 if name in ("entropy", "load") else 0.05 for name in metrics]
    keys = [f"layer/{layer}/router/{name}" for layer in layers for name in metrics]
    rows = [
        {"step": step, "reward": 0.2 + 0.5 * step / steps + chance.normal(0, 0.02), "entropy": 0.5}
        | {f"router/{name}": mean for name, mean in zip(metrics, row.mean(0).tolist(), strict=True)}
        | dict(zip(keys, row.ravel().tolist(), strict=True))
        for step, row in enumerate(values, 1)
    ]
    return write_run(path, {}, "", rows)
