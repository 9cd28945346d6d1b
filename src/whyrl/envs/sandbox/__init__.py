"""A sandbox is where code that a model wrote may run."""

from whyrl.envs.sandbox.session import Sandbox

__all__ = ["Sandbox"]
