"""Each metric's one name, meaning and unit. whyrl logs these names, and readers map other frameworks' keys to them."""

import re
from dataclasses import dataclass


@dataclass(frozen=True)
class Metric:
    meaning: str
    unit: str
    when: str = ""  # whyrl logs it only then
    is_read: bool = True  # by the doctor, which makes it a signal

    @property
    def caption(self) -> str:
        return f"{self.meaning}, in {self.unit}" if self.unit in (NATS, "nats", "seconds", "GB") else self.meaning


NATS = "nats a token"
AGENT, ROUTED = "in an environment", "with a mixture of experts"
VERIFIED, CORRECTED = "with `verifier.name`", "with `algorithm.correction`"
REPEATED = "with several updates a rollout"
ROUTES_KNOWN = "with a mixture of experts, if the sampler reports its routes"

# A name that ends in <...> stands for a family, which comes several to a run.
METRICS = {
    "reward": Metric("mean total reward of the step's scored episodes", "reward"),
    "reward/<component>": Metric("mean of one reward component, before its weight", "reward"),
    "reward_std": Metric("mean standard deviation of reward within a group", "reward"),
    "zero_variance": Metric("share of groups whose rewards all tie", "share"),
    "unscored": Metric("share of episodes that the grader could not score", "share"),
    "entropy": Metric("mean entropy of the sampling distribution", NATS),
    "kl": Metric("KL from the policy to the reference", NATS, "with `algorithm.kl_coef`"),
    "mismatch": Metric("mean absolute gap between sampler and trainer log-probs", NATS),
    "mismatch_max": Metric("largest absolute gap between sampler and trainer log-probs", "nats", is_read=False),
    "staleness": Metric(
        "steps by which the sampler's weights were behind the trainer's; `mismatch` includes their effect",
        "steps",
        "with `sampler.max_staleness`",
    ),
    "clip_fraction": Metric("share of tokens whose gradient the clip removed or limited", "share", REPEATED),
    "ratio_max": Metric("largest importance ratio of the current to the pre-update policy", "ratio", REPEATED),
    "cov_tokens": Metric("mean number of tokens chosen in an update", "tokens", "in Clip-Cov and KL-Cov", False),
    "correction/raw_max": Metric("largest ratio of trainer to sampler, before its cap", "ratio", CORRECTED, False),
    "correction/weight": Metric("mean weight that the correction gives a token", "ratio", CORRECTED, False),
    "correction/changed": Metric("share of tokens whose weight was capped or zeroed", "share", CORRECTED, False),
    "loss": Metric("the objective's value; centred advantages keep it near 0", "none"),
    "lr": Metric("learning rate", "none"),
    "grad_norm": Metric("gradient norm before clipping", "none"),
    "response_length": Metric("mean number of tokens that the policy wrote in an episode", "tokens"),
    "truncated": Metric("share of episodes cut off by the token limit", "share"),
    "turns": Metric("mean number of assistant turns an episode", "turns", AGENT),
    "out_of_turns": Metric("share of episodes that reached the turn limit", "share", AGENT),
    "behaviour/<name>": Metric(
        "mean of one thing that the agent does in an episode, paid for or not", "its own", AGENT
    ),
    "teacher_kl": Metric("KL from the student to its teacher", NATS, "with `teacher.name`"),
    "verifier/score": Metric("mean score that the LLM verifier gives an episode", "score", VERIFIED),
    "verifier/auc": Metric(
        "chance that the verifier ranks a right episode above a wrong one; 0.5 is a guess", "probability", VERIFIED
    ),
    "verifier/auc_within": Metric("the same chance, for two episodes of one group", "probability", VERIFIED, False),
    "verifier/unscored": Metric("share of episodes that the verifier could not score", "share", VERIFIED),
    "drift/kl": Metric("KL from the starting model on neutral text", NATS, "with `drift.every`"),
    "drift/residual": Metric(
        "signed change of the residual stream on neutral text, since the start", "ratio", "with `drift.every`"
    ),
    "router/entropy": Metric("mean entropy of a router's choice of expert for one token", "nats", ROUTED),
    "router/load": Metric("the busiest expert's tokens, as a multiple of the mean expert's", "ratio", ROUTED),
    "router/dead": Metric("share of experts that got none of the step's tokens", "share", ROUTED),
    "router/flips": Metric(
        "share of tokens whose top expert changes across the step's update, without replay", "share", ROUTED
    ),
    "router/overlap": Metric("share of a token's experts that it keeps across the step's update", "share", ROUTED),
    "router/sampler_flips": Metric(
        "share of tokens whose top expert differs between sampler and trainer", "share", ROUTES_KNOWN
    ),
    "router/sampler_overlap": Metric(
        "share of a token's experts on which sampler and trainer agree", "share", ROUTES_KNOWN
    ),
    "eval/<set>": Metric("mean score on one held-out set", "score", "at step 0, at the end, and with `eval.every`"),
    "custom/<name>": Metric("mean of what a reward function passed to `log_metric`", "its own", "if one does", False),
    "time/step": Metric("time for all of a step but evaluation and saving", "seconds"),
    "time/sample": Metric("the part of that spent waiting for sampled and scored episodes", "seconds", is_read=False),
    "time/clock": Metric("Unix time at which the step was logged", "seconds", is_read=False),
    "memory": Metric("peak memory so far", "GB", "never: it is read from other frameworks' logs"),
}

SIGNALS = {name: metric.caption for name, metric in METRICS.items() if metric.is_read and "<" not in name}
FAMILIES = {name.split("/")[0]: metric.caption for name, metric in METRICS.items() if metric.is_read and "<" in name}

# A router signal of one layer. Without the prefix, it is the mean over layers.
LAYER = re.compile(r"layer/(?P<index>\d{1,4})/(?P<signal>router/\w+)")


def is_signal(name: str) -> bool:
    family, _, member = name.partition("/")
    layer = LAYER.fullmatch(name)
    return (layer["signal"] if layer else name) in SIGNALS or (family in FAMILIES and bool(member))
