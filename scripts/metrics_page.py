"""Write docs/metrics.md from the table of metrics: `python scripts/metrics_page.py`."""

from pathlib import Path

from whyrl.runs.signals import METRICS

PAGE = Path(__file__).parent.parent / "docs/metrics.md"
INTRODUCTION = """\
# Metric reference

<!-- Written by scripts/metrics_page.py from src/whyrl/runs/signals.py. -->

A line of a run's `metrics.jsonl` has `step` and those of these keys that apply. Each name has one meaning and one unit.
Those that the doctor reads are its *signals*: it maps [other frameworks' keys](logs.md) to them, and so does `--map`.
A share lies between 0 and 1. NaN and infinity are written as the strings `"nan"`, `"inf"` and `"-inf"`.

| key | meaning | unit | logged | signal |
| --- | --- | --- | --- | --- |
"""
NOTES = """
## What each is measured on

- Rewards, lengths, `entropy`, behaviours, the verifier's scores and `teacher_kl` cover every sampled episode, before
  dynamic sampling or a mask drops any. `reward_std` and `zero_variance` need groups with two scored episodes.
- `mismatch`, `kl` and `correction/*` cover the episodes that went through the trainer, before the update. One group
  goes through even when all tie. `kl` is the k3 estimate, whichever estimator is trained on.
- `loss`, `grad_norm` and `clip_fraction` are means over the step's updates.
- A `router/` metric is the mean over layers, and `layer/N/router/...` is that of layer N. [moe.md](moe.md) says on
  which tokens.
- Step 0 holds only `eval/<set>`, measured before RL and after any warm start. SFT samples nothing, so it logs only
  `loss`, `lr`, `grad_norm`, the times, and what is measured on other text or on the routers.
"""


def page() -> str:
    rows = (
        [f"`{name}`", metric.meaning, metric.unit, metric.when or "always", "yes" if metric.is_read else "no"]
        for name, metric in METRICS.items()
    )
    return INTRODUCTION + "".join(f"| {' | '.join(cells)} |\n" for cells in rows) + NOTES


if __name__ == "__main__":
    PAGE.write_text(page(), encoding="utf-8")
