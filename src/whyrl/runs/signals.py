"""Each metric has one name, meaning and unit. whyrl logs these names, and other frameworks' keys are mapped to them."""

import re
from dataclasses import dataclass


@dataclass(frozen=True)
class Metric:
    meaning: str
    unit: str
    when: str = ""  # whyrl logs the metric only under this condition
    is_read: bool = True  # the doctor reads it, which makes it a signal

    @property
    def caption(self) -> str:
        text = self.meaning.removesuffix(".")
        return f"{text}, in {self.unit}" if self.unit in (NATS, "nats", "seconds", "GB") else text


NATS = "nats per token"
WITH_ENV, WITH_MOE = "in an environment", "with a mixture of experts"
WITH_VERIFIER, WITH_CORRECTION = "with `verifier.name`", "with `algorithm.correction`"
WITH_UPDATES, WITH_DRIFT = "with several updates per rollout", "with `drift.every`"
WITH_ROUTES = "with a mixture of experts, if the sampler reports its routes"

# A name that ends in <...> stands for a family, of which a run can have several members.
METRICS = {
    "reward": Metric("The step's scored episodes got this total reward on average.", "reward"),
    "reward/<component>": Metric("One reward component had this mean, before its weight.", "reward"),
    "reward_std": Metric("Rewards within a group had this standard deviation on average.", "reward"),
    "zero_variance": Metric("In this fraction of groups, all rewards were equal.", "fraction"),
    "unscored": Metric("The grader could not score this fraction of episodes.", "fraction"),
    "entropy": Metric("The sampling distribution had this mean entropy.", NATS),
    "kl": Metric("This is the KL from the policy to the reference.", NATS, "with `algorithm.kl_coef`"),
    "mismatch": Metric("Sampler and trainer log-probs differed by this much on average.", NATS),
    "mismatch_max": Metric("Sampler and trainer log-probs differed by at most this much.", "nats", is_read=False),
    "staleness": Metric(
        "The sampler's weights were this many steps behind the trainer's. `mismatch` includes the effect.",
        "steps",
        "with `sampler.max_staleness`",
    ),
    "clip_fraction": Metric("This fraction of tokens had its gradient cut by the clip.", "fraction", WITH_UPDATES),
    "ratio_max": Metric("This is the largest ratio of the current to the pre-update policy.", "ratio", WITH_UPDATES),
    "cov_tokens": Metric("An update selected this many tokens on average.", "tokens", "in Clip-Cov and KL-Cov", False),
    "correction/raw_max": Metric("This is the top uncapped trainer/sampler ratio.", "ratio", WITH_CORRECTION, False),
    "correction/weight": Metric("The correction gave tokens this mean weight.", "ratio", WITH_CORRECTION, False),
    "correction/changed": Metric("This fraction of weights was capped or zeroed.", "fraction", WITH_CORRECTION, False),
    "loss": Metric("This is the objective's value. Centred advantages keep it near 0.", "none"),
    "lr": Metric("The step used this learning rate.", "none"),
    "grad_norm": Metric("The gradient had this norm before clipping.", "none"),
    "response_length": Metric("The policy wrote this many tokens per episode on average.", "tokens"),
    "truncated": Metric("The token limit cut off this fraction of episodes.", "fraction"),
    "turns": Metric("The assistant took this many turns per episode on average.", "turns", WITH_ENV),
    "out_of_turns": Metric("This fraction of episodes reached the turn limit.", "fraction", WITH_ENV),
    "behaviour/<name>": Metric("An agent behaviour, rewarded or not, had this mean per episode.", "its own", WITH_ENV),
    "teacher_kl": Metric("This is the KL from the student to its teacher.", NATS, "with `teacher.name`"),
    "verifier/score": Metric("The LLM verifier gave episodes this mean score.", "score", WITH_VERIFIER),
    "verifier/auc": Metric(
        "The verifier ranks a right episode above a wrong one with this probability. Guessing gives 0.5.",
        "probability",
        WITH_VERIFIER,
    ),
    "verifier/auc_within": Metric("This is the verifier's AUC within a group.", "probability", WITH_VERIFIER, False),
    "verifier/unscored": Metric("The verifier could not score this fraction of episodes.", "fraction", WITH_VERIFIER),
    "drift/kl": Metric("This is the KL from the starting model on neutral text.", NATS, WITH_DRIFT),
    "drift/residual": Metric(
        "This is the signed change of the residual stream on neutral text since the start.", "ratio", WITH_DRIFT
    ),
    "router/entropy": Metric("A router's choice of expert for a token had this mean entropy.", "nats", WITH_MOE),
    "router/load": Metric("The busiest expert got this many times the mean expert's tokens.", "ratio", WITH_MOE),
    "router/dead": Metric("This fraction of experts got none of the step's tokens.", "fraction", WITH_MOE),
    "router/flips": Metric(
        "Without replay, the top expert changes across the step's update for this fraction of tokens.",
        "fraction",
        WITH_MOE,
    ),
    "router/overlap": Metric("A token kept this fraction of its experts across the update.", "fraction", WITH_MOE),
    "router/sampler_flips": Metric(
        "Sampler and trainer chose different top experts for this fraction of tokens.", "fraction", WITH_ROUTES
    ),
    "router/sampler_overlap": Metric(
        "Sampler and trainer agreed on this fraction of a token's experts.", "fraction", WITH_ROUTES
    ),
    "eval/<set>": Metric("An eval set had this mean score.", "score", "at step 0, at the end, and with `eval.every`"),
    "custom/<name>": Metric("A reward function gave `log_metric` this mean value.", "its own", "if one does", False),
    "time/step": Metric("The step took this long, without evaluation and saving.", "seconds"),
    "time/sample": Metric("The step waited this long for sampled and scored episodes.", "seconds", is_read=False),
    "time/clock": Metric("The step was logged at this Unix time.", "seconds", is_read=False),
    "memory": Metric("Memory use has peaked at this so far.", "GB", "never: it is read from other frameworks' logs"),
}

SIGNALS = {name: metric.caption for name, metric in METRICS.items() if metric.is_read and "<" not in name}
FAMILIES = {name.split("/")[0]: metric.caption for name, metric in METRICS.items() if metric.is_read and "<" in name}

# This matches a router signal of one layer. Without the prefix, it is the mean over layers.
LAYER = re.compile(r"layer/(?P<index>\d{1,4})/(?P<signal>router/\w+)")


def is_signal(name: str) -> bool:
    family, _, member = name.partition("/")
    layer = LAYER.fullmatch(name)
    return (layer["signal"] if layer else name) in SIGNALS or (family in FAMILIES and bool(member))
