"""Mending repositories through a shell, with hidden tests as the judge."""

from whyrl.envs.swe.environment import load_env_factory

__all__ = ["load_env_factory"]
