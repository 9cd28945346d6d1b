"""This package finds and streams the rollouts that whyrl and other trainers save, as records of one shape."""

from whyrl.doctor.logs.rollouts.finding import find_rollout_files, find_rollouts_beside, find_rollouts_by_run
from whyrl.doctor.logs.rollouts.reading import RolloutFile, read_rollouts

__all__ = ["RolloutFile", "find_rollout_files", "find_rollouts_beside", "find_rollouts_by_run", "read_rollouts"]
