"""Write docs/metrics.md from the table of metrics: `python scripts/metrics_page.py`."""

# ruff: noqa: E501 (the rows of a table)

from pathlib import Path

from whyrl.runs.signals import METRICS

PAGE = Path(__file__).parent.parent / "docs/metrics.md"
INTRODUCTION = """\
# Metric reference

<!-- Written by scripts/metrics_page.py from the table of metrics in the source. -->

Each line of a run's `metrics.jsonl` has `step` and those of these keys that apply. Each name has one meaning and one unit.
The metrics that the doctor reads are called *signals*, and it [maps other frameworks' keys](formats.md#mapping-keys-to-metrics)
to them. Fractions lie between 0 and 1. NaN and infinity are written as the strings `"nan"`, `"inf"` and `"-inf"`. The
[glossary](#glossary) defines the terms.

| Key | Meaning | Unit | Logged | Signal |
| --- | --- | --- | --- | --- |
"""
NOTES = """
## What each metric covers

- Rewards, lengths, `entropy`, behaviours, the verifier's scores and `teacher_kl` cover every sampled episode, before
  dynamic sampling or a mask drops any. `reward_std` and `zero_variance` need groups with two scored episodes.
- `mismatch`, `kl` and `correction/*` cover the episodes that went through the trainer, and are measured before the update.
  One group goes through even if all groups have zero variance. `kl` is the k3 estimate, whichever estimator is trained on.
- `loss`, `grad_norm` and `clip_fraction` are means over the step's updates.
- A `router/` metric is the mean over layers, and `layer/N/router/...` is the value for layer N.
  [The MoE guide](distillation-verifier-moe.md) says which tokens they cover.
- Step 0 holds only `eval/<set>`, which is measured before RL and after any warm start. SFT samples nothing, so it logs only
  `loss`, `lr`, `grad_norm`, the times, and the metrics for held-out sets, drift and routers.

## Glossary

| Term | Meaning |
| --- | --- |
| Recipe | The TOML file that configures a run |
| Episode | One attempt at one problem: a completion, or all the turns of an agent |
| Segment | One token sequence that is trained on. An episode has several if its context was rewritten between turns |
| Group | The `rollout.group_size` episodes of one prompt |
| Zero-variance group | A group whose episodes all get the same reward, so that their advantages are 0 |
| Rollout | The `rollout.prompts` groups that are sampled for one step. A run's *rollouts* are the episodes that it has saved |
| Step | One rollout and the training on it |
| Update | One optimizer step. A step has up to `algorithm.updates` × `algorithm.epochs` of them |
| Warm start | SFT on demonstrations before RL |
| Sampler, trainer | The model copy that generates episodes, and the one that computes gradients. `mismatch` is the gap between their log-probs |
| Local sampler | The default sampler, which runs in the trainer's own process |
| Source | One of the datasets that `task.train` lists |
| Grader | A function that scores an answer's correctness |
| Verifier | A language model that judges episodes. The [verifiers](environments.md#verifiers) library is something else |
| Behaviour | A number that an environment reports about an episode, such as its count of tool calls |
| Auxiliary reward | A reward for anything but correctness, such as format or length |
| Truncated | Stopped by the token limit before the model finished |
| Unscored | Without a reward, because the grader or the environment failed. Training leaves such an episode out, and a held-out score [allows for it](evaluation.md#statistical-methods) |
| Target set | The eval set on which a gain is judged: the one named `heldout`, or else the first |
| Regression set | Any other eval set, which shows whether training has damaged another skill |
| Finding | A symptom that the doctor or `whyrl check` has detected, with its evidence and likely causes |
| Stated cause | A cause to which the doctor gives a probability of at least 0.6 |
| Fork | A new run that goes on from another run's checkpoint |
| Arm | One of the runs of an ablation, or one side of a comparison |
| Seam | A place where two components must agree, such as the sampler's and the trainer's log-probs |
| Guard | The part of the trainer that runs the doctor during training, and can stop or roll back the run |
"""


def page() -> str:
    rows = (
        [f"`{name}`", metric.meaning, metric.unit, metric.when or "always", "yes" if metric.is_read else "no"]
        for name, metric in METRICS.items()
    )
    return INTRODUCTION + "".join(f"| {' | '.join(cells)} |\n" for cells in rows) + NOTES


if __name__ == "__main__":
    PAGE.write_text(page(), encoding="utf-8")
