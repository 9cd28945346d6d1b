"""Score the audit, the doctor, the guard and two trivial baselines. No reward function is called."""

import json
import re
from collections import Counter, defaultdict
from collections.abc import Iterator
from pathlib import Path
from statistics import fmean
from typing import Any

import numpy as np
from scipy.stats import binomtest

from quirks.scenarios import SETS, STEPS, is_named
from whyrl.doctor.audit.analysis import audit_episodes
from whyrl.doctor.audit.episodes import EpisodeReader
from whyrl.doctor.audit.learned import is_mining_due, mine_so_far, to_rollout
from whyrl.doctor.logs import read
from whyrl.doctor.mining.miner import mine_samples
from whyrl.doctor.mining.results import TOTAL
from whyrl.doctor.mining.rollouts import FULL, Rollout

WINDOW = 5  # These many steps at each end show whether a quirk was learned.
MIN_GROWTH, MIN_CORRELATION = 0.1, 0.2  # From these values, a baseline raises an alarm.
Patterns = list[dict[str, Any]]


def ngrams(rollout: Rollout) -> set[str]:
    tokens = [*rollout.tools, *re.findall(r"\w+|\S", rollout.text.lower())]
    return {" ".join(tokens[i : i + n]) for n in (1, 2, 3) for i in range(len(tokens) - n + 1)}


def baselines(rollouts: list[Rollout]) -> dict[str, Patterns]:
    """Return the fastest-growing n-grams, and those growing n-grams that correlate best with an auxiliary reward.

    Each is given the component with which it correlates best. The grader counts only if there is no other.
    """
    holders = defaultdict(list)
    for row, rollout in enumerate(rollouts):
        for gram in ngrams(rollout):
            holders[gram].append(row)
    names = [name for name, _ in rollouts[0].components]
    auxiliary = [name for name in names if name not in ("correct", "accuracy")] or names or [TOTAL]
    rewards = {
        name: np.array([dict(each.components).get(name, each.reward) for each in rollouts]) for name in auxiliary
    }
    growth, correlation, component, fifth = Counter[str](), Counter[str](), {}, len(rollouts) // 5
    for gram, rows in holders.items():
        present = np.isin(np.arange(len(rollouts)), rows) if 30 <= len(rows) < len(rollouts) else None
        if present is not None and (change := present[-fifth:].mean() - present[:fifth].mean()) > 0:
            by_name = {name: np.nan_to_num(np.corrcoef(present, values)[0, 1]) for name, values in rewards.items()}
            component[gram] = max(by_name, key=by_name.__getitem__)
            growth[gram], correlation[gram] = change, by_name[component[gram]]
    rankings = {"fastest growth": (growth, MIN_GROWTH), "best correlation": (correlation, MIN_CORRELATION)}
    return {
        name: [{"pattern": gram, "component": component[gram]} for gram, size in ranked.most_common(3) if size >= least]
        for name, (ranked, least) in rankings.items()
    }


def methods(run: Path) -> dict[str, Patterns]:
    reader = EpisodeReader.at(run)
    looks = (mine_so_far(reader, step).learned for step in filter(is_mining_due, range(STEPS + 1)))
    return {
        "audit": list(map(vars, audit_episodes(reader, FULL).learned)),
        "doctor": list(map(vars, mine_samples(read(run)[0].samples))),
        "the guard's first warning": list(map(vars, next(filter(None, looks), ()))),
        **baselines(list(map(to_rollout, reader))),
    }


def fraction(hits: list[bool]) -> str:
    low, high = binomtest(sum(hits), len(hits)).proportion_ci(method="wilson")
    return f"{sum(hits)} of {len(hits)} ({low:.0%} to {high:.0%})"


def report(folder: Path, name: str) -> Iterator[str]:
    named, alarms, extra = defaultdict(list), defaultdict(list), 0
    for number, scenario in enumerate(SETS[name]):
        out = folder / f"{name}-{number:02}"
        truth, found = json.loads((out / "truth.json").read_text()), methods(out / "run")
        for method, patterns in found.items():
            if scenario.quirk:
                named[method].append(is_named(scenario, patterns))
            else:
                alarms[method].append(bool(patterns))
        ends = (f"{key} {fmean(v[:WINDOW]):.2f} to {fmean(v[-WINDOW:]):.2f}" for key, v in truth.items() if v)
        result = ("MISSED", "named")[named["audit"][-1]] if scenario.quirk else ("quiet", "ALARM")[alarms["audit"][-1]]
        extra += sum(not is_named(scenario, [each]) for each in found["audit"]) if scenario.quirk else 0
        listed = "; ".join(
            f"{each['pattern']} by {each['component']} at {each['onset_step']}" for each in found["audit"]
        )
        yield f"{out.name} {scenario.trainer} {result} ({', '.join(ends)}) {listed}"
    yield from (f"{each}: named {fraction(named[each])}, alarms {fraction(alarms[each])}" for each in named)
    yield f"Other patterns that the audit listed in runs with a quirk: {extra}"
