"""Each metric's one name, meaning and unit. whyrl logs these names, and readers map other frameworks' keys to them."""

SIGNALS = {
    "reward": "mean total reward of the step's scored episodes",
    "reward_std": "mean standard deviation of reward within a group",
    "zero_variance": "share of groups whose rewards all tie",
    "unscored": "share of episodes that the grader could not score",
    "entropy": "mean entropy of the sampling distribution, in nats a token",
    "kl": "KL from the policy to the reference, in nats a token",
    "mismatch": "mean absolute gap between sampler and trainer log-probs, in nats a token",
    "clip_fraction": "share of tokens whose gradient the clip removed or limited",
    "ratio_max": "largest importance ratio of the current to the pre-update policy",
    "loss": "the objective's value; centred advantages keep it near 0",
    "lr": "learning rate",
    "grad_norm": "gradient norm before clipping",
    "response_length": "mean number of tokens that the policy wrote in an episode",
    "truncated": "share of episodes cut off by the token limit",
    "turns": "mean number of assistant turns an episode",
    "teacher_kl": "KL from the student to its teacher, in nats a token",
    "router/entropy": "mean entropy of the routers' choice of expert, in nats",
    "router/flips": "share of tokens whose top expert changes across the step's update, without replay",
    "time/step": "seconds for all of a step but evaluation and saving",
    "memory": "peak memory so far, in GB",
}

# Signals that come several to a run, as `<family>/<name>`.
FAMILIES = {
    "reward": "mean of one reward component, before its weight",
    "eval": "mean score on one held-out set",
}


def is_signal(name: str) -> bool:
    family, _, member = name.partition("/")
    return name in SIGNALS or (family in FAMILIES and bool(member))
