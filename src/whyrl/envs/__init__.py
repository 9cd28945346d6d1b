"""This package holds the tasks, tools and sandboxes. They work with messages, and never with tokens."""

from whyrl.envs.environment import Environment, Unscored
from whyrl.envs.fields import Message
from whyrl.envs.problems import Problem
from whyrl.envs.transcript import Call, calls, final_reply

__all__ = ["Call", "Environment", "Message", "Problem", "Unscored", "calls", "final_reply"]
