"""Each metric's one name, meaning and unit. whyrl logs these names, and readers map other frameworks' keys to them."""

import re

SIGNALS = {
    "reward": "mean total reward of the step's scored episodes",
    "reward_std": "mean standard deviation of reward within a group",
    "zero_variance": "share of groups whose rewards all tie",
    "unscored": "share of episodes that the grader could not score",
    "entropy": "mean entropy of the sampling distribution, in nats a token",
    "kl": "KL from the policy to the reference, in nats a token",
    "mismatch": "mean absolute gap between sampler and trainer log-probs, in nats a token",
    "staleness": "steps by which the sampler's weights were behind the trainer's; `mismatch` includes their effect",
    "clip_fraction": "share of tokens whose gradient the clip removed or limited",
    "ratio_max": "largest importance ratio of the current to the pre-update policy",
    "loss": "the objective's value; centred advantages keep it near 0",
    "lr": "learning rate",
    "grad_norm": "gradient norm before clipping",
    "response_length": "mean number of tokens that the policy wrote in an episode",
    "truncated": "share of episodes cut off by the token limit",
    "turns": "mean number of assistant turns an episode",
    "out_of_turns": "share of episodes that reached the turn limit",
    "teacher_kl": "KL from the student to its teacher, in nats a token",
    "verifier/score": "mean score that the LLM verifier gives an episode",
    "verifier/auc": "chance that the verifier ranks a right episode above a wrong one; 0.5 is a guess",
    "verifier/unscored": "share of episodes that the verifier could not score",
    "drift/kl": "KL from the starting model on neutral text, in nats a token",
    "drift/residual": "signed change of the residual stream on neutral text, since the start",
    "router/entropy": "mean entropy of a router's choice of expert for one token, in nats",
    "router/load": "the busiest expert's tokens, as a multiple of the mean expert's",
    "router/dead": "share of experts that got none of the step's tokens",
    "router/flips": "share of tokens whose top expert changes across the step's update, without replay",
    "router/overlap": "share of a token's experts that it keeps across the step's update",
    "router/sampler_flips": "share of tokens whose top expert differs between sampler and trainer",
    "router/sampler_overlap": "share of a token's experts on which sampler and trainer agree",
    "time/step": "seconds for all of a step but evaluation and saving",
    "memory": "peak memory so far, in GB",
}

# Signals that come several to a run, as `<family>/<name>`.
FAMILIES = {
    "reward": "mean of one reward component, before its weight",
    "eval": "mean score on one held-out set",
    "behaviour": "mean of one thing that the agent does in an episode, paid for or not",
}

# A router signal of one layer. Without the prefix, it is the mean over layers.
LAYER = re.compile(r"layer/(?P<index>\d{1,4})/(?P<signal>router/\w+)")


def is_signal(name: str) -> bool:
    family, _, member = name.partition("/")
    layer = LAYER.fullmatch(name)
    return (layer["signal"] if layer else name) in SIGNALS or (family in FAMILIES and bool(member))
