"""Each metric has one name, meaning and unit. whyrl logs these names, and other frameworks' keys are mapped to them."""

import re
from dataclasses import dataclass


@dataclass(frozen=True)
class Metric:
    meaning: str  # a noun phrase, because it also labels the metric's chart
    unit: str
    when: str = ""  # whyrl logs the metric only under this condition
    is_read: bool = True  # the doctor reads it, which makes it a signal

    @property
    def caption(self) -> str:
        return f"{self.meaning}, in {self.unit}" if self.unit in (NATS, "nats", "seconds", "GB") else self.meaning


NATS = "nats per token"
WITH_ENV, WITH_MOE = "in an environment", "with a mixture of experts"
WITH_VERIFIER, WITH_CORRECTION = "with `verifier.name`", "with `algorithm.correction`"
WITH_UPDATES, WITH_DRIFT = "with several updates per rollout", "with `drift.every`"
WITH_SOURCES = "with several sources, or a `data_source` column"
WITH_ROUTES = "with a mixture of experts, if the sampler reports its routes"

# A name that ends in <...> stands for a family, of which a run can have several members.
METRICS = {
    "reward": Metric("Mean total reward of the step's scored episodes", "reward"),
    "reward/<component>": Metric("Mean of one reward component, before its weight", "reward"),
    "reward_std": Metric("Mean standard deviation of the rewards within a group", "reward"),
    "zero_variance": Metric("Fraction of groups whose rewards are all equal", "fraction"),
    "unscored": Metric("Fraction of episodes that the grader could not score", "fraction"),
    "entropy": Metric("Mean entropy of the sampling distribution", NATS),
    "kl": Metric("KL from the policy to the reference", NATS, "with `algorithm.kl_coef`"),
    "mismatch": Metric("Mean absolute difference between sampler and trainer log-probs", NATS),
    "mismatch_max": Metric("Largest difference between sampler and trainer log-probs", "nats", is_read=False),
    "staleness": Metric(
        "Steps by which the sampler's weights lag the trainer's. `mismatch` includes the effect",
        "steps",
        "with `sampler.max_staleness`",
    ),
    "clip_fraction": Metric("Fraction of tokens whose gradient was cut by the clip", "fraction", WITH_UPDATES),
    "ratio_max": Metric("Largest ratio of the current to the pre-update policy", "ratio", WITH_UPDATES),
    "cov_tokens": Metric("Mean number of tokens selected per update", "tokens", "in Clip-Cov and KL-Cov", False),
    "correction/raw_max": Metric("Largest uncapped trainer/sampler ratio", "ratio", WITH_CORRECTION, False),
    "correction/weight": Metric("Mean correction weight per token", "ratio", WITH_CORRECTION, False),
    "correction/changed": Metric("Fraction of weights capped or zeroed", "fraction", WITH_CORRECTION, False),
    "loss": Metric("Value of the objective. Centred advantages keep it near 0", "none"),
    "lr": Metric("Learning rate", "none"),
    "grad_norm": Metric("Gradient norm before clipping", "none"),
    "response_length": Metric("Mean number of generated tokens per episode", "tokens"),
    "truncated": Metric("Fraction of episodes cut off by the token limit", "fraction"),
    "turns": Metric("Mean number of assistant turns per episode", "turns", WITH_ENV),
    "out_of_turns": Metric("Fraction of episodes that reached the turn limit", "fraction", WITH_ENV),
    "behaviour/<name>": Metric("Mean per episode of one agent behaviour, rewarded or not", "its own", WITH_ENV),
    "teacher_kl": Metric("KL from the student to its teacher", NATS, "with `teacher.name`"),
    "verifier/score": Metric("Mean score from the LLM verifier", "score", WITH_VERIFIER),
    "verifier/auc": Metric(
        "Probability that the verifier ranks a right episode above a wrong one. Guessing gives 0.5",
        "probability",
        WITH_VERIFIER,
    ),
    "verifier/auc_within": Metric("The verifier's AUC within a group", "probability", WITH_VERIFIER, False),
    "verifier/unscored": Metric("Fraction of episodes that the verifier could not score", "fraction", WITH_VERIFIER),
    "drift/kl": Metric("KL from the starting model on neutral text", NATS, WITH_DRIFT),
    "drift/residual": Metric(
        "Signed change of the residual stream on neutral text since the start", "ratio", WITH_DRIFT
    ),
    "router/entropy": Metric("Mean entropy of a router's choice of expert for a token", "nats", WITH_MOE),
    "router/load": Metric("The busiest expert's tokens, as a multiple of the mean", "ratio", WITH_MOE),
    "router/dead": Metric("Fraction of experts that got none of the step's tokens", "fraction", WITH_MOE),
    "router/flips": Metric(
        "Fraction of tokens whose top expert changes across the step's update, without replay",
        "fraction",
        WITH_MOE,
    ),
    "router/overlap": Metric("Fraction of a token's experts that it keeps across the update", "fraction", WITH_MOE),
    "router/sampler_flips": Metric(
        "Fraction of tokens whose top expert differs between sampler and trainer", "fraction", WITH_ROUTES
    ),
    "router/sampler_overlap": Metric(
        "Fraction of a token's experts on which sampler and trainer agree", "fraction", WITH_ROUTES
    ),
    "eval/<set>": Metric("Mean score on one eval set", "score", "at step 0, at the end, and with `eval.every`"),
    "source/<name>/reward": Metric("Mean total reward of one source", "reward", WITH_SOURCES),
    "source/<name>/correct": Metric("Mean main reward of one source", "reward", WITH_SOURCES, False),
    "source/<name>/zero_variance": Metric("`zero_variance` of one source", "fraction", WITH_SOURCES, False),
    "source/<name>/unscored": Metric("`unscored` of one source", "fraction", WITH_SOURCES, False),
    "source/<name>/response_length": Metric("`response_length` of one source", "tokens", WITH_SOURCES, False),
    "source/<name>/share": Metric("Fraction of the step's episodes from one source", "fraction", WITH_SOURCES, False),
    "source/<name>/eval/<set>": Metric(
        "Mean score of one `data_source` in an eval set", "score", "with `eval/<set>`, if the set has several"
    ),
    "curriculum/skipped": Metric(
        "Estimated fraction of problems that the curriculum skipped", "fraction", "with `task.curriculum`", False
    ),
    "custom/<name>": Metric(
        "Mean of a number that a reward function logged, or returned beside its score", "its own", "if one does", False
    ),
    "time/step": Metric("Duration of the step, without evaluation and saving", "seconds"),
    "time/sample": Metric("Time spent waiting for sampled and scored episodes", "seconds"),
    "time/update": Metric("Time spent on log-probs, gradients and optimizer steps", "seconds"),
    "time/sync": Metric("Time spent sending weights to the sampler", "seconds"),
    "time/tokens_per_second": Metric(
        "The step's completion tokens over its duration", "tokens per second", is_read=False
    ),
    "time/clock": Metric("Unix time at which the step was logged", "seconds", is_read=False),
    "memory": Metric("Peak memory use so far", "GB", "on a GPU, for the tensors of rank 0"),
}

SIGNALS = {name: metric.caption for name, metric in METRICS.items() if metric.is_read and "<" not in name}
FAMILIES = {name.split("/")[0]: metric.caption for name, metric in METRICS.items() if metric.is_read and "<" in name}
FAMILIES["source"] = "Mean reward or held-out score of one source"
SOURCE = re.compile(r"source/(?P<name>.+)/(?:reward|(?P<set>eval/[^/]+))")

# This matches a router signal of one layer. Without the prefix, it is the mean over layers.
LAYER = re.compile(r"layer/(?P<index>\d{1,4})/(?P<signal>router/\w+)")


def is_signal(name: str) -> bool:
    family, _, member = name.partition("/")
    layer = LAYER.fullmatch(name)
    if family == "source":
        return bool(SOURCE.fullmatch(name))
    return (layer["signal"] if layer else name) in SIGNALS or (family in FAMILIES and bool(member))
