"""These are the answer graders and the ways to combine rewards. They work in whyrl's trainer, in TRL and in verl."""

from whyrl.rewards.adapters import compute_score, gated, math_reward, text_reward
from whyrl.rewards.math.grader import check_math
from whyrl.rewards.text_answers import check_text

__all__ = ["check_math", "check_text", "compute_score", "gated", "math_reward", "text_reward"]
