"""Mending repositories through a shell, with hidden tests as the judge."""

from whyrl.envs.swe.environment import open_gym

__all__ = ["open_gym"]
